//! A sandbox in a directory that goes away with it.

use std::sync::Arc;

use cap_tempfile::TempDir;

use super::Sandbox;
use super::remove_tree::{Locked, empty_tree};
use crate::error::Cause;
use crate::vfs::backend::{DirRef, File, Open};
use crate::vfs::resolve::Place;
use crate::{Error, Operation, Permissions, Result, ambient};

impl Sandbox {
    /// Makes a private, empty directory in the system's temporary folder. It is removed, with all
    /// that it holds, when the last handle that came from this one is dropped.
    pub fn temp() -> Result<Self> {
        let make = || -> Result<Self, Cause> {
            let (dir, path) = ambient::temp_root()?;
            let sandbox = Self::on_host(dir.try_clone()?, path);
            let contents = sandbox.view().root.dir.clone();
            let opened = contents.open_file(b".", Open::READ)?;
            let owner =
                Arc::new(TempRoot { contents, opened, maker: std::process::id(), dir: Some(dir) });
            owner.make_private()?;
            Ok(sandbox.with(|inner| Arc::make_mut(&mut inner.view.root).owner = Some(owner)))
        };
        make().map_err(|cause| Error::new(Operation::New, &std::env::temp_dir(), cause))
    }
}

struct TempRoot {
    contents: DirRef,
    /// Through this its mode can be set even when it may no longer be searched.
    opened: Box<dyn File>,
    /// A fork of this process gets a copy of the handle, and must leave the directory alone.
    maker: u32,
    /// Last, since Windows removes no directory that is still open.
    dir: Option<TempDir>,
}

impl TempRoot {
    fn make_private(&self) -> std::io::Result<()> {
        if cfg!(unix) { self.opened.set_permissions(Permissions::from_mode(0o700)) } else { Ok(()) }
    }
}

impl Drop for TempRoot {
    /// cap-tempfile's own removal recurses, stops at a locked directory and deletes inside mounts.
    /// It gets to remove only a directory that is empty already.
    fn drop(&mut self) {
        if self.maker != std::process::id() {
            return drop(self.dir.take().map(TempDir::into_dir));
        }
        let _ = self.make_private();
        let sandbox = Sandbox::on_backend(self.contents.clone());
        let view = sandbox.view();
        if let Err(cause) = empty_tree(view, &Place::root_of(&view.root), Locked::Unlock) {
            tracing::warn!(target: "beneath", %cause, "a temporary root was left behind");
            drop(self.dir.take().map(TempDir::into_dir));
        }
    }
}
