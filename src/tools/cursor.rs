//! Where a cut result goes on.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::{Error, ErrorKind, Result};
use crate::vfs::path;

/// Whatever a model or a client might alter in passing.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'_').remove(b'-');

/// The place of the first thing that a result left out.
///
/// Repeat the call with it to get the next part. It is plain text, holds no state on this side and
/// grants nothing, so it can make a round trip through a model. It names a place rather than a
/// count: entries that come or go in between cause no other entry to be missed or repeated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor(String);

/// A place in a file.
#[derive(Clone, Copy)]
pub(super) struct InFile {
    pub(super) byte: u64,
    pub(super) line: Option<u64>,
    /// A hash of the bytes just before, which shows whether `byte` still means the same.
    pub(super) landmark: u32,
}

/// A place in a tree.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct InTree {
    /// A line of the file, or the entry's rank in an order other than by name.
    pub(super) number: u64,
    pub(super) path: PathBuf,
}

impl Cursor {
    pub(super) fn in_file(&self) -> Result<InFile> {
        self.parse('f', |rest| {
            let (byte, rest) = rest.split_once('.')?;
            let (line, landmark) = rest.split_once('.')?;
            Some(InFile {
                byte: byte.parse::<i64>().ok()?.try_into().ok()?,
                line: Some(line.parse::<i64>().ok()?.try_into().ok()?).filter(|&line| line > 0),
                landmark: u32::from_str_radix(landmark, 16).ok()?,
            })
        })
    }

    pub(super) fn in_tree(&self) -> Result<InTree> {
        self.parse('t', |rest| {
            let (number, escaped) = rest.split_once(':')?;
            let bytes: Vec<u8> = percent_decode_str(escaped).collect();
            Some(InTree { number: number.parse().ok()?, path: path::to_os(&bytes).into_owned() })
        })
    }

    fn parse<T>(&self, tag: char, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        self.0.strip_prefix(tag).and_then(parse).ok_or_else(foreign)
    }
}

pub(super) fn foreign() -> Error {
    let message = "the cursor is not from this call. Pass it exactly as it was given, with the same \
                   other arguments, or leave it out to start again.";
    Error::new(ErrorKind::InvalidArgument, message)
}

impl From<InFile> for Cursor {
    fn from(InFile { byte, line, landmark }: InFile) -> Self {
        Self(format!("f{byte}.{}.{landmark:x}", line.unwrap_or(0)))
    }
}

impl From<InTree> for Cursor {
    fn from(place: InTree) -> Self {
        let path = path::to_bytes(&place.path);
        Self(format!("t{}:{}", place.number, percent_encode(&path, ESCAPED)))
    }
}

impl From<String> for Cursor {
    /// Takes back a printed cursor. It is checked by the call that uses it.
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
