//! Changing permissions and times.

use std::path::Path;

use super::Sandbox;
use crate::vfs::Attribute;
use crate::{FileTimes, Operation, Permissions, Result};

impl Sandbox {
    /// Sets the permissions of what `path` leads to, as [`std::fs::set_permissions`] does, except
    /// that setuid and setgid are dropped from anything but a directory. On Linux it needs `/proc`.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::set_permissions`].
    pub fn set_permissions(
        &self,
        path: impl AsRef<Path>,
        permissions: impl Into<Permissions>,
    ) -> Result<()> {
        let (path, attribute) = (path.as_ref(), Attribute::Permissions(permissions.into()));
        self.run(Operation::SetPermissions, path, |cx| cx.set_attr(cx.at(path), attribute))
    }

    /// Sets the times of what `path` leads to, without opening it.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::File::set_times`].
    pub fn set_times(&self, path: impl AsRef<Path>, times: FileTimes) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::SetTimes, path, |cx| cx.set_attr(cx.at(path), Attribute::Times(times)))
    }
}
