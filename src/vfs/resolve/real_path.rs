//! Where a path really leads, and the policy checks on that place.

use std::path::PathBuf;
use std::sync::Arc;

use super::dir::OwnedDirPath;
use super::{DirPath, Mount, MountTable};
use crate::error::{Cause, MAX_RECORDED_PATH};
use crate::vfs::path;
use crate::vfs::policy::{Effect, Extent, MatchState, Meter, Restrictions};
use crate::{Access, FileType};

/// A path with every link resolved. Nothing need exist there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RealPath<'a> {
    pub(super) parent: DirPath<'a>,
    /// One name, or `.` for the parent itself. Under [`Components::Many`](super::Components::Many) it may be
    /// several ordinary names.
    pub(super) name: &'a [u8],
}

impl<'a> RealPath<'a> {
    /// The place at a location, found by its text alone.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(in crate::vfs) fn spelled(mounts: &'a MountTable, location: &'a [u8]) -> Self {
        let above = |top: &&'a [u8]| (!top.is_empty()).then(|| path::split_last(top).0);
        let mut tops = std::iter::successors(Some(location), above);
        let (mount, top) =
            tops.find_map(|top| Some((mounts.get(top)?, top))).unwrap_or((mounts.root(), b""));
        let root = *super::Dentry::root_of(mount);
        match path::skip_slashes(&location[top.len()..]) {
            b"" => root,
            name => Self { name, ..root },
        }
    }

    #[inline(always)]
    pub(in crate::vfs) fn name(&self) -> &'a [u8] {
        self.name
    }

    #[inline(always)]
    pub(in crate::vfs) fn mount(&self) -> &'a Arc<Mount> {
        self.parent.mount
    }

    #[inline(always)]
    pub(in crate::vfs) fn restrictions(&self) -> &'a Restrictions {
        &self.parent.mount.restrictions
    }

    pub(in crate::vfs) fn shares_mount_with(&self, other: &RealPath<'_>) -> bool {
        Arc::ptr_eq(self.mount(), other.mount())
    }

    pub(in crate::vfs) fn location(&self) -> Vec<u8> {
        path::join(self.parent.location, self.name)
    }

    /// The path from the mount's root; empty for that root.
    pub(in crate::vfs) fn path_in_mount(&self) -> Vec<u8> {
        path::append(self.parent.path_in_mount(), self.name)
    }

    /// The location as an audit record holds it: cut off, so that depth costs no more time.
    pub(in crate::vfs) fn to_record_path(self) -> PathBuf {
        path::from_location(path::join(self.recorded_parent(0), self.name))
    }

    /// [`Self::to_record_path`], relative to the location `top`.
    pub(in crate::vfs) fn to_record_path_from(self, top: &[u8]) -> PathBuf {
        let location = path::join(self.recorded_parent(top.len() + 1), self.name);
        let inside = path::strip_prefix(&location, top).filter(|rest| !rest.is_empty());
        path::to_os(inside.unwrap_or(b".")).into_owned()
    }

    fn recorded_parent(&self, extra: usize) -> &'a [u8] {
        let location = self.parent.location;
        &location[..location.len().min(MAX_RECORDED_PATH + extra)]
    }

    /// The patterns' state at this entry, if it is of the given type.
    #[inline]
    pub(in crate::vfs) fn state_as(&self, file_type: FileType) -> MatchState {
        let mut state = self.parent.state.clone();
        self.restrictions().patterns().advance(&mut state, self.name, file_type.is_dir());
        state
    }

    /// Whether the handle may do this to an entry of this type here.
    #[inline(always)]
    pub(crate) fn check(&self, access: Access, file_type: FileType) -> Result<(), Cause> {
        let restrictions = self.restrictions();
        if !restrictions.has_patterns() {
            return restrictions.check(access, self.parent.state, || self.path_in_mount());
        }
        let state = self.state_as(file_type);
        if let Some((Effect::Mask, name)) = state.matched()
            && access == Access::Read
            && !matches!(file_type, FileType::Dir | FileType::Symlink)
        {
            return Err(Cause::rule("it is masked by", name));
        }
        restrictions.check(access, &state, || self.path_in_mount())
    }

    /// Whether a file here is to appear empty. A link is treated as such a file and is not followed, or
    /// an edit would read it as empty and then write to its target.
    #[inline]
    pub(in crate::vfs) fn is_masked(&self) -> bool {
        self.restrictions().has_masks()
            && matches!(self.state_as(FileType::File).matched(), Some((Effect::Mask, _)))
    }

    /// Whether a path may pass through an entry of this type here. Gives the entry's state.
    #[inline]
    pub(super) fn check_search(&self, file_type: FileType) -> Result<MatchState, Cause> {
        let state = self.state_as(file_type);
        match state.matched() {
            Some((Effect::Deny, name)) => Err(Cause::rule("it is denied by", name)),
            _ => Ok(state),
        }
    }

    /// Whether a new entry of this type may be made here.
    ///
    /// A symlink may not be made where a pattern expects a directory: as `.git`, it would lead the
    /// host's own tools to a `hooks` that no rule covers.
    pub(crate) fn check_create(&self, file_type: FileType) -> Result<(), Cause> {
        self.check(Access::Write, file_type)?;
        if file_type.is_symlink() {
            let as_dir = self.state_as(FileType::Dir);
            let matched = as_dir.matched().map(|(_, name)| name);
            if let Some(name) = matched.or_else(|| self.restrictions().patterns().partial(&as_dir))
            {
                return Err(Cause::rule("a symlink there would lead round", name));
            }
        }
        Ok(())
    }

    /// [`Self::check_create`] for the destination of a rename or a hard link.
    ///
    /// Another process, which our locks do not bind, could swap the source for a directory or a link
    /// at the last moment. So nothing at all is moved to where a pattern names a directory.
    pub(crate) fn check_destination(&self, file_type: FileType) -> Result<(), Cause> {
        self.check_create(file_type)?;
        let as_dir = self.state_as(FileType::Dir);
        match self.restrictions().patterns().literal_dir_pattern(self.parent.state, &as_dir) {
            Some(name) => Err(Cause::rule("that name is kept for a directory by", name)),
            None => Ok(()),
        }
    }

    /// Whether the quotas have room, at this moment, for a new entry with these contents.
    pub(crate) fn check_quotas(&self, extent: Extent) -> Result<(), Cause> {
        let quotas = self.restrictions().quotas();
        quotas.reserve(Meter::Entries, 1).and(quotas.reserve_file(extent)).map(drop)
    }

    /// Whether a mount lies at or beneath this entry, which then cannot go away.
    pub(in crate::vfs) fn holds_mount(&self, mounts: &MountTable) -> bool {
        mounts.has_mount_under(self.parent.location, self.name)
    }
}

/// A [`RealPath`] that can be kept. It holds no descriptor but its mount's.
#[derive(Clone, Debug)]
pub(in crate::vfs) struct OwnedRealPath {
    pub(super) parent: OwnedDirPath,
    pub(super) name: Vec<u8>,
}

impl OwnedRealPath {
    pub(in crate::vfs) fn new(path: &RealPath<'_>) -> Self {
        Self { parent: path.parent.to_owned_path(), name: path.name.to_vec() }
    }

    pub(in crate::vfs) fn as_path(&self) -> RealPath<'_> {
        RealPath { parent: self.parent.as_path(), name: &self.name }
    }
}
