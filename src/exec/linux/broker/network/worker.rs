//! Executes one socket call for the command, on a dedicated worker thread.
//!
//! The broker's own threads never hold a command's socket, because a call on it can block waiting
//! for a peer, and with `SO_LINGER` its last `close` can block for any length of time.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::AddressFamily;
use rustix::net::addr::SocketAddrArg;
use rustix::net::sockopt::{Timeout, socket_domain, socket_timeout};
use rustix::process::PidfdGetfdFlags;

use super::super::Server;
use super::super::caller::{Caller, Fields};
use super::super::listener::{CallReply, Listener, Notification};
use super::super::nested::Layers;
use super::super::tracer::{ERESTARTSYS, TracerLink};
use super::Sockets;
use crate::exec::linux::child::sys::syscall;

/// The most socket calls of one command in progress at once. Further ones fail with `ENOBUFS`.
const MAX_WORKERS: usize = 256;

/// How long a blocked call waits between checks for a pending signal.
pub(super) const SLICE: Duration = Duration::from_millis(10);

/// Duplicates of the broker's seccomp listener and `/proc` descriptor, for the worker threads. A
/// worker needs its own because it can still be running after the broker has stopped.
pub(super) struct Link {
    listener: Listener,
    host_proc: OwnedFd,
}

/// The state of a worker thread for executing one socket call.
pub(super) struct SocketCall<'a> {
    pub(super) sockets: &'a Sockets,
    pub(super) caller: Caller<'a>,
    pub(super) notification: Notification,
    listener: &'a Listener,
    tracer: &'a TracerLink,
    layers: Layers,
}

/// Counts one worker against [`MAX_WORKERS`] until it is dropped.
struct WorkerSlot(Arc<Sockets>);

impl Drop for WorkerSlot {
    fn drop(&mut self) {
        self.0.workers.fetch_sub(1, Relaxed);
    }
}

impl Server {
    /// Starts a thread that runs `work` and answers the call.
    pub(super) fn in_worker(
        &self,
        notification: &Notification,
        work: impl FnOnce(&SocketCall<'_>) -> Result<CallReply> + Send + 'static,
    ) -> Result<CallReply> {
        let (sockets, notification) = (&self.config.sockets, *notification);
        let layers = self.layers(&notification)?;
        if sockets.link.get().is_none() {
            let [listener, host_proc] = [self.listener.as_fd(), self.host_proc.as_fd()]
                .map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 0));
            let _ = sockets
                .link
                .set(Link { listener: Listener::new(listener?), host_proc: host_proc? });
        }
        let (running, slot) = (sockets.workers.fetch_add(1, Relaxed), WorkerSlot(sockets.clone()));
        if running >= MAX_WORKERS {
            return Err(Errno::NOBUFS);
        }
        let tracer = self.tracer.clone();
        let run = move || {
            let slot = slot;
            let Some(Link { listener, host_proc }) = slot.0.link.get() else { return };
            let caller = Caller { thread: notification.thread, proc: host_proc.as_fd() };
            let call = SocketCall {
                sockets: &slot.0,
                caller,
                notification,
                listener,
                tracer: &tracer,
                layers,
            };
            // Catch panics, since `work` may call an audit sink, which is user code.
            let result =
                catch_unwind(AssertUnwindSafe(|| work(&call))).unwrap_or(Err(Errno::ACCESS));
            listener.reply(notification.id, result.unwrap_or_else(CallReply::Fail));
        };
        let spawned = std::thread::Builder::new().name("command-socket".into()).spawn(run);
        spawned.map(|_| CallReply::Deferred).map_err(|_| Errno::NOBUFS)
    }
}

