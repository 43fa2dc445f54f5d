//! The command's view of the filesystem, updated when another process renames a directory that has
//! rules.
//!
//! The view identifies each mount by its path. Without the update, a renamed mount's files would
//! appear to be outside every grant, or would get the rules of an enclosing grant instead of their
//! own.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustix::fs as sys;
use rustix::io::Errno;
use rustix::path::DecInt;

use crate::error::Cause;
use crate::vfs::{Context, Vfs, path};

pub(super) struct LiveView {
    vfs: RwLock<Arc<Vfs>>,
    watched: Vec<Watched>,
}

/// A directory with rules, which is watched in case another process renames it.
pub(super) struct Watched {
    dir: OwnedFd,
    /// Whether the directory lies inside another mount of the view. After a rename, its files would
    /// then be reachable under that mount's rules, and no error would reveal the rename. So the
    /// broker checks the directory's path after every successful open.
    is_nested: bool,
    /// The mount's path when the command was launched.
    first: PathBuf,
    current: Mutex<PathBuf>,
}

impl Watched {
    pub(super) fn new(dir: OwnedFd, at: &Path, is_nested: bool) -> Self {
        Self { dir, is_nested, first: at.into(), current: Mutex::new(at.into()) }
    }
}

/// Which mounts [`LiveView::follow_moves`] looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Which {
    Nested,
    All,
}

impl LiveView {
    pub(super) fn new(vfs: Arc<Vfs>, watched: Vec<Watched>) -> Self {
        Self { vfs: vfs.into(), watched }
    }

    fn current(&self) -> Arc<Vfs> {
        self.vfs.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Calls [`Vfs::run_for_command`] on the current view, and returns the result and the paths
    /// that `work` resolved. If such a path lies in a mount that has been renamed, the mount's path
    /// at launch is substituted, because the sandbox and its audit log still use that path.
    pub(super) fn run_for_command<T>(
        &self,
        work: impl FnOnce(&Context<'_>) -> Result<T, Cause>,
    ) -> (Result<T, Cause>, Vec<Option<PathBuf>>) {
        let (result, mut locations) = self.current().run_for_command(work);
        for location in locations.iter_mut().flatten() {
            let as_at_launch = |watched: &Watched| {
                let current = watched.current.lock().unwrap_or_else(PoisonError::into_inner);
                let has_moved = current.as_os_str() != watched.first.as_os_str();
                let rest = has_moved.then(|| location.strip_prefix(&*current).ok())??;
                Some(watched.first.join(rest))
            };
            if let Some(first) = self.watched.iter().find_map(as_at_launch) {
                *location = first;
            }
        }
        (result, locations)
    }

    /// Returns a token that compares unequal to earlier tokens once a mount has been moved in the
    /// view.
    pub(super) fn version(&self) -> impl PartialEq + use<> {
        struct ViewVersion(Arc<Vfs>);
        impl PartialEq for ViewVersion {
            fn eq(&self, other: &Self) -> bool {
                Arc::ptr_eq(&self.0, &other.0)
            }
        }
        ViewVersion(self.current())
    }

    /// Updates the view with the current path of each mount that `which` selects. `own_fds` is the
    /// broker's `/proc/thread-self/fd`.
    ///
    /// Fails with `ESTALE` if a nested mount has moved to a place that the command has no path to.
    pub(super) fn follow_moves(&self, which: Which, own_fds: &OwnedFd) -> Result<(), Cause> {
        for watched in self.watched.iter().filter(|it| it.is_nested || which == Which::All) {
            let mut current = watched.current.lock().unwrap_or_else(PoisonError::into_inner);
            let now = sys::readlinkat(own_fds, DecInt::from_fd(&watched.dir), [])?.into_bytes();
            if path::as_path(&now) == *current || sys::fstat(&watched.dir)?.st_nlink == 0 {
                continue;
            }
            let mut vfs = self.vfs.write().unwrap_or_else(PoisonError::into_inner);
            match vfs.with_moved_mount(&current, path::as_path(&now)) {
                Some(moved) => (*vfs, *current) = (Arc::new(moved), path::as_path(&now).into()),
                None if watched.is_nested => return Err(Errno::STALE.into()),
                None => {}
            }
        }
        Ok(())
    }
}
