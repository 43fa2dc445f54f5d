//! Taking a snapshot.

use std::sync::Arc;

use super::{Builder, Leaf, Recorder, Snapshot, walk};
use crate::error::Cause;
use crate::vfs::tree::{Body, NAME_COST};
use crate::vfs::{Context, Failure, Follow, Identity, Order};
use crate::{ErrorKind, FileType, Metadata, Operation, Result, Sandbox};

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

/// Copies what a walk meets into memory.
struct Capture {
    builder: Builder,
    limit: u64,
}

impl Capture {
    fn run(cx: &Context<'_>, limit: u64) -> Result<Snapshot, Failure> {
        let found = cx.stat((&cx.root()).into(), Follow::No)?;
        let mut capture = Self { builder: Builder::new(found.permissions), limit };
        walk(cx, &mut capture)?;
        Ok(capture.builder.finish(Identity::of(&found)))
    }

    /// What is left for the contents of one more entry.
    fn room(&self) -> Result<u64, Cause> {
        self.limit.checked_sub(self.builder.cost() + NAME_COST).ok_or_else(|| too_large(self.limit))
    }
}

impl Recorder for Capture {
    const ORDER: Order = Order::Any;
    const UNLOCKS: bool = false;

    fn check_room(&self) -> Result<(), Cause> {
        self.room().map(drop)
    }

    fn enter(&mut self, name: &[u8], found: &Metadata) -> Result<(), Cause> {
        self.builder.note_mount(name, found.is_mounted.then_some(found.id));
        self.builder.enter(name, found.permissions);
        Ok(())
    }

    fn leave(&mut self) {
        self.builder.leave();
    }

    fn exclude(&mut self, name: &[u8], found: Option<Identity>) {
        self.builder.exclude(name, found);
    }

    fn leaf(&mut self, name: &[u8], leaf: &Leaf<'_>) -> Result<(), Cause> {
        let (room, builder) = (self.room()?, &mut self.builder);
        builder.note_mount(name, leaf.found.is_mounted.then_some(leaf.found.id));
        let (file, found) = match leaf.found.file_type {
            FileType::File => leaf.open().map(|(file, found)| (Some(file), found))?,
            _ => (None, leaf.found.clone()),
        };
        if builder.link(name, found.id) {
            return Ok(());
        }
        let key = file.as_ref().and_then(|file| builder.stat_cache.key_of(file, &found));
        let body = match file {
            Some(file) => file.load(found.len, room)?.map(Body::File),
            None if found.is_symlink() => Some(Body::Symlink(leaf.read_link()?.into())),
            None => Some(Body::Special(found.file_type)),
        };
        let body = body.filter(|body| body.cost() <= room).ok_or_else(|| too_large(self.limit))?;
        let ino = builder.add(name, body, found.permissions, (found.nlink > 1).then_some(found.id));
        builder.stat_cache.keep(ino, key);
        Ok(())
    }
}
