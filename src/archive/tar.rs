//! Reads a tar stream: V7, ustar, GNU and pax.
//!
//! The `tar` crate decodes the headers. Its iterator is not used, since it reads extended headers
//! of any size into memory, hides where the holes are, and takes a cut between entries for the end.

use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ::tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::codec::Integrity;
use super::entry::{ArchiveEntry, EntryKind, Mode, to_path, unix_time};
use super::input::unknown_format;
use super::limits::Budget;
use super::pax::{self, Overrides};
use super::queue::Producer;
use super::{Error, ErrorKind, Limit, Result};

pub(super) const BLOCK: u64 = 512;

pub(super) trait TarInput: Read {
    /// `None` for a plain archive.
    fn integrity(&self) -> Option<Integrity>;
}

/// Whether `head` is a header, or the end marker of an empty archive.
pub(super) fn starts_archive(head: &[u8]) -> bool {
    head.len() as u64 == BLOCK && (is_zero(head) || checksum_matches(Header::from_byte_slice(head)))
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// The checksum's own field counts as spaces. Some old writers summed signed bytes.
fn checksum_matches(header: &Header) -> bool {
    let sum = |value: fn(u8) -> i32| {
        let total = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i32>();
        total(header.as_bytes()) - total(&header.as_old().cksum) + total(&[b' '; 8])
    };
    let stated = header.cksum().ok().and_then(|stated| i32::try_from(stated).ok());
    stated.is_some_and(|stated| stated == sum(i32::from) || stated == sum(|b| (b as i8).into()))
}

pub(super) fn read(input: &mut dyn TarInput, out: &mut Producer<'_>) -> Result<()> {
    let limits = out.options.limits;
    let mut head = Vec::new();
    input.take(BLOCK).read_to_end(&mut head).map_err(Error::decode)?;
    if !starts_archive(&head) {
        // One wrong bit garbles a whole bzip2 block, and only its checksum tells that from another format.
        io::copy(&mut input.take(2 << 20), &mut io::sink()).map_err(Error::decode)?;
        return Err(unknown_format());
    }
    // An empty archive is all zeros. A disk image only starts with them.
    let may_have_trailing_data = !is_zero(&head);
    let mut reader = Reader {
        input,
        peeked: Some(Header::from_byte_slice(&head).clone()),
        is_pax: false,
        is_finished: false,
        header_size: limits.budget(Limit::HeaderSize),
        overhead: limits.overhead_budget(),
        global_modified: None,
        // As in tar, the umask applies to all but root.
        exact_modes: out.options.rooted || is_root(),
    };
    while let Some((header, overrides)) = reader.next_header()? {
        reader.read_entry(&header, overrides, out)?;
        reader.header_size = limits.budget(Limit::HeaderSize);
    }
    reader.read_trailer(may_have_trailing_data)
}

fn is_root() -> bool {
    #[cfg(unix)]
    return rustix::process::geteuid().is_root();
    #[cfg(not(unix))]
    return true;
}

struct Reader<'a> {
    input: &'a mut dyn TarInput,
    /// A block that has been read already, and is the next header or the end marker.
    peeked: Option<Header>,
    /// Whether there has been a pax extended header.
    is_pax: bool,
    /// Whether the decompressor has met trailing garbage, and must not be read again.
    is_finished: bool,
    /// For the current entry.
    header_size: Budget,
    overhead: Budget,
    /// From a pax global header.
    global_modified: Option<SystemTime>,
    exact_modes: bool,
}

