//! What an extraction tells its caller, on the way and at the end.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};

/// What an extraction did.
#[derive(Clone, Debug, Default)]
#[must_use = "entries may have been skipped"]
pub struct Report {
    pub(super) entries: u64,
    pub(super) bytes: u64,
    pub(super) skipped: Vec<Skipped>,
    pub(super) cp437_names: u64,
    pub(super) unverified: Unverified,
}

/// The files from a compressed tar archive whose checksum has not been checked.
#[derive(Clone, Debug, Default)]
pub(super) struct Unverified {
    pub(super) count: u64,
    /// The first of them.
    pub(super) paths: Vec<PathBuf>,
    path_bytes: u64,
}

impl Unverified {
    pub(super) fn add(&mut self, path: &Path, max_path_bytes: u64) {
        self.count += 1;
        self.path_bytes += path.as_os_str().len() as u64;
        if self.path_bytes <= max_path_bytes {
            self.paths.push(path.into());
        }
    }
}

impl Report {
    /// How many entries were extracted.
    pub fn entries(&self) -> u64 {
        self.entries
    }

    /// The total length of the files that were extracted, holes included.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What was left out, and why.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// How many zip names were not UTF-8, and were read as code page 437 because no
    /// [`encoding`](super::Extractor::encoding) was given.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the CLI uses it"))]
    pub(crate) fn cp437_names(&self) -> u64 {
        self.cp437_names
    }
}

/// An entry that was left out, or a part of one. It displays as its name, escaped, and the cause.
#[derive(Clone, Debug)]
pub struct Skipped {
    pub(super) path: PathBuf,
    pub(super) reason: SkipReason,
    pub(super) message: Cow<'static, str>,
}

impl Skipped {
    /// The entry's name in the archive. It is untrusted.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The class of the cause.
    pub fn reason(&self) -> SkipReason {
        self.reason
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.path, self.message)
    }
}

/// Why something was [`Skipped`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SkipReason {
    /// The entry's name or its link leads outside the destination, or could be made to.
    LeadsOutside,
    /// The entry is a device, a FIFO, a socket or of an unknown type.
    SpecialFile,
    /// The entry asks for a setuid or setgid bit. A file is extracted without it, and a hard link
    /// to a file that has one is not made.
    Setuid,
    /// A zip entry's local header gives another name than the central directory, so another program
    /// may see another file. The entry is extracted under the central directory's name alone.
    ConflictingName,
    /// The name is taken, under [`Existing::Keep`](super::Existing::Keep).
    Exists,
    /// The sandbox or the filesystem refused this entry, for instance by a rule of a policy.
    Sandbox(crate::ErrorKind),
}

/// How far decoding has come, for [`Extractor::on_progress`](super::Extractor::on_progress).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The current entry's name in the archive. It is untrusted: escape it for a terminal.
    pub path: &'a Path,
    /// The entries so far, this one included.
    pub entries: u64,
    /// The bytes of file contents so far.
    pub bytes: u64,
    /// About how many bytes of the archive have been read, to compare with its length.
    pub archive_bytes: u64,
}
