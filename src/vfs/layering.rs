//! Replacing a mount's backend with one from outside `vfs`: a copy in memory, an overlay, or a
//! wrapper that injects faults. The mount keeps its rules, so every call on the new backend is
//! checked.

use super::backend::DirRef;
use super::policy::QuotaUsage;
use super::{Vfs, path};

/// Values that live as long as a mount does.
#[cfg(any(feature = "branch", all(feature = "exec", feature = "fuse", target_os = "linux")))]
type Attachments = Vec<Box<dyn std::any::Any + Send + Sync>>;

/// Creates the `OpenedRoot` for the host directory at `host_path`, which is about to replace a
/// mount's backend.
#[cfg(any(feature = "branch", all(feature = "exec", feature = "fuse", target_os = "linux")))]
fn opened_root(
    host_path: std::path::PathBuf,
    attachments: Attachments,
    is_overlayfs: bool,
) -> std::sync::Arc<super::resolve::OpenedRoot> {
    let mut opened = super::resolve::OpenedRoot::new(Some(host_path), None);
    if let Some(new) = std::sync::Arc::get_mut(&mut opened) {
        (new.attachments, new.is_overlayfs) = (attachments, is_overlayfs);
    }
    opened
}

/// A mount whose backend is about to be replaced.
pub(crate) struct Layered<'a> {
    pub(crate) dir: &'a DirRef,
    /// The mount's path from the sandbox's root, or `None` if it is mounted outside the root.
    pub(crate) path: Option<&'a [u8]>,
    pub(crate) is_read_only: bool,
    pub(crate) limits_usage: bool,
}

