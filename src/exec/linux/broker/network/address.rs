//! The broker's copy of a `struct sockaddr`.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;

use super::super::caller::Caller;
use super::super::listener::Notification;

/// The bytes of a socket address: at least the two of the family, and at most a `sockaddr_storage`.
pub(super) struct Address(Vec<u8>);

pub(super) enum SocketTarget<'a> {
    Ip(SocketAddr),
    Path,
    /// An abstract Unix name, without the leading NUL. It is empty if the address holds only the
    /// family, which asks `bind` to choose a name.
    Abstract(&'a [u8]),
    Other,
}

impl Address {
    /// Copies the address of a `bind`, `connect` or `sendto`.
    pub(super) fn read(notification: &Notification, caller: Caller<'_>) -> Result<Self> {
        let index = if notification.call == libc::SYS_sendto { 4 } else { 1 };
        let len = notification.arguments[index + 1] as u32 as usize;
        if !(2..=size_of::<libc::sockaddr_storage>()).contains(&len) {
            return Err(Errno::INVAL);
        }
        let mut bytes = vec![0; len];
        caller.read(notification.arguments[index], &mut bytes)?;
        Ok(Self(bytes))
    }

    fn family(&self) -> c_int {
        u16::from_ne_bytes([self.0[0], self.0[1]]).into()
    }

    /// Classifies the address. An IP address that is too short for the kernel to accept is `Other`.
    pub(super) fn target(&self) -> SocketTarget<'_> {
        match (self.family(), &self.0[2..]) {
            (libc::AF_INET, &[p0, p1, a, b, c, d, _, _, _, _, _, _, _, _, ..]) => {
                SocketTarget::Ip((Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([p0, p1])).into())
            }
            (libc::AF_INET6, &[p0, p1, _, _, _, _, ref rest @ ..]) => {
                match rest.first_chunk::<16>() {
                    Some(ip) => {
                        SocketTarget::Ip((Ipv6Addr::from(*ip), u16::from_be_bytes([p0, p1])).into())
                    }
                    None => SocketTarget::Other,
                }
            }
            (libc::AF_UNIX, name @ []) | (libc::AF_UNIX, [0, name @ ..]) => {
                SocketTarget::Abstract(name)
            }
            (libc::AF_UNIX, _) => SocketTarget::Path,
            _ => SocketTarget::Other,
        }
    }

    pub(super) fn to_any(&self) -> SocketAddrAny {
        // SAFETY: the bytes are initialized, and `read` has checked their length. Only the kernel
        // interprets them.
        unsafe { SocketAddrAny::read(self.0.as_ptr().cast(), self.0.len() as u32) }
    }
}
