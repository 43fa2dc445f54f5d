//! What a restore does to everything but directories.
//!
//! A file with several names is never changed where it lies, as one of them may be protected or
//! outside the root. Its name is given to a new file instead.
//!
//! The operations check the policy. Where this code asks first, it is so that an entry is not removed
//! for a replacement that would be refused.

use std::collections::{HashMap, HashSet};
use std::io;

use super::report::occupied;
use super::{Recorded, Source};
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::snapshot::exclusions::Mounted;
use crate::snapshot::modes::DirMode;
use crate::snapshot::{Snapshot, StatCache, scope};
use crate::vfs::tree::{Body, Ino, Inode, Tree};
use crate::vfs::{Attribute, Bookmark, Context, Create, Dentry, Follow, Open};
use crate::{Access, ErrorKind, FileType, Metadata, Permissions};

pub(super) struct Files<'a> {
    cx: &'a Context<'a>,
    tree: &'a Tree,
    stat_cache: &'a StatCache,
    source: &'a dyn Source,
    /// For the snapshot's files with several names, where the first was put.
    link_targets: HashMap<Ino, LinkTarget>,
    /// The live files with several names that already stand for one of the snapshot's.
    claimed: HashSet<FileId>,
}

struct LinkTarget {
    id: FileId,
    /// `None` if the handle may not change it, and so may not give it another name.
    source: Option<Bookmark>,
}

/// What it took to make a live entry right while keeping its inode.
enum Update {
    Needless,
    Done,
    Impossible,
}

/// A name that is being restored.
struct Slot<'a> {
    cx: &'a Context<'a>,
    dentry: &'a Dentry<'a>,
    /// What has that name now.
    live: Option<Metadata>,
    parent: &'a mut DirMode,
}

impl<'a> Files<'a> {
    pub(super) fn new(
        cx: &'a Context<'a>,
        Snapshot { tree, stat_cache, .. }: &'a Snapshot,
        source: &'a dyn Source,
    ) -> Self {
        Self { cx, tree, stat_cache, source, link_targets: HashMap::new(), claimed: HashSet::new() }
    }

    /// Whether it may yet go back to a directory that has been left.
    pub(super) fn may_link_back(&self) -> bool {
        !self.link_targets.is_empty()
    }

