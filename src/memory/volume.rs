//! One filesystem in memory, and the handles that keep its inodes alive.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use super::clock::TimeSource;
use super::imports::{BaseFile, Imports, base_file};
use super::locks::Locks;
#[cfg(feature = "testing")]
use super::log::{LoggedChange, Tap};
use super::user::{Need, VolumeUser};
use crate::error::OsError;
use crate::metadata::FileId;
use crate::tree::{Body, Ino, Inode, InodeTree, Owner, Xattrs};
use crate::vfs::backend::{DirRef, Node};
use crate::{FileTimes, Metadata, Permissions};

/// What most filesystems give as the length of a small directory.
const DIR_LEN: u64 = 4096;

pub(super) struct Volume {
    /// Never zero, which stands for the disk in a [`FileId`].
    pub(super) id: usize,
    state: Mutex<VolumeState>,
    pub(super) locks: Arc<Locks>,
    /// `None` unless the volume is an overlay.
    pub(super) base: Option<Base>,
}

/// The directory that an overlay lies on.
#[derive(Clone)]
pub(super) struct Base {
    pub(super) root: DirRef,
    /// The device number that new inodes show.
    pub(super) dev: u64,
    /// Added to the number of each new inode, to keep it apart from the base's numbers.
    pub(super) first_ino: u64,
}

pub(super) struct VolumeState {
    pub(super) tree: InodeTree,
    pub(super) imports: Imports,
    pub(super) capacity: u64,
    pub(super) user: VolumeUser,
    pub(super) time_source: TimeSource,
    /// How many handles each inode has, if any.
    pub(super) held: BTreeMap<Ino, usize>,
    /// The same for the handles that were opened on files of the base.
    pub(super) held_in_base: BTreeMap<BaseFile, usize>,
    /// The logs in which its changes are recorded.
    #[cfg(feature = "testing")]
    pub(super) taps: Vec<Tap>,
}

impl VolumeState {
    pub(super) fn new(tree: InodeTree, capacity: u64) -> Self {
        Self {
            tree,
            imports: Imports::default(),
            capacity,
            user: VolumeUser::default(),
            time_source: TimeSource::Counter,
            held: BTreeMap::new(),
            held_in_base: BTreeMap::new(),
            #[cfg(feature = "testing")]
            taps: Vec::new(),
        }
    }
}

impl Volume {
    pub(super) fn new(state: VolumeState, base: Option<Base>) -> Arc<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let (id, state) = (NEXT.fetch_add(1, Relaxed), Mutex::new(state));
        Arc::new(Self { id, state, locks: Arc::default(), base })
    }

    /// No [`Handle`] may be dropped while this is held.
    pub(super) fn lock(&self) -> MutexGuard<'_, VolumeState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn hold(self: &Arc<Self>, state: &mut VolumeState, ino: Ino) -> Handle {
        *state.held.entry(ino).or_default() += 1;
        Handle { volume: Arc::clone(self), ino, id: self.id_of(state, ino) }
    }

    /// An imported inode keeps the numbers that it has in the base.
    pub(super) fn id_of(&self, state: &VolumeState, ino: Ino) -> FileId {
        match (&self.base, state.imports.origins.get(&ino)) {
            (None, _) => FileId { volume: self.id, dev: 0, ino: ino.0 },
            (Some(base), None) => {
                FileId { volume: self.id, dev: base.dev, ino: base.first_ino + ino.0 }
            }
            (_, Some(origin)) => FileId { volume: self.id, ..origin.found.id },
        }
    }

    pub(super) fn metadata(&self, state: &VolumeState, ino: Ino) -> io::Result<Metadata> {
        let inode = state.tree.get(ino)?;
        let mut found = Metadata {
            id: self.id_of(state, ino),
            file_type: inode.body.file_type(),
            permissions: inode.permissions,
            len: if inode.is_dir() { DIR_LEN } else { inode.body.len() },
            blocks: match &inode.body {
                Body::File(contents) => contents.blocks(),
                _ => 0,
            },
            nlink: inode.nlink,
            rdev: 0,
            is_block_device: false,
            uid: inode.owner.uid,
            gid: inode.owner.gid,
            accessed: inode.accessed,
            modified: inode.modified,
            is_mounted: false,
            changed: Some(inode.changed),
            created: Some(inode.created),
        };
        if let Some(origin) = state.imports.origins.get(&ino) {
            let base = &origin.found;
            (found.rdev, found.is_block_device) = (base.rdev, base.is_block_device);
            (found.created, found.is_mounted) = (base.created, base.is_mounted);
            if inode.is_dir() && inode.nlink > 0 {
                (found.nlink, found.len) = (inode.nlink + origin.links_in_base, base.len);
            } else if origin.is_data_in_base {
                found.blocks = base.blocks;
            }
        }
        Ok(found)
    }
}

