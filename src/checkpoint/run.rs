//! A checkpoint around a command, with a record of which changes were the command's.

use std::fmt;
use std::sync::Arc;

use super::format::{CheckpointRecord, Ending, MovedRef, Purpose};
use super::git::{self, SharedRef, SharedRefs};
use super::operations::{Survey, save_selection, write_with_reserve};
use super::source::StoredFiles;
use super::store::Writer;
use super::{Checkpoint, Checkpoints, EarlyEnd, review};
use crate::journal::{Journal, Watcher};
use crate::snapshot::{ChangeSet, Choice, Cover, Diff, Difference, Selection};
use crate::{Operation, Result, Sandbox};

/// A run that can be undone, from [`Checkpoints::start_run`].
///
/// Every change made through [`sandbox`](Self::sandbox), by a command or by a library call, belongs
/// to the run. [`Checkpoints::undo`] reverts those changes, and keeps the changes that others made
/// during the run or after it.
///
/// ```
/// use beneath::Sandbox;
/// use beneath::checkpoint::Checkpoints;
///
/// let (ws, store) = (Sandbox::temp()?, Sandbox::temp()?);
/// let checkpoints = Checkpoints::open(&ws, store.root())?;
/// let run = checkpoints.start_run()?;
/// run.sandbox().write("theirs", "")?;
/// ws.write("mine", "")?;
/// assert_eq!(run.finish()?.changes().len(), 1);
///
/// assert!(checkpoints.undo(None, &[])?.is_complete());
/// assert!(ws.try_exists("mine")? && !ws.try_exists("theirs")?);
/// # Ok::<(), beneath::Error>(())
/// ```
pub struct Run {
    checkpoints: Checkpoints,
    checkpoint: Checkpoint,
    sandbox: Sandbox,
    journal: Arc<Journal>,
    watcher: Watcher,
    shared_refs: Option<SharedRefs>,
}

/// The result of [`Run::finish`].
#[derive(Clone, Debug)]
pub struct RunReport {
    changes: Diff,
    other_changes: Diff,
    is_attributed: bool,
    unwatched: usize,
    shared_refs: Vec<SharedRef>,
}

impl RunReport {
    /// What the run changed.
    pub fn changes(&self) -> &Diff {
        &self.changes
    }

    /// What other programs changed during the run. An undo keeps these changes.
    pub fn other_changes(&self) -> &Diff {
        &self.other_changes
    }

    /// Whether the run's changes could be distinguished from those of other programs. That requires
    /// a broker that sees every change of each command. If `false`, [`changes`](Self::changes) has
    /// everything that changed during the run.
    pub fn is_attributed(&self) -> bool {
        self.is_attributed
    }

    /// How many of the run's files could not be watched for other writers, because inotify was at one
    /// of its limits. An undo treats them as conflicts.
    pub fn unwatched(&self) -> usize {
        self.unwatched
    }

    /// In a linked worktree, the refs that the run moved. They lie outside the root.
    pub fn shared_refs(&self) -> &[SharedRef] {
        &self.shared_refs
    }
}

impl Checkpoints {
    /// Takes an automatic checkpoint, and starts to note what is changed through [`Run::sandbox`].
    ///
    /// # Errors
    /// Those of [`create`](Self::create).
    pub fn start_run(&self) -> Result<Run> {
        let (checkpoint, manifest) =
            self.run(Operation::Checkpoint, || self.create_for(Purpose::Run, None))?;
        let watcher = Watcher::start(self.sandbox.root(), manifest.dirs());
        let journal = Arc::new(Journal::new(self.sandbox.root(), &watcher));
        Ok(Run {
            checkpoints: self.clone(),
            checkpoint,
            sandbox: self
                .sandbox
                .with_vfs(self.sandbox.vfs().with_sinks(&crate::audit::Sinks::typed(&journal))),
            journal,
            watcher,
            shared_refs: SharedRefs::of_worktree(self),
        })
    }

    /// Scans the tree, and stores the result as the `Ending` of the checkpoint `name`. `claim`
    /// marks the changes that an undo of that checkpoint should revert, and returns `false` if it
    /// cannot tell which they are.
    pub(super) fn record_ending(
        &self,
        store: &mut Writer<'_>,
        name: &str,
        shared_refs: Vec<MovedRef>,
        claim: impl FnOnce(&mut ChangeSet) -> bool,
    ) -> Result<ChangeSet, EarlyEnd> {
        let catalog = self.catalog(store.lookup())?;
        let (number, record) = catalog.find(Some(name))?.clone();
        let survey = Survey::new(self, store.lookup(), catalog, &[&record])?;
        let after = survey.scan(&Selection::all(), None)?;
        let before = survey.load(store.lookup(), &record.manifest)?;
        let mut set = ChangeSet::new(&before, &survey.snapshot(&after)?);
        let is_attributed = claim(&mut set);
        let mut save = |choice| {
            let has = |index: usize| {
                set.choices[index] == choice && set.nodes[index].difference != Difference::None
            };
            save_selection(store, &set.select(|index| has(index).then_some(Cover::Entry)))
        };
        let claims =
            if is_attributed { Some([save(Choice::Take)?, save(Choice::Contest)?]) } else { None };
        let staged = git::staged_now(self, &set);
        let ending = Some(Ending { manifest: after.save(store)?, claims, staged, shared_refs });
        store.add(number, &CheckpointRecord { ending, ..record })?;
        Ok(set)
    }
}

impl Run {
    /// The checkpoint from before the run. Its name is the run's.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The sandbox to start the run's commands from.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// Records how the run has left the tree. Call it once its commands have ended. A run that is
    /// dropped instead cannot be undone, though its checkpoint can still be restored.
    ///
    /// # Errors
    /// The [store's](Checkpoints#errors), and `NotFound` if the checkpoint has been removed.
    pub fn finish(self) -> Result<RunReport> {
        let Self { checkpoints, checkpoint, journal, watcher, shared_refs, .. } = self;
        let (observed, is_attributed) = (watcher.stop(), journal.is_complete());
        let moved = shared_refs.map(|refs| refs.moved_by(&journal)).unwrap_or_default();
        let unwatched = std::cell::Cell::new(0);
        let claim = |set: &mut ChangeSet| {
            if is_attributed {
                unwatched.set(journal.claim(set, &observed));
            }
            is_attributed
        };
        checkpoints.run(Operation::Checkpoint, || {
            write_with_reserve(&checkpoints.lock()?, |store| {
                let mut set =
                    checkpoints.record_ending(store, checkpoint.name(), moved.clone(), claim)?;
                let mut diffs = [(); 2].map(|()| {
                    let diff = set.diff();
                    for choice in &mut set.choices {
                        *choice =
                            if *choice == Choice::Leave { Choice::Take } else { Choice::Leave };
                    }
                    diff
                });
                for diff in &mut diffs {
                    review::group(diff, &set, 0, &StoredFiles(store.lookup()));
                }
                let [changes, other_changes] = diffs;
                let shared_refs = moved.iter().cloned().map(SharedRef).collect();
                let unwatched = unwatched.get();
                Ok(RunReport { changes, other_changes, is_attributed, unwatched, shared_refs })
            })
        })
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("checkpoint", &self.checkpoint).finish_non_exhaustive()
    }
}
