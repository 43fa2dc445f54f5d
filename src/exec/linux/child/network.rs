//! A network namespace with only a loopback.
//!
//! Creating one takes about as long as building the new root, so a short-lived helper process does
//! it in parallel.

use core::ffi::{c_int, c_void};

use super::report::SetOnce;
use super::sys::{self, Fd, RawErrno, clone_vm, syscall};

/// Where the helper leaves the number of a socket in the new namespace.
#[derive(Debug, Default)]
pub(crate) struct NetworkNamespace(SetOnce<sys::Result<usize>>);

impl NetworkNamespace {
    /// Starts making the namespace, and gives the id of the process that does.
    ///
    /// # Safety
    ///
    /// The caller is a keeper that is pid 1, so that its exit ends that process, and the host's
    /// thread is waiting for it. Nothing else uses the stack until [`join`](Self::join) returns.
    pub(crate) unsafe fn begin(&self, stack_top: usize) -> sys::Result<c_int> {
        extern "C" fn main(network: *mut c_void) -> c_int {
            // SAFETY: it is a part of the keeper's configuration, which outlives this process.
            unsafe { &*network.cast::<NetworkNamespace>() }.0.set(make());
            0
        }
        // SAFETY: a keeper has all signals blocked, and the caller vouches for the rest.
        unsafe { clone_vm(main, self, stack_top, libc::CLONE_FILES, core::ptr::null_mut()) }
    }

    /// Waits for `helper`, and enters the namespace.
    pub(crate) fn join(&self, helper: c_int) -> sys::Result {
        const SIOCGSKNS: u32 = 0x894c;
        sys::wait4(helper, 0)?;
        let socket = Fd::adopt(self.0.get().ok_or(RawErrno(libc::EINTR))??);
        // SAFETY: neither call takes a pointer.
        unsafe {
            let namespace = Fd::adopt(syscall!(SYS_ioctl, socket.raw(), SIOCGSKNS)?);
            syscall!(SYS_setns, namespace.raw(), libc::CLONE_NEWNET).map(drop)
        }
    }
}

fn make() -> sys::Result<usize> {
    /// `struct ifreq`.
    #[repr(C, align(8))]
    struct Request([u8; 16], u16, [u8; 22]);
    let request = Request(*b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0", libc::IFF_UP as u16, [0; 22]);
    // SAFETY: the one pointer is to `request`, which this ioctl only reads.
    unsafe {
        syscall!(SYS_unshare, libc::CLONE_NEWNET)?;
        let socket = syscall!(SYS_socket, libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0)?;
        syscall!(SYS_ioctl, socket, libc::SIOCSIFFLAGS, &raw const request)?;
        Ok(socket)
    }
}
