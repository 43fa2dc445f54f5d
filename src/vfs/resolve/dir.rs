//! The directory that a path is resolved from: its handle, mount, location and pattern state.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Weak};

use super::{Dentry, Ending, Mount};
use crate::vfs::backend::{self, DirRef};
use crate::vfs::policy::{MatchState, Restrictions};
use crate::vfs::{Context, path};

/// The location of a directory. The directory need not be open, or even exist.
#[derive(Clone, Copy, Debug)]
pub(super) struct DirPath<'a> {
    pub(super) mount: &'a Arc<Mount>,
    pub(super) location: &'a [u8],
    pub(super) state: &'a MatchState,
    /// The value of `RenameLock::moves` from before `location` was resolved.
    pub(super) moves: u64,
}

impl DirPath<'_> {
    /// Returns the path relative to the mount's root, which is empty for the root itself.
    pub(super) fn path_in_mount(&self) -> &[u8] {
        path::skip_slashes(&self.location[self.mount.location.len()..])
    }

    pub(super) fn to_owned_path(self) -> OwnedDirPath {
        OwnedDirPath {
            mount: Arc::clone(self.mount),
            location: self.location.to_vec(),
            state: self.state.clone(),
            moves: self.moves,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct OwnedDirPath {
    pub(super) mount: Arc<Mount>,
    pub(super) location: Vec<u8>,
    pub(super) state: MatchState,
    pub(super) moves: u64,
}

impl OwnedDirPath {
    pub(super) fn as_path(&self) -> DirPath<'_> {
        let Self { mount, location, state, moves } = self;
        DirPath { mount, location, state, moves: *moves }
    }
}

/// An open directory from which a path is resolved, like the `dirfd` of a system call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dir<'a> {
    pub(super) handle: &'a DirRef,
    pub(super) path: DirPath<'a>,
}

impl<'a> Dir<'a> {
    #[inline(always)]
    pub(in crate::vfs) fn root_of(mount: &'a Arc<Mount>) -> Self {
        let (state, moves) = (mount.restrictions.root_state(), mount.rename_lock().moves());
        Self {
            handle: &mount.dir,
            path: DirPath { mount, location: &mount.location, state, moves },
        }
    }

    #[inline(always)]
    pub(super) fn restrictions(&self) -> &'a Restrictions {
        &self.path.mount.restrictions
    }

    pub(in crate::vfs) fn downgrade(self) -> WeakDir {
        WeakDir { handle: Arc::downgrade(self.handle), path: self.path.to_owned_path() }
    }
}

/// A [`Dir`] that keeps its directory open.
#[cfg(all(feature = "exec", target_os = "linux"))]
#[derive(Debug)]
pub(crate) struct OwnedDir {
    pub(super) handle: DirRef,
    pub(super) path: OwnedDirPath,
}

#[cfg(all(feature = "exec", target_os = "linux"))]
impl OwnedDir {
    pub(in crate::vfs) fn id(&self) -> Option<crate::metadata::FileId> {
        self.handle.id().ok()
    }

    pub(crate) fn as_dir(&self) -> Dir<'_> {
        Dir { handle: &self.handle, path: self.path.as_path() }
    }
}

/// A weak reference to a directory, usable only while a listing has that directory open. It does
/// not keep the descriptor open.
#[derive(Debug)]
pub(crate) struct WeakDir {
    handle: Weak<dyn backend::Dir>,
    path: OwnedDirPath,
}

// A panic in an audit sink or a `Policy::rule` closure leaves no state half updated. See the same
// impls on `Vfs`.
impl RefUnwindSafe for WeakDir {}
impl UnwindSafe for WeakDir {}

impl WeakDir {
    /// Calls `act` on the entry `name` in this directory. Returns `None` if the caller must resolve
    /// the entry's full path instead.
    #[inline]
    pub(crate) fn with_entry<T>(
        &self,
        context: &Context<'_>,
        name: &[u8],
        act: impl FnOnce(&Dentry<'_>) -> T,
    ) -> Option<T> {
        // A rule's closure must be given the entry's current path, and the directory may have moved
        // since it was listed. So this shortcut is not used if there are closures.
        let has_closures = self.path.mount.restrictions.has_closures();
        let handle = self.handle.upgrade().filter(|_| !has_closures && path::is_name(name))?;
        let dir = Dir { handle: &handle, path: self.path.as_path() };
        Some(act(&Dentry::new(context.mounts(), dir, name, Ending::Name)))
    }
}
