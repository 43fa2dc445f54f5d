//! Taking a snapshot.

use std::collections::HashMap;
use std::sync::Arc;

use super::scope::{self, Failure};
use super::stamps::Stamps;
use super::{Identity, Notes, Snapshot, data};
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::sandbox::Intent;
use crate::vfs::backend::memory::{Body, Ino, NAME_COST, Tree};
use crate::vfs::backend::{Entry, Open};
use crate::vfs::resolve::{Descent, Place, View, Visit};
use crate::{ErrorKind, FileType, Metadata, Operation, Permissions, Result, Sandbox};

const DEFAULT_LIMIT: u64 = 1 << 30;

impl Sandbox {
    /// Records the tree beneath the root, with the mounts in it, in up to 1 GiB of memory.
    ///
    /// No link is followed, and whatever the handle's rules keep it from reading is left out. An
    /// entry that the operating system will not let it read fails the snapshot, with that entry as
    /// the error's path. On disk it is not atomic, so take it while nothing writes to the tree.
    ///
    /// Of a whole, unrestricted [`memory`](Self::memory) sandbox it takes the same time at any size.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.snapshot_with_limit(DEFAULT_LIMIT)
    }

    /// [`snapshot`](Self::snapshot) that fails with [`ErrorKind::FileTooLarge`] past `bytes`,
    /// counted as by [`memory_with_limit`](Self::memory_with_limit).
    pub fn snapshot_with_limit(&self, bytes: u64) -> Result<Snapshot> {
        self.perform_on_tree(Operation::Snapshot, Intent::Hold, || {
            let root = Place::root_of(&self.view().root);
            scope::judge_reading(&root, FileType::Dir)?;
            if let Some(dir) = self.unrestricted_memory()
                && let Some(tree) = dir.image()
            {
                if tree.cost() > bytes {
                    return Err(too_large(bytes).into());
                }
                return Ok(Snapshot {
                    tree,
                    origin: Identity::in_memory(dir.id()),
                    notes: None,
                    stamps: Arc::default(),
                });
            }
            Capture::run(self.view(), &root, bytes)
        })
    }
}

fn too_large(limit: u64) -> Cause {
    let why = format!("the snapshot would be larger than its limit of {limit} bytes");
    Cause::new(ErrorKind::FileTooLarge, why)
}

/// A walk that copies what it meets.
struct Capture<'a> {
    view: &'a View,
    tree: Tree,
    notes: Notes,
    stamps: Stamps,
    /// The directories that have been entered and not left, without the root.
    entered: Vec<Ino>,
    /// The files that have more than one name.
    shared: HashMap<FileId, Ino>,
    limit: u64,
    /// What the withheld names cost.
    withheld_cost: u64,
}

impl<'a> Capture<'a> {
    fn run(view: &'a View, root: &Place<'_>, limit: u64) -> Result<Snapshot, Failure> {
        let found = root.dir.metadata(b".")?;
        let mut tree = Tree::new();
        tree.edit(Ino::ROOT, |root| root.permissions = found.permissions);
        let (notes, stamps, entered, shared) = Default::default();
        let mut capture =
            Self { view, tree, notes, stamps, entered, shared, limit, withheld_cost: 0 };
        let mut descent = Descent::new(view, root)?;
        while let Some(visit) = descent.next() {
            match visit.map_err(|error| Failure::at(&descent, b".", error))? {
                Visit::Left(_) => _ = capture.entered.pop(),
                Visit::Entry(entry) => {
                    // Blamed on the directory, since the entry may be one that must not be named.
                    let spent = capture.tree.cost() + capture.withheld_cost + NAME_COST;
                    let full = || Failure::at(&descent, b".", too_large(limit));
                    let room = limit.checked_sub(spent).ok_or_else(full)?;
                    let visited = capture.visit(&mut descent, &entry, room);
                    visited.map_err(|cause| Failure::at(&descent, &entry.name, cause))?;
                }
            }
        }
        let Self { tree, notes, stamps, .. } = capture;
        let origin = Identity::of(&found);
        Ok(Snapshot { tree, origin, notes: Some(notes.into()), stamps: stamps.into() })
    }

    fn visit(&mut self, descent: &mut Descent, entry: &Entry, room: u64) -> Result<(), Cause> {
        let dir = self.entered.last().copied().unwrap_or(Ino::ROOT);
        match self.record(descent, dir, entry, room) {
            Ok(ino) => self.tree.link(dir, &entry.name, ino),
            Err(cause) if cause.is(OsError::NoEntry) => {}
            Err(cause) if scope::is_out_of_reach(&cause) => {
                let place = descent.place(self.view, &entry.name)?;
                let found = place.dir.metadata(&place.name).ok();
                self.notes.withhold(dir, &entry.name, found.as_ref());
                self.withheld_cost += NAME_COST;
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    fn record(
        &mut self,
        descent: &mut Descent,
        dir: Ino,
        entry: &Entry,
        room: u64,
    ) -> Result<Ino, Cause> {
        let place = descent.place(self.view, &entry.name)?;
        scope::judge_reading(&place, entry.file_type)?;
        let found = match entry.file_type {
            FileType::Dir => scope::examine_dir(&place)?,
            _ => place.dir.metadata(&place.name)?,
        };
        if found.is_dir() != entry.file_type.is_dir() {
            return Err(scope::changed_meanwhile());
        }
        self.notes.note_mount(dir, &entry.name, &found);
        if !found.is_dir() {
            // Not by the listing's type, which is that of what a mount hides.
            return self.record_leaf(&place, found, room);
        }
        descent.enter(self.view, &entry.name)?;
        let ino = self.tree.add(Body::empty_dir(Ino::ROOT), found.permissions);
        self.entered.push(ino);
        Ok(ino)
    }

    fn record_leaf(&mut self, place: &Place<'_>, seen: Metadata, room: u64) -> Result<Ino, Cause> {
        let (dir, name, file_type) = (&place.dir, &*place.name, seen.file_type);
        let file = file_type.is_file().then(|| dir.open_file(name, Open::READ)).transpose()?;
        let found = file.as_ref().map_or(Ok(seen), |file| file.metadata())?;
        if found.file_type != file_type {
            return Err(scope::changed_meanwhile());
        }
        if let Some(&ino) = self.shared.get(&found.id) {
            return Ok(ino);
        }
        let stamp = file.as_ref().and_then(|file| self.stamps.take(&**file, &found));
        let body = match file {
            Some(file) => data::load(&*file, found.len, room)?.map(Body::File),
            None if file_type.is_symlink() => Some(Body::Symlink(dir.read_link(name)?.into())),
            None => Some(Body::Special(file_type)),
        };
        let body = body.filter(|body| body.cost() <= room).ok_or_else(|| too_large(self.limit))?;
        // macOS gives a symlink a mode, which means nothing.
        let permissions =
            if file_type.is_symlink() { Permissions::from_mode(0o777) } else { found.permissions };
        let ino = self.tree.add(body, permissions);
        self.stamps.keep(ino, stamp);
        if found.nlink > 1 {
            self.shared.insert(found.id, ino);
        }
        Ok(ino)
    }
}
