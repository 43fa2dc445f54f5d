//! An open file, which stays under the rules and quotas of the handle that opened it.

use std::borrow::Cow;
use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::counted::{Budget, FileQuotas, Offset};
use super::hard_links::pin_behind_reader;
use super::open::{Writable, open_for_reading, open_for_writing};
use super::{Attribute, Xattr, xattr};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, LockKind, Open};
use crate::vfs::policy::Meter;
use crate::vfs::resolve::{Components, Dentry, OwnedRealPath};
use crate::vfs::{At, Context, Request, Vfs, path};
use crate::{Access, Error, ErrorKind, FileType, Metadata, Operation};

pub(crate) struct File {
    file: Box<dyn backend::File>,
    /// The path as the caller wrote it. Most paths fit without an allocation.
    spelling: SmallVec<[u8; 48]>,
    /// The restrictions that the file was opened under, or `None` if there is nothing to check,
    /// count or audit. Clones of the file share this value.
    origin: Option<Arc<FileOrigin>>,
    /// The handle that opened the file, set only if the file was opened read-only. Such a file may
    /// still have hard links outside the sandbox, so a change to its metadata needs this handle to
    /// replace the file with a private copy first.
    reader_of: Option<Arc<Vfs>>,
}

// A panic in an audit sink or a rule's closure leaves no state half updated. The same impls on
// `Vfs` explain why.
impl RefUnwindSafe for File {}
impl UnwindSafe for File {}

/// Where and how a file was opened.
struct FileOrigin {
    vfs: Arc<Vfs>,
    /// The file's real path, or `None` for a temporary file, which no rule can match.
    path: Option<OwnedRealPath>,
    how: Open,
    /// The file's metadata when it was opened, if `no_hard_link_writes` is set. Its link count is
    /// checked as well as the current one: once the name in the sandbox is unlinked, the current
    /// count can be 1 although the remaining name is outside the sandbox.
    opened: Option<Metadata>,
    quotas: FileQuotas,
    /// The file position, kept here instead of in the kernel if a quota must know the offset of
    /// each write.
    position: Option<Mutex<u64>>,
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
            Components::Many,
            #[inline(always)]
            |dentry| {
                let restrictions = dentry.restrictions();
                let (file, quotas) = if how.write {
                    let room = &mut restrictions.quotas().begin(Meter::Usage);
                    let Writable { file, quotas, .. } =
                        open_for_writing(self.mounts(), dentry, how, 0, room)?;
                    (file, Some(quotas))
                } else {
                    (open_for_reading(dentry)?.file, None)
                };
                let is_free = !restrictions.limits_changes()
                    && restrictions.quotas().is_empty()
                    && self.vfs.sinks.is_empty();
                let origin = (!is_free)
                    .then(|| FileOrigin::of_entry(self, dentry, &*file, how, quotas))
                    .transpose()?;
                let may_be_shared = !how.write && dentry.mount().copies_shared_files();
                let reader_of = may_be_shared.then(|| self.vfs.clone());
                Ok(File { reader_of, ..File::new(self, file, origin) })
            },
        )
    }
}

impl FileOrigin {
    fn new(cx: &Context<'_>, how: Open, quotas: FileQuotas) -> Self {
        let position = (how.write && !how.append && quotas.needs_offset()).then(Mutex::default);
        Self { vfs: cx.vfs.clone(), path: None, how, opened: None, quotas, position }
    }

