//! An open directory of an overlay.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::file::{BaseNode, FallThrough};
use super::import::Place;
use crate::error::OsError;
use crate::memory::dir::{Listing, MemoryDir};
use crate::memory::file::MemoryFile;
use crate::memory::imports::base_file;
use crate::memory::names::DirName;
use crate::memory::user::Need;
use crate::memory::volume::{Volume, VolumeState};
use crate::metadata::FileId;
use crate::tree::Ino;
use crate::vfs::backend::{
    Destination, DestinationDir, Dir, DirRef, DiskDir, Entries, File, ListedEntry, LookupError,
    Node, Open, Replace,
};
use crate::vfs::path;
use crate::{Metadata, Permissions};

#[derive(Debug)]
pub(in crate::memory) struct OverlayDir {
    /// Keeps the directory's inode alive or, if that is not imported yet, an ancestor's.
    held: Arc<MemoryDir>,
    /// Locked after the volume.
    place: Mutex<Place>,
    /// The same directory in the base. `None` if the overlay created it, or the base has lost it.
    base: Option<DirRef>,
}

/// Which layer answers for a path.
enum AnsweringLayer<'a> {
    /// No name on the path was changed. The place is that of the entry.
    Base(&'a DirRef, Place),
    /// The path is one name, in this imported directory.
    Memory(Ino),
    /// The path has several names, which must be taken one at a time.
    Mixed,
}

impl OverlayDir {
    pub(in crate::memory) fn new(dir: MemoryDir, base: Option<DirRef>) -> Self {
        Self {
            place: Mutex::new(Place { anchor: dir.0.ino, rest: Vec::new() }),
            held: Arc::new(dir),
            base,
        }
    }

    pub(in crate::memory) fn open_base_of(
        volume: &Volume,
        state: &VolumeState,
        dir: Ino,
    ) -> Option<DirRef> {
        volume.open_in_base(state, dir).ok()
    }

    fn volume(&self) -> &Arc<Volume> {
        &self.held.0.volume
    }

    fn place(&self) -> MutexGuard<'_, Place> {
        self.place.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn in_base(&self, base: DirRef, place: Place) -> Self {
        Self { held: self.held.clone(), place: Mutex::new(place), base: Some(base) }
    }

    /// Whether the base answers for `name` in the imported directory `dir`.
    fn falls_through(&self, state: &VolumeState, dir: Ino, name: &[u8]) -> io::Result<bool> {
        state.require(dir, Need::Search)?;
        let inode = state.tree.get(dir)?;
        let is_own = name == b"."
            || inode.children()?.contains_key(name)
            || state.imports.named(dir, name).is_some();
        Ok(self.base.is_some() && inode.nlink > 0 && !is_own)
    }

