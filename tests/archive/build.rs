//! Writes archives that no honest tool would. The fuzz target shares this.

#![allow(dead_code, reason = "the fuzz target uses a part of this")]

use std::io::Write;

/// The time of every tar entry.
pub(crate) const MODIFIED: u64 = 1_500_000_000;

/// An entry, with its tar type flag.
#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub(crate) flag: u8,
    pub(crate) name: Vec<u8>,
    /// A file's contents, or a link's target.
    pub(crate) data: Vec<u8>,
    pub(crate) mode: u32,
}

pub(crate) fn item(flag: u8, name: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Item {
    let mode = if flag == b'5' { 0o755 } else { 0o644 };
    Item { flag, name: name.as_ref().into(), data: data.as_ref().into(), mode }
}

/// Entries with `;` between them: `file = text`, `dir/`, `symlink -> target`, `hard => original`.
pub(crate) fn items(text: &str) -> Vec<Item> {
    let parse = |entry: &str| {
        let split =
            |(flag, sign)| entry.split_once(sign).map(|(name, data)| item(flag, name, data));
        let signs = [(b'0', " = "), (b'2', " -> "), (b'1', " => ")];
        signs.into_iter().find_map(split).unwrap_or_else(|| item(b'5', entry, ""))
    };
    text.split(';').map(str::trim).map(parse).collect()
}

/// A header that states `size`, whatever follows it.
pub(crate) fn tar_header(item: &Item, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    let fields = header.as_old_mut();
    fields.name.iter_mut().zip(&item.name).for_each(|(to, from)| *to = *from);
    if matches!(item.flag, b'1' | b'2') {
        fields.linkname.iter_mut().zip(&item.data).for_each(|(to, from)| *to = *from);
    }
    fields.linkflag = [item.flag];
    header.set_mode(item.mode);
    header.set_mtime(MODIFIED);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().into()
}

pub(crate) fn tar(items: &[Item]) -> Vec<u8> {
    fn append(archive: &mut Vec<u8>, entry: &Item) {
        let is_link = matches!(entry.flag, b'1' | b'2');
        if entry.name.len() > 100 {
            append(archive, &item(b'L', "long", &entry.name));
        }
        if is_link && entry.data.len() > 100 {
            append(archive, &item(b'K', "long", &entry.data));
        }
        let data = if is_link { &[][..] } else { &entry.data };
        archive.extend(tar_header(entry, data.len() as u64));
        archive.extend(data);
        archive.resize(archive.len().next_multiple_of(512), 0);
    }
    let mut archive = Vec::new();
    items.iter().for_each(|entry| append(&mut archive, entry));
    archive.extend([0; 1024]);
    archive
}

/// A pax extended header, for the entry after it.
pub(crate) fn pax(records: &[(&str, &str)]) -> Item {
    let record = |(key, value): &(&str, &str)| {
        let rest = format!(" {key}={value}\n");
        let len = (rest.len()..).find(|len| len.to_string().len() + rest.len() == *len).unwrap();
        format!("{len}{rest}")
    };
    item(b'x', "pax", records.iter().map(record).collect::<String>())
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A zip entry, with fields that a test may falsify.
#[derive(Clone)]
pub(crate) struct ZipItem {
    pub(crate) name: Vec<u8>,
    pub(crate) stored: Vec<u8>,
    pub(crate) len: u32,
    pub(crate) crc: u32,
    pub(crate) method: u16,
    /// 3 for Unix, 0 for DOS and Windows.
    pub(crate) system: u8,
    pub(crate) attributes: u32,
    pub(crate) extra: Vec<u8>,
    /// Where the central directory says that it starts, if not where it does.
    pub(crate) offset: Option<u32>,
}

pub(crate) fn crc(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

impl From<&Item> for ZipItem {
    fn from(item: &Item) -> Self {
        let file_type = match item.flag {
            b'2' => 0o120000,
            b'3' => 0o020000,
            b'5' => 0o040000,
            _ => 0o100000,
        };
        Self {
            name: item.name.clone(),
            stored: item.data.clone(),
            len: item.data.len() as u32,
            crc: crc(&item.data),
            method: 0,
            system: 3,
            attributes: (file_type | item.mode & 0o7777) << 16,
            extra: Vec::new(),
            offset: None,
        }
    }
}

pub(crate) fn zip(items: &[Item]) -> Vec<u8> {
    zip_of(&items.iter().map(ZipItem::from).collect::<Vec<_>>())
}

pub(crate) fn zip_of(items: &[ZipItem]) -> Vec<u8> {
    let (mut archive, mut directory) = (Vec::new(), Vec::new());
    for item in items {
        // The version, flags, method, time and date; the checksum and sizes; two lengths.
        let shared = [
            [20, 0, item.method, 0, 0x5021].map(u16::to_le_bytes).concat(),
            [item.crc, item.stored.len() as u32, item.len].map(u32::to_le_bytes).concat(),
            [item.name.len() as u16, item.extra.len() as u16].map(u16::to_le_bytes).concat(),
        ]
        .concat();
        let offset = item.offset.unwrap_or(archive.len() as u32);
        let last = [item.attributes, offset].map(u32::to_le_bytes).concat();
        let (name, extra) = (&item.name[..], &item.extra[..]);
        archive.extend([&b"PK\x03\x04"[..], &shared, name, extra, &item.stored].concat());
        let start = [&b"PK\x01\x02"[..], &[20, item.system]].concat();
        directory.extend([&start[..], &shared, &[0; 6], &last, name, extra].concat());
    }
    let counts = [0, 0, items.len() as u16, items.len() as u16].map(u16::to_le_bytes).concat();
    let span = [directory.len() as u32, archive.len() as u32].map(u32::to_le_bytes).concat();
    [&archive[..], &directory, b"PK\x05\x06", &counts, &span, &[0; 2]].concat()
}
