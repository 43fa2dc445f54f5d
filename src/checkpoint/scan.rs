//! Reading the live tree into a manifest.

use std::collections::HashMap;
use std::io;

use super::format::{Blob, InodeKind, ManifestEntry, Stat};
use super::known::KnownInodes;
use super::manifest::Manifest;
use super::store::Digest;
use super::{Progress, blob};
use crate::error::Cause;
use crate::metadata::FileId;
use crate::snapshot::{
    InodeRecord, Omission, Recorder, StatCache, StatKey, Visited, WalkScope, walk,
};
use crate::vfs::{Context, Identity, ListingOrder, TreeFailure, path};
use crate::{ErrorKind, FileType, Metadata};

pub(super) struct ScanInputs<'a> {
    /// The stat cache. A file found in it is not read or passed to `put`, so if `put` stores
    /// objects, the store must already have that file's objects.
    pub(super) known: &'a mut KnownInodes,
    /// Stores an object, or only hashes it.
    pub(super) put: &'a mut dyn FnMut(&[u8]) -> io::Result<Digest>,
    pub(super) store_dir: Option<FileId>,
    pub(super) progress: Progress,
    /// Reports progress. If it returns an error, the scan ends with that error.
    pub(super) report: &'a dyn Fn(Progress) -> io::Result<()>,
}

struct Scanner<'a> {
    scan: ScanInputs<'a>,
    stat_cache: StatCache,
    /// The files with several hard links that have been read, so that each is read only once.
    shared: HashMap<FileId, (InodeRecord, Blob)>,
    entries: Vec<ManifestEntry>,
}

impl ScanInputs<'_> {
    pub(super) fn run(
        self,
        cx: &Context<'_>,
        scope: &WalkScope<'_>,
    ) -> Result<Manifest, TreeFailure> {
        self.known.rewind();
        let entries = Vec::new();
        let (stat_cache, shared) = Default::default();
        let mut scanner = Scanner { scan: self, stat_cache, shared, entries };
        let (origin, root) = walk(cx, scope, &mut scanner)?;
        Ok(Manifest { origin, root: root.into(), entries: scanner.entries })
    }
}

impl Scanner<'_> {
    fn push(&mut self, entry: ManifestEntry) -> Result<(), Cause> {
        self.entries.push(entry);
        self.scan.progress.entries += 1;
        Ok((self.scan.report)(self.scan.progress)?)
    }

    /// What the previous manifest has for an inode that has not changed since.
    fn unchanged(&mut self, found: &Metadata) -> Option<(InodeRecord, Option<Blob>)> {
        let entry = self.scan.known.get(found)?;
        let attributes = InodeRecord::from(entry.stat()?.clone()).attributes?;
        Some((InodeRecord::new(found, attributes, StatKey::of(found)), entry.blob()))
    }

    fn file(&mut self, leaf: &Visited<'_>) -> Result<(InodeRecord, Blob), Cause> {
        if let Some((record, Some(blob))) = self.unchanged(&leaf.found) {
            return Ok((record, blob));
        }
        let (file, found, record) = leaf.open(&self.stat_cache)?;
        if let Some((first, blob)) = self.shared.get(&found.id) {
            return Ok((InodeRecord { mounted: record.mounted, ..first.clone() }, *blob));
        }
        let ScanInputs { put, progress, report, .. } = &mut self.scan;
        let blob = blob::read(&file, found.len, &mut |object| {
            progress.bytes += object.len() as u64;
            report(*progress)?;
            put(object)
        })?;
        self.shared.extend(record.shared.map(|id| (id, (record.clone(), blob))));
        Ok((record, blob))
    }
}

impl Recorder for Scanner<'_> {
    // The same tree must give the same manifest.
    const ORDER: ListingOrder = ListingOrder::ByName;

    fn examine_dir(&mut self, dir: &Visited<'_>) -> Result<InodeRecord, Cause> {
        // The store's path was checked when it was opened, but a bind mount or a rename could still
        // put the store inside the tree.
        if Some(dir.found.id) == self.scan.store_dir {
            return Err(Cause::new(ErrorKind::InvalidInput, "the checkpoint store is in the tree"));
        }
        match self.unchanged(&dir.found) {
            Some((record, _)) => Ok(record),
            None => dir.examine(&self.stat_cache),
        }
    }

    fn enter(&mut self, name: &[u8], record: InodeRecord) -> Result<(), Cause> {
        self.push(ManifestEntry::Dir { name: name.to_vec(), stat: record.into() })
    }

    fn leave(&mut self) {
        self.entries.push(ManifestEntry::End);
    }

    fn omit(&mut self, name: &[u8], why: Omission, found: Option<Identity>) {
        let (name, found) = (name.to_vec(), found.map(Into::into));
        self.entries.push(ManifestEntry::Omitted { name, why: why.into(), found });
    }

    fn leaf(&mut self, name: &[u8], leaf: &Visited<'_>) -> Result<(), Cause> {
        let other = |kind| Ok::<_, Cause>((leaf.examine(&self.stat_cache)?, kind));
        let (record, kind) = match leaf.found.file_type {
            FileType::File => self.file(leaf).map(|(record, blob)| (record, InodeKind::File(blob))),
            FileType::Symlink => {
                other(InodeKind::Symlink(path::to_bytes(&leaf.read_link()?).into()))
            }
            FileType::Fifo => other(InodeKind::Fifo),
            FileType::Socket => other(InodeKind::Socket),
            FileType::Device | FileType::Dir => other(InodeKind::Device),
        }?;
        self.push(ManifestEntry::Leaf { name: name.to_vec(), stat: Stat::from(record), kind })
    }
}
