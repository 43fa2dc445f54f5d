//! Restores files, symlinks and special files.
//!
//! A file with several hard links is never modified in place, because one of its names may be
//! protected or outside the root. The name being restored is replaced with a new file instead.
//!
//! Each `vfs` operation checks the policy itself. This module also checks it beforehand, so that an
//! entry is not removed when creating its replacement would be refused.

use std::collections::{HashMap, HashSet};
use std::io;

use super::report::occupied;
use super::times::Dating;
use super::{RestoreJob, Writes};
use crate::error::{Cause, OsError};
use crate::metadata::{FileId, Timestamp};
use crate::snapshot::exclusions::Mounted;
use crate::snapshot::modes::DirMode;
use crate::snapshot::{Recorded, Snapshot, Source, scope};
use crate::tree::{Body, Ino};
use crate::vfs::{Attribute, Attributes, Bookmark, Context, Create, Dentry, Follow, Open, Replace};
use crate::{Access, ErrorKind, FileTimes, FileType, Metadata, Permissions};

/// The temporary name under which [`Writes::ByRename`] creates an entry. The name is fixed, so that
/// a second attempt removes any entry that a crash left there.
const STAGED: &[u8] = b".beneath-applying";

pub(super) struct Files<'a> {
    writes: Writes,
    cx: &'a Context<'a>,
    snapshot: &'a Snapshot,
    source: &'a dyn Source,
    pub(super) dating: Dating<'a>,
    /// For each hard-linked file in the snapshot, where the first of its names was restored.
    link_targets: HashMap<Ino, LinkTarget>,
    /// The live hard-linked files that have already been matched to a file in the snapshot. None of
    /// them may be matched again, or two separate files of the snapshot would share an inode.
    claimed: HashSet<FileId>,
}

struct LinkTarget {
    id: FileId,
    /// The restored name, which is the source for creating the file's other hard links. `None` if
    /// the handle may not write the file, since creating a hard link requires write access.
    source: Option<Bookmark>,
}

/// The result of restoring one entry.
#[derive(Clone, Copy)]
pub(super) struct Put {
    pub(super) is_changed: bool,
    /// Whether the entry now has the recorded owner, extended attributes and mode.
    pub(super) is_complete: bool,
}

/// How a live entry compares with a recorded one.
#[derive(Clone, Copy)]
struct Likeness {
    same_body: bool,
    /// Whether the owner and the extended attributes match.
    same_attributes: bool,
}

impl Likeness {
    const NONE: Self = Self { same_body: false, same_attributes: false };
}

/// A name that is being restored.
struct RestoreSlot<'a> {
    cx: &'a Context<'a>,
    dentry: &'a Dentry<'a>,
    /// The entry that currently has this name, if any.
    live: Option<Metadata>,
    parent: &'a mut DirMode,
}

impl<'a> Files<'a> {
    pub(super) fn new(cx: &'a Context<'a>, job: &RestoreJob<'a>) -> Self {
        let RestoreJob { snapshot, source, times, writes, .. } = *job;
        let (link_targets, claimed) = Default::default();
        let dating = Dating::new(snapshot, source, times);
        Self { writes, cx, snapshot, source, dating, link_targets, claimed }
    }

    /// Whether a hard-linked file has been restored. If so, creating its other names may need
    /// search permission on a directory that the walk has already left.
    pub(super) fn may_link_back(&self) -> bool {
        !self.link_targets.is_empty()
    }

