//! Replacing a file so that a crash leaves the old contents or the new.

use std::io::{self, Write};

use super::contents::Counted;
use super::open::special_file;
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Create, Open, Replace};
use crate::vfs::policy::{Extent, Meter};
use crate::vfs::resolve::{Authorized, Dentry, Ending, Last, Reach};
use crate::vfs::temp_name::TempName;
use crate::vfs::{At, Context};
use crate::{Access, FileType, Metadata, Permissions};

impl Context<'_> {
    pub(crate) fn write_atomic(&self, at: At<'_>, data: &[u8]) -> Result<(), Cause> {
        self.begin_change();
        self.resolve(at, Last::Create, Reach::Name, |dentry| replace(dentry, data))
    }
}

fn replace(dentry: &Dentry<'_>, data: &[u8]) -> Result<(), Cause> {
    let target = dentry.authorize(Access::Write, FileType::File)?;
    if dentry.ending != Ending::Name {
        return Err(OsError::IsDir.into());
    }
    let old = match dentry.peek() {
        Err(error) if error.is(OsError::NoEntry) => None,
        found => Some(found?),
    };
    match old.as_ref().map(|old| old.file_type) {
        None | Some(FileType::File) => {}
        Some(FileType::Symlink) => return Err(Cause::ResolveAgain),
        Some(FileType::Dir) => return Err(OsError::IsDir.into()),
        Some(special) => return Err(special_file(special)),
    }
    let quotas = dentry.restrictions().quotas();
    let bytes = quotas.reserve_file(Extent::dense(data.len() as u64))?;
    let mut entry = quotas.reserve(Meter::Entries, old.is_none().into())?;

    // A replacement is private until it has its owner, and only then gets the old permissions.
    let initial = old.as_ref().map_or(0o666, |old| old.permissions.mode() & 0o600);
    let mut temp = TempFile::new(target, Permissions::from_mode(initial))?;
    Counted::private(&*temp.file, bytes).write_all(data)?;
    if let Some(old) = &old {
        temp.copy_ownership(old)?;
    }
    temp.file.sync_all()?;
    temp.persist(old.is_some())?;
    entry.spend(1);
    Ok(sync_if_possible(target.parent_dir())?)
}

/// A drop box can be written but not opened, and some filesystems cannot sync a directory at all.
fn sync_if_possible(dir: &dyn backend::Dir) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match dir.sync() {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        synced => synced,
    }
}

/// The new file. Its temporary name, if it has one, is removed when this is dropped.
struct TempFile<'a> {
    target: Authorized<'a>,
    file: Box<dyn backend::File>,
    name: Option<TempName>,
}

impl<'a> TempFile<'a> {
    fn new(target: Authorized<'a>, permissions: Permissions) -> Result<Self, Cause> {
        if let Some(file) = target.apply(|dir, _| dir.create_unnamed(permissions))? {
            return Ok(Self { target, file, name: None });
        }
        let (name, permissions) = (TempName::new(), permissions.mode());
        let how = Open { create: Create::New, truncate: false, permissions, ..Open::CREATE };
        let file = target.temporary(&name).apply(|dir, name| dir.open_file(name, how))?;
        Ok(Self { target, file, name: Some(name) })
    }

    /// Takes the owner, group, ACL and permissions of the file that it is to replace.
    fn copy_ownership(&self, old: &Metadata) -> io::Result<()> {
        let new = self.file.metadata()?;
        let mut mode = old.permissions.safe_for(FileType::File).mode();
        if new.gid != old.gid && self.file.set_owner(None, Some(old.gid)).is_err() {
            // Another group gets no more than everyone had.
            mode &= !0o070 | ((mode & 0o007) << 3);
        }
        if self.target.apply(|dir, name| dir.copy_acl(name, &*self.file)).is_err() {
            // With an ACL the group bits are only its mask, and would open the file to the group.
            mode &= !0o070;
        }
        self.file.set_permissions(Permissions::from_mode(mode))?;
        if new.uid != old.uid {
            // Only root may give a file away.
            let _ = self.file.set_owner(Some(old.uid), None);
        }
        Ok(())
    }

    fn persist(&mut self, target_exists: bool) -> Result<(), Cause> {
        let (target, file) = (self.target, &*self.file);
        let link = |at: Authorized<'_>| at.apply(|dir, name| dir.link_unnamed(file, name));
        if self.name.is_none() && !target_exists {
            match link(target) {
                Err(cause) if cause.is(OsError::Exists) => {}
                linked => return linked,
            }
        }
        let name = match &self.name {
            Some(name) => name,
            // A link cannot replace a name, so the file needs one of its own to be renamed from.
            None => {
                let name = TempName::new();
                link(target.temporary(&name))?;
                self.name.insert(name)
            }
        };
        target
            .apply_locked(|dir, target| dir.rename(name.as_bytes(), dir, target, Replace::Yes))?;
        self.name = None;
        Ok(())
    }
}

impl Drop for TempFile<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = self.target.parent_dir().remove_file(name.as_bytes());
        }
    }
}
