//! The ways to choose what is lost at one crash point: by a simple pattern, at random, or each in turn.
//!
//! Each way numbers its outcomes, so a short [`Id`] is enough to make one again.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::id::{Id, Method, Pattern};
use super::model::{DiskChange, VolumeInode};
use super::outcome::{Fate, Survivors};
use super::timeline::{CrashPoint, Timeline};

/// The outcome whose id displays as `text`.
pub(super) fn replay(timeline: &Arc<Timeline>, text: &str) -> Option<Survivors> {
    let mut methods =
        Pattern::ALL.map(Method::Pattern).into_iter().chain([Method::Random, Method::Every]);
    let (stem, _) = text.split_once('-')?;
    let (method, (point, number)) =
        methods.find_map(|it| Some((it, stem.split_once(it.letter())?)))?;
    let (point, number) = (point.parse().ok()?, number.parse().ok()?);
    let at = timeline.points.get(point)?;
    if (Id { point, method, number }).display(&timeline.history).to_string() != text {
        return None;
    }
    match method {
        Method::Pattern(pattern) => {
            (number < pattern.count(at)).then(|| pattern.outcome(timeline, point, number))
        }
        Method::Random => Some(random(timeline, point, number)),
        Method::Every => every(timeline, point).nth(number).map(|(outcome, _)| outcome),
    }
}

impl Pattern {
    pub(super) const ALL: [Self; 4] =
        [Self::Nothing, Self::OneChange, Self::OneEffect, Self::Everything];

    /// How many outcomes it has at `point`.
    pub(super) fn count(self, point: &CrashPoint) -> usize {
        match self {
            Self::Nothing => 1,
            Self::OneChange => 3 * point.pending_events.size(),
            Self::OneEffect => 3 * point.pending_effects,
            Self::Everything => 1 + point.pending_events.size(),
        }
    }

    pub(super) fn outcome(self, timeline: &Arc<Timeline>, point: usize, n: usize) -> Survivors {
        let mut outcome =
            Survivors::new(timeline, Id { point, method: Method::Pattern(self), number: n });
        let nth_event = |n| outcome.point().pending_events.iter().nth(n).copied();
        let of_event = |event| outcome.effects().filter(move |(_, it)| Some(it.event) == event);
        // Each target is lost as widely as the pattern says, or narrowly with zeros, or with garbage.
        let (variant, target) = (n % 3, n / 3);
        let positions: Vec<_> = match self {
            Self::Nothing => Vec::new(),
            Self::OneChange => of_event(nth_event(target))
                .filter(|(_, effect)| variant == 0 || matches!(effect.action, DiskChange::Data(_)))
                .map(|(position, _)| position)
                .collect(),
            Self::OneEffect if variant == 0 => {
                let event = timeline.history.effects[outcome.id_at(target)].event;
                of_event(Some(event))
                    .map(|(position, _)| position)
                    .filter(|&it| it >= target)
                    .collect()
            }
            Self::OneEffect => vec![target],
            Self::Everything => of_event(n.checked_sub(1).and_then(nth_event))
                .map(|(position, _)| position)
                .collect(),
        };
        if matches!(self, Self::Everything) {
            positions.into_iter().for_each(|position| outcome.decide(position, Fate::Kept));
        } else {
            positions.into_iter().for_each(|position| outcome.decide(position, Fate::Lost));
            outcome.keep_the_rest();
            outcome.has_garbage = variant == 2 && outcome.unwritten_appends().next().is_some();
        }
        outcome
    }
}

pub(super) fn random(timeline: &Arc<Timeline>, point: usize, seed: usize) -> Survivors {
    let mut outcome = Survivors::new(timeline, Id { point, method: Method::Random, number: seed });
    let mut rng = Rng::with_seed(seed as u64);
    let mut groups: Vec<_> = (0..outcome.len()).map(|position| position..position + 1).collect();
    if rng.bool() {
        // Whole changes, since a large write would otherwise never come through in one piece.
        let event = |position| timeline.history.effects[outcome.id_at(position)].event;
        groups.dedup_by(|next, group| {
            (event(next.start) == event(group.start)).then(|| group.end = next.end).is_some()
        });
    }
    // The first decisions bind the later ones, so their order matters.
    rng.shuffle(&mut groups);
    let lost = if rng.bool() { rng.usize(2..=4) } else { rng.usize(..=groups.len()) };
    let is_losing_first = lost <= 4;
    for (rank, group) in groups.iter().enumerate() {
        let is_lost = if is_losing_first { rank < lost } else { rng.usize(..groups.len()) < lost };
        let fate = if is_lost { Fate::Lost } else { Fate::Kept };
        group.clone().for_each(|position| outcome.decide(position, fate));
    }
    outcome.has_garbage = rng.bool() && outcome.unwritten_appends().next().is_some();
    outcome
}

