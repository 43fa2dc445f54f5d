//! The IP sockets of a command that has allowed hosts or published ports, but no network namespace.
//!
//! The command may make TCP sockets, and nothing that it does connects one or makes it listen. The
//! broker puts a socket of its own in its place, which the command could not have tampered with, so no
//! call here blocks.
//!
//! Another thread can swap both the descriptor and the address of a call that is continued. So a `bind`
//! or `connect` of another family goes on only where Landlock refuses all TCP, and `listen`, which
//! Landlock does not govern, never does.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use libc::{AF_INET, AF_INET6, EACCES};
use rustix::io::{Errno, Result};
use rustix::net::AddressFamily;

use super::Server;
use super::caller::{Caller, Fields};
use super::listener::{Notification, Reply};
use super::nested::Layers;
use super::operand::same_inode;
use crate::exec::linux::bpf::{Action, Rule};
use crate::exec::linux::landlock::Abi;
use crate::exec::linux::seccomp::{is, masked, not};
use crate::exec::network::shared::Network;

/// What the broker's filter needs besides its rule for `bind`.
pub(super) fn rules() -> Vec<Rule> {
    let mut rules = vec![
        Rule::new(libc::SYS_connect, Action::Notify, []),
        Rule::new(libc::SYS_listen, Action::Notify, []),
    ];
    for family in [AF_INET, AF_INET6].map(|family| is(0, family)) {
        let refuse = Action::Fail(EACCES);
        let other_protocol = [family, not(is(2, 0)), not(is(2, libc::IPPROTO_TCP))];
        rules.push(Rule::new(
            libc::SYS_socket,
            refuse,
            [family, not(masked(1, 0xf, libc::SOCK_STREAM))],
        ));
        rules.push(Rule::new(libc::SYS_socket, refuse, other_protocol));
    }
    // TCP Fast Open connects without `connect`. This error says that it is turned off.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        let fast_open = masked(flags, libc::MSG_FASTOPEN, libc::MSG_FASTOPEN);
        rules.push(Rule::new(call, Action::Fail(libc::EOPNOTSUPP), [fast_open]));
    }
    // The broker's close of a socket that it has handed over may be the last, and must not linger. So
    // this reports success and does nothing.
    let linger = [is(1, libc::SOL_SOCKET), is(2, libc::SO_LINGER)];
    rules.push(Rule::new(libc::SYS_setsockopt, Action::Fail(0), linger));
    // Some of the other options send packets, as joining a multicast group does, or route them.
    let harmless: [(c_int, &[c_int]); 2] = [
        (
            libc::SOL_IP,
            &[libc::IP_TOS, libc::IP_TTL, libc::IP_RECVERR, libc::IP_BIND_ADDRESS_NO_PORT],
        ),
        (libc::SOL_IPV6, &[libc::IPV6_V6ONLY, libc::IPV6_TCLASS, libc::IPV6_UNICAST_HOPS]),
    ];
    for (level, options) in harmless {
        let is_other = options.iter().map(|option| not(is(2, *option))).chain([is(1, level)]);
        rules.push(Rule::new(libc::SYS_setsockopt, Action::Fail(libc::ENOPROTOOPT), is_other));
    }
    rules
}

/// What the command's sockets may reach.
pub(super) struct Sockets {
    pub(super) network: Arc<Network>,
    pub(super) abi: Abi,
}

impl Server {
    /// `None` leaves the call to be handled as it would be with no network.
    pub(super) fn handle_network(
        &self,
        notification: &Notification,
        caller: Caller<'_>,
    ) -> Option<Reply> {
        let Sockets { network, abi } = self.config.sockets.as_ref()?;
        let [fd, second, third, ..] = notification.arguments;
        let call = SocketCall { server: self, network, caller, id: notification.id, fd: fd as i32 };
        let result = match notification.call {
            libc::SYS_listen => call.listen(second as i32),
            libc::SYS_bind | libc::SYS_connect => {
                match read_address(caller, second, third as u32) {
                    Ok(Some(address)) if notification.call == libc::SYS_bind => call.bind(address),
                    Ok(Some(address)) => call.connect(address),
                    Ok(None) if abi.governs_tcp() => return None,
                    Ok(None) => Err(Errno::ACCESS),
                    Err(errno) => Err(errno),
                }
            }
            _ => return None,
        };
        Some(result.map_or_else(Reply::Fail, |()| Reply::Done))
    }
}

struct SocketCall<'a> {
    server: &'a Server,
    network: &'a Network,
    caller: Caller<'a>,
    id: u64,
    fd: i32,
}

