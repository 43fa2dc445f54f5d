//! Operations on a whole memory volume at once, and the hook for injecting faults.

use std::io;
#[cfg(feature = "testing")]
use std::sync::Arc;

use super::Identity;
use crate::ErrorKind;
use crate::error::Cause;
use crate::vfs::backend::memory::{Forks, MemoryDir, Tree};
use crate::vfs::backend::{Dir, DirRef};
use crate::vfs::{Context, Vfs};
#[cfg(feature = "testing")]
use crate::vfs::{Interceptor, Kept, backend::intercept::InterceptedDir};

impl Context<'_> {
    /// The whole volume and its root's identity, if the handle could read all of it anyway.
    pub(crate) fn memory_image(&self) -> Option<(Tree, Identity)> {
        let dir = self.unrestricted_memory()?;
        Some((dir.image()?, Identity::in_memory(dir.id().ok()?)))
    }

    /// Swaps in an image of the volume `origin`, and says whether it did. It does not if anything
    /// would have to be checked, counted or recorded entry by entry.
    pub(crate) fn load_memory_image(&self, image: &Tree, origin: Identity) -> bool {
        let is_free =
            self.vfs.sinks.is_empty() && self.mounts().root().restrictions.quotas().is_empty();
        self.unrestricted_memory().filter(|_| is_free).is_some_and(|dir| {
            dir.load(image, dir.id().is_ok_and(|id| Identity::in_memory(id) == origin))
        })
    }

    /// The root, if it is in memory and the handle could reach all that is beneath it, by changing
    /// permissions if need be.
    fn unrestricted_memory(&self) -> Option<&MemoryDir> {
        let root = self.mounts().root();
        let is_unrestricted = self.mounts().has_only_root() && !root.restrictions.limits_changes();
        MemoryDir::of(&*root.dir).filter(|_| is_unrestricted)
    }

    /// A handle like this one, on copies of its volumes.
    pub(crate) fn fork(&self) -> Result<Vfs, Cause> {
        let mut forks = Forks::default();
        self.fork_with(|dir| forks.of(dir))
    }

    /// A handle like this one, on what a crash would leave of its volumes.
    #[cfg(feature = "testing")]
    pub(crate) fn crash(&self, kept: Kept) -> Result<Vfs, Cause> {
        let mut forks = Forks::default();
        self.fork_with(|dir| forks.crashed(dir, kept))
    }

    fn fork_with(
        &self,
        mut copy: impl FnMut(&MemoryDir) -> io::Result<DirRef>,
    ) -> Result<Vfs, Cause> {
        let mut fork = Vfs::clone(self.vfs);
        fork.mounts.try_update(|mount| {
            if mount.restrictions.quotas().limits_usage() {
                let why = "max_usage counts one tree; make the copy first, and restrict that";
                return Err(Cause::new(ErrorKind::Unsupported, why));
            }
            let is_root = mount.location == self.mounts().root().location;
            match MemoryDir::of(&*mount.dir) {
                Some(dir) => mount.dir = copy(dir)?,
                None if mount.restrictions.read_only && !is_root => {}
                None => {
                    let why = "it takes a sandbox that is in memory, with no faults put on it";
                    return Err(Cause::new(ErrorKind::Unsupported, why));
                }
            }
            Ok(())
        })?;
        Ok(fork)
    }
}

#[cfg(feature = "testing")]
impl Vfs {
    /// A handle whose backend calls go through `interceptor`. All that is in memory now counts as synced.
    pub(crate) fn intercept(&self, interceptor: Arc<dyn Interceptor>) -> Self {
        self.with_mounts(|mount| {
            if let Some(dir) = MemoryDir::of(&*mount.dir) {
                dir.start_journal();
            }
            mount.dir = InterceptedDir::wrap(mount.dir.clone(), &interceptor);
        })
    }
}
