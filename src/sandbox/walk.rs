//! Listing one directory, or a whole tree.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Sandbox;
use super::dir_entry::{DirEntry, Parent};
use crate::error::Cause;
use crate::vfs::{Listed, Listing, ListingOrder, path};
use crate::{FileType, Operation, Result};

impl Sandbox {
    /// The entries of a directory, as [`std::fs::read_dir`]. Denied entries are left out.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::read_dir`].
    pub fn read_dir(&self, path: impl AsRef<Path>) -> Result<ReadDir> {
        self.walk_as(Operation::ReadDir, path.as_ref()).map(ReadDir::new)
    }

    /// Everything beneath the directory at `path`, each directory before its contents. Denied
    /// entries are left out, and no link beneath `path` is followed.
    ///
    /// # Errors
    /// Those of [`read_dir`](Self::read_dir).
    pub fn walk(&self, path: impl AsRef<Path>) -> Result<Walk> {
        self.walk_as(Operation::Walk, path.as_ref())
    }

    fn walk_as(&self, operation: Operation, path: &Path) -> Result<Walk> {
        let listing = self.run(operation, path, |cx| cx.read_dir(cx.at(path)))?;
        Ok(self.start_walk(operation, path, listing))
    }

    pub(super) fn start_walk(&self, operation: Operation, path: &Path, listing: Listing) -> Walk {
        Walk {
            sandbox: self.clone(),
            operation,
            start: path.to_owned(),
            listing,
            parent: None,
            to_enter: None,
            last: None,
            max_depth: usize::MAX,
        }
    }
}

/// The entries of one directory, in no set order. See [`Sandbox::read_dir`].
#[derive(Debug)]
pub struct ReadDir(Walk);

impl ReadDir {
    pub(super) fn new(walk: Walk) -> Self {
        Self(walk.max_depth(1))
    }
}

impl Iterator for ReadDir {
    type Item = Result<DirEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}

/// The entries of a tree. See [`Sandbox::walk`].
///
/// It streams, goes to any depth without recursion, and holds fewer than 100 descriptors at 10,000
/// levels. A directory that cannot be read gives an error, after which the walk goes on.
///
/// ```
/// let ws = beneath::Sandbox::temp()?;
/// ws.create_dir_all("target/debug")?;
/// ws.create_dir_all("src/bin")?;
///
/// let mut found = Vec::new();
/// let mut walk = ws.walk(".")?.sorted();
/// while let Some(entry) = walk.next().transpose()? {
///     if entry.file_name() == "target" {
///         walk.skip_current_dir();
///     }
///     found.push(entry.path().to_owned());
/// }
/// assert_eq!(found, ["./src", "./src/bin", "./target"].map(std::path::Path::new));
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Debug)]
pub struct Walk {
    sandbox: Sandbox,
    operation: Operation,
    start: PathBuf,
    listing: Listing,
    /// The current directory, once an entry has needed it.
    parent: Option<Arc<Parent>>,
    /// The directory that was given last. It is opened only if the caller does not skip it.
    to_enter: Option<Vec<u8>>,
    /// The type of the entry that was given last.
    last: Option<FileType>,
    max_depth: usize,
}

impl Walk {
    /// Gives nothing deeper than `depth`, where the first directory's own entries are at 1.
    #[must_use]
    pub fn max_depth(mut self, depth: usize) -> Self {
        self.max_depth = depth;
        self
    }

    /// Gives each directory's entries in the byte order of their names, rather than in no set
    /// order. This holds the names of the directories on the current path in memory.
    #[must_use]
    pub fn sorted(mut self) -> Self {
        self.listing.set_order(ListingOrder::ByName);
        self
    }

    /// After a directory, skips its contents. After any other entry, skips the rest of the
    /// directory that holds it.
    pub fn skip_current_dir(&mut self) {
        match self.last.take() {
            Some(FileType::Dir) => self.to_enter = None,
            Some(_) => self.listing.skip_rest(),
            None => {}
        }
    }

    fn current_path(&self) -> PathBuf {
        match self.listing.path() {
            b"" => self.start.clone(),
            inside => self.start.join(path::to_os(inside)),
        }
    }

    fn parent(&mut self) -> Result<Arc<Parent>, Cause> {
        if let Some(parent) = &self.parent {
            return Ok(parent.clone());
        }
        let (path, depth) = (self.current_path(), self.listing.depth());
        let (sandbox, dir) = (self.sandbox.clone(), self.listing.current_dir()?);
        Ok(self.parent.insert(Arc::new(Parent { sandbox, path, depth, dir })).clone())
    }

    fn advance(&mut self) -> Result<Option<DirEntry>, Cause> {
        while let Some(listed) = self.listing.next().filter(|_| self.max_depth > 0) {
            let entry = match listed? {
                Listed::Entry(entry) => entry,
                Listed::Hidden(_) => continue,
                Listed::Left(_) => {
                    self.parent = None;
                    continue;
                }
            };
            // A directory that cannot be opened again is reported once.
            let parent = self.parent().inspect_err(|_| self.listing.skip_rest())?;
            let found = DirEntry::new(parent, &entry);
            self.last = Some(entry.file_type);
            if entry.file_type.is_dir() && found.depth() < self.max_depth {
                self.to_enter = Some(entry.name);
            }
            return Ok(Some(found));
        }
        Ok(None)
    }

    fn fail<T>(&self, path: &Path, cause: Cause) -> Result<T> {
        self.sandbox.run(self.operation, path, |_| Err(cause))
    }
}

impl Iterator for Walk {
    type Item = Result<DirEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        self.last = None;
        if let Some(name) = self.to_enter.take() {
            self.parent = None;
            if let Err(cause) = self.listing.enter(&name) {
                return Some(self.fail(&self.current_path().join(path::to_os(&name)), cause));
            }
        }
        self.advance().or_else(|cause| self.fail(&self.current_path(), cause)).transpose()
    }
}
