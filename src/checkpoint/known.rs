//! The stat cache of a scan: what the last checkpoint recorded of each inode.

use std::io;
use std::sync::mpsc::{Receiver, channel};

use super::format::{Id, ManifestEntry, StoredManifest};
use super::manifest::{entries, parts};
use super::store::Lookup;
use crate::Metadata;

/// How many entries from `next` onwards are searched before `by_inode` is used. The window lets the
/// search skip removed entries and `ManifestEntry::End` markers.
const WINDOW: usize = 8;

#[derive(Default)]
pub(super) struct KnownInodes {
    entries: Vec<ManifestEntry>,
    /// The rest of the entries. A thread decodes them while the scan waits for the filesystem.
    incoming: Option<Receiver<Vec<ManifestEntry>>>,
    /// The index after the last match. The manifest and the scan are both in name order, so the
    /// next entry that the scan asks for is nearly always at this index.
    next: usize,
    /// The indexes of the entries that have a key, sorted by inode. It is made on first use.
    by_inode: Option<Vec<(Id, usize)>>,
}

fn inode_of(entry: &ManifestEntry) -> Option<Id> {
    Some(entry.stat()?.key?.0)
}

impl KnownInodes {
    pub(super) fn load(store: &dyn Lookup, manifest: &StoredManifest) -> io::Result<Self> {
        let packed = parts(store, manifest)?.into_iter().map(|part| store.get_packed(&part));
        let (packed, layout) = (packed.collect::<io::Result<Vec<_>>>()?, manifest.layout);
        let (sender, incoming) = channel();
        // Errors are ignored. If the thread cannot start or a part is damaged, the scan only has to
        // read more files.
        let _ = std::thread::Builder::new().name("manifest".into()).spawn(move || {
            let decoded = packed.into_iter().flat_map(|part| entries(&part, layout));
            decoded.map(|part| sender.send(part)).all(|sent| sent.is_ok())
        });
        Ok(Self { incoming: Some(incoming), ..Self::default() })
    }

    /// Moves back to the first entry, before a new scan.
    pub(super) fn rewind(&mut self) {
        self.next = 0;
    }

    /// The entry of `found`, if the inode has not changed since.
    pub(super) fn get(&mut self, found: &Metadata) -> Option<&ManifestEntry> {
        let index = self.find(found)?;
        self.next = index + 1;
        let entry = &self.entries[index];
        let is_unchanged = entry.stat()?.key?.1 == found.changed?.into()
            && entry.stat()?.attributes.as_ref()?.0 == found.modified.into()
            && entry.blob().map(|blob| blob.len) == found.is_file().then_some(found.len);
        is_unchanged.then_some(entry)
    }

    fn find(&mut self, found: &Metadata) -> Option<usize> {
        let id = Id::from(found.id);
        self.receive(self.next + WINDOW);
        let mut near = self.entries.iter().enumerate().skip(self.next).take(WINDOW);
        if let Some((index, _)) = near.find(|(_, entry)| inode_of(entry) == Some(id)) {
            return Some(index);
        } else if found.is_dir() {
            // Examining a directory costs less than waiting for all the entries.
            return None;
        }
        self.receive(usize::MAX);
        let sorted = self.by_inode.get_or_insert_with(|| {
            let all = self.entries.iter().enumerate();
            let mut sorted = Vec::from_iter(all.filter_map(|(at, it)| Some((inode_of(it)?, at))));
            sorted.sort();
            sorted
        });
        Some(sorted[sorted.binary_search_by_key(&id, |(id, _)| *id).ok()?].1)
    }

    /// Waits until there are `count` entries, or there are no more.
    fn receive(&mut self, count: usize) {
        while self.entries.len() < count
            && let Some(part) = self.incoming.as_ref().and_then(|incoming| incoming.recv().ok())
        {
            self.entries.extend(part);
        }
    }
}
