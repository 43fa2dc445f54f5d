//! Which of a command's socket calls the broker must see.

use std::ffi::c_int;

use libc::{AF_INET, AF_INET6, AF_UNIX, EACCES};

use crate::exec::Tier;
use crate::exec::linux::assess::Assessment;
use crate::exec::linux::bpf::{FilterAction, FilterRule};
use crate::exec::linux::child::sys::{RawErrno, syscall};
use crate::exec::linux::landlock::Abi;
use crate::exec::linux::seccomp::{is, masked, not};

/// What the broker does for a command's sockets, if the command has a broker.
#[derive(Clone, Copy, Debug)]
pub(in crate::exec::linux) struct SocketScope {
    pub(super) abi: Abi,
    /// The command has no network namespace and was not granted the network. Its IP sockets are on
    /// the host's loopback, and the broker binds and connects them.
    pub(in crate::exec::linux) shares_loopback: bool,
    /// Whether the command has allowed hosts. The broker redirects each connection to such a host
    /// through the gateway.
    has_hosts: bool,
    pub(super) has_own_network: bool,
    pub(in crate::exec::linux) unix: UnixCheck,
}

/// Which mechanism keeps a command from connecting to the Unix sockets that it may not reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::exec::linux) enum UnixCheck {
    /// Landlock or the namespaces block Unix sockets outside the sandbox, and the broker checks
    /// nothing. If the `outside-sockets` guarantee is waived, such sockets may stay reachable.
    Kernel,
    /// Landlock and the broker both check, because a rule may deny the path of a socket. In a
    /// directory with rules, Landlock lets the command connect only to sockets that the command
    /// created. The broker makes the `connect` to any other socket that the rules allow.
    Shared,
    /// This kernel's Landlock cannot restrict sockets by path, so the broker makes every `connect`.
    /// The command may not create a Unix datagram socket, because `sendmsg` on one could send to
    /// any path without a check.
    Broker,
    /// Neither Landlock nor a broker can check sockets, so the command may create only connected
    /// socket pairs.
    Refused,
}

impl SocketScope {
    /// `hides_contents` says whether the broker enforces a rule that may deny a socket.
    pub(in crate::exec::linux) fn new(assessment: &Assessment<'_>, hides_contents: bool) -> Self {
        let Assessment { tier, abi, plan, .. } = *assessment;
        let has_broker = plan.broker.is_ok();
        let shares_loopback = has_broker && tier != Tier::Namespaces && !plan.request.network;
        let hides_contents = hides_contents && has_broker;
        let leaks = assessment.sockets_leak() && !assessment.waives_outside_sockets();
        let unix = if hides_contents && abi.governs_socket_paths() {
            UnixCheck::Shared
        } else if !hides_contents && !leaks {
            UnixCheck::Kernel
        } else if shares_loopback || (has_broker && can_duplicate()) {
            UnixCheck::Broker
        } else {
            UnixCheck::Refused
        };
        Self {
            abi,
            shares_loopback,
            has_hosts: has_broker && !plan.request.network_grants.hosts.is_empty(),
            has_own_network: assessment.own_network(),
            unix,
        }
    }

    pub(super) fn checks_tcp(self) -> bool {
        self.shares_loopback || self.has_hosts
    }

    /// Whether checking the command's sockets needs a broker, even if nothing else does.
    pub(in crate::exec::linux) fn needs_broker(self) -> bool {
        self.checks_tcp() || self.unix == UnixCheck::Broker
    }

    /// Returns the seccomp rules for socket calls. The rule for `bind` is added separately.
    pub(in crate::exec::linux::broker) fn rules(self) -> Vec<FilterRule> {
        let mut rules = if self.shares_loopback { loopback_rules() } else { Vec::new() };
        if self.needs_broker() || self.unix == UnixCheck::Shared {
            rules.push(FilterRule::new(libc::SYS_connect, FilterAction::Notify, []));
        }
        if self.shares_loopback || self.unix == UnixCheck::Shared {
            // `send` is a `sendto` with an address length of 0, and needs no check.
            rules.push(FilterRule::new(libc::SYS_sendto, FilterAction::Notify, [not(is(5, 0))]));
        }
        if self.unix == UnixCheck::Broker {
            let [stream, packets] =
                [libc::SOCK_STREAM, libc::SOCK_SEQPACKET].map(|kind| not(masked(1, 0xf, kind)));
            for call in [libc::SYS_socket, libc::SYS_socketpair] {
                rules.push(FilterRule::new(
                    call,
                    FilterAction::Fail(EACCES),
                    [is(0, AF_UNIX), stream, packets],
                ));
            }
        }
        rules
    }
}

/// Whether the broker may copy a command's descriptor with `pidfd_getfd`. Docker's default seccomp
/// profile refuses that call.
pub(super) fn can_duplicate() -> bool {
    // SAFETY: takes no pointer.
    matches!(unsafe { syscall!(SYS_pidfd_getfd, -1_isize, 0, 0) }, Err(RawErrno(libc::EBADF)))
}

