//! Where a store may lie on the host, and keeping sandboxes and their commands out of it.

#![allow(clippy::disallowed_methods, reason = "a store is a host path that the embedder names")]

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use super::store::{DATABASE, LOCK};
use crate::error::Cause;
use crate::state::{self, StateDir, hide};
use crate::{Error, ErrorKind, Operation, Result, Sandbox, ambient};

/// The usual store for the directory whose canonical path is `root`: a directory of its own in
/// `$XDG_STATE_HOME/beneath/checkpoints`, by default under `~/.local/state`. On Windows it is under
/// `%LOCALAPPDATA%`. `None` if the user has no home directory.
pub fn default_store(root: &Path) -> Option<PathBuf> {
    Some(StateDir::Checkpoints.path()?.join(name_for(root)))
}

/// The name of the directory that holds the state of the tree whose canonical path is `root`.
pub(crate) fn name_for(root: &Path) -> String {
    let hash = blake3::hash(root.as_os_str().as_encoded_bytes()).to_hex();
    let name = root.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
    format!("{name}-{}", &hash[..16])
}

/// Returns a handle like `sandbox` whose commands cannot reach any [default store](default_store)
/// that exists now, whatever they are granted. If the directory of those stores is inside the
/// sandbox's tree, it is denied to file calls too.
///
/// [`Checkpoints::sandbox`](super::Checkpoints::sandbox) has this done already.
///
/// # Errors
/// [`ErrorKind::InvalidInput`] if the root lies in that directory.
pub fn hide_default_stores(sandbox: &Sandbox) -> Result<Sandbox> {
    match StateDir::Checkpoints.path().filter(|directory| directory.is_dir()) {
        Some(directory) => hide(sandbox, &directory).map_err(|cause| error(&directory, cause)),
        None => Ok(sandbox.clone()),
    }
}

/// Opens the store at `path`. Returns a handle on `tree` whose commands cannot reach the store, and
/// a handle on the store.
pub(super) fn open(tree: &Sandbox, path: &Path) -> Result<(Sandbox, Sandbox)> {
    let open = || {
        check_apart(tree, path)?;
        make_private(path)?;
        let store = Sandbox::new(path).map_err(io::Error::from)?;
        // Check again with the resolved path. A symlink in `path` that was dangling at the first
        // check may now lead into the tree.
        check_apart(tree, store.root())?;
        Ok((hide(tree, path)?, store.no_symlinks()))
    };
    let (tree, store) = open().map_err(|cause| error(path, cause))?;
    Ok((hide_default_stores(&tree)?, store))
}

fn error(path: &Path, cause: Cause) -> Error {
    Error::new(Operation::Checkpoint, path, cause)
}

fn unfit(why: &'static str) -> Cause {
    Cause::new(ErrorKind::InvalidInput, why)
}

/// The real location of `path`, whose last names need not exist.
fn real_location(path: &Path) -> Result<PathBuf, Cause> {
    let path = std::path::absolute(path)?;
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&path);
    let missing = path.strip_prefix(existing).unwrap_or(Path::new(""));
    if missing.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::from(io::ErrorKind::NotFound).into());
    }
    Ok(existing.canonicalize()?.join(missing))
}

fn check_apart(tree: &Sandbox, path: &Path) -> Result<(), Cause> {
    let (store, links) = (real_location(path)?, ambient::names_of(path)?);
    for mount in tree.vfs().host_paths()? {
        if store.starts_with(&mount) {
            return Err(unfit("the store would be inside the root; choose one outside it"));
        } else if mount.starts_with(&store) {
            return Err(unfit("the root is inside the store; choose a directory beside it"));
        } else if links.iter().any(|link| link.starts_with(&mount)) {
            return Err(unfit("the path to the store has a symlink in the root; name its target"));
        }
    }
    Ok(())
}

/// Makes the directory, or takes over one that is empty or a store already.
fn make_private(path: &Path) -> Result<(), Cause> {
    let new: Vec<_> = path.ancestors().take_while(|directory| !directory.exists()).collect();
    state::create_private(path)?;
    // List the directory before looking for the store's files. Another process may be creating the
    // store, and its first file is `LOCK`, so the second test then finds that file.
    if fs::read_dir(path)?.next().is_some()
        && ![LOCK, DATABASE].iter().any(|name| path.join(name).exists())
    {
        return Err(unfit("it holds other files, and is no checkpoint store"));
    }
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, PermissionsExt};
        let found = fs::metadata(path)?;
        if found.uid() != rustix::process::geteuid().as_raw() {
            return Err(unfit("the store belongs to another user"));
        }
        if found.mode() & 0o077 != 0 {
            fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
        }
    }
    // Sync the parent of each new directory, so that a power cut cannot lose the store.
    for directory in
        new.into_iter().filter(|directory| cfg!(unix) && directory.file_name().is_some())
    {
        fs::File::open(directory.join(".."))?.sync_all()?;
    }
    Ok(())
}
