//! An HTTP proxy that connects only to the allowed hosts. See RFC 9110, sections 7.6 and 9.3.6.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::{PathAndQuery, Scheme};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use super::dial::{Client, DialError, Dialer, SharedClient};
use super::hosts::HostAndPort;
use super::relay::join;
use super::upstream::destination_of;

/// How long a client may be silent before the kernel checks that it is still there.
const KEEPALIVE: Duration = Duration::from_secs(15);

type ProxyResponse = Response<Either<Incoming, Full<Bytes>>>;

/// Why a request is answered by the proxy itself.
#[derive(Debug, thiserror::Error)]
enum ProxyError {
    #[error("expected CONNECT with a host and a port, or a request for an http:// URL")]
    Malformed,
    #[error("TRACE is not supported")]
    Trace,
    #[error(transparent)]
    Dial(#[from] DialError),
}

impl From<ProxyError> for ProxyResponse {
    fn from(failure: ProxyError) -> Self {
        let mut reply = Response::new(Either::Right(format!("beneath: {failure}\n").into()));
        reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        *reply.status_mut() = match failure {
            ProxyError::Malformed => StatusCode::BAD_REQUEST,
            ProxyError::Trace => StatusCode::NOT_IMPLEMENTED,
            ProxyError::Dial(DialError::Refused(..)) => StatusCode::FORBIDDEN,
            ProxyError::Dial(DialError::Io(error)) if error.kind() == io::ErrorKind::TimedOut => {
                StatusCode::GATEWAY_TIMEOUT
            }
            ProxyError::Dial(_) => StatusCode::BAD_GATEWAY,
        };
        reply
    }
}

fn empty_reply(status: StatusCode) -> ProxyResponse {
    let mut reply = Response::new(Either::Right(Full::default()));
    *reply.status_mut() = status;
    reply
}

pub(super) async fn serve(
    dialer: Arc<Dialer>,
    client: TcpStream,
    permit: OwnedSemaphorePermit,
) -> io::Result<()> {
    // Enable keepalive to detect a client that has gone. End-of-file does not show that, because
    // the client may have only half-closed and still be waiting for its answer. A fully closed
    // socket answers a keepalive probe with a reset, which ends this task and releases `permit`.
    sockopt::set_socket_keepalive(&client, true)?;
    sockopt::set_tcp_keepidle(&client, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&client, KEEPALIVE)?;
    let watched = TcpStream::from_std(client.as_fd().try_clone_to_owned()?.into())?;
    let slot = Client::new(permit);
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(
            answer(&dialer, request, &slot).await.unwrap_or_else(ProxyResponse::from),
        )
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    // Disable `writev`, which could raise `SIGPIPE` in the host process.
    builder.writev(false).preserve_header_case(true).half_close(true);
    // Errors are not reported: the connection closes, which tells the client of the failure.
    tokio::select! {
        _ = builder.serve_connection(TokioIo::new(client), service).with_upgrades() => {}
        _ = watched.ready(Interest::ERROR) => {}
    }
    slot.replace_request(None);
    Ok(())
}

async fn answer(
    dialer: &Dialer,
    request: Request<Incoming>,
    slot: &SharedClient,
) -> Result<ProxyResponse, ProxyError> {
    let uri = request.uri();
    let destination = destination_of(uri).ok_or(ProxyError::Malformed)?;
    match (request.method(), uri.scheme_str()) {
        (&Method::CONNECT, None) if uri.port().is_some() => {
            let hop = dialer.dial(&destination, Some(Scheme::HTTPS), slot).await?;
            let (server, slot) = (hop.into_tunnel(&destination, slot).await?, slot.clone());
            let delivery = dialer.deliveries.begin().await;
            tokio::spawn(async move {
                let _slot = slot;
                let client = hyper::upgrade::on(request).await.map_err(io::Error::other)?;
                join(TokioIo::new(client), server, delivery).await
            });
            Ok(empty_reply(StatusCode::OK))
        }
        (&Method::CONNECT, _) => Err(ProxyError::Malformed),
        // Refuse `TRACE`, because the response would echo the upstream proxy's credentials to the
        // command.
        (method, _) if method.as_str().eq_ignore_ascii_case("TRACE") => Err(ProxyError::Trace),
        (_, Some("http")) => forward(dialer, request, &destination, slot).await,
        _ => Err(ProxyError::Malformed),
    }
}

async fn forward(
    dialer: &Dialer,
    mut request: Request<Incoming>,
    destination: &HostAndPort,
    slot: &SharedClient,
) -> Result<ProxyResponse, ProxyError> {
    if request.method() == Method::OPTIONS
        && let Some(hops) = request.headers_mut().get_mut(header::MAX_FORWARDS)
        && let Some(count) = hops.to_str().ok().and_then(|text| text.parse::<u64>().ok())
    {
        let Some(left) = count.checked_sub(1) else { return Ok(empty_reply(StatusCode::OK)) };
        *hops = left.into();
    }
    let hop = dialer.dial(destination, Some(Scheme::HTTP), slot).await?;
    // Rebuild the request's URI and `Host` header from the checked `destination`. Otherwise the
    // server or upstream proxy might read a different host from the client's original text.
    let authority = destination.to_string();
    let authority = authority.strip_suffix(":80").unwrap_or(&authority);
    let path = request.uri().path_and_query().map_or("", PathAndQuery::as_str);
    let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
    let target = if hop.upstream.is_some() { format!("http://{authority}{path}") } else { path };
    *request.uri_mut() = target.try_into().map_err(|_| ProxyError::Malformed)?;
    let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
    prepare_to_forward(request.headers_mut(), version);
    request
        .headers_mut()
        .insert(header::HOST, authority.try_into().map_err(|_| ProxyError::Malformed)?);

    let has_credentials = hop.upstream.as_ref().is_some_and(|proxy| proxy.basic_auth().is_some());
    let mut response = hop.send(request, slot).await.map_err(DialError::from)?;
    if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        return Err(DialError::Upstream(response.status()).into());
    }
    // Drop the body of an error response, because some proxies quote the request in it, including
    // the credentials.
    if response.status().as_u16() >= 400 && has_credentials {
        return Ok(empty_reply(response.status()));
    }
    let version = std::mem::replace(response.version_mut(), Version::HTTP_11);
    prepare_to_forward(response.headers_mut(), version);
    Ok(response.map(Either::Left))
}

/// Removes the hop-by-hop fields of a message that was received in `version`, and adds `Via`.
///
/// `Transfer-Encoding` is kept, because hyper decodes the chunks on receipt and needs that header
/// to encode them again.
fn prepare_to_forward(headers: &mut HeaderMap, version: Version) {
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
    // Never forward both `Transfer-Encoding` and `Content-Length`. The recipient might obey
    // `Content-Length`, and read the rest of the body as another message.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let via = if version == Version::HTTP_10 { "1.0 beneath" } else { "1.1 beneath" };
    headers.append(header::VIA, HeaderValue::from_static(via));
}
