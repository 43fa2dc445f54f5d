//! The steps that the operations share: scanning the tree, recording it, and comparing.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use super::catalog::Catalog;
use super::format::{self, CheckpointRecord, ManifestEntry, Purpose, Selected, StoredManifest};
use super::known::KnownInodes;
use super::manifest::{Manifest, live_objects};
use super::scan::ScanInputs;
use super::source::StoredFiles;
use super::store::{Digest, Locked, Lookup, Writer, digest_of};
use super::{Checkpoint, Checkpoints, EarlyEnd, Progress, review};
use crate::error::Cause;
use crate::snapshot::{
    ChangeSet, Diff, NamedPaths, Omission, Recorded, Selection, Snapshot, Source, WalkScope,
};
use crate::tree::Ino;
use crate::vfs::policy::Gitignore;
use crate::vfs::{TreeFailure, path};
use crate::{ErrorKind, Operation, Policy};

/// The length of the longest file that `read_live` returns.
const MAX_REVIEWED: u64 = 64 << 20;

/// The state that one operation needs to scan the tree: the catalog, the exclusions and the stat
/// cache.
pub(super) struct Survey<'a> {
    checkpoints: &'a Checkpoints,
    pub(super) catalog: Catalog,
    excludes: Vec<String>,
    patterns: Gitignore,
    boot: Option<String>,
    /// The stat cache. It is filled from the newest checkpoint of the whole tree, if that
    /// checkpoint was taken since the machine last booted.
    known: RefCell<KnownInodes>,
    /// If true, an entry that the operating system refuses to read is omitted. If false, it is an
    /// error.
    omits_unreadable: bool,
}

fn boot_id() -> Option<String> {
    let (file, mut id) =
        (crate::ambient::open("/proc/sys/kernel/random/boot_id".as_ref()), String::new());
    file.ok()?.read_to_string(&mut id).ok().filter(|&len| len > 0).map(|_| id)
}

pub(super) fn save_selection(store: &mut Writer<'_>, selection: &Selection) -> io::Result<Digest> {
    store.put(&format::encode(&Selected::of(selection))?)
}

pub(super) fn load_selection(store: &dyn Lookup, digest: &Digest) -> io::Result<Selection> {
    format::decode::<Selected>(&store.get(digest)?)?.into_selection()
}

impl<'a> Survey<'a> {
    /// Creates a survey that applies the exclusions of each of `records`, and those of
    /// `checkpoints`.
    pub(super) fn new(
        checkpoints: &'a Checkpoints,
        store: &dyn Lookup,
        catalog: Catalog,
        records: &[&CheckpointRecord],
    ) -> Result<Self, EarlyEnd> {
        let mut excludes = Vec::<String>::new();
        for more in records.iter().map(|record| &record.excludes).chain([&checkpoints.excludes]) {
            if !excludes.ends_with(more) {
                excludes.extend_from_slice(more);
            }
        }
        // Validate the patterns by compiling them as a policy, which has the same syntax and
        // reports which pattern is wrong and why.
        checkpoints.sandbox.restrict(excludes.iter().fold(Policy::new(), Policy::deny))?;
        let mut patterns = Gitignore::default();
        excludes.iter().try_for_each(|line| patterns.add(line)).map_err(io::Error::other)?;

        let boot = boot_id();
        let newest = catalog.newest_whole().filter(|it| boot.is_some() && it.boot == boot);
        let known = match newest.map(|record| KnownInodes::load(store, &record.manifest)) {
            // The stat cache only saves work, so ignore damage to the newest checkpoint. Failing
            // here would make the older checkpoints unusable too.
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => None,
            loaded => loaded.transpose()?,
        };
        let known = RefCell::new(known.unwrap_or_default());
        let omits_unreadable = !records.is_empty();
        Ok(Self { checkpoints, catalog, excludes, patterns, boot, known, omits_unreadable })
    }

    #[cfg(feature = "branch")]
    pub(super) fn omitting_unreadable(self) -> Self {
        Self { omits_unreadable: true, ..self }
    }

