//! The tree that a handle sees: its mounts, each with a location and restrictions.

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::Bound;
use std::path::PathBuf;
use std::sync::Arc;

use rpds::RedBlackTreeMapSync;
use smallvec::SmallVec;

use super::{Dir, LinkIndex, RealPath, WalkLimits};
use crate::ambient;
use crate::error::{Cause, ErrorKind};
use crate::vfs::backend::{DirRef, LookupError};
use crate::vfs::lock::RenameLock;
use crate::vfs::path;
use crate::vfs::policy::Restrictions;
#[cfg(all(feature = "exec", target_os = "linux"))]
use {
    super::deep_state,
    super::dir::{OwnedDir, OwnedDirPath},
    crate::FileType,
};

/// The path at which procfs is mounted for a command.
pub(crate) const PROCFS: &[u8] = b"/proc";

/// A directory that the application opened as a sandbox. All handles derived from that sandbox
/// share this value.
pub(in crate::vfs) struct OpenedRoot {
    /// The directory's path on the host when it was opened.
    host_path: Option<PathBuf>,
    rename_lock: RenameLock,
    /// Held from a guard's review of a change until that change has been made, so that the decision
    /// stays valid.
    pub(in crate::vfs) guard_lock: std::sync::RwLock<()>,
    /// Values that are dropped, in order, when the last handle is dropped. For example, a
    /// `TempRoot` here removes a temporary root directory.
    #[cfg_attr(not(feature = "exec"), expect(dead_code, reason = "they only need dropping"))]
    pub(in crate::vfs) attachments: Vec<Box<dyn Any + Send + Sync>>,
    /// Whether the root is a branch's overlayfs. On overlayfs, renaming a directory needs the
    /// workaround in `ops::lower_dirs`, and changing a hard-linked file needs the one in
    /// `ops::hard_links::lower_layer`.
    pub(in crate::vfs) is_overlayfs: bool,
}

impl OpenedRoot {
    pub(in crate::vfs) fn new(
        host_path: Option<PathBuf>,
        cleanup: Option<Box<dyn Any + Send + Sync>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            host_path,
            rename_lock: RenameLock::new(),
            guard_lock: Default::default(),
            attachments: cleanup.into_iter().collect(),
            is_overlayfs: false,
        })
    }
}

impl fmt::Debug for OpenedRoot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenedRoot").finish_non_exhaustive()
    }
}

/// A directory handle, and the location at which it appears in the sandbox.
#[derive(Clone, Debug)]
pub(crate) struct Mount {
    pub(crate) location: Vec<u8>,
    pub(crate) restrictions: Restrictions,
    pub(in crate::vfs) role: MountRole,
    pub(in crate::vfs) dir: DirRef,
    pub(in crate::vfs) opened_root: Arc<OpenedRoot>,
    /// The path to `dir` from `opened_root`.
    pub(in crate::vfs) path_in_root: Vec<u8>,
    pub(in crate::vfs) links: Arc<LinkIndex>,
}

#[derive(Clone, Debug)]
pub(in crate::vfs) enum MountRole {
    /// A top-level mount: absolute paths can start here, and `..` cannot go above it. `alias` is a
    /// second absolute path that names the mount.
    Top { alias: Option<Vec<u8>> },
    /// A mount that is reached only by walking down from a top-level mount.
    Inner,
    /// A mount of the single file `name` in the mount's directory. Such mounts exist only in a
    /// command's view of the filesystem (see `vfs::view`).
    #[cfg_attr(not(all(feature = "exec", target_os = "linux")), expect(dead_code))]
    File { name: Vec<u8> },
}

impl Mount {
    /// Returns the directory's current path on the host. If that cannot be determined, falls back
    /// to the path at which it was opened.
    pub(in crate::vfs) fn host_path(&self) -> Option<PathBuf> {
        ambient::path_of(self.dir.host()?.dir()).or_else(|| self.opened_path())
    }

    /// Returns the host path that the mount's directory had when `opened_root` was opened. For an
    /// overlay, this is the path of the directory that the overlay was made from.
    pub(in crate::vfs) fn opened_path(&self) -> Option<PathBuf> {
        let root = self.opened_root.host_path.as_ref()?;
        Some(root.join(path::to_os(&self.path_in_root)).components().collect())
    }

