//! What an undo and a review have to know about git's own files.
//!
//! A commit is a change to several files that make sense only together, and a later commit can need
//! the objects of an earlier one without changing them. So the paths in a git directory cannot be
//! undone one by one.

#[cfg(feature = "branch")]
mod apply;
mod index;
mod shared_refs;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::path::PathBuf;

pub use self::shared_refs::SharedRef;
pub(super) use self::shared_refs::{SharedRefs, still_moved};
#[cfg(feature = "branch")]
pub(crate) use self::{apply::take_only, index::staged};
use super::Checkpoints;
use super::format::{Digest, Ending};
use crate::snapshot::{
    ApplyPlan, ChangeKind, ChangeSet, Choice, Cover, Difference, Selection, Snapshot, Source,
};
use crate::vfs::path;

const MAX_READ: usize = 64 << 20;

/// What an entry in a git directory is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum GitPart {
    /// Hooks and settings. They can make git run a program, and no commit depends on them.
    Control,
    Objects,
    /// What is beneath `refs`.
    Refs,
    /// `HEAD` and `packed-refs`, which decide what a loose ref means.
    RefContext,
    Reflogs,
    Index,
    Other,
}

/// For each node of `set`, returns the node of the git directory that contains it and its
/// `GitPart`, or `None` if the node is not in a git directory.
pub(super) fn classify(set: &ChangeSet) -> Vec<Option<(usize, GitPart)>> {
    let mut parts = Vec::with_capacity(set.nodes.len());
    for (index, node) in set.nodes.iter().enumerate() {
        let is_git_dir = |side: usize| {
            let has =
                |name: &str| set.sides[side].child(node.inos[side], name.as_bytes()).is_some();
            set.sides[side].is_dir(node.inos[side])
                && (*node.name == *b".git" || ["HEAD", "objects", "refs"].into_iter().all(has))
        };
        parts.push(match parts.get(node.parent).copied().flatten() {
            None => (0..2).any(is_git_dir).then_some((index, GitPart::Other)),
            Some((dir, GitPart::Objects)) if *node.name == *b"alternates" => {
                Some((dir, GitPart::Control))
            }
            Some((dir, GitPart::Other)) => Some((dir, part_named(&node.name))),
            inherited => inherited,
        });
    }
    parts
}

fn part_named(name: &[u8]) -> GitPart {
    match name {
        b"hooks" | b"config" | b"config.worktree" | b"commondir" | b"gitdir" | b"attributes" => {
            GitPart::Control
        }
        b"objects" => GitPart::Objects,
        b"refs" | b"reftable" => GitPart::Refs,
        b"HEAD" | b"packed-refs" => GitPart::RefContext,
        b"logs" => GitPart::Reflogs,
        b"index" => GitPart::Index,
        _ => GitPart::Other,
    }
}

/// The nodes of `set` in git directories that differ, each with its directory's node and its part.
fn differing(set: &ChangeSet) -> Vec<(usize, usize, GitPart)> {
    let nodes = classify(set).into_iter().enumerate();
    let nodes =
        nodes.filter(|(index, _)| matches!(set.nodes[*index].difference, Difference::Shown(_)));
    nodes.filter_map(|(index, in_git)| in_git.map(|(dir, part)| (index, dir, part))).collect()
}

/// For each git index that differs in `set`, returns its path and the hash of what it stages now.
pub(super) fn staged_now(checkpoints: &Checkpoints, set: &ChangeSet) -> Vec<(Vec<u8>, Digest)> {
    let indexes = differing(set).into_iter().filter(|(.., part)| *part == GitPart::Index);
    let staged = |path: PathBuf| {
        Some((path::to_bytes(&path).into_owned(), index::staged(&checkpoints.read_live(&path)?)?))
    };
    indexes.filter_map(|(node, ..)| staged(set.path(node))).collect()
}