    /// Restores the snapshot's inode `ino` at `dentry`.
    pub(super) fn put(
        &mut self,
        dentry: &Dentry<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<Put, Cause> {
        let put = match self.writes {
            Writes::InPlace => self.put_in_place(dentry, ino, mounted, parent)?,
            Writes::ByRename => self.put_by_rename(dentry, ino, mounted, parent)?,
        };
        let wanted = self.snapshot.tree.get(ino)?;
        if wanted.nlink > 1 {
            let id = self.cx.stat(dentry.into(), Follow::No)?.id;
            if self.link_targets.get(&ino).is_none_or(|target| target.id != id) {
                let may_link = dentry.check(Access::Write, wanted.body.file_type()).ok();
                self.link_targets.insert(
                    ino,
                    LinkTarget { id, source: may_link.and_then(|()| Bookmark::new(dentry)) },
                );
            }
        }
        Ok(put)
    }

    fn put_by_rename(
        &mut self,
        dentry: &Dentry<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<Put, Cause> {
        let wanted = self.snapshot.tree.get(ino)?;
        let file_type = wanted.body.file_type();
        let live = RestoreSlot::new(self.cx, dentry, file_type, mounted, parent)?.live;
        if let Some(live) = live.filter(|live| live.file_type == file_type) {
            let is_right = match self.link_targets.get(&ino) {
                Some(target) => target.id == live.id,
                None => {
                    let Likeness { same_body, same_attributes } =
                        self.compare(dentry, &live, ino)?;
                    let same_mode = live.is_symlink() || live.permissions == wanted.permissions;
                    same_body && same_attributes && same_mode && self.claimed.insert(live.id)
                }
            };
            if is_right {
                return Ok(Put { is_changed: false, is_complete: true });
            }
        }
        dentry.check(Access::Write, file_type)?;
        let staged = dentry.beside(STAGED);
        parent.allow_change_of(self.cx, &staged);
        unlink(self.cx, &staged)?;
        let put = self.put_in_place(&staged, ino, Mounted::Nothing, parent).and_then(|put| {
            self.cx.fsync_file(&staged)?;
            self.cx.rename((&staged).into(), dentry.into(), Replace::Yes).map(|()| put)
        });
        put.inspect_err(|_| drop(unlink(self.cx, &staged)))
    }

    fn put_in_place(
        &mut self,
        dentry: &Dentry<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<Put, Cause> {
        let wanted = self.snapshot.tree.get(ino)?;
        let file_type = wanted.body.file_type();
        let mut slot = RestoreSlot::new(self.cx, dentry, file_type, mounted, parent)?;
        if let Some(target) = self.link_targets.get(&ino) {
            let is_linked = slot.live.as_ref().is_some_and(|live| live.id == target.id);
            if is_linked || slot.link(target, file_type)? {
                return Ok(Put { is_changed: !is_linked, is_complete: true });
            }
        }
        let likeness = match &slot.live {
            Some(live) if live.file_type == file_type => self.compare(dentry, live, ino)?,
            _ => Likeness::NONE,
        };
        let updated = match &slot.live {
            Some(live) if live.file_type == file_type && !self.claimed.contains(&live.id) => {
                self.update_in_place(dentry, live, ino, likeness)?
            }
            _ => None,
        };
        let put = if let Some(put) = updated {
            self.claimed.extend(slot.live.filter(|live| live.nlink > 1).map(|live| live.id));
            put
        } else {
            let replaced = slot.live.as_ref().map(|live| live.modified);
            slot.create(&wanted.body, self.snapshot.file(Some(ino)), self.source)?;
            let created = self.cx.stat(dentry.into(), Follow::No)?;
            if created.file_type != file_type || created.nlink > 1 {
                return Err(Cause::ResolveAgain);
            }
            let time = match likeness.same_body {
                true => self.dating.of_unchanged(ino, replaced).or(replaced),
                false => self.dating.of_rewritten(ino, replaced, &created),
            };
            self.set_attributes(dentry, &created, ino, time)?
        };
        Ok(put)
    }

    fn set_attributes(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        ino: Ino,
        time: Option<Timestamp>,
    ) -> Result<Put, Cause> {
        let (mode, wanted) =
            (self.snapshot.tree.get(ino)?.permissions, self.snapshot.attributes(ino));
        let preserved = self.cx.set_attributes(dentry, live, mode, wanted.as_deref(), time)?;
        Ok(Put { is_changed: true, is_complete: preserved.is_complete })
    }

    /// Updates the live entry to match the snapshot while keeping its inode. Returns `None` if the
    /// entry has to be replaced instead.
    fn update_in_place(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        ino: Ino,
        likeness: Likeness,
    ) -> Result<Option<Put>, Cause> {
        let recorded = self.snapshot.tree.get(ino)?.permissions;
        let safe = recorded.safe_for(live.file_type);
        let is_shared = live.nlink > 1;
        let is_complete = live.is_symlink() || live.permissions == recorded;
        if !likeness.same_body {
            let file = self.snapshot.file(Some(ino));
            let Some(file) = file.filter(|_| likeness.same_attributes && !is_shared) else {
                return Ok(None);
            };
            if !self.overwrite(dentry, live, file, safe)? {
                return Ok(None);
            }
            let time = self.dating.of_rewritten(ino, Some(live.modified), live);
            set_time(self.cx, dentry, live.id, time)?;
            // Check the attributes again, because writing to a file makes the kernel remove its
            // `security.capability` attribute.
            let is_complete = safe == recorded && self.has_attributes(dentry, live, ino)?;
            return Ok(Some(Put { is_changed: true, is_complete }));
        }
        let time = self.dating.of_unchanged(ino, Some(live.modified));
        if !likeness.same_attributes || !(is_complete || live.permissions == safe) {
            return (!is_shared).then(|| self.set_attributes(dentry, live, ino, time)).transpose();
        }
        if time.is_some() && dentry.check(Access::Write, live.file_type).is_ok() {
            match is_shared {
                true if safe == recorded => return Ok(None),
                true => {}
                false if live.is_symlink() => drop(self.set_attributes(dentry, live, ino, time)),
                false => set_time(self.cx, dentry, live.id, time)?,
            }
        }
        Ok(Some(Put { is_changed: false, is_complete }))
    }

    /// Compares `live` with the snapshot's `ino`, which has the same file type. A file that cannot
    /// be read counts as different.
    fn compare(&self, dentry: &Dentry<'_>, live: &Metadata, ino: Ino) -> Result<Likeness, Cause> {
        let Some(wanted) = self.snapshot.file(Some(ino)) else {
            let same_body = match &self.snapshot.tree.get(ino)?.body {
                Body::Symlink(target) => {
                    self.cx.read_link(dentry.into())?.as_os_str() == target.as_os_str()
                }
                _ => true,
            };
            return Ok(Likeness {
                same_body,
                same_attributes: self.has_attributes(dentry, live, ino)?,
            });
        };
        let cache = &self.snapshot.stat_cache;
        if cache.is_unchanged(ino, live) {
            return Ok(Likeness { same_body: true, same_attributes: true });
        }
        let file = match self.cx.open_reader(dentry.into()) {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => return Ok(Likeness::NONE),
            file => file?,
        };
        let same_len = live.len == wanted.contents.len();
        let key = same_len.then(|| cache.key_of(&file, live)).flatten();
        let same_body = same_len && (live.len == 0 || self.source.is_in(wanted, &file)?);
        let found = Attributes::new(live, file.xattrs()?);
        let same_attributes =
            self.snapshot.attributes(ino).is_none_or(|it| it.is_equivalent(&found));
        // Cache the result only if the opened file is `live`. The name may have been replaced
        // between the `stat` and the open.
        if same_body && same_attributes && key.is_some() && file.metadata()?.id == live.id {
            cache.keep(ino, key);
        }
        Ok(Likeness { same_body, same_attributes })
    }

    /// Whether `live` has the owner and the extended attributes of the snapshot's `ino`.
    pub(super) fn has_attributes(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        ino: Ino,
    ) -> Result<bool, Cause> {
        let Some(wanted) = self.snapshot.attributes(ino) else { return Ok(true) };
        match self.cx.read_xattrs(dentry, live.file_type) {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                Ok(wanted.xattrs.is_empty())
            }
            xattrs => Ok(wanted.is_equivalent(&Attributes::new(live, xattrs?))),
        }
    }

    /// Writes `wanted` into the live inode, so that processes that have the file open see the
    /// restored contents. Returns `false` if the file cannot be overwritten in place.
    fn overwrite(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        wanted: Recorded<'_>,
        permissions: Permissions,
    ) -> Result<bool, Cause> {
        use io::ErrorKind::{ExecutableFileBusy, PermissionDenied};
        let how = Open { create: Create::No, permissions: permissions.mode(), ..Open::CREATE };
        let is_same = |opened: &Metadata| opened.id == live.id && opened.nlink <= 1;
        match self.source.write(wanted, self.cx, dentry.into(), how, &is_same) {
            Err(Cause::Os(error))
                if matches!(error.kind(), ExecutableFileBusy | PermissionDenied) =>
            {
                Ok(false)
            }
            written => written,
        }
    }

    /// Removes the file at `dentry` if it is longer than the snapshot's `ino`. Returns whether it
    /// did.
    pub(super) fn remove_if_grown(
        &self,
        dentry: &Dentry<'_>,
        ino: Ino,
        mounted: Mounted,
        parent: &mut DirMode,
    ) -> Result<bool, Cause> {
        let wanted = &self.snapshot.tree.get(ino)?.body;
        let mut slot = RestoreSlot::new(self.cx, dentry, wanted.file_type(), mounted, parent)?;
        if !slot.live.as_ref().is_some_and(|live| live.is_file() && live.len > wanted.len()) {
            return Ok(false);
        }
        dentry.check_create(wanted.file_type())?;
        slot.clear().map(|()| true)
    }
}

impl<'a> RestoreSlot<'a> {
    /// Examines `dentry`, where an entry of `file_type` is to be restored. Fails if a directory or
    /// an unexpected mount is there.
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

    /// Makes the parent directory writable, and removes the live entry if there is one.
    fn clear(&mut self) -> Result<(), Cause> {
        self.parent.allow_change_of(self.cx, self.dentry);
        self.live.take().map_or(Ok(()), |_| unlink(self.cx, self.dentry))
    }

    /// Replaces the entry with a hard link to `target`. Returns `false` if no such link is
    /// possible.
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

    /// Replaces the entry with a new one. A regular file is created with mode 0o600, so that it is
    /// private until it gets its owner and ACL.
    fn create(
        &mut self,
        body: &Body,
        file: Option<Recorded<'_>>,
        source: &dyn Source,
    ) -> Result<(), Cause> {
        self.dentry.check_create(body.file_type())?;
        let cannot_be_made =
            || Cause::new(ErrorKind::SpecialFile, "a socket or device cannot be made");
        let is_there = self.live.as_ref().is_some_and(|live| live.file_type == body.file_type());
        if is_there && matches!(body, Body::Special(FileType::Socket | FileType::Device)) {
            return Err(cannot_be_made());
        }
        let extent = file.map(|file| source.extent(file)).transpose()?;
        self.dentry.check_quotas(extent.unwrap_or_default())?;
        self.clear()?;
        match (file, body) {
            (Some(file), _) => {
                let how = Open { create: Create::New, permissions: 0o600, ..Open::CREATE };
                source.write(file, self.cx, self.dentry.into(), how, &|_| true).map(drop)
            }
            (_, Body::Symlink(target)) => self.cx.symlink(target, self.dentry.into()),
            (_, Body::Special(FileType::Fifo)) => self.cx.mkfifo(self.dentry),
            _ => Err(cannot_be_made()),
        }
    }
}

/// Sets the modification time of the inode `id`, if `time` is given. A different time alone does
/// not count as a change, so a refusal by the policy or the operating system is ignored.
pub(super) fn set_time(
    cx: &Context<'_>,
    dentry: &Dentry<'_>,
    id: FileId,
    time: Option<Timestamp>,
) -> Result<(), Cause> {
    let Some(time) = time.and_then(|time| time.to_system().ok()) else { return Ok(()) };
    let times = Attribute::Times(FileTimes::new().set_modified(time));
    match cx.set_attr_if(dentry.into(), times, |found| found.id == id) {
        Err(cause) if scope::is_outside_authority(&cause) => Ok(()),
        Err(cause) if matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnly) => {
            Ok(())
        }
        result => result,
    }
}

/// Unlinks a non-directory. If the host has mounted something on it, returns `EXDEV` instead of
/// `EBUSY`, so that the restore skips the entry.
pub(super) fn unlink(cx: &Context<'_>, dentry: &Dentry<'_>) -> Result<(), Cause> {
    match scope::if_present(cx.unlink(dentry.into())) {
        Err(cause) if cause.is(OsError::Busy) => Err(OsError::CrossDevice.into()),
        removed => removed.map(drop),
    }
}
