//! Temporarily adds owner permissions to a directory that lacks them, and sets its final mode
//! afterwards.

use crate::error::Cause;
use crate::vfs::{Attribute, Context, Dentry};
use crate::{Metadata, Permissions};

const READ_AND_SEARCH: u32 = 0o500;
const WRITE: u32 = 0o200;
const SEARCH: u32 = 0o100;

/// The modes of a directory that a walk or a restore has entered: the mode that it was `found`
/// with, the mode that is `wanted` at the end, and the mode that it has `now`.
pub(super) struct DirMode {
    pub(super) found: Permissions,
    pub(super) wanted: Permissions,
    pub(super) now: Permissions,
    /// Whether an entry has been created or removed in the directory, which updates its
    /// modification time.
    pub(super) has_new_time: bool,
}

impl DirMode {
    pub(super) fn unchanged(found: Permissions) -> Self {
        Self { found, wanted: found, now: found, has_new_time: false }
    }

    /// Lets the owner list and enter the directory at `dentry`.
    pub(super) fn open(
        cx: &Context<'_>,
        dentry: &Dentry<'_>,
        found: Permissions,
        wanted: Permissions,
    ) -> Self {
        let mut mode = Self { wanted, ..Self::unchanged(found) };
        if cfg!(unix) && found.mode() & READ_AND_SEARCH != READ_AND_SEARCH {
            mode.unlock(cx, dentry);
        }
        mode
    }

    /// Makes this directory writable by its owner. Call it before creating or removing the entry at
    /// `dentry`.
    pub(super) fn allow_change_of(&mut self, cx: &Context<'_>, dentry: &Dentry<'_>) {
        self.has_new_time = true;
        if self.now.mode() & WRITE == 0 {
            self.unlock(cx, &dentry.parent());
        }
    }

    /// Adds read, write and search permission for the owner of `dir`. A failure is ignored: the
    /// operation that needs the access may still succeed, as it does for root, and otherwise
    /// reports a more useful error.
    fn unlock(&mut self, cx: &Context<'_>, dir: &Dentry<'_>) {
        let open = Permissions::from_mode(self.now.mode() | READ_AND_SEARCH | WRITE);
        if set_dir_mode(cx, dir, open).is_ok() {
            self.now = open;
        }
    }

    /// Whether the wanted mode lacks search permission for the owner, which would make the
    /// directory's entries unreachable.
    pub(super) fn blocks_search(&self) -> bool {
        self.wanted.mode() & SEARCH == 0
    }
}

pub(super) fn set_dir_mode(
    cx: &Context<'_>,
    dir: &Dentry<'_>,
    permissions: Permissions,
) -> Result<(), Cause> {
    cx.set_attr_if(dir.into(), Attribute::Permissions(permissions), Metadata::is_dir)
}
