//! Copying entries from the base into an overlay's tree. An import changes nothing that a caller sees.

use std::io;

use crate::error::OsError;
use crate::memory::imports::{Origin, base_file};
use crate::memory::volume::{Volume, VolumeState};
use crate::tree::{Body, Contents, Ino, Inode, InodeTree, NAME_COST, Owner, Xattrs};
use crate::vfs::backend::{Dir, DirRef, File, LookupError, Open};
use crate::{FileType, Metadata};

/// An entry of the base that may not be imported yet: a path from a directory that is.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub(super) anchor: Ino,
    /// Empty if the entry is `anchor` itself.
    pub(super) rest: Vec<u8>,
}

impl Place {
    pub(super) fn join(&self, path: &[u8]) -> Self {
        let rest = if path == b"." {
            self.rest.clone()
        } else {
            crate::vfs::path::append(&self.rest, path)
        };
        Self { anchor: self.anchor, rest }
    }

    /// Moves the anchor down past each name that has been imported since. Returns the entry's inode
    /// once the entry itself has been.
    pub(super) fn catch_up(&mut self, state: &VolumeState) -> Option<Ino> {
        let mut passed = 0;
        for name in self.rest.split(|&byte| byte == b'/') {
            let Some(ino) = state.imports.named(self.anchor, name) else { break };
            (self.anchor, passed) = (ino, passed + name.len() + 1);
        }
        self.rest.drain(..passed.min(self.rest.len()));
        self.rest.is_empty().then_some(self.anchor)
    }
}

impl Volume {
    /// Opens the base's directory that `dir` was imported from.
    pub(super) fn open_in_base(&self, state: &VolumeState, dir: Ino) -> io::Result<DirRef> {
        let root = self.base.as_ref().filter(|_| state.imports.origins.contains_key(&dir));
        let root = root.ok_or(OsError::NoEntry)?.root.clone();
        Ok(state
            .imports
            .base_path(dir)
            .into_iter()
            .try_fold(root, |dir, name| dir.open_dir(name))?)
    }

    /// Imports the entry at `place` and the directories above it.
    pub(super) fn import_place(
        &self,
        state: &mut VolumeState,
        place: &mut Place,
    ) -> io::Result<Ino> {
        if let Some(ino) = place.catch_up(state) {
            return Ok(ino);
        }
        let (mut base, mut ino) = (self.open_in_base(state, place.anchor)?, place.anchor);
        let mut names = place.rest.split(|&byte| byte == b'/').peekable();
        while let Some(name) = names.next() {
            ino = state.import(ino, name, &*base, name)?.ok_or(OsError::NoEntry)?;
            if names.peek().is_some() {
                base = base.open_dir(name)?;
            }
        }
        Ok(ino)
    }
}

impl VolumeState {
    /// Applies an import to the tree, and to the tree at the start of each recording.
    fn in_every_tree(&mut self, import: impl Fn(&mut InodeTree)) {
        import(&mut self.tree);
        #[cfg(feature = "testing")]
        self.taps.iter_mut().for_each(|tap| import(&mut tap.start));
    }

    pub(super) fn import_root(&mut self, base: &dyn Dir, found: Metadata) -> io::Result<()> {
        let inode = copy_inode(self.tree.get(Ino::ROOT)?, Ino::ROOT, base, b".", &found)?;
        self.tree.put(Ino::ROOT, inode);
        self.add_origin(Ino::ROOT, Ino::ROOT, b"", found);
        Ok(())
    }

    /// Imports the entry `source` of `base` as `name` in `dir`. Returns `None` if there is no such entry.
    pub(super) fn import(
        &mut self,
        dir: Ino,
        name: &[u8],
        base: &dyn Dir,
        source: &[u8],
    ) -> io::Result<Option<Ino>> {
        let found = match base.metadata(source) {
            Err(error) if error.is(OsError::NoEntry) || error.is(OsError::NameTooLong) => {
                return Ok(None);
            }
            found => found?,
        };
        // An entry that the overlay has created hides one that the base has gained since.
        if self.tree.get(dir)?.children()?.contains_key(name) {
            return Err(OsError::NoEntry.into());
        }
        let (is_dir, linked) =
            (found.is_dir(), self.imports.files.get(&base_file(&found)).copied());
        let linked = linked
            .filter(|ino| self.imports.origins.get(ino).is_some_and(|it| it.links_in_base > 0));
        self.admit(2 * NAME_COST)?;
        let ino = match linked {
            Some(ino) => ino,
            None => {
                let ino = self.tree.add(Body::Special(found.file_type), found.permissions);
                let inode = copy_inode(self.tree.get(ino)?, dir, base, source, &found);
                self.tree.reclaim(ino);
                let inode = inode?;
                self.admit(2 * NAME_COST + inode.cost())?;
                self.in_every_tree(|tree| tree.put(ino, inode.clone()));
                self.add_origin(ino, dir, name, found);
                ino
            }
        };
        self.in_every_tree(|tree| tree.attach(dir, name, ino));
        self.imports.add_name(dir, name, ino);
        if let Some(origin) = self.imports.origins.get_mut(if is_dir { &dir } else { &ino }) {
            origin.links_in_base = origin.links_in_base.saturating_sub(1);
        }
        Ok(Some(ino))
    }

