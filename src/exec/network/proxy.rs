//! An HTTP proxy that connects only to the allowed hosts. See RFC 9110, sections 7.6 and 9.3.6.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http_body_util::{Either, Empty, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::{PathAndQuery, Scheme};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::hosts::{Destination, Host};
use super::log::Reason;
use super::shared::Network;

/// For each address of a host.
const CONNECT_TIME: Duration = Duration::from_secs(10);

/// For a lookup that only checks a name which the upstream proxy will resolve.
const CHECK_TIME: Duration = Duration::from_secs(2);

/// A client's connection. Whatever outlives one of its requests holds a copy.
type Slot = Arc<Client>;

struct Client {
    /// Its share of the limit on connections.
    _permit: OwnedSemaphorePermit,
    /// The task that drives its last request. A server that answers early and stops reading would keep
    /// that alive.
    request: Mutex<Option<AbortHandle>>,
}

impl Client {
    /// Ends the last request, whose answer the client has had or no longer wants.
    fn replace_request(&self, next: Option<AbortHandle>) {
        let mut current = self.request.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *current, next).iter().for_each(AbortHandle::abort);
    }
}

type Reply = Response<Either<Incoming, Full<Bytes>>>;

/// Why a request is answered by the proxy itself.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("expected CONNECT with a host and a port, or a request for an http:// URL")]
    Malformed,
    #[error("refused to connect to {0}: {1}")]
    Refused(Destination, Reason),
    #[error("the upstream proxy answered {0}")]
    Upstream(StatusCode),
    #[error("cannot reach the host: {0}")]
    Io(#[from] io::Error),
    #[error("the host gave no valid answer: {0}")]
    Http(#[from] hyper::Error),
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        let mut reply = Response::new(Either::Right(format!("beneath: {failure}\n").into()));
        reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        *reply.status_mut() = match failure {
            Failure::Malformed => StatusCode::BAD_REQUEST,
            Failure::Refused(..) => StatusCode::FORBIDDEN,
            Failure::Upstream(_) | Failure::Io(_) | Failure::Http(_) => StatusCode::BAD_GATEWAY,
        };
        reply
    }
}

pub(super) struct Proxy {
    network: Arc<Network>,
    /// What the host's own proxy variables say.
    upstream: Matcher,
}

impl Proxy {
    /// Fails if the host has an upstream proxy that cannot be used, rather than go around it.
    pub(super) fn new(network: Arc<Network>) -> io::Result<Self> {
        let upstream = Matcher::from_env();
        let samples = ["http://any.invalid", "https://any.invalid"].map(Uri::from_static);
        for intercept in samples.iter().filter_map(|uri| upstream.intercept(uri)) {
            if network.proxy_port.is_some() {
                address_of(&intercept)?;
            }
        }
        Ok(Self { network, upstream })
    }

