//! Finds the closest line when the old text does not match, for the error message.

use memchr::{memchr_iter, memmem};

use crate::tools::show::excerpt;

/// The most lines of the old text, and the most start positions, that are compared.
const MAX_COMPARED: usize = 200;
/// How many lines of the file are scored for similarity.
const CANDIDATES: usize = 10_000;

/// Advice for a caller whose `old` is not in `text`. Both have LF endings.
pub(super) fn hint(text: &[u8], old: &[u8]) -> String {
    if memmem::find(old, "\u{fffd}".as_bytes()).is_some() && str::from_utf8(text).is_err() {
        return "U+FFFD stands for bytes that are not UTF-8 and cannot be matched; choose text on \
                one side of it."
            .to_owned();
    }
    match divergence(text, old).or_else(|| most_similar(text, old)) {
        Some(Nearest { number, found, given }) => {
            let how = if words(found).eq(words(given)) { " in whitespace" } else { "" };
            format!(
                "The closest text differs{how} at line {number}: the file has {} where the old \
                 text has {}.",
                excerpt(found),
                excerpt(given)
            )
        }
        None => "Read the file again and copy the text exactly, without line numbers.".to_owned(),
    }
}

/// A line of the file beside the line of the old text that was probably meant to be it.
struct Nearest<'a> {
    number: usize,
    found: &'a [u8],
    given: &'a [u8],
}

/// The first line that differs, in the place where most lines agree apart from their indentation.
fn divergence<'a>(text: &'a [u8], old: &'a [u8]) -> Option<Nearest<'a>> {
    let given: Vec<_> = lines(old).skip_while(|line| is_blank(line)).take(MAX_COMPARED).collect();
    let starts = memmem::find_iter(text, given.first()?.trim_ascii()).take(MAX_COMPARED);
    let pairs = |at: usize| {
        let line_start = memchr::memrchr(b'\n', &text[..at]).map_or(0, |feed| feed + 1);
        lines(&text[line_start..text.len().min(at + 2 * old.len() + 4096)]).zip(&given)
    };
    let agreeing = |&at: &usize| pairs(at).filter(|(a, b)| words(a).eq(words(b))).count();
    let best = starts.min_by_key(|at| std::cmp::Reverse(agreeing(at)))?;
    // The old text may begin and end in the middle of a line.
    let differs = |index: usize, found: &[u8], line: &[u8]| match index {
        0 if given.len() == 1 => memmem::find(found, line).is_none(),
        0 => !found.ends_with(line),
        _ if index + 1 == given.len() => !found.starts_with(line),
        _ => found != line,
    };
    let (index, (found, given)) = pairs(best).enumerate().find(|(i, (a, b))| differs(*i, a, b))?;
    Some(Nearest { number: line_of(text, best) + index, found, given })
}

fn most_similar<'a>(text: &'a [u8], old: &'a [u8]) -> Option<Nearest<'a>> {
    let given = lines(old).find(|line| !is_blank(line))?;
    let short = |line: &'a [u8]| str::from_utf8(line.trim_ascii()).ok().filter(|s| s.len() <= 200);
    let candidates: Vec<_> = lines(text).take(CANDIDATES).filter_map(short).collect();
    let best = similar::get_close_matches(short(given)?, &candidates, 1, 0.75).pop()?;
    let (index, found) = lines(text).enumerate().find(|(_, line)| short(line) == Some(best))?;
    (found != given).then_some(Nearest { number: index + 1, found, given })
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

fn is_blank(line: &[u8]) -> bool {
    line.trim_ascii().is_empty()
}

/// The line, from 1, that holds the byte `at`.
pub(super) fn line_of(text: &[u8], at: usize) -> usize {
    memchr_iter(b'\n', &text[..at]).count() + 1
}
