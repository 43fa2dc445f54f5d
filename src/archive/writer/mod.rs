//! Writes entries in the archive's order, and then what has to wait for the end.

mod files;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::path::{Component, Path, PathBuf};

use self::files::PendingFile;
use super::destination::{Destination, EntrySlot, discard};
use super::entry::{ArchiveEntry, EntryKind, Mode, relative_path};
use super::error::EntryFailure;
use super::links::Link;
use super::pool::Pool;
use super::queue::Consumer;
use super::{Existing, Limit, Options, Report, Result, SkipReason, Skipped, link_check, links};
use crate::{ErrorKind, FileTimes, Permissions, Sandbox};

const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;

/// How often a deferred link is tried. Without a bound, a chain of them would take quadratic time.
const MAX_PASSES: usize = 8;

pub(super) struct Writer {
    options: Options,
    tree: Destination,
    report: Report,
    /// Directories by real path. Filling one changes its time, and its mode may prevent filling it.
    dirs: BTreeMap<PathBuf, ArchiveEntry>,
    /// Links with an inner `..` in their target, by path.
    deferred_links: BTreeMap<PathBuf, Link>,
    /// Started once the first file has shown that the order of staging cannot matter.
    pool: Option<Pool>,
    pending: VecDeque<PendingFile>,
}

/// An entry that did not fail.
enum Written {
    Extracted,
    /// It has no place in the destination, or none yet.
    PassedOver,
}

impl Writer {
    pub(super) fn new(sandbox: &Sandbox, options: Options) -> Self {
        Self {
            options,
            tree: Destination::new(sandbox, options),
            report: Report::default(),
            dirs: BTreeMap::new(),
            deferred_links: BTreeMap::new(),
            pool: None,
            pending: VecDeque::new(),
        }
    }

    pub(super) fn run(mut self, mut queue: Consumer) -> (Report, Result<()>) {
        let mut result = Ok(());
        while result.is_ok()
            && let Some(entry) = queue.next_entry()
        {
            result = self.take(&entry, &mut queue);
        }
        drop(queue);
        let result = result.and_then(|()| self.settle());
        // After a failure too, what was written must be safe and have its modes.
        let result = result.and(self.make_deferred_links());
        let result = result.and(self.remove_escaping_links());
        let result = result.and(self.finish_dirs());
        (self.report, result)
    }

    fn take(&mut self, entry: &ArchiveEntry, queue: &mut Consumer) -> Result<()> {
        let outcome = self.write(entry, queue);
        if outcome.is_err() || entry.local_name.is_some() {
            // The report lists entries in the archive's order.
            self.settle()?;
        }
        self.record(&entry.path, outcome)?;
        let Some(local_name) = &entry.local_name else { return Ok(()) };
        self.tree.retain(&[local_name])?;
        let why = format!("only its second name, {local_name:?}, which its local header gives");
        self.record(&entry.path, Err(EntryFailure::Skip(SkipReason::ConflictingName, why.into())))
    }

    fn record(&mut self, name: &Path, outcome: Result<Written, EntryFailure>) -> Result<()> {
        match outcome {
            Ok(Written::Extracted) => self.report.entries += 1,
            Ok(Written::PassedOver) | Err(EntryFailure::Incomplete) => {}
            Err(EntryFailure::Stop(error)) => return Err(error.at(name)),
            Err(EntryFailure::Skip(reason, message)) => {
                self.tree.retain(&[name]).map_err(|error| error.at(name))?;
                self.report.skipped.push(Skipped { path: name.into(), reason, message });
            }
        }
        Ok(())
    }

    fn write(
        &mut self,
        entry: &ArchiveEntry,
        queue: &mut Consumer,
    ) -> Result<Written, EntryFailure> {
        self.tree.entries.spend(1)?;
        if matches!(entry.kind, EntryKind::Dir)
            && entry.path.components().all(|part| part == Component::RootDir)
        {
            return Ok(Written::PassedOver);
        }
        let path = relative_path(&entry.path, &self.options)?;
        // The destination's own mode is not the archive's to set.
        if path.as_os_str().is_empty() {
            return Ok(Written::PassedOver);
        }
        // A link that waits for the end holds its name like any earlier entry.
        if self.options.existing != Existing::Replace && self.deferred_links.contains_key(&path) {
            return Err(self.tree.name_is_taken());
        }
        self.deferred_links.remove(&path);
        match entry.kind {
            EntryKind::File { .. } => {}
            EntryKind::Dir if !self.may_be_pending(&path) => {}
            _ => self.settle()?,
        }
        match &entry.kind {
            EntryKind::File { len } => self.write_file(entry, &path, *len, queue),
            EntryKind::Dir => self.write_dir(entry, &path),
            EntryKind::Symlink { target } => {
                self.write_symlink(&path, Link::new(entry, target), None)
            }
            EntryKind::HardLink { original, len } => {
                self.write_hard_link(entry, &path, original, *len, queue)
            }
            EntryKind::Special => Err(special_file()),
        }
    }

