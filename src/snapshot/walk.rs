//! The walk that records a tree, for a snapshot or a checkpoint.

use std::path::PathBuf;

use super::modes::DirMode;
use super::selection::Place;
use super::{InodeRecord, Omission, Selection, StatCache, scope};
use crate::error::{Cause, OsError};
use crate::vfs::policy::Gitignore;
use crate::vfs::{
    Attribute, Attributes, Context, Dentry, Follow, Identity, Listed, ListedEntry, Listing,
    ListingOrder, Reader, TreeFailure, XattrList,
};
use crate::{ErrorKind, FileType, Metadata, Permissions};

/// Receives each entry that the walk visits. A directory is visited before its contents.
pub(crate) trait Recorder {
    const ORDER: ListingOrder;

    /// Called before each entry. An error stops the walk.
    fn check_room(&self) -> Result<(), Cause> {
        Ok(())
    }

    /// Reads a directory's metadata, before the walk tries to enter the directory. Entering can
    /// fail, so a call to `enter` does not always follow.
    fn examine_dir(&mut self, dir: &Visited<'_>) -> Result<InodeRecord, Cause>;

    fn enter(&mut self, name: &[u8], record: InodeRecord) -> Result<(), Cause>;

    fn leave(&mut self);

    fn omit(&mut self, name: &[u8], why: Omission, found: Option<Identity>);

    /// Records a non-directory. If this fails because access is denied, the walk goes on and calls
    /// `omit` for the entry. So an implementation must record nothing before it returns such an
    /// error.
    fn leaf(&mut self, name: &[u8], leaf: &Visited<'_>) -> Result<(), Cause>;
}

/// Which entries a walk records.
pub(crate) struct WalkScope<'a> {
    pub(crate) selection: &'a Selection,
    pub(crate) excludes: Gitignore,
    /// Whether the walk may temporarily `chmod` an entry that its owner has no permission to read.
    pub(crate) unlocks: bool,
    /// If true, an entry that the operating system refuses to read is omitted. Otherwise it fails
    /// the walk.
    pub(crate) omits_unreadable: bool,
}

impl<'a> WalkScope<'a> {
    pub(crate) fn new(selection: &'a Selection) -> Self {
        Self { selection, excludes: Gitignore::default(), unlocks: false, omits_unreadable: false }
    }
}

/// An entry that the handle may read.
pub(crate) struct Visited<'a> {
    cx: &'a Context<'a>,
    dentry: &'a Dentry<'a>,
    unlocks: bool,
    pub(crate) found: Metadata,
}

impl Visited<'_> {
    /// Opens a regular file, and describes the inode that was opened.
    pub(crate) fn open(&self, cache: &StatCache) -> Result<(Reader, Metadata, InodeRecord), Cause> {
        let (file, xattrs) = match self.open_with_xattrs() {
            Err(cause) if self.unlocks && cause.kind() == ErrorKind::PermissionDenied => {
                self.open_unlocked().ok_or(cause)??
            }
            opened => opened?,
        };
        let found = Metadata { is_mounted: self.found.is_mounted, ..file.metadata()? };
        if !found.is_file() {
            return Err(Cause::ResolveAgain);
        }
        let key = cache.key_of(&file, &found);
        let record = InodeRecord::new(&found, Attributes::new(&found, xattrs), key);
        Ok((file, found, record))
    }

    /// Returns the entry's [`InodeRecord`]. To record a regular file's contents too, use
    /// [`Self::open`] instead.
    pub(crate) fn examine(&self, cache: &StatCache) -> Result<InodeRecord, Cause> {
        let found = &self.found;
        let (xattrs, key) = if found.is_dir() && cfg!(unix) {
            let (dir, xattrs) = self.open_with_xattrs()?;
            (xattrs, cache.key_of(&dir, found))
        } else {
            (self.cx.read_xattrs(self.dentry, found.file_type)?, None)
        };
        Ok(InodeRecord::new(found, Attributes::new(found, xattrs), key))
    }

    fn open_with_xattrs(&self) -> Result<(Reader, XattrList), Cause> {
        let file = self.cx.open_reader(self.dentry.into())?;
        let xattrs = file.xattrs()?;
        Ok((file, xattrs))
    }

    /// Opens the file by temporarily adding read permission for its owner. Returns `None` if the
    /// mode cannot be changed, or if the file has other hard links, which could be outside the
    /// root.
    fn open_unlocked(&self) -> Option<Result<(Reader, XattrList), Cause>> {
        let (at, permissions) = (self.dentry.into(), self.found.permissions);
        let is_same = |found: &Metadata| found.id == self.found.id && found.nlink == 1;
        let set = |mode| self.cx.set_attr_if(at, Attribute::Permissions(mode), is_same);
        // Do not `chmod` a setuid or setgid file. `set_attr_if` always drops those bits, so the
        // original mode could not be restored.
        (permissions.safe_for(FileType::File) == permissions).then_some(())?;
        set(Permissions::from_mode(permissions.mode() | 0o400)).ok()?;
        let opened = self.open_with_xattrs();
        Some(set(permissions).and(opened))
    }

    pub(crate) fn read_link(&self) -> Result<PathBuf, Cause> {
        self.cx.read_link(self.dentry.into())
    }
}

