//! A set of changes, which can be printed, applied and undone.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::capture::{Capture, DEFAULT_LIMIT};
use super::compare::{ComparedPath, Difference, compare, path_end};
use super::diff::Group;
use super::plan::{ApplyPlan, Choice};
use super::selection::{NamedPaths, Place};
use super::source::InMemory;
use super::{Change, ChangeKind, Cover, Diff, Selection, Snapshot, State, WalkScope};
use crate::tree::Ino;
use crate::vfs::{Context, TreeFailure, path};
use crate::{Operation, Result, Sandbox};

/// The changes from one snapshot to another, with the contents of both sides.
///
/// [`apply`](Self::apply) makes the changes in any sandbox, and [`undo`](Self::undo) reverts them.
/// Both change a path only if it is still in the state that the change starts from. Any other path
/// is a conflict, which is left alone and reported. Both obey the sandbox's rules and follow no
/// symlink.
///
/// ```
/// use beneath::snapshot::ChangeSet;
///
/// let ws = beneath::Sandbox::memory();
/// let before = ws.snapshot()?;
/// ws.write("a", "theirs")?;
/// ws.write("b", "theirs")?;
/// let changes = ChangeSet::new(&before, &ws.snapshot()?);
///
/// ws.write("b", "mine")?;
/// ws.write("c", "mine")?;
/// let undone = changes.undo(&ws)?;
/// assert_eq!(undone.changes().to_string(), "removed \"a\": file 644, 6 bytes\n");
/// assert_eq!(undone.conflicts(), [std::path::Path::new("b")]);
/// assert_eq!(ws.read("c")?, b"mine");
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone)]
pub struct ChangeSet {
    /// The earlier snapshot and the later snapshot, in that order.
    pub(crate) sides: [Snapshot; 2],
    pub(crate) nodes: Arc<[ComparedPath]>,
    /// What to do with each of `nodes`, at the same index.
    pub(crate) choices: Vec<Choice>,
    /// Whether `take_only` has limited the set to paths that the caller named. A conflict then does
    /// not prevent the other changes from being applied.
    pub(crate) is_forced: bool,
}

impl ChangeSet {
    /// Collects the changes that [`Snapshot::diff`] lists, plus changes to modification times.
    pub fn new(before: &Snapshot, after: &Snapshot) -> Self {
        let nodes: Arc<[ComparedPath]> = compare([before, after]).into();
        let choices = vec![Choice::Take; nodes.len()];
        Self { sides: [before.clone(), after.clone()], nodes, is_forced: false, choices }
    }

    /// Returns the changes as a [`Diff`], which can be printed or iterated over.
    pub fn diff(&self) -> Diff {
        Diff((0..self.nodes.len()).filter_map(|index| self.change(index)).collect())
    }

    /// Returns the changes that lead back from the later snapshot to the earlier one.
    #[must_use]
    pub fn reversed(&self) -> Self {
        let reverse = |node: &ComparedPath| ComparedPath {
            inos: [node.inos[1], node.inos[0]],
            difference: match node.difference {
                Difference::Shown(ChangeKind::Added) => Difference::Shown(ChangeKind::Removed),
                Difference::Shown(ChangeKind::Removed) => Difference::Shown(ChangeKind::Added),
                other => other,
            },
            ..node.clone()
        };
        let [before, after] = self.sides.clone();
        let nodes = self.nodes.iter().map(reverse).collect();
        Self { sides: [after, before], nodes, is_forced: false, choices: self.choices.clone() }
    }

    /// Keeps only the changes at the paths that `keep` accepts. Each path is relative to the root.
    /// To keep the creation of an entry in a new directory, accept that directory too.
    pub fn retain(&mut self, mut keep: impl FnMut(&Path) -> bool) {
        for index in 0..self.nodes.len() {
            if self.nodes[index].difference != Difference::None && !keep(&self.path(index)) {
                self.choices[index] = Choice::Leave;
            }
        }
    }

    /// Reports what [`apply`](Self::apply) would change, and the conflicts. A dry run changes
    /// nothing, so it does not detect changes that a rule or the operating system would refuse.
    ///
    /// # Errors
    /// Returns the errors of [`Sandbox::snapshot`], for the paths that change.
    pub fn dry_run(&self, sandbox: &Sandbox) -> Result<Applied> {
        Ok(self.plan_in(sandbox)?.into_report(Vec::new()))
    }

