//! One call on a sandbox as a value, so that sequences of calls can be generated and replayed.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::{DirBuilder, DirEntry, FileTimes, FileType, OpenOptions, Permissions, Sandbox};

/// A call of the [`Sandbox`] method of the same name, with its arguments in the same order.
///
/// ```
/// use beneath::testing::{Op, Reply};
///
/// let fs = beneath::Sandbox::temp()?;
/// Op::Write("a".into(), b"hi".to_vec()).apply(&fs)?;
/// assert_eq!(Op::Read("a".into()).apply(&fs)?, Reply::Contents(b"hi".to_vec()));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "most variants would only repeat their name")]
pub enum Op {
    Read(PathBuf),
    Write(PathBuf, Vec<u8>),
    WriteAtomic(PathBuf, Vec<u8>),
    /// Opens with `append` and `create`, and writes.
    Append(PathBuf, Vec<u8>),
    /// Opens with `write` and `create_new`, and writes.
    CreateNew(PathBuf, Vec<u8>),
    /// Opens with `write`, and sets the length.
    SetLen(PathBuf, u64),
    Copy(PathBuf, PathBuf),
    Metadata(PathBuf),
    SymlinkMetadata(PathBuf),
    TryExists(PathBuf),
    ValidatePath(PathBuf),
    ReadDir(PathBuf),
    Walk(PathBuf),
    CreateDir(PathBuf),
    CreateDirAll(PathBuf),
    RemoveFile(PathBuf),
    RemoveDir(PathBuf),
    RemoveDirAll(PathBuf),
    Rename(PathBuf, PathBuf),
    RenameNoreplace(PathBuf, PathBuf),
    Symlink(PathBuf, PathBuf),
    ReadLink(PathBuf),
    HardLink(PathBuf, PathBuf),
    /// With a Unix mode.
    SetPermissions(PathBuf, u32),
    /// With the time of modification, in seconds since 1970.
    SetTimes(PathBuf, u32),
    /// Opens with `write` and `create`, and writes at the offset.
    WriteAt(PathBuf, u64, Vec<u8>),
    /// Opens with `write`, and allocates this many bytes from the start.
    Allocate(PathBuf, u64),
    /// `create_atomic`, a write, and `commit_noreplace`.
    CommitNoreplace(PathBuf, Vec<u8>),
    /// Writes to the file, and reads that back.
    TempfileIn(PathBuf, Vec<u8>),
    /// With a Unix mode.
    CreateDirWith(PathBuf, u32),
    /// As `SetTimes`.
    SetSymlinkTimes(PathBuf, u32),
    /// With neither an owner nor a group, which any user may ask for.
    Chown(PathBuf),
    /// Of the attribute `user.test`.
    SetXattr(PathBuf, Vec<u8>),
    /// Of the attribute `user.test`. If there is none, it gives `Exists(false)`.
    GetXattr(PathBuf),
}

/// What an [`Op`] gave, without what differs between two faithful filesystems, such as the root's
/// path, the order of entries and the size of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply {
    /// It has no result.
    Done,
    /// A file's bytes, or an attribute's.
    Contents(Vec<u8>),
    /// The number of bytes copied.
    Copied(u64),
    /// Whether the path exists.
    Exists(bool),
    /// A link's target, or a location relative to the root.
    Path(PathBuf),
    /// Sorted, and relative to the directory that was listed.
    Entries(Vec<(PathBuf, FileType)>),
    /// The type, the permissions and, except for a directory, the length and the number of links.
    Metadata(FileType, Permissions, Option<(u64, u64)>),
}

impl Op {
    /// The name of the extended attribute that operations use.
    const XATTR: &str = "user.test";

