//! What a walk met that a tree cannot express. A restore needs it to tell what it must spare.

use std::collections::{HashMap, HashSet};

use crate::Metadata;
use crate::error::{Cause, OsError};
use crate::metadata::{FileId, Timestamp};
use crate::vfs::backend::memory::{Ino, Name};

/// A file, as told from a later one that reuses its number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    pub(super) id: FileId,
    /// Only on disk, where a freed number is soon used again.
    born: Option<Timestamp>,
}

impl Identity {
    pub(super) fn of(found: &Metadata) -> Self {
        Self { id: found.id, born: found.created.filter(|_| found.id.volume == 0) }
    }

    pub(super) fn in_memory(id: FileId) -> Self {
        Self { id, born: None }
    }
}

#[derive(Default)]
pub(super) struct Notes {
    /// By directory, the names that the handle could not read. They are kept so that a restore
    /// through a wider handle does not take them for newcomers and remove them.
    withheld: HashMap<Ino, HashSet<Name>>,
    /// What had those names, since it may be moved.
    withheld_files: HashSet<Identity>,
    /// By directory and name, what the sandbox or the host had mounted.
    mounts: HashMap<Ino, HashMap<Name, FileId>>,
}

impl Notes {
    pub(super) fn withhold(&mut self, dir: Ino, name: &[u8], found: Option<&Metadata>) {
        self.withheld.entry(dir).or_default().insert(name.into());
        self.withheld_files.extend(found.map(Identity::of));
    }

    pub(super) fn withholds_name(&self, dir: Ino, name: &[u8]) -> bool {
        self.withheld.get(&dir).is_some_and(|names| names.contains(name))
    }

    pub(super) fn withholds_file(&self, found: impl FnOnce() -> Option<Metadata>) -> bool {
        !self.withheld_files.is_empty()
            && found().is_some_and(|found| self.withheld_files.contains(&Identity::of(&found)))
    }

    pub(super) fn note_mount(&mut self, dir: Ino, name: &[u8], found: &Metadata) {
        if found.is_mounted {
            self.mounts.entry(dir).or_default().insert(name.into(), found.id);
        }
    }

    pub(super) fn mount_at(&self, dir: Ino, name: &[u8]) -> Option<FileId> {
        self.mounts.get(&dir)?.get(name).copied()
    }
}

/// What has to be mounted at a name for the snapshot's entry to belong there.
#[derive(Clone, Copy)]
pub(super) enum Mounted {
    Nothing,
    /// In the tree that the snapshot was taken of. Anything else is what that mount hid, or is
    /// another's.
    Exactly(FileId),
    /// In another tree, which gets a copy.
    Anything,
}

impl Mounted {
    pub(super) fn expect(self, live: Option<&Metadata>) -> Result<(), Cause> {
        let live = live.filter(|live| live.is_mounted).map(|live| live.id);
        match self {
            Self::Nothing if live.is_some() => Err(OsError::CrossDevice.into()),
            Self::Exactly(id) if live != Some(id) => Err(OsError::CrossDevice.into()),
            _ => Ok(()),
        }
    }
}
