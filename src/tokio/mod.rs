//! The sandbox for async code, shaped like `tokio::fs`.
//!
//! Each call runs the [synchronous one](crate::Sandbox) on tokio's blocking pool, so it has the same
//! checks, quotas and audit records. A call that has been polled runs to its end even if its future
//! is dropped.
//!
//! ```
//! use tokio::io::AsyncWriteExt;
//!
//! # tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
//! let ws = beneath::tokio::Sandbox::from(beneath::Sandbox::temp()?);
//! let mut upload = ws.create_atomic("photo").await?;
//! upload.write_all(b"bytes").await?;
//! upload.commit().await?;
//! assert_eq!(ws.read("photo").await?, b"bytes");
//! # Ok::<(), std::io::Error>(())
//! # })?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod atomic;
#[cfg(feature = "exec")]
mod command;
mod file;
mod read_dir;
mod sandbox;
mod write_behind;

use std::io;

use tokio::task::{JoinError, spawn_blocking};

pub use self::atomic::AtomicFile;
#[cfg(feature = "exec")]
pub use self::command::Child;
pub use self::file::File;
pub use self::read_dir::{DirEntry, ReadDir};
pub use self::sandbox::Sandbox;

/// Passes a panic on. Otherwise the task never ran.
fn task_error(error: JoinError) -> io::Error {
    match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => io::Error::other("the runtime is shutting down"),
    }
}

/// Runs `work`, which is `operation` on `path`, on the blocking pool.
async fn unblock<T: Send + 'static>(
    operation: crate::Operation,
    path: &std::path::Path,
    work: impl FnOnce() -> crate::Result<T> + Send + 'static,
) -> crate::Result<T> {
    spawn_blocking(work)
        .await
        .map_err(|error| crate::Error::new(operation, path, task_error(error)))?
}
