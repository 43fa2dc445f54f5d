//! An open file, which stays under the rules and quotas of the handle that opened it.

use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;

use super::Attribute;
use super::open::{open_for_reading, open_for_writing};
use crate::error::Cause;
use crate::vfs::backend::{self, Open};
use crate::vfs::lock::Key;
use crate::vfs::policy::{Meter, Quotas};
use crate::vfs::resolve::{Dentry, OwnedRealPath, Reach};
use crate::vfs::{At, Context, Request, Vfs};
use crate::{Access, Metadata, Operation};

pub(crate) struct File {
    file: Box<dyn backend::File>,
    /// `None` if there is nothing to check, count or record.
    origin: Option<Box<Origin>>,
}

// For the same reason as `Vfs`.
impl RefUnwindSafe for File {}
impl UnwindSafe for File {}

/// Where and how a file was opened.
struct Origin {
    vfs: Arc<Vfs>,
    /// As the caller spelled it.
    spelling: PathBuf,
    path: OwnedRealPath,
    how: Open,
    /// The file when it was opened, if its links matter. It may lose its name here and keep another.
    opened: Option<Metadata>,
    /// Only of a file that is open for writing under a size limit.
    size_lock: Option<Key>,
}

impl Context<'_> {
    #[inline(always)]
    pub(crate) fn open(&self, at: At<'_>, how: Open) -> Result<File, Cause> {
        if how.write {
            self.begin_change();
        }
        self.resolve(
            at,
            how.last(),
            Reach::Path,
            #[inline(always)]
            |dentry| {
                let (file, found) = match how.write {
                    true => {
                        open_for_writing(dentry, how).map(|(file, found)| (file, Some(found)))?
                    }
                    false => (open_for_reading(dentry)?.file, None),
                };
                let restrictions = dentry.restrictions();
                let is_free = !restrictions.limits_changes()
                    && restrictions.quotas().is_empty()
                    && self.vfs.sinks.is_empty();
                let origin = (!is_free)
                    .then(|| Origin::new(self, dentry, &*file, how, found))
                    .transpose()?;
                Ok(File { file, origin })
            },
        )
    }
}

impl Origin {
    fn new(
        cx: &Context<'_>,
        dentry: &Dentry<'_>,
        file: &dyn backend::File,
        how: Open,
        found: Option<Metadata>,
    ) -> Result<Box<Self>, Cause> {
        let restrictions = dentry.restrictions();
        let limited = found.filter(|_| restrictions.quotas().limits_size());
        let opened = restrictions.no_hard_link_writes.then(|| file.metadata()).transpose()?;
        if let Some(sole) = opened.as_ref().filter(|found| found.nlink <= 1) {
            dentry.check_links(sole)?;
        }
        let size_lock = limited.map(|found| Key::Size(found.id));
        let (vfs, spelling) = (cx.vfs.clone(), cx.path.into());
        Ok(Box::new(Self {
            vfs,
            spelling,
            path: OwnedRealPath::new(dentry),
            how,
            opened,
            size_lock,
        }))
    }

    /// Runs `work` as an operation on the file, for its error and its audit record.
    fn run<T>(
        &self,
        operation: Operation,
        work: impl FnOnce(&Context<'_>) -> Result<T, Cause>,
    ) -> io::Result<T> {
        Ok(self.vfs.run(Request::new(operation, &self.spelling), |cx| {
            cx.note(&self.path.as_path());
            work(cx)
        })?)
    }

    fn quotas(&self) -> &Quotas {
        self.path.as_path().restrictions().quotas()
    }
}

impl File {
    /// Keeps the length and the position as they are, so that a write ends where it was checked to.
    fn lock_size(&self) -> Option<impl Sized> {
        self.origin.as_ref()?.size_lock.map(Key::lock)
    }

    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let _size = self.lock_size();
        self.file.read(buffer)
    }

    pub(crate) fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        let _size = self.lock_size();
        self.file.seek(to)
    }

    /// A write that would pass a quota is refused whole.
    pub(crate) fn write(&self, data: &[u8]) -> io::Result<usize> {
        let is_counted = |origin: &&Origin| origin.how.write && !origin.quotas().is_empty();
        let Some(origin) = self.origin.as_deref().filter(is_counted) else {
            return self.file.write(data);
        };
        self.write_counted(origin, data).or_else(|cause| match cause {
            Cause::Os(error) => Err(error),
            refusal => origin.run(Operation::Write, |_| Err(refusal)),
        })
    }

    fn write_counted(&self, origin: &Origin, data: &[u8]) -> Result<usize, Cause> {
        let size = self.lock_size();
        if size.is_some() && !data.is_empty() {
            let start = match origin.how.append {
                true => self.file.type_and_len()?.1,
                false => self.file.seek(SeekFrom::Current(0))?,
            };
            origin.quotas().check_size(start.saturating_add(data.len() as u64))?;
        }
        let mut bytes = origin.quotas().reserve(Meter::Bytes, data.len() as u64)?;
        let written = self.file.write(data)?;
        bytes.spend(written as u64);
        Ok(written)
    }

    pub(crate) fn set_len(&self, len: u64) -> io::Result<()> {
        let Some(origin) = &self.origin else { return self.file.set_len(len) };
        origin.run(Operation::SetLen, |cx| {
            self.check_change(cx, origin)?;
            let _size = self.lock_size();
            match origin.quotas().check_size(len) {
                Err(exceeded) if len > self.metadata()?.len => Err(exceeded),
                _ => Ok(self.file.set_len(len)?),
            }
        })
    }

    pub(crate) fn set_attr(&self, attribute: Attribute) -> io::Result<()> {
        let set = || attribute.set_on(&*self.file, self.file.type_and_len()?.0);
        let Some(origin) = &self.origin else { return set() };
        origin.run(attribute.operation(), |cx| {
            self.check_change(cx, origin)?;
            Ok(set()?)
        })
    }

    /// The kernel lets even a read-only descriptor change metadata, so each change is checked afresh.
    fn check_change(&self, cx: &Context<'_>, origin: &Origin) -> Result<(), Cause> {
        cx.begin_change();
        let (path, found) = (origin.path.as_path(), self.metadata()?);
        path.check(Access::Write, found.file_type)?;
        origin
            .opened
            .iter()
            .chain([&found])
            .try_for_each(|state| path.restrictions().check_links(state))
    }

    pub(crate) fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    pub(crate) fn sync_all(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    pub(crate) fn sync_data(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub(crate) fn try_lock(&self) -> Result<(), TryLockError> {
        self.file.try_lock(backend::LockKind::Exclusive)
    }
}
