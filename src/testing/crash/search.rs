//! Chooses the outcomes to try: simple losses first, then either all the others or a random sample.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, OnceLock};

use fastrand::Rng;

use super::disk::Disk;
use super::history::{CrashPoint, History};
use super::model::{Action, Node};
use super::outcome::{Fate, Outcome};

/// How many states are remembered, so as not to give them again.
const MAX_REMEMBERED: usize = 1 << 16;

/// How many known states in a row end a random search.
const MAX_REPEATS: usize = 1000;

type Outcomes = Box<dyn Iterator<Item = Outcome> + Send + Sync>;

pub(super) struct Search {
    history: Arc<History>,
    budget: usize,
    rng: Rng,
    is_exhaustive: OnceLock<bool>,
    seen: HashSet<u64>,
    given: usize,
    /// How many stages have begun: one for each [`Pattern`], and the last.
    stages: usize,
    outcomes: Outcomes,
    /// The value of `given` at which the current stage ends.
    stage_end: usize,
}

impl Search {
    pub(super) fn new(history: &Arc<History>, budget: usize, seed: u64) -> Self {
        Self {
            history: Arc::clone(history),
            budget,
            rng: Rng::with_seed(seed),
            is_exhaustive: OnceLock::new(),
            seen: HashSet::new(),
            given: 0,
            stages: 0,
            outcomes: Box::new(std::iter::empty()),
            stage_end: 0,
        }
    }

    pub(super) fn is_exhaustive(&self) -> bool {
        *self.is_exhaustive.get_or_init(|| all(&self.history).nth(self.budget).is_none())
    }

    /// Each pattern gets an equal share of the budget, so that none crowds out the later stages.
    fn begin_stage(&mut self) -> Option<()> {
        let share = self.budget.div_ceil(Pattern::ALL.len() + 1);
        (self.outcomes, self.stage_end) = match Pattern::ALL.get(self.stages) {
            _ if self.stages > Pattern::ALL.len() => return None,
            Some(pattern) => {
                let outcomes = pattern.outcomes(&self.history, share, &mut self.rng);
                let mut end = self.budget.min(self.given.saturating_add(share));
                // The last stage would give again whatever is not remembered.
                if end > MAX_REMEMBERED && self.is_exhaustive() {
                    end = MAX_REMEMBERED;
                }
                // Many may lead to the same state, as all losses in a file with no name do.
                (Box::new(outcomes.take(share.saturating_mul(4))) as Outcomes, end)
            }
            None if self.is_exhaustive() => (Box::new(all(&self.history)) as _, usize::MAX),
            None => (Box::new(random(&self.history, self.rng.fork())) as _, self.budget),
        };
        self.stages += 1;
        Some(())
    }
}

impl Iterator for Search {
    type Item = (Outcome, Disk);

    fn next(&mut self) -> Option<Self::Item> {
        let mut repeats = 0;
        loop {
            let is_random = self.stages > Pattern::ALL.len() && !self.is_exhaustive();
            let is_over = self.given >= self.stage_end || (is_random && repeats >= MAX_REPEATS);
            let Some(outcome) = (!is_over).then(|| self.outcomes.next()).flatten() else {
                (self.stage_end, repeats) = (0, 0);
                self.begin_stage()?;
                continue;
            };
            let disk = outcome.to_disk();
            let fingerprint = disk.fingerprint(&self.history, outcome.point().marks);
            if self.seen.contains(&fingerprint) {
                repeats += 1;
                continue;
            }
            if self.seen.len() < MAX_REMEMBERED {
                self.seen.insert(fingerprint);
            }
            self.given += 1;
            return Some((outcome, disk));
        }
    }
}

/// A simple kind of loss. Whatever the model ties to a lost or a kept effect goes the same way.
#[derive(Clone, Copy)]
enum Pattern {
    Nothing,
    /// One change whole, or only its data.
    OneChange,
    /// One effect, or a change from that effect on.
    OneEffect,
    /// Everything, or all but one change.
    Everything,
}

impl Pattern {
    const ALL: [Self; 4] = [Self::Nothing, Self::OneChange, Self::OneEffect, Self::Everything];

    fn count(self, point: &CrashPoint) -> usize {
        match self {
            Self::Nothing => 1,
            Self::OneChange => 3 * point.pending_events.size(),
            Self::OneEffect => 3 * point.pending_effects,
            Self::Everything => 1 + point.pending_events.size(),
        }
    }

    /// All of this kind: in order if `share` covers them, and otherwise spread over the whole run.
    fn outcomes(
        self,
        history: &Arc<History>,
        share: usize,
        rng: &mut Rng,
    ) -> impl Iterator<Item = Outcome> + use<> {
        let index = Index::new(history, |point| self.count(point));
        let (total, history) = (index.total(), Arc::clone(history));
        let (mut next, mut stride) = (0, 1);
        if total > share as u64 {
            // Steps of the golden ratio spread evenly. Without a common factor they miss no number.
            (next, stride) = (rng.u64(..total), (total as f64 * 0.618) as u64);
            while gcd(stride, total) != 1 {
                stride += 1;
            }
        }
        (0..total).map(move |_| {
            let (point, n) = index.locate(next);
            next = (next + stride) % total;
            self.nth(Outcome::new(&history, point), n)
        })
    }