    pub(super) async fn serve(self: Arc<Self>, client: TcpStream, permit: OwnedSemaphorePermit) {
        let slot = Arc::new(Client { _permit: permit, request: Mutex::default() });
        let service = service_fn(|request| async {
            Ok::<_, Infallible>(self.answer(request, &slot).await.unwrap_or_else(Reply::from))
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        // `writev` could raise `SIGPIPE` in the host.
        builder.writev(false).preserve_header_case(true).auto_date_header(false);
        // An error ends this connection, which is how the client learns of it.
        let _ = builder.serve_connection(TokioIo::new(client), service).with_upgrades().await;
        slot.replace_request(None);
    }

    async fn answer(&self, request: Request<Incoming>, slot: &Slot) -> Result<Reply, Failure> {
        let (uri, is_tunnel) = (request.uri(), request.method() == Method::CONNECT);
        let (scheme, port) = match (is_tunnel, uri.scheme_str()) {
            (true, None) => (Scheme::HTTPS, uri.port_u16()),
            (false, Some("http")) => (Scheme::HTTP, port_or_80(uri)),
            _ => return Err(Failure::Malformed),
        };
        let (host, port) = uri.host().and_then(Host::parse).zip(port).ok_or(Failure::Malformed)?;
        let destination = Destination { host, port };
        // Before any lookup, which would itself carry the name out.
        if !self.network.hosts.allows(&destination) {
            return Err(self.refuse(&destination, Reason::NotAllowed));
        }
        let origin = Uri::try_from(format!("{scheme}://{destination}"));
        let upstream = self.upstream.intercept(&origin.map_err(|_| Failure::Malformed)?);
        let addresses = self.resolve(&destination, slot);
        let server = match &upstream {
            None => connect(addresses.await?).await?,
            Some(upstream) => {
                // Behind a proxy, outside names often do not resolve here at all.
                if let Ok(Err(refused @ Failure::Refused(..))) =
                    timeout(CHECK_TIME, addresses).await
                {
                    return Err(refused);
                }
                connect(look_up(&address_of(upstream)?, slot).await?).await?
            }
        };
        if is_tunnel {
            tunnel(request, &destination, server, upstream, slot).await
        } else {
            forward(request, &destination, server, upstream, slot).await
        }
    }

    /// The addresses that may be used. Connecting to these, and not by name, leaves DNS no second answer.
    async fn resolve(
        &self,
        destination: &Destination,
        slot: &Slot,
    ) -> Result<Vec<SocketAddr>, Failure> {
        let found = look_up(destination, slot).await?;
        let (allowed, local): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|address| self.network.hosts.allows_resolved(*address));
        match local.into_iter().min() {
            Some(address) if allowed.is_empty() => {
                Err(self.refuse(destination, Reason::ResolvesTo(address)))
            }
            _ => Ok(allowed),
        }
    }

    fn refuse(&self, destination: &Destination, reason: Reason) -> Failure {
        self.network.log.record(destination, reason);
        Failure::Refused(destination.clone(), reason)
    }
}

/// `None` if the port is out of range, which `Uri` does not tell from its being absent.
fn port_or_80(uri: &Uri) -> Option<u16> {
    let has_no_port = uri.authority()?.as_str().ends_with(uri.host()?);
    uri.port_u16().or(has_no_port.then_some(80))
}

fn address_of(upstream: &Intercept) -> io::Result<Destination> {
    let uri = upstream.uri();
    let address = uri.host().and_then(Host::parse).zip(port_or_80(uri));
    match address.filter(|_| uri.scheme() == Some(&Scheme::HTTP)) {
        Some((host, port)) => Ok(Destination { host, port }),
        None => {
            let why =
                format!("cannot use this host's proxy {uri}: only http://HOST:PORT is supported");
            Err(io::Error::new(io::ErrorKind::InvalidInput, why))
        }
    }
}

async fn look_up(destination: &Destination, slot: &Slot) -> io::Result<Vec<SocketAddr>> {
    let (name, port, slot) = match &destination.host {
        Host::Address(address) => return Ok(vec![(*address, destination.port).into()]),
        Host::Name(name) => (name.clone(), destination.port, slot.clone()),
    };
    let look_up = move || {
        // So that clients which hang up cannot queue lookups without limit.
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

/// Sends one request, on a connection that is used for nothing else.
async fn send<B>(
    mut request: Request<B>,
    server: TcpStream,
    upstream: Option<&Intercept>,
    slot: &Slot,
) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    if let Some(credentials) = upstream.and_then(Intercept::basic_auth) {
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, credentials.clone());
    }
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.writev(false).preserve_header_case(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(server)).await?;
    slot.replace_request(Some(tokio::spawn(connection.with_upgrades()).abort_handle()));
    sender.send_request(request).await
}

async fn tunnel(
    request: Request<Incoming>,
    destination: &Destination,
    server: TcpStream,
    upstream: Option<Intercept>,
    slot: &Slot,
) -> Result<Reply, Failure> {
    let client = hyper::upgrade::on(request);
    if let Some(upstream) = upstream {
        let authority = destination.to_string();
        let request = Request::connect(&authority).header(header::HOST, &authority);
        let request = request.body(Empty::new()).map_err(|_| Failure::Malformed)?;
        let response = send(request, server, Some(&upstream), slot).await?;
        if !response.status().is_success() {
            return Err(Failure::Upstream(response.status()));
        }
        let server = TokioIo::new(hyper::upgrade::on(response).await?);
        tokio::spawn(join(client, server, slot.clone()));
    } else {
        tokio::spawn(join(client, server, slot.clone()));
    }
    Ok(Response::new(Either::Right(Full::default())))
}

async fn join(client: OnUpgrade, mut server: impl AsyncRead + AsyncWrite + Unpin, _slot: Slot) {
    const BUFFER: usize = 32 << 10;
    if let Ok(mut client) = client.await.map(TokioIo::new) {
        let _ = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER)
            .await;
    }
}

async fn forward(
    mut request: Request<Incoming>,
    destination: &Destination,
    server: TcpStream,
    upstream: Option<Intercept>,
    slot: &Slot,
) -> Result<Reply, Failure> {
    // The upstream proxy would echo its credentials to the command.
    if request.method().as_str().eq_ignore_ascii_case("TRACE") {
        return Err(Failure::Malformed);
    }
    // Both are rebuilt from what was checked, so that the next hop cannot read another host in them.
    let authority = destination.to_string();
    let authority = authority.strip_suffix(":80").unwrap_or(&authority);
    let path = request.uri().path_and_query().map_or("", PathAndQuery::as_str);
    let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
    let target = if upstream.is_some() { format!("http://{authority}{path}") } else { path };
    *request.uri_mut() = target.try_into().map_err(|_| Failure::Malformed)?;
    remove_hop_by_hop(request.headers_mut());
    request
        .headers_mut()
        .insert(header::HOST, authority.try_into().map_err(|_| Failure::Malformed)?);

    let mut response = send(request, server, upstream.as_ref(), slot).await?;
    if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        return Err(Failure::Upstream(response.status()));
    }
    // Some proxies quote the request in their error pages, credentials and all.
    if response.status().as_u16() >= 400
        && upstream.as_ref().and_then(Intercept::basic_auth).is_some()
    {
        let mut bare = Response::new(Either::Right(Full::default()));
        *bare.status_mut() = response.status();
        return Ok(bare);
    }
    remove_hop_by_hop(response.headers_mut());
    Ok(response.map(Either::Left))
}

/// `Transfer-Encoding` stays: hyper decodes the chunks, and by that header encodes them again.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    const ALWAYS: [&str; 7] = [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "upgrade",
    ];
    let listed: Vec<_> = headers.get_all(header::CONNECTION).iter().cloned().collect();
    let listed =
        listed.iter().filter_map(|value| value.to_str().ok()).flat_map(|names| names.split(','));
    for name in listed.map(str::trim).chain(ALWAYS) {
        headers.remove(name);
    }
    // With both, the next hop might disagree about where the body ends.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
}
