//! Gitignore patterns, matched as git matches them: by bytes and in exact case.
//!
//! Policy rules ignore case, because matching more is the safe direction for them. These patterns
//! exclude files instead, so ignoring case would wrongly drop a file `BUILD` for the pattern
//! `build`.

use std::sync::Arc;

use super::glob::GlobPattern;

/// The patterns that apply to the entries of one directory.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gitignore {
    /// The patterns that can still match in this directory. Each is paired with the index of its
    /// next segment (the part between two slashes), against which the directory's entries are
    /// matched. The last pattern that matches decides.
    live: Vec<(Arc<GlobPattern>, usize)>,
}

impl Gitignore {
    /// Adds a pattern that is relative to this directory. The error says why the pattern is
    /// invalid.
    pub(crate) fn add(&mut self, line: &str) -> Result<(), &'static str> {
        self.live.push((GlobPattern::parse(line)?.into(), 0));
        Ok(())
    }

    pub(crate) fn matches(&self, name: &[u8], is_dir: bool) -> bool {
        let decides = |(pattern, index): &&(Arc<GlobPattern>, usize)| {
            index + 1 == pattern.segments.len()
                && (is_dir || !pattern.only_dirs)
                && pattern.segments[*index].matches_bytes(name)
        };
        self.live.iter().rfind(decides).is_some_and(|(pattern, _)| !pattern.exception)
    }

    /// Returns the patterns that apply in the subdirectory `name`.
    pub(crate) fn enter(&self, name: &[u8]) -> Self {
        let mut live = Vec::new();
        for (pattern, index) in &self.live {
            let segment = &pattern.segments[*index];
            if segment.floating {
                live.push((Arc::clone(pattern), *index));
            }
            if index + 1 < pattern.segments.len() && segment.matches_bytes(name) {
                live.push((Arc::clone(pattern), index + 1));
            }
        }
        live.dedup_by(|a, b| Arc::ptr_eq(&a.0, &b.0) && a.1 == b.1);
        Self { live }
    }
}
