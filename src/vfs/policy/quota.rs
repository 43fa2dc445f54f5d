//! Counters that every handle under one `restrict` draws on.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{Cause, ErrorKind};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Limits {
    pub(super) bytes_written: Option<u64>,
    pub(super) entries_created: Option<u64>,
    pub(super) file_size: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Meter {
    Bytes,
    Entries,
}

#[derive(Debug)]
struct Quota {
    limits: Limits,
    bytes_written: AtomicU64,
    entries_created: AtomicU64,
    growth: Mutex<()>,
}

impl Quota {
    /// The amount used, and its limit.
    fn counter(&self, meter: Meter) -> Option<(&AtomicU64, u64)> {
        match meter {
            Meter::Bytes => Some((&self.bytes_written, self.limits.bytes_written?)),
            Meter::Entries => Some((&self.entries_created, self.limits.entries_created?)),
        }
    }
}

/// The quotas of a stack of policies, outermost first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Quotas(Vec<Arc<Quota>>);

impl Quotas {
    pub(super) fn new(limits: Limits) -> Self {
        let (bytes_written, entries_created, growth) = Default::default();
        let quota = || Arc::new(Quota { limits, bytes_written, entries_created, growth });
        Self((limits != Limits::default()).then(quota).into_iter().collect())
    }

    pub(super) fn extend(&mut self, inner: &Self) {
        self.0.extend_from_slice(&inner.0);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn counts(&self, meter: Meter) -> bool {
        self.0.iter().any(|quota| quota.counter(meter).is_some())
    }

    /// Sets `amount` aside in every quota, or in none.
    pub(crate) fn reserve(&self, meter: Meter, amount: u64) -> Result<Reservation, Cause> {
        let mut reservation = Reservation { quotas: Self::default(), meter, unspent: amount };
        for quota in &self.0 {
            let fits = |(used, limit): &(&AtomicU64, u64)| {
                let add = |used: u64| used.checked_add(amount).filter(|total| total <= limit);
                used.fetch_update(Relaxed, Relaxed, add).is_ok()
            };
            if let Some((_, limit)) = quota.counter(meter).filter(|counter| !fits(counter)) {
                return Err(exceeded(
                    limit,
                    match meter {
                        Meter::Bytes => "max_bytes_written",
                        Meter::Entries => "max_entries_created",
                    },
                ));
            }
            reservation.quotas.0.push(quota.clone());
        }
        Ok(reservation)
    }

    /// Counts one new entry, if `make` succeeds.
    pub(crate) fn create<T>(&self, make: impl FnOnce() -> std::io::Result<T>) -> Result<T, Cause> {
        let mut entry = self.reserve(Meter::Entries, 1)?;
        let made = make()?;
        entry.spend(1);
        Ok(made)
    }

    /// Refuses a file of `size` bytes if that is too many.
    pub(crate) fn admit_size(&self, size: u64) -> Result<(), Cause> {
        match self.0.iter().filter_map(|quota| quota.limits.file_size).min() {
            Some(limit) if size > limit => Err(exceeded(limit, "max_file_size")),
            _ => Ok(()),
        }
    }

    /// To be held from finding where a write will land until it has landed, as another thread's
    /// append would move that place. `None` if sizes have no limit.
    pub(crate) fn hold_sizes(&self) -> Option<MutexGuard<'_, ()>> {
        let quota = self.0.iter().find(|quota| quota.limits.file_size.is_some())?;
        Some(quota.growth.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn exceeded(limit: u64, name: &str) -> Cause {
    Cause::new(ErrorKind::QuotaExceeded, format!("it would pass the quota {name} = {limit}"))
}

/// An amount set aside. What is not spent goes back when this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    pub(crate) quotas: Quotas,
    meter: Meter,
    unspent: u64,
}

impl Reservation {
    pub(crate) fn unspent(&self) -> u64 {
        self.unspent
    }

    pub(crate) fn spend(&mut self, amount: u64) {
        self.unspent = self.unspent.saturating_sub(amount);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for (used, _) in self.quotas.0.iter().filter_map(|quota| quota.counter(self.meter)) {
            used.fetch_sub(self.unspent, Relaxed);
        }
    }
}
