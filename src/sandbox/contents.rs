//! Reading, writing and copying whole files.

use std::io::{self, Read, Write};
use std::path::Path;

use super::call::both;
use super::open::{Opened, open_at};
use super::{Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Open};
use crate::vfs::policy::{Meter, Reservation};
use crate::vfs::resolve::{Last, Reach, Site};
use crate::{Access, ErrorKind, FileType, Operation, Result};

impl Sandbox {
    /// Reads a whole file, as [`std::fs::read`] does.
    ///
    /// A file past the [read limit](Self::with_read_limit), 1 GiB by default, fails with
    /// [`ErrorKind::FileTooLarge`] before anything is allocated.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.read_as(path.as_ref(), Ok)
    }

    /// Reads a whole file as UTF-8, as [`std::fs::read_to_string`] does, up to the read limit.
    pub fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        let not_text = |_| Cause::new(ErrorKind::InvalidData, "the file is not valid UTF-8");
        self.read_as(path.as_ref(), |bytes| String::from_utf8(bytes).map_err(not_text))
    }

    #[inline]
    fn read_as<T>(
        &self,
        path: &Path,
        convert: impl FnOnce(Vec<u8>) -> Result<T, Cause>,
    ) -> Result<T> {
        self.perform(Operation::Read, Intent::Look, path, |call| {
            let opened =
                call.resolve(path, Last::Follow, Reach::Path, |at| open_at(at, Open::READ))?;
            convert(read_whole(&opened, self.inner.read_limit)?)
        })
    }

    /// Makes or replaces a file's contents, as [`std::fs::write`] does. If a quota refuses it, the
    /// old contents stay. A crash or a full disk may leave a part: see
    /// [`write_atomic`](Self::write_atomic).
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let (path, contents) = (path.as_ref(), contents.as_ref());
        self.perform(Operation::Write, Intent::Change, path, |call| {
            let (opened, bytes) = call.resolve(path, Last::Create, Reach::Path, |place| {
                let bytes = reserve_file(place, contents.len() as u64)?;
                Ok((open_at(place, Open::CREATE)?, bytes))
            })?;
            Ok(Spending { file: &*opened.file, bytes }.write_all(contents)?)
        })
    }

    /// Copies a file's contents and permissions, as [`std::fs::copy`] does, and gives the number of
    /// bytes. Setuid and setgid are not copied. A copy onto the same file fails with
    /// [`ErrorKind::InvalidInput`] and changes nothing.
    pub fn copy(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<u64> {
        let (from, to) = (from.as_ref(), to.as_ref());
        self.perform_between(Operation::Copy, Intent::Change, from, Some(to), |call| {
            let source = call.resolve(from, Last::Follow, Reach::Path, |place| {
                let source = open_at(place, Open::READ)?;
                if source.file_type.is_dir() {
                    let why = "the source is a directory, not a regular file";
                    return Err(io::Error::new(io::ErrorKind::InvalidInput, why).into());
                }
                Ok((source.file.metadata()?, source))
            });
            let (original, source) = match source {
                Ok(source) => source,
                failed => both(failed, call.view.locate(to, |_| Ok(())))?.0,
            };
            let permissions = original.permissions.safe_for(FileType::File);
            let how = Open { truncate: false, permissions: permissions.mode(), ..Open::CREATE };
            let (target, bytes) = call.resolve(to, Last::Create, Reach::Path, |place| {
                let bytes = reserve_file(place, original.len)?;
                Ok((open_at(place, how)?, bytes))
            })?;
            if target.file.metadata()?.id == original.id {
                return Err(Cause::new(ErrorKind::InvalidInput, "they are the same file"));
            }
            target.file.set_permissions(permissions)?;
            if target.len()? > 0 {
                target.file.set_len(0)?;
            }
            Ok(copy_contents(&*source.file, &*target.file, bytes)?)
        })
    }
}

/// Reads all of a file, whose length may have changed or may be a fiction, as in `/proc`.
#[inline]
pub(crate) fn read_whole(opened: &Opened, limit: u64) -> Result<Vec<u8>, Cause> {
    if opened.file_type.is_dir() {
        return Err(OsError::IsDir.into());
    }
    let too_large = || {
        let why = format!("the file is larger than the read limit of {limit} bytes");
        Cause::new(ErrorKind::FileTooLarge, why)
    };
    let expected = usize::try_from(opened.len()?).ok().filter(|&len| len as u64 <= limit);
    let expected = expected.ok_or_else(too_large)?;
    // With room for one byte more, a read of exactly the expected length has met the end.
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(expected.saturating_add(1)).map_err(io::Error::from)?;
    bytes.resize(expected + 1, 0);
    let first = match opened.file.read(&mut bytes) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => None,
        read => Some(read?),
    };
    bytes.truncate(first.unwrap_or(0));
    if first != Some(expected) {
        let room = limit.saturating_add(1).saturating_sub(bytes.len() as u64);
        (&*opened.file).take(room).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > limit { Err(too_large()) } else { Ok(bytes) }
}

/// Sets aside a whole file's bytes, before anything of the old file is lost.
pub(super) fn reserve_file(site: &Site<'_>, len: u64) -> Result<Reservation, Cause> {
    let quotas = &site.rights().quotas;
    if !quotas.is_empty() {
        // A rule's refusal says more than a quota's.
        site.judge(Access::Write, FileType::File)?;
    }
    quotas.admit_size(len)?;
    quotas.reserve(Meter::Bytes, len)
}

/// Under a quota, copies no more than was reserved, even if the source grows.
fn copy_contents(
    mut source: &dyn backend::File,
    mut target: &dyn backend::File,
    bytes: Reservation,
) -> io::Result<u64> {
    match (source.host(), target.host()) {
        _ if !bytes.quotas.is_empty() => {
            io::copy(&mut source.take(bytes.unspent()), &mut Spending { file: target, bytes })
        }
        (Some(mut source), Some(mut target)) => io::copy(&mut source, &mut target),
        _ => io::copy(&mut source, &mut target),
    }
}

/// Writes to a file, spending exactly what reaches it.
pub(super) struct Spending<'a> {
    pub(super) file: &'a dyn backend::File,
    pub(super) bytes: Reservation,
}

impl Write for Spending<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let written = {
            let _sizes = self.bytes.quotas.hold_sizes();
            self.file.write(data)?
        };
        self.bytes.spend(written as u64);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