/// Every outcome that the model allows at `point`, unless the next point has them too,
/// without varying what no state would show. Each comes with its number of choices, since there are
/// at least as many other outcomes.
pub(super) fn every(
    timeline: &Arc<Timeline>,
    point: usize,
) -> impl Iterator<Item = (Survivors, usize)> + use<> {
    let timeline = Arc::clone(timeline);
    // A depth-first search: the answers that lead to the next outcome, to "is this lost?".
    let mut answers = (!timeline.points[point].is_covered_by_next).then(Vec::new);
    (0..).map_while(move |number| {
        let path = answers.as_mut()?;
        let mut depth = 0;
        let outcome = Survivors::new(&timeline, Id { point, method: Method::Every, number });
        let outcome = choose(outcome, || {
            depth += 1;
            path.resize(path.len().max(depth), false);
            path[depth - 1]
        });
        match path.iter().rposition(|&is_lost| !is_lost) {
            Some(last) => {
                path.truncate(last);
                path.push(true);
            }
            None => answers = None,
        }
        Some((outcome, depth))
    })
}

/// Asks `is_lost` about each open effect that would show: names, then lengths and attributes of
/// the inodes that have a name, then the data within those lengths.
fn choose(mut outcome: Survivors, mut is_lost: impl FnMut() -> bool) -> Survivors {
    let timeline = Arc::clone(outcome.timeline());
    let mut is_kept = |outcome: &mut Survivors, position| {
        if outcome.fate(position).is_none() {
            outcome.decide(position, if is_lost() { Fate::Lost } else { Fate::Kept });
        }
        outcome.is_kept(position)
    };
    let effects: Vec<_> =
        (0..outcome.len()).map(|it| &timeline.history.effects[outcome.id_at(it)]).collect();
    let mut inodes = BTreeMap::<VolumeInode, Visible>::new();
    for effect in &effects {
        inodes.entry(effect.node).or_insert_with(|| Visible::new(&outcome, effect.node));
    }
    let add_names = |inodes: &mut BTreeMap<VolumeInode, Visible>, node, count| {
        inodes.entry(node).and_modify(|inode| inode.names += count);
    };
    for (position, effect) in effects.iter().enumerate() {
        if let DiskChange::Name { from, to, replaced } = &effect.action
            && is_kept(&mut outcome, position)
        {
            add_names(
                &mut inodes,
                effect.node,
                i64::from(to.is_some()) - i64::from(from.is_some()),
            );
            replaced.inspect(|&ino| add_names(&mut inodes, effect.node.with(ino), -1));
        }
    }
    inodes.retain(|_, inode| inode.names > 0);
    for (position, effect) in effects.iter().enumerate() {
        let Some(inode) = inodes.get_mut(&effect.node) else { continue };
        let len = match &effect.action {
            DiskChange::Append(range) => range.end,
            DiskChange::SetLen(len) => *len,
            DiskChange::Attributes => inode.len,
            DiskChange::Name { .. } | DiskChange::Data(_) => continue,
        };
        if is_kept(&mut outcome, position) {
            inode.len = len;
        }
    }
    for (position, effect) in effects.iter().enumerate() {
        if let (DiskChange::Data(range), Some(inode)) = (&effect.action, inodes.get(&effect.node))
            && range.start < inode.len
        {
            is_kept(&mut outcome, position);
        }
    }
    let may_hold_garbage = outcome.unwritten_appends().any(|it| inodes.contains_key(&it.node));
    outcome.has_garbage = may_hold_garbage && is_lost();
    outcome
}

/// What decides how much of an inode a state shows.
struct Visible {
    /// Its link count. Too high a count only costs outcomes that repeat a state.
    names: i64,
    len: u64,
}

impl Visible {
    fn new(outcome: &Survivors, node: VolumeInode) -> Self {
        let durable = outcome.point().durable.get(node);
        let (names, len) = durable.map_or((0, 0), |inode| (inode.nlink as i64, inode.body.len()));
        Self { names, len }
    }
}
