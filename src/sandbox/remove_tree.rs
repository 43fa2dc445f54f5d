//! Removing a directory with all that it holds.

use std::borrow::Cow;
use std::io;
use std::path::Path;

use super::{Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::backend::DirRef;
use crate::vfs::resolve::{Descent, Ending, Last, Place, Reach, Site, View, Visit};
use crate::{Access, ErrorKind, FileType, Operation, Permissions, Result};

impl Sandbox {
    /// Removes a directory and its contents, as [`std::fs::remove_dir_all`] does. No link is
    /// followed: one at `path` is removed itself. Any depth will do.
    ///
    /// Nothing is changed if `path` is the root or ends in `.` or `..`, or if the tree holds a
    /// [`mount`](Self::mount) or anything that a rule bars. At one of the host's mounts it stops,
    /// with [`ErrorKind::CrossesDevices`].
    pub fn remove_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.perform(Operation::RemoveDirAll, Intent::Change, path, |call| {
            call.resolve(path, Last::Entry, Reach::Name, |place| remove_tree(call.view, place))
        })
    }
}

fn remove_tree(view: &View, place: &Place<'_>) -> Result<(), Cause> {
    let found = place.examine(Access::Remove)?;
    if matches!(place.ending, Ending::Dot | Ending::DotDot) {
        let why = "it is the root, or ends in `.` or `..`; name the directory itself";
        return Err(Cause::new(ErrorKind::InvalidInput, why));
    }
    if place.ending == Ending::Mount || place.holds_mount(view) {
        return Err(Cause::new(ErrorKind::ResourceBusy, "it is a mount point, or holds one"));
    }
    match found.file_type {
        FileType::Dir => {}
        FileType::Symlink if place.ending == Ending::Name => {
            return Ok(place.dir.remove_file(&place.name)?);
        }
        _ => return Err(OsError::NotDir.into()),
    }
    judge_tree(view, place, |site, _, file_type| site.judge(Access::Remove, file_type))?;
    empty_tree(view, place, Locked::Fail)?;
    Ok(unless_gone(place.dir.remove_dir(&place.name))?)
}

/// Shows `judge` each entry beneath `place` with the path of its directory from there, unless no
/// rule could match any of them.
pub(super) fn judge_tree(
    view: &View,
    place: &Place<'_>,
    judge: impl Fn(&Site<'_>, &[u8], FileType) -> Result<(), Cause>,
) -> Result<(), Cause> {
    let watched = |site: &Site<'_>| {
        site.rights().has_closures() || site.standing_as(FileType::Dir).is_watched()
    };
    if !watched(place) {
        return Ok(());
    }
    let mut descent = Descent::new(view, place)?;
    while let Some(visit) = descent.next() {
        let Visit::Entry(entry) = visit? else { continue };
        let site = descent.site(view, &entry.name);
        judge(&site, descent.path(), entry.file_type)?;
        if entry.file_type.is_dir() && watched(&site) {
            unless_gone(descent.enter(view, &entry.name))?;
        }
    }
    Ok(())
}

/// What to do at a directory whose permissions keep its owner out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Locked {
    Fail,
    Unlock,
}

/// Removes all that the directory at `place` holds.
pub(super) fn empty_tree(view: &View, place: &Place<'_>, locked: Locked) -> Result<(), Cause> {
    let dir = Cow::Owned(DirRef::clone(&place.dir).fenced());
    let mut descent =
        Descent::new(view, &Place { dir, site: place.site.clone(), ending: place.ending })?;
    while let Some(visit) = descent.next() {
        let entry = match visit? {
            Visit::Entry(entry) => entry,
            Visit::Left(name) => {
                unless_gone(descent.place(view, &name)?.dir.remove_dir(&name))?;
                continue;
            }
        };
        let place = descent.place(view, &entry.name)?;
        if entry.file_type.is_dir() {
            place.judge(Access::Remove, FileType::Dir)?;
            if locked == Locked::Unlock {
                let open = Permissions::from_mode(0o700);
                let _ = place.dir.pin(&entry.name).and_then(|dir| dir.set_permissions(open));
            }
            match descent.enter(view, &entry.name) {
                // It has been swapped for a link or a file, which is removed as such.
                Err(error) if OsError::Loop.is(&error) || OsError::NotDir.is(&error) => {}
                entered => {
                    unless_gone(entered)?;
                    continue;
                }
            }
        }
        let place = descent.place(view, &entry.name)?;
        place.judge(Access::Remove, FileType::File)?;
        unless_gone(place.dir.remove_file(&entry.name))?;
    }
    Ok(())
}

/// Someone else may be removing the same tree.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if OsError::NoEntry.is(&error) => Ok(()),
        result => result,
    }
}
