//! An `O_PATH` descriptor, which holds an inode without opening its data.
//!
//! `fchmod`, `fsetxattr` and similar calls reject such a descriptor. Its link in
//! `/proc/thread-self/fd` leads to the same inode even after a rename or unlink, so this module
//! uses the path-based calls on that link instead.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::SystemTime;

use rustix::fs::{self as sys, AtFlags, Mode};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::{os, xattr};
use crate::ambient::with_proc_fd_dir;
use crate::metadata::Timestamp;
use crate::vfs::backend::Node;
use crate::{FileTimes, Metadata, Permissions};

#[derive(Debug)]
pub(crate) struct PathFd(pub(super) File);

impl From<OwnedFd> for PathFd {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl PathFd {
    /// Returns the absolute path of the descriptor's link in `/proc`, for calls that take no
    /// `dirfd`.
    pub(crate) fn proc_link(&self) -> io::Result<String> {
        with_proc_fd_dir(|_| Ok(format!("/proc/thread-self/fd/{}", self.0.as_raw_fd())))
    }

    fn xattrs(&self) -> io::Result<xattr::XattrTarget<'_>> {
        self.proc_link().map(xattr::XattrTarget::Proc)
    }

    /// Sets the inode's times. `times` may contain `UTIME_NOW` and `UTIME_OMIT`.
    pub(crate) fn utimens(&self, times: &sys::Timestamps) -> io::Result<()> {
        match sys::utimensat(&self.0, c"", times, AtFlags::EMPTY_PATH) {
            // `utimensat` accepts `AT_EMPTY_PATH` only from Linux 5.8.
            Err(Errno::INVAL) => with_proc_fd_dir(|fds| {
                sys::utimensat(fds, DecInt::from_fd(&self.0), times, AtFlags::empty())
            }),
            result => Ok(result?),
        }
    }
}

impl Node for PathFd {
    fn metadata(&self) -> io::Result<Metadata> {
        os::file_metadata(&self.0)
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        let mode = Mode::from_raw_mode(permissions.mode());
        with_proc_fd_dir(|fds| sys::chmodat(fds, DecInt::from_fd(&self.0), mode, AtFlags::empty()))
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        let spec = |time: Option<SystemTime>| match time.map(Timestamp::from) {
            Some(time) => sys::Timespec { tv_sec: time.seconds, tv_nsec: time.nanos as _ },
            None => sys::Timespec { tv_sec: 0, tv_nsec: sys::UTIME_OMIT },
        };
        self.utimens(&sys::Timestamps {
            last_access: spec(times.accessed),
            last_modification: spec(times.modified),
        })
    }

    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let (uid, gid) = (uid.map(sys::Uid::from_raw), gid.map(sys::Gid::from_raw));
        Ok(sys::chownat(&self.0, c"", uid, gid, AtFlags::EMPTY_PATH)?)
    }

    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.xattrs()?.get(name)
    }

    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        self.xattrs()?.set(name, value)
    }

    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
        self.xattrs()?.remove(name)
    }

    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        self.xattrs()?.list()
    }
}
