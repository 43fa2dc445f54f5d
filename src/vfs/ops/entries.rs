//! Making and removing single entries.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use crate::error::{Cause, OsError};
use crate::vfs::context::both;
use crate::vfs::policy::{Meter, Reservation};
use crate::vfs::resolve::{Dentry, Dir, Ending, Last, Missing, Reach};
use crate::vfs::{At, Context, path};
use crate::{Access, FileType, Metadata, Permissions};

impl Context<'_> {
    pub(crate) fn mkdir(&self, at: At<'_>) -> Result<(), Cause> {
        self.change_entry(at, |dentry| {
            let new = dentry.authorize_create(FileType::Dir)?;
            dentry
                .restrictions()
                .quotas()
                .create(|| new.apply(|dir, name| dir.create_dir(name, Permissions::DIR)))
        })
    }

    /// Makes a directory and its missing parents. If any would be refused, none is made.
    pub(crate) fn mkdir_all(&self, path: &Path) -> Result<(), Cause> {
        self.begin_change();
        let (mounts, start) = (self.mounts(), Dir::root_of(self.mounts().root()));
        let existing = mounts.resolve(start, path, Last::Follow, Reach::Path, |dentry| {
            Ok(dentry.stat_target(Access::Inspect)?.is_dir().then(|| self.note(dentry)))
        });
        if let Ok(Some(())) = existing {
            return Ok(());
        }
        let mut reserved = self.check_mkdir_all(start, path)?;
        let make = &mut |dentry: &Dentry<'_>| {
            // The tree may have changed since the dry run.
            let new = dentry.authorize_create(FileType::Dir)?;
            let mut entry = match reserved.remove(&dentry.location()) {
                Some(entry) => entry,
                None => dentry.restrictions().quotas().reserve(Meter::Entries, 1)?,
            };
            new.apply(|dir, name| dir.create_dir(name, Permissions::DIR))?;
            entry.spend(1);
            Ok(())
        };
        mounts.traverse(start, path, Missing::Make(make), |made| {
            self.note(made);
            Ok(())
        })
    }

    /// A dry run, to meet every refusal first. Gives the directories that a quota has counted.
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
            // The real run meets any other error where std would.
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
            let authorized = dentry.authorize(Access::Remove, FileType::Dir)?;
            let errno = match dentry.ending {
                Ending::Dot => OsError::Invalid,
                Ending::DotDot => OsError::NotEmpty,
                Ending::Mount => OsError::Busy,
                _ if dentry.holds_mount(self.mounts()) => OsError::NotEmpty,
                _ => return authorized.apply_locked(|dir, name| dir.remove_dir(name)),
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
            dentry
                .restrictions()
                .quotas()
                .create(|| new.apply(|dir, name| dir.symlink(target, name)))
        })
    }

    /// The new name could be used to read and to change the file, so both must be allowed at the old.
    pub(crate) fn link(&self, from: At<'_>, to: At<'_>) -> Result<(), Cause> {
        self.begin_change();
        self.retry(|| {
            let from = self.resolve(from, Last::Keep, Reach::Name, |dentry| {
                Ok((dentry.stat(Access::Write)?, dentry.to_owned_dentry()))
            });
            let ((found, from), to) = both(from, self.entry(to))?;
            let (from, to) = (from.as_dentry(), to.as_dentry());
            let source = from.authorize(Access::Read, found.file_type)?;
            let destination = to.authorize_destination(found.file_type)?;
            to.expect_new_name()?;
            if !from.shares_mount_with(&to) {
                return Err(OsError::CrossDevice.into());
            }
            to.restrictions().quotas().create(|| {
                source.apply_with(&destination, |from_dir, to_dir| {
                    expect_same_type(&from, &found)?;
                    Ok(from_dir.hard_link(from.name(), to_dir, to.name())?)
                })
            })
        })
    }

    fn change_entry(
        &self,
        at: At<'_>,
        change: impl Fn(&Dentry<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.begin_change();
        self.resolve(at, Last::Entry, Reach::Name, change)
    }
}

pub(super) fn unlink(dentry: &Dentry<'_>) -> Result<(), Cause> {
    dentry
        .authorize(Access::Remove, FileType::File)?
        .apply_locked(|dir, name| dir.remove_file(name))
}

/// Rules depend on an entry's type, which may have changed before its name was locked.
pub(super) fn expect_same_type(dentry: &Dentry<'_>, checked: &Metadata) -> Result<(), Cause> {
    if dentry.restrictions().has_rules() && dentry.peek()?.file_type != checked.file_type {
        return Err(Cause::ResolveAgain);
    }
    Ok(())
}
