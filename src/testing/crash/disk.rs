//! What is on the disk: the fixture's trees, with some of a run's effects applied.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

use super::history::History;
use super::model::{DiskChange, DiskEffect, VolumeInode};
use crate::memory::log::LoggedChange;
use crate::tree::{Body, Contents, Inode, InodeTree, PAGE};

/// What a file holds where it grew and its data did not follow, if that is not zeros.
pub(super) const GARBAGE: u8 = 0xA5;

#[derive(Clone)]
pub(super) struct Disk {
    /// By volume.
    trees: Vec<InodeTree>,
    /// Inodes that have no name, but may get one from an effect that is yet to be applied.
    orphans: RedBlackTreeSetSync<VolumeInode>,
    /// For each file, the sum of its pages' hashes. A change updates it by the pages that it touches.
    digests: RedBlackTreeMapSync<VolumeInode, u64>,
}

impl Disk {
    /// The fixture, of which the run has to do with the inodes in `used`.
    pub(super) fn new(history: &History, used: impl Iterator<Item = VolumeInode>) -> Self {
        let (orphans, digests) = Default::default();
        let mut disk = Self { trees: history.recording.trees.clone(), orphans, digests };
        for node in used {
            if let Some(Inode { body: Body::File(contents), .. }) = disk.get(node) {
                let pages = contents.pages_from(0);
                let digest = pages.fold(0, |sum, page| hash_page(contents, page).wrapping_add(sum));
                disk.digests.insert_mut(node, digest);
            }
        }
        disk
    }

    pub(super) fn get(&self, node: VolumeInode) -> Option<&Inode> {
        self.trees[node.volume].find(node.ino)
    }

    pub(super) fn into_trees(self) -> Vec<InodeTree> {
        self.trees
    }

    /// Applies effects that a sync has made durable. They are in order.
    pub(super) fn save(&mut self, history: &History, effects: &[usize]) {
        self.apply_names(history, effects);
        self.apply_to_inodes(history, effects, false);
    }

    /// Applies the pending effects that got through before a crash, and drops what then has no name.
    pub(super) fn crash(&mut self, history: &History, kept: &[usize], has_garbage: bool) {
        self.apply_names(history, kept);
        let mut unreachable: Vec<_> = std::mem::take(&mut self.orphans).iter().copied().collect();
        while let Some(node) = unreachable.pop() {
            let children = self.get(node).and_then(|inode| inode.children().ok().cloned());
            for (name, &(ino, _)) in children.iter().flatten() {
                self.trees[node.volume].unlink(node.ino, name, ino);
                unreachable
                    .extend(Some(node.with(ino)).filter(|&child| self.lost_last_name(child)));
            }
            self.remove(history, node);
        }
        self.apply_to_inodes(history, kept, has_garbage);
    }

    /// Drops an inode that no later effect needs, if nothing else does. Otherwise each state would
    /// have to drop every file that the run has ever replaced.
    pub(super) fn release(&mut self, history: &History, node: VolumeInode) {
        let children = self.get(node).and_then(|inode| inode.children().ok());
        if children.is_none_or(|all| all.is_empty()) && self.orphans.remove_mut(&node) {
            self.remove(history, node);
        }
    }

    fn remove(&mut self, history: &History, node: VolumeInode) {
        let tree = &mut self.trees[node.volume];
        let is_dir = tree.edit(node.ino, |inode| {
            inode.nlink = 0;
            inode.is_dir()
        });
        // One of the fixture's directories may be the root of a mount, which keeps it open.
        if is_dir == Some(false) || history.created.contains_key(&node) {
            tree.reclaim(node.ino);
        }
    }

    /// Whether the name that was just taken from the inode was its last.
    fn lost_last_name(&self, node: VolumeInode) -> bool {
        self.get(node).is_some_and(|inode| inode.is_dir() || inode.nlink == 0)
    }

    /// Brings in each new inode that the effects need, and changes the directories.
    fn apply_names(&mut self, history: &History, effects: &[usize]) {
        for effect in effects.iter().map(|&id| &history.effects[id]) {
            effect.nodes().for_each(|node| self.create(history, node));
            let (DiskChange::Name { from, to, replaced }, node) = (&effect.action, effect.node)
            else {
                continue;
            };
            for (link, ino) in
                to.as_ref().zip(*replaced).into_iter().chain(from.as_ref().zip(Some(node.ino)))
            {
                self.trees[node.volume].unlink(link.dir, &link.name, ino);
                if self.lost_last_name(node.with(ino)) {
                    self.orphans.insert_mut(node.with(ino));
                }
            }
            if let Some(to) = to {
                self.trees[node.volume].link(to.dir, &to.name, node.ino);
                self.orphans.remove_mut(&node);
            }
        }
    }

    fn create(&mut self, history: &History, node: VolumeInode) {
        if self.get(node).is_none()
            && let Some(inode) = history.created.get(&node)
        {
            // A directory counts its own `.`, since it may get subdirectories before it gets a name.
            let nlink = inode.is_dir().into();
            self.trees[node.volume].put(node.ino, Inode { nlink, ..inode.clone() });
            self.orphans.insert_mut(node);
        }
    }

