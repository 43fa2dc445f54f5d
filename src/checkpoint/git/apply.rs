//! Applying the named paths of a branch without damaging a repository.

use std::collections::HashSet;

use super::{GitPart, differing};
use crate::snapshot::{ChangeKind, ChangeSet, Choice, Difference, NamedPaths};
use crate::vfs::{TreeFailure, path};

/// Like [`ChangeSet::take_only`], with two exceptions in a git directory.
///
/// If both sides have committed or staged, the branch's refs would replace the user's commits. So
/// unless a path in that git directory is named, only its new objects and new refs are taken. And
/// whenever a ref or the index is taken, so are the new objects that it may need.
pub(crate) fn take_only(set: &mut ChangeSet, paths: &NamedPaths) -> Result<(), TreeFailure> {
    let (judged, changes) = (set.choices.clone(), differing(set));
    set.take_only(paths)?;
    if !set.is_forced {
        return Ok(());
    }
    let history_dirs = |choices: &[Choice], wanted| {
        let is_history =
            |part| matches!(part, GitPart::Refs | GitPart::RefContext | GitPart::Index);
        let chosen =
            changes.iter().filter(|&&(node, _, part)| choices[node] == wanted && is_history(part));
        HashSet::<_>::from_iter(chosen.map(|&(_, dir, _)| dir))
    };
    let (mut diverged, taken) =
        (history_dirs(&judged, Choice::Contest), history_dirs(&set.choices, Choice::Take));
    diverged.retain(|&dir| !paths.has_path_in(&path::to_bytes(&set.path(dir))));
    for &(node, dir, part) in &changes {
        let is_new = judged[node] == Choice::Take
            && set.nodes[node].difference == Difference::Shown(ChangeKind::Added);
        let is_safe = is_new && matches!(part, GitPart::Objects | GitPart::Refs | GitPart::Reflogs);
        if diverged.contains(&dir) && set.choices[node] == Choice::Take && !is_safe {
            set.choices[node] = Choice::Contest;
        } else if taken.contains(&dir) && is_new && part == GitPart::Objects {
            set.choices[node] = Choice::Take;
        }
    }
    Ok(())
}
