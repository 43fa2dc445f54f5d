//! The primitives that a backend must offer. All other operations are built on these primitives,
//! and are shared by all backends.
//!
//! Every primitive acts relative to a directory handle and never follows a symlink. A `name` is one
//! entry of that directory, or `.` for the directory itself. Every backend fails with the errno
//! that Linux would return.
//!
//! Backends outside `vfs` implement these traits too. They can pass on a [`DiskDir`] or a
//! [`DiskFile`], but only `vfs` can take the descriptor out of one.

pub(super) mod disk;
mod empty;

use std::fmt::Debug;
use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::disk::{DiskDir, DiskFile};
pub(super) use self::empty::EmptyFile;
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::{FileTimes, FileType, Metadata, Permissions};

pub(crate) type DirRef = Arc<dyn Dir>;

/// Why a name could not be opened or examined.
#[derive(Debug)]
pub(crate) enum LookupError {
    /// The entry, or a directory on the path to it, is a symlink. A backend never follows a
    /// symlink, so the resolver must read the link and continue from its target.
    ResolveAgain,
    Os(io::Error),
}

impl LookupError {
    /// Converts the error of a call that follows no symlink. From such a call, `ELOOP` means that
    /// the path contains a symlink.
    #[cold]
    pub(crate) fn from_nofollow(error: io::Error) -> Self {
        if OsError::Loop.is(&error) { Self::ResolveAgain } else { Self::Os(error) }
    }

    pub(crate) fn is(&self, errno: OsError) -> bool {
        matches!(self, Self::Os(error) if errno.is(error))
    }
}

impl From<io::Error> for LookupError {
    fn from(error: io::Error) -> Self {
        Self::Os(error)
    }
}

impl From<LookupError> for io::Error {
    fn from(error: LookupError) -> Self {
        match error {
            LookupError::ResolveAgain => OsError::Loop.into(),
            LookupError::Os(error) => error,
        }
    }
}

impl From<LookupError> for Cause {
    fn from(error: LookupError) -> Self {
        match error {
            LookupError::ResolveAgain => Self::ResolveAgain,
            LookupError::Os(error) => Self::Os(error),
        }
    }
}

/// An open directory.
pub(crate) trait Dir: Debug + Send + Sync {
    /// Whether `open_dir`, `open_file`, `pin`, `list` and `metadata` also take a path of several
    /// ordinary names. They return [`LookupError::ResolveAgain`] if such a path has a symlink in it.
    fn takes_paths(&self) -> bool;

    /// Returns a handle that fails with `EXDEV` at a host mount point, like `RESOLVE_NO_XDEV`. The
    /// directories that it opens do the same.
    fn no_xdev(self: Arc<Self>) -> DirRef;

    /// Returns the directory on disk that changes through this handle are made in, or `None` if the
    /// changes are kept in memory.
    fn host(&self) -> Option<&DiskDir>;

    fn id(&self) -> io::Result<FileId>;

    /// Opens a directory as `O_PATH` does, which needs no permission on the directory itself. Fails
    /// with `ResolveAgain` or `ENOTDIR` if `name` is a symlink.
    fn open_dir(&self, name: &[u8]) -> Result<DirRef, LookupError>;

    /// Opens a directory and also returns its entries, in any order and without `.` and `..`. Fails
    /// with `ResolveAgain` if `name` is a symlink.
    fn list(&self, name: &[u8]) -> Result<(DirRef, Entries), LookupError>;

    /// Opens a file without blocking. If `name` is a symlink, fails with `ResolveAgain`, or with
    /// `EEXIST` under [`Create::New`]. Opening a FIFO, socket or device may succeed, or fail with
    /// any error.
    fn open_file(&self, name: &[u8], how: Open) -> Result<Box<dyn File>, LookupError>;

