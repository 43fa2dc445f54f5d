//! A short token for one state of a file.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::path::Path;
use std::str::FromStr;

use super::{Error, ErrorKind, Result};
use crate::{File, Metadata};

/// Files up to this size are identified by a content hash. Hashing a larger one to read a page of it would
/// cost more than the read.
const MAX_HASHED_LEN: u64 = 1 << 20;

/// The state of a file when it was read or written, to make a later change conditional on.
///
/// Up to 1 MiB it is a hash of the contents; beyond, of the inode, size and modification time. It
/// guards against accidents, not forgery, and holds for one build of this crate. It prints and
/// parses as 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(u64);

impl Version {
    /// `contents` is the whole file. `metadata` is only asked for if that is large.
    pub(super) fn of<E>(
        contents: &[u8],
        metadata: impl FnOnce() -> Result<Metadata, E>,
    ) -> Result<Self, E> {
        if contents.len() as u64 <= MAX_HASHED_LEN {
            Ok(Self(hash(contents)))
        } else {
            Ok(Self::of_metadata(&metadata()?))
        }
    }

    /// The version of a freshly opened file, with the bytes that it stands for if it is small.
    pub(super) fn read(file: &mut File) -> io::Result<(Self, Option<Vec<u8>>)> {
        let metadata = file.metadata()?;
        if metadata.len() <= MAX_HASHED_LEN {
            let mut contents = Vec::with_capacity(metadata.len() as usize + 1);
            if file.take(MAX_HASHED_LEN + 1).read_to_end(&mut contents)? as u64 <= MAX_HASHED_LEN {
                return Ok((Self(hash(&contents[..])), Some(contents)));
            }
        }
        Ok((Self::of_metadata(&metadata), None))
    }

    pub(super) fn of_metadata(metadata: &Metadata) -> Self {
        Self(hash((metadata.dev(), metadata.ino(), metadata.len(), metadata.modified().ok())))
    }

    pub(super) fn require(self, expected: Self, path: &Path) -> Result<()> {
        if self == expected { Ok(()) } else { Err(changed(path)) }
    }
}

pub(super) fn changed(path: &Path) -> Error {
    Error::about(path, ErrorKind::Changed, "the file has changed since it was read. Read it again.")
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Self).ok_or_else(|| {
            let message = "a version is 16 hex digits. Pass the one that a read of the file gave.";
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}
