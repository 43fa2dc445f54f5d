//! Reading the live tree into a manifest.

use std::collections::HashMap;
use std::io;

use super::format::{Entry, Kind};
use super::manifest::{KnownFiles, Manifest};
use super::store::Digest;
use super::{Progress, blob};
use crate::error::Cause;
use crate::metadata::FileId;
use crate::snapshot::{Leaf, Recorder, StatCache, StatKey, walk};
use crate::vfs::{Context, Failure, Follow, Identity, Order, path};
use crate::{ErrorKind, FileType, Metadata};

/// What a scan is given.
pub(super) struct Scan<'a> {
    /// These files are not read again, so `put` must have had their objects.
    pub(super) known: &'a KnownFiles,
    /// Stores an object, or only hashes it.
    pub(super) put: &'a mut dyn FnMut(&[u8]) -> io::Result<Digest>,
    pub(super) store_dir: FileId,
    pub(super) progress: Progress,
    /// Its error ends the scan.
    pub(super) report: &'a dyn Fn(Progress) -> io::Result<()>,
}

struct Scanner<'a> {
    scan: Scan<'a>,
    stat_cache: StatCache,
    /// The files with several names, so that each is read once.
    shared: HashMap<FileId, Kind>,
    entries: Vec<Entry>,
}

impl Scan<'_> {
    pub(super) fn run(self, cx: &Context<'_>) -> Result<Manifest, Failure> {
        let root = cx.stat((&cx.root()).into(), Follow::No)?;
        self.check_not_store(&root)?;
        let (stat_cache, shared, entries) = Default::default();
        let mut scanner = Scanner { scan: self, stat_cache, shared, entries };
        walk(cx, &mut scanner)?;
        let (origin, mode) = (Identity::of(&root), root.permissions.mode());
        Ok(Manifest { origin, mode, entries: scanner.entries })
    }

    /// Its path has been checked, but a bind mount or a move could have brought it here.
    fn check_not_store(&self, dir: &Metadata) -> Result<(), Cause> {
        match dir.id == self.store_dir {
            true => Err(Cause::new(ErrorKind::InvalidInput, "the checkpoint store is in the tree")),
            false => Ok(()),
        }
    }
}

impl Scanner<'_> {
    fn push(&mut self, entry: Entry) -> Result<(), Cause> {
        self.entries.push(entry);
        self.scan.progress.entries += 1;
        Ok((self.scan.report)(self.scan.progress)?)
    }

    /// The contents of a regular file, and the metadata that goes with them.
    fn file(&mut self, leaf: &Leaf<'_>) -> Result<(Kind, Metadata), Cause> {
        let key = StatKey::of(&leaf.found);
        if let Some(&blob) = key.and_then(|key| self.scan.known.get(&key)) {
            return Ok((Kind::file(blob, key), leaf.found.clone()));
        }
        let (file, found) = leaf.open()?;
        if let Some(kind) = self.shared.get(&found.id) {
            return Ok((kind.clone(), found));
        }
        let key = self.stat_cache.key_of(&file, &found);
        let Scan { put, progress, report, .. } = &mut self.scan;
        let blob = blob::read(&file, found.len, &mut |object| {
            progress.bytes += object.len() as u64;
            report(*progress)?;
            put(object)
        })?;
        if found.nlink > 1 {
            self.shared.insert(found.id, Kind::file(blob, key));
        }
        Ok((Kind::file(blob, key), found))
    }
}

impl Recorder for Scanner<'_> {
    // The same tree must give the same manifest.
    const ORDER: Order = Order::ByName;
    // Or one `chmod 0` by a command would stand in the way of undoing it.
    const UNLOCKS: bool = true;

    fn enter(&mut self, name: &[u8], found: &Metadata) -> Result<(), Cause> {
        self.scan.check_not_store(found)?;
        let (mode, mounted) = (found.permissions.mode(), found.is_mounted.then(|| found.id.into()));
        self.push(Entry::Dir { name: name.to_vec(), mode, mounted })
    }

    fn leave(&mut self) {
        self.entries.push(Entry::End);
    }

    fn exclude(&mut self, name: &[u8], found: Option<Identity>) {
        self.entries.push(Entry::Excluded { name: name.to_vec(), found: found.map(Into::into) });
    }

    fn leaf(&mut self, name: &[u8], leaf: &Leaf<'_>) -> Result<(), Cause> {
        let seen = |kind| (kind, leaf.found.clone());
        let (kind, found) = match leaf.found.file_type {
            FileType::File => self.file(leaf)?,
            FileType::Symlink => seen(Kind::Symlink(path::to_bytes(&leaf.read_link()?).into())),
            FileType::Fifo => seen(Kind::Fifo),
            FileType::Socket => seen(Kind::Socket),
            FileType::Device | FileType::Dir => seen(Kind::Device),
        };
        self.push(Entry::Leaf {
            name: name.to_vec(),
            mode: found.permissions.mode(),
            mounted: leaf.found.is_mounted.then(|| leaf.found.id.into()),
            shared: (found.nlink > 1).then(|| found.id.into()),
            kind,
        })
    }
}
