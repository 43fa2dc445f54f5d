//! How much of a tree a handle may record or put back, and how a failure in it is reported.

use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Cause, OsError};
use crate::sandbox::Intent;
use crate::vfs::backend::DirRef;
use crate::vfs::backend::memory::MemoryDir;
use crate::vfs::path;
use crate::vfs::resolve::{Descent, Ending, Place, Site};
use crate::{Access, ErrorKind, FileType, Metadata, Operation, Result, Sandbox};

/// A cause, with the entry that it arose at.
pub(super) struct Failure {
    pub(super) path: PathBuf,
    pub(super) cause: Cause,
}

impl Failure {
    /// At `name` in the descent's current directory. If that lies too deep for a path, at the last
    /// directory above it that does not, so that a list of failures grows no faster than the tree.
    pub(super) fn at(descent: &Descent, name: &[u8], cause: impl Into<Cause>) -> Self {
        let path = match descent.path() {
            b"" => name.to_vec(),
            dir if dir.len() > path::MAX_LEN => path::split_last(&dir[..=path::MAX_LEN]).0.to_vec(),
            dir => path::join(dir, name),
        };
        Self { path: path::to_os(&path).into_owned(), cause: cause.into() }
    }
}

impl<C: Into<Cause>> From<C> for Failure {
    fn from(cause: C) -> Self {
        Self { path: ".".into(), cause: cause.into() }
    }
}

impl Sandbox {
    /// Runs `work` in the turn that `intent` calls for, and reports a failure at its own entry.
    pub(super) fn perform_on_tree<T>(
        &self,
        operation: Operation,
        intent: Intent,
        work: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<T> {
        let outcome = {
            let _turn = self.take_turn(intent);
            work()
        };
        match outcome {
            Ok(value) => self.perform(operation, intent, Path::new("."), |_| Ok(value)),
            Err(Failure { path, cause }) => self.perform(operation, intent, &path, |_| Err(cause)),
        }
    }

    /// The root, if it is in memory and the handle could reach all that is beneath it anyway, by
    /// changing permissions if need be.
    pub(super) fn unrestricted_memory(&self) -> Option<&MemoryDir> {
        let (view, rights) = (self.view(), &self.view().root.rights);
        let narrowed = rights.read_only || rights.no_hard_link_writes || rights.has_rules();
        MemoryDir::of(&*view.root.dir).filter(|_| !narrowed && view.others.is_empty())
    }
}

/// Whether an entry lies outside the handle's authority, so that the rest can go on without it.
pub(super) fn is_out_of_reach(cause: &Cause) -> bool {
    use ErrorKind::{CrossesDevices, HardLinkRefused, PolicyDenied, ReadOnly};
    cause.is_refusal()
        && matches!(cause.kind(), CrossesDevices | HardLinkRefused | PolicyDenied | ReadOnly)
}

/// Recording an entry, or comparing it with a record, reveals both its metadata and its contents.
pub(super) fn judge_reading(site: &Site<'_>, file_type: FileType) -> Result<(), Cause> {
    site.judge(Access::Inspect, file_type)?;
    site.judge(Access::Read, file_type)
}

/// `None` for an entry that is not there.
pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if OsError::NoEntry.is(&error) => Ok(None),
        result => result.map(Some),
    }
}

/// Examines what is expected to be a directory. It counts as mounted if the sandbox has mounted it
/// too, and on any system.
pub(super) fn examine_dir(place: &Place<'_>) -> io::Result<Metadata> {
    match DirRef::clone(&place.dir).fenced().metadata(&place.name) {
        // If the handle has a fence of its own, this fails again.
        Err(error) if OsError::CrossDevice.is(&error) => {
            Ok(Metadata { is_mounted: true, ..place.dir.metadata(&place.name)? })
        }
        found => Ok(Metadata { is_mounted: place.ending == Ending::Mount, ..found? }),
    }
}

pub(super) fn changed_meanwhile() -> Cause {
    io::Error::new(io::ErrorKind::ResourceBusy, "it was replaced while it was in use").into()
}
