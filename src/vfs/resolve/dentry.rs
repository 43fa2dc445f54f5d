//! [`Dentry`], a name in an open directory, which the resolver passes to an operation.

use std::path::PathBuf;
use std::sync::Arc;

use super::dir::OwnedDirPath;
use super::{Dir, Mount, MountTable, OwnedRealPath, RealPath};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{DirRef, LookupError, Node};
use crate::vfs::path;
use crate::{Access, FileType, Metadata};

/// How a path ends. The kernel treats each kind of ending differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::vfs) enum Ending {
    Name,
    /// The path ends in a name followed by a slash.
    Slash,
    /// The path ends in `.`, or is the absolute path of a top-level mount.
    Dot,
    DotDot,
    /// The path names one of the sandbox's mount points.
    Mount,
}

/// A name in an open directory. As with Linux's `dentry`, a file with that name need not exist.
///
/// The methods here only inspect the entry. Anything else requires [`authorize`](Self::authorize).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dentry<'a> {
    pub(super) dir: &'a DirRef,
    pub(super) path: RealPath<'a>,
    pub(in crate::vfs) ending: Ending,
}

impl<'a> std::ops::Deref for Dentry<'a> {
    type Target = RealPath<'a>;

    #[inline(always)]
    fn deref(&self) -> &RealPath<'a> {
        &self.path
    }
}

impl<'a> Dentry<'a> {
    /// Returns the entry `name` in `dir`. If the sandbox has a mount there, returns that mount's
    /// root.
    #[inline]
    pub(super) fn new(
        mounts: &'a MountTable,
        dir: Dir<'a>,
        name: &'a [u8],
        ending: Ending,
    ) -> Self {
        match mounts.covering(dir.path.location, name) {
            Some(mount) => Self::root_of(mount),
            None => Self { ending, ..Self::ignoring_mounts(dir, name) },
        }
    }

    /// Returns the entry `name` in `dir`. The caller must know that the sandbox has no mount there.
    #[inline(always)]
    pub(super) fn ignoring_mounts(dir: Dir<'a>, name: &'a [u8]) -> Self {
        Self { dir: dir.handle, path: RealPath { parent: dir.path, name }, ending: Ending::Name }
    }

    pub(in crate::vfs) fn root_of(mount: &'a Arc<Mount>) -> Self {
        Self {
            ending: Ending::Mount,
            ..Self::ignoring_mounts(Dir::root_of(mount), mount.root_name())
        }
    }

    /// Returns the directory that contains this entry.
    pub(crate) fn parent(&self) -> Self {
        self.sibling(b".", Ending::Dot)
    }

    pub(in crate::vfs) fn sibling<'b>(&self, name: &'b [u8], ending: Ending) -> Dentry<'b>
    where
        'a: 'b,
    {
        Dentry { dir: self.dir, path: RealPath { parent: self.path.parent, name }, ending }
    }

    /// The entry `name` in the same directory.
    pub(crate) fn beside<'b>(&self, name: &'b [u8]) -> Dentry<'b>
    where
        'a: 'b,
    {
        self.sibling(name, self.ending)
    }

    pub(in crate::vfs) fn to_owned_dentry(self) -> OwnedDentry {
        OwnedDentry {
            dir: self.dir.clone(),
            path: OwnedRealPath::new(&self.path),
            ending: self.ending,
        }
    }

    /// Calls `act` on a copy of this entry whose lookups fail with `EXDEV` instead of crossing one
    /// of the host's mount points.
    pub(in crate::vfs) fn with_no_xdev<T>(&self, act: impl FnOnce(&Dentry<'_>) -> T) -> T {
        act(&Dentry { dir: &self.dir.clone().no_xdev(), ..*self })
    }

    /// Returns whether the path ended in an ordinary name, and not in `.`, `..` or a mount point.
    pub(in crate::vfs) fn is_entry(&self) -> bool {
        matches!(self.ending, Ending::Name | Ending::Slash)
    }

    /// Returns the entry's metadata, as `lstat` does, without a policy check. Use it only to choose
    /// a check or an error. The result must not be returned to the sandbox's user.
    #[inline(always)]
    pub(in crate::vfs) fn peek(&self) -> Result<Metadata, LookupError> {
        self.dir.metadata(self.name())
    }

    /// Like [`Self::peek`], but runs `call` on the parent directory to inspect the entry.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(in crate::vfs) fn peek_with<T>(
        &self,
        call: impl FnOnce(&dyn crate::vfs::backend::Dir) -> T,
    ) -> Result<T, Cause> {
        self.with_path_locked(|| call(&**self.dir))
    }

    /// Returns the same entry as if the path had no trailing slash.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(in crate::vfs) fn without_slash(self) -> Self {
        Self { ending: if self.is_entry() { Ending::Name } else { self.ending }, ..self }
    }

    /// Returns the target if the entry is a symlink, so that the resolver can follow it.
    pub(super) fn link_target(&self) -> Option<PathBuf> {
        self.dir.read_link(self.name()).ok()
    }

    /// Returns the entry's metadata, as `lstat` does, if the policy allows `access` to it. An entry
    /// that is missing or cannot be examined is checked as a regular file, so that a refusal does
    /// not reveal whether the name exists.
    #[inline(always)]
    pub(in crate::vfs) fn stat(&self, access: Access) -> Result<Metadata, Cause> {
        let found = self.with_path_locked(|| self.peek())?;
        self.check(access, found.as_ref().map_or(FileType::File, |found| found.file_type))?;
        match found? {
            found if found.is_file() && self.is_masked() => {
                Ok(Metadata { len: 0, blocks: 0, ..found })
            }
            found => Ok(found),
        }
    }

    /// Like [`Self::stat`], for an operation that follows symlinks. For a symlink, it returns
    /// [`Cause::ResolveAgain`] so that the resolver follows the link.
    #[inline(always)]
    pub(in crate::vfs) fn stat_target(&self, access: Access) -> Result<Metadata, Cause> {
        match self.stat(access)? {
            found if found.is_symlink() && self.is_masked() => {
                Ok(Metadata { file_type: FileType::File, len: 0, blocks: 0, ..found })
            }
            found if found.is_symlink() => Err(Cause::ResolveAgain),
            found => Ok(found),
        }
    }

    /// Opens the inode as `O_PATH` does, if the policy allows changing it. The caller makes the
    /// change through the returned `Node`, so the inode that was checked is the inode that is
    /// changed. Unless the inode is a directory, the caller must first use `ops::hard_links` to
    /// check its other hard links.
    pub(in crate::vfs) fn pin_for_change(&self) -> Result<(Box<dyn Node>, Metadata), Cause> {
        self.check_not_temporary()?;
        let pinned = self.with_path_locked(|| self.dir.pin(self.name()))?;
        let pinned = pinned.and_then(|node| Ok((node.metadata()?, node)));
        let file_type = pinned.as_ref().map_or(FileType::File, |(found, _)| found.file_type);
        self.check(Access::Write, file_type)?;
        let (found, node) = pinned?;
        Ok((node, found))
    }

    /// Refuses to change `found`, the file opened at this entry, if it has several hard links and
    /// `no_hard_link_writes` is set. Returns [`Cause::ResolveAgain`] if this name may have been
    /// unlinked when `found` was read, since the link count would then be too low.
    pub(in crate::vfs) fn check_links(&self, found: &Metadata) -> Result<(), Cause> {
        self.restrictions().check_links(found)?;
        // A link count of 1 does not prove that this is the file's only name. If this name was
        // unlinked just before the count was read, the one remaining name may be outside the
        // sandbox. So confirm that this name still leads to the file.
        let must_be_here = self.restrictions().no_hard_link_writes
            || (found.nlink == 1 && !found.is_dir() && self.mount().copies_shared_files());
        if !must_be_here {
            return Ok(());
        }
        match self.peek() {
            Ok(now) if now.id == found.id && is_same_link_state(&now, found) => Ok(()),
            Err(error) if !error.is(OsError::NoEntry) => Err(error.into()),
            _ => Err(Cause::ResolveAgain),
        }
    }

    /// Fails if the parent directory cannot be searched.
    pub(in crate::vfs) fn expect_searchable(&self) -> Result<(), Cause> {
        Ok(self.dir.metadata(b".").map(drop)?)
    }

    /// Fails as Linux does when a link or file is to be created at a path that ends in a slash,
    /// `.`, `..` or a mount point.
    pub(in crate::vfs) fn expect_new_name(&self) -> Result<(), Cause> {
        match self.ending {
            Ending::Name => Ok(()),
            Ending::Slash => self.peek().map_err(Cause::from).and(Err(OsError::Exists.into())),
            _ => Err(OsError::Exists.into()),
        }
    }
}

