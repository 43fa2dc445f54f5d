//! Operations that query a path: `stat`, `read_link` and `locate`.

use std::path::{Path, PathBuf};

use crate::error::{Cause, OsError};
use crate::metadata::{FileId, Timestamp};
use crate::vfs::resolve::{Components, Dir, Ending, Last, Reading};
use crate::vfs::{At, Context, Dentry, path};
use crate::{Access, FileType, Metadata};

/// Whether a link at the end of a path is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Follow {
    Yes,
    No,
}

impl Follow {
    pub(super) fn last(self) -> Last {
        if self == Self::Yes { Last::Follow } else { Last::Keep }
    }
}

/// Identifies a file uniquely, even against a later file that reuses its inode number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) id: FileId,
    /// The creation time. It is set only on disk, where a freed inode number is soon reused.
    pub(crate) created: Option<Timestamp>,
}

impl Identity {
    pub(crate) fn of(found: &Metadata) -> Self {
        Self { id: found.id, created: found.created.filter(|_| found.id.volume == 0) }
    }

    pub(crate) fn in_memory(id: FileId) -> Self {
        Self { id, created: None }
    }
}

impl Context<'_> {
    #[inline(always)]
    pub(crate) fn stat(&self, at: At<'_>, follow: Follow) -> Result<Metadata, Cause> {
        self.resolve(
            at,
            follow.last(),
            Components::Many,
            #[inline(always)]
            |dentry| match follow {
                Follow::Yes => dentry.stat_target(Access::Inspect),
                Follow::No => dentry.stat(Access::Inspect),
            },
        )
    }

    /// Like [`Self::stat`], for an entry that should be a directory. The result's `is_mounted` is
    /// set on every platform, and for the sandbox's own mounts as well as the host's.
    pub(crate) fn stat_dir(&self, dentry: &Dentry<'_>) -> Result<Metadata, Cause> {
        match dentry.with_no_xdev(|dentry| dentry.stat(Access::Inspect)) {
            // The entry is one of the host's mount points. If the handle itself may not cross
            // mounts, this second `stat` fails with `EXDEV` too.
            Err(cause) if cause.is(OsError::CrossDevice) => {
                Ok(Metadata { is_mounted: true, ..dentry.stat(Access::Inspect)? })
            }
            found => Ok(Metadata { is_mounted: dentry.ending == Ending::Mount, ..found? }),
        }
    }

    /// Returns the entry's identity, even if the policy denies access to the entry, so that a
    /// restore can recognize the entry and avoid removing it. The result is useful only for
    /// comparison.
    pub(crate) fn identify(&self, dentry: &Dentry<'_>) -> Option<Identity> {
        dentry.peek().ok().as_ref().map(Identity::of)
    }

    pub(crate) fn read_link(&self, at: At<'_>) -> Result<PathBuf, Cause> {
        self.resolve(at, Last::Keep, Components::One, |dentry| {
            dentry.authorize(Reading, FileType::Symlink)?.read_link()
        })
    }

    /// Returns the real path that `path` leads to from the root, or would lead to if its missing
    /// components were created. Fails unless `access` is allowed there.
    #[inline]
    pub(crate) fn locate(&self, path: &Path, access: Access) -> Result<PathBuf, Cause> {
        self.mounts().locate(Dir::root_of(self.mounts().root()), path, |found| {
            found.check(access, FileType::File)?;
            Ok(path::from_location(found.location()))
        })
    }
}
