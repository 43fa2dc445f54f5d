//! Changing permissions, times and owners.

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

    /// [`set_times`](Self::set_times) that follows no link at the end of `path`, and so sets a
    /// link's own times.
    ///
    /// # Errors
    /// Those of `set_times`.
    pub fn set_symlink_times(&self, path: impl AsRef<Path>, times: FileTimes) -> Result<()> {
        let (path, attribute) = (path.as_ref(), Attribute::Times(times));
        self.run(Operation::SetSymlinkTimes, path, |cx| cx.set_link_attr(cx.at(path), attribute))
    }

    /// Sets the owner and the group of what `path` leads to, as `std::os::unix::fs::chown` does.
    /// `None` leaves one as it is. In memory, all belongs to user and group 1000, and stays so.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and `PermissionDenied` if this process may not give the
    /// file away. `Unsupported` on Windows.
    pub fn chown(&self, path: impl AsRef<Path>, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        let (path, attribute) = (path.as_ref(), Attribute::Owner { uid, gid });
        self.run(Operation::Chown, path, |cx| cx.set_attr(cx.at(path), attribute))
    }

    /// [`chown`](Self::chown) that follows no link at the end of `path`.
    ///
    /// # Errors
    /// Those of `chown`.
    pub fn lchown(&self, path: impl AsRef<Path>, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        let (path, attribute) = (path.as_ref(), Attribute::Owner { uid, gid });
        self.run(Operation::Lchown, path, |cx| cx.set_link_attr(cx.at(path), attribute))
    }
}
