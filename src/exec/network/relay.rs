//! Copies bytes between one of the command's sockets and a socket outside the sandbox.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Tracks the connections that have not yet forwarded all the data that the command sent. The
/// gateway waits for these connections before it stops. Without a relay, the kernel would deliver
/// such data even after the command exits, so programs rely on that.
#[derive(Clone, Default)]
pub(super) struct Deliveries(Arc<RwLock<()>>);

/// A guard that a connection holds until it has forwarded all of the command's data.
pub(super) type Delivery = OwnedRwLockReadGuard<()>;

impl Deliveries {
    pub(super) async fn begin(&self) -> Delivery {
        self.0.clone().read_owned().await
    }

    pub(super) async fn finished(&self) {
        drop(self.0.write().await);
    }
}

/// Copies in both directions until both have ended. Fails if either side resets the connection.
pub(super) async fn join(
    command: impl Duplex,
    outside: impl Duplex,
    delivery: Delivery,
) -> io::Result<()> {
    let ((from_command, to_command), (from_outside, to_outside)) =
        (tokio::io::split(command), tokio::io::split(outside));
    let outward = async move {
        let _delivery = delivery;
        copy(from_command, to_outside).await
    };
    tokio::try_join!(outward, copy(from_outside, to_command)).map(drop)
}

/// Copies `from` to `to`, and then half-closes `to`. A failed write is not an error, since a peer
/// may answer and close without reading everything, and the other direction must still deliver that
/// answer.
async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; 32 << 10];
    loop {
        let count = from.read(&mut buffer).await?;
        if count == 0 || to.write_all(&buffer[..count]).await.is_err() {
            let _ = to.shutdown().await;
            return Ok(());
        }
    }
}
