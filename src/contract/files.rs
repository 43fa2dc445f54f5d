//! A backend's file operations, as blocking calls on the agent tools.

use std::fmt::Write as _;
use std::time::UNIX_EPOCH;

use super::{FileInfo, FileOperationError, GrepMatch, or_root};
use crate::tools::{self, Edit, Entry, Grep, Lines, Order, Page, Scope, SkipReason, Tools};
use crate::{Metadata, Sandbox};

/// These results cannot say that they were cut, so a larger one is an error.
const MAX_TEXT_MIB: usize = 64;
const MAX_MATCHES: usize = 1_000_000;
const MAX_DOWNLOAD: u64 = 1 << 30;

pub(super) struct Files(Tools);

impl Files {
    pub(super) fn new(sandbox: Sandbox) -> Self {
        Self(Tools::new(sandbox).max_bytes(MAX_TEXT_MIB << 20).max_results(MAX_MATCHES))
    }

    pub(super) fn stop_when(self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(self.0.stop_when(stop))
    }

    pub(super) fn read(
        &self,
        path: &str,
        offset: usize,
        limit: usize,
    ) -> Result<String, FileOperationError> {
        let lines = Lines::page(offset as u64, if limit == 0 { u64::MAX } else { limit as u64 });
        let text = self.0.read(path, &lines).map_err(FileOperationError::of)?;
        if text.is_cut() {
            let why = format!("those lines are over {MAX_TEXT_MIB} MiB; ask for fewer");
            return Err(FileOperationError::IoError(why));
        }
        Ok(text.numbered())
    }

    pub(super) fn download(&self, path: &str) -> Result<Vec<u8>, FileOperationError> {
        self.0.read_bytes(path, MAX_DOWNLOAD).map_err(FileOperationError::of)
    }

    pub(super) fn write(&self, path: &str, contents: &[u8]) -> tools::Result<()> {
        self.0.write(path, contents).map(drop)
    }

    pub(super) fn edit(&self, path: &str, edit: &Edit) -> tools::Result<u32> {
        Ok(self.0.edit(path, edit)?.replaced().try_into().unwrap_or(u32::MAX))
    }

    pub(super) fn list(&self, path: &str) -> Vec<FileInfo> {
        describe(self.uncut().list(or_root(path), Order::Name, None))
    }

    pub(super) fn glob(&self, pattern: &str, path: &str) -> Vec<FileInfo> {
        describe(self.uncut().tree(or_root(path), &everything().include(pattern)))
    }

    pub(super) fn grep(
        &self,
        text: &str,
        path: &str,
        include: Option<String>,
    ) -> Result<Vec<GrepMatch>, String> {
        let scope = include.into_iter().fold(everything(), Scope::include);
        let grep = Grep::literal(text).max_line_bytes(MAX_TEXT_MIB << 20);
        let page = self.0.grep(or_root(path), &grep, &scope).map_err(|error| error.to_string())?;
        if page.next().is_some() {
            return Err(format!(
                "the result is over {MAX_MATCHES} lines or {MAX_TEXT_MIB} MiB; narrow the search"
            ));
        }
        log_gaps(&page);
        let matches = page.items().iter().map(|found| GrepMatch {
            path: found.path().to_string(),
            line: found.line().try_into().unwrap_or(u32::MAX),
            text: found.text().to_owned(),
        });
        let mut matches: Vec<_> = matches.collect();
        matches.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(matches)
    }

    /// A listing can report neither a cut nor an error, so it is given whole.
    fn uncut(&self) -> Tools {
        self.0.clone().max_bytes(usize::MAX).max_results(usize::MAX)
    }
}

/// Callers expect what `find` and `grep -r` see, and those know nothing of ignore files.
fn everything() -> Scope {
    Scope::new().include_ignored(true)
}

fn log_gaps<T>(page: &Page<T>) {
    for skipped in page.skipped() {
        if matches!(skipped.reason(), SkipReason::Unreadable | SkipReason::LongLine) {
            tracing::warn!(target: "beneath", "a result is incomplete: {skipped}");
        }
    }
}

fn describe(listing: tools::Result<Page<Entry>>) -> Vec<FileInfo> {
    let listing = listing
        .inspect(log_gaps)
        .inspect_err(|error| tracing::warn!(target: "beneath", "a listing failed: {error}"));
    let entries = listing.iter().flat_map(Page::items).map(|entry| FileInfo {
        path: entry.path().to_string(),
        is_dir: entry.file_type().is_dir(),
        size: entry.metadata().map_or(0, Metadata::len),
        modified_at: entry.metadata().and_then(modified_at),
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    entries
}

/// A command can give a file any time. humantime panics before 1970, and fails after 9999.
fn modified_at(metadata: &Metadata) -> Option<String> {
    let time = metadata.modified().ok().filter(|time| *time >= UNIX_EPOCH)?;
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_seconds(time)).ok().map(|()| text)
}
