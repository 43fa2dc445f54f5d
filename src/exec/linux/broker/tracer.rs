//! The broker's side of the [tracer](crate::exec::linux::child::tracer), which runs in the keeper.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};
use rustix::pipe::PipeFlags;

use super::caller::{Caller, Fields};
use super::listener::Notification;
use crate::exec::linux::child::sys::clock_monotonic;
use crate::exec::linux::child::tracer::waits::{SystemCall, Waits};
use crate::exec::linux::child::tracer::{TraceRequest, TracerConfig};

/// The kernel-internal errno for a blocking call that a signal has interrupted. When it delivers
/// the signal, the kernel either restarts the call or changes the errno to `EINTR`.
pub(super) const ERESTARTSYS: Errno = Errno::from_raw_os_error(512);
/// The kernel-internal errno that always restarts a call. Reply with it, or with [`ERESTARTSYS`],
/// only if the thread has a signal or a ptrace stop pending. Otherwise the kernel does not restart
/// the call, and the program sees the raw errno.
pub(super) const ERESTARTNOINTR: Errno = Errno::from_raw_os_error(513);

#[derive(Debug)]
pub(super) struct TracerLink {
    requests: OwnedFd,
    /// Held from sending a request until its answer arrives, so that each thread gets its own
    /// answer.
    turn: Mutex<()>,
    /// The reading end of [`TracerConfig::new_programs`].
    pub(super) new_programs: Option<OwnedFd>,
    waits: Arc<Waits>,
    /// The last thread that the broker asked the keeper to detach from, on behalf of a debugger.
    last_released: AtomicI32,
    host_proc: OwnedFd,
    /// The keeper's id in the host's pid namespace, once the keeper exists.
    pub(super) keeper: OnceLock<u32>,
    /// The keeper's id in its own pid namespace, once it has been looked up.
    inner_keeper: OnceLock<c_int>,
}

