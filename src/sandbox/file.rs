//! An open file.

use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{Intent, Sandbox};
use crate::error::Cause;
use crate::vfs::backend::{self, Open};
use crate::vfs::policy::{Meter, Quotas};
use crate::vfs::resolve::{Place, Site};
use crate::{Access, FileTimes, Metadata, Operation, Permissions};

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
pub struct File {
    file: Box<dyn backend::File>,
    /// `None` if nothing narrows or watches the handle.
    origin: Option<Box<Origin>>,
}

/// Where and how a file was opened.
struct Origin {
    sandbox: Sandbox,
    path: PathBuf,
    site: Site<'static>,
    how: Open,
    /// The file when it was opened, if its links matter. It may lose its name here and keep another.
    opened: Option<Metadata>,
}

impl File {
    #[inline(always)]
    pub(super) fn new(
        sandbox: &Sandbox,
        path: &Path,
        place: &Place<'_>,
        file: Box<dyn backend::File>,
        how: Open,
    ) -> Result<Self, Cause> {
        let rights = place.rights();
        let watched = rights.read_only
            || rights.no_hard_link_writes
            || rights.has_rules()
            || !rights.quotas.is_empty()
            || sandbox.is_audited();
        if !watched {
            return Ok(Self { file, origin: None });
        }
        let opened = rights.no_hard_link_writes.then(|| file.metadata()).transpose()?;
        if let Some(sole) = opened.as_ref().filter(|found| found.nlink <= 1) {
            place.judge_links(sole)?;
        }
        let (sandbox, path, site) = (sandbox.clone(), path.into(), place.site.to_owned());
        Ok(Self { file, origin: Some(Box::new(Origin { sandbox, path, site, how, opened })) })
    }

    /// The file's metadata.
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    /// Makes the contents and metadata durable.
    pub fn sync_all(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Makes the contents durable.
    pub fn sync_data(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// Takes an exclusive advisory lock until this file is closed, as [`std::fs::File::try_lock`]
    /// does. In memory there are no locks, and it always succeeds.
    pub fn try_lock(&self) -> Result<(), std::fs::TryLockError> {
        self.file.try_lock()
    }

    /// Cuts the file, or extends it with zeros. The file must be open for writing.
    pub fn set_len(&self, size: u64) -> io::Result<()> {
        self.change(
            Operation::SetLen,
            || self.file.set_len(size),
            |quotas, found| {
                if size > found.len { quotas.admit_size(size) } else { Ok(()) }
            },
        )
    }

    /// Sets the permissions, if the handle may change this file. Setuid and setgid are dropped.
    pub fn set_permissions(&self, permissions: impl Into<Permissions>) -> io::Result<()> {
        let permissions = permissions.into().safe_for(self.file.shape()?.0);
        self.change(
            Operation::SetPermissions,
            || self.file.set_permissions(permissions),
            |_, _| Ok(()),
        )
    }

    /// Sets the times, if the handle may change this file.
    pub fn set_times(&self, times: FileTimes) -> io::Result<()> {
        self.change(Operation::SetTimes, || self.file.set_times(times), |_, _| Ok(()))
    }

    /// Sets the time of last modification, if the handle may change this file.
    pub fn set_modified(&self, time: SystemTime) -> io::Result<()> {
        self.set_times(FileTimes::new().set_modified(time))
    }

    /// The kernel lets even a read-only descriptor change metadata, so this judges afresh.
    fn change(
        &self,
        operation: Operation,
        act: impl FnOnce() -> io::Result<()>,
        admit: impl FnOnce(&Quotas, &Metadata) -> Result<(), Cause>,
    ) -> io::Result<()> {
        let Some(origin) = &self.origin else { return act() };
        Ok(origin.sandbox.perform(operation, Intent::Change, &origin.path, |call| {
            call.note(&origin.site);
            let (rights, _sizes) = (origin.site.rights(), self.hold_position());
            let found = self.file.metadata()?;
            origin.site.judge(Access::Write, found.file_type)?;
            origin.opened.iter().chain([&found]).try_for_each(|state| rights.judge_links(state))?;
            admit(&rights.quotas, &found)?;
            Ok(act()?)
        })?)
    }

    /// A read or seek must not move the position that another thread's write is measured from.
    fn hold_position(&self) -> Option<impl Sized + '_> {
        self.origin.as_ref().filter(|origin| origin.how.write)?.site.rights().quotas.hold_sizes()
    }

    fn write_counted(&self, origin: &Origin, data: &[u8]) -> Result<usize, Cause> {
        let quotas = &origin.site.rights().quotas;
        let sizes = quotas.hold_sizes();
        if sizes.is_some() && !data.is_empty() {
            let start = match origin.how.append {
                true => self.file.shape()?.1,
                false => self.file.seek(SeekFrom::Current(0))?,
            };
            quotas.admit_size(start.saturating_add(data.len() as u64))?;
        }
        let mut bytes = quotas.reserve(Meter::Bytes, data.len() as u64)?;
        let written = self.file.write(data)?;
        bytes.spend(written as u64);
        Ok(written)
    }
}

impl Read for &File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let _sizes = self.hold_position();
        self.file.read(buffer)
    }
}

impl Write for &File {
    /// A write that would pass a quota is refused whole.
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let counted =
            |origin: &&Origin| origin.how.write && !origin.site.rights().quotas.is_empty();
        let Some(origin) = self.origin.as_deref().filter(counted) else {
            return self.file.write(data);
        };
        self.write_counted(origin, data).or_else(|cause| match cause {
            Cause::Os(error) => Err(error),
            refusal => Ok(origin.sandbox.perform(
                Operation::Write,
                Intent::Look,
                &origin.path,
                |call| {
                    call.note(&origin.site);
                    Err(refusal)
                },
            )?),
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let _sizes = self.hold_position();
        self.file.seek(to)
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
