//! Reading, writing and copying whole files.

use std::io::{self, Read, Write};

use super::open::{Opened, open_for_reading, open_for_writing};
use crate::error::{Cause, OsError};
use crate::metadata::FileId;
use crate::vfs::backend::{self, Open, sparse};
use crate::vfs::context::both;
use crate::vfs::lock::Key;
use crate::vfs::policy::{Extent, Reservation};
use crate::vfs::resolve::{Last, Reach, RealPath};
use crate::vfs::tree::Contents;
use crate::vfs::{At, Context};
use crate::{Access, ErrorKind, FileType, Metadata, Permissions};

/// A file that can be read and in no way changed, and so needs no further check.
pub(crate) struct Reader(Opened);

impl Context<'_> {
    #[inline(always)]
    pub(crate) fn open_reader(&self, at: At<'_>) -> Result<Reader, Cause> {
        self.resolve(at, Last::Follow, Reach::Path, open_for_reading).map(Reader)
    }

    /// Makes or replaces a file's contents. If a quota refuses them, the old ones stay.
    pub(crate) fn write(&self, at: At<'_>, data: &[u8]) -> Result<(), Cause> {
        let (file, found, bytes) =
            self.open_whole(at, Open::CREATE, Extent::dense(data.len() as u64))?;
        Ok(Counted::new(&*file, found.id, bytes).write_all(data)?)
    }

    /// Gives a file sparse contents and permissions, unless `accept` turns down what `how` has opened.
    pub(crate) fn write_contents(
        &self,
        at: At<'_>,
        how: Open,
        contents: &Contents,
        accept: impl FnOnce(&Metadata) -> bool,
    ) -> Result<bool, Cause> {
        let permissions = Permissions::from_mode(how.permissions).safe_for(FileType::File);
        let how = Open { truncate: false, append: false, permissions: permissions.mode(), ..how };
        let (file, found, mut bytes) = self.open_whole(at, how, sparse::extent(contents))?;
        if !accept(&found) {
            return Ok(false);
        }
        // First, so that the old bytes never lie under a wider mode.
        if found.permissions != permissions {
            file.set_permissions(permissions)?;
        }
        bytes.spend(bytes.unspent());
        let _size = bytes.quotas.limits_size().then(|| Key::Size(found.id).lock());
        sparse::store(&*file, found.len, contents)?;
        Ok(true)
    }

    /// Copies a file's contents and permissions, and gives the number of bytes.
    pub(crate) fn copy(&self, from: At<'_>, to: At<'_>) -> Result<u64, Cause> {
        self.begin_change();
        let source = self.resolve(from, Last::Follow, Reach::Path, |dentry| {
            if dentry.is_masked() {
                // A copy of its emptiness could be taken for a backup, or replace real data.
                dentry.check(Access::Read, FileType::File)?;
            }
            let source = open_for_reading(dentry)?;
            if source.file_type.is_dir() {
                let why = "the source is a directory, not a regular file";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, why).into());
            }
            Ok((source.file.metadata()?, source.file))
        });
        let (original, source) = match (source, to) {
            (failed @ Err(_), At::Path(start, to)) => {
                both(failed, self.mounts().locate(start, to, |_| Ok(())))?.0
            }
            (source, _) => source?,
        };
        let permissions = original.permissions.safe_for(FileType::File);
        let how = Open { truncate: false, permissions: permissions.mode(), ..Open::CREATE };
        let (target, found, bytes) = self.open_whole(to, how, Extent::dense(original.len))?;
        if found.id == original.id {
            return Err(Cause::new(ErrorKind::InvalidInput, "they are the same file"));
        }
        target.set_permissions(permissions)?;
        if found.len > 0 {
            target.set_len(0)?;
        }
        let (mut source, mut target) = (&*source, &*target);
        Ok(match (source.host(), target.host()) {
            // No more than was reserved, even if the source grows.
            _ if !bytes.quotas.is_empty() => {
                io::copy(&mut source.take(original.len), &mut Counted::new(target, found.id, bytes))
            }
            (Some(mut source), Some(mut target)) => io::copy(&mut source, &mut target),
            _ => io::copy(&mut source, &mut target),
        }?)
    }

    /// Opens a file that is to be written from its start, once the quotas have agreed to all of it.
    fn open_whole(
        &self,
        at: At<'_>,
        how: Open,
        extent: Extent,
    ) -> Result<(Box<dyn backend::File>, Metadata, Reservation), Cause> {
        self.begin_change();
        self.resolve(at, how.last(), Reach::Path, |dentry| {
            let bytes = reserve_file(dentry, extent)?;
            let (file, found) = open_for_writing(dentry, how)?;
            Ok((file, found, bytes))
        })
    }
}

fn reserve_file(path: &RealPath<'_>, extent: Extent) -> Result<Reservation, Cause> {
    // A rule's refusal says more than a quota's.
    let reserved = path.restrictions().quotas().reserve_file(extent);
    reserved.or_else(|exceeded| path.check(Access::Write, FileType::File).and(Err(exceeded)))
}

impl Reader {
    pub(crate) fn metadata(&self) -> io::Result<Metadata> {
        self.0.file.metadata()
    }

    /// Reads all of a file, whose length may have changed or may be a fiction, as in `/proc`.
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
        // With room for one byte more, a read of exactly the expected length has met the end.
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

    /// The first `len` bytes with their holes, or `None` if they would cost more than `room`.
    pub(crate) fn load(&self, len: u64, room: u64) -> io::Result<Option<Contents>> {
        sparse::load(&*self.0.file, len, room)
    }

    /// Whether the file, which is as long as `contents`, is known to hold them.
    pub(crate) fn holds(&self, contents: &Contents) -> io::Result<bool> {
        sparse::holds(&*self.0.file, contents)
    }

    /// Whether every write to the file moves its time of change.
    pub(crate) fn has_reliable_ctime(&self) -> bool {
        self.0.file.host().is_some_and(backend::disk::has_reliable_ctime)
    }
}

/// Writes to a file, spending exactly what reaches it.
pub(super) struct Counted<'a> {
    file: &'a dyn backend::File,
    /// Under a size limit, another thread's append must not be measured in the middle of a write.
    size_lock: Option<Key>,
    bytes: Reservation,
}

impl<'a> Counted<'a> {
    fn new(file: &'a dyn backend::File, id: FileId, bytes: Reservation) -> Self {
        Self { file, size_lock: bytes.quotas.limits_size().then_some(Key::Size(id)), bytes }
    }

    /// For a file that nobody else can have open.
    pub(super) fn private(file: &'a dyn backend::File, bytes: Reservation) -> Self {
        Self { file, size_lock: None, bytes }
    }
}

impl Write for Counted<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let _size = self.size_lock.map(Key::lock);
        let written = self.file.write(data)?;
        self.bytes.spend(written as u64);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
