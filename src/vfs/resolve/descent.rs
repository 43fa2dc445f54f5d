//! Walks a whole tree through directory handles, without recursion, without following symlinks, and
//! with few open descriptors.
//!
//! The walk yields every entry, including denied ones, and so is private to `vfs`. Listings,
//! recursive removal and the checks before a rename each decide what to do about denied entries.

use std::{fmt, io};

use super::stack::{DirStack, StackLevel};
use super::{Dentry, Dir, Ending, MountTable, RealPath};
use crate::FileType;
use crate::error::{Cause, OsError};
use crate::vfs::backend::{Entries, ListedEntry};
use crate::vfs::path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ListingOrder {
    /// Entries come in the order that the backend returns them, a batch at a time.
    Any,
    /// Entries are sorted by the bytes of their names, which requires reading each directory whole.
    ByName,
}

#[derive(Debug)]
pub(in crate::vfs) enum Visit {
    /// An entry of the current directory.
    Entry(ListedEntry),
    /// The walk has finished the subdirectory with this name, and is back in its parent.
    Left(Vec<u8>),
}

/// The entries of one directory that have not been yielded yet.
struct Remaining {
    entries: Entries,
    /// Whether the entries have all been read into memory, so that `entries` holds no descriptor.
    is_buffered: bool,
}

impl fmt::Debug for Remaining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remaining").finish_non_exhaustive()
    }
}

impl Remaining {
    fn open(mounts: &MountTable, dentry: &Dentry<'_>) -> Result<(StackLevel, Self), Cause> {
        let (dir, mut entries) = dentry.with_path_locked(|| dentry.dir.list(dentry.name()))??;
        if dentry.holds_mount(mounts) {
            let names = mounts.names_in(&dentry.location());
            let mounted = names.clone().into_iter();
            let is_shown = move |entry: &io::Result<ListedEntry>| {
                !entry.as_ref().is_ok_and(|entry| names.contains(&entry.name))
            };
            let mounted =
                mounted.map(|name| Ok(ListedEntry { name, file_type: FileType::Dir, ino: 0 }));
            entries = Box::new(entries.filter(is_shown).chain(mounted));
        }
        let level = StackLevel::new(dentry, Some(dir), dentry.state_as(FileType::Dir));
        Ok((level, Self { entries, is_buffered: false }))
    }

    fn buffer(&mut self, order: ListingOrder) {
        let mut rest: Vec<_> = self.entries.by_ref().collect();
        if order == ListingOrder::ByName {
            fn name(entry: &io::Result<ListedEntry>) -> Option<&[u8]> {
                entry.as_ref().ok().map(|entry| &*entry.name)
            }
            rest.sort_unstable_by(|a, b| name(a).cmp(&name(b)));
        }
        *self = Self { entries: Box::new(rest.into_iter()), is_buffered: true };
    }
}

#[derive(Debug)]
pub(in crate::vfs) struct Descent {
    stack: DirStack<Remaining>,
    order: ListingOrder,
}

impl Descent {
    /// Starts a walk in the directory at `dentry`.
    pub(in crate::vfs) fn new(mounts: &MountTable, dentry: &Dentry<'_>) -> Result<Self, Cause> {
        let (level, remaining) = Remaining::open(mounts, dentry)?;
        Ok(Self { stack: DirStack::new(dentry, level, remaining), order: ListingOrder::Any })
    }

    /// Sets the order for the rest of the current directory, and for every directory entered later.
    pub(in crate::vfs) fn set_order(&mut self, order: ListingOrder) {
        self.order = order;
        if order == ListingOrder::ByName {
            self.stack.extra().buffer(order);
        }
    }

    /// Returns the next step of the walk, or `None` once the starting directory has no more
    /// entries.
    #[inline]
    pub(in crate::vfs) fn next(&mut self) -> Option<io::Result<Visit>> {
        match self.next_here() {
            Some(entry) => Some(entry.map(Visit::Entry)),
            None => self.stack.pop().map(|name| Ok(Visit::Left(name))),
        }
    }

    /// Returns the next entry of the current directory. At the end, returns `None` and stays in
    /// that directory.
    #[inline]
    pub(in crate::vfs) fn next_here(&mut self) -> Option<io::Result<ListedEntry>> {
        self.stack.extra().entries.next()
    }

    /// Makes the subdirectory `name` the current directory.
    pub(in crate::vfs) fn enter(&mut self, mounts: &MountTable, name: &[u8]) -> Result<(), Cause> {
        let (level, remaining) = Remaining::open(mounts, &self.dentry(mounts, name)?)?;
        match self.stack.push(name, level, remaining) {
            Some(closed) if !closed.is_buffered => closed.buffer(ListingOrder::Any),
            _ => {}
        }
        self.set_order(self.order);
        Ok(())
    }

    /// Skips the remaining entries of the current directory.
    pub(in crate::vfs) fn skip_rest(&mut self) {
        *self.stack.extra() =
            Remaining { entries: Box::new(std::iter::empty()), is_buffered: true };
    }

    /// Returns how many levels the current directory is below the starting directory.
    pub(in crate::vfs) fn depth(&self) -> usize {
        self.stack.depth()
    }

    /// Returns the path from the starting directory to the current directory.
    pub(in crate::vfs) fn path(&self) -> &[u8] {
        self.stack.path()
    }

    /// Returns the real path of `name` in the current directory. If the sandbox has a mount there,
    /// returns the path of that mount's root.
    #[inline]
    pub(in crate::vfs) fn real_path<'a>(
        &'a self,
        mounts: &'a MountTable,
        name: &'a [u8],
    ) -> RealPath<'a> {
        let path = self.stack.real_path(name);
        mounts.covering(path.parent.location, name).map_or(path, |mount| *Dentry::root_of(mount))
    }

    /// Returns the current directory, reopening it if necessary.
    pub(in crate::vfs) fn dir(&mut self) -> Result<Dir<'_>, Cause> {
        self.stack.reopen()?;
        self.stack.dir()
    }

    /// Returns the entry `name` in the current directory.
    pub(in crate::vfs) fn dentry<'a>(
        &'a mut self,
        mounts: &'a MountTable,
        name: &'a [u8],
    ) -> Result<Dentry<'a>, Cause> {
        if !path::is_name(name) {
            return Err(OsError::Invalid.into());
        }
        self.stack.revalidate();
        self.stack.dentry(mounts, name, Ending::Name)
    }
}
