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
//! A restore reverts the whole tree. To revert only what a command did, see [`Run`].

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
pub(crate) use self::{
    git::{staged, take_only},
    location::name_for,
};
use crate::snapshot::Diff;
use crate::vfs::{TreeFailure, path};
use crate::{Error, Operation, Result, Sandbox};

/// The checkpoints of one sandbox's tree, in one store.
///
/// A checkpoint holds what a [`Snapshot`](crate::snapshot::Snapshot) holds. Every call obeys the
/// sandbox's policy. An entry that the policy hides is not recorded. Nor is it shown or restored,
/// even if the checkpoint was taken through a handle that could see it. Clones are cheap. Threads
/// and processes can share a store, and a lock lets one of them use it at a time.
///
/// # Errors
///
/// Any method that uses the store can fail with these [kinds](crate::ErrorKind):
///
/// | Kind | When |
/// |---|---|
/// | `InvalidData` | the store is damaged |
/// | `Unsupported` | a later release wrote the store |
/// | `StorageFull` | the store's disk is full; no finished checkpoint is lost |
/// | `ResourceBusy` | another thread or process kept the store locked for 10 minutes |
#[derive(Clone)]
pub struct Checkpoints {
    sandbox: Sandbox,
    store: Arc<Store>,
    /// The root path that identifies this tree's checkpoints in the store.
    root: Vec<u8>,
    excludes: Vec<String>,
    report: Arc<dyn Fn(Progress) + Send + Sync>,
    should_stop: Arc<dyn Fn() -> bool + Send + Sync>,
}

/// The progress of a scan of the tree, as passed to [`Checkpoints::on_progress`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The number of entries scanned so far.
    pub entries: u64,
    /// The number of entries in the newest checkpoint of the whole tree, if there is one.
    pub expected_entries: Option<u64>,
    /// The number of bytes read so far. Files that are known to be unchanged are not read.
    pub bytes: u64,
}

impl Checkpoints {
    /// Uses the store in the host's directory `store`, such as the [`default_store`]. The directory is
    /// made if it is missing, and is closed to other users. Several trees can share one.
    ///
    /// Start commands from [`sandbox`](Self::sandbox), which keeps them out of the store.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the directory is inside the sandbox, is
    /// reached through a symlink in the sandbox, contains the sandbox, holds files that are not a
    /// store, or belongs to another user.
    pub fn open(sandbox: &Sandbox, store: impl AsRef<Path>) -> Result<Self> {
        let (sandbox, store) = location::open(sandbox, store.as_ref())?;
        Self::with_store(&sandbox, &store)
    }

    /// Uses the root of `store` as the store. That sandbox may be in memory, or have injected
    /// faults. The caller must keep the store private and out of every command's reach.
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

    /// Excludes the entries that match this [gitignore pattern](crate::Policy), such as a build
    /// directory. Matching is case-sensitive, as in git. A checkpoint stores its patterns, so a
    /// later diff or restore skips the same entries.
    #[must_use]
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.excludes.push(pattern.into());
        self
    }

    /// Uses the checkpoints that were taken at the canonical path `root`, for a tree that has been
    /// moved or copied from there. By default, only the checkpoints taken at the tree's own path
    /// are visible.
    #[must_use]
    pub fn original_root(self, root: impl AsRef<Path>) -> Self {
        Self { root: path::to_bytes(root.as_ref()).into_owned(), ..self }
    }

    /// Calls `report` for each entry and each chunk of a file, while the tree is read. `report`
    /// must not use the store, which is locked at the time.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { report: Arc::new(report), ..self }
    }

    /// Makes a call that is waiting for the store or reading the tree fail soon after `should_stop`
    /// returns true. A restore that has begun to change the tree is not stopped.
    #[must_use]
    pub fn stop_when(self, should_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { should_stop: Arc::new(should_stop), ..self }
    }

    /// Takes a checkpoint of the tree, named `name` or else a number. Once this method returns, the
    /// checkpoint survives a crash.
    ///
    /// The tree is not read atomically, so take the checkpoint while nothing writes to the tree.
    ///
    /// # Errors
    /// The [store's](Self#errors). [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if the name
    /// is taken, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the name is empty, has
    /// over 200 bytes, starts with `-`, starts or ends with a space or holds a control character.
    /// If an entry cannot be read, the call fails with an error that has the entry's path.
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

    /// Removes a checkpoint, and the stored data that no other checkpoint needs.
    ///
    /// # Errors
    /// The [store's](Self#errors), and [`NotFound`](crate::ErrorKind::NotFound).
    pub fn remove(&self, name: &str) -> Result<()> {
        self.run(Operation::Checkpoint, || {
            self.remove_chosen(|catalog| Ok(vec![catalog.find(Some(name))?.clone()])).map(drop)
        })
    }

    /// Keeps the newest `count` of this tree's checkpoints from [`create`](Self::create), and the
    /// newest `count` [automatic](Checkpoint::is_automatic) ones. Removes the others and returns
    /// them.
    ///
    /// # Errors
    /// The [store's](Self#errors).
    pub fn keep_last(&self, count: usize) -> Result<Vec<Checkpoint>> {
        self.run(Operation::Checkpoint, || {
            self.remove_chosen(|Catalog { own, .. }| {
                // How many automatic checkpoints, and how many of the user's, have been seen so
                // far.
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

    /// Returns what has changed since the checkpoint `name`. The default is the newest checkpoint
    /// that was not saved by a restore or an undo. If `paths` is not empty, only the changes at and
    /// beneath those paths are returned. Ignored entries and git's own files come last.
    ///
    /// # Errors
    /// The [store's](Self#errors). [`NotFound`](crate::ErrorKind::NotFound) if there is no such
    /// checkpoint, or if one of `paths` is in neither the checkpoint nor the tree.
    pub fn diff(&self, name: Option<&str>, paths: &[PathBuf]) -> Result<Diff> {
        self.run(Operation::Checkpoint, || self.compare(name, None, paths, None))
    }

    /// Like [`diff`](Self::diff), but compares the checkpoint `from` with the checkpoint `to`, and
    /// does not read the tree.
    ///
    /// # Errors
    /// Those of `diff`.
    pub fn diff_between(&self, from: &str, to: &str, paths: &[PathBuf]) -> Result<Diff> {
        self.run(Operation::Checkpoint, || self.compare(Some(from), Some(to), paths, None))
    }

    /// Like [`diff`](Self::diff), but also writes a patch in git's format to `out`.
    ///
    /// A change that a patch cannot express, such as a new directory, is written as a line that
    /// starts with `#`. A file that contains a NUL or is over 8 MiB counts as binary. File contents
    /// are not escaped, so escape the patch before printing it to a terminal. The store stays
    /// locked while a write to `out` blocks.
    ///
    /// # Errors
    /// Those of `diff`, and any error from writing to `out`.
    pub fn patch(
        &self,
        name: Option<&str>,
        paths: &[PathBuf],
        mut out: impl Write,
    ) -> Result<Diff> {
        self.run(Operation::Checkpoint, || self.compare(name, None, paths, Some(&mut out)))
    }

    /// Like [`patch`](Self::patch), but compares the checkpoint `from` with the checkpoint `to`.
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
    /// An operation on the sandbox failed. The error already names its operation and path, and has
    /// been written to the audit log.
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