    fn layer(&self, path: &[u8]) -> io::Result<AnsweringLayer<'_>> {
        let (state, mut place) = (self.volume().lock(), self.place());
        let is_one_name = !path.contains(&b'/');
        if let Some(mut dir) = place.catch_up(&state) {
            for name in path.split(|&byte| byte == b'/') {
                if self.falls_through(&state, dir, name)? {
                    return Ok(self.base.as_ref().map_or(AnsweringLayer::Mixed, |base| {
                        AnsweringLayer::Base(base, place.join(path))
                    }));
                } else if is_one_name {
                    return Ok(AnsweringLayer::Memory(dir));
                }
                // The path has the same meaning in the base only past directories that were not moved.
                match state.tree.get(dir)?.children()?.get(name) {
                    Some(&(ino, kind))
                        if kind.is_dir() && state.imports.named(dir, name) == Some(ino) =>
                    {
                        dir = ino
                    }
                    _ => break,
                }
            }
            return Ok(AnsweringLayer::Mixed);
        }
        Ok(AnsweringLayer::Base(self.base.as_ref().ok_or(OsError::NoEntry)?, place.join(path)))
    }

    /// Opens the directory that holds the last name of `path`, a name at a time.
    fn parent_of<'p>(&self, path: &'p [u8]) -> Result<(Self, &'p [u8]), LookupError> {
        let (parent, last) = path::split_last(path);
        let step = |dir: &Self, name| match dir.open_child(name) {
            // The entry may be a symlink.
            Err(error) if error.is(OsError::NotDir) => Err(LookupError::ResolveAgain),
            opened => opened,
        };
        let mut names = parent.split(|&byte| byte == b'/');
        let first = step(self, names.next().unwrap_or_default())?;
        Ok((names.try_fold(first, |dir, name| step(&dir, name))?, last))
    }

    /// Calls `open` on the base's original of the imported inode `ino`, which was found in `dir`.
    fn open_origin<T>(
        &self,
        state: &VolumeState,
        (dir, ino): (Ino, Ino),
        open: impl FnOnce(&dyn Dir, &[u8]) -> Result<T, LookupError>,
    ) -> io::Result<T> {
        let origin = state.imports.origins.get(&ino).ok_or(OsError::NoEntry)?;
        let opened = match &self.base {
            Some(base) if ino == dir => open(&**base, b"."),
            Some(base) if origin.parent == dir => open(&**base, &origin.name),
            _ => open(&*self.volume().open_in_base(state, origin.parent)?, &origin.name),
        };
        // If a symlink has taken the original's place, the original is gone.
        opened.map_err(|error| match error {
            LookupError::ResolveAgain => OsError::NoEntry.into(),
            LookupError::Os(error) => error,
        })
    }

    fn open_child(&self, path: &[u8]) -> Result<Self, LookupError> {
        match self.layer(path)? {
            AnsweringLayer::Base(base, place) => Ok(self.in_base(base.open_dir(path)?, place)),
            AnsweringLayer::Mixed => {
                self.parent_of(path).and_then(|(dir, name)| dir.open_child(name))
            }
            AnsweringLayer::Memory(dir) => {
                let mut state = self.volume().lock();
                let ino = state.find(DirName { dir, name: path })?;
                state.tree.get(ino)?.children().map_err(LookupError::from_nofollow)?;
                let base = match self
                    .open_origin(&state, (dir, ino), |base, name| base.open_dir(name))
                {
                    Err(error) if OsError::NoEntry.is(&error) || OsError::NotDir.is(&error) => None,
                    opened => Some(opened?),
                };
                Ok(Self::new(MemoryDir(self.volume().hold(&mut state, ino)), base))
            }
        }
    }

    /// Imports this directory and, if the base has it, the entry `name`. Returns this directory in memory.
    fn prepare(&self, name: &[u8]) -> io::Result<MemoryDir> {
        let (mut state, mut place) = (self.volume().lock(), self.place());
        if let (None, Some(base)) = (place.catch_up(&state), &self.base)
            && !place.rest.contains(&b'/')
        {
            // The parent is imported, so no walk from the base's root is needed.
            state.import(place.anchor, &place.rest, &**base, b".")?;
        }
        let dir = self.volume().import_place(&mut state, &mut place)?;
        // The operation itself reports a directory that cannot be searched, in Linux's order of errors.
        if let (Ok(true), Some(base)) = (self.falls_through(&state, dir, name), &self.base) {
            state.import(dir, name, &**base, name)?;
        }
        Ok(MemoryDir(self.volume().hold(&mut state, dir)))
    }

    /// Like [`Self::prepare`] for an entry that is to be removed or replaced. If that is a directory,
    /// one of its entries is imported too, so that the tree alone shows whether it is empty.
    fn prepare_removal(&self, name: &[u8]) -> io::Result<MemoryDir> {
        let dir = self.prepare(name)?;
        let Some(child) = self.open_child(name).ok().filter(|_| name != b".") else {
            return Ok(dir);
        };
        let (Some(base), ino) = (&child.base, child.held.0.ino) else { return Ok(dir) };
        for entry in base.list(b".")?.1 {
            let (name, mut state) = (entry?.name, self.volume().lock());
            if !state.tree.get(ino)?.children()?.is_empty()
                || (state.imports.named(ino, &name).is_none()
                    && state.import(ino, &name, &**base, &name)?.is_some())
            {
                break;
            }
        }
        Ok(dir)
    }

    fn open_for_writing(&self, name: &[u8], how: Open) -> Result<Box<dyn File>, LookupError> {
        let dir = self.prepare(name)?;
        let (mut state, at) = (self.volume().lock(), DirName { dir: dir.0.ino, name });
        if let Ok(ino) = state.find(at)
            && state.imports.is_data_in_base(ino)
            && how.create != crate::vfs::backend::Create::New
            // A crash may undo the truncation, so a recording needs the old data all the same.
            && (!how.truncate || state.is_recorded())
        {
            state.require(ino, Need::Write)?;
            let source = self.open_origin(&state, (at.dir, ino), |base, name| {
                base.open_file(name, Open::READ)
            })?;
            state.import_data(ino, &*source)?;
        }
        let ino = state.open(at, how).map_err(LookupError::from_nofollow)?;
        state.detach_data(ino);
        Ok(Box::new(MemoryFile::new(self.volume().hold(&mut state, ino), how)))
    }

    fn pin_with(
        &self,
        path: &[u8],
        pin: impl Fn(&dyn Dir, &[u8]) -> Result<Box<dyn Node>, LookupError>,
    ) -> Result<Box<dyn Node>, LookupError> {
        match self.layer(path)? {
            AnsweringLayer::Base(base, place) => {
                Ok(Box::new(BaseNode::new(self.volume(), pin(&**base, path)?, place)?))
            }
            AnsweringLayer::Mixed => {
                self.parent_of(path).and_then(|(dir, name)| dir.pin_with(name, pin))
            }
            AnsweringLayer::Memory(_) => pin(&self.prepare(b".")?, path),
        }
    }
}

