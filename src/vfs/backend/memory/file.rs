//! An open file in memory.

use std::any::Any;
use std::io::{self, SeekFrom};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::contents::Contents;
use super::journal::Synced;
use super::tree::{Body, Ino};
use super::volume::{Handle, OWNER, State};
use crate::error::OsError;
use crate::vfs::backend::{File, Node, Open};
use crate::{FileTimes, Metadata, Permissions};

/// The greatest offset, as on tmpfs.
const MAX_OFFSET: u64 = i64::MAX as u64;

#[derive(Debug)]
pub(crate) struct MemoryFile {
    pub(super) handle: Handle,
    how: Open,
    /// Used only under the volume's lock.
    position: AtomicU64,
}

impl MemoryFile {
    pub(super) fn new(handle: Handle, how: Open) -> Self {
        Self { handle, how, position: AtomicU64::new(0) }
    }

    pub(crate) fn of(file: &dyn File) -> Option<&Self> {
        (file as &dyn Any).downcast_ref()
    }

    /// All of the file, in pages that are shared with it.
    pub(crate) fn contents(&self) -> io::Result<Contents> {
        self.start(self.how.read, 0)?;
        match &self.handle.volume.lock().tree.get(self.handle.ino)?.body {
            Body::File(contents) => Ok(contents.clone()),
            _ => Err(OsError::IsDir.into()),
        }
    }

    /// The inverse of [`Self::contents`].
    pub(crate) fn set_contents(&self, contents: &Contents) -> io::Result<()> {
        self.start(self.how.write, 0)?;
        let (mut state, ino) = (self.handle.volume.lock(), self.handle.ino);
        state.admit(contents.cost().saturating_sub(state.tree.get(ino)?.body.cost()))?;
        state.set_len(ino, 0);
        state.tree.edit(ino, |inode| inode.body = Body::File(contents.clone()));
        Ok(())
    }

    /// Where a transfer of `count` bytes starts, if the file is open for it.
    fn start(&self, allowed: bool, count: usize) -> io::Result<u64> {
        match self.position.load(Relaxed) {
            _ if !allowed => Err(OsError::BadHandle.into()),
            position if count as u64 > MAX_OFFSET - position => Err(OsError::Invalid.into()),
            position => Ok(position),
        }
    }
}

impl State {
    pub(super) fn set_len(&mut self, ino: Ino, len: u64) {
        self.note_cut(ino, len);
        let now = self.tree.tick();
        self.tree.edit(ino, |inode| {
            if let Body::File(contents) = &mut inode.body {
                contents.set_len(len);
                inode.modified = now;
            }
        });
    }

    /// Writes as much as there is room for.
    fn write_at(&mut self, ino: Ino, offset: u64, data: &[u8]) -> io::Result<usize> {
        let (room, now) = (self.room(), self.tree.tick());
        let written = self.tree.edit(ino, |inode| {
            let Body::File(contents) = &mut inode.body else { return 0 };
            inode.modified = now;
            contents.write_at(offset, data, room)
        });
        Ok(written.filter(|&count| count > 0).ok_or(OsError::NoSpace)?)
    }
}

impl Node for MemoryFile {
    fn metadata(&self) -> io::Result<Metadata> {
        self.handle.metadata()
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        self.handle.set_permissions(permissions)
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        self.handle.set_times(times)
    }
}

impl File for MemoryFile {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = self.handle.volume.lock();
        let start = self.start(self.how.read, buffer.len())?;
        let Body::File(contents) = &state.tree.get(self.handle.ino)?.body else {
            return Err(OsError::IsDir.into());
        };
        let count = contents.read_at(start, buffer);
        self.position.store(start + count as u64, Relaxed);
        Ok(count)
    }

    fn write(&self, data: &[u8]) -> io::Result<usize> {
        let (mut state, ino) = (self.handle.volume.lock(), self.handle.ino);
        let mut start = self.start(self.how.write, data.len())?;
        if data.is_empty() {
            return Ok(0);
        }
        if self.how.append {
            start = state.tree.get(ino)?.body.len();
        }
        let fitting = (MAX_OFFSET - start).min(data.len() as u64) as usize;
        if fitting == 0 {
            return Err(OsError::TooLarge.into());
        }
        let count = state.write_at(ino, start, &data[..fitting])?;
        self.position.store(start + count as u64, Relaxed);
        Ok(count)
    }

    fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        let state = self.handle.volume.lock();
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => self.position.load(Relaxed).checked_add_signed(step),
            SeekFrom::End(step) => {
                state.tree.get(self.handle.ino)?.body.len().checked_add_signed(step)
            }
        };
        let position = position.filter(|&offset| offset <= MAX_OFFSET).ok_or(OsError::Invalid)?;
        self.position.store(position, Relaxed);
        Ok(position)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        if !self.how.write || len > MAX_OFFSET {
            return Err(OsError::Invalid.into());
        }
        self.handle.volume.lock().set_len(self.handle.ino, len);
        Ok(())
    }

    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let is_same = [uid, gid].into_iter().flatten().all(|id| id == OWNER);
        if is_same { Ok(()) } else { Err(OsError::NotPermitted.into()) }
    }

    fn sync_all(&self) -> io::Result<()> {
        self.handle.volume.lock().note_synced(self.handle.ino, Synced::All);
        Ok(())
    }

    fn sync_data(&self) -> io::Result<()> {
        self.handle.volume.lock().note_synced(self.handle.ino, Synced::Data);
        Ok(())
    }
}
