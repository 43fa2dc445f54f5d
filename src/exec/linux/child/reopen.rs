//! Reopens a file that the command receives as a read-only stream, on a read-only mount of its own.

use core::ffi::CStr;

use super::mounts;
use super::sys::{self, Fd, RawFd};
use crate::exec::linux::HostBox;

#[derive(Debug)]
pub(crate) struct ReadOnlyStream {
    /// 0 for standard input, 1 for standard output, or 2 for standard error.
    pub(crate) index: usize,
    pub(crate) fd: RawFd,
    /// The entry for `fd` in `/proc`.
    pub(crate) link: HostBox<CStr>,
    /// The file's path. `open_tree` cannot copy a mount of another mount namespace, so the keeper
    /// has to find the file by path instead of through `fd`.
    pub(crate) path: HostBox<CStr>,
    /// The device and inode that `path` must lead to.
    pub(crate) identity: (u64, u64),
}

impl ReadOnlyStream {
    /// Replaces `fd` with the reopened file. The keeper must be in its new mount namespace, and
    /// must still have the host's root.
    pub(crate) fn reopen(&self) -> sys::Result<Reopened> {
        let start = sys::tell(self.fd)?;
        let original = sys::dup_cloexec(self.fd)?;
        // Put the mount at descriptor number `fd`, so that `self.link` (the `/proc` path for `fd`)
        // reopens it. The host has prepared only that path, and the keeper cannot allocate another.
        sys::dup3(mounts::read_only_copy(&self.path, self.identity)?.raw(), self.fd)?;
        let copy = sys::openat(libc::AT_FDCWD, &self.link, libc::O_RDONLY, 0)?;
        sys::lseek(copy.raw(), start)?;
        sys::dup3(copy.raw(), self.fd)?;
        Ok(Reopened { original, copy, start })
    }
}

/// A reopened stream. Dropping it moves the offset of the caller's original stream to where the
/// command stopped reading.
pub(crate) struct Reopened {
    original: Fd,
    copy: Fd,
    start: usize,
}

impl Drop for Reopened {
    fn drop(&mut self) {
        if let Some(end) = sys::tell(self.copy.raw()).ok().filter(|end| *end != self.start) {
            let _ = sys::lseek(self.original.raw(), end);
        }
    }
}
