//! Replacing a file so that a crash leaves the old contents or the new.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::Path;

use super::contents::{Spending, reserve_file};
use super::open::special_file;
use super::{Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Create, Dir, Open, Replace};
use crate::vfs::policy::Meter;
use crate::vfs::resolve::{Ending, Last, Place, Reach};
use crate::{Access, FileType, Metadata, Operation, Permissions, Result};

impl Sandbox {
    /// Makes or replaces a file in one step: a reader, or a restart after a crash, finds the old
    /// contents or the new. Both the file and its directory are synced before this returns.
    ///
    /// A symlink is followed and stays a link. The old file's permissions are kept, without setuid
    /// and setgid, and its owner and group as far as this process may set them. Its other hard links
    /// keep the old contents, and of its extended attributes only a Linux ACL is carried over. As
    /// with a rename, it is the directory that must be writable.
    ///
    /// A failure leaves the old contents and nothing else, unless it is the directory's sync that
    /// fails: then the new contents are in place, but may not outlast a crash. On Linux the new file
    /// has no name until it is complete, so a crash can leave a `.beneath-*.tmp` only between the
    /// link and the rename.
    pub fn write_atomic(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let (path, contents) = (path.as_ref(), contents.as_ref());
        // Alone, or another thread could put a link in the place of the temporary name.
        self.perform(Operation::WriteAtomic, Intent::Move, path, |call| {
            call.resolve(path, Last::Create, Reach::Name, |place| replace(place, contents))
        })
    }
}

fn replace(place: &Place<'_>, contents: &[u8]) -> Result<(), Cause> {
    place.judge(Access::Write, FileType::File)?;
    if place.ending != Ending::Name {
        return Err(OsError::IsDir.into());
    }
    let old = match place.dir.metadata(&place.name) {
        Err(error) if OsError::NoEntry.is(&error) => None,
        found => Some(found?),
    };
    match old.as_ref().map(|old| old.file_type) {
        None | Some(FileType::File) => {}
        Some(FileType::Symlink) => return Err(OsError::Loop.into()),
        Some(FileType::Dir) => return Err(OsError::IsDir.into()),
        Some(special) => return Err(special_file(special)),
    }
    let bytes = reserve_file(place, contents.len() as u64)?;
    let mut entry = place.rights().quotas.reserve(Meter::Entries, old.is_none().into())?;

    // A replacement is private until it has its owner, and only then gets the old permissions.
    let initial = old.as_ref().map_or(0o666, |old| old.permissions.mode() & 0o600);
    let mut draft = Draft::new(&**place.dir, Permissions::from_mode(initial))?;
    Spending { file: &*draft.file, bytes }.write_all(contents)?;
    if let Some(old) = &old {
        draft.take_after(old, &place.name)?;
    }
    draft.file.sync_all()?;
    draft.publish(&place.name, old.is_some())?;
    entry.spend(1);
    match place.dir.sync() {
        // A drop box can be written but not opened, and so not synced.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        synced => Ok(synced?),
    }
}

/// The new file. Its temporary name, if it has one, is removed when this is dropped.
struct Draft<'a> {
    dir: &'a dyn Dir,
    file: Box<dyn backend::File>,
    name: Option<Vec<u8>>,
}

impl<'a> Draft<'a> {
    fn new(dir: &'a dyn Dir, permissions: Permissions) -> io::Result<Self> {
        if let Some(file) = dir.create_unnamed(permissions)? {
            return Ok(Self { dir, file, name: None });
        }
        let name = temporary_name();
        let permissions = permissions.mode();
        let how = Open { create: Create::New, truncate: false, permissions, ..Open::CREATE };
        Ok(Self { dir, file: dir.open_file(&name, how)?, name: Some(name) })
    }

    fn take_after(&self, old: &Metadata, old_name: &[u8]) -> io::Result<()> {
        let new = self.file.metadata()?;
        let mut mode = old.permissions.safe_for(FileType::File).mode();
        if new.gid != old.gid && self.file.set_owner(None, Some(old.gid)).is_err() {
            // Another group gets no more than everyone had.
            mode &= !0o070 | ((mode & 0o007) << 3);
        }
        if self.dir.copy_acl(old_name, &*self.file).is_err() {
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

    fn publish(&mut self, target: &[u8], exists: bool) -> io::Result<()> {
        if self.name.is_none() && !exists {
            match self.dir.link_unnamed(&*self.file, target) {
                Err(error) if OsError::Exists.is(&error) => {}
                linked => return linked,
            }
        }
        let name = match &self.name {
            Some(name) => name,
            // A link cannot replace a name, so the file needs one of its own to be renamed from.
            None => {
                let name = temporary_name();
                self.dir.link_unnamed(&*self.file, &name)?;
                self.name.insert(name)
            }
        };
        self.dir.rename(name, self.dir, target, Replace::Yes)?;
        self.name = None;
        Ok(())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = self.dir.remove_file(name);
        }
    }
}

/// Of a fixed length, so that it fits wherever the longest name does.
fn temporary_name() -> Vec<u8> {
    format!(".beneath-{:016x}.tmp", RandomState::new().hash_one(std::process::id())).into_bytes()
}
