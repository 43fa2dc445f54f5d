//! Checkpoints, undo, branches and overlays.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use beneath::checkpoint::{self, Checkpoint, RollbackMode, default_store};
use beneath::snapshot::{Applied, Diff};
use pyo3::prelude::*;

use crate::error::{Failure, invalid, variant};
use crate::gil::blocking;
use crate::sandbox::Sandbox;

/// Each change's path and kind.
type Changes = Vec<(OsString, String)>;

/// The changes that were made, the conflicts, the skipped paths, and the checkpoint that takes them back.
type Outcome = (Changes, Vec<PathBuf>, Vec<PathBuf>, Option<String>);

fn changes(diff: &Diff) -> Changes {
    diff.iter().map(|change| (change.path().into(), variant(change.kind()))).collect()
}

fn outcome(applied: &Applied, saved: Option<&Checkpoint>) -> Outcome {
    (
        changes(applied.changes()),
        applied.conflicts().into(),
        applied.skipped().into(),
        saved.map(|it| it.name().into()),
    )
}

#[pyclass(frozen)]
pub(crate) struct Checkpoints(checkpoint::Checkpoints);

#[pymethods]
impl Checkpoints {
    #[new]
    fn new(
        py: Python<'_>,
        sandbox: &Sandbox,
        store: Option<PathBuf>,
        exclude: Vec<String>,
    ) -> PyResult<Self> {
        blocking(py, || {
            let store = store.or_else(|| default_store(sandbox.0.root()));
            let store = store
                .ok_or_else(|| invalid("there is no home directory for the store; pass `store`"))?;
            let opened = checkpoint::Checkpoints::open(&sandbox.0, store)?;
            Ok::<_, Failure>(Self(
                exclude.into_iter().fold(opened, checkpoint::Checkpoints::exclude),
            ))
        })
    }

    fn create(&self, py: Python<'_>, name: Option<&str>) -> PyResult<String> {
        Ok(blocking(py, || self.0.create(name))?.name().into())
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(blocking(py, || self.0.list())?.iter().map(|it| it.name().into()).collect())
    }

    fn remove(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        blocking(py, || self.0.remove(name))
    }

    fn diff(&self, py: Python<'_>, name: Option<&str>, paths: Vec<PathBuf>) -> PyResult<Changes> {
        Ok(changes(&blocking(py, || self.0.diff(name, &paths))?))
    }

    fn patch(&self, py: Python<'_>, name: Option<&str>, paths: Vec<PathBuf>) -> PyResult<Vec<u8>> {
        let mut patch = Vec::new();
        blocking(py, || self.0.patch(name, &paths, &mut patch)).map(|_| patch)
    }

    /// Undoes the run `name` or, if `whole`, restores that checkpoint.
    fn roll_back(
        &self,
        py: Python<'_>,
        name: Option<&str>,
        paths: Vec<PathBuf>,
        whole: bool,
        dry_run: bool,
    ) -> PyResult<Outcome> {
        let mode = if dry_run { RollbackMode::DryRun } else { RollbackMode::Save };
        let done = blocking(py, || match name.filter(|_| whole) {
            Some(name) => self.0.restore_with(name, &paths, mode),
            None => self.0.undo_with(name, &paths, mode),
        })?;
        Ok((
            changes(done.changes()),
            done.conflicts().into(),
            done.skipped().into(),
            done.saved().map(|it| it.name().into()),
        ))
    }

    /// Returns the run, and the handle through which its changes are made.
    fn start_run(&self, py: Python<'_>) -> PyResult<(Run, Sandbox)> {
        let run = blocking(py, || self.0.start_run())?;
        let sandbox = Sandbox(run.sandbox().clone());
        Ok((Run(Mutex::new(Some(run))), sandbox))
    }
}

#[pyclass(frozen)]
pub(crate) struct Run(Mutex<Option<checkpoint::Run>>);

#[pymethods]
impl Run {
    fn finish(&self, py: Python<'_>) -> PyResult<Changes> {
        let run = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        blocking(py, || {
            Ok::<_, Failure>(changes(
                run.ok_or_else(|| invalid("the run has ended"))?.finish()?.changes(),
            ))
        })
    }
}

#[pyclass(frozen)]
pub(crate) struct Branch(beneath::branch::Branch);

#[pymethods]
impl Branch {
    #[new]
    fn new(py: Python<'_>, base: &Sandbox, name: &str) -> PyResult<Self> {
        blocking(py, || beneath::branch::Branch::open(&base.0, name)).map(Self)
    }

    #[staticmethod]
    fn names(py: Python<'_>, base: &Sandbox) -> PyResult<Vec<String>> {
        blocking(py, || beneath::branch::Branch::list(&base.0))
    }

    #[staticmethod]
    fn remove(py: Python<'_>, base: &Sandbox, name: &str) -> PyResult<()> {
        blocking(py, || beneath::branch::Branch::remove(&base.0, name))
    }

    fn sandbox(&self) -> Sandbox {
        Sandbox(self.0.sandbox().clone())
    }

    fn diff(&self, py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Changes> {
        Ok(changes(&blocking(py, || self.0.diff(&paths))?))
    }

    fn patch(&self, py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Vec<u8>> {
        let mut patch = Vec::new();
        blocking(py, || self.0.patch(&paths, &mut patch)).map(|_| patch)
    }

    fn apply(
        &self,
        py: Python<'_>,
        checkpoints: &Checkpoints,
        paths: Vec<PathBuf>,
    ) -> PyResult<Outcome> {
        let applied = blocking(py, || self.0.apply(&checkpoints.0, &paths))?;
        Ok(outcome(applied.result(), applied.saved()))
    }
}

/// Returns the overlay's changes, and the same as a patch.
#[pyfunction]
pub(crate) fn overlay_changes(
    py: Python<'_>,
    base: &Sandbox,
    overlay: &Sandbox,
) -> PyResult<(Changes, Vec<u8>)> {
    blocking(py, || {
        let (set, mut patch) = (base.0.changes_in(&overlay.0)?, Vec::new());
        set.patch(&mut patch)?;
        Ok::<_, Failure>((changes(&set.diff()), patch))
    })
}

#[pyfunction]
pub(crate) fn apply_overlay(
    py: Python<'_>,
    base: &Sandbox,
    overlay: &Sandbox,
    paths: Vec<PathBuf>,
) -> PyResult<Outcome> {
    Ok(outcome(&blocking(py, || base.0.apply(&overlay.0, &paths))?, None))
}
