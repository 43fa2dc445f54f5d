//! Seccomp rules that keep a command from creating a setuid or setgid file. They are used if the
//! broker does not make the command's changes.
//!
//! When the broker makes a change, it clears those bits from a file's mode. A seccomp filter cannot
//! edit the mode, so these rules refuse the call instead. They also refuse it for a directory, on
//! which setgid is harmless, because a filter cannot tell a directory from a file.

use std::ffi::c_long;

use super::bpf::{FilterAction, FilterRule};
use super::seccomp::{OPENS, masked, not};

/// The calls that take a mode, each with the index of that argument. `mkdir` is not listed, because
/// it ignores the setuid and setgid bits.
const TAKE_A_MODE: &[(c_long, u8)] = &[
    (libc::SYS_fchmod, 1),
    (libc::SYS_fchmodat, 2),
    (452, 2), // fchmodat2
    (libc::SYS_mknodat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1),
];

pub(super) fn rules() -> Vec<FilterRule> {
    let has_bits = |mode| not(masked(mode, (libc::S_ISUID | libc::S_ISGID) as i32, 0));
    let creates =
        |flags| not(masked(flags, libc::O_CREAT | libc::O_TMPFILE & !libc::O_DIRECTORY, 0));
    let refuse = FilterAction::Fail(libc::EPERM);
    let changes =
        TAKE_A_MODE.iter().map(|&(call, mode)| FilterRule::new(call, refuse, [has_bits(mode)]));
    let opens = OPENS
        .iter()
        .map(|&(call, flags)| FilterRule::new(call, refuse, [creates(flags), has_bits(flags + 1)]));
    // `openat2` passes its mode in memory, which a filter cannot read. Programs fall back to
    // `openat`.
    let openat2 = FilterRule::new(libc::SYS_openat2, FilterAction::Fail(libc::ENOSYS), []);
    changes.chain(opens).chain([openat2]).collect()
}
