//! Narrowing what a diff or a restore of a snapshot covers.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Snapshot;
use crate::ErrorKind;
use crate::error::Cause;
use crate::vfs::tree::{Body, Ino};
use crate::vfs::{Failure, path};

impl Snapshot {
    /// Leaves out all but `paths` and what is beneath them, so that a diff or a restore passes over
    /// the rest. The directories above them take the modes that they have in `live`.
    ///
    /// Each path is plain names from the root, and must be in one of the two snapshots.
    pub(crate) fn select(&mut self, paths: &[Vec<u8>], live: &Self) -> Result<(), Failure> {
        for path in paths {
            let fail = |cause| Failure { path: path::to_os(path).into_owned(), cause };
            if self.lookup(path).map_err(fail)?.or(live.lookup(path).map_err(fail)?).is_none() {
                let why = "neither the checkpoint nor the tree has that path";
                return Err(fail(std::io::Error::new(std::io::ErrorKind::NotFound, why).into()));
            }
        }
        let mut pending =
            vec![(Ino::ROOT, Some(Ino::ROOT), Vec::from_iter(paths.iter().map(|p| &**p)))];
        while let Some((dir, live_dir, paths)) = pending.pop() {
            if paths.iter().any(|path| path.is_empty()) {
                continue;
            }
            let mut wanted = BTreeMap::<_, Vec<_>>::new();
            for (name, rest) in paths.into_iter().map(path::split_first) {
                wanted.entry(name).or_default().push(rest);
            }
            let names = wanted.keys().map(|&name| name.into()).collect();
            self.keep_only(dir, names);
            if let Some(found) = live_dir.and_then(|dir| live.tree.get(dir).ok()) {
                self.tree.edit(dir, |dir| dir.permissions = found.permissions);
            }
            for (name, rests) in wanted {
                if rests.iter().all(|rest| !rest.is_empty()) {
                    let live_child = live_dir.and_then(|dir| live.subdir(dir, name));
                    let child = self.subdir(dir, name).unwrap_or_else(|| self.add_dir(dir, name));
                    pending.push((child, live_child, rests));
                }
            }
        }
        Ok(())
    }

    /// Has a restore spare what `live` had to leave out, and so could not bring back.
    pub(crate) fn spare_exclusions_of(&mut self, live: &Self) {
        if let (Some(own), Some(other)) = (&mut self.exclusions, &live.exclusions) {
            Arc::make_mut(own).exclude_files_of(other);
        }
    }

    /// Fails if the snapshot says nothing of that path.
    fn lookup(&self, path: &[u8]) -> Result<Option<Ino>, Cause> {
        let mut ino = Ino::ROOT;
        for name in path::names(path) {
            if self.excludes(ino, name) {
                return Err(Cause::new(ErrorKind::InvalidInput, "it is excluded or hidden"));
            }
            let Some(child) = self.child(ino, name) else { return Ok(None) };
            ino = child;
        }
        Ok(Some(ino))
    }

    fn child(&self, dir: Ino, name: &[u8]) -> Option<Ino> {
        Some(self.tree.get(dir).ok()?.children().ok()?.get(name)?.0)
    }

    fn subdir(&self, dir: Ino, name: &[u8]) -> Option<Ino> {
        self.child(dir, name)
            .filter(|&ino| self.tree.get(ino).is_ok_and(|it| it.children().is_ok()))
    }

    /// For a directory that only the live tree has, and that is to stay. It gets its mode later.
    fn add_dir(&mut self, parent: Ino, name: &[u8]) -> Ino {
        let ino = self.tree.add(Body::empty_dir(parent), crate::Permissions::from_mode(0o700));
        self.tree.link(parent, name, ino);
        ino
    }

    fn keep_only(&mut self, dir: Ino, names: HashSet<Box<[u8]>>) {
        self.tree.edit(dir, |dir| {
            if let Body::Dir { children, .. } = &mut dir.body {
                let kept = children.iter().filter(|(name, _)| names.contains(*name));
                *children = kept.map(|(name, child)| (name.clone(), *child)).collect();
            }
        });
        Arc::make_mut(self.exclusions.get_or_insert_default()).exclude_all_but(dir, names);
    }
}
