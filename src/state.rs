//! The user's state directory, in which checkpoints, branches and caches are kept.

#![allow(clippy::disallowed_methods, reason = "the state directory is a host path")]

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::Cause;
use crate::vfs::Vfs;
use crate::vfs::policy::Effect;
use crate::{Policy, Sandbox, ambient};

/// A subdirectory of the state directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(all(feature = "checkpoint", feature = "exec")), expect(dead_code))]
pub(crate) enum StateDir {
    Branches,
    Caches,
    Checkpoints,
}

impl StateDir {
    /// Returns `None` if the user has no home directory.
    pub(crate) fn path(self) -> Option<PathBuf> {
        let absolute = |path: PathBuf| path.is_absolute().then_some(path);
        let variable = if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_STATE_HOME" };
        let chosen = std::env::var_os(variable).and_then(|path| absolute(path.into()));
        let state = chosen.or_else(|| absolute(std::env::home_dir()?.join(".local/state")))?;
        Some(state.join("beneath").join(match self {
            Self::Branches => "branches",
            Self::Caches => "caches",
            Self::Checkpoints => "checkpoints",
        }))
    }
}

/// Creates `path` and its missing parents, closed to other users.
pub(crate) fn create_private(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Removes the tree at `path`, including directories that their owner may not write.
#[cfg(feature = "exec")]
pub(crate) fn remove_tree(path: &Path) -> crate::Result<()> {
    let name = Path::new(path.file_name().unwrap_or_default());
    let parent = Sandbox::new(path.parent().unwrap_or(path))?;
    parent.run(crate::Operation::RemoveDirAll, name, |cx| cx.force_remove_tree(cx.at(name)))
}

/// Denies `directory` in every mount and grant that holds it, and protects the symlinks that lead to it.
pub(crate) fn hide(sandbox: &Sandbox, directory: &Path) -> Result<Sandbox, Cause> {
    let (mut hiding, mut links) = (Vfs::clone(sandbox.vfs()), Policy::new());
    hiding.add_host_rules([(directory.canonicalize()?, Effect::Deny)])?;
    links.sources = ambient::names_of(directory)?;
    Ok(sandbox.with_vfs(hiding.restrict(links)?))
}
