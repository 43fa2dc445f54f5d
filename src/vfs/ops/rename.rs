//! Renaming, and why a rename cannot carry anything out from under a rule, or in.

use std::io;

use super::entries::expect_same_type;
use super::remove_tree::check_tree;
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Replace};
use crate::vfs::context::both;
use crate::vfs::lock::RenameGuard;
use crate::vfs::resolve::{Authorized, Dentry, Ending, MountTable};
use crate::vfs::{At, Context, path};
use crate::{Access, FileType, Metadata, Permissions};

impl Context<'_> {
    pub(crate) fn rename(&self, from: At<'_>, to: At<'_>, how: Replace) -> Result<(), Cause> {
        self.begin_change();
        self.retry(|| {
            let (from, to) = both(self.entry(from), self.entry(to))?;
            rename(self.mounts(), &from.as_dentry(), &to.as_dentry(), how)
        })
    }
}

fn rename(
    mounts: &MountTable,
    from: &Dentry<'_>,
    to: &Dentry<'_>,
    how: Replace,
) -> Result<(), Cause> {
    let checked = Move::check(mounts, from, to)?;
    // A closure may allow making an entry, and not the removal of one that appears meanwhile.
    let mut allowed = how;
    if to.restrictions().has_closures() {
        match to.peek() {
            Ok(replaced) => to.check(Access::Remove, replaced.file_type)?,
            Err(_) => allowed = Replace::No,
        }
    }
    check_endings(mounts, from, to, how)?;
    checked.apply(|from_dir, to_dir| {
        let renamed = match from_dir.rename(from.name(), to_dir, to.name(), allowed) {
            Err(error) if allowed == Replace::No && lacks_noreplace(&error, from, to) => {
                emulate_noreplace(from, from_dir, to, to_dir)
            }
            renamed => renamed.map_err(Cause::from),
        };
        match renamed {
            Err(cause) if allowed != how && cause.is(OsError::Exists) => Err(Cause::ResolveAgain),
            renamed => renamed,
        }
    })
}

/// The move of one entry, which the policy has allowed.
pub(super) struct Move<'a> {
    source: Authorized<'a>,
    destination: Authorized<'a>,
    /// The entry as it was checked, if its type mattered.
    found: Option<Metadata>,
    _tree: Option<RenameGuard<'a>>,
}

impl<'a> Move<'a> {
    pub(super) fn check(
        mounts: &MountTable,
        from: &Dentry<'a>,
        to: &Dentry<'a>,
    ) -> Result<Self, Cause> {
        let is_restricted =
            |end: &Dentry<'_>| end.restrictions().read_only || end.restrictions().has_rules();
        let needs_type = is_restricted(from) || is_restricted(to);
        let found = needs_type.then(|| from.stat(Access::Remove)).transpose()?;
        let file_type = found.as_ref().map_or(FileType::File, |found| found.file_type);
        // At its new name an entry might be read and changed, so that must be allowed at the old one.
        from.check(Access::Read, file_type)?;
        let source = from.authorize(Access::Write, file_type)?;
        let destination = to.authorize_destination(file_type)?;
        let moves_tree = file_type.is_dir() && from.is_entry() && from.shares_mount_with(to);
        let _tree = moves_tree.then(|| lock_and_check_tree(mounts, from, to)).transpose()?;
        Ok(Self { source, destination, found, _tree })
    }

    /// Has the resolver start again if the entry is no longer what was checked.
    pub(super) fn expect_unchanged(&self) -> Result<(), Cause> {
        self.found.iter().try_for_each(|found| expect_same_type(self.source.dentry(), found))
    }

    /// Calls `rename` on the two directories, with both names locked.
    pub(super) fn apply(
        &self,
        rename: impl FnOnce(&dyn backend::Dir, &dyn backend::Dir) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.source.apply_with(&self.destination, |from_dir, to_dir| {
            self.expect_unchanged()?;
            rename(from_dir, to_dir)
        })
    }
}

