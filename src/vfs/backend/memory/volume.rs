//! One filesystem in memory, and the handles that keep its inodes alive.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use super::journal::Journal;
use super::locks::Locks;
use super::log::{Change, Event, Log, Synced};
use super::tree::{Body, Ino, Inode, Tree, Xattrs};
use crate::error::OsError;
use crate::metadata::FileId;
use crate::vfs::backend::Node;
use crate::{FileTimes, Metadata, Permissions};

/// The user and the group that own everything.
const OWNER: u32 = 1000;

/// What most filesystems give as the length of a small directory.
const DIR_LEN: u64 = 4096;

/// A permission that the owner needs, with its bit of the mode.
#[derive(Clone, Copy)]
pub(super) enum Need {
    Read = 0o400,
    Write = 0o200,
    Search = 0o100,
}

pub(super) struct Volume {
    /// Not zero, which stands for the disk.
    id: usize,
    state: Mutex<State>,
    pub(super) locks: Arc<Locks>,
}

pub(super) struct State {
    pub(super) tree: Tree,
    pub(super) capacity: u64,
    /// How many handles each inode has, if any.
    pub(super) held: BTreeMap<Ino, usize>,
    /// `None` unless a crash may be asked for.
    pub(super) journal: Option<Journal>,
    /// Where its changes are recorded, if anywhere, and its index there.
    pub(super) log: Option<(Log, usize)>,
}

impl Volume {
    pub(super) fn new(tree: Tree, capacity: u64) -> Arc<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let state =
            Mutex::new(State { tree, capacity, held: BTreeMap::new(), journal: None, log: None });
        Arc::new(Self { id: NEXT.fetch_add(1, Relaxed), state, locks: Arc::default() })
    }

    /// No [`Handle`] may be dropped while this is held.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn hold(self: &Arc<Self>, state: &mut State, ino: Ino) -> Handle {
        *state.held.entry(ino).or_default() += 1;
        Handle { volume: Arc::clone(self), ino }
    }

    pub(super) fn id_of(&self, ino: Ino) -> FileId {
        FileId { volume: self.id, dev: 0, ino: ino.0 }
    }

    pub(super) fn metadata(&self, state: &State, ino: Ino) -> io::Result<Metadata> {
        let inode = state.tree.get(ino)?;
        Ok(Metadata {
            id: self.id_of(ino),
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
            uid: OWNER,
            gid: OWNER,
            accessed: inode.accessed,
            modified: inode.modified,
            is_mounted: false,
            changed: Some(inode.changed),
            created: Some(inode.created),
        })
    }
}

impl State {
    pub(super) fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.tree.cost())
    }

    pub(super) fn admit(&self, cost: u64) -> io::Result<()> {
        if cost > self.room() { Err(OsError::NoSpace.into()) } else { Ok(()) }
    }

    pub(super) fn require(&self, ino: Ino, need: Need) -> io::Result<()> {
        let lacks = self.tree.get(ino)?.permissions.mode() & need as u32 == 0;
        if lacks { Err(OsError::Access.into()) } else { Ok(()) }
    }

    fn edit_attributes<T>(&mut self, ino: Ino, edit: impl FnOnce(&mut Inode) -> T) -> Option<T> {
        let result = self.tree.edit(ino, edit);
        self.record_inode(ino, Change::SetAttributes);
        result
    }

    /// Drops an inode that has neither a name nor a handle.
    pub(super) fn collect(&mut self, ino: Ino) {
        if !self.held.contains_key(&ino) {
            self.tree.reclaim(ino);
        }
    }
}

/// Telling the log and the journal of each change.
impl State {
    #[inline]
    pub(super) fn record(&self, ino: Ino, change: impl FnOnce() -> Change) {
        if let Some((log, volume)) = &self.log {
            log.events().push(Event::Change { volume: *volume, ino, change: change() });
        }
    }

    /// Records the inode as it now is, without its contents or entries.
    pub(super) fn record_inode(&self, ino: Ino, change: fn(Box<Inode>) -> Change) {
        let Some(inode) = self.log.as_ref().and_then(|_| self.tree.find(ino)) else { return };
        let body = match &inode.body {
            Body::File(_) => Body::File(Default::default()),
            Body::Dir { parent, .. } => Body::empty_dir(*parent),
            other => other.clone(),
        };
        self.record(ino, || change(Box::new(Inode { body, ..inode.clone() })));
    }

    pub(super) fn note_synced(&mut self, ino: Ino, what: Synced) {
        if let Some(journal) = &mut self.journal {
            journal.sync(&self.tree, ino, what, self.capacity);
        }
    }

    pub(super) fn note_set_len(&mut self, ino: Ino, len: u64) {
        self.record(ino, || Change::SetLen(len));
        if let Some(journal) = &mut self.journal {
            journal.set_len(ino, len);
        }
    }

    pub(super) fn note_write(&mut self, ino: Ino, offset: u64, data: &[u8]) {
        self.record(ino, || Change::Write { offset, data: data.into() });
        if let Some(journal) = &mut self.journal {
            journal.write(ino, offset, data);
        }
    }

    #[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only faults fail a sync"))]
    pub(super) fn note_failed_sync(&mut self, ino: Ino) {
        self.record(ino, || Change::FailedSync);
        if let Some(journal) = &mut self.journal {
            journal.fail_sync(&self.tree, ino);
        }
    }
}

/// Keeps an inode in being, as a descriptor does.
pub(super) struct Handle {
    pub(super) volume: Arc<Volume>,
    pub(super) ino: Ino,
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
        self.volume.lock().edit_attributes(self.ino, |inode| inode.permissions = permissions);
        Ok(())
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        self.volume.lock().edit_attributes(self.ino, |inode| {
            inode.accessed = times.accessed.map_or(inode.accessed, Into::into);
            inode.modified = times.modified.map_or(inode.modified, Into::into);
        });
        Ok(())
    }

    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let is_same = [uid, gid].into_iter().flatten().all(|id| id == OWNER);
        if is_same { Ok(()) } else { Err(OsError::NotPermitted.into()) }
    }

    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let state = self.volume.lock();
        state.require(self.ino, Need::Read)?;
        Ok(state.tree.get(self.ino)?.xattrs.values.get(name).map(|value| value.to_vec()))
    }

    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        let mut state = self.volume.lock();
        state.require(self.ino, Need::Write)?;
        let old = state.tree.get(self.ino)?.xattrs.values.get(name);
        let freed = old.map_or(0, |old| Xattrs::cost_of(old));
        state.admit(Xattrs::cost_of(value).saturating_sub(freed))?;
        state.edit_attributes(self.ino, |inode| inode.xattrs.set(name, value));
        Ok(())
    }

    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
        let mut state = self.volume.lock();
        state.require(self.ino, Need::Write)?;
        Ok(state.edit_attributes(self.ino, |inode| inode.xattrs.remove(name)) == Some(true))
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
