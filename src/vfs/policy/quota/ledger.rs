//! What a usage quota has charged for each inode.
//!
//! Another process can create or extend a file without being charged. Refunding that file's size
//! when it is removed would take the count below the tree's real size, so every refund is limited
//! to what the ledger shows.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{MutexGuard, PoisonError};

use super::{Counters, ENTRY_COST, Quotas, Reservation};
use crate::Metadata;
use crate::metadata::FileId;

#[derive(Default)]
pub(crate) struct Ledger(HashMap<FileId, Charge>);

#[derive(Clone, Copy, Default)]
struct Charge {
    len: u64,
    /// How many of the inode's names have been charged to the quota.
    names: u32,
    /// The link count when the quota last saw the inode. It includes names outside the tree.
    nlink: u32,
}

impl Charge {
    fn total(self) -> u64 {
        self.len.saturating_add(u64::from(self.names) * ENTRY_COST)
    }
}

/// Returns how many names an inode has. A directory has one: its link count also includes the `..`
/// of each subdirectory.
fn name_count(found: &Metadata) -> u32 {
    if found.is_dir() { 1 } else { found.nlink.try_into().unwrap_or(u32::MAX) }
}

impl Ledger {
    /// Records one name that a scan has found for the inode `found`. `len` is the number of bytes
    /// to charge for the inode's data.
    pub(crate) fn add(&mut self, found: &Metadata, len: u64) {
        let charge = self.0.entry(found.id).or_default();
        let (len, names) = (charge.len.max(len), charge.names.saturating_add(1));
        *charge = Charge { len, names, nlink: name_count(found) };
    }

    pub(super) fn total(&self) -> u64 {
        self.0.values().map(|charge| charge.total()).fold(0, u64::saturating_add)
    }
}

impl Counters {
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Subtracts `old` bytes from the usage and adds `new`, even if the result exceeds the limit.
    fn correct(&self, old: u64, new: u64) {
        if old != new {
            let corrected = |used: u64| Some(used.saturating_sub(old).saturating_add(new));
            let _ = self.usage.fetch_update(SeqCst, SeqCst, corrected);
        }
    }
}

/// The caller of each of these methods must hold a reservation that affects `max_usage`, so that no
/// scan overlaps the change.
impl Quotas {
    /// Records a name that has just been created and charged. `found` is the inode's metadata from
    /// after the creation.
    pub(crate) fn record_name(&self, found: &Metadata) {
        for counters in self.with_usage() {
            let (mut ledger, nlink) = (counters.ledger(), name_count(found));
            let old = ledger.0.remove(&found.id).unwrap_or_default();
            // If more names are charged than the inode has links, another process has removed some
            // of the names. Refund the excess.
            let names = old.names.saturating_add(1).min(nlink);
            counters
                .correct((u64::from(old.names) + 1) * ENTRY_COST, u64::from(names) * ENTRY_COST);
            ledger.0.insert(found.id, Charge { names, nlink, ..old });
        }
    }

    /// Records an inode that is new to the tree. Its one name and `len` bytes must already be
    /// charged.
    pub(crate) fn record_inode(&self, id: FileId, len: u64) {
        for counters in self.with_usage() {
            // An existing record belongs to a file that another process removed, and whose inode
            // number has been reused. Refund it.
            let stale = counters.ledger().0.insert(id, Charge { len, names: 1, nlink: 1 });
            counters.correct(stale.map_or(0, Charge::total), 0);
        }
    }

    /// Refunds a name that has been removed. `found` is the inode's metadata from before the
    /// removal. If that was the last name, everything charged for the inode is refunded, except for
    /// `held` bytes, which stay charged while the file is open.
    pub(crate) fn refund_name(&self, found: &Metadata, held: u64) {
        let nlink = name_count(found);
        for counters in self.with_usage() {
            let mut ledger = counters.ledger();
            if nlink <= 1 {
                counters.correct(ledger.0.remove(&found.id).map_or(0, Charge::total), held);
            } else if let Some(charge) = ledger.0.get_mut(&found.id)
                // If the link count has grown since the quota last saw the inode, another process
                // has added a name that was never charged. That may be the name that was removed,
                // so refund nothing.
                && nlink <= charge.nlink
                && charge.names > 0
            {
                (charge.names, charge.nlink) = (charge.names - 1, nlink - 1);
                counters.correct(ENTRY_COST, 0);
            }
        }
    }
}

impl Reservation {
    /// Records that a named file's length has changed from `old` to `new`, and that this
    /// reservation has been charged or refunded the difference. Any part of the `old` length that
    /// another process wrote is charged now.
    pub(crate) fn record_len(&self, id: FileId, old: u64, new: u64) {
        for counters in self.changing() {
            let mut ledger = counters.ledger();
            let charge = ledger.0.entry(id).or_default();
            counters.correct(charge.len, old);
            charge.len = new;
        }
    }
}
