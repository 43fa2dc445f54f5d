//! The volumes that a sandbox's mounts lie on, and copying them.

use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::Clock;
use super::dir::MemoryDir;
use super::overlay::OverlayDir;
use super::volume::{Volume, VolumeState};
use crate::ErrorKind;
use crate::error::Cause;
use crate::tree::{Ino, InodeTree};
use crate::vfs::Vfs;
use crate::vfs::backend::{DestinationDir, DirRef};

#[derive(Clone, Default)]
pub(crate) struct Volumes {
    all: Option<Arc<[Arc<Volume>]>>,
    /// Whether calls pass through injected faults or a scheduler, which no shortcut may bypass.
    pub(crate) is_intercepted: bool,
}

// A volume's base is a backend, which is unwind-safe for the same reason as `Vfs`.
impl RefUnwindSafe for Volumes {}
impl UnwindSafe for Volumes {}

impl Volumes {
    /// One empty volume, and its root.
    pub(crate) fn empty(capacity: u64) -> (Self, DirRef) {
        let volume = Volume::new(VolumeState::new(InodeTree::new(), capacity), None);
        let root = MemoryDir(volume.hold(&mut volume.lock(), Ino::ROOT));
        (Self::of([volume]), Arc::new(root))
    }

    pub(super) fn of(all: impl IntoIterator<Item = Arc<Volume>>) -> Self {
        Self { all: Some(all.into_iter().collect()), is_intercepted: false }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Volume>> {
        self.all.iter().flat_map(|all| all.iter())
    }

    #[cfg(feature = "exec")]
    pub(crate) fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// Tells any crash recording that everything has been synced, as by `sync`.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(crate) fn record_sync(&self) {
        #[cfg(feature = "testing")]
        for volume in self.iter() {
            volume
                .lock()
                .record(Ino::ROOT, || super::log::LoggedChange::Sync(super::log::Synced::Volume));
        }
    }

    pub(crate) fn join(&self, other: &Self) -> Self {
        let added = other.iter().filter(|volume| self.get(volume.id).is_none());
        let is_intercepted = self.is_intercepted || other.is_intercepted;
        Self { is_intercepted, ..Self::of(self.iter().chain(added).cloned()) }
    }

    pub(super) fn get(&self, id: usize) -> Option<&Arc<Volume>> {
        self.iter().find(|volume| volume.id == id)
    }

    /// The volume with this id, unless calls on it are intercepted.
    pub(super) fn direct(&self, id: usize) -> Option<&Arc<Volume>> {
        self.get(id).filter(|_| !self.is_intercepted)
    }
}

#[cfg(all(feature = "fuse", target_os = "linux"))]
impl Volumes {
    /// The clock of the first volume.
    pub(crate) fn clock(&self) -> Option<Clock> {
        self.iter().next().cloned().map(Clock)
    }

    /// The user on whose behalf the first volume is used.
    pub(crate) fn user(&self) -> Option<crate::tree::Owner> {
        Some(self.iter().next()?.lock().user.ids)
    }

    /// The size of the first volume and its free space, in bytes.
    pub(crate) fn space(&self) -> Option<[u64; 2]> {
        let state = self.iter().next()?.lock();
        Some([state.capacity, state.room()])
    }
}

impl Volume {
    fn open_dir(self: &Arc<Self>, ino: Ino) -> io::Result<DirRef> {
        let mut state = self.lock();
        state.tree.get(ino)?;
        let base = OverlayDir::open_base_of(self, &state, ino);
        let dir = MemoryDir(self.hold(&mut state, ino));
        Ok(if self.base.is_some() { Arc::new(OverlayDir::new(dir, base)) } else { Arc::new(dir) })
    }
}

impl Volumes {
    /// Gives each volume this process's user and the system's clock.
    pub(crate) fn imitate_disk(&self) {
        for volume in self.iter() {
            let mut state = volume.lock();
            let user = super::user::VolumeUser::of_process();
            state.tree.edit(Ino::ROOT, |root| root.owner = user.ids);
            (state.user, state.time_source) = (user, super::clock::TimeSource::System);
        }
    }

    /// The clock of the volume with this id.
    pub(crate) fn clock_of(&self, id: usize) -> Option<Clock> {
        self.get(id).cloned().map(Clock)
    }

    /// Copies the volumes. Returns a copy of `vfs` whose mounts lie on the copies, and the copies.
    pub(crate) fn fork(&self, vfs: &Vfs) -> Result<(Vfs, Self), Cause> {
        self.fork_with(vfs, |_, state| state.holding(state.image()))
    }

    /// Like [`Self::fork`], where the copy of each volume has the state that `copy` returns. `copy`
    /// gets the volume's position in `self`, which the copy has in the fork too.
    #[expect(clippy::disallowed_methods, reason = "each mount gets the same directory of a copy")]
    pub(super) fn fork_with(
        &self,
        vfs: &Vfs,
        mut copy: impl FnMut(usize, &VolumeState) -> VolumeState,
    ) -> Result<(Vfs, Self), Cause> {
        let unsupported = |why| Cause::new(ErrorKind::Unsupported, why);
        let not_in_memory = "it takes a sandbox that is in memory, with no faults put on it";
        // An overlay imports each mount's directory here, so that the copy of its volume has it.
        let mut places = Vec::new();
        vfs.replace_backends(|mount| {
            if mount.limits_usage {
                return Err(unsupported(
                    "max_usage counts one tree; make the copy first, and restrict that",
                ));
            }
            places.push(match mount.dir.destination(b".")?.dir {
                DestinationDir::Memory { volume, ino } if !self.is_intercepted => {
                    let index = self.iter().position(|known| known.id == volume);
                    Some((index.ok_or_else(|| unsupported(not_in_memory))?, Ino(ino)))
                }
                _ if mount.is_read_only && mount.path != Some(b"") => None,
                _ => return Err(unsupported(not_in_memory)),
            });
            Ok(mount.dir.clone())
        })?;
        let copies = self.iter().enumerate();
        let copies: Vec<_> = copies
            .map(|(index, volume)| Volume::new(copy(index, &volume.lock()), volume.base.clone()))
            .collect();
        let mut places = places.into_iter();
        let vfs = vfs.replace_backends(|mount| {
            let Some((index, ino)) = places.next().flatten() else { return Ok(mount.dir.clone()) };
            let is_no_xdev = Arc::ptr_eq(mount.dir, &mount.dir.clone().no_xdev());
            copies[index].open_dir(ino).map(|dir| if is_no_xdev { dir.no_xdev() } else { dir })
        })?;
        Ok((vfs, Self::of(copies)))
    }
}

impl std::fmt::Debug for Volumes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.iter().map(|volume| volume.id)).finish()
    }
}
