//! Handles an open that has to wait for the other end of a FIFO, or for a lease to be released.
//!
//! Only a real blocking `open` has the right effect on a FIFO's other users. For example, a reader
//! with `O_NONBLOCK` must get `EAGAIN` rather than end-of-file while a writer waits in `open`. Only
//! a signal with a handler can interrupt such an `open`, and a library cannot install a handler in
//! its host. So a helper process makes the `open` and answers the command's call. The helper shares
//! the host's memory, but has its own signal handlers and descriptors.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use super::listener::{CallReply, Listener, Notification};
use super::tracer::ERESTARTSYS;
use super::{Answer, Handler, Server};
use crate::error::Cause;
use crate::exec::linux::child::sys::syscall;
use crate::vfs::{Pinned, PreparedOpen};

/// The signal that interrupts the helper's `open`. `SIGURG` is ignored by default, so it does no
/// harm before the helper has installed its handler.
const INTERRUPT: Signal = Signal::URG;

/// Locked for writing from the `clone` of a helper process until the helper has closed the copies
/// of the host's descriptors that it inherited.
static COPYING: RwLock<()> = RwLock::new(());

/// Waits until no helper has a copy of a descriptor that the host has just closed. While a writable
/// copy exists, executing the file fails with `ETXTBSY`.
pub(super) fn await_closing_of_copies() {
    drop(COPYING.read());
}

/// A helper process that is blocked in `open` for the command. Dropping this value interrupts that
/// `open`, and sends no reply to the command.
pub(super) struct Blocked {
    job: Arc<OpenJob>,
    /// The thread that started the helper. It ends when the helper has exited.
    parent: Option<JoinHandle<()>>,
    pub(super) since: Instant,
    next_check: Instant,
}

struct OpenJob {
    open: PreparedOpen,
    flags: OFlags,
    /// The helper has its own copy of this descriptor, under the same number.
    listener: std::mem::ManuallyDrop<Listener>,
    call: u64,
    /// The helper's id, which the kernel stores before the helper runs.
    helper: AtomicI32,
    /// Set once the helper has closed the descriptors that it does not need.
    has_started: AtomicBool,
    host: Pid,
    is_cancelled: AtomicBool,
}

impl Handler<'_> {
    /// Starts a helper that opens `pinned` and answers the call. The helper inherits this thread's
    /// user and Landlock layers.
    pub(super) fn open_and_wait(&self, pinned: &Pinned, flags: OFlags) -> Result<Answer, Cause> {
        let job = Arc::new(OpenJob {
            open: pinned.prepare_open(flags)?,
            flags,
            // SAFETY: only the helper uses the alias, and it does so in its own descriptor table.
            listener: unsafe { self.server.listener.alias() },
            call: self.notification.id,
            helper: AtomicI32::new(0),
            has_started: AtomicBool::new(false),
            host: rustix::process::getpid(),
            is_cancelled: AtomicBool::new(false),
        });
        let parent = std::thread::Builder::new().name("command-open".into()).stack_size(128 << 10);
        let (for_parent, began) = (job.clone(), Instant::now());
        let mut copying = Some(COPYING.write().unwrap_or_else(PoisonError::into_inner));
        let parent = parent.spawn(move || for_parent.run_helper()).map_err(|_| Errno::NFILE)?;
        // `pinned` must stay open until the helper has a copy of it.
        while !job.has_started.load(SeqCst) && !parent.is_finished() {
            // Release the lock after 250 ms. The helper's `close` of a socket can block under
            // `SO_LINGER`, and other commands must not wait for that.
            copying.take_if(|_| began.elapsed() > Duration::from_millis(250));
            std::thread::sleep(Duration::from_micros(20));
        }
        let since = Instant::now();
        Ok(Answer::Blocked(Blocked { job, parent: Some(parent), since, next_check: since }))
    }
}

