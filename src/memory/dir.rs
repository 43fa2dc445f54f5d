//! An open directory in memory.

use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::MemoryFile;
use super::names::DirName;
use super::user::Need;
use super::volume::{Handle, Volume, VolumeState};
use crate::error::OsError;
use crate::metadata::FileId;
use crate::tree::{Body, Children, Ino};
use crate::vfs::backend::{
    Destination, DestinationDir, Dir, DirRef, DiskDir, Entries, File, ListedEntry, LookupError,
    Node, Open, Replace,
};
use crate::vfs::path;
use crate::{Metadata, Permissions};

#[derive(Debug)]
pub(super) struct MemoryDir(pub(super) Handle);

impl MemoryDir {
    fn at<'a>(&self, name: &'a [u8]) -> DirName<'a> {
        DirName { dir: self.0.ino, name }
    }

    /// Finds or makes an inode and holds it, with no other thread in between.
    fn hold(&self, find: impl FnOnce(&mut VolumeState) -> io::Result<Ino>) -> io::Result<Handle> {
        let mut state = self.0.volume.lock();
        let ino = find(&mut state)?;
        Ok(self.0.volume.hold(&mut state, ino))
    }
}

impl Volume {
    /// Fails with `EXDEV` unless `to` is on this volume.
    pub(super) fn own<'a>(&self, to: Destination<'a>) -> io::Result<DirName<'a>> {
        match to.dir {
            DestinationDir::Memory { volume, ino } if volume == self.id => {
                Ok(DirName { dir: Ino(ino), name: to.name })
            }
            _ => Err(OsError::CrossDevice.into()),
        }
    }
}

impl Dir for MemoryDir {
    fn takes_paths(&self) -> bool {
        false
    }

    fn no_xdev(self: Arc<Self>) -> DirRef {
        self
    }

    fn host(&self) -> Option<&DiskDir> {
        None
    }

    fn id(&self) -> io::Result<FileId> {
        Ok(self.0.id)
    }

    fn open_dir(&self, name: &[u8]) -> Result<DirRef, LookupError> {
        let handle = self.hold(|state| {
            let ino = state.find(self.at(name))?;
            state.tree.get(ino)?.children().map(|_| ino)
        });
        Ok(Arc::new(Self(handle.map_err(LookupError::from_nofollow)?)))
    }

    fn list(&self, name: &[u8]) -> Result<(DirRef, Entries), LookupError> {
        let mut state = self.0.volume.lock();
        let ino = state.find(self.at(name))?;
        let children = state.tree.get(ino)?.children().map_err(LookupError::from_nofollow)?.clone();
        state.require(ino, Need::Read)?;
        let dir = Arc::new(Self(self.0.volume.hold(&mut state, ino)));
        Ok((dir, Box::new(Listing::new(children))))
    }

    fn open_file(&self, name: &[u8], how: Open) -> Result<Box<dyn File>, LookupError> {
        let handle = self.hold(|state| state.open(self.at(name), how));
        Ok(Box::new(MemoryFile::new(handle.map_err(LookupError::from_nofollow)?, how)))
    }

    fn pin(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        let handle = self.hold(|state| state.find_target(self.at(name)));
        Ok(Box::new(handle.map_err(LookupError::from_nofollow)?))
    }

    fn pin_entry(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        Ok(Box::new(self.hold(|state| state.find(self.at(name)))?))
    }

    fn metadata(&self, name: &[u8]) -> Result<Metadata, LookupError> {
        let state = self.0.volume.lock();
        Ok(self.0.volume.metadata(&state, state.find(self.at(name))?)?)
    }

    fn read_link(&self, name: &[u8]) -> io::Result<PathBuf> {
        let state = self.0.volume.lock();
        match &state.tree.get(state.find(self.at(name))?)?.body {
            Body::Symlink(target) => Ok(target.to_path_buf()),
            _ => Err(OsError::Invalid.into()),
        }
    }

    fn create_dir(&self, name: &[u8], permissions: Permissions) -> io::Result<()> {
        self.0.volume.lock().create_dir(self.at(name), permissions.mode())
    }

    fn symlink(&self, target: &Path, name: &[u8]) -> io::Result<()> {
        // The kernel counts the closing NUL.
        if target.as_os_str().len() >= path::MAX_LEN {
            return Err(OsError::NameTooLong.into());
        }
        let (body, permissions) = (Body::Symlink(target.into()), Permissions::from_mode(0o777));
        self.0.volume.lock().create(self.at(name), body, permissions).map(drop)
    }

    fn destination<'a>(&'a self, name: &'a [u8]) -> io::Result<Destination<'a>> {
        let dir = DestinationDir::Memory { volume: self.0.volume.id, ino: self.0.ino.0 };
        Ok(Destination { dir, name })
    }

    fn hard_link(&self, name: &[u8], to: Destination<'_>) -> io::Result<()> {
        let mut state = self.0.volume.lock();
        let ino = state.find(self.at(name))?;
        state.link(ino, self.0.volume.own(to)?)
    }

    fn rename(&self, name: &[u8], to: Destination<'_>, how: Replace) -> io::Result<()> {
        self.0.volume.lock().rename(self.at(name), self.0.volume.own(to)?, how)
    }

    fn remove_file(&self, name: &[u8]) -> io::Result<()> {
        self.0.volume.lock().remove_file(self.at(name))
    }

    fn remove_dir(&self, name: &[u8]) -> io::Result<()> {
        self.0.volume.lock().remove_dir(self.at(name))
    }

    fn create_unnamed(
        &self,
        _: &[u8],
        permissions: Permissions,
    ) -> io::Result<Option<Box<dyn File>>> {
        let handle = self.hold(|state| state.create_unnamed(self.0.ino, permissions.mode()))?;
        Ok(Some(Box::new(MemoryFile::new(handle, Open { read: true, ..Open::CREATE }))))
    }

    fn sync(&self) -> io::Result<()> {
        MemoryFile::new(self.hold(|state| state.open(self.at(b"."), Open::READ))?, Open::READ)
            .sync_all()
    }
}

/// The entries that a directory had when it was opened, in the byte order of their names.
pub(super) struct Listing {
    children: Children,
    /// The name that came last. Every name sorts after the empty one.
    last: Vec<u8>,
}

impl Listing {
    pub(super) fn new(children: Children) -> Self {
        Self { children, last: Vec::new() }
    }
}

impl Iterator for Listing {
    type Item = io::Result<ListedEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        let after = (Bound::Excluded(&*self.last), Bound::Unbounded);
        let (name, &(_, file_type)) = self.children.range::<[u8], _>(after).next()?;
        let name = name.to_vec();
        self.last.clone_from(&name);
        Some(Ok(ListedEntry { name, file_type, ino: 0 }))
    }
}
