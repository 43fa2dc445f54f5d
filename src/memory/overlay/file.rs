//! Handles on inodes of an overlay's base. If such an inode is imported later, the handle follows it.

use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::import::Place;
use crate::error::OsError;
use crate::memory::file::{Description, MAX_OFFSET, MemoryFile, forward_node};
use crate::memory::imports::base_file;
use crate::memory::user::Need;
use crate::memory::volume::{Handle, Volume};
use crate::metadata::FileId;
use crate::tree::{Body, Contents};
use crate::vfs::backend::{Destination, File, LockKind, Node, Open};
use crate::{FileTimes, FileType, Metadata, Permissions};

pub(super) struct BaseNode<T: ?Sized> {
    volume: Arc<Volume>,
    /// Where the inode was opened, and its metadata then. `None` if it was imported already.
    opened: Option<(Place, Metadata)>,
    copy: OnceLock<Handle>,
    original: Box<T>,
}

impl<T: Node + ?Sized> BaseNode<T> {
    pub(super) fn new(volume: &Arc<Volume>, original: Box<T>, place: Place) -> io::Result<Self> {
        let found = original.metadata()?;
        *volume.lock().held_in_base.entry(base_file(&found)).or_default() += 1;
        Ok(Self {
            volume: Arc::clone(volume),
            opened: Some((place, found)),
            copy: OnceLock::new(),
            original,
        })
    }

    pub(super) fn imported(copy: Handle, original: Box<T>) -> Self {
        Self { volume: Arc::clone(&copy.volume), opened: None, copy: copy.into(), original }
    }

    /// The inode in memory, if it has been imported.
    fn copy(&self) -> Option<&Handle> {
        if let (None, Some((place, found))) = (self.copy.get(), &self.opened) {
            let mut state = self.volume.lock();
            let ino = match found.is_dir() {
                true => place.clone().catch_up(&state),
                false => state.imports.files.get(&base_file(found)).copied(),
            };
            let ino = ino.filter(|&ino| state.tree.find(ino).is_some())?;
            let handle = self.volume.hold(&mut state, ino);
            drop(state);
            let _ = self.copy.set(handle);
        }
        self.copy.get()
    }

    /// Imports the inode for a change. Fails if the base has replaced it since it was opened.
    fn import(&self) -> io::Result<&Handle> {
        if let (None, Some((place, _))) = (self.copy(), &self.opened) {
            self.volume.import_place(&mut self.volume.lock(), &mut place.clone())?;
        }
        Ok(self.copy().ok_or(OsError::NoEntry)?)
    }

    fn is_data_in_base(&self) -> bool {
        self.copy().is_none_or(|copy| self.volume.lock().imports.is_data_in_base(copy.ino))
    }
}

impl<T: ?Sized> Drop for BaseNode<T> {
    fn drop(&mut self) {
        let Some(file) = self.opened.as_ref().map(|(_, found)| base_file(found)) else { return };
        let mut state = self.volume.lock();
        match state.held_in_base.get_mut(&file) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                state.held_in_base.remove(&file);
                state
                    .imports
                    .files
                    .get(&file)
                    .copied()
                    .into_iter()
                    .for_each(|ino| state.collect(ino));
            }
        }
    }
}

impl<T: ?Sized> std::fmt::Debug for BaseNode<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BaseNode").finish_non_exhaustive()
    }
}

impl<T: Node + ?Sized> Node for BaseNode<T> {
    fn metadata(&self) -> io::Result<Metadata> {
        if !self.is_data_in_base() {
            return self.import()?.metadata();
        }
        let found = self.original.metadata()?;
        Ok(match self.copy() {
            Some(copy) => Metadata { len: found.len, blocks: found.blocks, ..copy.metadata()? },
            None => Metadata { id: FileId { volume: self.volume.id, ..found.id }, ..found },
        })
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        self.import()?.set_permissions(permissions)
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        self.import()?.set_times(times)
    }

    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        self.import()?.set_owner(uid, gid)
    }

    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.copy().map_or_else(|| self.original.get_xattr(name), |copy| copy.get_xattr(name))
    }

    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        self.import()?.set_xattr(name, value)
    }

    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
        self.import()?.remove_xattr(name)
    }

    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        self.copy().map_or_else(|| self.original.list_xattrs(), Node::list_xattrs)
    }
}

