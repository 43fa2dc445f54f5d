//! Hostile paths, trees and operations from plain bytes.
//!
//! Fuzzers and proptest share this one grammar. A smaller byte always picks something plainer, and
//! a shorter list something shorter, which is what makes the strategies shrink well.

use std::path::{Path, PathBuf};

use arbitrary::{Arbitrary, Unstructured};

use super::op::Op;
use super::tree::{Tree, TreeEntry, TreeEntryKind};
use crate::vfs::path;

/// Names that trees are made of, each with its weight. They are few, so that paths meet them.
const NAMES: [(&[u8], u8); 8] = [
    (b"a", 76),
    (b"b", 56),
    (b"c", 24),
    (b".env", 8),
    (b".ENV", 2),
    ("é".as_bytes(), 2),
    (b"-x\n\x1b \xff", 2),
    (&[b'n'; 255], 2),
];

/// What else a path may hold. `out` and `root` are an [`EscapeDetector`](super::EscapeDetector)'s.
const TRICKS: [(&[u8], u8); 8] = [
    (b"..", 30),
    (b".", 14),
    (b"", 22),
    (b"../out", 8),
    (b"../root", 4),
    (b"../root-other", 2),
    (&[b'n'; 256], 2),
    (b"nul\0", 2),
];

/// Starts a path in place of a leading slash: it is absolute, yet resolves nowhere on a Unix host.
const NOWHERE: &[u8] = b"/dev/null/outside";

pub(super) const MAX_PICKS: usize = 4;

fn weighted<'a>(table: impl Iterator<Item = &'a (&'a [u8], u8)>, mut pick: u8) -> &'a [u8] {
    let mut chosen: &[u8] = b"a";
    for &(name, weight) in table {
        chosen = name;
        let Some(rest) = pick.checked_sub(weight) else { break };
        pick = rest;
    }
    chosen
}

/// A path that is likely to trip a careless program.
///
/// It is made of a few short names, `..`, `.`, doubled and trailing slashes, the names of an
/// [`EscapeDetector`](super::EscapeDetector)'s decoys, control characters, bytes that are not
/// UTF-8, a NUL, and names at and past the length limit. It holds at most four `..`, and an
/// absolute one starts with `/dev/null/`, so that it names none of the host's own files.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostilePath(PathBuf);

impl HostilePath {
    pub(super) fn from_picks(picks: &[u8]) -> Self {
        let name = |&pick| weighted(NAMES.iter().chain(&TRICKS), pick);
        let mut names: Vec<_> = picks.iter().map(name).collect();
        if let [first @ b"", _, ..] = &mut *names {
            *first = NOWHERE;
        }
        Self(path::to_os(&names.join(&b'/')).into_owned())
    }
}

impl AsRef<Path> for HostilePath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl From<HostilePath> for PathBuf {
    fn from(path: HostilePath) -> Self {
        path.0
    }
}

/// One entry of a tree: its kind, the picks for its names, and a target or contents.
pub(super) type Sprout = (u8, Vec<u8>, Vec<u8>);

pub(super) const SPROUT_KINDS: u8 = 8;

/// Entries that clash with earlier ones are left out.
pub(super) fn grow(sprouts: &[Sprout]) -> Tree {
    let mut tree = Tree::default();
    for (kind, picks, extra) in sprouts {
        let name = |&pick| path::to_os(weighted(NAMES.iter(), (u16::from(pick) * 172 / 256) as u8));
        let path: PathBuf = picks.iter().map(name).collect();
        let target = HostilePath::from_picks(extra).0;
        let kind = match kind % SPROUT_KINDS {
            0 | 1 => TreeEntryKind::File(extra.clone()),
            2 | 3 => TreeEntryKind::Dir,
            4..=6 if path::parse(&target).is_ok() => TreeEntryKind::Symlink(target),
            _ => {
                let index = extra.first().map_or(0, |&pick| usize::from(pick));
                let original = tree.paths().nth(index % tree.entries.len().max(1));
                let _ = original.map(Path::to_owned).map(|original| tree.link(&path, &original));
                continue;
            }
        };
        let _ = tree.insert(&path, TreeEntry { kind, mode: None });
    }
    tree
}

fn picks(u: &mut Unstructured<'_>, most: usize) -> arbitrary::Result<Vec<u8>> {
    (0..u.int_in_range(1..=most)?).map(|_| u.arbitrary::<u8>()).collect()
}

impl<'a> Arbitrary<'a> for HostilePath {
    fn arbitrary(u: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        Ok(Self::from_picks(&picks(u, MAX_PICKS)?))
    }
}

/// Up to 12 entries, with hard links, and symlinks whose targets are [`HostilePath`]s.
impl<'a> Arbitrary<'a> for Tree {
    fn arbitrary(u: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        let count = u.int_in_range(0..=12)?;
        let sprout = |_| Ok((u.arbitrary()?, picks(u, 3)?, picks(u, MAX_PICKS)?));
        Ok(grow(&(0..count).map(sprout).collect::<arbitrary::Result<Vec<_>>>()?))
    }
}

/// Any operation, on [`HostilePath`]s.
impl<'a> Arbitrary<'a> for Op {
    fn arbitrary(u: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        let (kind, path, other, number): (_, HostilePath, HostilePath, u8) = u.arbitrary()?;
        Ok(Self::pick(kind, &path.0, &other.0, &filler(number), number))
    }
}

/// Contents that differ with `number`, in length too.
pub(super) fn filler(number: u8) -> Vec<u8> {
    vec![b'a' + number % 26; usize::from(number % 16)]
}
