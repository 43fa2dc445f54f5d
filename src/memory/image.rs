//! Taking and putting back a whole volume, in a time that does not depend on its size.

use std::sync::Arc;

use super::Volumes;
use super::volume::{Volume, VolumeState};
use crate::tree::{Ino, InodeTree};
use crate::vfs::{Identity, Vfs};

impl VolumeState {
    /// The tree without the inodes that only a handle keeps alive.
    pub(super) fn image(&self) -> InodeTree {
        let mut tree = self.tree.clone();
        self.held.keys().filter(|&&ino| ino != Ino::ROOT).for_each(|&ino| tree.reclaim(ino));
        tree
    }

    /// A state with this one's settings that holds `tree`, and has no handle and no log.
    pub(super) fn holding(&self, tree: InodeTree) -> Self {
        let (imports, user) = (self.imports.clone(), self.user.clone());
        Self { imports, user, time_source: self.time_source, ..Self::new(tree, self.capacity) }
    }
}

impl Volumes {
    /// The volume and its root's identity, if `vfs` could reach all of the volume anyway, by
    /// changing permissions if need be.
    fn whole_volume(&self, vfs: &Vfs) -> Option<(&Arc<Volume>, Identity)> {
        let id = vfs.unrestricted_root().filter(|id| id.ino == Ino::ROOT.0)?;
        let volume = self.direct(id.volume).filter(|volume| volume.base.is_none())?;
        Some((volume, Identity::in_memory(id)))
    }

    /// The tree of `vfs` and its root's identity, if `vfs` is one whole volume.
    pub(crate) fn image(&self, vfs: &Vfs) -> Option<(InodeTree, Identity)> {
        self.whole_volume(vfs).map(|(volume, root)| (volume.lock().image(), root))
    }

    /// Replaces the whole volume with `image`, which was taken of the volume `origin`. Returns `false`
    /// if the changes must be checked, counted or recorded one by one, if the image does not fit, or
    /// if an open handle would end up on another file.
    pub(crate) fn load_image(&self, vfs: &Vfs, image: &InodeTree, origin: Identity) -> bool {
        let whole = self.whole_volume(vfs).filter(|_| !vfs.counts_changes());
        let Some((volume, root)) = whole else { return false };
        let mut state = volume.lock();
        let lineage = |tree: &InodeTree, ino| tree.find(ino).map(|inode| inode.lineage);
        let survives =
            |&ino: &Ino| ino == Ino::ROOT || lineage(image, ino) == lineage(&state.tree, ino);
        if state.is_recorded() || image.cost() > state.capacity || !state.held.keys().all(survives)
        {
            return false;
        }
        let old = std::mem::replace(&mut state.tree, image.clone());
        if let Some(old_root) = old.find(Ino::ROOT).filter(|_| root != origin) {
            state.tree.edit(Ino::ROOT, |inode| inode.permissions = old_root.permissions);
        }
        true
    }
}

impl VolumeState {
    /// Whether a log is recording the volume's changes.
    pub(super) fn is_recorded(&self) -> bool {
        cfg_select! {
            feature = "testing" => self.taps.iter().any(super::log::Tap::is_open),
            _ => false,
        }
    }
}
