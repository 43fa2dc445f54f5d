//! Handles a command's socket calls.
//!
//! ```text
//! scope     which calls the broker must see, and the filter rules that send them
//! address   copies a call's address from the caller
//! worker    makes a call on a thread of its own, on the caller's socket
//! tcp       the command's loopback, and its connections to allowed hosts
//! udp       datagrams between the command's own sockets on the host's loopback
//! unix      connections and datagrams to Unix sockets
//! tables    reads the kernel's lists of listeners, from `/proc/net` or through `diag`
//! ```
//!
//! When the broker lets the kernel continue a call, another thread can still swap its descriptor
//! and its address. So a call is continued only where Landlock or a network namespace would refuse
//! any harmful replacement. Otherwise the broker makes the call itself, with its own copy of the
//! address.

mod address;
mod diag;
mod scope;
mod tables;
mod tcp;
mod udp;
mod unix;
mod worker;

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::c_long;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

use rustix::io::{Errno, Result};

use self::address::{Address, SocketTarget};
pub(in crate::exec::linux) use self::scope::{SocketScope, UnixCheck};
use self::worker::continue_waiting;
use super::Server;
use super::call::Action;
use super::caller::Caller;
use super::listener::{CallReply, Notification};
use super::nested::Layers;
use crate::exec::allowed::follow;
use crate::exec::linux::assess::Assessment;
use crate::exec::network::shared::Network;
use crate::exec::plan::{AccessMode, GrantOrigin, User};

/// What the broker knows of one command's sockets.
pub(super) struct Sockets {
    pub(super) scope: SocketScope,
    /// The command's allowed hosts and published ports. It is `Some` if `scope.checks_tcp()` is
    /// true.
    network: Option<Arc<Network>>,
    /// The paths at or beneath which the command may connect or send to a Unix socket.
    reachable: Vec<PathBuf>,
    /// The command's temporary directories, which hold only its own sockets.
    private: Vec<PathBuf>,
    /// The granted paths that lie inside a directory in `private`. A socket beneath one of them may
    /// belong to the host, so it does not count as the command's own.
    inside_private: Vec<PathBuf>,
    /// The command's user ID.
    uid: u32,
    /// Held for writing during a `bind` to a path, and for reading during a rename or a removal, so
    /// that the checked path cannot be redirected before the kernel resolves it.
    names: RwLock<()>,
    link: OnceLock<worker::Link>,
    workers: AtomicUsize,
    /// The socket files that the command has bound.
    files: Mutex<HashSet<unix::FileKey>>,
    loopback: Arc<Loopback>,
    /// Whether other commands share `private` and `loopback`.
    in_session: bool,
}

/// A record of the ports and abstract Unix names that a command has bound, by which the broker
/// tells the command's sockets from the host's. The commands of a session share one record, so that
/// they can connect to each other.
#[derive(Debug, Default)]
pub(in crate::exec::linux) struct Loopback {
    /// Held while the broker binds a UDP socket or sends a datagram. To send, the broker briefly
    /// binds a second socket to the sender's port. Without this lock, a concurrent call would
    /// mistake that socket for one of the host's, and refuse to use the port.
    udp_turn: Mutex<()>,
    state: Mutex<OwnSockets>,
}

/// The sockets that the broker has seen the command create.
#[derive(Debug, Default)]
struct OwnSockets {
    /// The sockets that were bound to each port, newest first.
    ports: HashMap<(tables::Transport, u16), VecDeque<tcp::BoundSocket>>,
    /// Each abstract name, with the inode number of the socket that was bound to it.
    abstract_names: VecDeque<(Vec<u8>, u64)>,
    /// The broker's duplicates of the command's IP sockets that are neither connected nor listening
    /// yet, by inode number. They are kept only if `pidfd_getfd` is blocked, since the broker then
    /// has no other way to call `bind` or `connect` on those sockets.
    kept: VecDeque<(u64, Arc<OwnedFd>)>,
}

impl Sockets {
    pub(super) fn new(
        assessment: &Assessment<'_>,
        hides_contents: bool,
        scratch: &[PathBuf],
        network: Option<Arc<Network>>,
        of_session: Option<Arc<Loopback>>,
    ) -> Arc<Self> {
        let scope = SocketScope::new(assessment, hides_contents);
        let has_new_root = assessment.tier == crate::exec::Tier::Namespaces;
        let writable = assessment.paths.list.iter().filter(|allowed| {
            allowed.access == AccessMode::Write && allowed.origin != GrantOrigin::System
        });
        let reachable = match assessment.waives_outside_sockets()
            && !scope.abi.governs_socket_paths()
        {
            true => vec!["/".into()],
            false => {
                writable.map(|it| if has_new_root { &it.at } else { &it.host }).cloned().collect()
            }
        };
        let real = |path: &PathBuf| match has_new_root || scope.unix == UnixCheck::Kernel {
            true => path.clone(),
            false => follow(path).map_or_else(|_| path.clone(), |(real, _)| real),
        };
        let private: Vec<_> = scratch.iter().map(real).collect();
        let granted = assessment.paths.list.iter().map(|allowed| &allowed.at);
        let inside_private = granted.filter(|at| private.iter().any(|top| at.starts_with(top)));
        Arc::new(Self {
            scope,
            network,
            reachable,
            inside_private: inside_private.cloned().collect(),
            private,
            uid: assessment.plan.request.user.unwrap_or_else(User::of_host).uid,
            names: RwLock::default(),
            link: OnceLock::new(),
            workers: AtomicUsize::new(0),
            files: Mutex::default(),
            in_session: of_session.is_some(),
            loopback: of_session.unwrap_or_default(),
        })
    }

