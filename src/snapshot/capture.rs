//! Taking a snapshot.

use std::io;
use std::sync::Arc;

use super::{
    Builder, InodeRecord, Omission, Recorder, Selection, Snapshot, Visited, WalkScope, walk,
};
use crate::error::Cause;
use crate::tree::{Body, Contents, NAME_COST};
use crate::vfs::{Context, Identity, ListingOrder, Reader, TreeFailure};
use crate::{ErrorKind, FileType, Operation, Result, Sandbox};

pub(super) const DEFAULT_LIMIT: u64 = 1 << 30;

impl Sandbox {
    /// Records the tree beneath the root, including its mounts, in up to 1 GiB of memory.
    ///
    /// No symlink is followed, and entries that the handle's rules forbid reading are left out. A
    /// snapshot of a tree on disk is not atomic, so take it while nothing writes to the tree.
    ///
    /// A snapshot of a whole, unrestricted [`memory`](Self::memory) sandbox takes constant time.
    ///
    /// # Errors
    /// Returns [`ErrorKind::FileTooLarge`] if the snapshot would exceed the limit. If the operating
    /// system refuses to read an entry, the snapshot fails with that entry as the error's path.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.snapshot_with_limit(DEFAULT_LIMIT)
    }

    /// Takes a [`snapshot`](Self::snapshot) that uses at most `bytes` of memory, counted as
    /// [`memory_with_limit`](Self::memory_with_limit) counts them.
    ///
    /// # Errors
    /// Returns the same errors as `snapshot`.
    pub fn snapshot_with_limit(&self, bytes: u64) -> Result<Snapshot> {
        self.vfs().run_on_tree(Operation::Snapshot, |cx| match self.memory_image() {
            Some((tree, _)) if tree.cost() > bytes => Err(too_large(bytes).into()),
            Some((tree, origin)) => {
                Ok(Snapshot { tree, origin, walked: None, stat_cache: Arc::default() })
            }
            None => Capture::run(cx, &WalkScope::new(&Selection::all()), bytes),
        })
    }
}

fn too_large(limit: u64) -> Cause {
    let why = format!("the snapshot would be larger than its limit of {limit} bytes");
    Cause::new(ErrorKind::FileTooLarge, why)
}

/// Reads the first `len` bytes of `file`, preserving holes. Returns `None` if they would take more
/// than `room` bytes of memory.
fn load(file: &Reader, len: u64, room: u64) -> io::Result<Option<Contents>> {
    let mut contents = Contents::default();
    let end = file.stream(len, |offset, data| {
        let fits = contents.write_at(offset, data, room - contents.cost()) == data.len();
        if fits { Ok(()) } else { Err(None) }
    });
    match end {
        Ok(end) => contents.set_len(end),
        Err(error) => return error.map_or(Ok(None), Err),
    }
    Ok(Some(contents))
}

/// A [`Recorder`] that copies each visited entry into an in-memory snapshot.
pub(super) struct Capture {
    builder: Builder,
    limit: u64,
}

impl Capture {
    pub(super) fn run(
        cx: &Context<'_>,
        scope: &WalkScope<'_>,
        limit: u64,
    ) -> Result<Snapshot, TreeFailure> {
        let mut capture = Self { builder: Builder::new(), limit };
        let (origin, root) = walk(cx, scope, &mut capture)?;
        Ok(capture.builder.finish(origin, root))
    }

    /// Returns how many bytes the contents of one more entry may take without exceeding the limit.
    fn room(&self) -> Result<u64, Cause> {
        self.limit.checked_sub(self.builder.cost() + NAME_COST).ok_or_else(|| too_large(self.limit))
    }
}

impl Recorder for Capture {
    const ORDER: ListingOrder = ListingOrder::Any;

    fn check_room(&self) -> Result<(), Cause> {
        self.room().map(drop)
    }

    fn examine_dir(&mut self, dir: &Visited<'_>) -> Result<InodeRecord, Cause> {
        dir.examine(&self.builder.stat_cache)
    }

    fn enter(&mut self, name: &[u8], record: InodeRecord) -> Result<(), Cause> {
        self.builder.enter(name, record);
        Ok(())
    }

    fn leave(&mut self) {
        self.builder.leave();
    }

    fn omit(&mut self, name: &[u8], why: Omission, found: Option<Identity>) {
        self.builder.omit(name, why, found);
    }

    fn leaf(&mut self, name: &[u8], leaf: &Visited<'_>) -> Result<(), Cause> {
        let (room, builder) = (self.room()?, &mut self.builder);
        let (body, record) = match leaf.found.file_type {
            FileType::File => {
                let (file, found, record) = leaf.open(&builder.stat_cache)?;
                let is_known = record.shared.is_some_and(|id| builder.has_file(id));
                let contents =
                    if is_known { Some(Default::default()) } else { load(&file, found.len, room)? };
                (contents.map(Body::File), record)
            }
            FileType::Symlink => {
                (Some(Body::Symlink(leaf.read_link()?.into())), leaf.examine(&builder.stat_cache)?)
            }
            special => (Some(Body::Special(special)), leaf.examine(&builder.stat_cache)?),
        };
        let body = body.filter(|body| body.cost() <= room).ok_or_else(|| too_large(self.limit))?;
        builder.add(name, body, None, record);
        Ok(())
    }
}
