//! An open file in memory.

use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::locks::LockOwner;
#[cfg(feature = "testing")]
use super::log::{LoggedChange, Synced};
use super::volume::{Handle, Volume, VolumeState};
use crate::error::OsError;
use crate::metadata::FileId;
use crate::tree::{Body, Ino};
use crate::vfs::backend::{Destination, File, LockKind, Node, Open};
use crate::{FileTimes, Metadata, Permissions};

/// The greatest offset, as on tmpfs.
pub(super) const MAX_OFFSET: u64 = i64::MAX as u64;

#[derive(Debug)]
pub(super) struct MemoryFile {
    pub(super) handle: Handle,
    how: Open,
    description: Arc<Description>,
}

/// What a file shares with its clones: POSIX's open file description.
#[derive(Debug)]
pub(super) struct Description {
    pub(super) position: AtomicU64,
    pub(super) lock: LockOwner,
}

impl Description {
    pub(super) fn new(volume: &Volume, file: FileId) -> Arc<Self> {
        Arc::new(Self { position: AtomicU64::new(0), lock: LockOwner::new(&volume.locks, file) })
    }
}

impl MemoryFile {
    pub(super) fn new(handle: Handle, how: Open) -> Self {
        Self { description: Description::new(&handle.volume, handle.id), handle, how }
    }

    fn position(&self) -> &AtomicU64 {
        &self.description.position
    }

    fn read_from(&self, state: &VolumeState, start: u64, buffer: &mut [u8]) -> io::Result<usize> {
        check_transfer(self.how.read, start, buffer.len())?;
        match &state.tree.get(self.handle.ino)?.body {
            Body::File(contents) => Ok(contents.read_at(start, buffer)),
            _ => Err(OsError::IsDir.into()),
        }
    }

    /// Gives the number of bytes written, and where they end.
    fn write_from(
        &self,
        state: &mut VolumeState,
        mut start: u64,
        data: &[u8],
    ) -> io::Result<(usize, u64)> {
        check_transfer(self.how.write, start, data.len())?;
        if data.is_empty() {
            return Ok((0, start));
        }
        if self.how.append {
            start = state.tree.get(self.handle.ino)?.body.len();
        }
        let fitting = (MAX_OFFSET - start).min(data.len() as u64) as usize;
        if fitting == 0 {
            return Err(OsError::TooLarge.into());
        }
        let count = state.write_at(self.handle.ino, start, &data[..fitting])?;
        Ok((count, start + count as u64))
    }
}

/// Fails unless the file is open for a transfer of `count` bytes from `start`, and it ends in range.
fn check_transfer(is_open_for_it: bool, start: u64, count: usize) -> io::Result<()> {
    match MAX_OFFSET.checked_sub(start) {
        Some(_) if !is_open_for_it => Err(OsError::BadHandle.into()),
        Some(room) if count as u64 <= room => Ok(()),
        _ => Err(OsError::Invalid.into()),
    }
}

impl VolumeState {
    pub(super) fn set_len(&mut self, ino: Ino, len: u64) {
        #[cfg(feature = "testing")]
        self.record(ino, || LoggedChange::SetLen(len));
        let now = self.tick();
        self.tree.edit(ino, |inode| {
            if let Body::File(contents) = &mut inode.body {
                contents.set_len(len);
                inode.modified = now;
            }
        });
    }

    /// Writes as much as there is room for.
    fn write_at(&mut self, ino: Ino, offset: u64, data: &[u8]) -> io::Result<usize> {
        let (room, now) = (self.room(), self.tick());
        let written = self.tree.edit(ino, |inode| {
            let Body::File(contents) = &mut inode.body else { return 0 };
            inode.modified = now;
            contents.write_at(offset, data, room)
        });
        let count = written.filter(|&count| count > 0).ok_or(OsError::NoSpace)?;
        #[cfg(feature = "testing")]
        self.record(ino, || LoggedChange::Write { offset, data: data[..count].into() });
        Ok(count)
    }
}

