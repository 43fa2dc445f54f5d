//! A branch's record of which versions of each path its changes started from.
//!
//! The file holds [`MAGIC`], a version byte, the postcard encoding of [`History`], and the BLAKE3 hash of
//! all that.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::location::{BranchDir, HISTORY};
use super::review;
use crate::checkpoint::merge::hash_tree;
use crate::error::Cause;
use crate::snapshot::{
    Applied, ChangeKind, ChangeSet, Choice, Cover, Difference, Selection, Snapshot, State,
};
use crate::tree::Ino;
use crate::vfs::path;
use crate::{ErrorKind, Sandbox};

const MAGIC: &[u8] = b"beneath branch\0";
const VERSION: u8 = 1;

/// How a [`Branch`](super::Branch) is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// Linux's overlayfs holds only the changes, so the branch is made at once for a tree of any size.
    ///
    /// A path that the branch has not changed shows the base as it is when the branch is opened. Whether the
    /// base's changes show while the branch is open is not defined.
    Overlay,
    /// A whole copy, with reflinks where the filesystem has them. It shows none of the base's later changes.
    ///
    /// Commands see the copy at the base's path only in the `namespaces` tier. In other tiers, absolute paths
    /// into the base, such as those of a Python virtual environment, are refused.
    Copy,
}

/// Encodes [`Storage`], so that serde's traits stay out of the public API. The order of the variants
/// is part of the file format.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Storage")]
enum StorageEncoding {
    Overlay,
    Copy,
}

/// The paths that a branch may have changed.
pub(super) type Touched = Vec<(Vec<u8>, Cover)>;

pub(super) fn select(touched: &Touched) -> Selection {
    let mut selection = Selection::empty();
    touched.iter().for_each(|(path, cover)| selection.add_path(path, *cover));
    selection
}

/// Returns a change set that adds the entries of `tree` at `paths`, with each file's hash.
fn as_additions(tree: &Sandbox, paths: &Touched) -> io::Result<ChangeSet> {
    Ok(ChangeSet::new(&hash_tree(tree, &Selection::empty())?, &hash_tree(tree, &select(paths))?))
}

/// One state of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum PathVersion {
    Absent,
    Dir {
        mode: u32,
    },
    /// An entry that is not a directory, as a hash of its type, its mode, and its contents or
    /// target.
    Leaf([u8; 32]),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct History {
    #[serde(with = "StorageEncoding")]
    pub(super) storage: Storage,
    /// When the overlay was last mounted, as seconds and nanoseconds of the filesystem's clock.
    pub(super) mounted: (i64, u32),
    /// For each path, the base's version that the branch started from, followed by each version
    /// that has been applied. The list is empty if the base changed before its version could be
    /// noted. A path with no list did not exist in the base.
    versions: BTreeMap<Vec<u8>, Vec<PathVersion>>,
    /// The paths whose whole subtrees have been noted in `versions`.
    trees: BTreeSet<Vec<u8>>,
    /// For each path that has a version, the hash of that version's owner and extended attributes.
    attributes: BTreeMap<Vec<u8>, [u8; 32]>,
    /// The paths that the latest apply changed, other than directories.
    last_applied: BTreeSet<Vec<u8>>,
}

impl PathVersion {
    /// The version of the inode `ino` of `snapshot`, which describes `path` in `sandbox`.
    fn of(snapshot: &Snapshot, ino: Option<Ino>, sandbox: &Sandbox, path: &Path) -> Self {
        let Some(state) = State::of(snapshot, ino) else { return Self::Absent };
        let mode = state.permissions().mode();
        if state.file_type().is_dir() {
            return Self::Dir { mode };
        }
        // Even `git status` rewrites the index, so hash the entries that the index stages instead
        // of its bytes.
        let is_index = path.ends_with("index") && path.iter().any(|name| name == ".git");
        let staged =
            is_index.then(|| crate::checkpoint::staged(&review::read(sandbox, path)?)).flatten();
        let digest = staged.or_else(|| snapshot.file(ino)?.digest.copied());
        let mut hasher = blake3::Hasher::new();
        hasher
            .update(&mode.to_le_bytes())
            .update(&[digest.is_some().into(), state.target().is_some().into()]);
        hasher
            .update(&digest.unwrap_or_default())
            .update(&path::to_bytes(state.target().unwrap_or(Path::new(""))));
        Self::Leaf(hasher.finalize().into())
    }

