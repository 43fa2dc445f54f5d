//! Making directories with a mode.

use std::path::Path;

use super::Sandbox;
use crate::{Operation, Permissions, Result};

/// How to make a directory, as [`std::fs::DirBuilder`], for [`Sandbox::create_dir_with`].
///
/// ```
/// let ws = beneath::Sandbox::memory();
/// ws.create_dir_with("keys/old", beneath::DirBuilder::new().recursive(true).mode(0o700))?;
/// assert_eq!(ws.metadata("keys")?.permissions().mode(), 0o700);
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct DirBuilder {
    recursive: bool,
    mode: Option<u32>,
}

impl DirBuilder {
    /// Not recursive, and with the default mode.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes missing parents too, with the same mode, and accepts a directory that exists.
    pub fn recursive(&mut self, recursive: bool) -> &mut Self {
        self.recursive = recursive;
        self
    }

    /// The mode before the umask; by default `0o777`. Windows ignores it.
    pub fn mode(&mut self, mode: u32) -> &mut Self {
        self.mode = Some(mode);
        self
    }
}

impl Sandbox {
    /// Makes a directory as [`std::fs::DirBuilder::create`] does. It has its mode from the start.
    ///
    /// # Errors
    /// Those of [`create_dir`](Self::create_dir), or if it is recursive, those of
    /// [`create_dir_all`](Self::create_dir_all).
    pub fn create_dir_with(&self, path: impl AsRef<Path>, builder: &DirBuilder) -> Result<()> {
        let path = path.as_ref();
        let permissions = builder.mode.map_or(Permissions::DIR, Permissions::from_mode);
        if builder.recursive {
            self.run(Operation::CreateDirAll, path, |cx| cx.mkdir_all_with(path, permissions))
        } else {
            self.run(Operation::CreateDir, path, |cx| cx.mkdir_with(cx.at(path), permissions))
        }
    }
}