    /// Makes the call.
    ///
    /// # Errors
    ///
    /// Those of the call. An error holds the sandbox's [`Error`](crate::Error), for
    /// [`io::Error::downcast`], unless it came from the open file.
    pub fn apply(&self, sandbox: &Sandbox) -> io::Result<Reply> {
        let mut options = OpenOptions::new();
        match self {
            Self::Read(path) => return Ok(Reply::Contents(sandbox.read(path)?)),
            Self::Copy(from, to) => return Ok(Reply::Copied(sandbox.copy(from, to)?)),
            Self::Metadata(path) => return Ok(describe(&sandbox.metadata(path)?)),
            Self::SymlinkMetadata(path) => return Ok(describe(&sandbox.symlink_metadata(path)?)),
            Self::TryExists(path) => return Ok(Reply::Exists(sandbox.try_exists(path)?)),
            Self::ReadLink(path) => return Ok(Reply::Path(sandbox.read_link(path)?)),
            Self::ReadDir(path) => return list(sandbox.read_dir(path)?),
            Self::Walk(path) => return list(sandbox.walk(path)?),
            Self::ValidatePath(path) => {
                let location = sandbox.validate_path(path)?;
                let relative = location.strip_prefix(sandbox.root()).unwrap_or(&location);
                return Ok(Reply::Path(relative.to_owned()));
            }
            Self::GetXattr(path) => {
                let value = sandbox.get_xattr(path, Self::XATTR)?;
                return Ok(value.map_or(Reply::Exists(false), Reply::Contents));
            }
            Self::TempfileIn(dir, data) => {
                let (mut file, mut read) = (sandbox.tempfile_in(dir)?, vec![0; data.len()]);
                file.write_all(data)?;
                file.read_exact_at(&mut read, 0)?;
                return Ok(Reply::Contents(read));
            }
            Self::Write(path, data) => sandbox.write(path, data)?,
            Self::WriteAtomic(path, data) => sandbox.write_atomic(path, data)?,
            Self::Append(path, data) => {
                sandbox.open_with(path, options.append(true).create(true))?.write_all(data)?;
            }
            Self::CreateNew(path, data) => {
                sandbox.open_with(path, options.write(true).create_new(true))?.write_all(data)?;
            }
            Self::SetLen(path, len) => {
                sandbox.open_with(path, options.write(true))?.set_len(*len)?
            }
            Self::CreateDir(path) => sandbox.create_dir(path)?,
            Self::CreateDirAll(path) => sandbox.create_dir_all(path)?,
            Self::RemoveFile(path) => sandbox.remove_file(path)?,
            Self::RemoveDir(path) => sandbox.remove_dir(path)?,
            Self::RemoveDirAll(path) => sandbox.remove_dir_all(path)?,
            Self::Rename(from, to) => sandbox.rename(from, to)?,
            Self::RenameNoreplace(from, to) => sandbox.rename_noreplace(from, to)?,
            Self::Symlink(target, link) => sandbox.symlink(target, link)?,
            Self::HardLink(original, link) => sandbox.hard_link(original, link)?,
            Self::SetPermissions(path, mode) => {
                sandbox.set_permissions(path, Permissions::from_mode(*mode))?;
            }
            Self::SetTimes(path, seconds) => sandbox.set_times(path, modified_at(*seconds))?,
            Self::SetSymlinkTimes(path, seconds) => {
                sandbox.set_symlink_times(path, modified_at(*seconds))?
            }
            Self::WriteAt(path, offset, data) => {
                sandbox
                    .open_with(path, options.write(true).create(true))?
                    .write_all_at(data, *offset)?;
            }
            Self::Allocate(path, len) => {
                sandbox.open_with(path, options.write(true))?.allocate(0, *len)?
            }
            Self::CommitNoreplace(path, data) => {
                let mut file = sandbox.create_atomic(path)?;
                file.write_all(data)?;
                file.commit_noreplace()?;
            }
            Self::CreateDirWith(path, mode) => {
                sandbox.create_dir_with(path, DirBuilder::new().mode(*mode))?
            }
            Self::Chown(path) => sandbox.chown(path, None, None)?,
            Self::SetXattr(path, value) => sandbox.set_xattr(path, Self::XATTR, value)?,
        }
        Ok(Reply::Done)
    }

