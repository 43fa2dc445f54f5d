//! A backend that asks a [`Plan`] before each call that it passes on to another.

use std::any::Any;
use std::fs::TryLockError;
use std::io::{self, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::fault::Call;
use super::plan::Plan;
use crate::vfs::backend::{Create, Dir, DirRef, Entries, File, Node, Open, Replace};
use crate::{FileTimes, Metadata, Permissions};

#[derive(Debug)]
pub(super) struct FaultyDir {
    inner: DirRef,
    plan: Arc<Plan>,
}

impl FaultyDir {
    pub(super) fn wrap(inner: DirRef, plan: &Arc<Plan>) -> DirRef {
        Arc::new(Self { inner, plan: Arc::clone(plan) })
    }

    fn child<T: ?Sized>(&self, inner: Box<T>, name: &[u8]) -> Box<Faulty<T>> {
        Box::new(Faulty { inner, plan: Arc::clone(&self.plan), name: name.into() })
    }
}

/// The other end of a rename or link, as the inner backend knows it.
fn bare(dir: &dyn Dir) -> &dyn Dir {
    (dir as &dyn Any).downcast_ref::<FaultyDir>().map_or(dir, |faulty| &*faulty.inner)
}

impl Dir for FaultyDir {
    /// A name at a time, so that the calls are the same on every backend and kernel.
    fn takes_paths(&self) -> bool {
        false
    }

    fn fenced(self: Arc<Self>) -> DirRef {
        Self::wrap(self.inner.clone().fenced(), &self.plan)
    }

    fn host(&self) -> Option<&cap_std::fs::Dir> {
        self.inner.host()
    }

    fn open_dir(&self, name: &[u8]) -> io::Result<DirRef> {
        self.plan.admit(Call::Open, &[name])?;
        Ok(Self::wrap(self.inner.open_dir(name)?, &self.plan))
    }

    fn list(&self, name: &[u8]) -> io::Result<(DirRef, Entries)> {
        self.plan.admit(Call::List, &[name])?;
        let (dir, entries) = self.inner.list(name)?;
        Ok((Self::wrap(dir, &self.plan), entries))
    }

    fn open_file(&self, name: &[u8], how: Open) -> io::Result<Box<dyn File>> {
        let makes = how.create != Create::No && self.inner.metadata(name).is_err();
        self.plan.admit(if makes { Call::Create } else { Call::Open }, &[name])?;
        Ok(self.child(self.inner.open_file(name, how)?, name))
    }

    fn pin(&self, name: &[u8]) -> io::Result<Box<dyn Node>> {
        self.plan.admit(Call::Open, &[name])?;
        Ok(self.child(self.inner.pin(name)?, name))
    }

    fn metadata(&self, name: &[u8]) -> io::Result<Metadata> {
        self.plan.admit(Call::Metadata, &[name])?;
        self.inner.metadata(name)
    }

    fn read_link(&self, name: &[u8]) -> io::Result<PathBuf> {
        self.plan.admit(Call::ReadLink, &[name])?;
        self.inner.read_link(name)
    }

    fn create_dir(&self, name: &[u8]) -> io::Result<()> {
        self.plan.admit(Call::CreateDir, &[name])?;
        self.inner.create_dir(name)
    }

    fn symlink(&self, target: &Path, name: &[u8]) -> io::Result<()> {
        self.plan.admit(Call::Symlink, &[name])?;
        self.inner.symlink(target, name)
    }

    fn hard_link(&self, name: &[u8], to: &dyn Dir, to_name: &[u8]) -> io::Result<()> {
        self.plan.admit(Call::Link, &[name, to_name])?;
        self.inner.hard_link(name, bare(to), to_name)
    }

    fn rename(&self, name: &[u8], to: &dyn Dir, to_name: &[u8], how: Replace) -> io::Result<()> {
        self.plan.admit(Call::Rename, &[name, to_name])?;
        self.inner.rename(name, bare(to), to_name, how)
    }

    fn remove_file(&self, name: &[u8]) -> io::Result<()> {
        self.plan.admit(Call::Remove, &[name])?;
        self.inner.remove_file(name)
    }

    fn remove_dir(&self, name: &[u8]) -> io::Result<()> {
        self.plan.admit(Call::Remove, &[name])?;
        self.inner.remove_dir(name)
    }

    fn create_unnamed(&self, permissions: Permissions) -> io::Result<Option<Box<dyn File>>> {
        match self.plan.admit(Call::CreateUnnamed, &[]) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(None),
            admitted => admitted?,
        }
        Ok(self.inner.create_unnamed(permissions)?.map(|file| self.child(file, b"") as _))
    }

    fn link_unnamed(&self, file: &dyn File, name: &[u8]) -> io::Result<()> {
        self.plan.admit(Call::Link, &[name])?;
        let faulty = (file as &dyn Any).downcast_ref::<Faulty<dyn File>>();
        self.inner.link_unnamed(faulty.map_or(file, |faulty| &*faulty.inner), name)
    }

    fn sync(&self) -> io::Result<()> {
        self.plan.admit(Call::Sync, &[])?;
        self.inner.sync()
    }
}

/// A [`Node`] or a [`File`], with the name that it was opened by.
#[derive(Debug)]
struct Faulty<T: ?Sized> {
    inner: Box<T>,
    plan: Arc<Plan>,
    name: Box<[u8]>,
}

impl<T: ?Sized> Faulty<T> {
    fn admit(&self, call: Call) -> io::Result<&T> {
        self.plan.admit(call, &[&self.name]).map(|()| &*self.inner)
    }
}

impl<T: Node + ?Sized> Node for Faulty<T> {
    fn metadata(&self) -> io::Result<Metadata> {
        self.admit(Call::Metadata)?.metadata()
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        self.admit(Call::SetMetadata)?.set_permissions(permissions)
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        self.admit(Call::SetMetadata)?.set_times(times)
    }
}

/// It keeps the host's file to itself, or a copy would go round the faults.
impl File for Faulty<dyn File> {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.admit(Call::Read)?.read(buffer)
    }

    fn write(&self, data: &[u8]) -> io::Result<usize> {
        let count = self.plan.admit_bytes(Call::Write, &[&self.name], data.len())?;
        self.inner.write(&data[..count])
    }

    fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        self.admit(Call::Seek)?.seek(to)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.admit(Call::SetLen)?.set_len(len)
    }

    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        self.admit(Call::SetMetadata)?.set_owner(uid, gid)
    }

    fn sync_all(&self) -> io::Result<()> {
        self.admit(Call::Sync)?.sync_all()
    }

    fn sync_data(&self) -> io::Result<()> {
        self.admit(Call::Sync)?.sync_data()
    }

    fn try_lock(&self) -> Result<(), TryLockError> {
        self.inner.try_lock()
    }
}