impl TracerLink {
    /// Creates the link and the keeper's configuration. Also returns the keeper's descriptors,
    /// which must stay open until the keeper has started.
    pub(super) fn new(checks_programs: bool) -> io::Result<(Self, TracerConfig, Vec<OwnedFd>)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (requests, keepers) =
            rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK);
        let (new_programs, writer) = checks_programs.then(pipe).transpose()?.unzip();
        let config = TracerConfig {
            requests: keepers.as_raw_fd(),
            new_programs: writer.as_ref().map(AsRawFd::as_raw_fd),
            waits: Arc::default(),
        };
        let link = Self {
            requests,
            turn: Mutex::default(),
            last_released: AtomicI32::new(0),
            new_programs,
            waits: config.waits.clone(),
            host_proc: super::open_host_proc()?,
            keeper: OnceLock::new(),
            inner_keeper: OnceLock::new(),
        };
        Ok((link, config, [keepers].into_iter().chain(writer).collect()))
    }

    /// Returns the keeper's id in the command's pid namespace.
    pub(super) fn keeper_id(&self) -> Option<c_int> {
        let look_up = || {
            let keeper = Caller { thread: *self.keeper.get()?, proc: self.host_proc.as_fd() };
            let id = keeper.status().ok()?.own_id("NSpid").ok()?;
            Some(*self.inner_keeper.get_or_init(|| id))
        };
        self.inner_keeper.get().copied().or_else(look_up)
    }

    /// Whether the keeper still runs, so that its id has not been reused.
    pub(super) fn has_keeper(&self) -> bool {
        let mut polled = [PollFd::new(&self.requests, PollFlags::empty())];
        rustix::event::poll(&mut polled, Some(&Default::default())) == Ok(0)
    }

    /// Sends a request that has no answer. `thread` is an id in the command's pid namespace.
    pub(super) fn tell(&self, request: TraceRequest, thread: c_int) -> Result<(), Errno> {
        let message = [request as c_int, thread].map(c_int::to_ne_bytes);
        let send =
            || rustix::net::send(&self.requests, message.as_flattened(), SendFlags::NOSIGNAL);
        retry_on_intr(send).map(drop)
    }

    /// Sends [`TraceRequest::Interrupt`] or [`TraceRequest::Release`]. Returns whether the keeper
    /// traces `thread`.
    fn ask(&self, request: TraceRequest, thread: c_int) -> Result<bool, Errno> {
        let (_turn, mut answer) = (self.turn.lock().unwrap_or_else(PoisonError::into_inner), [0]);
        self.tell(request, thread)?;
        match retry_on_intr(|| rustix::net::recv(&self.requests, &mut answer, RecvFlags::empty()))?
        {
            (0, _) => Err(Errno::SRCH),
            _ => Ok(answer == [1]),
        }
    }

    /// Tells the keeper to detach from `thread` at its next stop. Returns whether the keeper still
    /// traces the thread.
    pub(super) fn release(&self, thread: c_int) -> Result<bool, Errno> {
        self.last_released.store(thread, Relaxed);
        self.ask(TraceRequest::Release, thread)
    }

    /// Shuts the socket to the keeper down, which wakes any thread that is waiting for an answer.
    pub(super) fn close(&self) {
        let _ = rustix::net::shutdown(&self.requests, Shutdown::Both);
    }

    /// Clears the record that the calling thread is in a blocking call. Call it for each
    /// notification, since a new call means that the previous one has returned.
    pub(super) fn end_wait(&self, notification: &Notification) {
        self.waits.clear(notification.thread);
    }

    /// Records that the calling thread is about to block in the kernel, so that signals interrupt
    /// the call as they would without the broker.
    pub(super) fn begin_wait(&self, notification: &Notification) {
        self.status(notification).iter().for_each(|status| self.note_wait(notification, status));
    }

    /// Whether a signal should now interrupt a call that the broker has not answered yet. If so,
    /// the reply must be [`ERESTARTSYS`].
    pub(super) fn interrupts(&self, notification: &Notification) -> bool {
        let Ok(status) = self.status(notification) else { return false };
        let field = |name, radix| status.numbers(name, radix).next().unwrap_or(0);
        let is_pending = |queue| field(queue, 16) & !field("SigBlk", 16) != 0;
        let (is_alone, id) = (field("Threads", 10) == 1, status.own_id("NSpid").unwrap_or(-1));
        let must_stop = self.last_released.load(Relaxed) == id
            || (!is_alone && self.has_stopped_sibling(notification.thread));
        // A signal in `ShdPnd` was sent to the whole process, so another thread may take it. This
        // thread would then have no signal pending, and would see `ERESTARTSYS` as a raw errno.
        // `TraceRequest::Interrupt` prevents that by making a ptrace stop pending.
        let is_interrupted = is_pending("SigPnd")
            || (is_pending("ShdPnd") && is_alone)
            || ((is_pending("ShdPnd") || must_stop)
                && self.ask(TraceRequest::Interrupt, id) == Ok(true));
        if is_interrupted {
            self.note_wait(notification, &status);
        }
        is_interrupted
    }

    /// Whether a thread in the process of `thread` is stopped, which indicates a group-stop.
    ///
    /// A group-stop, as after `SIGSTOP`, does not show as a pending signal, but it stops every
    /// thread that is not waiting for the broker. `/proc` also shows a thread as stopped whenever
    /// the keeper briefly stops it with ptrace. Mistaking that for a group-stop would interrupt a
    /// blocked call, which would cause another ptrace stop, and so on. So this function reads
    /// `/proc` only in the five seconds after the keeper has seen a real group-stop.
    fn has_stopped_sibling(&self, thread: u32) -> bool {
        const SAMPLE: usize = 8;
        const WATCH_NANOSECONDS: u64 = 5_000_000_000;
        let since = self.waits.last_group_stop.load(Relaxed);
        if since == 0 || clock_monotonic().is_ok_and(|now| now > since + WATCH_NANOSECONDS) {
            return false;
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let threads =
            rustix::fs::openat(&self.host_proc, format!("{thread}/task"), flags, Mode::empty());
        let entries = threads.and_then(rustix::fs::Dir::new).into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        ids.take(SAMPLE).any(|thread| Caller { thread, proc: self.host_proc.as_fd() }.is_stopped())
    }

    fn note_wait(&self, notification: &Notification, status: &Fields) {
        let Notification { thread, call, arguments, .. } = *notification;
        if let Ok(id) = status.own_id("NSpid") {
            self.waits.insert(id, thread, &SystemCall { number: call as u32, arguments });
        }
    }

    fn status(&self, notification: &Notification) -> Result<Fields, Errno> {
        Caller { thread: notification.thread, proc: self.host_proc.as_fd() }.status()
    }
}
