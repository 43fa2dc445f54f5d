//! Parses one gitignore line into a glob for each path component.
//!
//! Existing glob crates match whole paths, as bytes. Rules need to match one name at a time (to
//! carry their state into a subdirectory, and to compare the source and destination of a rename),
//! and to compare case-folded characters.
//!
//! Case folding can lose a match: `[!A-Z]` matches `a` as written, but matches no letter once case
//! is ignored. So a name is also compared as written. A pattern matches if it does under any
//! [`Reading`], but an exception (`!pattern`) must match under all of them.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

/// The most segments in one pattern. Each segment takes one bit of a `u64`.
pub(super) const MAX_SEGMENTS: usize = 64;

#[derive(Debug)]
pub(super) struct GlobPattern {
    pub(super) segments: Vec<Segment>,
    /// Whether the pattern ends in a slash, and so matches only directories.
    pub(super) only_dirs: bool,
    /// Whether the pattern starts with `!`.
    pub(super) exception: bool,
}

/// The part of a pattern that matches one name.
#[derive(Debug)]
pub(super) struct Segment {
    folded: Vec<Token>,
    /// The tokens without case folding: `chars` has one for each character, and `bytes` one for
    /// each byte.
    chars: Vec<Token>,
    bytes: Vec<Token>,
    in_exception: bool,
    /// Whether the segment is ASCII and has no `[...]` class. If so, an ASCII name needs to be
    /// compared under only one [`Reading`] instead of all three.
    is_plain: bool,
    /// Whether any number of directories may come before the name, as after `**/`.
    pub(super) floating: bool,
}

/// A way to compare a name with a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// Compares characters, ignoring case and Unicode normal form.
    Folded,
    Chars,
    /// Compares bytes, as git does, so `?` matches one byte. Each byte is stored in a `char`.
    Bytes,
}

/// A file name, converted to the forms that each [`Reading`] needs.
pub(super) enum MatchedName<'a> {
    /// An ASCII name, which is the usual case and needs no conversion.
    Ascii(&'a [u8]),
    Other {
        bytes: &'a [u8],
        text: Cow<'a, str>,
        folded: String,
    },
}

impl<'a> MatchedName<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        if bytes.is_ascii() {
            return Self::Ascii(bytes);
        }
        let text = String::from_utf8_lossy(bytes);
        Self::Other { bytes, folded: fold_text(&text), text }
    }
}

#[derive(Debug)]
enum Token {
    Char(char),
    AnyChar,
    AnyRun,
    Class { negated: bool, ranges: Vec<(char, char)> },
}

/// Returns the reason if `line` is not a valid pattern.
pub(crate) fn check_pattern(line: &str) -> Result<(), &'static str> {
    GlobPattern::parse(line).map(drop)
}

impl GlobPattern {
    /// Parses one line. Git treats a blank line, a comment or a malformed pattern as matching
    /// nothing. Here they are errors, because a rule that silently matched nothing would leave
    /// files unprotected.
    pub(super) fn parse(line: &str) -> Result<Self, &'static str> {
        if line.contains(['\0', '\n', '\r']) {
            return Err("it holds a line break or a NUL; give one pattern at a time");
        }
        if line.starts_with('#') {
            return Err(r"it would be a comment; write \# for a name that starts with #");
        }
        let trimmed = line.trim_end_matches(' ');
        let escapes = trimmed.bytes().rev().take_while(|&byte| byte == b'\\').count();
        let line = &line[..line.len().min(trimmed.len() + escapes % 2)];
        let (exception, line) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest));
        let body = line.trim_end_matches('/');

        let mut segments = Vec::new();
        let mut floating = !body.contains('/');
        let mut open_ended = false;
        for name in body.split('/').filter(|name| !matches!(*name, "" | ".")) {
            open_ended = name.len() > 1 && name.bytes().all(|byte| byte == b'*');
            if name == ".." {
                return Err("a real location never holds `..`");
            } else if !open_ended {
                segments.push(Segment::parse(name, floating, exception)?);
            }
            floating = open_ended;
        }
        if open_ended {
            segments.push(Segment::parse("*", floating, exception)?);
        }
        match segments.len() {
            0 => Err("it names nothing; `*` matches everything"),
            1..=MAX_SEGMENTS => Ok(Self { segments, only_dirs: body != line, exception }),
            _ => Err("it has more than 64 names"),
        }
    }

    /// Creates a pattern that matches exactly the path made of `names`.
    pub(super) fn literal<'a>(names: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let segment = |name: &[u8]| Segment {
            folded: fold_text(&String::from_utf8_lossy(name)).chars().map(Token::Char).collect(),
            chars: Vec::new(),
            bytes: name.iter().map(|&byte| Token::Char(byte.into())).collect(),
            in_exception: false,
            is_plain: name.is_ascii(),
            floating: false,
        };
        let segments: Vec<_> = names.map(segment).collect();
        let fits = (1..=MAX_SEGMENTS).contains(&segments.len());
        fits.then_some(Self { segments, only_dirs: false, exception: false })
    }
}

