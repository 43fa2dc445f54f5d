//! Finds where a path really leads. Every operation comes through [`MountTable::resolve`].
//!
//! The resolver never returns a checked path for later use. It passes the operation an open
//! directory and a name in it, and the backend never follows a symlink at that name. If the name
//! turns out to be a symlink, the operation returns [`Cause::ResolveAgain`], and the resolver reads
//! the link and continues. So swapping an entry for a symlink cannot bypass a check at any moment.
//!
//! A *location* is an absolute path in the sandbox's tree, as bytes, with no symlink, `.`, `..` or
//! trailing slash in it. A *top*, or top-level mount, is a mount at which absolute paths can start.
//! A *plain* path is relative and has no empty, `.` or `..` component.

mod authorized;
#[cfg(all(feature = "exec", target_os = "linux"))]
mod deep_state;
mod dentry;
mod descent;
mod dir;
mod limits;
mod link_index;
mod mounts;
mod real_path;
mod stack;
mod walker;

use std::path::Path;

pub(super) use self::authorized::{
    Authorized, Inspecting, OwnedAuthorized, Reading, Removing, Writing,
};
pub(super) use self::dentry::Ending;
pub(crate) use self::dentry::{Bookmark, Dentry, OwnedDentry};
pub(crate) use self::descent::ListingOrder;
pub(super) use self::descent::{Descent, Visit};
use self::dir::DirPath;
pub(crate) use self::dir::{Dir, WeakDir};
pub(crate) use self::limits::WalkLimits;
#[cfg(target_os = "linux")]
pub(super) use self::limits::sticky;
pub(super) use self::link_index::{KnownNames, LinkIndex};
pub(crate) use self::mounts::Mount;
pub(super) use self::mounts::{MountRole, MountTable, OpenedRoot};
pub(super) use self::real_path::OwnedRealPath;
pub(crate) use self::real_path::RealPath;
pub(super) use self::walker::Missing;
use self::walker::Walker;
#[cfg(all(feature = "exec", target_os = "linux"))]
pub(crate) use self::{dir::OwnedDir, mounts::PROCFS};
use super::path;
use crate::error::{Cause, ErrorKind, OsError};
use crate::{Access, FileType};

/// What to do if the last component of a path is a symlink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Last {
    /// Follow the symlink, as `stat` does.
    Follow,
    /// Follow the symlink only if the path has a trailing slash, as `lstat` does.
    Keep,
    /// Follow the symlink unless the path has a trailing slash, as `open` with `O_CREAT` does.
    Create,
    /// Never follow the symlink, as `mkdir`, `unlink` and `rename` do.
    Entry,
}

impl Last {
    fn follows(self, ending: Ending) -> bool {
        match ending {
            Ending::Name => matches!(self, Self::Follow | Self::Create),
            Ending::Slash => matches!(self, Self::Follow | Self::Keep),
            _ => false,
        }
    }
}

/// How many path components an operation can take as a [`Dentry`]'s name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Components {
    /// The name may be a plain path of several components. The operation must use only backend
    /// calls that accept a path.
    Many,
    One,
}

