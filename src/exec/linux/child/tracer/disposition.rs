//! What a tracee does with a signal, according to `/proc/TID/stat`.

use core::ffi::{CStr, c_int};

use super::super::sys;

/// The flags with which the keeper opens `/proc/TID/stat`. The keeper's seccomp filter allows them.
pub(crate) const OPEN_FLAGS: c_int = libc::O_RDONLY | libc::O_NOCTTY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disposition {
    Ignored,
    Caught,
    /// The signal kills or stops the process, or `/proc/TID/stat` cannot be read.
    Other,
}

impl Disposition {
    pub(super) fn of(thread: c_int, signal: c_int) -> Self {
        use libc::{SIGCHLD, SIGCONT, SIGURG, SIGWINCH};
        let bit = 1_u64.wrapping_shl(signal.wrapping_sub(1) as u32);
        match ignored_and_caught(thread) {
            // `/proc/TID/stat` omits real-time signals. Assume that a program that uses one has a
            // handler for it.
            _ if signal >= 32 => Self::Caught,
            Some([_, caught]) if caught & bit != 0 => Self::Caught,
            Some([ignored, _]) if ignored & bit != 0 => Self::Ignored,
            Some(_) if matches!(signal, SIGCHLD | SIGCONT | SIGURG | SIGWINCH) => Self::Ignored,
            _ => Self::Other,
        }
    }
}

/// The fields `sigignore` and `sigcatch` of proc_pid_stat(5).
fn ignored_and_caught(thread: c_int) -> Option<[u64; 2]> {
    // Write the thread id into the fixed-size path from right to left. procfs rejects leading
    // zeros, so pad with slashes instead, as in `/proc///////1234/stat`.
    let mut path = *b"/proc/0000000000/stat\0";
    let mut rest = thread as u32;
    for digit in path.get_mut(6..16)?.iter_mut().rev() {
        *digit = if rest == 0 { b'/' } else { b'0' | (rest % 10) as u8 };
        rest /= 10;
    }
    // SAFETY: the only NUL in `path` is its last byte.
    let path = unsafe { CStr::from_bytes_with_nul_unchecked(&path) };
    let file = sys::openat(libc::AT_FDCWD, path, OPEN_FLAGS, 0).ok()?;
    let mut buffer = [0; 1024];
    let text = sys::read(file.raw(), &mut buffer).ok()?;
    // The second field is the process name in parentheses. The name may contain any character, so
    // count fields from the last `)`.
    let after_name = text.rsplit(|&byte| byte == b')').next()?;
    let mut fields = after_name.split(|&byte| byte == b' ').skip(31).map(|digits| {
        digits
            .iter()
            .fold(0_u64, |sum, digit| sum.wrapping_mul(10).wrapping_add((digit & 15).into()))
    });
    Some([fields.next()?, fields.next()?])
}
