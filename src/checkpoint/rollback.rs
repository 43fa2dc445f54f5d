//! Restoring a checkpoint, and undoing a run. Both apply a change set in reverse.

use std::io;
use std::path::PathBuf;

use super::catalog::about;
use super::format::{CheckpointRecord, Purpose};
use super::git::{self, Commit, SharedRef};
use super::manifest::Manifest;
use super::operations::{Survey, load_selection, narrow_to_held, write_with_reserve};
use super::source::{StoredFiles, blob_of};
use super::store::{Lookup, Writer};
use super::{Checkpoint, Checkpoints, EarlyEnd, review};
use crate::error::Cause;
use crate::snapshot::{
    Applied, ApplyPlan, ChangeSet, Choice, Cover, Diff, NamedPaths, Selection, Times,
};
use crate::vfs::TreeFailure;
use crate::{ErrorKind, Operation, Result};

/// Whether a restore or an undo saves the current state first, and whether it changes the tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RollbackMode {
    /// First saves the entries to be replaced as a new checkpoint, so that the rollback can be
    /// undone.
    #[default]
    Save,
    /// Saves nothing, and so cannot be undone. It needs no room in the store.
    NoSave,
    /// Changes nothing, and reports what it would do. It does not find out what a rule or the
    /// operating system would refuse.
    DryRun,
}

/// The result of a restore or an undo.
#[derive(Clone, Debug)]
pub struct Rollback {
    name: String,
    applied: Applied,
    saved: Option<Checkpoint>,
    commits: Vec<Commit>,
    shared_refs: Vec<SharedRef>,
    is_attributed: bool,
}

impl Rollback {
    /// The checkpoint that was restored, or the run that was undone.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The entries that were removed, replaced or brought back.
    pub fn changes(&self) -> &Diff {
        self.applied.changes()
    }

    /// The paths that an undo left unchanged because another process has changed them too. If a git
    /// directory is listed, the conflict covers all of git's own files in that directory.
    pub fn conflicts(&self) -> &[PathBuf] {
        self.applied.conflicts()
    }

    /// The entries that may still differ, as in [`Applied::skipped`].
    pub fn skipped(&self) -> &[PathBuf] {
        self.applied.skipped()
    }

    /// The git commits that the rollback removed from the reflogs, the oldest first.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the CLI uses it"))]
    pub(crate) fn commits(&self) -> &[Commit] {
        &self.commits
    }

    /// In a linked worktree, the refs that the run moved and that are not back where they were. They
    /// lie outside the root, so an undo leaves them.
    pub fn shared_refs(&self) -> &[SharedRef] {
        &self.shared_refs
    }

    /// Returns `false` after the undo of a run whose changes [could not be
    /// distinguished](super::RunReport::is_attributed) from those of other processes. The undo has
    /// then also reverted what other processes changed during the run.
    pub fn is_attributed(&self) -> bool {
        self.is_attributed
    }

    /// The checkpoint of the entries that were replaced, under [`RollbackMode::Save`]. To reverse a
    /// restore, restore this checkpoint. To reverse an undo, undo this checkpoint. An undo that
    /// changes nothing saves no checkpoint.
    pub fn saved(&self) -> Option<&Checkpoint> {
        self.saved.as_ref()
    }

    /// Whether there was no conflict, nothing was skipped and no shared ref is left moved.
    pub fn is_complete(&self) -> bool {
        self.applied.is_complete() && self.shared_refs.is_empty()
    }
}

/// The result of [`Checkpoints::restore`].
#[derive(Clone, Debug)]
pub struct Restored {
    undo: Checkpoint,
    applied: Applied,
}

impl Restored {
    /// The checkpoint of the tree, or of the restored paths, taken just before the restore.
    /// Restoring this checkpoint reverses the restore.
    pub fn undo(&self) -> &Checkpoint {
        &self.undo
    }

    /// The entries that were removed, replaced or brought back.
    pub fn changes(&self) -> &Diff {
        self.applied.changes()
    }

    /// The entries that may still differ, as in [`Applied::skipped`].
    pub fn skipped(&self) -> &[PathBuf] {
        self.applied.skipped()
    }
}

