//! The gateway, which runs in this process and carries a command's network traffic. It consists of
//! listening sockets and the thread that serves them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{Shutdown, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;

use super::GRANTS;
use super::hosts::{AllowedHosts, Host};
use super::log::GatewayLog;
use super::names::StandIns;
use super::shared::{Network, SocketLocation, listen, loopback};
use crate::error::Cause;
use crate::exec::Tier;
use crate::exec::environment::Variables;
use crate::exec::error::system_failure;
use crate::exec::plan::{NetworkGrants, Plan};
use crate::exec::refusal::Refusals;

/// The proxy's port in a network namespace. 3128 is the customary proxy port; if it is published,
/// the next unpublished port is used.
const PROXY_PORT: u16 = 3128;

/// The ports for the proxies of a session's commands. The commands share one network namespace, so
/// each needs a different port. The range lies above Linux's ephemeral ports, so no outgoing
/// connection occupies one.
const SESSION_PROXY_PORTS: std::ops::RangeInclusive<u16> = 61128..=u16::MAX;

/// The network state that lasts for a whole session, and not just for one of its commands.
#[derive(Debug)]
pub(in crate::exec) struct SessionNetwork {
    /// The gateway that listens on the session's published ports, or `None` if there are none.
    gateway: Mutex<Option<Gateway>>,
    /// The proxy ports that have been given to commands. A port is free again once its `Weak` is
    /// dead, which happens when the command's `Gateway` is dropped.
    proxies: Mutex<BTreeMap<u16, Weak<()>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SessionNetwork {
    pub(in crate::exec) fn start(plan: &Plan<'_>, tier: Tier) -> Result<Self, Cause> {
        let ports = plan.session.map(|it| it.ports.clone()).unwrap_or_default();
        let grants = NetworkGrants { hosts: Vec::new(), ports };
        let gateway = (!grants.is_empty()).then(|| Gateway::with_grants(plan, tier, &grants, None));
        Ok(Self { gateway: Mutex::new(gateway.transpose()?), proxies: Mutex::default() })
    }

    /// In the `namespaces` tier, returns the socket over which the holder, the process that keeps
    /// the session's namespaces alive, talks to the network thread.
    pub(in crate::exec) fn for_holder(&self) -> Option<RawFd> {
        lock(&self.gateway).as_ref()?.for_keeper().map(|(socket, _)| socket)
    }

    /// Frees the published ports.
    pub(in crate::exec) fn stop(&self) {
        lock(&self.gateway).take();
    }

    fn published(&self) -> Option<Arc<Network>> {
        lock(&self.gateway).as_ref().map(Gateway::for_broker)
    }

    /// Returns a proxy port that stays reserved for as long as `lease` lives.
    fn reserve_proxy_port(&self, lease: &Arc<()>) -> Option<u16> {
        let mut proxies = lock(&self.proxies);
        proxies.retain(|_, lease| lease.strong_count() > 0);
        let port = SESSION_PROXY_PORTS.into_iter().find(|port| !proxies.contains_key(port))?;
        proxies.insert(port, Arc::downgrade(lease));
        Some(port)
    }
}

/// The host's handle to a command's gateway. Dropping it stops the thread, and frees the published
/// ports.
pub(in crate::exec) struct Gateway {
    network: Arc<Network>,
    /// The published ports that this gateway opened itself. The session's ports are not included.
    own_ports: BTreeSet<u16>,
    _proxy_lease: Arc<()>,
    keepers_end: Option<OwnedFd>,
    /// The network thread, with a socket that stops the thread when the socket is shut down.
    thread: Option<(UnixStream, JoinHandle<()>)>,
    owner: u32,
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway").field("hosts", &self.network.hosts).finish_non_exhaustive()
    }
}

impl Gateway {
    /// Starts the gateway. Returns `None` if none is needed: no host is allowed, no port is
    /// published, and no broker checks the command's TCP.
    pub(in crate::exec) fn start(
        plan: &Plan<'_>,
        tier: Tier,
        session: Option<&SessionNetwork>,
    ) -> Result<Option<Self>, Cause> {
        let grants = &plan.request.network_grants;
        let has_namespace = tier == Tier::Namespaces;
        if grants.is_empty() && (has_namespace || plan.request.network || plan.broker.is_err()) {
            return Ok(None);
        }
        if let (false, Err(obstacle)) = (has_namespace, &plan.broker) {
            return Err(obstacle.refusal(format_args!("{GRANTS} in the {tier} tier")));
        }
        Self::with_grants(plan, tier, grants, session).map(Some)
    }

