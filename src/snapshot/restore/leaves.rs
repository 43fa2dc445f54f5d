//! What a restore does to everything but directories.
//!
//! A file with several names is never changed where it lies, as one of them may be protected or
//! outside the root. Its name is given to a new file instead.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use super::ledger::occupied;
use super::modes::{Bookmark, DirMode};
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::snapshot::notes::Mounted;
use crate::snapshot::stamps::Stamps;
use crate::snapshot::{Snapshot, data, scope};
use crate::vfs::backend::memory::{Body, Contents, Ino, Inode, Tree};
use crate::vfs::backend::{Create, Open};
use crate::vfs::policy::{Meter, Reservation};
use crate::vfs::resolve::Place;
use crate::{Access, ErrorKind, FileType, Metadata, Permissions};

pub(super) struct Leaves<'a> {
    tree: &'a Tree,
    stamps: &'a Stamps,
    /// For the snapshot's files with several names, where the first was put.
    homes: HashMap<Ino, Home>,
    /// The live files with several names that already stand for one of the snapshot's.
    claimed: HashSet<FileId>,
}

struct Home {
    id: FileId,
    /// `None` if the handle may not change it, and so may not give it another name.
    source: Option<Bookmark>,
}

/// What it took to make a live entry right while keeping its inode.
enum Mending {
    Needless,
    Done,
    Impossible,
}

impl<'a> Leaves<'a> {
    pub(super) fn new(Snapshot { tree, stamps, .. }: &'a Snapshot) -> Self {
        Self { tree, stamps, homes: HashMap::new(), claimed: HashSet::new() }
    }

    /// Whether it may yet go back to a directory that has been left.
    pub(super) fn may_link_back(&self) -> bool {
        !self.homes.is_empty()
    }

    /// Makes `place` hold the snapshot's `ino`, and says whether that changed anything.
    pub(super) fn put(
        &mut self,
        place: &Place<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<bool, Cause> {
        let wanted = self.tree.get(ino)?;
        let file_type = wanted.body.file_type();
        let mut live = examine(place, file_type, mounted)?;
        if let Some(home) = self.homes.get(&ino) {
            if live.as_ref().is_some_and(|live| live.id == home.id) {
                return Ok(false);
            }
            if home.link_to(place, file_type, &mut live, parent)? {
                return Ok(true);
            }
        }
        let mending = match &live {
            Some(live) if !self.claimed.contains(&live.id) => {
                mend(place, live, wanted, |contents| self.holds(place, live, ino, contents))?
            }
            _ => Mending::Impossible,
        };
        match (&mending, live) {
            (Mending::Impossible, mut live) => make(place, wanted, &mut live, parent)?,
            (_, live) => {
                self.claimed.extend(live.filter(|live| live.nlink > 1).map(|live| live.id))
            }
        }
        if wanted.nlink > 1 {
            let id = place.dir.metadata(&place.name)?.id;
            let source =
                place.judge(Access::Write, file_type).ok().and_then(|()| Bookmark::new(place));
            self.homes.insert(ino, Home { id, source });
        }
        Ok(!matches!(mending, Mending::Needless))
    }

    /// Whether a file of the right length has the `contents` of the snapshot's `ino`. One that
    /// cannot be read is taken to differ.
    fn holds(
        &self,
        place: &Place<'_>,
        live: &Metadata,
        ino: Ino,
        contents: &Contents,
    ) -> io::Result<bool> {
        if contents.len() == 0 || self.stamps.vouch_for(ino, live) {
            return Ok(true);
        }
        let file = match place.dir.open_file(&place.name, Open::READ) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(false),
            file => file?,
        };
        let stamp = self.stamps.take(&*file, live);
        let same = data::holds(&*file, contents)?;
        // The name may have led to another file when it was opened.
        if same && stamp.is_some() && file.metadata()?.id == live.id {
            self.stamps.keep(ino, stamp);
        }
        Ok(same)
    }

    /// Removes a file that is longer than the snapshot's `ino`, and says whether it did.
    pub(super) fn remove_if_grown(
        &self,
        place: &Place<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<bool, Cause> {
        let wanted = &self.tree.get(ino)?.body;
        let mut live = examine(place, wanted.file_type(), mounted)?;
        if !live.as_ref().is_some_and(|live| live.is_file() && live.len > wanted.len()) {
            return Ok(false);
        }
        place.judge_arrival(wanted.file_type())?;
        vacate(place, &mut live, parent).map(|()| true)
    }
}

impl Home {
    /// Makes `place` another name of this file, and says whether that can be done.
    fn link_to(
        &self,
        place: &Place<'_>,
        file_type: FileType,
        live: &mut Option<Metadata>,
        parent: &mut DirMode,
    ) -> Result<bool, Cause> {
        let near = |source: &&Bookmark| Arc::ptr_eq(&source.mount, &place.mount);
        let Some(source) = self.source.as_ref().filter(near) else { return Ok(false) };
        place.judge_arrival(file_type)?;
        let mut entry = place.rights().quotas.reserve(Meter::Entries, 1)?;
        let (dir, name) = source.reopen()?;
        if dir.metadata(name)?.id != self.id {
            return Err(scope::changed_meanwhile());
        }
        vacate(place, live, parent)?;
        match dir.hard_link(name, &**place.dir, &place.name) {
            Err(error) if OsError::CrossDevice.is(&error) => return Ok(false),
            linked => linked?,
        }
        entry.spend(1);
        Ok(true)
    }
}

/// What is at `place`, where something of `file_type` is wanted.
fn examine(
    place: &Place<'_>,
    file_type: FileType,
    mounted: Mounted,
) -> Result<Option<Metadata>, Cause> {
    scope::judge_reading(place, file_type)?;
    match scope::if_present(place.dir.metadata(&place.name))? {
        Some(live) if live.is_dir() => Err(occupied()),
        live => mounted.expect(live.as_ref()).map(|()| live),
    }
}

/// Removes what is not a directory, unless the host has mounted something on it.
pub(super) fn unlink(place: &Place<'_>) -> Result<(), Cause> {
    match scope::if_present(place.dir.remove_file(&place.name)) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            Err(OsError::CrossDevice.into())
        }
        removed => Ok(removed.map(drop)?),
    }
}

