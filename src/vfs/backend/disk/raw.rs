//! Disk operations that only a command's system calls need: opening with the command's own flags,
//! creating special files, and setting attributes that the file API does not offer.
//!
//! As in the rest of this backend, no call follows a symlink or accepts `..`.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::fs::{self as sys, AtFlags, Mode, OFlags, RenameFlags, ResolveFlags, XattrFlags};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::{DiskDir, PathFd, regular, single};
use crate::ambient::with_proc_fd_dir;
use crate::error::OsError;
use crate::vfs::backend::{Dir, LookupError};

/// The flags that are passed on to `openat2`. `open` ignores flags that it does not know, whereas
/// `openat2` fails on them.
const KNOWN_FLAGS: OFlags = OFlags::ACCMODE
    .union(OFlags::CREATE.union(OFlags::EXCL).union(OFlags::TRUNC).union(OFlags::APPEND))
    .union(OFlags::NONBLOCK.union(OFlags::SYNC).union(OFlags::ASYNC).union(OFlags::DIRECT))
    .union(OFlags::TMPFILE.union(OFlags::NOFOLLOW).union(OFlags::NOATIME));

fn on_disk(dir: &dyn Dir) -> io::Result<&DiskDir> {
    Ok(dir.host().ok_or(OsError::CrossDevice)?)
}

pub(crate) fn descriptor(dir: &dyn Dir) -> io::Result<BorrowedFd<'_>> {
    Ok(on_disk(dir)?.dir().as_fd())
}

fn resolve_flags(dir: &DiskDir) -> ResolveFlags {
    let mut resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    resolve.set(ResolveFlags::NO_XDEV, dir.is_no_xdev());
    resolve
}

fn own_flags(flags: OFlags) -> OFlags {
    flags & KNOWN_FLAGS | OFlags::CLOEXEC | OFlags::NOCTTY
}

fn openat2(dir: &dyn Dir, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd, LookupError> {
    let dir = on_disk(dir)?;
    let opened = sys::openat2(dir.dir(), path, flags, mode, resolve_flags(dir));
    opened.map_err(|errno| LookupError::from_nofollow(errno.into()))
}

/// Opens the entry at `path` with `O_PATH`. `path` must be relative, with no empty, `.` or `..`
/// component. If the entry is a symlink, the symlink itself is opened.
pub(crate) fn pin(dir: &dyn Dir, path: &[u8]) -> Result<PathFd, LookupError> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(dir, path, flags, Mode::empty()).map(PathFd::from)
}

/// Creates a regular file. Fails with `EEXIST` if any entry already has the name.
pub(crate) fn create(
    dir: &dyn Dir,
    path: &[u8],
    flags: OFlags,
    mode: Mode,
) -> Result<OwnedFd, LookupError> {
    openat2(dir, path, own_flags(flags) | OFlags::CREATE | OFlags::EXCL, mode)
}

/// Opens a directory if `flags` has `O_DIRECTORY`, and otherwise a regular file, in one call that
/// cannot block or open a device. Returns `None` if the caller must instead open the entry with
/// [`pin`] and examine it.
pub(crate) fn open_ordinary(
    dir: &dyn Dir,
    path: &[u8],
    flags: OFlags,
) -> Option<io::Result<OwnedFd>> {
    let dir = on_disk(dir).ok()?;
    let (at, resolve) = (dir.dir().as_fd(), resolve_flags(dir));
    let opened = if flags.contains(OFlags::DIRECTORY) {
        sys::openat2(at, path, own_flags(flags), Mode::empty(), resolve)
    } else if regular::is_offered(at) {
        // Without `O_NONBLOCK`, the open would block until any lease on the file is released.
        regular::open(at, path, own_flags(flags) | OFlags::NONBLOCK, Mode::empty(), resolve)
            .and_then(|file| restore_blocking(&file, flags).map(|()| file))
    } else {
        return None;
    };
    matches!(opened, Ok(_) | Err(Errno::NOENT)).then(|| Ok(opened?))
}

/// Clears `O_NONBLOCK` on `file`, unless `flags` includes it.
pub(crate) fn restore_blocking(file: &OwnedFd, flags: OFlags) -> Result<(), Errno> {
    if flags.contains(OFlags::NONBLOCK) {
        return Ok(());
    }
    sys::fcntl_setfl(file, flags.difference(OFlags::ASYNC))
}

pub(crate) fn mknod(
    dir: &dyn Dir,
    name: &[u8],
    file_type: sys::FileType,
    mode: Mode,
) -> io::Result<()> {
    Ok(sys::mknodat(descriptor(dir)?, &*single(name)?, file_type, mode, 0)?)
}

pub(crate) fn exchange(a: (&dyn Dir, &[u8]), b: (&dyn Dir, &[u8])) -> io::Result<()> {
    let (a_dir, b_dir) = (descriptor(a.0)?, descriptor(b.0)?);
    Ok(sys::renameat_with(a_dir, &*single(a.1)?, b_dir, &*single(b.1)?, RenameFlags::EXCHANGE)?)
}

/// Whether `dir` is on the same kernel mount as `top`, and `top` is still at the path `location`.
pub(crate) fn is_in_place(dir: &OwnedFd, top: &dyn Dir, location: &[u8]) -> io::Result<bool> {
    let top = descriptor(top)?;
    let mount_of = |fd| {
        sys::statx(fd, c"", AtFlags::EMPTY_PATH, sys::StatxFlags::MNT_ID).map(|it| it.stx_mnt_id)
    };
    let path = with_proc_fd_dir(|fds| sys::readlinkat(fds, DecInt::from_fd(top), []))?;
    Ok(mount_of(dir.as_fd())? == mount_of(top)? && path.as_bytes() == location)
}

