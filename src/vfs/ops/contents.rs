//! Reading, writing and copying whole files.

use std::io::{self, Read, SeekFrom};
use std::ops::Range;

use super::counted::{Budget, FileQuotas};
use super::open::{Opened, Writable, open_for_reading, open_for_writing};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Open};
use crate::vfs::context::both;
use crate::vfs::policy::{Extent, Meter, Reservation};
use crate::vfs::resolve::{Components, Last, RealPath};
use crate::vfs::{At, Context};
use crate::{Access, ErrorKind, FileType, Metadata, Permissions};

/// An open file that can only be read, so its methods need no further policy check.
pub(crate) struct Reader(pub(super) Opened);

impl Context<'_> {
    #[inline(always)]
    pub(crate) fn open_reader(&self, at: At<'_>) -> Result<Reader, Cause> {
        self.resolve(at, Last::Follow, Components::Many, open_for_reading).map(Reader)
    }

    /// Creates a file with `data`, or replaces its contents. If a quota refuses the write, the old
    /// contents are kept.
    pub(crate) fn write(&self, at: At<'_>, data: &[u8]) -> Result<(), Cause> {
        let (Writable { file, quotas, .. }, mut budget) =
            self.open_whole(at, Open::CREATE, Extent::dense(data.len() as u64))?;
        quotas.write_all(&*file, data, 0, &mut budget)
    }

    /// Opens the file at `at`, sets its mode to `how.permissions`, and calls `store` with the open
    /// file and its old length. `store` must write no more than `extent`, which is charged to the
    /// quotas. Returns `false` without calling `store` if `accept` rejects the opened file's
    /// metadata.
    pub(super) fn replace_contents(
        &self,
        at: At<'_>,
        how: Open,
        extent: Extent,
        accept: impl FnOnce(&Metadata) -> bool,
        store: impl FnOnce(&dyn backend::File, u64) -> io::Result<()>,
    ) -> Result<bool, Cause> {
        let permissions = Permissions::from_mode(how.permissions).safe_for(FileType::File);
        let how = Open { truncate: false, append: false, permissions: permissions.mode(), ..how };
        let (Writable { file, found, quotas }, mut budget) = self.open_whole(at, how, extent)?;
        if !accept(&found) {
            return Ok(false);
        }
        // Set the mode before writing, so that the new contents are never readable under a wider
        // one.
        if found.permissions != permissions {
            file.set_permissions(permissions)?;
        }
        budget.bytes.spend(extent.data);
        let store = || store(&*file, found.len);
        quotas.resize(&*file, |_| extent.len, &mut budget.room, store).map(|()| true)
    }

    /// Copies a file's contents, holes and permissions, and returns its length.
    pub(crate) fn copy(&self, from: At<'_>, to: At<'_>) -> Result<u64, Cause> {
        self.begin_change();
        self.copy_from(self.open_source(from), to)
    }

    pub(super) fn open_source(&self, at: At<'_>) -> Result<CopySource, Cause> {
        self.resolve(at, Last::Follow, Components::Many, |dentry| {
            if dentry.is_masked() {
                // A masked file reads as empty, and this check refuses to copy it. The empty copy
                // could be mistaken for a backup, or replace real data.
                dentry.check(Access::Read, FileType::File)?;
            }
            let source = open_for_reading(dentry)?;
            if source.file_type.is_dir() {
                let why = "the source is a directory, not a regular file";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, why).into());
            }
            Ok(CopySource { original: source.file.metadata()?, file: source.file })
        })
    }

    pub(super) fn copy_from(
        &self,
        source: Result<CopySource, Cause>,
        to: At<'_>,
    ) -> Result<u64, Cause> {
        let CopySource { original, file: source } = match (source, to) {
            (failed @ Err(_), At::Path(start, to)) => {
                both(failed, self.mounts().locate(start, to, |_| Ok(())))?.0
            }
            (source, _) => source?,
        };
        let permissions = original.permissions.safe_for(FileType::File);
        let how = Open { truncate: false, permissions: permissions.mode(), ..Open::CREATE };
        let (len, ranges) = (original.len, data_ranges(&*source, &original)?);
        let data =
            ranges.as_ref().map_or(len, |all| all.iter().map(|part| part.end - part.start).sum());
        let (Writable { file: target, found, quotas }, mut budget) =
            self.open_whole(to, how, Extent { len, data })?;
        if found.id == original.id {
            return Err(Cause::new(ErrorKind::InvalidInput, "they are the same file"));
        }
        target.set_permissions(permissions)?;
        if found.len > 0 {
            quotas.set_len(&*target, 0, &mut budget.room)?;
        }
        copy_ranges(&*source, len, ranges, &*target, &quotas, &mut budget)
    }

    /// Opens a file that is to be written from its start, after reserving all of `extent` in the
    /// quotas.
    fn open_whole(
        &self,
        at: At<'_>,
        how: Open,
        extent: Extent,
    ) -> Result<(Writable, Budget), Cause> {
        self.begin_change();
        self.resolve(at, how.last(), Components::Many, |dentry| {
            let bytes = reserve_file(dentry, extent)?;
            let mut room = dentry.restrictions().quotas().begin(Meter::Usage);
            Ok((
                open_for_writing(self.mounts(), dentry, how, extent.len, &mut room)?,
                Budget { bytes, room },
            ))
        })
    }
}

