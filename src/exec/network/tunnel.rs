//! Tunnels for a command that connects to an allowed host without using the proxy. The broker
//! redirects the `connect` to the gateway, and a tunnel relays the data to and from that host.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hyper::http::uri::Scheme;
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::dial::{Client, Dialer};
use super::hosts::{Host, HostAndPort};
use super::relay::join;
use super::shared::{Arrival, MAX_WAIT, TunnelOpener};

/// The most tunnels at once. Each holds two of the host's descriptors. A further `connect` fails
/// with `ENOBUFS`.
const MAX_TUNNELS: usize = 256;

/// Creates the closure that opens tunnels. Call this on the network thread. The closure works until
/// the last `Arc` of `dialer` is dropped.
pub(super) fn opener(dialer: &Arc<Dialer>) -> TunnelOpener {
    // Use a weak reference to avoid a cycle: the dialer owns the `Network` that will own this
    // closure.
    let (dialer, runtime) = (Arc::downgrade(dialer), tokio::runtime::Handle::current());
    let slots = Arc::new(Semaphore::new(MAX_TUNNELS));
    Box::new(move |destination| {
        let dialer = dialer.upgrade().ok_or(Errno::NETDOWN)?;
        let permit = slots.clone().try_acquire_owned().map_err(|_| Errno::NOBUFS)?;
        let ((report, connected), (hand_over, client)) = (mpsc::channel(), oneshot::channel());
        runtime.spawn(run(dialer, destination, permit, report, client));
        Ok((connected, Arrival::Tunnel(Box::new(|client| drop(hand_over.send(client))))))
    })
}

async fn run(
    dialer: Arc<Dialer>,
    destination: HostAndPort,
    permit: OwnedSemaphorePermit,
    report: mpsc::Sender<Result<(), Errno>>,
    client: oneshot::Receiver<std::net::TcpStream>,
) -> io::Result<()> {
    let slot = Client::new(permit);
    // Bypass the upstream proxy for a loopback address, since the proxy would connect to its own
    // machine.
    let is_loopback = matches!(destination.host, Host::Address(ip) if ip.is_loopback());
    let server = async {
        let hop = dialer.dial(&destination, (!is_loopback).then_some(Scheme::HTTPS), &slot).await?;
        hop.into_tunnel(&destination, &slot).await
    };
    let server = server.await.map_err(|error| error.errno());
    let delivery = dialer.deliveries.begin().await;
    let _ = report.send(server.as_ref().map(drop).map_err(|errno| *errno));
    let client = tokio::time::timeout(MAX_WAIT, client).await?.map_err(io::Error::other)?;
    let mut client = TcpStream::from_std(client)?;
    let joined = async { join(&mut client, server?, delivery).await }.await;
    if joined.is_err() {
        // Close with a TCP reset, so that the command does not mistake the failure for the end of
        // the data.
        rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO))?;
    }
    joined
}
