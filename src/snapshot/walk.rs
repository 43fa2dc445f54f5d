//! The walk that records a tree, for a snapshot or a checkpoint.

use std::path::PathBuf;

use super::modes::DirMode;
use super::scope;
use crate::error::{Cause, OsError};
use crate::vfs::{
    Attribute, Context, Dentry, Entry, Failure, Follow, Identity, Listed, Listing, Order, Reader,
};
use crate::{ErrorKind, FileType, Metadata, Permissions};

/// Is told of each entry that the walk meets, a directory before what it holds.
pub(crate) trait Recorder {
    const ORDER: Order;

    /// Whether an entry whose mode shuts its owner out is opened up for as long as it is read.
    const UNLOCKS: bool;

    /// Called before each entry, to stop the walk.
    fn check_room(&self) -> Result<(), Cause> {
        Ok(())
    }

    fn enter(&mut self, name: &[u8], found: &Metadata) -> Result<(), Cause>;

    fn leave(&mut self);

    /// For an entry that the handle may not read.
    fn exclude(&mut self, name: &[u8], found: Option<Identity>);

    /// After a refusal the entry is excluded, so nothing of it may have been kept by then.
    fn leaf(&mut self, name: &[u8], leaf: &Leaf<'_>) -> Result<(), Cause>;
}

/// An entry that is not a directory, and that the handle may read.
pub(crate) struct Leaf<'a> {
    cx: &'a Context<'a>,
    dentry: &'a Dentry<'a>,
    unlocks: bool,
    pub(crate) found: Metadata,
}

impl Leaf<'_> {
    /// Opens a regular file, and gives the metadata of what was opened.
    pub(crate) fn open(&self) -> Result<(Reader, Metadata), Cause> {
        let file = match self.cx.open_reader(self.dentry.into()) {
            Err(cause) if self.unlocks && cause.kind() == ErrorKind::PermissionDenied => {
                self.open_unlocked().ok_or(cause)??
            }
            file => file?,
        };
        match file.metadata()? {
            found if found.is_file() => Ok((file, found)),
            _ => Err(Cause::ResolveAgain),
        }
    }

    /// `None` if the mode cannot be changed, or if that could show under a name outside the root.
    fn open_unlocked(&self) -> Option<Result<Reader, Cause>> {
        let (at, permissions) = (self.dentry.into(), self.found.permissions);
        let is_same = |found: &Metadata| found.id == self.found.id && found.nlink == 1;
        let set = |mode| self.cx.set_attr_if(at, Attribute::Permissions(mode), is_same);
        // Setuid and setgid could not be put back.
        (permissions.safe_for(FileType::File) == permissions).then_some(())?;
        set(Permissions::from_mode(permissions.mode() | 0o400)).ok()?;
        let file = self.cx.open_reader(at);
        Some(set(permissions).and(file))
    }

    pub(crate) fn read_link(&self) -> Result<PathBuf, Cause> {
        self.cx.read_link(self.dentry.into())
    }
}

/// Shows `recorder` all that is beneath the root.
pub(crate) fn walk<R: Recorder>(cx: &Context<'_>, recorder: &mut R) -> Result<(), Failure> {
    let root = cx.root();
    let found = R::UNLOCKS.then(|| cx.stat((&root).into(), Follow::No)).transpose()?;
    let mode = found.map(|found| DirMode::open(cx, &root, found.permissions, found.permissions));
    let walked = walk_open_root(cx, recorder);
    let opened = mode.filter(|mode| mode.now != mode.found);
    let closed = opened.map_or(Ok(()), |mode| super::modes::set_dir_mode(cx, &root, mode.found));
    walked.and(closed.map_err(Failure::from))
}

