//! Decides whether a command that has `deny` or `mask` rules may use a debugger.
//!
//! A process can get a denied program loaded by changing the path after the broker has checked its
//! `execve`; see [`program`](super::program). The keeper, which traces the process, then kills it.
//! A debugger could read the program from memory before the kill, or prevent the kill by replacing
//! the keeper as the tracer.
//!
//! Both attacks need a denied file that is executable, and the command cannot make one executable.
//! So the first time that the command uses a debugger, the broker searches for a denied executable,
//! and refuses debugging if it finds one.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Server;
use crate::vfs::path;

pub(super) struct DeniedPrograms {
    /// The command's `/`.
    root: OwnedFd,
    /// The paths beneath which something may be denied or masked.
    tops: Vec<PathBuf>,
    /// The search holds this lock for writing, and each rename holds it for reading. Otherwise the
    /// search could miss a directory that is moved while it runs.
    renames: RwLock<()>,
    may_exist: OnceLock<bool>,
}

impl DeniedPrograms {
    pub(super) fn new(root: OwnedFd, tops: Vec<PathBuf>) -> Self {
        Self { root, tops, renames: RwLock::default(), may_exist: OnceLock::new() }
    }

    /// Blocks the search until the guard is dropped. The broker holds the guard while it renames an
    /// entry.
    pub(super) fn hold_off_search(&self) -> RwLockReadGuard<'_, ()> {
        self.renames.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
    }
}

impl Server {
    /// Whether the command may use a debugger. Returns `false` if a denied executable exists or the
    /// search for one fails.
    pub(super) fn may_debug(&self) -> bool {
        let search = &self.denied_programs;
        !*search.may_exist.get_or_init(|| {
            let _no_renames = search.renames.write().unwrap_or_else(PoisonError::into_inner);
            self.find_denied_program().unwrap_or(true)
        })
    }

    fn find_denied_program(&self) -> Result<bool, Errno> {
        let search = &self.denied_programs;
        let stat =
            |path: &[u8]| rustix::fs::fstat(search.open(path, OFlags::PATH | OFlags::NOFOLLOW)?);
        let mut pending: Vec<_> =
            search.tops.iter().map(|top| top.as_os_str().as_bytes().to_vec()).collect();
        while let Some(path) = pending.pop() {
            let found = match stat(&path) {
                Err(Errno::NOENT) => continue,
                found => found?,
            };
            match FileType::from_raw_mode(found.st_mode) {
                FileType::RegularFile if found.st_mode & 0o111 != 0 && self.is_hidden(&path) => {
                    return Ok(true);
                }
                FileType::Directory => {}
                _ => continue,
            }
            let dir = match search.open(&path, OFlags::RDONLY | OFlags::DIRECTORY) {
                Err(Errno::NOENT) => continue,
                // Skip another user's directory that the command may not search. The command can
                // neither run a program in it nor change its mode.
                Err(Errno::ACCESS) if self.cannot_search(&path, found.st_uid)? => continue,
                dir => dir?,
            };
            for entry in Dir::new(dir)? {
                let entry = entry?;
                let name = entry.file_name().to_bytes();
                let child = path::join(&path, name);
                let may_matter = match entry.file_type() {
                    FileType::RegularFile => self.is_hidden(&child),
                    FileType::Directory | FileType::Unknown => name != b"." && name != b"..",
                    _ => false,
                };
                pending.extend(may_matter.then_some(child));
            }
        }
        Ok(false)
    }

    fn cannot_search(&self, dir: &[u8], owner: u32) -> Result<bool, Errno> {
        let dir = self.denied_programs.open(dir, OFlags::PATH | OFlags::DIRECTORY)?;
        let is_closed =
            matches!(rustix::fs::statat(dir, c".", AtFlags::empty()), Err(Errno::ACCESS));
        Ok(is_closed && owner != self.credentials.user().uid)
    }
}
