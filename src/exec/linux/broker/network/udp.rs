//! UDP for a command that shares the host's loopback.
//!
//! `sendmsg` can name any destination, interface or source route, and cannot be checked without a
//! race. So the broker permanently shuts down each of the command's UDP sockets for writing. The
//! broker performs each `sendto` itself, from a short-lived socket with the same address, and only
//! to one of the command's sockets. A locked socket filter drops every datagram that the broker did
//! not send.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::PoisonError;

use libc::{BPF_ABS, BPF_ALU, BPF_B, BPF_JA, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_RSH, BPF_W};
use rustix::io::{Errno, Result};
use rustix::net::{self, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

use super::super::listener::CallReply;
use super::tables::Transport;
use super::tcp::local_address;
use super::worker::{SocketCall, set_option};
use crate::exec::network::shared::lock_to_loopback;

/// The IP time to live (TTL) by which the socket filter recognizes the broker's datagrams. No
/// system uses this value as its default TTL.
const MARK: u8 = 77;

/// Keeps a new socket from sending, and from receiving anything but the broker's datagrams.
pub(super) fn seal(socket: &OwnedFd) -> Result<()> {
    const LOOPBACK_INDEX: i32 = 1;
    let step =
        |code: u32, k: i32, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k: k as u32 };
    let load_header = |offset| step(BPF_LD | BPF_B | BPF_ABS, libc::SKF_NET_OFF + offset, 0, 0);
    let mut program = [
        step(BPF_LD | BPF_W | BPF_ABS, libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX, 0, 0),
        step(BPF_JMP | BPF_JEQ, LOOPBACK_INDEX, 0, 8),
        // The TTL is at offset 8 of an IPv4 header and offset 7 of an IPv6 header, so read the IP
        // version first.
        load_header(0),
        step(BPF_ALU | BPF_RSH, 4, 0, 0),
        step(BPF_JMP | BPF_JEQ, 4, 0, 2),
        load_header(8),
        step(BPF_JMP | BPF_JA, 1, 0, 0),
        load_header(7),
        step(BPF_JMP | BPF_JEQ, MARK.into(), 0, 1),
        step(BPF_RET, -1, 0, 0),
        step(BPF_RET, 0, 0, 0),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    set_option(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &filter)?;
    set_option(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &1_i32)?;
    match net::shutdown(socket, Shutdown::Write) {
        // Linux returns `ENOTCONN` for an unconnected socket, but still shuts it down.
        Ok(()) | Err(Errno::NOTCONN) => Ok(()),
        Err(errno) => Err(errno),
    }
}

impl SocketCall<'_> {
    pub(super) fn bind_udp(&self, socket: &OwnedFd, address: SocketAddr) -> Result<CallReply> {
        let _turn = self.sockets.loopback.udp_turn.lock().unwrap_or_else(PoisonError::into_inner);
        if address.port() != 0 && self.count_own_udp(address.port())?.is_none() {
            return Err(Errno::ADDRINUSE);
        }
        self.under_layers(|| net::bind(socket, &address))?;
        self.sockets.note_port(Transport::Udp, socket).map(|()| CallReply::Done)
    }

    /// Counts the UDP sockets that are bound to `port`. Returns `None` if any of them is not the
    /// command's.
    fn count_own_udp(&self, port: u16) -> Result<Option<usize>> {
        let rows = self.sockets.on_port(self.caller, Transport::Udp, port)?;
        let is_own = |inode| self.sockets.has_bound(Transport::Udp, port, inode);
        Ok(rows.iter().all(|row| is_own(row.inode)).then_some(rows.len()))
    }

    pub(super) fn send_udp(&self, mut to: SocketAddr) -> Result<CallReply> {
        let socket = self.socket()?.filter(|it| sockopt::socket_type(it) == Ok(SocketType::DGRAM));
        // Leave the call to the kernel unless the socket is UDP. A TCP socket ignores the address,
        // and a socket of another family rejects it.
        let Some((local, socket)) = socket.and_then(|it| Some((local_address(&it).ok()?, it)))
        else {
            return Ok(CallReply::Continue);
        };
        let data = self.read_datagram(u16::MAX.into())?;
        match to.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => to.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => to.set_ip(Ipv6Addr::LOCALHOST.into()),
            ip if ip.to_canonical().is_loopback() => {}
            _ => return Err(Errno::ACCESS),
        }
        let _turn = self.sockets.loopback.udp_turn.lock().unwrap_or_else(PoisonError::into_inner);
        if local.port() == 0 {
            net::bind(&*socket, &local)?;
            self.sockets.note_port(Transport::Udp, &socket)?;
        }
        let sent = match self.count_own_udp(to.port())?.ok_or(Errno::ACCESS)? {
            // No socket is bound to the port. Report success without sending, as Linux reports no
            // error for a datagram to a closed port.
            0 => data.len(),
            _ => {
                let sender = sender_for(&socket, to)?;
                self.under_layers(|| net::sendto(&sender, &data, SendFlags::DONTWAIT, &to))?
            }
        };
        Ok(CallReply::Value(sent as i64))
    }
}

/// Creates a socket that sends from the local address of `socket`, but receives none of the
/// datagrams that are sent to that address.
fn sender_for(socket: &OwnedFd, mut to: SocketAddr) -> Result<OwnedFd> {
    let (family, local) = (sockopt::socket_domain(socket)?, local_address(socket)?);
    let sender = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    lock_to_loopback(&sender)?;
    sockopt::set_ip_ttl(&sender, MARK.into())?;
    if local.is_ipv6() {
        sockopt::set_ipv6_unicast_hops(&sender, Some(MARK))?;
        sockopt::set_ipv6_v6only(&sender, sockopt::ipv6_v6only(socket)?)?;
    }
    sockopt::set_socket_reuseaddr(&sender, true)?;
    sockopt::set_socket_reuseport(&sender, sockopt::socket_reuseport(socket)?)?;
    let was_shared = sockopt::socket_reuseaddr(socket)?;
    sockopt::set_socket_reuseaddr(socket, true)?;
    let bound = net::bind(&sender, &local);
    sockopt::set_socket_reuseaddr(socket, was_shared)?;
    bound?;
    // Connect `sender` to port 1, so that it receives nothing: a connected socket receives only
    // from its peer, and no socket of the command has port 1.
    to.set_port(1);
    net::connect(&sender, &to).map(|()| sender)
}
