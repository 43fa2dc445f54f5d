//! The disk backend's Linux implementation, using system calls that improve on cap-std's portable
//! ones.

use std::cell::Cell;
use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use cap_std::fs::Dir;
use rustix::fs::{self as sys, AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::{DiskDir, DiskFile, PathFd, regular, single};
use crate::ambient::proc_fd_dir;
use crate::metadata::{FileId, Timestamp};
use crate::vfs::backend::{Create, DirRef, Entries, ListedEntry, Node, Open};
use crate::vfs::path;
use crate::{FileType, Metadata, Permissions};

thread_local! {
    /// Whether `openat2` is available. This is per thread, because a seccomp filter that blocks the
    /// call is per thread.
    static HAS_OPENAT2: Cell<bool> = const { Cell::new(true) };
}

pub(super) const TAKES_PATHS: bool = true;

/// Opens `path` beneath `at` without following any symlink. A symlink in any position fails with
/// `ELOOP`, with two exceptions for the last component: `O_PATH | O_NOFOLLOW` opens the link
/// itself, and `O_DIRECTORY` may fail with `ENOTDIR`.
///
/// See <https://man7.org/linux/man-pages/man2/openat2.2.html>. `openat2` returns `EAGAIN` for a
/// racing rename only if the path contains `..`, which the resolver never passes here.
#[inline(always)]
fn open(at: &DiskDir, path: &[u8], flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    while HAS_OPENAT2.get() {
        match sys::openat2(at.dir(), path, flags, mode, resolve_flags(at)) {
            Err(Errno::INTR) => {}
            Err(Errno::NOSYS | Errno::PERM) if lacks_openat2(at.dir()) => HAS_OPENAT2.set(false),
            result => return Ok(result?),
        }
    }
    open_by_names(at, path, flags, mode)
}

#[inline(always)]
fn resolve_flags(at: &DiskDir) -> ResolveFlags {
    let mut resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    resolve.set(ResolveFlags::NO_XDEV, at.is_no_xdev());
    resolve
}

/// Returns whether `openat2` itself is unavailable. This distinguishes `EPERM` from a seccomp
/// filter from `EPERM` for an immutable file.
#[cold]
fn lacks_openat2(dir: &Dir) -> bool {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let probe = sys::openat2(dir, c".", flags, Mode::empty(), ResolveFlags::BENEATH);
    matches!(probe, Err(Errno::NOSYS | Errno::PERM))
}

/// The fallback for [`open`] without `openat2`, which calls `openat` once for each name.
#[inline(never)]
fn open_by_names(at: &DiskDir, path: &[u8], flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    match path::split_last(path) {
        (_, name) if name == path => open_name(at, at.dir().as_fd(), &single(name)?, flags, mode),
        (parent, name) => {
            open_name(at, open_through(at, parent)?.as_fd(), &single(name)?, flags, mode)
        }
    }
}

/// Opens the directory at `path` with `O_PATH`, one name at a time.
fn open_through(at: &DiskDir, path: &[u8]) -> io::Result<OwnedFd> {
    let step = |from: BorrowedFd<'_>, name| {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        match open_name(at, from, &single(name)?, flags, Mode::empty()) {
            // With `O_DIRECTORY | O_NOFOLLOW`, a symlink fails with `ENOTDIR`, as a file does.
            // Return `ELOOP`, which makes the resolver check whether the entry is a symlink.
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => Err(Errno::LOOP.into()),
            opened => opened,
        }
    };
    let mut names = path.split(|&byte| byte == b'/');
    let first = step(at.dir().as_fd(), names.next().unwrap_or_default())?;
    names.try_fold(first, |dir, name| step(dir.as_fd(), name))
}

