//! A sorted walk, narrowed by a scope and resumed from a cursor.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use super::ignore_rules::IgnoreRules;
use super::scope::{Globs, Scope};
use crate::tools::cursor::{self, TreePosition};
use crate::tools::locate::or_dot;
use crate::tools::{Cursor, Result, SkipReason, Tools};
use crate::{DirEntry, Walk};

#[derive(Clone)]
pub(in crate::tools) enum TraversalStep {
    Entry(DirEntry),
    Skip(SkipReason, PathBuf),
}

impl TraversalStep {
    pub(in crate::tools) fn path(&self) -> &Path {
        match self {
            Self::Entry(entry) => shown(entry.path()),
            Self::Skip(_, path) => path,
        }
    }
}

/// Ends early on cancellation, so the caller must call `Tools::check_stop` afterwards.
pub(in crate::tools) struct Traversal {
    start: PathBuf,
    walk: Walk,
    include: Globs,
    exclude: Globs,
    max_depth: usize,
    ignored: Option<IgnoreRules>,
    /// The first path to give, until it has been reached.
    resume: Option<PathBuf>,
    /// Steps that were put back, which come before the rest of the walk.
    pending: VecDeque<TraversalStep>,
}

impl Traversal {
    /// `start` is as `Tools::real` gives it.
    pub(in crate::tools) fn new(tools: &Tools, start: PathBuf, scope: &Scope) -> Result<Self> {
        Ok(Self {
            pending: VecDeque::new(),
            include: Globs::new(scope.include.iter().map(String::as_str))?,
            exclude: Globs::new(scope.exclude.iter().map(String::as_str))?,
            walk: tools.sandbox.walk(or_dot(&start))?.max_depth(scope.max_depth).sorted(),
            max_depth: scope.max_depth,
            ignored: (!scope.include_ignored).then(|| IgnoreRules::at(&tools.sandbox, &start)),
            resume: scope.resume_at(&start)?.map(|place| place.path),
            start,
        })
    }

    /// The entry's path from the start.
    pub(super) fn inside<'e>(&self, entry: &'e DirEntry) -> &'e Path {
        let path = shown(entry.path());
        path.strip_prefix(&self.start).unwrap_or(path)
    }

    /// The step to yield for `entry`, and whether to descend into it.
    fn filter_entry(&mut self, entry: DirEntry) -> (Option<TraversalStep>, bool) {
        let (path, file_type) = (shown(entry.path()), entry.file_type());
        // Paths compare name by name, which is the order of the walk.
        self.resume.take_if(|first| path >= first.as_path());
        if self.resume.as_ref().is_some_and(|first| !first.starts_with(path))
            || (!self.exclude.is_empty() && self.exclude.matches(self.inside(&entry), file_type))
        {
            return (None, false);
        }
        let included =
            self.include.is_empty() || self.include.matches(self.inside(&entry), file_type);
        let enters = file_type.is_dir() && entry.depth() < self.max_depth;
        if let Some(rules) = self.ignored.as_mut().filter(|_| included || enters) {
            if rules.ignores(path, entry.depth(), file_type.is_dir()) {
                return (Some(TraversalStep::Skip(SkipReason::Ignored, path.to_owned())), false);
            }
            if enters {
                rules.enter(path, entry.depth());
            }
        }
        ((included && self.resume.is_none()).then_some(TraversalStep::Entry(entry)), enters)
    }

    /// Makes `steps`, which did not fit the page, the next ones again.
    pub(in crate::tools) fn put_back(&mut self, steps: Vec<TraversalStep>) {
        steps.into_iter().rev().for_each(|step| self.pending.push_front(step));
    }

    /// The directories that the steps that were put back came from.
    pub(in crate::tools) fn pending_directories(&self) -> Vec<PathBuf> {
        self.pending.iter().filter_map(|step| step.path().parent()).map(Into::into).collect()
    }

    pub(in crate::tools) fn next(&mut self, tools: &Tools) -> Option<TraversalStep> {
        loop {
            tools.check_stop().ok()?;
            if let Some(step) = self.pending.pop_front() {
                return Some(step);
            }
            if let Some(file) = self.ignored.as_mut().and_then(IgnoreRules::take_truncated) {
                return Some(TraversalStep::Skip(SkipReason::IgnoreRules, file));
            }
            let entry = match self.walk.next()? {
                Ok(entry) => entry,
                Err(error) => {
                    return Some(TraversalStep::Skip(
                        SkipReason::Unreadable,
                        shown(error.path()).into(),
                    ));
                }
            };
            let is_dir = entry.file_type().is_dir();
            let (step, enters) = self.filter_entry(entry);
            if is_dir && !enters {
                self.walk.skip_current_dir();
            }
            if step.is_some() {
                return step;
            }
        }
    }
}

impl Scope {
    pub(in crate::tools) fn resume_at(&self, start: &Path) -> Result<Option<TreePosition>> {
        resume_at(self.resume.as_ref(), start)
    }
}

pub(super) fn resume_at(cursor: Option<&Cursor>, start: &Path) -> Result<Option<TreePosition>> {
    match cursor.map(Cursor::tree_position).transpose()? {
        Some(place) if !place.path.starts_with(start) => Err(cursor::invalid()),
        place => Ok(place),
    }
}

/// A walk's path without its leading `./`, as results show it.
pub(in crate::tools) fn shown(path: &Path) -> &Path {
    path.strip_prefix(".").unwrap_or(path)
}
