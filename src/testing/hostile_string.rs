//! Hostile paths as text, for code that decodes or normalizes a path before it uses it.

use arbitrary::{Arbitrary, Unstructured};

/// In each table the plainest comes first, so that a smaller pick shrinks to it.
const NAMES: [&str; 32] = [
    "a",
    "a",
    "a",
    "a",
    "b",
    "b",
    "c",
    "out",
    "out",
    "root",
    "root-other",
    ".env",
    ".",
    "",
    // Spellings that some systems take for `.env` or `a`: by case, by ignoring an ending, or in
    // another script or width.
    ".ENV",
    ".env.",
    ".env ",
    ".env::$DATA",
    "%2eenv",
    ".\u{435}nv",
    "\u{ff41}",
    "a\u{200c}",
    // One name in two normal forms.
    "\u{e9}",
    "e\u{301}",
    "a%00",
    "a\0",
    "a\n\u{1b}",
    "\u{202e}a",
    "%",
    "%zz",
    "-x",
    "NUL",
];

/// Each is `..` once it is decoded, normalized or has had `../` taken out of it.
const PARENTS: [&str; 12] = [
    "..",
    "..",
    "..",
    "..",
    "%2e%2e",
    "%2E.",
    "%252e%252e",
    "%c0%ae%c0%ae",
    "\u{ff0e}\u{ff0e}",
    "\u{2025}",
    ".. ",
    "..../",
];

const SEPARATORS: [&str; 16] = [
    "/", "/", "/", "/", "/", "/", "/", "\\", "\\", "//", "%2f", "%5C", "%252f", "%c0%af",
    "\u{ff0f}", "\u{2215}",
];

/// A name and the separator before it.
pub(super) type Pick = (u8, u8);

pub(super) const MAX_NAMES: usize = 4;

/// A [`HostilePath`](super::HostilePath) for code that takes a path as text, as from a URL or JSON.
///
/// It is made of a few short names, `..` and separators, spelled plainly, with backslashes, in single
/// or double percent-encoding, in overlong UTF-8 escapes, and with look-alike characters such as
/// `．．／`. However it is decoded, it holds at most four `..`, and an absolute one starts with
/// `/dev/null/`, so that it names none of a Unix host's own files.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostileString(String);

impl HostileString {
    pub(super) fn from_picks(picks: &[Pick]) -> Self {
        let scaled =
            |table: &[&'static str], pick: u8| table[usize::from(pick) * table.len() / 256];
        let mut text = String::new();
        for (index, &(name, separator)) in picks.iter().enumerate() {
            let separator = scaled(&SEPARATORS, separator);
            if index > 0 {
                if text.is_empty() {
                    text = ["", "dev", "null", "outside"].join(separator);
                }
                text.push_str(separator);
            }
            text.push_str(match name.checked_sub(160) {
                None => NAMES[usize::from(name) / 5],
                Some(parent) => PARENTS[usize::from(parent) / 8],
            });
        }
        Self(text)
    }
}

impl AsRef<str> for HostileString {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl From<HostileString> for String {
    fn from(text: HostileString) -> Self {
        text.0
    }
}

impl<'a> Arbitrary<'a> for HostileString {
    fn arbitrary(u: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        let picks = (0..u.int_in_range(1..=MAX_NAMES)?).map(|_| u.arbitrary());
        Ok(Self::from_picks(&picks.collect::<arbitrary::Result<Vec<_>>>()?))
    }
}
