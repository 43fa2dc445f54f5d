//! The steps of each operation, from taking the store's lock to the last change of the tree.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use super::catalog::{Catalog, Naming};
use super::format::{Entry, Record};
use super::manifest::{KnownFiles, Manifest, Outline, live_objects};
use super::scan::Scan;
use super::source::StoredFiles;
use super::store::{Digest, Locked, Lookup, Writer, digest_of};
use super::{Checkpoint, Checkpoints, Progress, Restored, Stop, patch};
use crate::error::Cause;
use crate::snapshot::{Diff, restore_from};
use crate::vfs::{Context, Failure, path};
use crate::{Access, ErrorKind, FileType, Operation, Policy, Sandbox};

/// The tree without what is excluded.
struct Scope {
    tree: Sandbox,
    excludes: Vec<String>,
}

/// What the newest checkpoint tells of the live tree.
struct Previous {
    known: KnownFiles,
    entries: Option<u64>,
}

impl Previous {
    fn load(store: &dyn Lookup, catalog: &Catalog) -> io::Result<Self> {
        let manifest = match catalog.newest().map(|record| Manifest::load(store, record)) {
            // It only saves work, and its damage must not keep older checkpoints from being used.
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => None,
            loaded => loaded.transpose()?,
        };
        let known = manifest.as_ref().map(Manifest::known_files).unwrap_or_default();
        Ok(Self { known, entries: catalog.newest().map(|record| record.entries) })
    }
}

impl Checkpoints {
    fn check_not_stopped(&self) -> io::Result<()> {
        if (self.should_stop)() { Err(io::Error::other("it was stopped")) } else { Ok(()) }
    }

