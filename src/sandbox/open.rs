//! Opening files.

use std::io;
use std::path::Path;

use super::{File, Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Create, Open};
use crate::vfs::policy::Meter;
use crate::vfs::resolve::{Ending, Last, Place, Reach};
use crate::{Access, ErrorKind, FileType, Metadata, Operation, Permissions, Result};

/// How to open a file, as [`std::fs::OpenOptions`], for [`Sandbox::open_with`].
///
/// ```
/// use std::io::Write;
///
/// let ws = beneath::Sandbox::temp()?;
/// let mut log = ws.open_with("log", beneath::OpenOptions::new().append(true).create(true))?;
/// writeln!(log, "started")?;
/// assert_eq!(ws.read("log")?, b"started\n");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    read: bool,
    write: bool,
    append: bool,
    truncate: bool,
    create: bool,
    create_new: bool,
    mode: Option<u32>,
}

impl OpenOptions {
    /// With every option off.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows reading.
    pub fn read(&mut self, read: bool) -> &mut Self {
        self.read = read;
        self
    }

    /// Allows writing.
    pub fn write(&mut self, write: bool) -> &mut Self {
        self.write = write;
        self
    }

    /// Allows writing, always at the end.
    pub fn append(&mut self, append: bool) -> &mut Self {
        self.append = append;
        self
    }

    /// Empties the file. Needs `write`.
    pub fn truncate(&mut self, truncate: bool) -> &mut Self {
        self.truncate = truncate;
        self
    }

    /// Makes the file if it is missing. Needs `write` or `append`.
    pub fn create(&mut self, create: bool) -> &mut Self {
        self.create = create;
        self
    }

    /// Makes the file, and fails if the name is taken, even by a symlink. Needs `write` or `append`.
    pub fn create_new(&mut self, create_new: bool) -> &mut Self {
        self.create_new = create_new;
        self
    }

    /// The mode of a new file before the umask; by default `0o666`. The setuid and setgid bits are
    /// dropped, and Windows ignores it all.
    pub fn mode(&mut self, mode: u32) -> &mut Self {
        self.mode = Some(mode);
        self
    }

    fn to_open(&self) -> io::Result<Open> {
        let write = self.write || self.append;
        let invalid = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if !write && (self.truncate || self.create || self.create_new) {
            return invalid("creating or truncating a file takes write or append access");
        } else if !write && !self.read {
            return invalid("one of read, write and append must be set");
        } else if self.append && self.truncate && !self.create_new {
            return invalid("append and truncate do not go together");
        }
        let create = match (self.create_new, self.create) {
            (true, _) => Create::New,
            (false, true) => Create::IfMissing,
            (false, false) => Create::No,
        };
        let permissions = Permissions::from_mode(self.mode.unwrap_or(0o666));
        Ok(Open {
            read: self.read,
            write,
            append: self.append,
            truncate: self.truncate && !self.create_new,
            create,
            permissions: permissions.safe_for(FileType::File).mode(),
        })
    }
}

impl Sandbox {
    /// Opens a file for reading, as [`std::fs::File::open`] does.
    ///
    /// A FIFO, socket or device fails at once with [`ErrorKind::SpecialFile`], here and in every
    /// other operation that needs a file's data.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_as(Operation::Open, path.as_ref(), Open::READ)
    }

    /// Opens a file for writing, made or emptied, as [`std::fs::File::create`] does.
    pub fn create(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_as(Operation::Create, path.as_ref(), Open::CREATE)
    }

    /// Opens a file as [`std::fs::OpenOptions::open`] does.
    pub fn open_with(&self, path: impl AsRef<Path>, options: &OpenOptions) -> Result<File> {
        let (operation, path) = (Operation::OpenWith, path.as_ref());
        let how = options.to_open().map_err(|error| crate::Error::new(operation, path, error))?;
        self.open_as(operation, path, how)
    }

    #[inline(always)]
    fn open_as(&self, operation: Operation, path: &Path, how: Open) -> Result<File> {
        let intent = if how.write { Intent::Change } else { Intent::Look };
        self.perform(operation, intent, path, |call| {
            call.resolve(
                path,
                last_for(how),
                Reach::Path,
                #[inline(always)]
                |place| File::new(self, path, place, open_at(place, how)?.file, how),
            )
        })
    }
}