    fn apply_to_inodes(&mut self, history: &History, effects: &[usize], has_garbage: bool) {
        let mut files = BTreeMap::<VolumeInode, FileUpdate>::new();
        for &id in effects {
            let DiskEffect { event, node, action, .. } = &history.effects[id];
            match (action, history.change(*event)) {
                (DiskChange::Name { .. }, _) => {}
                (_, Some(LoggedChange::SetAttributes(source))) => {
                    self.trees[node.volume].edit(node.ino, |inode| inode.copy_attributes(source));
                    files.entry(*node).and_modify(|file| file.is_modified = false);
                }
                (_, change) => {
                    let Some(Body::File(old)) = self.get(*node).map(|inode| &inode.body) else {
                        continue;
                    };
                    let file = files.entry(*node).or_insert_with(|| FileUpdate::new(old));
                    file.is_modified = true;
                    match (action, change) {
                        (DiskChange::Data(range), Some(LoggedChange::Write { offset, data })) => {
                            let within =
                                (range.start - offset) as usize..(range.end - offset) as usize;
                            file.write(range.start, &data[within]);
                        }
                        (DiskChange::Append(range), _) => {
                            if has_garbage && effects.binary_search(&(id - 1)).is_err() {
                                let len = (range.end - range.start) as usize;
                                file.write(range.start, &vec![GARBAGE; len]);
                            }
                            file.set_len(range.end);
                        }
                        (DiskChange::SetLen(len), _) => file.set_len(*len),
                        _ => {}
                    }
                }
            }
        }
        for (node, file) in files {
            let tree = &mut self.trees[node.volume];
            if file.is_modified {
                tree.touch(node.ino);
            }
            let (contents, digest) = file.finish(self.digests.get(&node).copied().unwrap_or(0));
            tree.edit(node.ino, |inode| inode.body = Body::File(contents));
            self.digests.insert_mut(node, digest);
        }
    }

    /// A hash of all that can differ between the states of one run, other than times.
    pub(super) fn fingerprint(&self, history: &History, marks: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        marks.hash(&mut hasher);
        let named = history.changed_names.iter().map(|(dir, name)| {
            let (ino, _) = self.get(*dir)?.children().ok()?.get(name)?;
            Some(dir.with(*ino))
        });
        for node in named.chain(history.changed_inodes.iter().copied().map(Some)) {
            let found = node.and_then(|node| Some((node, self.get(node)?)));
            // A directory of the fixture stays, with no links, when it is removed.
            let found = found.filter(|(_, inode)| inode.nlink > 0);
            found.is_some().hash(&mut hasher);
            let Some((node, inode)) = found else { continue };
            inode.hash_attributes(&mut hasher);
            // Which inode it is shows only through its other names, or its entries.
            (inode.is_dir() || inode.nlink > 1).then_some(node).hash(&mut hasher);
            match &inode.body {
                Body::File(contents) => {
                    (contents.len(), self.digests.get(&node).unwrap_or(&0)).hash(&mut hasher);
                }
                Body::Symlink(target) => target.as_os_str().hash(&mut hasher),
                _ => {}
            }
        }
        hasher.finish()
    }
}

/// A file while effects are applied to it.
struct FileUpdate {
    old: Contents,
    /// It may hold data past `len`, which reached the disk before the length did.
    new: Contents,
    len: u64,
    dirty_pages: BTreeSet<u64>,
    /// Since its times were last set.
    is_modified: bool,
}

impl FileUpdate {
    fn new(old: &Contents) -> Self {
        let (len, dirty_pages) = (old.len(), BTreeSet::new());
        Self { old: old.clone(), new: old.clone(), len, dirty_pages, is_modified: false }
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        self.dirty_pages.extend(offset / PAGE..(offset + data.len() as u64).div_ceil(PAGE));
        self.new.write_at(offset, data, u64::MAX);
    }

    fn set_len(&mut self, len: u64) {
        if len < self.new.len() {
            self.dirty_pages.extend(self.new.pages_from(len / PAGE));
        }
        self.new.set_len(len);
        self.len = len;
    }

    /// The contents, and their digest given that of the old ones.
    fn finish(mut self, old_digest: u64) -> (Contents, u64) {
        self.set_len(self.len);
        if self.len == 0 {
            return (self.new, 0);
        }
        let digest = self.dirty_pages.iter().fold(old_digest, |sum, &page| {
            sum.wrapping_sub(hash_page(&self.old, page)).wrapping_add(hash_page(&self.new, page))
        });
        (self.new, digest)
    }
}

/// Zeros at the end do not count, so that a hole and written zeros are alike.
fn hash_page(contents: &Contents, index: u64) -> u64 {
    let page = contents.page(index);
    let last = page.iter().rposition(|&byte| byte != 0);
    last.map_or(0, |last| {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((index, &page[..=last]))
    })
}
