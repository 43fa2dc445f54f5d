//! TCP for a command that shares the host's loopback, or that has allowed hosts.
//!
//! On the host's loopback, the broker creates each of the command's TCP sockets and ties it to `lo`
//! with `SO_BINDTODEVICE`, which only a privileged process can undo. The socket then neither sends
//! nor receives on another interface, even if it listens on `0.0.0.0`. The broker connects it only
//! to a listener that the command has bound, or to the gateway.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{set_ipv6_v6only, set_socket_reuseaddr, socket_domain};
use rustix::net::{AddressFamily, SocketFlags, SocketType, getpeername, getsockname};

use super::super::Server;
use super::super::caller::Caller;
use super::super::listener::{CallReply, Notification};
use super::Sockets;
use super::scope::can_duplicate;
use super::tables::{SocketRow, Transport};
use super::worker::{SLICE, SocketCall, is_blocking, send_deadline, set_option};
use crate::exec::linux::child::sys::syscall;
use crate::exec::network::shared::{Arrival, HostAndPort, Network, lock_to_loopback, loopback};

/// The most duplicates of the command's sockets that the broker keeps in `OwnSockets::kept`, which
/// is used if `pidfd_getfd` is blocked. Beyond this, the broker drops the oldest duplicate.
const MAX_KEPT: usize = 256;

/// The most sockets that are remembered for one port. `SO_REUSEPORT` lets several listen on it.
const MAX_PER_PORT: usize = 256;

/// How long a non-blocking `connect` waits to learn whether an allowed host accepts the connection.
/// After this time the `connect` succeeds, and a later failure resets the connection.
const NONBLOCKING_WAIT: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct BoundSocket {
    inode: u64,
    /// `IPV6_V6ONLY`, which cannot change after `bind`.
    is_ipv6_only: bool,
}

/// The destination that the broker chooses for a `connect`.
pub(super) enum Route {
    /// Connect to one of the command's own listeners.
    Own(SocketAddr),
    /// Connect to the gateway's proxy or DNS server.
    Gateway(Arrival),
    /// Connect to an allowed host through the gateway.
    Tunnel(HostAndPort),
    /// Fail as for a closed port, because the address is on the loopback and nothing listens there.
    Closed,
}

impl Sockets {
    fn network(&self) -> Result<&Network> {
        self.network.as_deref().ok_or(Errno::ACCESS)
    }

    /// Decides where a `connect` to `address` goes. Returns `None` if the call can proceed
    /// unchanged in the command's own network namespace.
    pub(super) fn route(&self, caller: Caller<'_>, address: SocketAddr) -> Result<Option<Route>> {
        let (network, port) = (self.network()?, address.port());
        // Linux treats a `connect` to `0.0.0.0` or `::` as a `connect` to the loopback address.
        let ip = match address.ip().to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let address = SocketAddr::new(ip, port);
        if let Some(service) = network.service_at(address) {
            return Ok((self.scope.shares_loopback || !ip.is_loopback())
                .then_some(Route::Gateway(service)));
        }
        let allowed = network.allowed_destination(address);
        if !ip.is_loopback() {
            if allowed.is_none() {
                network.refuse_connection(address);
                return if self.scope.shares_loopback { Err(Errno::ACCESS) } else { Ok(None) };
            }
            return Ok(allowed.map(Route::Tunnel));
        }
        if !self.scope.shares_loopback && allowed.is_none() {
            return Ok(None);
        }
        if self.scope.shares_loopback && network.published().contains_key(&port) {
            return Ok(Some(Route::Own(loopback(port))));
        }
        let mut listeners = self.on_port(caller, Transport::Tcp, port)?;
        // A listener on `::` accepts IPv4 too, unless it has `IPV6_V6ONLY`. The kernel's table does
        // not show that option, so it is checked below from the broker's own records.
        listeners.retain(|it| {
            it.ip == ip || (it.ip.is_unspecified() && (it.ip.is_ipv6() || ip.is_ipv4()))
        });
        if let (IpAddr::V4(_), Some(own)) = (ip, self.state().ports.get(&(Transport::Tcp, port))) {
            listeners
                .retain(|it| !own.contains(&BoundSocket { inode: it.inode, is_ipv6_only: true }));
        }
        let is_own =
            |inode| !self.scope.shares_loopback || self.has_bound(Transport::Tcp, port, inode);
        if !listeners.is_empty() && listeners.iter().all(|listener| is_own(listener.inode)) {
            return Ok(self.scope.shares_loopback.then_some(Route::Own(address)));
        }
        match allowed {
            Some(destination) => Ok(Some(Route::Tunnel(destination))),
            None if listeners.is_empty() => Ok(Some(Route::Closed)),
            None => {
                network.refuse_connection(address);
                Err(Errno::ACCESS)
            }
        }
    }