/// Returns whether `fd` is on procfs. `device` is the `st_dev` of `fd`. The major device number of
/// procfs is always 0, so `fstatfs` is called only in that case.
pub(crate) fn is_on_procfs(fd: impl AsFd, device: u64) -> io::Result<bool> {
    Ok(sys::major(device) == 0 && sys::fstatfs(fd)?.f_type == sys::PROC_SUPER_MAGIC)
}

impl PathFd {
    /// Returns the flags for opening the descriptor's link in `/proc`. `O_NOFOLLOW` and `O_CREAT`
    /// are removed, because the link must be followed and the file already exists.
    fn reopen_flags(flags: OFlags) -> OFlags {
        own_flags(flags).difference(OFlags::NOFOLLOW | OFlags::CREATE)
    }

    /// Opens the same inode again with `flags`, through its link in `/proc`.
    pub(crate) fn reopen(&self, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = Self::reopen_flags(flags);
        with_proc_fd_dir(|fds| sys::openat(fds, DecInt::from_fd(&self.0), flags, Mode::empty()))
    }

    pub(crate) fn prepare_open(&self, flags: OFlags) -> io::Result<PreparedOpen> {
        let (link, number) = (CString::new(self.proc_link()?)?, self.0.as_raw_fd());
        Ok(PreparedOpen { link, number, flags: Self::reopen_flags(flags) })
    }

    /// Creates an unnamed file in this directory. `flags` must include `O_TMPFILE`.
    pub(crate) fn create_unnamed(&self, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
        Ok(sys::openat(&self.0, c".", own_flags(flags), mode)?)
    }

    /// Creates a hard link to this inode at `name` in `dir`.
    pub(crate) fn link(&self, dir: &dyn Dir, name: &[u8]) -> io::Result<()> {
        let (dir, name) = (descriptor(dir)?, single(name)?);
        with_proc_fd_dir(|fds| {
            sys::linkat(fds, DecInt::from_fd(&self.0), dir, &*name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    pub(crate) fn read_link(&self) -> io::Result<Vec<u8>> {
        Ok(sys::readlinkat(&self.0, c"", Vec::new())?.into_bytes())
    }

    pub(crate) fn is_on_procfs(&self, device: u64) -> io::Result<bool> {
        is_on_procfs(&self.0, device)
    }

    #[allow(clippy::disallowed_methods, reason = "the path is the link to an open descriptor")]
    pub(crate) fn setxattr(&self, name: &[u8], value: &[u8], flags: XattrFlags) -> io::Result<()> {
        Ok(sys::setxattr(self.proc_link()?, name, value, flags)?)
    }

    #[allow(clippy::disallowed_methods, reason = "the path is the link to an open descriptor")]
    pub(crate) fn removexattr(&self, name: &[u8]) -> io::Result<()> {
        Ok(sys::removexattr(self.proc_link()?, name)?)
    }

    /// Sets the inode's flags, as `chattr` does. For `InodeFlags::Basic` and
    /// `InodeFlags::Extended`, the inode is opened to call `ioctl`, so it must be a regular file or
    /// a directory.
    #[expect(unsafe_code)]
    pub(crate) fn set_inode_flags(&self, flags: &InodeFlags) -> io::Result<()> {
        let ioctl = |request: u32, value: &[u8]| {
            let open = |access| self.reopen(access | OFlags::NONBLOCK);
            let file = open(OFlags::RDONLY).or_else(|_| open(OFlags::WRONLY))?;
            // SAFETY: each request reads as many bytes as its variant holds, and writes none.
            let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, value.as_ptr()) };
            if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        let value = match flags {
            InodeFlags::Basic(value) => return ioctl(InodeFlags::FS_IOC_SETFLAGS, value),
            InodeFlags::Extended(value) => return ioctl(InodeFlags::FS_IOC_FSSETXATTR, value),
            InodeFlags::FileAttr(value) => value,
        };
        let (call, link) = (InodeFlags::SYS_FILE_SETATTR, CString::new(self.proc_link()?)?);
        // SAFETY: `link` is a C string, and the kernel reads no more of `value` than its size.
        match unsafe {
            libc::syscall(call, libc::AT_FDCWD, link.as_ptr(), value, size_of_val(value), 0)
        } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The arguments of [`PathFd::reopen`], prepared for a child process that inherits the descriptor
/// and must not allocate.
#[derive(Debug)]
pub(crate) struct PreparedOpen {
    link: CString,
    number: RawFd,
    flags: OFlags,
}

impl PreparedOpen {
    /// Returns the number of the descriptor that the child process must keep open.
    pub(crate) fn descriptor_number(&self) -> RawFd {
        self.number
    }

    #[allow(clippy::disallowed_methods, reason = "the path is the link to an open descriptor")]
    pub(crate) fn open(&self) -> Result<OwnedFd, Errno> {
        sys::open(&*self.link, self.flags, Mode::empty())
    }
}

/// The argument of a call that sets an inode's flags, as `chattr` does.
#[derive(Debug)]
pub(crate) enum InodeFlags {
    /// The `int` of `FS_IOC_SETFLAGS`.
    Basic([u8; 4]),
    /// The `struct fsxattr` of `FS_IOC_FSSETXATTR`.
    Extended([u8; 28]),
    /// The `struct file_attr` of `file_setattr`.
    FileAttr([u64; 3]),
}

impl InodeFlags {
    pub(crate) const SYS_FILE_SETATTR: libc::c_long = 469;
    pub(crate) const FS_IOC_SETFLAGS: u32 = 0x4008_6602;
    pub(crate) const FS_IOC_FSSETXATTR: u32 = 0x401c_5820;
}
