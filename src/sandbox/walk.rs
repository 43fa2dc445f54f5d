//! Listing one directory, or a whole tree.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::dir_entry::{DirEntry, Folder};
use super::{Intent, Sandbox};
use crate::error::Cause;
use crate::vfs::path;
use crate::vfs::resolve::{Descent, Last, Order, Reach, Visit};
use crate::{Access, FileType, Operation, Result};

impl Sandbox {
    /// The entries of a directory, as [`std::fs::read_dir`]. Denied entries are left out.
    pub fn read_dir(&self, path: impl AsRef<Path>) -> Result<ReadDir> {
        Ok(ReadDir(self.walk_as(Operation::ReadDir, path.as_ref())?.max_depth(1)))
    }

    /// Everything beneath the directory at `path`, each directory before its contents. Denied
    /// entries are left out, and no link beneath `path` is followed.
    pub fn walk(&self, path: impl AsRef<Path>) -> Result<Walk> {
        self.walk_as(Operation::Walk, path.as_ref())
    }

    fn walk_as(&self, operation: Operation, path: &Path) -> Result<Walk> {
        let descent = self.perform(operation, Intent::Look, path, |call| {
            call.resolve(path, Last::Follow, Reach::Path, |place| {
                if place.rights().has_rules() {
                    // Whatever is not a directory must be refused as what it is.
                    place.examine_target(Access::Read)?;
                }
                place.judge(Access::Read, FileType::Dir)?;
                Descent::new(call.view, place)
            })
        })?;
        Ok(Walk {
            sandbox: self.clone(),
            operation,
            start: path.to_owned(),
            descent,
            folder: None,
            to_enter: None,
            last: None,
            max_depth: usize::MAX,
        })
    }
}

/// The entries of one directory, in no set order. See [`Sandbox::read_dir`].
#[derive(Debug)]
pub struct ReadDir(Walk);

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
    descent: Descent,
    /// The current directory, once an entry has needed it.
    folder: Option<Arc<Folder>>,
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
        self.descent.set_order(Order::ByName);
        self
    }

    /// After a directory, skips its contents. After any other entry, skips the rest of the
    /// directory that holds it.
    pub fn skip_current_dir(&mut self) {
        match self.last.take() {
            Some(FileType::Dir) => self.to_enter = None,
            Some(_) => self.descent.skip_rest(),
            None => {}
        }
    }

    fn current_path(&self) -> PathBuf {
        match self.descent.path() {
            b"" => self.start.clone(),
            inside => self.start.join(path::to_os(inside)),
        }
    }

    fn enter(&mut self, name: &[u8]) -> Result<(), Cause> {
        let view = self.sandbox.view();
        self.descent.site(view, name).judge(Access::Read, FileType::Dir)?;
        self.folder = None;
        Ok(self.descent.enter(view, name)?)
    }

    fn folder(&mut self) -> Result<Arc<Folder>, Cause> {
        if let Some(folder) = &self.folder {
            return Ok(folder.clone());
        }
        let (path, depth) = (self.current_path(), self.descent.depth());
        let place = self.descent.place(self.sandbox.view(), b".")?;
        Ok(self.folder.insert(Arc::new(Folder::new(&self.sandbox, path, depth, &place))).clone())
    }

    fn advance(&mut self) -> Result<Option<DirEntry>, Cause> {
        while let Some(visit) = self.descent.next().filter(|_| self.max_depth > 0) {
            let Visit::Entry(entry) = visit? else {
                self.folder = None;
                continue;
            };
            let view = self.sandbox.view();
            if self.descent.site(view, &entry.name).judge(Access::Inspect, entry.file_type).is_err()
            {
                continue;
            }
            // A directory that cannot be opened again is reported once.
            let folder = self.folder().inspect_err(|_| self.descent.skip_rest())?;
            let found = DirEntry::new(folder, &entry);
            self.last = Some(entry.file_type);
            if entry.file_type.is_dir() && found.depth() < self.max_depth {
                self.to_enter = Some(entry.name);
            }
            return Ok(Some(found));
        }
        Ok(None)
    }

    fn fail<T>(&self, path: &Path, cause: crate::error::Cause) -> Result<T> {
        self.sandbox.perform(self.operation, Intent::Look, path, |_| Err(cause))
    }
}

impl Iterator for Walk {
    type Item = Result<DirEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        self.last = None;
        if let Some(name) = self.to_enter.take()
            && let Err(cause) = self.enter(&name)
        {
            return Some(self.fail(&self.current_path().join(path::to_os(&name)), cause));
        }
        self.advance().or_else(|cause| self.fail(&self.current_path(), cause)).transpose()
    }
}
