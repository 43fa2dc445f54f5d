//! Reads a zip archive by its central directory, which is checked whole before anything is written.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, SeekFrom};
use std::path::PathBuf;
use std::time::SystemTime;

use flate2::CrcReader;
use rawzip::extra_fields::ExtraFieldId;
use rawzip::time::ZipDateTimeKind;
use rawzip::{CompressionMethod, CreatorSystem, ReaderAt, ZipFileHeaderRecord as Record};

use super::codec::Codec;
use super::entry::{Entry, Kind, MAX_PATH, Mode, to_path, unix_time};
use super::input::{BUFFER_SIZE, Monitor, ReadSeek, unknown_format};
use super::limits::Limits;
use super::queue::Producer;
use super::{Error, ErrorKind, Limit, Result};

const LOCAL_HEADER: &[u8] = b"PK\x03\x04";
const END_OF_DIRECTORY: &[u8] = b"PK\x05\x06";

type Archive<'a> = rawzip::ZipArchive<&'a Source<'a>>;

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
    let source = Source::new(input, start).map_err(Error::read)?;
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let located = rawzip::ZipLocator::new().locate_in_reader(&source, &mut buffer, source.len);
    let archive = located.map_err(|_| without_directory(&source))?;
    check(&archive, &mut buffer, out.options.limits)?;

    // Progress goes by the entries' data, since the checks have read all over the archive.
    let mut done = 0;
    for_each_record(&archive, &mut buffer, |record| {
        monitor.set_bytes_read(done);
        read_entry(&archive, record, out)?;
        done = monitor.bytes_read().min(source.len);
        Ok(())
    })
}

fn for_each_record(
    archive: &Archive<'_>,
    buffer: &mut [u8],
    mut visit: impl FnMut(&Record<'_>) -> Result<()>,
) -> Result<()> {
    let mut records = archive.entries(buffer);
    while let Some(record) = records.next_entry().map_err(malformed)? {
        visit(&record).map_err(|error| error.at(&name(&record)))?;
    }
    Ok(())
}

fn malformed(error: rawzip::Error) -> Error {
    Error::damaged(error)
}

/// Refuses an archive that is encrypted, passes a limit, or uses the same bytes for two entries.
fn check(archive: &Archive<'_>, buffer: &mut [u8], limits: Limits) -> Result<()> {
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
    for_each_record(archive, buffer, |record| {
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
fn without_directory(source: &Source<'_>) -> Error {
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

fn read_entry(archive: &Archive<'_>, record: &Record<'_>, out: &mut Producer<'_>) -> Result<()> {
    let stored = archive.get_entry(record.wayfinder()).map_err(malformed)?;
    let capacity = record.compressed_size_hint().min(BUFFER_SIZE as u64) as usize;
    let mut stored = BufReader::with_capacity(capacity, stored.reader());
    let mut data = CrcReader::new(Method::of(record)?.decoder(&mut stored, out.options.limits));
    let len = record.uncompressed_size_hint();
    let path = name(record);
    let (file_type, mode) = type_and_mode(record, path.as_os_str().as_encoded_bytes());
    let entry = |kind| Entry { path, kind, mode, modified: modified(record) };
    match file_type {
        Type::File => {
            out.begin(entry(Kind::File { len }))?;
            out.copy(&mut data, 0..len)?;
            verify(data, record)?;
        }
        Type::Symlink => {
            let mut target = vec![0; len.min(MAX_PATH as u64 + 1) as usize];
            data.read_exact(&mut target).map_err(Error::decode)?;
            // A longer one is refused for its length.
            if target.len() <= MAX_PATH {
                verify(data, record)?;
            }
            out.begin(entry(Kind::Symlink { target: to_path(&target) }))?;
        }
        Type::Dir => out.begin(entry(Kind::Dir))?,
        Type::Special => out.begin(entry(Kind::Special))?,
    }
    out.end()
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
            CompressionMethod::BZIP2 => Self::Codec(Codec::Bzip2),
            CompressionMethod::ZSTD => Self::Codec(Codec::Zstd),
            CompressionMethod::XZ => Self::Codec(Codec::Xz),
            other => {
                let why = format_args!("compression method {other} is not supported");
                return Err(Error::new(ErrorKind::Unsupported, why));
            }
        })
    }

    fn decoder<'a>(self, stored: &'a mut dyn BufRead, limits: Limits) -> Box<dyn Read + 'a> {
        match self {
            Self::Store => Box::new(stored),
            Self::Deflate => Box::new(flate2::bufread::DeflateDecoder::new(stored)),
            Self::Deflate64 => Box::new(deflate64::Deflate64Decoder::with_buffer(stored)),
            Self::Codec(codec) => Box::new(codec.decoder(stored, limits)),
        }
    }
}

fn is_from_unix(record: &Record<'_>) -> bool {
    let system = record.version_made_by().creator_system();
    matches!(system, CreatorSystem::UNIX | CreatorSystem::MACOS)
}

/// An entry's name. From Unix it is bytes; from elsewhere it is text, and `\` is a separator.
fn name(record: &Record<'_>) -> PathBuf {
    let raw = record.file_path();
    let name = unicode_name(record).unwrap_or(raw.as_bytes());
    if is_from_unix(record) {
        return to_path(name);
    }
    let text = str::from_utf8(name).map_or_else(|_| from_cp437(name).into(), Cow::Borrowed);
    let text = text.replace('\\', "/");
    // A path from a drive's root is absolute on every platform.
    match text.as_bytes() {
        [drive, b':', rest @ ..] if drive.is_ascii_alphabetic() && rest.starts_with(b"/") => {
            to_path(rest)
        }
        name => to_path(name),
    }
}

