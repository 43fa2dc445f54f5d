//! The tree being written: open directories, and taking a name that may be in use.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use super::error::EntryFailure;
use super::limits::Budget;
use super::links::Link;
use super::{Error, ErrorKind, Existing, Limit, Options, SkipReason, links};
use crate::vfs::{Replace, StagedFile};
use crate::{ErrorKind as Refusal, Metadata, Sandbox};

/// A lookup through more names than this counts towards [`Limit::Entries`].
const FREE_LOOKUP: u64 = 64;

/// One name in an open directory.
pub(super) struct EntrySlot<'a> {
    pub(super) dir: Sandbox,
    pub(super) name: &'a Path,
}

impl<'a> EntrySlot<'a> {
    /// `dir` is the directory that holds `path`.
    pub(super) fn new(dir: Sandbox, path: &'a Path) -> Self {
        Self { dir, name: Path::new(path.file_name().unwrap_or_default()) }
    }
}

pub(super) struct Destination {
    pub(super) root: Sandbox,
    options: Options,
    /// The latest entry's directory, as the archive spells it. Most entries share the one before's.
    parent: Option<(PathBuf, Sandbox)>,
    /// The real paths of the directories that were made as parents. Unused under `Replace`.
    implied: BTreeSet<PathBuf>,
    /// The symlinks that were made, by real path.
    pub(super) links: BTreeMap<PathBuf, Link>,
    /// Whether the tree holds a link with an inner `..`, once that is known.
    pub(super) has_inner_dot_dot: Option<bool>,
    pub(super) entries: Budget,
    name_bytes: Budget,
}

impl Destination {
    pub(super) fn new(sandbox: &Sandbox, options: Options) -> Self {
        Self {
            root: if options.rooted { sandbox.rooted() } else { sandbox.clone() },
            options,
            parent: None,
            implied: BTreeSet::new(),
            links: BTreeMap::new(),
            has_inner_dot_dot: None,
            entries: options.limits.budget(Limit::Entries),
            name_bytes: options.limits.budget(Limit::NameBytes),
        }
    }

    /// Counts names that will stay in memory.
    pub(super) fn retain(&mut self, names: &[&Path]) -> Result<(), Error> {
        self.name_bytes.spend(names.iter().map(|name| name.as_os_str().len() as u64).sum())
    }

    /// Counts a long lookup as the entries that would take as long. Through a chain of links, a
    /// name of a few bytes can pass through 80,000 directories.
    pub(super) fn count_lookup(&mut self, path: &Path) -> Result<(), Error> {
        match links::lookup_length(&self.links, path) {
            0..=FREE_LOOKUP => Ok(()),
            names => self.entries.spend(names / 4),
        }
    }

