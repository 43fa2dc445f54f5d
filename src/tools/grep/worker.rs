//! Searching files one after another, on one thread.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use grep_matcher::Matcher;
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};

use super::matcher::{Cancellable, Pattern};
use super::{Grep, Match};
use crate::File;
use crate::tools::cursor::TreePosition;
use crate::tools::find::{TraversalStep, shown};
use crate::tools::page::{Budget, utf8};
use crate::tools::{Encoding, SkipReason, Tools};

/// A line is searched in one piece, so this bounds a thread's memory.
const MAX_LINE_LEN: usize = 16 << 20;

/// What the threads of one search share.
pub(super) struct Search<'a> {
    pub(super) tools: &'a Tools,
    pub(super) grep: &'a Grep,
    pub(super) pattern: Pattern,
    pub(super) resume: Option<TreePosition>,
    /// Where to start in the file of `resume`, if not at its top.
    pub(super) restart: Option<Restart>,
    pub(super) page_full: AtomicBool,
}

impl Search<'_> {
    fn should_stop(&self) -> bool {
        self.page_full.load(Ordering::Relaxed) || self.tools.check_stop().is_err()
    }
}

/// A line from which a search gives the same later results as one from the top of the file.
#[derive(Clone, Copy)]
pub(super) struct Restart {
    line: u64,
    offset: u64,
}

pub(super) enum Found {
    Line(Match, TreePosition, Option<Restart>),
    Skip(SkipReason, PathBuf),
}

/// The findings of one job. It stops after the first line that no page could hold with the others.
struct Findings {
    found: Vec<Found>,
    budget: Budget,
    is_full: bool,
}

impl Findings {
    fn new(tools: &Tools) -> Self {
        Self { found: Vec::new(), budget: Budget::of(tools), is_full: false }
    }
}

pub(super) struct Worker<'a> {
    search: &'a Search<'a>,
    matcher: Cancellable<'a>,
    searcher: Searcher,
}

impl<'a> Worker<'a> {
    pub(super) fn new(search: &'a Search<'a>) -> Self {
        let matcher = Cancellable::new(&search.pattern, Box::new(|| search.should_stop()));
        Self { search, matcher, searcher: searcher_builder(search.grep).build() }
    }

    pub(super) fn search_all(&mut self, steps: &[TraversalStep]) -> Vec<Found> {
        let mut findings = Findings::new(self.search.tools);
        for step in steps {
            if findings.is_full || self.search.should_stop() {
                break;
            }
            let (reason, path) = match step {
                TraversalStep::Skip(reason, path) => (*reason, path.clone()),
                TraversalStep::Entry(entry) if entry.file_type().is_dir() => continue,
                TraversalStep::Entry(entry) => {
                    let reason = match entry.file_type().is_file().then(|| entry.open()) {
                        None => SkipReason::NotAFile,
                        Some(Err(_)) => SkipReason::Unreadable,
                        Some(Ok(file)) => {
                            self.search_file(entry.path(), file, &mut findings);
                            continue;
                        }
                    };
                    (reason, shown(entry.path()).to_owned())
                }
            };
            findings.found.push(Found::Skip(reason, path));
        }
        findings.found
    }

    pub(super) fn search_one(&mut self, path: &Path, file: File) -> Vec<Found> {
        let mut findings = Findings::new(self.search.tools);
        self.search_file(path, file, &mut findings);
        findings.found
    }

    fn search_file(&mut self, path: &Path, file: File, findings: &mut Findings) {
        let search = self.search;
        let resumed = search.resume.as_ref().filter(|place| place.path == shown(path));
        let restart = resumed.and(search.restart);
        let mut source = SearchedFile { search, file, failed: false };
        // Only a resumed search is kept for its next page, so only that needs file offsets.
        let base_offset = match resumed.map(|_| seek_to(&mut source.file, restart)).transpose() {
            Ok(offset) => offset.flatten(),
            Err(_) => {
                return findings
                    .found
                    .push(Found::Skip(SkipReason::Unreadable, shown(path).into()));
            }
        };
        let mut lines = Collector {
            grep: search.grep,
            matcher: &self.matcher,
            path,
            first_line: resumed.map_or(0, |place| place.number),
            skipped_lines: restart.map_or(0, |restart| restart.line - 1),
            base_offset,
            recent: VecDeque::new(),
            findings,
            is_binary: false,
        };
        let searcher = match restart {
            // In the middle of a file, bytes that look like a byte order mark are not one.
            Some(_) => &mut searcher_builder(search.grep).bom_sniffing(false).build(),
            None => &mut self.searcher,
        };
        let reason = match searcher.search_reader(&self.matcher, &mut source, &mut lines) {
            Ok(()) if lines.is_binary => SkipReason::Binary,
            Ok(()) => return,
            Err(_) if source.failed => SkipReason::Unreadable,
            // The heap limit is the searcher's only error of its own.
            Err(_) => SkipReason::LongLine,
        };
        findings.found.push(Found::Skip(reason, shown(path).to_owned()));
    }
}