    fn with_grants(
        plan: &Plan<'_>,
        tier: Tier,
        grants: &NetworkGrants,
        session: Option<&SessionNetwork>,
    ) -> Result<Self, Cause> {
        let has_namespace = tier == Tier::Namespaces;
        let of_session = session.and_then(SessionNetwork::published);
        let of_session = || of_session.iter().flat_map(|network| &network.published);
        let mut own_ports = grants.ports.clone();
        own_ports.retain(|port| of_session().all(|(other, _)| other != port));
        let publish = |&port: &u16| match listen(port) {
            Ok(listener) => Ok((port, listener)),
            Err(error) => {
                Err(system_failure(error.kind(), format!("cannot publish port {port}: {error}")))
            }
        };
        let mut published: BTreeMap<_, _> =
            own_ports.iter().map(publish).collect::<Result<_, _>>()?;
        // In the `landlock` tier, include the listeners of the session's published ports. When the
        // command calls `bind` on such a port, the broker hands it the existing listener.
        for (port, listener) in of_session().filter(|_| !has_namespace) {
            published.insert(*port, listener.try_clone()?);
        }
        let (has_proxy, lease) = (!grants.hosts.is_empty(), Arc::new(()));
        let (side, proxy_port, keepers_end) = if has_namespace {
            let (own, keepers) = UnixStream::pair()?;
            let port = match session {
                Some(session) => session.reserve_proxy_port(&lease),
                None => (PROXY_PORT..=u16::MAX).find(|port| !published.contains_key(port)),
            };
            (SocketLocation::Namespace(own), port.filter(|_| has_proxy), Some(keepers.into()))
        } else {
            let listener = has_proxy.then(|| listen(0)).transpose()?;
            let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
            (SocketLocation::Host(listener), address.map(|address| address.port()), None)
        };
        let sinks = plan.mount_plan.vfs.map(|vfs| vfs.sinks().clone()).unwrap_or_default();
        let hosts = AllowedHosts::parse(&grants.hosts)?;
        let network = Arc::new(Network {
            stand_ins: Mutex::new(StandIns::new(&hosts)),
            hosts,
            log: GatewayLog::new(sinks, plan.id),
            proxy_port,
            published,
            expected: Mutex::default(),
            tunnel_opener: Default::default(),
        });
        let thread = cfg_select! {
            feature = "network" => {
                (has_proxy || !own_ports.is_empty()).then(|| super::server::spawn(network.clone(), side)).transpose()?
            }
            _ => {{
                drop(side);
                None
            }}
        };
        Ok(Self {
            network,
            own_ports,
            _proxy_lease: lease,
            keepers_end,
            thread,
            owner: std::process::id(),
        })
    }

    /// In the `namespaces` tier, returns what the keeper (the process that supervises the command)
    /// needs: its end of a socket pair to the network thread, and the proxy's port.
    pub(in crate::exec) fn for_keeper(&self) -> Option<(RawFd, Option<u16>)> {
        self.keepers_end.as_ref().map(|socket| (socket.as_raw_fd(), self.network.proxy_port))
    }

    /// Returns the shared state from which the broker decides what the command's sockets may reach.
    pub(in crate::exec) fn for_broker(&self) -> Arc<Network> {
        self.network.clone()
    }

    /// Returns the environment variables that point programs at the proxy. Each is set in lower and
    /// upper case, because programs differ in which they read.
    pub(in crate::exec) fn variables(&self) -> Variables {
        let Some(port) = self.network.proxy_port else { return Variables::new() };
        let url = format!("http://{}", loopback(port));
        // List the loopback names in `no_proxy`, so that they reach the command's own loopback.
        // Leave out a name that the caller passed to `allow_host`: that name means the machine's
        // real loopback, which the command reaches only through the proxy.
        let is_own =
            |name: &&str| Host::parse(name).is_some_and(|host| !self.network.hosts.names(&host));
        let direct: Vec<_> =
            ["localhost", "127.0.0.1", "[::1]"].into_iter().filter(is_own).collect();
        let direct = direct.join(",").replace(['[', ']'], "");
        [("http_proxy", &url), ("https_proxy", &url), ("no_proxy", &direct)]
            .into_iter()
            .flat_map(|(name, value)| {
                [name.into(), name.to_uppercase()].map(|name| (name.into(), value.into()))
            })
            .collect()
    }

    pub(in crate::exec) fn take_refusals(&self) -> Refusals {
        self.network.log.take_refusals()
    }

    /// Stops the thread, and returns the connections that were refused.
    pub(in crate::exec) fn stop(&mut self) -> Refusals {
        let Some((socket, thread)) = self.thread.take() else {
            let is_owner = std::process::id() == self.owner;
            return if is_owner { self.network.log.take_refusals() } else { Refusals::default() };
        };
        if std::process::id() != self.owner {
            // This process is a fork of the one that started the gateway. The thread does not exist
            // here, so do not join it. The parent still uses the sockets, so do not shut them down.
            std::mem::forget(thread);
            return Refusals::default();
        }
        let _ = socket.shutdown(Shutdown::Both);
        let _ = thread.join();
        // Call `shutdown` on the listeners. `close` alone would not free the ports while a fork of
        // this process holds copies of the descriptors.
        for listener in self.own_ports.iter().filter_map(|port| self.network.published.get(port)) {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
        self.network.log.take_refusals()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.stop();
    }
}