/// Opens one name in `from`, which is `at` or beneath it.
#[inline(always)]
fn open_name(
    at: &DiskDir,
    from: BorrowedFd<'_>,
    name: &Path,
    flags: OFlags,
    mode: Mode,
) -> io::Result<OwnedFd> {
    // If `at` may not cross mount points, open without `O_TRUNC`. Truncate afterwards, once the
    // file is known to be on the same mount as `from`.
    let late = if at.is_no_xdev() { flags & OFlags::TRUNC } else { OFlags::empty() };
    let early = flags.difference(late) | OFlags::NOFOLLOW;
    let fd = rustix::io::retry_on_intr(|| sys::openat(from, name, early, mode))?;
    let may_be_link = flags & (OFlags::PATH | OFlags::NOFOLLOW | OFlags::DIRECTORY) == OFlags::PATH;
    if may_be_link && type_and_len(&fd)?.0.is_symlink() {
        return Err(Errno::LOOP.into());
    }
    if at.is_no_xdev() && mount_of(fd.as_fd())? != mount_of(from)? {
        return Err(Errno::XDEV.into());
    }
    if !late.is_empty() && type_and_len(&fd)?.0.is_file() {
        sys::ftruncate(&fd, 0)?;
    }
    Ok(fd)
}

/// Returns a value that identifies the mount of `fd`. From Linux 5.8 that is the mount ID, which
/// distinguishes bind mounts of one device. On older kernels it is the device number.
fn mount_of(fd: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    match sys::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID) {
        Ok(found) if found.stx_mask & StatxFlags::MNT_ID.bits() != 0 => Ok((0, found.stx_mnt_id)),
        _ => Ok((stat(fd, b"")?.dev(), 0)),
    }
}

pub(super) fn open_dir(at: &DiskDir, path: &[u8]) -> io::Result<Dir> {
    Ok(open(at, path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?.into())
}

#[inline(always)]
pub(super) fn open_file(at: &DiskDir, path: &[u8], how: Open) -> io::Result<DiskFile> {
    // `O_NONBLOCK` keeps a FIFO from blocking the open, and `O_NOCTTY` keeps a terminal from
    // becoming the controlling terminal. For a regular file, the only effect is that opening a
    // leased file fails instead of waiting.
    let mut flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    flags |= match (how.read, how.write) {
        (true, true) => OFlags::RDWR,
        (false, true) => OFlags::WRONLY,
        (_, false) => OFlags::RDONLY,
    };
    flags.set(OFlags::APPEND, how.append);
    flags.set(OFlags::TRUNC, how.truncate);
    flags.set(OFlags::CREATE, how.create != Create::No);
    flags.set(OFlags::EXCL, how.create == Create::New);
    let mode = Mode::from_raw_mode(if how.create == Create::No { 0 } else { how.permissions });
    if HAS_OPENAT2.get() && regular::is_offered(at.dir().as_fd()) {
        match regular::open(at.dir().as_fd(), path, flags, mode, resolve_flags(at)) {
            Err(regular::WRONG_TYPE) => return open_irregular(at, path, flags),
            Err(Errno::NOSYS | Errno::PERM) if lacks_openat2(at.dir()) => HAS_OPENAT2.set(false),
            opened => return Ok(DiskFile { file: opened?.into(), is_known_regular: true }),
        }
    }
    Ok(DiskFile::new(open(at, path, flags, mode)?.into()))
}

/// Handles an entry that `OPENAT2_REGULAR` rejected. A directory is opened, and a special file
/// fails with `ENXIO`, as a socket does in `open`.
#[cold]
fn open_irregular(at: &DiskDir, path: &[u8], flags: OFlags) -> io::Result<DiskFile> {
    // If the entry has been replaced or removed since the first open, return `ELOOP` as for a
    // symlink, so that the resolver tries again.
    let unless_gone = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound if flags.contains(OFlags::CREATE) => Errno::LOOP.into(),
        _ => error,
    };
    let as_dir = flags.difference(OFlags::CREATE | OFlags::EXCL) | OFlags::DIRECTORY;
    match open(at, path, as_dir, Mode::empty()) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
        opened => return Ok(DiskFile::new(opened.map_err(unless_gone)?.into())),
    }
    match metadata(at, path).map_err(unless_gone)?.file_type {
        FileType::File | FileType::Dir | FileType::Symlink => Err(Errno::LOOP.into()),
        _ => Err(Errno::NXIO.into()),
    }
}

