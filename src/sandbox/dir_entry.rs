//! One entry of a listing.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use super::open::open_at;
use super::{File, Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Open};
use crate::vfs::path;
use crate::vfs::resolve::{Ending, Last, Place, Reach, Site};
use crate::{Access, FileType, Metadata, Operation, Result};

/// The directory that some entries were listed from.
#[derive(Debug)]
pub(super) struct Folder {
    sandbox: Sandbox,
    path: PathBuf,
    depth: usize,
    site: Site<'static>,
    /// Weak, so that keeping entries keeps no descriptors.
    dir: Weak<dyn backend::Dir>,
}

impl Folder {
    pub(super) fn new(sandbox: &Sandbox, path: PathBuf, depth: usize, place: &Place<'_>) -> Self {
        let (site, dir) = (place.site.to_owned(), Arc::downgrade(&place.dir));
        Self { sandbox: sandbox.clone(), path, depth, site, dir }
    }
}

/// An entry from [`Sandbox::read_dir`] or [`Sandbox::walk`], as [`std::fs::DirEntry`].
///
/// It holds no descriptor, so any number can be kept. While the listing has its directory open,
/// [`metadata`](Self::metadata) and [`open`](Self::open) work from that handle. Afterwards they
/// resolve [`path`](Self::path) in the sandbox anew.
#[derive(Clone)]
pub struct DirEntry {
    folder: Arc<Folder>,
    path: PathBuf,
    file_type: FileType,
}

impl DirEntry {
    #[inline]
    pub(super) fn new(folder: Arc<Folder>, entry: &backend::Entry) -> Self {
        let mut path = PathBuf::with_capacity(folder.path.as_os_str().len() + 1 + entry.name.len());
        path.as_mut_os_string().push(&folder.path);
        path.push(path::to_os(&entry.name));
        Self { folder, path, file_type: entry.file_type }
    }

    /// The path that was listed, as the caller spelled it, joined with the names that lead here.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The entry's own name.
    pub fn file_name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// The type that it had when it was listed. A link is not followed.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    /// How far it is beneath the directory that was listed, whose own entries are at 1.
    pub fn depth(&self) -> usize {
        self.folder.depth + 1
    }

    /// The entry's metadata now. A link is not followed.
    pub fn metadata(&self) -> Result<Metadata> {
        self.act(Operation::SymlinkMetadata, Last::Keep, |place| place.examine(Access::Inspect))
    }

    /// [`Sandbox::open`] on this entry, without resolving its path again if that can be helped.
    pub fn open(&self) -> Result<File> {
        self.act(Operation::Open, Last::Follow, |place| {
            let file = open_at(place, Open::READ)?.file;
            File::new(&self.folder.sandbox, &self.path, place, file, Open::READ)
        })
    }

    fn act<T>(
        &self,
        operation: Operation,
        last: Last,
        act: impl Fn(&Place<'_>) -> Result<T, Cause>,
    ) -> Result<T> {
        let Folder { sandbox, site, dir, .. } = &*self.folder;
        sandbox.perform(operation, Intent::Look, &self.path, |call| {
            // A closure must hear where the entry is now, not where its directory was listed.
            if let Some(dir) = dir.upgrade().filter(|_| !site.rights().has_closures()) {
                let site = site.sibling(self.file_name().as_encoded_bytes());
                match act(&Place::new(call.view, &dir, site, Ending::Name)) {
                    Err(cause) if cause.is(OsError::Loop) => {}
                    result => return result,
                }
            }
            call.resolve(&self.path, last, Reach::Path, &act)
        })
    }
}

impl fmt::Debug for DirEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DirEntry").field(&self.path).finish()
    }
}
