//! Creates the directories that one command needs on the host. [`cleanup`] removes them.
//!
//! [`cleanup`]: super::child::cleanup

use std::ffi::{CStr, CString, OsStr};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FlockOperation, Mode, OFlags, Stat};

use super::child::cleanup::{DirKind, TempDir};
use crate::error::Cause;
use crate::exec::error::system_failure;

/// The mode of a directory that was created only as a mount point: sticky and not writable. No
/// ordinary directory has this mode, so it distinguishes our mount points from the user's
/// directories, even in another process or after a crash.
const MOUNT_POINT: Mode = Mode::SVTX.union(Mode::RUSR).union(Mode::XUSR);

pub(super) fn is_mount_point(stat: &Stat) -> bool {
    // Ignore the setgid bit, which a new directory inherits from its parent.
    stat.st_mode & !libc::S_ISGID == libc::S_IFDIR | MOUNT_POINT.bits()
}

#[derive(Debug, Default)]
pub(super) struct TempDirs(pub(super) Vec<TempDir>);

impl TempDirs {
    /// Creates a private directory with a new name in `parent`.
    #[allow(
        clippy::disallowed_methods,
        reason = "the temporary directory and the cgroup are host paths"
    )]
    pub(super) fn add(
        &mut self,
        parent: &Path,
        kind: DirKind,
    ) -> io::Result<(PathBuf, BorrowedFd<'_>)> {
        let name = format!("beneath-{:016x}", RandomState::new().hash_one(std::process::id()));
        let path = std::path::absolute(parent.join(&name))?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let (parent, name) = (rustix::fs::open(parent, flags, Mode::empty())?, CString::new(name)?);
        rustix::fs::mkdirat(&parent, &name, Mode::RWXU)?;
        let directory = open_directory(&parent, &name).inspect_err(|_| {
            let _ = rustix::fs::unlinkat(&parent, &name, rustix::fs::AtFlags::REMOVEDIR);
        })?;
        Ok((path, self.push(parent, name, directory, kind).dir.as_fd()))
    }

    /// Creates a private directory in the host's temporary directory.
    pub(super) fn add_in_temp_dir(
        &mut self,
        kind: DirKind,
    ) -> Result<(PathBuf, BorrowedFd<'_>), Cause> {
        let parent = std::env::temp_dir();
        self.add(&parent, kind).map_err(|error| {
            let message = format!("cannot make a directory in {parent:?}: {error}");
            system_failure(io::ErrorKind::Other, message)
        })
    }

    /// Creates an empty directory to mount on, or shares the one that other commands already use.
    pub(super) fn add_mount_point(&mut self, parent: OwnedFd, name: &OsStr) -> io::Result<()> {
        use rustix::io::Errno;
        let name = CString::new(name.as_bytes())?;
        let claim = || {
            match rustix::fs::mkdirat(&parent, &name, MOUNT_POINT) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
            let directory = open_directory(&parent, &name)?;
            rustix::fs::flock(&directory, FlockOperation::NonBlockingLockShared)?;
            let stat = rustix::fs::fstat(&directory)?;
            if stat.st_nlink == 0 { Err(Errno::NOENT) } else { Ok((directory, stat)) }
        };
        for _ in 0..1000 {
            match claim() {
                // The last command that used the directory is removing it, so wait and retry.
                Err(Errno::NOENT | Errno::AGAIN) => std::thread::sleep(Duration::from_millis(1)),
                Err(errno) => return Err(errno.into()),
                Ok((directory, stat)) => {
                    if is_mount_point(&stat) {
                        self.push(parent, name, directory, DirKind::MountPoint);
                    }
                    return Ok(());
                }
            }
        }
        Err(Errno::BUSY.into())
    }

    fn push(&mut self, parent: OwnedFd, name: CString, dir: OwnedFd, kind: DirKind) -> &TempDir {
        self.0.push_mut(TempDir { parent: parent.into(), name: name.into(), dir: dir.into(), kind })
    }
}

fn open_directory(parent: &OwnedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}
