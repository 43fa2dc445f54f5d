//! A sandbox in a directory that goes away with it.

use std::sync::Arc;

use cap_tempfile::TempDir;

use super::Sandbox;
use super::remove_tree::{Locked, empty_tree};
use crate::backend::DirRef;
use crate::error::Attempt;
use crate::resolve::Place;
use crate::{Error, Operation, Permissions, Result, ambient};

impl Sandbox {
    /// Makes a private, empty directory in the system's temporary folder. It is removed, with all
    /// that it holds, when the last handle that came from this one is dropped.
    pub fn temp() -> Result<Self> {
        let make = || -> Attempt<Self> {
            let (dir, path) = ambient::temp_root()?;
            let sandbox = Self::on_host(dir.try_clone()?, path);
            let owner =
                Arc::new(TempRoot { contents: sandbox.view().root.dir.clone(), dir: Some(dir) });
            make_private(&owner.contents)?;
            Ok(sandbox.with(|inner| Arc::make_mut(&mut inner.view.root).owner = Some(owner)))
        };
        make().map_err(|cause| Error::new(Operation::New, &std::env::temp_dir(), cause))
    }
}

fn make_private(dir: &DirRef) -> std::io::Result<()> {
    let private = Permissions::from_mode(0o700);
    match dir.open_file(b".", crate::backend::Open::READ) {
        Ok(opened) if cfg!(unix) => opened.set_permissions(private),
        _ => dir.pin(b".")?.set_permissions(private),
    }
}

struct TempRoot {
    contents: DirRef,
    dir: Option<TempDir>,
}

impl Drop for TempRoot {
    /// cap-tempfile's own removal recurses, stops at a locked directory and deletes inside mounts.
    /// It gets to remove only a directory that is empty already.
    fn drop(&mut self) {
        let _ = make_private(&self.contents);
        let sandbox = Sandbox::on_backend(self.contents.clone());
        let view = sandbox.view();
        if let Err(cause) = empty_tree(view, &Place::root_of(&view.root), Locked::Unlock) {
            tracing::warn!(target: "beneath", %cause, "a temporary root was left behind");
            drop(self.dir.take().map(TempDir::into_dir));
        }
    }
}
