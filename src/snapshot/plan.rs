//! Deciding, for each change in a set, whether the live tree still allows it.

use std::collections::HashSet;
use std::path::PathBuf;

use super::compare::{Difference, difference};
use super::restore::{RestoreJob, Times, Writes};
use super::{Applied, ChangeKind, ChangeSet, Cover, Selection, Snapshot, Source};
use crate::tree::Ino;
use crate::{Operation, Result, Sandbox};

/// What to do with the change at one path when a [`ChangeSet`] is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Take,
    Leave,
    /// Report the change as a conflict, even if the live entry is as the change expects. Another
    /// writer has changed the same path, and applying the change would destroy that writer's work.
    Contest,
    /// Apply the change even if the live tree differs from the earlier snapshot, because the caller
    /// knows that the difference does not matter.
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code, reason = "only an undo knows"))]
    Force,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PathVerdict {
    Nothing,
    Apply,
    Conflict,
    /// The live tree has an entry at this path that could not be read, and so must be left alone.
    Skip,
}

/// A change set, checked against the live tree.
pub(crate) struct ApplyPlan {
    /// The change set, with [`Choice::Take`] for exactly the nodes that are to be applied.
    pub(crate) changes: ChangeSet,
    verdicts: Vec<PathVerdict>,
    /// The paths that may be changed.
    pub(crate) selection: Selection,
    pub(crate) times: Times,
    /// Whether every entry that will be replaced has been backed up elsewhere.
    pub(crate) is_saved: bool,
    writes: Writes,
}

impl ApplyPlan {
    pub(crate) fn new(set: &ChangeSet, live: &Snapshot) -> Self {
        let live_inos = set.resolve_in(live);
        let mut verdicts = Vec::<PathVerdict>::with_capacity(set.nodes.len());
        for (index, node) in set.nodes.iter().enumerate() {
            let (parent, live_dir) = (&set.nodes[node.parent], live_inos[node.parent]);
            let is_omitted = live_dir.is_some_and(|dir| live.omission(dir, &node.name).is_some());
            let is_beneath_skipped = index > 0 && verdicts[node.parent] == PathVerdict::Skip;
            // Whether the entry has a parent directory: either the live tree has one, or this plan
            // creates one. A live directory counts even if the plan replaces it, because its
            // entries must be removed first.
            let has_dir = index == 0
                || live.is_dir(live_dir)
                || (verdicts[node.parent] == PathVerdict::Apply
                    && set.sides[1].is_dir(parent.inos[1]));
            verdicts.push(match judge(set, index, live, live_inos[index]) {
                _ if is_beneath_skipped || (is_omitted && index > 0) => PathVerdict::Skip,
                PathVerdict::Apply if !has_dir => PathVerdict::Conflict,
                verdict => verdict,
            });
        }
        keep_occupied_dirs(set, live, &live_inos, &mut verdicts);

        let mut changes = set.clone();
        for (index, verdict) in verdicts.iter_mut().enumerate() {
            changes.choices[index] = Choice::Take;
            if *verdict != PathVerdict::Apply {
                changes.choices[index] = Choice::Leave;
                let is_shown = matches!(set.nodes[index].difference, Difference::Shown(_));
                if !is_shown || set.choices[index] == Choice::Leave {
                    *verdict = PathVerdict::Nothing;
                }
            }
        }
        let selection = select_with_links(&changes, live, &live_inos);
        Self {
            changes,
            verdicts,
            selection,
            times: Times::Renewed,
            is_saved: false,
            writes: Writes::InPlace,
        }
    }