    /// Opens the directory that holds `path`, and makes it first if it is missing.
    pub(super) fn slot<'a>(&mut self, path: &'a Path) -> Result<EntrySlot<'a>, EntryFailure> {
        let parent = path.parent().unwrap_or(Path::new(""));
        let dir = match &self.parent {
            Some((spelled, dir)) if spelled.as_os_str() == parent.as_os_str() => dir.clone(),
            _ => {
                let dir = self.open_dir(parent)?;
                self.parent = Some((parent.into(), dir.clone()));
                dir
            }
        };
        Ok(EntrySlot::new(dir, path))
    }

    /// Opens the directory that holds `path`, for the next [`Self::slot`], if it exists and is quick
    /// to look up. Gives whether that directory is open.
    pub(super) fn enter_parent(&mut self, path: &Path) -> bool {
        let parent = path.parent().unwrap_or(Path::new(""));
        let is_open = |(spelled, _): &(PathBuf, _)| spelled.as_os_str() == parent.as_os_str();
        if parent.as_os_str().is_empty() || self.parent.as_ref().is_some_and(is_open) {
            return true;
        }
        let is_quick = links::lookup_length(&self.links, parent) <= FREE_LOOKUP;
        let opened = is_quick.then(|| self.root.subdir(parent).ok()).flatten();
        self.parent = opened.map(|dir| (parent.into(), dir));
        self.parent.is_some()
    }

    fn open_dir(&mut self, path: &Path) -> Result<Sandbox, EntryFailure> {
        if path.as_os_str().is_empty() {
            return Ok(self.root.clone());
        }
        self.count_lookup(path)?;
        match self.root.subdir(path) {
            Err(error) if error.kind() == Refusal::NotFound => {}
            opened => return Ok(opened?),
        }
        // One name can imply 2,000 directories, so they are counted before they are made.
        let ancestors: Vec<_> = path.ancestors().filter(|dir| *dir != Path::new("")).collect();
        let missing = ancestors.partition_point(|dir| !self.root.try_exists(dir).unwrap_or(false));
        self.entries.spend(missing as u64)?;
        self.root.create_dir_all(path)?;
        let dir = self.root.subdir(path)?;
        if self.options.existing != Existing::Replace {
            for made in self.relative(dir.root())?.ancestors().take(missing) {
                self.retain(&[made])?;
                self.implied.insert(made.into());
            }
        }
        Ok(dir)
    }

    /// A location that the sandbox gave, as a path from the root.
    pub(super) fn relative(&self, location: &Path) -> Result<PathBuf, EntryFailure> {
        let within = location.strip_prefix(self.root.root()).map(Path::to_owned);
        within.map_err(|_| {
            EntryFailure::skip(SkipReason::LeadsOutside, "the path leads to another mount")
        })
    }

    /// The slot's path from the root, through no link.
    pub(super) fn real_path(&self, slot: &EntrySlot<'_>) -> Result<PathBuf, EntryFailure> {
        Ok(self.relative(slot.dir.root())?.join(slot.name))
    }

    /// Makes a directory, or merges with the one that is there. Gives whether it is the archive's
    /// to set the mode and the time of.
    pub(super) fn create_dir(&mut self, slot: &EntrySlot<'_>) -> Result<bool, EntryFailure> {
        match slot.dir.create_dir(slot.name) {
            Err(error) if error.kind() == Refusal::AlreadyExists => {}
            made => return Ok(made.map(|()| true)?),
        }
        let old = slot.dir.symlink_metadata(slot.name)?;
        if old.is_dir() {
            let real = self.real_path(slot)?;
            return Ok(self.options.existing == Existing::Replace || self.implied.remove(&real));
        }
        self.allow_replacing(&old)?;
        slot.dir.remove_file(slot.name)?;
        self.links.remove(&self.real_path(slot)?);
        slot.dir.create_dir(slot.name)?;
        Ok(true)
    }

    /// Gives a complete file the slot's name.
    pub(super) fn commit(
        &mut self,
        slot: &EntrySlot<'_>,
        mut file: StagedFile,
    ) -> Result<(), EntryFailure> {
        let old = match file.commit(Replace::No) {
            // Replacing a name needs no quota for a new one.
            Err(error)
                if matches!(error.kind(), Refusal::AlreadyExists | Refusal::QuotaExceeded) =>
            {
                slot.dir.symlink_metadata(slot.name).map_err(|_| error)?
            }
            committed => return Ok(committed?),
        };
        self.allow_replacing(&old)?;
        if old.is_dir() {
            slot.dir.remove_dir(slot.name)?;
        }
        Ok(file.commit(if old.is_dir() { Replace::No } else { Replace::Yes })?)
    }

    /// Puts a link in the slot. `make` makes it whole under the name that it is
    /// given, or leaves nothing. `is_same` says whether what is there already is just that.
    pub(super) fn create(
        &mut self,
        slot: &EntrySlot<'_>,
        mut make: impl FnMut(&Path) -> Result<(), EntryFailure>,
        is_same: impl FnOnce(&Metadata) -> bool,
    ) -> Result<(), EntryFailure> {
        match make(slot.name) {
            Err(failure) if failure.is(Refusal::AlreadyExists) => {}
            made => return made,
        }
        let EntrySlot { dir, name } = slot;
        let old = dir.symlink_metadata(name)?;
        if self.options.existing == Existing::Replace && is_same(&old) {
            return Ok(());
        }
        self.allow_replacing(&old)?;
        let remove_dir = || if old.is_dir() { dir.remove_dir(name) } else { Ok(()) };

        // The old entry stays until the new one is whole.
        let temporary = format!(".beneath-{:016x}.tmp", RandomState::new().hash_one(()));
        if dir.validate_write(&temporary).is_err_and(|e| e.kind() == Refusal::PolicyDenied) {
            // A rule refuses the temporary name, so the old entry has to go first.
            if old.is_dir() { remove_dir() } else { dir.remove_file(name) }?;
            return make(name);
        }
        make(temporary.as_ref())?;
        if let Err(error) = remove_dir().and_then(|()| dir.rename(&temporary, name)) {
            discard(dir, temporary.as_ref())?;
            return Err(error.into());
        }
        Ok(())
    }

    /// What a name in use comes to, when it may not be replaced.
    pub(super) fn name_is_taken(&self) -> EntryFailure {
        match self.options.existing {
            Existing::Fail => Error::new(ErrorKind::Exists, "it exists already").into(),
            _ => EntryFailure::skip(SkipReason::Exists, "it exists already"),
        }
    }

    fn allow_replacing(&mut self, old: &Metadata) -> Result<(), EntryFailure> {
        if self.options.existing != Existing::Replace {
            return Err(self.name_is_taken());
        }
        if !old.is_dir() && !old.is_symlink() {
            return Ok(());
        }
        // The open directory may have been reached through it.
        self.parent = None;
        let search = || links::any_has_inner_dot_dot(&self.root);
        if !self.options.rooted && *self.has_inner_dot_dot.get_or_insert_with(search) {
            let why = "it would replace a directory or a link, which could make an existing link \
                       with `..` in its target lead outside";
            return Err(EntryFailure::skip(SkipReason::LeadsOutside, why));
        }
        Ok(())
    }
}

/// Removes what must not stay. Failing at that is never a mere skip.
pub(super) fn discard(dir: &Sandbox, path: &Path) -> Result<(), Error> {
    match dir.remove_file(path) {
        Err(error) if error.kind() != Refusal::NotFound => {
            let why = format!("cannot remove what was made of it: {}", error.reason());
            Err(Error::new(ErrorKind::Write(std::io::Error::from(error).kind()), why))
        }
        _ => Ok(()),
    }
}
