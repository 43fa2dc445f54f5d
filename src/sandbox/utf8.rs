//! The methods that give a path, for programs that use `camino`. Its paths go in as they are.

use std::path::{Path, PathBuf};

use camino::{Utf8Path, Utf8PathBuf};

use super::{DirEntry, Sandbox};
use crate::error::Cause;
use crate::{Error, ErrorKind, Operation, Result};

fn not_utf8(operation: Operation, path: &Path) -> Error {
    Error::new(operation, path, Cause::new(ErrorKind::InvalidData, "the result is not valid UTF-8"))
}

fn convert(operation: Operation, path: &Path, result: PathBuf) -> Result<Utf8PathBuf> {
    Utf8PathBuf::from_path_buf(result).map_err(|_| not_utf8(operation, path))
}

impl Sandbox {
    /// [`root`](Self::root) as UTF-8.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if it is not.
    pub fn root_utf8(&self) -> Result<&Utf8Path> {
        Utf8Path::from_path(self.root()).ok_or_else(|| not_utf8(Operation::New, self.root()))
    }

    /// [`read_link`](Self::read_link) as UTF-8.
    ///
    /// # Errors
    /// Those of `read_link`, and [`ErrorKind::InvalidData`] if the target is not UTF-8.
    pub fn read_link_utf8(&self, path: impl AsRef<Path>) -> Result<Utf8PathBuf> {
        convert(Operation::ReadLink, path.as_ref(), self.read_link(&path)?)
    }

    /// [`validate_path`](Self::validate_path) as UTF-8.
    ///
    /// # Errors
    /// Those of `validate_path`, and [`ErrorKind::InvalidData`] if the location is not UTF-8.
    pub fn validate_path_utf8(&self, path: impl AsRef<Path>) -> Result<Utf8PathBuf> {
        convert(Operation::ValidatePath, path.as_ref(), self.validate_path(&path)?)
    }

    /// [`validate_write`](Self::validate_write) as UTF-8.
    ///
    /// # Errors
    /// Those of `validate_write`, and [`ErrorKind::InvalidData`] if the location is not UTF-8.
    pub fn validate_write_utf8(&self, path: impl AsRef<Path>) -> Result<Utf8PathBuf> {
        convert(Operation::ValidatePath, path.as_ref(), self.validate_write(&path)?)
    }
}

impl DirEntry {
    /// [`path`](Self::path) as UTF-8.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if it is not.
    pub fn path_utf8(&self) -> Result<&Utf8Path> {
        Utf8Path::from_path(self.path()).ok_or_else(|| not_utf8(Operation::ReadDir, self.path()))
    }
}
