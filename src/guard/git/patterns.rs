//! The git guard for a command that has no broker. It consists of patterns, which are enforced by
//! mounts and so cover only what exists at launch.

use super::referents::References;
use super::{layout, referents_from_above};
use crate::Policy;
use crate::error::Cause;
use crate::vfs::{GuardedDir, Vfs};

/// The git directories that can be recognized by their paths. `ENTRIES` are read-only in each of
/// them, since without a broker nothing can check new contents.
const GIT_DIRS: &[&str] = &["**/*.git", "**/*.git/worktrees/*", "**/*.git/**/modules/**"];
const ENTRIES: &[&str] = &["commondir", "config", "config.worktree", "gitdir", "hooks"];

pub(in crate::guard) fn protect(vfs: &Vfs) -> Result<Vfs, Cause> {
    let in_dir = |dir| ENTRIES.iter().map(move |entry| format!("{dir}/{entry}"));
    let dot_git_files = Policy::new().protect(".git").protect("!.git/");
    let patterns = GIT_DIRS.iter().flat_map(in_dir).fold(dot_git_files, Policy::protect);
    // A mount may itself be a git directory, as the repository of a linked worktree is.
    let mounted_at = |root: &GuardedDir| match layout::has_git_shape(root, None) {
        Ok(false) => &b""[..],
        _ => layout::DOT_GIT,
    };
    let (global, mut referents) = (References::global(), Policy::new());
    for root in vfs.writable_host_paths() {
        let found = referents_from_above(&global, &root).0.into_iter();
        referents.sources.extend(found.map(|referent| referent.location));
    }
    vfs.with_patterns_in_each_mount(&patterns, mounted_at)?.restrict(referents)
}
