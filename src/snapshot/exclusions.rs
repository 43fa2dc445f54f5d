//! The entries that a snapshot had to leave out, and the mount points that it found. A restore must
//! leave both alone.

use std::collections::{HashMap, HashSet};

use crate::Metadata;
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::tree::{Ino, Name};
use crate::vfs::Identity;

/// Why a walk left an entry out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Omission {
    /// The handle's rules forbid reading the entry, so nothing is known about it.
    Hidden,
    /// An exclusion pattern matches the entry. An entry of another type with the same name might
    /// not match, since a pattern can apply to directories only.
    Excluded,
    /// The operating system refused to read the entry.
    Unreadable,
}

#[derive(Clone, Default)]
pub(super) struct Exclusions {
    /// The names that were left out of the snapshot, by directory. Without this record, a restore
    /// through a less restricted handle would mistake those entries for new ones and remove them.
    omitted: HashMap<Ino, HashMap<Name, Omission>>,
    /// The identities of the entries in `omitted`. A restore uses them to recognize such an entry
    /// after it has been renamed, and to avoid removing it.
    excluded_files: HashSet<Identity>,
    /// The id of the file or directory that the sandbox or the host had mounted at each mount
    /// point, keyed by the mount point's directory and name.
    mounts: HashMap<Ino, HashMap<Name, FileId>>,
}

impl Exclusions {
    pub(super) fn omit(&mut self, dir: Ino, name: &[u8], why: Omission, found: Option<Identity>) {
        self.omitted.entry(dir).or_default().insert(name.into(), why);
        self.excluded_files.extend(found);
    }

    pub(super) fn omission(&self, dir: Ino, name: &[u8]) -> Option<Omission> {
        self.omitted.get(&dir)?.get(name).copied()
    }

    pub(super) fn omitted_in(&self, dir: Ino) -> impl Iterator<Item = (&[u8], Omission)> {
        self.omitted.get(&dir).into_iter().flatten().map(|(name, why)| (&**name, *why))
    }

    #[cfg(feature = "checkpoint")]
    pub(super) fn has_excluded(&self) -> bool {
        self.omitted.values().flat_map(HashMap::values).any(|why| *why == Omission::Excluded)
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

/// What must be mounted at a name for the snapshot's entry to be restored there.
#[derive(Clone, Copy)]
pub(super) enum Mounted {
    Nothing,
    /// The file or directory with this id must still be mounted at the name. This applies when
    /// restoring into the tree that the snapshot was taken of, so that the recorded contents are
    /// not written to a different mount, or to the entry underneath the mount point.
    Exactly(FileId),
    /// The name may or may not be a mount point. This applies when restoring into a tree other than
    /// the one that the snapshot was taken of. That tree gets a copy of what was mounted.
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
