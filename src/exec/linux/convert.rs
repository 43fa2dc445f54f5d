//! Conversions between the standard library's types and those of [`child`](super::child).

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};

use super::child::report::Exit;
use super::child::sys::{CStringArray, Fd, RawErrno};
use crate::exec::plan::End;

impl From<RawErrno> for io::Error {
    fn from(errno: RawErrno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

impl From<OwnedFd> for Fd {
    fn from(fd: OwnedFd) -> Self {
        Self::adopt(fd.into_raw_fd() as usize)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: an `Fd` keeps its descriptor open until it is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw()) }
    }
}

impl FromIterator<CString> for CStringArray {
    fn from_iter<I: IntoIterator<Item = CString>>(strings: I) -> Self {
        let strings: Box<[_]> = strings.into_iter().map(CString::into_boxed_c_str).collect();
        let addresses = strings.iter().map(|string| string.as_ptr().expose_provenance());
        Self { addresses: addresses.chain([0]).collect(), _strings: strings }
    }
}

impl From<Exit> for End {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit::Status(status) if libc::WIFEXITED(status) => {
                Self::Exited(libc::WEXITSTATUS(status))
            }
            Exit::Status(status) => Self::Signalled(libc::WTERMSIG(status)),
            Exit::Killed => Self::Signalled(libc::SIGKILL),
            Exit::TimedOut => Self::TimedOut,
        }
    }
}
