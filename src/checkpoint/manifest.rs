//! The list of a tree's entries: storing it, and turning it into a snapshot.

use std::collections::HashSet;
use std::io;

use super::format::v1::EntryV1;
use super::format::{self, InodeKind, Layout, ManifestEntry, Stat, StoredManifest};
use super::store::{Digest, Lookup, Packed, Writer, damaged};
use crate::Access;
use crate::FileType;
use crate::snapshot::{Builder, Omission, Snapshot};
use crate::tree::{Body, Contents};
use crate::vfs::policy::Effect;
use crate::vfs::policy::Gitignore;
use crate::vfs::{Identity, Vfs, path};

/// The mean number of entries in a part. A part ends after each name whose CRC-32 is a multiple of
/// this number. The boundaries thus depend on names and not on positions, so a change to the tree
/// alters one part, and the next checkpoint shares the other parts.
const MEAN_PART: u32 = 128;
const MAX_PART: usize = 512;

pub(super) struct Manifest {
    pub(super) origin: Identity,
    pub(super) root: Stat,
    pub(super) entries: Vec<ManifestEntry>,
}

pub(super) fn parts(store: &dyn Lookup, stored: &StoredManifest) -> io::Result<Vec<Digest>> {
    format::decode(&store.get(&stored.parts)?)
}

pub(super) fn entries(part: &Packed, layout: Layout) -> io::Result<Vec<ManifestEntry>> {
    let part = part.unpack()?;
    match layout {
        Layout::Version1 => {
            Ok(format::decode::<Vec<EntryV1>>(&part)?.into_iter().map(Into::into).collect())
        }
        Layout::Version2 => format::decode(&part),
    }
}

fn ends_part(entry: &ManifestEntry) -> bool {
    let mut crc = flate2::Crc::new();
    entry.name().inspect(|name| crc.update(name)).is_some() && crc.sum().is_multiple_of(MEAN_PART)
}

impl Manifest {
    pub(super) fn load(store: &dyn Lookup, stored: &StoredManifest) -> io::Result<Self> {
        let mut all = Vec::new();
        for part in parts(store, stored)? {
            all.extend(entries(&store.get_packed(&part)?, stored.layout)?);
        }
        Ok(Self { origin: stored.origin.into(), root: stored.root.clone(), entries: all })
    }

    pub(super) fn save(&self, store: &mut Writer<'_>) -> io::Result<StoredManifest> {
        let parts = self.entries.split_inclusive(ends_part).flat_map(|run| run.chunks(MAX_PART));
        let parts = parts.map(|part| store.put(&format::encode(part)?));
        let parts = parts.collect::<io::Result<Vec<_>>>()?;
        let (origin, root) = (self.origin.into(), self.root.clone());
        let parts = store.put(&format::encode(&parts)?)?;
        Ok(StoredManifest { layout: Layout::Version2, origin, root, parts })
    }

    /// Returns the paths of the root and of every other directory, except those too long for a
    /// system call.
    pub(super) fn dirs(&self) -> Vec<Vec<u8>> {
        let (mut dirs, mut dir) = (vec![Vec::new()], Vec::new());
        for entry in &self.entries {
            match entry {
                ManifestEntry::Dir { name, .. } => {
                    push_name(&mut dir, name);
                    dirs.extend((dir.len() < path::MAX_LEN).then(|| dir.clone()));
                }
                ManifestEntry::End => pop_name(&mut dir),
                _ => {}
            }
        }
        dirs
    }

    /// Converts the manifest to a snapshot whose files have only their lengths and hashes. Entries
    /// that `vfs` may not read or that `excludes` match are omitted, since the checkpoint may have
    /// been taken through a handle with fewer restrictions.
    pub(super) fn to_snapshot(&self, vfs: &Vfs, excludes: &Gitignore) -> io::Result<Snapshot> {
        let (mut builder, mut path, mut patterns) = (Builder::new(), Vec::new(), Vec::new());
        let mut entries = self.entries.iter();
        while let Some(entry) = entries.next() {
            let (name, stat, body) = match entry {
                ManifestEntry::End => {
                    builder.leave();
                    patterns.pop();
                    pop_name(&mut path);
                    continue;
                }
                ManifestEntry::Omitted { name, why, found } => {
                    builder.omit(name, (*why).into(), found.map(Into::into));
                    continue;
                }
                ManifestEntry::Dir { name, stat } => (name, stat, None),
                ManifestEntry::Leaf { name, stat, kind } => (name, stat, Some(body_of(kind))),
            };
            check_name(name)?;
            push_name(&mut path, name);
            let file_type = body.as_ref().map_or(FileType::Dir, Body::file_type);
            let here = patterns.last().unwrap_or(excludes);
            let omission = match may_read(vfs, &path, file_type) {
                true => here.matches(name, file_type.is_dir()).then_some(Omission::Excluded),
                false => Some(Omission::Hidden),
            };
            match (omission, body) {
                (None, None) => {
                    builder.enter(name, stat.clone().into());
                    patterns.push(here.enter(name));
                    continue;
                }
                (None, Some(body)) => {
                    builder.add(name, body, entry.blob().map(|it| it.digest), stat.clone().into());
                }
                (Some(why), body) => {
                    builder.omit(name, why, None);
                    if body.is_none() {
                        skip_dir(&mut entries);
                    }
                }
            }
            pop_name(&mut path);
        }
        Ok(builder.finish(self.origin, self.root.clone().into()))
    }
}

