//! Handles with less authority. What a handle has lost, no handle that comes from it regains.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Inner, Intent, Sandbox};
use crate::audit::Sink;
use crate::error::OsError;
use crate::error::{Cause, ErrorKind};
use crate::vfs::path;
use crate::vfs::policy::{Layer, Rights};
use crate::vfs::resolve::{Last, Mount, Reach, Role, Site};
use crate::{Access, Error, Operation, Policy, Result, ambient};

impl Sandbox {
    /// A handle whose root is the directory at `path`. It keeps this handle's rules, quotas,
    /// modes, sinks and the mounts beneath `path`, and holds that directory open.
    pub fn subdir(&self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.perform(Operation::Subdir, Intent::Hold, path, |call| {
            let root = call.resolve(path, Last::Follow, Reach::Path, |place| {
                if !place.examine_target(Access::Inspect)?.is_dir() {
                    return Err(OsError::NotDir.into());
                }
                let dir = place.dir.open_dir(&place.name)?;
                let within = place.within();
                let below = |top: &PathBuf| top.join(path::to_os(&within)).components().collect();
                Ok(Mount {
                    location: place.location(),
                    role: Role::Top { alias: self.alias_of(place) },
                    dir,
                    rights: place.rights().beneath(&within),
                    opened_at: place.mount.opened_at.as_ref().map(below),
                    owner: place.mount.owner.clone(),
                })
            })?;
            let beneath = |mount: &&Arc<Mount>| {
                path::strip_prefix(&mount.location, &root.location).is_some_and(|r| !r.is_empty())
            };
            Ok(self.with(|inner| {
                inner.view.others = call.view.mounts().filter(beneath).cloned().collect();
                inner.root = path::from_location(root.location.clone());
                inner.view.root = Arc::new(root.clone());
            }))
        })
    }

    /// `site` as spelled from the path that its top was opened by.
    fn alias_of(&self, site: &Site<'_>) -> Option<Vec<u8>> {
        let location = site.location();
        let (top, rest) = self.view().top_of(&location)?;
        let Role::Top { alias: Some(alias) } = &top.role else { return None };
        Some(path::join(alias, rest))
    }

    /// A handle that also obeys `policy`, in every mount. Patterns are relative to this handle's
    /// root, and to each folder that is mounted outside it. Quotas start from zero.
    ///
    /// Fails with [`InvalidPolicy`](crate::ErrorKind::InvalidPolicy) if a pattern is malformed.
    pub fn restrict(&self, policy: Policy) -> Result<Self> {
        self.derive(Operation::Restrict, self.root(), |inner| {
            let view = self.view();
            let layer = Layer::new(&policy, &view.root.location)?;
            for mount in inner.view.mounts_mut() {
                // Patterns start from each top that holds the mount. A closure hears one name for
                // an entry: from the root if possible, and otherwise the absolute one.
                let mut tops = view.tops_of(&mount.location);
                let Some((top, within)) = tops.next() else { continue };
                let origin = if Arc::ptr_eq(top, &view.root) { &b"."[..] } else { &top.location };
                mount.rights.add(&layer, origin, within);
                tops.for_each(|(_, within)| mount.rights.add_patterns(&layer, within));
            }
            inner.guard(policy.sources)
        })
    }

    /// A handle that also tells `sink` of each refusal, change and command.
    ///
    /// If the sink writes to a file that the sandbox can reach, that file is protected. See
    /// [`audit`](crate::audit) for what is recorded, and for what happens when a sink fails.
    pub fn audit(&self, sink: impl Sink) -> Result<Self> {
        self.derive(Operation::Audit, self.root(), |inner| {
            sink.files().iter().try_for_each(|log| inner.guard(ambient::names_of(log)?))?;
            inner.sinks.push(Arc::new(sink));
            Ok(())
        })
    }

    /// A handle that changes nothing, in any mount.
    #[must_use]
    pub fn read_only(&self) -> Self {
        self.with_rights(|rights| rights.read_only = true)
    }

    /// Whether every mount is read-only, by [`read_only`](Self::read_only) or by a policy's.
    pub fn is_read_only(&self) -> bool {
        self.view().mounts().all(|mount| mount.rights.read_only)
    }

