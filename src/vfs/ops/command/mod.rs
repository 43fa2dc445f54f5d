//! Operations for a command's system calls, in its [view](crate::vfs::view).
//!
//! A command needs descriptors, flags and file types that the file API does not offer. These
//! operations resolve paths and check the policy as the file API's do. `unlink`, `rmdir`, `rename`
//! and `symlink` need nothing extra, so for those the broker calls the file API's operations.

mod checked;
mod create;
mod open;
mod pinned;

use std::os::fd::OwnedFd;

use rustix::fs::{self as sys, Stat};

pub(crate) use self::create::Umask;
pub(crate) use self::open::{OpenHow, OpenLimits, OpenOutcome};
pub(crate) use self::pinned::{InodeChange, Intent, Pinned};
use super::hard_links::expect_in_upper_layer;
use super::rename::{Move, check_endings};
use crate::error::{Cause, OsError};
use crate::vfs::backend::Replace;
use crate::vfs::backend::disk::{DiskDir, raw};
use crate::vfs::context::both;
use crate::vfs::guard;
use crate::vfs::resolve::{Components, OwnedDir, RealPath};
use crate::vfs::{At, Context, Follow, path};
use crate::{Access, FileType};

pub(crate) fn file_type(stat: &Stat) -> FileType {
    match sys::FileType::from_raw_mode(stat.st_mode) {
        sys::FileType::RegularFile => FileType::File,
        sys::FileType::Directory => FileType::Dir,
        sys::FileType::Symlink => FileType::Symlink,
        sys::FileType::Fifo => FileType::Fifo,
        sys::FileType::Socket => FileType::Socket,
        _ => FileType::Device,
    }
}

impl Context<'_> {
    /// Opens the directory at `path`, an absolute path without symlinks, for resolving relative
    /// paths from.
    pub(crate) fn start_dir(&self, path: &[u8]) -> Result<OwnedDir, Cause> {
        self.mounts().dir_at(path, |_| None)
    }

    /// Like [`Self::start_dir`], for a directory descriptor `dir` that the command holds. `path` is
    /// the path that the kernel has just reported for `dir`.
    ///
    /// `dir` is used directly if it is on the same kernel mount as the directory that the sandbox
    /// has mounted at or above `path`. This avoids looking up the ancestors of `dir`, which would
    /// need search permission on them. Otherwise `dir` may come from outside the sandbox, so `path`
    /// is opened instead.
    pub(crate) fn start_dir_of(&self, dir: OwnedFd, path: &[u8]) -> Result<OwnedDir, Cause> {
        self.mounts().dir_at(path, |mount| {
            raw::is_in_place(&dir, &*mount.dir, &mount.location).ok()?.then(|| {
                let handle = DiskDir::root(dir.into());
                if mount.is_no_xdev() { handle.no_xdev() } else { handle }
            })
        })
    }

    /// Succeeds if an entry exists at `at`, even if the policy hides it. A command can find that
    /// out anyway, since the broker does not intercept `stat`.
    pub(crate) fn lookup(&self, at: At<'_>, follow: Follow) -> Result<(), Cause> {
        self.resolve(at, follow.last(), Components::Many, |dentry| {
            let is_followed =
                dentry.peek()?.is_symlink() && follow == Follow::Yes && !dentry.is_masked();
            if is_followed { Err(Cause::ResolveAgain) } else { Ok(()) }
        })
    }

    /// Succeeds if the parent directory of `at` exists and can be searched.
    pub(crate) fn lookup_parent(&self, at: At<'_>) -> Result<(), Cause> {
        self.entry(at).map(drop)
    }

    /// Checks that the policy allows `intent` at `spelling`, an absolute path without symlinks.
    /// Only the text of the path is used. This is for a path that cannot be resolved, because it
    /// has been removed or lies in `/proc`.
    pub(crate) fn check_spelling(
        &self,
        spelling: &[u8],
        file_type: FileType,
        intent: Intent,
    ) -> Result<(), Cause> {
        self.note_location(|| Some(path::to_os(spelling).into_owned()));
        let path = RealPath::spelled(self.mounts(), spelling);
        if intent.reads() {
            path.check(Access::Read, file_type)?;
        }
        if intent.modifies() { path.check(Access::Write, file_type) } else { Ok(()) }
    }

    /// Swaps two entries, as `RENAME_EXCHANGE` does. The policy must allow renaming each to the
    /// other.
    pub(crate) fn exchange(&self, a: At<'_>, b: At<'_>) -> Result<(), Cause> {
        self.retry(|| {
            let (a, b) = both(self.entry(a), self.entry(b))?;
            let (a, b, mounts) = (a.as_dentry(), b.as_dentry(), self.mounts());
            if a.restrictions().no_escaping_symlinks {
                // An exchange is not supported under `no_escaping_symlinks`. Return `EINVAL`, as a
                // filesystem without `RENAME_EXCHANGE` does.
                return Err(OsError::Invalid.into());
            }
            guard::exchange(&a, &b, || {
                [&a, &b].into_iter().try_for_each(|end| expect_in_upper_layer(mounts, end))?;
                let (there, back) = (Move::check(mounts, &a, &b)?, Move::check(mounts, &b, &a)?);
                for (from, to) in [(&a, &b), (&b, &a)] {
                    check_endings(mounts, from, &to.without_slash(), Replace::Yes)?;
                }
                there.apply(|a_dir, b_dir| {
                    back.expect_unchanged()?;
                    Ok(raw::exchange((a_dir, a.name()), (b_dir, b.name()))?)
                })
            })
        })
    }
}