    /// Returns whether this mount replaces a shared file with a private copy before changing it. A
    /// file is shared if it has a hard link that this handle may not change.
    #[inline]
    pub(in crate::vfs) fn copies_shared_files(&self) -> bool {
        // An in-memory volume that is mounted whole and without rules can have no hard link outside
        // the mount. A file that is mounted on its own (`MountRole::File`) cannot be replaced by a
        // copy.
        let is_whole_volume = || {
            self.opened_root.host_path.is_none()
                && self.dir.host().is_none()
                && self.path_in_root.is_empty()
                && !self.restrictions.has_rules()
        };
        !self.restrictions.writes_through_hard_links
            && !matches!(self.role, MountRole::File { .. })
            && !is_whole_volume()
    }

    /// Returns the [`RealPath`] for `path`, a plain path from the mount's root, without any lookup.
    pub(in crate::vfs) fn real_path<'a>(self: &'a Arc<Self>, path: &'a [u8]) -> RealPath<'a> {
        RealPath { parent: Dir::root_of(self).path, name: path }
    }

    #[inline(always)]
    pub(super) fn rename_lock(&self) -> &RenameLock {
        &self.opened_root.rename_lock
    }

    /// Opens the directory at a plain path in this mount. It goes one name at a time, so the path
    /// may have any length.
    pub(super) fn open_dir(&self, path_in_mount: &[u8]) -> Result<DirRef, LookupError> {
        path::names(path_in_mount).try_fold(self.dir.clone(), |dir, name| dir.open_dir(name))
    }

    /// Returns the location that the mount covers. For a file mount, that includes the file's name.
    fn mount_point(&self) -> Vec<u8> {
        path::join(&self.location, self.root_name())
    }

    /// Returns the name in `dir` that the mount exposes: the file's name for a file mount, and
    /// otherwise `.`.
    pub(super) fn root_name(&self) -> &[u8] {
        if let MountRole::File { name } = &self.role { name } else { b"." }
    }

    /// Returns the absolute paths that name this mount directly. Only a top-level mount has any.
    fn spellings(&self) -> impl Iterator<Item = &Vec<u8>> {
        let spellings = match &self.role {
            MountRole::Top { alias } => [Some(&self.location), alias.as_ref()],
            MountRole::Inner | MountRole::File { .. } => [None, None],
        };
        spellings.into_iter().flatten()
    }

    /// If this is a top-level mount and the absolute `path` starts with it, returns the rest of
    /// `path`.
    fn strip<'p>(&self, path: &'p [u8]) -> Option<&'p [u8]> {
        self.spellings().filter_map(|top| path::strip_prefix(path, top)).min_by_key(|r| r.len())
    }
}

/// All the mounts of one handle. The maps are persistent data structures, so that a handle with one
/// more mount shares the rest with its parent.
#[derive(Clone, Debug)]
pub(in crate::vfs) struct MountTable {
    root: Arc<Mount>,
    /// The mounts other than the root, keyed by mount point.
    others: RedBlackTreeMapSync<Vec<u8>, Arc<Mount>>,
    /// An index for `tops_of`. Each key is a top-level mount's location or alias, and the value
    /// lists the locations of the mounts with that path. A listed mount may since have been
    /// replaced.
    tops: RedBlackTreeMapSync<Vec<u8>, Vec<Vec<u8>>>,
    /// An upper bound on the length of any mount's location or alias. Lookups in deeper directories
    /// skip the search for a mount.
    longest: usize,
    /// Whether `/` means the sandbox's root, and `..` stops there, as after `chroot`.
    pub(in crate::vfs) rooted: bool,
    /// Whether `..` and absolute paths are refused in the caller's paths.
    pub(in crate::vfs) strict: bool,
    /// Whether this table is a command's view of the filesystem. In a view, `..` can leave a
    /// top-level mount, and paths in `/proc` are left to the broker.
    pub(in crate::vfs) is_view: bool,
    /// The `RESOLVE_*` flags. They are set only on a copy of the table made for one `openat2` call
    /// by a command.
    pub(in crate::vfs) limits: WalkLimits,
}

impl MountTable {
    pub(in crate::vfs) fn new(root: Mount) -> Self {
        let (others, tops, longest) = (Default::default(), Default::default(), root.location.len());
        Self {
            root: Arc::new(root),
            others,
            tops,
            longest,
            rooted: false,
            strict: false,
            is_view: false,
            limits: WalkLimits::default(),
        }
    }

    #[inline(always)]
    pub(in crate::vfs) fn root(&self) -> &Arc<Mount> {
        &self.root
    }