    fn of_entry(
        cx: &Context<'_>,
        dentry: &Dentry<'_>,
        file: &dyn backend::File,
        how: Open,
        quotas: Option<FileQuotas>,
    ) -> Result<Arc<Self>, Cause> {
        let restrictions = dentry.restrictions();
        let opened = restrictions.no_hard_link_writes.then(|| file.metadata()).transpose()?;
        if let Some(sole) = opened.as_ref().filter(|found| found.nlink <= 1 && !dentry.is_masked())
        {
            dentry.check_links(sole)?;
        }
        let quotas = match quotas {
            Some(quotas) => quotas,
            None => {
                // Under `max_usage`, track even a file that is opened read-only. If the file is
                // unlinked, its space stays in use until this descriptor is closed.
                let is_tracked = restrictions.quotas().limits_usage() && !dentry.is_masked();
                match is_tracked.then(|| file.metadata()).transpose()?.filter(Metadata::is_file) {
                    Some(found) => FileQuotas::open(restrictions.quotas(), file, found.id)?,
                    None => FileQuotas::sizeless(restrictions.quotas()),
                }
            }
        };
        let path = Some(OwnedRealPath::new(dentry));
        Ok(Arc::new(Self { path, opened, ..Self::new(cx, how, quotas) }))
    }

    fn is_masked(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.as_path().is_masked())
    }

    fn check(&self, access: Access, found: &Metadata) -> Result<(), Cause> {
        self.path.iter().try_for_each(|path| path.as_path().check(access, found.file_type))
    }

    /// Checks that the file may be changed. The kernel lets even a read-only descriptor change
    /// metadata, so this runs for every change and not only at open.
    fn check_change(&self, found: &Metadata) -> Result<(), Cause> {
        self.check(Access::Write, found)?;
        let Some(path) = &self.path else { return Ok(()) };
        let mut states = self.opened.iter().chain([found]);
        states.try_for_each(|state| path.as_path().restrictions().check_links(state))
    }

    /// Checks that the raw descriptor would allow nothing that the handle refuses.
    fn check_export(&self, found: &Metadata) -> Result<(), Cause> {
        self.check_change(found)?;
        if !self.quotas.quotas.is_empty() {
            let why = "its descriptor would get round the handle's quotas";
            return Err(Cause::new(ErrorKind::Unsupported, why));
        }
        Ok(())
    }
}

impl File {
    #[inline(always)]
    fn new(
        cx: &Context<'_>,
        file: Box<dyn backend::File>,
        origin: Option<Arc<FileOrigin>>,
    ) -> Self {
        Self {
            file,
            spelling: SmallVec::from_slice(&path::to_bytes(cx.path)),
            origin,
            reader_of: None,
        }
    }

    pub(super) fn temporary(
        cx: &Context<'_>,
        file: Box<dyn backend::File>,
        quotas: FileQuotas,
    ) -> Self {
        let how = Open { read: true, ..Open::CREATE };
        Self::new(cx, file, Some(Arc::new(FileOrigin::new(cx, how, quotas))))
    }