impl VolumeState {
    pub(super) fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.tree.cost() + self.imports.cost)
    }

    pub(super) fn admit(&self, cost: u64) -> io::Result<()> {
        if cost > self.room() { Err(OsError::NoSpace.into()) } else { Ok(()) }
    }

    pub(super) fn require(&self, ino: Ino, need: Need) -> io::Result<()> {
        if self.user.may(need, self.tree.get(ino)?) { Ok(()) } else { Err(OsError::Access.into()) }
    }

    fn require_owner(&self, ino: Ino) -> io::Result<()> {
        if self.user.owns(self.tree.get(ino)?) { Ok(()) } else { Err(OsError::NotPermitted.into()) }
    }

    /// Only `user.*` attributes are subject to the inode's mode.
    fn require_for_xattr(&self, ino: Ino, name: &[u8], need: Need) -> io::Result<()> {
        match need {
            _ if name.starts_with(b"user.") => self.require(ino, need),
            Need::Write => self.require_owner(ino),
            _ => Ok(()),
        }
    }

    fn edit_attributes(&mut self, ino: Ino, edit: impl FnOnce(&mut Inode)) {
        if self.time_source == TimeSource::System {
            self.tick();
        }
        self.tree.edit(ino, edit);
        #[cfg(feature = "testing")]
        self.record_inode(ino, LoggedChange::SetAttributes);
    }

    /// Drops an inode that has neither a name nor a handle.
    pub(super) fn collect(&mut self, ino: Ino) {
        // Handles on the base's directories are not counted, so an imported directory always stays.
        let is_held_in_base = self.imports.origins.get(&ino).is_some_and(|origin| {
            origin.found.is_dir() || self.held_in_base.contains_key(&base_file(&origin.found))
        });
        if !self.held.contains_key(&ino) && !is_held_in_base {
            self.tree.reclaim(ino);
        }
    }
}

/// Keeps an inode in being, as a descriptor does.
pub(super) struct Handle {
    pub(super) volume: Arc<Volume>,
    pub(super) ino: Ino,
    pub(super) id: FileId,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = self.volume.lock();
        match state.held.get_mut(&self.ino) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                state.held.remove(&self.ino);
                state.collect(self.ino);
            }
        }
    }
}

impl Node for Handle {
    fn metadata(&self) -> io::Result<Metadata> {
        self.volume.metadata(&self.volume.lock(), self.ino)
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        let mut state = self.volume.lock();
        state.require_owner(self.ino)?;
        state.edit_attributes(self.ino, |inode| inode.permissions = permissions);
        Ok(())
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        let mut state = self.volume.lock();
        state.require_owner(self.ino)?;
        state.edit_attributes(self.ino, |inode| {
            inode.accessed = times.accessed.map_or(inode.accessed, Into::into);
            inode.modified = times.modified.map_or(inode.modified, Into::into);
        });
        Ok(())
    }

    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let mut state = self.volume.lock();
        let inode = state.tree.get(self.ino)?;
        let to = Owner { uid: uid.unwrap_or(inode.owner.uid), gid: gid.unwrap_or(inode.owner.gid) };
        if !state.user.may_give(inode, to) {
            return Err(OsError::NotPermitted.into());
        } else if to != inode.owner {
            state.edit_attributes(self.ino, |inode| inode.owner = to);
        }
        Ok(())
    }

    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let state = self.volume.lock();
        state.require_for_xattr(self.ino, name, Need::Read)?;
        Ok(state.tree.get(self.ino)?.xattrs.values.get(name).map(|value| value.to_vec()))
    }

    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        let mut state = self.volume.lock();
        state.require_for_xattr(self.ino, name, Need::Write)?;
        let old = state.tree.get(self.ino)?.xattrs.values.get(name);
        let freed = old.map_or(0, |old| Xattrs::cost_of(old));
        state.admit(Xattrs::cost_of(value).saturating_sub(freed))?;
        state.edit_attributes(self.ino, |inode| inode.xattrs.set(name, value));
        Ok(())
    }

    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
        let mut state = self.volume.lock();
        state.require_for_xattr(self.ino, name, Need::Write)?;
        let is_set = state.tree.get(self.ino)?.xattrs.values.contains_key(name);
        if is_set {
            state.edit_attributes(self.ino, |inode| _ = inode.xattrs.remove(name));
        }
        Ok(is_set)
    }

    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        let state = self.volume.lock();
        Ok(state.tree.get(self.ino)?.xattrs.values.keys().map(|name| name.to_vec()).collect())
    }
}

/// Shows nothing of the volume, of which the holder may be allowed to see only a part.
impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.ino).finish()
    }
}
