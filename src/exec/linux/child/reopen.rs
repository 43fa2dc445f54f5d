//! Moves a file that is handed over for reading onto a read-only mount of its own.

use core::ffi::CStr;

use super::mounts;
use super::sys::{self, Fd, RawFd};
use crate::exec::linux::HostBox;

#[derive(Debug)]
pub(crate) struct ReadOnlyStream {
    /// Which of the three streams it is.
    pub(crate) index: usize,
    pub(crate) fd: RawFd,
    /// The entry for `fd` in `/proc`.
    pub(crate) link: HostBox<CStr>,
    /// The kernel copies no mount of another namespace, so the file has to be found by its path.
    pub(crate) path: HostBox<CStr>,
    /// The device and inode that `path` must lead to.
    pub(crate) identity: (u64, u64),
}

impl ReadOnlyStream {
    /// Puts the new stream at `fd`. For a keeper in a new mount namespace with the host's root.
    pub(crate) fn reopen(&self) -> sys::Result<Reopened> {
        let start = sys::tell(self.fd)?;
        let original = sys::dup_cloexec(self.fd)?;
        // By way of `fd`, since the keeper cannot format the name of another number.
        sys::dup3(mounts::read_only_copy(&self.path, self.identity)?.raw(), self.fd)?;
        let copy = sys::openat(libc::AT_FDCWD, &self.link, libc::O_RDONLY, 0)?;
        sys::lseek(copy.raw(), start)?;
        sys::dup3(copy.raw(), self.fd)?;
        Ok(Reopened { original, copy, start })
    }
}

/// When dropped, it leaves the caller's stream where the command stopped reading.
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
