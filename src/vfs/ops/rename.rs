//! Renaming, with the checks that keep a rename from moving anything into or out of a rule's scope.

use std::io;

use super::entries::expect_same_type;
use super::hard_links::copy_up_names;
use super::lower_dirs;
use super::remove_tree::check_tree;
use super::symlinks;
use super::usage::releasing;
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Replace};
use crate::vfs::context::both;
use crate::vfs::guard::{self, GuardVerdict};
use crate::vfs::lock::RenameGuard;
use crate::vfs::policy::Meter;
use crate::vfs::resolve::{Authorized, Dentry, Ending, MountTable, RealPath, Writing};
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

pub(super) fn rename(
    mounts: &MountTable,
    from: &Dentry<'_>,
    to: &Dentry<'_>,
    how: Replace,
) -> Result<(), Cause> {
    guard::rename(from, to, |verdict| {
        let attempt = |copies_up_dir: bool| {
            let checked = Move::check(mounts, from, to)?;
            let allowed = check_replace(to, how)?;
            check_endings(mounts, from, to, how)?;
            checked.apply(|from_dir, to_dir| {
                if let GuardVerdict::Install(contents) = &verdict {
                    guard::install(&checked.destination, contents, &from.peek()?, allowed)?;
                    return releasing(from, || Ok(from_dir.remove_file(from.name())?));
                } else if copies_up_dir {
                    lower_dirs::copy_up(from_dir, from.name())?;
                }
                rename_locked((from, from_dir), (to, to_dir), how, allowed)
            })
        };
        // Call `copy_up_names` before `attempt`, not inside it. To avoid a deadlock, the lock that
        // `copy_up_names` takes must be taken before the locks that `attempt` takes.
        let is_overlayfs = from.mount().opened_root.is_overlayfs && from.shares_mount_with(to);
        if is_overlayfs {
            copy_up_names(mounts, from)?;
        }
        match attempt(false) {
            Err(cause)
                if is_overlayfs && cause.is(OsError::CrossDevice) && from.peek()?.is_dir() =>
            {
                lower_dirs::prepare(mounts, from).and_then(|()| attempt(true))
            }
            renamed => renamed,
        }?;
        let paths = || [from, to].map(|end| end.path_in_mount());
        to.mount().links.note_rename(|| Some((paths(), to.peek().ok()?)));
        Ok(())
    })
}

/// Returns whether the rename may replace an entry at `to`. A rule's closure may allow creating an
/// entry but not removing one. So if there are closures and `to` does not exist yet, this returns
/// `Replace::No`, in case an entry appears before the rename.
pub(super) fn check_replace(to: &Dentry<'_>, how: Replace) -> Result<Replace, Cause> {
    if !to.restrictions().has_closures() {
        return Ok(how);
    }
    match to.peek() {
        Ok(replaced) => to.check(Access::Remove, replaced.file_type).map(|()| how),
        Err(_) => Ok(Replace::No),
    }
}

/// Renames `from` to `to`. Both names must be locked. `how` is what the caller asked for, and
/// `allowed` is what the policy check permits. If an entry exists at `to` that `how` would replace
/// but `allowed` would not, fails with [`Cause::ResolveAgain`].
pub(super) fn rename_locked(
    (from, from_dir): (&Dentry<'_>, &dyn backend::Dir),
    (to, to_dir): (&Dentry<'_>, &dyn backend::Dir),
    how: Replace,
    allowed: Replace,
) -> Result<(), Cause> {
    to.mount().links.forget_copy(|| Some(to.peek().ok()?.id));
    let rename = |allowed| {
        let renamed = match from_dir.rename(from.name(), to_dir.destination(to.name())?, allowed) {
            Err(error) if allowed == Replace::No && lacks_noreplace(&error, from, to) => {
                emulate_noreplace(from, from_dir, to, to_dir)
            }
            renamed => renamed.map_err(Cause::from),
        };
        match renamed {
            Err(cause) if allowed != how && cause.is(OsError::Exists) => Err(Cause::ResolveAgain),
            renamed => renamed,
        }
    };
    if !to.restrictions().quotas().limits_usage() {
        return rename(allowed);
    }
    // While `_change` lives, a recount of `max_usage` fails. A recount that ran during the rename
    // could miss the moving entry or count it twice.
    let _change = to.restrictions().quotas().begin(Meter::Usage);
    match to.peek() {
        // Forbid replacing, or a file created at `to` in the meantime would be removed without a
        // refund to the quota.
        Err(_) => rename(Replace::No),
        // `rename` removes nothing if both names refer to the same file, so there is nothing to
        // refund.
        Ok(replaced) if from.peek()?.id == replaced.id => rename(allowed),
        Ok(_) => releasing(to, || rename(allowed)),
    }
}

/// The move of one entry, which the policy has allowed.
pub(super) struct Move<'a> {
    source: Authorized<'a>,
    destination: Authorized<'a>,
    /// The source's metadata when it was checked, if the checks depended on its type.
    found: Option<Metadata>,
    _tree: Option<RenameGuard<'a>>,
}

impl<'a> Move<'a> {
    pub(super) fn check(
        mounts: &MountTable,
        from: &Dentry<'a>,
        to: &Dentry<'a>,
    ) -> Result<Self, Cause> {
        let is_restricted = |end: &Dentry<'_>| {
            let restrictions = end.restrictions();
            restrictions.read_only || restrictions.no_escaping_symlinks || restrictions.has_rules()
        };
        // Skip the `stat` if the destination is `.`, `..` or a mount point. `check_endings` refuses
        // those whether or not the source exists.
        let needs_type = (is_restricted(from) || is_restricted(to)) && to.is_entry();
        let found = needs_type.then(|| from.stat(Access::Remove)).transpose()?;
        Self::new(from, found, to, || {
            from.shares_mount_with(to).then(|| lock_and_check_tree(mounts, from, to)).transpose()
        })
    }

    /// Checks the move of `from`, whose metadata is `found`, to `to`. If the source is a directory,
    /// calls `lock_tree` to lock and check its contents.
    pub(super) fn new(
        from: &Dentry<'a>,
        found: Option<Metadata>,
        to: &Dentry<'a>,
        lock_tree: impl FnOnce() -> Result<Option<RenameGuard<'a>>, Cause>,
    ) -> Result<Self, Cause> {
        let file_type = found.as_ref().map_or(FileType::File, |found| found.file_type);
        // The entry could be read and changed at its new name, so the policy must allow both at its
        // old name.
        from.check(Access::Read, file_type)?;
        let source = from.authorize(Writing, file_type)?;
        let destination = to.authorize_destination(file_type)?;
        let _tree = match file_type {
            FileType::Dir if from.is_entry() => lock_tree()?,
            _ => symlinks::lock_depth(to, file_type)?,
        };
        Ok(Self { source, destination, found, _tree })
    }

    /// Fails with [`Cause::ResolveAgain`] if the source's type has changed since it was checked.
    pub(super) fn expect_unchanged(&self) -> Result<(), Cause> {
        self.found.iter().try_for_each(|found| expect_same_type(self.source.dentry(), found))
    }

    /// Locks the source and destination names, and calls `rename` with their parent directories.
    pub(super) fn apply(
        &self,
        rename: impl FnOnce(&dyn backend::Dir, &dyn backend::Dir) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.source.apply_with(&self.destination, |from_dir, to_dir| {
            self.expect_unchanged()?;
            if let Some(found) = &self.found {
                let (from, to) = (self.source.dentry(), self.destination.dentry());
                symlinks::check_new_name(from, from_dir, found.file_type, to)?;
            }
            rename(from_dir, to_dir)
        })
    }
}

