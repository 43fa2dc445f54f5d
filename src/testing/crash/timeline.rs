//! The moments of a run at which the power may fail, with what is durable and what is pending at each.

use std::collections::HashMap;

use rpds::RedBlackTreeSetSync;

use super::disk::Disk;
use super::history::History;
use super::model::VolumeInode;
use crate::memory::log::Event;

pub(super) struct Timeline {
    pub(super) history: History,
    pub(super) points: Vec<CrashPoint>,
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

impl Timeline {
    pub(super) fn new(history: History) -> Self {
        Self { points: crash_points(&history), history }
    }

    /// The effects that may or may not be on disk at `point`, in order.
    pub(super) fn pending(&self, point: &CrashPoint) -> Vec<usize> {
        let mut pending = Vec::with_capacity(point.pending_effects);
        let made = point.pending_events.iter().flat_map(|&event| self.history.effects_of(event));
        pending.extend(made.filter(|&id| !self.history.is_settled(id, point.events)));
        pending
    }
}

/// One at the start, and one after each event that makes new states possible. A sync that
/// succeeds only rules some out.
fn crash_points(history: &History) -> Vec<CrashPoint> {
    let mut settled_by = HashMap::<usize, Vec<usize>>::new();
    // How many effects that are not yet settled need each inode.
    let mut uses = HashMap::<VolumeInode, usize>::new();
    for (id, effect) in history.effects.iter().enumerate() {
        effect.settled_by.inspect(|&sync| settled_by.entry(sync).or_default().push(id));
        effect.nodes().for_each(|node| *uses.entry(node).or_default() += 1);
    }
    let mut now = CrashPoint {
        events: 0,
        marks: 0,
        durable: Disk::new(history, uses.keys().copied()),
        pending_events: RedBlackTreeSetSync::default(),
        pending_effects: 0,
        is_covered_by_next: false,
    };
    let mut points = vec![now.clone()];
    let mut has_only_grown = true;
    for (index, event) in history.recording.events.iter().enumerate() {
        now.events = index + 1;
        let made = history.effects_of(index).len();
        if made > 0 {
            now.pending_events.insert_mut(index);
            now.pending_effects += made;
            points.last_mut().into_iter().for_each(|last| last.is_covered_by_next = has_only_grown);
        }
        let settled = settled_by.remove(&index).unwrap_or_default();
        has_only_grown &= settled.is_empty();
        settle(history, &mut now, &settled, &mut uses);
        let is_mark = matches!(event, Event::Mark(_));
        now.marks += usize::from(is_mark);
        if made > 0 || is_mark || settled.iter().any(|&id| history.effects[id].is_dropped) {
            points.push(now.clone());
            has_only_grown = true;
        }
    }
    points
}

fn settle(
    history: &History,
    now: &mut CrashPoint,
    settled: &[usize],
    uses: &mut HashMap<VolumeInode, usize>,
) {
    let saved = settled.iter().copied().filter(|&id| !history.effects[id].is_dropped);
    now.durable.save(history, &saved.collect::<Vec<_>>());
    now.pending_effects -= settled.len();
    for of_event in settled.chunk_by(|&a, &b| history.effects[a].event == history.effects[b].event)
    {
        let event = history.effects[of_event[0]].event;
        if history.effects_of(event).all(|id| history.is_settled(id, now.events)) {
            now.pending_events.remove_mut(&event);
        }
    }
    for node in settled.iter().flat_map(|&id| history.effects[id].nodes()) {
        if *uses.entry(node).and_modify(|count| *count -= 1).or_default() == 0 {
            now.durable.release(history, node);
        }
    }
}
