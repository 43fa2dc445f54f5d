//! Finds the files that an overlay branch changed and the user has since deleted from the base.
//!
//! Such a file looks as if the branch had added it, so applying the branch would undo the user's
//! deletion without reporting a conflict. If the branch changed the file in place, overlayfs copied
//! it up and set the `user.overlay.origin` attribute. If the branch replaced the file, there is no
//! such attribute, so each replacement is recorded in a log.
//!
//! The log is a series of entries: a tag byte, a path, and a NUL. It is emptied at each mount.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::audit::{Outcome, Record, Sink};
use crate::vfs::path;
use crate::{OpenOptions, Operation, Sandbox};

const LOG: &str = "replacements";
/// The branch removed or replaced the file at this path while the base had one there.
const REPLACED: u8 = b'R';
/// The branch moved or linked an entry to this path, so a `user.overlay.origin` attribute there
/// refers to a file that the base had at another path.
const ARRIVED: u8 = b'A';

/// An audit sink that appends the branch's replacements to the log.
pub(super) struct ReplacementLog {
    base: Sandbox,
    file: crate::File,
}

impl ReplacementLog {
    /// `own` is the branch's directory.
    pub(super) fn open(base: &Sandbox, own: &Sandbox) -> crate::Result<Self> {
        let file = own.open_with(LOG, OpenOptions::new().append(true).create(true))?;
        Ok(Self { base: base.no_symlinks(), file })
    }

    pub(super) fn clear(own: &Sandbox) -> crate::Result<()> {
        own.write(LOG, "")
    }
}

impl Sink for ReplacementLog {
    fn record(&self, record: &Record) -> io::Result<()> {
        use Operation::*;
        let (arrival, first) = (record.destination_location(), record.location());
        let removed_tree = match (record.outcome(), record.operation()) {
            (Outcome::Done, RemoveDirAll) => first.and_then(|top| self.base.walk(top).ok()),
            (
                Outcome::Done,
                CreateAtomic | HardLink | RemoveFile | Rename | RenameNoreplace | WriteAtomic,
            ) => None,
            _ => return Ok(()),
        };
        let in_tree = removed_tree.into_iter().flatten().flatten();
        let in_tree = Vec::from_iter(in_tree.map(|entry| entry.path().to_owned()));
        let is_in_base = |at: &&Path| self.base.symlink_metadata(at).is_ok_and(|it| !it.is_dir());
        let replaced = first
            .into_iter()
            .chain(arrival)
            .chain(in_tree.iter().map(PathBuf::as_path))
            .filter(is_in_base)
            .map(|at| (REPLACED, at));
        for (tag, at) in replaced.chain(arrival.map(|at| (ARRIVED, at))) {
            let Ok(within) = at.strip_prefix(self.base.root()) else { continue };
            // A full disk must not keep the branch from removing files.
            let _ = (&self.file).write_all(&[&[tag][..], &path::to_bytes(within), b"\0"].concat());
        }
        Ok(())
    }
}

/// The paths in the log, by tag.
#[derive(Default)]
pub(super) struct Replacements {
    replaced: HashSet<PathBuf>,
    arrived: HashSet<PathBuf>,
}

impl Replacements {
    pub(super) fn read(own: &Sandbox) -> Self {
        let mut all = Self::default();
        for entry in own.read(LOG).unwrap_or_default().split(|&byte| byte == 0) {
            match entry.split_first() {
                Some((&REPLACED, at)) => all.replaced.insert(path::to_os(at).into_owned()),
                Some((&ARRIVED, at)) => all.arrived.insert(path::to_os(at).into_owned()),
                _ => false,
            };
        }
        all
    }

    /// Returns the files at and beneath `top` in the `upper` layer that took the place of a file of
    /// the base.
    pub(super) fn beneath(&self, upper: &Sandbox, top: &Path) -> Vec<PathBuf> {
        let is_marked = |at: &Path| {
            !at.ancestors().any(|it| self.arrived.contains(it))
                && upper.get_xattr(at, "user.overlay.origin").is_ok_and(|mark| mark.is_some())
        };
        let (mut found, mut pending) = (Vec::new(), vec![top.to_owned()]);
        while let Some(at) = pending.pop() {
            match upper.read_dir(&at) {
                Ok(entries) => pending.extend(entries.flatten().map(|it| at.join(it.file_name()))),
                Err(_) if self.replaced.contains(&at) || is_marked(&at) => found.push(at),
                Err(_) => {}
            }
        }
        found
    }
}
