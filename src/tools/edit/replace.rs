//! One replacement in a text, as a pure function of bytes.

use std::borrow::Cow;
use std::cell::OnceCell;

use memchr::{memchr, memchr_iter, memmem, memrchr};

use super::{diff, near};

/// How many matches of an ambiguous text the error lists.
const MAX_LISTED: usize = 10;

#[derive(Clone, Debug)]
pub(super) struct Replacement {
    pub(super) old: String,
    pub(super) new: String,
    pub(super) expect: Expect,
}

/// How often the old text may occur.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Expect {
    One,
    Any,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Charset {
    Utf8,
    /// A legacy encoding, of which only the ASCII range is understood.
    Unknown,
}

/// Why a replacement cannot be made.
pub(super) enum ReplaceError {
    Empty,
    Absent { hint: String },
    Ambiguous { lines: Vec<usize>, more: bool },
    NotAscii,
    MidCharacter,
    TooLarge,
}

impl Replacement {
    /// The new text, of at most `max_len` bytes, and the number of places replaced.
    pub(super) fn apply(
        &self,
        text: &[u8],
        charset: Charset,
        max_len: usize,
    ) -> Result<(Vec<u8>, usize), ReplaceError> {
        if self.old.is_empty() {
            return Err(ReplaceError::Empty);
        }
        let (flat, old) = (crlf_to_lf(text), crlf_to_lf(self.old.as_bytes()));
        let finder = memmem::Finder::new(&old);
        let Some(first) = finder.find(&flat) else {
            return Err(ReplaceError::Absent { hint: near::hint(&flat, &old) });
        };
        if self.expect == Expect::One {
            // Overlapping places count: "aa" does not say which part of "aaa" is meant.
            let next = |&at: &usize| Some(at + 1 + finder.find(&flat[at + 1..])?);
            let places: Vec<_> =
                std::iter::successors(Some(first), next).take(MAX_LISTED + 1).collect();
            if places.len() > 1 {
                let lines =
                    places.iter().take(MAX_LISTED).map(|&at| near::line_of(&flat, at)).collect();
                return Err(ReplaceError::Ambiguous { lines, more: places.len() > MAX_LISTED });
            }
        }

        if charset == Charset::Unknown {
            // In Shift-JIS, GBK and Big5, the second byte of a character can be one of ASCII's.
            let may_split = |at: usize| at > 0 && flat[at - 1] > 0x80 && flat[at] >= b'0';
            if !self.new.is_ascii() {
                return Err(ReplaceError::NotAscii);
            } else if finder.find_iter(&flat).any(may_split) {
                return Err(ReplaceError::MidCharacter);
            }
        }

        let mut insert = Insert::new(&old, self.new.as_bytes(), text);
        let mut offsets = Offsets { crlfs: memmem::find_iter(text, b"\r\n").peekable(), passed: 0 };
        let (mut result, mut copied, mut places) = (Vec::with_capacity(text.len()), 0, 0);
        for at in finder.find_iter(&flat) {
            let (start, end) = (offsets.original(at), offsets.original(at + old.len()));
            result.extend(&text[copied..start]);
            insert.write(start, end, &mut result);
            (copied, places) = (end, places + 1);
            if result.len() > max_len {
                return Err(ReplaceError::TooLarge);
            }
        }
        result.extend(&text[copied..]);
        if result.len() > max_len { Err(ReplaceError::TooLarge) } else { Ok((result, places)) }
    }
}

/// `text` with each CRLF as LF.
fn crlf_to_lf(text: &[u8]) -> Cow<'_, [u8]> {
    let (mut flat, mut copied) = (Vec::new(), 0);
    for at in memmem::find_iter(text, b"\r\n") {
        flat.extend(&text[copied..at]);
        copied = at + 1;
    }
    if copied == 0 {
        return text.into();
    }
    flat.extend(&text[copied..]);
    flat.into()
}

/// Maps increasing offsets in the LF-only text back to offsets in the original.
struct Offsets<'a> {
    crlfs: std::iter::Peekable<memmem::FindIter<'a, 'static>>,
    passed: usize,
}

impl Offsets<'_> {
    fn original(&mut self, flat: usize) -> usize {
        while self.crlfs.next_if(|&crlf| crlf < flat + self.passed).is_some() {
            self.passed += 1;
        }
        flat + self.passed
    }
}

/// The new text, to be written with the line endings of each place that it goes to.
struct Insert<'a> {
    old: &'a [u8],
    typed: &'a [u8],
    new: Cow<'a, [u8]>,
    text: &'a [u8],
    /// For each line of the new text, the line of the old that it stands for.
    origins: OnceCell<Vec<usize>>,
    /// The line feed that ends the line of the latest place. Kept, or one long line with many
    /// places would be scanned once for each.
    line_end: Option<usize>,
    last_line_end: Option<usize>,
}

impl<'a> Insert<'a> {
    fn new(old: &'a [u8], typed: &'a [u8], text: &'a [u8]) -> Self {
        let (line_end, last_line_end) = (memchr(b'\n', text), memrchr(b'\n', text));
        let (new, origins) = (crlf_to_lf(typed), OnceCell::new());
        Self { old, typed, new, text, origins, line_end, last_line_end }
    }

    /// Writes what replaces `text[start..end]`.
    fn write(&mut self, start: usize, end: usize, result: &mut Vec<u8>) {
        let text = self.text;
        if self.line_end.is_some_and(|line_end| line_end < end) {
            self.line_end = memchr(b'\n', &text[end..]).map(|at| end + at);
        }
        // A file without line endings has no style to preserve.
        let Some(line_end) = self.line_end.or(self.last_line_end) else {
            return result.extend(self.typed);
        };
        let is_crlf = |feed: usize| text[..feed].ends_with(b"\r");
        let mut endings: Vec<bool> =
            memchr_iter(b'\n', &text[start..end]).map(|at| is_crlf(start + at)).collect();
        let own = endings.last().copied().filter(|_| self.old.ends_with(b"\n"));
        endings.push(own.unwrap_or_else(|| is_crlf(line_end)));
        let mixed = endings.contains(&!endings[0]);

        let mut copied = 0;
        for (line, feed) in memchr_iter(b'\n', &self.new).enumerate() {
            let origin = if mixed { self.origins()[line] } else { 0 };
            result.extend(&self.new[copied..feed]);
            // After a stray CR, a bare LF would read as a CRLF and swallow it.
            if endings[origin] || self.new[..feed].ends_with(b"\r") {
                result.push(b'\r');
            }
            copied = feed;
        }
        result.extend(&self.new[copied..]);
    }

    fn origins(&self) -> &[usize] {
        self.origins.get_or_init(|| {
            let lines = |text| <[u8]>::split(text, |&byte| byte == b'\n').collect::<Vec<_>>();
            let (old, new) = (lines(self.old), lines(&self.new));
            let mut origins = vec![0; new.len()];
            for step in diff::compare(&old, &new) {
                let from = step.old_range();
                for (index, line) in step.new_range().enumerate() {
                    origins[line] = (from.start + index).min(from.end.saturating_sub(1));
                }
            }
            origins
        })
    }
}
