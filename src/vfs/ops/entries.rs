//! Creating and removing single entries.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use super::symlinks;
use super::usage::{creating, record_name, releasing};
use crate::error::{Cause, OsError};
use crate::vfs::context::both;
use crate::vfs::guard::{self, GuardedChange};
use crate::vfs::policy::{Meter, Reservation};
use crate::vfs::resolve::{
    Authorized, Components, Dentry, Dir, Ending, Last, Missing, MountTable, OwnedDentry, Removing,
    Writing,
};
use crate::vfs::{At, Context, path};
use crate::{Access, FileType, Metadata, Permissions};

impl Context<'_> {
    pub(crate) fn mkdir(&self, at: At<'_>) -> Result<(), Cause> {
        self.mkdir_with(at, Permissions::DIR)
    }

    pub(crate) fn mkdir_with(&self, at: At<'_>, permissions: Permissions) -> Result<(), Cause> {
        self.change_entry(at, |dentry| {
            let new = dentry.authorize_create(FileType::Dir)?;
            let make = || creating(&new, |dir, name| dir.create_dir(name, permissions));
            let counted = || dentry.restrictions().quotas().create(make);
            guard::change(dentry, GuardedChange::Create(FileType::Dir), counted)
        })
    }

    /// Creates a directory and its missing parents. If the policy would refuse any of them, none is
    /// created.
    pub(crate) fn mkdir_all(&self, path: &Path) -> Result<(), Cause> {
        self.mkdir_all_with(path, Permissions::DIR)
    }

    /// Like [`Self::mkdir_all`], but each new directory gets `permissions`.
    pub(crate) fn mkdir_all_with(
        &self,
        path: &Path,
        permissions: Permissions,
    ) -> Result<(), Cause> {
        self.begin_change();
        let (mounts, start) = (self.mounts(), Dir::root_of(self.mounts().root()));
        let existing = mounts.resolve(start, path, Last::Follow, Components::Many, |dentry| {
            Ok(dentry.stat_target(Access::Inspect)?.is_dir().then(|| self.note(dentry)))
        });
        if let Ok(Some(())) = existing {
            return Ok(());
        }
        let mut reserved = self.check_mkdir_all(start, path)?;
        let make = &mut |dentry: &Dentry<'_>| {
            // Check again, because the tree may have changed since the dry run in
            // `check_mkdir_all`.
            let new = dentry.authorize_create(FileType::Dir)?;
            let mut entry = match reserved.remove(&dentry.location()) {
                Some(entry) => entry,
                None => dentry.restrictions().quotas().reserve(Meter::Entries, 1)?,
            };
            let make = || creating(&new, |dir, name| dir.create_dir(name, permissions));
            guard::change(dentry, GuardedChange::Create(FileType::Dir), make)?;
            entry.spend(1);
            Ok(())
        };
        mounts.traverse(start, path, Missing::Make(make), |made| {
            self.note(made);
            Ok(())
        })
    }

    /// Does a dry run of `mkdir_all`, to find any refusal before a directory is created. Returns
    /// the quota reservation for each missing directory, keyed by location.
    fn check_mkdir_all(
        &self,
        start: Dir<'_>,
        path: &Path,
    ) -> Result<HashMap<Vec<u8>, Reservation>, Cause> {
        let mut reserved = HashMap::new();
        let missing = Missing::Assume(&mut |missing| {
            missing.check_create(FileType::Dir)?;
            let quotas = missing.restrictions().quotas();
            if quotas.counts(Meter::Entries)
                && let Entry::Vacant(slot) = reserved.entry(missing.location())
            {
                slot.insert(quotas.reserve(Meter::Entries, 1)?);
            }
            Ok(())
        });
        match self.mounts().traverse(start, path, missing, |_| Ok(())) {
            Err(cause) if cause.is_refusal() => Err(cause),
            // Ignore other errors. The real run reports them at the same point as
            // `std::fs::create_dir_all`.
            _ => Ok(reserved),
        }
    }

    pub(crate) fn unlink(&self, at: At<'_>) -> Result<(), Cause> {
        self.change_entry(at, |dentry| {
            if dentry.ending != Ending::Name {
                let found = dentry.stat(Access::Remove)?;
                return Err(if found.is_dir() { OsError::IsDir } else { OsError::NotDir }.into());
            }
            unlink(dentry)
        })
    }

    pub(crate) fn rmdir(&self, at: At<'_>) -> Result<(), Cause> {
        self.change_entry(at, |dentry| {
            let authorized = dentry.authorize(Removing, FileType::Dir)?;
            let errno = match dentry.ending {
                Ending::Dot => OsError::Invalid,
                Ending::DotDot => OsError::NotEmpty,
                Ending::Mount => OsError::Busy,
                _ if dentry.holds_mount(self.mounts()) => OsError::NotEmpty,
                _ => return remove_dir(authorized),
            };
            Err(errno.into())
        })
    }

    pub(crate) fn symlink(&self, target: &Path, at: At<'_>) -> Result<(), Cause> {
        self.begin_change();
        path::parse(target)?;
        self.change_entry(at, |dentry| {
            let new = dentry.authorize_create(FileType::Symlink)?;
            dentry.expect_new_name()?;
            guard::change(dentry, GuardedChange::Symlink(&path::to_bytes(target)), || {
                let _depth = symlinks::lock_depth(dentry, FileType::Symlink)?;
                symlinks::check_target(target, dentry)?;
                dentry
                    .restrictions()
                    .quotas()
                    .create(|| creating(&new, |dir, name| dir.symlink(target, name)))
            })
        })
    }

    /// Creates a hard link. The new name could be used to read and to change the file, so the
    /// policy must allow both at the old name.
    pub(crate) fn link(&self, from: At<'_>, to: At<'_>) -> Result<(), Cause> {
        self.begin_change();
        self.retry(|| {
            let ((found, from), to) = both(self.link_source(from), self.entry(to))?;
            let (from, to) = (from.as_dentry(), to.as_dentry());
            link(self.mounts(), &from, &found, &to, || match from.shares_mount_with(&to) {
                true => Ok(()),
                false => Err(OsError::CrossDevice.into()),
            })
        })
    }

    pub(super) fn link_source(&self, at: At<'_>) -> Result<(Metadata, OwnedDentry), Cause> {
        self.resolve(at, Last::Keep, Components::One, |dentry| {
            Ok((dentry.stat(Access::Write)?, dentry.to_owned_dentry()))
        })
    }

    fn change_entry(
        &self,
        at: At<'_>,
        change: impl Fn(&Dentry<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.begin_change();
        self.resolve(at, Last::Entry, Components::One, change)
    }
}

