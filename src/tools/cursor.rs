//! Cursors: the position at which a truncated result continues.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::{Error, ErrorKind, Result};
use crate::vfs::path;

/// Characters that a model or a client might alter when it copies the cursor.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'_').remove(b'-');

/// The position of the first item that a result left out.
///
/// Repeat the call with it to get the next part. It is plain text, never expires and
/// grants nothing, so it can make a round trip through a model. It names a place rather than a
/// count: entries that come or go in between cause no other entry to be missed or repeated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor(String);

/// A position in a file.
#[derive(Clone, Copy)]
pub(super) struct FilePosition {
    pub(super) byte: u64,
    pub(super) line: Option<u64>,
    /// A hash of the bytes just before, to detect that the text has shifted.
    pub(super) checksum: u32,
}

/// A position in a tree.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TreePosition {
    /// A line of the file, or the entry's rank in an order other than by name.
    pub(super) number: u64,
    pub(super) path: PathBuf,
}

impl Cursor {
    pub(super) fn file_position(&self) -> Result<FilePosition> {
        self.parse('f', |rest| {
            let (byte, rest) = rest.split_once('.')?;
            let (line, checksum) = rest.split_once('.')?;
            Some(FilePosition {
                byte: byte.parse::<i64>().ok()?.try_into().ok()?,
                line: Some(line.parse::<i64>().ok()?.try_into().ok()?).filter(|&line| line > 0),
                checksum: u32::from_str_radix(checksum, 16).ok()?,
            })
        })
    }

    pub(super) fn tree_position(&self) -> Result<TreePosition> {
        self.parse('t', |rest| {
            let (number, escaped) = rest.split_once(':')?;
            let bytes: Vec<u8> = percent_decode_str(escaped).collect();
            Some(TreePosition {
                number: number.parse().ok()?,
                path: path::to_os(&bytes).into_owned(),
            })
        })
    }

    fn parse<T>(&self, tag: char, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        self.0.strip_prefix(tag).and_then(parse).ok_or_else(invalid)
    }
}

pub(super) fn invalid() -> Error {
    let message = "the cursor is not from this call. Pass it exactly as it was given, with the same \
                   other arguments, or leave it out to start again.";
    Error::new(ErrorKind::InvalidArgument, message)
}

impl From<FilePosition> for Cursor {
    fn from(FilePosition { byte, line, checksum }: FilePosition) -> Self {
        Self(format!("f{byte}.{}.{checksum:x}", line.unwrap_or(0)))
    }
}

impl From<TreePosition> for Cursor {
    fn from(place: TreePosition) -> Self {
        let path = path::to_bytes(&place.path);
        Self(format!("t{}:{}", place.number, percent_encode(&path, ESCAPED)))
    }
}

impl From<String> for Cursor {
    /// Wraps a printed cursor. It is checked by the call that uses it.
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
