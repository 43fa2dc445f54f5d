//! An open file.

use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::SystemTime;

use crate::vfs::{self, Attribute};
use crate::{FileTimes, Metadata, Permissions};

/// An open file, as [`std::fs::File`].
///
/// It stays under the rules and quotas of the handle that opened it, which is why it does not give
/// out its descriptor. A refusal is an [`io::Error`] with an [`Error`](crate::Error) inside.
///
/// ```
/// use std::io::{Read, Write};
///
/// let ws = beneath::Sandbox::temp()?;
/// ws.create("a")?.write_all(b"hello")?;
/// let mut start = [0; 2];
/// ws.open("a")?.read_exact(&mut start)?;
/// assert_eq!(&start, b"he");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct File(pub(super) vfs::File);

impl File {
    /// The file's metadata.
    ///
    /// # Errors
    /// The operating system's, as from [`std::fs::File`].
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.0.metadata()
    }

    /// Makes the contents and metadata durable.
    ///
    /// # Errors
    /// The operating system's, as from [`std::fs::File`].
    pub fn sync_all(&self) -> io::Result<()> {
        self.0.sync_all()
    }

    /// Makes the contents durable.
    ///
    /// # Errors
    /// The operating system's, as from [`std::fs::File`].
    pub fn sync_data(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    /// Takes an exclusive advisory lock until this file is closed, as [`std::fs::File::try_lock`]
    /// does.
    ///
    /// # Errors
    /// `WouldBlock` if another holds the lock.
    pub fn try_lock(&self) -> Result<(), std::fs::TryLockError> {
        self.0.try_lock()
    }

    /// Cuts the file, or extends it with zeros. The file must be open for writing.
    ///
    /// # Errors
    /// A refusal by the handle's restrictions, or the operating system's error.
    pub fn set_len(&self, size: u64) -> io::Result<()> {
        self.0.set_len(size)
    }

    /// Sets the permissions, if the handle may change this file. Setuid and setgid are dropped.
    ///
    /// # Errors
    /// A refusal by the handle's restrictions, or the operating system's error.
    pub fn set_permissions(&self, permissions: impl Into<Permissions>) -> io::Result<()> {
        self.0.set_attr(Attribute::Permissions(permissions.into()))
    }

    /// Sets the times, if the handle may change this file.
    ///
    /// # Errors
    /// A refusal by the handle's restrictions, or the operating system's error.
    pub fn set_times(&self, times: FileTimes) -> io::Result<()> {
        self.0.set_attr(Attribute::Times(times))
    }

    /// Sets the time of last modification, if the handle may change this file.
    ///
    /// # Errors
    /// A refusal by the handle's restrictions, or the operating system's error.
    pub fn set_modified(&self, time: SystemTime) -> io::Result<()> {
        self.set_times(FileTimes::new().set_modified(time))
    }
}

impl Read for &File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for &File {
    /// A write that would pass a quota is refused whole.
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

impl Read for File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for File {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        (&*self).write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        (&*self).seek(to)
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("File").finish_non_exhaustive()
    }
}