/// Returns whether a file was neither linked nor unlinked between the `stat` results `a` and `b`.
/// `link` and `unlink` change the `ctime` but not the `mtime`. If both times changed, the change is
/// attributed to a write.
fn is_same_link_state(a: &Metadata, b: &Metadata) -> bool {
    a.is_dir() || (a.nlink == b.nlink && (a.changed == b.changed || a.modified != b.modified))
}

/// A [`Dentry`] that keeps its directory open.
#[derive(Debug)]
pub(crate) struct OwnedDentry {
    dir: DirRef,
    path: OwnedRealPath,
    ending: Ending,
}

impl OwnedDentry {
    pub(crate) fn as_dentry(&self) -> Dentry<'_> {
        Dentry { dir: &self.dir, path: self.path.as_path(), ending: self.ending }
    }
}

/// A saved path from which an entry can be reopened. It does not keep the entry's directory open.
pub(crate) struct Bookmark {
    mount: Arc<Mount>,
    path_in_mount: Vec<u8>,
}

impl Bookmark {
    /// Returns `None` if the entry's path is [`path::MAX_LEN`] bytes or longer. In so deep a tree,
    /// a bookmark for each entry would take more memory than the tree itself.
    pub(crate) fn new(entry: &RealPath<'_>) -> Option<Self> {
        let fits = entry.parent.path_in_mount().len() + entry.name.len() < path::MAX_LEN;
        fits.then(|| Self {
            mount: Arc::clone(entry.mount()),
            path_in_mount: entry.path_in_mount(),
        })
    }

    pub(in crate::vfs) fn at(mount: &Arc<Mount>, path_in_mount: &[u8]) -> Self {
        Self { mount: Arc::clone(mount), path_in_mount: path_in_mount.to_vec() }
    }

    pub(crate) fn shares_mount_with(&self, other: &RealPath<'_>) -> bool {
        Arc::ptr_eq(&self.mount, other.mount())
    }

    /// Reopens the entry's directory, without following symlinks.
    pub(crate) fn reopen(&self) -> Result<OwnedDentry, Cause> {
        let root = Dir::root_of(&self.mount).path;
        let (parent, name) = path::split_last(&self.path_in_mount);
        let to_parent = RealPath { parent: root, name: parent };
        let (location, state) = (to_parent.location(), to_parent.check_search(FileType::Dir)?);
        let (name, ending) =
            if name.is_empty() { (&b"."[..], Ending::Mount) } else { (name, Ending::Name) };
        let dir = self.mount.open_dir(parent)?;
        let parent = OwnedDirPath { mount: self.mount.clone(), location, state, moves: root.moves };
        Ok(OwnedDentry { dir, path: OwnedRealPath { parent, name: name.to_vec() }, ending })
    }
}
