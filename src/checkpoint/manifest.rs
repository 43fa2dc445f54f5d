//! The list of a tree's entries: storing it, and turning it into a snapshot.

use std::collections::{HashMap, HashSet};
use std::io;

use super::format::{self, Blob, Entry, Kind, Record};
use super::store::{Digest, Lookup, Writer, damaged};
use crate::snapshot::{Builder, Diff, Snapshot, StatKey};
use crate::vfs::tree::{Body, Contents, Ino};
use crate::vfs::{Identity, Vfs, path};
use crate::{FileType, Permissions};

/// A part ends after one name in this many, chosen by its hash. So a change to the tree changes one
/// part, and the next checkpoint shares the others.
const MEAN_PART: u32 = 128;
const MAX_PART: usize = 512;

pub(super) struct Manifest {
    pub(super) origin: Identity,
    /// The root's.
    pub(super) mode: u32,
    pub(super) entries: Vec<Entry>,
}

/// The contents that files on disk are known to have.
pub(super) type KnownFiles = HashMap<StatKey, Blob>;

/// A snapshot whose files have only their lengths, and the contents that they stand for.
pub(super) struct Outline {
    pub(super) snapshot: Snapshot,
    pub(super) blobs: HashMap<Ino, Blob>,
}

fn parts(store: &dyn Lookup, record: &Record) -> io::Result<Vec<Digest>> {
    format::decode(&store.get(&record.manifest)?)
}

fn entries(store: &dyn Lookup, part: &Digest) -> io::Result<Vec<Entry>> {
    format::decode(&store.get(part)?)
}

fn ends_part(entry: &Entry) -> bool {
    let mut crc = flate2::Crc::new();
    entry.name().inspect(|name| crc.update(name)).is_some() && crc.sum().is_multiple_of(MEAN_PART)
}

impl Manifest {
    pub(super) fn load(store: &dyn Lookup, record: &Record) -> io::Result<Self> {
        let mut all = Vec::new();
        for part in parts(store, record)? {
            all.extend(entries(store, &part)?);
        }
        Ok(Self { origin: record.origin.into(), mode: record.mode, entries: all })
    }

    pub(super) fn save(&self, store: &mut Writer<'_>) -> io::Result<Digest> {
        let parts = self.entries.split_inclusive(ends_part).flat_map(|run| run.chunks(MAX_PART));
        let parts = parts.map(|part| store.put(&format::encode(part)?));
        let parts = parts.collect::<io::Result<Vec<_>>>()?;
        store.put(&format::encode(&parts)?)
    }

    pub(super) fn known_files(&self) -> KnownFiles {
        let mut known = KnownFiles::with_capacity(self.entries.len());
        let files = self.entries.iter().filter_map(Entry::file);
        known.extend(files.filter_map(|(blob, key)| Some((key?, blob))));
        known
    }