    fn is_dir(self) -> bool {
        matches!(self, Self::Dir { .. })
    }
}

fn hash_attributes(snapshot: &Snapshot, ino: Option<Ino>) -> Option<[u8; 32]> {
    let attributes = snapshot.attributes(ino?)?;
    let owner = State::of(snapshot, ino)?.owner();
    Some(blake3::hash(&postcard::to_stdvec(&(owner, &attributes.xattrs)).ok()?).into())
}

/// The paths that are back at an earlier version because an apply was undone, each with that version.
#[derive(Default)]
pub(super) struct Undone(Vec<(Vec<u8>, PathVersion)>);

impl History {
    pub(super) fn new(storage: Storage) -> Self {
        Self {
            storage,
            mounted: (0, 0),
            versions: BTreeMap::new(),
            trees: BTreeSet::new(),
            attributes: BTreeMap::new(),
            last_applied: BTreeSet::new(),
        }
    }

    /// Returns `None` if the branch does not exist.
    #[allow(clippy::disallowed_methods, reason = "the state directory is a host path")]
    pub(super) fn load(dir: &BranchDir) -> Result<Option<Self>, Cause> {
        match std::fs::read(dir.path().join(HISTORY)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => Self::decode(&bytes?).map(Some),
        }
    }

    fn decode(bytes: &[u8]) -> Result<Self, Cause> {
        let damaged = || {
            Cause::from(io::Error::new(
                io::ErrorKind::InvalidData,
                "the branch's record is damaged",
            ))
        };
        let (record, hash) = bytes.split_last_chunk::<32>().ok_or_else(damaged)?;
        match record.strip_prefix(MAGIC) {
            Some([VERSION, body @ ..]) if blake3::hash(record) == *hash => {
                postcard::from_bytes(body).map_err(|_| damaged())
            }
            Some([version, ..]) if *version > VERSION => {
                Err(Cause::new(ErrorKind::Unsupported, "a later release made the branch"))
            }
            _ => Err(damaged()),
        }
    }

    pub(super) fn save(&self, dir: &BranchDir) -> Result<(), Cause> {
        let mut bytes =
            postcard::to_extend(self, [MAGIC, &[VERSION]].concat()).map_err(io::Error::other)?;
        bytes.extend(*blake3::hash(&bytes).as_bytes());
        Ok(Sandbox::new(dir.path())
            .and_then(|dir| dir.write_atomic(HISTORY, bytes))
            .map_err(io::Error::from)?)
    }

    pub(super) fn has_noted(&self, (at, cover): &(Vec<u8>, Cover)) -> bool {
        path::to_os(at).ancestors().any(|dir| self.trees.contains(&*path::to_bytes(dir)))
            || (*cover == Cover::Entry && self.versions.contains_key(at))
    }

    /// Notes that the files at `paths` were deleted from the base before their versions could be
    /// noted.
    #[cfg(target_os = "linux")]
    pub(super) fn note_deleted(&mut self, paths: &[std::path::PathBuf]) {
        paths.iter().for_each(|at| _ = self.versions.entry(path::to_bytes(at).into()).or_default());
    }