/// A rollback that has been planned, and saved if that is wanted.
struct Prepared {
    name: String,
    plan: ApplyPlan,
    saved: Option<Checkpoint>,
    /// The git directories that are left unchanged because of a conflict.
    git_conflicts: Vec<PathBuf>,
    shared_refs: Vec<SharedRef>,
    is_attributed: bool,
}

/// The store, as a transaction that can save or as one that only reads.
enum Transaction<'a, 't> {
    Saving(&'a mut Writer<'t>),
    Reading(&'a dyn Lookup),
}

impl<'t> Transaction<'_, 't> {
    fn lookup(&self) -> &dyn Lookup {
        match self {
            Self::Saving(store) => store.lookup(),
            Self::Reading(store) => *store,
        }
    }

    fn writer(&mut self) -> Option<&mut Writer<'t>> {
        match self {
            Self::Saving(store) => Some(store),
            Self::Reading(_) => None,
        }
    }
}

impl Checkpoints {
    /// Makes the tree match the checkpoint `name`, as [`Sandbox::restore`](crate::Sandbox::restore)
    /// does: **whatever is not in the checkpoint is removed**, unless it is excluded or hidden. If
    /// `paths` is not empty, only the entries at and beneath those paths are restored. To keep
    /// later work, use [`undo`](Self::undo).
    ///
    /// Before changing anything, it saves the tree, or those paths, as a new checkpoint, and
    /// verifies the stored data of every entry that will change. The changes are synced to disk.
    ///
    /// # Errors
    /// Those of [`diff`](Self::diff), which leave the tree unchanged, and those of
    /// `Sandbox::restore`, which can leave it partly restored. To reverse a partial restore,
    /// restore the newest checkpoint in the [`list`](Self::list).
    pub fn restore(&self, name: &str, paths: &[PathBuf]) -> Result<Restored> {
        let Rollback { saved, applied, .. } = self.restore_with(name, paths, RollbackMode::Save)?;
        Ok(Restored { undo: saved.expect("a restore that saves has a checkpoint"), applied })
    }

    /// Like [`restore`](Self::restore), but takes a `mode` and returns a fuller report.
    ///
    /// # Errors
    /// Those of `restore`.
    pub fn restore_with(
        &self,
        name: &str,
        paths: &[PathBuf],
        mode: RollbackMode,
    ) -> Result<Rollback> {
        self.run(Operation::Restore, || {
            let paths = self.named_paths(paths)?;
            self.roll_back(Purpose::Restore, mode, |store| {
                self.prepare_restore(store, name, &paths)
            })
        })
    }

    /// Reverts the changes of the [`Run`](super::Run) `name`, or else of the last run. If `paths`
    /// is not empty, only the changes at and beneath those paths are reverted. Changes that other
    /// processes made, during the run or after it, are kept. A path that both the run and another
    /// process changed is a [conflict](Rollback::conflicts).
    ///
    /// Like a restore, it first saves and verifies what will change, and syncs the result.
    ///
    /// # Errors
    /// Those of [`restore`](Self::restore). [`InvalidInput`](ErrorKind::InvalidInput) if `name` is
    /// neither a finished run nor a checkpoint that an undo saved.
    pub fn undo(&self, name: Option<&str>, paths: &[PathBuf]) -> Result<Rollback> {
        self.undo_with(name, paths, RollbackMode::Save)
    }

    /// Like [`undo`](Self::undo), but takes a `mode`.
    ///
    /// # Errors
    /// Those of `undo`.
    pub fn undo_with(
        &self,
        name: Option<&str>,
        paths: &[PathBuf],
        mode: RollbackMode,
    ) -> Result<Rollback> {
        self.run(Operation::Restore, || {
            let paths = self.named_paths(paths)?;
            self.roll_back(Purpose::Undo, mode, |store| self.prepare_undo(store, name, &paths))
        })
    }

