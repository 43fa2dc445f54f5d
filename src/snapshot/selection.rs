//! A set of paths, kept as a tree of names so that its size does not depend on their depth.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::ErrorKind;
use crate::error::Cause;
use crate::tree::Name;
use crate::vfs::{TreeFailure, path};

/// How much of an entry is selected. The variants are ordered from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cover {
    /// The entry is not selected itself, but is an ancestor of selected entries.
    Ancestor,
    /// The entry is selected, and its contents are not unless they are added too.
    Entry,
    /// The entry is selected with all that is beneath it.
    Tree,
}

/// A position in a [`Selection`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place(pub(crate) usize);

impl Place {
    pub(crate) const ROOT: Self = Self(0);
}

#[derive(Clone, Debug)]
pub(crate) struct Selection(Vec<(Cover, BTreeMap<Name, Place>)>);

impl Selection {
    pub(crate) fn all() -> Self {
        Self(vec![(Cover::Tree, BTreeMap::new())])
    }

    pub(crate) fn empty() -> Self {
        Self(vec![(Cover::Ancestor, BTreeMap::new())])
    }

    pub(crate) fn cover(&self, place: Place) -> Cover {
        self.0[place.0].0
    }

    /// Returns the place of `name` in `dir`, or `None` if nothing at or beneath `name` is selected.
    pub(crate) fn child(&self, dir: Place, name: &[u8]) -> Option<Place> {
        match &self.0[dir.0] {
            (Cover::Tree, _) => Some(dir),
            (_, children) => children.get(name).copied(),
        }
    }

    /// Returns the place of `name` in `dir`, adding it with [`Cover::Ancestor`] if it is new.
    pub(crate) fn add(&mut self, dir: Place, name: &[u8]) -> Place {
        let next = Place(self.0.len());
        let place = *self.0[dir.0].1.entry(name.into()).or_insert(next);
        if place.0 == next.0 {
            self.0.push((Cover::Ancestor, BTreeMap::new()));
        }
        place
    }

    /// Selects `path`, which is relative to the root and has no `.` or `..` components.
    pub(crate) fn add_path(&mut self, path: &[u8], cover: Cover) {
        let place = path::names(path).fold(Place::ROOT, |dir, name| self.add(dir, name));
        self.widen(place, cover);
    }

    pub(crate) fn widen(&mut self, place: Place, cover: Cover) {
        self.0[place.0].0 = cover.max(self.cover(place));
    }

    /// Returns the cover and the children of each place. A place always comes after its parent.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn places(&self) -> &[(Cover, BTreeMap<Name, Place>)] {
        &self.0
    }
}

/// The paths that a caller named, each relative to the root and without `.` or `..`. An empty path
/// means the root.
pub(crate) struct NamedPaths(pub(crate) Vec<Vec<u8>>);

impl NamedPaths {
    pub(crate) fn is_everything(&self) -> bool {
        self.0.is_empty() || self.0.iter().any(Vec::is_empty)
    }

    pub(crate) fn selection(&self) -> Selection {
        let mut selection =
            if self.is_everything() { Selection::all() } else { Selection::empty() };
        self.0.iter().for_each(|path| selection.add_path(path, Cover::Tree));
        selection
    }

    /// Whether `dir`, or a path beneath it, was named.
    #[cfg(feature = "branch")]
    pub(crate) fn has_path_in(&self, dir: &[u8]) -> bool {
        self.0.iter().any(|named| path::is_within(named, dir))
    }

    /// Converts `paths`, which are relative to `root` or are absolute paths beneath it. Only the
    /// text is used and no symlink is followed, because the paths are also looked up in snapshots.
    pub(crate) fn new(root: &Path, paths: &[PathBuf]) -> Result<NamedPaths, TreeFailure> {
        let plain = |given: &PathBuf| {
            let bytes = path::parse(given)?;
            let within = match given.has_root() {
                true => path::strip_prefix(&bytes, &path::to_location(root)),
                false => Some(&*bytes),
            };
            let names = Vec::from_iter(path::names(within.ok_or(Cause::ESCAPE)?));
            match names.iter().position(|name| *name == b"..") {
                Some(0) => Err(Cause::ESCAPE),
                Some(_) => Err(Cause::new(ErrorKind::InvalidPath, "write the path without `..`")),
                None => Ok(names.join(&b'/')),
            }
        };
        let named = |given: &PathBuf| {
            plain(given).map_err(|cause| TreeFailure { path: given.clone(), cause })
        };
        paths.iter().map(named).collect::<Result<_, _>>().map(NamedPaths)
    }
}
