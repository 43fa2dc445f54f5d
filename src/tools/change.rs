//! Writing, moving and deleting whole entries.

use std::path::Path;

use camino::Utf8Path;

use super::lock::Turn;
use super::{Error, ErrorKind, Result, Tools, Version};
use crate::ErrorKind as Refusal;

impl Tools {
    /// Creates or replaces a file with exactly `contents`, atomically, making missing folders.
    ///
    /// A file that is replaced keeps its mode. A symlink stays, and its target is replaced.
    pub fn write(&self, path: impl AsRef<Utf8Path>, contents: impl AsRef<[u8]>) -> Result<Version> {
        let path = &self.locate(path.as_ref())?;
        let _turn = self.turn(path);
        // Only a file that can be read can be in the middle of an edit.
        let _lock = match self.sandbox.metadata(path).map(|_| self.open_locked(path)) {
            Ok(Err(error)) if error.kind() == ErrorKind::Busy => return Err(error),
            lock => lock,
        };
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|p| self.is_missing(p)).collect();
        let made = missing.first().map_or(Ok(()), |parent| self.sandbox.create_dir_all(parent));
        let written =
            made.map_err(Error::from).and_then(|()| self.replace(path, contents.as_ref()));
        written.inspect_err(|_| {
            for folder in missing {
                // A refused write leaves no folders behind. One that is in use by now stays.
                let _ = self.sandbox.remove_dir(folder);
            }
        })
    }

    /// As [`write`](Self::write), but fails with [`ErrorKind::Changed`] unless the file is still at
    /// `version`.
    pub fn write_if_unchanged(
        &self,
        path: impl AsRef<Utf8Path>,
        contents: impl AsRef<[u8]>,
        version: Version,
    ) -> Result<Version> {
        let path = &self.locate(path.as_ref())?;
        let _turn = self.turn(path);
        let mut file = self.open_locked(path)?;
        let (current, _) = Version::read(&mut file).map_err(|error| Error::reading(path, error))?;
        current.require(version, path)?;
        self.replace(path, contents.as_ref())
    }

    /// Makes a folder and any that are missing above it. One that exists is fine.
    pub fn create_dir(&self, path: impl AsRef<Utf8Path>) -> Result<()> {
        self.go_on()?;
        Ok(self.sandbox.create_dir_all(self.locate(path.as_ref())?)?)
    }

    /// Moves a file, folder or link. It never replaces anything.
    pub fn rename(&self, from: impl AsRef<Utf8Path>, to: impl AsRef<Utf8Path>) -> Result<()> {
        let (from, typed) = (&self.locate(from.as_ref())?, to.as_ref());
        // A move onto another spelling of the same name is how a name gets normalized.
        let to = Some(self.locate(typed)?).filter(|to| to != from).unwrap_or_else(|| typed.into());
        let _turn = Turn::for_entry(from);
        self.go_on()?;
        self.sandbox.rename_noreplace(from, &to).map_err(|error| match error.kind() {
            Refusal::NotFound if !self.is_missing(from) => {
                Error::advised(error, "Create the destination's folder first.")
            }
            _ => self.explain_at(error, from),
        })
    }

    /// Deletes a file, an empty folder, or a link (not its target).
    pub fn delete(&self, path: impl AsRef<Utf8Path>) -> Result<()> {
        self.remove(path.as_ref(), |folder| self.sandbox.remove_dir(folder))
    }

    /// As [`delete`](Self::delete), but a folder goes with all that it holds.
    pub fn delete_recursively(&self, path: impl AsRef<Utf8Path>) -> Result<()> {
        self.remove(path.as_ref(), |folder| self.sandbox.remove_dir_all(folder))
    }

    fn remove(&self, path: &Utf8Path, folder: impl Fn(&Path) -> crate::Result<()>) -> Result<()> {
        let path = &self.locate(path)?;
        self.go_on()?;
        let removed = match self.sandbox.symlink_metadata(path) {
            Ok(metadata) if metadata.is_dir() => folder(path),
            _ => {
                let _turn = Turn::for_entry(path);
                self.sandbox.remove_file(path)
            }
        };
        removed.map_err(|error| self.explain(error))
    }

    pub(super) fn replace(&self, path: &Path, contents: &[u8]) -> Result<Version> {
        self.go_on()?;
        self.sandbox.write_atomic(path, contents)?;
        Ok(Version::of(contents, || self.sandbox.metadata(path))?)
    }
}
