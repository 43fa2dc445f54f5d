//! Searching the contents of files with ripgrep's engine.

mod matcher;
mod pool;
mod stepwise;
mod worker;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use camino::{Utf8Path, Utf8PathBuf};
use grep_regex::RegexMatcherBuilder;

use self::matcher::Pattern;
use self::worker::{Found, Restart, Search, Worker};
use super::find::{Traversal, TraversalStep};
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

    fn compile(&self) -> Result<Pattern> {
        let invalid = |why: &str| {
            let message = format!("cannot search for {}: {why}", excerpt(self.pattern.as_bytes()));
            Error::new(ErrorKind::InvalidArgument, message)
        };
        if self.pattern.len() > MAX_PATTERN_LEN || self.pattern.contains('\n') {
            return Err(invalid("a match is part of one line. Search for a shorter piece."));
        }
        let matcher = RegexMatcherBuilder::new()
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
                invalid(&format!("{why}. Mend the expression, or search for it as literal text."))
            })?;
        Pattern::new(matcher, self).map_err(|error| invalid(&error.to_string()))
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
    /// The lines that match in the files of `scope` beneath a directory, or in one file.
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
        let pattern = grep.compile()?;
        let (start, metadata) = self.real(path.as_ref())?;
        let resume = scope.resume_at(&start)?;
        let call = scope.cache_key(&format!("{grep:?}"), &start);
        let (mut traversal, restart) = match self.take_suspended(&call, scope.cursor()) {
            Some(Suspended { traversal, restart }) => (traversal, restart),
            None if metadata.is_dir() => (Some(Traversal::new(self, start.clone(), scope)?), None),
            None => (None, None),
        };
        let page_full = AtomicBool::new(false);
        let search = Search { tools: self, grep, pattern, resume, restart, page_full };

        let mut page = PageBuilder::new(self);
        // The file in which the page ends, and where in it to search again.
        let mut end = None;
        let mut collect = |batch: Vec<Found>| {
            for found in batch {
                match found {
                    Found::Skip(reason, path) => page.skip(reason, &path),
                    Found::Line(line, position, restart) => {
                        let size = line.size();
                        if !page.add(line, size, || position.clone()) {
                            search.page_full.store(true, Ordering::Relaxed);
                            end = Some((position.path, restart));
                            return ControlFlow::Break(());
                        }
                    }
                }
            }
            ControlFlow::Continue(())
        };
        let mut unfinished = Vec::new();
        match &mut traversal {
            Some(traversal) => unfinished = search_tree(&search, traversal, collect),
            None => drop(collect(Worker::new(&search).search_one(&start, self.open(&start)?))),
        }
        self.check_stop()?;
        let page = page.finish();
        if let (Some(next), Some((file, restart))) = (page.next(), end)
            && scope.should_suspend()
        {
            let mut paths = Vec::new();
            if let Some(traversal) = &mut traversal {
                traversal.put_back(
                    unfinished.into_iter().skip_while(|step| step.path() != file).collect(),
                );
                paths = traversal.pending_directories();
            }
            paths.push(file);
            let state = Suspended { traversal, restart };
            self.suspend(call, next, &start, paths.iter().map(AsRef::as_ref), state);
        }
        Ok(page)
    }
}

/// What a search keeps for its next page.
struct Suspended {
    /// `None` in the search of a single file.
    traversal: Option<Traversal>,
    restart: Option<Restart>,
}

/// Searches batches of files until `collect` breaks. Returns the steps from that batch on, which
/// the threads have already taken from the traversal.
fn search_tree(
    search: &Search<'_>,
    traversal: &mut Traversal,
    mut collect: impl FnMut(Vec<Found>) -> ControlFlow<()>,
) -> Vec<TraversalStep> {
    let unfinished = RefCell::new(VecDeque::new());
    let batches = std::iter::from_fn(|| {
        let steps = std::iter::from_fn(|| traversal.next(search.tools));
        let batch: Arc<[TraversalStep]> = steps.take(BATCH).collect();
        unfinished.borrow_mut().push_back(batch.clone());
        Some(batch).filter(|batch| !batch.is_empty())
    });
    let new_worker = || {
        let mut worker = Worker::new(search);
        move |batch: Arc<[TraversalStep]>| worker.search_all(&batch)
    };
    pool::run(batches, new_worker, |found| {
        collect(found)?;
        unfinished.borrow_mut().pop_front();
        ControlFlow::Continue(())
    });
    unfinished.into_inner().iter().flat_map(|batch| batch.iter().cloned()).collect()
}