impl Server {
    /// Checks on an `open` that a helper is making, and returns `Answer::Blocked` if it must go on
    /// waiting. A signal that is pending for the caller ends the wait, as it would in the kernel.
    /// If the helper has already answered the call, this returns an error, and the kernel ignores
    /// that second reply.
    pub(super) fn resume(
        &self,
        notification: &Notification,
        mut blocked: Blocked,
    ) -> Result<Answer, Errno> {
        let now = Instant::now();
        if blocked.parent.as_ref().is_none_or(JoinHandle::is_finished) {
            // The helper has exited. If it has not answered the call, it either failed to start or
            // was killed by another process, and the command gets `ENFILE`.
            return Err(Errno::NFILE);
        } else if now >= blocked.next_check {
            if !self.listener.is_waiting(notification.id) {
                return Err(Errno::SRCH);
            } else if self.tracer.interrupts(notification) {
                return Err(ERESTARTSYS);
            }
            blocked.next_check =
                now + (blocked.since.elapsed() / 8).min(Duration::from_millis(100));
        }
        Ok(Answer::Blocked(blocked))
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        let Some(parent) = self.parent.take() else { return };
        self.job.is_cancelled.store(true, SeqCst);
        let helper = Pid::from_raw(self.job.helper.load(SeqCst));
        // A signal that arrives just before `open` begins interrupts nothing, so send the signal
        // until the helper has exited.
        while !parent.is_finished() {
            let _ = helper.map(|helper| rustix::process::kill_process(helper, INTERRUPT));
            std::thread::sleep(Duration::from_micros(50));
        }
        let _ = parent.join();
        // Reap the helper only now, so that its id cannot be reused while the loop above signals
        // it.
        if let Some(helper) = helper {
            let any_exit_signal = WaitOptions::from_bits_retain(libc::__WALL as u32);
            let _ = rustix::process::waitpid(Some(helper), any_exit_signal);
        }
    }
}

impl OpenJob {
    fn run_helper(&self) {
        extern "C" fn start(job: *mut c_void) -> c_int {
            // SAFETY: the pointer is `self`, which the waiting parent thread keeps alive.
            unsafe { &*job.cast::<OpenJob>() }.open_and_reply();
            0
        }
        let mut stack = Box::<[u128]>::new_uninit_slice((64 << 10) / size_of::<u128>());
        // With no exit signal, the host's `SIGCHLD` handler and `wait` calls never see the helper.
        let flags = libc::CLONE_VM | libc::CLONE_PARENT_SETTID;
        let (top, job) = (stack.as_mut_ptr_range().end, std::ptr::from_ref(self).cast_mut());
        // SAFETY: until the helper has exited, this thread does nothing but wait in `waitid`, which
        // rustix calls without the C library. So `stack` outlives the helper, and the helper can
        // use this thread's `errno` without a race. The helper takes no lock, and does not allocate
        // or unwind.
        let id = unsafe { libc::clone(start, top.cast(), flags, job.cast(), self.helper.as_ptr()) };
        if let Some(helper) = Pid::from_raw(id.max(0)) {
            let any_exit_signal = WaitIdOptions::from_bits_retain(libc::__WALL as u32);
            let how = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | any_exit_signal;
            let _ = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(helper), how));
        }
    }

    /// Opens the file and answers the call. Runs in the helper, which starts with every signal
    /// blocked.
    fn open_and_reply(&self) {
        let keep = [self.open.descriptor_number(), self.listener.as_fd().as_raw_fd()];
        let is_ready = close_all_but(keep)
            && rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).is_ok()
            && rustix::process::getppid() == Some(self.host);
        if !is_ready {
            return;
        }
        self.has_started.store(true, SeqCst);
        set_interruptible(true);
        let opened = loop {
            match self.open.open() {
                Err(Errno::INTR) if self.is_cancelled.load(SeqCst) => return,
                Err(Errno::INTR) => {}
                opened => break opened,
            }
        };
        set_interruptible(false);
        // Pass `is_writable: false`, because otherwise `reply` would lock `COPYING`, and the helper
        // must take no lock.
        let close_on_exec = self.flags.contains(OFlags::CLOEXEC);
        let file = |fd| CallReply::File { fd, close_on_exec, is_writable: false };
        self.listener.reply(self.call, opened.map_or_else(CallReply::Fail, file));
    }
}

/// Closes all of the helper's descriptors but `a` and `b`. Otherwise its copies would keep the
/// host's files and pipes open for as long as it waits.
fn close_all_but([a, b]: [RawFd; 2]) -> bool {
    let (low, high) = (a.min(b), a.max(b));
    let gaps = [(0, low - 1), (low + 1, high - 1), (high + 1, RawFd::MAX)];
    gaps.into_iter().filter(|(first, last)| first <= last).all(|(first, last)| {
        // SAFETY: the helper has its own descriptor table, and uses no descriptor in this range.
        unsafe { syscall!(SYS_close_range, first, last, 0) }.is_ok()
    })
}

fn set_interruptible(is_on: bool) {
    extern "C" fn do_nothing(_: c_int) {}
    // SAFETY: all zeros is a valid `sigaction`. The helper does not share its signal handlers or
    // its signal mask with the host.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = do_nothing as extern "C" fn(c_int) as usize;
        libc::sigaction(INTERRUPT.as_raw(), &action, std::ptr::null_mut());
        libc::sigaddset(&mut action.sa_mask, INTERRUPT.as_raw());
        let how = if is_on { libc::SIG_UNBLOCK } else { libc::SIG_BLOCK };
        libc::sigprocmask(how, &action.sa_mask, std::ptr::null_mut());
    }
}
