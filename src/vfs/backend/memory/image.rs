//! Taking and putting back a whole volume, in a time that does not depend on its size.
//!
//! These pass over every rule and permission. The caller must have shown that it may.

use std::io;
use std::sync::Arc;

use super::dir::MemoryDir;
use super::journal::{Journal, Kept};
use super::tree::{Ino, Tree};
use super::volume::{State, Volume};
use crate::vfs::backend::DirRef;

impl State {
    /// The tree without the inodes that only a handle keeps.
    pub(super) fn image(&self) -> Tree {
        let mut tree = self.tree.clone();
        self.held.keys().filter(|&&ino| ino != Ino::ROOT).for_each(|&ino| tree.reclaim(ino));
        tree
    }
}

impl MemoryDir {
    /// The whole volume, if this is its root.
    pub(crate) fn image(&self) -> Option<Tree> {
        (self.0.ino == Ino::ROOT).then(|| self.0.volume.lock().image())
    }

    /// Makes the volume a copy of `image`, and says whether it could. It cannot unless this is its
    /// root, it is not being recorded, the image fits, and each open handle would still be on the
    /// file that it was opened on.
    pub(crate) fn load(&self, image: &Tree, with_root_mode: bool) -> bool {
        let mut state = self.0.volume.lock();
        let lineage = |tree: &Tree, ino| tree.get(ino).ok().map(|inode| inode.lineage);
        let survives =
            |&ino: &Ino| ino == Ino::ROOT || lineage(image, ino) == lineage(&state.tree, ino);
        if self.0.ino != Ino::ROOT
            || state.log.is_some()
            || image.cost() > state.capacity
            || !state.held.keys().all(survives)
        {
            return false;
        }
        let old = std::mem::replace(&mut state.tree, image.clone());
        if let (false, Ok(root)) = (with_root_mode, old.get(Ino::ROOT)) {
            state.tree.edit(Ino::ROOT, |inode| inode.permissions = root.permissions);
        }
        if state.journal.is_some() {
            state.journal = Some(Journal::new(&state.tree));
        }
        true
    }

    /// Takes all that the volume holds as synced, and keeps track from here on.
    #[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only faults can start one"))]
    pub(crate) fn start_journal(&self) {
        let mut state = self.0.volume.lock();
        state.journal = Some(Journal::new(&state.tree));
    }
}

/// Copies of volumes: one of each, however many of its directories are asked for.
#[derive(Default)]
pub(crate) struct Forks(Vec<(Arc<Volume>, Arc<Volume>)>);

impl Forks {
    /// The same directory in the copy of its volume.
    pub(crate) fn of(&mut self, dir: &MemoryDir) -> io::Result<DirRef> {
        self.made_by(dir, |state| Ok(state.image()))
    }

    /// The same directory in what a crash would leave of its volume.
    #[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only faults can crash"))]
    pub(crate) fn crashed(&mut self, dir: &MemoryDir, kept: Kept) -> io::Result<DirRef> {
        self.made_by(dir, |state| match (&state.journal, kept) {
            (Some(journal), Kept::Nothing) => journal.replay(state.tree.emptied()),
            (Some(journal), Kept::Metadata) => journal.unwrite(state.image()),
            (None, _) => Ok(state.image()),
        })
    }

    pub(super) fn copies(&self) -> impl Iterator<Item = &Arc<Volume>> {
        self.0.iter().map(|(_, copy)| copy)
    }

    /// [`Self::of`], where a volume's copy holds what `image` makes of it.
    pub(super) fn made_by(
        &mut self,
        dir: &MemoryDir,
        image: impl FnOnce(&State) -> io::Result<Tree>,
    ) -> io::Result<DirRef> {
        let original = &dir.0.volume;
        let known = self.0.iter().position(|(from, _)| Arc::ptr_eq(from, original));
        if known.is_none() {
            let state = original.lock();
            self.0.push((Arc::clone(original), Volume::new(image(&state)?, state.capacity)));
        }
        let copy = &self.0[known.unwrap_or(self.0.len() - 1)].1;
        let mut state = copy.lock();
        if dir.0.ino != Ino::ROOT {
            // It may have been removed.
            state.tree.get(dir.0.ino)?;
        }
        Ok(Arc::new(MemoryDir(copy.hold(&mut state, dir.0.ino))))
    }
}
