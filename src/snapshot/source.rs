//! Where the bytes of a snapshot's files are: in the snapshot itself, or in a checkpoint store.

use std::io;

use crate::Metadata;
use crate::error::Cause;
use crate::tree::Contents;
use crate::vfs::policy::Extent;
use crate::vfs::{At, Context, Open, Reader};

/// A regular file in a snapshot.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Recorded<'a> {
    /// The file's hash, if it is in a checkpoint store. `contents` then has only the length.
    pub(crate) digest: Option<&'a [u8; 32]>,
    pub(crate) contents: &'a Contents,
}

pub(crate) trait Source {
    /// Reads up to `limit` bytes from the start of `file`.
    fn read(&self, file: Recorded<'_>, limit: usize) -> io::Result<Vec<u8>>;

    /// Whether `live`, which has the same length as `file`, is known to hold the same bytes.
    fn is_in(&self, file: Recorded<'_>, live: &Reader) -> Result<bool, Cause>;

    /// Returns the length of `file`, and how many bytes of data [`Self::write`] will write for it.
    fn extent(&self, file: Recorded<'_>) -> Result<Extent, Cause>;

    /// Writes the contents of `file` to the entry at `at`. `how`, `accept` and the result are as in
    /// [`Context::write_stream`].
    fn write(
        &self,
        file: Recorded<'_>,
        cx: &Context<'_>,
        at: At<'_>,
        how: Open,
        accept: &dyn Fn(&Metadata) -> bool,
    ) -> Result<bool, Cause>;
}

/// A [`Source`] that reads the contents stored in the snapshot itself.
pub(super) struct InMemory;

impl Source for InMemory {
    fn read(&self, file: Recorded<'_>, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; file.contents.len().min(limit as u64) as usize];
        file.contents.read_at(0, &mut bytes);
        Ok(bytes)
    }

    fn is_in(&self, file: Recorded<'_>, live: &Reader) -> Result<bool, Cause> {
        let (contents, mut checked) = (file.contents, 0);
        let end = live.stream(contents.len(), |offset, data| {
            let hole = std::mem::replace(&mut checked, offset + data.len() as u64)..offset;
            let is_same = contents.is_zero(hole) && contents.matches(offset, data);
            if is_same { Ok(()) } else { Err(None) }
        });
        match end {
            Ok(end) => Ok(end == contents.len() && contents.is_zero(checked..end)),
            Err(None::<io::Error>) => Ok(false),
            Err(Some(error)) => Err(error.into()),
        }
    }

    fn extent(&self, file: Recorded<'_>) -> Result<Extent, Cause> {
        let data = file.contents.pieces().map(|(_, data)| data.len() as u64).sum();
        Ok(Extent { len: file.contents.len(), data })
    }

    fn write(
        &self,
        file: Recorded<'_>,
        cx: &Context<'_>,
        at: At<'_>,
        how: Open,
        accept: &dyn Fn(&Metadata) -> bool,
    ) -> Result<bool, Cause> {
        cx.write_stream(at, how, self.extent(file)?, accept, |writer| {
            // Adjacent pages are joined, to save system calls.
            let (mut start, mut joined) = (0, Vec::new());
            for (offset, page) in file.contents.pieces() {
                if offset != start + joined.len() as u64 || joined.len() >= 64 << 10 {
                    writer.write_at(start, &joined)?;
                    joined.clear();
                    start = offset;
                }
                joined.extend_from_slice(page);
            }
            writer.write_at(start, &joined)
        })
    }
}
