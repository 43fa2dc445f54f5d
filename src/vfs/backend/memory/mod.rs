//! A filesystem in memory.
//!
//! It answers as Linux does to an unprivileged user who owns every file and has a umask of 022.
//! All of its state is in persistent maps, so a copy of it costs the same at any size.

mod contents;
mod dir;
mod file;
mod image;
#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only faults can start one"))]
mod journal;
mod names;
mod tree;
mod volume;

use std::sync::Arc;

pub(crate) use self::contents::Contents;
pub(crate) use self::dir::MemoryDir;
pub(crate) use self::file::MemoryFile;
pub(crate) use self::image::Forks;
#[cfg(feature = "testing")]
pub(crate) use self::journal::Kept;
pub(crate) use self::tree::{Body, Ino, Inode, NAME_COST, Name, Tree};
use self::volume::Volume;
use crate::Sandbox;

const DEFAULT_CAPACITY: u64 = 256 << 20;

impl Sandbox {
    /// An empty filesystem in memory that holds up to 256 MiB.
    ///
    /// It has symlinks, hard links, permissions and sparse files, and gives the errors that Linux
    /// gives to an unprivileged owner of all the files. The same operations always lead to the same
    /// times, inode numbers and order of entries. No command can run in it.
    ///
    /// ```
    /// use beneath::{ErrorKind, Permissions, Sandbox};
    ///
    /// let ws = Sandbox::memory();
    /// ws.write("a", "hi")?;
    /// ws.symlink("a", "link")?;
    /// ws.set_permissions("a", Permissions::from_mode(0o444))?;
    /// assert_eq!(ws.read("link")?, b"hi");
    /// assert_eq!(ws.write("link", "").unwrap_err().kind(), ErrorKind::PermissionDenied);
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn memory() -> Self {
        Self::memory_with_limit(DEFAULT_CAPACITY)
    }

    /// [`memory`](Self::memory) that holds up to `bytes`, and then fails with
    /// [`StorageFull`](crate::ErrorKind::StorageFull).
    ///
    /// Each name counts as 512 bytes and a symlink's target as its length. A file's data counts as
    /// its length and 128 bytes for each 4 KiB page that it touches. Holes are free.
    pub fn memory_with_limit(bytes: u64) -> Self {
        Self::on_backend(Arc::new(MemoryDir::root(&Volume::new(Tree::new(), bytes))))
    }
}
