//! Applying another tree's changes, as a run that `undo` can take back.

use super::format::{CheckpointRecord, Ending, Purpose};
use super::operations::{Survey, save_selection, write_with_reserve};
use super::rollback::save;
use super::scan::ScanInputs;
use super::source::StoredFiles;
use super::store::digest_of;
use super::{Checkpoint, Checkpoints, EarlyEnd, Progress, git, review};
use crate::snapshot::{
    Applied, ApplyPlan, ChangeSet, Choice, Cover, Selection, Snapshot, WalkScope,
};
use crate::vfs::TreeFailure;
use crate::{Error, Operation, Result, Sandbox};

/// Describes the selected part of a tree. Each file has its hash in place of its contents.
pub(crate) fn hash_tree(sandbox: &Sandbox, selection: &Selection) -> Result<Snapshot> {
    let scan = ScanInputs {
        known: &mut Default::default(),
        put: &mut |object| Ok(digest_of(object)),
        store_dir: None,
        progress: Progress { entries: 0, expected_entries: None, bytes: 0 },
        report: &|_| Ok(()),
    };
    let scope = WalkScope { omits_unreadable: true, ..WalkScope::new(selection) };
    let manifest = sandbox.vfs().run_on_tree(Operation::Checkpoint, |cx| scan.run(cx, &scope))?;
    let snapshot = manifest.to_snapshot(sandbox.vfs(), &Default::default());
    snapshot.map_err(|error| Error::new(Operation::Checkpoint, ".".as_ref(), error))
}

impl Checkpoints {
    /// Applies to this tree the differences from `other`, within `selection`, that `choose` marks
    /// as taken. If any of them is a conflict, nothing is changed. The changes are made through
    /// `guarded`, a handle on this tree with the guards added.
    ///
    /// The run is recorded before the first change, so it can be undone even if it is interrupted.
    pub(crate) fn merge(
        &self,
        (other, guarded): (&Sandbox, &Sandbox),
        selection: &Selection,
        choose: impl Fn(&mut ChangeSet) -> Result<(), TreeFailure>,
    ) -> Result<(Applied, ChangeSet, Option<Checkpoint>)> {
        self.run(Operation::Restore, || {
            self.sandbox.check_may_restore()?;
            let (locked, theirs) = (self.lock()?, Self { sandbox: other.clone(), ..self.clone() });
            let (plan, saved) = write_with_reserve(&locked, |store| {
                let survey = |of| {
                    Ok::<_, EarlyEnd>(
                        Survey::new(of, store.lookup(), self.catalog(store.lookup())?, &[])?
                            .omitting_unreadable(),
                    )
                };
                let (own_survey, their_survey) = (survey(self)?, survey(&theirs)?);
                let live = own_survey.scan(selection, Some(store))?;
                let wanted = their_survey.scan(selection, Some(store))?;
                let mut set =
                    ChangeSet::new(&own_survey.snapshot(&live)?, &own_survey.snapshot(&wanted)?);
                choose(&mut set)?;
                let mut plan = ApplyPlan::all_or_nothing(&set);
                if plan.changes.diff().is_empty() {
                    return Ok((plan, None));
                }
                let saved = save(store, &own_survey, Purpose::Run, &live, Some(selection))?;
                let taken = plan.changes.select(|index| {
                    (plan.changes.choices[index] == Choice::Take).then_some(Cover::Entry)
                });
                let ending = Some(Ending {
                    manifest: wanted.save(store)?,
                    claims: Some([
                        save_selection(store, &taken)?,
                        save_selection(store, &Selection::empty())?,
                    ]),
                    staged: git::staged_now(&theirs, &plan.changes),
                    shared_refs: Vec::new(),
                });
                let (number, record) =
                    self.catalog(store.lookup())?.find(Some(saved.name()))?.clone();
                store.add(number, &CheckpointRecord { ending, ..record })?;
                plan.is_saved = true;
                Ok((plan, Some(saved)))
            })?;
            locked.read(|store| {
                let (source, set) = (StoredFiles(store), plan.changes.clone());
                let mut applied = plan.run_guarded((&self.sandbox, guarded), &source)?;
                review::group(&mut applied.changes, &set, 0, &source);
                Ok::<_, EarlyEnd>((applied, set, saved))
            })
        })
    }
}
