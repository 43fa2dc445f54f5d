//! Ordering a diff for review: sources first, then what is ignored, then git's own files.

use super::git::{self, GitPart};
use crate::snapshot::{ChangeSet, Diff, Group, Source, generated};

/// Groups and sorts the changes of `diff`, which come from `set`. The ignore rules are read from
/// side `stored` of `set`, whose files are in `source`. A command therefore cannot hide its changes
/// among the ignored ones by editing `.gitignore`.
pub(crate) fn group(diff: &mut Diff, set: &ChangeSet, stored: usize, source: &dyn Source) {
    if diff.is_empty() {
        return;
    }
    let ignored = set.sides.each_ref().map(|side| generated(side, &set.sides[stored], source));
    let mut groups = Vec::<Group>::with_capacity(set.nodes.len());
    for (index, (node, in_git)) in set.nodes.iter().zip(git::classify(set)).enumerate() {
        let all = |test: &dyn Fn(usize, _) -> bool| {
            (0..2).all(|side| node.inos[side].is_none_or(|ino| test(side, ino)))
        };
        groups.push(match (groups.get(node.parent), in_git) {
            (_, Some((_, GitPart::Control))) => Group::Source,
            (Some(&Group::IgnoredDir(dir)), _) => Group::IgnoredDir(dir),
            (_, Some((dir, _))) if *set.nodes[dir].name == *b".git" => Group::GitDir(dir),
            _ if node.inos == [None; 2] || !all(&|side, ino| ignored[side].contains(&ino)) => {
                Group::Source
            }
            _ if all(&|side, ino| set.sides[side].is_dir(Some(ino))) => Group::IgnoredDir(index),
            _ => Group::IgnoredFile,
        });
    }
    diff.0.iter_mut().for_each(|change| change.group = groups[change.index]);
    diff.0.sort_by_key(|change| change.group);
}
