//! The empty file that is opened in place of a masked one.

use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::ops::Range;

use super::{Destination, File, LockKind, Node};
use crate::error::OsError;
use crate::{FileTimes, Metadata, Permissions};

/// A read-only file of length 0 that has the masked file's other metadata. It shares no data and no
/// locks with the masked file.
#[derive(Clone, Debug)]
pub(in crate::vfs) struct EmptyFile(Metadata);

impl EmptyFile {
    pub(in crate::vfs) fn like(masked: Metadata) -> Self {
        Self(Metadata { len: 0, blocks: 0, ..masked })
    }
}

impl Node for EmptyFile {
    fn metadata(&self) -> io::Result<Metadata> {
        Ok(self.0.clone())
    }

    fn set_permissions(&self, _: Permissions) -> io::Result<()> {
        Err(OsError::BadHandle.into())
    }

    fn set_times(&self, _: FileTimes) -> io::Result<()> {
        Err(OsError::BadHandle.into())
    }

    fn set_owner(&self, _: Option<u32>, _: Option<u32>) -> io::Result<()> {
        Err(OsError::BadHandle.into())
    }

    fn get_xattr(&self, _: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn set_xattr(&self, _: &[u8], _: &[u8]) -> io::Result<()> {
        Err(OsError::BadHandle.into())
    }

    fn remove_xattr(&self, _: &[u8]) -> io::Result<bool> {
        Err(OsError::BadHandle.into())
    }

    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }
}

impl File for EmptyFile {
    fn read(&self, _: &mut [u8]) -> io::Result<usize> {
        Ok(0)
    }

    fn read_at(&self, _: &mut [u8], _: u64) -> io::Result<usize> {
        Ok(0)
    }

    fn seek(&self, _: SeekFrom) -> io::Result<u64> {
        Ok(0)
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
        Ok(())
    }

    fn sync_data(&self) -> io::Result<()> {
        Ok(())
    }

    fn next_data(&self, _: Range<u64>) -> Option<Range<u64>> {
        None
    }

    fn link(&self, _: Destination<'_>) -> io::Result<()> {
        Err(OsError::BadHandle.into())
    }

    fn try_clone(&self) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.clone()))
    }

    fn lock(&self, _: LockKind) -> io::Result<()> {
        Ok(())
    }

    fn try_lock(&self, _: LockKind) -> Result<(), TryLockError> {
        Ok(())
    }

    fn unlock(&self) -> io::Result<()> {
        Ok(())
    }
}
