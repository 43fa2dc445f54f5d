//! A temporary root directory, which is removed when its last handle is dropped.

use std::io;

use cap_tempfile::TempDir;

use super::Vfs;
use super::backend::disk::DiskDir;
use super::backend::{DirRef, File, Open};
use super::ops::{Unwritable, empty_tree};
use super::resolve::{Dentry, OpenedRoot};
use crate::error::Cause;
use crate::{Permissions, ambient};

impl Vfs {
    #[cfg(feature = "exec")]
    pub(crate) fn is_temporary(&self) -> bool {
        self.mounts.root().attachment::<TempRoot>().is_some()
    }

    pub(crate) fn temp() -> Result<Self, Cause> {
        let (dir, path) = ambient::temp_root()?;
        let contents = DiskDir::root(dir.try_clone()?);
        let opened = contents.open_file(b".", Open::READ)?;
        let creator = std::process::id();
        let temp = TempRoot { contents: contents.clone(), opened, creator, dir: Some(dir) };
        temp.make_private()?;
        let root = OpenedRoot::new(Some(path.clone()), Some(Box::new(temp)));
        Ok(Self::new(contents, root, path, None))
    }
}

struct TempRoot {
    contents: DirRef,
    /// The directory opened for reading, so that `fchmod` works even after it loses search
    /// permission.
    opened: Box<dyn File>,
    /// The ID of the process that created the directory. A forked child inherits the handle, and
    /// must not remove the directory.
    creator: u32,
    /// This field is declared last so that it is dropped last: Windows cannot remove a directory
    /// that is still open.
    dir: Option<TempDir>,
}

impl TempRoot {
    fn make_private(&self) -> io::Result<()> {
        if cfg!(unix) { self.opened.set_permissions(Permissions::from_mode(0o700)) } else { Ok(()) }
    }
}

impl Drop for TempRoot {
    /// Empties the directory, so that cap-tempfile only has to remove an empty one. cap-tempfile's
    /// own removal recurses on the stack, fails at a directory without permissions, and deletes
    /// files inside mount points.
    fn drop(&mut self) {
        if self.creator != std::process::id() {
            return drop(self.dir.take().map(TempDir::into_dir));
        }
        let _ = self.make_private();
        let mounts = Vfs::unrestricted(self.contents.clone()).mounts;
        if let Err(cause) = empty_tree(&mounts, &Dentry::root_of(mounts.root()), Unwritable::Chmod)
        {
            tracing::warn!(target: "beneath", %cause, "a temporary root was left behind");
            drop(self.dir.take().map(TempDir::into_dir));
        }
    }
}
