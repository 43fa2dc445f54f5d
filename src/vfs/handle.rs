//! [`Vfs`], which holds a sandbox's mounts, rules and audit sinks, and its constructors.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use super::backend::DirRef;
use super::backend::disk::DiskDir;
use super::host_rules::HostRules;
use super::path;
use super::policy::Restrictions;
use super::resolve::{Mount, MountRole, MountTable, OpenedRoot};
use crate::ambient;
use crate::audit::Sinks;

/// The placeholder root path of a sandbox that has no host path. Looking it up on the host always
/// fails.
pub(super) const NO_HOST_PATH: &str =
    if cfg!(windows) { r"\\?\NUL\sandbox" } else { "/dev/null/sandbox" };

/// Everything that one sandbox handle may access. A `Vfs` is immutable: restricting it creates a
/// new one.
#[derive(Clone)]
pub(crate) struct Vfs {
    pub(super) mounts: MountTable,
    pub(super) root_path: PathBuf,
    pub(super) sinks: Sinks,
    pub(super) host_rules: HostRules,
}

// A panic in an audit sink or a rule's closure leaves no state half updated: neither runs under a
// mutex, and locks and quota reservations are released during unwinding.
impl RefUnwindSafe for Vfs {}
impl UnwindSafe for Vfs {}

impl Vfs {
    pub(crate) fn open(given: &Path) -> io::Result<Self> {
        let (dir, canonical) = ambient::open_root(given)?;
        let alias = path::to_location(&std::path::absolute(given)?);
        let root = OpenedRoot::new(Some(canonical.clone()), None);
        Ok(Self::new(DiskDir::root(dir), root, canonical, Some(alias)))
    }

    pub(crate) fn from_dir(dir: cap_std::fs::Dir) -> Self {
        let root = OpenedRoot::new(ambient::path_of(&dir), None);
        Self::new(DiskDir::root(dir), root, NO_HOST_PATH.into(), None)
    }

    /// A handle on all of `dir`, with no rules and no host path.
    pub(crate) fn unrestricted(dir: DirRef) -> Self {
        Self::new(dir, OpenedRoot::new(None, None), NO_HOST_PATH.into(), None)
    }

    pub(super) fn new(
        dir: DirRef,
        opened_root: Arc<OpenedRoot>,
        root_path: PathBuf,
        alias: Option<Vec<u8>>,
    ) -> Self {
        let root = Mount {
            location: path::to_location(&root_path),
            role: MountRole::Top { alias },
            restrictions: Default::default(),
            dir,
            opened_root,
            path_in_root: Vec::new(),
            links: Arc::default(),
        };
        let (sinks, host_rules) = Default::default();
        Self { mounts: MountTable::new(root), root_path, sinks, host_rules }
    }

    pub(crate) fn root_path(&self) -> &Path {
        &self.root_path
    }

    #[cfg(feature = "exec")]
    pub(crate) fn sinks(&self) -> &Sinks {
        &self.sinks
    }

    pub(crate) fn usage(&self) -> Option<u64> {
        self.mounts.root().restrictions.quotas().usage()
    }

    /// Returns this handle with the audit sinks of `other` added.
    pub(crate) fn with_sinks_of(self: &Arc<Self>, other: &Self) -> Arc<Self> {
        if other.sinks.is_empty() {
            Arc::clone(self)
        } else {
            Arc::new(self.with_sinks(&other.sinks))
        }
    }

    /// Returns a handle like this one that reports to no sink.
    #[cfg(all(feature = "branch", target_os = "linux"))]
    pub(crate) fn without_sinks(&self) -> Self {
        Self { sinks: Sinks::default(), ..self.clone() }
    }

    /// Returns a handle like this one that also reports to `sinks`.
    pub(crate) fn with_sinks(&self, sinks: &Sinks) -> Self {
        let mut joined = self.clone();
        joined.sinks.extend(sinks);
        joined
    }

    /// Returns the restrictions of the innermost mount that contains `within`, and the path of
    /// `within` relative to that mount. `within` is a plain path from the sandbox's root. Nothing
    /// is looked up in the filesystem.
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
    pub(crate) fn restrictions_at(&self, within: &[u8]) -> (&Restrictions, Vec<u8>) {
        let location = path::join(&self.mounts.root().location, within);
        let holders = self.mounts.iter().filter_map(|mount| {
            Some((&mount.restrictions, path::strip_prefix(&location, &mount.location)?))
        });
        let nearest = holders.min_by_key(|(_, rest)| rest.len());
        let (restrictions, rest) = nearest.unwrap_or((&self.mounts.root().restrictions, within));
        (restrictions, rest.to_vec())
    }

    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code))]
    pub(crate) fn has_rules(&self) -> bool {
        self.mounts.iter().any(|mount| mount.restrictions.has_rules())
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.mounts.iter().all(|mount| mount.restrictions.read_only)
    }

    /// Returns whether an absolute path starts with the path of a top-level mount. This compares
    /// text only, and looks nothing up.
    #[cfg(feature = "tools")]
    pub(crate) fn has_top_for(&self, absolute: &Path) -> bool {
        self.mounts.top_of(&path::to_bytes(absolute)).is_some()
    }
}

impl fmt::Debug for Vfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vfs").field("root_path", &self.root_path).finish_non_exhaustive()
    }
}