    #[inline(always)]
    pub(in crate::vfs) fn has_only_root(&self) -> bool {
        self.others.is_empty()
    }

    /// Returns all the mounts, starting with the root.
    pub(in crate::vfs) fn iter(&self) -> impl Iterator<Item = &Arc<Mount>> {
        std::iter::once(&self.root).chain(self.others.values())
    }

    /// Adds a mount, replacing any other at the same location. The root is never replaced.
    pub(in crate::vfs) fn insert(&mut self, mount: Arc<Mount>) {
        let mount_point = mount.mount_point();
        if mount_point == self.root.location {
            return;
        }
        for spelling in mount.spellings() {
            let key = path::names(spelling).fold(Vec::new(), |key, name| path::join(&key, name));
            let mut locations = self.tops.get(&key).cloned().unwrap_or_default();
            locations.retain(|location| *location != mount.location);
            locations.push(mount.location.clone());
            self.longest = self.longest.max(key.len());
            self.tops.insert_mut(key, locations);
        }
        self.longest = self.longest.max(mount_point.len());
        self.others.insert_mut(mount_point, mount);
    }

    /// Removes the mount at exactly this location, unless it is the root.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(in crate::vfs) fn take(&mut self, location: &[u8]) -> Option<Arc<Mount>> {
        let mount = self.others.get(location).cloned();
        self.others.remove_mut(location);
        mount
    }

    /// Removes the mounts strictly beneath `location`.
    pub(in crate::vfs) fn remove_beneath(&mut self, location: &[u8]) {
        for mount in self.clone().beneath(location) {
            self.others.remove_mut(&mount.location);
        }
    }

    /// Calls `change` on each mount. `change` must not alter the mount's location or role.
    pub(in crate::vfs) fn try_update<E>(
        &mut self,
        mut change: impl FnMut(&mut Mount) -> Result<(), E>,
    ) -> Result<(), E> {
        change(Arc::make_mut(&mut self.root))?;
        for location in self.others.clone().keys() {
            self.others.get_mut(location).map_or(Ok(()), |mount| change(Arc::make_mut(mount)))?;
        }
        Ok(())
    }

    /// Returns the mount at exactly this location.
    pub(in crate::vfs) fn get(&self, location: &[u8]) -> Option<&Arc<Mount>> {
        self.others.get(location).or((self.root.location == location).then_some(&self.root))
    }

    /// Returns the mounts strictly beneath `location`.
    pub(in crate::vfs) fn beneath(&self, location: &[u8]) -> impl Iterator<Item = &Arc<Mount>> {
        // `0` is the byte after `/` in ASCII, so this range holds exactly the keys that start with
        // `location/`.
        let [from, to] = [b"/", b"0"].map(|end| [location, end].concat());
        let root = self.root.location.starts_with(&from).then_some(&self.root);
        let others = self.others.range((Bound::Included(from), Bound::Excluded(to)));
        root.into_iter().chain(others.map(|(_, mount)| mount))
    }

    /// Returns the names of the mounts that are direct children of the directory at `parent`.
    pub(in crate::vfs) fn names_in(&self, parent: &[u8]) -> BTreeSet<Vec<u8>> {
        if !self.may_have_mounts_in(parent) {
            return BTreeSet::new();
        }
        let names =
            self.beneath(parent).map(|mount| mount.mount_point().split_off(parent.len() + 1));
        names.filter(|name| !name.contains(&b'/')).collect()
    }

    /// Returns the mount whose mount point is `name` in the directory at `parent`.
    #[inline]
    pub(super) fn covering(&self, parent: &[u8], name: &[u8]) -> Option<&Arc<Mount>> {
        let is_possible = self.may_have_mounts_in(parent) && name != b".";
        is_possible.then(|| self.get(&path::join(parent, name))).flatten()
    }

    /// Whether a mount lies at or beneath `name` in the directory at `parent`.
    #[inline]
    pub(super) fn has_mount_under(&self, parent: &[u8], name: &[u8]) -> bool {
        self.is_procfs(parent, name)
            || self.may_have_mounts_in(parent) && {
                let location = path::join(parent, name);
                self.get(&location).is_some() || self.beneath(&location).next().is_some()
            }
    }

    #[inline(always)]
    pub(super) fn is_procfs(&self, parent: &[u8], name: &[u8]) -> bool {
        self.is_view && parent.is_empty() && name == &PROCFS[1..]
    }

    /// Opens the directory at `location`. No policy check is made here, but a pattern that denies
    /// the directory still denies its entries.
    ///
    /// `adopt` is called with the mount that contains the directory. If `adopt` returns a handle,
    /// that handle is taken to be the directory, and nothing is opened.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(in crate::vfs) fn dir_at(
        &self,
        location: &[u8],
        adopt: impl FnOnce(&Mount) -> Option<DirRef>,
    ) -> Result<OwnedDir, Cause> {
        let (top, rest) = self.start_absolute(location)?;
        if let Some(handle) = adopt(top.path.mount) {
            // `adopt` returns a handle only if the kernel reported `location` as that handle's
            // path. So `rest` has no empty, `.` or `..` component, and needs no normalizing.
            let (mount, moves) = (top.path.mount.clone(), top.path.moves);
            let (location, state) =
                (path::join(&mount.location, rest), deep_state::state_at(&mount, rest));
            return Ok(OwnedDir { handle, path: OwnedDirPath { mount, location, state, moves } });
        }
        let handle = match path::plain(rest) {
            _ if rest == b"." => top.handle.clone(),
            Some(plain) if top.handle.takes_paths() => top.handle.open_dir(plain)?,
            _ => top.path.mount.open_dir(rest)?,
        };
        let rest = path::names(rest).collect::<Vec<_>>().join(&b'/');
        let dir = RealPath { parent: top.path, name: &rest };
        let (location, state) = (dir.location(), dir.state_as(FileType::Dir));
        Ok(OwnedDir {
            handle,
            path: OwnedDirPath {
                mount: top.path.mount.clone(),
                location,
                state,
                moves: top.path.moves,
            },
        })
    }

    #[inline(always)]
    fn may_have_mounts_in(&self, parent: &[u8]) -> bool {
        !self.has_only_root() && parent.len() <= self.longest
    }

    /// Returns the directory that a caller's path starts from, and the rest of the path.
    #[inline(always)]
    pub(super) fn start<'a, 'p>(
        &'a self,
        start: Dir<'a>,
        path: &'p [u8],
    ) -> Result<(Dir<'a>, &'p [u8]), Cause> {
        if self.strict && (path::is_absolute(path) || path::has_dot_dot(path)) {
            let why = "a strict sandbox takes no `..` and no absolute path";
            return Err(Cause::new(ErrorKind::PathEscapesSandbox, why));
        }
        if path::is_absolute(path) { self.start_absolute(path) } else { Ok((start, path)) }
    }

    /// Like [`Self::start`], for an absolute path or absolute symlink target. It compares text
    /// only, so nothing outside the sandbox is looked up.
    pub(super) fn start_absolute<'p>(&self, path: &'p [u8]) -> Result<(Dir<'_>, &'p [u8]), Cause> {
        let (top, rest) = match self.top_of(path) {
            Some(found) => found,
            None if self.rooted => (&self.root, path::skip_slashes(path)),
            None => return Err(Cause::ESCAPE),
        };
        Ok((Dir::root_of(top), if rest.is_empty() { b"." } else { rest }))
    }

    /// Returns the innermost top-level mount that the absolute `path` starts with, and the rest of
    /// `path`.
    pub(in crate::vfs) fn top_of<'p>(&self, path: &'p [u8]) -> Option<(&Arc<Mount>, &'p [u8])> {
        self.tops_of(path).into_iter().min_by_key(|(_, rest)| rest.len())
    }

    /// Returns every top-level mount that the absolute `path` starts with, each with the rest of
    /// `path`. There can be several, since one may lie inside another. The root comes first.
    pub(in crate::vfs) fn tops_of<'p>(
        &self,
        path: &'p [u8],
    ) -> SmallVec<[(&Arc<Mount>, &'p [u8]); 2]> {
        let mut found =
            SmallVec::<[_; 2]>::from_iter(self.root.strip(path).map(|rest| (&self.root, rest)));
        let (mut names, mut prefix) = (path::names(path), Vec::new());
        while !self.tops.is_empty() && prefix.len() <= self.longest {
            let locations = self.tops.get(&prefix).into_iter().flatten();
            for top in locations.filter_map(|location| self.others.get(location)) {
                if !found.iter().any(|(known, _)| Arc::ptr_eq(known, top)) {
                    found.extend(top.strip(path).map(|rest| (top, rest)));
                }
            }
            let Some(name) = names.next() else { break };
            prefix.push(b'/');
            prefix.extend_from_slice(name);
        }
        found
    }
}
