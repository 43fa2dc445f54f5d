//! Renaming, and why a rename cannot carry anything out from under a rule, or in.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::call::both;
use super::remove_tree::judge_tree;
use super::{Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::backend::Replace;
use crate::vfs::path;
use crate::vfs::resolve::{Ending, Place, Site, View};
use crate::{Access, FileType, Operation, Result};

impl Sandbox {
    /// Renames an entry, replacing what is at `to`, as [`std::fs::rename`] does. Links at either
    /// end are not followed.
    ///
    /// Under a [`Policy`](crate::Policy), a directory moves only if all that it holds may, and only
    /// to where the same patterns would apply to it.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.rename_as(Operation::Rename, from.as_ref(), to.as_ref(), Replace::Yes)
    }

    /// [`rename`](Self::rename), failing with [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if
    /// `to` is taken. The test and the rename are one step.
    pub fn rename_noreplace(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.rename_as(Operation::RenameNoreplace, from.as_ref(), to.as_ref(), Replace::No)
    }

    fn rename_as(&self, operation: Operation, from: &Path, to: &Path, how: Replace) -> Result<()> {
        self.perform_between(operation, Intent::Move, from, Some(to), |call| {
            let (from, to) = both(call.entry(from), call.entry(to))?;
            let rights = [from.rights(), to.rights()];
            if rights.iter().any(|rights| rights.read_only || rights.has_rules()) {
                judge_move(call.view, &from, &to)?;
            }
            check_shape(call.view, &from, &to, how)?;
            Ok(from.dir.rename(&from.name, &**to.dir, &to.name, how)?)
        })
    }
}

/// The kernel's objections to what it does not get to see: the endings, and the sandbox's mounts.
fn check_shape(view: &View, from: &Place<'_>, to: &Place<'_>, how: Replace) -> Result<(), Cause> {
    let errno = if !from.is_entry() || from.holds_mount(view) {
        OsError::Busy
    } else if !to.is_entry() || to.holds_mount(view) {
        if how == Replace::No { OsError::Exists } else { OsError::Busy }
    } else if !Arc::ptr_eq(&from.mount, &to.mount) {
        OsError::CrossDevice
    } else if [from.ending, to.ending].contains(&Ending::Slash)
        && !from.dir.metadata(&from.name)?.is_dir()
    {
        match to.dir.metadata(&to.name) {
            Ok(_) if how == Replace::No => OsError::Exists,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => OsError::NotDir,
        }
    } else {
        return Ok(());
    };
    Err(errno.into())
}

fn judge_move(view: &View, from: &Place<'_>, to: &Place<'_>) -> Result<(), Cause> {
    let file_type = from.examine(Access::Remove)?.file_type;
    judge_departure(from, file_type)?;
    to.judge_transfer(file_type)?;
    if to.rights().has_closures() && to.dir.metadata(&to.name).is_ok() {
        to.judge(Access::Remove, file_type)?;
    }
    if !file_type.is_dir() || !from.is_entry() || !Arc::ptr_eq(&from.mount, &to.mount) {
        return Ok(());
    }

    // Looking at the contents is not enough: a handle from `subdir` would go on making entries in
    // the directory, judged as at its old place.
    let rights = from.rights();
    let (before, after) = (from.standing_as(file_type), to.standing_as(file_type));
    if let Some(name) = rights.patterns.difference(&before, &after) {
        return Err(Cause::rule("it would carry a directory into or out of the reach of", name));
    }
    rights.judge_uprooting(&from.within())?;
    let destination = to.within();
    judge_tree(view, from, |site, inside, file_type| {
        site.judge(Access::Remove, file_type)?;
        judge_departure(site, file_type)?;
        let within = || path::join(&path::join(&destination, inside), &site.name);
        rights.judge(Access::Write, &after, within)
    })
}

/// At its new name an entry might be read and changed, so that must be allowed at the old one.
fn judge_departure(site: &Site<'_>, file_type: FileType) -> Result<(), Cause> {
    site.judge(Access::Read, file_type)?;
    site.judge(Access::Write, file_type)
}
