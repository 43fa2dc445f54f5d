//! The stack of directories from a top down to where a walk stands.
//!
//! `..` is a pop, never a lookup, so the way up is always the way that was taken down. To go to any
//! depth on few descriptors, the trail closes most ancestors and reopens them by name from a higher
//! one when it returns. It keeps the first 32, the nearest 16, the nearest 16 at multiples of 16,
//! and so on: a trail of depth n holds O(log n) handles, and climbing it reopens O(n log n).

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use super::{Ending, Mount, Place, Site, View};
use crate::error::OsError;
use crate::vfs::backend::DirRef;
use crate::vfs::policy::Standing;

const ALWAYS_OPEN: usize = 32;

#[derive(Debug)]
pub(super) struct Trail<T> {
    /// Never empty.
    levels: Vec<Level<T>>,
    /// Of the last level.
    location: Vec<u8>,
}

#[derive(Debug)]
struct Level<T> {
    /// `None` if it was closed, or does not exist.
    dir: Option<DirRef>,
    /// The length of its location.
    end: usize,
    mount: Arc<Mount>,
    standing: Standing,
    extra: T,
}

impl<T> Trail<T> {
    /// Starts in the directory at `site`, which is open as `dir`.
    pub(super) fn new(site: &Site<'_>, dir: DirRef, standing: Standing, extra: T) -> Self {
        let mut location = Vec::with_capacity(256);
        location.extend_from_slice(&site.parent);
        let mut trail = Self { levels: Vec::with_capacity(6), location };
        trail.push(&site.name, Some(dir), Arc::clone(&site.mount), standing, extra);
        trail
    }

    /// How many directories lie above the last.
    pub(super) fn depth(&self) -> usize {
        self.levels.len() - 1
    }

    /// The path from the first level to the last.
    pub(super) fn path(&self) -> &[u8] {
        crate::vfs::path::skip_slashes(&self.location[self.levels[0].end..])
    }

    pub(super) fn extra(&mut self) -> &mut T {
        let depth = self.depth();
        &mut self.levels[depth].extra
    }

    /// Goes down into `name`. Gives the extra of the ancestor that this closes.
    pub(super) fn push(
        &mut self,
        name: &[u8],
        dir: Option<DirRef>,
        mount: Arc<Mount>,
        standing: Standing,
        extra: T,
    ) -> Option<&mut T> {
        if name != b"." {
            self.location.push(b'/');
            self.location.extend_from_slice(name);
        }
        self.levels.push(Level { dir, end: self.location.len(), mount, standing, extra });
        self.close_behind(self.depth())
    }

    /// Goes up, and gives the name that was left. `None` at the first level.
    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        let end = self.levels[self.depth().checked_sub(1)?].end;
        self.levels.pop();
        let name = self.location[end + 1..].to_vec();
        self.location.truncate(end);
        Some(name)
    }

    /// Closes the one ancestor that falls out of its window when the trail reaches `depth`.
    fn close_behind(&mut self, depth: usize) -> Option<&mut T> {
        let window = 16usize.checked_pow(depth.trailing_zeros() / 4 + 1)?;
        let level = &mut self.levels[depth.checked_sub(window).filter(|&n| n >= ALWAYS_OPEN)?];
        level.dir = None;
        Some(&mut level.extra)
    }

    /// Makes sure that the last directory is open.
    #[inline]
    pub(super) fn reopen(&mut self) -> io::Result<()> {
        let nearest = self.levels.iter().rposition(|level| level.dir.is_some()).unwrap_or(0);
        for depth in nearest + 1..self.levels.len() {
            let (parent, level) = (&self.levels[depth - 1], &self.levels[depth]);
            let dir = if Arc::ptr_eq(&parent.mount, &level.mount) {
                let name = &self.location[parent.end + 1..level.end];
                parent.dir.as_ref().ok_or(OsError::NoEntry)?.open_dir(name)?
            } else {
                level.mount.dir.clone()
            };
            self.levels[depth].dir = Some(dir);
            self.close_behind(depth);
        }
        Ok(())
    }

    /// `name` in the last directory, whether or not that is open.
    #[inline]
    pub(super) fn site<'a>(&'a self, name: &'a [u8]) -> Site<'a> {
        let level = &self.levels[self.depth()];
        Site {
            mount: Cow::Borrowed(&level.mount),
            parent: Cow::Borrowed(&self.location),
            standing: Cow::Borrowed(&level.standing),
            name: Cow::Borrowed(name),
        }
    }

    /// `name` in the last directory, which [`Self::reopen`] has opened.
    #[inline]
    pub(super) fn place<'a>(
        &'a self,
        view: &'a View,
        name: &'a [u8],
        ending: Ending,
    ) -> io::Result<Place<'a>> {
        let Some(dir) = &self.levels[self.depth()].dir else { return Err(OsError::NoEntry.into()) };
        Ok(Place::new(view, dir, self.site(name), ending))
    }
}
