//! Which paths an overlay may have changed, and whether its base has changed them too.

use super::super::Volumes;
use super::super::imports::{Origin, base_file};
use super::super::volume::VolumeState;
use crate::error::Cause;
use crate::tree::{Ino, Inode};
use crate::vfs::backend::DestinationDir;
use crate::vfs::{Vfs, path};
use crate::{ErrorKind, Metadata};

/// An overlay's changes at one moment.
pub(crate) struct OverlayChanges(Vec<MountChanges>);

/// One mount of the overlay.
struct MountChanges {
    /// The mount's path from the root.
    path: Vec<u8>,
    state: VolumeState,
    top: Ino,
}

/// How much of an entry may differ from the base's.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    /// The directory's own attributes. Its changed entries are listed separately.
    Directory,
    Tree,
}

/// Which side has changed a path at which an overlay and its base differ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ChangedBy {
    Overlay,
    Base,
    Both,
}

impl Volumes {
    /// The changes of the overlay `vfs`, whose mounts lie on these volumes.
    #[expect(
        clippy::disallowed_methods,
        reason = "it only asks each mount for its place in a volume"
    )]
    pub(crate) fn overlay_changes(&self, vfs: &Vfs) -> Result<OverlayChanges, Cause> {
        let (mut layers, no_overlay) =
            (Vec::new(), || Cause::new(ErrorKind::InvalidInput, "that is not an overlay"));
        vfs.replace_backends(|mount| {
            match (mount.dir.destination(b".")?.dir, mount.path) {
                (DestinationDir::Memory { volume, ino }, Some(path)) => {
                    let volume =
                        self.get(volume).filter(|it| it.base.is_some()).ok_or_else(no_overlay)?;
                    let state = volume.lock();
                    layers.push(MountChanges {
                        path: path.to_vec(),
                        state: state.holding(state.image()),
                        top: Ino(ino),
                    });
                }
                _ if mount.is_read_only && mount.path != Some(b"") => {}
                (_, Some(_)) => return Err(no_overlay()),
                (_, None) => {
                    return Err(Cause::new(
                        ErrorKind::Unsupported,
                        "it has a writable mount outside its root",
                    ));
                }
            }
            Ok(mount.dir.clone())
        })?;
        Ok(OverlayChanges(layers))
    }
}

impl OverlayChanges {
    /// Calls `visit` with each path at which the overlay may differ from its base.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&[u8], Extent)) {
        for MountChanges { path: top_path, state, top } in &self.0 {
            // A change to a file shows under its other hard links, which could be anywhere.
            let has_other_names = |(ino, origin): (&Ino, &Origin)| {
                let is_changed = |inode: &Inode| {
                    (origin.found.is_file() && !origin.is_data_in_base)
                        || !has_attributes_of(inode, origin)
                };
                !origin.found.is_dir()
                    && origin.links_in_base > 0
                    && state.tree.find(*ino).is_some_and(is_changed)
            };
            if state.imports.origins.iter().any(has_other_names) {
                visit(top_path, Extent::Tree);
                continue;
            }
            let mut pending = vec![(*top, top_path.clone())];
            while let Some((dir, at)) = pending.pop() {
                let Ok(children) = state.tree.get(dir).and_then(Inode::children) else { continue };
                let imported =
                    state.imports.names.get(&dir).into_iter().flat_map(|names| names.keys());
                for name in
                    children.keys().chain(imported.filter(|name| !children.contains_key(*name)))
                {
                    let path = path::append(&at, name);
                    match children.get(name) {
                        Some(&(ino, kind))
                            if kind.is_dir() && state.imports.named(dir, name) == Some(ino) =>
                        {
                            visit(&path, Extent::Directory);
                            pending.push((ino, path));
                        }
                        _ => visit(&path, Extent::Tree),
                    }
                }
            }
        }
    }

    /// `live` is what the base has at `path` now.
    pub(crate) fn changed_by(&self, path: &[u8], live: Option<&Metadata>) -> ChangedBy {
        let holders =
            self.0.iter().filter_map(|layer| Some((layer, path::strip_prefix(path, &layer.path)?)));
        let Some((MountChanges { state, top, .. }, within)) =
            holders.min_by_key(|(_, rest)| rest.len())
        else {
            return ChangedBy::Base;
        };
        let (mut ino, mut names) = (*top, path::names(within).peekable());
        while let Some(next) = names.peek().and_then(|name| state.imports.named(ino, name)) {
            (ino, _) = (next, names.next());
        }
        let has_child = |dir: Ino, name: &[u8]| {
            state.tree.get(dir).and_then(Inode::children).map(|all| all.get(name).map(|it| it.0))
        };
        let is_unchanged = match (names.next(), live) {
            (None, Some(live)) => {
                let Some(origin) = state.imports.origins.get(&ino) else { return ChangedBy::Both };
                let is_untouched_dir = live.is_dir()
                    && has_child(origin.parent, &origin.name).is_ok_and(|child| child == Some(ino))
                    && state
                        .tree
                        .find(ino)
                        .is_some_and(|dir| dir.permissions == origin.found.permissions);
                if is_untouched_dir && live.permissions != origin.found.permissions {
                    return ChangedBy::Base;
                }
                is_same(&origin.found, live)
            }
            (None, None) => false,
            (Some(_), None) => true,
            (Some(name), Some(live)) => match state.imports.files.get(&base_file(live)) {
                Some(linked) => {
                    state.imports.origins.get(linked).is_some_and(|it| is_same(&it.found, live))
                }
                // The overlay has moved the directory, and the base's entry has gone along with it.
                None => {
                    state.tree.find(ino).is_some_and(|dir| dir.nlink > 0)
                        && has_child(ino, name).is_ok_and(|it| it.is_none())
                }
            },
        };
        if is_unchanged { ChangedBy::Overlay } else { ChangedBy::Both }
    }
}

fn has_attributes_of(inode: &Inode, Origin { found, xattrs, .. }: &Origin) -> bool {
    (inode.permissions, inode.modified, inode.owner.uid, inode.owner.gid, &inode.xattrs)
        == (found.permissions, found.modified, found.uid, found.gid, xattrs)
}

/// Whether the base's entry is as it was when it was imported. A directory's entries do not count.
fn is_same(then: &Metadata, now: &Metadata) -> bool {
    let state = |it: &Metadata| (!it.is_dir()).then_some((it.len, it.modified, it.changed));
    (base_file(then), then.permissions, state(then))
        == (base_file(now), now.permissions, state(now))
}
