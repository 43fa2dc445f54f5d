//! [`RealPath`], the result of resolving a path, and the policy checks on it.

use std::path::PathBuf;
use std::sync::Arc;

use super::dir::OwnedDirPath;
use super::{DirPath, Mount, MountTable};
use crate::error::{Cause, MAX_RECORDED_PATH};
use crate::vfs::path;
use crate::vfs::policy::{Effect, Extent, MatchState, Meter, Restrictions};
use crate::{Access, FileType};

/// A path with every symlink resolved. A file need not exist at that path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RealPath<'a> {
    pub(super) parent: DirPath<'a>,
    /// One name, or `.` for the parent itself. Under [`Components::Many`](super::Components::Many)
    /// it may be several ordinary names.
    pub(super) name: &'a [u8],
}

impl<'a> RealPath<'a> {
    /// Returns the `RealPath` for `location` from its text alone, without any filesystem lookup.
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

    /// Returns the path relative to the mount's root, which is empty for the root itself.
    pub(in crate::vfs) fn path_in_mount(&self) -> Vec<u8> {
        path::append(self.parent.path_in_mount(), self.name)
    }

    /// Returns the location for an audit record. The parent's path is truncated, so that recording
    /// a very deep entry takes bounded time.
    pub(in crate::vfs) fn to_record_path(self) -> PathBuf {
        path::from_location(path::join(self.recorded_parent(0), self.name))
    }

    /// Like [`Self::to_record_path`], but relative to the location `top`.
    pub(in crate::vfs) fn to_record_path_from(self, top: &[u8]) -> PathBuf {
        let location = path::join(self.recorded_parent(top.len() + 1), self.name);
        let inside = path::strip_prefix(&location, top).filter(|rest| !rest.is_empty());
        path::to_os(inside.unwrap_or(b".")).into_owned()
    }

    fn recorded_parent(&self, extra: usize) -> &'a [u8] {
        let location = self.parent.location;
        &location[..location.len().min(MAX_RECORDED_PATH + extra)]
    }

    /// Returns the pattern state for an entry of type `file_type` at this path.
    #[inline]
    pub(in crate::vfs) fn state_as(&self, file_type: FileType) -> MatchState {
        let mut state = self.parent.state.clone();
        self.restrictions().patterns().advance(&mut state, self.name, file_type.is_dir());
        state
    }

    /// Checks that the policy allows `access` to an entry of type `file_type` at this path.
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

    /// Returns whether a `mask` pattern makes a file at this path appear empty. A masked symlink is
    /// treated as an empty file and is never followed. If writes followed the symlink, a program
    /// that edits the file would read nothing and then overwrite the real contents of the target.
    #[inline]
    pub(in crate::vfs) fn is_masked(&self) -> bool {
        self.restrictions().has_masks()
            && matches!(self.state_as(FileType::File).matched(), Some((Effect::Mask, _)))
    }

    /// Checks that a path may pass through an entry of type `file_type` here, and returns the
    /// entry's pattern state.
    #[inline]
    pub(super) fn check_search(&self, file_type: FileType) -> Result<MatchState, Cause> {
        let state = self.state_as(file_type);
        match state.matched() {
            Some((Effect::Deny, name)) => Err(Cause::rule("it is denied by", name)),
            _ => Ok(state),
        }
    }

    /// Checks that the policy allows creating an entry of type `file_type` at this path.
    ///
    /// A symlink may not be created where a pattern expects a directory. For example, if
    /// `.git/hooks` is protected, a symlink named `.git` would lead the host's git to a `hooks`
    /// directory that no rule covers.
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

    /// Like [`Self::check_create`], for the destination of a rename or a hard link.
    ///
    /// Another process does not take this library's locks, and could replace the source with a
    /// directory or a symlink after the check. So no entry of any type may be moved to a path that
    /// a pattern names as a directory, such as `.git` for the pattern `.git/hooks`.
    pub(crate) fn check_destination(&self, file_type: FileType) -> Result<(), Cause> {
        self.check_create(file_type)?;
        let as_dir = self.state_as(FileType::Dir);
        match self.restrictions().patterns().literal_dir_pattern(self.parent.state, &as_dir) {
            Some(name) => Err(Cause::rule("that name is kept for a directory by", name)),
            None => Ok(()),
        }
    }

    /// Checks that the quotas currently have room for a new entry of size `extent`. Nothing stays
    /// reserved.
    pub(crate) fn check_quotas(&self, extent: Extent) -> Result<(), Cause> {
        let quotas = self.restrictions().quotas();
        quotas.reserve(Meter::Entries, 1).and(quotas.reserve_file(extent)).map(drop)
    }

    /// Returns whether a mount lies at or beneath this entry. Such an entry cannot be removed or
    /// renamed.
    pub(in crate::vfs) fn holds_mount(&self, mounts: &MountTable) -> bool {
        mounts.has_mount_under(self.parent.location, self.name)
    }
}

/// An owned [`RealPath`]. It keeps no descriptor open except that of its mount.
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
