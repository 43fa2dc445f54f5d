//! Listing a directory, a tree, or the paths that match a glob.

mod ignore_rules;
mod list;
mod scope;
mod traverse;

use std::fmt;

use camino::{Utf8Path, Utf8PathBuf};

pub use self::list::Order;
pub use self::scope::Scope;
pub(super) use self::traverse::{Traversal, TraversalStep, shown};
use super::cursor::TreePosition;
use super::page::{PageBuilder, utf8};
use super::{Page, Result, Tools, one_line};
use crate::{DirEntry, FileType, Metadata};

/// A file, directory or link in a listing. It prints as its path, with `/` after a directory.
#[derive(Clone, Debug)]
pub struct Entry {
    path: Utf8PathBuf,
    depth: usize,
    file_type: FileType,
    metadata: Option<Metadata>,
}

impl Entry {
    /// The path from the sandbox's root. Bytes that are not UTF-8 show as U+FFFD, and the tools
    /// accept that spelling back.
    pub fn path(&self) -> &Utf8Path {
        &self.path
    }

    /// How far it is beneath the directory that was listed, whose own entries are at 1.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Its type. A link is not followed.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    /// Its metadata, unless it vanished or could not be examined. A link is not followed.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.file_type.is_dir() { "/" } else { "" };
        write!(f, "{}{slash}", one_line(self.path.as_str()))
    }
}

impl Tools {
    /// Everything in `scope` beneath a directory: each directory before its contents, and by name within
    /// it. No link is followed.
    ///
    /// # Errors
    ///
    /// [`Sandbox`](crate::tools::ErrorKind::Sandbox) if the directory cannot be read, and
    /// [`InvalidArgument`](crate::tools::ErrorKind::InvalidArgument) for a malformed glob or
    /// cursor. Unreadable directories beneath it are reported in [`Page::skipped`].
    pub fn tree(&self, path: impl AsRef<Utf8Path>, scope: &Scope) -> Result<Page<Entry>> {
        self.find("tree", path.as_ref(), scope, |_, _| true)
    }

    /// The part of [`tree`](Self::tree) whose paths from the directory match `pattern`.
    ///
    /// `*`, `?` and `[a-z]` stay within a name, `**` stands for any number of directories, and `{a,b}`
    /// for either. So `*.rs` looks in the directory itself and `**/*.rs` at every depth.
    ///
    /// # Errors
    ///
    /// As for [`tree`](Self::tree).
    pub fn glob(
        &self,
        path: impl AsRef<Utf8Path>,
        pattern: &str,
        scope: &Scope,
    ) -> Result<Page<Entry>> {
        let glob = scope::Globs::new([&*format!("/{pattern}")])?;
        let deepest = if pattern.contains("**") { usize::MAX } else { pattern.split('/').count() };
        let scope = scope.clone().max_depth(deepest.min(scope.max_depth));
        self.find(&format!("glob {pattern:?}"), path.as_ref(), &scope, |traversal, entry| {
            glob.matches(traversal.inside(entry), entry.file_type())
        })
    }

    fn find(
        &self,
        method: &str,
        path: &Utf8Path,
        scope: &Scope,
        wanted: impl Fn(&Traversal, &DirEntry) -> bool,
    ) -> Result<Page<Entry>> {
        let (start, _) = self.real(path)?;
        let call = scope.cache_key(method, &start);
        let mut traversal = match self.take_suspended(&call, scope.cursor()) {
            Some(traversal) => traversal,
            None => Traversal::new(self, start.clone(), scope)?,
        };
        let mut page = PageBuilder::new(self);
        while let Some(step) = traversal.next(self) {
            match &step {
                TraversalStep::Skip(reason, path) => page.skip(*reason, path),
                TraversalStep::Entry(entry)
                    if wanted(&traversal, entry) && !add(&mut page, entry, 0) =>
                {
                    traversal.put_back(vec![step]);
                    break;
                }
                TraversalStep::Entry(_) => {}
            }
        }
        self.check_stop()?;
        let page = page.finish();
        if let Some(next) = page.next().filter(|_| scope.should_suspend()) {
            let directories = traversal.pending_directories();
            self.suspend(call, next, &start, directories.iter().map(AsRef::as_ref), traversal);
        }
        Ok(page)
    }
}

fn add(page: &mut PageBuilder<Entry>, entry: &DirEntry, number: u64) -> bool {
    let path = shown(entry.path());
    let item = Entry {
        path: utf8(path),
        depth: entry.depth(),
        file_type: entry.file_type(),
        metadata: entry.metadata().ok(),
    };
    page.add(item, path.as_os_str().len() + 1, || TreePosition { number, path: path.to_owned() })
}
