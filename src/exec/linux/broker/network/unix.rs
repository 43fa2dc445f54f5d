//! Connections and datagrams to Unix sockets, where the kernel cannot be left to check them.

use std::os::fd::OwnedFd;
use std::sync::PoisonError;
use std::time::Instant;

use rustix::fs::Stat;
use rustix::io::{Errno, Result};
use rustix::net::addr::SocketAddrArg;
use rustix::net::sockopt::{socket_domain, socket_send_buffer_size, socket_type};
use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketType};

use super::super::Handler;
use super::super::caller::Caller;
use super::super::listener::CallReply;
use super::super::operand::Operand;
use super::super::socket::twin_of;
use super::address::Address;
use super::tables::abstract_listeners;
use super::worker::{SLICE, SocketCall, continue_waiting, is_blocking, send_deadline};
use super::{Sockets, UnixCheck};
use crate::error::Cause;
use crate::vfs::{Context, Intent};
use crate::{ErrorKind, FileType};

/// The most socket files, and the most abstract names, that are remembered as the command's own.
const MAX_REMEMBERED: usize = 4096;

/// A socket file's device, inode and modification time. The time distinguishes it from a later file
/// that reuses the inode number.
pub(super) type FileKey = (u64, u64, i64, u64);

fn key_of(stat: &Stat) -> FileKey {
    (stat.st_dev, stat.st_ino, stat.st_mtime, stat.st_mtime_nsec)
}

impl Sockets {
    /// Records a socket file to which the broker has bound a socket that the command made.
    pub(in super::super) fn note_file(&self, stat: &Stat) {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        if files.len() == MAX_REMEMBERED {
            files.clear();
        }
        files.insert(key_of(stat));
    }

    /// Whether every listener on the abstract `name` is the command's.
    pub(super) fn owns_abstract(&self, caller: Caller<'_>, name: &[u8]) -> Result<bool> {
        if self.scope.has_own_network {
            return Ok(true);
        }
        let listeners = abstract_listeners(caller, name)?;
        if listeners.is_empty() {
            return Err(Errno::CONNREFUSED);
        }
        let own = &self.state().abstract_names;
        Ok(listeners.iter().all(|inode| own.iter().any(|it| it.0 == name && it.1 == *inode)))
    }
}

impl Handler<'_> {
    /// Decides a `connect` or `sendto` whose address is a path.
    pub(in super::super) fn reach_socket(
        &self,
        cx: &Context<'_>,
        operand: &Operand,
    ) -> std::result::Result<CallReply, Cause> {
        let (server, call) = (self.server, self.notification.call);
        let sockets = &server.config.sockets;
        let may_continue = sockets.may_continue(call);
        let file = match server.pin(cx, operand, Intent::Read) {
            Ok(file) if file.is_masked() => {
                return Err(Cause::new(ErrorKind::PolicyDenied, "it is masked"));
            }
            // Let Landlock decide whether the command may reach a socket outside the grants.
            Err(cause) if may_continue && cause.kind() == ErrorKind::PathEscapesSandbox => {
                return Ok(CallReply::Continue);
            }
            pinned => pinned?,
        };
        if file.file_type() != FileType::Socket {
            return Err(Errno::CONNREFUSED.into());
        }
        let link = file.proc_link()?;
        #[allow(clippy::disallowed_methods, reason = "the link leads to the pinned socket")]
        let (stat, path) = (rustix::fs::stat(&link)?, rustix::fs::readlink(&link, [])?);
        let path = crate::vfs::path::as_path(path.as_bytes());
        let is_in = |tops: &[std::path::PathBuf]| tops.iter().any(|top| path.starts_with(top));
        let is_private = is_in(&sockets.private) && !is_in(&sockets.inside_private);
        let has_bound =
            sockets.files.lock().unwrap_or_else(PoisonError::into_inner).contains(&key_of(&stat));
        let is_own = is_private || has_bound;
        let is_in_domain = has_bound || (is_private && !sockets.in_session);
        // Prefer to let the kernel make the call, because only then does the peer see the caller's
        // process ID in `SO_PEERCRED`.
        if sockets.scope.unix == UnixCheck::Shared
            && (is_in_domain || is_in(&server.config.socket_dirs))
        {
            return Ok(continue_waiting(self.notification, self.caller));
        }
        // If the broker makes the call, the server sees the broker's effective user in
        // `SO_PEERCRED`. If that is not the command's user, as when a root host runs the command as
        // another user, allow only the command's own sockets. Otherwise the command could pose as
        // root.
        let has_own_identity = rustix::process::geteuid().as_raw() == sockets.uid;
        if !(is_own || (is_in(&sockets.reachable) && has_own_identity)) {
            return Err(Errno::ACCESS.into());
        }
        Ok(server.in_worker(self.notification, move |worker| {
            let (_pinned, address) = (file, SocketAddrUnix::new(link)?);
            match call {
                libc::SYS_sendto => worker.send_datagram(&address),
                _ => worker.connect_any(&address),
            }
        })?)
    }
}