    /// Reads the selected part of the tree. With no `store`, its files are only hashed.
    pub(super) fn scan(
        &self,
        selection: &Selection,
        mut store: Option<&mut Writer<'_>>,
    ) -> crate::Result<Manifest> {
        let checkpoints = self.checkpoints;
        let expected_entries = self.catalog.newest_whole().map(|record| record.entries);
        let scan = ScanInputs {
            known: &mut self.known.borrow_mut(),
            put: &mut |object| {
                store.as_mut().map_or_else(|| Ok(digest_of(object)), |it| it.put(object))
            },
            store_dir: Some(checkpoints.store.dir_id),
            progress: Progress { entries: 0, expected_entries, bytes: 0 },
            report: &|progress| {
                (checkpoints.report)(progress);
                checkpoints.check_not_stopped()
            },
        };
        let (excludes, omits_unreadable) = (self.patterns.clone(), self.omits_unreadable);
        // `unlocks` lets the walk temporarily add permissions to an unreadable entry. Otherwise a
        // command could prevent its own undo with one `chmod 0`.
        let scope = WalkScope { selection, excludes, unlocks: true, omits_unreadable };
        checkpoints.sandbox.vfs().run_on_tree(Operation::Checkpoint, |cx| scan.run(cx, &scope))
    }

    pub(super) fn snapshot(&self, manifest: &Manifest) -> io::Result<Snapshot> {
        manifest.to_snapshot(self.checkpoints.sandbox.vfs(), &self.patterns)
    }

    pub(super) fn load(&self, store: &dyn Lookup, stored: &StoredManifest) -> io::Result<Snapshot> {
        self.snapshot(&Manifest::load(store, stored)?)
    }

    /// Adds a checkpoint to the transaction. With a `selection` it holds only those paths.
    pub(super) fn record(
        &self,
        store: &mut Writer<'_>,
        (number, name): (u64, String),
        purpose: Purpose,
        manifest: &Manifest,
        selection: Option<&Selection>,
    ) -> io::Result<CheckpointRecord> {
        let lengths = manifest.entries.iter().filter_map(ManifestEntry::blob).map(|blob| blob.len);
        let record = CheckpointRecord {
            name,
            root: self.checkpoints.root.clone(),
            created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            purpose,
            excludes: self.excludes.clone(),
            entries: manifest.entries.iter().filter_map(ManifestEntry::stat).count() as u64,
            bytes: lengths.fold(0, u64::saturating_add),
            boot: self.boot.clone(),
            manifest: manifest.save(store)?,
            selection: selection.map(|selection| save_selection(store, selection)).transpose()?,
            ending: None,
        };
        store.add(number, &record)?;
        Ok(record)
    }
}

impl NamedPaths {
    /// Narrows `set` to the changes at and beneath these paths. Fails if a path is hidden, or
    /// exists on neither side of `set`.
    pub(super) fn narrow(&self, set: &mut ChangeSet) -> Result<(), TreeFailure> {
        for path in &self.0 {
            let found = set.sides.each_ref().map(|side| {
                path::names(path).try_fold(Some(Ino::ROOT), |dir, name| {
                    dir.and_then(|dir| side.omission(dir, name))
                        .map_or(Ok(side.child(dir, name)), Err)
                })
            });
            let is_found =
                found.iter().any(|found| matches!(found, Ok(Some(_)) | Err(Omission::Unreadable)));
            let cause = if is_found && !found.contains(&Err(Omission::Hidden)) {
                continue;
            } else if found.iter().any(Result::is_err) {
                Cause::new(ErrorKind::InvalidInput, "it is excluded or hidden")
            } else {
                let why = "neither the checkpoint nor the tree has that path";
                io::Error::new(io::ErrorKind::NotFound, why).into()
            };
            return Err(TreeFailure { path: path::to_os(path).into_owned(), cause });
        }
        set.narrow(&self.selection());
        Ok(())
    }
}

/// If `record` is a checkpoint of only some paths, narrows `set` to those paths.
pub(super) fn narrow_to_held(
    set: &mut ChangeSet,
    store: &dyn Lookup,
    record: &CheckpointRecord,
) -> io::Result<()> {
    if let Some(digest) = &record.selection {
        set.narrow(&load_selection(store, digest)?);
    }
    Ok(())
}

impl Checkpoints {
    fn check_not_stopped(&self) -> io::Result<()> {
        if (self.should_stop)() { Err(io::Error::other("it was stopped")) } else { Ok(()) }
    }