/// Info-ZIP's UTF-8 copy of the name. It holds only while the name has the checksum that it states.
fn unicode_name<'a>(record: &'a Record<'_>) -> Option<&'a [u8]> {
    let mut fields = record.extra_fields();
    let (_, field) = fields.find(|(id, _)| *id == ExtraFieldId::INFO_ZIP_UNICODE_PATH)?;
    let checksum = rawzip::crc32(record.file_path().as_bytes()).to_le_bytes();
    field.strip_prefix(&[1])?.strip_prefix(&checksum).filter(|name| !name.is_empty())
}

/// Code page 437 is the format's encoding for names that are not UTF-8.
fn from_cp437(name: &[u8]) -> String {
    const UPPER_HALF: &str = "ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜ¢£¥₧ƒáíóúñÑªº¿⌐¬½¼¡«»░▒▓│┤╡╢╖╕╣║╗╝╜╛┐\
                              └┴┬├─┼╞╟╚╔╩╦╠═╬╧╨╤╥╙╘╒╓╫╪┘┌█▄▌▐▀αßΓπΣσµτΦΘΩδ∞φε∩≡±≥≤⌠⌡÷≈°∙·√ⁿ²■\u{a0}";
    let table: Vec<char> = ('\0'..='\x7f').chain(UPPER_HALF.chars()).collect();
    name.iter().map(|&byte| table[usize::from(byte)]).collect()
}

enum Type {
    File,
    Dir,
    Symlink,
    Special,
}

/// The attributes hold a Unix mode in their high half, if any, and DOS flags in the low one.
fn type_and_mode(record: &Record<'_>, name: &[u8]) -> (Type, Mode) {
    const DOS_READ_ONLY: u32 = 0x01;
    const DOS_DIR: u32 = 0x10;
    let attributes = record.external_attributes();
    let (unix, from_unix) = (attributes >> 16, is_from_unix(record));
    let is_empty = record.uncompressed_size_hint() == 0;
    let file_type = match if from_unix { unix & 0o170000 } else { 0 } {
        _ if name.ends_with(b"/") || (attributes & DOS_DIR != 0 && is_empty) => Type::Dir,
        0o040000 if is_empty => Type::Dir,
        0o120000 => Type::Symlink,
        // zip gives what it read from a pipe the pipe's own mode.
        0o010000 if !is_empty => Type::File,
        0o010000 | 0o020000 | 0o060000 | 0o140000 => Type::Special,
        _ => Type::File,
    };
    // As in unzip, a Unix mode is exact, and no bit above the permissions is kept. A file's setuid
    // and setgid bits go on to the writer, which reports them.
    let mode = match file_type {
        Type::Dir if from_unix && unix != 0 => Mode::Exact(unix & 0o777),
        _ if from_unix && unix != 0 => Mode::Exact(unix & 0o6777),
        Type::Dir => Mode::Masked(0o777),
        _ if unix & 0o170400 == 0o100400 => Mode::Masked(unix & 0o777),
        _ if attributes & DOS_READ_ONLY != 0 => Mode::Masked(0o444),
        _ => Mode::Masked(0o666),
    };
    (file_type, mode)
}

fn modified(record: &Record<'_>) -> Option<SystemTime> {
    match record.last_modified() {
        ZipDateTimeKind::Utc(time) => unix_time(time.to_unix(), time.nanosecond()),
        // A DOS time has no zone. unzip takes it to be local.
        ZipDateTimeKind::Local(time) => {
            let [month, day, hour, minute, second] =
                [time.month(), time.day(), time.hour(), time.minute(), time.second()]
                    .map(u8::cast_signed);
            let year = time.year().cast_signed();
            let civil =
                jiff::civil::DateTime::new(year, month, day, hour, minute, second, 0).ok()?;
            unix_time(jiff::tz::TimeZone::system().to_timestamp(civil).ok()?.as_second(), 0)
        }
    }
}

/// Reads at offsets through one buffer, so that small entries in order cost few system calls.
struct Source<'a> {
    /// The reader, and its offset in the archive.
    cursor: RefCell<(BufReader<&'a mut dyn ReadSeek>, u64)>,
    len: u64,
}

impl<'a> Source<'a> {
    fn new(input: &'a mut dyn ReadSeek, start: u64) -> io::Result<Self> {
        let len = input.seek(SeekFrom::End(0))?.saturating_sub(start);
        Ok(Self { cursor: RefCell::new((BufReader::with_capacity(16 << 10, input), len)), len })
    }

    /// The first four bytes, or zeros.
    fn head(&self) -> [u8; 4] {
        let mut head = [0; 4];
        self.read_exact_at(&mut head, 0).map_or([0; 4], |()| head)
    }
}

impl ReaderAt for Source<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if offset >= self.len {
            return Ok(0);
        }
        let (reader, position) = &mut *self.cursor.borrow_mut();
        reader.seek_relative(offset.wrapping_sub(*position).cast_signed())?;
        *position = offset;
        let read = reader.read(buffer)?;
        *position += read as u64;
        Ok(read)
    }
}
