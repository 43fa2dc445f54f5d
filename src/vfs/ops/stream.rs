//! Reading and writing a whole file a piece at a time, skipping its holes.

use std::io::{self, Read, SeekFrom, Write};
use std::ops::Range;

use super::Reader;
use crate::Metadata;
use crate::error::Cause;
use crate::vfs::backend::{self, Open};
use crate::vfs::policy::Extent;
use crate::vfs::{At, Context};

const CHUNK: u64 = 64 << 10;

impl Reader {
    /// Reads the first `len` bytes of the file in order, skipping holes, and calls `take` with the
    /// offset and the data of each piece. Returns `len`, or the file's length if the file ends
    /// sooner.
    pub(crate) fn stream<E: From<io::Error>>(
        &self,
        len: u64,
        mut take: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<u64, E> {
        let file = &*self.0.file;
        let (mut buffer, mut offset) = (Vec::with_capacity(len.min(CHUNK) as usize), 0);
        while offset < len {
            let mut end = len;
            // On disk, reading a small file whole is quicker than asking for its holes.
            if len > CHUNK || file.host().is_none() {
                Range { start: offset, end } = file.next_data(offset..len).unwrap_or(offset..len);
                file.seek(SeekFrom::Start(offset))?;
            }
            while offset < end {
                let wanted = (end - offset).min(CHUNK);
                buffer.clear();
                let count = file.take(wanted).read_to_end(&mut buffer)? as u64;
                take(offset, &buffer)?;
                offset += count;
                if count < wanted {
                    return Ok(offset);
                }
            }
        }
        Ok(len)
    }
}

impl Context<'_> {
    /// Replaces a file's contents with the pieces that `fill` writes, and sets its permissions.
    /// Returns `false`, with nothing changed, if `accept` rejects the file that was opened.
    pub(crate) fn write_stream(
        &self,
        at: At<'_>,
        how: Open,
        extent: Extent,
        accept: impl FnOnce(&Metadata) -> bool,
        fill: impl FnOnce(&mut SparseWriter<'_>) -> io::Result<()>,
    ) -> Result<bool, Cause> {
        self.replace_contents(at, how, extent, accept, |file, old_len| {
            let mut writer = SparseWriter { file, position: 0, old_len, left: extent };
            fill(&mut writer)?;
            writer.finish()
        })
    }
}

/// Overwrites a file in order from its start, and refuses to write more than was reserved in the
/// quotas.
pub(crate) struct SparseWriter<'a> {
    file: &'a dyn backend::File,
    position: u64,
    /// The file's length before it was overwritten, or 0 once the old contents have been truncated.
    old_len: u64,
    /// `len` is the file's final length, and `data` is how many more bytes may be written.
    left: Extent,
}

impl SparseWriter<'_> {
    /// Writes `data` at `offset`, which must not be before the end of the previous write. Any gap
    /// between the two writes becomes a hole.
    pub(crate) fn write_at(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let (count, end) = (data.len() as u64, offset.saturating_add(data.len() as u64));
        if offset < self.position || end > self.left.len || count > self.left.data {
            let why = "the data does not fit the file's recorded size";
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        if offset != self.position {
            self.drop_old_bytes()?;
            self.file.seek(SeekFrom::Start(offset))?;
        }
        self.file.write_all(data)?;
        (self.position, self.left.data) = (end, self.left.data - count);
        Ok(())
    }

    fn drop_old_bytes(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.old_len) > self.position {
            self.file.set_len(self.position)?;
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<()> {
        self.drop_old_bytes()?;
        if self.position == self.left.len { Ok(()) } else { self.file.set_len(self.left.len) }
    }
}