fn walk_open_root<R: Recorder>(cx: &Context<'_>, recorder: &mut R) -> Result<(), Failure> {
    let mut listing = cx.read_dir((&cx.root()).into())?;
    listing.set_order(R::ORDER);
    let mut walk = Walk { cx, recorder, modes: Vec::new() };
    while let Some(listed) = listing.next() {
        let listed = listed.map_err(|error| scope::failure_at(&listing, b".", error));
        if let Err(failure) = listed.and_then(|listed| walk.visit(listed, &mut listing)) {
            walk.unwind(&mut listing);
            return Err(failure);
        }
    }
    Ok(())
}

struct Walk<'a, R> {
    cx: &'a Context<'a>,
    recorder: &'a mut R,
    /// Of the directories that have been entered and not left.
    modes: Vec<DirMode>,
}

impl<R: Recorder> Walk<'_, R> {
    fn visit(&mut self, listed: Listed, listing: &mut Listing) -> Result<(), Failure> {
        // Blamed on the directory, since the entry may be one that must not be named.
        let room = self.recorder.check_room();
        let room = room.map_err(|cause| scope::failure_at(listing, b".", cause));
        let excluded = match listed {
            Listed::Left(name) => {
                self.recorder.leave();
                let closed = self.close_dir(listing, &name);
                return closed.map_err(|cause| scope::failure_at(listing, &name, cause));
            }
            Listed::Hidden(name) => room.map(|()| name)?,
            Listed::Entry(entry) => match room.map(|()| self.record(listing, &entry))? {
                Err(cause) if scope::is_outside_authority(&cause) => entry.name,
                Err(cause) if cause.is(OsError::NoEntry) => return Ok(()),
                recorded => {
                    return recorded
                        .map_err(|cause| scope::failure_at(listing, &entry.name, cause));
                }
            },
        };
        let found = listing.dentry(&excluded).map(|dentry| self.cx.identify(&dentry));
        let found = found.map_err(|cause| scope::failure_at(listing, b".", cause))?;
        self.recorder.exclude(&excluded, found);
        Ok(())
    }

    fn record(&mut self, listing: &mut Listing, entry: &Entry) -> Result<(), Cause> {
        let (cx, dentry) = (self.cx, listing.dentry(&entry.name)?);
        scope::check_readable(&dentry, entry.file_type)?;
        let found = match entry.file_type {
            FileType::Dir => cx.stat_dir(&dentry)?,
            _ => cx.stat((&dentry).into(), Follow::No)?,
        };
        if found.is_dir() != entry.file_type.is_dir() {
            return Err(Cause::ResolveAgain);
        }
        if !found.is_dir() {
            // The listing's type is that of what a mount hides.
            if found.file_type != entry.file_type {
                scope::check_readable(&dentry, found.file_type)?;
            }
            let leaf = Leaf { cx, dentry: &dentry, unlocks: R::UNLOCKS, found };
            return self.recorder.leaf(&entry.name, &leaf);
        }
        let mode = match found.permissions {
            permissions if R::UNLOCKS => DirMode::open(cx, &dentry, permissions, permissions),
            found => DirMode { found, wanted: found, now: found },
        };
        self.modes.push(mode);
        if let Err(cause) = listing.enter(&entry.name) {
            return self.close_dir(listing, &entry.name).and(Err(cause));
        }
        self.recorder.enter(&entry.name, &found)
    }

    /// Gives the directory `name` its mode back, if it had to be opened up.
    fn close_dir(&mut self, listing: &mut Listing, name: &[u8]) -> Result<(), Cause> {
        match self.modes.pop().filter(|mode| mode.now != mode.found) {
            Some(mode) => super::modes::set_dir_mode(self.cx, &listing.dentry(name)?, mode.found),
            None => Ok(()),
        }
    }

    /// Leaves each directory that was opened up, after a failure that says more than one here would.
    fn unwind(&mut self, listing: &mut Listing) {
        let outermost = self.modes.iter().position(|mode| mode.now != mode.found);
        while outermost.is_some_and(|depth| depth < self.modes.len()) {
            listing.skip_rest();
            let Some(Ok(Listed::Left(name))) = listing.next() else { return };
            let _ = self.close_dir(listing, &name);
        }
    }
}