/// A directory moves only if all that it holds may, and only to where the same patterns apply.
fn lock_and_check_tree<'a>(
    mounts: &MountTable,
    from: &Dentry<'a>,
    to: &Dentry<'_>,
) -> Result<RenameGuard<'a>, Cause> {
    // Looking at the contents is not enough: a handle from `subdir` would go on making entries in
    // the directory, checked as at its old place.
    let restrictions = from.restrictions();
    let (before, after) = (from.state_as(FileType::Dir), to.state_as(FileType::Dir));
    if let Some(name) = restrictions.patterns().difference(&before, &after) {
        return Err(Cause::rule("it would carry a directory into or out of the reach of", name));
    }
    let guard = from.lock_for_move(to)?;
    restrictions.check_holds_no_root(&from.path_in_mount())?;
    let destination = to.path_in_mount();
    check_tree(mounts, from, |entry, inside, file_type| {
        for access in [Access::Remove, Access::Read, Access::Write] {
            entry.check(access, file_type)?;
        }
        let moved = || path::join(&path::join(&destination, inside), entry.name());
        restrictions.check(Access::Write, &after, moved)
    })?;
    Ok(guard)
}

/// The kernel's objections to what it does not get to see: the endings, and the sandbox's mounts.
pub(super) fn check_endings(
    mounts: &MountTable,
    from: &Dentry<'_>,
    to: &Dentry<'_>,
    how: Replace,
) -> Result<(), Cause> {
    let errno = if !from.is_entry() || from.holds_mount(mounts) {
        OsError::Busy
    } else if !to.is_entry() || to.holds_mount(mounts) {
        if how == Replace::No { OsError::Exists } else { OsError::Busy }
    } else if !from.shares_mount_with(to) {
        OsError::CrossDevice
    } else if [from.ending, to.ending].contains(&Ending::Slash) && !from.peek()?.is_dir() {
        match to.peek() {
            Ok(_) if how == Replace::No => OsError::Exists,
            Err(error) if !error.is(OsError::NoEntry) => return Err(error.into()),
            _ => OsError::NotDir,
        }
    } else {
        return Ok(());
    };
    Err(errno.into())
}

/// NFS, 9p and some FUSE filesystems answer `RENAME_NOREPLACE` with `EINVAL`. So does any filesystem
/// when a directory would move into itself.
fn lacks_noreplace(error: &io::Error, from: &Dentry<'_>, to: &Dentry<'_>) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported)
        && !path::is_within(&to.location(), &from.location())
}

/// Takes the new name with a call that fails if it exists: `link`, or for a directory, `mkdir`.
fn emulate_noreplace(
    from: &Dentry<'_>,
    from_dir: &dyn backend::Dir,
    to: &Dentry<'_>,
    to_dir: &dyn backend::Dir,
) -> Result<(), Cause> {
    use io::ErrorKind::Unsupported;
    let (old, new) = (from.name(), to.name());
    if from.peek()?.is_dir() {
        to_dir.create_dir(new, Permissions::DIR)?;
        // This can replace only an empty directory.
        let renamed = from_dir.rename(old, to_dir, new, Replace::Yes);
        return Ok(renamed.inspect_err(|_| drop(to_dir.remove_dir(new)))?);
    }
    match from_dir.hard_link(old, to_dir, new) {
        Err(error) if error.kind() == Unsupported || OsError::NotPermitted.is(&error) => {
            let why = "this filesystem has no rename that spares an existing file, and allows no \
                       hard link in its stead";
            return Err(io::Error::new(Unsupported, why).into());
        }
        linked => linked?,
    }
    // If another process has replaced or removed the old name since, the move is complete.
    if matches!((from.peek(), to.peek()), (Ok(old), Ok(new)) if old.id != new.id) {
        return Ok(());
    }
    match from_dir.remove_file(old) {
        Err(error) if !OsError::NoEntry.is(&error) => {
            let _ = to_dir.remove_file(new);
            Err(error.into())
        }
        _ => Ok(()),
    }
}
