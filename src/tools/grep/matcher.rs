//! A matcher that can be cancelled in the middle of a buffer or a line.
//!
//! One call into the regex engine cannot be interrupted, and costs up to the pattern's size times
//! the text's. So the engine gets a bounded number of whole lines at a time, and a line that is too
//! long for that goes to [`Stepwise`].

use std::cell::RefCell;
use std::ops::Range;

use grep_matcher::{ByteSet, LineMatchKind, LineTerminator, Match, Matcher, NoCaptures, NoError};
use grep_regex::RegexMatcher;
use memchr::{memchr, memrchr};
use regex_automata::nfa::thompson::{self, BuildError, NFA, WhichCaptures};
use regex_automata::util::syntax;

use super::Grep;
use super::stepwise::Stepwise;

/// The most NFA states times bytes in one call into the engine: a fraction of a second at worst.
const MAX_WORK: usize = 1 << 24;

/// A compiled [`Grep`].
pub(super) struct Pattern {
    matcher: RegexMatcher,
    /// `None` for an exact literal, whose search is linear in the text alone.
    nfa: Option<NFA>,
    /// The most bytes for one call into `matcher`.
    chunk_len: usize,
}

impl Pattern {
    pub(super) fn new(matcher: RegexMatcher, grep: &Grep) -> Result<Self, Box<BuildError>> {
        let source = match (grep.literal, grep.ignore_case) {
            (true, false) => return Ok(Self { matcher, nfa: None, chunk_len: usize::MAX }),
            (true, true) => grep.pattern.escape_unicode().to_string(),
            // The group is how grep-regex parses it.
            (false, _) => format!("(?:{})", grep.pattern),
        };
        let syntax = syntax::Config::new().utf8(false).multi_line(true).crlf(true);
        let nfa = NFA::compiler()
            .syntax(syntax.case_insensitive(grep.ignore_case))
            .configure(thompson::Config::new().utf8(false).which_captures(WhichCaptures::None))
            .build(&source)?;
        Ok(Self { matcher, chunk_len: (MAX_WORK / nfa.states().len()).max(256), nfa: Some(nfa) })
    }
}

/// One thread's matcher. Once `should_stop` is true it finds nothing more.
pub(super) struct Cancellable<'a> {
    pattern: &'a Pattern,
    /// A clone has its own scratch space, which threads would otherwise contend for.
    matcher: RegexMatcher,
    /// Built at the first long line.
    stepwise: RefCell<Option<Stepwise>>,
    should_stop: Box<dyn Fn() -> bool + 'a>,
}

impl<'a> Cancellable<'a> {
    pub(super) fn new(pattern: &'a Pattern, should_stop: Box<dyn Fn() -> bool + 'a>) -> Self {
        Self {
            pattern,
            matcher: pattern.matcher.clone(),
            stepwise: RefCell::default(),
            should_stop,
        }
    }

    /// The first match from `at` on. `find` searches a chunk, given as the text up to its end and
    /// the offset of its start.
    fn find_in_chunks(
        &self,
        nfa: &NFA,
        text: &[u8],
        mut at: usize,
        mut find: impl FnMut(&[u8], usize) -> Result<Option<Match>, NoError>,
    ) -> Result<Option<Match>, NoError> {
        while !(self.should_stop)() {
            let rest = &text[at..];
            if rest.len() <= self.pattern.chunk_len {
                return find(text, at);
            }
            let (found, line_end) = match memrchr(b'\n', &rest[..self.pattern.chunk_len]) {
                Some(feed) => (find(&text[..=at + feed], at)?, at + feed),
                None => {
                    let end = memchr(b'\n', rest).map_or(text.len(), |feed| at + feed);
                    (self.find_in_long_line(nfa, text, at..end)?, end)
                }
            };
            // An empty match after the chunk's last line feed belongs to the next chunk.
            let found = found.filter(|found| found.start() <= line_end);
            if found.is_some() || line_end == text.len() {
                return Ok(found);
            }
            at = line_end + 1;
        }
        Ok(None)
    }

    /// The match that ends first. If it is longer than a chunk, only its end is located.
    fn find_in_long_line(
        &self,
        nfa: &NFA,
        text: &[u8],
        line: Range<usize>,
    ) -> Result<Option<Match>, NoError> {
        let mut stepwise = self.stepwise.borrow_mut();
        let stepwise = stepwise.get_or_insert_with(|| Stepwise::new(nfa.clone()));
        let Some(end) = stepwise.first_match_end(text, line.clone(), &self.should_stop) else {
            return Ok(None);
        };
        let from = end.saturating_sub(self.pattern.chunk_len).max(line.start);
        // One more character, for a look-ahead such as `\b`.
        let nearby = self.matcher.find_at(&text[..line.end.min(end + 4)], from)?;
        Ok(Some(Match::new(nearby.map_or(end, |found| found.start().min(end)), end)))
    }

    /// The NFA, if `len` bytes are too many for one call into the engine.
    fn nfa_for(&self, len: usize) -> Option<&NFA> {
        self.pattern.nfa.as_ref().filter(|_| len > self.pattern.chunk_len)
    }
}

impl Matcher for Cancellable<'_> {
    type Captures = NoCaptures;
    type Error = NoError;

    fn find_at(&self, text: &[u8], at: usize) -> Result<Option<Match>, NoError> {
        match self.nfa_for(text.len() - at) {
            Some(nfa) => {
                self.find_in_chunks(nfa, text, at, |text, at| self.matcher.find_at(text, at))
            }
            None if (self.should_stop)() => Ok(None),
            None => self.matcher.find_at(text, at),
        }
    }

    fn find_candidate_line(&self, text: &[u8]) -> Result<Option<LineMatchKind>, NoError> {
        let Some(nfa) = self.nfa_for(text.len()) else {
            return self.matcher.find_candidate_line(text);
        };
        // The engine's own candidates come from a literal prefilter, which is much faster.
        let mut candidate = None;
        let found = self.find_in_chunks(nfa, text, 0, |text, at| {
            Ok(self.matcher.find_candidate_line(&text[at..])?.map(|kind| match kind {
                LineMatchKind::Confirmed(end) => Match::zero(at + end),
                LineMatchKind::Candidate(end) => *candidate.insert(Match::zero(at + end)),
            }))
        })?;
        Ok(found.map(|found| match candidate == Some(found) {
            true => LineMatchKind::Candidate(found.end()),
            false => LineMatchKind::Confirmed(found.end()),
        }))
    }

    fn new_captures(&self) -> Result<NoCaptures, NoError> {
        Ok(NoCaptures::new())
    }

    fn non_matching_bytes(&self) -> Option<&ByteSet> {
        self.matcher.non_matching_bytes()
    }

    fn line_terminator(&self) -> Option<LineTerminator> {
        self.matcher.line_terminator()
    }
}