impl Reader<'_> {
    /// The next entry's header, with what the extended headers before it say. `None` at the end.
    fn next_header(&mut self) -> Result<Option<(Header, Overrides)>> {
        let mut overrides = Overrides::default();
        let mut extended = false;
        loop {
            let Some(header) = self.read_header()? else {
                let orphan = || Error::damaged("an extended header has no entry after it");
                return if extended { Err(orphan()) } else { Ok(None) };
            };
            let flag = header.as_old().linkflag[0];
            if !matches!(flag, b'L' | b'K' | b'x' | b'X' | b'g' | b'V') {
                return Ok(Some((header, overrides)));
            }
            let body = self.read_extension(stored_size(&header)?)?;
            let name = || to_path(body.split(|&byte| byte == 0).next().unwrap_or_default());
            match flag {
                // A pax record outranks a GNU long name, in whichever order they come.
                b'L' => drop(overrides.path.get_or_insert_with(name)),
                b'K' => drop(overrides.link.get_or_insert_with(name)),
                b'x' | b'X' => overrides.parse(&body)?,
                b'g' => self.set_global(&body)?,
                _volume_label => {}
            }
            self.is_pax |= matches!(flag, b'x' | b'X' | b'g');
            extended |= !matches!(flag, b'g' | b'V');
        }
    }

    /// The next block. Where the compressor's trailer proves that the input is whole, its end stands
    /// for an end marker.
    fn read_block(&mut self) -> Result<Header> {
        let mut block = Header::new_old();
        *block.as_mut_bytes() = [0; BLOCK as usize];
        let count = self.input.read(block.as_mut_bytes()).map_err(Error::decode)?;
        if count > 0 || self.input.integrity() != Some(Integrity::Complete) {
            self.fill(&mut block.as_mut_bytes()[count..])?;
        }
        Ok(block)
    }

    /// `None` for a block of zeros.
    fn read_header(&mut self) -> Result<Option<Header>> {
        let header = self.peeked.take().map_or_else(|| self.read_block(), Ok)?;
        if is_zero(header.as_bytes()) {
            return Ok(None);
        }
        if !checksum_matches(&header) {
            return Err(Error::damaged("a tar header has the wrong checksum"));
        }
        Ok(Some(header))
    }

    fn read_extension(&mut self, size: u64) -> Result<Vec<u8>> {
        self.spend_on_header(size.saturating_add(BLOCK))?;
        let mut body = Vec::new();
        self.input.take(size).read_to_end(&mut body).map_err(Error::decode)?;
        if (body.len() as u64) < size {
            return Err(Error::cut_off());
        }
        self.skip_padding(size)?;
        Ok(body)
    }

    fn set_global(&mut self, records: &[u8]) -> Result<()> {
        let mut global = Overrides::default();
        global.parse(records)?;
        if global.path.is_some() || global.link.is_some() || global.size.is_some() {
            // Readers disagree on these, so a scanner may have seen other entries than we would.
            let why = "a pax global header that sets names or sizes is not supported";
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        self.global_modified = global.modified.or(self.global_modified);
        Ok(())
    }

    fn read_entry(
        &mut self,
        header: &Header,
        mut overrides: Overrides,
        out: &mut Producer<'_>,
    ) -> Result<()> {
        let path = overrides.sparse_path.take().or(overrides.path.take());
        let path = path.unwrap_or_else(|| name_in(header));
        let layout = self.read_layout(header, &path, &mut overrides);
        let Layout { kind, extents, stored } = layout.map_err(|error| error.at(&path))?;
        let bits = if is_blank(&header.as_old().mode) { Ok(0) } else { header.mode() };
        let bits = bits.map_err(|_| Error::damaged("the mode is malformed").at(&path))?;
        let mode = if self.exact_modes { Mode::Exact(bits) } else { Mode::Masked(bits) };
        // A time before 1970 is stored in two's complement.
        let seconds = if is_blank(&header.as_old().mtime) { Some(0) } else { header.mtime().ok() };
        let in_header = || unix_time(seconds? as i64, 0);
        let modified = overrides.modified.or(self.global_modified).or_else(in_header);

        let has_contents =
            matches!(kind, EntryKind::File { .. } | EntryKind::HardLink { len: 1.., .. });
        let is_verified_late = self.input.integrity().is_some();
        out.begin(ArchiveEntry { path, kind, mode, modified, local_name: None, is_verified_late })?;
        if has_contents {
            // To tell whether a hard link has data, its first block may have been read already.
            let first = self.peeked.take();
            let first = first.as_ref().map_or(&[][..], |block| block.as_bytes());
            let mut data = first.chain(&mut *self.input);
            extents.into_iter().try_for_each(|extent| out.copy(&mut data, extent))?;
            self.skip_padding(stored.max(first.len() as u64))?;
        } else {
            self.skip(stored)?;
            self.skip_padding(stored)?;
        }
        out.end()
    }

    fn read_layout(
        &mut self,
        header: &Header,
        path: &Path,
        overrides: &mut Overrides,
    ) -> Result<Layout> {
        let link = overrides.link.take();
        let link =
            || link.unwrap_or_else(|| to_path(&header.link_name_bytes().unwrap_or_default()));
        let size = || overrides.size.map_or_else(|| stored_size(header), Ok);
        let (kind, stored) = match header.as_old().linkflag[0] {
            // V7 has no type for directories.
            0 | b'0' if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                (EntryKind::Dir, size()?)
            }
            0 | b'0' | b'7' | b'S' => return self.read_file_layout(header, size()?, overrides),
            b'1' => {
                let len = self.hard_link_len(header, size().unwrap_or(0))?;
                let (kind, extents) = (
                    EntryKind::HardLink { original: link(), len },
                    std::iter::once(0..len).collect(),
                );
                return Ok(Layout { kind, extents, stored: len });
            }
            // These have no data, whatever their size field says.
            b'2' => (EntryKind::Symlink { target: link() }, 0),
            b'3' | b'4' | b'6' => (EntryKind::Special, 0),
            b'5' => (EntryKind::Dir, 0),
            // A directory in an incremental dump, with a listing as its data.
            b'D' => (EntryKind::Dir, size()?),
            _ => (EntryKind::Special, size()?),
        };
        self.overhead.spend(stored)?;
        Ok(Layout { kind, extents: Vec::new(), stored })
    }

    /// pax lets a hard link carry data, while older writers state a size and store nothing. A pax
    /// archive need have no extended header, so, as in bsdtar, the next block decides until one is seen.
    fn hard_link_len(&mut self, header: &Header, size: u64) -> Result<u64> {
        if size == 0 || !is_ustar(header) {
            return Ok(0);
        } else if self.is_pax {
            return Ok(size);
        }
        let next = self.read_block()?;
        let is_header = starts_archive(self.peeked.insert(next).as_bytes());
        Ok(if is_header { 0 } else { size })
    }

    fn read_file_layout(
        &mut self,
        header: &Header,
        mut stored: u64,
        overrides: &Overrides,
    ) -> Result<Layout> {
        let (len, extents) = if header.entry_type().is_gnu_sparse() {
            let (len, map) = self.read_gnu_map(header)?;
            (len, pax::extents(&map, len, stored)?)
        } else if overrides.map_is_in_data {
            let len = overrides.sparse_len.ok_or_else(|| Error::damaged("the size is missing"))?;
            let map = self.read_map_in_data(&mut stored)?;
            (len, pax::extents(&map, len, stored)?)
        } else if let Some(len) = overrides.sparse_len {
            (len, pax::extents(&overrides.sparse_map, len, stored)?)
        } else {
            (stored, std::iter::once(0..stored).collect())
        };
        Ok(Layout { kind: EntryKind::File { len }, extents, stored })
    }

    /// The old GNU format has the length and the map in the header, and in blocks that follow it.
    fn read_gnu_map(&mut self, header: &Header) -> Result<(u64, Vec<u64>)> {
        let gnu = header.as_gnu().ok_or_else(|| Error::damaged("the sparse map is missing"))?;
        let mut map = Vec::new();
        let mut add = |pairs: &[GnuSparseHeader]| {
            pairs.iter().filter(|pair| !pair.is_empty()).try_for_each(|pair| {
                map.extend([pair.offset()?, pair.length()?]);
                Ok(())
            })
        };
        add(&gnu.sparse).map_err(Error::decode)?;
        let (mut block, mut more) = (GnuExtSparseHeader::new(), gnu.is_extended());
        while more {
            self.spend_on_header(BLOCK)?;
            self.fill(block.as_mut_bytes())?;
            add(block.sparse()).map_err(Error::decode)?;
            more = block.is_extended();
        }
        Ok((gnu.real_size().map_err(Error::decode)?, map))
    }

    /// Format 1.0 has a count of pairs and then the map, a number to a line, in whole blocks.
    fn read_map_in_data(&mut self, stored: &mut u64) -> Result<Vec<u64>> {
        let (mut numbers, mut line) = (Vec::new(), Vec::new());
        loop {
            let overrun = || Error::damaged("the sparse map is longer than the entry");
            *stored = stored.checked_sub(BLOCK).ok_or_else(overrun)?;
            self.spend_on_header(BLOCK)?;
            let mut block = [0; BLOCK as usize];
            self.fill(&mut block)?;
            for byte in block {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                numbers.push(pax::number(&line)?);
                line.clear();
                if (numbers.len() as u64 - 1) / 2 == numbers[0] {
                    return Ok(numbers.split_off(1));
                }
            }
        }
    }

    /// Reads from the first block of zeros to the end, where a codec checks its checksum.
    fn read_trailer(&mut self, may_have_data: bool) -> Result<()> {
        let mut blocks = self.read_trailing(BLOCK)?;
        if may_have_data && !is_zero(&blocks) {
            return Err(Error::damaged("a tar header is blank"));
        }
        while !blocks.is_empty() {
            if !may_have_data && !is_zero(&blocks) {
                return Err(unknown_format());
            }
            self.overhead.spend(blocks.len() as u64)?;
            blocks = if self.is_finished { Vec::new() } else { self.read_trailing(128 * BLOCK)? };
        }
        Ok(())
    }

    /// Up to `len` bytes from after the end marker. They end early at bytes that follow a whole
    /// compressed stream and do not start another.
    fn read_trailing(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match self.input.take(len).read_to_end(&mut bytes) {
            Err(_) if self.input.integrity() == Some(Integrity::Verified) => {
                self.is_finished = true;
                Ok(bytes)
            }
            read => read.map(|_| bytes).map_err(Error::decode),
        }
    }

    fn spend_on_header(&mut self, bytes: u64) -> Result<()> {
        self.header_size.spend(bytes)?;
        self.overhead.spend(bytes)
    }

    fn skip_padding(&mut self, size: u64) -> Result<()> {
        self.fill(&mut [0; BLOCK as usize][..(size.wrapping_neg() % BLOCK) as usize])
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.input.read_exact(buffer).map_err(Error::decode)
    }

    fn skip(&mut self, count: u64) -> Result<()> {
        let skipped = io::copy(&mut self.input.take(count), &mut io::sink());
        if skipped.map_err(Error::decode)? < count { Err(Error::cut_off()) } else { Ok(()) }
    }
}

