//! Replacing a file so that a crash leaves the old contents or the new.

use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::counted::Budget;
use super::open::special_file;
use super::temp_file::TempFile;
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Replace};
use crate::vfs::guard::{self, GuardedChange};
use crate::vfs::policy::{Extent, Meter, Reservation};
use crate::vfs::resolve::{Authorized, Components, Dentry, Ending, Last, Writing};
use crate::vfs::{At, Context, Request, Vfs};
use crate::{Error, FileType, Metadata, Operation, Permissions, Result};

/// An atomic write in progress, which holds the new contents in a temporary file.
pub(crate) struct AtomicWrite {
    temp: TempFile,
    len: u64,
    /// The metadata of the file to be replaced, from when the write began.
    old: Option<Metadata>,
    /// Whether a write has failed. The contents are then incomplete, and must never replace the old
    /// file.
    has_failed: bool,
    vfs: Arc<Vfs>,
    /// The path as the caller wrote it.
    spelling: PathBuf,
}

// A panic in an audit sink or a rule's closure leaves no state half updated. The same impls on
// `Vfs` explain why.
impl RefUnwindSafe for AtomicWrite {}
impl UnwindSafe for AtomicWrite {}

impl Context<'_> {
    pub(crate) fn write_atomic(&self, at: At<'_>, data: &[u8]) -> Result<(), Cause> {
        self.begin_change();
        self.resolve(at, Last::Create, Components::One, |dentry| {
            let (target, old) = examine(dentry)?;
            let (quotas, len) = (dentry.restrictions().quotas(), data.len() as u64);
            let bytes = quotas.reserve_file(Extent::dense(len))?;
            let name = reserve_name(dentry, old.as_ref())?;
            let mut budget = Budget { bytes, room: quotas.reserve(Meter::Usage, len)? };
            let temp = start(target, old.as_ref())?;
            temp.quotas.write_all(&*temp.file, data, 0, &mut budget)?;
            guard::change(dentry, GuardedChange::Contents(data), || {
                finish(temp, old.as_ref(), Replace::Yes, name)
            })
        })
    }

    pub(crate) fn create_atomic(&self, at: At<'_>) -> Result<AtomicWrite, Cause> {
        self.resolve(at, Last::Create, Components::One, |dentry| {
            let (target, old) = examine(dentry)?;
            // Check the entry quota now, so that the caller does not write the whole file only to
            // have `commit` refused.
            reserve_name(dentry, old.as_ref())?;
            let (temp, vfs) = (start(target, old.as_ref())?, self.vfs.clone());
            Ok(AtomicWrite {
                temp,
                len: 0,
                old,
                has_failed: false,
                vfs,
                spelling: self.path.into(),
            })
        })
    }
}

impl AtomicWrite {
    pub(crate) fn path(&self) -> &Path {
        &self.spelling
    }

    pub(crate) fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let TempFile { file, quotas, target } = &self.temp;
        let offset = quotas.sequential(self.len);
        let written = quotas.write(&**file, data, offset, &mut Budget::new(&quotas.quotas));
        match written {
            Ok(count) => {
                self.len += count as u64;
                Ok(count)
            }
            Err(Cause::Os(error)) => {
                self.has_failed |= error.kind() != io::ErrorKind::Interrupted;
                Err(error)
            }
            Err(refusal) => {
                self.has_failed = true;
                let reported = self.vfs.run(Request::new(Operation::Write, &self.spelling), |cx| {
                    cx.note(target.get().dentry());
                    Err(refusal)
                });
                reported.map_err(Error::into_file_error)
            }
        }
    }

    pub(crate) fn commit(self, how: Replace) -> Result<()> {
        let Self { temp, old, has_failed, vfs, spelling, .. } = self;
        vfs.run(Request::new(Operation::WriteAtomic, &spelling), |cx| {
            cx.begin_change();
            let dentry = *temp.target.get().dentry();
            cx.note(&dentry);
            if has_failed {
                let why = "a write to it failed, so its contents are not complete";
                return Err(io::Error::new(io::ErrorKind::InvalidData, why).into());
            }
            if how == Replace::No && dentry.peek().is_ok() {
                return Err(OsError::Exists.into());
            }
            let (_, now) = examine(&dentry)?;
            let name = reserve_name(&dentry, now.as_ref())?;
            finish(temp, now.or(old).as_ref(), how, name)
        })
    }
}

/// Checks that a regular file may be written at `dentry`. Also returns the metadata of the existing
/// file, if there is one.
fn examine<'a>(dentry: &Dentry<'a>) -> Result<(Authorized<'a>, Option<Metadata>), Cause> {
    let target = dentry.authorize(Writing, FileType::File)?;
    if dentry.ending != Ending::Name {
        return Err(OsError::IsDir.into());
    }
    let old = match dentry.peek() {
        Err(error) if error.is(OsError::NoEntry) => None,
        found => Some(found?),
    };
    match old.as_ref().map(|old| old.file_type) {
        None | Some(FileType::File) => Ok((target, old)),
        Some(FileType::Symlink) => Err(Cause::ResolveAgain),
        Some(FileType::Dir) => Err(OsError::IsDir.into()),
        Some(special) => Err(special_file(special)),
    }
}

fn reserve_name(dentry: &Dentry<'_>, old: Option<&Metadata>) -> Result<Reservation, Cause> {
    dentry.restrictions().quotas().reserve(Meter::Names, old.is_none().into())
}

fn start(target: Authorized<'_>, old: Option<&Metadata>) -> Result<TempFile, Cause> {
    // A replacement starts with access for its owner only. It gets the old file's permissions
    // later, in `copy_attributes`.
    let initial = old.map_or(0o666, |old| old.permissions.mode() & 0o600);
    TempFile::new(target, Permissions::from_mode(initial))
}

fn finish(
    mut temp: TempFile,
    old: Option<&Metadata>,
    how: Replace,
    mut name: Reservation,
) -> Result<(), Cause> {
    if let Some(old) = old {
        temp.copy_attributes(old)?;
    }
    temp.file.sync_all()?;
    temp.persist(how, old.is_some())?;
    name.spend(1);
    Ok(sync_if_possible(temp.target.get().parent_dir())?)
}

/// Syncs `dir`, ignoring errors that mean that it cannot be synced. A directory that is writable
/// but not readable cannot be opened, and some filesystems cannot sync a directory at all.
fn sync_if_possible(dir: &dyn backend::Dir) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match dir.sync() {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        synced => synced,
    }
}