/// Passes each entry beneath the root to `recorder`, and returns the root's identity and record.
pub(crate) fn walk<R: Recorder>(
    cx: &Context<'_>,
    scope: &WalkScope<'_>,
    recorder: &mut R,
) -> Result<(Identity, InodeRecord), TreeFailure> {
    let root = cx.root();
    let found = cx.stat((&root).into(), Follow::No)?;
    let (origin, mode) = (Identity::of(&found), open_dir(cx, scope, &root, &found));
    let top = WalkLevel { mode, place: Place::ROOT, excludes: scope.excludes.clone() };
    let mut walk = SnapshotWalk { cx, scope, recorder, top, levels: Vec::new() };
    let walked = walk.run(&Visited { cx, dentry: &root, unlocks: false, found });
    let DirMode { found, now, .. } = walk.top.mode;
    let closed = if now == found { Ok(()) } else { super::modes::set_dir_mode(cx, &root, found) };
    let record = walked?;
    closed?;
    Ok((origin, record))
}

fn open_dir(
    cx: &Context<'_>,
    scope: &WalkScope<'_>,
    dir: &Dentry<'_>,
    found: &Metadata,
) -> DirMode {
    match scope.unlocks {
        true => DirMode::open(cx, dir, found.permissions, found.permissions),
        false => DirMode::unchanged(found.permissions),
    }
}

/// A directory that has been entered and not left.
struct WalkLevel {
    mode: DirMode,
    place: Place,
    excludes: Gitignore,
}

struct SnapshotWalk<'a, R> {
    cx: &'a Context<'a>,
    scope: &'a WalkScope<'a>,
    recorder: &'a mut R,
    top: WalkLevel,
    /// The entered directories beneath the root, outermost first.
    levels: Vec<WalkLevel>,
}