    /// Makes `dentry` hold the snapshot's `ino`, and says whether that changed anything.
    pub(super) fn put(
        &mut self,
        dentry: &Dentry<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<bool, Cause> {
        let wanted = self.tree.get(ino)?;
        let file_type = wanted.body.file_type();
        let mut slot = Slot::new(self.cx, dentry, file_type, mounted, parent)?;
        if let Some(target) = self.link_targets.get(&ino) {
            if slot.live.as_ref().is_some_and(|live| live.id == target.id) {
                return Ok(false);
            }
            if slot.link(target, file_type)? {
                return Ok(true);
            }
        }
        let update = match &slot.live {
            Some(live) if !self.claimed.contains(&live.id) => {
                self.update_in_place(dentry, live, ino)?
            }
            _ => Update::Impossible,
        };
        match update {
            Update::Impossible => slot.create(ino, wanted, self.source)?,
            _ => self.claimed.extend(slot.live.filter(|live| live.nlink > 1).map(|live| live.id)),
        }
        if wanted.nlink > 1 {
            let id = self.cx.stat(dentry.into(), Follow::No)?.id;
            let source =
                dentry.check(Access::Write, file_type).ok().and_then(|()| Bookmark::new(dentry));
            self.link_targets.insert(ino, LinkTarget { id, source });
        }
        Ok(!matches!(update, Update::Needless))
    }

    fn update_in_place(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        ino: Ino,
    ) -> Result<Update, Cause> {
        let wanted = self.tree.get(ino)?;
        let file_type = wanted.body.file_type();
        let same_body = match &wanted.body {
            _ if live.file_type != file_type => return Ok(Update::Impossible),
            Body::Symlink(target) => {
                let same = self.cx.read_link(dentry.into())?.as_os_str() == target.as_os_str();
                return Ok(if same { Update::Needless } else { Update::Impossible });
            }
            Body::File(contents) => {
                live.len == contents.len()
                    && self.holds(dentry, live, Recorded { ino, contents })?
            }
            _ => true,
        };
        let safe = wanted.permissions.safe_for(file_type);
        if same_body && [wanted.permissions, safe].contains(&live.permissions) {
            return Ok(Update::Needless);
        }
        match &wanted.body {
            Body::File(_) if live.nlink > 1 => Ok(Update::Impossible),
            Body::File(contents) if !same_body => {
                self.overwrite(dentry, live, Recorded { ino, contents }, safe)
            }
            _ => {
                // The very inode whose names were counted, and no other that has taken its place.
                let is_same = |found: &Metadata| found.id == live.id;
                self.cx.set_attr_if(dentry.into(), Attribute::Permissions(safe), is_same)?;
                Ok(Update::Done)
            }
        }
    }

    /// Whether a file of the right length has the contents of `wanted`. One that cannot be read is
    /// taken to differ.
    fn holds(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        wanted: Recorded<'_>,
    ) -> Result<bool, Cause> {
        if wanted.contents.len() == 0 || self.stat_cache.is_unchanged(wanted.ino, live) {
            return Ok(true);
        }
        let file = match self.cx.open_reader(dentry.into()) {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => return Ok(false),
            file => file?,
        };
        let key = self.stat_cache.key_of(&file, live);
        let same = self.source.is_in(wanted, &file)?;
        // The name may have led to another file when it was opened.
        if same && key.is_some() && file.metadata()?.id == live.id {
            self.stat_cache.keep(wanted.ino, key);
        }
        Ok(same)
    }

    /// Keeps the inode, and with it the owner, the extended attributes and whoever has it open.
    fn overwrite(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        wanted: Recorded<'_>,
        permissions: Permissions,
    ) -> Result<Update, Cause> {
        use io::ErrorKind::{ExecutableFileBusy, PermissionDenied};
        let how = Open { create: Create::No, permissions: permissions.mode(), ..Open::CREATE };
        let is_same = |opened: &Metadata| opened.id == live.id && opened.nlink <= 1;
        match self.source.write(wanted, self.cx, dentry.into(), how, &is_same) {
            Err(Cause::Os(error))
                if matches!(error.kind(), ExecutableFileBusy | PermissionDenied) =>
            {
                Ok(Update::Impossible)
            }
            written => Ok(if written? { Update::Done } else { Update::Impossible }),
        }
    }

    /// Removes a file that is longer than the snapshot's `ino`, and says whether it did.
    pub(super) fn remove_if_grown(
        &self,
        dentry: &Dentry<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<bool, Cause> {
        let wanted = &self.tree.get(ino)?.body;
        let mut slot = Slot::new(self.cx, dentry, wanted.file_type(), mounted, parent)?;
        if !slot.live.as_ref().is_some_and(|live| live.is_file() && live.len > wanted.len()) {
            return Ok(false);
        }
        dentry.check_create(wanted.file_type())?;
        slot.clear().map(|()| true)
    }
}

impl<'a> Slot<'a> {
    /// Looks at `dentry`, where something of `file_type` is wanted.
    fn new(
        cx: &'a Context<'a>,
        dentry: &'a Dentry<'a>,
        file_type: FileType,
        mounted: Mounted,
        parent: &'a mut DirMode,
    ) -> Result<Self, Cause> {
        scope::check_readable(dentry, file_type)?;
        match scope::if_present(cx.stat(dentry.into(), Follow::No))? {
            Some(live) if live.is_dir() => Err(occupied()),
            live => mounted.expect(live.as_ref()).map(|()| Self { cx, dentry, live, parent }),
        }
    }

    /// Frees the name, and lets a new entry take it.
    fn clear(&mut self) -> Result<(), Cause> {
        self.parent.allow_change_of(self.cx, self.dentry);
        self.live.take().map_or(Ok(()), |_| unlink(self.cx, self.dentry))
    }

    /// Makes it another name of `target`, and says whether that can be done.
    fn link(&mut self, target: &LinkTarget, file_type: FileType) -> Result<bool, Cause> {
        let is_near = |source: &&Bookmark| source.shares_mount_with(self.dentry);
        let Some(source) = target.source.as_ref().filter(is_near) else { return Ok(false) };
        self.dentry.check_create(file_type)?;
        if self.dentry.check_destination(file_type).is_err() {
            return Ok(false);
        }
        self.dentry.check_quotas(Default::default())?;
        let source = source.reopen()?;
        let source = source.as_dentry();
        if self.cx.stat((&source).into(), Follow::No)?.id != target.id {
            return Err(Cause::ResolveAgain);
        }
        self.clear()?;
        match self.cx.link((&source).into(), self.dentry.into()) {
            Err(cause) if cause.is(OsError::CrossDevice) => Ok(false),
            linked => linked.map(|()| true),
        }
    }

    /// Puts a new entry there.
    fn create(&mut self, ino: Ino, wanted: &Inode, source: &dyn Source) -> Result<(), Cause> {
        self.dentry.check_create(wanted.body.file_type())?;
        self.dentry.check_quotas(match &wanted.body {
            Body::File(contents) => source.extent(Recorded { ino, contents })?,
            _ => Default::default(),
        })?;
        self.clear()?;
        match &wanted.body {
            Body::File(contents) => {
                let how = Open {
                    create: Create::New,
                    permissions: wanted.permissions.mode(),
                    ..Open::CREATE
                };
                let file = Recorded { ino, contents };
                source.write(file, self.cx, self.dentry.into(), how, &|_| true).map(drop)
            }
            Body::Symlink(target) => self.cx.symlink(target, self.dentry.into()),
            _ => Err(Cause::new(ErrorKind::SpecialFile, "a FIFO, socket or device cannot be made")),
        }
    }
}

/// Removes what is not a directory, unless the host has mounted something on it.
pub(super) fn unlink(cx: &Context<'_>, dentry: &Dentry<'_>) -> Result<(), Cause> {
    match scope::if_present(cx.unlink(dentry.into())) {
        Err(cause) if cause.is(OsError::Busy) => Err(OsError::CrossDevice.into()),
        removed => removed.map(drop),
    }
}