    /// The paths that it resolves, in order. A symlink's target is only text, and is not one.
    pub fn paths_mut(&mut self) -> Vec<&mut PathBuf> {
        match self {
            Self::Copy(from, to)
            | Self::Rename(from, to)
            | Self::RenameNoreplace(from, to)
            | Self::HardLink(from, to) => vec![from, to],
            Self::Read(path)
            | Self::Write(path, _)
            | Self::WriteAtomic(path, _)
            | Self::Append(path, _)
            | Self::CreateNew(path, _)
            | Self::SetLen(path, _)
            | Self::Metadata(path)
            | Self::SymlinkMetadata(path)
            | Self::TryExists(path)
            | Self::ValidatePath(path)
            | Self::ReadDir(path)
            | Self::Walk(path)
            | Self::CreateDir(path)
            | Self::CreateDirAll(path)
            | Self::RemoveFile(path)
            | Self::RemoveDir(path)
            | Self::RemoveDirAll(path)
            | Self::Symlink(_, path)
            | Self::ReadLink(path)
            | Self::SetPermissions(path, _)
            | Self::SetTimes(path, _)
            | Self::WriteAt(path, ..)
            | Self::Allocate(path, _)
            | Self::CommitNoreplace(path, _)
            | Self::TempfileIn(path, _)
            | Self::CreateDirWith(path, _)
            | Self::SetSymlinkTimes(path, _)
            | Self::Chown(path)
            | Self::SetXattr(path, _)
            | Self::GetXattr(path) => vec![path],
        }
    }

    /// One of each kind on `path`, the simplest first. Those with two paths come twice, with
    /// `other` at either end.
    pub fn all_on(path: impl Into<PathBuf>, other: impl Into<PathBuf>) -> Vec<Self> {
        let (path, other) = (path.into(), other.into());
        let mut ops: Vec<_> =
            (0..KINDS).map(|kind| Self::pick(kind, &path, &other, b"new", 1)).collect();
        for mut op in ops.clone() {
            if let [from, to] = &mut *op.paths_mut() {
                std::mem::swap(*from, *to);
                ops.push(op);
            }
        }
        ops
    }

    /// The operation numbered `kind`, which takes what it needs of the other arguments.
    pub(super) fn pick(kind: u8, path: &Path, other: &Path, data: &[u8], number: u8) -> Self {
        let (path, other, data) = (path.to_owned(), other.to_owned(), data.to_vec());
        let mode = MODES[usize::from(number) % MODES.len()];
        match kind % KINDS {
            0 => Self::Read(path),
            1 => Self::Write(path, data),
            2 => Self::CreateDir(path),
            3 => Self::Symlink(other, path),
            4 => Self::Rename(path, other),
            5 => Self::RemoveFile(path),
            6 => Self::RemoveDir(path),
            7 => Self::Metadata(path),
            8 => Self::SymlinkMetadata(path),
            9 => Self::TryExists(path),
            10 => Self::ReadLink(path),
            11 => Self::ReadDir(path),
            12 => Self::Walk(path),
            13 => Self::ValidatePath(path),
            14 => Self::HardLink(path, other),
            15 => Self::Copy(path, other),
            16 => Self::RenameNoreplace(path, other),
            17 => Self::CreateDirAll(path),
            18 => Self::RemoveDirAll(path),
            19 => Self::Append(path, data),
            20 => Self::CreateNew(path, data),
            21 => Self::WriteAtomic(path, data),
            22 => Self::SetLen(path, number.into()),
            23 => Self::SetTimes(path, number.into()),
            24 => Self::SetPermissions(path, mode),
            25 => Self::WriteAt(path, (number / 8).into(), data),
            26 => Self::Allocate(path, u64::from(number % 4) * 64 + 1),
            27 => Self::CommitNoreplace(path, data),
            28 => Self::TempfileIn(path, data),
            29 => Self::CreateDirWith(path, mode),
            30 => Self::SetSymlinkTimes(path, number.into()),
            31 => Self::Chown(path),
            32 => Self::SetXattr(path, data),
            _ => Self::GetXattr(path),
        }
    }
}

pub(super) const KINDS: u8 = 34;
const MODES: [u32; 10] = [0o755, 0o700, 0o644, 0o600, 0o500, 0o400, 0o300, 0o000, 0o1777, 0o6755];

fn modified_at(seconds: u32) -> FileTimes {
    FileTimes::new().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()))
}

fn describe(found: &crate::Metadata) -> Reply {
    let sizes = (!found.is_dir()).then_some((found.len, found.nlink));
    Reply::Metadata(found.file_type, found.permissions, sizes)
}

fn list(entries: impl Iterator<Item = crate::Result<DirEntry>>) -> io::Result<Reply> {
    let relative = |entry: DirEntry| {
        let names = entry.path().iter();
        let above = names.clone().count() - entry.depth();
        (names.skip(above).collect::<PathBuf>(), entry.file_type())
    };
    let mut entries =
        entries.map(|entry| entry.map(relative)).collect::<crate::Result<Vec<_>>>()?;
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(Reply::Entries(entries))
}
