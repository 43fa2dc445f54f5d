//! The default guards, which stop commands and tools from writing files that make the user's own
//! programs run something outside the sandbox.

pub(crate) mod git;
mod settings;

use std::path::PathBuf;

use crate::Sandbox;
use crate::error::Cause;

/// Which of the default guards are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Guards {
    pub(crate) git: bool,
    pub(crate) settings: bool,
}

impl Default for Guards {
    fn default() -> Self {
        Self { git: true, settings: true }
    }
}

/// The paths outside the sandbox that a command may access. The git guard lets the command name
/// these paths in git's files.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outside {
    /// Directories that `objects/info/alternates` may point into.
    pub(crate) readable: Vec<PathBuf>,
    /// Directories in which a repository may have a linked worktree.
    pub(crate) writable: Vec<PathBuf>,
}

impl Guards {
    /// Returns `sandbox` with the guards added, for a tool or a brokered command, whose changes are
    /// checked one at a time.
    pub(crate) fn apply(self, sandbox: &Sandbox, outside: Outside) -> Result<Sandbox, Cause> {
        let guarded = self.protect_settings(sandbox)?;
        if !self.git || sandbox.is_read_only() {
            return Ok(guarded);
        }
        Ok(guarded.with_vfs(git::guard(guarded.vfs(), outside)))
    }

    /// Returns `sandbox` with the guards added as patterns, for a command that has no broker. Only
    /// the files that exist at launch are then protected.
    #[cfg(feature = "exec")]
    pub(crate) fn apply_as_patterns(self, sandbox: &Sandbox) -> Result<Sandbox, Cause> {
        let guarded = self.protect_settings(sandbox)?;
        if !self.git || sandbox.is_read_only() {
            return Ok(guarded);
        }
        Ok(guarded.with_vfs(git::protect(guarded.vfs())?))
    }

    fn protect_settings(self, sandbox: &Sandbox) -> Result<Sandbox, Cause> {
        if !self.settings || sandbox.is_read_only() {
            return Ok(sandbox.clone());
        }
        Ok(sandbox.with_vfs(settings::protect(sandbox.vfs())?))
    }
}
