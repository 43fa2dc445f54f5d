//! Branches: private copies of a tree on disk, to change, review, and then apply or discard.
//!
//! ```
//! use beneath::Sandbox;
//! use beneath::branch::Branch;
//! use beneath::checkpoint::Checkpoints;
//!
//! # let (scratch, store) = (Sandbox::temp()?, Sandbox::temp()?);
//! let project = Sandbox::new(scratch.root())?;
//! let branch = Branch::open(&project, "fix")?;
//! branch.sandbox().write("notes.txt", "tried")?;
//! assert!(!project.try_exists("notes.txt")?);
//! assert_eq!(branch.diff(&[])?.len(), 1);
//!
//! let applied = branch.apply(&Checkpoints::open(&project, store.root())?, &[])?;
//! assert!(applied.result().is_complete());
//! assert_eq!(project.read("notes.txt")?, b"tried");
//!
//! drop(branch);
//! Branch::remove(&project, "fix")?;
//! # Ok::<(), beneath::Error>(())
//! ```

#[cfg(target_os = "linux")]
mod git_state;
mod history;
mod location;
#[cfg(target_os = "linux")]
mod overlayfs;
#[cfg(target_os = "linux")]
mod replacements;
mod review;
mod tree;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use self::history::History;
pub use self::history::Storage;
use self::location::BranchDir;
use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::error::Cause;
use crate::guard::Guards;
use crate::snapshot::{Applied, ApplyPlan, ChangeSet, Diff, NamedPaths};
use crate::vfs::TreeFailure;
use crate::{Error, Operation, Result, Sandbox};

/// A named, private copy of a sandbox's tree that lasts between processes.
///
/// File calls and commands work in [`sandbox`](Self::sandbox), under the base's rules, and the base stays
/// as it is until [`apply`](Self::apply). Branches are kept under `$XDG_STATE_HOME/beneath/branches`, which
/// no command can reach. Processes that open one branch at the same time share it.
///
/// What a branch sees of the base's later changes depends on its [`Storage`]. Either way, a path that both
/// have changed is a conflict, and neither side's work is overwritten unless the caller names that path.
#[derive(Debug)]
pub struct Branch {
    base: Sandbox,
    sandbox: Sandbox,
    dir: BranchDir,
    storage: Storage,
    guards: Guards,
    owner: u32,
}

/// The result of [`Branch::apply`].
#[derive(Clone, Debug)]
pub struct BranchApplied {
    result: Applied,
    saved: Option<Checkpoint>,
}

impl BranchApplied {
    /// What was changed in the base, or else the conflicts that kept anything from being changed.
    pub fn result(&self) -> &Applied {
        &self.result
    }

    /// The checkpoint to pass to [`Checkpoints::undo`] to undo the apply, or `None` if there was
    /// nothing to change.
    pub fn saved(&self) -> Option<&Checkpoint> {
        self.saved.as_ref()
    }
}

fn error(name: &str, cause: impl Into<Cause>) -> Error {
    Error::new(Operation::Branch, Path::new(name), cause.into())
}

fn failed(TreeFailure { path, cause }: TreeFailure) -> Error {
    Error::new(Operation::Branch, &path, cause)
}

impl Branch {
    /// Opens the branch `name` of `base`, and creates it if there is none. A new branch is an overlay
    /// where one can be mounted, and otherwise a copy.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `name` has 1 to 100 ASCII letters, digits,
    ///   dots, dashes and underscores, and starts with a letter or a digit.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if `base` is not one directory on disk, holds the
    ///   state directory, or a later release made the branch.
    /// - [`InvalidData`](crate::ErrorKind::InvalidData) if the branch's record is damaged.
    pub fn open(base: &Sandbox, name: &str) -> Result<Self> {
        Self::open_as(base, name, None)
    }

    /// Like [`open`](Self::open), but a new branch always uses `storage`. If that storage is not
    /// available, the call fails. An existing branch keeps the storage that it has.
    ///
    /// # Errors
    /// Those of `open`.
    pub fn open_with(base: &Sandbox, name: &str, storage: Storage) -> Result<Self> {
        Self::open_as(base, name, Some(storage))
    }

    fn open_as(base: &Sandbox, name: &str, wanted: Option<Storage>) -> Result<Self> {
        let open = || {
            let dir = BranchDir::of(base, name)?;
            let base = location::hide_branches(base)?;
            let (sandbox, storage) = tree::open(&base, &dir, wanted)?;
            Ok(Self {
                base,
                sandbox,
                dir,
                storage,
                guards: Guards::default(),
                owner: std::process::id(),
            })
        };
        open().map_err(|cause: Cause| error(name, cause))
    }

    /// The names of the branches of `base`, sorted.
    ///
    /// # Errors
    /// If the state directory cannot be read.
    pub fn list(base: &Sandbox) -> Result<Vec<String>> {
        location::list(base).map_err(|cause| error(".", cause))
    }

    /// Discards the branch `name` of `base`, with all its changes.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such branch, and
    /// [`ResourceBusy`](crate::ErrorKind::ResourceBusy) while any process has it open.
    pub fn remove(base: &Sandbox, name: &str) -> Result<()> {
        BranchDir::of(base, name).and_then(|dir| dir.remove()).map_err(|cause| error(name, cause))
    }

    /// The handle for file calls and commands. It has the base's rules and root path, and keeps the branch
    /// open for as long as it lives.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// How the branch is stored.
    pub fn storage(&self) -> Storage {
        self.storage
    }

    /// Lets [`apply`](Self::apply) write git's hooks and any of its settings.
    #[must_use]
    pub fn no_git_guard(mut self) -> Self {
        self.guards.git = false;
        self
    }

