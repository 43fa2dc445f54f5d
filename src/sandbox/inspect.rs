//! Questions about a path.

use std::path::{Path, PathBuf};

use super::{Intent, Sandbox};
use crate::error::OsError;
use crate::vfs::path;
use crate::vfs::resolve::{Last, Reach};
use crate::{Access, FileType, Metadata, Operation, Result};

impl Sandbox {
    /// The metadata of what `path` leads to, as [`std::fs::metadata`].
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let path = path.as_ref();
        self.perform(Operation::Metadata, Intent::Look, path, |call| {
            call.resolve(
                path,
                Last::Follow,
                Reach::Path,
                #[inline(always)]
                |at| at.examine_target(Access::Inspect),
            )
        })
    }

    /// The metadata of `path` itself, even a link that points outside, as
    /// [`std::fs::symlink_metadata`].
    pub fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let path = path.as_ref();
        self.perform(Operation::SymlinkMetadata, Intent::Look, path, |call| {
            call.resolve(path, Last::Keep, Reach::Path, |place| place.examine(Access::Inspect))
        })
    }

    /// Whether `path` leads to something, as [`std::fs::exists`]. An escape or a denied path is an
    /// error, never `false`.
    pub fn try_exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        let path = path.as_ref();
        self.perform(Operation::TryExists, Intent::Look, path, |call| {
            match call
                .resolve(path, Last::Follow, Reach::Path, |at| at.examine_target(Access::Inspect))
            {
                Err(cause) if cause.is(OsError::NoEntry) => Ok(false),
                found => found.map(|_| true),
            }
        })
    }

    /// The text of a symlink, wherever it points, as [`std::fs::read_link`].
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        self.perform(Operation::ReadLink, Intent::Look, path, |call| {
            call.resolve(path, Last::Keep, Reach::Name, |place| {
                place.judge(Access::Read, FileType::Symlink)?;
                Ok(place.dir.read_link(&place.name)?)
            })
        })
    }

    /// The absolute, link-free location of `path`, which need not exist yet. Fails if it is outside
    /// the root or denied. Unlike every other method, it takes `missing/..` to cancel out.
    ///
    /// **The answer is true only of this moment.** The sandbox's methods accept it and check it
    /// again. Handing it to `std::fs` brings back the race that they close: a directory on the way
    /// can be swapped for a link in between.
    ///
    /// ```
    /// let ws = beneath::Sandbox::temp()?;
    /// ws.symlink("real", "link")?;
    /// assert_eq!(ws.validate_path("link/new.txt")?, ws.root().join("real/new.txt"));
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn validate_path(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.validate(path.as_ref(), Access::Inspect)
    }

    /// [`validate_path`](Self::validate_path), which also fails if this handle may not change what
    /// is there: it is protected, or read-only. Quotas and file permissions are not considered.
    pub fn validate_write(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.validate(path.as_ref(), Access::Write)
    }

    #[inline]
    fn validate(&self, path: &Path, access: Access) -> Result<PathBuf> {
        self.perform(Operation::ValidatePath, Intent::Look, path, |call| {
            call.view.locate(path, |site| {
                site.judge(access, FileType::File)?;
                Ok(path::from_location(site.location()))
            })
        })
    }
}
