//! Writing a whole file: atomically, or in place where a rename cannot replace it.

use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use camino::Utf8Path;

use super::{Error, Result, Tools, Version};
use crate::{ErrorKind as SandboxErrorKind, File, Metadata, OpenOptions, Operation};

/// What [`Tools::save`] did.
#[derive(Clone, Copy, Debug)]
pub struct Saved {
    version: Version,
    in_place: bool,
}

impl Saved {
    /// The state of the file now.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether the file was overwritten in place, and so not atomically.
    pub fn is_in_place(&self) -> bool {
        self.in_place
    }
}

impl Tools {
    /// [`save`](Self::save) without a version to expect.
    ///
    /// # Errors
    ///
    /// Those of `save`.
    pub fn write(&self, path: impl AsRef<Utf8Path>, contents: impl AsRef<[u8]>) -> Result<Version> {
        Ok(self.save(path, contents, None)?.version)
    }

    /// [`save`](Self::save), if the file is still at `version`.
    ///
    /// # Errors
    ///
    /// Those of `save`.
    pub fn write_if_unchanged(
        &self,
        path: impl AsRef<Utf8Path>,
        contents: impl AsRef<[u8]>,
        version: Version,
    ) -> Result<Version> {
        Ok(self.save(path, contents, Some(version))?.version)
    }

    /// Creates or replaces a file with exactly `contents`, making missing directories. With
    /// `if_unchanged`, the file must exist and still be at that version.
    ///
    /// A file that is replaced keeps its mode. A symlink stays, and its target is replaced.
    ///
    /// The write is atomic, except for a writable file that a rename cannot replace: one in a read-only
    /// directory, another user's file in a sticky directory, or a bind mount. That is overwritten in
    /// place, unless it has other hard links, which would change too.
    ///
    /// # Errors
    ///
    /// [`Sandbox`](crate::tools::ErrorKind::Sandbox) if the path cannot be written or the file is
    /// read-only, [`Busy`](crate::tools::ErrorKind::Busy) if another process keeps it locked, and
    /// [`Changed`](crate::tools::ErrorKind::Changed) if it is at another version. An I/O error during
    /// a write in place can leave part of it done.
    pub fn save(
        &self,
        path: impl AsRef<Utf8Path>,
        contents: impl AsRef<[u8]>,
        if_unchanged: Option<Version>,
    ) -> Result<Saved> {
        let (path, contents) = (path.as_ref(), contents.as_ref());
        match if_unchanged {
            Some(version) => self.replace_version(path, contents, version),
            None => self.create_or_replace(path, contents),
        }
    }

    fn create_or_replace(&self, path: &Utf8Path, contents: &[u8]) -> Result<Saved> {
        let path = &self.locate_new(path)?;
        let _guard = self.lock_target(path);
        let _lock = self.wait_for_edits(path, self.sandbox.metadata(path).ok())?;
        let mut missing: Vec<_> =
            path.ancestors().skip(1).take_while(|p| self.is_missing(p)).collect();
        // Past `missing/..` a directory only seems to be missing, and must not be cleaned up below.
        if missing.iter().any(|directory| directory.ends_with("..")) {
            missing.clear();
        }
        let made = missing.first().map_or(Ok(()), |parent| self.guarded()?.create_dir_all(parent));
        let written = made.map_err(Error::from).and_then(|()| self.replace(path, contents));
        written.inspect_err(|_| {
            for directory in missing {
                // A refused write leaves no directories behind. One that is in use by now stays.
                let _ = self.sandbox.remove_dir(directory);
            }
        })
    }

    fn replace_version(&self, path: &Utf8Path, contents: &[u8], version: Version) -> Result<Saved> {
        let path = &self.locate(path)?;
        let _guard = self.lock_target(path);
        let mut file = self.open_locked(path)?;
        let (current, _) = Version::read(&mut file).map_err(|error| Error::reading(path, error))?;
        current.require(version, path)?;
        self.replace(path, contents)
    }

    /// The caller holds the file's locks.
    pub(super) fn replace(&self, path: &Path, contents: &[u8]) -> Result<Saved> {
        self.check_stop()?;
        let old = self.sandbox.metadata(path).ok().filter(Metadata::is_file);
        // A rename needs no permission on the file itself, so it would ignore the file's mode.
        if old.as_ref().is_some_and(|old| self.is_write_protected(path, old)) {
            // The sandbox's own refusal is the more useful error.
            self.sandbox.validate_write(path)?;
            return Err(Error::read_only_file(path));
        }
        let in_place = match self.guarded()?.write_atomic(path, contents) {
            Ok(()) => false,
            Err(error) if old.is_some() && blocks_rename(&error) => {
                self.write_in_place(path, contents, error)?;
                true
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Saved { version: Version::of(contents, || self.sandbox.metadata(path))?, in_place })
    }

    /// A mode without write bits counts even for root, since it states the owner's intent.
    fn is_write_protected(&self, path: &Path, file: &Metadata) -> bool {
        #[cfg(unix)]
        if file.uid() == rustix::process::geteuid().as_raw() {
            return file.permissions().mode() & 0o200 == 0;
        }
        // For another user's file, only the kernel can evaluate groups and ACLs.
        let is_denied = |error: crate::Error| error.kind() == SandboxErrorKind::PermissionDenied;
        file.permissions().readonly()
            || (cfg!(unix)
                && self.sandbox.validate_write(path).is_ok()
                && self.open_for_writing(path).is_err_and(is_denied))
    }

    fn open_for_writing(&self, path: &Path) -> crate::Result<File> {
        self.guarded()?.open_with(path, OpenOptions::new().write(true))
    }

    fn write_in_place(
        &self,
        path: &Path,
        contents: &[u8],
        rename_error: crate::Error,
    ) -> Result<()> {
        let advice = "The file cannot be replaced, and writing it in place would change its other \
                      hard links. Tell the user.";
        let mut file = match self.open_for_writing(path) {
            Err(error) if error.kind() == SandboxErrorKind::HardLinkRefused => {
                return Err(Error::with_advice(rename_error, advice));
            }
            file => file?,
        };
        let failed = |error| Error::of_file(Operation::Write, path, error);
        let old = file.metadata().map_err(failed)?;
        if old.nlink() > 1 {
            return Err(Error::with_advice(rename_error, advice));
        }
        overwrite(&mut file, old.len(), contents).map_err(failed)
    }
}

/// Whether the system refused the temporary file or the rename, for a reason that may not apply to
/// the file itself.
fn blocks_rename(error: &crate::Error) -> bool {
    use SandboxErrorKind::{CrossesDevices, PermissionDenied, ReadOnly, ResourceBusy};
    !error.is_refusal()
        && matches!(error.kind(), PermissionDenied | ResourceBusy | CrossesDevices | ReadOnly)
}

/// Writes the part past the old end first, so that a full disk shows before any old byte is lost.
fn overwrite(file: &mut File, old_len: u64, contents: &[u8]) -> io::Result<()> {
    let (start, growth) = contents.split_at(old_len.min(contents.len() as u64) as usize);
    file.seek(SeekFrom::Start(old_len))?;
    file.write_all(growth).inspect_err(|_| drop(file.set_len(old_len)))?;
    file.rewind()?;
    file.write_all(start)?;
    file.set_len(contents.len() as u64)?;
    file.sync_all()
}