impl SocketCall<'_> {
    fn connect(&self, address: SocketAddr) -> Result<()> {
        self.replace_with(|| self.network.connect(address))
    }

    /// Whatever address was asked for, the command gets the listener on the host's loopback.
    fn bind(&self, address: SocketAddr) -> Result<()> {
        let listener = self.network.published().get(&address.port()).ok_or(Errno::ACCESS)?;
        let ip = address.ip().to_canonical();
        if !(ip.is_loopback() || ip.is_unspecified()) {
            return Err(Errno::ADDRNOTAVAIL);
        }
        self.replace_with(|| rustix::io::fcntl_dupfd_cloexec(listener, 0))
    }

    fn listen(&self, backlog: i32) -> Result<()> {
        let stat = rustix::fs::fstat(self.caller.pin(self.fd)?)?;
        self.expect_waiting()?;
        for listener in self.network.published().values() {
            if same_inode(&rustix::fs::fstat(listener)?, &stat) {
                return rustix::net::listen(listener, backlog);
            }
        }
        let socket =
            self.caller.duplicate(self.fd, &self.server.closing).map_err(|_| Errno::ACCESS)?;
        self.expect_waiting()?;
        // A TCP socket that is not bound would be given a port on every interface.
        match rustix::net::sockopt::socket_domain(&*socket)? {
            AddressFamily::UNIX => rustix::net::listen(&*socket, backlog),
            _ => Err(Errno::ACCESS),
        }
    }

    /// Puts a socket in the place of the caller's, with the same `O_NONBLOCK` and `O_CLOEXEC`.
    fn replace_with(&self, socket: impl FnOnce() -> Result<OwnedFd>) -> Result<()> {
        // A Landlock layer that the command has put on itself may forbid this, and cannot be asked.
        if !matches!(self.server.domains.layers_of(self.caller.thread, false)?, Layers::None) {
            return Err(Errno::ACCESS);
        }
        let info = self.caller.read_file(&format!("fdinfo/{}", self.fd));
        let info =
            Fields(info.map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { errno })?);
        let flags = info.numbers("flags", 8).next().ok_or(Errno::BADF)? as c_int;
        self.expect_waiting()?;
        let socket = socket()?;
        rustix::io::ioctl_fionbio(&socket, flags & libc::O_NONBLOCK != 0)?;
        self.server.listener.replace_fd(
            self.id,
            socket,
            self.fd as u32,
            flags & libc::O_CLOEXEC != 0,
        )
    }

    fn expect_waiting(&self) -> Result<()> {
        if self.server.listener.is_waiting(self.id) { Ok(()) } else { Err(Errno::SRCH) }
    }
}

/// `None` for a family other than IPv4 and IPv6.
fn read_address(caller: Caller<'_>, pointer: u64, len: u32) -> Result<Option<SocketAddr>> {
    // `sockaddr_in6` up to its scope, which is optional.
    let mut bytes = [0; 24];
    let len = bytes.len().min(len as usize);
    caller.read(pointer, &mut bytes[..len])?;
    let [f0, f1, p0, p1, a, b, c, d, ipv6 @ ..] = bytes;
    let port = u16::from_be_bytes([p0, p1]);
    match (c_int::from(u16::from_ne_bytes([f0, f1])), len) {
        (AF_INET, 16..) => Ok(Some((Ipv4Addr::new(a, b, c, d), port).into())),
        (AF_INET6, 24) => Ok(Some((Ipv6Addr::from(ipv6), port).into())),
        (AF_INET | AF_INET6, _) => Err(Errno::INVAL),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use libc::*;

    use crate::exec::linux::bpf::{self, Action, tests::errno_of};

    #[test]
    fn the_filter_leaves_only_plain_tcp() {
        let table: &[(c_long, &[c_int], c_int)] = &[
            (SYS_socket, &[AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0], 0),
            (SYS_socket, &[AF_INET6, SOCK_STREAM, IPPROTO_TCP], 0),
            (SYS_socket, &[AF_UNIX, SOCK_DGRAM, 0], 0),
            (SYS_socket, &[AF_INET, SOCK_DGRAM, 0], EACCES),
            (SYS_socket, &[AF_INET6, SOCK_RAW, IPPROTO_TCP], EACCES),
            (SYS_socket, &[AF_INET, SOCK_STREAM, IPPROTO_SCTP], EACCES),
            (SYS_socket, &[AF_INET6, SOCK_STREAM, IPPROTO_MPTCP], EACCES),
            (SYS_sendto, &[3, 0, 0, MSG_NOSIGNAL], 0),
            (SYS_sendto, &[3, 0, 0, MSG_FASTOPEN | MSG_NOSIGNAL], EOPNOTSUPP),
            (SYS_sendmsg, &[3, 0, MSG_FASTOPEN], EOPNOTSUPP),
            (SYS_sendmmsg, &[3, 0, 1, MSG_FASTOPEN], EOPNOTSUPP),
            (SYS_setsockopt, &[3, SOL_TCP, TCP_NODELAY], 0),
            (SYS_setsockopt, &[3, SOL_IPV6, IPV6_V6ONLY], 0),
            (SYS_setsockopt, &[3, SOL_IP, IP_OPTIONS], ENOPROTOOPT),
            (SYS_setsockopt, &[3, SOL_IPV6, MCAST_JOIN_GROUP], ENOPROTOOPT),
        ];
        let filter = bpf::compile(super::rules(), Action::Allow);
        for (call, arguments, expected) in table {
            assert_eq!(
                errno_of(&filter, *call as u32, arguments),
                *expected,
                "call {call} with {arguments:?}"
            );
        }
    }
}
