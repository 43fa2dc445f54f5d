//! Counters that every handle under one `restrict` draws on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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

/// How much a whole file takes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    pub(crate) len: u64,
    /// The bytes that are not holes.
    pub(crate) data: u64,
}

impl Extent {
    pub(crate) fn dense(len: u64) -> Self {
        Self { len, data: len }
    }
}

#[derive(Debug)]
struct Quota {
    limits: Limits,
    bytes_written: AtomicU64,
    entries_created: AtomicU64,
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
        let (bytes_written, entries_created) = Default::default();
        let quota = || Arc::new(Quota { limits, bytes_written, entries_created });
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

    /// Sets aside the bytes of a whole file.
    pub(crate) fn reserve_file(&self, extent: Extent) -> Result<Reservation, Cause> {
        self.check_size(extent.len)?;
        self.reserve(Meter::Bytes, extent.data)
    }

    /// Counts one new entry, if `make` succeeds.
    pub(crate) fn create<T>(&self, make: impl FnOnce() -> Result<T, Cause>) -> Result<T, Cause> {
        let mut entry = self.reserve(Meter::Entries, 1)?;
        let made = make()?;
        entry.spend(1);
        Ok(made)
    }

    /// Refuses a file of `size` bytes if that is too many.
    pub(crate) fn check_size(&self, size: u64) -> Result<(), Cause> {
        match self.max_file_size() {
            Some(limit) if size > limit => Err(exceeded(limit, "max_file_size")),
            _ => Ok(()),
        }
    }

    pub(crate) fn max_file_size(&self) -> Option<u64> {
        self.0.iter().filter_map(|quota| quota.limits.file_size).min()
    }

    pub(crate) fn limits_size(&self) -> bool {
        self.0.iter().any(|quota| quota.limits.file_size.is_some())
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
