//! A whole tree as a value.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::{FileType, Permissions, Result, Sandbox};

/// The names, contents, links and modes of a small tree.
///
/// It parses from, and displays as, one entry on each line or between semicolons:
///
/// | Entry | Meaning |
/// |---|---|
/// | `a/b/` | a directory; parents are implied |
/// | `a/f = text`, `a/f` | a file with that text, an empty file |
/// | `l -> ../x` | a symlink |
/// | `h => a/f` | a hard link to the file or symlink `a/f` |
/// | `key (600) = text`, `d/ (700)` | with an octal mode |
///
/// Space around each part is dropped. `\n`, `\\`, `\;` and `\xNN` give any byte.
///
/// ```
/// use beneath::testing::Tree;
///
/// let fs = beneath::Sandbox::temp()?;
/// let tree: Tree = r"bin/run (755) = exit 0\n; run -> bin/run".parse()?;
/// tree.build(&fs)?;
/// assert_eq!(fs.read("run")?, b"exit 0\n");
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Tree {
    pub(super) entries: BTreeMap<PathBuf, TreeEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TreeEntry {
    pub(super) kind: TreeEntryKind,
    /// `None` is whatever a new entry gets.
    pub(super) mode: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum TreeEntryKind {
    Dir,
    File(Vec<u8>),
    Symlink(PathBuf),
    /// Another name of the entry at this path, which sorts before it.
    HardLink(PathBuf),
    /// It can be shown, but not built.
    Special(FileType),
}

impl Tree {
    /// Reads all that `sandbox` shows, with modes. Two such trees are equal if the sandboxes agree.
    ///
    /// # Errors
    ///
    /// The first error of listing a directory or reading an entry.
    pub fn read(sandbox: &Sandbox) -> Result<Self> {
        let mut tree = Self::default();
        let mut first_names = HashMap::new();
        for entry in sandbox.walk(".")?.sorted() {
            let entry = entry?;
            let path: PathBuf = entry.path().components().skip(1).collect();
            let found = entry.metadata()?;
            let first = first_names.entry(found.id).or_insert_with(|| path.clone());
            let kind = match found.file_type {
                FileType::Dir => TreeEntryKind::Dir,
                _ if *first != path => TreeEntryKind::HardLink(first.clone()),
                FileType::File => TreeEntryKind::File(sandbox.read(&path)?),
                FileType::Symlink => TreeEntryKind::Symlink(sandbox.read_link(&path)?),
                special => TreeEntryKind::Special(special),
            };
            let mode = matches!(kind, TreeEntryKind::Dir | TreeEntryKind::File(_))
                .then(|| found.permissions.mode());
            tree.entries.insert(path, TreeEntry { kind, mode });
        }
        Ok(tree)
    }

    /// Makes the entries in `sandbox`, beside what is there.
    ///
    /// # Errors
    ///
    /// The first error of making an entry. A special file cannot be made.
    pub fn build(&self, sandbox: &Sandbox) -> Result<()> {
        for (path, entry) in &self.entries {
            match &entry.kind {
                TreeEntryKind::Dir => sandbox.create_dir_all(path)?,
                TreeEntryKind::File(contents) => sandbox.write(path, contents)?,
                TreeEntryKind::Symlink(target) => sandbox.symlink(target, path)?,
                TreeEntryKind::HardLink(original) => sandbox.hard_link(original, path)?,
                TreeEntryKind::Special(_) => {
                    let cause = std::io::Error::other("a FIFO, socket or device cannot be built");
                    return Err(crate::Error::new(crate::Operation::Create, path, cause));
                }
            }
        }
        // Last and deepest first, since a mode may lock a directory.
        let mut modes = self.entries.iter().rev().filter_map(|(path, e)| Some((path, e.mode?)));
        modes.try_for_each(|(path, mode)| {
            sandbox.set_permissions(path, Permissions::from_mode(mode))
        })
    }

    /// The path of every entry, each directory before its contents.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.entries.keys().map(PathBuf::as_path)
    }

    /// Adds an entry and its missing parents. Fails if the name is taken or a parent is no directory.
    pub(super) fn insert(&mut self, path: &Path, entry: TreeEntry) -> Result<(), &'static str> {
        let parents = || path.ancestors().skip(1).filter(|parent| *parent != Path::new(""));
        if parents()
            .any(|parent| self.entries.get(parent).is_some_and(|e| e.kind != TreeEntryKind::Dir))
        {
            return Err("its parent is not a directory");
        }
        let is_dir = |entry: &TreeEntry| entry.kind == TreeEntryKind::Dir;
        if self.entries.get(path).is_some_and(|old| !is_dir(old) || !is_dir(&entry)) {
            return Err("the name is taken");
        }
        for parent in parents() {
            self.entries
                .entry(parent.to_owned())
                .or_insert(TreeEntry { kind: TreeEntryKind::Dir, mode: None });
        }
        self.entries.insert(path.to_owned(), entry);
        Ok(())
    }

    /// Adds another name for `original`. Of a file's names, the first in order holds its contents.
    pub(super) fn link(&mut self, path: &Path, original: &Path) -> Result<(), &'static str> {
        let (holder, entry) = match self.entries.get_key_value(original) {
            Some((_, TreeEntry { kind: TreeEntryKind::HardLink(holder), .. })) => {
                (holder, &self.entries[holder])
            }
            Some((_, TreeEntry { kind: TreeEntryKind::Dir, .. })) | None => {
                return Err("a hard link needs a file or symlink that comes before it");
            }
            Some(found) => found,
        };
        let (holder, entry) = (holder.clone(), entry.clone());
        let link_to = |holder: &Path| TreeEntry {
            kind: TreeEntryKind::HardLink(holder.to_owned()),
            mode: None,
        };
        if *holder < *path {
            return self.insert(path, link_to(&holder));
        }
        self.insert(path, entry)?;
        for (name, other) in &mut self.entries {
            if *name == holder || *other == link_to(&holder) {
                *other = link_to(path);
            }
        }
        Ok(())
    }
}

/// Panics, showing the lines that differ, unless `sandbox` holds exactly the [`Tree`] that
/// `expected` spells. A mode is compared only where `expected` gives one.
#[track_caller]
pub fn assert_tree(sandbox: &Sandbox, expected: &str) {
    let trees = expected.parse().and_then(|expected: Tree| Ok((expected, Tree::read(sandbox)?)));
    let (expected, mut actual) = match trees {
        Ok(trees) => trees,
        Err(error) => panic!("the trees cannot be compared: {error}"),
    };
    for (path, entry) in &mut actual.entries {
        entry.mode =
            entry.mode.filter(|_| expected.entries.get(path).is_some_and(|e| e.mode.is_some()));
    }
    let only_in = |tree: &Tree, other: &Tree| {
        let mut entries = tree.entries.clone();
        entries.retain(|path, entry| other.entries.get(path) != Some(entry));
        Tree { entries }
    };
    assert!(
        actual == expected,
        "the tree differs\nexpected:\n{}found instead:\n{}",
        only_in(&expected, &actual),
        only_in(&actual, &expected),
    );
}
