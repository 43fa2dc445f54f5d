//! Decides which of the differences between the snapshots before and after a run were made by the
//! run.

use std::collections::HashSet;

use super::watcher::Observed;
use super::{Journal, Marks, Writes};
use crate::snapshot::{ChangeKind, ChangeSet, Choice, Difference, State, difference};
use crate::tree::Ino;
use crate::vfs::path;

/// What is known about one path of the change set.
#[derive(Clone, Copy)]
struct Trace {
    /// The path's node in the journal. `observed` is its node in the watcher's counts.
    noted: Option<usize>,
    observed: Option<usize>,
    is_displaced: bool,
    /// `Some` if the run moved the entry, or one of its ancestors, to this path. The inner value is
    /// the inode that the entry's old path had in the snapshot before the run.
    origin: Option<Option<Ino>>,
    has_other_writer: bool,
    /// Whether the watcher did not cover this path, so that another writer would go unnoticed.
    is_unwatched: bool,
    /// Whether another process renamed the entry, or one of its ancestors, to this path.
    is_moved_by_other: bool,
}

impl Journal {
    /// Sets the choice for each entry of `set`: `Take` if the run changed it, `Leave` if the run
    /// did not, and `Contest` if both the run and another process did. A file that the run changed
    /// is also contested if the watcher did not cover it. Returns the number of such files.
    pub(crate) fn claim(&self, set: &mut ChangeSet, observed: &Observed) -> usize {
        let (noted, [before, after]) = (self.noted(), &set.sides);
        let (paths, unmarked, mut traces) = (&noted.paths, Marks::default(), Vec::<Trace>::new());
        let at_start = |path: &[u8]| {
            path::names(path).try_fold(Ino::ROOT, |dir, name| before.child(Some(dir), name))
        };
        // Both sets hold `(side, inode)` pairs, where side 0 is the snapshot before the run and
        // side 1 the one after. `written` has the files that the run wrote, and `renamed` has those
        // for which the run added or removed a name.
        let mut written = HashSet::<_>::from_iter(
            noted.unlinked.iter().filter_map(|path| Some((0, at_start(path)?))),
        );
        let mut renamed = HashSet::<(usize, Ino)>::new();
        for (node, choice) in set.nodes.iter().zip(&mut set.choices) {
            let mut trace = match traces.get(node.parent) {
                None => Trace {
                    noted: Some(0),
                    observed: Some(0),
                    is_displaced: false,
                    origin: None,
                    has_other_writer: false,
                    is_unwatched: false,
                    is_moved_by_other: false,
                },
                Some(dir) => Trace {
                    noted: dir.noted.and_then(|dir| paths.child(dir, &node.name)),
                    observed: dir.observed.and_then(|dir| observed.0.child(dir, &node.name)),
                    is_displaced: dir.is_displaced,
                    origin: dir.origin.map(|dir| before.child(dir, &node.name)),
                    has_other_writer: false,
                    is_unwatched: dir.is_unwatched,
                    is_moved_by_other: dir.is_moved_by_other,
                },
            };
            let marks = trace.noted.map_or(&unmarked, |node| &paths[node]);
            trace.is_displaced |= marks.is_displaced;
            trace.origin = marks.origin.as_deref().map(at_start).or(trace.origin);
            let seen = trace.observed.map(|node| observed.0[node]).unwrap_or_default();
            trace.is_unwatched |= seen.is_unwatched;
            // `touch` also causes `IN_ATTRIB`, so count that event as another writer's change only
            // if the mode or the attributes really differ.
            let has_new_attributes = || {
                let inos = [trace.origin.flatten().or(node.inos[0]), node.inos[1]];
                let [old, new] = [0, 1].map(|side| {
                    let (tree, ino) = (&set.sides[side], inos[side]?);
                    Some((State::of(tree, Some(ino))?.permissions(), tree.attributes(ino)?))
                });
                old.zip(new)
                    .is_some_and(|(old, new)| old.0 != new.0 || !old.1.is_equivalent(&new.1))
            };
            trace.is_moved_by_other |=
                seen.writes.exceed(Writes { closes: u32::MAX, ..marks.writes });
            // The run's own new directories are watched before it can write in them.
            let is_in_own_dir = || {
                let dir = traces.get(node.parent).and_then(|dir| dir.noted);
                trace.origin.is_some() || dir.is_some_and(|dir| paths[dir].is_written)
            };
            let mut has_other_writer = seen.writes.exceed(marks.writes)
                || trace.is_moved_by_other
                || (seen.predates_watch && !is_in_own_dir())
                || (seen.writes.exceed_in_attributes(marks.writes) && has_new_attributes());
            // If another process created a ref and the run then moved it into `packed-refs`, the
            // ref's own file is in neither snapshot. So a write to `refs` counts as one to
            // `packed-refs`.
            if *node.name == *b"packed-refs"
                && let Some(dir) = traces.get(node.parent)
                && let Some(refs) = dir.observed.and_then(|dir| observed.0.child(dir, b"refs"))
            {
                let noted = dir.noted.and_then(|dir| paths.child(dir, b"refs"));
                has_other_writer |= observed.has_other_writer_in(refs, paths, noted);
            }
            traces.push(Trace { has_other_writer, ..trace });
            let is_as_moved = |origin| {
                !matches!(difference([before, after], [origin, node.inos[1]]), Difference::Shown(_))
            };
            *choice = match (node.inos, node.difference) {
                (_, Difference::Shown(ChangeKind::Unreadable)) if marks.is_written => Choice::Take,
                ([_, None], _) if trace.is_displaced && has_other_writer => Choice::Contest,
                ([_, None], _) if trace.is_displaced => Choice::Take,
                ([_, None], _) if marks.is_written => Choice::Contest,
                ([_, None], _) => Choice::Leave,
                _ if marks.is_written && !marks.is_gone && has_other_writer => Choice::Contest,
                _ if marks.is_written && !marks.is_gone => Choice::Take,
                _ if !marks.is_gone && trace.origin.is_some_and(is_as_moved) => Choice::Take,
                // The run moved an entry here that the checkpoint excludes.
                _ if marks.origin.is_some() && trace.origin == Some(None) && !has_other_writer => {
                    Choice::Take
                }
                ([Some(_), _], _) if trace.is_displaced => Choice::Contest,
                _ if marks.origin.is_some() || trace.origin.flatten().is_some() => Choice::Contest,
                _ => Choice::Leave,
            };
            let inos = || (0..2).filter_map(|side| Some((side, node.inos[side]?)));
            if *choice == Choice::Take && !after.is_dir(node.inos[1]) {
                renamed.extend(inos());
                written.extend(node.inos[1].filter(|_| marks.is_written).map(|ino| (1, ino)));
            }
        }
        let mut unwatched = 0;
        // A write through one hard link changes the file under all its names, so claim those too.
        for ((node, choice), trace) in set.nodes.iter().zip(&mut set.choices).zip(traces) {
            let inos = [trace.origin.unwrap_or(node.inos[0]), node.inos[1]];
            let mut files = (0..2).filter_map(|side| Some((side, inos[side]?)));
            let is_claimed = match node.difference {
                _ if inos.contains(&None) || trace.has_other_writer => false,
                Difference::Shown(ChangeKind::Relinked) => files.any(|it| renamed.contains(&it)),
                _ => files.any(|it| written.contains(&it)),
            };
            if is_claimed && (*choice == Choice::Leave || trace.origin.is_some()) {
                *choice = Choice::Take;
            }
            let is_file = before.file(node.inos[0]).is_some() || after.file(node.inos[1]).is_some();
            if trace.is_unwatched && is_file && *choice == Choice::Take {
                *choice = Choice::Contest;
                unwatched += usize::from(node.difference != Difference::None);
            }
        }
        unwatched
    }
}
