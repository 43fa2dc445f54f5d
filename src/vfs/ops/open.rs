//! Opening the file that a path has been resolved to.

use super::counted::FileQuotas;
use super::hard_links::{self, OldContents};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Create, Open};
use crate::vfs::guard::{self, GuardedChange};
use crate::vfs::policy::{Meter, Reservation};
use crate::vfs::resolve::{Dentry, Ending, Last, MountTable, Reading, Writing};
use crate::{Access, ErrorKind, FileType, Metadata};

impl Open {
    pub(super) fn last(self) -> Last {
        match self.create {
            Create::No => Last::Follow,
            Create::IfMissing => Last::Create,
            Create::New => Last::Entry,
        }
    }
}

/// A regular file or a directory, open for reading.
pub(super) struct Opened {
    pub(super) file: Box<dyn backend::File>,
    pub(super) file_type: FileType,
    /// The file's length, if an `fstat` was needed to find its type.
    pub(super) len: Option<u64>,
}

/// Opens a regular file or a directory for reading. For a masked file, returns an empty in-memory
/// file.
#[inline(always)]
pub(super) fn open_for_reading(dentry: &Dentry<'_>) -> Result<Opened, Cause> {
    if dentry.is_masked() { open_masked(dentry) } else { open_as(dentry, FileType::File) }
}

#[cold]
fn open_masked(dentry: &Dentry<'_>) -> Result<Opened, Cause> {
    match dentry.stat_target(Access::Inspect)?.file_type {
        FileType::File => {
            let masked = dentry.stat_target(Access::Inspect)?;
            Ok(Opened {
                file: Box::new(backend::EmptyFile::like(masked)),
                file_type: FileType::File,
                len: Some(0),
            })
        }
        FileType::Dir => match open_as(dentry, FileType::Dir)? {
            opened if opened.file_type.is_dir() => Ok(opened),
            _ => Err(Cause::ResolveAgain),
        },
        special => Err(special_file(special)),
    }
}

/// Checks read access to the entry as if it were of type `expected`, then opens it. Masks are not
/// applied.
#[inline(always)]
fn open_as(dentry: &Dentry<'_>, expected: FileType) -> Result<Opened, Cause> {
    let file =
        dentry.authorize(Reading, expected)?.open_file().map_err(|cause| explain(dentry, cause))?;
    if file.is_known_regular() {
        return Ok(Opened { file, file_type: FileType::File, len: None });
    }
    let (file_type, len) = file.type_and_len()?;
    match file_type {
        FileType::File => {}
        FileType::Dir => dentry.check(Access::Read, file_type)?,
        special => return Err(special_file(special)),
    }
    Ok(Opened { file, file_type, len: Some(len) })
}

/// A regular file, open for writing.
pub(super) struct Writable {
    pub(super) file: Box<dyn backend::File>,
    /// The file's metadata from when it was opened, before any delayed truncation.
    pub(super) found: Metadata,
    pub(super) quotas: FileQuotas,
}

/// Opens a regular file for writing. Nothing is created or truncated unless `room` can reserve
/// enough space for the file to become `len` bytes long.
pub(super) fn open_for_writing(
    mounts: &MountTable,
    dentry: &Dentry<'_>,
    how: Open,
    len: u64,
    room: &mut Reservation,
) -> Result<Writable, Cause> {
    match open_unless_shared(mounts, dentry, how, len, room)? {
        Some(writable) => Ok(writable),
        None => open_unless_shared(mounts, dentry, how, len, room)?.ok_or(Cause::ResolveAgain),
    }
}