/// Copies the bytes in `range` from `source` to `target`, stopping early at the end of `source`.
/// Both files must be positioned at `range.start`.
fn copy_range(
    source: &dyn backend::File,
    mut target: &dyn backend::File,
    range: Range<u64>,
    quotas: &FileQuotas,
    budget: &mut Budget,
) -> Result<u64, Cause> {
    const CHUNK: u64 = 64 << 10;
    let len = range.end - range.start;
    if !quotas.quotas.limits_bytes() {
        return Ok(match (source.host(), target.host()) {
            (Some(source), Some(target)) => {
                io::copy(&mut (&source.file).take(len), &mut &target.file)
            }
            _ => io::copy(&mut source.take(len), &mut target),
        }?);
    }
    let (mut chunk, mut copied) = (Vec::with_capacity(len.min(CHUNK) as usize), 0);
    while source.take((len - copied).min(CHUNK)).read_to_end(&mut chunk)? > 0 {
        quotas.write_all(target, &chunk, range.start + copied, budget)?;
        copied += chunk.len() as u64;
        chunk.clear();
    }
    Ok(copied)
}

/// Returns the ranges of a file that are not holes, or `None` if it has no holes.
fn data_ranges(file: &dyn backend::File, found: &Metadata) -> io::Result<Option<Vec<Range<u64>>>> {
    let (len, mut ranges, mut offset) = (found.len, Vec::new(), 0);
    if found.blocks.saturating_mul(512) >= len {
        return Ok(None);
    }
    while offset < len {
        let range = file.next_data(offset..len).unwrap_or(offset..len);
        offset = range.end;
        ranges.extend(Some(range).filter(|range| !range.is_empty()));
    }
    file.seek(SeekFrom::Start(0))?;
    Ok((ranges.first() != Some(&(0..len))).then_some(ranges))
}

/// Copies `ranges` of `source`, which is `len` bytes long, to the empty file `target`. If `ranges`
/// is `None`, copies all of `source`.
fn copy_ranges(
    source: &dyn backend::File,
    len: u64,
    ranges: Option<Vec<Range<u64>>>,
    target: &dyn backend::File,
    quotas: &FileQuotas,
    budget: &mut Budget,
) -> Result<u64, Cause> {
    let Some(ranges) = ranges else {
        // Under a quota, copy no more than was reserved, even if the source grows.
        let end = if quotas.quotas.limits_bytes() { len } else { u64::MAX };
        return copy_range(source, target, 0..end, quotas, budget);
    };
    for range in ranges {
        source.seek(SeekFrom::Start(range.start))?;
        target.seek(SeekFrom::Start(range.start))?;
        copy_range(source, target, range, quotas, budget)?;
    }
    quotas.set_len(target, len, &mut budget.room).map(|()| len)
}

/// Copies the data and holes of `source`, whose metadata is `found`, to the empty file `target`.
pub(super) fn copy_data(
    source: &dyn backend::File,
    found: &Metadata,
    target: &dyn backend::File,
    quotas: &FileQuotas,
) -> Result<u64, Cause> {
    let (ranges, mut budget) = (data_ranges(source, found)?, Budget::new(&quotas.quotas));
    copy_ranges(source, found.len, ranges, target, quotas, &mut budget)
}

/// A file that is to be copied.
pub(super) struct CopySource {
    file: Box<dyn backend::File>,
    original: Metadata,
}

fn reserve_file(path: &RealPath<'_>, extent: Extent) -> Result<Reservation, Cause> {
    // If both a rule and a quota refuse the write, report the rule, which is more informative.
    let reserved = path.restrictions().quotas().reserve_file(extent);
    reserved.or_else(|exceeded| path.check(Access::Write, FileType::File).and(Err(exceeded)))
}

impl Reader {
    pub(crate) fn metadata(&self) -> io::Result<Metadata> {
        self.0.file.metadata()
    }

    /// Reads the whole file, up to `limit` bytes. The reported length is only a hint: it may have
    /// changed, or be wrong, as in `/proc`.
    #[inline]
    pub(crate) fn read_to_end(self, limit: u64) -> Result<Vec<u8>, Cause> {
        let Opened { file, file_type, len } = self.0;
        if file_type.is_dir() {
            return Err(OsError::IsDir.into());
        }
        let too_large = || {
            let why = format!("the file is larger than the read limit of {limit} bytes");
            Cause::new(ErrorKind::FileTooLarge, why)
        };
        let len = len.map_or_else(|| file.type_and_len().map(|(_, len)| len), Ok)?;
        let expected = usize::try_from(len).ok().filter(|_| len <= limit).ok_or_else(too_large)?;
        // Read into a buffer one byte longer than expected. A read that returns exactly the
        // expected length has then reached the end of the file, and no second read is needed.
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(expected.saturating_add(1)).map_err(io::Error::from)?;
        bytes.resize(expected + 1, 0);
        let first = match file.read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => None,
            read => Some(read?),
        };
        bytes.truncate(first.unwrap_or(0));
        if first != Some(expected) {
            let room = limit.saturating_add(1).saturating_sub(bytes.len() as u64);
            (&*file).take(room).read_to_end(&mut bytes)?;
        }
        if bytes.len() as u64 > limit { Err(too_large()) } else { Ok(bytes) }
    }

    /// Returns whether every write to the file updates its `ctime`.
    pub(crate) fn has_reliable_ctime(&self) -> bool {
        self.0.file.host().is_some_and(backend::disk::has_reliable_ctime)
    }
}
