//! Reports changed and skipped entries to the audit sinks and the caller, and syncs the changes to
//! disk.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;

use crate::error::{Cause, OsError};
use crate::snapshot::scope;
use crate::vfs::{Bookmark, Context, Dentry, Follow, RealPath, TreeFailure};
use crate::{Error, ErrorKind, Operation};

/// Up to this many changes are synced with one `fsync` each. Beyond that `syncfs` is used, which is
/// a single call but also waits for every other program's writes to the filesystem.
const MAX_FSYNCS: usize = 64;

pub(super) struct RestoreReport<'a> {
    cx: &'a Context<'a>,
    pub(super) skipped: Vec<PathBuf>,
    /// The changed entries, if they are to be synced. An element is `None` if the entry's path is
    /// too long for a [`Bookmark`].
    unsynced: Option<Vec<Option<Bookmark>>>,
}

impl<'a> RestoreReport<'a> {
    pub(super) fn new(cx: &'a Context<'a>, syncs: bool) -> Self {
        Self { cx, skipped: Vec::new(), unsynced: syncs.then(Vec::new) }
    }

    pub(super) fn changed(&mut self, path: &RealPath<'_>) -> Result<(), Cause> {
        self.unsynced.iter_mut().for_each(|unsynced| unsynced.push(Bookmark::new(path)));
        self.cx.record_change(Operation::Restore, path)
    }

    pub(super) fn sync(&self) -> Result<(), Cause> {
        let (cx, unsynced) = (self.cx, self.unsynced.as_deref().unwrap_or_default());
        // The devices on which `syncfs` has been called.
        let mut synced = HashSet::new();
        let mut syncfs = |dir: &Dentry<'_>| {
            let id = cx.stat(dir.into(), Follow::No)?.id;
            let is_synced = synced.contains(&(id.volume, id.dev)) || cx.syncfs(dir)?;
            synced.extend(is_synced.then_some((id.volume, id.dev)));
            Ok::<_, Cause>(is_synced)
        };
        let is_shut_out =
            |cause: &Cause| cause.is_refusal() || cause.kind() == ErrorKind::PermissionDenied;
        for bookmark in unsynced {
            let result = bookmark.as_ref().map(|bookmark| {
                let entry = bookmark.reopen()?;
                let entry = entry.as_dentry();
                let is_synced = unsynced.len() > MAX_FSYNCS && syncfs(&entry.parent())?;
                if is_synced { Ok(()) } else { cx.fsync_entry(&entry) }
            });
            match result {
                // The entry's directory has been removed or replaced, and that change is synced
                // separately.
                Some(Err(Cause::ResolveAgain)) => {}
                Some(Err(cause)) if cause.is(OsError::NoEntry) || cause.is(OsError::NotDir) => {}
                Some(Err(cause)) if !is_shut_out(&cause) => return Err(cause),
                Some(Ok(())) => {}
                // The entry cannot be opened for `fsync`, so sync the root's whole filesystem
                // instead.
                Some(Err(_)) | None => match syncfs(&cx.root()) {
                    Err(cause) if !is_shut_out(&cause) => return Err(cause),
                    _ => {}
                },
            }
        }
        Ok(())
    }

    /// Records the entry as skipped if `failure` means that it cannot be changed. Returns any other
    /// failure.
    pub(super) fn skip_or_fail(&mut self, failure: TreeFailure) -> Result<(), TreeFailure> {
        use ErrorKind::{DirectoryNotEmpty, PermissionDenied, SpecialFile};
        let cannot_be =
            matches!(failure.cause.kind(), DirectoryNotEmpty | PermissionDenied | SpecialFile);
        if !scope::is_outside_authority(&failure.cause) && !cannot_be {
            return Err(failure);
        }
        let TreeFailure { path, cause } = failure;
        if let Err(cause) = self.cx.record_skip(&Error::new(Operation::Restore, &path, cause)) {
            return Err(TreeFailure { path, cause });
        }
        if self.skipped.last() != Some(&path) {
            self.skipped.push(path);
        }
        Ok(())
    }
}

/// Returns the error for a name that is taken by an entry that must not be removed.
pub(super) fn occupied() -> Cause {
    io::Error::new(io::ErrorKind::DirectoryNotEmpty, "something there has to stay").into()
}

/// Returns the error for an entry whose contents were restored, but not all of its attributes.
pub(super) fn incomplete() -> Cause {
    let why = "its owner, an extended attribute or its setuid or setgid bit could not be set";
    io::Error::new(io::ErrorKind::PermissionDenied, why).into()
}