    /// For each `touched` path that has no version yet, notes its version in `tree` as the one that
    /// the branch started from. If `is_original` returns false for a path, the path has changed in
    /// `tree` since then, and its starting version is noted as unknown. Returns whether any path
    /// was new.
    pub(super) fn note_origins(
        &mut self,
        tree: &Sandbox,
        touched: &Touched,
        is_original: impl Fn(&Path) -> bool,
    ) -> Result<bool, Cause> {
        let new = Touched::from_iter(touched.iter().filter(|it| !self.has_noted(it)).cloned());
        if new.is_empty() {
            return Ok(false);
        }
        let set = as_additions(tree, &new)?;
        for (index, node) in set.nodes.iter().enumerate().skip(1) {
            let path = set.path(index);
            let version = PathVersion::of(&set.sides[1], node.inos[1], tree, &path);
            if let Entry::Vacant(unknown) = self.versions.entry(path::to_bytes(&path).into_owned())
            {
                let origin = is_original(&path).then_some(version);
                let hash = origin.and_then(|_| hash_attributes(&set.sides[1], node.inos[1]));
                self.attributes.extend(hash.map(|hash| (unknown.key().clone(), hash)));
                unknown.insert(Vec::from_iter(origin));
            }
        }
        self.trees.extend(
            new.into_iter().filter(|(_, cover)| *cover == Cover::Tree).map(|(path, _)| path),
        );
        Ok(true)
    }

    /// Replaces a directory in `trees` by its touched children once the directory exists in the
    /// base too. The base may then gain entries there, whose versions must be noted if the branch
    /// changes them. Returns whether any directory was replaced.
    #[cfg(target_os = "linux")]
    pub(super) fn split_merged_trees(&mut self, touched: &Touched) -> bool {
        let mut split = BTreeSet::<&[u8]>::new();
        for (at, cover) in touched {
            let is_in_split = split.contains(path::split_last(at).0);
            if *cover == Cover::Entry && (self.trees.remove(at) || is_in_split) {
                self.note_absent(at);
                split.insert(at);
            } else if is_in_split {
                self.trees.insert(at.clone());
            }
        }
        !split.is_empty()
    }

    /// Decides which of the differences between the base and the branch, the two `sides`, are the branch's
    /// changes, and which of those the base has changed too.
    ///
    /// A change that was applied and then reverted in the base is not applied again, with two
    /// exceptions. If `is_named`, the change is contested, so that `take_only` takes it if the
    /// caller named its path. If the base has kept nothing of the latest apply, that apply counts
    /// as undone, and its changes are taken again.
    pub(super) fn judge(
        &self,
        set: &mut ChangeSet,
        touched: &Touched,
        sides: [&Sandbox; 2],
        is_named: bool,
    ) -> Undone {
        let mut differences = Vec::new();
        for (index, cover) in set.covers_in(&select(touched)).into_iter().enumerate() {
            let node = &set.nodes[index];
            set.choices[index] = Choice::Leave;
            if let (Difference::Shown(kind), Some(Cover::Entry | Cover::Tree)) =
                (node.difference, cover)
            {
                let path = set.path(index);
                let versions = [0, 1].map(|side| {
                    PathVersion::of(&set.sides[side], node.inos[side], sides[side], &path)
                });
                let path = path::to_bytes(&path).into_owned();
                let known =
                    self.versions.get(&path).map_or(&[PathVersion::Absent][..], Vec::as_slice);
                differences.push((index, kind, path, known, versions));
            }
        }
        let replaced = differences.iter().filter(|(.., path, known, [live, _])| {
            self.last_applied.contains(path) && known.last() != Some(live)
        });
        let (is_undone, mut undone) =
            (replaced.count() == self.last_applied.len(), Undone::default());

        for (index, kind, path, known, [live, theirs]) in differences {
            let is_reverted = known.last() != Some(&live) && known.contains(&live);
            // An interrupted apply can leave a directory with another mode, or nothing where a directory
            // is replacing a file or a file is replacing a directory.
            let changes_type = known
                .last()
                .is_some_and(|old| *old != PathVersion::Absent && old.is_dir() != theirs.is_dir());
            let is_half_applied = (live.is_dir() && theirs.is_dir() && !known.is_empty())
                || (live == PathVersion::Absent && changes_type);
            let is_unchanged = known.last() == Some(&theirs);
            set.choices[index] = match kind {
                ChangeKind::Attributes if live == theirs => {
                    let [live, theirs] = [0, 1]
                        .map(|side| hash_attributes(&set.sides[side], set.nodes[index].inos[side]));
                    match self.attributes.get(&path).copied() {
                        origin if origin.is_none() || origin == theirs => Choice::Leave,
                        origin if origin == live => Choice::Take,
                        _ => Choice::Contest,
                    }
                }
                _ if live == theirs && is_unchanged && kind != ChangeKind::Relinked => {
                    Choice::Leave
                }
                _ if live == theirs || known.last() == Some(&live) => Choice::Take,
                _ if is_reverted && is_undone => {
                    undone.0.push((path, live));
                    Choice::Take
                }
                _ if is_unchanged && !(is_reverted && is_named) => Choice::Leave,
                _ if is_half_applied => Choice::Take,
                _ => Choice::Contest,
            };
        }
        undone
    }

