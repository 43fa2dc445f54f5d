//! The repository of a linked worktree, which lies outside the root.

use std::path::{Path, PathBuf};

use super::is_outside;
use crate::error::Cause;
use crate::{Policy, Sandbox};

/// The entries of the main `.git` directory that all worktrees share, and that a command may
/// therefore change. The git guard still checks each change to `config`. Entries that are not
/// listed stay read-only, because they are hooks or belong to the main worktree.
const SHARED: &[&str] = &[
    "config",
    "config.lock",
    "gc.*",
    "info",
    "lfs",
    "logs",
    "objects",
    "packed-refs*",
    "refs",
    "reftable",
    "rr-cache",
    "shallow*",
    "worktrees",
];

pub(super) struct Worktree {
    /// The main repository's `.git` directory, which git calls the "common directory".
    repository: Sandbox,
    /// This worktree's `NAME` in the repository's `.git/worktrees/NAME`.
    name: String,
}

impl Worktree {
    /// Returns the linked worktree at the root of `sandbox`, if its repository points back to that
    /// root. The `.git` file alone proves nothing, since a command could have written it.
    pub(super) fn of(sandbox: &Sandbox) -> Option<Self> {
        let root = sandbox.vfs().mounts().next()?.host_dir().ok()?;
        // Read through a new sandbox with no audit sinks, so that a refusal of this internal read
        // is not recorded.
        let own = follow_pointer(&Sandbox::new(&root).ok()?, Path::new(".git"), "gitdir: ")?;
        let name = own.file_name()?.to_str()?;
        let common = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
        let repository = Sandbox::new(common).ok()?;
        let pointer = |file| follow_pointer(&repository, &own.join(file), "");
        let is_genuine = is_outside(&own, sandbox)
            && pointer("gitdir")? == root.join(".git")
            && pointer("commondir")? == repository.root()
            && ["HEAD", "objects", "refs"].iter().all(|name| repository.metadata(name).is_ok());
        // Reject a `common` directory that contains the sandbox's root, because mounting it could
        // expose working files outside the root. Reject a `name` with glob characters, because
        // `mount_in` uses `name` in a pattern.
        let is_usable = !root.starts_with(common) && !name.contains(['*', '?', '[', '{', '\\']);
        (is_genuine && is_usable).then(|| Self { name: name.to_owned(), repository })
    }

    /// Returns `sandbox` with the repository mounted at its host path, under the rules that would
    /// apply if it were the root's `.git` directory.
    pub(super) fn mount_in(self, sandbox: &Sandbox) -> Result<Sandbox, Cause> {
        let shared = SHARED.iter().map(|name| format!("!/{name}"));
        let not_its_own = shared
            .fold(Policy::new().protect("/*"), Policy::protect)
            .protect("/worktrees/*")
            .protect(format!("!/worktrees/{}", self.name));
        let repository = self.repository.vfs().restricted_like(sandbox.vfs(), b".git");
        // A branch must change no real file until the branch is applied. The repository lies
        // outside the branch's overlay, so in a branch make the whole repository read-only.
        let not_its_own =
            if sandbox.vfs().is_branch() { Policy::new().protect("*") } else { not_its_own };
        Ok(sandbox.with_vfs(sandbox.vfs().with_host_tree(&repository.restrict(not_its_own)?)?))
    }
}

/// Reads the path that follows `label` in `file`, and returns it canonicalized. A relative path
/// starts at the file's directory.
fn follow_pointer(tree: &Sandbox, file: &Path, label: &str) -> Option<PathBuf> {
    let text = tree.no_symlinks().with_read_limit(8192).read_to_string(file).ok()?;
    let target = text.strip_prefix(label)?.trim_end_matches(['\r', '\n']);
    tree.root().join(file).parent()?.join(target).canonicalize().ok()
}
