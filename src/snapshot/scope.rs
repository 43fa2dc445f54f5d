//! How much of a tree a handle may record or put back, and how a failure in it is reported.

use crate::error::{Cause, OsError};
use crate::vfs::{Failure, Listing, RealPath, path};
use crate::{Access, ErrorKind, FileType};

/// A failure at `name` in the listing's current directory. If that lies too deep for a path, at the
/// last directory above it that does not, so that a list of failures grows no faster than the tree.
pub(super) fn failure_at(listing: &Listing, name: &[u8], cause: impl Into<Cause>) -> Failure {
    let path = match listing.path() {
        b"" => name.to_vec(),
        dir if dir.len() > path::MAX_LEN => path::split_last(&dir[..=path::MAX_LEN]).0.to_vec(),
        dir => path::join(dir, name),
    };
    Failure { path: path::to_os(&path).into_owned(), cause: cause.into() }
}

/// Whether the handle may not touch an entry, so that the rest can go on without it.
pub(super) fn is_outside_authority(cause: &Cause) -> bool {
    use ErrorKind::{CrossesDevices, HardLinkRefused, PolicyDenied, ReadOnly};
    cause.is_refusal()
        && matches!(cause.kind(), CrossesDevices | HardLinkRefused | PolicyDenied | ReadOnly)
}

/// An entry is recorded, or compared with a record, only if all of it may be read.
pub(super) fn check_readable(path: &RealPath<'_>, file_type: FileType) -> Result<(), Cause> {
    path.check(Access::Inspect, file_type)?;
    path.check(Access::Read, file_type)
}

/// `None` for an entry that is not there.
pub(super) fn if_present<T>(result: Result<T, Cause>) -> Result<Option<T>, Cause> {
    match result {
        Err(cause) if cause.is(OsError::NoEntry) => Ok(None),
        result => result.map(Some),
    }
}
