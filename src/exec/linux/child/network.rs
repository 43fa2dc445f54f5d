//! Creates a network namespace with only a loopback interface, and sockets in that namespace for
//! the host to use.
//!
//! Creating the namespace takes about as long as building the new root, so a short-lived helper
//! process creates it in parallel.

use core::ffi::{c_int, c_void};

use super::report::SetOnce;
use super::sys::{self, Fd, RawErrno, RawFd, clone_vm, syscall};

/// The helper process's result: the descriptor number of a socket in the new namespace.
#[derive(Debug, Default)]
pub(crate) struct NetworkNamespace(SetOnce<sys::Result<usize>>);

impl NetworkNamespace {
    /// Starts a helper process that creates the namespace, and returns the helper's process id.
    ///
    /// # Safety
    ///
    /// The caller must be a keeper that is pid 1, so that its exit kills the helper, and the host's
    /// launching thread must be waiting for the keeper. Nothing else may use the stack at
    /// `stack_top` until [`join`](Self::join) returns.
    pub(crate) unsafe fn begin(&self, stack_top: usize) -> sys::Result<c_int> {
        extern "C" fn main(network: *mut c_void) -> c_int {
            // SAFETY: `network` points into the keeper's configuration, which outlives this
            // process.
            unsafe { &*network.cast::<NetworkNamespace>() }.0.set(make());
            0
        }
        // SAFETY: a keeper has all signals blocked, and the caller guarantees the other
        // requirements of `clone_vm`.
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

/// Moves the caller into a new network namespace, and brings its loopback interface up. Returns the
/// descriptor number of a socket in that namespace.
pub(super) fn make() -> sys::Result<usize> {
    /// `struct ifreq`.
    #[repr(C, align(8))]
    struct InterfaceRequest([u8; 16], u16, [u8; 22]);
    let request =
        InterfaceRequest(*b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0", libc::IFF_UP as u16, [0; 22]);
    // SAFETY: the one pointer is to `request`, which this ioctl only reads.
    unsafe {
        syscall!(SYS_unshare, libc::CLONE_NEWNET)?;
        let socket = syscall!(SYS_socket, libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0)?;
        syscall!(SYS_ioctl, socket, libc::SIOCSIFFLAGS, &raw const request)?;
        Ok(socket)
    }
}

/// Creates sockets in the command's network namespace for the host, which cannot enter that
/// namespace.
#[derive(Debug)]
pub(crate) struct GatewayLink {
    /// A socket connected to the host. Each byte that the host sends is an address family, and
    /// requests a TCP socket of that family.
    pub(crate) socket: RawFd,
    pub(crate) proxy_port: Option<u16>,
}

impl GatewayLink {
    /// Creates the proxy's listening socket and sends it to the host. This runs before the command
    /// starts, so the command cannot connect too early or bind the port itself.
    pub(super) fn send_listener(&self) -> sys::Result {
        let Some(port) = self.proxy_port else { return Ok(()) };
        let address = libc::sockaddr_in {
            sin_family: libc::AF_INET as u16,
            sin_port: port.to_be(),
            sin_addr: libc::in_addr { s_addr: libc::INADDR_LOOPBACK.to_be() },
            sin_zero: [0; 8],
        };
        let listener = tcp_socket(libc::AF_INET)?;
        let (option, on) = (libc::SO_REUSEADDR, &1 as *const c_int);
        // SAFETY: the pointers are to `address` and to an integer, which are only read.
        unsafe {
            // Set `SO_REUSEADDR`, because in a session an earlier command's connections to this
            // port may still be in `TIME_WAIT`.
            syscall!(
                SYS_setsockopt,
                listener.raw(),
                libc::SOL_SOCKET,
                option,
                on,
                size_of::<c_int>()
            )?;
            syscall!(SYS_bind, listener.raw(), &raw const address, size_of_val(&address))?;
            syscall!(SYS_listen, listener.raw(), libc::SOMAXCONN)?;
        }
        self.send(&listener)
    }

    /// Answers one request with a new socket, or with a byte and no descriptor if that fails. Never
    /// blocks if `self.socket` is readable. An error means that the host has stopped sending
    /// requests.
    pub(super) fn answer(&self) -> sys::Result {
        let [family] = *sys::read(self.socket, &mut [0])? else {
            return Err(RawErrno(libc::EPIPE));
        };
        tcp_socket(family.into())
            .and_then(|socket| self.send(&socket))
            .or_else(|_| sys::send_byte(self.socket, 0))
    }

    fn send(&self, fd: &Fd) -> sys::Result {
        /// A `cmsghdr` that carries one descriptor. Packed, since its length must not count
        /// padding.
        #[repr(C, packed)]
        struct OneFdMessage(usize, c_int, c_int, RawFd);
        const LEN: usize = size_of::<OneFdMessage>();
        let rights = OneFdMessage(LEN, libc::SOL_SOCKET, libc::SCM_RIGHTS, fd.raw());
        let data = [c"".as_ptr().expose_provenance(), 1];
        let (iov, control) =
            (data.as_ptr().expose_provenance(), (&raw const rights).expose_provenance());
        let (message, flags) =
            ([0, 0, iov, 1, control, LEN, 0], libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        // SAFETY: `message` is laid out as `struct msghdr`, and `data` as `struct iovec`. Both are
        // only read.
        unsafe { syscall!(SYS_sendmsg, self.socket, message.as_ptr(), flags) }.map(drop)
    }
}

fn tcp_socket(family: c_int) -> sys::Result<Fd> {
    let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_socket, family, kind, 0) }.map(Fd::adopt)
}
