//! Lists the sockets on a port of the host's network. See sock_diag(7).

use std::net::{Ipv4Addr, Ipv6Addr};

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::tables::{SocketRow, Transport};

const SOCK_DIAG_BY_FAMILY: u16 = 20;

/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;

/// Lists the TCP listeners or the UDP sockets on `port`, for IPv4 and IPv6. Fails if the kernel
/// lacks the `tcp_diag` or `udp_diag` module.
pub(super) fn bound_sockets(transport: Transport, port: u16) -> Result<Vec<SocketRow>> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    for family in [libc::AF_INET, libc::AF_INET6] {
        net::send(&socket, &request(family as u8, transport, port), SendFlags::empty())?;
        'dump: loop {
            // `DONTWAIT` loses nothing, because the kernel queues each part of a dump before `send`
            // or the previous `recv` returns.
            let (len, _) = net::recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT)?;
            let mut rest = &buffer[..len];
            while !rest.is_empty() {
                let len = (u32::from_ne_bytes(field(rest, 0)?) as usize).max(HEADER);
                let body = rest.get(HEADER..len).ok_or(Errno::IO)?;
                match u16::from_ne_bytes(field(rest, 4)?) {
                    SOCK_DIAG_BY_FAMILY if field(body, 4)? == port.to_be_bytes() => {
                        found.push(row(body)?)
                    }
                    SOCK_DIAG_BY_FAMILY => {}
                    kind if kind == libc::NLMSG_DONE as u16 && field(body, 0)? == [0; 4] => {
                        break 'dump;
                    }
                    _ => return Err(Errno::OPNOTSUPP),
                }
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
    Ok(found)
}

/// Builds a dump request: a `struct nlmsghdr` followed by a `struct inet_diag_req_v2`.
fn request(family: u8, transport: Transport, port: u16) -> Vec<u8> {
    const LEN: u32 = HEADER as u32 + 56;
    const TCP_LISTEN: u32 = 10;
    let (protocol, states) = match transport {
        Transport::Tcp => (libc::IPPROTO_TCP, 1 << TCP_LISTEN),
        Transport::Udp => (libc::IPPROTO_UDP, u32::MAX),
    };
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let header =
        [&LEN.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
    let body =
        [&[family, protocol as u8, 0, 0][..], &states.to_ne_bytes(), &port.to_be_bytes(), &[0; 46]];
    [header.concat(), body.concat()].concat()
}

/// Reads a `struct inet_diag_msg`.
fn row(body: &[u8]) -> Result<SocketRow> {
    let ip = match field(body, 0)? == [libc::AF_INET as u8] {
        true => Ipv4Addr::from(field::<4>(body, 8)?).into(),
        false => Ipv6Addr::from(field::<16>(body, 8)?).to_canonical(),
    };
    Ok(SocketRow { ip, inode: u32::from_ne_bytes(field(body, 68)?).into() })
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::IO)
}
