//! Cutting a file into chunks, and putting it together again. One chunk is in memory at a time.

use std::io;

use super::format::{self, Blob, Chunk};
use super::store::{Digest, Lookup, damaged};
use crate::vfs::Reader;
use crate::vfs::policy::Extent;

/// The size of a chunk, 4 KiB less than 256 KiB. redb rounds the space for a large value up to a
/// power of two, so this margin lets an incompressible chunk fit in 256 KiB.
const CHUNK: u64 = 252 << 10;

/// The unit in which zeros are restored as holes.
const BLOCK: usize = 4096;

/// Reads up to `len` bytes of a file that was just opened, and hands each object to `put`. A hole
/// and zeros give the same result.
pub(super) fn read(
    file: &Reader,
    len: u64,
    put: &mut dyn FnMut(&[u8]) -> io::Result<Digest>,
) -> io::Result<Blob> {
    let mut splitter = Splitter { put, chunks: Vec::new(), start: 0, buffer: Vec::new() };
    let len = file.stream(len, |offset, data| splitter.push(offset, data))?;
    splitter.flush()?;
    let digest = match &*splitter.chunks {
        chunks if len > CHUNK => put(&format::encode(chunks)?)?,
        [only] => only.digest,
        _ => put(&[])?,
    };
    Ok(Blob { len, digest })
}

struct Splitter<'a> {
    put: &'a mut dyn FnMut(&[u8]) -> io::Result<Digest>,
    chunks: Vec<Chunk>,
    /// The offset of the chunk in `buffer`.
    start: u64,
    buffer: Vec<u8>,
}

impl Splitter<'_> {
    fn push(&mut self, mut offset: u64, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            if offset - self.start >= CHUNK {
                self.flush()?;
                self.start = offset - offset % CHUNK;
            }
            let within = (offset - self.start) as usize;
            let (head, tail) = data.split_at(data.len().min(CHUNK as usize - within));
            self.buffer.resize(within, 0);
            self.buffer.extend_from_slice(head);
            (offset, data) = (offset + head.len() as u64, tail);
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(last) = self.buffer.iter().rposition(|&byte| byte != 0) {
            let digest = (self.put)(&self.buffer[..=last])?;
            self.chunks.push(Chunk { offset: self.start, len: last as u64 + 1, digest });
        }
        self.buffer.clear();
        Ok(())
    }
}

impl Blob {
    /// Returns the file's chunks. For a file of one chunk, the chunk's `len` is only an upper
    /// bound, since trailing zeros are not stored.
    pub(super) fn chunks(self, store: &dyn Lookup) -> io::Result<Vec<Chunk>> {
        if self.len <= CHUNK {
            return Ok(vec![Chunk { offset: 0, len: self.len, digest: self.digest }]);
        }
        format::decode(&store.get(&self.digest)?)
    }

    pub(super) fn extent(self, store: &dyn Lookup) -> io::Result<Extent> {
        let chunks = self.chunks(store)?;
        let data = chunks.iter().map(|chunk| chunk.len).fold(0, u64::saturating_add);
        Ok(Extent { len: self.len, data })
    }

    /// Up to `limit` bytes from the start of the file.
    pub(super) fn start(self, store: &dyn Lookup, limit: usize) -> io::Result<Vec<u8>> {
        let len = self.len.min(limit as u64);
        let mut bytes = vec![0; len as usize];
        for chunk in self.chunks(store)?.iter().filter(|chunk| chunk.offset < len) {
            let (data, room) = (store.get(&chunk.digest)?, &mut bytes[chunk.offset as usize..]);
            let count = data.len().min(room.len());
            room[..count].copy_from_slice(&data[..count]);
        }
        Ok(bytes)
    }

    /// Calls `take` with the offset and bytes of each stretch of the file's data, in order. The
    /// ranges that are skipped are all zeros.
    pub(super) fn stream(
        self,
        store: &dyn Lookup,
        mut take: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let is_zero = |block: &&[u8]| block.iter().all(|&byte| byte == 0);
        for chunk in self.chunks(store)? {
            let data = store.get(&chunk.digest)?;
            if data.len() as u64 > chunk.len.min(self.len.saturating_sub(chunk.offset)) {
                return Err(damaged("a chunk is longer than its file"));
            }
            let mut start = 0;
            while start < data.len() {
                let blocks = data[start..].chunks(BLOCK).take_while(|block| !is_zero(block));
                let len: usize = blocks.map(<[u8]>::len).sum();
                if len > 0 {
                    take(chunk.offset + start as u64, &data[start..start + len])?;
                }
                start += len + BLOCK;
            }
        }
        Ok(())
    }
}