fn searcher_builder(grep: &Grep) -> SearcherBuilder {
    let binary = if grep.binary { BinaryDetection::none() } else { BinaryDetection::quit(0) };
    let mut builder = SearcherBuilder::new();
    builder
        .binary_detection(binary)
        .heap_limit(Some(MAX_LINE_LEN))
        .before_context(grep.context.into())
        .after_context(grep.context.into())
        .max_matches(grep.first_only.then_some(1));
    builder
}

/// Positions `file`, and returns the offset that the searcher's own offsets count from. There is
/// none for UTF-16, where they count transcoded bytes.
fn seek_to(file: &mut File, restart: Option<Restart>) -> io::Result<Option<u64>> {
    if let Some(restart) = restart {
        return file.seek(SeekFrom::Start(restart.offset)).map(Some);
    }
    let mut start = Vec::new();
    file.take(3).read_to_end(&mut start)?;
    file.rewind()?;
    let encoding = Encoding::from_bom(&start);
    Ok((encoding.unit() == 1).then_some(encoding.bom().len() as u64))
}

/// A file that ends at once when its results are no longer wanted.
struct SearchedFile<'a> {
    search: &'a Search<'a>,
    file: File,
    failed: bool,
}

impl Read for SearchedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.search.should_stop() {
            return Ok(0);
        }
        self.file.read(buffer).inspect_err(|_| self.failed = true)
    }
}

struct Collector<'a> {
    grep: &'a Grep,
    matcher: &'a Cancellable<'a>,
    path: &'a Path,
    /// Earlier lines were on earlier pages.
    first_line: u64,
    /// The lines before the searcher's first.
    skipped_lines: u64,
    /// The file offset of the searcher's first byte. `None` if the file is transcoded.
    base_offset: Option<u64>,
    /// The latest lines that were found, as far back as context reaches.
    recent: VecDeque<Restart>,
    findings: &'a mut Findings,
    is_binary: bool,
}

impl Collector<'_> {
    /// Returns whether to continue.
    fn add(&mut self, bytes: &[u8], number: Option<u64>, offset: u64, context: bool) -> bool {
        let line = self.skipped_lines + number.unwrap_or_default();
        let restart = self.restart_for(line, offset);
        if line < self.first_line {
            return true;
        }
        let whole = bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(bytes);
        let (part, path) = (self.part_of(whole), shown(self.path));
        let text = String::from_utf8_lossy(part).into_owned();
        let found = Match { path: utf8(path), line, text, context, cut: part.len() < whole.len() };
        self.findings.is_full = !self.findings.budget.take(found.size());
        self.findings.found.push(Found::Line(
            found,
            TreePosition { number: line, path: path.into() },
            restart,
        ));
        !self.findings.is_full
    }

    /// A line can be the context of an earlier match, so the search must restart at that match.
    fn restart_for(&mut self, line: u64, offset: u64) -> Option<Restart> {
        self.recent.push_back(Restart { line, offset: self.base_offset? + offset });
        let earliest = line.saturating_sub(self.grep.context.into());
        while self.recent.pop_front_if(|first| first.line < earliest).is_some() {}
        self.recent.front().copied()
    }

    fn part_of<'l>(&self, line: &'l [u8]) -> &'l [u8] {
        let len = self.grep.max_line_bytes;
        if line.len() <= len {
            return line;
        }
        let first = self.matcher.find(line).ok().flatten().map_or(0, |found| found.start());
        let boundary = |at| if at < line.len() { Encoding::Utf8.boundary(line, at) } else { at };
        let start = boundary(first.saturating_sub(len / 4).min(line.len() - len));
        &line[start..boundary(start + len).max(start)]
    }
}

impl Sink for Collector<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch<'_>) -> io::Result<bool> {
        Ok(self.add(line.bytes(), line.line_number(), line.absolute_byte_offset(), false))
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        Ok(self.add(line.bytes(), line.line_number(), line.absolute_byte_offset(), true))
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.is_binary = true;
        Ok(false)
    }
}
