//! What the keeper and the command's first process tell the host, through the memory they share.

use std::sync::OnceLock;

use super::raw::{self, Errno};
use crate::exec::plan::End;

/// Each field has one writer at a time, so setting it never waits and makes no system call.
#[derive(Debug, Default)]
pub(super) struct Report {
    pub(super) failure: OnceLock<Failure>,
    pub(super) end: OnceLock<End>,
    /// Set last of all. A keeper that is killed sooner may leave others running on the host's memory.
    pub(super) finished: OnceLock<()>,
}

impl Report {
    pub(super) fn fail(&self, failure: Failure) {
        let _ = self.failure.set(failure);
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub(super) stage: Stage,
    pub(super) errno: Errno,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Stage {
    /// Completes "cannot …".
    Named(&'static str),
    /// The index of a step in building the new root.
    View(usize),
    /// The index of a stream that could not be moved to a read-only mount.
    Stream(usize),
    WorkingDirectory,
    Execute,
}

impl From<&'static str> for Stage {
    fn from(name: &'static str) -> Self {
        Self::Named(name)
    }
}

pub(super) trait At<T> {
    fn at(self, stage: impl Into<Stage>) -> Result<T, Failure>;
}

impl<T> At<T> for raw::Result<T> {
    fn at(self, stage: impl Into<Stage>) -> Result<T, Failure> {
        self.map_err(|errno| Failure { stage: stage.into(), errno })
    }
}
