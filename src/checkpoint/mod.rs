//! Snapshots that are kept on disk: review what changed in a tree of any size, and undo it.
//!
//! ```
//! use beneath::Sandbox;
//! use beneath::checkpoint::Checkpoints;
//!
//! # let (project, state) = (Sandbox::temp()?, Sandbox::temp()?);
//! # let (root, store) = (project.root(), state.root());
//! let checkpoints = Checkpoints::open(&Sandbox::new(root)?, store)?.exclude("target/");
//! let ws = checkpoints.sandbox();
//! ws.write("notes.txt", "draft")?;
//! checkpoints.create(Some("start"))?;
//!
//! ws.write("notes.txt", "spoiled")?;
//! let diff = checkpoints.diff(Some("start"), &[])?;
//! assert_eq!(diff.iter().next().unwrap().path().to_str(), Some("notes.txt"));
//!
//! let restored = checkpoints.restore("start", &[])?;
//! assert_eq!(ws.read("notes.txt")?, b"draft");
//!
//! checkpoints.restore(restored.undo().name(), &[])?;
//! assert_eq!(ws.read("notes.txt")?, b"spoiled");
//! # Ok::<(), beneath::Error>(())
//! ```
//!
//! A restore takes the whole tree back. To take back only what a command did, see [`Run`].

mod blob;
mod catalog;
mod format;
mod git;
mod known;
mod location;
mod manifest;
#[cfg(feature = "branch")]
pub(crate) mod merge;
mod operations;
pub(crate) mod review;
mod rollback;
mod run;
mod scan;
mod source;
mod store;

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::catalog::Catalog;
pub use self::catalog::Checkpoint;
use self::format::Purpose;
pub use self::git::SharedRef;
pub use self::location::{default_store, hide_default_stores};
pub use self::rollback::{Restored, Rollback, RollbackMode};
pub use self::run::{Run, RunReport};
use self::store::Store;
#[cfg(feature = "branch")]
pub(crate) use self::{git::staged, location::name_for};
use crate::snapshot::Diff;
use crate::vfs::{TreeFailure, path};
use crate::{Error, Operation, Result, Sandbox};

/// The checkpoints of one sandbox's tree, in one store.
///
/// A checkpoint holds what a [`Snapshot`](crate::snapshot::Snapshot) holds. Every call obeys the sandbox's
/// policy: what it hides is not recorded, and is neither shown nor restored from a checkpoint that a
/// wider handle took. Clones are cheap. Threads and processes can share a store, and take turns.
///
/// # Errors
///
/// Any method that uses the store can fail with these [kinds](crate::ErrorKind):
///
/// | Kind | When |
/// |---|---|
/// | `InvalidData` | the store is damaged |
/// | `Unsupported` | a later release wrote it |
/// | `StorageFull` | its disk is full; every finished checkpoint stays |
/// | `ResourceBusy` | another has held it for 10 minutes |
#[derive(Clone)]
pub struct Checkpoints {
    sandbox: Sandbox,
    store: Arc<Store>,
    /// The path under which the store files this tree's checkpoints.
    root: Vec<u8>,
    excludes: Vec<String>,
    report: Arc<dyn Fn(Progress) + Send + Sync>,
    should_stop: Arc<dyn Fn() -> bool + Send + Sync>,
}

/// How far the reading of the tree has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The entries that are done.
    pub entries: u64,
    /// How many the last checkpoint had, if there is one.
    pub expected_entries: Option<u64>,
    /// The data that had to be read.
    pub bytes: u64,
}

impl Checkpoints {
    /// Uses the store in the host's directory `store`, such as the [`default_store`]. The directory is
    /// made if it is missing, and is closed to other users. Several trees can share one.
    ///
    /// Start commands from [`sandbox`](Self::sandbox), which keeps them out of the store.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the directory is in the sandbox, is reached
    /// through a symlink in it, holds it, holds other files or belongs to another user.
    pub fn open(sandbox: &Sandbox, store: impl AsRef<Path>) -> Result<Self> {
        let (sandbox, store) = location::open(sandbox, store.as_ref())?;
        Self::with_store(&sandbox, &store)
    }

