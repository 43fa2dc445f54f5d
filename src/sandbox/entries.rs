//! Making and removing single entries.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::call::both;
use super::{Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::path;
use crate::vfs::policy::{Meter, Reservation};
use crate::vfs::resolve::{Ending, Last, Missing, Place, Reach, View};
use crate::{Access, FileType, Operation, Result};

impl Sandbox {
    /// Makes a directory, as [`std::fs::create_dir`] does.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.change_entry(Operation::CreateDir, path.as_ref(), |_, place| {
            place.judge_arrival(FileType::Dir)?;
            place.rights().quotas.create(|| place.dir.create_dir(&place.name))
        })
    }

    /// Makes a directory and its missing parents, as [`std::fs::create_dir_all`] does. If any part
    /// of the path would be refused, nothing is made.
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.perform(Operation::CreateDirAll, Intent::Change, path, |call| {
            let view = call.view;
            let existing = view.resolve(path, Last::Follow, Reach::Path, |place| {
                let found = place.examine_target(Access::Inspect)?;
                Ok(found.is_dir().then(|| call.note(place)))
            });
            if let Ok(Some(())) = existing {
                return Ok(());
            }
            let mut planned = plan_dirs(view, path)?;
            let made = view.traverse(
                path,
                Missing::Make(&mut |place| {
                    // The tree may have changed since the plan was made.
                    place.judge_arrival(FileType::Dir)?;
                    let location = place.location();
                    let mut entry = match planned.iter().position(|(at, _)| *at == location) {
                        Some(index) => planned.swap_remove(index).1,
                        None => place.rights().quotas.reserve(Meter::Entries, 1)?,
                    };
                    place.dir.create_dir(&place.name)?;
                    entry.spend(1);
                    Ok(())
                }),
            )?;
            call.note(&made);
            Ok(())
        })
    }

    /// Removes a file or a link, as [`std::fs::remove_file`] does.
    pub fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        self.change_entry(Operation::RemoveFile, path.as_ref(), |_, place| {
            if place.ending != Ending::Name {
                let found = place.examine(Access::Remove)?;
                return Err(if found.is_dir() { OsError::IsDir } else { OsError::NotDir }.into());
            }
            place.judge(Access::Remove, FileType::File)?;
            Ok(place.dir.remove_file(&place.name)?)
        })
    }

    /// Removes an empty directory, as [`std::fs::remove_dir`] does.
    pub fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.change_entry(Operation::RemoveDir, path.as_ref(), |view, place| {
            place.judge(Access::Remove, FileType::Dir)?;
            let errno = match place.ending {
                Ending::Dot => OsError::Invalid,
                Ending::DotDot => OsError::NotEmpty,
                Ending::Mount => OsError::Busy,
                _ if place.holds_mount(view) => OsError::NotEmpty,
                _ => return Ok(place.dir.remove_dir(&place.name)?),
            };
            Err(errno.into())
        })
    }

    /// Makes a symlink at `link` that holds the text `target`.
    ///
    /// Any target is stored, since it is following a link that is checked. Remember that programs
    /// outside the sandbox will follow it too. On Windows the target must be relative.
    pub fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        let (target, link) = (target.as_ref(), link.as_ref());
        self.perform_between(Operation::Symlink, Intent::Change, link, Some(target), |call| {
            path::parse(target)?;
            call.resolve(link, Last::Entry, Reach::Name, |place| {
                place.judge_arrival(FileType::Symlink)?;
                place.expect_new_name()?;
                place.rights().quotas.create(|| place.dir.symlink(target, &place.name))
            })
        })
    }

    /// Gives the file at `original` a second name, as [`std::fs::hard_link`] does. A symlink is
    /// linked itself. The handle must be free to read and change the file, since the new name could
    /// be used for both.
    pub fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        let (original, link) = (original.as_ref(), link.as_ref());
        // Alone, so that the entry that was judged is the one that is linked.
        self.perform_between(Operation::HardLink, Intent::Move, original, Some(link), |call| {
            let from = call.resolve(original, Last::Keep, Reach::Name, |place| {
                let file_type = place.examine(Access::Write)?.file_type;
                place.judge(Access::Read, file_type)?;
                Ok((file_type, place.to_owned()))
            });
            let ((file_type, from), to) = both(from, call.entry(link))?;
            to.judge_transfer(file_type)?;
            to.expect_new_name()?;
            if !Arc::ptr_eq(&from.mount, &to.mount) {
                return Err(OsError::CrossDevice.into());
            }
            to.rights().quotas.create(|| from.dir.hard_link(&from.name, &**to.dir, &to.name))
        })
    }

    fn change_entry(
        &self,
        operation: Operation,
        path: &Path,
        change: impl Fn(&View, &Place<'_>) -> Result<(), Cause>,
    ) -> Result<()> {
        self.perform(operation, Intent::Change, path, |call| {
            call.resolve(path, Last::Entry, Reach::Name, |place| change(call.view, place))
        })
    }
}

/// Goes through `create_dir_all` without making anything, to meet every refusal first. Gives the
/// directories that a quota has counted.
fn plan_dirs(view: &View, path: &Path) -> Result<Vec<(Vec<u8>, Reservation)>, Cause> {
    let mut planned = Vec::new();
    let mut seen = HashSet::new();
    let rehearsal = view.traverse(
        path,
        Missing::Imagine(&mut |site| {
            site.judge_arrival(FileType::Dir)?;
            let quotas = &site.rights().quotas;
            if quotas.counts(Meter::Entries) && seen.insert(site.location()) {
                planned.push((site.location(), quotas.reserve(Meter::Entries, 1)?));
            }
            Ok(())
        }),
    );
    match rehearsal {
        Err(cause) if cause.is_refusal() => Err(cause),
        // The real run meets any other error where std would.
        _ => Ok(planned),
    }
}