    /// Returns a reference to an inode of any type without opening its data, as `O_PATH` does.
    /// Fails with `ResolveAgain` if `name` is a symlink.
    fn pin(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError>;

    /// Like [`Self::pin`], but if `name` is a symlink, returns the symlink itself.
    fn pin_entry(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError>;

    /// Like `lstat`: for a symlink, the metadata is that of the symlink itself.
    fn metadata(&self, name: &[u8]) -> Result<Metadata, LookupError>;

    /// Fails with `EINVAL` if the entry is not a symlink.
    fn read_link(&self, name: &[u8]) -> io::Result<PathBuf>;

    /// The umask applies to `permissions`.
    fn create_dir(&self, name: &[u8], permissions: Permissions) -> io::Result<()>;

    fn symlink(&self, target: &Path, name: &[u8]) -> io::Result<()>;

    /// Returns the `to` argument for a `rename` or `hard_link` that creates `name` in this
    /// directory.
    fn destination<'a>(&'a self, name: &'a [u8]) -> io::Result<Destination<'a>>;

    fn hard_link(&self, name: &[u8], to: Destination<'_>) -> io::Result<()>;

    fn rename(&self, name: &[u8], to: Destination<'_>, how: Replace) -> io::Result<()>;

    fn remove_file(&self, name: &[u8]) -> io::Result<()>;

    fn remove_dir(&self, name: &[u8]) -> io::Result<()>;

    /// Creates a file with no name, as `O_TMPFILE` does, which is meant to become `name`. It is open
    /// for reading and writing. Returns `None` if the filesystem has no such files.
    fn create_unnamed(
        &self,
        name: &[u8],
        permissions: Permissions,
    ) -> io::Result<Option<Box<dyn File>>>;

    /// Makes the changes to this directory's entries durable.
    fn sync(&self) -> io::Result<()>;
}

/// The directory and the name that a rename or a hard link creates. The call fails with `EXDEV` if
/// `dir` belongs to a different backend than the source does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Destination<'a> {
    pub(crate) dir: DestinationDir<'a>,
    pub(crate) name: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum DestinationDir<'a> {
    Disk(&'a DiskDir),
    /// A directory in memory. `volume` identifies the in-memory filesystem, and `ino` is the
    /// directory's inode number in that filesystem.
    Memory {
        volume: usize,
        ino: u64,
    },
}

/// A reference to one inode, which stays valid if the inode is renamed or unlinked.
pub(crate) trait Node: Debug + Send + Sync {
    fn metadata(&self) -> io::Result<Metadata>;
    fn set_permissions(&self, permissions: Permissions) -> io::Result<()>;
    fn set_times(&self, times: FileTimes) -> io::Result<()>;
    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()>;

    /// Returns `None` if the inode has no such extended attribute.
    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>>;
    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()>;
    /// Returns whether the inode had the attribute.
    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool>;
    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>>;
}

/// An inode that is open for reading or writing its data.
pub(crate) trait File: Node {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize>;
    fn write(&self, data: &[u8]) -> io::Result<usize>;
    fn seek(&self, to: SeekFrom) -> io::Result<u64>;
    fn set_len(&self, len: u64) -> io::Result<()>;
    fn sync_all(&self) -> io::Result<()>;
    fn sync_data(&self) -> io::Result<()>;

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Writes at `offset`. As with Linux's `pwrite`, a file that was opened for appending is
    /// written at its end, whatever `offset` is.
    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize>;

    /// Reserves space for `len` bytes at `offset`, and extends the file if it ends before
    /// `offset + len`, as `posix_fallocate` does.
    fn allocate(&self, offset: u64, len: u64) -> io::Result<()>;

    /// Returns the first range of data within `range`, or an empty range if `range` holds only
    /// holes. Returns `None` if the filesystem does not report holes. The call may move the file's
    /// position.
    fn next_data(&self, range: Range<u64>) -> Option<Range<u64>>;

    /// Gives a file from [`Dir::create_unnamed`] its first name.
    fn link(&self, to: Destination<'_>) -> io::Result<()>;

    /// The clone shares the position and the lock, as after `dup`.
    fn try_clone(&self) -> io::Result<Box<dyn File>>;

    /// Locks the file as `flock` does. The lock belongs to this open file and its clones, and
    /// replaces any lock that they already hold.
    fn lock(&self, kind: LockKind) -> io::Result<()>;
    fn try_lock(&self, kind: LockKind) -> Result<(), TryLockError>;
    fn unlock(&self) -> io::Result<()>;

    /// Returns whether the call that opened this file has proved it to be a regular file, as
    /// `OPENAT2_REGULAR` does, so that no `fstat` is needed.
    fn is_known_regular(&self) -> bool {
        false
    }

    /// The type and the length alone, which may be cheaper than all the metadata.
    fn type_and_len(&self) -> io::Result<(FileType, u64)> {
        self.metadata().map(|metadata| (metadata.file_type, metadata.len))
    }

    /// Returns the underlying file on disk, if there is one, for system calls that need a real
    /// descriptor, such as `copy_file_range`.
    fn host(&self) -> Option<&DiskFile> {
        None
    }
}

impl io::Read for &dyn File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        File::read(*self, buffer)
    }
}

impl io::Write for &dyn File {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        File::write(*self, data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) type Entries = Box<dyn Iterator<Item = io::Result<ListedEntry>> + Send + Sync>;

#[derive(Clone, Debug)]
pub(crate) struct ListedEntry {
    pub(crate) name: Vec<u8>,
    pub(crate) file_type: FileType,
    /// The inode number, or 0 if the backend's listings do not have it.
    #[cfg_attr(
        not(all(feature = "exec", target_os = "linux")),
        allow(dead_code, reason = "only Linux sorts by it")
    )]
    pub(crate) ino: u64,
}

/// How to open a file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Open {
    pub(crate) read: bool,
    pub(crate) write: bool,
    /// Like `O_APPEND`. Requires `write`.
    pub(crate) append: bool,
    /// Like `O_TRUNC`. Requires `write`.
    pub(crate) truncate: bool,
    /// Whether to create the file. Any value but `Create::No` requires `write`.
    pub(crate) create: Create,
    /// The mode of a newly created file, before the umask is applied.
    pub(crate) permissions: u32,
}

impl Open {
    pub(crate) const READ: Self = Self {
        read: true,
        write: false,
        append: false,
        truncate: false,
        create: Create::No,
        permissions: 0o666,
    };

    /// The options that `std::fs::File::create` uses.
    pub(crate) const CREATE: Self =
        Self { read: false, write: true, truncate: true, create: Create::IfMissing, ..Self::READ };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Create {
    No,
    IfMissing,
    New,
}

/// Whether a rename may replace an existing entry at its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Replace {
    Yes,
    No,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LockKind {
    Shared,
    Exclusive,
}
