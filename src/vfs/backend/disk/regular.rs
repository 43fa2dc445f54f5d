//! Support for `OPENAT2_REGULAR` (Linux 7.2), which makes `openat2` open only regular files.
//!
//! The flag saves an `fstat` after the open, and ensures that no FIFO or device is ever opened. It
//! is bit 32, which does not fit in rustix's `OFlags`. See
//! <https://man7.org/linux/man-pages/man2/openat2.2.html>.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

const OPENAT2_REGULAR: u64 = 1 << 32;

/// `EFTYPE`, the error for an entry that is not a regular file. On an architecture where `EFTYPE`
/// is not 134, [`is_offered`] returns false, so `OPENAT2_REGULAR` is not used.
pub(super) const WRONG_TYPE: Errno = Errno::from_raw_os_error(134);

thread_local! {
    /// Whether `OPENAT2_REGULAR` works, once probed. This is per thread, because a seccomp filter
    /// that blocks `openat2` is per thread.
    static OFFERED: Cell<Option<bool>> = const { Cell::new(None) };
}

#[inline(always)]
pub(super) fn is_offered(dir: BorrowedFd<'_>) -> bool {
    OFFERED.get().unwrap_or_else(|| probe(dir))
}

/// Tests for `OPENAT2_REGULAR` by opening a directory with it. Only `EFTYPE` counts as support,
/// since an emulator may ignore a flag that it does not know.
#[cold]
fn probe(dir: BorrowedFd<'_>) -> bool {
    let offered = match open(dir, b".", OFlags::RDONLY, Mode::empty(), ResolveFlags::BENEATH) {
        // These errors do not show whether the kernel supports the flag, so cache no result.
        Err(Errno::ACCESS | Errno::MFILE | Errno::NFILE | Errno::NOMEM) => return false,
        tried => matches!(tried, Err(WRONG_TYPE)),
    };
    OFFERED.set(Some(offered));
    offered
}

#[inline(always)]
#[expect(unsafe_code)]
pub(super) fn open(
    dir: BorrowedFd<'_>,
    path: &[u8],
    flags: OFlags,
    mode: Mode,
    resolve: ResolveFlags,
) -> Result<OwnedFd> {
    let flags = u64::from((flags | OFlags::CLOEXEC | OFlags::LARGEFILE).bits()) | OPENAT2_REGULAR;
    let how = [flags, u64::from(mode.bits()), resolve.bits()];
    let dir = libc::c_long::from(dir.as_raw_fd());
    path.into_with_c_str(|path| {
        loop {
            // SAFETY: `path` ends in a NUL, `how` has the layout of `struct open_how`, and the
            // kernel only reads them.
            let fd = unsafe {
                libc::syscall(libc::SYS_openat2, dir, path.as_ptr(), &how, size_of_val(&how))
            };
            if fd >= 0 {
                // SAFETY: the descriptor is new, so nothing else owns it.
                return Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) });
            }
            match Errno::from_io_error(&io::Error::last_os_error()) {
                Some(Errno::INTR) => {}
                errno => return Err(errno.unwrap_or(Errno::IO)),
            }
        }
    })
}
