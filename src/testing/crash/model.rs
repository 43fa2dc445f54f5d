//! The crash models: which parts of a run reach the disk separately, and in what order.
//!
//! As in ALICE, each recorded change is split into effects that are atomic, and an effect lists
//! those that must be on disk before it. A sync makes some effects durable, with all that they list.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;

use smallvec::SmallVec;

use crate::memory::log::{Event, Link, LoggedChange, Synced, VolumeRecording};
use crate::tree::{Body, Contents, Ino};

/// What a filesystem promises about changes that have not been synced.
///
/// In each model a sector is written whole or not at all, bytes that a write did not cover stay as
/// they were, and a rename within a directory is atomic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// What portable code must survive.
    ///
    /// - A file's sync saves its data and length, but not its name. A directory's saves its names.
    /// - Changes to different names, files and sectors reach the disk in any order.
    /// - A file may grow before its data arrives, and then holds zeros or garbage.
    #[default]
    Portable,
    /// Like ext4 with its default options, `data=ordered` and `auto_da_alloc`.
    ///
    /// - Names, attributes and truncations reach the disk in order, and any sync saves them all.
    /// - A file grows only after its data has arrived.
    /// - A rename that replaces a file waits for the new file's data.
    /// - Overwritten sectors, and the data of different files, still come in any order.
    Ext4,
}

/// An inode, in a run that may span several volumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct VolumeInode {
    pub(super) volume: usize,
    pub(super) ino: Ino,
}

impl VolumeInode {
    /// Another inode of the same volume.
    pub(super) fn with(self, ino: Ino) -> Self {
        Self { ino, ..self }
    }
}

/// A part of a change that reaches the disk whole or not at all.
pub(super) struct DiskEffect {
    /// The index of the event that it is a part of.
    pub(super) event: usize,
    pub(super) node: VolumeInode,
    pub(super) action: DiskChange,
    /// The effects that must be on disk if this one is. All are earlier.
    pub(super) after: SmallVec<[usize; 2]>,
    /// The inverse of `after`.
    pub(super) before: SmallVec<[usize; 2]>,
    /// The sync, by its event's index, from which on its fate is certain.
    pub(super) settled_by: Option<usize>,
    /// That sync failed, and dropped it.
    pub(super) is_dropped: bool,
}

pub(in crate::testing) enum DiskChange {
    /// Takes a name from the inode, gives it one, or both.
    Name {
        from: Option<Link>,
        to: Option<Link>,
        replaced: Option<Ino>,
    },
    /// These bytes of a write, which lie in one sector.
    Data(Range<u64>),
    /// The file grows over these bytes, which the effect just before this one writes.
    Append(Range<u64>),
    SetLen(u64),
    Attributes,
}

impl DiskChange {
    /// Whether this changes a name, an attribute or a length by truncation, and not a file's data.
    pub(in crate::testing) fn is_metadata(&self) -> bool {
        !matches!(self, Self::Data(_) | Self::Append(_))
    }
}

impl DiskEffect {
    /// Every inode that it reads or changes.
    pub(super) fn nodes(&self) -> impl Iterator<Item = VolumeInode> {
        let others = match &self.action {
            DiskChange::Name { from, to, replaced } => {
                [from.as_ref().map(|link| link.dir), to.as_ref().map(|link| link.dir), *replaced]
            }
            _ => [None; 3],
        };
        others.into_iter().flatten().map(|ino| self.node.with(ino)).chain([self.node])
    }
}

/// The effects of a run, in the order in which they were made.
pub(super) fn effects(
    recording: &VolumeRecording,
    model: Model,
    sector_size: NonZeroU64,
) -> Vec<DiskEffect> {
    let (effects, inodes, names, journals, synced_volumes) = Default::default();
    let mut splitter = Splitter {
        recording,
        model,
        sector_size,
        event: 0,
        effects,
        inodes,
        names,
        journals,
        synced_volumes,
    };
    for (index, event) in recording.events.iter().enumerate() {
        if let Event::Change { volume, ino, change } = event {
            splitter.event = index;
            splitter.split(VolumeInode { volume: *volume, ino: *ino }, change);
        }
    }
    splitter.effects
}

struct Splitter<'a> {
    recording: &'a VolumeRecording,
    model: Model,
    sector_size: NonZeroU64,
    event: usize,
    effects: Vec<DiskEffect>,
    inodes: HashMap<VolumeInode, InodeState>,
    /// The last effect on each name, by its directory.
    names: HashMap<(VolumeInode, &'a [u8]), usize>,
    /// The last effect in each volume's journal. Only [`Model::Ext4`] has one.
    journals: HashMap<usize, usize>,
    /// How many effects there were when each volume was last synced whole.
    synced_volumes: HashMap<usize, usize>,
}

