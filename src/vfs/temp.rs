//! A root directory that is removed with its last handle.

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
    /// Through this its mode can be set even when it may no longer be searched.
    opened: Box<dyn File>,
    /// A fork of this process gets a copy of the handle, and must leave the directory alone.
    creator: u32,
    /// Last, since Windows removes no directory that is still open.
    dir: Option<TempDir>,
}

impl TempRoot {
    fn make_private(&self) -> io::Result<()> {
        if cfg!(unix) { self.opened.set_permissions(Permissions::from_mode(0o700)) } else { Ok(()) }
    }
}

impl Drop for TempRoot {
    /// cap-tempfile's own removal recurses, stops at a locked directory and deletes inside mounts.
    /// It gets to remove only a directory that is empty already.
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
