//! Decides which entries a handle may record or restore, and builds the failures for the others.

use crate::error::{Cause, OsError};
use crate::vfs::{Listing, RealPath, TreeFailure, path};
use crate::{Access, ErrorKind, FileType};

/// Builds a failure for the entry `name` in the listing's current directory. If the directory's
/// path exceeds `path::MAX_LEN`, the failure names the deepest ancestor within that limit, so that
/// the size of a list of failures stays linear in the size of the tree.
pub(super) fn failure_at(listing: &Listing, name: &[u8], cause: impl Into<Cause>) -> TreeFailure {
    let path = match listing.path() {
        b"" => name.to_vec(),
        dir if dir.len() > path::MAX_LEN => path::split_last(&dir[..=path::MAX_LEN]).0.to_vec(),
        dir => path::join(dir, name),
    };
    TreeFailure { path: path::to_os(&path).into_owned(), cause: cause.into() }
}

/// Whether `cause` means that the handle may not access an entry, so that the walk can skip the
/// entry and continue.
pub(super) fn is_outside_authority(cause: &Cause) -> bool {
    use ErrorKind::{CrossesDevices, HardLinkRefused, PolicyDenied, ReadOnly};
    cause.is_refusal()
        && matches!(cause.kind(), CrossesDevices | HardLinkRefused | PolicyDenied | ReadOnly)
}

/// Checks that the policy allows reading both the metadata and the contents of an entry. Only such
/// an entry is recorded or compared with a snapshot.
pub(super) fn check_readable(path: &RealPath<'_>, file_type: FileType) -> Result<(), Cause> {
    path.check(Access::Inspect, file_type)?;
    path.check(Access::Read, file_type)
}

/// Converts `ENOENT` to `Ok(None)`.
pub(super) fn if_present<T>(result: Result<T, Cause>) -> Result<Option<T>, Cause> {
    match result {
        Err(cause) if cause.is(OsError::NoEntry) => Ok(None),
        result => result.map(Some),
    }
}
