//! An open file on disk.

use std::fs::{self, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use super::{on_disk, os, xattr};
use crate::vfs::backend::{Destination, File, LockKind, Node};
use crate::{FileTimes, FileType, Metadata, Permissions};

#[derive(Debug)]
pub(crate) struct DiskFile {
    pub(in crate::vfs) file: fs::File,
    pub(super) is_known_regular: bool,
}

impl DiskFile {
    pub(super) fn new(file: fs::File) -> Self {
        Self { file, is_known_regular: false }
    }
}

impl Node for DiskFile {
    fn metadata(&self) -> io::Result<Metadata> {
        os::file_metadata(&self.file)
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        #[cfg(unix)]
        let host = std::os::unix::fs::PermissionsExt::from_mode(permissions.mode());
        #[cfg(not(unix))]
        let host = {
            let mut host = self.file.metadata()?.permissions();
            host.set_readonly(permissions.readonly());
            host
        };
        self.file.set_permissions(host)
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        let host = fs::FileTimes::new();
        let host = times.accessed.map_or(host, |time| host.set_accessed(time));
        self.file.set_times(times.modified.map_or(host, |time| host.set_modified(time)))
    }

    #[cfg(unix)]
    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        std::os::unix::fs::fchown(&self.file, uid, gid)
    }

    #[cfg(not(unix))]
    fn set_owner(&self, _: Option<u32>, _: Option<u32>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        xattr::XattrTarget::File(&self.file).get(name)
    }

    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        xattr::XattrTarget::File(&self.file).set(name, value)
    }

    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
        xattr::XattrTarget::File(&self.file).remove(name)
    }

    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        xattr::XattrTarget::File(&self.file).list()
    }
}

impl File for DiskFile {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.file).read(buffer)
    }

    fn write(&self, data: &[u8]) -> io::Result<usize> {
        (&self.file).write(data)
    }

    fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        (&self.file).seek(to)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.file.set_len(len)
    }

    fn sync_all(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    fn sync_data(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::read_at(&self.file, buffer, offset);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_read(&self.file, buffer, offset);
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::write_at(&self.file, data, offset);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_write(&self.file, data, offset);
    }

    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};
        let end = offset.saturating_add(len);
        // On macOS, rustix emulates `fallocate` and then sets the length, which would truncate a
        // longer file.
        if cfg!(target_vendor = "apple") && end <= self.type_and_len()?.1 {
            return Ok(());
        }
        let allocate = || fallocate(&self.file, FallocateFlags::empty(), offset, len);
        Ok(rustix::io::retry_on_intr(allocate)?)
    }

    #[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
    fn allocate(&self, _: u64, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    fn next_data(&self, Range { start: offset, end: len }: Range<u64>) -> Option<Range<u64>> {
        use rustix::fs::{SeekFrom, seek};
        match seek(&self.file, SeekFrom::Data(offset)) {
            Ok(start) if start < len => {
                let end = seek(&self.file, SeekFrom::Hole(start)).ok()?;
                (offset <= start && start < end).then(|| start..end.min(len))
            }
            Ok(_) | Err(rustix::io::Errno::NXIO) => Some(len..len),
            Err(_) => None,
        }
    }

    #[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
    fn next_data(&self, _: Range<u64>) -> Option<Range<u64>> {
        None
    }

    fn link(&self, to: Destination<'_>) -> io::Result<()> {
        let (dir, name) = on_disk(to)?;
        os::link_unnamed(&self.file, dir, &name)
    }

    fn try_clone(&self) -> io::Result<Box<dyn File>> {
        Ok(Box::new(Self { file: self.file.try_clone()?, ..*self }))
    }

    fn lock(&self, kind: LockKind) -> io::Result<()> {
        match kind {
            LockKind::Shared => self.file.lock_shared(),
            LockKind::Exclusive => self.file.lock(),
        }
    }

    fn try_lock(&self, kind: LockKind) -> Result<(), TryLockError> {
        match kind {
            LockKind::Shared => self.file.try_lock_shared(),
            LockKind::Exclusive => self.file.try_lock(),
        }
    }

    fn unlock(&self) -> io::Result<()> {
        self.file.unlock()
    }

    fn is_known_regular(&self) -> bool {
        self.is_known_regular
    }

    fn type_and_len(&self) -> io::Result<(FileType, u64)> {
        os::type_and_len(&self.file)
    }

    fn host(&self) -> Option<&Self> {
        Some(self)
    }
}