    /// Applies each change whose path is still as in the earlier snapshot, and syncs the result to
    /// disk. A path that already matches the later snapshot is not a conflict, so `apply` can
    /// safely be called again.
    ///
    /// # Errors
    /// Returns the errors of [`dry_run`](Self::dry_run) and of [`Sandbox::restore`].
    pub fn apply(&self, sandbox: &Sandbox) -> Result<Applied> {
        sandbox.check_may_restore()?;
        self.plan_in(sandbox)?.run(sandbox, &InMemory)
    }

    /// Applies the [`reversed`](Self::reversed) changes.
    ///
    /// # Errors
    /// Returns the same errors as [`apply`](Self::apply).
    pub fn undo(&self, sandbox: &Sandbox) -> Result<Applied> {
        self.reversed().apply(sandbox)
    }

    /// Checks the changes against the live tree of `sandbox`. Reads only the paths that change, and
    /// the whole contents of each directory that is to be removed.
    fn plan_in(&self, sandbox: &Sandbox) -> Result<ApplyPlan> {
        let selection = self.select(|index| match self.removes_dir(index) {
            _ if self.choices[index] == Choice::Leave => None,
            true => Some(Cover::Tree),
            false => (self.nodes[index].difference != Difference::None
                || !self.sides[0].is_dir(self.nodes[index].inos[0]))
            .then_some(Cover::Entry),
        });
        let scope =
            WalkScope { unlocks: true, omits_unreadable: true, ..WalkScope::new(&selection) };
        let capture = |cx: &Context<'_>| Capture::run(cx, &scope, DEFAULT_LIMIT);
        Ok(ApplyPlan::new(self, &sandbox.vfs().run_on_tree(Operation::Snapshot, capture)?))
    }

    pub(crate) fn path(&self, index: usize) -> PathBuf {
        path_end(&self.nodes, index, usize::MAX).0
    }

    /// Returns the paths of the nodes whose indexes `wanted` accepts. A path longer than 4,096
    /// bytes is replaced by its deepest ancestor within that limit.
    pub(super) fn bounded_paths(&self, wanted: impl Fn(usize) -> bool) -> Vec<PathBuf> {
        let mut shown = vec![(0, 0)];
        for (index, node) in self.nodes.iter().enumerate().skip(1) {
            let (above, len) = shown[node.parent];
            let len = len + node.name.len() + 1;
            shown.push((if len > path::MAX_LEN + 1 { above } else { index }, len));
        }
        let indexes = (0..self.nodes.len()).filter(|&index| wanted(index));
        let mut indexes = Vec::from_iter(indexes.map(|index| shown[index].0));
        indexes.dedup();
        indexes.into_iter().map(|index| self.path(index)).collect()
    }

    pub(crate) fn change(&self, index: usize) -> Option<Change> {
        let node = &self.nodes[index];
        let Difference::Shown(kind) = node.difference else { return None };
        (self.choices[index] != Choice::Leave).then(|| {
            let [before, after] = [0, 1].map(|side| State::of(&self.sides[side], node.inos[side]));
            Change {
                nodes: Arc::clone(&self.nodes),
                index,
                kind,
                before,
                after,
                group: Group::Source,
            }
        })
    }

    /// Whether the change removes a directory, or puts something else in its place.
    pub(super) fn removes_dir(&self, index: usize) -> bool {
        let [before, after] = self.nodes[index].inos;
        self.sides[0].is_dir(before) && !self.sides[1].is_dir(after)
    }