    pub(super) fn has_bound(&self, transport: Transport, port: u16, inode: u64) -> bool {
        self.state()
            .ports
            .get(&(transport, port))
            .is_some_and(|all| all.iter().any(|it| it.inode == inode))
    }

    /// Records that the command has bound `socket` to its current port.
    pub(super) fn note_port(&self, transport: Transport, socket: &OwnedFd) -> Result<()> {
        let (port, inode) = (local_address(socket)?.port(), rustix::fs::fstat(socket)?.st_ino);
        let bound = BoundSocket {
            inode,
            is_ipv6_only: rustix::net::sockopt::ipv6_v6only(socket) == Ok(true),
        };
        let mut state = self.state();
        let inodes = state.ports.entry((transport, port)).or_default();
        if !inodes.contains(&bound) {
            inodes.truncate(MAX_PER_PORT - 1);
            inodes.push_front(bound);
        }
        Ok(())
    }

    /// The broker's copy of the caller's socket `fd`, if it has kept one.
    pub(super) fn kept(&self, caller: Caller<'_>, fd: i32) -> Result<Option<Arc<OwnedFd>>> {
        let inode = socket_inode(caller, fd)?;
        Ok(self
            .state()
            .kept
            .iter()
            .find(|(kept, _)| *kept == inode)
            .map(|(_, socket)| socket.clone()))
    }

    /// Drops the broker's copies of the sockets that `is_needless` selects, so that each socket
    /// closes when the command closes its own descriptor.
    fn release(&self, is_needless: impl Fn(&Arc<OwnedFd>) -> bool) {
        let mut state = self.state();
        let released;
        (released, state.kept) = state.kept.drain(..).partition(|(_, it)| is_needless(it));
        // With `SO_LINGER`, `close` can block, so release the lock first.
        drop(state);
        drop(released);
    }
}

impl Server {
    /// Handles `listen`. The kernel executes the call, so that the clients of a Unix socket see the
    /// caller's credentials in `SO_PEERCRED`. That cannot expose a TCP socket to the network, since
    /// each is tied to the interface `lo`. The broker first binds an unbound TCP socket to a port,
    /// so that it can record the port as the command's.
    pub(super) fn listen(&self, notification: &Notification) -> Result<CallReply> {
        self.in_worker(notification, |call| {
            let Some(socket) = call.socket()? else { return Ok(CallReply::Continue) };
            if let Ok(local) = local_address(&socket)
                && is_stream(&socket)?
            {
                if local.port() == 0 && bind_any_port(&socket, local).is_ok() {
                    call.sockets.note_port(Transport::Tcp, &socket)?;
                }
                call.sockets.release(|kept| Arc::ptr_eq(kept, &socket));
            }
            Ok(CallReply::Continue)
        })
    }
}

