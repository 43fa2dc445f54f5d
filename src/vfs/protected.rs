//! Protects host files, such as a policy file or an audit log, in whichever mount holds them.

use std::path::{Path, PathBuf};

use super::policy::{Effect, Layer, Restrictions};
use super::resolve::Mount;
use super::{Vfs, path};
use crate::error::{Cause, ErrorKind};

impl Vfs {
    /// Protects these host files in each mount that has them, and in those that are added later.
    pub(super) fn protect_files(
        &mut self,
        files: impl IntoIterator<Item = PathBuf>,
    ) -> Result<(), Cause> {
        let mut added = rpds::RedBlackTreeSetSync::default();
        for file in files {
            if !self.protected_files.contains(&file) {
                self.protected_files.insert_mut(file.clone());
                added.insert_mut(file);
            }
        }
        if added.is_empty() {
            Ok(())
        } else {
            self.mounts.try_update(|mount| protect(mount, &added))
        }
    }
}

/// Protects those of the host's `files` that lie in `mount`.
pub(super) fn protect(
    mount: &mut Mount,
    files: &rpds::RedBlackTreeSetSync<PathBuf>,
) -> Result<(), Cause> {
    if files.is_empty() || mount.dir.host().is_none() {
        return Ok(());
    }
    let host = mount.host_path().ok_or_else(|| {
        let why = "this system cannot tell whether the log or policy file lies in a directory \
                   from `from_dir`; open that with `Sandbox::new`";
        Cause::new(ErrorKind::Unsupported, why)
    })?;
    protect_in(&mut mount.restrictions, &host, files)
}

/// [`protect`], for restrictions on the host directory `host`.
pub(super) fn protect_in(
    restrictions: &mut Restrictions,
    host: &Path,
    files: &rpds::RedBlackTreeSetSync<PathBuf>,
) -> Result<(), Cause> {
    for within in files.range(host.to_owned()..).map_while(|file| file.strip_prefix(host).ok()) {
        let within = path::to_bytes(within);
        if restrictions.effect_at(&within, false).is_none() {
            restrictions.add_patterns(&Layer::literal(Effect::Protect, &within)?, b"");
        }
    }
    Ok(())
}