fn tokenize(name: &str, reading: Reading) -> Result<Vec<Token>, &'static str> {
    let mut tokens = Vec::new();
    let mut literal = String::new();
    let mut in_braces = None;
    let mut rest = name;
    loop {
        let next = take(&mut rest);
        // Fold each run of literal text as a whole, so that a letter and its combining accent are
        // composed.
        if matches!(next, None | Some('*' | '?' | '[')) {
            let run = std::mem::take(&mut literal);
            match reading {
                Reading::Folded => tokens.extend(fold_text(&run).chars().map(Token::Char)),
                Reading::Chars => tokens.extend(run.chars().map(Token::Char)),
                Reading::Bytes => tokens.extend(run.bytes().map(|byte| Token::Char(byte.into()))),
            }
        }
        match next {
            None if tokens.is_empty() => return Err("a name in it has no visible character"),
            None => return Ok(tokens),
            Some('*') if matches!(tokens.last(), Some(Token::AnyRun)) => {}
            Some('*') => tokens.push(Token::AnyRun),
            Some('?') => tokens.push(Token::AnyChar),
            Some('[') => tokens.push(class(&mut rest, reading)?),
            Some('\\') => literal.push(escaped(&mut rest)?),
            // Reject `{a,b}`. The text up to the next `}` is searched only once, however many `{`
            // it contains, so that parsing stays linear.
            Some('{') if in_braces.is_none_or(|after| rest.len() < after) => {
                let (inside, after) = rest.split_once('}').unwrap_or_default();
                if inside.contains(',') {
                    return Err(
                        r"gitignore has no {a,b}; give each pattern, or write \{ for a brace",
                    );
                }
                in_braces = Some(after.len());
                literal.push('{');
            }
            Some(c) => literal.push(c),
        }
    }
}

fn take(rest: &mut &str) -> Option<char> {
    let mut chars = rest.chars();
    let first = chars.next();
    *rest = chars.as_str();
    first
}

fn escaped(rest: &mut &str) -> Result<char, &'static str> {
    take(rest)
        .filter(|c| !c.is_alphanumeric())
        .ok_or("a backslash escapes a symbol; write / between names")
}

