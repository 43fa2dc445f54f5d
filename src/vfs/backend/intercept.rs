//! A backend that asks an [`Interceptor`] before each call that it passes on to another.

use std::any::Any;
use std::fmt::Debug;
use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::memory::MemoryFile;
use super::{Create, Dir, DirRef, Entries, File, LockKind, LookupError, Node, Open, Replace};
use crate::metadata::FileId;
use crate::vfs::lock::wait_hook;
use crate::{FileTimes, Metadata, Permissions};

/// A kind of call that a sandbox makes on its filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Opening an entry, or passing through a directory.
    Open,
    /// Opening a file that is thereby made.
    Create,
    /// Making a file that has no name yet, as `write_atomic` does. To
    /// [`Unsupported`](io::ErrorKind::Unsupported) here it responds by using a temporary name.
    CreateUnnamed,
    /// Making a directory.
    CreateDir,
    /// Making a symlink.
    Symlink,
    /// Giving a file a name, its first or another.
    Link,
    /// Renaming.
    Rename,
    /// Removing a name of any type.
    Remove,
    /// Starting to list a directory.
    List,
    /// Asking for metadata or extended attributes.
    Metadata,
    /// Reading a symlink's target.
    ReadLink,
    /// Reading from a file.
    Read,
    /// Writing to a file.
    Write,
    /// Moving a file's position.
    Seek,
    /// Cutting or extending an open file, or allocating space for it.
    SetLen,
    /// Setting permissions, times, the owner or an extended attribute.
    SetMetadata,
    /// Syncing a file or a directory.
    Sync,
}

/// Sees each call before it is made, and may fail it or cut it short.
pub(crate) trait Interceptor: Debug + Send + Sync {
    /// `names` are those of the entries that the call is on, and `count` the bytes that it would
    /// write. Gives how many it may write.
    fn before(&self, call: Call, names: &[&[u8]], count: usize) -> Result<usize, Injected>;

    /// Taking or releasing a file's lock, which is no [`Call`] and cannot be failed.
    fn before_locking(&self, _what: &str, _name: &[u8]) {}

    /// Whether one call may take a path of several names, where the backend can. If not, the calls
    /// are the same on every backend and kernel.
    fn allows_paths(&self) -> bool {
        false
    }
}

/// How an [`Interceptor`] fails a call.
pub(crate) struct Injected {
    pub(crate) error: io::Error,
    /// For the sync of a file: its unsynced data never reaches the disk.
    pub(crate) drops_data: bool,
}

impl dyn Interceptor {
    fn admit(&self, call: Call, names: &[&[u8]]) -> io::Result<()> {
        self.before(call, names, 0).map(drop).map_err(|injected| injected.error)
    }
}

#[derive(Debug)]
pub(crate) struct InterceptedDir {
    inner: DirRef,
    interceptor: Arc<dyn Interceptor>,
}

impl InterceptedDir {
    pub(crate) fn wrap(inner: DirRef, interceptor: &Arc<dyn Interceptor>) -> DirRef {
        Arc::new(Self { inner, interceptor: Arc::clone(interceptor) })
    }

    fn child<T: ?Sized>(&self, inner: Box<T>, name: &[u8]) -> Box<Intercepted<T>> {
        Box::new(Intercepted {
            inner,
            interceptor: Arc::clone(&self.interceptor),
            name: name.into(),
        })
    }
}

/// The other end of a rename or link, as the inner backend knows it.
fn bare(dir: &dyn Dir) -> &dyn Dir {
    (dir as &dyn Any).downcast_ref::<InterceptedDir>().map_or(dir, |wrapper| &*wrapper.inner)
}

fn bare_file(file: &dyn File) -> &dyn File {
    Intercepted::of(file).map_or(file, |wrapper| &*wrapper.inner)
}

/// Each once, unless it is empty.
fn distinct<'a>(first: &'a [u8], second: &'a [u8]) -> Vec<&'a [u8]> {
    let mut names = vec![first, second];
    names.dedup();
    names.retain(|name| !name.is_empty());
    names
}

impl Dir for InterceptedDir {
    fn takes_paths(&self) -> bool {
        self.interceptor.allows_paths() && self.inner.takes_paths()
    }

    fn no_xdev(self: Arc<Self>) -> DirRef {
        Self::wrap(self.inner.clone().no_xdev(), &self.interceptor)
    }

