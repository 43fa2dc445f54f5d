//! Telling the sinks and the caller what a restore did, and what it left.

use std::io;
use std::path::PathBuf;

use crate::error::Cause;
use crate::snapshot::scope;
use crate::vfs::{Context, Failure, RealPath};
use crate::{Error, ErrorKind, Operation};

pub(super) struct Report<'a> {
    cx: &'a Context<'a>,
    pub(super) skipped: Vec<PathBuf>,
}

impl<'a> Report<'a> {
    pub(super) fn new(cx: &'a Context<'a>) -> Self {
        Self { cx, skipped: Vec::new() }
    }

    pub(super) fn changed(&self, path: &RealPath<'_>) -> Result<(), Cause> {
        self.cx.record_change(Operation::Restore, path)
    }

    /// Notes an entry that must stay as it is, and passes on any other failure.
    pub(super) fn skip_or_fail(&mut self, failure: Failure) -> Result<(), Failure> {
        let cannot_be =
            |kind| matches!(kind, ErrorKind::DirectoryNotEmpty | ErrorKind::SpecialFile);
        if !scope::is_outside_authority(&failure.cause) && !cannot_be(failure.cause.kind()) {
            return Err(failure);
        }
        let Failure { path, cause } = failure;
        if let Err(cause) = self.cx.record_skip(&Error::new(Operation::Restore, &path, cause)) {
            return Err(Failure { path, cause });
        }
        if self.skipped.last() != Some(&path) {
            self.skipped.push(path);
        }
        Ok(())
    }
}

/// For a name that is taken by something that has to stay.
pub(super) fn occupied() -> Cause {
    io::Error::new(io::ErrorKind::DirectoryNotEmpty, "something there has to stay").into()
}