/// Adjusts `undo`, the change set from the end of a run back to its start, so that it does not
/// damage git work that others have done. Returns the git directories whose changes cannot be
/// undone, which the caller reports as conflicts.
///
/// If the run is the apply of a branch, `applied` has the paths that were recorded for it.
pub(super) fn protect_later_work(
    checkpoints: &Checkpoints,
    undo: &mut ChangeSet,
    live: &Snapshot,
    (ending, applied): (&Ending, Option<&Selection>),
    source: &dyn Source,
) -> Vec<PathBuf> {
    let (changes, later) = (differing(undo), ChangeSet::new(&undo.sides[0], live));
    // For each git directory, `meanwhile` has the parts that others changed during the run, and
    // `by_others` has the parts that they changed during the run or after it.
    let [mut meanwhile, mut by_others] =
        [(); 2].map(|()| HashMap::<PathBuf, HashSet<GitPart>>::new());
    // No other process runs git in a branch, so the files that an apply wrote hold nobody else's work.
    let is_others = |node: usize| applied.is_none() && undo.choices[node] != Choice::Take;
    for &(_, dir, part) in changes.iter().filter(|(node, ..)| is_others(*node)) {
        meanwhile.entry(undo.path(dir)).or_default().insert(part);
    }
    by_others.clone_from(&meanwhile);
    let mut rewritten_indexes = HashSet::new();
    let recorded = later.covers_in(applied.unwrap_or(&Selection::all()));
    for (node, dir, part) in differing(&later) {
        // An entry that was not recorded may be new, and may need the run's objects.
        let is_recorded = matches!(recorded[node], Some(Cover::Entry | Cover::Tree));
        let (path, part) = (later.path(node), if is_recorded { part } else { GitPart::Other });
        let ended = ending.staged.iter().find(|(at, _)| **at == *path::to_bytes(&path));
        let is_refreshed = |(_, staged): &(_, Digest)| {
            checkpoints.read_live(&path).and_then(|it| index::staged(&it)) == Some(*staged)
        };
        if part == GitPart::Index {
            rewritten_indexes.insert((path.clone(), ended.is_some_and(is_refreshed)));
        }
        if !rewritten_indexes.contains(&(path, true)) {
            by_others.entry(later.path(dir)).or_default().insert(part);
        }
    }

    for &(node, dir, part) in &changes {
        let is_contested = undo.choices[node] == Choice::Contest;
        if undo.choices[node] == Choice::Leave || (is_contested && part != GitPart::Index) {
            continue;
        }
        let brings_back = undo.nodes[node].difference == Difference::Shown(ChangeKind::Added);
        if part == GitPart::Objects && !brings_back && by_others.contains_key(&undo.path(dir)) {
            undo.choices[node] = Choice::Leave;
        } else if part == GitPart::Index {
            let path = undo.path(node);
            let ended = ending.staged.iter().find(|(at, _)| **at == *path::to_bytes(&path));
            let file = undo.sides[1].file(undo.nodes[node].inos[1]);
            let started = file.and_then(|file| index::staged(&source.read(file, MAX_READ).ok()?));
            if !is_contested && rewritten_indexes.contains(&(path.clone(), true)) {
                undo.choices[node] = Choice::Force;
            } else if (is_contested || rewritten_indexes.contains(&(path, false)))
                && ended.is_some_and(|(_, staged)| Some(*staged) == started)
            {
                // The run only refreshed the index, so there is nothing to take back.
                undo.choices[node] = Choice::Leave;
            }
        }
    }

    let plan = ApplyPlan::new(undo, live);
    let applied = changes.iter().filter(|(node, ..)| plan.changes.choices[*node] == Choice::Take);
    let changing = HashSet::<_>::from_iter(applied.map(|(_, dir, _)| *dir));
    let has = |all: &HashMap<_, HashSet<_>>, dir, part| {
        all.get(&undo.path(dir)).is_some_and(|parts| parts.contains(&part))
    };
    let conflicts = changes.iter().filter(|&&(node, dir, part)| {
        // If another process used git here during the run, the files that the run wrote afterwards
        // may include that process's work.
        let worked_meanwhile =
            [GitPart::Objects, GitPart::Refs, GitPart::RefContext, GitPart::Reflogs]
                .into_iter()
                .any(|part| has(&meanwhile, dir, part));
        let is_ref = matches!(part, GitPart::Refs | GitPart::RefContext);
        let is_entangled = part != GitPart::Control
            && matches!(undo.choices[node], Choice::Take | Choice::Force)
            && changing.contains(&dir)
            && (worked_meanwhile || (is_ref && has(&by_others, dir, GitPart::RefContext)));
        is_entangled || (part != GitPart::Control && plan.is_conflict(node))
    });
    let conflicts = BTreeSet::from_iter(conflicts.map(|&(_, dir, _)| dir));
    for (node, dir, part) in changes.into_iter().filter(|(_, dir, _)| conflicts.contains(dir)) {
        // Hooks and settings are undone despite the conflict, unless the run created the
        // repository. Such a repository is being kept, and would not work without its `config`.
        if part != GitPart::Control || undo.nodes[dir].inos[1].is_none() {
            undo.choices[node] = Choice::Leave;
        }
    }
    conflicts.into_iter().map(|dir| undo.path(dir)).collect()
}

/// A git commit that a restore or an undo removes. It displays as one line, with special characters
/// escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Commit {
    id: String,
    /// The reflog's message, which is usually the first line of the commit message.
    subject: String,
}

impl Commit {
    /// Parses a reflog line, of the form `OLD NEW AUTHOR<tab>ACTION: SUBJECT`. Returns `None`
    /// unless the action created a commit.
    fn parse(line: &str) -> Option<Self> {
        let (id, message) = (line.split(' ').nth(1)?, line.split_once('\t')?.1);
        let (action, subject) = message.split_once(": ")?;
        let makes_commit = ["commit", "cherry-pick", "revert", "am", "merge", "pull", "rebase"]
            .iter()
            .any(|start| action.starts_with(start));
        let only_moves = ["(start)", "(finish)", "(abort)"].iter().any(|end| action.ends_with(end));
        let is_id = id.len() >= 40 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        (makes_commit && !only_moves && is_id)
            .then(|| Self { id: id.into(), subject: subject.into() })
    }
}

impl fmt::Display for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "commit {:.10} {:?}", self.id, self.subject)
    }
}

/// The commits in the live reflogs that the later side of `set` lacks. `source` has that side's files.
pub(super) fn dropped_commits(
    checkpoints: &Checkpoints,
    set: &ChangeSet,
    source: &dyn Source,
) -> Vec<Commit> {
    let (mut commits, mut seen) = (Vec::new(), HashSet::new());
    for (node, _, part) in differing(set) {
        let [live, kept] = [0, 1].map(|side| set.sides[side].file(set.nodes[node].inos[side]));
        if part != GitPart::Reflogs || set.choices[node] != Choice::Take || live.is_none() {
            continue;
        }
        let live = checkpoints.read_live(&set.path(node)).unwrap_or_default();
        let kept = kept.and_then(|file| source.read(file, MAX_READ).ok()).unwrap_or_default();
        let [live, kept] = [&live, &kept].map(|log| String::from_utf8_lossy(log));
        let kept = HashSet::<_>::from_iter(kept.lines());
        let dropped = live.lines().filter(|line| !kept.contains(line)).filter_map(Commit::parse);
        commits.extend(dropped.filter(|commit| seen.insert(commit.id.clone())));
    }
    commits
}