    fn nth(self, mut outcome: Outcome, n: usize) -> Outcome {
        let nth_event = |n| outcome.point().pending_events.iter().nth(n).copied();
        let of_event = |event| outcome.effects().filter(move |(_, it)| Some(it.event) == event);
        let (variant, target) = (n % 3, n / 3);
        let positions: Vec<_> = match self {
            Self::Nothing => Vec::new(),
            Self::OneChange => of_event(nth_event(target))
                .filter(|(_, effect)| variant == 0 || matches!(effect.action, Action::Data(_)))
                .map(|(position, _)| position)
                .collect(),
            Self::OneEffect if variant == 0 => {
                let event = outcome.history().effects[outcome.id_at(target)].event;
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

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Numbers the items of all crash points in one sequence. It holds where each point's items end.
struct Index(Vec<u64>);

impl Index {
    fn new(history: &History, count: impl Fn(&CrashPoint) -> usize) -> Self {
        let ends = history.points.iter().scan(0, |end, point| {
            *end += count(point) as u64;
            Some(*end)
        });
        Self(ends.collect())
    }

    fn total(&self) -> u64 {
        self.0.last().copied().unwrap_or(0)
    }

    /// The point, and the item's number within it.
    fn locate(&self, number: u64) -> (usize, usize) {
        let point = self.0.partition_point(|&end| end <= number);
        (point, (number - point.checked_sub(1).map_or(0, |before| self.0[before])) as usize)
    }
}

/// Endless. A point comes up as often as it has pending effects.
fn random(history: &Arc<History>, mut rng: Rng) -> impl Iterator<Item = Outcome> + use<> {
    let index = Index::new(history, |point| 1 + point.pending_effects);
    let history = Arc::clone(history);
    std::iter::repeat_with(move || {
        let mut outcome = Outcome::new(&history, index.locate(rng.u64(..index.total())).0);
        let mut groups: Vec<_> =
            (0..outcome.len()).map(|position| position..position + 1).collect();
        if rng.bool() {
            // Whole changes, since a large write would otherwise never come through in one piece.
            let event = |position| history.effects[outcome.id_at(position)].event;
            groups.dedup_by(|next, group| {
                (event(next.start) == event(group.start)).then(|| group.end = next.end).is_some()
            });
        }
        // The first decisions bind the later ones, so their order matters.
        rng.shuffle(&mut groups);
        let lost = if rng.bool() { rng.usize(2..=4) } else { rng.usize(..=groups.len()) };
        let is_losing_first = lost <= 4;
        for (rank, group) in groups.iter().enumerate() {
            let is_lost =
                if is_losing_first { rank < lost } else { rng.usize(..groups.len()) < lost };
            let fate = if is_lost { Fate::Lost } else { Fate::Kept };
            group.clone().for_each(|position| outcome.decide(position, fate));
        }
        outcome.has_garbage = rng.bool() && outcome.unwritten_appends().next().is_some();
        outcome
    })
}

/// Every outcome that the model allows, except that it does not vary what no state would show.
fn all(history: &Arc<History>) -> impl Iterator<Item = Outcome> + use<> {
    let history = Arc::clone(history);
    (0..history.points.len()).flat_map(move |point| {
        let history = Arc::clone(&history);
        // A depth-first search: the answers that led to the last outcome, to "is this lost?".
        let mut answers = (!history.points[point].is_covered_by_next).then(Vec::new);
        std::iter::from_fn(move || {
            let path = answers.as_mut()?;
            let mut depth = 0;
            let outcome = choose(Outcome::new(&history, point), || {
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
            Some(outcome)
        })
    })
}

/// Asks `is_lost` about each open effect that would show: names, then lengths and attributes of
/// the inodes that have a name, then the data within those lengths.
fn choose(mut outcome: Outcome, mut is_lost: impl FnMut() -> bool) -> Outcome {
    let history = Arc::clone(outcome.history());
    let mut is_kept = |outcome: &mut Outcome, position| {
        if outcome.fate(position).is_none() {
            outcome.decide(position, if is_lost() { Fate::Lost } else { Fate::Kept });
        }
        outcome.is_kept(position)
    };
    let effects: Vec<_> =
        (0..outcome.len()).map(|it| &history.effects[outcome.id_at(it)]).collect();
    let mut inodes = BTreeMap::<Node, Visible>::new();
    for effect in &effects {
        inodes.entry(effect.node).or_insert_with(|| Visible::new(&outcome, effect.node));
    }
    let add_names = |inodes: &mut BTreeMap<Node, Visible>, node, count| {
        inodes.entry(node).and_modify(|inode| inode.names += count);
    };
    for (position, effect) in effects.iter().enumerate() {
        if let Action::Name { from, to, replaced } = &effect.action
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
            Action::Append(range) => range.end,
            Action::SetLen(len) => *len,
            Action::Attributes => inode.len,
            Action::Name { .. } | Action::Data(_) => continue,
        };
        if is_kept(&mut outcome, position) {
            inode.len = len;
        }
    }
    for (position, effect) in effects.iter().enumerate() {
        if let (Action::Data(range), Some(inode)) = (&effect.action, inodes.get(&effect.node))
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
    fn new(outcome: &Outcome, node: Node) -> Self {
        let durable = outcome.point().durable.get(node);
        let (names, len) = durable.map_or((0, 0), |inode| (inode.nlink as i64, inode.body.len()));
        Self { names, len }
    }
}