/// Parses a character class. `rest` starts just after the `[`.
fn class(rest: &mut &str, reading: Reading) -> Result<Token, &'static str> {
    let negated = rest.starts_with(['!', '^']) && take(rest).is_some();
    let member = |rest: &mut &str| match take(rest) {
        Some('\\') => escaped(rest),
        other => other.ok_or(r"a [ is never closed; write \[ for a bracket"),
    };
    let mut ranges = Vec::new();
    while ranges.is_empty() || !rest.starts_with(']') {
        if let Some((name, after)) = rest.strip_prefix("[:").and_then(class_name) {
            let bounds = named_class(name).ok_or("it names an unknown character class")?;
            ranges.extend(bounds.chunks(2).map(|pair| (char::from(pair[0]), char::from(pair[1]))));
            *rest = after;
            continue;
        }
        let low = member(rest)?;
        let ranged = rest.starts_with('-') && !rest.starts_with("-]") && take(rest).is_some();
        let high = if ranged { member(rest)? } else { low };
        if high < low {
            return Err("a range in it runs backwards");
        }
        if unicode_normalization::char::is_combining_mark(low) {
            return Err("a class in it holds a loose accent; write the composed letter");
        }
        if reading == Reading::Bytes {
            // Git matches bytes. For multi-byte characters, each byte of `low` and `high` is a
            // member, and the range runs from the last byte of `low` to the first byte of `high`.
            let [low, high] =
                [low, high].map(|c| c.to_string().bytes().map(char::from).collect::<Vec<_>>());
            ranges.extend(low.iter().chain(&high).map(|&byte| (byte, byte)));
            ranges.extend(low.last().copied().zip(high.first().copied()).filter(|_| ranged));
            continue;
        }
        ranges.push((low, high));
        // Names are case-folded before they are matched, so add the folded form of the member too.
        if let (Reading::Folded, false, [folded]) =
            (reading, ranged, &*fold_text(&low.to_string()).chars().collect::<Vec<_>>())
        {
            ranges.push((*folded, *folded));
        }
    }
    take(rest);
    Ok(Token::Class { negated, ranges })
}

/// Splits the text after a `[:` into the class name and whatever follows the closing `:]`.
fn class_name(text: &str) -> Option<(&str, &str)> {
    // Git ends the class name at the first `]`. Stopping at a `[` too keeps the parsing time
    // linear.
    let (name, after) = text.split_at(text.find(['[', ']'])?);
    name.strip_suffix(':').zip(after.strip_prefix(']'))
}

/// Returns the ranges of a POSIX character class, as pairs of first and last bytes.
fn named_class(name: &str) -> Option<&'static [u8]> {
    Some(match name {
        "alnum" => b"09AZaz",
        "alpha" => b"AZaz",
        "lower" => b"az",
        "upper" => b"AZ",
        "blank" => b"  \t\t",
        "cntrl" => b"\x00\x1f\x7f\x7f",
        "digit" => b"09",
        "graph" => b"!~",
        "print" => b" ~",
        "punct" => b"!/:@[`{~",
        "space" => b"  \t\r",
        "xdigit" => b"09AFaf",
        _ => return None,
    })
}

/// Folds the case and Unicode normal form of a name or path, so that all names that a filesystem
/// may treat as equal have the same result.
pub(crate) fn fold_case(name: &[u8]) -> Vec<u8> {
    if name.is_ascii() {
        return name.to_ascii_lowercase();
    }
    fold_text(&String::from_utf8_lossy(name)).into_bytes()
}

fn fold_text(text: &str) -> String {
    // Converting to lower case, upper case and lower case again maps ẞ, ß and SS to one form, and ſ
    // and s to another.
    text.nfd()
        .filter(|&c| !is_invisible(c))
        .flat_map(char::to_lowercase)
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .nfc()
        .collect()
}

/// Returns whether HFS+ or Linux's case-folding filesystems ignore `c` when they compare names.
fn is_invisible(c: char) -> bool {
    matches!(c,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}'..='\u{1160}' | '\u{17b4}'..='\u{17b5}'
        | '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{206f}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}'
        | '\u{fff0}'..='\u{fff8}' | '\u{1bca0}'..='\u{1bca3}' | '\u{1d173}'..='\u{1d17a}'
        | '\u{e0000}'..='\u{e0fff}')
}