pub(super) fn last_for(how: Open) -> Last {
    match how.create {
        Create::No => Last::Follow,
        Create::IfMissing => Last::Create,
        Create::New => Last::Entry,
    }
}

/// A regular file or, if it is open only for reading, perhaps a directory.
pub(crate) struct Opened {
    pub(crate) file: Box<dyn backend::File>,
    pub(crate) file_type: FileType,
    len: Option<u64>,
}

impl Opened {
    /// The length, asked for only if the open did not have to.
    #[inline(always)]
    pub(crate) fn len(&self) -> io::Result<u64> {
        match self.len {
            Some(len) => Ok(len),
            None => Ok(self.file.shape()?.1),
        }
    }
}

/// Judges and opens the file at `place`.
#[inline(always)]
pub(crate) fn open_at(place: &Place<'_>, how: Open) -> Result<Opened, Cause> {
    if how.read {
        place.judge(Access::Read, FileType::File)?;
    }
    let explain = |cause| explain(place, cause);
    let ((file_type, len), file) = if how.write {
        let (file, found) = open_for_writing(place, how).map_err(explain)?;
        ((found.file_type, if how.truncate { 0 } else { found.len }), file)
    } else {
        let file = place.dir.open_file(&place.name, how).map_err(|error| explain(error.into()))?;
        if file.is_known_regular() {
            return Ok(Opened { file, file_type: FileType::File, len: None });
        }
        (file.shape()?, file)
    };
    match file_type {
        FileType::File => {}
        FileType::Dir => place.judge(Access::Read, file_type)?,
        special => return Err(special_file(special)),
    }
    Ok(Opened { file, file_type, len: Some(len) })
}

fn open_for_writing(
    place: &Place<'_>,
    how: Open,
) -> Result<(Box<dyn backend::File>, Metadata), Cause> {
    place.judge(Access::Write, FileType::File)?;
    if how.create != Create::No && place.ending == Ending::Slash {
        return Err(OsError::IsDir.into());
    }
    let late = how.truncate && place.rights().no_hard_link_writes;
    let file = open_counted(place, Open { truncate: how.truncate && !late, ..how })?;
    let found = file.metadata()?;
    place.judge_links(&found)?;
    let safe = found.permissions.safe_for(found.file_type);
    if found.is_file() && safe != found.permissions {
        // The kernel drops these bits at the first write, except for root, who can always do this.
        let _ = file.set_permissions(safe);
    }
    if found.is_file() && late {
        file.set_len(0)?;
    }
    Ok((file, found))
}

/// Opens the file, and counts an entry only if this call is the one that makes it.
fn open_counted(place: &Place<'_>, how: Open) -> Result<Box<dyn backend::File>, Cause> {
    let quotas = &place.rights().quotas;
    let open = |create| place.dir.open_file(&place.name, Open { create, ..how });
    if how.create == Create::No || !quotas.counts(Meter::Entries) {
        return Ok(open(how.create)?);
    }
    if how.create == Create::IfMissing {
        match open(Create::No) {
            Err(error) if OsError::NoEntry.is(&error) => {}
            opened => return Ok(opened?),
        }
    }
    match quotas.create(|| open(Create::New)) {
        // It came into being just now; have the resolver look again.
        Err(cause) if cause.is(OsError::Exists) && how.create != Create::New => {
            Err(OsError::Loop.into())
        }
        made => made,
    }
}

/// The kernel has several errors for a special file that it will not open.
#[cold]
fn explain(place: &Place<'_>, cause: Cause) -> Cause {
    use ErrorKind::{Other, PermissionDenied, ResourceBusy, Unsupported};
    if matches!(cause.kind(), Other | PermissionDenied | ResourceBusy | Unsupported) {
        match place.dir.metadata(&place.name).map(|found| found.file_type) {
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