    fn add_origin(&mut self, ino: Ino, parent: Ino, name: &[u8], found: Metadata) {
        if !found.is_dir() {
            self.imports.files.insert_mut(base_file(&found), ino);
        }
        // A directory's link count includes its own name and its `.`.
        let links_in_base = found.nlink.saturating_sub(if found.is_dir() { 2 } else { 0 });
        let origin = Origin {
            parent,
            name: name.into(),
            is_data_in_base: found.is_file(),
            links_in_base,
            xattrs: self.tree.find(ino).map(|inode| inode.xattrs.clone()).unwrap_or_default(),
            found,
        };
        self.imports.origins.insert_mut(ino, origin);
    }

    /// Copies the data of the imported file `ino` from `source`, its original in the base.
    pub(super) fn import_data(&mut self, ino: Ino, source: &dyn File) -> io::Result<()> {
        let found = source.metadata()?;
        if found.blocks.saturating_mul(512).min(found.len) > self.room() || !found.is_file() {
            return Err(if found.is_file() { OsError::NoSpace } else { OsError::NoEntry }.into());
        }
        let (mut contents, mut offset) = (Contents::default(), 0);
        let mut buffer = vec![0; found.len.min(64 << 10) as usize];
        'file: while offset < found.len {
            let data = source.next_data(offset..found.len).unwrap_or(offset..found.len);
            offset = data.start;
            while offset < data.end {
                let wanted = (data.end - offset).min(buffer.len() as u64) as usize;
                let count = source.read_at(&mut buffer[..wanted], offset)?;
                if contents.write_at(offset, &buffer[..count], self.room() - contents.cost())
                    < count
                {
                    return Err(OsError::NoSpace.into());
                } else if count == 0 {
                    break 'file;
                }
                offset += count as u64;
            }
        }
        contents.set_len(offset);
        self.in_every_tree(|tree| {
            let Some(inode) = tree.find(ino) else { return };
            tree.put(ino, Inode { body: Body::File(contents.clone()), ..inode.clone() });
        });
        self.detach_data(ino);
        Ok(())
    }

    /// From now on, the data of `ino` is what the tree holds.
    pub(super) fn detach_data(&mut self, ino: Ino) {
        self.imports
            .origins
            .get_mut(&ino)
            .into_iter()
            .for_each(|origin| origin.is_data_in_base = false);
    }
}

/// Returns `blank` with the type and attributes of the entry `name` of `base`. A regular file is left
/// as one hole.
fn copy_inode(
    blank: &Inode,
    parent: Ino,
    base: &dyn Dir,
    name: &[u8],
    found: &Metadata,
) -> io::Result<Inode> {
    let body = match found.file_type {
        FileType::Dir => Body::empty_dir(parent),
        FileType::Symlink => Body::Symlink(base.read_link(name)?.into()),
        FileType::File => {
            let mut hole = Contents::default();
            hole.set_len(found.len);
            Body::File(hole)
        }
        special => Body::Special(special),
    };
    Ok(Inode {
        body,
        permissions: found.permissions,
        owner: Owner { uid: found.uid, gid: found.gid },
        nlink: if found.is_dir() { 2 } else { found.nlink.max(1) },
        lineage: blank.lineage,
        accessed: found.accessed,
        modified: found.modified,
        changed: found.changed.unwrap_or(found.modified),
        created: found.created.unwrap_or(found.modified),
        xattrs: copy_xattrs(base, name, found.file_type)?,
    })
}

/// Attributes that this process may not read are left out.
fn copy_xattrs(base: &dyn Dir, name: &[u8], file_type: FileType) -> io::Result<Xattrs> {
    let mut xattrs = Xattrs::default();
    let mut copy = || {
        let node = match base.open_file(name, Open::READ) {
            Err(error) if error.is(OsError::Access) => base.pin(name)?,
            opened => opened?,
        };
        for name in node.list_xattrs()? {
            node.get_xattr(&name)?.into_iter().for_each(|value| xattrs.set(&name, &value));
        }
        Ok::<_, LookupError>(())
    };
    use io::ErrorKind::{PermissionDenied, Unsupported};
    match matches!(file_type, FileType::File | FileType::Dir).then(&mut copy).unwrap_or(Ok(())) {
        Err(LookupError::Os(error)) if matches!(error.kind(), PermissionDenied | Unsupported) => {
            Ok(xattrs)
        }
        copied => Ok(copied.map(|()| xattrs)?),
    }
}