impl SocketCall<'_> {
    /// Returns the socket's descriptor number in the calling process.
    pub(super) fn fd(&self) -> i32 {
        self.notification.arguments[0] as i32
    }

    pub(super) fn expect_waiting(&self) -> Result<()> {
        if self.listener.is_waiting(self.notification.id) { Ok(()) } else { Err(Errno::SRCH) }
    }

    /// Returns a copy of the caller's socket, or `None` if `pidfd_getfd` is blocked and the broker
    /// has kept no copy.
    pub(super) fn socket(&self) -> Result<Option<Arc<OwnedFd>>> {
        let flags = PidfdGetfdFlags::empty();
        let socket =
            match rustix::process::pidfd_getfd(self.caller.thread_pidfd()?, self.fd(), flags) {
                Err(Errno::PERM | Errno::NOSYS) => self.sockets.kept(self.caller, self.fd())?,
                copy => Some(Arc::new(copy?)),
            };
        self.expect_waiting().map(|()| socket)
    }

    /// Copies the data of a `sendto`.
    pub(super) fn read_datagram(&self, max_len: usize) -> Result<Vec<u8>> {
        let [_, buffer, len, ..] = self.notification.arguments;
        if len > max_len as u64 {
            return Err(Errno::MSGSIZE);
        }
        let mut data = vec![0; len as usize];
        self.caller.read(buffer, &mut data)?;
        self.expect_waiting().map(|()| data)
    }

    /// Runs a `bind`, `connect` or `sendto` under the Landlock layers that the caller has added.
    pub(super) fn under_layers<T: Send>(
        &self,
        act: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        match &self.layers {
            Layers::InKernel => Err(Errno::ACCESS),
            layers => layers.run(act),
        }
    }

    /// Puts `socket` in the place of the caller's, with the same `O_NONBLOCK` and `O_CLOEXEC`.
    pub(super) fn replace_with(&self, socket: OwnedFd) -> Result<CallReply> {
        let flags = flags_of(self.caller, self.fd())?;
        rustix::io::ioctl_fionbio(&socket, flags.contains(OFlags::NONBLOCK))?;
        let close_on_exec = flags.contains(OFlags::CLOEXEC);
        self.listener.replace_fd(self.notification.id, socket, self.fd() as u32, close_on_exec)?;
        Ok(CallReply::Done)
    }

    /// Connects `socket` as `connect` does. On a blocking socket, waits for [`SLICE`] at a time, so
    /// that a signal or the caller's death can end the wait.
    pub(super) fn connect(&self, socket: &OwnedFd, to: &(impl SocketAddrArg + Sync)) -> Result<()> {
        let attempt = || self.under_layers(|| rustix::net::connect(socket, to));
        if !is_blocking(socket)? {
            return attempt();
        }
        let is_unix = socket_domain(socket)? == AddressFamily::UNIX;
        let deadline = send_deadline(socket)?;
        loop {
            // `connect` has no equivalent of `MSG_DONTWAIT`, so set `O_NONBLOCK` for this attempt
            // only.
            rustix::io::ioctl_fionbio(socket, true)?;
            let result = attempt();
            rustix::io::ioctl_fionbio(socket, false)?;
            match result {
                Err(Errno::AGAIN) if is_unix => std::thread::sleep(SLICE),
                Err(Errno::INPROGRESS | Errno::ALREADY) => {
                    let mut polled = [PollFd::new(socket, PollFlags::OUT)];
                    let slice = Timespec::try_from(SLICE).ok();
                    if rustix::event::poll(&mut polled, slice.as_ref()).is_ok_and(|ready| ready > 0)
                    {
                        continue;
                    }
                }
                done => return done,
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(if is_unix { Errno::AGAIN } else { Errno::INPROGRESS });
            }
            self.expect_no_signal()?;
        }
    }

    /// Fails with `ERESTARTSYS` if the caller has a pending signal, as a blocking call does in the
    /// kernel.
    pub(super) fn expect_no_signal(&self) -> Result<()> {
        self.expect_waiting()?;
        if self.tracer.interrupts(&self.notification) { Err(ERESTARTSYS) } else { Ok(()) }
    }
}

/// The file status flags of the caller's descriptor, and `O_CLOEXEC`.
pub(super) fn flags_of(caller: Caller<'_>, fd: i32) -> Result<OFlags> {
    let info = Fields(caller.read_file(&format!("fdinfo/{fd}")).map_err(|_| Errno::BADF)?);
    Ok(OFlags::from_bits_retain(info.numbers("flags", 8).next().ok_or(Errno::BADF)? as u32))
}

/// Returns the reply that leaves a `connect` or `sendto` to the kernel. It is `ContinueAndWait` if
/// the socket is blocking, since the call may then wait.
pub(super) fn continue_waiting(notification: &Notification, caller: Caller<'_>) -> CallReply {
    match flags_of(caller, notification.arguments[0] as i32) {
        Ok(flags) if !flags.contains(OFlags::NONBLOCK) => CallReply::ContinueAndWait,
        _ => CallReply::Continue,
    }
}

/// `setsockopt`, for the options that rustix lacks.
pub(super) fn set_option<T>(socket: RawFd, level: c_int, name: c_int, value: &T) -> Result<()> {
    let (len, value) = (size_of::<T>(), std::ptr::from_ref(value));
    // SAFETY: the kernel only reads `value`. If `value` contains an invalid pointer, the call fails
    // with `EFAULT`.
    let result = unsafe { syscall!(SYS_setsockopt, socket, level, name, value, len) };
    result.map(drop).map_err(|errno| Errno::from_raw_os_error(errno.0))
}

pub(super) fn is_blocking(socket: &OwnedFd) -> Result<bool> {
    Ok(!rustix::fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK))
}

/// Returns when a call that starts now would time out under the socket's `SO_SNDTIMEO`, if that is
/// set.
pub(super) fn send_deadline(socket: &OwnedFd) -> Result<Option<Instant>> {
    Ok(socket_timeout(socket, Timeout::Send)?.and_then(|time| Instant::now().checked_add(time)))
}