    /// Remembers a file whose contents no checksum has covered yet.
    fn note_unverified(&mut self, entry: &ArchiveEntry, path: &Path) {
        if entry.is_verified_late {
            self.report.unverified.add(path, self.options.limits.get(Limit::NameBytes));
        }
    }

    fn write_dir(&mut self, entry: &ArchiveEntry, path: &Path) -> Result<Written, EntryFailure> {
        let slot = self.slot(path)?;
        if !self.tree.create_dir(&slot)? {
            return Ok(Written::Extracted);
        }
        // A private directory must not be open to others while it is filled.
        if entry.mode.bits() & 0o055 != 0o055 {
            let now = slot.dir.symlink_metadata(slot.name)?.permissions().mode();
            let private = now & (entry.mode.bits() | 0o7700);
            if private != now {
                slot.dir.set_permissions(slot.name, Permissions::from_mode(private))?;
            }
        }
        let real = self.tree.real_path(&slot)?;
        self.tree.retain(&[&real, &entry.path])?;
        self.dirs.insert(real, entry.clone());
        Ok(Written::Extracted)
    }

    fn write_hard_link(
        &mut self,
        entry: &ArchiveEntry,
        path: &Path,
        original: &Path,
        len: u64,
        queue: &mut Consumer,
    ) -> Result<Written, EntryFailure> {
        let of_original = |failure| match failure {
            EntryFailure::Skip(reason, why) => {
                EntryFailure::Skip(reason, format!("its original: {why}").into())
            }
            other => other,
        };
        let original = relative_path(original, &self.options).map_err(of_original)?;
        if let Some(link) = self.deferred_links.get(&original) {
            return self.write_symlink(path, Link::new(entry, &link.target), None);
        }
        self.tree.count_lookup(&original)?;
        self.tree.count_lookup(path)?;
        let root = self.tree.root.clone();
        let mut found =
            root.symlink_metadata(&original).map_err(|error| of_original(error.into()))?;
        if found.is_symlink() {
            // The same target can lead outside from another directory.
            let link = Link::new(entry, &root.read_link(&original)?);
            return self.write_symlink(path, link, Some(&original));
        } else if found.is_dir() {
            let reason = SkipReason::Sandbox(ErrorKind::IsADirectory);
            return Err(EntryFailure::skip(reason, "its original is a directory"));
        } else if !found.is_file() {
            return Err(special_file());
        } else if found.permissions().mode() & (SETUID | SETGID) != 0 {
            return Err(EntryFailure::skip(
                SkipReason::Setuid,
                "its original has a setuid or setgid bit",
            ));
        } else if len > 0 {
            self.update_original(entry, &original, len, queue)?;
            found = root.symlink_metadata(&original)?;
        }
        let slot = self.tree.slot(path)?;
        self.tree.create(
            &slot,
            |name| Ok(root.hard_link(&original, path.with_file_name(name))?),
            |old| (old.dev(), old.ino()) == (found.dev(), found.ino()),
        )?;
        self.note_unverified(entry, path);
        Ok(Written::Extracted)
    }

    /// With an `original`, the link is a second name of that symlink.
    fn write_symlink(
        &mut self,
        path: &Path,
        link: Link,
        original: Option<&Path>,
    ) -> Result<Written, EntryFailure> {
        if self.options.rooted || !links::has_inner_dot_dot(&link.target) {
            return self.make_symlink(path, &link, original);
        }
        self.tree.retain(&[path, &link.name, &link.target])?;
        self.deferred_links.insert(path.into(), link);
        Ok(Written::PassedOver)
    }

    fn make_symlink(
        &mut self,
        path: &Path,
        link: &Link,
        original: Option<&Path>,
    ) -> Result<Written, EntryFailure> {
        let slot = self.tree.slot(path)?;
        let EntrySlot { dir, name } = &slot;
        let real = self.tree.real_path(&slot)?;
        if !self.options.rooted {
            link_check::check(&mut self.tree, &real, &link.target)?;
        }
        self.tree.retain(&[&real, &link.name, &link.target])?;
        let root = self.tree.root.clone();
        let make = |name: &Path| match original {
            Some(original) => Ok(root.hard_link(original, path.with_file_name(name))?),
            None => Ok(dir.symlink(&link.target, name)?),
        };
        let same_text = |old: PathBuf| old.as_os_str() == link.target.as_os_str();
        self.tree.create(&slot, make, |_| dir.read_link(name).is_ok_and(same_text))?;
        self.tree.links.insert(real, link.clone());
        if links::has_inner_dot_dot(&link.target) {
            self.tree.has_inner_dot_dot = Some(true);
        }
        if let Some(time) = link.modified {
            dir.set_symlink_times(name, FileTimes::new().set_modified(time))?;
        }
        Ok(Written::Extracted)
    }

