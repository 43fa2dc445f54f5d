//! Finds the path of an open directory, however deep it lies.
//!
//! `readlink` on `/proc/self/fd/N` fails if the path is longer than 4,096 bytes. The last
//! components of such a path are found as `getcwd` finds them, by listing each parent directory.
//! That is slow, so the most recent result is cached. Programs usually move one level at a time,
//! and the path of the cached directory's parent, child or sibling takes only one step to find.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustix::fs::{self as sys, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::operand::same_inode;
use crate::vfs::path;

#[derive(Default)]
pub(super) struct DirPaths(Mutex<Option<DeepDir>>);

struct DeepDir {
    dir: OwnedFd,
    path: Vec<u8>,
    /// When `path` stops being trusted, since another process may rename an ancestor of `dir`.
    expires: Instant,
}

impl DirPaths {
    fn last(&self) -> MutexGuard<'_, Option<DeepDir>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Clears the cached path, which a rename could make stale. Lookups of overlong paths block
    /// until the returned guard is dropped.
    pub(super) fn forget_during_rename(&self) -> impl Sized {
        let mut last = self.last();
        *last = None;
        last
    }

    /// Returns the path of `fd`. `own_fds` is the broker's `/proc/thread-self/fd`.
    pub(super) fn of(&self, fd: &OwnedFd, own_fds: &OwnedFd) -> Result<Vec<u8>> {
        let spell = |fd: &OwnedFd| {
            sys::readlinkat(own_fds, DecInt::from_fd(fd), Vec::new()).map(|it| it.into_bytes())
        };
        match spell(fd) {
            Err(Errno::NAMETOOLONG) => {}
            path => return path,
        }
        let (mut last, began) = (self.last(), Instant::now());
        let known = last.take().filter(|known| began < known.expires);
        let (path, expires) =
            match known.and_then(|it| Some((it.path_of_neighbour(fd)?, it.expires))) {
                Some(found) => found,
                None => (climb(fd, spell)?, Instant::now() + began.elapsed() * 10),
            };
        *last = fd.try_clone().ok().map(|dir| DeepDir { dir, path: path.clone(), expires });
        Ok(path)
    }
}

impl DeepDir {
    /// The path of `other`, if that is this directory, its parent, its child or its sibling.
    fn path_of_neighbour(&self, other: &OwnedFd) -> Option<Vec<u8>> {
        let both = |dir: &OwnedFd| {
            Some([sys::fstat(dir).ok()?, sys::statat(dir, c"..", AtFlags::empty()).ok()?])
        };
        let ([this, above_this], [that, above_that]) = (both(&self.dir)?, both(other)?);
        let parent = path::split_last(&self.path).0;
        if same_inode(&that, &this) {
            Some(self.path.clone())
        } else if same_inode(&that, &above_this) {
            Some(parent.to_vec())
        } else if same_inode(&above_that, &this) {
            Some(path::join(&self.path, &parent_and_name(other).ok()?.1))
        } else if same_inode(&above_that, &above_this) {
            Some(path::join(parent, &parent_and_name(other).ok()?.1))
        } else {
            None
        }
    }
}

/// Builds the path of `dir` by walking up through `..` and collecting names. `spell` returns a
/// directory's whole path, and the walk ends at the first ancestor for which it does not fail with
/// `ENAMETOOLONG`.
fn climb(dir: &OwnedFd, spell: impl Fn(&OwnedFd) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let (mut above, name) = parent_and_name(dir)?;
    let mut names = vec![name];
    loop {
        match spell(&above) {
            Err(Errno::NAMETOOLONG) => {}
            top => {
                names.push(top?);
                names.reverse();
                return Ok(names.join(&b'/'));
            }
        }
        let (parent, name) = parent_and_name(&above)?;
        names.push(name);
        above = parent;
    }
}

fn parent_and_name(dir: &OwnedFd) -> Result<(OwnedFd, Vec<u8>)> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let parent = sys::openat(dir, c"..", flags, Mode::empty()).map_err(|_| Errno::NAMETOOLONG)?;
    let stat = sys::fstat(dir)?;
    let entries = sys::Dir::read_from(&parent)?.map_while(Result::ok);
    let entries = entries.filter(|entry| !matches!(entry.file_name().to_bytes(), b"." | b".."));
    // Use `stat` to tell whether an entry of `parent` is `dir`. At a mount point and on overlayfs,
    // the inode number from `readdir` differs from the one that `stat` reports.
    let is_it = |entry: &sys::DirEntry| {
        let there = sys::statat(&parent, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW);
        there.is_ok_and(|there| same_inode(&there, &stat))
    };
    let mut others = Vec::new();
    for entry in entries {
        if entry.ino() == stat.st_ino && is_it(&entry) {
            return Ok((parent, entry.file_name().to_bytes().to_vec()));
        } else if entry.file_type() == sys::FileType::Directory {
            others.push(entry);
        }
    }
    let entry = others.into_iter().find(is_it).ok_or(Errno::NOENT)?;
    Ok((parent, entry.file_name().to_bytes().to_vec()))
}
