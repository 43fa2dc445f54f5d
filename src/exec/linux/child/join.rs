//! Starts a process inside namespaces that already exist.
//!
//! A process with several threads cannot enter a user namespace, and `setns` moves only a process's
//! later children into a pid namespace. So a short-lived helper calls `setns`, and then starts the
//! new process as the host's child.

use core::ffi::{c_int, c_void};

use super::report::SetOnce;
use super::sys::{self, RawErrno, RawFd, clone_vm, syscall};

/// The arguments of [`clone_vm`], and the namespaces to enter first.
pub(crate) struct JoinRequest<'a> {
    /// Each entry is a pidfd, and the `CLONE_NEW*` flags of that process's namespaces to enter.
    pub(crate) namespaces: &'a [(RawFd, c_int)],
    pub(crate) main: extern "C" fn(*mut c_void) -> c_int,
    pub(crate) argument: *const c_void,
    pub(crate) stack_top: usize,
    pub(crate) flags: c_int,
    pub(crate) pidfd: *mut c_int,
    pub(crate) result: SetOnce<sys::Result<c_int>>,
}

impl JoinRequest<'_> {
    /// Starts the process, and returns its id.
    ///
    /// # Safety
    ///
    /// The requirements of [`clone_vm`] apply to the request's fields and to `helper_stack_top`.
    pub(crate) unsafe fn spawn(&self, helper_stack_top: usize) -> sys::Result<c_int> {
        if self.namespaces.is_empty() {
            // SAFETY: the caller guarantees everything that `clone_vm` requires.
            return unsafe { self.start(0) };
        }
        // With `CLONE_FILES`, the new process's pidfd is opened in the host's descriptor table.
        let flags = libc::CLONE_VFORK | libc::CLONE_FILES | libc::CLONE_UNTRACED;
        // SAFETY: with `CLONE_VFORK` this thread waits, so `self` outlives the helper.
        let helper =
            unsafe { clone_vm(main, self, helper_stack_top, flags, core::ptr::null_mut()) }?;
        let _ = sys::wait4(helper, 0);
        self.result.get().unwrap_or(Err(RawErrno(libc::EINTR)))
    }

    /// # Safety
    ///
    /// The requirements of [`clone_vm`] apply to the request's fields.
    unsafe fn start(&self, more_flags: c_int) -> sys::Result<c_int> {
        let flags = self.flags | more_flags;
        // SAFETY: the caller guarantees everything that `clone_vm` requires.
        unsafe { clone_vm(self.main, self.argument, self.stack_top, flags, self.pidfd) }
    }
}

pub(crate) extern "C" fn main(request: *mut c_void) -> c_int {
    // SAFETY: the host's thread is waiting in `spawn`, which borrows the request.
    let request = unsafe { &*request.cast::<JoinRequest<'_>>() };
    let joined = request.namespaces.iter().try_for_each(|&(pidfd, kinds)| {
        // SAFETY: takes no pointer.
        unsafe { syscall!(SYS_setns, pidfd, kinds) }.map(drop)
    });
    // SAFETY: the caller of `spawn` guarantees that the request meets the requirements of
    // `clone_vm`.
    request.result.set(joined.and_then(|()| unsafe { request.start(libc::CLONE_PARENT) }));
    0
}
