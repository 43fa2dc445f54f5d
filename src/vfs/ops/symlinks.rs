//! Enforces `no_escaping_symlinks`: a symlink that the handle creates or moves must lead inside the
//! sandbox, whichever program follows it.
//!
//! The symlink's target must be relative. It may have `..` only at the start, and no more of them
//! than there are directories between the root and the symlink. Such a target stays inside: the
//! `..` components go up through real directories, and any symlink among the later components obeys
//! the same rule. A target such as `a/..` is refused, because where it leads depends on whether `a`
//! is a symlink, which can change.

use std::path::Path;

use crate::error::Cause;
use crate::vfs::lock::RenameGuard;
use crate::vfs::resolve::{Dentry, Descent, MountTable, Reading, Visit};
use crate::vfs::{backend, path};
use crate::{ErrorKind, FileType};

/// Returns how many directories lie between the mount's root and the entry.
fn depth(dentry: &Dentry<'_>) -> usize {
    path::names(&dentry.path_in_mount()).count().saturating_sub(1)
}

fn check_at_depth(target: &Path, depth: usize) -> Result<(), Cause> {
    let target = path::parse(target)?;
    let names = || path::names(&target).filter(|name| *name != b".");
    let climbs = names().take_while(|name| *name == b"..").count();
    let why = if path::is_absolute(&target) {
        "the symlink would have an absolute target"
    } else if climbs > depth {
        "the symlink would lead outside the sandbox"
    } else if names().skip(climbs).any(|name| name == b"..") {
        "the symlink would have a `..` after a name, which could lead outside the sandbox"
    } else {
        return Ok(());
    };
    Err(Cause::new(ErrorKind::PathEscapesSandbox, why))
}

/// Under `no_escaping_symlinks`, locks the path of a new symlink so that its depth cannot change
/// between the check and its creation. Does nothing for other file types.
pub(super) fn lock_depth<'a>(
    new: &Dentry<'a>,
    file_type: FileType,
) -> Result<Option<RenameGuard<'a>>, Cause> {
    let matters = file_type.is_symlink() && new.restrictions().no_escaping_symlinks;
    matters.then(|| new.lock_for_move(new)).transpose()
}

pub(super) fn check_target(target: &Path, new: &Dentry<'_>) -> Result<(), Cause> {
    if new.restrictions().no_escaping_symlinks {
        check_at_depth(target, depth(new))
    } else {
        Ok(())
    }
}

/// If `from` is a symlink, checks that its target stays inside the sandbox from its new name `to`.
/// Both names must be locked.
pub(super) fn check_new_name(
    from: &Dentry<'_>,
    from_dir: &dyn backend::Dir,
    file_type: FileType,
    to: &Dentry<'_>,
) -> Result<(), Cause> {
    if file_type.is_symlink() && to.restrictions().no_escaping_symlinks {
        check_target(&from_dir.read_link(from.name())?, to)?;
    }
    Ok(())
}

/// Checks that every symlink in the directory `from` stays inside the sandbox once the directory
/// moves to `to`. The directory must be locked for the move. Only a move to a smaller depth can
/// make a symlink escape.
pub(super) fn check_tree(
    mounts: &MountTable,
    from: &Dentry<'_>,
    to: &Dentry<'_>,
) -> Result<(), Cause> {
    if !to.restrictions().no_escaping_symlinks || depth(to) >= depth(from) {
        return Ok(());
    }
    let (mut descent, top) = (Descent::new(mounts, from)?, depth(to) + 1);
    while let Some(visit) = descent.next() {
        let Visit::Entry(entry) = visit? else { continue };
        if entry.file_type.is_dir() {
            descent.enter(mounts, &entry.name)?;
        } else if entry.file_type.is_symlink() {
            let link = descent.dentry(mounts, &entry.name)?.authorize(Reading, entry.file_type)?;
            let target = link.read_link()?;
            check_at_depth(&target, top + descent.depth())?;
        }
    }
    Ok(())
}
