//! The refs of a linked worktree, which lie in a repository outside the root.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use crate::Sandbox;
use crate::checkpoint::Checkpoints;
use crate::checkpoint::format::MovedRef;
use crate::journal::Journal;
use crate::vfs::path;

const PACKED: &str = "packed-refs";
/// In a repository with the reftable format, this file changes whenever any ref changes.
const REFTABLES: &str = "reftable/tables.list";

/// A ref that a run moved in the repository of a linked worktree. It displays as one line, with
/// special characters escaped.
#[derive(Clone, Debug)]
pub struct SharedRef(pub(in crate::checkpoint) MovedRef);

impl fmt::Display for SharedRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MovedRef { repository, name, values } = &self.0;
        let [before, after] =
            values.each_ref().map(|it| it.as_deref().unwrap_or("nothing").escape_debug());
        write!(f, "{:?} in {:?}: {before} -> {after}", path::to_os(name), path::to_os(repository))
    }
}

/// A repository's refs at one time, with the `HEAD` of each linked worktree.
pub(in crate::checkpoint) struct SharedRefs {
    repository: PathBuf,
    values: BTreeMap<PathBuf, String>,
}

impl SharedRefs {
    /// Reads the refs of the root's repository. Returns `None` unless the root is a linked worktree
    /// whose `gitdir` file, in the repository, points back to the root.
    pub(in crate::checkpoint) fn of_worktree(checkpoints: &Checkpoints) -> Option<Self> {
        // Use a new handle with no rules. The user's sandbox might refuse to read `.git`, and would
        // then audit a refusal that no call of the user's caused.
        let root = Sandbox::new(checkpoints.sandbox.root()).ok()?;
        let own = Sandbox::new(root.root().join(line_of(&root, ".git")?.strip_prefix("gitdir: ")?))
            .ok()?;
        let back = Sandbox::new(own.root().join(line_of(&own, "gitdir")?).parent()?).ok()?;
        (back.root() == root.root()).then(|| Self::read(own.root().parent()?.parent()?))?
    }

    fn read(repository: &Path) -> Option<Self> {
        let dir = Sandbox::new(repository).ok()?.no_symlinks();
        let packed = dir.read(PACKED).unwrap_or_default();
        let packed = String::from_utf8_lossy(&packed);
        let packed = packed.lines().filter(|line| !line.starts_with('#'));
        let packed = packed.filter_map(|line| line.split_once(' '));
        let mut values = BTreeMap::from_iter(packed.map(|(id, name)| (name.into(), id.into())));

        let loose =
            dir.walk("refs").into_iter().flatten().flatten().map(|entry| entry.path().to_owned());
        let worktrees = dir.read_dir("worktrees").into_iter().flatten().flatten();
        for name in
            loose.chain(worktrees.map(|entry| entry.path().join("HEAD"))).chain([REFTABLES.into()])
        {
            values.extend(line_of(&dir, &name).map(|value| (name, value)));
        }
        Some(Self { repository: repository.to_owned(), values })
    }

    /// The refs that differ now, and whose files the run may have written.
    pub(in crate::checkpoint) fn moved_by(self, journal: &Journal) -> Vec<MovedRef> {
        let now = Self::read(&self.repository).map(|now| now.values).unwrap_or_default();
        let is_written = |name: &Path| journal.may_have_changed(&self.repository.join(name));
        let names = BTreeSet::from_iter(self.values.keys().chain(now.keys()));
        let moved = names.into_iter().filter(|name| {
            self.values.get(*name) != now.get(*name)
                && (is_written(name) || is_written(PACKED.as_ref()))
        });
        let describe = |name: &PathBuf| MovedRef {
            repository: path::to_bytes(&self.repository).into_owned(),
            name: path::to_bytes(name).into_owned(),
            values: [&self.values, &now].map(|values| values.get(name).cloned()),
        };
        moved.map(describe).collect()
    }
}

fn line_of(dir: &Sandbox, file: impl AsRef<Path>) -> Option<String> {
    Some(dir.no_symlinks().with_read_limit(8192).read_to_string(file).ok()?.trim_end().into())
}

/// Returns the refs in `moved` that are not back at their old values. All of `moved` must belong to
/// one repository.
pub(in crate::checkpoint) fn still_moved<'a>(
    moved: impl Iterator<Item = &'a MovedRef>,
) -> Vec<SharedRef> {
    let mut moved = moved.cloned().map(SharedRef).peekable();
    let now = moved.peek().and_then(|first| SharedRefs::read(&path::to_os(&first.0.repository)));
    let now = now.map(|now| now.values).unwrap_or_default();
    let is_moved = |SharedRef(moved): &SharedRef| {
        now.get(&*path::to_os(&moved.name)) != moved.values[0].as_ref()
    };
    moved.filter(is_moved).collect()
}
