//! One tree from several handles.

use std::path::Path;
use std::sync::Arc;

use super::{Inner, Intent, Sandbox};
use crate::error::{Cause, OsError};
use crate::vfs::path;
use crate::vfs::resolve::{Last, Mount, Reach, Role, View};
use crate::{Access, ErrorKind, Operation, Result};

impl Sandbox {
    /// A handle in whose tree `other` appears at `path`. Nothing is changed on disk, and this
    /// handle stays as it is.
    ///
    /// - Inside the root, `path` may be a directory, which `other` then hides, or a new name in an
    ///   existing directory.
    /// - An absolute `path` outside the root makes a second tree, reached by absolute paths alone.
    ///   `..` leads no higher than its top. Use `other.root()` to keep a host folder at its own path.
    ///
    /// Each side keeps its own rules, quotas and rights; what is restricted afterwards holds for
    /// both. The sinks of both hear of everything. This handle's [`rooted`](Self::rooted) and
    /// [`strict`](Self::strict) modes apply. A rename or hard link between mounts fails with
    /// [`CrossesDevices`](ErrorKind::CrossesDevices), and a mount point and its ancestors cannot be
    /// renamed or removed.
    ///
    /// ```
    /// use beneath::{ErrorKind, Sandbox};
    ///
    /// let docs = Sandbox::temp()?;
    /// docs.write("guide.md", "# Guide")?;
    /// let ws = Sandbox::temp()?.mount("docs", docs.read_only())?;
    ///
    /// ws.copy("docs/guide.md", "mine.md")?;
    /// assert_eq!(ws.write("docs/guide.md", "").unwrap_err().kind(), ErrorKind::ReadOnly);
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn mount(&self, path: impl AsRef<Path>, other: Self) -> Result<Self> {
        let path = path.as_ref();
        self.perform(Operation::Mount, Intent::Hold, path, |call| {
            let (location, role) = mount_point(call.view, path, &other.view().root)?;
            if location == call.view.root.location {
                return Err(Cause::new(ErrorKind::InvalidInput, "the root cannot be covered"));
            }
            let mut inner = Inner::clone(&self.inner);
            if matches!(role, Role::Inner) {
                inner.view.others.retain(|old| !old.is_under(&location));
            }
            for mount in transplant(other.view(), &location, &role) {
                if inner.view.root.location != mount.location {
                    inner.view.others.retain(|old| old.location != mount.location);
                    inner.view.others.push(Arc::new(mount));
                }
            }
            let known = |sink: &&Arc<_>| self.inner.sinks.iter().any(|own| Arc::ptr_eq(own, sink));
            inner.sinks.extend(other.inner.sinks.iter().filter(|sink| !known(sink)).cloned());
            inner.turns.extend_from_slice(&other.inner.turns);
            inner.turns.sort_by_key(Arc::as_ptr);
            inner.turns.dedup_by_key(|turn| Arc::as_ptr(turn));
            inner.guard(other.inner.guarded.clone())?;
            Ok(Self { inner: Arc::new(inner) })
        })
    }
}

/// The mounts of `view`, once its root has moved to `location`. Later ones take precedence.
fn transplant(view: &View, location: &[u8], role: &Role) -> Vec<Mount> {
    let root = &view.root.location;
    // A root that lies in another of its view's trees hides a part of that tree, and must go on
    // doing so, or a holder could strip a cover by moving it.
    let covers = view.others.iter().any(|outer| view.root.is_under(&outer.location));
    let staying = view.mounts().filter(|mount| covers || !mount.is_under(root));
    let moved = view.mounts().filter_map(|mount| {
        let rest = path::strip_prefix(&mount.location, root)?;
        let role = if rest.is_empty() { role.clone() } else { Role::Inner };
        Some(Mount { location: path::join(location, rest), role, ..Mount::clone(mount) })
    });
    staying.map(|mount| Mount::clone(mount)).chain(moved).collect()
}

/// The location and role that `incoming` gets when it is mounted at `path`.
fn mount_point(view: &View, path: &Path, incoming: &Mount) -> Result<(Vec<u8>, Role), Cause> {
    let text = path::parse(path)?;
    let outside = path::is_absolute(&text) && !view.rooted && view.top_of(&text).is_none();
    if outside && !view.strict && !path::has_dot_dot(&text) {
        let location = path::to_location(path);
        // A host folder at its own path answers to both of its spellings.
        return Ok(match &incoming.role {
            Role::Top { alias }
                if location == incoming.location || alias.as_ref() == Some(&location) =>
            {
                (incoming.location.clone(), incoming.role.clone())
            }
            _ => (location, Role::Top { alias: None }),
        });
    }
    let without_slash: std::path::PathBuf = path.components().collect();
    view.resolve(&without_slash, Last::Follow, Reach::Name, |place| {
        match place.examine_target(Access::Inspect) {
            Ok(found) if !found.is_dir() => return Err(OsError::NotDir.into()),
            Err(cause) if !cause.is(OsError::NoEntry) => return Err(cause),
            _ => {}
        }
        let location = place.location();
        let covered_top = view.mounts().find(|old| old.is_top() && old.location == location);
        Ok((location, covered_top.map_or(Role::Inner, |old| old.role.clone())))
    })
}
