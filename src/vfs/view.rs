//! A command's view of the filesystem, as a [`Vfs`] in which its system calls are resolved.
//!
//! The view has one mount for each of the sandbox's mounts, with the same restrictions, and one for
//! each path granted to the command. Its root is the command's `/`. Paths behave as in the kernel:
//! `..` leads out of a mount, and a symlink may lead into another mount.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::backend::disk::DiskDir;
use super::policy::{Needs, PolicyLayer, Restrictions};
use super::resolve::{LinkIndex, Mount, MountRole, MountTable, OpenedRoot, PROCFS};
use super::{Vfs, path};

/// A mount of a view, before its directory is opened.
#[derive(Clone, Debug)]
pub(crate) struct ViewMount {
    pub(crate) restrictions: Restrictions,
    no_xdev: bool,
    pub(crate) has_absolute_patterns: bool,
    opened_root: Arc<OpenedRoot>,
    path_in_root: Vec<u8>,
    links: Arc<LinkIndex>,
}

/// The place at which a [`ViewMount`] is mounted.
#[derive(Debug)]
pub(crate) struct MountPoint {
    /// The path as the command sees it, with no symlink in it.
    pub(crate) path: PathBuf,
    /// The directory at `path`, or its parent directory if `path` is a file.
    pub(crate) dir: OwnedFd,
    pub(crate) is_file: bool,
}

impl ViewMount {
    /// Creates a mount that has no restrictions.
    pub(crate) fn new() -> Self {
        let (mut restrictions, path_in_root, links): (Restrictions, _, _) = Default::default();
        // A command may change every file in a path granted with `allow_write` in place, even a
        // file that has hard links outside that path.
        restrictions.writes_through_hard_links = true;
        Self {
            restrictions,
            no_xdev: false,
            has_absolute_patterns: false,
            opened_root: OpenedRoot::new(None, None),
            path_in_root,
            links,
        }
    }

    /// Creates a mount for the subdirectory `within` of the sandbox's `mount`, with the same
    /// restrictions.
    pub(crate) fn beneath(mount: &Mount, within: &Path) -> Self {
        let within = path::to_bytes(within);
        Self {
            restrictions: mount.restrictions.beneath(&within),
            no_xdev: mount.is_no_xdev(),
            has_absolute_patterns: false,
            opened_root: mount.opened_root.clone(),
            path_in_root: path::append(&mount.path_in_root, &within),
            links: if within.is_empty() { mount.links.clone() } else { Arc::default() },
        }
    }

    pub(crate) fn needs(&self) -> Needs {
        self.restrictions.needs(self.no_xdev)
    }

    fn mount(self, MountPoint { path, dir, is_file }: MountPoint) -> Mount {
        let (mut location, dir) = (path::to_location(&path), DiskDir::root(dir.into()));
        let mut role = MountRole::Top { alias: None };
        if is_file {
            let (parent, name) = path::split_last(&location);
            (location, role) = (parent.to_vec(), MountRole::File { name: name.to_vec() });
        } else if path::is_within(&location, PROCFS) {
            // A mount beneath `/proc` must not be top-level. The resolver would start absolute
            // paths directly at that mount and never visit `/proc`, which is where it hands a path
            // over to the broker.
            role = MountRole::Inner;
        }
        let Self { restrictions, no_xdev, opened_root, path_in_root, links, .. } = self;
        let dir = if no_xdev { dir.no_xdev() } else { dir };
        Mount { location, restrictions, role, dir, opened_root, path_in_root, links }
    }
}

impl Vfs {
    /// Makes the sandbox's absolute patterns apply inside a directory that a command was granted.
    /// `grant` is that directory's path as the caller wrote it, and `granted` is its real path.
    /// Each pattern strictly beneath either path is added to `mount`. Does nothing unless `dir`,
    /// the host directory of `mount`, is within `granted`.
    pub(crate) fn add_absolute_patterns(
        &self,
        mount: &mut ViewMount,
        dir: &Path,
        grant: &Path,
        granted: &Path,
    ) {
        let Ok(within) = dir.strip_prefix(granted) else { return };
        let spellings = [grant, granted].map(path::to_location);
        let layer = PolicyLayer::rebased(self.mounts.root().restrictions.patterns(), &spellings);
        mount.has_absolute_patterns |= layer.has_patterns();
        mount.restrictions.add_patterns(&layer, &path::to_bytes(within));
    }

    /// Returns a copy of this view in which the mount at `old` is at `new`. Returns `None` unless
    /// the path `new` leads to that mount's directory.
    pub(crate) fn with_moved_mount(&self, old: &Path, new: &Path) -> Option<Self> {
        let (mut moved, location) = (self.clone(), path::to_location(new));
        let mount = moved.mounts.take(&path::to_location(old))?;
        let there = moved.mounts.dir_at(&[&*location, b"/"].concat(), |_| None).ok()?;
        (there.id()? == mount.dir.id().ok()? && !location.is_empty()).then(|| {
            moved.mounts.insert(Arc::new(Mount { location, ..Mount::clone(&mount) }));
            moved
        })
    }

    /// Creates a view whose `/` is `root`. If several mounts have the same path, the last one wins.
    pub(crate) fn view(
        root: (ViewMount, OwnedFd),
        others: Vec<(ViewMount, MountPoint)>,
    ) -> Arc<Self> {
        let point = MountPoint { path: "/".into(), dir: root.1, is_file: false };
        let mut mounts = MountTable::new(root.0.mount(point));
        (mounts.rooted, mounts.is_view) = (true, true);
        for (mount, point) in others {
            mounts.insert(Arc::new(mount.mount(point)));
        }
        let (sinks, host_rules) = Default::default();
        Arc::new(Self { mounts, root_path: "/".into(), sinks, host_rules })
    }
}
