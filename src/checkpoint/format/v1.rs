//! What version 1 of the store holds. It has no times, owners or extended attributes.
//!
//! A migration converts the records. The parts of their manifests stay as they are, and are
//! converted each time that they are read.

use serde::Deserialize;

use super::{Blob, Digest, Id, Inode, Layout, Omitted, Purpose, Stat, Time};

#[derive(Deserialize)]
pub(in crate::checkpoint) struct RecordV1 {
    name: String,
    root: Vec<u8>,
    created: u64,
    is_from_restore: bool,
    excludes: Vec<String>,
    origin: Inode,
    mode: u32,
    entries: u64,
    bytes: u64,
    manifest: Digest,
}

#[derive(Deserialize)]
pub(in crate::checkpoint) enum EntryV1 {
    Dir { name: Vec<u8>, mode: u32, mounted: Option<Id> },
    End,
    Leaf { name: Vec<u8>, mode: u32, mounted: Option<Id>, shared: Option<Id>, kind: KindV1 },
    Excluded { name: Vec<u8>, found: Option<Inode> },
}

#[derive(Deserialize)]
pub(in crate::checkpoint) enum KindV1 {
    File(
        Blob,
        #[expect(dead_code, reason = "the stat cache is not carried over")] Option<(Id, Time)>,
    ),
    Symlink(Vec<u8>),
    Fifo,
    Socket,
    Device,
}

fn stat(mode: u32, mounted: Option<Id>, shared: Option<Id>) -> Stat {
    Stat { mode, mounted, shared, attributes: None, key: None }
}

impl From<RecordV1> for super::CheckpointRecord {
    fn from(old: RecordV1) -> Self {
        let RecordV1 { name, root, created, excludes, origin, entries, bytes, .. } = old;
        let (layout, parts) = (Layout::Version1, old.manifest);
        Self {
            name,
            root,
            created,
            // Version 1 does not tell a run's checkpoints from the user's, so all count as the user's.
            purpose: if old.is_from_restore { Purpose::Restore } else { Purpose::User },
            excludes,
            entries,
            bytes,
            boot: None,
            manifest: super::StoredManifest {
                layout,
                origin,
                root: stat(old.mode, None, None),
                parts,
            },
            selection: None,
            ending: None,
        }
    }
}

impl From<EntryV1> for super::ManifestEntry {
    fn from(old: EntryV1) -> Self {
        match old {
            EntryV1::Dir { name, mode, mounted } => {
                Self::Dir { name, stat: stat(mode, mounted, None) }
            }
            EntryV1::End => Self::End,
            EntryV1::Leaf { name, mode, mounted, shared, kind } => {
                let kind = match kind {
                    KindV1::File(blob, _) => super::InodeKind::File(blob),
                    KindV1::Symlink(target) => super::InodeKind::Symlink(target),
                    KindV1::Fifo => super::InodeKind::Fifo,
                    KindV1::Socket => super::InodeKind::Socket,
                    KindV1::Device => super::InodeKind::Device,
                };
                Self::Leaf { name, stat: stat(mode, mounted, shared), kind }
            }
            EntryV1::Excluded { name, found } => {
                Self::Omitted { name, why: Omitted::Hidden, found }
            }
        }
    }
}