/// An inode as the running program sees it, and the latest effects on each of its parts.
#[derive(Default)]
struct InodeState {
    len: u64,
    contents: Contents,
    /// The latest truncation that cut the file.
    last_shrink: Option<usize>,
    /// Whether a failed sync has dropped any of its data, so that the disk may differ from `contents`.
    has_dropped_data: bool,
    /// Of a directory.
    parent: Option<Ino>,
    has_had_durable_name: bool,
    /// What `sync_data` on it would save.
    unsynced: Vec<usize>,
    last_named: Option<usize>,
    last_len: Option<usize>,
    last_set_len: Option<usize>,
    last_attributes: Option<usize>,
    last_in_sector: HashMap<u64, usize>,
}

impl<'a> Splitter<'a> {
    fn inode(&mut self, node: VolumeInode) -> &mut InodeState {
        self.inodes.entry(node).or_insert_with(|| {
            let old = self.recording.trees[node.volume].get(node.ino).ok();
            old.map_or_else(InodeState::default, |old| InodeState {
                len: old.body.len(),
                contents: match &old.body {
                    Body::File(contents) => contents.clone(),
                    _ => Contents::default(),
                },
                parent: parent_of(&old.body),
                has_had_durable_name: true,
                ..InodeState::default()
            })
        })
    }

    fn split(&mut self, node: VolumeInode, change: &'a LoggedChange) {
        match change {
            LoggedChange::New(inode) => self.inode(node).parent = parent_of(&inode.body),
            LoggedChange::Link(to) => self.name(node, None, Some(to), None, Vec::new()),
            LoggedChange::Unlink(from) => self.name(node, Some(from), None, None, Vec::new()),
            LoggedChange::Rename { from, to, replaced } => self.rename(node, from, to, *replaced),
            LoggedChange::Write { offset, data } => self.write(node, *offset, data),
            LoggedChange::SetLen(len) => self.set_len(node, *len),
            LoggedChange::SetAttributes(_) => {
                let after = self.inode(node).last_attributes;
                let id = self.push_metadata(node, DiskChange::Attributes, after);
                self.inode(node).last_attributes = Some(id);
            }
            LoggedChange::Sync(what) => self.sync(node, *what),
            LoggedChange::FailedSync => self.drop_data(node),
        }
    }

    fn push(
        &mut self,
        node: VolumeInode,
        action: DiskChange,
        after: impl IntoIterator<Item = usize>,
    ) -> usize {
        let id = self.effects.len();
        let is_pending = |&earlier: &usize| self.effects[earlier].settled_by.is_none();
        let after: SmallVec<[usize; 2]> = after.into_iter().filter(is_pending).collect();
        after.iter().for_each(|&earlier| self.effects[earlier].before.push(id));
        let (event, before) = (self.event, SmallVec::new());
        let effect =
            DiskEffect { event, node, action, after, before, settled_by: None, is_dropped: false };
        self.effects.push(effect);
        id
    }

    /// [`Self::push`] for an effect that a journal would keep in order.
    fn push_metadata(
        &mut self,
        node: VolumeInode,
        action: DiskChange,
        after: impl IntoIterator<Item = usize>,
    ) -> usize {
        let id = self.push(node, action, after.into_iter().chain(self.journal_end(node)));
        if self.model == Model::Ext4 {
            self.journals.insert(node.volume, id);
        }
        id
    }

    fn journal_end(&self, node: VolumeInode) -> Option<usize> {
        self.journals.get(&node.volume).copied()
    }

    fn name(
        &mut self,
        node: VolumeInode,
        from: Option<&'a Link>,
        to: Option<&'a Link>,
        replaced: Option<Ino>,
        mut after: Vec<usize>,
    ) {
        let id = self.effects.len();
        for link in from.into_iter().chain(to) {
            after.extend(self.names.insert((node.with(link.dir), &link.name), id));
            self.inode(node.with(link.dir)).unsynced.push(id);
        }
        // A directory goes only once it is empty.
        let removed = if to.is_some() { replaced.map(|ino| node.with(ino)) } else { Some(node) };
        if let Some(dir) = removed.map(|node| self.inode(node)).filter(|it| it.parent.is_some()) {
            after.extend(&dir.unsynced);
        }
        if let Some(to) = to {
            let inode = self.inode(node);
            (inode.last_named, inode.parent) = (Some(id), inode.parent.and(Some(to.dir)));
        }
        let action = DiskChange::Name { from: from.cloned(), to: to.cloned(), replaced };
        self.push_metadata(node, action, after);
    }

    fn rename(&mut self, node: VolumeInode, from: &'a Link, to: &'a Link, replaced: Option<Ino>) {
        let inode = self.inode(node);
        let (is_dir, was_durable) = (inode.parent.is_some(), inode.has_had_durable_name);
        let mut after = Vec::new();
        match self.model {
            // The journal keeps the data from now on, so no later effect need list it again.
            Model::Ext4 if replaced.is_some() && !is_dir => {
                after = std::mem::take(&mut self.inode(node).unsynced);
            }
            Model::Ext4 => {}
            Model::Portable if from.dir == to.dir => {}
            // What was durable must not vanish into a directory that is not. This also keeps two
            // directories from ending up inside each other.
            Model::Portable if is_dir || was_durable => {
                let mut dir = to.dir;
                while dir != Ino::ROOT {
                    let ancestor = self.inode(node.with(dir));
                    after.extend(ancestor.last_named);
                    dir = ancestor.parent.unwrap_or(Ino::ROOT);
                }
            }
            // A new file can vanish anyway, so a sync of the directory that it left does not save it.
            Model::Portable => {
                let unlink = self.effects.len();
                self.name(node, Some(from), None, None, Vec::new());
                return self.name(node, None, Some(to), replaced, vec![unlink]);
            }
        }
        self.name(node, Some(from), Some(to), replaced, after);
    }

