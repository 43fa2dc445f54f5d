//! Creating a handle on a subdirectory (`subdir`), or a handle with another sandbox mounted in it
//! (`mount`).

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Cause, OsError};
use crate::vfs::resolve::{Components, Dir, Inspecting, Last, Mount, MountRole, MountTable};
use crate::vfs::{At, Context, Vfs, path};
use crate::{Access, ErrorKind, FileType};

impl Context<'_> {
    pub(crate) fn subdir(&self, at: At<'_>) -> Result<Vfs, Cause> {
        let mounts = self.mounts();
        let root = self.resolve(at, Last::Follow, Components::Many, |dentry| {
            if !dentry.stat_target(Access::Inspect)?.is_dir() {
                return Err(OsError::NotDir.into());
            }
            let (location, within) = (dentry.location(), dentry.path_in_mount());
            // Call `beneath` before opening the directory. If a rule is a closure, `beneath`
            // records this directory as the root of a handle, and renaming it is refused from then
            // on. A rename would leave the new handle passing outdated paths to the closure.
            let restrictions = dentry.restrictions().beneath(&within);
            let authorized = dentry.authorize(Inspecting, FileType::Dir)?;
            Ok(Mount {
                role: MountRole::Top { alias: alias_of(mounts, &location) },
                location,
                restrictions,
                dir: authorized.open_dir()?,
                opened_root: dentry.mount().opened_root.clone(),
                path_in_root: path::append(&dentry.mount().path_in_root, &within),
                links: Default::default(),
            })
        })?;
        let root_path = path::from_location(root.location.clone());
        let mut inner = MountTable::new(root);
        for mount in mounts.beneath(&inner.root().location.clone()) {
            inner.insert(mount.clone());
        }
        (inner.rooted, inner.strict) = (mounts.rooted, mounts.strict);
        Ok(Vfs { mounts: inner, root_path, ..Vfs::clone(self.vfs) })
    }

    pub(crate) fn mount(&self, path: &Path, other: &Vfs) -> Result<Vfs, Cause> {
        let (location, role) = mount_point(self.mounts(), path, other.mounts.root())?;
        if location == self.mounts().root().location {
            return Err(Cause::new(ErrorKind::InvalidInput, "the root cannot be covered"));
        }
        let mut joined = Vfs::clone(self.vfs);
        if matches!(role, MountRole::Inner) {
            joined.mounts.remove_beneath(&location);
        }
        joined.add_host_rules(other.host_rules.iter())?;
        for mut mount in relocate(&other.mounts, &location, &role) {
            joined.host_rules.apply_to(&mut mount)?;
            joined.mounts.insert(Arc::new(mount));
        }
        joined.sinks.extend(&other.sinks);
        Ok(joined)
    }
}

/// A top-level mount can have an alias: the path that the caller opened it by, as opposed to its
/// canonical path. Returns `location` rewritten to start with that alias, if there is one.
fn alias_of(mounts: &MountTable, location: &[u8]) -> Option<Vec<u8>> {
    let (top, rest) = mounts.top_of(location)?;
    let MountRole::Top { alias: Some(alias) } = &top.role else { return None };
    Some(path::join(alias, rest))
}

/// Returns copies of all the mounts in `mounts`, in which the root mount and the mounts beneath it
/// are moved to `location`. If two mounts in the result have the same location, the later one wins.
fn relocate(mounts: &MountTable, location: &[u8], role: &MountRole) -> Vec<Mount> {
    let root = &mounts.root().location;
    // The root mount may cover part of another mount, as a root at `/a/b` covers part of a mount at
    // `/a`. In that case, keep the root at its old location too. Otherwise anyone who holds the
    // handle could uncover that part by mounting the handle elsewhere.
    let hides = mounts.iter().skip(1).any(|outer| path::is_within(root, &outer.location));
    let staying = mounts.iter().filter(|mount| hides || !path::is_within(&mount.location, root));
    let moved = mounts.iter().filter_map(|mount| {
        let rest = path::strip_prefix(&mount.location, root)?;
        let role = if rest.is_empty() { role.clone() } else { MountRole::Inner };
        Some(Mount { location: path::join(location, rest), role, ..Mount::clone(mount) })
    });
    staying.map(|mount| Mount::clone(mount)).chain(moved).collect()
}

/// Returns the location and role that `incoming` gets when it is mounted at `path`.
fn mount_point(
    mounts: &MountTable,
    path: &Path,
    incoming: &Mount,
) -> Result<(Vec<u8>, MountRole), Cause> {
    let text = path::parse(path)?;
    let outside = path::is_absolute(&text) && !mounts.rooted && mounts.top_of(&text).is_none();
    if outside && !mounts.strict && !path::has_dot_dot(&text) {
        let location = path::to_location(path);
        // A host directory that is mounted at its own path stays reachable by both its canonical
        // path and its alias.
        return Ok(match &incoming.role {
            MountRole::Top { alias }
                if location == incoming.location || alias.as_ref() == Some(&location) =>
            {
                (incoming.location.clone(), incoming.role.clone())
            }
            _ => (location, MountRole::Top { alias: None }),
        });
    }
    let without_slash: PathBuf = path.components().collect();
    mounts.resolve(
        Dir::root_of(mounts.root()),
        &without_slash,
        Last::Follow,
        Components::One,
        |dentry| {
            match dentry.stat_target(Access::Inspect) {
                Ok(found) if !found.is_dir() => return Err(OsError::NotDir.into()),
                Err(cause) if !cause.is(OsError::NoEntry) => return Err(cause),
                _ => {}
            }
            // A mount that replaces a top-level mount is top-level too.
            let location = dentry.location();
            let role = mounts.get(&location).map_or(MountRole::Inner, |old| old.role.clone());
            Ok((location, role))
        },
    )
}
