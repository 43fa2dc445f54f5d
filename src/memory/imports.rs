//! What an overlay remembers of the entries that it has imported from its base.
//!
//! An entry is imported into the volume's tree just before its first change. From then on, the tree
//! alone decides what that name shows, so a removed name needs no whiteout.

use rpds::RedBlackTreeMapSync;

use crate::Metadata;
use crate::metadata::{FileId, Timestamp};
use crate::tree::{Ino, NAME_COST, Name, Xattrs};

/// A file of the base. Its creation time tells it from a later file that reuses its inode number.
pub(super) type BaseFile = (FileId, Option<Timestamp>);

pub(super) fn base_file(found: &Metadata) -> BaseFile {
    (found.id, found.created)
}

#[derive(Clone, Default)]
pub(super) struct Imports {
    pub(super) origins: RedBlackTreeMapSync<Ino, Origin>,
    /// For each imported directory, the inode that each of its imported names had in the base.
    pub(super) names: RedBlackTreeMapSync<Ino, RedBlackTreeMapSync<Name, Ino>>,
    /// Every imported inode but the directories, so that its other hard links lead to it too.
    pub(super) files: RedBlackTreeMapSync<BaseFile, Ino>,
    /// The memory that these tables stand for.
    pub(super) cost: u64,
}

/// Where an imported inode is in the base.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) parent: Ino,
    pub(super) name: Name,
    /// The base's metadata at the time of the import.
    pub(super) found: Metadata,
    pub(super) xattrs: Xattrs,
    /// Whether a regular file's data has yet to be copied, and is read from the base meanwhile.
    pub(super) is_data_in_base: bool,
    /// How many of a file's hard links, or of a directory's subdirectories, are not imported.
    pub(super) links_in_base: u64,
}

impl Imports {
    pub(super) fn named(&self, dir: Ino, name: &[u8]) -> Option<Ino> {
        self.names.get(&dir)?.get(name).copied()
    }

    pub(super) fn add_name(&mut self, dir: Ino, name: &[u8], ino: Ino) {
        let names = self.names.get(&dir).cloned().unwrap_or_default();
        self.names.insert_mut(dir, names.insert(name.into(), ino));
        self.cost += NAME_COST;
    }

    pub(super) fn is_data_in_base(&self, ino: Ino) -> bool {
        self.origins.get(&ino).is_some_and(|origin| origin.is_data_in_base)
    }

    /// The names that lead from the base's root to where `ino` was imported from.
    pub(super) fn base_path(&self, mut ino: Ino) -> Vec<&[u8]> {
        let mut names = Vec::new();
        while let Some(origin) = self.origins.get(&ino).filter(|_| ino != Ino::ROOT) {
            names.push(&*origin.name);
            ino = origin.parent;
        }
        names.reverse();
        names
    }
}
