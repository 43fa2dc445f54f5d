//! Locks that are shared by all the sandboxes of one user, across processes.
//!
//! Each lock is one byte of a file in `/dev/shm`, locked with `F_OFD_SETLKW`. A command has its own
//! `/dev/shm`, so it cannot hold or break a lock, and a sandbox inside a command does not wait for
//! the broker that serves the command. On systems other than Linux, or if the file cannot be
//! opened, locking succeeds and does nothing.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io;

use super::backend::LockKind;

/// A lock identified by a key. Two `LockFile`s with the same key exclude each other, even within
/// one process.
#[derive(Debug)]
pub(crate) struct LockFile {
    file: Option<File>,
    offset: i64,
}

impl LockFile {
    pub(crate) fn open(key: impl Hash) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        Self { file: crate::ambient::open_lock_file(), offset: (hash >> 2) as i64 }
    }

    /// Waits until the lock can be taken as `kind`. A lock that this `LockFile` already holds is
    /// converted to `kind`.
    pub(crate) fn lock(&self, kind: LockKind) -> io::Result<()> {
        self.file.iter().try_for_each(|file| set_lock(file, self.offset, Some(kind)))
    }

    pub(crate) fn unlock(&self) {
        self.file.iter().for_each(|file| drop(set_lock(file, self.offset, None)));
    }

    /// The lock file, whose contents callers may use to signal each other.
    #[cfg(all(any(feature = "exec", feature = "tools"), unix))]
    pub(crate) fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }
}

/// Unlocks explicitly. Closing the descriptor would not release the lock while a forked child that
/// has not yet called `exec` holds a duplicate.
impl Drop for LockFile {
    fn drop(&mut self) {
        self.unlock();
    }
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "rustix locks only whole files")]
fn set_lock(file: &File, offset: i64, kind: Option<LockKind>) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    // SAFETY: the structure is plain integers.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    (range.l_start, range.l_len) = (offset as _, 1);
    range.l_type = match kind {
        Some(LockKind::Shared) => libc::F_RDLCK,
        Some(LockKind::Exclusive) => libc::F_WRLCK,
        None => libc::F_UNLCK,
    } as _;
    // SAFETY: the descriptor is open, and the kernel only reads `range`.
    while unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &range) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn set_lock(_: &File, _: i64, _: Option<LockKind>) -> io::Result<()> {
    Ok(())
}