    /// Builds a [`Selection`] from the paths in `self.nodes`. `cover` gets each node's index, and
    /// returns how much of that path to select, or `None` to leave it out. The directories above a
    /// selected path are added too.
    pub(crate) fn select(&self, cover: impl Fn(usize) -> Option<Cover>) -> Selection {
        let mut covers = Vec::from_iter((0..self.nodes.len()).map(cover));
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if covers[index].is_some() {
                covers[node.parent].get_or_insert(Cover::Ancestor);
            }
        }
        let mut selection = Selection::empty();
        let mut places = vec![Place::ROOT; self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            let Some(cover) = covers[index] else { continue };
            if index > 0 {
                places[index] = selection.add(places[node.parent], &node.name);
            }
            selection.widen(places[index], cover);
        }
        selection
    }

    /// Returns the inode that `snapshot` has at each node's path.
    pub(crate) fn resolve_in(&self, snapshot: &Snapshot) -> Vec<Option<Ino>> {
        let mut inos = vec![Some(Ino::ROOT)];
        for node in &self.nodes[1..] {
            inos.push(snapshot.child(inos[node.parent], &node.name));
        }
        inos
    }

    /// Returns, for each of `self.nodes`, how much of that path `selection` selects, or `None` if
    /// the path is not in `selection`.
    pub(crate) fn covers_in(&self, selection: &Selection) -> Vec<Option<Cover>> {
        let mut places = vec![Some(Place::ROOT)];
        for node in &self.nodes[1..] {
            places.push(places[node.parent].and_then(|dir| selection.child(dir, &node.name)));
        }
        places.into_iter().map(|place| Some(selection.cover(place?))).collect()
    }

    /// Keeps only the changes at and beneath `paths`. They become [`Choice::Take`] (apply), even if
    /// they were [`Choice::Contest`] (report as a conflict). Also keeps the creation of the
    /// directories that those changes need. Does nothing if `paths` is empty.
    pub(crate) fn take_only(&mut self, paths: &NamedPaths) -> Result<(), TreeFailure> {
        if paths.0.is_empty() {
            return Ok(());
        }
        for path in &paths.0 {
            let has = |side: &Snapshot| {
                path::names(path).try_fold(Ino::ROOT, |dir, name| side.child(Some(dir), name))
            };
            if self.sides.iter().all(|side| has(side).is_none()) {
                let cause =
                    std::io::Error::new(std::io::ErrorKind::NotFound, "no change has that path")
                        .into();
                return Err(TreeFailure { path: path::to_os(path).into_owned(), cause });
            }
        }
        self.is_forced = true;
        let mut is_needed = vec![false; self.nodes.len()];
        for (index, cover) in self.covers_in(&paths.selection()).into_iter().enumerate().rev() {
            let node = &self.nodes[index];
            let is_named = cover == Some(Cover::Tree) && self.choices[index] != Choice::Leave;
            let is_taken = is_named || (is_needed[index] && !self.sides[0].is_dir(node.inos[0]));
            is_needed[node.parent] |= is_taken && node.inos[1].is_some();
            self.choices[index] = if is_taken { Choice::Take } else { Choice::Leave };
        }
        Ok(())
    }

    /// Keeps only the changes in `selection`. The removal of a directory above a selected path is
    /// kept too, because undoing the changes has to create that directory again.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn narrow(&mut self, selection: &Selection) {
        for (index, cover) in self.covers_in(selection).into_iter().enumerate() {
            let is_kept = |cover| cover > Cover::Ancestor || self.removes_dir(index);
            if !cover.is_some_and(is_kept) {
                self.choices[index] = Choice::Leave;
            }
        }
    }
}

impl fmt::Debug for ChangeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChangeSet").field(&self.diff()).finish()
    }
}

/// The result of applying or undoing a [`ChangeSet`].
#[derive(Clone, Debug)]
pub struct Applied {
    pub(crate) changes: Diff,
    pub(crate) conflicts: Vec<PathBuf>,
    pub(crate) skipped: Vec<PathBuf>,
}

impl Applied {
    /// What was changed in the tree.
    pub fn changes(&self) -> &Diff {
        &self.changes
    }

    /// Returns the paths that were left alone because something else has changed them. They include
    /// a directory that was to be removed but holds other entries, and an entry whose directory is
    /// gone.
    pub fn conflicts(&self) -> &[PathBuf] {
        &self.conflicts
    }

    /// The paths that could not be changed, or not completely, as in
    /// [`Restored::skipped`](super::Restored::skipped).
    pub fn skipped(&self) -> &[PathBuf] {
        &self.skipped
    }

    /// Whether there was no conflict, and nothing was skipped.
    pub fn is_complete(&self) -> bool {
        self.conflicts.is_empty() && self.skipped.is_empty()
    }
}
