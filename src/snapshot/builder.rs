//! Putting a snapshot together, entry by entry.

use std::collections::HashMap;

use super::{Exclusions, Snapshot, StatCache};
use crate::Permissions;
use crate::metadata::FileId;
use crate::vfs::Identity;
use crate::vfs::tree::{Body, Ino, NAME_COST, Tree};

/// Takes entries in the order of a walk.
pub(crate) struct Builder {
    tree: Tree,
    exclusions: Exclusions,
    pub(crate) stat_cache: StatCache,
    /// The directories that have been entered and not left, without the root.
    entered: Vec<Ino>,
    /// The files that have more than one name.
    shared: HashMap<FileId, Ino>,
    /// What the excluded names cost.
    excluded_cost: u64,
}

impl Builder {
    /// `permissions` are the root's.
    pub(crate) fn new(permissions: Permissions) -> Self {
        let mut tree = Tree::new();
        tree.edit(Ino::ROOT, |root| root.permissions = permissions);
        let (exclusions, stat_cache, entered, shared) = Default::default();
        Self { tree, exclusions, stat_cache, entered, shared, excluded_cost: 0 }
    }

    /// The memory that it stands for.
    pub(super) fn cost(&self) -> u64 {
        self.tree.cost() + self.excluded_cost
    }

    fn dir(&self) -> Ino {
        self.entered.last().copied().unwrap_or(Ino::ROOT)
    }

    pub(crate) fn enter(&mut self, name: &[u8], permissions: Permissions) {
        let ino = self.add(name, Body::empty_dir(Ino::ROOT), permissions, None);
        self.entered.push(ino);
    }

    pub(crate) fn leave(&mut self) {
        self.entered.pop();
    }

    pub(crate) fn exclude(&mut self, name: &[u8], found: Option<Identity>) {
        self.exclusions.exclude(self.dir(), name, found);
        self.excluded_cost += NAME_COST;
    }

    /// Notes that `mounted`, if anything, is mounted at the entry that comes next.
    pub(crate) fn note_mount(&mut self, name: &[u8], mounted: Option<FileId>) {
        if let Some(id) = mounted {
            self.exclusions.note_mount(self.dir(), name, id);
        }
    }

    /// Adds another name of the file `id`, and says whether it had a first.
    pub(crate) fn link(&mut self, name: &[u8], id: FileId) -> bool {
        let (dir, first) = (self.dir(), self.shared.get(&id));
        first.inspect(|&&ino| self.tree.link(dir, name, ino)).is_some()
    }

    /// `shared` identifies a file that has other names.
    pub(crate) fn add(
        &mut self,
        name: &[u8],
        body: Body,
        permissions: Permissions,
        shared: Option<FileId>,
    ) -> Ino {
        // macOS gives a symlink a mode, which means nothing.
        let is_symlink = body.file_type().is_symlink();
        let permissions = if is_symlink { Permissions::from_mode(0o777) } else { permissions };
        let ino = self.tree.add(body, permissions);
        self.tree.link(self.dir(), name, ino);
        self.shared.extend(shared.map(|id| (id, ino)));
        ino
    }

    pub(crate) fn finish(self, origin: Identity) -> Snapshot {
        let Self { tree, exclusions, stat_cache, .. } = self;
        let (exclusions, stat_cache) = (Some(exclusions.into()), stat_cache.into());
        Snapshot { tree, origin, exclusions, stat_cache }
    }
}
