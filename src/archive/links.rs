//! Keeps symlinks from leading outside the destination, for the programs that follow them later.
//!
//! A target of the form `../../a/b` climbs through the link's own real parents and then descends.
//! If it climbs no higher than the root, it stays inside for as long as every other link does.
//!
//! An *inner* `..`, one that follows a name as in `a/../b`, goes wherever that name leads. So such
//! a link is made only after all other entries, and only if the name is a directory by then. From
//! then on, no extraction into that tree replaces a directory or a link.

use std::path::{Component, Path, PathBuf};

use super::Reason;
use super::destination::Destination;
use super::error::Failure;
use crate::{ErrorKind, Sandbox};

pub(super) fn has_inner_dot_dot(target: &Path) -> bool {
    let mut components = target.components();
    components.any(|component| matches!(component, Component::Normal(_)))
        && components.any(|component| component == Component::ParentDir)
}

/// Searches the whole tree. A part that cannot be read may hold such a link, so it counts as one.
pub(super) fn any_has_inner_dot_dot(root: &Sandbox) -> bool {
    let search = || -> crate::Result<bool> {
        for entry in root.walk(".")? {
            let entry = entry?;
            if entry.file_type().is_symlink() && has_inner_dot_dot(&root.read_link(entry.path())?) {
                return Ok(true);
            }
        }
        Ok(false)
    };
    search().unwrap_or(true)
}

pub(super) fn leads_outside() -> Failure {
    Failure::skip(Reason::LeadsOutside, "the link leads outside the destination")
}

/// Whether following `path` leaves the root, as it can through a link that was there before.
pub(super) fn escapes(root: &Sandbox, path: &Path) -> bool {
    root.validate_path(path).is_err_and(|error| error.kind() == ErrorKind::PathEscapesSandbox)
}

/// Refuses `target` for a link at the real path `link`, unless it stays inside.
///
/// Each `..` is taken here and not by the sandbox, where a rooted handle would stop it at the root
/// and a strict one would refuse it.
pub(super) fn check(tree: &Destination, link: &Path, target: &Path) -> Result<(), Failure> {
    let mut path = link.parent().map(PathBuf::from).unwrap_or_default();
    let mut is_real = true;
    for component in target.components() {
        match component {
            Component::RootDir | Component::Prefix(_) => {
                return Err(Failure::skip(Reason::LeadsOutside, "the link's target is absolute"));
            }
            Component::CurDir => {}
            Component::Normal(name) => {
                path.push(name);
                is_real = false;
            }
            Component::ParentDir => {
                if !is_real {
                    path = real_dir(tree, &path)?;
                    is_real = true;
                }
                if !path.pop() {
                    return Err(leads_outside());
                }
            }
        }
    }
    if !is_real && escapes(&tree.root, &path) { Err(leads_outside()) } else { Ok(()) }
}

fn real_dir(tree: &Destination, path: &Path) -> Result<PathBuf, Failure> {
    match tree.root.subdir(path) {
        Ok(dir) => tree.relative(dir.root()),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            let why = "the link's target has `..` after a name that is no directory, so it could \
                       come to lead outside";
            Err(Failure::skip(Reason::LeadsOutside, why))
        }
        Err(error) => Err(error.into()),
    }
}