    /// Uses the root of `store` as the store, which may be in memory or have faults put on it.
    /// Keeping it private and out of every command's reach is left to the caller.
    ///
    /// # Errors
    /// If the root of `store` cannot be examined.
    pub fn with_store(sandbox: &Sandbox, store: &Sandbox) -> Result<Self> {
        Ok(Self {
            sandbox: sandbox.clone(),
            store: Store::new(store.clone())?.into(),
            root: path::to_bytes(sandbox.root()).into_owned(),
            excludes: Vec::new(),
            report: Arc::new(|_| {}),
            should_stop: Arc::new(|| false),
        })
    }

    /// The sandbox, with the store hidden from its commands even if they are granted a directory above.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// Leaves out what matches this [gitignore pattern](crate::Policy), such as a build directory.
    /// It matches in exact case, as git does. A checkpoint remembers its patterns, so a diff or a
    /// restore passes over the same.
    #[must_use]
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.excludes.push(pattern.into());
        self
    }

    /// Treats the tree as the directory whose canonical path was `root`, after a move or for a copy.
    /// By default, a store shows a tree only the checkpoints that were taken at its own path.
    #[must_use]
    pub fn original_root(self, root: impl AsRef<Path>) -> Self {
        Self { root: path::to_bytes(root.as_ref()).into_owned(), ..self }
    }

    /// Calls `report` for each entry and each chunk of a file, while the tree is read. It must not
    /// use the store.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { report: Arc::new(report), ..self }
    }

    /// Makes a call fail soon after `should_stop` says so, while it waits for the store or reads the
    /// tree. A restore that has begun to change the tree goes on to its end.
    #[must_use]
    pub fn stop_when(self, should_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { should_stop: Arc::new(should_stop), ..self }
    }

    /// Records the tree, under `name` or else under a number. Once this returns, no crash loses it.
    ///
    /// It is not atomic, so take it while nothing writes to the tree.
    ///
    /// # Errors
    /// The [store's](Self#errors). [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if the name is
    /// taken, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is empty, has over 200 bytes,
    /// starts with `-`, starts or ends with a space or holds a control character. An entry that
    /// cannot be read fails it, and is the error's path.
    pub fn create(&self, name: Option<&str>) -> Result<Checkpoint> {
        self.run(Operation::Checkpoint, || {
            name.map_or(Ok(()), catalog::check_name)?;
            Ok(self.create_for(Purpose::User, name)?.0)
        })
    }

    /// This tree's checkpoints, the oldest first.
    ///
    /// # Errors
    /// The [store's](Self#errors).
    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        self.run(Operation::Checkpoint, || {
            let catalog = self.lock()?.read(|store| Catalog::load(store, &self.root))?;
            Ok(catalog.own.iter().map(|(_, record)| Checkpoint::of(record)).collect())
        })
    }

    /// Removes a checkpoint, and the data that no other needs.
    ///
    /// # Errors
    /// The [store's](Self#errors), and [`NotFound`](crate::ErrorKind::NotFound).
    pub fn remove(&self, name: &str) -> Result<()> {
        self.run(Operation::Checkpoint, || {
            self.remove_chosen(|catalog| Ok(vec![catalog.find(Some(name))?.clone()])).map(drop)
        })
    }

    /// Keeps the newest `count` of the checkpoints that [`create`](Self::create) took of this tree, and
    /// the newest `count` [automatic](Checkpoint::is_automatic) ones. Gives those that it removed.
    ///
    /// # Errors
    /// The [store's](Self#errors).
    pub fn keep_last(&self, count: usize) -> Result<Vec<Checkpoint>> {
        self.run(Operation::Checkpoint, || {
            self.remove_chosen(|Catalog { own, .. }| {
                // Counted from the newest: the automatic ones, and the user's.
                let mut seen = [0, 0];
                let is_surplus = |(_, record): &&(u64, format::CheckpointRecord)| {
                    let seen = &mut seen[usize::from(record.purpose == Purpose::User)];
                    *seen += 1;
                    *seen > count
                };
                let mut surplus = Vec::from_iter(own.iter().rev().filter(is_surplus).cloned());
                surplus.reverse();
                Ok(surplus)
            })
        })
    }

    /// What has changed since the checkpoint `name`, or else since the newest that no restore or undo
    /// took. With `paths`, only at and beneath those. Ignored entries and git's own files come last.
    ///
    /// # Errors
    /// The [store's](Self#errors). [`NotFound`](crate::ErrorKind::NotFound) if there is no such
    /// checkpoint, or a path is in neither it nor the tree.
    pub fn diff(&self, name: Option<&str>, paths: &[PathBuf]) -> Result<Diff> {
        self.run(Operation::Checkpoint, || self.compare(name, None, paths, None))
    }

    /// [`diff`](Self::diff) from the checkpoint `from` to the checkpoint `to`. It does not read the tree.
    ///
    /// # Errors
    /// Those of `diff`.
    pub fn diff_between(&self, from: &str, to: &str, paths: &[PathBuf]) -> Result<Diff> {
        self.run(Operation::Checkpoint, || self.compare(Some(from), Some(to), paths, None))
    }

    /// [`diff`](Self::diff), which also writes a patch in git's format to `out`.
    ///
    /// What a patch cannot hold, such as a directory, is a line that starts with `#`. A file with a
    /// NUL or over 8 MiB counts as binary. Lines are written as they are, so escape them for a
    /// terminal. Others wait for the store while `out` blocks.
    ///
    /// # Errors
    /// Those of `diff`, and those of `out`.
    pub fn patch(
        &self,
        name: Option<&str>,
        paths: &[PathBuf],
        mut out: impl Write,
    ) -> Result<Diff> {
        self.run(Operation::Checkpoint, || self.compare(name, None, paths, Some(&mut out)))
    }

    /// [`patch`](Self::patch) from the checkpoint `from` to the checkpoint `to`.
    ///
    /// # Errors
    /// Those of `patch`.
    pub fn patch_between(
        &self,
        from: &str,
        to: &str,
        paths: &[PathBuf],
        mut out: impl Write,
    ) -> Result<Diff> {
        self.run(Operation::Checkpoint, || {
            self.compare(Some(from), Some(to), paths, Some(&mut out))
        })
    }

    fn run<T>(
        &self,
        operation: Operation,
        work: impl FnOnce() -> Result<T, EarlyEnd>,
    ) -> Result<T> {
        work().map_err(|stop| match stop {
            EarlyEnd::Tree(error) => error,
            EarlyEnd::Store(TreeFailure { path, cause }) => Error::new(operation, &path, cause),
        })
    }
}

/// Why an operation ended early.
enum EarlyEnd {
    /// An operation on the sandbox failed, and has been named and audited.
    Tree(Error),
    Store(TreeFailure),
}

impl EarlyEnd {
    fn kind(&self) -> crate::ErrorKind {
        match self {
            Self::Tree(error) => error.kind(),
            Self::Store(failure) => failure.cause.kind(),
        }
    }
}

impl From<Error> for EarlyEnd {
    fn from(error: Error) -> Self {
        Self::Tree(error)
    }
}

impl From<TreeFailure> for EarlyEnd {
    fn from(failure: TreeFailure) -> Self {
        Self::Store(failure)
    }
}

impl From<std::io::Error> for EarlyEnd {
    fn from(error: std::io::Error) -> Self {
        Self::Store(error.into())
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoints").field("sandbox", &self.sandbox).finish_non_exhaustive()
    }
}
