//! The inodes of a filesystem, as a plain value that snapshots and the memory backend share. It holds
//! no handle, and nothing here checks a permission.
//!
//! The table is flat: a directory holds numbers, not its children. So no depth of directories makes
//! anything recurse, not even a drop.

mod contents;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rpds::RedBlackTreeMapSync;

pub(crate) use self::contents::Contents;
#[cfg(feature = "testing")]
pub(crate) use self::contents::PAGE;
use crate::error::OsError;
use crate::metadata::Timestamp;
use crate::{FileType, Permissions};

/// What it takes to keep a name of any length, and the inode that it may be the first name of.
pub(crate) const NAME_COST: u64 = 512;

/// 2000-01-01T00:00:00Z.
const FIRST_SECOND: i64 = 946_684_800;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ino(pub(crate) u64);

impl Ino {
    pub(crate) const ROOT: Self = Self(1);
}

pub(crate) type Name = Box<[u8]>;

/// A directory's entries. Each has its type, so that a listing needs nothing else.
pub(crate) type Children = RedBlackTreeMapSync<Name, (Ino, FileType)>;

#[derive(Clone, Debug)]
pub(crate) enum Body {
    File(Contents),
    Dir {
        parent: Ino,
        children: Children,
    },
    Symlink(Arc<Path>),
    /// A FIFO, socket or device. Only a snapshot or an overlay of the disk has these.
    Special(FileType),
}

impl Body {
    pub(crate) fn empty_dir(parent: Ino) -> Self {
        Self::Dir { parent, children: Children::default() }
    }

    pub(crate) fn file_type(&self) -> FileType {
        match self {
            Self::File(_) => FileType::File,
            Self::Dir { .. } => FileType::Dir,
            Self::Symlink(_) => FileType::Symlink,
            Self::Special(file_type) => *file_type,
        }
    }

