//! The parts of a handle that the command launcher needs.
//!
//! Code outside `vfs` that holds a mount's root directory is confined only by the kernel, and not
//! by the policy check. So each method here that exposes such a directory takes
//! a [`LauncherKey`].

use std::collections::BTreeSet;
use std::io;
use std::path::{Component, PathBuf};
use std::sync::Arc;

use super::backend::{DirRef, Entries, LookupError};
use super::handle::NO_HOST_PATH;
use super::policy::Needs;
use super::resolve::{Mount, MountRole};
use super::{Vfs, path};
use crate::error::Cause;
use crate::{ErrorKind, Metadata};

/// A token required by the methods that return a directory with no policy check.
pub(crate) struct LauncherKey(());

impl LauncherKey {
    /// Creates the token. `clippy.toml` lists this function under `disallowed-methods`, so each
    /// caller needs a lint exception that states its reason.
    pub(crate) fn new() -> Self {
        Self(())
    }
}

impl Vfs {
    /// Returns all the mounts, starting with the root.
    pub(crate) fn mounts(&self) -> impl Iterator<Item = &Arc<Mount>> {
        self.mounts.iter()
    }

    pub(crate) fn is_branch(&self) -> bool {
        !self.mounts.root().opened_root.attachments.is_empty() && !self.is_temporary()
    }

    /// Returns the names of the mounts that are direct children of the directory at `location`.
    pub(crate) fn mount_names_in(&self, location: &[u8]) -> BTreeSet<Vec<u8>> {
        self.mounts.names_in(location)
    }

    /// Returns a copy of this handle with the restrictions that `other` applies to its subdirectory
    /// `within`. The copy loses any restrictions of its own, so call this only on a newly opened
    /// handle.
    pub(crate) fn restricted_like(&self, other: &Self, within: &[u8]) -> Self {
        let restrictions = &other.mounts.root().restrictions;
        self.with_mounts(|mount| mount.restrictions = restrictions.beneath(within))
    }

    /// Returns a copy of this handle with the root directory of `other` added as a mount, at the
    /// absolute path that it has in `other`. This works even after `Sandbox::rooted` or
    /// `Sandbox::strict`, which keep a caller from naming that path.
    pub(crate) fn with_host_tree(&self, other: &Self) -> Result<Self, Cause> {
        let (mut joined, mut mount) = (self.clone(), Mount::clone(other.mounts.root()));
        if self.mounts.top_of(&mount.location).is_some() {
            mount.role = MountRole::Inner;
        }
        self.host_rules.apply_to(&mut mount)?;
        joined.mounts.insert(Arc::new(mount));
        Ok(joined)
    }

    /// Returns the path at which a command should see `mount`. That is normally the mount's path in
    /// the sandbox. If that path starts with the placeholder `NO_HOST_PATH`, the placeholder is
    /// replaced by the root directory's current path on the host.
    pub(crate) fn command_path(&self, mount: &Mount) -> Result<PathBuf, Cause> {
        let location = path::from_location(mount.location.clone());
        match self.mounts.top_of(&mount.location).filter(|_| location.starts_with(NO_HOST_PATH)) {
            Some((top, rest)) => Ok(top.host_dir()?.join(path::to_os(rest)).components().collect()),
            None => Ok(location),
        }
    }
}

impl Mount {
    /// Returns the mount's directory handle, which enforces none of the mount's restrictions.
    pub(crate) fn export(&self, _: LauncherKey) -> Result<&cap_std::fs::Dir, Cause> {
        self.on_disk()
    }

    fn on_disk(&self) -> Result<&cap_std::fs::Dir, Cause> {
        let why = "a command on a sandbox in memory needs Linux and the `fuse` feature";
        Ok(self.dir.host().ok_or(Cause::new(ErrorKind::Unsupported, why))?.dir())
    }

    /// Returns the directory's path on the host.
    pub(crate) fn host_dir(&self) -> Result<PathBuf, Cause> {
        self.on_disk()?;
        let why = "the sandbox has no path on this host";
        self.host_path().ok_or(Cause::new(ErrorKind::Unsupported, why))
    }

    /// Returns the value of type `T` in the `attachments` of the mount's `OpenedRoot`, if there is
    /// one.
    pub(crate) fn attachment<T: 'static>(&self) -> Option<&T> {
        self.opened_root.attachments.iter().find_map(|attached| attached.downcast_ref())
    }

    pub(crate) fn needs(&self) -> Needs {
        self.restrictions.needs(self.is_no_xdev())
    }

    /// Returns the second absolute path by which the file API accepts this mount, if there is one
    /// and it contains no `..`.
    pub(crate) fn alias(&self) -> Option<PathBuf> {
        let MountRole::Top { alias: Some(alias) } = &self.role else { return None };
        Some(path::from_location(alias.clone()))
            .filter(|alias| alias.components().all(|part| part != Component::ParentDir))
    }

    pub(crate) fn is_no_xdev(&self) -> bool {
        Arc::ptr_eq(&self.dir, &self.dir.clone().no_xdev())
    }

    pub(crate) fn scan_dir(&self, _: LauncherKey) -> ScanDir {
        ScanDir(self.dir.clone())
    }
}

/// A directory handle with which the launcher searches a mount for entries that match the policy's
/// patterns. It returns names and metadata, even of denied entries, but cannot read a file or
/// change anything.
pub(crate) struct ScanDir(DirRef);

pub(crate) type ScanEntries = Entries;

impl ScanDir {
    pub(crate) fn list(&self, name: &[u8]) -> io::Result<(Self, ScanEntries)> {
        let (dir, entries) = self.0.list(name).map_err(as_vanished)?;
        Ok((Self(dir), entries))
    }

    pub(crate) fn metadata(&self, name: &[u8]) -> io::Result<Metadata> {
        self.0.metadata(name).map_err(as_vanished)
    }
}

/// Converts a lookup error, reporting a directory that was replaced by a symlink as `NotFound`.
fn as_vanished(error: LookupError) -> io::Error {
    match error {
        LookupError::ResolveAgain => io::ErrorKind::NotFound.into(),
        LookupError::Os(error) => error,
    }
}
