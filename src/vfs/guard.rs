//! Guards: restrictions that allow or refuse a change by inspecting the tree, which patterns cannot
//! do.
//!
//! Each operation that changes the tree runs inside [`change`]. The [`Guard`] trait is implemented
//! outside `vfs`, and an implementation sees the mount only through a [`GuardedDir`].
#![cfg_attr(
    not(any(feature = "exec", feature = "tools")),
    allow(dead_code, reason = "only commands and tools have a guard")
)]

use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::sync::PoisonError;

use super::backend::{Create, DirRef, ListedEntry, LockKind, LookupError, Open, Replace};
use super::resolve::{Authorized, Dentry};
use super::{Vfs, path};
use crate::error::{Cause, ErrorKind, OsError};
use crate::{Access, FileTimes, FileType, Metadata};

/// The prefix of a temporary file's name. Contents that a guard has checked are written to such a
/// file, which is then renamed into place. No handle with a guard may write to a file with this
/// prefix, so not even another process's command can alter the contents after the check.
const COPY_PREFIX: &str = ".beneath-checked-";

/// A change that is about to be made to an entry. Paths are relative to the mount's root.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    not(all(feature = "exec", target_os = "linux")),
    allow(dead_code, reason = "only the broker makes some of these changes")
)]
pub(crate) enum GuardedChange<'a> {
    /// The entry's mode, owner, times or extended attributes are changed.
    Attributes,
    /// An existing entry is opened for writing.
    Write,
    /// A regular file is opened for writing, and created if it is missing.
    CreateFile,
    /// The entry is created or replaced as a regular file with these contents.
    Contents(&'a [u8]),
    /// A directory, FIFO, socket or empty file is created, and not opened.
    Create(FileType),
    /// A symlink with this target is created.
    Symlink(&'a [u8]),
    /// The entry is the source of a new hard link.
    LinkFrom,
    /// The entry is created as a hard link to an inode of this type.
    LinkTo(FileType),
    /// The entry is the destination of a rename from this path.
    Rename(&'a [u8]),
    Remove,
}

/// A [`Guard`]'s answer when it allows a change.
pub(crate) enum GuardVerdict {
    Proceed,
    /// Instead of renaming, write a new file with these checked contents at the destination. A
    /// descriptor or hard link that still refers to the source then cannot alter the destination.
    Install(Vec<u8>),
}

pub(crate) trait Guard: Debug + Send + Sync {
    /// Returns whether `change` can affect the guard's decision on another change, and so must not
    /// run concurrently with any other.
    fn is_structural(&self, path: &[u8], change: GuardedChange<'_>) -> bool;

    /// Takes a lock of the given `kind` against guarded changes by other processes, waiting if
    /// necessary. Dropping the result releases the lock.
    fn exclude_others(&self, kind: LockKind) -> io::Result<Box<dyn Debug + '_>>;

    /// Allows or refuses `change` to the entry at `path` in `root`. The error
    /// [`Cause::UncheckedWrite`] means that the file may not be opened for writing, but that the
    /// same write might be allowed as [`GuardedChange::Contents`].
    fn review(
        &self,
        root: &GuardedDir,
        path: &[u8],
        change: GuardedChange<'_>,
    ) -> Result<GuardVerdict, Cause>;
}

impl Vfs {
    /// Returns the host path of each writable mount.
    pub(crate) fn writable_host_paths(&self) -> Vec<std::path::PathBuf> {
        let writable = self.mounts.iter().filter(|mount| !mount.restrictions.read_only);
        writable.filter_map(|mount| mount.host_path()).collect()
    }

    /// Returns a copy of this handle with the patterns of `layer` added to each writable mount. As
    /// in `restrict`, the patterns start from a top-level mount. A mount that lies inside several
    /// top-level mounts gets the patterns once for each.
    pub(crate) fn with_patterns_from_tops(&self, layer: &super::policy::PolicyLayer) -> Self {
        self.with_mounts(|mount| {
            for (_, within) in self.mounts.tops_of(&mount.location) {
                if !mount.restrictions.read_only {
                    mount.restrictions.add_patterns(layer, within);
                }
            }
        })
    }

    /// Returns a copy of this handle with the patterns of `policy` added to each writable mount.
    /// `mounted_at` returns a path for each mount's root, and the patterns are matched as if that
    /// path were a prefix of every path in the mount.
    #[cfg(feature = "exec")]
    pub(crate) fn with_patterns_in_each_mount(
        &self,
        policy: &crate::Policy,
        mounted_at: impl Fn(&GuardedDir) -> &'static [u8],
    ) -> Result<Self, Cause> {
        let layer = super::policy::PolicyLayer::new(policy, b"")?;
        Ok(self.with_mounts(|mount| {
            if !mount.restrictions.read_only {
                mount.restrictions.add_patterns(&layer, mounted_at(&GuardedDir(mount.dir.clone())));
            }
        }))
    }

    /// Returns a copy of this handle in which each writable mount on disk has a guard. `make`
    /// creates the guard from the mount's host path.
    pub(crate) fn with_guard(
        &self,
        mut make: impl FnMut(std::path::PathBuf) -> std::sync::Arc<dyn Guard>,
    ) -> Self {
        self.with_mounts(|mount| {
            if !mount.restrictions.read_only {
                mount.restrictions.guard = mount.host_path().map(&mut make);
            }
        })
    }
}

/// Runs `act` if the mount's guard allows `change` to `entry`.
#[inline]
pub(super) fn change<T>(
    entry: &Dentry<'_>,
    change: GuardedChange<'_>,
    act: impl FnOnce() -> Result<T, Cause>,
) -> Result<T, Cause> {
    reviewed(&[(entry, change)], |_| act())
}

/// Runs `act`, which makes `to` a hard link to `from`, if the guards allow that.
pub(super) fn link<T>(
    from: &Dentry<'_>,
    file_type: FileType,
    to: &Dentry<'_>,
    act: impl FnOnce() -> Result<T, Cause>,
) -> Result<T, Cause> {
    reviewed(&[(to, GuardedChange::LinkTo(file_type)), (from, GuardedChange::LinkFrom)], |_| act())
}

/// Asks the guard about renaming `from` to `to`, and passes its verdict to `act`. The guard is
/// asked only if both entries are in the same mount.
pub(super) fn rename<T>(
    from: &Dentry<'_>,
    to: &Dentry<'_>,
    act: impl FnOnce(GuardVerdict) -> Result<T, Cause>,
) -> Result<T, Cause> {
    if to.restrictions().guard.is_none() || !from.shares_mount_with(to) {
        return act(GuardVerdict::Proceed);
    }
    expect_readable(from)?;
    reviewed(&[(to, GuardedChange::Rename(&from.path_in_mount()))], act)
}

/// Fails unless the handle may read `source`, the source of a rename. A guard reads that file and
/// may quote it in an error message, which must not reveal a file that the caller cannot read.
fn expect_readable(source: &Dentry<'_>) -> Result<(), Cause> {
    source.check(Access::Read, source.stat(Access::Remove)?.file_type)
}

/// Writes a new file with the already checked `contents` at `target`. See [`GuardedDir::install`].
pub(super) fn install(
    target: &Authorized<'_>,
    contents: &[u8],
    like: &Metadata,
    how: Replace,
) -> Result<(), Cause> {
    let entry = target.dentry();
    Ok(GuardedDir(entry.mount().dir.clone()).install(
        &entry.path_in_mount(),
        contents,
        like,
        how,
    )?)
}

/// Runs `act`, which swaps two entries of one mount, if the guard would allow renaming each entry
/// to the other without making a copy.
#[cfg(all(feature = "exec", target_os = "linux"))]
pub(super) fn exchange(
    a: &Dentry<'_>,
    b: &Dentry<'_>,
    act: impl FnOnce() -> Result<(), Cause>,
) -> Result<(), Cause> {
    if a.restrictions().guard.is_none() || !a.shares_mount_with(b) {
        return act();
    }
    expect_readable(a).and(expect_readable(b))?;
    let (at_a, at_b) = (a.path_in_mount(), b.path_in_mount());
    reviewed(&[(a, GuardedChange::Rename(&at_b)), (b, GuardedChange::Rename(&at_a))], |verdict| {
        match verdict {
            GuardVerdict::Proceed => act(),
            // Return `EINVAL`, as a filesystem without `RENAME_EXCHANGE` does.
            GuardVerdict::Install(_) => Err(OsError::Invalid.into()),
        }
    })
}

/// Returns whether the mount's guard would let the file at `path` be written in place. This
/// function is called to check a file's other hard links during a change. That change already holds
/// `guard_lock`, so this function takes no lock.
pub(super) fn allows_write(mount: &super::resolve::Mount, path: &[u8]) -> bool {
    let (guard, root) = (&mount.restrictions.guard, GuardedDir(mount.dir.clone()));
    guard.as_ref().is_none_or(|guard| guard.review(&root, path, GuardedChange::Write).is_ok())
}

/// Asks the guard of each entry in `changes` to review its change, then runs `act`. Both steps hold
/// `OpenedRoot::guard_lock`, taken from the mount of the first entry that has a guard.
fn reviewed<T>(
    changes: &[(&Dentry<'_>, GuardedChange<'_>)],
    act: impl FnOnce(GuardVerdict) -> Result<T, Cause>,
) -> Result<T, Cause> {
    let guarded: smallvec::SmallVec<[_; 2]> = changes
        .iter()
        .filter_map(|&(entry, change)| {
            Some((entry.restrictions().guard.as_ref()?, entry, entry.path_in_mount(), change))
        })
        .collect();
    let Some((first_guard, first, _, first_change)) = guarded.first() else {
        return act(GuardVerdict::Proceed);
    };
    let lock = &first.mount().opened_root.guard_lock;
    let is_structural =
        guarded.iter().any(|(guard, _, at, change)| guard.is_structural(at, *change));
    let _held = match is_structural {
        true => (Some(lock.write().unwrap_or_else(PoisonError::into_inner)), None),
        false => (None, Some(lock.read().unwrap_or_else(PoisonError::into_inner))),
    };
    // `Attributes` and `Remove` put no new contents at any path, so a race with another process
    // cannot get unchecked contents past the guard. These two changes therefore skip
    // `exclude_others`, the lock between processes.
    let can_plant = !matches!(first_change, GuardedChange::Attributes | GuardedChange::Remove);
    let kind = if is_structural { LockKind::Exclusive } else { LockKind::Shared };
    let _others = can_plant.then(|| first_guard.exclude_others(kind)).transpose()?;
    let mut verdict = GuardVerdict::Proceed;
    for (guard, entry, at, change) in &guarded {
        let root = GuardedDir(entry.mount().dir.clone());
        let id_at = |parent: &[u8]| Ok(root.metadata(parent)?.map(|found| found.id));
        if (can_plant || entry.may_have_moved()) && !entry.is_at_its_path(id_at)? {
            return Err(Cause::ResolveAgain);
        }
        let is_copy = |at: &[u8]| {
            super::policy::fold_case(path::split_last(at).1).starts_with(COPY_PREFIX.as_bytes())
        };
        if matches!(change, GuardedChange::Rename(from) if is_copy(from))
            || (is_copy(at) && !matches!(change, GuardedChange::Remove))
        {
            return Err(Cause::new(ErrorKind::PolicyDenied, "that name is kept for checked files"));
        }
        if let install @ GuardVerdict::Install(_) = guard.review(&root, at, *change)? {
            verdict = install;
        }
    }
    act(verdict)
}

/// A directory as a guard sees it. Its methods ignore the handle's rules and follow no symlink.
#[derive(Clone)]
pub(crate) struct GuardedDir(DirRef);

/// Converts a lookup result to `None` if the path does not exist or goes through a symlink.
fn if_present<T>(found: Result<T, LookupError>) -> io::Result<Option<T>> {
    match found {
        Ok(found) => Ok(Some(found)),
        Err(LookupError::Os(error)) => {
            let absent = [OsError::NoEntry, OsError::NotDir, OsError::NameTooLong];
            if absent.iter().any(|errno| errno.is(&error)) { Ok(None) } else { Err(error) }
        }
        Err(LookupError::ResolveAgain) => Ok(None),
    }
}

impl GuardedDir {
    /// Opens the directory at `rest`, a path of any length with no `.` or `..`. An empty path means
    /// this directory.
    pub(crate) fn open_dir(&self, mut rest: &[u8]) -> io::Result<Option<Self>> {
        let mut dir = self.0.clone();
        while !rest.is_empty() {
            let mut step = if dir.takes_paths() { rest } else { path::split_first(rest).0 };
            while step.len() >= path::MAX_LEN / 2 && step.contains(&b'/') {
                step = path::split_last(&step[..path::MAX_LEN / 2]).0;
            }
            let Some(next) = if_present(dir.open_dir(step))? else { return Ok(None) };
            (dir, rest) = (next, path::skip_slashes(&rest[step.len()..]));
        }
        Ok(Some(Self(dir)))
    }

    fn at<T>(
        &self,
        at: &[u8],
        call: impl FnOnce(&DirRef, &[u8]) -> Result<T, LookupError>,
    ) -> io::Result<Option<T>> {
        let (parent, name) = path::split_last(at);
        let Some(dir) = self.open_dir(parent)? else { return Ok(None) };
        if_present(call(&dir.0, if name.is_empty() { b"." } else { name }))
    }

    pub(crate) fn metadata(&self, at: &[u8]) -> io::Result<Option<Metadata>> {
        self.at(at, |dir, name| dir.metadata(name))
    }

    pub(crate) fn list(&self, at: &[u8]) -> io::Result<Vec<ListedEntry>> {
        let listed = self.at(at, |dir, name| dir.list(name))?;
        listed.into_iter().flat_map(|(_, entries)| entries).collect()
    }

    /// Returns the contents of the regular file at `at`, or `None` if there is no such file. Fails
    /// if the file is longer than `limit` bytes.
    pub(crate) fn read(&self, at: &[u8], limit: u64) -> Result<Option<Vec<u8>>, Cause> {
        let Some(file) = self.at(at, |dir, name| dir.open_file(name, Open::READ))? else {
            return Ok(None);
        };
        let (file_type, len) = file.type_and_len()?;
        if !file_type.is_file() {
            return Ok(None);
        }
        let mut contents = Vec::new();
        if len > limit || (&*file).take(limit + 1).read_to_end(&mut contents)? as u64 > limit {
            let why = format!("it is over {} MiB, which is too large to check", limit >> 20);
            return Err(Cause::new(ErrorKind::PolicyDenied, why));
        }
        Ok(Some(contents))
    }

    /// Writes a new file at `at`, with `contents` and with the mode, group and modification time of
    /// `like`.
    pub(crate) fn install(
        &self,
        at: &[u8],
        contents: &[u8],
        like: &Metadata,
        how: Replace,
    ) -> io::Result<()> {
        let (parent, name) = path::split_last(at);
        let Self(dir) = self.open_dir(parent)?.ok_or(OsError::NoEntry)?;
        let temp = format!("{COPY_PREFIX}{:016x}", RandomState::new().hash_one(()));
        let new = Open { write: true, create: Create::New, permissions: 0o600, ..Open::READ };
        let file = if_present(dir.open_file(temp.as_bytes(), new))?.ok_or(OsError::NoEntry)?;
        let fill = || {
            (&*file).write_all(contents)?;
            // `fchown` fails unless this process is a member of the group `like.gid`. Ignore that
            // failure, since the file is still usable with its default group.
            let _ = file.set_owner(None, Some(like.gid));
            file.set_permissions(like.permissions.safe_for(FileType::File))?;
            // Keep the modification time: the file may be git's index, whose time git compares with
            // the times of the files listed in it.
            file.set_times(FileTimes::new().set_modified(like.modified()?))?;
            dir.rename(temp.as_bytes(), dir.destination(name)?, how)
        };
        fill().inspect_err(|_| drop(dir.remove_file(temp.as_bytes())))
    }
}
