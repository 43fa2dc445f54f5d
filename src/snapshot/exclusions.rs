//! What a snapshot had to leave out, and the mounts that it met. A restore must spare both.

use std::collections::{HashMap, HashSet};

use crate::Metadata;
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::vfs::Identity;
use crate::vfs::tree::{Ino, Name};

#[derive(Clone, Default)]
pub(super) struct Exclusions {
    /// By directory, the names that the handle could not read. They are kept so that a restore
    /// through a wider handle does not take them for newcomers and remove them.
    excluded: HashMap<Ino, HashSet<Name>>,
    /// The directories in which every name is excluded but these.
    selected: HashMap<Ino, HashSet<Name>>,
    /// What had the excluded names, since it may be moved.
    excluded_files: HashSet<Identity>,
    /// By directory and name, what the sandbox or the host had mounted.
    mounts: HashMap<Ino, HashMap<Name, FileId>>,
}

impl Exclusions {
    pub(super) fn exclude(&mut self, dir: Ino, name: &[u8], found: Option<Identity>) {
        self.excluded.entry(dir).or_default().insert(name.into());
        self.excluded_files.extend(found);
    }

    #[cfg(feature = "checkpoint")]
    pub(super) fn exclude_all_but(&mut self, dir: Ino, names: HashSet<Name>) {
        self.selected.insert(dir, names);
    }

    #[cfg(feature = "checkpoint")]
    pub(super) fn exclude_files_of(&mut self, other: &Self) {
        self.excluded_files.extend(&other.excluded_files);
    }

    pub(super) fn excludes_name(&self, dir: Ino, name: &[u8]) -> bool {
        self.excluded.get(&dir).is_some_and(|names| names.contains(name))
            || self.selected.get(&dir).is_some_and(|names| !names.contains(name))
    }

    pub(super) fn excludes_file(&self, found: impl FnOnce() -> Option<Identity>) -> bool {
        !self.excluded_files.is_empty()
            && found().is_some_and(|found| self.excluded_files.contains(&found))
    }

    pub(super) fn note_mount(&mut self, dir: Ino, name: &[u8], mounted: FileId) {
        self.mounts.entry(dir).or_default().insert(name.into(), mounted);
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
