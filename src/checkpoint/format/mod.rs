//! What version 2 of the store holds, encoded by postcard.
//!
//! Postcard writes no names, so the order of every field and variant here is part of the format.

pub(super) mod v1;

use std::fmt::Display;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Permissions;
use crate::metadata::{FileId, Timestamp};
use crate::snapshot::{Cover, InodeRecord, Omission, Place, Selection};
use crate::vfs::{Attributes, Identity, XattrList};

/// The BLAKE3 hash of an object, before compression.
pub(super) type Digest = [u8; 32];

/// One checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CheckpointRecord {
    pub(super) name: String,
    /// The path of the directory that the checkpoint was taken of.
    pub(super) root: Vec<u8>,
    /// In seconds since 1970.
    pub(super) created: u64,
    pub(super) purpose: Purpose,
    pub(super) excludes: Vec<String>,
    pub(super) entries: u64,
    pub(super) bytes: u64,
    /// The kernel's boot id. A power cut can lose a file's data and keep its ctime, so the
    /// manifest's `Stat::key` values are trusted only until the next boot.
    pub(super) boot: Option<String>,
    pub(super) manifest: StoredManifest,
    /// An object with the [`Selected`] paths, if the checkpoint holds only those.
    pub(super) selection: Option<Digest>,
    /// How the run or the undo that followed the checkpoint left the tree.
    pub(super) ending: Option<Ending>,
}

/// Why a checkpoint was taken.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Purpose {
    User,
    Run,
    Restore,
    Undo,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredManifest {
    pub(super) layout: Layout,
    pub(super) origin: Inode,
    pub(super) root: Stat,
    /// An object with the digests of the parts. Each part is an object with entries.
    pub(super) parts: Digest,
}

/// The type of the entries in a manifest's parts.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Layout {
    Version1,
    Version2,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ending {
    /// The tree at the end. The manifest has each file's hash, but the contents need not be in the
    /// store.
    pub(super) manifest: StoredManifest,
    /// Two objects with [`Selected`] paths: those that only the run changed, and those that someone
    /// else changed too. `None` if nothing tells the run's changes from others'.
    pub(super) claims: Option<[Digest; 2]>,
    /// For each git index that changed, its path and the hash of what it stages.
    pub(super) staged: Vec<(Vec<u8>, Digest)>,
    pub(super) shared_refs: Vec<MovedRef>,
}

/// A ref of a repository outside the root, with its values before and after the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct MovedRef {
    pub(super) repository: Vec<u8>,
    pub(super) name: Vec<u8>,
    pub(super) values: [Option<String>; 2],
}

/// A set of paths, as a tree of nodes with the root first. Each node has a code, and a list of its
/// children's names and node indexes. The code is 0 if the node is only an ancestor of selected
/// entries, 1 if the entry is selected, and 2 if everything beneath it is selected too.
#[derive(Serialize, Deserialize)]
pub(super) struct Selected(Vec<(u8, Vec<NameAndIndex>)>);

type NameAndIndex = (Vec<u8>, u64);
type UserAndGroup = (u32, u32);

/// One step of a depth-first walk that visits each directory's entries in name order.
#[derive(Serialize, Deserialize)]
pub(super) enum ManifestEntry {
    /// The entries that follow are in this directory, up to its `End`.
    Dir {
        name: Vec<u8>,
        stat: Stat,
    },
    End,
    Leaf {
        name: Vec<u8>,
        stat: Stat,
        kind: InodeKind,
    },
    Omitted {
        name: Vec<u8>,
        why: Omitted,
        found: Option<Inode>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stat {
    pub(super) mode: u32,
    pub(super) mounted: Option<Id>,
    /// Identifies a file that has several names.
    pub(super) shared: Option<Id>,
    /// The time of modification, the user and group, and the extended attributes.
    pub(super) attributes: Option<(Time, Option<UserAndGroup>, XattrList)>,
    /// The stat cache's key: the inode and its ctime when it was read. `None` unless any later
    /// change to the inode is certain to give it a different ctime.
    pub(super) key: Option<(Id, Time)>,
}

/// The stored form of [`Omission`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Omitted {
    Hidden,
    Excluded,
    Unreadable,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum InodeKind {
    File(Blob),
    Symlink(Vec<u8>),
    Fifo,
    Socket,
    Device,
}

/// A file's contents. If the file fits in one chunk, `digest` names that chunk. Otherwise it names
/// an object that holds a list of `Chunk`s.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Blob {
    pub(super) len: u64,
    pub(super) digest: Digest,
}

/// A part of a file, without the zeros at its end. One that is all zeros is not listed.
#[derive(Serialize, Deserialize)]
pub(super) struct Chunk {
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) digest: Digest,
}