    fn host(&self) -> Option<&cap_std::fs::Dir> {
        self.inner.host()
    }

    fn id(&self) -> io::Result<FileId> {
        self.inner.id()
    }

    fn open_dir(&self, name: &[u8]) -> Result<DirRef, LookupError> {
        self.interceptor.admit(Call::Open, &[name])?;
        Ok(Self::wrap(self.inner.open_dir(name)?, &self.interceptor))
    }

    fn list(&self, name: &[u8]) -> Result<(DirRef, Entries), LookupError> {
        self.interceptor.admit(Call::List, &[name])?;
        let (dir, entries) = self.inner.list(name)?;
        Ok((Self::wrap(dir, &self.interceptor), entries))
    }

    fn open_file(&self, name: &[u8], how: Open) -> Result<Box<dyn File>, LookupError> {
        let makes = how.create != Create::No && self.inner.metadata(name).is_err();
        self.interceptor.admit(if makes { Call::Create } else { Call::Open }, &[name])?;
        Ok(self.child(self.inner.open_file(name, how)?, name))
    }

    fn pin(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        self.interceptor.admit(Call::Open, &[name])?;
        Ok(self.child(self.inner.pin(name)?, name))
    }

    fn pin_entry(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        self.interceptor.admit(Call::Open, &[name])?;
        Ok(self.child(self.inner.pin_entry(name)?, name))
    }

    fn metadata(&self, name: &[u8]) -> Result<Metadata, LookupError> {
        self.interceptor.admit(Call::Metadata, &[name])?;
        self.inner.metadata(name)
    }

    fn read_link(&self, name: &[u8]) -> io::Result<PathBuf> {
        self.interceptor.admit(Call::ReadLink, &[name])?;
        self.inner.read_link(name)
    }

    fn create_dir(&self, name: &[u8], permissions: Permissions) -> io::Result<()> {
        self.interceptor.admit(Call::CreateDir, &[name])?;
        self.inner.create_dir(name, permissions)
    }

    fn symlink(&self, target: &Path, name: &[u8]) -> io::Result<()> {
        self.interceptor.admit(Call::Symlink, &[name])?;
        self.inner.symlink(target, name)
    }

    fn hard_link(&self, name: &[u8], to: &dyn Dir, to_name: &[u8]) -> io::Result<()> {
        self.interceptor.admit(Call::Link, &[name, to_name])?;
        self.inner.hard_link(name, bare(to), to_name)
    }

    fn rename(&self, name: &[u8], to: &dyn Dir, to_name: &[u8], how: Replace) -> io::Result<()> {
        self.interceptor.admit(Call::Rename, &[name, to_name])?;
        self.inner.rename(name, bare(to), to_name, how)
    }

    fn remove_file(&self, name: &[u8]) -> io::Result<()> {
        self.interceptor.admit(Call::Remove, &[name])?;
        self.inner.remove_file(name)
    }

    fn remove_dir(&self, name: &[u8]) -> io::Result<()> {
        self.interceptor.admit(Call::Remove, &[name])?;
        self.inner.remove_dir(name)
    }

    fn create_unnamed(&self, permissions: Permissions) -> io::Result<Option<Box<dyn File>>> {
        self.create_unnamed_for(b"", permissions)
    }

    fn create_unnamed_for(
        &self,
        target: &[u8],
        permissions: Permissions,
    ) -> io::Result<Option<Box<dyn File>>> {
        match self.interceptor.admit(Call::CreateUnnamed, &distinct(target, b"")) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(None),
            admitted => admitted?,
        }
        let file = self.inner.create_unnamed_for(target, permissions)?;
        Ok(file.map(|file| self.child(file, target) as _))
    }

    fn create_temporary_for(
        &self,
        target: &[u8],
        name: &[u8],
        how: Open,
    ) -> Result<Box<dyn File>, LookupError> {
        self.interceptor.admit(Call::Create, &[name, target])?;
        Ok(self.child(self.inner.create_temporary_for(target, name, how)?, target))
    }

    fn link_unnamed(&self, file: &dyn File, name: &[u8]) -> io::Result<()> {
        let target = Intercepted::of(file).map_or(&[][..], |wrapper| &wrapper.name);
        self.interceptor.admit(Call::Link, &distinct(name, target))?;
        self.inner.link_unnamed(bare_file(file), name)
    }

    fn copy_acl(&self, name: &[u8], to: &dyn File) -> io::Result<()> {
        self.inner.copy_acl(name, bare_file(to))
    }

    fn sync(&self) -> io::Result<()> {
        self.interceptor.admit(Call::Sync, &[])?;
        self.inner.sync()
    }
}