/// The IP options that a command may set with `setsockopt` if it shares the host's loopback. The
/// rest are refused, because some of them send packets (as joining a multicast group does) or
/// change the route that packets take.
const IP_OPTIONS: &[c_int] = &[
    libc::IP_BIND_ADDRESS_NO_PORT,
    libc::IP_FREEBIND,
    libc::IP_MTU_DISCOVER,
    libc::IP_MULTICAST_ALL,
    libc::IP_MULTICAST_LOOP,
    libc::IP_MULTICAST_TTL,
    libc::IP_PKTINFO,
    libc::IP_RECVERR,
    libc::IP_RECVTOS,
    libc::IP_RECVTTL,
    libc::IP_TOS,
    libc::IP_TTL,
];
const IPV6_OPTIONS: &[c_int] = &[
    libc::IPV6_MTU_DISCOVER,
    libc::IPV6_MULTICAST_ALL,
    libc::IPV6_MULTICAST_HOPS,
    libc::IPV6_MULTICAST_LOOP,
    libc::IPV6_RECVERR,
    libc::IPV6_RECVHOPLIMIT,
    libc::IPV6_RECVPKTINFO,
    libc::IPV6_RECVTCLASS,
    libc::IPV6_TCLASS,
    libc::IPV6_UNICAST_HOPS,
    libc::IPV6_V6ONLY,
];

fn loopback_rules() -> Vec<FilterRule> {
    let mut rules = vec![FilterRule::new(libc::SYS_listen, FilterAction::Notify, [])];
    for family in [AF_INET, AF_INET6].map(|family| is(0, family)) {
        for (kind, own) in
            [(libc::SOCK_STREAM, libc::IPPROTO_TCP), (libc::SOCK_DGRAM, libc::IPPROTO_UDP)]
        {
            for protocol in [0, own] {
                let when = [family, masked(1, 0xf, kind), is(2, protocol)];
                rules.push(FilterRule::new(libc::SYS_socket, FilterAction::Notify, when));
            }
        }
        rules.push(FilterRule::new(libc::SYS_socket, FilterAction::Fail(EACCES), [family]));
    }
    // TCP Fast Open would connect without a `connect` call. `EOPNOTSUPP` tells the program that
    // Fast Open is turned off.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        let fast_open = masked(flags, libc::MSG_FASTOPEN, libc::MSG_FASTOPEN);
        rules.push(FilterRule::new(call, FilterAction::Fail(libc::EOPNOTSUPP), [fast_open]));
    }
    let deferred_connect = [is(1, libc::SOL_TCP), is(2, libc::TCP_FASTOPEN_CONNECT)];
    rules.push(FilterRule::new(
        libc::SYS_setsockopt,
        FilterAction::Fail(libc::EOPNOTSUPP),
        deferred_connect,
    ));
    let harmless = [(libc::SOL_IP, IP_OPTIONS), (libc::SOL_IPV6, IPV6_OPTIONS)];
    for (level, options) in harmless {
        let is_other = options.iter().map(|option| not(is(2, *option))).chain([is(1, level)]);
        rules.push(FilterRule::new(
            libc::SYS_setsockopt,
            FilterAction::Fail(libc::ENOPROTOOPT),
            is_other,
        ));
    }
    rules
}

#[cfg(test)]
mod tests {
    use libc::*;

    use super::{Abi, SocketScope, UnixCheck};
    use crate::exec::linux::bpf::{self, FilterAction, tests::errno_of};

    #[test]
    fn the_filter_leaves_only_the_sockets_that_the_broker_can_check() {
        const BROKER: c_int = (SECCOMP_RET_USER_NOTIF ^ SECCOMP_RET_ERRNO) as c_int;
        let table: &[(c_long, &[c_int], c_int)] = &[
            (SYS_socket, &[AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0], BROKER),
            (SYS_socket, &[AF_INET6, SOCK_STREAM, IPPROTO_TCP], BROKER),
            (SYS_socket, &[AF_UNIX, SOCK_STREAM, 0], 0),
            (SYS_socket, &[AF_UNIX, SOCK_DGRAM, 0], EACCES),
            (SYS_socketpair, &[AF_UNIX, SOCK_RAW, 0], EACCES),
            (SYS_socket, &[AF_INET, SOCK_DGRAM, 0], BROKER),
            (SYS_socket, &[AF_INET, SOCK_DGRAM, IPPROTO_ICMP], EACCES),
            (SYS_socket, &[AF_INET6, SOCK_RAW, IPPROTO_TCP], EACCES),
            (SYS_socket, &[AF_INET, SOCK_STREAM, IPPROTO_SCTP], EACCES),
            (SYS_socket, &[AF_INET6, SOCK_STREAM, IPPROTO_MPTCP], EACCES),
            (SYS_connect, &[], BROKER),
            (SYS_sendto, &[3, 0, 0, MSG_NOSIGNAL], 0),
            (SYS_sendto, &[3, 0, 0, MSG_FASTOPEN | MSG_NOSIGNAL], EOPNOTSUPP),
            (SYS_sendmsg, &[3, 0, MSG_FASTOPEN], EOPNOTSUPP),
            (SYS_sendmmsg, &[3, 0, 1, MSG_FASTOPEN], EOPNOTSUPP),
            (SYS_setsockopt, &[3, SOL_TCP, TCP_NODELAY], 0),
            (SYS_setsockopt, &[3, SOL_IPV6, IPV6_V6ONLY], 0),
            (SYS_setsockopt, &[3, SOL_IP, IP_OPTIONS], ENOPROTOOPT),
            (SYS_setsockopt, &[3, SOL_IPV6, MCAST_JOIN_GROUP], ENOPROTOOPT),
        ];
        let scope = SocketScope {
            abi: Abi(2),
            shares_loopback: true,
            has_hosts: false,
            has_own_network: false,
            unix: UnixCheck::Broker,
        };
        let filter = bpf::compile(scope.rules(), FilterAction::Allow);
        for (call, arguments, expected) in table {
            let errno = errno_of(&filter, *call as u32, arguments);
            assert_eq!(errno, *expected, "call {call} with {arguments:?}");
        }
    }
}