#[inline(always)]
pub(super) fn metadata(at: &DiskDir, path: &[u8]) -> io::Result<Metadata> {
    let (parent, name) = path::split_last(path);
    if !at.is_no_xdev() && !matches!(name, b"" | b"..") {
        if name.len() == path.len() {
            return stat(at.dir().as_fd(), name);
        } else if !HAS_OPENAT2.get() {
            // Calling `statx` on the name in its parent saves one system call over opening the
            // entry.
            return stat(open_through(at, parent)?.as_fd(), name);
        }
    }
    stat(open(at, path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?.as_fd(), b"")
}

pub(super) fn file_metadata(file: &File) -> io::Result<Metadata> {
    stat(file.as_fd(), b"")
}

#[inline]
pub(super) fn type_and_len(fd: &impl AsFd) -> io::Result<(FileType, u64)> {
    let found = sys::fstat(fd)?;
    Ok((file_type(sys::FileType::from_raw_mode(found.st_mode)), found.st_size as u64))
}

/// Returns the metadata of `name` in the directory `fd`, or of `fd` itself if `name` is empty.
#[inline(always)]
fn stat(fd: BorrowedFd<'_>, name: &[u8]) -> io::Result<Metadata> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    let found = match name {
        b"" => sys::statx(fd, c"", flags, wanted),
        _ => sys::statx(fd, name, flags, wanted),
    };
    let found = match &found {
        Err(Errno::NOSYS | Errno::PERM) => return Ok(from_stat(&sys::statat(fd, name, flags)?)),
        Err(errno) => return Err((*errno).into()),
        Ok(found) => found,
    };
    let time = |time: sys::StatxTimestamp| Timestamp { seconds: time.tv_sec, nanos: time.tv_nsec };
    let dev = sys::makedev(found.stx_dev_major, found.stx_dev_minor);
    Ok(Metadata {
        id: FileId { volume: 0, dev, ino: found.stx_ino },
        file_type: file_type(sys::FileType::from_raw_mode(found.stx_mode.into())),
        permissions: Permissions::from_mode(found.stx_mode.into()),
        len: found.stx_size,
        blocks: found.stx_blocks,
        nlink: found.stx_nlink.into(),
        rdev: sys::makedev(found.stx_rdev_major, found.stx_rdev_minor),
        is_block_device: is_block_device(found.stx_mode.into()),
        uid: found.stx_uid,
        gid: found.stx_gid,
        accessed: time(found.stx_atime),
        modified: time(found.stx_mtime),
        is_mounted: found.stx_attributes.contains(sys::StatxAttributes::MOUNT_ROOT),
        changed: Some(time(found.stx_ctime)),
        created: (found.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(found.stx_btime)),
    })
}

/// Converts the result of `fstatat`, the fallback for when an old seccomp filter blocks `statx`.
#[cold]
fn from_stat(found: &sys::Stat) -> Metadata {
    Metadata {
        id: FileId { volume: 0, dev: found.st_dev as _, ino: found.st_ino as _ },
        file_type: file_type(sys::FileType::from_raw_mode(found.st_mode)),
        permissions: Permissions::from_mode(found.st_mode),
        len: found.st_size as _,
        blocks: found.st_blocks as _,
        nlink: found.st_nlink as _,
        rdev: found.st_rdev as _,
        is_block_device: is_block_device(found.st_mode),
        uid: found.st_uid,
        gid: found.st_gid,
        accessed: Timestamp { seconds: found.st_atime as _, nanos: found.st_atime_nsec as _ },
        modified: Timestamp { seconds: found.st_mtime as _, nanos: found.st_mtime_nsec as _ },
        is_mounted: false,
        changed: Some(Timestamp { seconds: found.st_ctime as _, nanos: found.st_ctime_nsec as _ }),
        created: None,
    }
}

#[inline]
fn is_block_device(mode: u32) -> bool {
    sys::FileType::from_raw_mode(mode) == sys::FileType::BlockDevice
}

#[inline]
fn file_type(host: sys::FileType) -> FileType {
    match host {
        sys::FileType::RegularFile => FileType::File,
        sys::FileType::Directory => FileType::Dir,
        sys::FileType::Symlink => FileType::Symlink,
        sys::FileType::Fifo => FileType::Fifo,
        sys::FileType::Socket => FileType::Socket,
        _ => FileType::Device,
    }
}

