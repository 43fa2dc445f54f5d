//! Writes regular files. Each is filled while it has no name, so that none is ever seen in part.
//!
//! Small files are filled by the [`Pool`] and stay pending until the writer names them, in the
//! archive's order. Before any step that a pending file could affect, the writer calls
//! [`Writer::settle`], so the result is the same as if each file had been written in its turn.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;

use super::{SETGID, SETUID, Writer, Written};
use crate::archive::destination::EntrySlot;
use crate::archive::entry::{ArchiveEntry, Mode};
use crate::archive::error::EntryFailure;
use crate::archive::pool::Pool;
use crate::archive::queue::Consumer;
use crate::archive::{Error, Existing, Result, SkipReason};
use crate::vfs::StagedFile;
use crate::{FileTimes, Operation, Permissions, Sandbox};

/// A pending file's contents wait in memory, and then it holds a descriptor.
const MAX_PENDING_FILES: usize = 32;
const MAX_PENDING_LEN: u64 = 128 << 10;

pub(super) struct PendingFile {
    entry: ArchiveEntry,
    path: PathBuf,
    len: u64,
    dir: Sandbox,
    staged: Receiver<Result<StagedFile, EntryFailure>>,
}

impl Writer {
    pub(super) fn write_file(
        &mut self,
        entry: &ArchiveEntry,
        path: &Path,
        len: u64,
        queue: &mut Consumer,
    ) -> Result<Written, EntryFailure> {
        let slot = self.slot(path)?;
        let old = slot.dir.symlink_metadata(slot.name).ok();
        if old.is_some() && self.options.existing != Existing::Replace {
            return Err(self.tree.name_is_taken());
        }
        // Replacing a directory or a symlink changes where later paths lead.
        let can_wait = len <= MAX_PENDING_LEN && old.is_none_or(|old| old.is_file());
        if let Some(pool) = self.pool.as_ref().filter(|_| can_wait) {
            self.pending.push_back(submit(pool, slot, entry, path, len, queue)?);
            self.settle_down_to(MAX_PENDING_FILES - 1)?;
            return Ok(Written::PassedOver);
        }
        let staged = stage(&slot, entry, len, |file| {
            while let Some((offset, data)) = queue.next_data()? {
                file.write_all_at(data, offset)?;
            }
            Ok(())
        })?;
        if self.pool.is_none() && staged.is_unobserved() {
            self.pool = Some(Pool::start());
        }
        self.settle()?;
        self.commit(entry, path, &slot, len, staged)
    }

    /// A pax hard link may carry data, which then is the contents of both names.
    pub(super) fn update_original(
        &mut self,
        entry: &ArchiveEntry,
        original: &Path,
        len: u64,
        queue: &mut Consumer,
    ) -> Result<(), EntryFailure> {
        let (slot, old) = (self.slot(original)?, self.tree.root.open(original)?);
        let (mut is_same, mut old_data) = (old.metadata()?.len() == len, Vec::new());
        let staged = stage(&slot, entry, len, |file| {
            while let Some((offset, data)) = queue.next_data()? {
                old_data.resize(data.len(), 0);
                is_same =
                    is_same && old.read_exact_at(&mut old_data, offset).is_ok() && old_data == data;
                file.write_all_at(data, offset)?;
            }
            Ok(())
        })?;
        // Replacing the original would part it from its earlier links.
        if !is_same {
            self.commit(entry, original, &slot, len, staged)?;
        }
        Ok(())
    }

    /// Opens the directory for `path`, after any pending file that it may collide with has its name.
    pub(super) fn slot<'a>(&mut self, path: &'a Path) -> Result<EntrySlot<'a>, EntryFailure> {
        // Missing parents are about to be made, and one of them may have a pending file's name.
        if !self.pending.is_empty() && !self.tree.enter_parent(path) {
            self.settle()?;
        }
        self.tree.slot(path)
    }

    /// Whether a pending file, in any directory, has the same last name as `path`.
    pub(super) fn may_be_pending(&self, path: &Path) -> bool {
        let name = path.file_name();
        self.pending.iter().any(|file| file.path.file_name() == name)
    }

    /// Names every pending file. After an error, those that follow it are dropped.
    pub(super) fn settle(&mut self) -> Result<()> {
        self.settle_down_to(0)
    }

    fn settle_down_to(&mut self, count: usize) -> Result<()> {
        while self.pending.len() > count
            && let Some(PendingFile { entry, path, len, dir, staged }) = self.pending.pop_front()
        {
            let staged = self.pool.as_ref().and_then(|pool| pool.wait(&staged));
            let panicked = || Err(Error::write(io::Error::other("a thread panicked")).into());
            let outcome = staged.unwrap_or_else(panicked).and_then(|staged| {
                self.commit(&entry, &path, &EntrySlot::new(dir, &path), len, staged)
            });
            self.record(&entry.path, outcome).inspect_err(|_| self.pending.clear())?;
        }
        Ok(())
    }

    fn commit(
        &mut self,
        entry: &ArchiveEntry,
        path: &Path,
        slot: &EntrySlot<'_>,
        len: u64,
        staged: StagedFile,
    ) -> Result<Written, EntryFailure> {
        self.tree.commit(slot, staged)?;
        self.report.bytes += len;
        self.note_unverified(entry, path);
        if entry.mode.bits() & (SETUID | SETGID) != 0 {
            let why = "only its setuid or setgid bit; the file itself was extracted";
            self.record(&entry.path, Err(EntryFailure::skip(SkipReason::Setuid, why)))?;
        }
        Ok(Written::Extracted)
    }
}

/// Takes the current entry's data from the queue, and has the pool stage it.
fn submit(
    pool: &Pool,
    slot: EntrySlot<'_>,
    entry: &ArchiveEntry,
    path: &Path,
    len: u64,
    queue: &mut Consumer,
) -> Result<PendingFile, EntryFailure> {
    let mut pieces = Vec::new();
    while let Some((offset, data)) = queue.next_data()? {
        pieces.push((offset, data.to_vec()));
    }
    let job = {
        let (dir, entry, path) = (slot.dir.clone(), entry.clone(), path.to_owned());
        move || {
            stage(&EntrySlot::new(dir, &path), &entry, len, |file| {
                Ok(pieces.iter().try_for_each(|(offset, data)| file.write_all_at(data, *offset))?)
            })
        }
    };
    let staged = pool.submit(job);
    Ok(PendingFile { entry: entry.clone(), path: path.into(), len, dir: slot.dir, staged })
}

/// Makes an unnamed file with the entry's mode and time. What `fill` does not write is a hole.
fn stage(
    slot: &EntrySlot<'_>,
    entry: &ArchiveEntry,
    len: u64,
    fill: impl FnOnce(&mut StagedFile) -> Result<(), EntryFailure>,
) -> Result<StagedFile, EntryFailure> {
    let permissions = Permissions::from_mode(entry.mode.bits() & 0o777);
    let mut file =
        slot.dir.run(Operation::Create, slot.name, |cx| cx.stage(cx.at(slot.name), permissions))?;
    fill(&mut file)?;
    file.extend_to(len)?;
    if let Mode::Exact(_) = entry.mode {
        file.set_permissions(permissions)?;
    }
    if let Some(time) = entry.modified {
        file.set_times(FileTimes::new().set_modified(time))?;
    }
    Ok(file)
}
