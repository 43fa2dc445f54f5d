//! A recorded run, divided into the effects that may reach the disk separately.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU64;
use std::ops::Range;

use super::model::{self, DiskChange, DiskEffect, Model, VolumeInode};
use crate::memory::log::{Event, LoggedChange, VolumeRecording};
use crate::tree::{Inode, Name};

pub(super) struct History {
    pub(super) recording: VolumeRecording,
    pub(super) effects: Vec<DiskEffect>,
    /// For each event, and for the end, how many effects come before it.
    first_effects: Vec<usize>,
    /// Each inode that the run made, as it was made.
    pub(super) created: HashMap<VolumeInode, Inode>,
    /// The names that the run changed, by their directories. Only these differ between states.
    pub(super) changed_names: BTreeSet<(VolumeInode, Name)>,
    /// The fixture's inodes whose contents or attributes the run changed.
    pub(super) changed_inodes: BTreeSet<VolumeInode>,
    /// Tells most runs apart, so that the id of another's state is refused.
    pub(super) checksum: u64,
}

impl History {
    pub(super) fn new(recording: VolumeRecording, model: Model, sector_size: NonZeroU64) -> Self {
        let effects = model::effects(&recording, model, sector_size);
        let created: HashMap<_, _> = (recording.events.iter())
            .filter_map(|event| match event {
                Event::Change { volume, ino, change: LoggedChange::New(inode) } => {
                    Some((VolumeInode { volume: *volume, ino: *ino }, Inode::clone(inode)))
                }
                _ => None,
            })
            .collect();
        let (mut changed_names, mut changed_inodes) = (BTreeSet::new(), BTreeSet::new());
        let mut hasher = DefaultHasher::new();
        for DiskEffect { event, node, action, after, settled_by, .. } in &effects {
            (event, node, after, settled_by).hash(&mut hasher);
            if let DiskChange::Name { from, to, .. } = action {
                let links = from.iter().chain(to);
                changed_names.extend(links.map(|link| (node.with(link.dir), link.name.clone())));
            } else if !created.contains_key(node) {
                changed_inodes.insert(*node);
            }
        }
        let before = |event| effects.partition_point(|effect| effect.event < event);
        let first_effects = (0..=recording.events.len()).map(before).collect();
        let checksum = hasher.finish();
        Self { recording, effects, first_effects, created, changed_names, changed_inodes, checksum }
    }

    pub(super) fn effects_of(&self, event: usize) -> Range<usize> {
        self.first_effects[event]..self.first_effects[event + 1]
    }

    /// Whether a sync among the first `events` has saved or dropped the effect.
    pub(super) fn is_settled(&self, effect: usize, events: usize) -> bool {
        self.effects[effect].settled_by.is_some_and(|sync| sync < events)
    }

    /// The change that an effect is a part of.
    pub(super) fn change(&self, event: usize) -> Option<&LoggedChange> {
        match &self.recording.events[event] {
            Event::Change { change, .. } => Some(change),
            Event::Mark(_) => None,
        }
    }
}