impl SocketCall<'_> {
    /// Connects to an address that needs no check, or has been checked.
    pub(super) fn connect_to(&self, address: &Address) -> Result<CallReply> {
        self.connect_any(&address.to_any())
    }

    fn connect_any(&self, address: &(impl SocketAddrArg + Sync)) -> Result<CallReply> {
        self.on_socket_or_twin(|socket| self.connect(socket, address))
    }

    /// Runs `act` on the caller's socket. Where `pidfd_getfd` is blocked, runs it on a twin
    /// instead: a new Unix socket of the same type, which then replaces the caller's.
    fn on_socket_or_twin(&self, act: impl FnOnce(&OwnedFd) -> Result<()>) -> Result<CallReply> {
        match self.socket()? {
            Some(socket) => act(&socket).map(|()| CallReply::Done),
            // Refuse instead of creating a twin. The broker would create it in the host's network
            // namespace, which would let the command out of its own.
            None if self.sockets.scope.has_own_network => Err(Errno::ACCESS),
            None => {
                let (twin, _) = twin_of(self.caller, self.fd())?;
                self.expect_waiting()?;
                act(&twin).and_then(|()| self.replace_with(twin))
            }
        }
    }

    pub(super) fn bind_abstract(&self, address: &Address) -> Result<CallReply> {
        self.on_socket_or_twin(|socket| {
            self.under_layers(|| rustix::net::bind(socket, &address.to_any()))?;
            // Read the name back, because the kernel chooses one if `address` has none.
            let bound = SocketAddrUnix::try_from(rustix::net::getsockname(socket)?)?;
            let (name, inode) =
                (bound.abstract_name().unwrap_or_default(), rustix::fs::fstat(socket)?.st_ino);
            let names = &mut self.sockets.state().abstract_names;
            names.truncate(MAX_REMEMBERED - 1);
            names.push_front((name.to_vec(), inode));
            Ok(())
        })
    }

    /// Handles a `bind` that no other handler takes, such as one whose address is neither IP nor
    /// Unix. It is allowed only on a netlink socket, because a TCP socket would treat an
    /// `AF_UNSPEC` address as `0.0.0.0`.
    pub(super) fn bind_other(&self, address: &Address) -> Result<CallReply> {
        let socket = self.socket()?.ok_or(Errno::ACCESS)?;
        if socket_domain(&*socket)? != AddressFamily::NETLINK {
            return Err(Errno::INVAL);
        }
        self.under_layers(|| rustix::net::bind(&*socket, &address.to_any()))
            .map(|()| CallReply::Done)
    }

    fn send_datagram(&self, address: &SocketAddrUnix) -> Result<CallReply> {
        /// An upper bound on the length, above what the kernel can allocate for one datagram.
        const MAX_LEN: usize = 8 << 20;
        let socket = self.socket()?.ok_or(Errno::ACCESS)?;
        // Leave the call to the kernel unless this is a datagram socket. Other socket types and
        // other families ignore the address or reject it.
        if socket_type(&*socket)? != SocketType::DGRAM {
            return Ok(CallReply::Continue);
        }
        let data = self.read_datagram(socket_send_buffer_size(&*socket)?.min(MAX_LEN))?;
        let flags = SendFlags::from_bits_retain(self.notification.arguments[3] as u32);
        let may_wait = !flags.contains(SendFlags::DONTWAIT) && is_blocking(&socket)?;
        let (flags, deadline) =
            (flags | SendFlags::DONTWAIT | SendFlags::NOSIGNAL, send_deadline(&socket)?);
        loop {
            match self.under_layers(|| rustix::net::sendto(&*socket, &data, flags, address)) {
                Err(Errno::AGAIN) if may_wait && deadline.is_none_or(|it| Instant::now() < it) => {
                    std::thread::sleep(SLICE);
                    self.expect_no_signal()?;
                }
                sent => return sent.map(|count| CallReply::Value(count as i64)),
            }
        }
    }
}
