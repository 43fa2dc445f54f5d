//! Getting into directories whose modes keep their owner out, and setting those modes afterwards.

use std::io;
use std::sync::Arc;

use crate::error::Cause;
use crate::vfs::backend::{Dir, DirRef};
use crate::vfs::path;
use crate::vfs::resolve::{Mount, Place, Site};
use crate::{Access, FileType, Permissions};

const READ_AND_SEARCH: u32 = 0o500;
const WRITE: u32 = 0o200;
const SEARCH: u32 = 0o100;

/// The mode of a directory that is being worked in.
pub(super) struct DirMode {
    pub(super) found: Permissions,
    pub(super) wanted: Permissions,
    pub(super) now: Permissions,
}

impl DirMode {
    /// Lets the owner list and enter the directory at `place`.
    pub(super) fn open(place: &Place<'_>, found: Permissions, wanted: Permissions) -> Self {
        let mut mode = Self { found, wanted, now: found };
        if cfg!(unix) && found.mode() & READ_AND_SEARCH != READ_AND_SEARCH {
            mode.unlock(&**place.dir, place);
        }
        mode
    }

    /// To be called before the entry at `place` is made in this directory or removed from it.
    pub(super) fn allow_change_of(&mut self, place: &Place<'_>) {
        if self.now.mode() & WRITE == 0 {
            self.unlock(&**place.dir, &place.sibling(b"."));
        }
    }

    /// A failure is not reported here: the step that needs the access may still succeed, as it does
    /// for root, and otherwise has the better error.
    fn unlock(&mut self, dir: &dyn Dir, site: &Site<'_>) {
        let open = Permissions::from_mode(self.now.mode() | READ_AND_SEARCH | WRITE);
        if set_dir_mode(dir, site, open).is_ok() {
            self.now = open;
        }
    }

    /// Whether the wanted mode would cut off the way to what is inside.
    pub(super) fn bars_passage(&self) -> bool {
        self.wanted.mode() & SEARCH == 0
    }
}

pub(super) fn set_dir_mode(
    dir: &dyn Dir,
    site: &Site<'_>,
    permissions: Permissions,
) -> Result<(), Cause> {
    site.judge(Access::Write, FileType::Dir)?;
    let node = dir.pin(&site.name)?;
    if !node.metadata()?.is_dir() {
        return Err(crate::snapshot::scope::changed_meanwhile());
    }
    Ok(node.set_permissions(permissions)?)
}

/// The way back to an entry, that holds no descriptor.
pub(super) struct Bookmark {
    pub(super) mount: Arc<Mount>,
    within: Vec<u8>,
}

impl Bookmark {
    /// `None` if it lies so deep that one for each entry would outgrow the tree.
    pub(super) fn new(site: &Site<'_>) -> Option<Self> {
        let within = Some(site.within()).filter(|within| within.len() <= path::MAX_LEN)?;
        Some(Self { mount: Arc::clone(&site.mount), within })
    }

    /// The entry's directory, and its name there.
    pub(super) fn reopen(&self) -> io::Result<(DirRef, &[u8])> {
        let (parent, name) = path::split_last(&self.within);
        let top = DirRef::clone(&self.mount.dir);
        let dir = path::names(parent).try_fold(top, |dir, name| dir.open_dir(name))?;
        Ok((dir, if name.is_empty() { b"." } else { name }))
    }
}