    pub(crate) fn path(&self) -> Cow<'_, Path> {
        path::to_os(&self.spelling)
    }

    /// Runs `work` as an operation on the file, so that an error names the path and an audit record
    /// is written if needed.
    fn run<T>(
        &self,
        operation: Operation,
        work: impl FnOnce(Option<(&Context<'_>, &FileOrigin)>) -> Result<T, Cause>,
    ) -> io::Result<T> {
        let path = self.path();
        let result = match &self.origin {
            None => work(None).map_err(|cause| Error::new(operation, &path, cause)),
            Some(origin) => origin.vfs.run(Request::new(operation, &path), |cx| {
                origin.path.iter().for_each(|real| cx.note(&real.as_path()));
                work(Some((cx, origin)))
            }),
        };
        result.map_err(Error::into_file_error)
    }

    /// Like [`Self::run`], but first checks that the handle may change the file.
    fn change<T>(
        &self,
        operation: Operation,
        change: impl FnOnce(&FileQuotas) -> Result<T, Cause>,
    ) -> io::Result<T> {
        self.run(operation, |restricted| {
            let Some((cx, origin)) = restricted else { return change(&FileQuotas::default()) };
            cx.begin_change();
            origin.check_change(&self.metadata()?)?;
            change(&origin.quotas)
        })
    }

    #[inline]
    fn position(&self) -> Option<MutexGuard<'_, u64>> {
        let position = self.origin.as_ref()?.position.as_ref()?;
        Some(position.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(mut position) = self.position() else { return self.file.read(buffer) };
        self.file.read_at(buffer, *position).inspect(|&count| *position += count as u64)
    }

    #[inline]
    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(buffer, offset)
    }

    pub(crate) fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        let Some(mut position) = self.position() else { return self.file.seek(to) };
        let to = match to {
            SeekFrom::Current(step) => {
                SeekFrom::Start(position.checked_add_signed(step).ok_or(OsError::Invalid)?)
            }
            fixed => fixed,
        };
        self.file.seek(to).inspect(|&reached| *position = reached)
    }

    #[inline]
    fn counting(&self) -> Option<&FileOrigin> {
        self.origin.as_deref().filter(|origin| origin.how.write && !origin.quotas.quotas.is_empty())
    }

    pub(crate) fn write(&self, data: &[u8]) -> io::Result<usize> {
        let Some(origin) = self.counting() else { return self.file.write(data) };
        let mut position = self.position();
        let offset = position.as_deref().copied().map_or(Offset::Position, Offset::At);
        let written = self.write_counted(origin, data, offset);
        if let (Some(position), Ok(count)) = (position.as_deref_mut(), &written) {
            *position += *count as u64;
        }
        drop(position);
        written.or_else(|cause| self.report_write(cause))
    }

    #[inline]
    pub(crate) fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        let Some(origin) = self.counting() else { return self.file.write_at(data, offset) };
        // On Linux, `pwrite` to a file opened with `O_APPEND` appends, whatever the offset.
        let appends = origin.how.append && origin.quotas.needs_offset();
        let offset = if appends { Offset::End } else { Offset::At(offset) };
        self.write_counted(origin, data, offset).or_else(|cause| self.report_write(cause))
    }

    fn write_counted(
        &self,
        origin: &FileOrigin,
        data: &[u8],
        offset: Offset,
    ) -> Result<usize, Cause> {
        origin.quotas.write(&*self.file, data, offset, &mut Budget::new(&origin.quotas.quotas))
    }

    #[cold]
    fn report_write(&self, cause: Cause) -> io::Result<usize> {
        match cause {
            Cause::Os(error) => Err(error),
            refusal => self.run(Operation::Write, |_| Err(refusal)),
        }
    }

    pub(crate) fn set_len(&self, len: u64) -> io::Result<()> {
        self.change(Operation::SetLen, |quotas| {
            quotas.set_len(&*self.file, len, &mut quotas.quotas.begin(Meter::Usage))
        })
    }

    pub(crate) fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.change(Operation::Allocate, |quotas| {
            let end = offset.saturating_add(len);
            quotas.quotas.check_size(end)?;
            // `fallocate` uses disk space as a write does, so it counts as bytes written.
            let mut budget = Budget::new(&quotas.quotas);
            budget.bytes.top_up(len)?;
            let allocate = || self.file.allocate(offset, len);
            quotas.resize(&*self.file, |old| old.max(end), &mut budget.room, allocate)?;
            budget.bytes.spend(len);
            Ok(())
        })
    }

    pub(crate) fn set_attr(&self, attribute: Attribute) -> io::Result<()> {
        self.change(attribute.operation(), |_| {
            let file_type = self.file.type_and_len()?.0;
            self.with_unshared(|node| Ok(attribute.set_on(node, file_type)?))
        })
    }

    pub(crate) fn change_xattr(&self, change: Xattr<'_>) -> io::Result<()> {
        self.change(change.operation(), |quotas| {
            self.with_unshared(|node| change.apply(node, &quotas.quotas))
        })
    }

    /// Calls `change` on the inode whose metadata is to be changed: the file itself, or its private
    /// copy if the file is shared through hard links.
    fn with_unshared(
        &self,
        change: impl FnOnce(&dyn backend::Node) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let Some(vfs) = &self.reader_of else { return change(&*self.file) };
        let pinned = pin_behind_reader(&vfs.mounts, &self.path(), &self.metadata()?)?;
        change(pinned.as_deref().unwrap_or(&*self.file))
    }

    pub(crate) fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.read_xattrs(Operation::GetXattr, |node| xattr::get(node, name))
    }

    pub(crate) fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        self.read_xattrs(Operation::ListXattr, xattr::list)
    }

    /// Calls `read` after checking read access, which was not checked if the file was opened
    /// write-only. For a masked file, `read` gets `None`.
    fn read_xattrs<T>(
        &self,
        operation: Operation,
        read: impl FnOnce(Option<&dyn backend::Node>) -> Result<T, Cause>,
    ) -> io::Result<T> {
        self.run(operation, |restricted| {
            match restricted {
                Some((_, origin)) if origin.is_masked() => return read(None),
                Some((_, origin)) => origin.check(Access::Read, &self.metadata()?)?,
                None => {}
            }
            read(Some(&*self.file))
        })
    }

    /// Returns a duplicate of the file's descriptor, if that allows nothing that the handle would
    /// refuse.
    pub(crate) fn export(&self) -> io::Result<std::fs::File> {
        self.run(Operation::IntoStd, |restricted| {
            if let Some((cx, origin)) = restricted {
                cx.begin_change();
                origin.check_export(&self.metadata()?)?;
            }
            self.duplicate()
        })
    }

    /// Returns whether this is the empty substitute for a masked file.
    #[cfg(feature = "tools")]
    pub(crate) fn is_masked(&self) -> bool {
        self.origin.as_deref().is_some_and(FileOrigin::is_masked)
    }

    /// Returns a descriptor to use as a command's standard stream, or `None` for a masked file. A
    /// read-only file is not checked here, because the launcher ensures that the command can only
    /// read it.
    #[cfg(feature = "exec")]
    pub(crate) fn export_stream(&self) -> io::Result<Option<std::fs::File>> {
        match self.origin.as_deref() {
            Some(origin) if origin.is_masked() => Ok(None),
            Some(origin) if !origin.how.write => {
                self.run(Operation::IntoStd, |_| self.duplicate()).map(Some)
            }
            _ => self.export().map(Some),
        }
    }

    fn duplicate(&self) -> Result<std::fs::File, Cause> {
        // Never export a directory's descriptor, since `openat` with `..` could then leave the
        // sandbox.
        if self.file.type_and_len()?.0 != FileType::File {
            return Err(Cause::new(
                ErrorKind::IsADirectory,
                "it is a directory, not a regular file",
            ));
        }
        let why = "it is in memory, or has faults put on it, and so has no descriptor to give";
        let host = &self.file.host().ok_or(Cause::new(ErrorKind::Unsupported, why))?.file;
        // Clear `O_NONBLOCK`, which was set only to keep a FIFO from blocking the open. `read` and
        // `write` ignore the flag on a regular file, but io_uring does not.
        #[cfg(unix)]
        {
            use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
            let cleared =
                fcntl_getfl(host).and_then(|flags| fcntl_setfl(host, flags - OFlags::NONBLOCK));
            cleared.map_err(io::Error::from)?;
        }
        Ok(host.try_clone()?)
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        let (spelling, origin) = (self.spelling.clone(), self.origin.clone());
        Ok(Self {
            file: self.file.try_clone()?,
            spelling,
            origin,
            reader_of: self.reader_of.clone(),
        })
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

    pub(crate) fn lock(&self, kind: LockKind) -> io::Result<()> {
        self.file.lock(kind)
    }

    pub(crate) fn try_lock(&self, kind: LockKind) -> Result<(), TryLockError> {
        self.file.try_lock(kind)
    }

    pub(crate) fn unlock(&self) -> io::Result<()> {
        self.file.unlock()
    }
}
