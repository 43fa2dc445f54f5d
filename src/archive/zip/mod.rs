//! Reads a zip archive by its central directory, which is checked whole before anything is written.

mod record;
mod source;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

use flate2::CrcReader;
use rawzip::{CompressionMethod, ReaderAt, ZipFileHeaderRecord as Record};

use self::record::{DecodedName, Type, decode, modified, name, type_and_mode};
use self::source::ZipSource;
use super::codec::{Codec, zip_lzma};
use super::entry::{ArchiveEntry, EntryKind, MAX_PATH, to_path};
use super::input::{BUFFER_SIZE, Monitor, ReadSeek, unknown_format};
use super::limits::Limits;
use super::queue::Producer;
use super::{CodePage, Error, ErrorKind, Limit, Options, Result};

const LOCAL_HEADER: &[u8] = b"PK\x03\x04";
const END_OF_DIRECTORY: &[u8] = b"PK\x05\x06";

type Archive<'a> = rawzip::ZipArchive<&'a ZipSource<'a>>;

pub(super) fn starts_archive(head: &[u8]) -> bool {
    head.starts_with(LOCAL_HEADER) || head.starts_with(END_OF_DIRECTORY)
}

/// Reads the archive that lies between `start` and the end of `input`.
pub(super) fn read(
    input: &mut dyn ReadSeek,
    start: u64,
    monitor: &Monitor,
    out: &mut Producer<'_>,
) -> Result<()> {
    let source = ZipSource::new(input, start).map_err(Error::read)?;
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let located = rawzip::ZipLocator::new().locate_in_reader(&source, &mut buffer, source.len);
    let archive = located.map_err(|_| without_directory(&source))?;
    check(&archive, &mut buffer, out.options)?;

    // Progress goes by the entries' data, since the checks have read all over the archive.
    let (mut done, mut local_header) = (0, vec![0; 2 << 16]);
    for_each_record(&archive, &mut buffer, out.options.encoding, |record, name| {
        monitor.set_bytes_read(done);
        read_entry(&archive, record, name, &mut local_header, out)?;
        done = monitor.bytes_read().min(source.len);
        Ok(())
    })
}