/// Frees the name, and lets a new entry take it.
fn vacate(
    place: &Place<'_>,
    live: &mut Option<Metadata>,
    parent: &mut DirMode,
) -> Result<(), Cause> {
    if let Some(live) = live {
        place.judge(Access::Remove, live.file_type)?;
    }
    parent.allow_change_of(place);
    live.take().map_or(Ok(()), |_| unlink(place))
}

fn mend(
    place: &Place<'_>,
    live: &Metadata,
    wanted: &Inode,
    holds: impl FnOnce(&Contents) -> io::Result<bool>,
) -> Result<Mending, Cause> {
    let file_type = wanted.body.file_type();
    let same_body = match &wanted.body {
        _ if live.file_type != file_type => return Ok(Mending::Impossible),
        Body::Symlink(target) => {
            let same = place.dir.read_link(&place.name)?.as_os_str() == target.as_os_str();
            return Ok(if same { Mending::Needless } else { Mending::Impossible });
        }
        Body::File(contents) => live.len == contents.len() && holds(contents)?,
        _ => true,
    };
    let safe = wanted.permissions.safe_for(file_type);
    if same_body && [wanted.permissions, safe].contains(&live.permissions) {
        return Ok(Mending::Needless);
    }
    match &wanted.body {
        Body::File(_) if live.nlink > 1 => Ok(Mending::Impossible),
        Body::File(contents) if !same_body => overwrite(place, live, contents, safe),
        _ => set_mode(place, live, safe).map(|()| Mending::Done),
    }
}

/// Changes the very inode whose names were counted, and no other that has taken its place.
fn set_mode(place: &Place<'_>, live: &Metadata, permissions: Permissions) -> Result<(), Cause> {
    place.judge(Access::Write, live.file_type)?;
    let node = place.dir.pin(&place.name)?;
    let pinned = node.metadata()?;
    if pinned.id != live.id {
        return Err(scope::changed_meanwhile());
    }
    place.judge_links(&pinned)?;
    Ok(node.set_permissions(permissions)?)
}

/// Keeps the inode, and with it the owner, the extended attributes and whoever has it open.
fn overwrite(
    place: &Place<'_>,
    live: &Metadata,
    contents: &Contents,
    permissions: Permissions,
) -> Result<Mending, Cause> {
    use io::ErrorKind::{ExecutableFileBusy, PermissionDenied};
    place.judge(Access::Write, FileType::File)?;
    let mut bytes = reserve(place, contents)?;
    let how = Open { create: Create::No, truncate: false, ..Open::CREATE };
    let file = match place.dir.open_file(&place.name, how) {
        Err(error) if matches!(error.kind(), ExecutableFileBusy | PermissionDenied) => {
            return Ok(Mending::Impossible);
        }
        file => file?,
    };
    let opened = file.metadata()?;
    if opened.id != live.id || opened.nlink > 1 {
        return Ok(Mending::Impossible);
    }
    // First, so that the old bytes never lie under a wider mode, or under setuid.
    if opened.permissions != permissions {
        file.set_permissions(permissions)?;
    }
    bytes.spend(bytes.unspent());
    data::store(&*file, opened.len, contents)?;
    Ok(Mending::Done)
}

/// Puts a new entry at `place`. What is there goes only once rules and quotas have agreed.
fn make(
    place: &Place<'_>,
    wanted: &Inode,
    live: &mut Option<Metadata>,
    parent: &mut DirMode,
) -> Result<(), Cause> {
    place.judge_arrival(wanted.body.file_type())?;
    let mut entry = place.rights().quotas.reserve(Meter::Entries, 1)?;
    match &wanted.body {
        Body::File(contents) => {
            let mut bytes = reserve(place, contents)?;
            vacate(place, live, parent)?;
            let permissions = wanted.permissions.safe_for(FileType::File);
            let how = Open { create: Create::New, permissions: permissions.mode(), ..Open::CREATE };
            let file = place.dir.open_file(&place.name, how)?;
            entry.spend(1);
            bytes.spend(bytes.unspent());
            data::store(&*file, 0, contents)?;
            // The umask may have taken bits away.
            Ok(file.set_permissions(permissions)?)
        }
        Body::Symlink(target) => {
            vacate(place, live, parent)?;
            place.dir.symlink(target, &place.name)?;
            entry.spend(1);
            Ok(())
        }
        _ => {
            vacate(place, live, parent)?;
            Err(Cause::new(ErrorKind::SpecialFile, "a FIFO, socket or device cannot be made"))
        }
    }
}

fn reserve(place: &Place<'_>, contents: &Contents) -> Result<Reservation, Cause> {
    let quotas = &place.rights().quotas;
    quotas.admit_size(contents.len())?;
    quotas.reserve(Meter::Bytes, data::stored_len(contents))
}