    /// Whether it is safe to let the kernel execute `call`, even if another thread swaps its
    /// arguments.
    pub(super) fn may_continue(&self, call: c_long) -> bool {
        let is_tcp_safe = !self.scope.shares_loopback || self.scope.abi.governs_tcp();
        match call {
            libc::SYS_bind => is_tcp_safe,
            libc::SYS_connect => is_tcp_safe && self.scope.unix != UnixCheck::Broker,
            _ => true,
        }
    }

    /// Keeps the command from renaming or removing anything while the broker binds a socket by its
    /// path.
    pub(super) fn lock_names(&self, action: &Action) -> impl Sized {
        let removes = matches!(action, Action::Rename(_) | Action::Unlink | Action::Rmdir);
        let binds = matches!(action, Action::Bind { .. });
        (removes.then(|| self.names.read()), binds.then(|| self.names.write()))
    }

    fn state(&self) -> MutexGuard<'_, OwnSockets> {
        self.loopback.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Server {
    /// Answers a socket call. Returns `None` for any other call, and for a socket call whose
    /// address is a path that must first be resolved in the command's view.
    pub(super) fn handle_network(
        &self,
        notification: &Notification,
        caller: Caller<'_>,
    ) -> Option<CallReply> {
        let result = match notification.call {
            libc::SYS_socket => self.in_worker(notification, |call| call.make_ip_socket()),
            libc::SYS_listen => self.listen(notification),
            libc::SYS_bind | libc::SYS_connect | libc::SYS_sendto => {
                self.handle_address(notification, caller).transpose()?
            }
            _ => return None,
        };
        Some(result.unwrap_or_else(CallReply::Fail))
    }

    fn handle_address(
        &self,
        notification: &Notification,
        caller: Caller<'_>,
    ) -> Result<Option<CallReply>> {
        let (sockets, call) = (&self.config.sockets, notification.call);
        let (scope, may_continue) = (sockets.scope, sockets.may_continue(call));
        let address = match Address::read(notification, caller) {
            Err(_) if may_continue => return Ok(Some(CallReply::Continue)),
            address => address?,
        };
        Ok(Some(match (call, address.target()) {
            (libc::SYS_bind, SocketTarget::Ip(ip)) if scope.shares_loopback => {
                self.in_worker(notification, move |call| call.bind_ip(ip))?
            }
            (libc::SYS_sendto, SocketTarget::Ip(ip)) if scope.shares_loopback => {
                self.in_worker(notification, move |call| call.send_udp(ip))?
            }
            (libc::SYS_connect, SocketTarget::Ip(ip)) if scope.checks_tcp() => {
                match sockets.route(caller, ip)? {
                    None if may_continue => continue_waiting(notification, caller),
                    None => self.in_worker(notification, move |call| call.connect_to(&address))?,
                    Some(route) => {
                        self.in_worker(notification, move |call| call.connect_tcp(ip, route))?
                    }
                }
            }
            (libc::SYS_connect | libc::SYS_sendto, SocketTarget::Path)
                if may_continue && scope.unix == UnixCheck::Kernel =>
            {
                continue_waiting(notification, caller)
            }
            // The caller has added a Landlock layer that the broker has no copy of, so the broker
            // cannot safely make the call on its behalf.
            (_, SocketTarget::Path)
                if !may_continue && matches!(self.layers(notification)?, Layers::InKernel) =>
            {
                return Err(Errno::ACCESS);
            }
            (_, SocketTarget::Path) => return Ok(None),
            (libc::SYS_bind, SocketTarget::Abstract(_))
                if !scope.has_own_network && !sockets.may_continue(libc::SYS_connect) =>
            {
                self.in_worker(notification, move |call| call.bind_abstract(&address))?
            }
            (libc::SYS_connect, _) if may_continue => continue_waiting(notification, caller),
            _ if may_continue => CallReply::Continue,
            (libc::SYS_connect, SocketTarget::Abstract(name))
                if !sockets.owns_abstract(caller, name)? =>
            {
                return Err(Errno::PERM);
            }
            (libc::SYS_connect, _) => {
                self.in_worker(notification, move |call| call.connect_to(&address))?
            }
            _ => self.in_worker(notification, move |call| call.bind_other(&address))?,
        }))
    }

    fn layers(&self, notification: &Notification) -> Result<Layers> {
        self.domains.layers_of(notification.thread, self.config.scope.has_rules)
    }
}