/// Implements [`Node`] for an open file by passing each call to the inode in `$field`.
macro_rules! forward_node {
    ($file:ty, $field:ident) => {
        impl Node for $file {
            fn metadata(&self) -> io::Result<Metadata> {
                self.$field.metadata()
            }

            fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
                self.$field.set_permissions(permissions)
            }

            fn set_times(&self, times: FileTimes) -> io::Result<()> {
                self.$field.set_times(times)
            }

            fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
                self.$field.set_owner(uid, gid)
            }

            fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
                self.$field.get_xattr(name)
            }

            fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
                self.$field.set_xattr(name, value)
            }

            fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
                self.$field.remove_xattr(name)
            }

            fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
                self.$field.list_xattrs()
            }
        }
    };
}
pub(super) use forward_node;

forward_node!(MemoryFile, handle);

impl File for MemoryFile {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = self.handle.volume.lock();
        let count = self.read_from(&state, self.position().load(Relaxed), buffer)?;
        self.position().fetch_add(count as u64, Relaxed);
        Ok(count)
    }

    fn write(&self, data: &[u8]) -> io::Result<usize> {
        let mut state = self.handle.volume.lock();
        let (count, end) = self.write_from(&mut state, self.position().load(Relaxed), data)?;
        self.position().store(end, Relaxed);
        Ok(count)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_from(&self.handle.volume.lock(), offset, buffer)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        Ok(self.write_from(&mut self.handle.volume.lock(), offset, data)?.0)
    }

    fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        let state = self.handle.volume.lock();
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => self.position().load(Relaxed).checked_add_signed(step),
            SeekFrom::End(step) => {
                state.tree.get(self.handle.ino)?.body.len().checked_add_signed(step)
            }
        };
        let position = position.filter(|&offset| offset <= MAX_OFFSET).ok_or(OsError::Invalid)?;
        self.position().store(position, Relaxed);
        Ok(position)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        if !self.how.write || len > MAX_OFFSET {
            return Err(OsError::Invalid.into());
        }
        self.handle.volume.lock().set_len(self.handle.ino, len);
        Ok(())
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        if len == 0 || offset.max(len) > MAX_OFFSET {
            return Err(OsError::Invalid.into());
        }
        check_transfer(self.how.write, 0, 0)?;
        let end = Some(offset + len).filter(|&end| end <= MAX_OFFSET).ok_or(OsError::TooLarge)?;
        let (mut state, ino) = (self.handle.volume.lock(), self.handle.ino);
        let Body::File(contents) = &state.tree.get(ino)?.body else {
            return Err(OsError::IsDir.into());
        };
        let filled = contents.allocated(offset..end, state.room()).ok_or(OsError::NoSpace)?;
        #[cfg(feature = "testing")]
        state.record(ino, || LoggedChange::SetLen(filled.len()));
        let now = state.tick();
        state.tree.edit(ino, |inode| (inode.body, inode.modified) = (Body::File(filled), now));
        Ok(())
    }

    fn next_data(&self, range: Range<u64>) -> Option<Range<u64>> {
        match &self.handle.volume.lock().tree.find(self.handle.ino)?.body {
            Body::File(contents) => Some(contents.next_data(range)),
            _ => None,
        }
    }

    fn link(&self, to: Destination<'_>) -> io::Result<()> {
        let volume = &self.handle.volume;
        volume.lock().link(self.handle.ino, volume.own(to)?)
    }

    fn try_clone(&self) -> io::Result<Box<dyn File>> {
        let Handle { volume, ino, .. } = &self.handle;
        let handle = volume.hold(&mut volume.lock(), *ino);
        Ok(Box::new(Self { handle, how: self.how, description: Arc::clone(&self.description) }))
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

    fn sync_all(&self) -> io::Result<()> {
        #[cfg(feature = "testing")]
        self.handle.volume.lock().record(self.handle.ino, || LoggedChange::Sync(Synced::All));
        Ok(())
    }

    fn sync_data(&self) -> io::Result<()> {
        #[cfg(feature = "testing")]
        self.handle.volume.lock().record(self.handle.ino, || LoggedChange::Sync(Synced::Data));
        Ok(())
    }
}