/// What an entry is, and what follows its headers.
struct Layout {
    kind: EntryKind,
    /// For a file, where the stored bytes belong.
    extents: Vec<Range<u64>>,
    stored: u64,
}

fn is_blank(field: &[u8]) -> bool {
    field.iter().all(|byte| matches!(byte, 0 | b' '))
}

/// Whether the header has the ustar layout, whatever its version field says.
fn is_ustar(header: &Header) -> bool {
    header.as_bytes()[257..].starts_with(b"ustar") && header.as_gnu().is_none()
}

/// The name in the header, after its prefix. The `tar` crate reads a prefix only in version `00`.
fn name_in(header: &Header) -> PathBuf {
    let mut header = header.clone();
    if is_ustar(&header) {
        header.as_mut_bytes()[257..265].copy_from_slice(b"ustar\x0000");
    }
    to_path(&header.path_bytes())
}

fn stored_size(header: &Header) -> Result<u64> {
    match &header.as_old().size {
        // GNU tar leaves it so in a volume label.
        blank if is_blank(blank) => Ok(0),
        // The `tar` crate would drop the high bytes of a binary number.
        [first @ 0x80..=0xff, a, b, c, ..] if [first & 0x7f, *a, *b, *c] != [0; 4] => {
            Err(Error::damaged("the size is out of range"))
        }
        _ => header.entry_size().map_err(|_| Error::damaged("the size is malformed")),
    }
}