impl Vfs {
    /// Returns a handle with the same rules, in which each mount has the backend that `replace`
    /// returns.
    ///
    /// `replace` gets each backend's directory handle, on which no rule is checked. `clippy.toml`
    /// therefore lists this method under `disallowed-methods`, so each caller must state its
    /// reason.
    pub(crate) fn replace_backends<E>(
        &self,
        mut replace: impl FnMut(Layered<'_>) -> Result<DirRef, E>,
    ) -> Result<Self, E> {
        let mut replaced = self.clone();
        replaced.mounts.try_update(|mount| {
            mount.dir = replace(Layered {
                dir: &mount.dir,
                path: path::strip_prefix(&mount.location, &self.mounts.root().location),
                is_read_only: mount.restrictions.read_only,
                limits_usage: mount.restrictions.quotas().limits_usage(),
            })?;
            Ok(())
        })?;
        Ok(replaced)
    }

    /// Returns a handle with the same rules and root path, whose root directory is `dir`.
    /// `host_path` is the path of `dir` on the host. If `host_path` equals this handle's root path,
    /// `dir` is taken to be an overlayfs mounted over the original root. `attachments` are dropped
    /// with the last handle that uses `dir`.
    #[cfg(feature = "branch")]
    pub(crate) fn with_root(
        &self,
        dir: cap_std::fs::Dir,
        host_path: std::path::PathBuf,
        attachments: Attachments,
    ) -> Self {
        let (dir, root) = (super::backend::disk::DiskDir::root(dir), &self.mounts.root().location);
        let is_overlayfs = host_path == self.root_path;
        let opened = opened_root(host_path, attachments, is_overlayfs);
        self.with_mounts(|mount| {
            if mount.location == *root {
                mount.dir = if mount.is_no_xdev() { dir.clone().no_xdev() } else { dir.clone() };
                (mount.opened_root, mount.path_in_root, mount.links) =
                    (opened.clone(), Vec::new(), Default::default());
            }
        })
    }

    /// Returns a handle whose mounts are all host directories, so that a command can use them.
    /// `serve` exposes one mount through FUSE and returns the resulting host directory. It is
    /// called for each mount that is not on disk, or for every mount if `serves_all` is set.
    /// Returns `None` if no mount needs replacing.
    ///
    /// `serve` gets a handle on one mount alone, with the mount's rules and quotas and no audit
    /// sinks. The returned handle keeps the rules, so that refusals are reported, but drops the
    /// quotas, which would otherwise be charged twice for each change.
    #[cfg(all(feature = "exec", feature = "fuse", target_os = "linux"))]
    pub(crate) fn with_served_mounts<E>(
        &self,
        serves_all: bool,
        mut serve: impl FnMut(Self) -> Result<(cap_std::fs::Dir, std::path::PathBuf, Attachments), E>,
    ) -> Result<Option<Self>, E> {
        use super::resolve::{Mount, MountRole, MountTable};
        let is_served = |mount: &Mount| serves_all || mount.dir.host().is_none();
        if !self.mounts.iter().any(|mount| is_served(mount)) {
            return Ok(None);
        }
        let mut served = self.clone();
        served.mounts.try_update(|mount| {
            if is_served(mount) {
                let (dir, host_path, attachments) = serve(Self {
                    mounts: MountTable::new(Mount {
                        role: MountRole::Top { alias: None },
                        ..mount.clone()
                    }),
                    root_path: path::from_location(mount.location.clone()),
                    sinks: Default::default(),
                    host_rules: Default::default(),
                })?;
                let opened = opened_root(host_path, attachments, false);
                mount.dir = super::backend::disk::DiskDir::root(dir);
                (mount.opened_root, mount.path_in_root, mount.links) =
                    (opened, Vec::new(), Default::default());
                mount.restrictions.set_quotas(Default::default());
            }
            Ok(())
        })?;
        Ok(Some(served))
    }

    /// Returns a copy of this handle with restrictions that suit an overlay. The handle's backends
    /// must already be overlays. Changes to an overlay reach no real file, so the copy gets its own
    /// quota counters and no `max_usage`. If every mount of this handle is read-only, the copy's
    /// overlays become writable.
    pub(crate) fn with_overlay_rules(&self) -> Self {
        let ([own], lifts) = (Self::with_own_quotas([self]), self.is_read_only());
        own.with_mounts(|mount| {
            mount.restrictions.read_only &= !(lifts && mount.dir.host().is_none());
            mount.restrictions.set_quotas(mount.restrictions.quotas().without_usage());
        })
    }

    /// The id of the root directory, if the root is the only mount and no rule limits it.
    pub(crate) fn unrestricted_root(&self) -> Option<crate::metadata::FileId> {
        let root = self.mounts.root();
        let is_unrestricted = self.mounts.has_only_root() && !root.restrictions.limits_changes();
        is_unrestricted.then(|| root.dir.id().ok())?
    }

    /// Whether an audit sink or a quota must be told of each change.
    pub(crate) fn counts_changes(&self) -> bool {
        !self.sinks.is_empty() || !self.mounts.root().restrictions.quotas().is_empty()
    }

    /// Adds to `usage` how much of each of this handle's quotas has been used.
    pub(crate) fn add_usage_to(&self, usage: &mut QuotaUsage) {
        self.mounts.iter().for_each(|mount| usage.add(mount.restrictions.quotas()));
    }

    /// Returns copies of `handles` that charge copies of the quota counters instead of the
    /// originals. Handles that shared a quota share its copy.
    pub(crate) fn with_own_quotas<const N: usize>(handles: [&Self; N]) -> [Self; N] {
        let mut usage = QuotaUsage::default();
        handles.iter().for_each(|vfs| vfs.add_usage_to(&mut usage));
        if usage.is_empty() {
            return handles.map(Self::clone);
        }
        let copy = usage.copier();
        handles.map(|vfs| {
            vfs.with_mounts(|mount| {
                let quotas = copy(mount.restrictions.quotas());
                mount.restrictions.set_quotas(quotas);
            })
        })
    }
}

#[cfg(all(feature = "cli", target_os = "linux"))]
impl Vfs {
    /// Returns a handle that has only the root mount, moved to the path `at`. Commands in the
    /// `namespaces` tier see the root at that path.
    pub(crate) fn shown_at(&self, at: &std::path::Path) -> Self {
        use super::resolve::{Mount, MountRole, MountTable};
        let (location, role) = (path::to_location(at), MountRole::Top { alias: None });
        let mounts = MountTable::new(Mount { location, role, ..Mount::clone(self.mounts.root()) });
        Self { mounts, root_path: at.to_owned(), ..self.clone() }
    }
}
