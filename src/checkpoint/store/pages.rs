//! The file under the database: a line with the format's version, then pages with checksums.
//!
//! redb trusts the pages that it reads, and may panic on a damaged one, unless it has first checked
//! the whole file. To avoid both, each page is followed by a CRC-32, which is verified whenever the
//! page is read.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use redb::{BackendError, StorageBackend};

use crate::File;

const MAGIC: &str = "beneath checkpoint store, version ";
const VERSION: &str = "2";
const OLD_VERSION: &str = "1";

/// The number of bytes reserved for the version line. The database's header follows within the same
/// disk sector.
const PREFIX: u64 = 64;
const PAGE: usize = 4096;
const PAGE_AND_SUM: usize = PAGE + size_of::<u32>();

#[derive(Debug)]
pub(super) struct Pages {
    file: Mutex<File>,
    /// Set while redb checks every page to find its last complete commit. A page that a crash has
    /// torn then reads as zeros, so that it fails redb's check. A read error would abort the
    /// repair.
    pub(super) is_in_repair: Arc<AtomicBool>,
}

impl Pages {
    fn new(file: File) -> Self {
        Self { file: file.into(), is_in_repair: Arc::default() }
    }

    /// Writes the version line to `file`, which must be empty.
    pub(super) fn create(mut file: File) -> io::Result<Self> {
        file.write_all(format!("{MAGIC}{VERSION}\n").as_bytes())?;
        Ok(Self::new(file))
    }

    /// With `for_writing`, a store of version 1 is first marked as version 2, so that no older
    /// release opens what this one writes. The mark is a one-byte write. A crash just after it is
    /// harmless, since a version 2 store may still have version 1's tables.
    pub(super) fn open(file: File, for_writing: bool) -> io::Result<Self> {
        let mut prefix = Vec::new();
        (&file).take(PREFIX).read_to_end(&mut prefix)?;
        let prefix = String::from_utf8_lossy(&prefix);
        match prefix.strip_prefix(MAGIC).and_then(|rest| rest.split_once('\n')) {
            // redb would take a file with no page for a new database.
            Some((VERSION | OLD_VERSION, _)) if file.metadata()?.len() < position(1) => {
                Err(invalid("it is cut short"))
            }
            Some((OLD_VERSION, _)) if for_writing => {
                let pages = Self::new(file);
                pages.file_at(MAGIC.len() as u64)?.write_all(VERSION.as_bytes())?;
                pages.file().sync_data()?;
                Ok(pages)
            }
            Some((VERSION | OLD_VERSION, _)) => Ok(Self::new(file)),
            Some((other, _)) if other.parse::<u32>().is_ok() => {
                let why = format!("it has version {other}, and this release reads up to {VERSION}");
                Err(io::Error::new(io::ErrorKind::Unsupported, why))
            }
            _ => Err(invalid("its first line is wrong")),
        }
    }

    fn file(&self) -> MutexGuard<'_, File> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn file_at(&self, position: u64) -> io::Result<MutexGuard<'_, File>> {
        let mut file = self.file();
        file.seek(SeekFrom::Start(position))?;
        Ok(file)
    }
}

fn position(page: u64) -> u64 {
    page.saturating_mul(PAGE_AND_SUM as u64).saturating_add(PREFIX)
}

/// The checksum covers the page's number, so that a page in the wrong place fails too.
fn checksum(number: u64, page: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(&number.to_le_bytes());
    crc.update(page);
    crc.sum().to_le_bytes()
}

/// Returns the number of the first page of an access, which must cover whole pages. Returns `None`
/// for an access to the header. The header has no CRC-32, since it is overwritten in place, and
/// redb itself verifies it and recovers from a torn write.
fn first_page(offset: u64, len: usize) -> io::Result<Option<u64>> {
    let page = PAGE as u64;
    match offset / page {
        0 if offset + len as u64 <= page => Ok(None),
        first @ 1.. if offset.is_multiple_of(page) && len.is_multiple_of(PAGE) => Ok(Some(first)),
        _ => Err(invalid("its header has the wrong page size")),
    }
}

impl StorageBackend for Pages {
    fn len(&self) -> Result<u64, BackendError> {
        let stored = self.file().metadata()?.len().saturating_sub(PREFIX);
        Ok(stored / PAGE_AND_SUM as u64 * PAGE as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let Some(first) = first_page(offset, out.len())? else {
            return Ok(self.file_at(PREFIX + offset)?.read_exact(out)?);
        };
        let mut stored = vec![0; out.len() / PAGE * PAGE_AND_SUM];
        self.file_at(position(first))?.read_exact(&mut stored)?;
        let mut pages = (first..).zip(stored.chunks(PAGE_AND_SUM));
        match pages.find(|(number, page)| page[PAGE..] != checksum(*number, &page[..PAGE])) {
            None => {
                let pairs = out.chunks_mut(PAGE).zip(stored.chunks(PAGE_AND_SUM));
                pairs.for_each(|(out, page)| out.copy_from_slice(&page[..PAGE]));
            }
            // Zero every page of the read. If only the torn page were zeroed and it held just the
            // padding at the end of a large node, redb's own checksum would still pass.
            Some(_) if self.is_in_repair.load(Relaxed) => out.fill(0),
            Some((number, _)) => {
                return Err(invalid(format!("page {number} fails its checksum")).into());
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.file().set_len(position(len.div_ceil(PAGE as u64)))?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.file().sync_data()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let Some(first) = first_page(offset, data.len())? else {
            return Ok(self.file_at(PREFIX + offset)?.write_all(data)?);
        };
        let mut stored = Vec::with_capacity(data.len() / PAGE * PAGE_AND_SUM);
        for (number, page) in (first..).zip(data.chunks(PAGE)) {
            stored.extend_from_slice(page);
            stored.extend(checksum(number, page));
        }
        Ok(self.file_at(position(first))?.write_all(&stored)?)
    }
}

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{OpenOptions, Sandbox};

    /// Tested directly, because the crash tests would need a long run to tear a node in its
    /// padding.
    #[test]
    fn in_a_repair_a_node_with_one_torn_page_reads_as_zeros_throughout() {
        let ws = Sandbox::memory();
        let file = ws.open_with("f", OpenOptions::new().read(true).write(true).create(true));
        let (pages, mut node) = (Pages::create(file.unwrap()).unwrap(), [7; 2 * PAGE]);
        pages.write(PAGE as u64, &node).unwrap();
        pages.file_at(position(3) - 1).unwrap().write_all(b"!").unwrap();
        assert!(pages.read(PAGE as u64, &mut node).is_err());
        pages.is_in_repair.store(true, Relaxed);
        pages.read(PAGE as u64, &mut node).unwrap();
        assert_eq!(node, [0; 2 * PAGE]);
    }
}
