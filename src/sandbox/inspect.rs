//! Questions about a path.

use std::path::{Path, PathBuf};

use super::Sandbox;
use crate::error::OsError;
use crate::vfs::Follow;
use crate::{Access, Metadata, Operation, Result};

impl Sandbox {
    /// The metadata of what `path` leads to, as [`std::fs::metadata`].
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::metadata`].
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let path = path.as_ref();
        self.run(Operation::Metadata, path, |cx| cx.stat(cx.at(path), Follow::Yes))
    }

    /// The metadata of `path` itself, even a link that points outside, as
    /// [`std::fs::symlink_metadata`].
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::symlink_metadata`].
    pub fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let path = path.as_ref();
        self.run(Operation::SymlinkMetadata, path, |cx| cx.stat(cx.at(path), Follow::No))
    }

    /// Whether `path` leads to something, as [`std::fs::exists`].
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::exists`]. An escape or a denied
    /// path is an error, never `false`.
    pub fn try_exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        let path = path.as_ref();
        self.run(Operation::TryExists, path, |cx| match cx.stat(cx.at(path), Follow::Yes) {
            Err(cause) if cause.is(OsError::NoEntry) => Ok(false),
            found => found.map(|_| true),
        })
    }

    /// The text of a symlink, wherever it points, as [`std::fs::read_link`].
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::read_link`].
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        self.run(Operation::ReadLink, path, |cx| cx.read_link(cx.at(path)))
    }

    /// The absolute, link-free location of `path`, which need not exist yet. Unlike every other
    /// method, it takes `missing/..` to cancel out.
    ///
    /// **The answer is true only of this moment.** The sandbox's methods accept it and check it
    /// again. Handing it to `std::fs` brings back the race that they close: a directory on the way
    /// can be swapped for a link in between.
    ///
    /// # Errors
    /// The [usual errors](Self#errors): above all, if it is outside the root or denied.
    ///
    /// # Examples
    /// ```
    /// let ws = beneath::Sandbox::temp()?;
    /// ws.symlink("real", "link")?;
    /// assert_eq!(ws.validate_path("link/new.txt")?, ws.root().join("real/new.txt"));
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn validate_path(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        self.run(Operation::ValidatePath, path, |cx| cx.locate(path, Access::Inspect))
    }

    /// [`validate_path`](Self::validate_path), which also fails if this handle may not change what
    /// is there: it is protected, or read-only. Quotas and file permissions are not considered.
    ///
    /// # Errors
    /// Those of `validate_path`, [`PolicyDenied`](crate::ErrorKind::PolicyDenied) and
    /// [`ReadOnly`](crate::ErrorKind::ReadOnly).
    pub fn validate_write(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        self.run(Operation::ValidatePath, path, |cx| cx.locate(path, Access::Write))
    }
}