impl Dir for OverlayDir {
    fn takes_paths(&self) -> bool {
        self.volume().base.as_ref().is_some_and(|base| base.root.takes_paths())
    }

    fn no_xdev(self: Arc<Self>) -> DirRef {
        let Some(base) = &self.base else { return self };
        match base.clone().no_xdev() {
            narrowed if Arc::ptr_eq(&narrowed, base) => self,
            narrowed => Arc::new(self.in_base(narrowed, self.place().clone())),
        }
    }

    fn host(&self) -> Option<&DiskDir> {
        None
    }

    fn id(&self) -> io::Result<FileId> {
        match &self.base {
            Some(base) => Ok(FileId { volume: self.volume().id, ..base.id()? }),
            None => self.held.id(),
        }
    }

    fn open_dir(&self, path: &[u8]) -> Result<DirRef, LookupError> {
        Ok(Arc::new(self.open_child(path)?))
    }

    fn list(&self, path: &[u8]) -> Result<(DirRef, Entries), LookupError> {
        match self.layer(path)? {
            AnsweringLayer::Base(base, place) => {
                let (dir, entries) = base.list(path)?;
                Ok((Arc::new(self.in_base(dir, place)), entries))
            }
            AnsweringLayer::Mixed => self.parent_of(path).and_then(|(dir, name)| dir.list(name)),
            AnsweringLayer::Memory(_) => {
                let dir = self.open_child(path)?;
                let (state, ino) = (self.volume().lock(), dir.held.0.ino);
                let listed = state.require(ino, Need::Read).and_then(|()| state.tree.get(ino));
                let listed =
                    listed.and_then(|inode| Ok((inode.children()?.clone(), inode.nlink > 0)));
                let imported = state.imports.names.get(&ino).cloned().unwrap_or_default();
                drop(state);
                let (children, is_linked) = listed?;
                let base = dir
                    .base
                    .as_ref()
                    .filter(|_| is_linked)
                    .map(|base| base.list(b"."))
                    .transpose()?;
                let own = Listing::new(children.clone());
                let is_unchanged = move |entry: &io::Result<ListedEntry>| {
                    !entry.as_ref().is_ok_and(|it| {
                        children.contains_key(&*it.name) || imported.contains_key(&*it.name)
                    })
                };
                let unchanged =
                    base.into_iter().flat_map(|(_, entries)| entries).filter(is_unchanged);
                Ok((Arc::new(dir), Box::new(own.chain(unchanged))))
            }
        }
    }

