//! The state that the network thread, the broker and the host's `Gateway` handle share.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::hosts::AllowedHosts;
pub(in crate::exec) use super::hosts::HostAndPort;
use super::log::{GatewayLog, Reason};
use super::names::{RESOLVER, StandIns};

/// The `listen` backlog, in which connections wait while the network thread is at its connection
/// limit. The kernel may lower it.
const BACKLOG: i32 = 4096;

/// How long a connection may wait to be accepted by the gateway.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(120);

/// What one command can reach.
pub(in crate::exec) struct Network {
    pub(super) hosts: AllowedHosts,
    pub(super) stand_ins: Mutex<StandIns>,
    pub(super) log: GatewayLog,
    /// The proxy's port on the command's loopback, or `None` if no host is allowed.
    pub(super) proxy_port: Option<u16>,
    /// The listener for each published port. Each listens on the host's `127.0.0.1`.
    pub(super) published: BTreeMap<u16, TcpListener>,
    /// The connections that the broker has made to the gateway and that the gateway has not yet
    /// accepted. Maps each source address to how to serve the connection, and when it was made.
    pub(super) expected: Mutex<HashMap<SocketAddr, (Arrival, Instant)>>,
    /// Opens tunnels to allowed hosts. The network thread sets it when it starts.
    pub(super) tunnel_opener: OnceLock<TunnelOpener>,
}

/// What the gateway does with a connection from the command.
pub(in crate::exec) enum Arrival {
    /// The gateway answers HTTP proxy requests on the connection.
    Proxy,
    /// The gateway answers DNS queries on the connection.
    Resolver,
    /// The gateway passes the connection to this closure, which hands it to the task that connects
    /// to the allowed host.
    Tunnel(Box<dyn FnOnce(TcpStream) + Send>),
}

/// Receives the result of connecting to an allowed host.
pub(in crate::exec) type Connected = mpsc::Receiver<Result<(), Errno>>;

pub(super) type TunnelOpener =
    Box<dyn Fn(HostAndPort) -> Result<(Connected, Arrival), Errno> + Send + Sync>;

/// Where the command's sockets are.
pub(super) enum SocketLocation {
    /// The sockets are in the command's own network namespace. The stream connects to the keeper,
    /// which creates sockets there.
    Namespace(UnixStream),
    /// The sockets are on the host's loopback. The value is the gateway's listener, if a host is
    /// allowed.
    Host(Option<TcpListener>),
}

impl Network {
    pub(in crate::exec) fn published(&self) -> &BTreeMap<u16, TcpListener> {
        &self.published
    }

    pub(in crate::exec) fn proxy_address(&self) -> Option<SocketAddr> {
        self.proxy_port.map(loopback)
    }

    /// Returns the gateway service, the proxy or the DNS server, that the command reaches at
    /// `address`.
    pub(in crate::exec) fn service_at(&self, address: SocketAddr) -> Option<Arrival> {
        let proxy = self.proxy_address()?;
        (address == proxy)
            .then_some(Arrival::Proxy)
            .or((address == RESOLVER).then_some(Arrival::Resolver))
    }

    pub(super) fn stand_ins(&self) -> MutexGuard<'_, StandIns> {
        self.stand_ins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Translates `address` to a destination, replacing a stand-in with its name. Returns `None` if
    /// the destination is not allowed.
    pub(in crate::exec) fn allowed_destination(&self, address: SocketAddr) -> Option<HostAndPort> {
        Some(self.stand_ins().destination_of(address)).filter(|it| self.hosts.allows(it))
    }

    /// Reports a connection to `address` as refused.
    pub(in crate::exec) fn refuse_connection(&self, address: SocketAddr) {
        let destination = self.stand_ins().destination_of(address);
        self.log.record(&destination, Reason::NotAllowed);
    }

    /// Has the network thread start to connect to `destination`.
    pub(in crate::exec) fn open_tunnel(
        &self,
        destination: HostAndPort,
    ) -> Result<(Connected, Arrival), Errno> {
        self.tunnel_opener.get().ok_or(Errno::NETDOWN)?(destination)
    }

    /// Records that the broker is connecting to the gateway from the address `source`, and that the
    /// gateway must serve that connection as `arrival`.
    pub(in crate::exec) fn expect(&self, source: SocketAddr, arrival: Arrival) {
        let mut expected = self.expected();
        if expected.len() >= BACKLOG as usize {
            expected.retain(|_, (_, made)| made.elapsed() < MAX_WAIT);
        }
        if expected.len() < 2 * BACKLOG as usize {
            expected.insert(source, (arrival, Instant::now()));
        }
    }

    /// Removes and returns what [`Self::expect`] recorded for `source`. Returns `None` if the
    /// broker did not connect from `source`. Any user of the machine can connect to a listener on
    /// the host's loopback, so this check keeps them from using the proxy and its upstream
    /// credentials.
    pub(in crate::exec) fn take_expected(&self, source: SocketAddr) -> Option<Arrival> {
        // Ignore a record older than `MAX_WAIT`. The broker's connection may have been abandoned,
        // and another process may now be using the same source port.
        let (arrival, made) = self.expected().remove(&source)?;
        (made.elapsed() < MAX_WAIT).then_some(arrival)
    }

    fn expected(&self) -> MutexGuard<'_, HashMap<SocketAddr, (Arrival, Instant)>> {
        self.expected.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(in crate::exec) fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Ties `socket` to the loopback interface. Only a process with `CAP_NET_RAW` can undo that.
#[allow(unsafe_code, reason = "rustix lacks this option")]
pub(in crate::exec) fn lock_to_loopback(socket: &OwnedFd) -> Result<(), Errno> {
    let (fd, name) = (socket.as_raw_fd(), c"lo");
    // SAFETY: the kernel reads the three bytes of `name`.
    match unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.as_ptr().cast(), 3)
    } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

pub(super) fn listen(port: u16) -> io::Result<TcpListener> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    // Tie the listener to `lo`. In the `landlock` tier the command gets this socket and those that
    // it accepts, and must not be able to reuse them to reach another machine.
    lock_to_loopback(&socket)?;
    // Set `SO_REUSEADDR`, or `bind` would fail while an earlier command's connections to this port
    // are in `TIME_WAIT`.
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &loopback(port))?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}
