//! Checks the paths in git's index. The file format is described in gitformat-index(5).
//!
//! Git checks a path when it adds it to the index, and never again. With a forged entry for
//! `.git/hooks/post-checkout`, the user's `git checkout .` would write that hook and run it.

use super::layout::leaves_work_tree;

/// A repository's hash algorithm. The discriminant is the length of an object id in bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HashKind {
    Sha1 = 20,
    Sha256 = 32,
}

/// The total length of the times, device, inode, mode, owner, group and size that come before an
/// entry's object id.
const STAT_LEN: usize = 40;
const HEADER_LEN: usize = 12;
const EXTENDED: u16 = 0x4000;
const KNOWN_EXTENDED_FLAGS: u16 = 0x6000;
const NAME_LEN_MASK: u16 = 0xfff;
/// The largest page size. Git reads the index with `mmap`, so it sees zeros from the end of the
/// file to the end of the page.
const MAX_PAGE: usize = 1 << 16;
/// No filesystem accepts a longer path, so a longer one counts as forged.
const MAX_PATH: usize = 1 << 16;

/// Returns the first path in `index` that git would have refused to add. Returns `None` if there is
/// no such path, or if git could not parse the index.
pub(super) fn forged_path(index: &[u8], hash: HashKind) -> Option<Vec<u8>> {
    let version = number(index, 4).filter(|_| index.starts_with(b"DIRC"))?;
    let reader = IndexReader { index, version, hash: hash as usize };
    let all = reader.search(HEADER_LEN, number(index, 8)?);
    let mut blocks = reader.blocks();
    let mut unread = index.len();
    all.unwrap_or_default().or_else(|| {
        blocks.find_map(|(start, count)| match unread.checked_sub(count * STAT_LEN + 1) {
            Some(left) => {
                unread = left;
                reader.search(start, count).flatten()
            }
            None => Some(b"(more entries than the file can hold)".to_vec()),
        })
    })
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

struct IndexReader<'a> {
    index: &'a [u8],
    version: usize,
    hash: usize,
}

impl IndexReader<'_> {
    fn byte(&self, at: usize) -> Option<u8> {
        self.index.get(at).copied().or((at < self.index.len() + MAX_PAGE).then_some(0))
    }

    fn flags(&self, at: usize) -> Option<u16> {
        Some(u16::from_be_bytes([self.byte(at)?, self.byte(at + 1)?]))
    }

    /// Reads `count` entries from the offset `at`. Returns `None` if git would reject the entries
    /// as malformed, and otherwise `Some` of the first forged path, if any.
    fn search(&self, mut at: usize, count: usize) -> Option<Option<Vec<u8>>> {
        let (mut name, mut forged) = (Vec::new(), None);
        for entry in 0..count {
            let start = at;
            let flags = self.flags(at + STAT_LEN + self.hash)?;
            at += STAT_LEN + self.hash + 2;
            if flags & EXTENDED != 0 {
                self.flags(at).filter(|more| more & !KNOWN_EXTENDED_FLAGS == 0)?;
                at += 2;
            }
            let mut kept = 0;
            if self.version == 4 {
                // The path starts with the previous entry's path, less its last `dropped` bytes.
                let dropped = self.varint(&mut at)?;
                kept = if entry == 0 { 0 } else { name.len().checked_sub(dropped)? };
            }
            let rest = self.index.get(at..).unwrap_or_default();
            let len = match flags & NAME_LEN_MASK {
                NAME_LEN_MASK => rest.iter().take_while(|&&byte| byte != 0).count(),
                len => usize::from(len).checked_sub(kept)?,
            };
            name.truncate(kept);
            // Git copies `len + 1` bytes and assumes that the last is NUL, so include that byte.
            name.extend((at..=at + len).map(|at| self.byte(at).unwrap_or(0)));
            let as_c_string = name.split(|&byte| byte == 0).next().unwrap_or_default();
            if name.len() > MAX_PATH {
                return Some(Some(name));
            } else if forged.is_none() && leaves_work_tree(as_c_string) {
                forged = Some(as_c_string.to_vec());
            }
            name.pop();
            at += len + 1;
            if self.version != 4 {
                at = start + (at - start).next_multiple_of(8);
            }
        }
        Some(forged)
    }

    fn varint(&self, at: &mut usize) -> Option<usize> {
        let mut value = 0_usize;
        loop {
            let byte = self.byte(*at)?;
            (*at, value) = (*at + 1, value.checked_add(usize::from(byte & 0x7f))?);
            if byte & 0x80 == 0 {
                return Some(value);
            }
            value = value.checked_add(1)?.checked_mul(0x80)?;
        }
    }

    /// Returns the offset and entry count of each block that git reads when it loads the index with
    /// several threads. The blocks are listed in the `IEOT` extension, which git finds through the
    /// `EOIE` extension at the end of the file.
    fn blocks(&self) -> impl Iterator<Item = (usize, usize)> {
        let index = self.index;
        let end = |trailer: usize| index.len().checked_sub(trailer + self.hash);
        // Some versions of git assume that the hash in `EOIE` has SHA-1's length even in a SHA-256
        // repository, so look for the extension at both positions.
        let shorter =
            end(12 + HashKind::Sha1 as usize).filter(|_| self.hash != HashKind::Sha1 as usize);
        let ends = end(12 + self.hash).into_iter().chain(shorter);
        let first = ends.filter(|&at| index[at..].starts_with(b"EOIE")).map(|at| at + 8);
        let extensions = first.flat_map(move |at| {
            std::iter::successors(number(index, at), move |at| {
                Some(at + 8 + number(index, at + 4)?)
            })
        });
        let tables = extensions.filter_map(move |at| {
            let body = index.get(at..)?.strip_prefix(b"IEOT")?;
            body.get(8..body.len().min(4 + number(body, 0)?))
        });
        let pairs = tables.flat_map(|table| table.as_chunks::<8>().0);
        pairs.filter_map(|pair| number(pair, 0).zip(number(pair, 4)))
    }
}
