//! What of a volume has been synced, and so what a crash would leave of it.
//!
//! It promises what POSIX does and no more. Syncing a file saves its contents and mode but not its
//! name; syncing a directory saves its names but not what the files hold.

use std::collections::HashMap;
use std::io;

use super::contents::Contents;
use super::log::Synced;
use super::tree::{Body, Ino, Inode, NAME_COST, Tree};

/// The journal may grow as large as the volume, and this large on any volume.
const MIN_BUDGET: u64 = 64 << 20;

pub(super) struct Journal {
    /// The volume when all of it was last synced.
    base: Tree,
    /// The inodes that have been synced since. One that was made since starts here as it was made.
    synced: HashMap<Ino, Inode>,
    /// The least length that each file has been given since it was synced.
    cuts: HashMap<Ino, u64>,
    /// What a sync would save of each file that has lost data to a failed one.
    damaged: HashMap<Ino, Contents>,
    cost: u64,
}

/// What outlasts a crash besides all that was synced.
#[derive(Clone, Copy)]
pub(crate) enum Kept {
    Nothing,
    /// Names, modes and truncations.
    Metadata,
}

fn cost_of(inode: &Inode) -> u64 {
    let names = inode.children().map_or(0, |children| children.size() as u64);
    inode.cost() + (1 + names) * NAME_COST
}

impl Journal {
    /// Takes all of `tree` as synced.
    pub(super) fn new(tree: &Tree) -> Self {
        let (synced, cuts, damaged) = Default::default();
        Self { base: tree.clone(), synced, cuts, damaged, cost: 0 }
    }

    /// `capacity` is that of the volume.
    pub(super) fn sync(&mut self, tree: &Tree, ino: Ino, what: Synced, capacity: u64) {
        let Ok(mut inode) = tree.get(ino).cloned() else { return };
        if let (Synced::Data, Ok(old)) = (what, self.version(ino)) {
            (inode.permissions, inode.xattrs) = (old.permissions, old.xattrs.clone());
        }
        if let Some(contents) = self.damaged.get(&ino) {
            inode.body = Body::File(contents.clone());
        }
        self.cuts.remove(&ino);
        self.cost += cost_of(&inode);
        self.cost -= self.synced.insert(ino, inode).as_ref().map_or(0, cost_of);
        // Versions of files long removed pile up here. A kernel, too, writes back when it likes.
        if self.cost > capacity.max(MIN_BUDGET) {
            *self = Self::new(tree);
        }
    }

    pub(super) fn set_len(&mut self, ino: Ino, len: u64) {
        self.cuts.entry(ino).and_modify(|cut| *cut = len.min(*cut)).or_insert(len);
        self.damaged.entry(ino).and_modify(|contents| contents.set_len(len));
    }

    pub(super) fn write(&mut self, ino: Ino, offset: u64, data: &[u8]) {
        if let Some(contents) = self.damaged.get_mut(&ino) {
            contents.write_at(offset, data, u64::MAX);
        }
    }

    /// The file still reads as it did, but no later sync saves the data that this one should have.
    pub(super) fn fail_sync(&mut self, tree: &Tree, ino: Ino) {
        if let (Some(inode), Ok(Some(mut contents))) = (tree.find(ino), self.synced_data(ino)) {
            contents.set_len(inode.body.len());
            self.damaged.insert(ino, contents);
        }
    }

    fn version(&self, ino: Ino) -> io::Result<&Inode> {
        self.synced.get(&ino).map_or_else(|| self.base.get(ino), Ok)
    }

    /// What can be reached through synced directories.
    pub(super) fn replay(&self, mut tree: Tree) -> io::Result<Tree> {
        tree.adopt(Ino::ROOT, self.version(Ino::ROOT)?);
        let mut pending = vec![Ino::ROOT];
        while let Some(dir) = pending.pop() {
            let version = self.version(dir)?;
            for (name, &(ino, file_type)) in version.children()? {
                if tree.get(ino).is_err() {
                    tree.adopt(ino, self.version(ino)?);
                    pending.extend(file_type.is_dir().then_some(ino));
                } else if file_type.is_dir() {
                    // It was moved, and only its new parent was synced. It can have but one.
                    continue;
                }
                tree.link(dir, name, ino);
            }
            tree.edit(dir, |inode| inode.modified = version.modified);
        }
        Ok(tree)
    }

    /// What is left of a file's synced contents after its truncations. `None` if it is no file.
    fn synced_data(&self, ino: Ino) -> io::Result<Option<Contents>> {
        let Body::File(mut contents) = self.version(ino)?.body.clone() else { return Ok(None) };
        contents.set_len(self.cuts.get(&ino).map_or(u64::MAX, |&cut| cut).min(contents.len()));
        Ok(Some(contents))
    }

    /// `tree` without the data that was written since each file was synced.
    pub(super) fn unwrite(&self, mut tree: Tree) -> io::Result<Tree> {
        for ino in tree.clone().inos() {
            let Some(contents) = self.synced_data(ino)? else { continue };
            tree.edit(ino, |inode| inode.body = Body::File(contents));
        }
        Ok(tree)
    }
}
