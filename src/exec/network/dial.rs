//! Connects to an allowed host, directly or through the upstream proxy.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http_body_util::Empty;
use hyper::body::{Body, Bytes, Incoming};
use hyper::http::uri::Scheme;
use hyper::{Request, Response, StatusCode, Uri, header};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::hosts::{Host, HostAndPort};
use super::log::Reason;
use super::relay::{Deliveries, Duplex};
use super::shared::Network;
use super::upstream;

/// The timeout for connecting to each address of a host. The upstream proxy gets three times as
/// long to answer `CONNECT`.
const CONNECT_TIME: Duration = Duration::from_secs(10);

/// The timeout for a DNS lookup that only checks for local addresses, when the upstream proxy will
/// resolve the name itself.
const CHECK_TIME: Duration = Duration::from_secs(2);

/// The state of one connection from the command. Each task that outlives a request holds a clone,
/// so the connection counts against the connection limit until all those tasks have ended.
pub(super) type SharedClient = Arc<Client>;

pub(super) struct Client {
    /// Counts this connection against the limit on connections.
    _permit: OwnedSemaphorePermit,
    /// The task that sends the connection's latest request. The task must be aborted explicitly: if
    /// a server answers early and stops reading the request body, the task would never finish.
    request: Mutex<Option<AbortHandle>>,
}

impl Client {
    pub(super) fn new(permit: OwnedSemaphorePermit) -> SharedClient {
        Arc::new(Self { _permit: permit, request: Mutex::default() })
    }

    /// Aborts the task of the previous request, whose answer the client has received or no longer
    /// wants, and stores `next` in its place.
    pub(super) fn replace_request(&self, next: Option<AbortHandle>) {
        let mut current = self.request.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *current, next).iter().for_each(AbortHandle::abort);
    }
}

