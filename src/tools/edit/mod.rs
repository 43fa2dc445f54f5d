//! Exact, all-or-nothing replacement of text in a file.

mod diff;
mod near;
mod replace;

use std::borrow::Cow;
use std::path::Path;

use camino::Utf8Path;

use self::replace::{Charset, Expect, ReplaceError, Replacement};
use super::read::read_whole;
use super::{Encoding, Error, ErrorKind, Result, Tools, Version, encoding, version};

/// The largest file that is edited, before or after.
const MAX_LEN: usize = 64 << 20;

/// Replacements to make in one file, each in the result of the one before.
///
/// Text is matched and inserted literally, except that LF and CRLF stand for each other: new lines
/// get the endings of the lines that they replace.
///
/// ```
/// use beneath::Sandbox;
/// use beneath::tools::{Edit, ErrorKind, Lines, Tools};
///
/// let tools = Tools::new(Sandbox::temp()?);
/// tools.write("app.ini", "port=80\n")?;
/// let seen = tools.read("app.ini", &Lines::all())?.version();
///
/// let edit = Edit::new().replace("80", "443").if_unchanged(seen);
/// assert_eq!(tools.preview("app.ini", &edit)?.diff(), "@@ -1,1 +1,1 @@\n-port=80\n+port=443\n");
///
/// tools.write("app.ini", "port=8000\n")?;
/// assert_eq!(tools.edit("app.ini", &edit).unwrap_err().kind(), ErrorKind::Changed);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Edit {
    replacements: Vec<Replacement>,
    version: Option<Version>,
}

impl Edit {
    /// An edit with no replacement yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces `old`, which must occur exactly once.
    #[must_use]
    pub fn replace(self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.then(old.into(), new.into(), Expect::One)
    }

    /// Replaces `old` everywhere, from the top and without overlap. It must occur at least once.
    #[must_use]
    pub fn replace_all(self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.then(old.into(), new.into(), Expect::Any)
    }

    /// Fails with [`ErrorKind::Changed`] unless the file is still at `version`, if there is one.
    #[must_use]
    pub fn if_unchanged(mut self, version: impl Into<Option<Version>>) -> Self {
        self.version = version.into();
        self
    }

    fn then(mut self, old: String, new: String, expect: Expect) -> Self {
        self.replacements.push(Replacement { old, new, expect });
        self
    }
}

/// What an [`Edit`] did, or would do.
#[derive(Clone, Debug)]
pub struct Edited {
    replaced: usize,
    diff: String,
    cut: bool,
    in_place: bool,
    version: Version,
}

impl Edited {
    /// How many places were replaced, over all replacements.
    pub fn replaced(&self) -> usize {
        self.replaced
    }

    /// The hunks of a unified diff, for reading: it has no file header and shows CRLF as LF.
    pub fn diff(&self) -> &str {
        &self.diff
    }

    /// Whether the diff is incomplete because of its size. The edit never is.
    pub fn is_cut(&self) -> bool {
        self.cut
    }

    /// Whether the file was overwritten in place, and so not atomically. See [`Tools::save`].
    pub fn is_in_place(&self) -> bool {
        self.in_place
    }

    /// The state of the file now, for the next edit's [`Edit::if_unchanged`].
    pub fn version(&self) -> Version {
        self.version
    }
}

impl Tools {
    /// Makes all of an edit's replacements, or none, in a text file of up to 64 MiB.
    ///
    /// Every other byte, the encoding and the mode are kept. The file is replaced atomically, so a
    /// symlink to it stays a link, and its other hard links keep the old text. A writable file
    /// that a rename cannot replace is edited in place, as by [`save`](Self::save).
    ///
    /// Edits and writes by any `Tools` are serialized, on Unix across processes too (`flock`). A
    /// write by a program that takes no lock is detected until just before the replacement.
    ///
    /// # Errors
    ///
    /// The errors of [`preview`](Self::preview) and of [`save`](Self::save), and
    /// [`Changed`](crate::tools::ErrorKind::Changed) if another program writes the file meanwhile.
    pub fn edit(&self, path: impl AsRef<Utf8Path>, edit: &Edit) -> Result<Edited> {
        let path = &self.locate(path.as_ref())?;
        let _guard = self.lock_target(path);
        let mut file = self.open_locked(path)?;
        let (mut edited, contents) = self.plan(path, &mut file, edit)?;
        if let Some(contents) = contents {
            let now = Version::read(&mut self.open(path)?).map_err(|e| Error::reading(path, e))?;
            if now.0 != edited.version {
                return Err(version::changed(path));
            }
            let saved = self.replace(path, &contents)?;
            (edited.version, edited.in_place) = (saved.version(), saved.is_in_place());
        }
        Ok(edited)
    }