    /// Lets [`apply`](Self::apply) write the settings that agents and editors obey without asking.
    #[must_use]
    pub fn no_settings_guard(mut self) -> Self {
        self.guards.settings = false;
        self
    }

    /// Returns the branch's changes, compared with the base as it is now. If `paths` is not empty,
    /// only the changes at and beneath those paths are returned.
    ///
    /// # Errors
    /// Fails if either tree cannot be read, and with [`NotFound`](crate::ErrorKind::NotFound) if
    /// one of `paths` is not found among the branch's changes.
    pub fn diff(&self, paths: &[PathBuf]) -> Result<Diff> {
        let set = self.changes(paths)?;
        Ok(review::grouped(set.diff(), &set, &self.base))
    }

    /// Like [`diff`](Self::diff), but also writes a patch in git's format to `out`, as
    /// [`Checkpoints::patch`] does.
    ///
    /// # Errors
    /// Those of `diff`, and any error from writing to `out`.
    pub fn patch(&self, paths: &[PathBuf], mut out: impl Write) -> Result<Diff> {
        let set = self.changes(paths)?;
        let diff = review::grouped(set.diff(), &set, &self.base);
        let write = |change: &crate::snapshot::Change| {
            let read = |side: usize, _: crate::snapshot::Recorded<'_>| {
                Ok(review::read([&self.base, &self.sandbox][side], &change.path()))
            };
            out.write_all(&set.patch_of(change, read)?)
        };
        diff.iter().try_for_each(write).map_err(|cause: io::Error| self.error(cause))?;
        Ok(diff)
    }

    /// Reports what [`apply`](Self::apply) would change, and the conflicts. It does not find out what a rule,
    /// a guard or the operating system would refuse.
    ///
    /// # Errors
    /// Those of [`diff`](Self::diff).
    pub fn dry_run(&self, paths: &[PathBuf]) -> Result<Applied> {
        let set = self.changes(paths)?;
        let mut report = ApplyPlan::all_or_nothing(&set).into_report(Vec::new());
        report.changes = review::grouped(report.changes, &set, &self.base);
        Ok(report)
    }

    /// Makes the branch's changes in the base, as [`Sandbox::apply`] does for an overlay.
    /// `checkpoints` must belong to the base. The entries to be replaced are saved there first, so
    /// that the apply can be undone.
    ///
    /// If a kill or a power cut interrupts the apply, call `apply` again to finish it. Applying
    /// does not change or remove the branch.
    ///
    /// # Errors
    /// Those of [`diff`](Self::diff), and of [`Checkpoints::restore`].
    pub fn apply(&self, checkpoints: &Checkpoints, paths: &[PathBuf]) -> Result<BranchApplied> {
        let is_named = !paths.is_empty();
        let paths = NamedPaths::new(self.base.root(), paths).map_err(failed)?;
        if checkpoints.sandbox().metadata(".")?.id != self.base.metadata(".")?.id {
            return Err(self.error(Cause::new(
                crate::ErrorKind::InvalidInput,
                "those are another tree's checkpoints",
            )));
        }
        let guarded =
            self.guards.apply(&self.base, Default::default()).map_err(|cause| self.error(cause))?;
        let _turn = self.dir.lock().map_err(|cause| self.error(cause))?;
        let (mut history, touched) = self.survey()?;
        let sides = [&self.base, &self.sandbox];
        let undone = std::cell::Cell::default();
        let choose = |set: &mut ChangeSet| {
            undone.set(history.judge(set, &touched, sides, is_named));
            crate::checkpoint::take_only(set, &paths)
        };
        let selection = review::with_context(&touched);
        let (result, set, saved) =
            checkpoints.merge((&self.sandbox, &guarded), &selection, choose)?;
        history.note_applied(undone.take(), &set, &result, &self.sandbox);
        history.save(&self.dir).map_err(|cause| self.error(cause))?;
        Ok(BranchApplied { result, saved })
    }

    fn changes(&self, paths: &[PathBuf]) -> Result<ChangeSet> {
        let is_named = !paths.is_empty();
        let paths = NamedPaths::new(self.base.root(), paths).map_err(failed)?;
        let (history, touched) = {
            let _turn = self.dir.lock().map_err(|cause| self.error(cause))?;
            self.survey()?
        };
        let (selection, sides) = (review::with_context(&touched), [&self.base, &self.sandbox]);
        let [live, theirs] =
            sides.map(|side| crate::checkpoint::merge::hash_tree(side, &selection));
        let mut set = ChangeSet::new(&live?, &theirs?);
        history.judge(&mut set, &touched, sides, is_named);
        crate::checkpoint::take_only(&mut set, &paths).map_err(failed)?;
        Ok(set)
    }

    /// Brings the history up to date, and returns it with the paths that the branch may have changed. The
    /// branch must be locked.
    fn survey(&self) -> Result<(History, history::Touched)> {
        let survey = || {
            let mut history = History::load(&self.dir)?.ok_or(crate::error::OsError::NoEntry)?;
            let touched = tree::survey(&self.base, &self.dir, &mut history)?;
            Ok((history, touched))
        };
        survey().map_err(|cause: Cause| self.error(cause))
    }

    fn error(&self, cause: impl Into<Cause>) -> Error {
        error(self.dir.name(), cause)
    }
}

impl Drop for Branch {
    /// Notes the base's version of each path that the branch has changed, while the base still has it.
    fn drop(&mut self) {
        if self.storage == Storage::Overlay && self.owner == std::process::id() {
            let Ok(_turn) = self.dir.lock() else { return };
            let _surveyed = self.survey();
            // Survey again only if more files have been copied up.
            #[cfg(target_os = "linux")]
            if _surveyed
                .is_ok_and(|(_, touched)| git_state::copy_up_touched(&self.sandbox, &touched))
            {
                let _ = self.survey();
            }
        }
    }
}
