//! Reading, writing and copying whole files.

use std::path::Path;

use super::Sandbox;
use crate::error::Cause;
use crate::{ErrorKind, Operation, Result};

impl Sandbox {
    /// Reads a whole file, as [`std::fs::read`] does.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::read`]. A file past the
    /// [read limit](Self::with_read_limit), 1 GiB by default, gives [`ErrorKind::FileTooLarge`] before
    /// anything is allocated.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = path.as_ref();
        self.run(Operation::Read, path, |cx| {
            cx.open_reader(cx.at(path))?.read_to_end(self.read_limit)
        })
    }

    /// Reads a whole file as UTF-8, as [`std::fs::read_to_string`] does, up to the read limit.
    ///
    /// # Errors
    /// Those of [`read`](Self::read), and [`ErrorKind::InvalidData`] if the file is not UTF-8.
    pub fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        let path = path.as_ref();
        self.run(Operation::Read, path, |cx| {
            let bytes = cx.open_reader(cx.at(path))?.read_to_end(self.read_limit)?;
            let not_text = |_| Cause::new(ErrorKind::InvalidData, "the file is not valid UTF-8");
            String::from_utf8(bytes).map_err(not_text)
        })
    }

    /// Makes or replaces a file's contents, as [`std::fs::write`] does. If a quota refuses it, the
    /// old contents stay. A crash or a full disk may leave a part: see
    /// [`write_atomic`](Self::write_atomic).
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::write`].
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::Write, path, |cx| cx.write(cx.at(path), contents.as_ref()))
    }

    /// Makes or replaces a file in one step: a reader, or a restart after a crash, finds the old
    /// contents or the new. The file is synced before this returns, and so is its directory, unless
    /// that may not be opened or its filesystem syncs none.
    ///
    /// A symlink is followed and stays a link. The old file's permissions are kept, without setuid
    /// and setgid, and its owner and group as far as this process may set them. Its other hard links
    /// keep the old contents, and of its extended attributes only a Linux ACL is carried over. As
    /// with a rename, it is the directory that must be writable.
    ///
    /// # Errors
    /// Those of [`write`](Self::write) and of [`rename`](Self::rename).
    ///
    /// A failure leaves the old contents and nothing else, unless it is the directory's sync that
    /// fails: then the new contents are in place, but may not outlast a crash. On Linux the new file
    /// has no name until it is complete, so a crash can leave a `.beneath-*.tmp` only between the
    /// link and the rename.
    pub fn write_atomic(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::WriteAtomic, path, |cx| cx.write_atomic(cx.at(path), contents.as_ref()))
    }

    /// Copies a file's contents and permissions, as [`std::fs::copy`] does, and gives the number of
    /// bytes. Setuid and setgid are not copied.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::copy`]. A copy onto the same file gives
    /// [`ErrorKind::InvalidInput`] and changes nothing.
    pub fn copy(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<u64> {
        let (from, to) = (from.as_ref(), to.as_ref());
        self.run_between(Operation::Copy, from, to, |cx| cx.copy(cx.at(from), cx.at(to)))
    }
}