    /// Whether `bytes`, which lie in one sector, are at `offset` on disk already, whatever is lost.
    fn is_on_disk(&mut self, node: VolumeInode, offset: u64, bytes: &[u8]) -> bool {
        let sector = offset / self.sector_size;
        let inode = self.inode(node);
        let earlier = [inode.last_in_sector.get(&sector).copied(), inode.last_shrink];
        offset + bytes.len() as u64 <= inode.len
            && !inode.has_dropped_data
            && inode.contents.matches(offset, bytes)
            && earlier.into_iter().flatten().all(|id| self.effects[id].settled_by.is_some())
    }

    fn write(&mut self, node: VolumeInode, offset: u64, written: &[u8]) {
        let (mut start, end) = (offset, offset + written.len() as u64);
        let is_ordered = self.model == Model::Ext4;
        while start < end {
            let sector = start / self.sector_size;
            let piece = start..end.min((sector + 1).saturating_mul(self.sector_size.get()));
            start = piece.end;
            let bytes = &written[(piece.start - offset) as usize..(piece.end - offset) as usize];
            if self.is_on_disk(node, piece.start, bytes) {
                continue;
            }
            self.inode(node).contents.write_at(piece.start, bytes, u64::MAX);

            let data = self.effects.len();
            let inode = self.inode(node);
            let set_len = inode.last_set_len.filter(|_| is_ordered);
            let after = inode.last_in_sector.insert(sector, data).into_iter().chain(set_len);
            inode.unsynced.push(data);
            self.push(node, DiskChange::Data(piece.clone()), after);

            let inode = self.inode(node);
            if piece.end > inode.len {
                let action = DiskChange::Append(piece.start.max(inode.len)..piece.end);
                inode.len = piece.end;
                inode.unsynced.push(data + 1);
                // Allocation is delayed, so it follows the journal but does not hold it up.
                let last_len = inode.last_len.replace(data + 1);
                let after = [last_len, is_ordered.then_some(data), self.journal_end(node)];
                self.push(node, action, after.into_iter().flatten());
            }
        }
    }

    fn set_len(&mut self, node: VolumeInode, len: u64) {
        let (id, is_ordered) = (self.effects.len(), self.model == Model::Ext4);
        let inode = self.inode(node);
        if inode.len == len {
            return;
        }
        if len < inode.len {
            inode.last_shrink = Some(id);
        }
        inode.contents.set_len(len);
        let mut after = if is_ordered { std::mem::take(&mut inode.unsynced) } else { Vec::new() };
        after.extend(inode.last_len.replace(id));
        (inode.len, inode.last_set_len) = (len, Some(id));
        inode.unsynced.push(id);
        self.push_metadata(node, DiskChange::SetLen(len), after);
    }

    fn sync(&mut self, node: VolumeInode, what: Synced) {
        let inode = self.inode(node);
        let mut saved = std::mem::take(&mut inode.unsynced);
        saved.extend(inode.last_attributes.filter(|_| what == Synced::All));
        saved.extend(self.journal_end(node));
        if what == Synced::Volume {
            let start = self.synced_volumes.insert(node.volume, self.effects.len()).unwrap_or(0);
            saved.extend(
                (start..self.effects.len())
                    .filter(|&id| self.effects[id].node.volume == node.volume),
            );
        }
        while let Some(id) = saved.pop() {
            let effect = &mut self.effects[id];
            if effect.settled_by.is_none() {
                effect.settled_by = Some(self.event);
                saved.extend(&effect.after);
                if let (DiskChange::Name { to: Some(_), .. }, named) = (&effect.action, effect.node)
                {
                    self.inode(named).has_had_durable_name = true;
                }
            }
        }
    }

    /// Linux marks the pages of a failed write-back clean, so no later sync writes them.
    fn drop_data(&mut self, node: VolumeInode) {
        self.inode(node).has_dropped_data = true;
        for id in std::mem::take(&mut self.inode(node).unsynced) {
            let effect = &mut self.effects[id];
            if matches!(effect.action, DiskChange::Data(_)) && effect.settled_by.is_none() {
                (effect.settled_by, effect.is_dropped) = (Some(self.event), true);
            } else {
                self.inode(node).unsynced.push(id);
            }
        }
    }
}

fn parent_of(body: &Body) -> Option<Ino> {
    match body {
        Body::Dir { parent, .. } => Some(*parent),
        _ => None,
    }
}
