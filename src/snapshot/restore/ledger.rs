//! Telling the sinks and the caller what a restore did, and what it left.

use std::io;
use std::path::PathBuf;

use crate::audit::Record;
use crate::error::Cause;
use crate::sandbox::trace_refusal;
use crate::snapshot::scope::{self, Failure};
use crate::vfs::path;
use crate::vfs::resolve::Site;
use crate::{Error, ErrorKind, Operation, Sandbox};

pub(super) struct Ledger<'a> {
    sandbox: &'a Sandbox,
    pub(super) skipped: Vec<PathBuf>,
}

impl<'a> Ledger<'a> {
    pub(super) fn new(sandbox: &'a Sandbox) -> Self {
        Self { sandbox, skipped: Vec::new() }
    }

    pub(super) fn changed(&self, site: &Site<'_>) -> Result<(), Cause> {
        if !self.sandbox.is_audited() {
            return Ok(());
        }
        let location = site.location();
        let inside = path::strip_prefix(&location, &self.sandbox.view().root.location);
        let path = path::to_os(inside.filter(|rest| !rest.is_empty()).unwrap_or(b"."));
        let record = Record::new(Operation::Restore, &path, None);
        self.sandbox.record(&record.landed(None, &[Some(path::from_location(location))]))
    }

    /// Notes an entry that must stay as it is, and passes on any other failure.
    pub(super) fn excuse(&mut self, failure: Failure) -> Result<(), Failure> {
        let cannot_be =
            |kind| matches!(kind, ErrorKind::DirectoryNotEmpty | ErrorKind::SpecialFile);
        if !scope::is_out_of_reach(&failure.cause) && !cannot_be(failure.cause.kind()) {
            return Err(failure);
        }
        let Failure { path, cause } = failure;
        let error = Error::new(Operation::Restore, &path, cause);
        if error.is_refusal() {
            trace_refusal(&error);
        }
        if let Err(cause) =
            self.sandbox.record(&Record::new(Operation::Restore, &path, Some(&error)))
        {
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