    pub(super) fn lock(&self) -> io::Result<Locked<'_>> {
        self.store.lock(|| self.check_not_stopped())
    }

    pub(super) fn catalog(&self, store: &dyn Lookup) -> io::Result<Catalog> {
        Catalog::load(store, &self.root)
    }

    /// Reads a file from the live tree. Returns `None` if the file cannot be read or is too long.
    pub(super) fn read_live(&self, path: &std::path::Path) -> Option<Vec<u8>> {
        self.sandbox.no_symlinks().with_read_limit(MAX_REVIEWED).read(path).ok()
    }

    pub(super) fn create_for(
        &self,
        purpose: Purpose,
        name: Option<&str>,
    ) -> Result<(Checkpoint, Manifest), EarlyEnd> {
        let locked = self.lock()?;
        let created = locked.write(|store| {
            let survey = Survey::new(self, store.lookup(), self.catalog(store.lookup())?, &[])?;
            let name = survey.catalog.reserve(store, purpose, name)?;
            let manifest = survey.scan(&Selection::all(), Some(store))?;
            let record = survey.record(store, name, purpose, &manifest, None)?;
            Ok::<_, EarlyEnd>((Checkpoint::of(&record), manifest))
        })?;
        locked.fill_reserve();
        Ok(created)
    }

    pub(super) fn remove_chosen(
        &self,
        choose: impl FnOnce(&Catalog) -> Result<Vec<(u64, CheckpointRecord)>, TreeFailure>,
    ) -> Result<Vec<Checkpoint>, EarlyEnd> {
        let locked = self.lock()?;
        let chosen = choose(&locked.read(|store| self.catalog(store))?)?;
        if !chosen.is_empty() {
            let freed = write_with_reserve(&locked, |store| {
                chosen.iter().try_for_each(|(number, _)| store.remove(*number))?;
                Ok(store.retain(&live_objects(store.lookup())?)?)
            })?;
            // The checkpoints are gone even if this fails, and later ones reuse the space.
            let _ = locked.compact(freed);
        }
        Ok(chosen.iter().map(|(_, record)| Checkpoint::of(record)).collect())
    }

    /// Compares the checkpoint `from` with the checkpoint `to`, or else with the tree.
    pub(super) fn compare(
        &self,
        from: Option<&str>,
        to: Option<&str>,
        paths: &[PathBuf],
        out: Option<&mut dyn Write>,
    ) -> Result<Diff, EarlyEnd> {
        let paths = self.named_paths(paths)?;
        self.lock()?.read(|store| {
            let catalog = self.catalog(store)?;
            let from = catalog.find(from)?.1.clone();
            let to = to.map(|to| catalog.find(Some(to)).map(|(_, it)| it.clone())).transpose()?;
            let records = Vec::from_iter([&from].into_iter().chain(&to));
            let survey = Survey::new(self, store, catalog, &records)?;
            let later = match &to {
                Some(to) => survey.load(store, &to.manifest)?,
                None => survey.snapshot(&survey.scan(&paths.selection(), None)?)?,
            };
            let mut set = ChangeSet::new(&survey.load(store, &from.manifest)?, &later);
            paths.narrow(&mut set)?;
            records.iter().try_for_each(|record| narrow_to_held(&mut set, store, record))?;
            let (mut diff, source) = (set.diff(), StoredFiles(store));
            review::group(&mut diff, &set, 0, &source);
            if let Some(out) = out {
                for change in &diff {
                    let read = |side, file: Recorded<'_>| match (side, &to) {
                        (1, None) => Ok(self.read_live(&change.path())),
                        _ => source.read(file, usize::MAX).map(Some),
                    };
                    out.write_all(&set.patch_of(change, read)?)?;
                }
            }
            Ok(diff)
        })
    }

    pub(super) fn named_paths(&self, paths: &[PathBuf]) -> Result<NamedPaths, TreeFailure> {
        NamedPaths::new(self.sandbox.root(), paths)
    }
}

/// Like [`Locked::write`], but if the disk is full, deletes the store's reserve file and retries.
/// Meant for the operations that a user needs to recover from a full disk, such as undo and remove.
pub(super) fn write_with_reserve<T>(
    locked: &Locked<'_>,
    work: impl Fn(&mut Writer<'_>) -> Result<T, EarlyEnd>,
) -> Result<T, EarlyEnd> {
    match locked.write(&work) {
        Err(stop) if stop.kind() == ErrorKind::StorageFull && locked.release_reserve() => {
            locked.write(work)
        }
        result => result,
    }
}