impl MountTable {
    /// Calls `act` on the entry that `path` leads to from `start`.
    ///
    /// If `act` returns a refusal or [`Cause::ResolveAgain`], it may be called again, for example
    /// on the target of a symlink.
    ///
    /// The whole fast path is inlined, because the CPU mispredicts every function return that
    /// follows a system call.
    #[inline(always)]
    pub(super) fn resolve<T>(
        &self,
        start: Dir<'_>,
        path: &Path,
        last: Last,
        components: Components,
        mut act: impl FnMut(&Dentry<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let text = path::parse(path)?;
        let (start, rest) = self.start(start, &text)?;
        if let Some(plain) = self.for_fast_path(start, rest) {
            let result = if components == Components::Many && !start.restrictions().has_closures() {
                act(&Dentry::ignoring_mounts(start, plain))
            } else {
                act_in_parent(start, plain, last, &mut act)
            };
            match result {
                // The fast path checked the path as written, which may contain a symlink. So a
                // refusal is not final: fall back to the walk, which finds the real location.
                Err(cause) if matches!(cause, Cause::ResolveAgain) || cause.is_refusal() => {}
                result => return result,
            }
        }
        self.walk(start, rest, last, &mut act)
    }

    /// Returns `path` in plain form if it can take the fast path, on which a single backend call
    /// both looks it up and verifies that it contains no symlink.
    #[inline(always)]
    fn for_fast_path<'p>(&self, start: Dir<'_>, path: &'p [u8]) -> Option<&'p [u8]> {
        path::plain(path).filter(|plain| {
            start.handle.takes_paths()
                && !self.limits.no_xdev
                && !self.has_mount_under(start.path.location, path::split_first(plain).0)
        })
    }

    fn walk<T>(
        &self,
        start: Dir<'_>,
        path: &[u8],
        last: Last,
        act: &mut dyn FnMut(&Dentry<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        Walker::new(self, start, path).resolve(last, &mut |dentry| {
            // A path such as `link/` refers to the symlink's target, even in calls such as `rmdir`
            // that do not follow the symlink. So fail with `PathEscapesSandbox` if that target is
            // outside the sandbox.
            if dentry.ending == Ending::Slash && !last.follows(dentry.ending) {
                let mut stat = |dentry: &Dentry<'_>| dentry.stat_target(Access::Inspect);
                match Walker::new(self, start, path).resolve(Last::Follow, &mut stat) {
                    Err(cause) if cause.kind() == ErrorKind::PathEscapesSandbox => {
                        return Err(cause);
                    }
                    _ => {}
                }
            }
            act(dentry)
        })
    }

    /// Resolves every component of `path`, and calls `found` on the result. `missing` says what to
    /// do at a directory that does not exist.
    pub(super) fn traverse<T>(
        &self,
        start: Dir<'_>,
        path: &Path,
        missing: Missing<'_>,
        found: impl FnOnce(&RealPath<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let text = path::parse(path)?;
        let (start, rest) = self.start(start, &text)?;
        Walker::new(self, start, rest).traverse(missing, found)
    }

    /// Calls `found` on the real path that `path` leads to, or would lead to if its missing
    /// components were created.
    #[inline]
    pub(super) fn locate<T>(
        &self,
        start: Dir<'_>,
        path: &Path,
        found: impl FnOnce(&RealPath<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let text = path::parse(path)?;
        let (start, rest) = self.start(start, &text)?;
        if let Some(plain) = self.for_fast_path(start, rest)
            && !start.restrictions().has_rules()
        {
            // Success or `ENOENT` shows that the existing part of the path has no symlink, and the
            // missing part cannot have one. So the path as written is the real path.
            match start.handle.pin(plain) {
                Err(error) if !error.is(OsError::NoEntry) => {}
                _ => return found(&RealPath { parent: start.path, name: plain }),
            }
        }
        Walker::new(self, start, rest).traverse(Missing::Assume(&mut |_| Ok(())), found)
    }
}

/// The fast path for an operation that needs a single name: opens the parent directory with one
/// call, then calls `act` on the last name.
#[inline(never)]
fn act_in_parent<T>(
    start: Dir<'_>,
    plain: &[u8],
    last: Last,
    act: &mut dyn FnMut(&Dentry<'_>) -> Result<T, Cause>,
) -> Result<T, Cause> {
    let mut act_in = |dir, name| {
        let dentry = Dentry::ignoring_mounts(dir, name);
        // A `Policy::rule` closure must be asked about a symlink's target, and not about the
        // symlink. So if the entry is a symlink to follow, fall back to the `Walker` without
        // calling `act`.
        let may_be_link = last.follows(Ending::Name) && dentry.restrictions().has_closures();
        if may_be_link && dentry.link_target().is_some() {
            return Err(Cause::ResolveAgain);
        }
        act(&dentry)
    };
    let (parent, name) = path::split_last(plain);
    if parent.is_empty() {
        return act_in(start, name);
    }
    let state = RealPath { parent: start.path, name: parent }.check_search(FileType::Dir)?;
    // On any failure, fall back to the walk, which finds the exact error.
    let handle = start.handle.open_dir(parent).map_err(|_| Cause::ResolveAgain)?;
    let location = path::join(start.path.location, parent);
    let path = DirPath { location: &location, state: &state, ..start.path };
    act_in(Dir { handle: &handle, path }, name)
}
