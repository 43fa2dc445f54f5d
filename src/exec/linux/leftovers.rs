//! The folders that are made on the host for one command, and their removal.
//!
//! The keeper removes them if the host has died, so removal keeps to the rules of [`raw`].

use std::ffi::{CStr, CString, OsStr};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FlockOperation, Mode, OFlags, Stat};

use super::raw::{self, Errno, Fd};

/// Sticky and not writable, which no folder in use is. It tells a mount point of ours from a
/// folder of the user's, also in another process or after a crash.
const MOUNT_POINT: Mode = Mode::SVTX.union(Mode::RUSR).union(Mode::XUSR);

pub(super) fn is_mount_point(stat: &Stat) -> bool {
    // A new folder inherits setgid from its parent.
    stat.st_mode & !libc::S_ISGID == libc::S_IFDIR | MOUNT_POINT.bits()
}

#[derive(Debug, Default)]
pub(super) struct Leftovers(Vec<Leftover>);

#[derive(Debug)]
struct Leftover {
    parent: OwnedFd,
    name: CString,
    folder: OwnedFd,
    kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Temp,
    Cgroup,
    /// Every command that mounts on it holds a shared lock, and the last one removes it.
    MountPoint,
}

impl Leftovers {
    /// Makes a private folder with a new name in `parent`.
    pub(super) fn add(
        &mut self,
        parent: &Path,
        kind: Kind,
    ) -> io::Result<(PathBuf, BorrowedFd<'_>)> {
        let name = format!("beneath-{:016x}", RandomState::new().hash_one(std::process::id()));
        let path = std::path::absolute(parent.join(&name))?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let (parent, name) = (rustix::fs::open(parent, flags, Mode::empty())?, CString::new(name)?);
        rustix::fs::mkdirat(&parent, &name, Mode::RWXU)?;
        let folder = open_folder(&parent, &name).inspect_err(|_| {
            let _ = raw::unlink(parent.as_raw_fd(), &name, libc::AT_REMOVEDIR);
        })?;
        Ok((path, self.0.push_mut(Leftover { parent, name, folder, kind }).folder.as_fd()))
    }

    /// Makes an empty folder to mount on, or joins the commands that already use it.
    pub(super) fn add_mount_point(&mut self, parent: OwnedFd, name: &OsStr) -> io::Result<()> {
        use rustix::io::Errno;
        let name = CString::new(name.as_bytes())?;
        let claim = || {
            match rustix::fs::mkdirat(&parent, &name, MOUNT_POINT) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
            let folder = open_folder(&parent, &name)?;
            rustix::fs::flock(&folder, FlockOperation::NonBlockingLockShared)?;
            let stat = rustix::fs::fstat(&folder)?;
            if stat.st_nlink == 0 { Err(Errno::NOENT) } else { Ok((folder, stat)) }
        };
        for _ in 0..1000 {
            match claim() {
                // The last user is removing it just now.
                Err(Errno::NOENT | Errno::AGAIN) => std::thread::sleep(Duration::from_millis(1)),
                Err(errno) => return Err(errno.into()),
                Ok((folder, stat)) => {
                    let leftover = Leftover { parent, name, folder, kind: Kind::MountPoint };
                    self.0.extend(is_mount_point(&stat).then_some(leftover));
                    return Ok(());
                }
            }
        }
        Err(Errno::BUSY.into())
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.0.iter().flat_map(|each| [each.parent.as_raw_fd(), each.folder.as_raw_fd()])
    }

    /// For when the command's whole tree is gone.
    pub(super) fn remove(&self) {
        self.0.iter().for_each(Leftover::remove);
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        self.remove();
    }
}

fn open_folder(parent: &OwnedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

impl Leftover {
    fn remove(&self) {
        let (parent, folder) = (self.parent.as_raw_fd(), self.folder.as_raw_fd());
        let remove = || raw::unlink(parent, &self.name, libc::AT_REMOVEDIR);
        match self.kind {
            Kind::Temp => {
                if remove() == Err(Errno(libc::ENOTEMPTY)) {
                    let _ = raw::set_mode_of(folder, 0o700);
                    empty(folder);
                    let _ = remove();
                }
            }
            Kind::Cgroup => {
                // The kernel may count a process for a moment after it has been reaped.
                for _ in (0..100).take_while(|_| remove() == Err(Errno(libc::EBUSY))) {
                    let _ = raw::poll([], Some(Duration::from_millis(5)));
                }
            }
            Kind::MountPoint => {
                if raw::lock(folder, libc::LOCK_EX | libc::LOCK_NB).is_ok() {
                    let _ = remove();
                }
            }
        }
    }
}

/// Empties a tree of any depth with two descriptors and no heap: instead of descending, it moves
/// the folders of the second level up to the first.
fn empty(top: RawFd) {
    let mut serial = 0_u64;
    loop {
        let mut progress = false;
        for_each_entry(top, |name| {
            let Some(folder) = remove_or_open(top, name, &mut progress) else { return };
            for_each_entry(folder.raw(), |name| {
                if remove_or_open(folder.raw(), name, &mut progress).is_none() {
                    return;
                }
                // The command may have left entries under these very names.
                while let Err(Errno(libc::EEXIST | libc::ENOTEMPTY | libc::ENOTDIR)) = {
                    serial = serial.wrapping_add(1);
                    with_name(serial, |new| raw::rename(folder.raw(), name, top, new))
                        .inspect(|()| progress = true)
                } {}
            });
        });
        if !progress {
            return;
        }
    }
}

/// Removes an entry, or opens it if it is a folder with something in it.
fn remove_or_open(parent: RawFd, name: &CStr, progress: &mut bool) -> Option<Fd> {
    let removed = match raw::unlink(parent, name, 0) {
        Err(Errno(libc::EISDIR)) => raw::unlink(parent, name, libc::AT_REMOVEDIR),
        other => other,
    };
    *progress |= removed.is_ok();
    if removed != Err(Errno(libc::ENOTEMPTY)) {
        return None;
    }
    let open = || raw::open(parent, name, libc::O_RDONLY | libc::O_DIRECTORY | libc::O_NOFOLLOW, 0);
    let folder =
        open().or_else(|_| raw::set_mode(parent, name, 0o700).and_then(|()| open())).ok()?;
    let _ = raw::set_mode_of(folder.raw(), 0o700);
    Some(folder)
}

fn with_name<T>(serial: u64, use_name: impl FnOnce(&CStr) -> T) -> T {
    let mut name = [0; 17];
    for (letter, shift) in name.iter_mut().zip((0..64).step_by(4)) {
        *letter = b'a' + (serial >> shift & 0xf) as u8;
    }
    use_name(CStr::from_bytes_until_nul(&name).unwrap_or_default())
}

fn for_each_entry(folder: RawFd, mut visit: impl FnMut(&CStr)) {
    // Offsets in `struct linux_dirent64`.
    const LENGTH: usize = 16;
    const NAME: usize = 19;
    let mut buffer = [0; 4096];
    let _ = raw::rewind(folder);
    while let Ok(mut records @ [_, ..]) = raw::read_entries(folder, &mut buffer) {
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