    /// The length of a file, or of a link's target.
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::File(contents) => contents.len(),
            Self::Symlink(target) => target.as_os_str().len() as u64,
            _ => 0,
        }
    }

    /// The memory that it stands for, without a directory's names.
    pub(crate) fn cost(&self) -> u64 {
        match self {
            Self::File(contents) => contents.cost(),
            _ => self.len(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl Owner {
    /// Owns every file of `Sandbox::memory`.
    pub(crate) const DEFAULT: Self = Self { uid: 1000, gid: 1000 };
}

#[derive(Clone, Debug)]
pub(crate) struct Inode {
    pub(crate) body: Body,
    pub(crate) permissions: Permissions,
    pub(crate) owner: Owner,
    /// Zero once it has no name. A directory's counts its own `.` and its subdirectories' `..`.
    pub(crate) nlink: u64,
    /// Shared only with its own copies, whereas its number comes up again after a restore.
    pub(crate) lineage: u64,
    pub(crate) accessed: Timestamp,
    pub(crate) modified: Timestamp,
    pub(crate) changed: Timestamp,
    pub(crate) created: Timestamp,
    pub(crate) xattrs: Xattrs,
}

/// Extended attributes, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Xattrs {
    pub(crate) values: RedBlackTreeMapSync<Name, Box<[u8]>>,
    cost: u64,
}

impl Xattrs {
    pub(crate) fn cost_of(value: &[u8]) -> u64 {
        NAME_COST + value.len() as u64
    }

    pub(crate) fn set(&mut self, name: &[u8], value: &[u8]) {
        self.remove(name);
        self.cost += Self::cost_of(value);
        self.values.insert_mut(name.into(), value.into());
    }

    pub(crate) fn remove(&mut self, name: &[u8]) -> bool {
        self.cost -= self.values.get(name).map_or(0, |old| Self::cost_of(old));
        self.values.remove_mut(name)
    }
}

impl Inode {
    /// The memory that it stands for, without a directory's names.
    pub(crate) fn cost(&self) -> u64 {
        self.body.cost() + self.xattrs.cost
    }

    /// What a snapshot compares and restores besides the mode.
    pub(crate) fn attributes(&self) -> crate::vfs::Attributes {
        let xattrs = self.xattrs.values.iter().map(|(name, value)| (name.to_vec(), value.to_vec()));
        crate::vfs::Attributes { modified: self.modified, owner: None, xattrs: xattrs.collect() }
    }

    pub(crate) fn children(&self) -> io::Result<&Children> {
        match &self.body {
            Body::Dir { children, .. } => Ok(children),
            Body::Symlink(_) => Err(OsError::Loop.into()),
            _ => Err(OsError::NotDir.into()),
        }
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.body.file_type().is_dir()
    }

    /// Takes the mode, the times and the extended attributes of `source`.
    #[cfg(feature = "testing")]
    pub(crate) fn copy_attributes(&mut self, source: &Self) {
        (self.permissions, self.xattrs) = (source.permissions, source.xattrs.clone());
        (self.accessed, self.modified) = (source.accessed, source.modified);
        self.owner = source.owner;
    }

    /// The type, the mode and the extended attributes.
    #[cfg(feature = "testing")]
    pub(crate) fn hash_attributes(&self, hasher: &mut impl std::hash::Hasher) {
        use std::hash::Hash;
        (self.body.file_type(), self.permissions, self.xattrs.values.size()).hash(hasher);
        self.xattrs.values.iter().for_each(|xattr| xattr.hash(hasher));
    }
}

#[derive(Clone, Debug)]
pub(crate) struct InodeTree {
    inodes: RedBlackTreeMapSync<Ino, Inode>,
    next: Ino,
    /// The time of the latest change.
    pub(crate) now: Timestamp,
    cost: u64,
}

impl InodeTree {
    /// With only a root.
    pub(crate) fn new() -> Self {
        let now = Timestamp { seconds: FIRST_SECOND, nanos: 0 };
        let mut tree = Self { inodes: Default::default(), next: Ino::ROOT, now, cost: 0 };
        let root = tree.add(Body::empty_dir(Ino::ROOT), Permissions::from_mode(0o755));
        tree.edit(root, |root| root.nlink = 2);
        tree
    }

    /// The memory that it stands for.
    pub(crate) fn cost(&self) -> u64 {
        self.cost
    }

    pub(crate) fn get(&self, ino: Ino) -> io::Result<&Inode> {
        Ok(self.find(ino).ok_or(OsError::NoEntry)?)
    }

    pub(crate) fn find(&self, ino: Ino) -> Option<&Inode> {
        self.inodes.get(&ino)
    }

    /// Sets an inode's time of modification to the clock's.
    #[cfg(feature = "testing")]
    pub(crate) fn touch(&mut self, ino: Ino) {
        let now = self.now;
        self.edit(ino, |inode| inode.modified = now);
    }

    /// Changes an inode, if there is one, and keeps the cost up to date.
    pub(crate) fn edit<T>(&mut self, ino: Ino, change: impl FnOnce(&mut Inode) -> T) -> Option<T> {
        let inode = self.inodes.get_mut(&ino)?;
        self.cost -= inode.cost();
        let result = change(inode);
        self.cost += inode.cost();
        // Not every change moves the clock, but each must show.
        let nanos = (inode.changed.nanos + 1).min(999_999_999);
        inode.changed = self.now.max(Timestamp { nanos, ..inode.changed });
        Some(result)
    }

    /// Makes an inode that has no name yet.
    pub(crate) fn add(&mut self, body: Body, permissions: Permissions) -> Ino {
        static LINEAGES: AtomicU64 = AtomicU64::new(0);
        let (ino, now, lineage) = (self.next, self.now, LINEAGES.fetch_add(1, Relaxed));
        self.next.0 += 1;
        self.cost += body.cost();
        let inode = Inode {
            body,
            permissions,
            owner: Owner::DEFAULT,
            nlink: 0,
            lineage,
            accessed: now,
            modified: now,
            changed: now,
            created: now,
            xattrs: Xattrs::default(),
        };
        self.inodes.insert_mut(ino, inode);
        ino
    }

    /// Like [`Self::add`], for an inode that must have the number `ino`.
    #[cfg(feature = "testing")]
    pub(crate) fn add_as(&mut self, ino: Ino, body: Body) {
        let next = std::mem::replace(&mut self.next, ino);
        self.add(body, Permissions::from_mode(0));
        self.next = self.next.max(next);
    }

    /// With the clock and the next number of `later`, so that it can take in any of its inodes.
    #[cfg(feature = "testing")]
    pub(crate) fn with_counters_of(self, later: &Self) -> Self {
        Self { next: later.next, now: later.now, ..self }
    }

    /// Inserts an inode exactly as it is, or replaces the one that has this number.
    pub(crate) fn put(&mut self, ino: Ino, inode: Inode) {
        self.cost -= self.find(ino).map_or(0, Inode::cost);
        self.cost += inode.cost();
        self.inodes.insert_mut(ino, inode);
    }

    /// Adds a name to `dir` without changing any time, or the link count of `ino`. An overlay uses
    /// this for an entry that was there all along.
    pub(crate) fn attach(&mut self, dir: Ino, name: &[u8], ino: Ino) {
        let Some(file_type) = self.find(ino).map(|inode| inode.body.file_type()) else { return };
        if let Some(Inode { body: Body::Dir { children, .. }, nlink, .. }) =
            self.inodes.get_mut(&dir)
        {
            children.insert_mut(name.into(), (ino, file_type));
            *nlink += u64::from(file_type.is_dir());
            self.cost += NAME_COST;
        }
    }

    pub(crate) fn inos(&self) -> impl Iterator<Item = Ino> {
        self.inodes.keys().copied()
    }

    /// Drops an inode if it has no name.
    pub(crate) fn reclaim(&mut self, ino: Ino) {
        if let Some(inode) = self.inodes.get(&ino).filter(|inode| inode.nlink == 0) {
            self.cost -= inode.cost();
            self.inodes.remove_mut(&ino);
        }
    }

    /// Gives `ino` a name that is free in `dir`.
    pub(crate) fn link(&mut self, dir: Ino, name: &[u8], ino: Ino) {
        let named = self.edit(ino, |inode| {
            inode.nlink += 1;
            if let Body::Dir { parent, .. } = &mut inode.body {
                *parent = dir;
                inode.nlink = inode.nlink.max(2);
            }
            inode.body.file_type()
        });
        let Some(file_type) = named else { return };
        self.cost += NAME_COST;
        self.edit_dir(dir, |children, nlink| {
            children.insert_mut(name.into(), (ino, file_type));
            *nlink += u64::from(file_type.is_dir());
        });
    }

    /// Takes away a name that `ino` has in `dir`. The inode stays until it is reclaimed.
    pub(crate) fn unlink(&mut self, dir: Ino, name: &[u8], ino: Ino) {
        let unnamed = self.edit(ino, |inode| {
            let last = inode.is_dir() && inode.nlink == 2;
            inode.nlink -= if last { 2 } else { 1 };
            inode.is_dir()
        });
        let Some(is_dir) = unnamed else { return };
        self.cost -= NAME_COST;
        self.edit_dir(dir, |children, nlink| {
            children.remove_mut(name);
            *nlink -= u64::from(is_dir);
        });
    }

    fn edit_dir(&mut self, dir: Ino, change: impl FnOnce(&mut Children, &mut u64)) {
        let now = self.now;
        self.edit(dir, |inode| {
            if let Body::Dir { children, .. } = &mut inode.body {
                change(children, &mut inode.nlink);
                inode.modified = now;
            }
        });
    }

    /// Whether the directory `dir` is `ancestor`, or lies beneath it.
    pub(crate) fn is_within(&self, mut dir: Ino, ancestor: Ino) -> bool {
        while dir != ancestor && dir != Ino::ROOT {
            match self.inodes.get(&dir) {
                Some(Inode { body: Body::Dir { parent, .. }, .. }) => dir = *parent,
                _ => break,
            }
        }
        dir == ancestor
    }
}