    /// One such link may pass through another, so those that fail are tried again after the rest.
    fn make_deferred_links(&mut self) -> Result<()> {
        let mut waiting: Vec<_> = mem::take(&mut self.deferred_links).into_iter().collect();
        let mut failed = Vec::new();
        for _ in 0..MAX_PASSES {
            let tried = waiting.len();
            failed.clear();
            for (path, link) in mem::take(&mut waiting) {
                match self.make_symlink(&path, &link, None) {
                    Err(failure @ EntryFailure::Skip(SkipReason::LeadsOutside, _)) => {
                        failed.push(failure);
                        waiting.push((path, link));
                    }
                    outcome => self.record(&link.name, outcome)?,
                }
            }
            if waiting.len() == tried {
                break;
            }
        }
        let mut left = waiting.into_iter().zip(failed);
        left.try_for_each(|((_, link), failure)| self.record(&link.name, Err(failure)))
    }

    /// A later entry can join one of our links to a link that led outside before we began.
    /// A link that a limit leaves unchecked goes too.
    fn remove_escaping_links(&mut self) -> Result<()> {
        let (mut result, count) = (Ok(()), self.tree.links.len());
        let checked = self.tree.links.keys().filter(|_| !self.options.rooted);
        for real in checked.cloned().collect::<Vec<_>>() {
            let checked = match result {
                Ok(()) => link_check::check_lookup(&mut self.tree, &real),
                Err(_) => Err(EntryFailure::skip(
                    SkipReason::LeadsOutside,
                    "the link could not be checked",
                )),
            };
            if let Err(failure) = checked {
                result = result.and(self.remove_link(&real, failure));
            }
        }
        // A later archive could put another link in the gap, and turn a `..` after it outward.
        let has_gap = self.tree.links.len() < count;
        let links = self.tree.links.iter();
        let exposed = links.filter(|(_, link)| has_gap && links::has_inner_dot_dot(&link.target));
        for real in exposed.map(|(real, _)| real.clone()).collect::<Vec<_>>() {
            let why = "its `..` may come after a link that was removed";
            result = result
                .and(self.remove_link(&real, EntryFailure::skip(SkipReason::LeadsOutside, why)));
        }
        result
    }

    fn remove_link(&mut self, real: &Path, why: EntryFailure) -> Result<()> {
        let Some(link) = self.tree.links.remove(real) else { return Ok(()) };
        self.report.entries = self.report.entries.saturating_sub(1);
        let failure = discard(&self.tree.root, real).map_or_else(EntryFailure::Stop, |()| why);
        self.record(&link.name, Err(failure))
    }

    /// Children come before their parents, whose modes may block the way to them.
    fn finish_dirs(&mut self) -> Result<()> {
        let mut result = Ok(());
        for (real, entry) in mem::take(&mut self.dirs).into_iter().rev() {
            if let Err(error) = finish_dir(&self.tree.root, &real, &entry) {
                result = result.and(self.record(&entry.path, Err(error.into())));
            }
        }
        result
    }
}

fn special_file() -> EntryFailure {
    EntryFailure::skip(SkipReason::SpecialFile, "it is a device, a FIFO or another special file")
}

fn finish_dir(root: &Sandbox, path: &Path, entry: &ArchiveEntry) -> crate::Result<()> {
    let now = match root.symlink_metadata(path) {
        Ok(found) if found.is_dir() => found.permissions().mode(),
        // A later entry has replaced it.
        Ok(_) => return Ok(()),
        Err(error) => return Err(error),
    };
    if let Some(time) = entry.modified {
        root.set_times(path, FileTimes::new().set_modified(time))?;
    }
    // A directory's setgid bit only says which group new files get. An inherited one stays.
    let mode = match entry.mode {
        Mode::Exact(bits) => bits & 0o7777 & !SETUID | now & SETGID,
        // It was made with all that the umask allows.
        Mode::Masked(bits) => now & (bits & 0o777 | SETGID),
    };
    if mode == now { Ok(()) } else { root.set_permissions(path, Permissions::from_mode(mode)) }
}
