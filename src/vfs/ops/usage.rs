//! The parts of `max_usage` beyond its counter: scanning the tree, and detecting when space is
//! freed.
//!
//! A file's space is freed when it has neither a name nor an open descriptor. So each file that is
//! open under a usage quota is tracked, and a file that loses its last name stays charged until its
//! last descriptor is closed.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::error::{Cause, OsError, with_context};
use crate::metadata::FileId;
use crate::vfs::Context;
use crate::vfs::backend;
use crate::vfs::lock::lock_across_calls;
use crate::vfs::policy::{ENTRY_COST, Ledger, Meter, Quotas, Reservation};
use crate::vfs::resolve::{Authorized, Dentry, Descent, MountTable, Visit};
use crate::vfs::temp_name::TempName;
use crate::{Access, ErrorKind, Metadata};

/// The state of one inode, shared by all the files that have it open under a usage quota.
pub(super) struct Tracked {
    id: FileId,
    state: Mutex<TrackedState>,
}

pub(super) struct TrackedState {
    id: FileId,
    len: u64,
    /// The quotas to refund when the file is closed. This is set only while the file has no name.
    payer: Option<Quotas>,
}

fn table(id: FileId) -> MutexGuard<'static, BTreeMap<FileId, Weak<Tracked>>> {
    const SHARDS: usize = 64;
    static TABLES: [Mutex<BTreeMap<FileId, Weak<Tracked>>>; SHARDS] =
        [const { Mutex::new(BTreeMap::new()) }; SHARDS];
    TABLES[id.ino as usize % SHARDS].lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tracked {
    pub(super) fn get(id: FileId) -> Arc<Self> {
        let mut table = table(id);
        let slot = table.entry(id).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let state = Mutex::new(TrackedState { id, len: 0, payer: None });
            let tracked = Arc::new(Self { id, state });
            *slot = Arc::downgrade(&tracked);
            tracked
        })
    }

    /// Starts tracking a file that has just been opened by name.
    pub(super) fn open(
        quotas: &Quotas,
        file: &dyn backend::File,
        id: FileId,
    ) -> Result<Arc<Self>, Cause> {
        let tracked = Self::get(id);
        let mut state = tracked.lock();
        let found = file.metadata()?;
        state.refresh(&found);
        if found.nlink == 0 && state.payer.is_none() {
            // The file was unlinked and its space refunded between the open and this call. It still
            // takes up space while it is open, so charge it again.
            let room = quotas.reserve(Meter::Usage, state.cost());
            room.map_err(|_| Cause::ResolveAgain)?.spend(state.cost());
            state.set_payer(Some(quotas));
        }
        drop(state);
        Ok(tracked)
    }

    /// Starts tracking an unnamed file that has just been created. The caller has already charged
    /// `quotas` the fixed cost of one entry.
    pub(super) fn unnamed(quotas: &Quotas, id: FileId) -> Arc<Self> {
        let tracked = Self::get(id);
        let mut state = tracked.lock();
        state.release();
        state.len = 0;
        state.set_payer(Some(quotas));
        drop(state);
        tracked
    }

    /// Locks the state, so that no other thread changes the file's length or removes its last name.
    /// The Linux counterpart is the inode lock.
    pub(super) fn lock(&self) -> MutexGuard<'_, TrackedState> {
        lock_across_calls(&self.state)
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.lock().release();
        let mut table = table(self.id);
        if table.get(&self.id).is_some_and(|known| known.strong_count() == 0) {
            table.remove(&self.id);
        }
    }
}

impl TrackedState {
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    fn cost(&self) -> u64 {
        self.len.saturating_add(ENTRY_COST)
    }

    /// Records the file's new length. Growth is charged to `room`, and freed space is refunded to
    /// it.
    pub(super) fn set_len(&mut self, len: u64, room: &mut Reservation) {
        room.spend(len.saturating_sub(self.len));
        room.refund(self.len.saturating_sub(len));
        match &self.payer {
            Some(payer) => payer.note_nameless(self.len, len),
            None => room.record_len(self.id, self.len, len),
        }
        self.len = len;
    }

    /// Records that an unnamed file has been linked into the tree.
    pub(super) fn set_named(&mut self, quotas: &Quotas) {
        self.set_payer(None);
        quotas.record_inode(self.id, self.len);
    }

    fn set_payer(&mut self, payer: Option<&Quotas>) {
        self.payer.iter().for_each(|old| old.note_nameless(self.cost(), 0));
        payer.iter().for_each(|new| new.note_nameless(0, self.cost()));
        self.payer = payer.cloned();
    }

    fn refresh(&mut self, found: &Metadata) {
        if found.nlink > 0 {
            // If this state belonged to an unlinked file, that file is gone and a new file has
            // reused its inode number. Refund the old file.
            self.release();
        }
        if self.payer.is_none() {
            self.len = found.len;
        }
    }

    fn release(&mut self) {
        if let Some(mut room) = self.payer.as_ref().map(|payer| payer.begin(Meter::Usage)) {
            room.refund(self.cost());
            self.set_payer(None);
        }
    }
}

/// Calls `make` to create `entry`, and records the new name in each `max_usage` quota. The caller
/// must already have reserved quota for the entry.
#[inline]
pub(super) fn creating<T, E: Into<Cause>>(
    entry: &Authorized<'_>,
    make: impl FnOnce(&dyn backend::Dir, &[u8]) -> Result<T, E>,
) -> Result<T, Cause> {
    let dentry = entry.dentry();
    if !dentry.restrictions().quotas().limits_usage() {
        return entry.apply(make);
    } else if dentry.name().contains(&b'/') {
        // A `/` in the name means that the resolver took its fast path and did not open the parent
        // directory, which is needed to lock the name. `ResolveAgain` makes the resolver walk the
        // path one component at a time.
        return Err(Cause::ResolveAgain);
    }
    entry.apply_locked(|dir, name| make(dir, name).inspect(|_| record_name(dentry)))
}

