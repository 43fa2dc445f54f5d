//! Rules that are keyed by host path, and apply in every mount or grant that contains the path.
//! They protect policy files and audit logs, and deny the directories in which this library stores
//! its state.

use std::path::{Path, PathBuf};

use rpds::RedBlackTreeMapSync;

use super::policy::{Effect, PolicyLayer, Restrictions};
use super::resolve::Mount;
use super::{Vfs, path};
use crate::error::{Cause, ErrorKind};

/// Maps each host path to its effect: [`Effect::Protect`] for a file, and [`Effect::Deny`] for a
/// directory. The paths contain no symlinks.
#[derive(Clone, Default)]
pub(crate) struct HostRules(RedBlackTreeMapSync<PathBuf, Effect>);

impl HostRules {
    pub(super) fn iter(&self) -> impl Iterator<Item = (PathBuf, Effect)> {
        self.0.iter().map(|(path, effect)| (path.clone(), *effect))
    }

    /// The paths that have `effect`.
    #[cfg(feature = "exec")]
    pub(crate) fn paths(&self, effect: Effect) -> impl Iterator<Item = &PathBuf> {
        self.0.iter().filter(move |(_, own)| **own == effect).map(|(path, _)| path)
    }

    pub(super) fn apply_to(&self, mount: &mut Mount) -> Result<(), Cause> {
        if self.0.is_empty() {
            return Ok(());
        }
        let Some(host) = mount.known_host_path()? else { return Ok(()) };
        self.apply_in(&mut mount.restrictions, &host, Effect::Deny)?;
        self.apply_in(&mut mount.restrictions, &host, Effect::Protect)
    }

    /// Adds the rules with `effect` to `restrictions`, which are those of the host directory `host`.
    pub(crate) fn apply_in(
        &self,
        restrictions: &mut Restrictions,
        host: &Path,
        effect: Effect,
    ) -> Result<(), Cause> {
        let is_dir = effect == Effect::Deny;
        if is_dir && host.ancestors().any(|dir| self.0.get(dir) == Some(&effect)) {
            let why =
                "a checkpoint store, a branch or a cache cannot be a root, a mount or a grant";
            return Err(Cause::new(ErrorKind::InvalidInput, why));
        }
        let inside = self.0.range(host.to_owned()..);
        let inside = inside.map_while(|(path, own)| Some((path.strip_prefix(host).ok()?, *own)));
        for (within, _) in inside.filter(|(_, own)| *own == effect) {
            let within = path::to_bytes(within);
            let present = restrictions.effect_at(&within, is_dir);
            if present.is_none_or(|present| is_dir && present != effect) {
                restrictions.add_patterns(&PolicyLayer::literal(effect, &within)?, b"");
            }
        }
        Ok(())
    }
}

impl Vfs {
    /// Adds each of `rules` to every mount that contains the rule's host path. Mounts that are
    /// added later get the rules too.
    pub(crate) fn add_host_rules(
        &mut self,
        rules: impl IntoIterator<Item = (PathBuf, Effect)>,
    ) -> Result<(), Cause> {
        let mut added = HostRules::default();
        for (path, effect) in rules {
            if self.host_rules.0.get(&path).is_none_or(|&old| old != effect && old != Effect::Deny)
            {
                self.host_rules.0.insert_mut(path.clone(), effect);
                added.0.insert_mut(path, effect);
            }
        }
        if added.0.is_empty() {
            Ok(())
        } else {
            self.mounts.try_update(|mount| added.apply_to(mount))
        }
    }

    #[cfg(feature = "exec")]
    pub(crate) fn host_rules(&self) -> &HostRules {
        &self.host_rules
    }

    /// Returns the host path of each mount that has one.
    #[cfg(any(feature = "checkpoint", feature = "exec"))]
    pub(crate) fn host_paths(&self) -> Result<Vec<PathBuf>, Cause> {
        self.mounts.iter().filter_map(|mount| mount.known_host_path().transpose()).collect()
    }
}

impl Mount {
    /// Returns this mount's path on the host, or `None` for an in-memory mount that has none. Fails
    /// if the mount is on disk and its path cannot be determined.
    fn known_host_path(&self) -> Result<Option<PathBuf>, Cause> {
        if self.dir.host().is_none() {
            return Ok(self.opened_path());
        }
        self.host_path().map(Some).ok_or_else(|| {
            let why = "this system cannot tell whether a directory from `from_dir` holds the log, \
                       policy file or store; open it with `Sandbox::new`";
            Cause::new(ErrorKind::Unsupported, why)
        })
    }
}
