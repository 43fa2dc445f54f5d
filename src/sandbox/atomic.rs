//! Files that have no name while they are written.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use super::{File, Sandbox};
use crate::vfs::{self, Replace};
use crate::{Operation, Result};

impl Sandbox {
    /// Starts a [`write_atomic`](Self::write_atomic) whose contents come a piece at a time. The path
    /// is resolved now, and nothing shows there until [`AtomicFile::commit`].
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::File::create`].
    pub fn create_atomic(&self, path: impl AsRef<Path>) -> Result<AtomicFile> {
        let path = path.as_ref();
        self.run(Operation::CreateAtomic, path, |cx| cx.create_atomic(cx.at(path))).map(AtomicFile)
    }

    /// [`tempfile_in`](Self::tempfile_in) the root.
    ///
    /// # Errors
    /// Those of `tempfile_in`.
    pub fn tempfile(&self) -> Result<File> {
        self.tempfile_in(".")
    }

    /// Makes a file with no name, open for reading and writing, on the filesystem of the directory
    /// `dir`. It counts towards the quotas, and is gone when it is closed.
    ///
    /// # Errors
    /// The [usual errors](Self#errors): the handle and this process must be free to change `dir`.
    pub fn tempfile_in(&self, dir: impl AsRef<Path>) -> Result<File> {
        let dir = dir.as_ref();
        self.run(Operation::Tempfile, dir, |cx| cx.tempfile(dir)).map(File)
    }
}

/// New contents for a file, from [`Sandbox::create_atomic`]. Dropping it leaves nothing.
///
/// Like a [`File`], it has no buffer, and stays under the handle's quotas. Under
/// [`max_usage`](crate::Policy::max_usage) it needs room beside the file that it replaces.
///
/// ```
/// use std::io::Write;
///
/// let ws = beneath::Sandbox::temp()?;
/// ws.write("state", "old")?;
/// let mut new = ws.create_atomic("state")?;
/// new.write_all(b"new")?;
/// assert_eq!(ws.read("state")?, b"old");
/// new.commit()?;
/// assert_eq!(ws.read("state")?, b"new");
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use = "nothing is written unless it is committed"]
pub struct AtomicFile(vfs::AtomicWrite);

impl AtomicFile {
    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Puts the file in place durably, with the guarantees of [`Sandbox::write_atomic`]. Errors and
    /// audit records call it by that name.
    ///
    /// # Errors
    /// Those of `write_atomic`. [`InvalidData`](crate::ErrorKind::InvalidData) if any write to it has
    /// failed, so that a part is never taken for the whole.
    pub fn commit(self) -> Result<()> {
        self.0.commit(Replace::Yes)
    }

    /// [`commit`](Self::commit) that never replaces a file. Of several at once, one succeeds.
    ///
    /// # Errors
    /// Those of `commit`, and [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if the name is taken.
    pub fn commit_noreplace(self) -> Result<()> {
        self.0.commit(Replace::No)
    }
}

impl Write for AtomicFile {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data)
    }

    fn write_vectored(&mut self, buffers: &[io::IoSlice<'_>]) -> io::Result<usize> {
        super::vectored::write(self, buffers)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for AtomicFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AtomicFile").field("path", &self.path()).finish_non_exhaustive()
    }
}
