//! Writing a file whose contents the mount's [guard](crate::vfs::guard) must check first.

use std::path::PathBuf;

use super::{Intent, Pinned};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{Open, Replace};
use crate::vfs::guard::{self, GuardedChange};
use crate::vfs::resolve::{Components, Last, Writing};
use crate::vfs::{At, Context, Follow, path};
use crate::{FileType, Metadata};

impl Context<'_> {
    /// Pins the regular file at `at` for reading, if the rules allow writing it, and also returns
    /// its location. If `needs_mode` is set, the file's permission bits must allow writing too.
    pub(crate) fn pin_checked_file(
        &self,
        at: At<'_>,
        follow: Follow,
        needs_mode: bool,
    ) -> Result<(PathBuf, Pinned), Cause> {
        self.resolve(at, follow.last(), Components::One, |dentry| {
            let file = self.pin_entry(dentry, follow, Intent::Read, rustix::fs::OFlags::RDONLY)?;
            let writable = dentry.authorize(Writing, FileType::File)?;
            if !file.file_type().is_file() {
                return Err(Cause::UncheckedWrite);
            } else if needs_mode {
                writable
                    .apply(|dir, name| dir.open_file(name, Open { write: true, ..Open::READ }))?;
            }
            Ok((path::from_location(dentry.location()), file))
        })
    }

    /// Replaces the file at `at` with a new file that holds `contents`, if the mount's guard
    /// accepts those contents. The new file takes its mode and modification time from the metadata
    /// `like`.
    pub(crate) fn install_checked_file(
        &self,
        at: At<'_>,
        contents: &[u8],
        like: &Metadata,
    ) -> Result<(), Cause> {
        self.resolve(at, Last::Entry, Components::One, |dentry| {
            let target = dentry.authorize(Writing, FileType::File)?;
            guard::change(dentry, GuardedChange::Contents(contents), || match dentry.peek() {
                Ok(old) => {
                    let like = Metadata { gid: old.gid, ..like.clone() };
                    guard::install(&target, contents, &like, Replace::Yes)
                }
                // The command has removed or renamed the file that it opened.
                Err(_) => Err(OsError::NoEntry.into()),
            })
        })
    }
}