impl Token {
    fn matches(&self, c: char, reading: Reading) -> bool {
        match self {
            Self::Char(wanted) => *wanted == c,
            Self::AnyChar | Self::AnyRun => true,
            Self::Class { negated, ranges } => {
                let holds = |c| ranges.iter().any(|&(low, high)| (low..=high).contains(&c));
                let holds_upper = || {
                    let mut upper = c.to_uppercase();
                    upper.len() == 1 && upper.any(holds)
                };
                *negated != (holds(c) || (reading == Reading::Folded && holds_upper()))
            }
        }
    }
}

impl Segment {
    fn parse(name: &str, floating: bool, in_exception: bool) -> Result<Self, &'static str> {
        Ok(Self {
            folded: tokenize(name, Reading::Folded)?,
            chars: tokenize(name, Reading::Chars)?,
            bytes: tokenize(name, Reading::Bytes)?,
            in_exception,
            is_plain: name.is_ascii() && !name.contains('['),
            floating,
        })
    }

    pub(super) fn is_literal(&self) -> bool {
        self.folded.iter().all(|token| matches!(token, Token::Char(_)))
    }

    /// Whether an ASCII name that starts with `byte` could match.
    pub(super) fn may_start_with(&self, byte: u8) -> bool {
        may_match(self.folded.first(), self.bytes.first(), byte)
    }

    /// Whether an ASCII name that ends with `byte` could match.
    pub(super) fn may_end_with(&self, byte: u8) -> bool {
        may_match(self.folded.last(), self.bytes.last(), byte)
    }

    /// Returns whether `name` matches byte for byte and in exact case, as in git.
    pub(super) fn matches_bytes(&self, name: &[u8]) -> bool {
        glob(&self.bytes, name.iter().map(|&byte| byte.into()), Reading::Bytes)
    }

    pub(super) fn matches(&self, name: &MatchedName<'_>) -> bool {
        let matches_as = |reading| match (reading, name) {
            (Reading::Folded, MatchedName::Ascii(name)) => {
                let lower = name.iter().map(|byte| byte.to_ascii_lowercase().into());
                glob(&self.folded, lower, reading)
            }
            (Reading::Folded, MatchedName::Other { folded, .. }) => {
                glob(&self.folded, folded.chars(), reading)
            }
            (Reading::Chars, MatchedName::Other { text, .. }) => {
                glob(&self.chars, text.chars(), reading)
            }
            (_, MatchedName::Ascii(bytes) | MatchedName::Other { bytes, .. }) => {
                glob(&self.bytes, bytes.iter().map(|&byte| byte.into()), reading)
            }
        };
        if self.is_plain && matches!(name, MatchedName::Ascii(_)) {
            return matches_as(if self.in_exception { Reading::Bytes } else { Reading::Folded });
        }
        let mut readings = [Reading::Folded, Reading::Bytes, Reading::Chars].into_iter();
        if self.in_exception { readings.all(matches_as) } else { readings.any(matches_as) }
    }
}

fn may_match(folded: Option<&Token>, written: Option<&Token>, byte: u8) -> bool {
    folded.is_some_and(|token| token.matches(byte.to_ascii_lowercase().into(), Reading::Folded))
        || written.is_some_and(|token| token.matches(byte.into(), Reading::Bytes))
}

/// Returns whether `tokens` match all of `rest`. Only the most recent `*` is ever backtracked to,
/// so the time is at most proportional to the product of the two lengths.
fn glob(
    mut tokens: &[Token],
    mut rest: impl Iterator<Item = char> + Clone,
    reading: Reading,
) -> bool {
    let mut retry = None;
    loop {
        if let [Token::AnyRun, after @ ..] = tokens {
            tokens = after;
            retry = Some((tokens, rest.clone()));
            continue;
        }
        match (tokens, rest.next()) {
            ([], None) => return true,
            ([token, after @ ..], Some(c)) if token.matches(c, reading) => tokens = after,
            _ => {
                let Some((after_run, from)) = &mut retry else { return false };
                if from.next().is_none() {
                    return false;
                }
                (tokens, rest) = (after_run, from.clone());
            }
        }
    }
}
