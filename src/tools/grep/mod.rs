//! Searching the contents of files with ripgrep's engine.

mod pool;
mod worker;

use std::fmt;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use camino::{Utf8Path, Utf8PathBuf};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};

use self::worker::{Found, Search, Worker};
use super::find::Traversal;
use super::page::PageBuilder;
use super::show::{excerpt, printable};
use super::{Error, ErrorKind, Page, Result, Scope, Tools, one_line};

/// Files per job: enough that passing a job to a thread is cheap next to searching it.
const BATCH: usize = 32;
const MAX_PATTERN_LEN: usize = 64 << 10;

/// What [`Tools::grep`] looks for, within single lines.
///
/// ```
/// use beneath::Sandbox;
/// use beneath::tools::{Grep, Scope, Tools};
///
/// let tools = Tools::new(Sandbox::temp()?);
/// tools.write("a.py", "import os\ndef Main():\n    pass\n")?;
/// let grep = Grep::regex(r"^def main\(").ignore_case(true).context(1);
/// let found = tools.grep(".", &grep, &Scope::new())?;
/// assert_eq!(found.to_string(), "a.py-1-import os\na.py:2:def Main():\na.py-3-    pass");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Grep {
    pattern: String,
    literal: bool,
    ignore_case: bool,
    context: u8,
    first_only: bool,
    binary: bool,
    max_line_bytes: usize,
}

impl Grep {
    /// Looks for exactly this text.
    pub fn literal(text: impl Into<String>) -> Self {
        Self { literal: true, ..Self::regex(text) }
    }

    /// Looks for a regular expression in the syntax of the `regex` crate. `$` matches before CRLF,
    /// though the CR is a character of its line, which `\r` or `\s` can match.
    pub fn regex(pattern: impl Into<String>) -> Self {
        Self {
            pattern: pattern.into(),
            literal: false,
            ignore_case: false,
            context: 0,
            first_only: false,
            binary: false,
            max_line_bytes: 500,
        }
    }

    /// Whether letter case is ignored. The default is no.
    #[must_use]
    pub fn ignore_case(mut self, yes: bool) -> Self {
        self.ignore_case = yes;
        self
    }

    /// Also gives this many lines before and after each match. The default is none.
    #[must_use]
    pub fn context(mut self, lines: u8) -> Self {
        self.context = lines;
        self
    }

    /// Whether to give only the first match of each file. The default is no.
    #[must_use]
    pub fn first_only(mut self, yes: bool) -> Self {
        self.first_only = yes;
        self
    }

    /// Whether files with NUL bytes are searched too. The default is no.
    #[must_use]
    pub fn include_binary(mut self, yes: bool) -> Self {
        self.binary = yes;
        self
    }

    /// A longer line is cut to this many bytes around its first match. The default is 500.
    #[must_use]
    pub fn max_line_bytes(mut self, bytes: usize) -> Self {
        self.max_line_bytes = bytes;
        self
    }

    fn compile(&self) -> Result<RegexMatcher> {
        let invalid = |why: &str| {
            let message = format!("cannot search for {}: {why}", excerpt(self.pattern.as_bytes()));
            Error::new(ErrorKind::InvalidArgument, message)
        };
        if self.pattern.len() > MAX_PATTERN_LEN || self.pattern.contains('\n') {
            return Err(invalid("a match is part of one line. Search for a shorter piece."));
        }
        RegexMatcherBuilder::new()
            .fixed_strings(self.literal)
            .case_insensitive(self.ignore_case)
            .multi_line(true)
            .crlf(true)
            .line_terminator(Some(b'\n'))
            .size_limit(32 << 20)
            .dfa_size_limit(16 << 20)
            .build(&self.pattern)
            .map_err(|error| {
                // The lines before the last only draw the pattern again.
                let error = error.to_string();
                let why = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                invalid(&format!("{why}. Fix the expression, or search for it as literal text."))
            })
    }
}

/// A line that [`Tools::grep`] found. It prints as `path:line:text`, with `-` for `:` if it is
/// context, and with control characters escaped.
#[derive(Clone, Debug)]
pub struct Match {
    path: Utf8PathBuf,
    line: u64,
    text: String,
    context: bool,
    cut: bool,
}

impl Match {
    /// The file, spelled as in [`Entry::path`](super::Entry::path).
    pub fn path(&self) -> &Utf8Path {
        &self.path
    }

    /// The line's number, from 1.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The line without its ending.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether the line is only near a match. See [`Grep::context`].
    pub fn is_context(&self) -> bool {
        self.context
    }

    /// Whether the text is only part of the line. See [`Grep::max_line_bytes`].
    pub fn is_cut(&self) -> bool {
        self.cut
    }

    /// The bytes that it counts for in a page's budget.
    fn size(&self) -> usize {
        self.path.as_str().len() + self.text.len() + 8
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.context { '-' } else { ':' };
        let (path, text) = (one_line(self.path.as_str()), printable(&self.text));
        let cut = if self.cut { " [part of a longer line]" } else { "" };
        write!(f, "{path}{mark}{}{mark}{text}{cut}", self.line)
    }
}

impl Tools {
    /// The lines that match in the files of `scope` beneath a folder, or in one file.
    ///
    /// Files are searched in parallel, and the results are in the order of [`tree`](Self::tree) all
    /// the same. UTF-16 with a byte order mark is searched as text.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::tools::ErrorKind::InvalidArgument) for a malformed pattern, and
    /// the errors of [`tree`](Self::tree).
    pub fn grep(
        &self,
        path: impl AsRef<Utf8Path>,
        grep: &Grep,
        scope: &Scope,
    ) -> Result<Page<Match>> {
        let matcher = grep.compile()?;
        let (start, metadata) = self.real(path.as_ref())?;
        let resume = scope.resume_at(&start)?;
        let search =
            Search { tools: self, grep, matcher, resume, page_full: AtomicBool::new(false) };

        let mut page = PageBuilder::new(self);
        let mut collect = |batch: Vec<Found>| {
            for found in batch {
                match found {
                    Found::Skip(reason, path) => page.skip(reason, &path),
                    Found::Line(line, place) => {
                        let size = line.size();
                        if !page.add(line, size, || place) {
                            search.page_full.store(true, Ordering::Relaxed);
                            return ControlFlow::Break(());
                        }
                    }
                }
            }
            ControlFlow::Continue(())
        };
        if metadata.is_dir() {
            let mut steps = Traversal::new(self, start, scope)?;
            let batches = std::iter::repeat_with(|| steps.by_ref().take(BATCH).collect::<Vec<_>>());
            let new_worker = || {
                let mut worker = Worker::new(&search);
                move |batch| worker.search_all(batch)
            };
            pool::run(batches.take_while(|batch| !batch.is_empty()), new_worker, collect);
        } else {
            let _ = collect(Worker::new(&search).search_one(&start, self.open(&start)?));
        }
        self.check_stop()?;
        Ok(page.finish())
    }
}
