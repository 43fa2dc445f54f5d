//! What the network thread, the broker and the host's handle all refer to.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::hosts::AllowedHosts;
use super::log::{Log, Reason};

/// Connections wait here while the thread is at its limit. The kernel may lower it.
const BACKLOG: i32 = 4096;

/// How long a connection may wait to be accepted by the proxy.
const MAX_WAIT: Duration = Duration::from_secs(120);

/// What one command can reach.
pub(in crate::exec) struct Network {
    pub(super) hosts: AllowedHosts,
    pub(super) log: Log,
    /// Where the command finds the proxy on its loopback. There is none if no host is allowed.
    pub(super) proxy_port: Option<u16>,
    /// The listeners on the host's loopback, by port.
    pub(super) published: BTreeMap<u16, TcpListener>,
    /// The local ends of the broker's connections to the proxy that are yet to be accepted, and when
    /// each was made.
    pub(super) expected: Mutex<HashMap<SocketAddr, Instant>>,
}

/// Where the command's sockets are.
pub(super) enum Side {
    /// In a namespace of its own. This leads to the keeper, which makes sockets there.
    Namespace(UnixStream),
    /// On the host's loopback, like the proxy's listener.
    Host(Option<TcpListener>),
}

impl Network {
    pub(in crate::exec) fn published(&self) -> &BTreeMap<u16, TcpListener> {
        &self.published
    }

    /// For the broker: a new connection to `address`, if that is the proxy or a published port. It
    /// does not block, so the handshake may not be over.
    pub(in crate::exec) fn connect(&self, address: SocketAddr) -> Result<OwnedFd, Errno> {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        let is_proxy = self.proxy_port == Some(port);
        if !(ip.is_loopback() && (is_proxy || self.published.contains_key(&port))) {
            self.log.record(&address.into(), Reason::Direct);
            return Err(Errno::ACCESS);
        }
        let socket = tcp_socket()?;
        // Held from before `connect`, or the proxy could accept a connection that it does not know yet.
        let mut expected = self.expected();
        match rustix::net::connect(&socket, &loopback(port)) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(errno),
        }
        if is_proxy {
            expected.insert(rustix::net::getsockname(&socket)?.try_into()?, Instant::now());
        }
        Ok(socket)
    }

    /// Whether the broker connected from `peer`. Any user of the machine can reach the host's loopback,
    /// and must not get to use the proxy, or the upstream proxy's credentials.
    pub(super) fn take_expected(&self, peer: SocketAddr) -> bool {
        // A connection that was abandoned leaves its port free for anyone.
        self.expected().remove(&peer).is_some_and(|made| made.elapsed() < MAX_WAIT)
    }

    fn expected(&self) -> MutexGuard<'_, HashMap<SocketAddr, Instant>> {
        self.expected.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn tcp_socket() -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)
}

pub(super) fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = tcp_socket()?;
    // An earlier command's connections may still be in `TIME_WAIT`.
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &loopback(port))?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}
