//! What is known about a file. These mirror `std::fs`, whose types only the host can make.

use std::io;
use std::time::{Duration, SystemTime};

/// The kind of a directory entry, as [`std::fs::FileType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileType {
    /// A regular file.
    File,
    /// A directory.
    Dir,
    /// A symbolic link.
    Symlink,
    /// A named pipe.
    Fifo,
    /// A Unix socket.
    Socket,
    /// A block or character device.
    Device,
}

impl FileType {
    /// Whether it is a regular file.
    pub fn is_file(self) -> bool {
        self == Self::File
    }

    /// Whether it is a directory.
    pub fn is_dir(self) -> bool {
        self == Self::Dir
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(self) -> bool {
        self == Self::Symlink
    }
}

/// A file's permission bits, as [`std::fs::Permissions`], which converts into it.
///
/// On Windows only the write bits mean anything: a file with none is read-only.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Permissions(u32);

impl Permissions {
    /// What a directory is made with by default, before the umask.
    pub(crate) const DIR: Self = Self(0o777);

    /// The permissions in the low twelve bits of a Unix mode.
    pub fn from_mode(mode: u32) -> Self {
        Self(mode & 0o7777)
    }

    /// The twelve permission bits. Unlike std's, it holds no file type.
    pub fn mode(&self) -> u32 {
        self.0
    }

    /// Whether no write bit is set.
    pub fn readonly(&self) -> bool {
        self.0 & 0o222 == 0
    }

    /// Clears every write bit, or sets the owner's. (Std's makes the file writable for all.)
    pub fn set_readonly(&mut self, readonly: bool) {
        self.0 = if readonly { self.0 & !0o222 } else { self.0 | 0o200 };
    }

    /// Without the bits that would let a file run with its owner's or group's rights.
    pub(crate) fn safe_for(self, file_type: FileType) -> Self {
        if file_type.is_dir() { self } else { Self(self.0 & !0o6000) }
    }
}

impl std::fmt::Debug for Permissions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Permissions({:#o})", self.0)
    }
}

impl From<std::fs::Permissions> for Permissions {
    fn from(permissions: std::fs::Permissions) -> Self {
        #[cfg(unix)]
        return Self::from_mode(std::os::unix::fs::PermissionsExt::mode(&permissions));
        #[cfg(not(unix))]
        return Self(if permissions.readonly() { 0o444 } else { 0o666 });
    }
}

/// The times to set on a file, as [`std::fs::FileTimes`]. One that is not given stays as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileTimes {
    pub(crate) accessed: Option<SystemTime>,
    pub(crate) modified: Option<SystemTime>,
}

impl FileTimes {
    /// Changes neither time.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the time of last access.
    #[must_use]
    pub fn set_accessed(self, time: SystemTime) -> Self {
        Self { accessed: Some(time), ..self }
    }

    /// Sets the time of last modification.
    #[must_use]
    pub fn set_modified(self, time: SystemTime) -> Self {
        Self { modified: Some(time), ..self }
    }
}

/// A time as the kernel keeps it. Turning it into a `SystemTime` waits until someone asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Timestamp {
    pub(crate) seconds: i64,
    pub(crate) nanos: u32,
}

impl Timestamp {
    pub(crate) fn to_system(self) -> io::Result<SystemTime> {
        let whole = Duration::from_secs(self.seconds.unsigned_abs());
        let second = match self.seconds {
            0.. => SystemTime::UNIX_EPOCH.checked_add(whole),
            _ => SystemTime::UNIX_EPOCH.checked_sub(whole),
        };
        second
            .and_then(|time| time.checked_add(Duration::from_nanos(self.nanos.into())))
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the time is out of range"))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        const BILLION: i128 = 1_000_000_000;
        let nanos = match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Self { seconds: nanos.div_euclid(BILLION) as i64, nanos: nanos.rem_euclid(BILLION) as u32 }
    }
}

/// Tells one file from every other that exists at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FileId {
    /// Zero on disk. In-memory filesystems share their device and inode numbers, and differ here.
    pub(crate) volume: usize,
    pub(crate) dev: u64,
    pub(crate) ino: u64,
}

/// Facts about a file at one moment, as [`std::fs::Metadata`] with its Unix extensions.
#[derive(Clone, Debug)]
pub struct Metadata {
    pub(crate) id: FileId,
    pub(crate) file_type: FileType,
    pub(crate) permissions: Permissions,
    pub(crate) len: u64,
    /// In units of 512 bytes.
    pub(crate) blocks: u64,
    pub(crate) nlink: u64,
    pub(crate) rdev: u64,
    pub(crate) is_block_device: bool,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) accessed: Timestamp,
    pub(crate) modified: Timestamp,
    /// When the inode last changed in any way, where that is known. No caller can set it.
    pub(crate) changed: Option<Timestamp>,
    pub(crate) created: Option<Timestamp>,
    /// Whether the host has mounted it here, where that is known.
    pub(crate) is_mounted: bool,
}

#[expect(clippy::len_without_is_empty, reason = "std's has none")]
impl Metadata {
    /// The kind of file.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type.is_file()
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.file_type.is_dir()
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.file_type.is_symlink()
    }

    /// The size in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The permission bits.
    pub fn permissions(&self) -> Permissions {
        self.permissions
    }

    /// The time of last modification.
    ///
    /// # Errors
    /// If `SystemTime` cannot hold it.
    pub fn modified(&self) -> io::Result<SystemTime> {
        self.modified.to_system()
    }

    /// The time of last access.
    ///
    /// # Errors
    /// If `SystemTime` cannot hold it.
    pub fn accessed(&self) -> io::Result<SystemTime> {
        self.accessed.to_system()
    }

    /// The time of creation.
    ///
    /// # Errors
    /// Where the filesystem keeps none.
    pub fn created(&self) -> io::Result<SystemTime> {
        self.created.ok_or(io::ErrorKind::Unsupported)?.to_system()
    }

    /// When the inode last changed in any way, in seconds since 1970. No caller can set it. On
    /// Windows it is the time of last modification.
    pub fn ctime(&self) -> i64 {
        self.changed.unwrap_or(self.modified).seconds
    }

    /// The nanoseconds that follow [`ctime`](Self::ctime).
    pub fn ctime_nsec(&self) -> i64 {
        self.changed.unwrap_or(self.modified).nanos.into()
    }

    /// The file type and the permission bits, as `st_mode`.
    pub fn mode(&self) -> u32 {
        let file_type = match self.file_type {
            FileType::Fifo => 0o01,
            FileType::Device if self.is_block_device => 0o06,
            FileType::Device => 0o02,
            FileType::Dir => 0o04,
            FileType::File => 0o10,
            FileType::Symlink => 0o12,
            FileType::Socket => 0o14,
        };
        (file_type << 12) | self.permissions.mode()
    }

    /// The space that the file takes, in units of 512 bytes. On Windows it is reckoned from the length.
    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    /// The device that this file stands for, if it is one, and otherwise zero.
    pub fn rdev(&self) -> u64 {
        self.rdev
    }

    /// The device that holds the file.
    pub fn dev(&self) -> u64 {
        self.id.dev
    }

    /// The inode number.
    pub fn ino(&self) -> u64 {
        self.id.ino
    }

    /// The number of hard links.
    pub fn nlink(&self) -> u64 {
        self.nlink
    }

    /// The owner. Zero on Windows.
    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// The group. Zero on Windows.
    pub fn gid(&self) -> u32 {
        self.gid
    }
}