    pub(super) fn lock(&self) -> io::Result<Locked<'_>> {
        self.store.lock(|| self.check_not_stopped())
    }

    /// With the patterns that `record` was taken with, and this handle's.
    fn scope(&self, record: Option<&Record>) -> Result<Scope, Stop> {
        let mut excludes = record.map(|record| record.excludes.clone()).unwrap_or_default();
        if !excludes.ends_with(&self.excludes) {
            excludes.extend_from_slice(&self.excludes);
        }
        let tree = self.sandbox.restrict(excludes.iter().fold(Policy::new(), Policy::deny))?;
        Ok(Scope { tree, excludes })
    }

    fn scan(
        &self,
        scope: &Scope,
        previous: &Previous,
        put: &mut dyn FnMut(&[u8]) -> io::Result<Digest>,
    ) -> crate::Result<Manifest> {
        let progress = Progress { entries: 0, expected_entries: previous.entries, bytes: 0 };
        let report = &|progress| {
            (self.report)(progress);
            self.check_not_stopped()
        };
        let (known, store_dir) = (&previous.known, self.store.dir_id);
        let scan = Scan { known, put, store_dir, progress, report };
        scope.tree.vfs().run_on_tree(Operation::Checkpoint, |cx| scan.run(cx))
    }

    /// Adds a checkpoint of the live tree to the transaction.
    fn record(
        &self,
        store: &mut Writer<'_>,
        catalog: &Catalog,
        scope: &Scope,
        naming: Naming<'_>,
    ) -> Result<(Checkpoint, Manifest), Stop> {
        let (number, name) = catalog.reserve(store, naming)?;
        let previous = Previous::load(store.lookup(), catalog)?;
        let manifest = self.scan(scope, &previous, &mut |object| store.put(object))?;
        let is_held = |entry: &&Entry| matches!(entry, Entry::Dir { .. } | Entry::Leaf { .. });
        let lengths = manifest.entries.iter().filter_map(Entry::file).map(|(blob, _)| blob.len);
        let record = Record {
            name,
            root: self.root.clone(),
            created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            is_undo: naming == Naming::Undo,
            excludes: scope.excludes.clone(),
            origin: manifest.origin.into(),
            mode: manifest.mode,
            entries: manifest.entries.iter().filter(is_held).count() as u64,
            bytes: lengths.fold(0, u64::saturating_add),
            manifest: manifest.save(store)?,
        };
        store.add(number, &record)?;
        Ok((Checkpoint::of(&record), manifest))
    }

    pub(super) fn create_named(&self, naming: Naming<'_>) -> Result<Checkpoint, Stop> {
        let scope = self.scope(None)?;
        self.lock()?.write(|store| {
            let catalog = Catalog::load(store.lookup(), &self.root)?;
            Ok(self.record(store, &catalog, &scope, naming)?.0)
        })
    }

    pub(super) fn remove_chosen(
        &self,
        choose: impl FnOnce(&Catalog) -> Result<Vec<(u64, Record)>, Failure>,
    ) -> Result<Vec<Checkpoint>, Stop> {
        let locked = self.lock()?;
        let chosen = choose(&locked.read(|store| Catalog::load(store, &self.root))?)?;
        if !chosen.is_empty() {
            let freed = locked.write(|store| {
                chosen.iter().try_for_each(|(number, _)| store.remove(*number))?;
                store.retain(&live_objects(store.lookup())?)
            })?;
            // They are gone either way, and later checkpoints reuse the space.
            let _ = locked.compact(freed);
        }
        Ok(chosen.iter().map(|(_, record)| Checkpoint::of(record)).collect())
    }

    pub(super) fn compare(
        &self,
        name: Option<&str>,
        paths: &[PathBuf],
        out: Option<&mut dyn Write>,
    ) -> Result<Diff, Stop> {
        let paths = self.plain_paths(paths)?;
        self.lock()?.read(|store| {
            let catalog = Catalog::load(store, &self.root)?;
            let (_, record) = catalog.find(name)?;
            let (scope, previous) = (self.scope(Some(record))?, Previous::load(store, &catalog)?);
            let live = self.scan(&scope, &previous, &mut |object| Ok(digest_of(object)))?;
            let [wanted, live] = scope.outlines(Manifest::load(store, record)?, live, &paths)?;
            let diff = wanted.diff(&live).with_git_data_last();
            if let Some(out) = out {
                let tree = scope.tree.no_symlinks();
                for change in &diff {
                    let stored = wanted.blob(change.inos[0]);
                    out.write_all(&patch::render(change, stored, store, &tree)?)?;
                }
            }
            Ok(diff)
        })
    }

    pub(super) fn roll_back(&self, name: &str, paths: &[PathBuf]) -> Result<Restored, Stop> {
        let paths = self.plain_paths(paths)?;
        if self.sandbox.is_read_only() {
            let refuse = |cx: &Context<'_>| Ok(cx.root().check(Access::Write, FileType::Dir)?);
            self.sandbox.vfs().run_on_tree(Operation::Restore, refuse)?;
        }
        let locked = self.lock()?;
        let (scope, undo, known, wanted) = locked.write(|store| {
            let catalog = Catalog::load(store.lookup(), &self.root)?;
            let (_, record) = catalog.find(Some(name))?;
            let (scope, wanted) =
                (self.scope(Some(record))?, Manifest::load(store.lookup(), record)?);
            let (undo, live) = self.record(store, &catalog, &scope, Naming::Undo)?;
            let known = live.known_files();
            let [wanted, live] = scope.outlines(wanted, live, &paths)?;
            verify_changes(store.lookup(), &wanted, &live)?;
            Ok::<_, Stop>((scope, undo, known, wanted))
        })?;
        locked.read(|store| {
            let source = StoredFiles { store, checkpoint: &wanted, known: &known };
            let restored = scope.tree.vfs().run_on_tree(Operation::Restore, |cx| {
                cx.begin_change();
                restore_from(cx, &wanted.snapshot, &source)
            })?;
            Ok(Restored { undo, restored })
        })
    }

    /// Each path as names from the root. No link is followed: they are names in a checkpoint too.
    fn plain_paths(&self, paths: &[PathBuf]) -> Result<Vec<Vec<u8>>, Failure> {
        let plain = |given: &PathBuf| {
            let bytes = path::parse(given)?;
            let within = match given.has_root() {
                true => path::strip_prefix(&bytes, &path::to_location(self.sandbox.root())),
                false => Some(&*bytes),
            };
            let names = within.ok_or(Cause::ESCAPE)?.split(|&byte| byte == b'/');
            let names = Vec::from_iter(names.filter(|name| !matches!(*name, b"" | b".")));
            match names.iter().position(|name| *name == b"..") {
                Some(0) => Err(Cause::ESCAPE),
                Some(_) => Err(Cause::new(ErrorKind::InvalidPath, "write the path without `..`")),
                None => Ok(names.join(&b'/')),
            }
        };
        let named =
            |given: &PathBuf| plain(given).map_err(|cause| Failure { path: given.clone(), cause });
        paths.iter().map(named).collect()
    }
}

impl Scope {
    /// A checkpoint, narrowed to `paths` if there are any, and the live tree.
    fn outlines(
        &self,
        wanted: Manifest,
        live: Manifest,
        paths: &[Vec<u8>],
    ) -> Result<[Outline; 2], Failure> {
        let vfs = self.tree.vfs();
        let (mut wanted, live) = (wanted.into_outline(vfs)?, live.into_outline(vfs)?);
        wanted.snapshot.spare_exclusions_of(&live.snapshot);
        if !paths.is_empty() {
            wanted.snapshot.select(paths, &live.snapshot)?;
        }
        Ok([wanted, live])
    }
}

/// Reads back what a restore will write, and what undoing it would: that may have been stored long ago.
fn verify_changes(store: &dyn Lookup, wanted: &Outline, live: &Outline) -> Result<(), Failure> {
    for change in &wanted.diff(live) {
        for blob in [wanted.blob(change.inos[0]), live.blob(change.inos[1])].into_iter().flatten() {
            let read = blob.stream(store, |_, _| Ok(()));
            read.map_err(|error| Failure { path: change.path(), cause: error.into() })?;
        }
    }
    // A file that its owner cannot read is written again, even if it has not changed.
    for (&ino, blob) in &wanted.blobs {
        if wanted.snapshot.is_unreadable(ino) {
            blob.stream(store, |_, _| Ok(()))?;
        }
    }
    Ok(())
}
