//! A network namespace with only a loopback. The rules of [`raw`] apply.
//!
//! Making one takes the kernel about as long as building the new root takes the keeper, so a
//! short-lived process does it meanwhile.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use super::keeper::share_memory;
use super::raw::{self, Errno, Fd, syscall};

/// Where that process leaves the number of a socket in the new namespace.
#[derive(Debug, Default)]
pub(super) struct OwnNetwork(OnceLock<raw::Result<usize>>);

impl OwnNetwork {
    /// Starts making the namespace, and gives the id of the process that does.
    ///
    /// # Safety
    ///
    /// The caller is a keeper that is pid 1, so that its exit ends that process, and the host's
    /// thread is waiting for it. Nothing else uses the stack until [`join`](Self::join) returns.
    pub(super) unsafe fn begin(&self, stack_top: usize) -> raw::Result<c_int> {
        extern "C" fn main(network: *mut c_void) -> c_int {
            // SAFETY: it is a part of the keeper's orders, which outlive this process.
            let _ = unsafe { &*network.cast::<OwnNetwork>() }.0.set(make());
            0
        }
        // SAFETY: a keeper has all signals blocked, and the caller vouches for the rest.
        unsafe { share_memory(main, self, stack_top, libc::CLONE_FILES, std::ptr::null_mut()) }
    }

    /// Waits for `maker`, and enters the namespace.
    pub(super) fn join(&self, maker: c_int) -> raw::Result {
        const SIOCGSKNS: u32 = 0x894c;
        raw::reap(maker, 0)?;
        let socket = Fd::adopt((*self.0.get().ok_or(Errno(libc::EINTR))?)?);
        // SAFETY: neither call takes a pointer.
        unsafe {
            let namespace = Fd::adopt(syscall!(SYS_ioctl, socket.raw(), SIOCGSKNS)?);
            syscall!(SYS_setns, namespace.raw(), libc::CLONE_NEWNET).map(drop)
        }
    }
}

fn make() -> raw::Result<usize> {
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
