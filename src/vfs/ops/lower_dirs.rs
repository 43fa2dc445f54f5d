//! Renaming a directory in a branch, which is an overlayfs mounted over the original tree.
//!
//! On an overlayfs that was mounted without privileges, renaming a directory that exists in the
//! lower layer fails with `EXDEV`. So such a directory is first replaced by an identical directory
//! that exists only in the upper layer.

use std::hash::{BuildHasher, RandomState};
use std::io;

use super::hard_links::copy_up_names;
use crate::error::{Cause, OsError};
use crate::vfs::backend::{Dir, Replace};
use crate::vfs::resolve::{Dentry, Descent, MountTable, Visit};
use crate::{ErrorKind, FileTimes, Permissions, ambient};

/// The most levels of directories that are copied up, since each level holds descriptors open.
/// Renaming a deeper tree still fails with `EXDEV`, which makes `mv` copy the tree instead.
const MAX_DEPTH: usize = 100;

/// Prepares the tree at `top` for [`copy_up`], by copying up each hard-linked file under all of its
/// names. Otherwise `copy_up` would separate the file from its other hard links. Fails with
/// `ResourceBusy` if a process has its working directory in the tree, since that process would be
/// left in a removed directory.
pub(super) fn prepare(mounts: &MountTable, top: &Dentry<'_>) -> Result<(), Cause> {
    let working_dirs = ambient::working_dirs();
    let expect_unused = |dir: &Dentry<'_>| match working_dirs.contains(&dir.peek()?.id) {
        true => Err(Cause::new(
            ErrorKind::ResourceBusy,
            "a branch cannot move a process's working directory",
        )),
        false => Ok(()),
    };
    expect_unused(top)?;
    let mut descent = Descent::new(mounts, top)?;
    while let Some(visit) = descent.next() {
        let Visit::Entry(entry) = visit? else { continue };
        let dentry = descent.dentry(mounts, &entry.name)?;
        if entry.file_type.is_dir() {
            expect_unused(&dentry)?;
            let _ = descent.enter(mounts, &entry.name);
        } else {
            copy_up_names(mounts, &dentry)?;
        }
    }
    Ok(())
}

/// Replaces the directory `name` in `parent` with an identical directory that exists only in the
/// upper layer.
pub(super) fn copy_up(parent: &dyn Dir, name: &[u8]) -> io::Result<()> {
    copy_up_to_depth(parent, name, MAX_DEPTH)
}

/// Calls `rename`, which moves the entry `name` of `dir`. If the entry is a directory and `rename`
/// fails with `EXDEV`, copies the directory up and calls `rename` again.
fn retry(
    dir: &dyn Dir,
    name: &[u8],
    rename: &dyn Fn() -> io::Result<()>,
    depth: usize,
) -> io::Result<()> {
    match rename() {
        Err(error)
            if OsError::CrossDevice.is(&error) && depth > 0 && dir.metadata(name)?.is_dir() =>
        {
            copy_up_to_depth(dir, name, depth - 1).and_then(|()| rename())
        }
        result => result,
    }
}

/// Moves the entries of the directory `name` into a new directory, and renames the new directory to
/// `name`. After a failure, the entries are moved back.
fn copy_up_to_depth(parent: &dyn Dir, name: &[u8], depth: usize) -> io::Result<()> {
    let (found, node) = (parent.metadata(name)?, parent.pin(name)?);
    let temp = format!(".beneath-moving-{:016x}", RandomState::new().hash_one(()));
    let (temp, private) = (temp.as_bytes(), Permissions::from_mode(0o700));
    parent.create_dir(temp, private)?;
    let move_all = |from: &[u8], to: &[u8]| {
        let ((from, entries), to) = (parent.list(from)?, parent.open_dir(to)?);
        entries.collect::<io::Result<Vec<_>>>()?.iter().try_for_each(|entry| {
            let rename = || from.rename(&entry.name, to.destination(&entry.name)?, Replace::No);
            retry(&*from, &entry.name, &rename, depth)
        })
    };
    let replace = || {
        let copy = parent.pin(temp)?;
        copy.set_owner(Some(found.uid), Some(found.gid))?;
        node.set_permissions(Permissions::from_mode(found.permissions.mode() | 0o700))?;
        move_all(name, temp)?;
        for name in node.list_xattrs()? {
            node.get_xattr(&name)?.iter().try_for_each(|value| copy.set_xattr(&name, value))?;
        }
        parent.rename(temp, parent.destination(name)?, Replace::Yes)?;
        copy.set_permissions(found.permissions)?;
        copy.set_times(FileTimes::new().set_modified(found.modified()?))
    };
    replace().inspect_err(|_| {
        let _ = move_all(temp, name).and_then(|()| parent.remove_dir(temp));
        let _ = node.set_permissions(found.permissions);
    })
}
