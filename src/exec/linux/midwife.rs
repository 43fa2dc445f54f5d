//! Starts a first process that is to join a cgroup. The rules of [`raw`] apply.
//!
//! When the kernel kills a process for want of memory, it kills all that share that memory, and
//! until `execve` the host is one of them. It passes over a child of `vfork`. The keeper cannot wait
//! in `vfork`, as it must watch the clock, so a short-lived process waits in its stead.
//!
//! See `oom_badness` and `__oom_kill_process` in the kernel's `mm/oom_kill.c`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use super::keeper::share_memory;
use super::raw::{self, Errno, Target};

/// A process to be started.
pub(super) struct Birth {
    pub(super) main: extern "C" fn(*mut c_void) -> c_int,
    pub(super) argument: *const c_void,
    pub(super) stack_top: usize,
    /// Zero at first, and then its id or a negated error.
    pub(super) outcome: AtomicI32,
}

/// The process that waits. Dropping this ends it, which must wait until the child has left the
/// host's memory.
pub(super) struct Midwife(c_int);

impl Birth {
    /// Starts the process as a child of the caller, and gives its id.
    ///
    /// # Safety
    ///
    /// As for [`share_memory`], for both stacks. `self` must stay until the [`Midwife`] is dropped.
    pub(super) unsafe fn attend(&self, own_stack_top: usize) -> raw::Result<(c_int, Midwife)> {
        // With no descriptors of its own, it holds nothing open if it is stopped.
        let (flags, no_id) = (libc::CLONE_FILES | libc::SIGCHLD, std::ptr::null_mut());
        // SAFETY: the caller vouches for all of it.
        let midwife = Midwife(unsafe { share_memory(main, self, own_stack_top, flags, no_id) }?);
        loop {
            let is_gone = raw::has_ended(midwife.0);
            match self.outcome.load(SeqCst) {
                0 if is_gone => return Err(Errno(libc::EINTR)),
                0 => {
                    let _ = raw::poll([], Some(Duration::from_micros(50)));
                    // Nothing watches the clock or the host meanwhile, so it must not stay stopped.
                    let _ = raw::kill(Target::Process(midwife.0), libc::SIGCONT);
                }
                id @ 1.. => return Ok((id, midwife)),
                error => return Err(Errno(error.wrapping_neg())),
            }
        }
    }
}

extern "C" fn main(birth: *mut c_void) -> c_int {
    // SAFETY: the keeper keeps it until it has reaped this process.
    let birth = unsafe { &*birth.cast::<Birth>() };
    // The child gets this process's exit signal, and the kernel stores its id before it runs.
    let flags = libc::CLONE_VFORK | libc::CLONE_PARENT | libc::CLONE_PARENT_SETTID;
    let id = birth.outcome.as_ptr();
    // SAFETY: `id` is writable, and the caller of `attend` has vouched for the rest.
    let started = unsafe { share_memory(birth.main, birth.argument, birth.stack_top, flags, id) };
    if let Err(Errno(errno)) = started {
        birth.outcome.store(errno.wrapping_neg(), SeqCst);
    }
    0
}

impl Drop for Midwife {
    fn drop(&mut self) {
        let _ = raw::kill(Target::Process(self.0), libc::SIGKILL);
        let _ = raw::reap(self.0, 0);
    }
}
