//! What of a volume has been synced, and so what a crash would leave of it.
//!
//! It promises what POSIX does and no more. Syncing a file saves its contents and mode but not its
//! name; syncing a directory saves its names but not what the files hold.

use std::collections::HashMap;
use std::io;

use super::contents::Contents;
use super::dir::MemoryDir;
use super::image::Forks;
use super::record::Change;
use super::tree::{Body, Ino, Inode, NAME_COST, Tree};
use super::volume::State;
use crate::vfs::backend::DirRef;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Synced {
    All,
    /// All but the mode and the extended attributes.
    Data,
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
    fn version(&self, ino: Ino) -> io::Result<&Inode> {
        self.synced.get(&ino).map_or_else(|| self.base.get(ino), Ok)
    }

    /// What can be reached through synced directories.
    fn replay(&self, mut tree: Tree) -> io::Result<Tree> {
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
    fn unwrite(&self, mut tree: Tree) -> io::Result<Tree> {
        for ino in tree.clone().inos() {
            let Some(contents) = self.synced_data(ino)? else { continue };
            tree.edit(ino, |inode| inode.body = Body::File(contents));
        }
        Ok(tree)
    }
}

impl State {
    pub(super) fn sync_everything(&mut self) {
        let (base, (synced, cuts, damaged)) = (self.tree.clone(), Default::default());
        self.journal = Some(Journal { base, synced, cuts, damaged, cost: 0 });
    }

    pub(super) fn note_synced(&mut self, ino: Ino, what: Synced) {
        let Some(journal) = &mut self.journal else { return };
        let Ok(mut inode) = self.tree.get(ino).cloned() else { return };
        if let (Synced::Data, Ok(old)) = (what, journal.version(ino)) {
            (inode.permissions, inode.xattrs) = (old.permissions, old.xattrs.clone());
        }
        if let Some(contents) = journal.damaged.get(&ino) {
            inode.body = Body::File(contents.clone());
        }
        journal.cuts.remove(&ino);
        journal.cost += cost_of(&inode);
        journal.cost -= journal.synced.insert(ino, inode).as_ref().map_or(0, cost_of);
        // Versions of files long removed pile up here. A kernel, too, writes back when it likes.
        if journal.cost > self.capacity.max(MIN_BUDGET) {
            self.sync_everything();
        }
    }

    pub(super) fn note_set_len(&mut self, ino: Ino, len: u64) {
        self.record(ino, || Change::SetLen(len));
        if let Some(journal) = &mut self.journal {
            journal.cuts.entry(ino).and_modify(|cut| *cut = len.min(*cut)).or_insert(len);
            journal.damaged.entry(ino).and_modify(|contents| contents.set_len(len));
        }
    }

    pub(super) fn note_write(&mut self, ino: Ino, offset: u64, data: &[u8]) {
        self.record(ino, || Change::Write { offset, data: data.into() });
        if let Some(contents) = self.journal.as_mut().and_then(|it| it.damaged.get_mut(&ino)) {
            contents.write_at(offset, data, u64::MAX);
        }
    }

    /// The file still reads as it did, but no later sync saves the data that this one should have.
    pub(super) fn note_failed_sync(&mut self, ino: Ino) {
        self.record(ino, || Change::FailedSync);
        if let (Some(journal), Some(inode)) = (&mut self.journal, self.tree.find(ino))
            && let Ok(Some(mut contents)) = journal.synced_data(ino)
        {
            contents.set_len(inode.body.len());
            journal.damaged.insert(ino, contents);
        }
    }
}

impl MemoryDir {
    /// Takes all that the volume holds as synced, and keeps track from here on.
    pub(crate) fn start_journal(&self) {
        self.0.volume.lock().sync_everything();
    }
}

impl Forks {
    /// The same directory in what a crash would leave of its volume.
    pub(crate) fn crashed(&mut self, dir: &MemoryDir, kept: Kept) -> io::Result<DirRef> {
        self.made_by(dir, |state| match (&state.journal, kept) {
            (Some(journal), Kept::Nothing) => journal.replay(state.tree.emptied()),
            (Some(journal), Kept::Metadata) => journal.unwrite(state.image()),
            (None, _) => Ok(state.image()),
        })
    }
}
