//! Derives more restricted handles. A derived handle never regains access that its parent lacked.

use std::sync::Arc;

use super::policy::{Effect, HandleMode, PolicyLayer, Restrictions};
use super::resolve::Mount;
use super::{Vfs, ops};
use crate::audit::Sink;
use crate::error::Cause;
use crate::{Policy, ambient};

impl Vfs {
    pub(crate) fn restrict(&self, mut policy: Policy) -> Result<Self, Cause> {
        let max_usage = policy.take_max_usage();
        let narrowed = self.with_policy(policy)?;
        let Some(max_usage) = max_usage else { return Ok(narrowed) };
        // The `max_usage` quota measures the tree through `narrowed`, so rules that are added to
        // later handles cannot hide files from the count. The quota owns `narrowed`, so `narrowed`
        // must not have the quota too: that would be an `Arc` cycle.
        let limited = narrowed.with_policy(max_usage)?;
        let scan = Box::new(move || ops::scan_usage(&narrowed.mounts));
        limited.mounts.root().restrictions.quotas().start_usage(scan)?;
        Ok(limited)
    }

    fn with_policy(&self, policy: Policy) -> Result<Self, Cause> {
        let root = self.mounts.root();
        let layer = PolicyLayer::new(&policy, &root.location)?;
        let mut narrowed = self.with_mounts(|mount| {
            // Add the policy's patterns once for each top-level mount that contains `mount`. Add
            // its closures only once, because a closure gets a single path for an entry: relative
            // to the sandbox's root if the entry is beneath that root, and otherwise absolute.
            let mut tops = self.mounts.tops_of(&mount.location).into_iter();
            let Some((top, within)) = tops.next() else { return };
            let origin = if Arc::ptr_eq(top, root) { &b"."[..] } else { &top.location };
            mount.restrictions.add(&layer, origin, within);
            tops.for_each(|(_, within)| mount.restrictions.add_patterns(&layer, within));
        });
        narrowed.add_host_rules(policy.sources.into_iter().map(|file| (file, Effect::Protect)))?;
        Ok(policy.modes.into_iter().fold(narrowed, |vfs, mode| match mode {
            HandleMode::Rooted => vfs.rooted(),
            HandleMode::Strict => vfs.strict(),
            HandleMode::NoSymlinks => vfs.no_symlinks(),
            HandleMode::NoMountCrossing => vfs.no_mount_crossing(),
            HandleMode::NoHardLinkWrites => vfs.no_hard_link_writes(),
            HandleMode::NoEscapingSymlinks => vfs.no_escaping_symlinks(),
        }))
    }

    pub(crate) fn audit(&self, sink: Arc<dyn Sink>) -> Result<Self, Cause> {
        let mut audited = self.clone();
        for log in sink.files() {
            audited.add_host_rules(
                ambient::names_of(&log)?.into_iter().map(|file| (file, Effect::Protect)),
            )?;
        }
        audited.sinks.add(sink);
        Ok(audited)
    }

    pub(crate) fn read_only(&self) -> Self {
        self.with_restrictions(|all| all.read_only = true)
    }

    pub(crate) fn no_symlinks(&self) -> Self {
        self.with_restrictions(|all| all.no_symlinks = true)
    }

    pub(crate) fn no_hard_link_writes(&self) -> Self {
        self.with_restrictions(|all| all.no_hard_link_writes = true)
    }

    /// Returns a handle that changes hard-linked files in place instead of copying them first.
    /// Fails if this handle has been restricted, because it could then change a protected or
    /// outside file through another hard link to that file.
    pub(crate) fn write_through_hard_links(&self) -> Result<Self, Cause> {
        let is_narrowed = |mount: &Arc<Mount>| {
            let all = &mount.restrictions;
            !all.writes_through_hard_links
                && (!mount.path_in_root.is_empty()
                    || all.limits_changes()
                    || all.no_symlinks
                    || !all.quotas().is_empty())
        };
        if self.mounts.iter().any(is_narrowed) {
            let why = "writing through hard links must be allowed before the handle is restricted";
            return Err(Cause::new(crate::ErrorKind::InvalidInput, why));
        }
        Ok(self.with_restrictions(|all| all.writes_through_hard_links = true))
    }

    pub(crate) fn no_escaping_symlinks(&self) -> Self {
        self.with_restrictions(|all| all.no_escaping_symlinks = true)
    }

    pub(crate) fn no_mount_crossing(&self) -> Self {
        self.with_mounts(|mount| mount.dir = mount.dir.clone().no_xdev())
    }

    pub(crate) fn rooted(&self) -> Self {
        let mut rooted = self.clone();
        rooted.mounts.rooted = true;
        rooted
    }

    pub(crate) fn strict(&self) -> Self {
        let mut strict = self.clone();
        strict.mounts.strict = true;
        strict
    }

    fn with_restrictions(&self, add: impl Fn(&mut Restrictions)) -> Self {
        self.with_mounts(|mount| add(&mut mount.restrictions))
    }

    pub(super) fn with_mounts(&self, mut change: impl FnMut(&mut Mount)) -> Self {
        let mut changed = self.clone();
        let Ok(()) = changed.mounts.try_update(|mount| {
            change(mount);
            Ok::<_, std::convert::Infallible>(())
        });
        changed
    }
}