/// Why a host was not reached.
#[derive(Debug, thiserror::Error)]
pub(super) enum DialError {
    #[error("refused to connect to {0}: {1}")]
    Refused(HostAndPort, Reason),
    #[error("the upstream proxy answered {0}")]
    Upstream(StatusCode),
    #[error("cannot reach the host: {0}")]
    Io(#[from] io::Error),
    #[error("the host gave no valid answer: {0}")]
    Http(#[from] hyper::Error),
}

impl DialError {
    /// Returns the errno with which the command's `connect` fails.
    pub(super) fn errno(&self) -> Errno {
        match self {
            Self::Refused(..) => Errno::ACCESS,
            Self::Io(error) if error.kind() == io::ErrorKind::TimedOut => Errno::TIMEDOUT,
            Self::Io(error) => Errno::from_io_error(error).unwrap_or(Errno::HOSTUNREACH),
            Self::Upstream(_) | Self::Http(_) => Errno::HOSTUNREACH,
        }
    }
}

/// A connection to a host, or to the upstream proxy that leads to it.
pub(super) struct NextHop {
    stream: TcpStream,
    pub(super) upstream: Option<Intercept>,
}

pub(super) struct Dialer {
    pub(super) network: Arc<Network>,
    pub(super) deliveries: Deliveries,
    upstream: Matcher,
}

impl Dialer {
    pub(super) fn new(network: Arc<Network>) -> io::Result<Self> {
        let upstream = match network.proxy_port {
            Some(_) => upstream::from_env()?,
            None => Matcher::builder().build(),
        };
        Ok(Self { network, deliveries: Deliveries::default(), upstream })
    }

    /// Connects to `destination` if it is allowed. `scheme` selects the upstream proxy; with
    /// `None`, the connection is direct.
    pub(super) async fn dial(
        &self,
        destination: &HostAndPort,
        scheme: Option<Scheme>,
        slot: &SharedClient,
    ) -> Result<NextHop, DialError> {
        // Check before any DNS lookup, because the lookup itself could leak data in the name.
        if !self.network.hosts.allows(destination) {
            return Err(self.refuse(destination, Reason::NotAllowed));
        }
        let origin = scheme.map(|scheme| Uri::try_from(format!("{scheme}://{destination}")));
        let upstream = origin
            .transpose()
            .map_err(io::Error::other)?
            .and_then(|it| self.upstream.intercept(&it));
        let addresses = self.resolve(destination, slot);
        let stream = match &upstream {
            None => connect(addresses.await?).await?,
            Some(upstream) => {
                // Ignore a failed lookup, because behind a proxy external names often do not
                // resolve locally.
                if let Ok(Err(refused @ DialError::Refused(..))) =
                    timeout(CHECK_TIME, addresses).await
                {
                    return Err(refused);
                }
                connect(look_up(&upstream::address_of(upstream)?, slot).await?).await?
            }
        };
        Ok(NextHop { stream, upstream })
    }

    /// Resolves `destination` and returns the addresses that are allowed. Connecting to these
    /// rather than to the name prevents DNS rebinding.
    async fn resolve(
        &self,
        destination: &HostAndPort,
        slot: &SharedClient,
    ) -> Result<Vec<SocketAddr>, DialError> {
        let (hosts, found) = (&self.network.hosts, look_up(destination, slot).await?);
        let (allowed, local): (Vec<_>, Vec<_>) = found.into_iter().partition(|&address| {
            hosts.allows(&address.into()) || (hosts.allows_resolved(address) && !is_own(address))
        });
        match local.into_iter().min() {
            Some(address) if allowed.is_empty() => {
                Err(self.refuse(destination, Reason::ResolvesTo(address)))
            }
            _ => Ok(allowed),
        }
    }

    fn refuse(&self, destination: &HostAndPort, reason: Reason) -> DialError {
        self.network.log.record(destination, reason);
        DialError::Refused(destination.clone(), reason)
    }
}

async fn look_up(destination: &HostAndPort, slot: &SharedClient) -> io::Result<Vec<SocketAddr>> {
    let (name, port, slot) = match &destination.host {
        Host::Address(address) => return Ok(vec![(*address, destination.port).into()]),
        Host::Name(name) => (name.clone(), destination.port, slot.clone()),
    };
    let look_up = move || {
        // Keep the connection counted against the connection limit until the DNS lookup ends.
        // Otherwise a client could queue any number of lookups by hanging up after each request.
        let _slot = slot;
        Ok((name, port).to_socket_addrs()?.collect())
    };
    tokio::task::spawn_blocking(look_up).await?
}

async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut last = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in addresses {
        match timeout(CONNECT_TIME, TcpStream::connect(address)).await {
            Ok(Ok(server)) => return server.set_nodelay(true).map(|()| server),
            Ok(Err(error)) => last = error,
            Err(elapsed) => last = elapsed.into(),
        }
    }
    Err(last)
}

impl NextHop {
    /// Sends one request. The connection is used for nothing else.
    pub(super) async fn send<B>(
        self,
        mut request: Request<B>,
        slot: &SharedClient,
    ) -> hyper::Result<Response<Incoming>>
    where
        B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
            + Send
            + 'static,
    {
        if let Some(credentials) = self.upstream.as_ref().and_then(Intercept::basic_auth) {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, credentials.clone());
        }
        let mut builder = hyper::client::conn::http1::Builder::new();
        builder.writev(false).preserve_header_case(true);
        let (mut sender, connection) = builder.handshake(TokioIo::new(self.stream)).await?;
        slot.replace_request(Some(tokio::spawn(connection.with_upgrades()).abort_handle()));
        sender.send_request(request).await
    }

    /// Returns a byte stream to `destination`, sending `CONNECT` first if the next hop is the
    /// upstream proxy.
    pub(super) async fn into_tunnel(
        self,
        destination: &HostAndPort,
        slot: &SharedClient,
    ) -> Result<Box<dyn Duplex>, DialError> {
        if self.upstream.is_none() {
            return Ok(Box::new(self.stream));
        }
        let authority = destination.to_string();
        let request = Request::connect(&authority).header(header::HOST, &authority);
        let request = request.body(Empty::new()).map_err(io::Error::other)?;
        let response = timeout(3 * CONNECT_TIME, self.send(request, slot))
            .await
            .map_err(io::Error::from)??;
        if !response.status().is_success() {
            return Err(DialError::Upstream(response.status()));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }
}

/// Whether `address` belongs to one of this machine's interfaces. The test connects a UDP socket to
/// `address`, which sends nothing. The kernel picks `address` as the socket's source address only
/// if `address` is the machine's own.
fn is_own(address: SocketAddr) -> bool {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let source =
        UdpSocket::bind((any, 0)).and_then(|it| it.connect(address).and_then(|()| it.local_addr()));
    source.is_ok_and(|source| source.ip() == address.ip())
}