    fn open_file(&self, path: &[u8], how: Open) -> Result<Box<dyn File>, LookupError> {
        if how.write && !path.contains(&b'/') {
            return self.open_for_writing(path, how);
        }
        match if how.write { AnsweringLayer::Mixed } else { self.layer(path)? } {
            AnsweringLayer::Base(base, place) => {
                let node = BaseNode::new(self.volume(), base.open_file(path, Open::READ)?, place)?;
                Ok(Box::new(FallThrough::new(node)?))
            }
            AnsweringLayer::Mixed => {
                self.parent_of(path).and_then(|(dir, name)| dir.open_file(name, how))
            }
            AnsweringLayer::Memory(dir) => {
                let mut state = self.volume().lock();
                let ino = state
                    .open(DirName { dir, name: path }, how)
                    .map_err(LookupError::from_nofollow)?;
                if !state.imports.is_data_in_base(ino) {
                    return Ok(Box::new(MemoryFile::new(self.volume().hold(&mut state, ino), how)));
                }
                let data = self.open_origin(&state, (dir, ino), |base, name| {
                    base.open_file(name, Open::READ)
                })?;
                let handle = self.volume().hold(&mut state, ino);
                drop(state);
                Ok(Box::new(FallThrough::new(BaseNode::imported(handle, data))?))
            }
        }
    }

    fn pin(&self, path: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        self.pin_with(path, |dir, name| dir.pin(name))
    }

    fn pin_entry(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        self.pin_with(name, |dir, name| dir.pin_entry(name))
    }

    fn metadata(&self, path: &[u8]) -> Result<Metadata, LookupError> {
        let volume = self.volume();
        match self.layer(path)? {
            AnsweringLayer::Base(base, _) => {
                let found = base.metadata(path)?;
                if found.nlink > 1 && !found.is_dir() {
                    // The file may have been changed through another of its names.
                    let state = volume.lock();
                    if let Some(&ino) = state.imports.files.get(&base_file(&found))
                        && let Ok(changed) = volume.metadata(&state, ino)
                    {
                        return Ok(changed);
                    }
                }
                Ok(Metadata { id: FileId { volume: volume.id, ..found.id }, ..found })
            }
            AnsweringLayer::Mixed => {
                self.parent_of(path).and_then(|(dir, name)| dir.metadata(name))
            }
            AnsweringLayer::Memory(dir) => {
                let state = volume.lock();
                let ino = state.find(DirName { dir, name: path })?;
                let mut found = volume.metadata(&state, ino)?;
                if state.imports.is_data_in_base(ino)
                    && let Ok(now) =
                        self.open_origin(&state, (dir, ino), |base, name| base.metadata(name))
                {
                    (found.len, found.blocks) = (now.len, now.blocks);
                }
                Ok(found)
            }
        }
    }

    fn read_link(&self, name: &[u8]) -> io::Result<PathBuf> {
        match self.layer(name)? {
            AnsweringLayer::Base(base, _) => base.read_link(name),
            _ => self.prepare(b".")?.read_link(name),
        }
    }

    fn create_dir(&self, name: &[u8], permissions: Permissions) -> io::Result<()> {
        self.prepare(name)?.create_dir(name, permissions)
    }

    fn symlink(&self, target: &Path, name: &[u8]) -> io::Result<()> {
        self.prepare(name)?.symlink(target, name)
    }

    fn destination<'a>(&'a self, name: &'a [u8]) -> io::Result<Destination<'a>> {
        let ino = self.prepare_removal(name)?.0.ino.0;
        Ok(Destination { dir: DestinationDir::Memory { volume: self.volume().id, ino }, name })
    }

    fn hard_link(&self, name: &[u8], to: Destination<'_>) -> io::Result<()> {
        self.prepare(name)?.hard_link(name, to)
    }

    fn rename(&self, name: &[u8], to: Destination<'_>, how: Replace) -> io::Result<()> {
        self.prepare(name)?.rename(name, to, how)
    }

    fn remove_file(&self, name: &[u8]) -> io::Result<()> {
        self.prepare(name)?.remove_file(name)
    }

    fn remove_dir(&self, name: &[u8]) -> io::Result<()> {
        self.prepare_removal(name)?.remove_dir(name)
    }

    fn create_unnamed(
        &self,
        name: &[u8],
        permissions: Permissions,
    ) -> io::Result<Option<Box<dyn File>>> {
        self.prepare(b".")?.create_unnamed(name, permissions)
    }

    fn sync(&self) -> io::Result<()> {
        self.open_file(b".", Open::READ)?.sync_all()
    }
}