/// Opens the file for writing, unless it is shared through hard links. A shared file is replaced
/// with a private copy and `None` is returned, so that the caller opens the copy.
#[inline(always)]
fn open_unless_shared(
    mounts: &MountTable,
    dentry: &Dentry<'_>,
    how: Open,
    len: u64,
    room: &mut Reservation,
) -> Result<Option<Writable>, Cause> {
    if how.read {
        dentry.check(Access::Read, FileType::File)?;
    }
    let authorized = dentry.authorize(Writing, FileType::File)?;
    if how.create != Create::No && dentry.ending == Ending::Slash {
        return Err(OsError::IsDir.into());
    }
    // Delay `O_TRUNC` if the file's link count or length must be read first, so that no data is
    // lost before those checks.
    let restrictions = dentry.restrictions();
    let minds_links = restrictions.no_hard_link_writes || dentry.mount().copies_shared_files();
    let truncate_later = how.truncate && (minds_links || restrictions.quotas().limits_usage());
    let mut is_new = false;
    let open = || {
        if how.create != Create::New && dentry.mount().opened_root.is_overlayfs {
            hard_links::copy_up_names(mounts, dentry)?;
        }
        create_counted(dentry, how.create, minds_links, |create| {
            is_new = create == Create::New;
            room.top_up(if is_new { len } else { 0 })?;
            let how = Open { create, truncate: how.truncate && !truncate_later, ..how };
            let open = |dir: &dyn backend::Dir, name: &[u8]| dir.open_file(name, how);
            if is_new {
                return super::usage::creating(&authorized, open);
            }
            authorized.apply(open).or_else(|cause| {
                // An in-memory overlay copies a file's old contents when the file is opened for
                // writing, and may fail with `ENOSPC`. The delayed truncation would discard those
                // contents anyway, so retry with `O_TRUNC`.
                let can_truncate_now = truncate_later
                    && cause.is(OsError::NoSpace)
                    && dentry.mount().dir.host().is_none()
                    && !restrictions.quotas().limits_usage()
                    && dentry.peek()?.nlink == 1;
                let how = Open { truncate: true, ..how };
                if can_truncate_now {
                    authorized.apply(|dir, name| dir.open_file(name, how))
                } else {
                    Err(cause)
                }
            })
        })
    };
    let file = guard::change(dentry, GuardedChange::CreateFile, open)
        .map_err(|cause| explain(dentry, cause))?;
    let found = file.metadata()?;
    if !found.is_file() {
        return Err(special_file(found.file_type));
    }
    let is_shared = !is_new && hard_links::needs_copy(mounts, dentry, &found)?;
    let quotas = FileQuotas::open(restrictions.quotas(), &*file, found.id)?;
    room.top_up(len.saturating_sub(found.len))?;
    if is_shared {
        let contents = if how.truncate { OldContents::Discard } else { OldContents::Keep };
        return hard_links::copy_up(dentry, &found, contents).map(|()| None);
    }
    drop_setid_bits(&*file, &found);
    if truncate_later && !is_new {
        quotas.set_len(&*file, 0, room)?;
    }
    Ok(Some(Writable { file, found, quotas }))
}

/// Clears the setuid and setgid bits of a file that has been opened for writing.
///
/// The kernel does so at the first `write`, but not for root and not for a write through `mmap`.
/// Failure is ignored, since only the owner may change the mode.
pub(super) fn drop_setid_bits(file: &dyn backend::Node, found: &Metadata) {
    let safe = found.permissions.safe_for(found.file_type);
    if safe != found.permissions {
        let _ = file.set_permissions(safe);
    }
}

/// Calls `open`, and charges an entry to the quotas only if that call creates the file. If
/// `tell_new` is set, a new file is always created with [`Create::New`], so that the caller can
/// tell that it is new.
pub(super) fn create_counted<T>(
    dentry: &Dentry<'_>,
    create: Create,
    tell_new: bool,
    mut open: impl FnMut(Create) -> Result<T, Cause>,
) -> Result<T, Cause> {
    let quotas = dentry.restrictions().quotas();
    if create == Create::No || !quotas.counts(Meter::Entries) {
        if create == Create::IfMissing && tell_new {
            match open(Create::New) {
                Err(cause) if cause.is(OsError::Exists) || cause.is_refusal() => {}
                made => return made,
            }
        }
        return open(create);
    }
    if create == Create::IfMissing {
        match open(Create::No) {
            Err(cause) if cause.is(OsError::NoEntry) => {}
            opened => return opened,
        }
    }
    match quotas.create(|| open(Create::New)) {
        // Another thread or process created the file between the two opens.
        Err(cause) if cause.is(OsError::Exists) && create != Create::New => {
            Err(Cause::ResolveAgain)
        }
        made => made,
    }
}

/// Replaces `cause` with a `SpecialFile` error if the entry is a FIFO, socket or device. The kernel
/// returns several different errors when it cannot open those.
#[cold]
fn explain(dentry: &Dentry<'_>, cause: Cause) -> Cause {
    use ErrorKind::{Other, PermissionDenied, ResourceBusy, Unsupported};
    if matches!(cause, Cause::Os(_))
        && matches!(cause.kind(), Other | PermissionDenied | ResourceBusy | Unsupported)
    {
        match dentry.peek().map(|found| found.file_type) {
            Ok(FileType::File | FileType::Dir | FileType::Symlink) | Err(_) => {}
            Ok(special) => return special_file(special),
        }
    }
    cause
}

pub(super) fn special_file(file_type: FileType) -> Cause {
    Cause::new(
        ErrorKind::SpecialFile,
        match file_type {
            FileType::Fifo => "it is a FIFO, not a regular file",
            FileType::Socket => "it is a socket, not a regular file",
            _ => "it is a device, not a regular file",
        },
    )
}