fn for_each_record(
    archive: &Archive<'_>,
    buffer: &mut [u8],
    encoding: Option<CodePage>,
    mut visit: impl FnMut(&Record<'_>, &DecodedName) -> Result<()>,
) -> Result<()> {
    let mut records = archive.entries(buffer);
    while let Some(record) = records.next_entry().map_err(malformed)? {
        let name = name(&record, encoding);
        let name = name.map_err(|error| error.at(&to_path(record.file_path().as_bytes())))?;
        visit(&record, &name).map_err(|error| error.at(&name.path))?;
    }
    Ok(())
}

fn malformed(error: rawzip::Error) -> Error {
    Error::damaged(error)
}

/// Refuses an archive that is encrypted, passes a limit, or uses the same bytes for two entries.
fn check(archive: &Archive<'_>, buffer: &mut [u8], options: Options) -> Result<()> {
    let Options { limits, encoding, .. } = options;
    let mut disk_number = [0; 2];
    let source = archive.get_ref();
    source.read_exact_at(&mut disk_number, archive.eocd_offset() + 4).map_err(Error::decode)?;
    // With zip64, the largest value only says that the number is elsewhere.
    if !matches!(disk_number, [0, 0] | [0xff, 0xff]) {
        return Err(Error::new(ErrorKind::Unsupported, "a split zip archive is not supported"));
    }
    let (mut entries, mut size) = (limits.budget(Limit::Entries), limits.budget(Limit::Bytes));
    // The start and the end of each entry in the archive.
    let mut spans = BTreeMap::new();
    for_each_record(archive, buffer, encoding, |record, _| {
        Method::of(record)?;
        entries.spend(1)?;
        size.spend(record.uncompressed_size_hint())?;
        let start = record.local_header_offset();
        let (_, end) =
            archive.get_entry(record.wayfinder()).map_err(malformed)?.compressed_data_range();
        let previous_end = spans.range(..end).next_back().map_or(0, |(_, &end)| end);
        if previous_end > start || end > archive.directory_offset() {
            return Err(Error::damaged("this entry overlaps another part of it"));
        }
        spans.insert(start, end);
        Ok(())
    })?;
    // Some writers without zip64 let the 16-bit count wrap, or stop it at its largest value.
    let (stated, found) = (archive.entries_hint(), spans.len() as u64);
    if stated != found && (found <= 0xffff || (stated != 0xffff && stated != found & 0xffff)) {
        return Err(Error::damaged(format_args!("it lists {found} of its {stated} entries")));
    }
    // If an archive is cut off after a zip that it stores, the directory found is that zip's.
    if source.head().starts_with(LOCAL_HEADER) && !spans.contains_key(&0) {
        return Err(without_directory(source));
    }
    Ok(())
}

/// The error for input with no central directory. It follows the local headers to the cut.
fn without_directory(source: &ZipSource<'_>) -> Error {
    if !starts_archive(&source.head()) {
        return unknown_format();
    }
    let (mut offset, mut header, mut last) = (0, [0; 30], None);
    while source.read_exact_at(&mut header, offset).is_ok() && header.starts_with(LOCAL_HEADER) {
        let word = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
        let (flags, stored, name_len, extra_len) =
            (word(6), word(18) | word(20) << 16, word(26), word(28));
        let mut name = vec![0; name_len as usize];
        if source.read_exact_at(&mut name, offset + 30).is_err() {
            break;
        }
        offset += 30 + name_len + extra_len + stored;
        let size_comes_later = flags & 8 != 0 || stored == u64::from(u32::MAX);
        if size_comes_later {
            let why = "the archive is cut off, in this entry or a later one";
            return Error::new(ErrorKind::Damaged, why).at(&to_path(&name));
        } else if offset > source.len {
            return Error::cut_off().at(&to_path(&name));
        }
        last = Some(to_path(&name));
    }
    last.map_or_else(Error::cut_off, |name| Error::cut_off().after(&name))
}

fn read_entry(
    archive: &Archive<'_>,
    record: &Record<'_>,
    name: &DecodedName,
    buffer: &mut [u8],
    out: &mut Producer<'_>,
) -> Result<()> {
    let stored = archive.get_entry(record.wayfinder()).map_err(malformed)?;
    let local = stored.local_header(buffer).map_err(malformed)?.file_path();
    let local_name = (!is_same_name(local.as_bytes(), record.file_path().as_bytes()))
        .then(|| to_path(local.as_bytes()));
    out.cp437_names += u64::from(name.is_cp437);
    let capacity = record.compressed_size_hint().min(BUFFER_SIZE as u64) as usize;
    let mut stored = BufReader::with_capacity(capacity, stored.reader());
    let len = record.uncompressed_size_hint();
    let decoder = Method::of(record)?.decoder(&mut stored, len, out.options.limits);
    let mut data = CrcReader::new(decoder.map_err(Error::decode)?);
    let path = name.path.clone();
    let (file_type, mode) = type_and_mode(record, path.as_os_str().as_encoded_bytes());
    let entry = |kind| ArchiveEntry {
        path,
        kind,
        mode,
        modified: modified(record),
        local_name,
        is_verified_late: false,
    };
    match file_type {
        Type::File => {
            out.begin(entry(EntryKind::File { len }))?;
            out.copy(&mut data, 0..len)?;
            verify(data, record)?;
        }
        Type::Symlink => {
            let mut target = vec![0; len.min(MAX_PATH as u64 + 1) as usize];
            data.read_exact(&mut target).map_err(Error::decode)?;
            // A longer one is refused for its length.
            if target.len() <= MAX_PATH {
                verify(data, record)?;
                target = decode(record, &target, out.options.encoding)?;
            }
            out.begin(entry(EntryKind::Symlink { target: to_path(&target) }))?;
        }
        Type::Dir => out.begin(entry(EntryKind::Dir))?,
        Type::Special => out.begin(entry(EntryKind::Special))?,
    }
    out.end()
}

/// Some writers for Windows convert the separators in only one of an entry's two headers.
fn is_same_name(local: &[u8], central: &[u8]) -> bool {
    let unified = |&byte| if byte == b'\\' { b'/' } else { byte };
    local.iter().map(unified).eq(central.iter().map(unified))
}

/// Checks an entry whose stated length has been read.
fn verify(mut data: CrcReader<impl Read>, record: &Record<'_>) -> Result<()> {
    // An empty file may have no compressed stream at all.
    if record.compressed_size_hint() > 0 && data.read(&mut [0]).map_err(Error::decode)? > 0 {
        Err(Error::damaged("the entry is longer than its stated size"))
    } else if data.crc().sum() != record.crc32() {
        Err(Error::damaged("the entry has the wrong checksum"))
    } else {
        Ok(())
    }
}

enum Method {
    Store,
    Deflate,
    Deflate64,
    Lzma,
    Codec(Codec),
}

impl Method {
    fn of(record: &Record<'_>) -> Result<Self> {
        if record.flags().is_encrypted() {
            return Err(Error::new(ErrorKind::Encrypted, "it is encrypted"));
        }
        Ok(match record.compression_method() {
            CompressionMethod::STORE => Self::Store,
            CompressionMethod::DEFLATE => Self::Deflate,
            CompressionMethod::DEFLATE64 => Self::Deflate64,
            CompressionMethod::LZMA => Self::Lzma,
            CompressionMethod::BZIP2 => Self::Codec(Codec::Bzip2),
            CompressionMethod::ZSTD => Self::Codec(Codec::Zstd),
            CompressionMethod::XZ => Self::Codec(Codec::Xz),
            other => {
                let why = format_args!("compression method {other} is not supported");
                return Err(Error::new(ErrorKind::Unsupported, why));
            }
        })
    }

    fn decoder<'a>(
        self,
        stored: &'a mut dyn BufRead,
        len: u64,
        limits: Limits,
    ) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Lzma if len == 0 => Box::new(io::empty()),
            Self::Lzma => Box::new(zip_lzma(stored, len, limits)?),
            Self::Store => Box::new(stored),
            Self::Deflate => Box::new(flate2::bufread::DeflateDecoder::new(stored)),
            Self::Deflate64 => Box::new(deflate64::Deflate64Decoder::with_buffer(stored)),
            Self::Codec(codec) => Box::new(codec.decoder(stored, limits)),
        })
    }
}
