//! Comparing two snapshots, path by path.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use super::{ChangeKind, Omission, Snapshot};
use crate::tree::{Body, Ino, Name};
use crate::vfs::path;

/// The inodes at one path in the earlier snapshot and in the later one.
pub(super) type Pair = [Option<Ino>; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Difference {
    None,
    /// Only the modification time differs. A diff does not show this, but build tools depend on it.
    Time,
    Shown(ChangeKind),
}

/// One path in a comparison. The root is first, and a directory comes before its contents.
///
/// A node stores only the last component of its path. Whole paths would take memory quadratic in
/// the depth of the tree.
#[derive(Clone)]
pub(crate) struct ComparedPath {
    /// The index of the parent directory's node. The root is its own parent.
    pub(crate) parent: usize,
    pub(crate) name: Name,
    pub(crate) inos: Pair,
    pub(crate) difference: Difference,
}

/// Returns as many trailing components of a node's path as fit in `room` bytes, and whether they
/// form the whole path.
pub(super) fn path_end(
    nodes: &[ComparedPath],
    mut index: usize,
    mut room: usize,
) -> (PathBuf, bool) {
    let mut names = Vec::new();
    while nodes[index].name.len() <= room && (index != 0 || names.is_empty()) {
        room = room.saturating_sub(nodes[index].name.len() + 1);
        names.push(&*nodes[index].name);
        index = nodes[index].parent;
    }
    names.reverse();
    (path::to_os(&names.join(&b'/')).into_owned(), index == 0)
}

/// Returns a node for each path that differs, each directory, and each name of a hard-linked file.
pub(super) fn compare(sides: [&Snapshot; 2]) -> Vec<ComparedPath> {
    let (mut nodes, mut partners) = (Vec::new(), Partners::default());
    let mut pending = vec![(0, &b"."[..], Some([Some(Ino::ROOT); 2]))];
    while let Some((parent, name, pair)) = pending.pop() {
        let Some(inos) = pair else {
            let difference = Difference::Shown(ChangeKind::Unreadable);
            nodes.push(ComparedPath { parent, name: name.into(), inos: [None; 2], difference });
            continue;
        };
        let difference = match (difference(sides, inos), partners.is_relinked(sides, inos)) {
            _ if nodes.is_empty() && sides[0].origin != sides[1].origin => Difference::None,
            (Difference::None | Difference::Time, true) => Difference::Shown(ChangeKind::Relinked),
            (difference, _) => difference,
        };
        let mut inodes = (0..2).filter_map(|side| sides[side].inode(inos[side]));
        if difference != Difference::None || inodes.any(|inode| inode.is_dir() || inode.nlink > 1) {
            let children = children(sides, inos).into_iter().rev();
            pending.extend(children.map(|(name, pair)| (nodes.len(), name, pair)));
            nodes.push(ComparedPath { parent, name: name.into(), inos, difference });
        }
    }
    nodes
}

/// Merges the entries that a directory has in the two snapshots, by name. The value is `None` for
/// an entry that the later snapshot could not read.
fn children(sides: [&Snapshot; 2], dirs: Pair) -> BTreeMap<&[u8], Option<Pair>> {
    let mut merged = BTreeMap::<_, Option<Pair>>::new();
    let is_unknown = |side: usize, name| {
        let omission = dirs[side].and_then(|dir| sides[side].omission(dir, name));
        matches!(omission, Some(Omission::Hidden | Omission::Unreadable))
    };
    for side in 0..2 {
        let Some(Body::Dir { children, .. }) = sides[side].inode(dirs[side]).map(|dir| &dir.body)
        else {
            continue;
        };
        for (name, &(ino, _)) in children.iter().filter(|(name, _)| !is_unknown(1 - side, name)) {
            merged.entry(&**name).or_default().get_or_insert_default()[side] = Some(ino);
        }
    }
    if let Some((exclusions, dir)) = sides[1].exclusions().zip(dirs[1]) {
        let omitted = exclusions.omitted_in(dir);
        let unreadable =
            omitted.filter(|&(name, why)| why == Omission::Unreadable && !is_unknown(0, name));
        merged.extend(unreadable.map(|(name, _)| (name, None)));
    }
    merged
}

/// Returns how two entries differ, ignoring hard links and the contents of directories.
pub(crate) fn difference(sides: [&Snapshot; 2], inos: Pair) -> Difference {
    let (before, after) = match [0, 1].map(|side| sides[side].inode(inos[side])) {
        [Some(before), Some(after)] => (before, after),
        [None, None] => return Difference::None,
        [None, _] => return Difference::Shown(ChangeKind::Added),
        _ => return Difference::Shown(ChangeKind::Removed),
    };
    let [old, new] = [0, 1].map(|side| sides[side].attributes(inos[side]?));
    Difference::Shown(match (&before.body, &after.body, old.zip(new)) {
        (a, b, _) if a.file_type() != b.file_type() => ChangeKind::Replaced,
        (Body::File(_), ..) if sides[0].file(inos[0]) != sides[1].file(inos[1]) => {
            ChangeKind::Modified
        }
        // Compare the targets as strings, because `Path` considers `a` and `a/` equal.
        (Body::Symlink(a), Body::Symlink(b), _) if a.as_os_str() != b.as_os_str() => {
            ChangeKind::Modified
        }
        _ if before.permissions != after.permissions => ChangeKind::Permissions,
        (.., Some((old, new))) if !old.is_equivalent(&new) => ChangeKind::Attributes,
        (.., Some((old, new))) if old.modified != new.modified => return Difference::Time,
        _ => return Difference::None,
    })
}

/// Detects names that have become, or have stopped being, hard links to the same file.
///
/// There is one map per snapshot. It maps each hard-linked inode to its partner: the inode that the
/// other snapshot has at the first of the file's names. If the other snapshot has a different inode
/// at another of those names, that name was relinked.
#[derive(Default)]
struct Partners([HashMap<Ino, Ino>; 2]);

impl Partners {
    fn is_relinked(&mut self, sides: [&Snapshot; 2], pair: Pair) -> bool {
        let ([Some(old), Some(new)], [Some(before), Some(after)]) =
            (pair, [0, 1].map(|side| sides[side].inode(pair[side])))
        else {
            return false;
        };
        let (inos, mut is_relinked) = ([old, new], false);
        for (side, inode) in [before, after].into_iter().enumerate() {
            if inode.nlink > 1
                && !inode.is_dir()
                && before.body.file_type() == after.body.file_type()
            {
                let partner = inos[1 - side];
                is_relinked |= *self.0[side].entry(inos[side]).or_insert(partner) != partner;
            }
        }
        is_relinked
    }
}