    /// Notes that the base has the branch's version of each path that was applied.
    pub(super) fn note_applied(
        &mut self,
        undone: Undone,
        set: &ChangeSet,
        applied: &Applied,
        branch: &Sandbox,
    ) {
        if applied.changes().is_empty() {
            return;
        }
        undone.0.into_iter().for_each(|(path, version)| self.make_latest(path, version));
        self.last_applied.clear();
        for change in applied.changes() {
            let (path, inos) = (change.path(), set.nodes[change.index].inos);
            let version = PathVersion::of(&set.sides[1], inos[1], branch, &path);
            let path = path::to_bytes(&path).into_owned();
            self.attributes
                .extend(hash_attributes(&set.sides[1], inos[1]).map(|hash| (path.clone(), hash)));
            let is_new_version =
                !matches!(change.kind(), ChangeKind::Attributes | ChangeKind::Relinked);
            if is_new_version && !version.is_dir() && !set.sides[0].is_dir(inos[0]) {
                self.last_applied.insert(path.clone());
            }
            self.make_latest(path, version);
        }
    }

    fn make_latest(&mut self, path: Vec<u8>, version: PathVersion) {
        let known = self.versions.entry(path).or_insert(vec![PathVersion::Absent]);
        known.retain(|old| *old != version);
        known.push(version);
    }
}

#[cfg(target_os = "linux")]
impl History {
    /// Whether each entry at and beneath `top` in the `upper` layer is the version that the branch
    /// started from, and none has been applied.
    pub(super) fn is_as_it_started(&self, upper: &Sandbox, top: &[u8]) -> Result<bool, Cause> {
        let set = as_additions(upper, &vec![(top.into(), Cover::Tree)])?;
        Ok(set.nodes.iter().enumerate().skip(1).all(|(index, node)| {
            let path = set.path(index);
            let version = PathVersion::of(&set.sides[1], node.inos[1], upper, &path);
            // git's commands keep changing the base's directories, whose origins may be unknown.
            let known = self.versions.get(&*path::to_bytes(&path));
            known.is_some_and(|known| *known == [version] || (known.is_empty() && version.is_dir()))
        }))
    }

    /// Forgets the paths at and beneath `top`, which the branch no longer covers.
    pub(super) fn forget(&mut self, top: &[u8]) {
        self.versions.retain(|at, _| !path::is_within(at, top));
        self.attributes.retain(|at, _| !path::is_within(at, top));
        self.trees.retain(|at| !path::is_within(at, top));
    }

    /// Notes that the base had nothing at `at` when the branch started, whatever it has now.
    pub(super) fn note_absent(&mut self, at: &[u8]) {
        self.versions.entry(at.into()).or_insert(vec![PathVersion::Absent]);
    }
}
