//! One way for a crash to go: when it comes, and which pending effects reach the disk.

use std::sync::Arc;

use super::disk::Disk;
use super::id::Id;
use super::model::{DiskChange, DiskEffect};
use super::timeline::{CrashPoint, Timeline};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Kept,
    Lost,
}

/// Its methods take an effect by its position among those that are pending.
pub(super) struct Survivors {
    timeline: Arc<Timeline>,
    id: Id,
    pending: Vec<usize>,
    /// By position. An effect whose fate is left open is lost.
    fates: Vec<Option<Fate>>,
    /// Whether a file that grew without its data holds garbage there, rather than zeros.
    pub(super) has_garbage: bool,
}

impl Survivors {
    /// With every fate open.
    pub(super) fn new(timeline: &Arc<Timeline>, id: Id) -> Self {
        let pending = timeline.pending(&timeline.points[id.point]);
        let fates = vec![None; pending.len()];
        Self { timeline: Arc::clone(timeline), id, pending, fates, has_garbage: false }
    }

    pub(super) fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    pub(super) fn point(&self) -> &CrashPoint {
        &self.timeline.points[self.id.point]
    }

    /// How many effects are pending.
    pub(super) fn len(&self) -> usize {
        self.pending.len()
    }

    /// Each pending effect with its position.
    pub(super) fn effects(&self) -> impl Iterator<Item = (usize, &DiskEffect)> {
        self.pending.iter().map(|&id| &self.timeline.history.effects[id]).enumerate()
    }

    pub(super) fn id_at(&self, position: usize) -> usize {
        self.pending[position]
    }

    pub(super) fn fate(&self, position: usize) -> Option<Fate> {
        self.fates[position]
    }

    pub(super) fn is_kept(&self, position: usize) -> bool {
        self.fates[position] == Some(Fate::Kept)
    }

    /// Decides an effect's fate if it is open, and with it the fate of all that the model ties to it.
    /// So an effect that is still open can always go either way.
    pub(super) fn decide(&mut self, position: usize, fate: Fate) {
        let mut tied = smallvec::SmallVec::<[usize; 8]>::from_slice(&[position]);
        while let Some(position) = tied.pop() {
            if self.fates[position].is_none() {
                self.fates[position] = Some(fate);
                let effect = &self.timeline.history.effects[self.pending[position]];
                let next = if fate == Fate::Kept { &effect.after } else { &effect.before };
                tied.extend(next.iter().filter_map(|id| self.pending.binary_search(id).ok()));
            }
        }
    }

    pub(super) fn keep_the_rest(&mut self) {
        self.fates.iter_mut().for_each(|fate| _ = fate.get_or_insert(Fate::Kept));
    }

    /// The appends that reach the disk without their data.
    pub(super) fn unwritten_appends(&self) -> impl Iterator<Item = &DiskEffect> {
        let lacks_data = |position: usize| {
            let data = self.pending.binary_search(&(self.pending[position] - 1));
            !data.is_ok_and(|data| self.is_kept(data))
        };
        self.effects().filter_map(move |(position, effect)| {
            let is_append = matches!(effect.action, DiskChange::Append(_));
            (is_append && self.is_kept(position) && lacks_data(position)).then_some(effect)
        })
    }

    pub(super) fn to_disk(&self) -> Disk {
        let kept = (0..self.len()).filter(|&position| self.is_kept(position));
        let kept: Vec<_> = kept.map(|position| self.pending[position]).collect();
        let mut disk = self.point().durable.clone();
        disk.crash(&self.timeline.history, &kept, self.has_garbage);
        disk
    }

    pub(super) fn id(&self) -> String {
        self.id.display(&self.timeline.history).to_string()
    }
}
