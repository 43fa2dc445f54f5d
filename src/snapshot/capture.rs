//! Taking a snapshot.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Exclusions, Snapshot, StatCache, scope};
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::vfs::tree::{Body, Ino, NAME_COST, Tree};
use crate::vfs::{Context, Dentry, Entry, Failure, Follow, Identity, Listed, Listing};
use crate::{ErrorKind, FileType, Metadata, Operation, Permissions, Result, Sandbox};

const DEFAULT_LIMIT: u64 = 1 << 30;

impl Sandbox {
    /// Records the tree beneath the root, with the mounts in it, in up to 1 GiB of memory.
    ///
    /// No link is followed, and whatever the handle's rules keep it from reading is left out. On disk
    /// it is not atomic, so take it while nothing writes to the tree.
    ///
    /// Of a whole, unrestricted [`memory`](Self::memory) sandbox it takes the same time at any size.
    ///
    /// # Errors
    /// [`ErrorKind::FileTooLarge`] past the limit. An entry that the operating system will not let it
    /// read fails the snapshot, with that entry as the error's path.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.snapshot_with_limit(DEFAULT_LIMIT)
    }

    /// [`snapshot`](Self::snapshot) in up to `bytes`, counted as by
    /// [`memory_with_limit`](Self::memory_with_limit).
    ///
    /// # Errors
    /// Those of `snapshot`.
    pub fn snapshot_with_limit(&self, bytes: u64) -> Result<Snapshot> {
        self.vfs().run_on_tree(Operation::Snapshot, |cx| match cx.memory_image() {
            Some((tree, _)) if tree.cost() > bytes => Err(too_large(bytes).into()),
            Some((tree, origin)) => {
                Ok(Snapshot { tree, origin, exclusions: None, stat_cache: Arc::default() })
            }
            None => Capture::run(cx, bytes),
        })
    }
}

fn too_large(limit: u64) -> Cause {
    let why = format!("the snapshot would be larger than its limit of {limit} bytes");
    Cause::new(ErrorKind::FileTooLarge, why)
}

/// A walk that copies what it meets.
struct Capture<'a> {
    cx: &'a Context<'a>,
    tree: Tree,
    exclusions: Exclusions,
    stat_cache: StatCache,
    /// The directories that have been entered and not left, without the root.
    entered: Vec<Ino>,
    /// The files that have more than one name.
    shared: HashMap<FileId, Ino>,
    limit: u64,
    /// What the excluded names cost.
    excluded_cost: u64,
}

impl<'a> Capture<'a> {
    fn run(cx: &'a Context<'a>, limit: u64) -> Result<Snapshot, Failure> {
        let found = cx.stat((&cx.root()).into(), Follow::No)?;
        let mut listing = cx.read_dir((&cx.root()).into())?;
        let mut tree = Tree::new();
        tree.edit(Ino::ROOT, |root| root.permissions = found.permissions);
        let (exclusions, stat_cache, entered, shared) = Default::default();
        let mut capture =
            Self { cx, tree, exclusions, stat_cache, entered, shared, limit, excluded_cost: 0 };
        while let Some(listed) = listing.next() {
            capture.visit(
                listed.map_err(|error| scope::failure_at(&listing, b".", error))?,
                &mut listing,
            )?;
        }
        let Self { tree, exclusions, stat_cache, .. } = capture;
        let origin = Identity::of(&found);
        Ok(Snapshot {
            tree,
            origin,
            exclusions: Some(exclusions.into()),
            stat_cache: stat_cache.into(),
        })
    }

    fn visit(&mut self, listed: Listed, listing: &mut Listing) -> Result<(), Failure> {
        let dir = self.entered.last().copied().unwrap_or(Ino::ROOT);
        // Blamed on the directory, since the entry may be one that must not be named.
        let room = self.limit.checked_sub(self.tree.cost() + self.excluded_cost + NAME_COST);
        let room = room.ok_or_else(|| scope::failure_at(listing, b".", too_large(self.limit)));
        let excluded = match listed {
            Listed::Left(_) => {
                self.entered.pop();
                return Ok(());
            }
            Listed::Hidden(name) => room.map(|_| name)?,
            Listed::Entry(entry) => match self.record(listing, dir, &entry, room?) {
                Err(cause) if scope::is_outside_authority(&cause) => entry.name,
                Err(cause) if cause.is(OsError::NoEntry) => return Ok(()),
                recorded => {
                    let ino =
                        recorded.map_err(|cause| scope::failure_at(listing, &entry.name, cause))?;
                    self.tree.link(dir, &entry.name, ino);
                    return Ok(());
                }
            },
        };
        let found = listing.dentry(&excluded).map(|dentry| self.cx.identify(&dentry));
        let found = found.map_err(|cause| scope::failure_at(listing, b".", cause))?;
        self.exclusions.exclude(dir, &excluded, found);
        self.excluded_cost += NAME_COST;
        Ok(())
    }

    fn record(
        &mut self,
        listing: &mut Listing,
        dir: Ino,
        entry: &Entry,
        room: u64,
    ) -> Result<Ino, Cause> {
        let dentry = listing.dentry(&entry.name)?;
        scope::check_readable(&dentry, entry.file_type)?;
        let found = match entry.file_type {
            FileType::Dir => self.cx.stat_dir(&dentry)?,
            _ => self.cx.stat((&dentry).into(), Follow::No)?,
        };
        if found.is_dir() != entry.file_type.is_dir() {
            return Err(Cause::ResolveAgain);
        }
        self.exclusions.note_mount(dir, &entry.name, &found);
        if !found.is_dir() {
            // Not by the listing's type, which is that of what a mount hides.
            return self.record_leaf(&dentry, found, room);
        }
        listing.enter(&entry.name)?;
        let ino = self.tree.add(Body::empty_dir(Ino::ROOT), found.permissions);
        self.entered.push(ino);
        Ok(ino)
    }

    fn record_leaf(
        &mut self,
        dentry: &Dentry<'_>,
        seen: Metadata,
        room: u64,
    ) -> Result<Ino, Cause> {
        let (at, file_type) = (dentry.into(), seen.file_type);
        scope::check_readable(dentry, file_type)?;
        let file = file_type.is_file().then(|| self.cx.open_reader(at)).transpose()?;
        let found = file.as_ref().map_or(Ok(seen), |file| file.metadata())?;
        if found.file_type != file_type {
            return Err(Cause::ResolveAgain);
        }
        if let Some(&ino) = self.shared.get(&found.id) {
            return Ok(ino);
        }
        let key = file.as_ref().and_then(|file| self.stat_cache.key_of(file, &found));
        let body = match file {
            Some(file) => file.load(found.len, room)?.map(Body::File),
            None if file_type.is_symlink() => Some(Body::Symlink(self.cx.read_link(at)?.into())),
            None => Some(Body::Special(file_type)),
        };
        let body = body.filter(|body| body.cost() <= room).ok_or_else(|| too_large(self.limit))?;
        // macOS gives a symlink a mode, which means nothing.
        let permissions =
            if file_type.is_symlink() { Permissions::from_mode(0o777) } else { found.permissions };
        let ino = self.tree.add(body, permissions);
        self.stat_cache.keep(ino, key);
        if found.nlink > 1 {
            self.shared.insert(found.id, ino);
        }
        Ok(ino)
    }
}
