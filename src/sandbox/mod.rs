//! [`Sandbox`]: the public API, shaped like `std::fs`. Each method is a thin call into `vfs`.

// Rustdoc lists methods in the order of these declarations.
mod constructors;

mod contents;
mod entries;
mod inspect;
mod narrow;
mod open;
mod vectored;
mod walk;

mod across;
mod atomic;
mod attributes;
mod dir_builder;
mod dir_entry;
mod file;
#[cfg(feature = "camino")]
mod utf8;
mod xattr;

mod memory;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use self::atomic::AtomicFile;
pub use self::dir_builder::DirBuilder;
pub use self::dir_entry::DirEntry;
pub use self::file::File;
pub use self::open::OpenOptions;
pub use self::walk::{ReadDir, Walk};
use crate::error::Cause;
use crate::memory::Volumes;
use crate::vfs::{Context, Request, Vfs};
use crate::{Operation, Result};

/// One directory, and nothing outside it.
///
/// The root is opened once, and every operation works from that handle. A path is relative to the
/// root, or absolute and beneath it. One that stays inside behaves as it does with [`std::fs`] on
/// Linux. One that leaves, by `..`, by being absolute or through a symlink, fails with
/// [`PathEscapesSandbox`](crate::ErrorKind::PathEscapesSandbox) before anything is changed, however
/// the tree is being changed meanwhile. Clones are cheap and share the handle.
///
/// ```
/// use beneath::{ErrorKind, Sandbox};
///
/// let ws = Sandbox::temp()?;
/// ws.create_dir_all("a/b")?;
/// ws.write("a/b/../notes.txt", "hi")?;
/// assert_eq!(ws.read_to_string(ws.root().join("a/notes.txt"))?, "hi");
///
/// ws.symlink("..", "up")?;
/// assert_eq!(ws.write("up/x", "").unwrap_err().kind(), ErrorKind::PathEscapesSandbox);
/// # Ok::<(), beneath::Error>(())
/// ```
///
/// # Errors
///
/// Besides the errors that `std::fs` would give, any method that takes a path can fail with these
/// [kinds](crate::ErrorKind):
///
/// | Kind | When |
/// |---|---|
/// | `PathEscapesSandbox` | the path leads out of the root |
/// | `InvalidPath` | it is empty, holds a NUL or is longer than 4,096 bytes |
/// | `SymlinkLoop` | it passes through more than 40 symlinks |
/// | `PolicyDenied`, `QuotaExceeded` | a [`Policy`](crate::Policy) refuses |
/// | `ReadOnly`, `SymlinkRefused`, `HardLinkRefused`, `CrossesDevices` | one of the handle's modes refuses |
/// | `ResourceBusy` | another thread or process keeps replacing the entry |
/// | `AuditFailed` | a change was made, and could not be recorded |
///
/// # What it does not stop
///
/// - A hard link or a mount that was inside the root already, unless
///   [`no_hard_link_writes`](Self::no_hard_link_writes) or
///   [`no_mount_crossing`](Self::no_mount_crossing) is used.
/// - A process with outside authority that moves a directory away while it is open here.
/// - Code in the same process that calls `std::fs` itself, and bugs in the kernel.
#[derive(Clone)]
pub struct Sandbox {
    vfs: Arc<Vfs>,
    read_limit: u64,
    /// The volumes in memory that its mounts lie on.
    pub(crate) volumes: Volumes,
    /// What this handle's commands use in place of `vfs`, once a command has needed a FUSE mount,
    /// and the process that serves it.
    #[cfg(all(feature = "exec", feature = "fuse", target_os = "linux"))]
    pub(crate) served: Arc<std::sync::Mutex<Option<(u32, Vfs)>>>,
}

impl Sandbox {
    /// The root's canonical path at the time that it was opened.
    ///
    /// A sandbox with no host path gives one that cannot resolve on the host, so that handing it to
    /// `std::fs` by mistake fails. The sandbox's own methods accept either kind.
    pub fn root(&self) -> &Path {
        self.vfs.root_path()
    }

    fn from_vfs(vfs: Vfs) -> Self {
        Self {
            vfs: Arc::new(vfs),
            read_limit: 1 << 30,
            volumes: Volumes::default(),
            #[cfg(all(feature = "exec", feature = "fuse", target_os = "linux"))]
            served: Arc::default(),
        }
    }

    /// A handle on `vfs`, with this one's settings.
    pub(crate) fn with_vfs(&self, vfs: Vfs) -> Self {
        Self { read_limit: self.read_limit, volumes: self.volumes.clone(), ..Self::from_vfs(vfs) }
    }

    pub(crate) fn vfs(&self) -> &Arc<Vfs> {
        &self.vfs
    }

    /// Runs `work` as `operation` on `path`. See [`Vfs::run`].
    #[inline(always)]
    pub(crate) fn run<T>(
        &self,
        operation: Operation,
        path: &Path,
        work: impl FnOnce(&Context<'_>) -> Result<T, Cause>,
    ) -> Result<T> {
        self.vfs.run(Request::new(operation, path), work)
    }

    fn run_between<T>(
        &self,
        operation: Operation,
        path: &Path,
        destination: &Path,
        work: impl FnOnce(&Context<'_>) -> Result<T, Cause>,
    ) -> Result<T> {
        self.vfs.run(Request::new(operation, path).to(destination), work)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox").field("root", &self.root()).finish_non_exhaustive()
    }
}
