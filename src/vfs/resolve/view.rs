//! The tree that a handle sees: its mounts, each with a location and rights.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use crate::error::{Cause, ErrorKind};
use crate::vfs::backend::{DirRef, disk};
use crate::vfs::path;
use crate::vfs::policy::Rights;

/// One directory handle, and where it appears.
#[derive(Clone, Debug)]
pub(crate) struct Mount {
    /// Absolute, without a trailing slash.
    pub(crate) location: Vec<u8>,
    pub(crate) role: Role,
    pub(crate) dir: DirRef,
    pub(crate) rights: Rights,
    /// Where the directory was on the host when it was opened.
    pub(crate) opened_at: Option<PathBuf>,
    /// Whatever must live as long as the directory is in use.
    pub(crate) owner: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Role {
    /// Paths start here, and `..` leads no higher. `alias` is its other absolute spelling.
    Top { alias: Option<Vec<u8>> },
    /// Reached by walking down from a top.
    Inner,
}

impl Mount {
    /// Where the directory is on the host now, as far as can be told.
    pub(crate) fn host_path(&self) -> Option<PathBuf> {
        disk::host_path(self.dir.host()?).or_else(|| self.opened_at.clone())
    }

    /// Whether it is at or beneath `location`.
    pub(crate) fn is_under(&self, location: &[u8]) -> bool {
        path::strip_prefix(&self.location, location).is_some()
    }

    pub(crate) fn is_top(&self) -> bool {
        matches!(self.role, Role::Top { .. })
    }

    /// What follows this mount in an absolute path, if it is a top and the path starts with it.
    fn strip<'p>(&self, path: &'p [u8]) -> Option<&'p [u8]> {
        let Role::Top { alias } = &self.role else { return None };
        let spellings = [Some(&self.location), alias.as_ref()].into_iter().flatten();
        spellings.filter_map(|top| path::strip_prefix(path, top)).min_by_key(|rest| rest.len())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) root: Arc<Mount>,
    /// The mounts other than the root.
    pub(crate) others: Vec<Arc<Mount>>,
    /// `/` means the root, and `..` stops there.
    pub(crate) rooted: bool,
    /// The caller may use neither `..` nor an absolute path.
    pub(crate) strict: bool,
}

impl View {
    pub(crate) fn mounts(&self) -> impl Iterator<Item = &Arc<Mount>> {
        std::iter::once(&self.root).chain(&self.others)
    }

    pub(crate) fn mounts_mut(&mut self) -> impl Iterator<Item = &mut Mount> {
        std::iter::once(&mut self.root).chain(&mut self.others).map(Arc::make_mut)
    }

    /// The top that a caller's path starts from, and the rest of the path.
    #[inline]
    pub(super) fn start<'p>(&self, path: &'p [u8]) -> Result<(&Arc<Mount>, &'p [u8]), Cause> {
        if self.strict && (path::is_absolute(path) || path::has_dot_dot(path)) {
            let why = "a strict sandbox takes no `..` and no absolute path";
            return Err(Cause::new(ErrorKind::PathEscapesSandbox, why));
        }
        if path::is_absolute(path) { self.start_absolute(path) } else { Ok((&self.root, path)) }
    }

    /// [`Self::start`] for an absolute path, a link's target included. It compares text alone, so
    /// nothing outside is looked up.
    pub(super) fn start_absolute<'p>(
        &self,
        path: &'p [u8],
    ) -> Result<(&Arc<Mount>, &'p [u8]), Cause> {
        let (top, rest) = match self.top_of(path) {
            Some(found) => found,
            None if self.rooted => (&self.root, path::skip_slashes(path)),
            None => return Err(Cause::ESCAPE),
        };
        Ok((top, if rest.is_empty() { b"." } else { rest }))
    }

    /// The nearest top that an absolute path starts with, and the rest of the path.
    pub(crate) fn top_of<'p>(&self, path: &'p [u8]) -> Option<(&Arc<Mount>, &'p [u8])> {
        self.tops_of(path).min_by_key(|(_, rest)| rest.len())
    }

    /// Every such top, for one may lie inside another.
    pub(crate) fn tops_of<'p>(
        &self,
        path: &'p [u8],
    ) -> impl Iterator<Item = (&Arc<Mount>, &'p [u8])> {
        self.mounts().filter_map(move |mount| Some((mount, mount.strip(path)?)))
    }

    /// The mounts directly in the directory at `parent`, by name.
    #[inline]
    pub(crate) fn mounts_in<'v>(
        &'v self,
        parent: &[u8],
    ) -> impl Iterator<Item = (&'v [u8], &'v Arc<Mount>)> {
        self.mounts().filter_map(move |mount| {
            let name = mount.location.strip_prefix(parent)?.strip_prefix(b"/")?;
            (!name.contains(&b'/')).then_some((name, mount))
        })
    }

    /// Whether a mount lies at or beneath `path` in the directory at `parent`.
    #[inline]
    pub(crate) fn has_mount_under(&self, parent: &[u8], path: &[u8]) -> bool {
        !self.others.is_empty() && {
            let location = path::join(parent, path);
            self.mounts().any(|mount| mount.is_under(&location))
        }
    }
}
