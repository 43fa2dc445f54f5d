//! Goes through a whole tree by handles: no recursion, no link followed, few descriptors.
//!
//! It shows every entry, denied ones too. Walks, deletes and the checks before a rename each decide
//! what to do about those.

use std::fmt;
use std::io;
use std::sync::Arc;

use super::trail::Trail;
use super::{Ending, Place, Site, View};
use crate::FileType;
use crate::error::Cause;
use crate::vfs::backend::{DirRef, Entries, Entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// As the backend gives them, a batch at a time.
    Any,
    /// By the bytes of their names, which takes reading each directory whole.
    ByName,
}

#[derive(Debug)]
pub(crate) enum Visit {
    /// An entry of the current directory.
    Entry(Entry),
    /// The directory of this name, in the current one, has no more entries.
    Left(Vec<u8>),
}

/// The entries of one directory that are still to come.
struct Listing {
    entries: Entries,
    /// They are in memory, and hold no descriptor.
    buffered: bool,
}

impl fmt::Debug for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listing").finish_non_exhaustive()
    }
}

impl Listing {
    fn open(view: &View, place: &Place<'_>) -> io::Result<(DirRef, Self)> {
        let (dir, mut entries) = place.dir.list(&place.name)?;
        if !view.others.is_empty() {
            let location = place.location();
            let names: Vec<_> = view.mounts_in(&location).map(|(name, _)| name.to_vec()).collect();
            let mounts = names.clone().into_iter();
            let shown = move |entry: &io::Result<Entry>| {
                !entry.as_ref().is_ok_and(|entry| names.contains(&entry.name))
            };
            let mounts = mounts.map(|name| Ok(Entry { name, file_type: FileType::Dir }));
            entries = Box::new(entries.filter(shown).chain(mounts));
        }
        Ok((dir, Self { entries, buffered: false }))
    }

    fn buffer(&mut self, order: Order) {
        let mut rest: Vec<_> = self.entries.by_ref().collect();
        if order == Order::ByName {
            fn name(entry: &io::Result<Entry>) -> Option<&[u8]> {
                entry.as_ref().ok().map(|entry| &*entry.name)
            }
            rest.sort_unstable_by(|a, b| name(a).cmp(&name(b)));
        }
        *self = Self { entries: Box::new(rest.into_iter()), buffered: true };
    }
}

#[derive(Debug)]
pub(crate) struct Descent {
    trail: Trail<Listing>,
    order: Order,
}

impl Descent {
    /// Starts in the directory at `place`.
    pub(crate) fn new(view: &View, place: &Place<'_>) -> Result<Self, Cause> {
        let (dir, listing) = Listing::open(view, place)?;
        let trail = Trail::new(place, dir, place.standing_as(FileType::Dir), listing);
        Ok(Self { trail, order: Order::Any })
    }

    /// Orders what is left of the current directory, and every directory entered from now on.
    pub(crate) fn set_order(&mut self, order: Order) {
        self.order = order;
        if order == Order::ByName {
            self.trail.extra().buffer(order);
        }
    }

    /// `None` once the first directory has no more entries.
    #[inline]
    pub(crate) fn next(&mut self) -> Option<io::Result<Visit>> {
        match self.trail.extra().entries.next() {
            Some(entry) => Some(entry.map(Visit::Entry)),
            None => self.trail.pop().map(|name| Ok(Visit::Left(name))),
        }
    }

    /// Makes the subdirectory `name` the current directory.
    pub(crate) fn enter(&mut self, view: &View, name: &[u8]) -> io::Result<()> {
        let place = self.place(view, name)?;
        let (dir, listing) = Listing::open(view, &place)?;
        let (mount, standing) = (Arc::clone(&place.mount), place.standing_as(FileType::Dir));
        match self.trail.push(name, Some(dir), mount, standing, listing) {
            Some(closed) if !closed.buffered => closed.buffer(Order::Any),
            _ => {}
        }
        self.set_order(self.order);
        Ok(())
    }

    /// Drops the entries of the current directory that have not come yet.
    pub(crate) fn skip_rest(&mut self) {
        *self.trail.extra() = Listing { entries: Box::new(std::iter::empty()), buffered: true };
    }

    /// Takes the entries of the current directory that have not come yet, and stays in it.
    pub(crate) fn take_rest(&mut self) -> io::Result<Vec<Entry>> {
        let rest = self.trail.extra().entries.by_ref().collect();
        self.skip_rest();
        rest
    }

    /// How many directories have been entered and not left.
    pub(crate) fn depth(&self) -> usize {
        self.trail.depth()
    }

    /// The path from the first directory to the current one.
    pub(crate) fn path(&self) -> &[u8] {
        self.trail.path()
    }

    /// The site of `name` in the current directory, or of the mount that covers it.
    #[inline]
    pub(crate) fn site<'a>(&'a self, view: &'a View, name: &'a [u8]) -> Site<'a> {
        let site = self.trail.site(name);
        site.covered_by(view).map_or(site, |mount| Site::in_mount(mount, b"."))
    }

    /// `name` in the current directory, or `.` for that directory.
    pub(crate) fn place<'a>(&'a mut self, view: &'a View, name: &'a [u8]) -> io::Result<Place<'a>> {
        self.trail.reopen()?;
        self.trail.place(view, name, Ending::Name)
    }
}
