//! The stack of directories from the start of a walk down to its current directory.
//!
//! `..` pops the stack and is never looked up, so a walk always goes back up the way it came down.
//! To reach any depth with few descriptors, the stack closes most ancestors, and reopens them by
//! name from a higher ancestor when the walk returns. It keeps open the first 32 levels, the
//! nearest 16, the nearest 16 whose depth is a multiple of 16, and so on. A stack of depth n
//! therefore holds O(log n) handles, and climbing back up it takes O(n log n) opens.

use std::sync::Arc;

use super::{Dentry, Dir, DirPath, Ending, Mount, MountTable, RealPath};
use crate::error::{Cause, OsError};
use crate::vfs::backend::DirRef;
use crate::vfs::path;
use crate::vfs::policy::MatchState;

const ALWAYS_OPEN: usize = 32;

#[derive(Debug)]
pub(super) struct DirStack<T> {
    /// The directories, outermost first, each with the caller's extra data. This is never empty.
    levels: Vec<(StackLevel, T)>,
    /// The location of the last level.
    location: Vec<u8>,
}

/// One directory of the stack.
#[derive(Debug)]
pub(super) struct StackLevel {
    /// The directory's handle, or `None` if it has been closed or the directory does not exist.
    dir: Option<DirRef>,
    mount: Arc<Mount>,
    state: MatchState,
    moves: u64,
    /// The length of this directory's location, which is a prefix of `DirStack::location`. It is
    /// set by `push`.
    end: usize,
}

impl StackLevel {
    /// Creates the level for the directory at `path`, whose pattern state is `state`.
    #[inline]
    pub(super) fn new(path: &RealPath<'_>, dir: Option<DirRef>, state: MatchState) -> Self {
        Self { dir, mount: Arc::clone(path.mount()), state, moves: path.parent.moves, end: 0 }
    }
}

impl<T> DirStack<T> {
    /// Creates a stack whose only level is the directory at `path`.
    pub(super) fn new(path: &RealPath<'_>, level: StackLevel, extra: T) -> Self {
        let mut location = Vec::with_capacity(256);
        location.extend_from_slice(path.parent.location);
        let mut stack = Self { levels: Vec::with_capacity(6), location };
        stack.push(path.name, level, extra);
        stack
    }

    /// Returns the number of levels above the last level.
    pub(super) fn depth(&self) -> usize {
        self.levels.len() - 1
    }

    /// Returns the location of the last level.
    pub(super) fn location(&self) -> &[u8] {
        &self.location
    }

    /// If any directory has been moved, checks in one pass which levels are still at their paths,
    /// and updates the `moves` count of those levels. On a mount with `Policy::rule` closures, each
    /// operation in a level with an old count would otherwise look up the level's whole path again.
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

    /// Returns the path from the first level to the last level.
    pub(super) fn path(&self) -> &[u8] {
        path::skip_slashes(&self.location[self.levels[0].0.end..])
    }

    pub(super) fn extra(&mut self) -> &mut T {
        let depth = self.depth();
        &mut self.levels[depth].1
    }

    /// Pushes the subdirectory `name`. If that closes an ancestor's handle, returns the ancestor's
    /// extra data.
    pub(super) fn push(&mut self, name: &[u8], level: StackLevel, extra: T) -> Option<&mut T> {
        if name != b"." {
            self.location.push(b'/');
            self.location.extend_from_slice(name);
        }
        self.levels.push((StackLevel { end: self.location.len(), ..level }, extra));
        self.close_behind(self.depth())
    }

    /// Pops the last level and returns its name. Returns `None` at the first level.
    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        let end = self.levels[self.depth().checked_sub(1)?].0.end;
        self.levels.pop();
        let name = self.location[end + 1..].to_vec();
        self.location.truncate(end);
        Some(name)
    }

    /// Closes the ancestor, if any, that no longer needs to stay open once the stack reaches
    /// `depth`, and returns its extra data. The module's documentation says which levels stay open.
    fn close_behind(&mut self, depth: usize) -> Option<&mut T> {
        let window = 16usize.checked_pow(depth.trailing_zeros() / 4 + 1)?;
        let index = depth.checked_sub(window).filter(|&index| index >= ALWAYS_OPEN)?;
        let (level, extra) = &mut self.levels[index];
        level.dir = None;
        Some(extra)
    }

    /// Reopens the last directory if it has been closed.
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

    /// Returns the real path of `name` in the last directory, which need not be open.
    #[inline]
    pub(super) fn real_path<'a>(&'a self, name: &'a [u8]) -> RealPath<'a> {
        let StackLevel { mount, state, moves, .. } = &self.levels[self.depth()].0;
        RealPath { parent: DirPath { mount, location: &self.location, state, moves: *moves }, name }
    }

    /// Returns the last directory. Call [`Self::reopen`] first.
    #[inline]
    pub(super) fn dir(&self) -> Result<Dir<'_>, Cause> {
        let handle = self.levels[self.depth()].0.dir.as_ref().ok_or(OsError::NoEntry)?;
        Ok(Dir { handle, path: self.real_path(b".").parent })
    }

    /// Returns the entry `name` in the last directory, reopening that directory if necessary.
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
