//! The stack of directories from the start of a walk down to where it stands.
//!
//! `..` is a pop, never a lookup, so the way up is always the way that was taken down. To go to any
//! depth on few descriptors, the stack closes most ancestors and reopens them by name from a higher
//! one when it returns. It keeps the first 32, the nearest 16, the nearest 16 at multiples of 16,
//! and so on: a stack of depth n holds O(log n) handles, and climbing it reopens O(n log n).

use std::sync::Arc;

use super::{Dentry, Dir, DirPath, Ending, Mount, MountTable, RealPath};
use crate::error::{Cause, OsError};
use crate::vfs::backend::DirRef;
use crate::vfs::path;
use crate::vfs::policy::MatchState;

const ALWAYS_OPEN: usize = 32;

#[derive(Debug)]
pub(super) struct DirStack<T> {
    /// Never empty.
    levels: Vec<(Level, T)>,
    /// Of the last level.
    location: Vec<u8>,
}

/// One directory of the stack.
#[derive(Debug)]
pub(super) struct Level {
    /// `None` if it was closed, or does not exist.
    dir: Option<DirRef>,
    mount: Arc<Mount>,
    state: MatchState,
    moves: u64,
    /// The length of its location, once it is on a stack.
    end: usize,
}

impl Level {
    /// The directory at `path`, whose own pattern state is `state`.
    #[inline]
    pub(super) fn new(path: &RealPath<'_>, dir: Option<DirRef>, state: MatchState) -> Self {
        Self { dir, mount: Arc::clone(path.mount()), state, moves: path.parent.moves, end: 0 }
    }
}

impl<T> DirStack<T> {
    /// Starts in the directory at `path`.
    pub(super) fn new(path: &RealPath<'_>, level: Level, extra: T) -> Self {
        let mut location = Vec::with_capacity(256);
        location.extend_from_slice(path.parent.location);
        let mut stack = Self { levels: Vec::with_capacity(6), location };
        stack.push(path.name, level, extra);
        stack
    }

    /// How many directories lie above the last.
    pub(super) fn depth(&self) -> usize {
        self.levels.len() - 1
    }

    /// Of the last level.
    pub(super) fn location(&self) -> &[u8] {
        &self.location
    }

    /// After a directory has been moved, finds which levels are still in place, in one pass. Otherwise
    /// each call under a closure would check its whole path again.
    pub(super) fn revalidate(&mut self) {
        let last = &self.levels[self.depth()].0;
        if !last.mount.restrictions.has_closures() || last.moves == last.mount.rename_lock().moves()
        {
            return;
        }
        let counts: Vec<_> =
            self.levels.iter().map(|(level, _)| level.mount.rename_lock().moves()).collect();
        let mut above: Option<(DirRef, Arc<Mount>, usize)> = None;
        for ((level, _), moves) in self.levels.iter_mut().zip(counts) {
            let there = match &above {
                Some((dir, mount, end)) if Arc::ptr_eq(mount, &level.mount) => {
                    dir.open_dir(&self.location[end + 1..level.end])
                }
                _ => level.mount.open_dir(&self.location[level.mount.location.len()..level.end]),
            };
            let is_same = |there: &DirRef| {
                level
                    .dir
                    .as_ref()
                    .is_none_or(|dir| matches!((dir.id(), there.id()), (Ok(a), Ok(b)) if a == b))
            };
            let Some(there) = there.ok().filter(is_same) else { return };
            level.moves = moves;
            above = Some((there, level.mount.clone(), level.end));
        }
    }

    /// The path from the first level to the last.
    pub(super) fn path(&self) -> &[u8] {
        path::skip_slashes(&self.location[self.levels[0].0.end..])
    }

    pub(super) fn extra(&mut self) -> &mut T {
        let depth = self.depth();
        &mut self.levels[depth].1
    }

    /// Goes down into `name`. Gives the extra of the ancestor that this closes.
    pub(super) fn push(&mut self, name: &[u8], level: Level, extra: T) -> Option<&mut T> {
        if name != b"." {
            self.location.push(b'/');
            self.location.extend_from_slice(name);
        }
        self.levels.push((Level { end: self.location.len(), ..level }, extra));
        self.close_behind(self.depth())
    }

    /// Goes up, and gives the name that was left. `None` at the first level.
    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        let end = self.levels[self.depth().checked_sub(1)?].0.end;
        self.levels.pop();
        let name = self.location[end + 1..].to_vec();
        self.location.truncate(end);
        Some(name)
    }

    /// Closes the one ancestor that falls out of its window when the stack reaches `depth`.
    fn close_behind(&mut self, depth: usize) -> Option<&mut T> {
        let window = 16usize.checked_pow(depth.trailing_zeros() / 4 + 1)?;
        let index = depth.checked_sub(window).filter(|&index| index >= ALWAYS_OPEN)?;
        let (level, extra) = &mut self.levels[index];
        level.dir = None;
        Some(extra)
    }

    /// Makes sure that the last directory is open.
    #[inline]
    pub(super) fn reopen(&mut self) -> Result<(), Cause> {
        let nearest = self.levels.iter().rposition(|(level, _)| level.dir.is_some()).unwrap_or(0);
        for depth in nearest + 1..self.levels.len() {
            let (parent, level) = (&self.levels[depth - 1].0, &self.levels[depth].0);
            let dir = if Arc::ptr_eq(&parent.mount, &level.mount) {
                let name = &self.location[parent.end + 1..level.end];
                parent.dir.as_ref().ok_or(OsError::NoEntry)?.open_dir(name)?
            } else {
                level.mount.dir.clone()
            };
            self.levels[depth].0.dir = Some(dir);
            self.close_behind(depth);
        }
        Ok(())
    }

    /// `name` in the last directory, whether or not that is open.
    #[inline]
    pub(super) fn real_path<'a>(&'a self, name: &'a [u8]) -> RealPath<'a> {
        let Level { mount, state, moves, .. } = &self.levels[self.depth()].0;
        RealPath { parent: DirPath { mount, location: &self.location, state, moves: *moves }, name }
    }

    /// The last directory, which [`Self::reopen`] has opened.
    #[inline]
    pub(super) fn dir(&self) -> Result<Dir<'_>, Cause> {
        let handle = self.levels[self.depth()].0.dir.as_ref().ok_or(OsError::NoEntry)?;
        Ok(Dir { handle, path: self.real_path(b".").parent })
    }

    /// `name` in the last directory, which is opened again if need be.
    #[inline]
    pub(super) fn dentry<'a>(
        &'a mut self,
        mounts: &'a MountTable,
        name: &'a [u8],
        ending: Ending,
    ) -> Result<Dentry<'a>, Cause> {
        self.reopen()?;
        Ok(Dentry::new(mounts, self.dir()?, name, ending))
    }
}
