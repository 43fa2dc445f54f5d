//! A backend that asks an [`Interceptor`] before each call that it passes on to another.

use std::any::Any;
use std::fmt::Debug;
use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Create, Dir, DirRef, Entries, File, LockKind, LookupError, Node, Open, Replace};
use crate::metadata::FileId;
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
    fn before(&self, call: Call, names: &[&[u8]], count: usize) -> io::Result<usize>;
}

impl dyn Interceptor {
    fn admit(&self, call: Call, names: &[&[u8]]) -> io::Result<()> {
        self.before(call, names, 0).map(drop)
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

impl Dir for InterceptedDir {
    /// A name at a time, so that the calls are the same on every backend and kernel.
    fn takes_paths(&self) -> bool {
        false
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
        match self.interceptor.admit(Call::CreateUnnamed, &[]) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(None),
            admitted => admitted?,
        }
        Ok(self.inner.create_unnamed(permissions)?.map(|file| self.child(file, b"") as _))
    }

    fn link_unnamed(&self, file: &dyn File, name: &[u8]) -> io::Result<()> {
        self.interceptor.admit(Call::Link, &[name])?;
        let wrapper = (file as &dyn Any).downcast_ref::<Intercepted<dyn File>>();
        self.inner.link_unnamed(wrapper.map_or(file, |wrapper| &*wrapper.inner), name)
    }

    fn sync(&self) -> io::Result<()> {
        self.interceptor.admit(Call::Sync, &[])?;
        self.inner.sync()
    }
}

/// A [`Node`] or a [`File`], with the name that it was opened by.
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
        let count = self.interceptor.before(Call::Write, &[&self.name], data.len())?;
        self.inner.write(&data[..count])
    }

    fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        self.admit(Call::Seek)?.seek(to)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.admit(Call::SetLen)?.set_len(len)
    }

    fn sync_all(&self) -> io::Result<()> {
        self.admit(Call::Sync)?.sync_all()
    }

    fn sync_data(&self) -> io::Result<()> {
        self.admit(Call::Sync)?.sync_data()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.admit(Call::Read)?.read_at(buffer, offset)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        let count = self.interceptor.before(Call::Write, &[&self.name], data.len())?;
        self.inner.write_at(&data[..count], offset)
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.admit(Call::SetLen)?.allocate(offset, len)
    }

    fn try_clone(&self) -> io::Result<Box<dyn File>> {
        let (interceptor, name) = (Arc::clone(&self.interceptor), self.name.clone());
        Ok(Box::new(Self { inner: self.inner.try_clone()?, interceptor, name }))
    }

    fn lock(&self, kind: LockKind) -> io::Result<()> {
        self.inner.lock(kind)
    }

    fn try_lock(&self, kind: LockKind) -> Result<(), TryLockError> {
        self.inner.try_lock(kind)
    }

    fn unlock(&self) -> io::Result<()> {
        self.inner.unlock()
    }
}