/// A [`Node`] or a [`File`], with the name that it was opened by or is to replace.
#[derive(Debug)]
struct Intercepted<T: ?Sized> {
    inner: Box<T>,
    interceptor: Arc<dyn Interceptor>,
    name: Box<[u8]>,
}

impl<T: ?Sized> Intercepted<T> {
    fn admit(&self, call: Call) -> io::Result<&T> {
        self.interceptor.admit(call, &[&self.name]).map(|()| &*self.inner)
    }
}

impl Intercepted<dyn File> {
    fn of(file: &dyn File) -> Option<&Self> {
        (file as &dyn Any).downcast_ref()
    }

    /// The part of `data` that may be written.
    fn admit_write<'a>(&self, data: &'a [u8]) -> io::Result<&'a [u8]> {
        let count = self.interceptor.before(Call::Write, &[&self.name], data.len());
        Ok(&data[..count.map_err(|injected| injected.error)?])
    }

    fn admit_sync(&self) -> io::Result<&dyn File> {
        let Err(injected) = self.interceptor.before(Call::Sync, &[&self.name], 0) else {
            return Ok(&*self.inner);
        };
        let layers = std::iter::successors(Some(self), |outer| Self::of(&*outer.inner));
        let innermost = layers.last().and_then(|wrapper| MemoryFile::of(&*wrapper.inner));
        if let Some(file) = innermost.filter(|_| injected.drops_data) {
            file.drop_unsynced_data();
        }
        Err(injected.error)
    }
}

impl<T: Node + ?Sized> Node for Intercepted<T> {
    fn metadata(&self) -> io::Result<Metadata> {
        self.admit(Call::Metadata)?.metadata()
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        self.admit(Call::SetMetadata)?.set_permissions(permissions)
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        self.admit(Call::SetMetadata)?.set_times(times)
    }

    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        self.admit(Call::SetMetadata)?.set_owner(uid, gid)
    }

    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.admit(Call::Metadata)?.get_xattr(name)
    }

    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        self.admit(Call::SetMetadata)?.set_xattr(name, value)
    }

    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
        self.admit(Call::SetMetadata)?.remove_xattr(name)
    }

    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        self.admit(Call::Metadata)?.list_xattrs()
    }
}

/// It keeps the host's file to itself, or a copy would go round the interceptor.
impl File for Intercepted<dyn File> {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.admit(Call::Read)?.read(buffer)
    }

    fn write(&self, data: &[u8]) -> io::Result<usize> {
        self.inner.write(self.admit_write(data)?)
    }

    fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        self.admit(Call::Seek)?.seek(to)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.admit(Call::SetLen)?.set_len(len)
    }

    fn sync_all(&self) -> io::Result<()> {
        self.admit_sync()?.sync_all()
    }

    fn sync_data(&self) -> io::Result<()> {
        self.admit_sync()?.sync_data()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.admit(Call::Read)?.read_at(buffer, offset)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        self.inner.write_at(self.admit_write(data)?, offset)
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.admit(Call::SetLen)?.allocate(offset, len)
    }

    fn try_clone(&self) -> io::Result<Box<dyn File>> {
        let (interceptor, name) = (Arc::clone(&self.interceptor), self.name.clone());
        Ok(Box::new(Self { inner: self.inner.try_clone()?, interceptor, name }))
    }

    fn lock(&self, kind: LockKind) -> io::Result<()> {
        self.interceptor.before_locking("Lock", &self.name);
        let Some(wait) = wait_hook() else { return self.inner.lock(kind) };
        loop {
            match self.inner.try_lock(kind) {
                Err(TryLockError::WouldBlock) => wait(),
                result => return Ok(result?),
            }
        }
    }

    fn try_lock(&self, kind: LockKind) -> Result<(), TryLockError> {
        self.interceptor.before_locking("TryLock", &self.name);
        self.inner.try_lock(kind)
    }

    fn unlock(&self) -> io::Result<()> {
        self.interceptor.before_locking("Unlock", &self.name);
        self.inner.unlock()
    }
}
