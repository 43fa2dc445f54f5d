//! Moves a file that is handed over for reading onto a read-only mount of its own. The keeper does
//! this, so the rules of [`raw`] apply.

use std::ffi::CString;
use std::os::fd::RawFd;

use super::mounts;
use super::raw::{self, Fd};

#[derive(Debug)]
pub(super) struct ReadOnly {
    /// Which of the three streams it is.
    pub(super) index: usize,
    pub(super) fd: RawFd,
    /// The entry for `fd` in `/proc`.
    pub(super) link: CString,
    /// The kernel copies no mount of another namespace, so the file has to be found by its path.
    pub(super) path: CString,
    /// The device and inode that `path` must lead to.
    pub(super) identity: (u64, u64),
}

impl ReadOnly {
    /// Puts the new stream at `fd`. For a keeper in a new mount namespace with the host's root.
    pub(super) fn reopen(&self) -> raw::Result<Reopened> {
        let start = raw::position(self.fd)?;
        let original = raw::set_aside(self.fd)?;
        // By way of `fd`, since the keeper cannot format the name of another number.
        raw::duplicate(mounts::read_only_copy(&self.path, self.identity)?.raw(), self.fd)?;
        let copy = raw::open(libc::AT_FDCWD, &self.link, libc::O_RDONLY, 0)?;
        raw::seek(copy.raw(), start)?;
        raw::duplicate(copy.raw(), self.fd)?;
        Ok(Reopened { original, copy, start })
    }
}

/// When dropped, it leaves the caller's stream where the command stopped reading.
pub(super) struct Reopened {
    original: Fd,
    copy: Fd,
    start: usize,
}

impl Drop for Reopened {
    fn drop(&mut self) {
        if let Some(end) = raw::position(self.copy.raw()).ok().filter(|end| *end != self.start) {
            let _ = raw::seek(self.original.raw(), end);
        }
    }
}