    /// What [`edit`](Self::edit) would do if the file may be written. Nothing is changed.
    ///
    /// # Errors
    ///
    /// [`EmptyEdit`](crate::tools::ErrorKind::EmptyEdit),
    /// [`NoMatch`](crate::tools::ErrorKind::NoMatch) or
    /// [`ManyMatches`](crate::tools::ErrorKind::ManyMatches) if an old text does not identify what
    /// to replace; [`NotText`](crate::tools::ErrorKind::NotText),
    /// [`Unencodable`](crate::tools::ErrorKind::Unencodable) or
    /// [`TooLarge`](crate::tools::ErrorKind::TooLarge) if the file cannot take the edit;
    /// [`Changed`](crate::tools::ErrorKind::Changed) if it is not at the required version;
    /// [`Sandbox`](crate::tools::ErrorKind::Sandbox) if it cannot be read.
    pub fn preview(&self, path: impl AsRef<Utf8Path>, edit: &Edit) -> Result<Edited> {
        let path = &self.locate(path.as_ref())?;
        Ok(self.plan(path, &mut self.open(path)?, edit)?.0)
    }

    /// The outcome, and the file's new bytes if they differ.
    fn plan(
        &self,
        path: &Path,
        file: &mut crate::File,
        edit: &Edit,
    ) -> Result<(Edited, Option<Vec<u8>>)> {
        let count = edit.replacements.len();
        if count == 0 {
            let message = "the edit has no replacement. Give an old and a new text.";
            return Err(Error::about(path, ErrorKind::EmptyEdit, message));
        }
        // Taken first, so that a write during the read shows as a change.
        let metadata = file.metadata();
        let contents = read_whole(file, path, MAX_LEN as u64)?;
        let version = Version::of(&contents, || metadata).map_err(|e| Error::reading(path, e))?;
        version.require(edit.version.unwrap_or(version), path)?;

        let encoding = Encoding::detect(&contents, path)?;
        let before = encoding.editable(&contents).ok_or_else(|| {
            let message =
                "the file is malformed UTF-16, so an edit would lose bytes. Tell the user.";
            Error::about(path, ErrorKind::NotText, message)
        })?;
        let is_legacy = encoding == Encoding::Utf8 && encoding::is_legacy(&before);
        let charset = if is_legacy { Charset::Unknown } else { Charset::Utf8 };

        let (mut after, mut replaced) = (Cow::Borrowed(&*before), 0);
        for (index, replacement) in edit.replacements.iter().enumerate() {
            self.check_stop()?;
            let (text, places) = replacement
                .apply(&after, charset, MAX_LEN)
                .map_err(|error| error.into_error(path, index, count))?;
            (after, replaced) = (text.into(), replaced + places);
        }
        let (diff, cut) = diff::hunks(&before, &after, self.max_bytes);
        let contents = (after != before).then(|| encoding.restore(&after));
        Ok((Edited { replaced, diff, cut, in_place: false, version }, contents))
    }
}

impl ReplaceError {
    fn into_error(self, path: &Path, index: usize, count: usize) -> Error {
        let (kind, why) = match self {
            Self::Empty => (
                ErrorKind::EmptyEdit,
                "the old text is empty. To insert, give the text next to the place and repeat it in \
                 the new text; to fill an empty file, write it."
                    .to_owned(),
            ),
            Self::Absent { hint } => {
                (ErrorKind::NoMatch, format!("the old text was not found. {hint}"))
            }
            Self::Ambiguous { lines, more } => {
                let lines: Vec<_> = lines.iter().map(usize::to_string).collect();
                let why = format!(
                    "the old text occurs {}{} times, at lines {}. Add nearby text until it is \
                     unique, or replace all.",
                    if more { "more than " } else { "" },
                    lines.len(),
                    lines.join(", ")
                );
                (ErrorKind::ManyMatches, why)
            }
            Self::NotAscii => (
                ErrorKind::Unencodable,
                "the file is in an unknown encoding that is not UTF-8, so only ASCII can be added. \
                 Use ASCII, or convert the file first."
                    .to_owned(),
            ),
            Self::MidCharacter => (
                ErrorKind::Unencodable,
                "the file is in an unknown encoding that is not UTF-8, and the old text is found \
                 where it may be the end of a character. Convert the file first."
                    .to_owned(),
            ),
            Self::TooLarge => (
                ErrorKind::TooLarge,
                "the file would grow past 64 MiB. Use a command for this.".to_owned(),
            ),
        };
        let which =
            if count > 1 { format!("edit {} of {count}: ", index + 1) } else { String::new() };
        Error::about(path, kind, format!("{which}{why} The file is unchanged."))
    }
}
