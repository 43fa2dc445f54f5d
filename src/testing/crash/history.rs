//! A recorded run, with what was durable and what was pending at each moment of it.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU64;
use std::ops::Range;

use rpds::RedBlackTreeSetSync;

use super::disk::Disk;
use super::model::{self, Action, Effect, Model, Node};
use crate::vfs::testing::{Change, Event, Inode, Name, Recording};

pub(super) struct History {
    pub(super) recording: Recording,
    pub(super) effects: Vec<Effect>,
    /// For each event, and for the end, how many effects come before it.
    first_effects: Vec<usize>,
    pub(super) points: Vec<CrashPoint>,
    /// Each inode that the run made, as it was made.
    pub(super) created: HashMap<Node, Inode>,
    /// The names that the run changed, by their directories. Only these differ between states.
    pub(super) changed_names: BTreeSet<(Node, Name)>,
    /// The fixture's inodes whose contents or attributes the run changed.
    pub(super) changed_inodes: BTreeSet<Node>,
    /// Tells most runs apart, so that the id of another's state is refused.
    pub(super) checksum: u64,
}

/// A moment at which the power may fail. Its collections are persistent, so points share most of
/// their memory.
#[derive(Clone)]
pub(super) struct CrashPoint {
    /// How many events came before it.
    pub(super) events: usize,
    pub(super) marks: usize,
    pub(super) durable: Disk,
    /// The events that have an effect which may or may not be on disk.
    pub(super) pending_events: RedBlackTreeSetSync<usize>,
    pub(super) pending_effects: usize,
    /// The next point differs only by more pending effects, so its states include these.
    pub(super) is_covered_by_next: bool,
}

impl History {
    pub(super) fn new(recording: Recording, model: Model, sector_size: NonZeroU64) -> Self {
        let effects = model::effects(&recording, model, sector_size);
        let created: HashMap<_, _> = (recording.events.iter())
            .filter_map(|event| match event {
                Event::Change { volume, ino, change: Change::New(inode) } => {
                    Some((Node { volume: *volume, ino: *ino }, Inode::clone(inode)))
                }
                _ => None,
            })
            .collect();
        let (mut changed_names, mut changed_inodes) = (BTreeSet::new(), BTreeSet::new());
        let mut hasher = DefaultHasher::new();
        for Effect { event, node, action, after, settled_by, .. } in &effects {
            (event, node, after, settled_by).hash(&mut hasher);
            if let Action::Name { from, to, .. } = action {
                let links = from.iter().chain(to);
                changed_names.extend(links.map(|link| (node.with(link.dir), link.name.clone())));
            } else if !created.contains_key(node) {
                changed_inodes.insert(*node);
            }
        }
        let before = |event| effects.partition_point(|effect| effect.event < event);
        let first_effects = (0..=recording.events.len()).map(before).collect();
        let (points, checksum) = (Vec::new(), hasher.finish());
        let mut history = Self {
            recording,
            effects,
            first_effects,
            points,
            created,
            changed_names,
            changed_inodes,
            checksum,
        };
        history.points = history.crash_points();
        history
    }

    pub(super) fn effects_of(&self, event: usize) -> Range<usize> {
        self.first_effects[event]..self.first_effects[event + 1]
    }

    /// The effects that may or may not be on disk at `point`, in order.
    pub(super) fn pending(&self, point: &CrashPoint) -> Vec<usize> {
        let mut pending = Vec::with_capacity(point.pending_effects);
        let made = point.pending_events.iter().flat_map(|&event| self.effects_of(event));
        pending.extend(made.filter(|&id| !self.is_settled(id, point.events)));
        pending
    }

    /// Whether a sync among the first `events` has saved or dropped the effect.
    pub(super) fn is_settled(&self, effect: usize, events: usize) -> bool {
        self.effects[effect].settled_by.is_some_and(|sync| sync < events)
    }

    /// The change that an effect is a part of.
    pub(super) fn change(&self, event: usize) -> Option<&Change> {
        match &self.recording.events[event] {
            Event::Change { change, .. } => Some(change),
            Event::Mark => None,
        }
    }

    /// One at the start, and one after each event that makes new states possible. A sync that
    /// succeeds only rules some out.
    fn crash_points(&self) -> Vec<CrashPoint> {
        let mut settled_by = HashMap::<usize, Vec<usize>>::new();
        // How many effects that are not yet settled need each inode.
        let mut uses = HashMap::<Node, usize>::new();
        for (id, effect) in self.effects.iter().enumerate() {
            effect.settled_by.inspect(|&sync| settled_by.entry(sync).or_default().push(id));
            effect.nodes().for_each(|node| *uses.entry(node).or_default() += 1);
        }
        let mut now = CrashPoint {
            events: 0,
            marks: 0,
            durable: Disk::new(self, uses.keys().copied()),
            pending_events: RedBlackTreeSetSync::default(),
            pending_effects: 0,
            is_covered_by_next: false,
        };
        let mut points = vec![now.clone()];
        let mut has_only_grown = true;
        for (index, event) in self.recording.events.iter().enumerate() {
            now.events = index + 1;
            let made = self.effects_of(index).len();
            if made > 0 {
                now.pending_events.insert_mut(index);
                now.pending_effects += made;
                points
                    .last_mut()
                    .into_iter()
                    .for_each(|last| last.is_covered_by_next = has_only_grown);
            }
            let settled = settled_by.remove(&index).unwrap_or_default();
            has_only_grown &= settled.is_empty();
            self.settle(&mut now, &settled, &mut uses);
            let is_mark = matches!(event, Event::Mark);
            now.marks += usize::from(is_mark);
            if made > 0 || is_mark || settled.iter().any(|&id| self.effects[id].is_dropped) {
                points.push(now.clone());
                has_only_grown = true;
            }
        }
        points
    }

    fn settle(&self, now: &mut CrashPoint, settled: &[usize], uses: &mut HashMap<Node, usize>) {
        let saved = settled.iter().copied().filter(|&id| !self.effects[id].is_dropped);
        now.durable.save(self, &saved.collect::<Vec<_>>());
        now.pending_effects -= settled.len();
        for of_event in settled.chunk_by(|&a, &b| self.effects[a].event == self.effects[b].event) {
            let event = self.effects[of_event[0]].event;
            if self.effects_of(event).all(|id| self.is_settled(id, now.events)) {
                now.pending_events.remove_mut(&event);
            }
        }
        for node in settled.iter().flat_map(|&id| self.effects[id].nodes()) {
            if *uses.entry(node).and_modify(|count| *count -= 1).or_default() == 0 {
                now.durable.release(self, node);
            }
        }
    }
}
