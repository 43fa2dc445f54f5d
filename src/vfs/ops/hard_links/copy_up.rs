//! Replaces one name of a shared file with a private copy.

use crate::error::{Cause, OsError};
use crate::vfs::backend::{Open, Replace};
use crate::vfs::ops::contents::copy_data;
use crate::vfs::ops::entries::remove_file;
use crate::vfs::ops::rename::rename_locked;
use crate::vfs::ops::temp_file::TempFile;
use crate::vfs::ops::usage::creating;
use crate::vfs::policy::Meter;
use crate::vfs::resolve::{Authorized, Dentry, Writing};
use crate::vfs::temp_name::TempName;
use crate::{ErrorKind, FileTimes, FileType, Metadata, Permissions};

/// Whether a private copy needs the file's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::vfs) enum OldContents {
    Keep,
    /// The data is copied, and the copy must have the original's owner. Use this before a change of
    /// metadata, which only the owner may make: a copy owned by the caller would bypass that check.
    KeepWithOwner,
    /// The file is about to be truncated, so its data is not copied.
    Discard,
}

/// Replaces the file `found` at `dentry` with a copy that has the same mode, times, extended
/// attributes and, if possible, owner. The replacement is atomic, and the original keeps its data
/// and metadata.
pub(in crate::vfs) fn copy_up(
    dentry: &Dentry<'_>,
    found: &Metadata,
    contents: OldContents,
) -> Result<(), Cause> {
    let entry = dentry.authorize(Writing, found.file_type)?;
    let _lock = super::lock_names_of(dentry, found)?;
    let original = entry.apply(|dir, name| dir.pin_entry(name));
    let copied = match found.file_type {
        FileType::File => copy_file(entry, found, contents),
        FileType::Symlink => copy_symlink(entry, found),
        _ => Err(Cause::new(ErrorKind::SpecialFile, "it is a FIFO, socket or device")),
    };
    match copied {
        Err(cause @ (Cause::Os(_) | Cause::Plain(..)))
            if cause.kind() != ErrorKind::StorageFull
                && !(contents == OldContents::KeepWithOwner && cause.is(OsError::NotPermitted)) =>
        {
            // Another thread may have removed the name, or have made the copy first.
            if !dentry.peek().is_ok_and(|now| now.id == found.id) {
                return Err(Cause::ResolveAgain);
            }
            let why = format!(
                "it has another name that the sandbox may not change, and cannot be copied: {cause}"
            );
            return Err(Cause::new(ErrorKind::HardLinkRefused, why));
        }
        copied => copied?,
    }
    if let (Ok(Ok(original)), Ok(copy)) = (original.map(|node| node.metadata()), dentry.peek()) {
        dentry.mount().links.note_copy(&dentry.path_in_mount(), &original, &copy);
    }
    Ok(())
}

fn times_of(found: &Metadata) -> Result<FileTimes, Cause> {
    Ok(FileTimes::new().set_accessed(found.accessed()?).set_modified(found.modified()?))
}

fn copy_file(entry: Authorized<'_>, found: &Metadata, contents: OldContents) -> Result<(), Cause> {
    let mut temp = TempFile::new(entry, Permissions::from_mode(0o600))?;
    let owner = temp.file.metadata()?.uid;
    // Test whether this process may give the copy to the original's owner, which only root can.
    // Then change the owner back, so that this process can still set the copy's other attributes.
    let set_owner = |uid| temp.file.set_owner(Some(uid), None).is_ok();
    let keeps_owner = owner == found.uid || (set_owner(found.uid) && set_owner(owner));
    if contents == OldContents::KeepWithOwner && !keeps_owner {
        return Err(OsError::NotPermitted.into());
    }
    if contents != OldContents::Discard {
        let source = entry.apply(|dir, name| dir.open_file(name, Open::READ))?;
        let original = source.metadata()?;
        if original.id != found.id {
            return Err(Cause::ResolveAgain);
        }
        copy_data(&*source, &original, &*temp.file, &temp.quotas)?;
        // Sync before the rename, or a crash could leave an empty file at the name.
        temp.file.sync_data()?;
    }
    temp.file.set_times(times_of(found)?)?;
    temp.copy_attributes(found)?;
    if !keeps_owner {
        // The copy belongs to this process's user, who may have had access to the original only
        // through its group or "other" bits. Copy those read and write bits to the owner's, so that
        // the user keeps that access.
        let mode = temp.file.metadata()?.permissions.mode();
        let granted = (found.permissions.mode() << 3 | found.permissions.mode() << 6) & 0o600;
        temp.file.set_permissions(Permissions::from_mode(mode | granted))?;
    }
    temp.persist_over(found.id)
}

fn copy_symlink(entry: Authorized<'_>, found: &Metadata) -> Result<(), Cause> {
    let (target, name) = (entry.apply(|dir, name| dir.read_link(name))?, TempName::new());
    let (temp, quotas) = (entry.temporary(&name), entry.dentry().restrictions().quotas());
    let mut room = quotas.reserve(Meter::Usage, crate::vfs::policy::ENTRY_COST)?;
    creating(&temp, |dir, name| dir.symlink(&target, name))?;
    room.spend(crate::vfs::policy::ENTRY_COST);
    let replace = || {
        let link = temp.apply(|dir, name| dir.pin_entry(name))?;
        if !link.metadata().is_ok_and(|new| new.is_symlink() && new.nlink == 1) {
            return Err(Cause::ResolveAgain);
        }
        link.set_times(times_of(found)?)?;
        // Only root may change a symlink's owner, so ignore a failure.
        let _ = link.set_owner(Some(found.uid), Some(found.gid));
        temp.apply_with(&entry, |dir, _| {
            if entry.dentry().peek()?.id != found.id {
                return Err(Cause::ResolveAgain);
            }
            rename_locked((temp.dentry(), dir), (entry.dentry(), dir), Replace::Yes, Replace::Yes)
        })
    };
    replace().inspect_err(|_| drop(remove_file(entry.temporary_to_remove(&name))))
}
