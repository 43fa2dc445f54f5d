//! The settings of agents and editors that run a program, or lift a permission, without being asked.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::error::Cause;
use crate::vfs::Vfs;
use crate::vfs::policy::PolicyLayer;
use crate::{Policy, ambient};

/// From the top of the root. A checkout that changes one of these fails, so the list is short, and
/// `profiles/agent.toml` has the rest.
const FILES: &[&str] = &[
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/config.toml",
    ".cursor/hooks.json",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    ".mcp.json",
    ".vscode/mcp.json",
    ".vscode/settings.json",
    ".vscode/tasks.json",
    ".zed/settings.json",
    ".zed/tasks.json",
    "opencode.json",
];

/// Compiled once, since each launch and each change by a tool needs them.
static PATTERNS: LazyLock<PolicyLayer> = LazyLock::new(|| {
    let policy = FILES.iter().fold(Policy::new(), |all, file| all.protect(format!("/{file}")));
    PolicyLayer::new(&policy, b"").expect("the patterns are constant and well formed")
});

/// Protects the files at the top of `vfs`. Where the user has made one a symlink, or its directory,
/// the file that it leads to is protected too.
pub(super) fn protect(vfs: &Vfs) -> Result<Vfs, Cause> {
    let mut targets = Policy::new();
    targets.sources.extend(vfs.writable_host_paths().iter().flat_map(|root| link_targets(root)));
    let protected = vfs.with_patterns_from_tops(&PATTERNS);
    if targets.sources.is_empty() { Ok(protected) } else { protected.restrict(targets) }
}

#[allow(clippy::disallowed_methods, reason = "it looks only at where the user's symlinks lead")]
fn link_targets(root: &Path) -> Vec<PathBuf> {
    let mut targets = Vec::new();
    for files in FILES.chunk_by(|a, b| a.split('/').next() == b.split('/').next()) {
        let top = files[0].split('/').next().unwrap_or_default();
        let Ok(top) = root.join(top).symlink_metadata() else { continue };
        for file in files.iter().map(|file| root.join(file)) {
            if top.is_symlink() || file.is_symlink() {
                let (real, links) = ambient::resolve(&file);
                let inside = links.into_iter().chain([real]).filter(|name| name.starts_with(root));
                targets.extend(inside.filter(|name| name != root));
            }
        }
    }
    targets
}