/// Locks the directory `from` for a move, and checks the move. Every entry in the directory must be
/// allowed to move, and the rules' path patterns must match the same entries beneath `to` as
/// beneath `from`.
fn lock_and_check_tree<'a>(
    mounts: &MountTable,
    from: &Dentry<'a>,
    to: &Dentry<'_>,
) -> Result<RenameGuard<'a>, Cause> {
    // Compare the patterns, because checking the current contents is not enough. A handle that
    // `subdir` has opened on this directory keeps the patterns of the old location, so after the
    // move it could create entries that the patterns of the new location forbid.
    let restrictions = from.restrictions();
    let (before, after) = (from.state_as(FileType::Dir), to.state_as(FileType::Dir));
    if let Some(name) = restrictions.patterns().difference(&before, &after) {
        return Err(Cause::rule("it would carry a directory into or out of the reach of", name));
    }
    let guard = from.lock_for_move(to)?;
    let destination = to.path_in_mount();
    check_may_leave(mounts, from, |entry, inside| {
        let moved = || path::join(&path::join(&destination, inside), entry.name());
        restrictions.check(Access::Write, &after, moved)
    })?;
    symlinks::check_tree(mounts, from, to)?;
    Ok(guard)
}

/// Checks that every entry in the directory `from` may be moved. `may_arrive` is also called for
/// each entry that [`check_tree`] visits, with the path of its parent relative to `from`.
pub(super) fn check_may_leave(
    mounts: &MountTable,
    from: &Dentry<'_>,
    may_arrive: impl Fn(&RealPath<'_>, &[u8]) -> Result<(), Cause>,
) -> Result<(), Cause> {
    from.restrictions().check_holds_no_root(&from.path_in_mount())?;
    check_tree(mounts, from, |entry, inside, file_type| {
        for access in [Access::Remove, Access::Read, Access::Write] {
            entry.check(access, file_type)?;
        }
        may_arrive(entry, inside)
    })
}

/// Returns the errors that Linux's `rename` would for a trailing slash, `.`, `..` or a mount point.
/// The kernel cannot return them itself, because it sees neither the paths' endings nor the
/// sandbox's mounts.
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

/// Returns whether `error` means that the filesystem lacks `RENAME_NOREPLACE`. NFS, 9p and some
/// FUSE filesystems report that with `EINVAL`. Every filesystem also returns `EINVAL` when a
/// directory would move into itself, so that case is excluded.
fn lacks_noreplace(error: &io::Error, from: &Dentry<'_>, to: &Dentry<'_>) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported)
        && !path::is_within(&to.location(), &from.location())
}

/// Emulates `RENAME_NOREPLACE` by claiming the new name with a call that fails if the name exists:
/// `link` for a file, or `mkdir` for a directory.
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
        // `rename` replaces a directory only if it is empty, so this cannot destroy an entry that
        // another process has created in the new directory.
        let renamed = from_dir.rename(old, to_dir.destination(new)?, Replace::Yes);
        return Ok(renamed.inspect_err(|_| drop(to_dir.remove_dir(new)))?);
    }
    match from_dir.hard_link(old, to_dir.destination(new)?) {
        Err(error) if error.kind() == Unsupported || OsError::NotPermitted.is(&error) => {
            let why = "this filesystem has no rename that spares an existing file, and allows no \
                       hard link in its stead";
            return Err(io::Error::new(Unsupported, why).into());
        }
        linked => linked?,
    }
    // Another process may have replaced the old name since the `link`. If so, the move is complete,
    // and the new entry at the old name must not be unlinked.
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
