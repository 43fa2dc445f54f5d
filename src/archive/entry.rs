//! One entry of an archive, whatever the format, and where its name puts it.

use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::error::EntryFailure;
use super::{Options, SkipReason};
use crate::ErrorKind;

/// The longest path that a sandbox takes.
pub(super) const MAX_PATH: usize = 4096;

#[derive(Clone)]
pub(super) struct ArchiveEntry {
    /// As the archive spells it.
    pub(super) path: PathBuf,
    pub(super) kind: EntryKind,
    pub(super) mode: Mode,
    pub(super) modified: Option<SystemTime>,
    /// The name in a zip entry's local header, if that is not the central directory's.
    pub(super) local_name: Option<PathBuf>,
    /// Whether the only checksum of its contents is the compressor's, which comes later.
    pub(super) is_verified_late: bool,
}

#[derive(Clone)]
pub(super) enum EntryKind {
    /// Its length includes holes.
    File {
        len: u64,
    },
    Dir,
    Symlink {
        target: PathBuf,
    },
    HardLink {
        original: PathBuf,
        /// The length of the data that follows, which only pax allows.
        len: u64,
    },
    Special,
}

/// Permission bits, and whether the umask applies to them.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    Exact(u32),
    Masked(u32),
}

impl Mode {
    pub(super) fn bits(self) -> u32 {
        let (Self::Exact(bits) | Self::Masked(bits)) = self;
        bits
    }
}

/// A name or a link's target. One that is too long is cut, to a length that is still refused.
pub(super) fn to_path(bytes: &[u8]) -> PathBuf {
    let bytes = &bytes[..bytes.len().min(MAX_PATH + 1)];
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).into();
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}

/// `None` if this platform cannot hold the time.
pub(super) fn unix_time(seconds: i64, nanos: u32) -> Option<SystemTime> {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let second = match seconds {
        0.. => SystemTime::UNIX_EPOCH.checked_add(whole),
        _ => SystemTime::UNIX_EPOCH.checked_sub(whole),
    };
    second?.checked_add(Duration::from_nanos(nanos.into()))
}

/// Where an archive's name goes in the destination, as ordinary names alone. It is empty for the
/// destination itself, and if stripping leaves nothing.
pub(super) fn relative_path(name: &Path, options: &Options) -> Result<PathBuf, EntryFailure> {
    let invalid = |why| Err(EntryFailure::skip(SkipReason::Sandbox(ErrorKind::InvalidPath), why));
    let outside = |why| Err(EntryFailure::skip(SkipReason::LeadsOutside, why));
    match name.as_os_str().len() {
        0 => return invalid("the path is empty"),
        1..=MAX_PATH => {}
        _ => return invalid("the path is longer than 4096 bytes"),
    }
    let mut path = PathBuf::with_capacity(name.as_os_str().len());
    let mut to_strip = options.strip_components;
    for component in name.components() {
        match component {
            Component::RootDir | Component::Prefix(_) if options.rooted => {}
            Component::RootDir | Component::Prefix(_) => return outside("the path is absolute"),
            Component::ParentDir if !options.rooted => return outside("the path holds `..`"),
            // As in tar, a leading `.` counts as a component.
            _ if to_strip > 0 => to_strip -= 1,
            Component::CurDir => {}
            Component::ParentDir => drop(path.pop()),
            Component::Normal(name) => path.push(name),
        }
    }
    Ok(path)
}
