//! Putting a snapshot together, entry by entry.

use std::collections::HashMap;

use super::{Omission, Snapshot, StatCache, StatKey, Walked};
use crate::metadata::FileId;
use crate::tree::{Body, Ino, InodeTree, NAME_COST};
use crate::vfs::{Attributes, Identity};
use crate::{Metadata, Permissions};

/// What a snapshot records of an inode besides its contents.
#[derive(Clone)]
pub(crate) struct InodeRecord {
    pub(crate) permissions: Permissions,
    pub(crate) attributes: Option<Attributes>,
    /// If the entry is a mount point, the id of the file or directory that is mounted on it. Both
    /// the sandbox's own mounts and the host's mounts count.
    pub(crate) mounted: Option<FileId>,
    /// The id of the file, if it has several hard links.
    pub(crate) shared: Option<FileId>,
    pub(crate) key: Option<StatKey>,
}

impl InodeRecord {
    pub(crate) fn new(found: &Metadata, attributes: Attributes, key: Option<StatKey>) -> Self {
        Self {
            permissions: found.permissions,
            attributes: Some(attributes),
            mounted: found.is_mounted.then_some(found.id),
            shared: (found.nlink > 1 && !found.is_dir()).then_some(found.id),
            key,
        }
    }
}

/// Builds a [`Snapshot`] from entries that are added in depth-first order.
pub(crate) struct Builder {
    tree: InodeTree,
    walked: Walked,
    pub(super) stat_cache: StatCache,
    /// The directories that have been entered and not left, without the root.
    entered: Vec<Ino>,
    /// The inode in `tree` of each hard-linked file added so far. A later name of the same file is
    /// linked to that inode.
    shared: HashMap<FileId, Ino>,
    /// The bytes of memory used outside `tree`: for extended attributes, and for the names of the
    /// entries that were left out of the snapshot.
    other_cost: u64,
}

impl Builder {
    pub(crate) fn new() -> Self {
        let (walked, stat_cache, entered, shared) = Default::default();
        Self { tree: InodeTree::new(), walked, stat_cache, entered, shared, other_cost: 0 }
    }

    /// Returns how many bytes of memory the snapshot takes so far.
    pub(super) fn cost(&self) -> u64 {
        self.tree.cost() + self.other_cost
    }

    fn dir(&self) -> Ino {
        self.entered.last().copied().unwrap_or(Ino::ROOT)
    }

    pub(crate) fn enter(&mut self, name: &[u8], record: InodeRecord) {
        let ino = self.add(name, Body::empty_dir(Ino::ROOT), None, record);
        self.entered.push(ino);
    }

    pub(crate) fn leave(&mut self) {
        self.entered.pop();
    }

    pub(crate) fn omit(&mut self, name: &[u8], why: Omission, found: Option<Identity>) {
        let dir = self.dir();
        self.walked.exclusions.omit(dir, name, why, found);
        self.other_cost += NAME_COST;
    }

    /// Whether the file `id` has been added under another name, so that its body is not needed.
    pub(super) fn has_file(&self, id: FileId) -> bool {
        self.shared.contains_key(&id)
    }

    /// Adds the entry `name` to the current directory and returns its inode number. For a file
    /// whose contents are in a checkpoint store, `digest` is the hash of the contents, and `body`
    /// holds only their length.
    pub(crate) fn add(
        &mut self,
        name: &[u8],
        body: Body,
        digest: Option<[u8; 32]>,
        record: InodeRecord,
    ) -> Ino {
        let dir = self.dir();
        if let Some(id) = record.mounted {
            self.walked.exclusions.note_mount(dir, name, id);
        }
        if let Some(&first) = record.shared.and_then(|id| self.shared.get(&id)) {
            self.tree.link(dir, name, first);
            return first;
        }
        // macOS reports a mode for a symlink, but the mode has no effect, so always record 0o777.
        let is_symlink = body.file_type().is_symlink();
        let mode = if is_symlink { Permissions::from_mode(0o777) } else { record.permissions };
        let ino = self.tree.add(body, mode);
        self.tree.link(dir, name, ino);
        self.shared.extend(record.shared.map(|id| (id, ino)));
        self.walked.digests.extend(digest.map(|digest| (ino, digest)));
        self.describe(ino, record);
        ino
    }

    fn describe(&mut self, ino: Ino, record: InodeRecord) {
        self.stat_cache.keep(ino, record.key);
        if let Some(attributes) = record.attributes {
            let costs = attributes.xattrs.iter().map(|(_, value)| NAME_COST + value.len() as u64);
            self.other_cost += costs.sum::<u64>();
            self.walked.attributes.insert(ino, attributes);
        }
    }

    pub(crate) fn finish(mut self, origin: Identity, root: InodeRecord) -> Snapshot {
        self.tree.edit(Ino::ROOT, |inode| inode.permissions = root.permissions);
        self.describe(Ino::ROOT, root);
        let Self { tree, walked, stat_cache, .. } = self;
        Snapshot { tree, origin, walked: Some(walked.into()), stat_cache: stat_cache.into() }
    }
}