/// Records the new entry at `dentry` in each `max_usage` quota. The entry's name must still be
/// locked. If `stat` fails, nothing is recorded, and the entry stays charged until the next
/// `recount_usage`.
pub(super) fn record_name(dentry: &Dentry<'_>) {
    let quotas = dentry.restrictions().quotas();
    let Some(Ok(seen)) = quotas.limits_usage().then(|| dentry.peek()) else { return };
    // Hold the inode's lock, so that no other thread changes the link count while it is recorded, or
    // is still refunding a removed inode that had the same number.
    let tracked = Tracked::get(seen.id);
    let _state = tracked.lock();
    if seen.is_dir() || seen.nlink == 1 {
        return quotas.record_name(&seen);
    }
    dentry.peek().iter().for_each(|found| quotas.record_name(found));
}

/// Calls `remove`, which removes the name of `dentry`, and refunds the freed space to the usage
/// quotas. The name must be locked.
#[inline]
pub(super) fn releasing(
    dentry: &Dentry<'_>,
    remove: impl FnOnce() -> Result<(), Cause>,
) -> Result<(), Cause> {
    let quotas = dentry.restrictions().quotas();
    if !quotas.limits_usage() {
        return remove();
    }
    let _change = quotas.begin(Meter::Usage);
    let seen = dentry.peek()?;
    let tracked = Tracked::get(seen.id);
    let mut state = tracked.lock();
    if !seen.is_file() {
        return remove().map(|()| quotas.refund_name(&seen, 0));
    }
    let found = dentry.peek()?;
    if found.id != seen.id {
        return Err(Cause::ResolveAgain);
    }
    state.refresh(&found);
    // Check whether the file is open before removing it. Afterwards, a new file could reuse the
    // inode number and add its own reference to `tracked`.
    let is_open = Arc::strong_count(&tracked) > 1;
    remove()?;
    quotas.refund_name(&found, if is_open { state.cost() } else { 0 });
    if found.nlink <= 1 && is_open {
        state.set_payer(Some(quotas));
    }
    Ok(())
}

impl Context<'_> {
    pub(crate) fn recount_usage(&self) -> Result<(), Cause> {
        const ATTEMPTS: usize = 3;
        let recount = || self.mounts().root().restrictions.quotas().recount_usage();
        let is_settled = |result: &Result<(), Cause>| !matches!(result, Err(Cause::ResolveAgain));
        std::iter::repeat_with(recount).take(ATTEMPTS).find(is_settled).unwrap_or_else(|| {
            let why = "the tree kept changing while it was counted";
            Err(io::Error::new(io::ErrorKind::ResourceBusy, why).into())
        })
    }
}

/// Measures the space taken by the root and by each writable mount.
pub(in crate::vfs) fn scan_usage(mounts: &MountTable) -> Result<Ledger, Cause> {
    let mut scan = UsageScan { ledger: Ledger::default(), seen: HashSet::new() };
    for mount in mounts.iter() {
        if Arc::ptr_eq(mount, mounts.root()) || !mount.restrictions.read_only {
            scan.add_mount(mounts, &Dentry::root_of(mount)).map_err(|cause| match cause {
                Cause::Os(error) => {
                    with_context("the tree cannot be counted for max_usage", error).into()
                }
                cause => cause,
            })?;
        }
    }
    Ok(scan.ledger)
}

struct UsageScan {
    ledger: Ledger,
    /// The directories that have been counted. A directory may be mounted twice, but must count
    /// once.
    seen: HashSet<FileId>,
}

impl UsageScan {
    fn add_mount(&mut self, mounts: &MountTable, root: &Dentry<'_>) -> Result<(), Cause> {
        if !self.seen.insert(root.peek()?.id) {
            return Ok(());
        }
        let mut descent = Descent::new(mounts, root)?;
        while let Some(visit) = descent.next() {
            let Visit::Entry(entry) = visit? else { continue };
            let counted = descent.dentry(mounts, &entry.name).and_then(|dentry| self.add(&dentry));
            let entered = counted
                .and_then(|enter| if enter { descent.enter(mounts, &entry.name) } else { Ok(()) });
            match entered {
                // Skip an entry that was removed or replaced since it was listed, or that is on a
                // mount that the handle may not cross.
                Err(Cause::ResolveAgain) => {}
                Err(cause) if cause.is(OsError::NoEntry) || cause.is(OsError::NotDir) => {}
                Err(cause) if cause.kind() == ErrorKind::CrossesDevices => {}
                entered => entered?,
            }
        }
        Ok(())
    }

    /// Counts one entry, and returns whether it is a directory whose contents still need counting.
    /// An entry that the handle can neither see nor change is left out, so that the total reveals
    /// nothing about it.
    fn add(&mut self, dentry: &Dentry<'_>) -> Result<bool, Cause> {
        if !dentry.is_entry() {
            return Ok(false);
        }
        let found = dentry.peek()?;
        let allows = |access| dentry.check(access, found.file_type).is_ok();
        // Always count the temporary file of an atomic write, since no rule applies to its name.
        let is_counted = TempName::is_in_use(dentry.name())
            || [Access::Inspect, Access::Write, Access::Remove].into_iter().any(allows);
        if is_counted {
            let has_data = found.is_file() && !dentry.is_masked();
            self.ledger.add(&found, if has_data { found.len } else { 0 });
        }
        // A rule's closure that refuses a directory may still allow entries inside it.
        let may_hold_more = is_counted || dentry.restrictions().has_closures();
        Ok(found.is_dir() && may_hold_more && self.seen.insert(found.id))
    }
}
