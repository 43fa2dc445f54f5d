//! The settings guard. It protects the settings files that can make an agent or an editor run a
//! program, or grant a permission, without asking the user.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::error::Cause;
use crate::vfs::Vfs;
use crate::vfs::policy::PolicyLayer;
use crate::{Policy, ambient};

/// The protected files, relative to the root. A git checkout that changes one of them fails, so the
/// list is kept short. `profiles/agent.toml` protects more files.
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

/// The patterns for `FILES`. They are compiled once, since every launch and every change by a tool
/// needs them.
static PATTERNS: LazyLock<PolicyLayer> = LazyLock::new(|| {
    let policy = FILES.iter().fold(Policy::new(), |all, file| all.protect(format!("/{file}")));
    PolicyLayer::new(&policy, b"").expect("the patterns are constant and well formed")
});

/// Returns `vfs` with `FILES` protected. If one of the files or its directory is a symlink, the
/// symlink's target is protected too.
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