pub(super) fn list(at: &DiskDir, path: &[u8]) -> io::Result<(DirRef, Entries)> {
    let dir = at.child(open(at, path, OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?.into());
    Ok((dir.clone(), Box::new(DiskListing { dir: Some(dir), batch: Vec::new() })))
}

/// An iterator over a directory's entries, which reads them one `getdents64` buffer at a time. It
/// shares the descriptor in `dir` with the handle that is used to open those entries.
struct DiskListing {
    dir: Option<Arc<DiskDir>>,
    /// The entries that have been read but not yet returned, sorted so that `pop` yields the lowest
    /// inode number first.
    batch: Vec<ListedEntry>,
}

impl DiskListing {
    /// Reads one `getdents64` buffer into `batch`. Returns whether more entries may follow.
    fn refill(&mut self, dir: &Dir) -> io::Result<bool> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut raw = sys::RawDir::new(dir, &mut buffer);
        loop {
            let entry = match raw.next() {
                // ENOENT means that the directory itself has been removed.
                None | Some(Err(Errno::NOENT)) => return Ok(false),
                Some(Err(Errno::INTR)) => continue,
                Some(entry) => entry?,
            };
            let name = entry.file_name().to_bytes();
            let found = match entry.file_type() {
                _ if matches!(name, b"." | b"..") => None,
                sys::FileType::Unknown => match stat(dir.as_fd(), name) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                    found => Some(found?.file_type),
                },
                known => Some(file_type(known)),
            };
            let ino = entry.ino();
            self.batch.extend(found.map(|file_type| ListedEntry {
                name: name.to_vec(),
                file_type,
                ino,
            }));
            if raw.is_buffer_empty() {
                return Ok(true);
            }
        }
    }
}

impl Iterator for DiskListing {
    type Item = io::Result<ListedEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.batch.is_empty() {
            let dir = self.dir.take()?;
            match self.refill(dir.dir()) {
                Ok(more) => self.dir = more.then_some(dir),
                Err(error) => return Some(Err(error)),
            }
            // Yield entries in ascending inode order, in which ext4 removes them about 10% faster.
            self.batch.sort_unstable_by_key(|entry| Reverse(entry.ino));
        }
        self.batch.pop().map(Ok)
    }
}

pub(super) fn pin(at: &DiskDir, path: &[u8]) -> io::Result<Box<dyn Node>> {
    Ok(Box::new(PathFd::from(open(at, path, OFlags::PATH, Mode::empty())?)))
}

pub(super) fn pin_entry(at: &DiskDir, name: &[u8]) -> io::Result<Box<dyn Node>> {
    single(name)?;
    Ok(Box::new(PathFd::from(open(at, name, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?)))
}

pub(super) fn remove_file(dir: &Dir, name: &Path) -> io::Result<()> {
    Ok(sys::unlinkat(dir, name, AtFlags::empty())?)
}

pub(super) fn rename_noreplace(from: &Dir, name: &Path, to: &Dir, new: &Path) -> io::Result<()> {
    Ok(sys::renameat_with(from, name, to, new, sys::RenameFlags::NOREPLACE)?)
}

pub(super) fn create_unnamed(dir: &Dir, permissions: Permissions) -> io::Result<Option<File>> {
    if proc_fd_dir().is_err() {
        // Without `/proc`, an `O_TMPFILE` file could never be linked into the directory.
        return Ok(None);
    }
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    match sys::openat(dir, c".", flags, Mode::from_raw_mode(permissions.mode())) {
        Err(Errno::OPNOTSUPP | Errno::ISDIR) => Ok(None),
        result => Ok(Some(result?.into())),
    }
}

pub(super) fn link_unnamed(file: &File, dir: &Dir, name: &Path) -> io::Result<()> {
    Ok(sys::linkat(proc_fd_dir()?, DecInt::from_fd(file), dir, name, AtFlags::SYMLINK_FOLLOW)?)
}