/// Creates a hard link to `from`, whose metadata is `found`, at `to`. `check_mounts` fails if a
/// link is not allowed between the mounts of the two entries.
pub(super) fn link(
    mounts: &MountTable,
    from: &Dentry<'_>,
    found: &Metadata,
    to: &Dentry<'_>,
    check_mounts: impl FnOnce() -> Result<(), Cause>,
) -> Result<(), Cause> {
    from.check(Access::Read, found.file_type)?;
    let source = from.authorize(Writing, found.file_type)?;
    let destination = to.authorize_destination(found.file_type)?;
    to.expect_new_name()?;
    check_mounts()?;
    guard::link(from, found.file_type, to, || {
        super::hard_links::expect_in_upper_layer(mounts, from)?;
        let _depth = symlinks::lock_depth(to, found.file_type)?;
        to.restrictions().quotas().create(|| {
            source.apply_with(&destination, |from_dir, to_dir| {
                if from.restrictions().limits_changes() || to.restrictions().limits_changes() {
                    expect_same_type(from, found)?;
                }
                symlinks::check_new_name(from, from_dir, found.file_type, to)?;
                from_dir.hard_link(from.name(), to_dir.destination(to.name())?)?;
                record_name(to);
                let paths = [to, from].into_iter().filter(|end| end.shares_mount_with(to));
                to.mount().links.note_link(found.id, paths.map(|end| end.path_in_mount()), None);
                Ok(())
            })
        })
    })
}

pub(super) fn unlink(dentry: &Dentry<'_>) -> Result<(), Cause> {
    let entry = dentry.authorize(Removing, FileType::File)?;
    guard::change(dentry, GuardedChange::Remove, || remove_file(entry))
}

pub(super) fn remove_file(entry: Authorized<'_, Removing>) -> Result<(), Cause> {
    let dentry = entry.dentry();
    dentry.mount().links.forget_copy(|| Some(dentry.peek().ok()?.id));
    entry.remove(false, |remove| releasing(entry.dentry(), remove))
}

pub(super) fn remove_dir(entry: Authorized<'_, Removing>) -> Result<(), Cause> {
    entry.remove(true, |remove| releasing(entry.dentry(), remove))
}

/// Fails with [`Cause::ResolveAgain`] if the entry's type is no longer that of `checked`. Rules
/// depend on the type, and the entry may have been replaced before its name was locked.
pub(super) fn expect_same_type(dentry: &Dentry<'_>, checked: &Metadata) -> Result<(), Cause> {
    if dentry.peek()?.file_type == checked.file_type { Ok(()) } else { Err(Cause::ResolveAgain) }
}
