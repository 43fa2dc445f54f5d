//! Builds the restrictions that the keeper puts on itself in the `landlock` tier.

use std::io;
use std::os::fd::AsRawFd;

use super::child::cleanup::{DirKind, TempDir};
use super::child::confine::{AccessFs, Ruleset};
use super::child::keeper::KeeperConfinement;
use super::landlock::Abi;
use super::seccomp;

/// Builds restrictions that leave the keeper only the file access that it needs to remove
/// `temp_dirs` and to trace the command.
pub(super) fn build(abi: Abi, temp_dirs: &[TempDir]) -> io::Result<KeeperConfinement> {
    let ruleset = || {
        // Do not use `LANDLOCK_SCOPE_SIGNAL`. The command's Landlock domain is not nested in the
        // keeper's, so that scope would keep the keeper from killing the command.
        let ruleset = Ruleset::for_files(abi)?;
        for temp in temp_dirs {
            ruleset.allow(temp.parent.raw(), AccessFs::RMDIR)?;
            if matches!(temp.kind, DirKind::Temp | DirKind::OthersTemp) {
                ruleset.allow(temp.dir.raw(), AccessFs::EMPTY_DIR)?;
            }
        }
        // To trace the command, the keeper reads `/proc/TID/stat`. If `/proc` cannot be opened,
        // there is no broker either, and the keeper does not trace.
        if let Ok(proc) = super::broker::open_host_proc() {
            ruleset.allow(proc.as_raw_fd(), AccessFs::READ_FILES)?;
        }
        io::Result::Ok(ruleset)
    };
    // Use no ruleset on Landlock ABI 1, where every ruleset forbids the renames between directories
    // that clean-up needs.
    let ruleset = abi.allows_reparenting().then(ruleset).transpose()?;
    Ok(KeeperConfinement { ruleset, filter: seccomp::keeper_filter() })
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;
    use std::os::unix::process::CommandExt;

    use super::*;
    use crate::exec::linux::child::cleanup::OPEN_FLAGS;
    use crate::exec::linux::child::sys::{self, RawFd, syscall};
    use crate::exec::linux::temp_dirs::TempDirs;

    /// An operation to try, which returns whether it succeeded. The first argument is a scratch
    /// directory with the entries `file` and `dir`. The second is the keeper's temporary directory,
    /// which lies in that scratch directory too.
    type Attempt = fn(RawFd, &TempDir) -> bool;

    /// Makes the attempt in a fork, since confinement cannot be undone.
    fn succeeds(attempt: Attempt, confined: bool) -> bool {
        let scratch = crate::Sandbox::temp().unwrap();
        scratch.write("file", "").unwrap();
        scratch.create_dir("dir").unwrap();
        let top = std::fs::File::open(scratch.root()).unwrap();
        let mut dirs = TempDirs::default();
        let (temp, _) = dirs.add(scratch.root(), DirKind::Temp).unwrap();
        scratch.create_dir_all(temp.join("a/b/c/d")).unwrap();
        scratch.write(temp.join("a/b/c/file"), "").unwrap();
        let confinement = build(Abi::detect().unwrap(), &dirs.0).unwrap();
        let run = move || {
            if confined {
                confinement.apply(&dirs.0).map_err(|failure| failure.errno)?;
            }
            let code = if attempt(top.as_raw_fd(), &dirs.0[0]) { 10 } else { 11 };
            // SAFETY: takes no pointer.
            Ok(unsafe { syscall!(SYS_exit, code) }.map(drop)?)
        };
        let mut fork = std::process::Command::new("never-started");
        // SAFETY: `run` makes only raw system calls.
        let status = unsafe { fork.pre_exec(run) }.status().unwrap();
        assert!(matches!(status.code(), Some(10 | 11)), "{status}");
        status.code() == Some(10)
    }

    #[test]
    fn a_confined_keeper_can_clean_up_and_do_nothing_else() {
        const FILE: &CStr = c"file";
        assert!(succeeds(|_, temp| temp.remove(), true));
        let denied: [(&str, Attempt); 9] = [
            ("read", |top, _| sys::openat(top, FILE, libc::O_RDONLY, 0).is_ok()),
            ("list", |top, _| sys::openat(top, c"dir", OPEN_FLAGS, 0).is_ok()),
            ("unlink", |top, _| sys::unlinkat(top, FILE, 0).is_ok()),
            ("rename", |top, temp| sys::renameat(top, c"dir", temp.dir.raw(), c"new").is_ok()),
            ("chmod", |top, _| sys::fchmodat(top, FILE, 0o777).is_ok()),
            ("mkdir", |_, temp| sys::mkdirat(temp.dir.raw(), c"new", 0o700).is_ok()),
            ("socket", |_, _| sys::socketpair().is_ok()),
            ("prctl", |_, _| sys::set_name(c"renamed").is_ok()),
            ("setsid", |_, _| sys::setsid().is_ok()),
        ];
        for (name, attempt) in denied {
            assert_eq!([false, true].map(|on| succeeds(attempt, on)), [true, false], "{name}");
        }
    }
}