    /// Builds the plan for applying an overlay's or a branch's changes to its base. `set.sides[0]`
    /// must be a snapshot of the base as it is now. If any change is a conflict, the plan changes
    /// nothing, unless `set.is_forced`.
    pub(crate) fn all_or_nothing(set: &ChangeSet) -> Self {
        let mut plan = Self { writes: Writes::ByRename, ..Self::new(set, &set.sides[0]) };
        if set.is_forced {
            // In a forced set, only one kind of conflict remains: the removal of a directory that
            // holds entries which the set does not remove. Report that directory as skipped. It
            // stays, and so do those entries.
            plan.verdicts
                .iter_mut()
                .filter(|it| **it == PathVerdict::Conflict)
                .for_each(|it| *it = PathVerdict::Skip);
        } else if plan.verdicts.contains(&PathVerdict::Conflict) {
            plan.changes.choices.fill(Choice::Leave);
            plan.selection = Selection::empty();
        }
        plan
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn is_conflict(&self, index: usize) -> bool {
        self.verdicts[index] == PathVerdict::Conflict
    }

    /// Applies the plan to `sandbox`, reading the contents of the later snapshot's files from
    /// `source`.
    pub(crate) fn run(self, sandbox: &Sandbox, source: &dyn Source) -> Result<Applied> {
        let skipped = self.restore(sandbox, source, 1, &self.selection)?;
        Ok(self.report_on(sandbox, skipped))
    }

    /// Like [`Self::run`], but applies the plan through `guarded`, a handle that refuses changes to
    /// protected files such as git's hooks. `base` is a handle on the same tree without that
    /// protection.
    ///
    /// A moved file is applied as a removal and a creation. If `guarded` refuses the creation, the
    /// file would be lost, so it is put back at its old path through `base`.
    pub(crate) fn run_guarded(
        self,
        (base, guarded): (&Sandbox, &Sandbox),
        source: &dyn Source,
    ) -> Result<Applied> {
        let mut skipped = self.restore(guarded, source, 1, &self.selection)?;
        let kept = self.sources_of(&skipped);
        if kept.contains(&true) {
            self.restore(
                base,
                source,
                0,
                &self.changes.select(|index| kept[index].then_some(Cover::Entry)),
            )?;
            skipped.extend(self.changes.bounded_paths(|index| kept[index]));
        }
        Ok(self.report_on(guarded, skipped))
    }

    /// Finds the moved files that would be lost because their new path is in `skipped`. The result
    /// has one flag per node. The flag is set for the old path of such a file, and for each removed
    /// directory above that path. A removed file counts as moved if it is not empty and has the
    /// same contents as a skipped file.
    fn sources_of(&self, skipped: &[PathBuf]) -> Vec<bool> {
        let ChangeSet { nodes, sides, choices, .. } = &self.changes;
        let taken = || {
            (0..nodes.len()).filter(|&index| choices[index] == Choice::Take && !skipped.is_empty())
        };
        let skipped = HashSet::<_>::from_iter(skipped.iter().map(PathBuf::as_path));
        let refused = taken()
            .filter(|&index| self.changes.path(index).ancestors().any(|it| skipped.contains(it)));
        let refused =
            Vec::from_iter(refused.filter_map(|index| sides[1].file(nodes[index].inos[1])));
        let mut kept = vec![false; nodes.len()];
        for index in taken().rev().filter(|&index| nodes[index].inos[1].is_none()) {
            let file = sides[0].file(nodes[index].inos[0]).filter(|file| file.contents.len() > 0);
            kept[index] |= file.is_some_and(|file| refused.contains(&file));
            let parent = nodes[index].parent;
            kept[parent] |= kept[index] && nodes[parent].inos[1].is_none();
        }
        kept
    }

    /// Restores the paths in `selection` to their state in the snapshot `self.changes.sides[side]`.
    /// Returns the paths that were skipped.
    fn restore(
        &self,
        sandbox: &Sandbox,
        source: &dyn Source,
        side: usize,
        selection: &Selection,
    ) -> Result<Vec<PathBuf>> {
        let job = RestoreJob {
            snapshot: &self.changes.sides[side],
            source,
            selection,
            times: self.times,
            is_saved: self.is_saved,
            syncs: true,
            writes: self.writes,
        };
        sandbox.vfs().run_on_tree(Operation::Restore, |cx| job.run(cx))
    }

    fn report_on(self, sandbox: &Sandbox, skipped: Vec<PathBuf>) -> Applied {
        let mut applied = self.into_report(skipped);
        if !applied.skipped.is_empty() {
            // A change beneath a skipped directory may or may not have been made. Report it as made
            // only if the entry now exists or, for a removal, is now gone.
            let skipped = HashSet::<_>::from_iter(applied.skipped.iter().map(PathBuf::as_path));
            applied.changes.0.retain(|change| {
                let path = change.path();
                !path.ancestors().any(|dir| skipped.contains(dir))
                    || sandbox.symlink_metadata(&path).is_ok() == change.after().is_some()
            });
        }
        applied
    }

    /// Converts the plan into its report. `refused` lists the paths that the restore skipped.
    pub(crate) fn into_report(self, refused: Vec<PathBuf>) -> Applied {
        let with = |verdict| self.changes.bounded_paths(|index| self.verdicts[index] == verdict);
        let (conflicts, mut skipped) = (with(PathVerdict::Conflict), with(PathVerdict::Skip));
        let mut changes = self.changes.diff();
        if !refused.is_empty() {
            let refused = HashSet::<_>::from_iter(&refused);
            changes.0.retain(|change| !refused.contains(&change.path()));
        }
        skipped.extend(refused);
        skipped.sort();
        skipped.dedup();
        Applied { changes, conflicts, skipped }
    }
}

/// Decides whether to apply one node, ignoring its parent and children. `now` is the inode that
/// `live` has at the node's path.
fn judge(set: &ChangeSet, index: usize, live: &Snapshot, now: Option<Ino>) -> PathVerdict {
    let node = &set.nodes[index];
    let against = |side: usize| difference([&set.sides[side], live], [node.inos[side], now]);
    let matches = |side| !matches!(against(side), Difference::Shown(_));
    match (node.difference, set.choices[index]) {
        (Difference::None, _) | (_, Choice::Leave) => PathVerdict::Nothing,
        (Difference::Shown(ChangeKind::Unreadable), _) => PathVerdict::Skip,
        (Difference::Time, Choice::Take) if against(0) == Difference::None => PathVerdict::Apply,
        (Difference::Time, _) => PathVerdict::Nothing,
        (_, Choice::Take) if matches(0) => PathVerdict::Apply,
        _ if matches(1) => PathVerdict::Nothing,
        (_, Choice::Force) => PathVerdict::Apply,
        _ => PathVerdict::Conflict,
    }
}

/// Cancels the removal of each directory that holds an entry which stays.
fn keep_occupied_dirs(
    set: &ChangeSet,
    live: &Snapshot,
    live_inos: &[Option<Ino>],
    verdicts: &mut [PathVerdict],
) {
    // For each directory, how many of its live entries are removed, and how many are skipped.
    let mut counts = vec![(0, 0); verdicts.len()];
    for (index, node) in set.nodes.iter().enumerate().rev() {
        if let Some(dir) = live_inos[index]
            && verdicts[index] == PathVerdict::Apply
            && set.removes_dir(index)
        {
            let entries =
                live.tree.get(dir).and_then(|dir| dir.children()).map_or(0, |it| it.size());
            let has_omitted = live.exclusions().is_some_and(|it| it.omitted_in(dir).count() > 0);
            let (removed, skipped) = counts[index];
            if removed + skipped < entries {
                verdicts[index] = PathVerdict::Conflict;
            } else if skipped > 0 || has_omitted {
                verdicts[index] = PathVerdict::Skip;
            }
        }
        match verdicts[index] {
            _ if live_inos[index].is_none() => {}
            PathVerdict::Apply => counts[node.parent].0 += 1,
            PathVerdict::Skip => counts[node.parent].1 += 1,
            _ => {}
        }
    }
}

/// Selects the paths that change. If the file at such a path has other hard links that need no
/// change, selects those too, so that the restore can tell which names must share an inode.
fn select_with_links(changes: &ChangeSet, live: &Snapshot, live_inos: &[Option<Ino>]) -> Selection {
    let (nodes, wanted) = (&changes.nodes, &changes.sides[1]);
    let taken = || (0..nodes.len()).filter(|&index| changes.choices[index] == Choice::Take);
    let wanted_files = HashSet::<_>::from_iter(taken().filter_map(|index| nodes[index].inos[1]));
    let live_files = HashSet::<_>::from_iter(taken().filter_map(|index| live_inos[index]));
    changes.select(|index| {
        let (then, now) = (nodes[index].inos[1], live_inos[index]);
        let is_other_name = (then.is_some_and(|ino| wanted_files.contains(&ino))
            || now.is_some_and(|ino| live_files.contains(&ino)))
            && !matches!(difference([wanted, live], [then, now]), Difference::Shown(_));
        (changes.choices[index] == Choice::Take || is_other_name).then_some(Cover::Entry)
    })
}