    /// Leaves out what `vfs` may not read: the handle that took the checkpoint may have been wider.
    pub(super) fn into_outline(self, vfs: &Vfs) -> io::Result<Outline> {
        let mut builder = Builder::new(Permissions::from_mode(self.mode));
        let (mut blobs, mut dir) = (HashMap::new(), Vec::new());
        let mut entries = self.entries.into_iter();
        while let Some(entry) = entries.next() {
            let parent_len = dir.len();
            if let Some(name) = entry.name() {
                check_name(name)?;
                dir.extend((parent_len > 0).then_some(b'/').iter().chain(name));
            }
            let file = entry.file();
            match entry {
                Entry::End => {
                    builder.leave();
                    dir.truncate(dir.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
                }
                Entry::Excluded { name, found } => builder.exclude(&name, found.map(Into::into)),
                Entry::Dir { name, .. } if !vfs.may_read_recorded(&dir, FileType::Dir) => {
                    builder.exclude(&name, None);
                    skip_dir(&mut entries);
                }
                Entry::Dir { name, mode, mounted } => {
                    builder.note_mount(&name, mounted.map(Into::into));
                    builder.enter(&name, Permissions::from_mode(mode));
                    continue;
                }
                Entry::Leaf { name, mode, mounted, shared, kind } => {
                    let (body, shared) = (body_of(kind), shared.map(Into::into));
                    builder.note_mount(&name, mounted.map(Into::into));
                    if !vfs.may_read_recorded(&dir, body.file_type()) {
                        builder.exclude(&name, None);
                    } else if !shared.is_some_and(|id| builder.link(&name, id)) {
                        let ino = builder.add(&name, body, Permissions::from_mode(mode), shared);
                        blobs.extend(file.map(|(blob, _)| (ino, blob)));
                        builder.stat_cache.keep(ino, file.and_then(|(_, key)| key));
                    }
                }
            }
            dir.truncate(parent_len);
        }
        Ok(Outline { snapshot: builder.finish(self.origin), blobs })
    }
}

/// A name with a slash or dots would lead past the policy.
fn check_name(name: &[u8]) -> io::Result<()> {
    let is_reserved = |&byte| byte == b'/' || byte == 0 || (cfg!(windows) && byte == b'\\');
    match matches!(name, b"" | b"." | b"..") || name.iter().any(is_reserved) {
        true => Err(damaged("an entry has a name that no file can have")),
        false => Ok(()),
    }
}

fn skip_dir(entries: &mut impl Iterator<Item = Entry>) {
    let mut depth = 1usize;
    while depth > 0 {
        match entries.next() {
            Some(Entry::Dir { .. }) => depth += 1,
            Some(Entry::End) | None => depth -= 1,
            Some(_) => {}
        }
    }
}

fn body_of(kind: Kind) -> Body {
    match kind {
        Kind::File(blob, _) => {
            let mut hole = Contents::default();
            hole.set_len(blob.len);
            Body::File(hole)
        }
        Kind::Symlink(target) => Body::Symlink(path::to_os(&target).into()),
        Kind::Fifo => Body::Special(FileType::Fifo),
        Kind::Socket => Body::Special(FileType::Socket),
        Kind::Device => Body::Special(FileType::Device),
    }
}

impl Outline {
    pub(super) fn diff(&self, later: &Self) -> Diff {
        let is_same =
            |[old, new]: [Ino; 2], _: [&Contents; 2]| self.blob(Some(old)) == later.blob(Some(new));
        self.snapshot.diff_by(&later.snapshot, &is_same)
    }

    /// `None` for what is not a regular file.
    pub(super) fn blob(&self, ino: Option<Ino>) -> Option<Blob> {
        self.blobs.get(&ino?).copied()
    }
}

/// Every object that a checkpoint in the store needs.
pub(super) fn live_objects(store: &dyn Lookup) -> io::Result<HashSet<Digest>> {
    // Kept apart from `live`, since a file may have the same bytes as a part or a list of chunks.
    let (mut seen_parts, mut seen_blobs) = (HashSet::new(), HashSet::new());
    let mut live = HashSet::new();
    for (_, record) in store.records()? {
        live.insert(record.manifest);
        for part in parts(store, &record)?.into_iter().filter(|part| seen_parts.insert(*part)) {
            live.insert(part);
            for (blob, _) in entries(store, &part)?.iter().filter_map(Entry::file) {
                if seen_blobs.insert(blob) {
                    live.insert(blob.digest);
                    live.extend(blob.chunks(store)?.iter().map(|chunk| chunk.digest));
                }
            }
        }
    }
    Ok(live)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_a_path_is_refused() {
        let loads = |name: &str| {
            let entries = vec![Entry::Dir { name: name.into(), mode: 0o755, mounted: None }];
            let ws = crate::Sandbox::memory();
            let origin = Identity::of(&ws.metadata(".").unwrap());
            Manifest { origin, mode: 0o755, entries }.into_outline(ws.vfs()).is_ok()
        };
        assert_eq!(["", ".", "..", "a/../b", "a\0"].map(loads), [false; 5]);
        assert!(loads("..."));
    }
}