/// A stored `FileId`: the memory volume (zero on disk), the device and the inode number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Id(u64, u64, u64);

/// Seconds since 1970, and nanoseconds.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Time(i64, u32);

/// A stored `Identity`: an inode's id and its time of creation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Inode(Id, Option<Time>);

pub(super) fn encode(value: &(impl Serialize + ?Sized)) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(damaged)
}

impl ManifestEntry {
    pub(super) fn name(&self) -> Option<&[u8]> {
        match self {
            Self::Dir { name, .. } | Self::Leaf { name, .. } | Self::Omitted { name, .. } => {
                Some(name)
            }
            Self::End => None,
        }
    }

    pub(super) fn stat(&self) -> Option<&Stat> {
        match self {
            Self::Dir { stat, .. } | Self::Leaf { stat, .. } => Some(stat),
            _ => None,
        }
    }

    /// A regular file's contents.
    pub(super) fn blob(&self) -> Option<Blob> {
        let Self::Leaf { kind: InodeKind::File(blob), .. } = self else { return None };
        Some(*blob)
    }
}

impl From<InodeRecord> for Stat {
    fn from(record: InodeRecord) -> Self {
        Self {
            mode: record.permissions.mode(),
            mounted: record.mounted.map(Into::into),
            shared: record.shared.map(Into::into),
            attributes: record.attributes.map(|it| (it.modified.into(), it.owner, it.xattrs)),
            key: record.key.map(|key| (key.id.into(), key.changed.into())),
        }
    }
}

/// The conversion drops `key`, which only a scan uses.
impl From<Stat> for InodeRecord {
    fn from(stat: Stat) -> Self {
        Self {
            permissions: Permissions::from_mode(stat.mode),
            attributes: stat.attributes.map(|(time, owner, xattrs)| Attributes {
                modified: time.into(),
                owner,
                xattrs,
            }),
            mounted: stat.mounted.map(Into::into),
            shared: stat.shared.map(Into::into),
            key: None,
        }
    }
}

impl From<Omission> for Omitted {
    fn from(why: Omission) -> Self {
        match why {
            Omission::Hidden => Self::Hidden,
            Omission::Excluded => Self::Excluded,
            Omission::Unreadable => Self::Unreadable,
        }
    }
}

impl From<Omitted> for Omission {
    fn from(why: Omitted) -> Self {
        match why {
            Omitted::Hidden => Self::Hidden,
            Omitted::Excluded => Self::Excluded,
            Omitted::Unreadable => Self::Unreadable,
        }
    }
}

const COVERS: [Cover; 3] = [Cover::Ancestor, Cover::Entry, Cover::Tree];

impl Selected {
    pub(super) fn of(selection: &Selection) -> Self {
        let places = selection.places().iter().map(|(cover, names)| {
            let code = COVERS.iter().take_while(|other| *other != cover).count() as u8;
            (code, names.iter().map(|(name, place)| (name.to_vec(), place.0 as u64)).collect())
        });
        Self(places.collect())
    }

    pub(super) fn into_selection(self) -> io::Result<Selection> {
        let malformed = || damaged("a list of paths is malformed");
        let (mut selection, mut places) = (Selection::empty(), vec![Place::ROOT; self.0.len()]);
        for (index, (code, names)) in self.0.into_iter().enumerate() {
            let dir = places[index];
            selection.widen(dir, *COVERS.get(usize::from(code)).ok_or_else(malformed)?);
            for (name, child) in names {
                *places.get_mut(child as usize).ok_or_else(malformed)? = selection.add(dir, &name);
            }
        }
        Ok(selection)
    }
}

impl From<FileId> for Id {
    fn from(id: FileId) -> Self {
        Self(id.volume as u64, id.dev, id.ino)
    }
}

impl From<Id> for FileId {
    fn from(Id(volume, dev, ino): Id) -> Self {
        Self { volume: volume as usize, dev, ino }
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.seconds, time.nanos)
    }
}

impl From<Time> for Timestamp {
    fn from(Time(seconds, nanos): Time) -> Self {
        Self { seconds, nanos }
    }
}

impl From<Identity> for Inode {
    fn from(identity: Identity) -> Self {
        Self(identity.id.into(), identity.created.map(Into::into))
    }
}

impl From<Inode> for Identity {
    fn from(Inode(id, created): Inode) -> Self {
        Self { id: id.into(), created: created.map(Into::into) }
    }
}

pub(super) fn damaged(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the checkpoint store is damaged: {why}"))
}
