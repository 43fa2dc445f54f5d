//! Starts a keeper or a holder, which runs on the host's memory with stacks of its own.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

use rustix::process::{WaitId, WaitIdOptions};

use super::child::join::JoinRequest;
use super::child::sys::{self, RawErrno, syscall};

/// Existing namespaces to start in. Each entry is a holder's pidfd and `CLONE_NEW*` flags.
pub(super) type Joined = [(RawFd, c_int)];

/// Starts `main(argument)` in a new process. Returns the process's id and its pidfd.
///
/// The process has no exit signal, so it is not reaped by accident in a host that ignores `SIGCHLD`
/// or calls `wait`.
///
/// # Safety
///
/// `argument` and `stacks` must stay valid until the process has ended, and `main` must be code of
/// [`child`](super::child). The calling thread must wait until the process reports its start.
pub(super) unsafe fn spawn<T>(
    main: extern "C" fn(*mut c_void) -> c_int,
    argument: *const T,
    stacks: &Stacks,
    flags: c_int,
    namespaces: &Joined,
) -> sys::Result<(c_int, OwnedFd)> {
    let mut pidfd: c_int = -1;
    let request = JoinRequest {
        namespaces,
        main,
        argument: argument.cast(),
        stack_top: stacks.top(1),
        flags: flags | libc::CLONE_PIDFD,
        pidfd: &raw mut pidfd,
        result: Default::default(),
    };
    let blocked = sys::sigprocmask(!0)?;
    // SAFETY: signals are blocked, only the `setns` helper uses stack 3, and the caller guarantees
    // the other requirements of `clone_vm`.
    let started = unsafe { request.spawn(stacks.top(3)) };
    let _ = sys::sigprocmask(blocked);
    // SAFETY: `clone` has just opened `pidfd`, and nothing else owns it.
    started.map(|pid| (pid, unsafe { OwnedFd::from_raw_fd(pidfd) }))
}

/// Reaps the process of `pidfd`. Returns `false` if `options` has `NOHANG` and the process is still
/// running.
pub(super) fn reap(pidfd: impl AsFd, options: WaitIdOptions) -> rustix::io::Result<bool> {
    let options =
        options | WaitIdOptions::EXITED | WaitIdOptions::from_bits_retain(libc::__WALL as u32);
    let waitid = || rustix::process::waitid(WaitId::PidFd(pidfd.as_fd()), options);
    Ok(rustix::io::retry_on_intr(waitid)?.is_some())
}

pub(super) fn host_pidfd() -> io::Result<OwnedFd> {
    Ok(rustix::process::pidfd_open(
        rustix::process::getpid(),
        rustix::process::PidfdFlags::empty(),
    )?)
}

/// Four stacks, each above an inaccessible guard region. By index, they belong to the keeper's
/// child (0), the keeper or holder (1), the `vfork` helper (2) and the `setns` helper (3).
#[derive(Debug)]
pub(super) struct Stacks(usize);

impl Stacks {
    /// The size of a guard region, which is a multiple of every page size.
    const GUARD: usize = 64 << 10;
    const EACH: usize = 256 << 10;
    const COUNT: usize = 4;
    const ALL: usize = Self::COUNT * Self::EACH;

    pub(super) fn new() -> Result<Self, RawErrno> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        // SAFETY: this creates a new mapping at an address that the kernel chooses.
        let base =
            unsafe { syscall!(SYS_mmap, 0, Self::ALL, libc::PROT_NONE, flags, -1_isize, 0) }?;
        let stacks = Self(base);
        for index in 0..Self::COUNT {
            let size = Self::EACH - Self::GUARD;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the range is inside that mapping.
            unsafe { syscall!(SYS_mprotect, stacks.top(index) - size, size, access) }?;
        }
        Ok(stacks)
    }

    pub(super) fn top(&self, index: usize) -> usize {
        self.0 + (index + 1) * Self::EACH
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and its owner drops it only after the processes that
        // use the stacks have ended.
        let _ = unsafe { syscall!(SYS_munmap, self.0, Self::ALL) };
    }
}