fn push_name(path: &mut Vec<u8>, name: &[u8]) {
    path.extend((!path.is_empty()).then_some(b'/').iter().chain(name));
}

fn pop_name(path: &mut Vec<u8>) {
    path.truncate(path.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
}

/// Rejects a stored name that is not a single path component, such as `..` or `a/b`, since such a
/// name could bypass the policy.
fn check_name(name: &[u8]) -> io::Result<()> {
    let is_reserved = |&byte| byte == b'/' || byte == 0 || (cfg!(windows) && byte == b'\\');
    match matches!(name, b"" | b"." | b"..") || name.iter().any(is_reserved) {
        true => Err(damaged("an entry has a name that no file can have")),
        false => Ok(()),
    }
}

fn skip_dir<'a>(entries: &mut impl Iterator<Item = &'a ManifestEntry>) {
    let mut depth = 1usize;
    while depth > 0 {
        match entries.next() {
            Some(ManifestEntry::Dir { .. }) => depth += 1,
            Some(ManifestEntry::End) | None => depth -= 1,
            Some(_) => {}
        }
    }
}

fn body_of(kind: &InodeKind) -> Body {
    match kind {
        InodeKind::File(blob) => {
            let mut hole = Contents::default();
            hole.set_len(blob.len);
            Body::File(hole)
        }
        InodeKind::Symlink(target) => Body::Symlink(path::to_os(target).into()),
        InodeKind::Fifo => Body::Special(FileType::Fifo),
        InodeKind::Socket => Body::Special(FileType::Socket),
        InodeKind::Device => Body::Special(FileType::Device),
    }
}

/// Every object that a checkpoint in the store needs.
pub(super) fn live_objects(store: &dyn Lookup) -> io::Result<HashSet<Digest>> {
    // `live` cannot double as the set of visited objects. A file may have the same digest as a part
    // or a list of chunks, whose own references would then never be followed.
    let (mut seen_parts, mut seen_blobs) = (HashSet::new(), HashSet::new());
    let mut live = HashSet::new();
    for (_, record) in store.records()? {
        live.extend(record.selection.iter().chain([&record.manifest.parts]));
        if let Some(ending) = &record.ending {
            live.extend(ending.claims.iter().flatten().chain([&ending.manifest.parts]));
            live.extend(parts(store, &ending.manifest)?);
        }
        let parts = parts(store, &record.manifest)?;
        for part in parts.into_iter().filter(|part| seen_parts.insert(*part)) {
            live.insert(part);
            for blob in entries(&store.get_packed(&part)?, record.manifest.layout)?
                .iter()
                .filter_map(ManifestEntry::blob)
            {
                // A checkpoint of some paths lists other files too, whose contents are not stored.
                if seen_blobs.insert(blob) && store.has(&blob.digest)? {
                    live.insert(blob.digest);
                    live.extend(blob.chunks(store)?.iter().map(|chunk| chunk.digest));
                }
            }
        }
    }
    Ok(live)
}

/// Whether the rules of `vfs` allow reading an entry at `within`, a path from the root. Nothing is
/// looked up, since the entry may be gone, or a symlink may have taken its place.
fn may_read(vfs: &Vfs, within: &[u8], file_type: FileType) -> bool {
    if !vfs.has_rules() {
        return true;
    }
    let (restrictions, rest) = vfs.restrictions_at(within);
    let mut state = restrictions.root_state().clone();
    restrictions.patterns().advance(&mut state, &rest, file_type.is_dir());
    let is_masked = matches!(state.matched(), Some((Effect::Mask, _)))
        && !matches!(file_type, FileType::Dir | FileType::Symlink);
    let allows = |access| restrictions.check(access, &state, || rest.clone()).is_ok();
    !is_masked && allows(Access::Inspect) && allows(Access::Read)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_a_path_is_refused() {
        let loads = |name: &str| {
            let root =
                Stat { mode: 0o755, mounted: None, shared: None, attributes: None, key: None };
            let entries = vec![ManifestEntry::Dir { name: name.into(), stat: root.clone() }];
            let ws = crate::Sandbox::memory();
            let origin = Identity::of(&ws.metadata(".").unwrap());
            Manifest { origin, root, entries }.to_snapshot(ws.vfs(), &Gitignore::default()).is_ok()
        };
        assert_eq!(["", ".", "..", "a/../b", "a\0"].map(loads), [false; 5]);
        assert!(loads("..."));
    }
}
