//! Removes the directories that were created on the host for one command.

use core::ffi::{CStr, c_int};
use core::time::Duration;

use super::sys::{self, Fd, RawErrno, RawFd};
use crate::exec::linux::HostBox;

/// The only flags with which clean-up opens anything, and the only mode that it sets. The keeper's
/// seccomp filter allows no others.
pub(crate) const OPEN_FLAGS: c_int = libc::O_RDONLY | libc::O_DIRECTORY | libc::O_NOFOLLOW;
pub(crate) const OWNER_ONLY: u32 = 0o700;

/// A directory that lasts as long as a command. If the keeper has not removed the directory, the
/// host removes it when it drops this value.
#[derive(Debug)]
pub(crate) struct TempDir {
    pub(crate) parent: Fd,
    pub(crate) name: HostBox<CStr>,
    pub(crate) dir: Fd,
    pub(crate) kind: DirKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DirKind {
    /// The command's `TMPDIR`.
    Temp,
    /// The `TMPDIR` of a command that ran as another user. That user's other processes may replace
    /// entries with symlinks during clean-up, so clean-up must use no call that follows one.
    OthersTemp,
    Cgroup,
    /// A directory created only to be mounted on. Every command that mounts on it holds a shared
    /// `flock`, and the last command to finish removes it.
    MountPoint,
}

impl TempDir {
    /// Removes the directory, and returns whether it is gone. Call this only after all of the
    /// command's processes have ended.
    pub(crate) fn remove(&self) -> bool {
        let (parent, dir) = (self.parent.raw(), self.dir.raw());
        let rmdir = || sys::unlinkat(parent, &self.name, libc::AT_REMOVEDIR);
        if self.kind == DirKind::MountPoint
            && sys::flock(dir, libc::LOCK_EX | libc::LOCK_NB).is_err()
        {
            return false;
        }
        let mut result = rmdir();
        match self.kind {
            DirKind::Temp | DirKind::OthersTemp if result == Err(RawErrno(libc::ENOTEMPTY)) => {
                let _ = sys::fchmod(dir, OWNER_ONLY);
                empty(dir, self.kind);
                result = rmdir();
            }
            DirKind::Cgroup => {
                // `rmdir` can fail with `EBUSY` for a moment after the cgroup's last process has
                // been reaped, so retry.
                for _ in 0..100 {
                    if result != Err(RawErrno(libc::EBUSY)) {
                        break;
                    }
                    let _ = sys::ppoll([], Some(Duration::from_millis(5)));
                    result = rmdir();
                }
            }
            _ => {}
        }
        matches!(result, Ok(()) | Err(RawErrno(libc::ENOENT)))
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Removes everything in the directory `top`, at any depth, with two descriptors and no heap.
/// Instead of recursing, it moves each non-empty `top/a/b` up into `top`, and repeats.
fn empty(top: RawFd, kind: DirKind) {
    let mut serial = 0_u64;
    loop {
        let mut progress = false;
        for_each_entry(top, |name| {
            let Some(dir) = remove_or_open(top, name, kind, &mut progress) else { return };
            for_each_entry(dir.raw(), |name| {
                if remove_or_open(dir.raw(), name, kind, &mut progress).is_none() {
                    return;
                }
                // The command may have created an entry with the generated name, so try names until
                // one is free.
                while let Err(RawErrno(libc::EEXIST | libc::ENOTEMPTY | libc::ENOTDIR)) = {
                    serial = serial.wrapping_add(1);
                    with_name(serial, |new| sys::renameat(dir.raw(), name, top, new))
                        .inspect(|()| progress = true)
                } {}
            });
        });
        if !progress {
            return;
        }
    }
}

/// Removes the entry `name`. If the entry is a non-empty directory, opens and returns it instead.
fn remove_or_open(parent: RawFd, name: &CStr, kind: DirKind, progress: &mut bool) -> Option<Fd> {
    let removed = match sys::unlinkat(parent, name, 0) {
        Err(RawErrno(libc::EISDIR)) => sys::unlinkat(parent, name, libc::AT_REMOVEDIR),
        other => other,
    };
    *progress |= removed.is_ok();
    if removed != Err(RawErrno(libc::ENOTEMPTY)) {
        return None;
    }
    let open = || sys::openat(parent, name, OPEN_FLAGS, 0);
    // Do not use `fchmodat` in another user's directory: it would follow a symlink that the user
    // swaps in. The keeper is root in that case, and can open the entry whatever its mode.
    let dir = match open() {
        Err(RawErrno(libc::EACCES)) if kind == DirKind::Temp => {
            sys::fchmodat(parent, name, OWNER_ONLY).and_then(|()| open())
        }
        opened => opened,
    }
    .ok()?;
    let _ = sys::fchmod(dir.raw(), OWNER_ONLY);
    Some(dir)
}

fn with_name<T>(serial: u64, use_name: impl FnOnce(&CStr) -> T) -> T {
    let mut name = [0; 17];
    for (letter, shift) in name.iter_mut().zip((0..16_u32).map(|digit| digit.wrapping_mul(4))) {
        *letter = b'a'.wrapping_add((serial.wrapping_shr(shift) & 0xf) as u8);
    }
    use_name(CStr::from_bytes_until_nul(&name).unwrap_or_default())
}

fn for_each_entry(dir: RawFd, mut visit: impl FnMut(&CStr)) {
    // Offsets in `struct linux_dirent64`.
    const LENGTH: usize = 16;
    const NAME: usize = 19;
    let mut buffer = [0; 4096];
    let _ = sys::rewind(dir);
    while let Ok(mut records @ [_, ..]) = sys::getdents64(dir, &mut buffer) {
        while let Some(&[low, high]) = records.get(LENGTH..LENGTH + 2) {
            let length = u16::from_ne_bytes([low, high]).into();
            let Some((record, rest)) = records.split_at_checked(length) else { return };
            let Some(Ok(name)) = record.get(NAME..).map(CStr::from_bytes_until_nul) else { return };
            if name != c"." && name != c".." {
                visit(name);
            }
            records = rest;
        }
    }
}