impl<R: Recorder> SnapshotWalk<'_, R> {
    fn run(&mut self, root: &Visited<'_>) -> Result<InodeRecord, TreeFailure> {
        let mut listing = self.cx.read_dir(root.dentry.into())?;
        listing.set_order(R::ORDER);
        let record = self.recorder.examine_dir(root)?;
        while let Some(listed) = listing.next() {
            let listed = listed.map_err(|error| scope::failure_at(&listing, b".", error));
            if let Err(failure) = listed.and_then(|listed| self.visit(listed, &mut listing)) {
                self.unwind(&mut listing);
                return Err(failure);
            }
        }
        Ok(record)
    }

    fn level(&self) -> &WalkLevel {
        self.levels.last().unwrap_or(&self.top)
    }

    fn visit(&mut self, listed: Listed, listing: &mut Listing) -> Result<(), TreeFailure> {
        let name = match &listed {
            Listed::Left(name) => {
                self.recorder.leave();
                let closed = self.close_dir(listing, name);
                return closed.map_err(|cause| scope::failure_at(listing, name, cause));
            }
            Listed::Hidden(name) | Listed::Entry(ListedEntry { name, .. }) => name,
        };
        let Some(place) = self.scope.selection.child(self.level().place, name) else {
            return Ok(());
        };
        // The error names the directory, since the entry may be hidden and its name must then not
        // be revealed.
        self.recorder.check_room().map_err(|cause| scope::failure_at(listing, b".", cause))?;
        let why = match &listed {
            Listed::Entry(entry)
                if self.level().excludes.matches(name, entry.file_type.is_dir()) =>
            {
                Omission::Excluded
            }
            Listed::Entry(entry) => match self.record(listing, entry, place) {
                Err(cause) if scope::is_outside_authority(&cause) => Omission::Hidden,
                Err(cause) if cause.is(OsError::NoEntry) => return Ok(()),
                Err(Cause::Os(error))
                    if self.scope.omits_unreadable
                        && error.kind() == std::io::ErrorKind::PermissionDenied =>
                {
                    Omission::Unreadable
                }
                recorded => {
                    return recorded.map_err(|cause| scope::failure_at(listing, name, cause));
                }
            },
            _ => Omission::Hidden,
        };
        let found = listing.dentry(name).map(|dentry| self.cx.identify(&dentry));
        let found = found.map_err(|cause| scope::failure_at(listing, b".", cause))?;
        self.recorder.omit(name, why, found);
        Ok(())
    }

    fn record(
        &mut self,
        listing: &mut Listing,
        entry: &ListedEntry,
        place: Place,
    ) -> Result<(), Cause> {
        let (cx, dentry) = (self.cx, listing.dentry(&entry.name)?);
        scope::check_readable(&dentry, entry.file_type)?;
        let found = match entry.file_type {
            FileType::Dir => cx.stat_dir(&dentry)?,
            _ => cx.stat((&dentry).into(), Follow::No)?,
        };
        if found.is_dir() != entry.file_type.is_dir() {
            return Err(Cause::ResolveAgain);
        }
        let visited = Visited { cx, dentry: &dentry, unlocks: self.scope.unlocks, found };
        if !visited.found.is_dir() {
            // If a file is mounted here, `readdir` reports the type of the covered entry, so check
            // the policy again with the real type.
            if visited.found.file_type != entry.file_type {
                scope::check_readable(&dentry, visited.found.file_type)?;
            }
            return self.recorder.leaf(&entry.name, &visited);
        }
        let mode = open_dir(cx, self.scope, &dentry, &visited.found);
        let record = self.recorder.examine_dir(&visited);
        self.levels.push(WalkLevel {
            mode,
            place,
            excludes: self.level().excludes.enter(&entry.name),
        });
        match record.and_then(|record| listing.enter(&entry.name).map(|()| record)) {
            Ok(record) => self.recorder.enter(&entry.name, record),
            Err(cause) => self.close_dir(listing, &entry.name).and(Err(cause)),
        }
    }

    /// Restores the mode of the directory `name`, if the walk had to add permissions to it.
    fn close_dir(&mut self, listing: &mut Listing, name: &[u8]) -> Result<(), Cause> {
        match self.levels.pop().map(|level| level.mode).filter(|mode| mode.now != mode.found) {
            Some(mode) => super::modes::set_dir_mode(self.cx, &listing.dentry(name)?, mode.found),
            None => Ok(()),
        }
    }

    /// After a failure, restores the mode of each directory that the walk added permissions to.
    /// Errors are ignored, so that the original failure is the one reported.
    fn unwind(&mut self, listing: &mut Listing) {
        let outermost = self.levels.iter().position(|level| level.mode.now != level.mode.found);
        while outermost.is_some_and(|depth| depth < self.levels.len()) {
            listing.skip_rest();
            let Some(Ok(Listed::Left(name))) = listing.next() else { return };
            let _ = self.close_dir(listing, &name);
        }
    }
}
