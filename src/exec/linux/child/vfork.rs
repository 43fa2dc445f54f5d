//! Starts a child that is to join a cgroup, through a helper that calls `vfork`.
//!
//! The cgroup's memory limit can make the OOM killer pick the child. The OOM killer also kills
//! every process that shares its victim's memory, which until `execve` includes the host. But it
//! never picks a child of `vfork`. The keeper cannot block in `vfork`, as it must enforce the
//! timeout, so a short-lived helper blocks instead.
//!
//! See `oom_badness` and `__oom_kill_process` in the kernel's `mm/oom_kill.c`.

use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicI32, Ordering::SeqCst};
use core::time::Duration;

use super::sys::{self, KillTarget, RawErrno, clone_vm};

/// The arguments with which the helper starts the keeper's child, and the result.
pub(crate) struct VforkRequest {
    pub(crate) main: extern "C" fn(*mut c_void) -> c_int,
    pub(crate) argument: *const c_void,
    pub(crate) stack_top: usize,
    /// Zero at first, and then the new process's id or a negated errno.
    pub(crate) result: AtomicI32,
}

/// The process that blocks in `vfork`. Dropping this value kills the process, so do not drop it
/// until the child has called `execve` or exited.
pub(crate) struct VforkHelper(c_int);

impl VforkRequest {
    /// Starts the process as a child of the caller, and returns its id.
    ///
    /// # Safety
    ///
    /// The requirements of [`clone_vm`] apply to both stacks. `self` must stay valid until the
    /// [`VforkHelper`] is dropped.
    pub(crate) unsafe fn spawn(&self, own_stack_top: usize) -> sys::Result<(c_int, VforkHelper)> {
        // With `CLONE_FILES` the helper has no copies of the keeper's descriptors, so it cannot
        // hold them open if a signal stops it.
        let (flags, no_id) = (libc::CLONE_FILES | libc::SIGCHLD, core::ptr::null_mut());
        // SAFETY: the caller guarantees everything that `clone_vm` requires.
        let helper = VforkHelper(unsafe { clone_vm(main, self, own_stack_top, flags, no_id) }?);
        loop {
            let is_gone = sys::has_ended(helper.0);
            match self.result.load(SeqCst) {
                0 if is_gone => return Err(RawErrno(libc::EINTR)),
                0 => {
                    let _ = sys::ppoll([], Some(Duration::from_micros(50)));
                    // Resume the helper in case a signal has stopped it. A stopped helper would
                    // hang this loop, which checks neither the timeout nor whether the host is
                    // alive.
                    let _ = sys::kill(KillTarget::Process(helper.0), libc::SIGCONT);
                }
                id @ 1.. => return Ok((id, helper)),
                error => return Err(RawErrno(error.wrapping_neg())),
            }
        }
    }
}

extern "C" fn main(request: *mut c_void) -> c_int {
    // SAFETY: the keeper keeps the request alive until it has reaped this process.
    let request = unsafe { &*request.cast::<VforkRequest>() };
    // With `CLONE_PARENT`, the child inherits this process's exit signal, `SIGCHLD`. With
    // `CLONE_PARENT_SETTID`, the kernel stores the child's id before the child runs.
    let flags = libc::CLONE_VFORK | libc::CLONE_PARENT | libc::CLONE_PARENT_SETTID;
    let id = request.result.as_ptr();
    // SAFETY: `id` is writable, and the caller of `spawn` guarantees the other requirements of
    // `clone_vm`.
    let started = unsafe { clone_vm(request.main, request.argument, request.stack_top, flags, id) };
    if let Err(RawErrno(errno)) = started {
        request.result.store(errno.wrapping_neg(), SeqCst);
    }
    0
}

impl Drop for VforkHelper {
    fn drop(&mut self) {
        let _ = sys::kill(KillTarget::Process(self.0), libc::SIGKILL);
        let _ = sys::wait4(self.0, 0);
    }
}