    fn roll_back(
        &self,
        purpose: Purpose,
        mode: RollbackMode,
        prepare: impl Fn(&mut Transaction<'_, '_>) -> Result<Prepared, EarlyEnd>,
    ) -> Result<Rollback, EarlyEnd> {
        let is_dry = mode == RollbackMode::DryRun;
        if !is_dry {
            self.sandbox.check_may_restore()?;
        }
        let verified = |mut store: Transaction<'_, '_>| {
            let mut prepared = prepare(&mut store)?;
            prepared.plan.is_saved = prepared.saved.is_some();
            if !is_dry {
                verify(store.lookup(), &prepared.plan)?;
            }
            Ok::<_, EarlyEnd>(prepared)
        };
        let locked = self.lock()?;
        let Prepared { name, plan, saved, git_conflicts, shared_refs, is_attributed } = match mode {
            RollbackMode::Save => {
                write_with_reserve(&locked, |it| verified(Transaction::Saving(it)))
            }
            _ => locked.read(|store| verified(Transaction::Reading(store))),
        }?;
        let selection = plan.selection.clone();
        let (mut applied, commits) = locked.read(|store| {
            let (source, set) = (StoredFiles(store), plan.changes.clone());
            let commits = git::dropped_commits(self, &set, &source);
            let mut applied = if is_dry {
                plan.into_report(Vec::new())
            } else {
                plan.run(&self.sandbox, &source)?
            };
            review::group(&mut applied.changes, &set, 1, &source);
            Ok::<_, EarlyEnd>((applied, commits))
        })?;
        applied.conflicts.extend(git_conflicts);
        if purpose == Purpose::Restore {
            // A restore's only conflicts are directories that it could not remove, because they
            // hold entries that it does not cover. Report those as skipped.
            applied.skipped.append(&mut applied.conflicts);
        } else if let Some(saved) = &saved {
            let claim = |set: &mut ChangeSet| {
                set.narrow(&selection);
                true
            };
            // The tree has been changed, so it is too late to be stopped.
            let unstoppable = self.clone().stop_when(|| false);
            write_with_reserve(&locked, |store| {
                unstoppable.record_ending(store, saved.name(), Vec::new(), claim).map(drop)
            })?;
        }
        Ok(Rollback { name, applied, saved, commits, shared_refs, is_attributed })
    }

    fn prepare_restore(
        &self,
        store: &mut Transaction<'_, '_>,
        name: &str,
        paths: &NamedPaths,
    ) -> Result<Prepared, EarlyEnd> {
        let catalog = self.catalog(store.lookup())?;
        let record = catalog.find(Some(name))?.1.clone();
        let survey = Survey::new(self, store.lookup(), catalog, &[&record])?;
        let (wanted, selection) =
            (survey.load(store.lookup(), &record.manifest)?, paths.selection());
        let manifest = survey.scan(&selection, store.writer())?;
        let live = survey.snapshot(&manifest)?;
        let mut set = ChangeSet::new(&wanted, &live);
        paths.narrow(&mut set)?;
        narrow_to_held(&mut set, store.lookup(), &record)?;
        let mut plan = ApplyPlan::new(&set.reversed(), &live);
        if paths.is_everything() && record.selection.is_none() {
            plan.times = Times::for_whole(&live);
        }
        let held = (!paths.is_everything()).then_some(&selection);
        let saved =
            store.writer().map(|store| save(store, &survey, Purpose::Restore, &manifest, held));
        let (saved, git_conflicts, shared_refs) = (saved.transpose()?, Vec::new(), Vec::new());
        Ok(Prepared {
            name: record.name,
            plan,
            saved,
            git_conflicts,
            shared_refs,
            is_attributed: true,
        })
    }

