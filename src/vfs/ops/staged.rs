//! A new file that takes its name only once it is complete.
//!
//! Unlike an atomic write, a staged file follows no symlink, inherits nothing from the entry that
//! it replaces, and is not synced. So it is safe against a killed process, but not against a power
//! cut.

use std::io::SeekFrom;
use std::path::PathBuf;
use std::sync::Arc;

use super::counted::Budget;
use super::rename::check_replace;
use super::temp_file::TempFile;
use crate::error::{Cause, OsError};
use crate::vfs::backend::Replace;
use crate::vfs::policy::Meter;
use crate::vfs::resolve::{Components, Ending, Last, Writing};
use crate::vfs::{At, Context, Request, Vfs};
use crate::{FileTimes, FileType, Operation, Permissions, Result};

/// A file that is being written. Dropping it before [`Self::commit`] leaves nothing behind.
pub(crate) struct StagedFile {
    temp: TempFile,
    position: u64,
    vfs: Arc<Vfs>,
    /// The path as the caller wrote it.
    spelling: PathBuf,
}

impl Context<'_> {
    /// Creates a staged file that [`StagedFile::commit`] will put at `at`. The umask applies to
    /// `permissions`.
    pub(crate) fn stage(&self, at: At<'_>, permissions: Permissions) -> Result<StagedFile, Cause> {
        self.resolve(at, Last::Entry, Components::One, |dentry| {
            let target = dentry.authorize(Writing, FileType::File)?;
            if dentry.ending != Ending::Name {
                return Err(OsError::IsDir.into());
            }
            let temp = TempFile::new(target, permissions.safe_for(FileType::File))?;
            Ok(StagedFile { temp, position: 0, vfs: self.vfs.clone(), spelling: self.path.into() })
        })
    }
}

impl StagedFile {
    /// Returns whether files may be staged through this handle in any order and on any thread. They
    /// may if the handle has no rule, quota, audit sink or injected fault that could observe the
    /// order.
    pub(crate) fn is_unobserved(&self) -> bool {
        let restrictions = self.temp.target.get().dentry().restrictions();
        self.temp.file.host().is_some()
            && self.vfs.sinks.is_empty()
            && self.vfs.mounts.has_only_root()
            && !restrictions.limits_changes()
            && restrictions.quotas().is_empty()
    }

    /// Runs `work` as `operation`, so that an error has the path and a refusal is audited.
    fn run(
        &self,
        operation: Operation,
        work: impl FnOnce(&TempFile) -> Result<(), Cause>,
    ) -> Result<()> {
        self.vfs.run(Request::new(operation, &self.spelling), |cx| {
            cx.note(self.temp.target.get().dentry());
            work(&self.temp)
        })
    }

    pub(crate) fn write_all_at(&mut self, data: &[u8], offset: u64) -> Result<()> {
        self.run(Operation::Write, |TempFile { file, quotas, .. }| {
            if offset != self.position {
                file.seek(SeekFrom::Start(offset))?;
            }
            quotas.write_all(&**file, data, offset, &mut Budget::new(&quotas.quotas))
        })?;
        self.position = offset + data.len() as u64;
        Ok(())
    }

    /// Adds a hole after the last write, up to `len`.
    pub(crate) fn extend_to(&self, len: u64) -> Result<()> {
        if len <= self.position {
            return Ok(());
        }
        self.run(Operation::SetLen, |TempFile { file, quotas, .. }| {
            quotas.set_len(&**file, len, &mut quotas.quotas.begin(Meter::Usage))
        })
    }

    /// Sets exactly these permissions, regardless of the umask. Setuid and setgid are dropped.
    pub(crate) fn set_permissions(&self, permissions: Permissions) -> Result<()> {
        let permissions = permissions.safe_for(FileType::File);
        self.run(Operation::SetPermissions, |TempFile { file, .. }| {
            if file.metadata()?.permissions != permissions {
                file.set_permissions(permissions)?;
            }
            Ok(())
        })
    }

    pub(crate) fn set_times(&self, times: FileTimes) -> Result<()> {
        self.run(Operation::SetTimes, |temp| Ok(temp.file.set_times(times)?))
    }

    /// Links or renames the file to its final name. This may be called again after a failure, but
    /// not after a success.
    pub(crate) fn commit(&mut self, how: Replace) -> Result<()> {
        let Self { temp, vfs, spelling, .. } = self;
        vfs.run(Request::new(Operation::Write, spelling), |cx| {
            cx.begin_change();
            let dentry = *temp.target.get().dentry();
            cx.note(&dentry);
            let how = if how == Replace::Yes { check_replace(&dentry, how)? } else { how };
            let is_new = how == Replace::No;
            let mut name = dentry.restrictions().quotas().reserve(Meter::Names, is_new.into())?;
            temp.persist(how, !is_new)?;
            name.spend(1);
            Ok(())
        })
    }
}
