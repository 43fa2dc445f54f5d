//! A volume that lies over another backend, its base. Reads fall through to the base, which is never
//! changed. A change first imports the entries that it concerns, and is then made in memory.

pub(super) mod changes;
mod dir;
mod file;
mod import;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) use self::dir::OverlayDir;
use super::Volumes;
use super::clock::TimeSource;
use super::dir::MemoryDir;
use super::user::VolumeUser;
use super::volume::{Base, Volume, VolumeState};
use crate::error::Cause;
use crate::tree::{Ino, InodeTree};
use crate::vfs::Vfs;
use crate::vfs::backend::DirRef;

impl Volumes {
    /// Puts a volume of `bytes` over each mount of `vfs`, whose own volumes are `self`. Returns the
    /// overlay and its volumes.
    #[expect(
        clippy::disallowed_methods,
        reason = "an overlay only reads from the backend that it wraps"
    )]
    pub(crate) fn overlay(&self, vfs: &Vfs, bytes: u64) -> Result<(Vfs, Self), Cause> {
        let mut volumes = Vec::new();
        let vfs = vfs.replace_backends(|mount| {
            let volume = self.volume_over(mount.dir, bytes)?;
            let root = MemoryDir(volume.hold(&mut volume.lock(), Ino::ROOT));
            volumes.push(volume);
            Ok::<DirRef, Cause>(Arc::new(OverlayDir::new(root, Some(mount.dir.clone()))))
        })?;
        Ok((vfs.with_overlay_rules(), Self::of(volumes)))
    }

    fn volume_over(&self, root: &DirRef, capacity: u64) -> Result<Arc<Volume>, Cause> {
        static OVERLAYS: AtomicU64 = AtomicU64::new(0);
        let found = root.metadata(b".")?;
        let mut state = VolumeState::new(InodeTree::new(), capacity);
        (state.user, state.time_source, state.tree.now) = match self.get(found.id.volume) {
            Some(below) => {
                let below = below.lock();
                (below.user.clone(), below.time_source, below.tree.now)
            }
            None => (VolumeUser::of_process(), TimeSource::System, state.tree.now),
        };
        // The top bit keeps new inodes apart from those on disk, and the count from those of an overlay below.
        let first_ino = 1 << 63 | (OVERLAYS.fetch_add(1, Relaxed) % (1 << 23)) << 40;
        let base = Base { root: root.clone(), dev: found.id.dev, first_ino };
        state.import_root(&**root, found)?;
        Ok(Volume::new(state, Some(base)))
    }
}
