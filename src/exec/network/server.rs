//! The network thread, which accepts the command's connections to the gateway and the host's
//! connections to published ports.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixStream};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::dial::Dialer;
use super::relay::{Deliveries, join};
use super::shared::{Arrival, Network, SocketLocation, loopback};
use super::{proxy, resolver, tunnel};

/// The most simultaneous connections to the proxy. The published ports together have a separate
/// limit of the same size. Each connection holds two of this process's descriptors. Further
/// connections wait.
const MAX_CONNECTIONS: usize = 128;

/// The most names that are looked up at once. Each takes a thread.
const MAX_LOOKUPS: usize = 8;

/// How long a peer gets to read what the command wrote just before it ended.
const DRAIN_TIME: Duration = Duration::from_secs(5);

/// Starts the network thread. Shutting down the returned socket stops it.
pub(super) fn spawn(
    network: Arc<Network>,
    side: SocketLocation,
) -> io::Result<(StdUnixStream, JoinHandle<()>)> {
    let dialer = Arc::new(Dialer::new(network.clone())?);
    let (stop, stopped) = StdUnixStream::pair()?;
    let (report, started) = std::sync::mpsc::channel();
    // Create and drop the Tokio runtime on the new thread, since the caller may be inside another
    // runtime.
    let run = move || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().max_blocking_threads(MAX_LOOKUPS).thread_name("command-lookup");
        let served = builder.build().and_then(|runtime| {
            let served = runtime.block_on(async {
                let stopped = register(stopped)?;
                let deliveries = dialer.deliveries.clone();
                start(&network, dialer, side)?;
                let _ = report.send(Ok(()));
                let _ = stopped.readable().await;
                let _ = tokio::time::timeout(DRAIN_TIME, deliveries.finished()).await;
                Ok(())
            });
            // Do not wait for DNS lookups, which cannot be interrupted and would block the host.
            runtime.shutdown_background();
            served
        });
        let _ = report.send(served);
    };
    let thread = std::thread::Builder::new().name("command-network".into()).spawn(run)?;
    started.recv().map_err(io::Error::other)??;
    Ok((stop, thread))
}

fn register(socket: StdUnixStream) -> io::Result<UnixStream> {
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

fn start(network: &Arc<Network>, dialer: Arc<Dialer>, side: SocketLocation) -> io::Result<()> {
    let deliveries = dialer.deliveries.clone();
    let _ = network.tunnel_opener.set(tunnel::opener(&dialer));
    match side {
        // There is nothing to serve. No host is allowed, so there is no proxy, and the command
        // itself accepts connections on the published listeners, which the broker hands to it.
        SocketLocation::Host(None) => {}
        SocketLocation::Host(Some(listener)) => {
            let listener = TcpListener::from_std(listener)?;
            tokio::spawn(serve_command(listener, dialer, || None));
        }
        SocketLocation::Namespace(socket) => {
            let keeper = Arc::new(Mutex::new(KeeperConnection(register(socket)?)));
            if network.proxy_port.is_some() {
                // The keeper sends the proxy's listener as its first message, without being asked.
                // Hold the lock on `keeper` until that message arrives, so that no other task
                // mistakes the listener for the socket that it requested.
                let first = keeper.clone().try_lock_owned().map_err(io::Error::other)?;
                tokio::spawn(async move {
                    let listener = TcpListener::from_std(first.receive().await?.into())?;
                    drop(first);
                    serve_command(listener, dialer, || Some(Arrival::Proxy)).await;
                    io::Result::Ok(())
                });
            }
            let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
            for (&port, listener) in &network.published {
                let listener = TcpListener::from_std(listener.try_clone()?)?;
                let (slots, keeper, deliveries) =
                    (slots.clone(), keeper.clone(), deliveries.clone());
                tokio::spawn(async move {
                    // Take a permit from `slots` only after accepting a connection. Otherwise each
                    // idle port would hold a permit while it waits, and could starve the busy
                    // ports.
                    loop {
                        let (client, _) = accept(&listener).await;
                        let Ok(slot) = slots.clone().acquire_owned().await else { return };
                        tokio::spawn(relay(client, port, keeper.clone(), deliveries.clone(), slot));
                    }
                });
            }
        }
    }
    Ok(())
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((connection, peer)) => {
                // Disable Nagle's algorithm, because the two endpoints have already done their own
                // buffering.
                let _ = connection.set_nodelay(true);
                return (connection, peer);
            }
            // The host is probably out of descriptors, so retry shortly.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Accepts and serves the command's connections to the gateway. For a connection that the broker
/// has not registered with `Network::expect`, `unannounced` returns how to serve it, or `None` to
/// close it.
async fn serve_command(
    listener: TcpListener,
    dialer: Arc<Dialer>,
    unannounced: fn() -> Option<Arrival>,
) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let (client, peer) = accept(&listener).await;
        match dialer.network.take_expected(peer).or_else(unannounced) {
            Some(Arrival::Proxy) => drop(tokio::spawn(proxy::serve(dialer.clone(), client, slot))),
            Some(Arrival::Resolver) => {
                tokio::spawn(resolver::serve(dialer.network.clone(), client, slot));
            }
            Some(Arrival::Tunnel(hand_over)) => drop(client.into_std().map(hand_over)),
            None => {}
        }
    }
}

/// Relays a connection from a client on the host to the command's server on `port`.
async fn relay(
    client: TcpStream,
    port: u16,
    keeper: Arc<Mutex<KeeperConnection>>,
    deliveries: Deliveries,
    _slot: OwnedSemaphorePermit,
) -> io::Result<()> {
    let server = match connect_inside(&keeper, loopback(port)).await {
        Ok(server) => server,
        // Try IPv6 too, because a server that binds `localhost` may listen only on `::1`.
        Err(_) => connect_inside(&keeper, (Ipv6Addr::LOCALHOST, port).into()).await?,
    };
    join(server, client, deliveries.begin().await).await
}

async fn connect_inside(
    keeper: &Mutex<KeeperConnection>,
    address: SocketAddr,
) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let socket = keeper.lock().await.socket(family as u8).await?;
    let server = TcpSocket::from_std_stream(socket.into()).connect(address).await?;
    // If nothing listens, and the socket's ephemeral port happens to be the target port, TCP
    // connects the socket to itself. Treat that as a refused connection.
    if server.local_addr()? == address {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    server.set_nodelay(true)?;
    Ok(server)
}

/// The connection to the keeper, the process that supervises the command. On request, the keeper
/// creates a socket in the command's network namespace and sends it here. The socket stays in that
/// namespace, whichever process uses it.
struct KeeperConnection(UnixStream);

impl KeeperConnection {
    async fn socket(&self, family: u8) -> io::Result<OwnedFd> {
        rustix::net::send(&self.0, &[family], SendFlags::NOSIGNAL)?;
        self.receive().await
    }

    async fn receive(&self) -> io::Result<OwnedFd> {
        let receive = || {
            let (mut byte, mut space) =
                ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let data = &mut [IoSliceMut::new(&mut byte)];
            rustix::net::recvmsg(&self.0, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            let socket = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            });
            socket.ok_or_else(|| io::Error::other("the keeper could not make a socket"))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}
