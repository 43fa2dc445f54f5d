//! The records of pax extended headers, and the maps of sparse files.
//!
//! The `tar` crate splits records at each newline, which a name or an attribute may hold. The
//! sparse formats are in <https://www.gnu.org/software/tar/manual/html_node/Sparse-Formats.html>.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::entry::to_path;
use super::{Error, ErrorKind, Result};

/// What extended headers say about the next entry, in place of its own header.
#[derive(Default)]
pub(super) struct Overrides {
    pub(super) path: Option<PathBuf>,
    pub(super) link: Option<PathBuf>,
    pub(super) size: Option<u64>,
    pub(super) modified: Option<SystemTime>,
    /// A sparse file's real name. Its `path` is made up, for readers that do not know the format.
    pub(super) sparse_path: Option<PathBuf>,
    /// A sparse file's length with its holes.
    pub(super) sparse_len: Option<u64>,
    /// The offset and the length of each stretch of data, in turn.
    pub(super) sparse_map: Vec<u64>,
    /// In sparse format 1.0, the map comes before the file's data instead.
    pub(super) map_is_in_data: bool,
}

impl Overrides {
    /// Takes in the records of one header, each of the form `LENGTH KEY=VALUE\n`.
    pub(super) fn parse(&mut self, mut records: &[u8]) -> Result<()> {
        while records.first().is_some_and(|&byte| byte != 0) {
            let (key, value, rest) =
                split_record(records).ok_or_else(|| Error::damaged("a pax record is malformed"))?;
            records = rest;
            if !value.is_empty() {
                self.set(key, value)?;
            }
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        match key {
            b"path" => self.path = Some(to_path(value)),
            b"linkpath" => self.link = Some(to_path(value)),
            b"size" => self.size = Some(number(value)?),
            b"mtime" => self.modified = time(value),
            b"GNU.sparse.name" => self.sparse_path = Some(to_path(value)),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_len = Some(number(value)?),
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => self.sparse_map.push(number(value)?),
            b"GNU.sparse.map" => {
                self.sparse_map =
                    value.split(|&byte| byte == b',').map(number).collect::<Result<_>>()?;
            }
            b"GNU.sparse.major" => match number(value)? {
                major @ (0 | 1) => self.map_is_in_data = major == 1,
                major => {
                    let why = format_args!("sparse format {major} is not supported");
                    return Err(Error::new(ErrorKind::Unsupported, why));
                }
            },
            _ => {}
        }
        Ok(())
    }
}

/// The first record's key and value, and the records after it.
fn split_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = records.iter().position(|&byte| byte == b' ')?;
    let len = usize::try_from(number(&records[..space]).ok()?).ok()?;
    let (record, rest) = records.split_at_checked(len)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

pub(super) fn number(digits: &[u8]) -> Result<u64> {
    let parsed = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    parsed.ok_or_else(|| Error::damaged("a number in an extended header is malformed"))
}

/// Seconds from 1970, perhaps negative, with any number of decimals.
fn time(value: &[u8]) -> Option<SystemTime> {
    let text = str::from_utf8(value).ok()?;
    let unsigned = text.strip_prefix('-');
    let magnitude = unsigned.unwrap_or(text);
    let (seconds, decimals) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let span = Duration::new(seconds.parse().ok()?, format!("{decimals:0<9.9}").parse().ok()?);
    match unsigned {
        Some(_) => SystemTime::UNIX_EPOCH.checked_sub(span),
        None => SystemTime::UNIX_EPOCH.checked_add(span),
    }
}

/// Where a sparse file of `len` bytes has data, of which the archive holds `stored` bytes.
pub(super) fn extents(map: &[u64], len: u64, stored: u64) -> Result<Vec<Range<u64>>> {
    let misfit = || Error::damaged("the sparse map does not fit the file");
    let (pairs, []) = map.as_chunks() else { return Err(misfit()) };
    let (mut extents, mut end, mut total) = (Vec::new(), 0, 0);
    for &[offset, count] in pairs {
        end = offset
            .checked_add(count)
            .filter(|&to| end <= offset && to <= len)
            .ok_or_else(misfit)?;
        total += count;
        extents.push(offset..end);
    }
    if total == stored { Ok(extents) } else { Err(misfit()) }
}