    /// A handle that follows no symlink, and fails with
    /// [`SymlinkRefused`](crate::ErrorKind::SymlinkRefused) instead. Links can still be made, read
    /// and removed.
    #[must_use]
    pub fn no_symlinks(&self) -> Self {
        self.with_rights(|rights| rights.no_symlinks = true)
    }

    /// A handle that changes no file with several hard links, since another of them may be outside,
    /// and fails with [`HardLinkRefused`](crate::ErrorKind::HardLinkRefused) instead. Such a name
    /// can still be removed, renamed, or replaced by [`write_atomic`](Self::write_atomic).
    #[must_use]
    pub fn no_hard_link_writes(&self) -> Self {
        self.with_rights(|rights| rights.no_hard_link_writes = true)
    }

    /// A handle that steps onto none of the host's mounts beneath the root, bind mounts included,
    /// and fails with [`CrossesDevices`](crate::ErrorKind::CrossesDevices) instead. It has no
    /// bearing on [`mount`](Self::mount).
    #[must_use]
    pub fn no_mount_crossing(&self) -> Self {
        self.with(|inner| inner.view.mounts_mut().for_each(|m| m.dir = m.dir.clone().fenced()))
    }

    /// A handle for which `/` means the root and `..` stops there, as after `chroot`. This suits
    /// container images, whose links are absolute.
    ///
    /// A path that starts with [`root`](Self::root) keeps its usual meaning, so that the results of
    /// [`validate_path`](Self::validate_path) are still accepted.
    #[must_use]
    pub fn rooted(&self) -> Self {
        self.with(|inner| inner.view.rooted = true)
    }

    /// A handle that takes no absolute path and none with `..`, even one that would stay inside,
    /// and fails with [`PathEscapesSandbox`](crate::ErrorKind::PathEscapesSandbox) instead. The
    /// targets of symlinks are resolved as usual.
    #[must_use]
    pub fn strict(&self) -> Self {
        self.with(|inner| inner.view.strict = true)
    }

    /// A handle whose [`read`](Self::read) and [`read_to_string`](Self::read_to_string) take files
    /// of up to `bytes`. The default is 1 GiB. This guards memory and is no restriction:
    /// [`open`](Self::open) streams any size.
    #[must_use]
    pub fn with_read_limit(&self, bytes: u64) -> Self {
        self.with(|inner| inner.read_limit = bytes)
    }

    fn with_rights(&self, narrow: impl Fn(&mut Rights)) -> Self {
        self.with(|inner| inner.view.mounts_mut().for_each(|mount| narrow(&mut mount.rights)))
    }

    /// [`Self::with`] for a change that can fail.
    fn derive(
        &self,
        operation: Operation,
        path: &Path,
        change: impl FnOnce(&mut Inner) -> Result<(), Cause>,
    ) -> Result<Self> {
        let mut inner = Inner::clone(&self.inner);
        change(&mut inner).map_err(|cause| Error::new(operation, path, cause))?;
        Ok(Self { inner: Arc::new(inner) })
    }
}

impl Inner {
    /// Protects these host files, and the earlier ones, in each mount that shows them.
    pub(super) fn guard(&mut self, files: Vec<PathBuf>) -> Result<(), Cause> {
        self.guarded.extend(files);
        if self.guarded.is_empty() {
            return Ok(());
        }
        for mount in self.view.mounts_mut() {
            let host = match mount.host_path() {
                Some(host) => host,
                None if mount.dir.host().is_none() => continue,
                None => {
                    let why = "this system cannot tell whether the log or policy file lies in a \
                               directory from `from_dir`; open that with `Sandbox::new`";
                    return Err(Cause::new(ErrorKind::Unsupported, why));
                }
            };
            for within in self.guarded.iter().filter_map(|file| file.strip_prefix(&host).ok()) {
                let within = path::spell(within);
                let mut standing = mount.rights.standing.clone();
                mount.rights.patterns.advance(&mut standing, &within, false);
                if standing.barred().is_none() {
                    mount.rights.add(&Layer::guarding(&within)?, b".", b"");
                }
            }
        }
        Ok(())
    }
}