impl SocketCall<'_> {
    pub(super) fn make_ip_socket(&self) -> Result<CallReply> {
        let [family, kind, ..] = self.notification.arguments.map(|argument| argument as c_int);
        // SAFETY: takes no pointer, and the new descriptor is this thread's own.
        let socket: OwnedFd = unsafe {
            let made = syscall!(SYS_socket, family, kind | libc::SOCK_CLOEXEC, 0);
            let made = made.map_err(|errno| Errno::from_raw_os_error(errno.0))?;
            std::os::fd::FromRawFd::from_raw_fd(made as c_int)
        };
        lock_to_loopback(&socket)?;
        if !is_stream(&socket)? {
            super::udp::seal(&socket)?;
        }
        if !can_duplicate() {
            let copy = Arc::new(rustix::io::fcntl_dupfd_cloexec(&socket, 0)?);
            let inode = rustix::fs::fstat(&socket)?.st_ino;
            let mut state = self.sockets.state();
            state.kept.push_front((inode, copy));
            let oldest = (state.kept.len() > MAX_KEPT).then(|| state.kept.pop_back());
            drop(state);
            drop(oldest);
        }
        Ok(CallReply::File {
            fd: socket,
            close_on_exec: kind & libc::SOCK_CLOEXEC != 0,
            is_writable: true,
        })
    }

    pub(super) fn bind_ip(&self, address: SocketAddr) -> Result<CallReply> {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        let socket = self.socket()?.ok_or(Errno::INVAL)?;
        if !(ip.is_loopback() || ip.is_unspecified()) {
            return Err(Errno::ADDRNOTAVAIL);
        }
        if port != 0 {
            // Drop the broker's duplicates of earlier sockets on this port. The command may have
            // closed such a socket, and the duplicate would then make this `bind` fail with
            // `EADDRINUSE`.
            self.sockets.release(|kept| {
                local_address(kept).is_ok_and(|it| it.port() == port)
                    && is_stream(kept) == is_stream(&socket)
            });
        }
        if !is_stream(&socket)? {
            return self.bind_udp(&socket, address);
        }
        if let Some(listener) = self.sockets.network()?.published().get(&port) {
            self.sockets.release(|kept| Arc::ptr_eq(kept, &socket));
            let listener = self.under_layers(|| rustix::io::fcntl_dupfd_cloexec(listener, 0))?;
            return self.replace_with(listener);
        }
        if port != 0 {
            self.expect_no_host_listener(address)?;
        }
        self.under_layers(|| rustix::net::bind(&*socket, &address))?;
        self.sockets.note_port(Transport::Tcp, &socket).map(|()| CallReply::Done)
    }

    /// Fails with `EADDRINUSE` if a server on the host listens on the port of `address`. Otherwise
    /// the command could steal that server's clients, through `SO_REUSEPORT` or by listening on
    /// `::1` while the server has `127.0.0.1`.
    fn expect_no_host_listener(&self, address: SocketAddr) -> Result<()> {
        let port = address.port();
        let is_hosts = |row: &SocketRow| {
            (row.ip.is_loopback() || row.ip.is_unspecified())
                && !self.sockets.has_bound(Transport::Tcp, port, row.inode)
        };
        if self.sockets.on_port(self.caller, Transport::Tcp, port)?.iter().any(is_hosts) {
            return Err(Errno::ADDRINUSE);
        }
        if self.sockets.state().ports.contains_key(&(Transport::Tcp, port)) {
            return Ok(());
        }
        // A listing of sockets can miss a row while the table changes. Confirm with a trial `bind`
        // without `SO_REUSEPORT`, which reliably detects a conflict.
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let probe =
            rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        set_socket_reuseaddr(&probe, true)?;
        rustix::net::bind(&probe, &address)
    }

    /// Connects the caller's socket along `route`. `wanted` is the address that the caller passed.
    pub(super) fn connect_tcp(&self, wanted: SocketAddr, route: Route) -> Result<CallReply> {
        let Some(socket) = self.socket()? else {
            // `pidfd_getfd` is blocked. On the host's loopback, the broker then keeps a copy of
            // each socket until it is connected, so a socket with no copy is already connected.
            return Err(if self.sockets.scope.shares_loopback {
                Errno::ISCONN
            } else {
                Errno::NETUNREACH
            });
        };
        let in_family = |to: SocketAddr| match (wanted, to.ip()) {
            (SocketAddr::V6(_), IpAddr::V4(ip)) => (ip.to_ipv6_mapped(), to.port()).into(),
            _ => to,
        };
        let is_stream = is_stream(&socket)?;
        // Nothing can listen on port 0, so connecting to it makes the kernel return its usual
        // result for a closed port. If the socket is already connected, the kernel ignores the
        // address.
        let closed = in_family(loopback(0));
        let result = match route {
            // Connect a UDP socket to the address that the caller passed. Its datagrams cannot
            // leave the command's network namespace.
            _ if !is_stream && self.sockets.scope.has_own_network => self.connect(&socket, &wanted),
            // Refuse to connect a UDP socket on the host's loopback. The socket is shut down for
            // writing, so it can send only through a `sendto` that the broker performs.
            _ if !is_stream => Err(Errno::ACCESS),
            _ if getpeername(&*socket).is_ok() => self.connect(&socket, &closed),
            Route::Closed if wanted.ip() == Ipv6Addr::LOCALHOST => {
                self.connect(&socket, &SocketAddr::new(wanted.ip(), 0))
            }
            Route::Closed => self.connect(&socket, &closed),
            Route::Own(to) => {
                if wanted.ip() == Ipv6Addr::LOCALHOST && to.is_ipv4() {
                    let _ = set_ipv6_v6only(&*socket, false);
                }
                self.connect(&socket, &in_family(to))
            }
            Route::Gateway(service) => self.connect_to_gateway(&socket, in_family, service),
            Route::Tunnel(destination) => {
                let arrival = self.open_tunnel(&socket, destination)?;
                self.connect_to_gateway(&socket, in_family, arrival)
            }
        };
        if result == Err(Errno::INPROGRESS) && getpeername(&*socket).is_ok() || result.is_ok() {
            self.sockets.release(|kept| Arc::ptr_eq(kept, &socket));
        }
        result.map(|()| CallReply::Done)
    }

    /// Has the gateway connect to `destination`, and waits for the result.
    fn open_tunnel(&self, socket: &OwnedFd, destination: HostAndPort) -> Result<Arrival> {
        let (connected, arrival) =
            self.under_layers(|| self.sockets.network()?.open_tunnel(destination))?;
        let deadline = match is_blocking(socket)? {
            true => send_deadline(socket)?,
            false => Some(Instant::now() + NONBLOCKING_WAIT),
        };
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            match connected.recv_timeout(SLICE) {
                Ok(result) => return result.map(|()| arrival),
                Err(RecvTimeoutError::Disconnected) => return Err(Errno::NETDOWN),
                Err(RecvTimeoutError::Timeout) if deadline.is_some() => self.expect_waiting()?,
                Err(RecvTimeoutError::Timeout) => self.expect_no_signal()?,
            }
        }
        Ok(arrival)
    }

    /// Connects `socket` to the gateway. The gateway identifies a connection by its source address,
    /// so this first binds the socket and tells the gateway to expect that address.
    fn connect_to_gateway(
        &self,
        socket: &OwnedFd,
        in_family: impl Fn(SocketAddr) -> SocketAddr,
        arrival: Arrival,
    ) -> Result<()> {
        let network = self.sockets.network()?;
        let gateway = network.proxy_address().ok_or(Errno::ACCESS)?;
        if socket_domain(socket)? == AddressFamily::INET6 {
            // The gateway listens on IPv4, so clear `IPV6_V6ONLY` to reach it by an IPv4-mapped
            // address.
            let _ = set_ipv6_v6only(socket, false);
        }
        if local_address(socket)?.port() == 0 {
            bind_any_port(socket, in_family(loopback(0)))?;
        }
        let local = local_address(socket)?;
        let source = match local.ip().to_canonical() {
            ip if ip.is_unspecified() => loopback(local.port()),
            ip => SocketAddr::new(ip, local.port()),
        };
        network.expect(source, arrival);
        let result = self.connect(socket, &in_family(gateway));
        if result.is_err_and(|errno| errno != Errno::INPROGRESS) {
            network.take_expected(source);
        }
        result
    }
}

/// Binds `socket` to a port that the kernel chooses. Clears `IP_BIND_ADDRESS_NO_PORT` first, which
/// would delay the choice until `connect`.
fn bind_any_port(socket: &OwnedFd, address: SocketAddr) -> Result<()> {
    set_option(socket.as_raw_fd(), libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, &0_i32)?;
    rustix::net::bind(socket, &address)
}

fn is_stream(socket: &OwnedFd) -> Result<bool> {
    Ok(rustix::net::sockopt::socket_type(socket)? == SocketType::STREAM)
}

/// Returns the address that `socket` is bound to. Fails for a socket that is neither IPv4 nor IPv6.
pub(super) fn local_address(socket: &OwnedFd) -> Result<SocketAddr> {
    getsockname(socket)?.try_into()
}

pub(super) fn socket_inode(caller: Caller<'_>, fd: i32) -> Result<u64> {
    // Map every negative `fd` to -1, because `pin` would treat `AT_FDCWD` as the working directory.
    let stat = rustix::fs::fstat(caller.pin(fd.max(-1))?)?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Socket => Ok(stat.st_ino),
        _ => Err(Errno::NOTSOCK),
    }
}