/// A file of the base that is open for reading. Its locks are the overlay's own.
#[derive(Debug)]
pub(super) struct FallThrough {
    node: Arc<BaseNode<dyn File>>,
    description: Arc<Description>,
    /// Whether the metadata from the open can still answer `type_and_len`, which saves an `fstat`.
    is_just_opened: AtomicBool,
}

impl FallThrough {
    pub(super) fn new(node: BaseNode<dyn File>) -> io::Result<Self> {
        let id = match (node.copy(), &node.opened) {
            (None, Some((_, found))) => FileId { volume: node.volume.id, ..found.id },
            _ => {
                let copy = node.import()?;
                node.volume.lock().require(copy.ino, Need::Read).map(|()| copy.id)?
            }
        };
        let is_just_opened = node.copy.get().is_none().into();
        Ok(Self {
            description: Description::new(&node.volume, id),
            node: Arc::new(node),
            is_just_opened,
        })
    }

    /// The file's data in memory, or `None` while the data is read from the base.
    fn contents(&self) -> Option<Contents> {
        let (copy, state) = (self.node.copy()?, self.node.volume.lock());
        match &state.tree.find(copy.ino)?.body {
            Body::File(contents) if !state.imports.is_data_in_base(copy.ino) => {
                Some(contents.clone())
            }
            _ => None,
        }
    }

    /// Syncs the inode in memory. One that is not imported has no change to save.
    fn sync(&self, sync: fn(&MemoryFile) -> io::Result<()>) -> io::Result<()> {
        let Some(Handle { volume, ino, .. }) = self.node.copy() else { return Ok(()) };
        let handle = volume.hold(&mut volume.lock(), *ino);
        sync(&MemoryFile::new(handle, Open::READ))
    }
}

forward_node!(FallThrough, node);

impl File for FallThrough {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let position = &self.description.position;
        loop {
            // If a clone has moved the position meanwhile, the read is repeated from there.
            let start = position.load(Relaxed);
            let count = self.read_at(buffer, start)?;
            if position.compare_exchange(start, start + count as u64, Relaxed, Relaxed).is_ok() {
                return Ok(count);
            }
        }
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self.contents() {
            Some(contents) => Ok(contents.read_at(offset, buffer)),
            None => self.node.original.read_at(buffer, offset),
        }
    }

    fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => {
                self.description.position.load(Relaxed).checked_add_signed(step)
            }
            SeekFrom::End(step) => self.metadata()?.len.checked_add_signed(step),
        };
        let position = position.filter(|&offset| offset <= MAX_OFFSET).ok_or(OsError::Invalid)?;
        self.description.position.store(position, Relaxed);
        Ok(position)
    }

    fn write(&self, _: &[u8]) -> io::Result<usize> {
        Err(OsError::BadHandle.into())
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
        Err(OsError::BadHandle.into())
    }

    fn set_len(&self, _: u64) -> io::Result<()> {
        Err(OsError::Invalid.into())
    }

    fn allocate(&self, _: u64, _: u64) -> io::Result<()> {
        Err(OsError::BadHandle.into())
    }

    fn sync_all(&self) -> io::Result<()> {
        self.sync(MemoryFile::sync_all)
    }

    fn sync_data(&self) -> io::Result<()> {
        self.sync(MemoryFile::sync_data)
    }

    fn next_data(&self, range: Range<u64>) -> Option<Range<u64>> {
        match self.contents() {
            Some(contents) => Some(contents.next_data(range)),
            None => self.node.original.next_data(range),
        }
    }

    fn link(&self, _: Destination<'_>) -> io::Result<()> {
        Err(OsError::BadHandle.into())
    }

    fn try_clone(&self) -> io::Result<Box<dyn File>> {
        let (node, description) = (Arc::clone(&self.node), Arc::clone(&self.description));
        Ok(Box::new(Self { node, description, is_just_opened: false.into() }))
    }

    fn lock(&self, kind: LockKind) -> io::Result<()> {
        self.description.lock.lock(kind);
        Ok(())
    }

    fn try_lock(&self, kind: LockKind) -> Result<(), TryLockError> {
        self.description.lock.try_lock(kind).then_some(()).ok_or(TryLockError::WouldBlock)
    }

    fn unlock(&self) -> io::Result<()> {
        self.description.lock.unlock();
        Ok(())
    }

    fn type_and_len(&self) -> io::Result<(FileType, u64)> {
        match self.node.opened.as_ref().filter(|_| self.is_just_opened.swap(false, Relaxed)) {
            Some((_, found)) => Ok((found.file_type, found.len)),
            None => self.metadata().map(|found| (found.file_type, found.len)),
        }
    }
}
