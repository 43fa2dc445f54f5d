//! What version 1 of the store holds, encoded by postcard.
//!
//! Postcard writes no names, so the order of every field and variant here is part of the format.

use std::fmt::Display;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::metadata::{FileId, Timestamp};
use crate::snapshot::StatKey;
use crate::vfs::Identity;

/// The BLAKE3 hash of an object, before compression.
pub(super) type Digest = [u8; 32];

/// One checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) name: String,
    /// The path of the directory that it was taken of.
    pub(super) root: Vec<u8>,
    /// In seconds since 1970.
    pub(super) created: u64,
    /// Whether a restore took it, of what it was about to replace.
    pub(super) is_undo: bool,
    pub(super) excludes: Vec<String>,
    pub(super) origin: Inode,
    pub(super) mode: u32,
    pub(super) entries: u64,
    pub(super) bytes: u64,
    /// An object with the digests of the manifest's parts. Each part is an object with entries.
    pub(super) manifest: Digest,
}

/// One step of a walk in the order of names.
#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    /// The entries that follow are in this directory, up to its `End`.
    Dir {
        name: Vec<u8>,
        mode: u32,
        mounted: Option<Id>,
    },
    End,
    /// `shared` identifies a file that has several names.
    Leaf {
        name: Vec<u8>,
        mode: u32,
        mounted: Option<Id>,
        shared: Option<Id>,
        kind: Kind,
    },
    /// The handle could not read it.
    Excluded {
        name: Vec<u8>,
        found: Option<Inode>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Kind {
    /// With the state on disk in which it had these contents, if that can be trusted.
    File(Blob, Option<(Id, Time)>),
    Symlink(Vec<u8>),
    Fifo,
    Socket,
    Device,
}

/// A file's contents. Up to the size of a chunk, the object is that chunk; past it, a list of them.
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

/// The volume in memory or zero, the device and the inode number.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Id(u64, u64, u64);

/// Seconds since 1970, and nanoseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Time(i64, u32);

/// With its time of creation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Inode(Id, Option<Time>);

pub(super) fn encode(value: &(impl Serialize + ?Sized)) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(damaged)
}

impl Entry {
    pub(super) fn name(&self) -> Option<&[u8]> {
        match self {
            Self::Dir { name, .. } | Self::Leaf { name, .. } | Self::Excluded { name, .. } => {
                Some(name)
            }
            Self::End => None,
        }
    }

    /// A regular file's contents, and its key in the stat cache.
    pub(super) fn file(&self) -> Option<(Blob, Option<StatKey>)> {
        let Self::Leaf { kind: Kind::File(blob, stat), .. } = self else { return None };
        Some((*blob, stat.map(|(id, changed)| StatKey(id.into(), changed.into()))))
    }
}

impl Kind {
    pub(super) fn file(blob: Blob, key: Option<StatKey>) -> Self {
        Self::File(blob, key.map(|StatKey(id, changed)| (id.into(), changed.into())))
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