    fn prepare_undo(
        &self,
        store: &mut Transaction<'_, '_>,
        name: Option<&str>,
        paths: &NamedPaths,
    ) -> Result<Prepared, EarlyEnd> {
        let catalog = self.catalog(store.lookup())?;
        let record = catalog.find_run(name)?.1.clone();
        let ending = record.ending.as_ref().ok_or_else(|| not_undoable(&record))?;
        let survey = Survey::new(self, store.lookup(), catalog, &[&record])?;
        let before = survey.load(store.lookup(), &record.manifest)?;
        let mut set = ChangeSet::new(&before, &survey.load(store.lookup(), &ending.manifest)?);
        if let Some(claims) = &ending.claims {
            set.choices.fill(Choice::Leave);
            for (digest, claim) in claims.iter().zip([Choice::Take, Choice::Contest]) {
                let covers = set.covers_in(&load_selection(store.lookup(), digest)?);
                let claimed = set.choices.iter_mut().zip(covers);
                claimed.filter(|(_, it)| *it == Some(Cover::Entry)).for_each(|(it, _)| *it = claim);
            }
        }
        paths.narrow(&mut set)?;

        let manifest = survey.scan(&Selection::all(), None)?;
        let (live, mut set) = (survey.snapshot(&manifest)?, set.reversed());
        let source = StoredFiles(store.lookup());
        let applied = record.selection.as_ref().filter(|_| record.purpose == Purpose::Run);
        let applied = applied.map(|digest| load_selection(store.lookup(), digest)).transpose()?;
        let git_conflicts =
            git::protect_later_work(self, &mut set, &live, (ending, applied.as_ref()), &source);
        let mut plan = ApplyPlan::new(&set, &live);
        let count = plan.changes.diff().len();
        if Times::for_whole(&live) == Times::Recorded && before.diff(&live).len() == count {
            plan.times = Times::Recorded;
        }
        let mut saved = None;
        if let Some(store) = store.writer().filter(|_| count > 0) {
            // The first scan only hashed the files. This one stores those that are about to change.
            let stored = survey.snapshot(&survey.scan(&plan.selection, Some(store))?)?;
            let mut meanwhile = ChangeSet::new(&stored, &live);
            meanwhile.narrow(&plan.selection);
            if let Some(change) = meanwhile.diff().iter().next() {
                let cause =
                    Cause::new(ErrorKind::ResourceBusy, "something is changing it; try again");
                return Err(TreeFailure { path: change.path(), cause }.into());
            }
            saved = Some(save(store, &survey, Purpose::Undo, &manifest, Some(&plan.selection))?);
        }
        let shared_refs = ending.shared_refs.iter().filter(|_| paths.is_everything());
        let shared_refs = git::still_moved(shared_refs);
        let is_attributed = ending.claims.is_some();
        Ok(Prepared { name: record.name, plan, saved, git_conflicts, shared_refs, is_attributed })
    }
}

pub(super) fn save(
    store: &mut Writer<'_>,
    survey: &Survey<'_>,
    purpose: Purpose,
    manifest: &Manifest,
    held: Option<&Selection>,
) -> Result<Checkpoint, TreeFailure> {
    let name = survey.catalog.reserve(store, purpose, None)?;
    Ok(Checkpoint::of(&survey.record(store, name, purpose, manifest, held)?))
}

fn not_undoable(record: &CheckpointRecord) -> TreeFailure {
    let why = match record.purpose {
        Purpose::Run | Purpose::Undo => {
            "it is still running or was killed, so what it changed is unknown; restore it instead"
        }
        Purpose::User | Purpose::Restore => "it is a checkpoint and not a run; restore it instead",
    };
    about(&record.name, Cause::new(ErrorKind::InvalidInput, why))
}

/// Verifies the stored contents of each file that the plan will write and, if the plan has been
/// saved, of each file that it will replace. Objects are shared between checkpoints, so even a file
/// that was just saved may rely on an old, damaged object.
fn verify(store: &dyn Lookup, plan: &ApplyPlan) -> Result<(), TreeFailure> {
    let set = &plan.changes;
    for (index, cover) in set.covers_in(&plan.selection).into_iter().enumerate() {
        let files = [0, 1].map(|side| set.sides[side].file(set.nodes[index].inos[side]));
        // `files[0]` is the version that the run left. If git has rewritten the file since, the
        // newer contents were saved instead, and the store may not have this version.
        let is_stored = |file| io::Result::Ok(plan.is_saved && store.has(&blob_of(file)?.digest)?);
        let read = || {
            let replaced = files[0].filter(|&file| is_stored(file).unwrap_or(true));
            let mut files = replaced.into_iter().chain(files[1]);
            files.try_for_each(|file| blob_of(file)?.stream(store, |_, _| Ok(())))
        };
        if cover == Some(Cover::Entry) {
            read().map_err(|error| TreeFailure { path: set.path(index), cause: error.into() })?;
        }
    }
    Ok(())
}
