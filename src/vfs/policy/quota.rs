//! Quota counters, shared by all the handles that derive from one call of `restrict`.

mod ledger;
pub(super) mod usage;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use self::ledger::Ledger;
use crate::error::{Cause, Quota};

/// The bytes that each entry counts as under `max_usage`. This is one block, the size of a
/// directory on most filesystems.
pub(crate) const ENTRY_COST: u64 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct QuotaLimits {
    pub(super) bytes_written: Option<u64>,
    pub(super) entries_created: Option<u64>,
    pub(super) file_size: Option<u64>,
    pub(super) usage: Option<u64>,
}

/// The resource that a [`Reservation`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Meter {
    /// Bytes written.
    Bytes,
    /// New entries. Each counts toward `max_entries_created`, and as [`ENTRY_COST`] toward
    /// `max_usage`.
    Entries,
    /// New names for files whose space is already counted. They count only toward
    /// `max_entries_created`.
    Names,
    /// Bytes of space under `max_usage`.
    Usage,
}

/// The size of a whole file: its length, and how much of that is data.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    pub(crate) len: u64,
    /// The number of bytes that are not in holes.
    pub(crate) data: u64,
}

impl Extent {
    pub(crate) fn dense(len: u64) -> Self {
        Self { len, data: len }
    }
}

/// A function that measures the tree that a `max_usage` quota covers.
type MeasureUsage = Box<dyn Fn() -> Result<Ledger, Cause> + Send + Sync>;

/// The counters of one policy.
#[derive(Default)]
struct Counters {
    limits: QuotaLimits,
    bytes_written: AtomicU64,
    entries_created: AtomicU64,
    usage: AtomicU64,
    /// The bytes of `usage` that belong to open files with no name, such as unlinked ones. A scan
    /// of the tree cannot find those files.
    nameless: AtomicU64,
    /// How many changes to `usage` have begun, and how many have ended. A scan that overlaps a
    /// change is discarded.
    begun: AtomicU64,
    ended: AtomicU64,
    scan: OnceLock<MeasureUsage>,
    ledger: Mutex<Ledger>,
}

impl fmt::Debug for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limits.fmt(f)
    }
}

/// One counter that a [`Meter`] is charged to, with its limit.
struct Counter<'a> {
    quota: Quota,
    used: &'a AtomicU64,
    limit: u64,
    /// How much one unit of the meter adds to `used`.
    weight: u64,
}

impl Counter<'_> {
    fn take(&self, amount: u64) -> Result<(), Cause> {
        let add = |used: u64| used.checked_add(amount.checked_mul(self.weight)?);
        let taken = self
            .used
            .fetch_update(SeqCst, SeqCst, |used| add(used).filter(|&total| total <= self.limit));
        taken.map(drop).map_err(|_| Cause::Quota { quota: self.quota, limit: self.limit })
    }

    fn give_back(&self, amount: u64) {
        subtract(self.used, amount.saturating_mul(self.weight));
    }
}

fn subtract(counter: &AtomicU64, amount: u64) {
    let _ = counter.fetch_update(SeqCst, SeqCst, |used| Some(used.saturating_sub(amount)));
}

impl Counters {
    fn of(&self, meter: Meter) -> impl Iterator<Item = Counter<'_>> {
        let counter = |quota, used, limit: Option<u64>, weight| {
            limit.map(|limit| Counter { quota, used, limit, weight })
        };
        let QuotaLimits { bytes_written, entries_created, usage, .. } = self.limits;
        let total = match meter {
            Meter::Bytes => counter(Quota::BytesWritten, &self.bytes_written, bytes_written, 1),
            Meter::Entries | Meter::Names => {
                counter(Quota::EntriesCreated, &self.entries_created, entries_created, 1)
            }
            Meter::Usage => None,
        };
        let space = match meter {
            Meter::Entries => counter(Quota::Usage, &self.usage, usage, ENTRY_COST),
            Meter::Usage => counter(Quota::Usage, &self.usage, usage, 1),
            Meter::Bytes | Meter::Names => None,
        };
        total.into_iter().chain(space)
    }

    /// Scans the tree and resets `usage` to the result. Fails with [`Cause::ResolveAgain`] if a
    /// change overlaps the scan.
    fn recount(&self) -> Result<(), Cause> {
        let Some(scan) = self.scan.get() else { return Ok(()) };
        let ended = self.ended.load(SeqCst);
        let is_quiet = || self.begun.load(SeqCst) == ended;
        let (before, nameless) = (self.usage.load(SeqCst), self.nameless.load(SeqCst));
        let found = is_quiet().then(scan).transpose()?.ok_or(Cause::ResolveAgain)?;
        let total = found.total().saturating_add(nameless);
        let mut ledger = self.ledger();
        if !is_quiet() || self.usage.compare_exchange(before, total, SeqCst, SeqCst).is_err() {
            return Err(Cause::ResolveAgain);
        }
        *ledger = found;
        Ok(())
    }
}

/// The quotas of all the policies that apply to a mount, in the order in which they were added. The
/// last is the innermost.
#[derive(Clone, Debug, Default)]
pub(crate) struct Quotas(Option<Arc<Vec<Arc<Counters>>>>);

impl Quotas {
    pub(super) fn new(limits: QuotaLimits) -> Self {
        let counters = || Arc::new(vec![Arc::new(Counters { limits, ..Counters::default() })]);
        Self((limits != QuotaLimits::default()).then(counters))
    }

    #[inline]
    fn all(&self) -> impl DoubleEndedIterator<Item = &Arc<Counters>> {
        self.0.as_deref().map_or(&[][..], Vec::as_slice).iter()
    }

    fn with_usage(&self) -> impl DoubleEndedIterator<Item = &Arc<Counters>> {
        self.all().filter(|counters| counters.limits.usage.is_some())
    }

    fn counters(&self, meter: Meter) -> impl Iterator<Item = Counter<'_>> {
        self.all().flat_map(move |counters| counters.of(meter))
    }

    pub(super) fn extend(&mut self, inner: &Self) {
        if !inner.is_empty() {
            Arc::make_mut(self.0.get_or_insert_default()).extend(inner.all().cloned());
        }
    }

    /// Returns the quotas that are in `self` but not in `other`.
    pub(crate) fn without(&self, other: &Self) -> Self {
        let is_own = |own: &&Arc<Counters>| !other.all().any(|theirs| Arc::ptr_eq(own, theirs));
        let rest: Vec<_> = self.all().filter(is_own).cloned().collect();
        Self((!rest.is_empty()).then(|| Arc::new(rest)))
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(crate) fn counts(&self, meter: Meter) -> bool {
        !self.is_empty() && self.counters(meter).next().is_some()
    }

    /// Returns whether any quota limits bytes, and so could be exceeded by a write that bypasses
    /// the handle.
    pub(crate) fn limits_bytes(&self) -> bool {
        self.counts(Meter::Bytes) || self.limits_size() || self.limits_usage()
    }

    #[inline]
    pub(crate) fn limits_size(&self) -> bool {
        self.all().any(|counters| counters.limits.file_size.is_some())
    }

    #[inline]
    pub(crate) fn limits_usage(&self) -> bool {
        self.with_usage().next().is_some()
    }

    /// Creates an empty reservation. While a reservation that affects `max_usage` exists, a change
    /// counts as in progress, and a recount fails.
    #[inline]
    pub(crate) fn begin(&self, meter: Meter) -> Reservation {
        let quotas = if self.counts(meter) { self.clone() } else { Self::default() };
        let reservation = Reservation { quotas, meter, unspent: 0 };
        reservation.changing().for_each(|counters| _ = counters.begun.fetch_add(1, SeqCst));
        reservation
    }

    /// Reserves `amount` in every quota. If any quota lacks room, fails and reserves nothing.
    pub(crate) fn reserve(&self, meter: Meter, amount: u64) -> Result<Reservation, Cause> {
        let mut reservation = self.begin(meter);
        reservation.top_up(amount).map(|()| reservation)
    }

    /// Checks a whole file against `max_file_size`, and reserves its data as bytes written.
    pub(crate) fn reserve_file(&self, extent: Extent) -> Result<Reservation, Cause> {
        self.check_size(extent.len)?;
        self.reserve(Meter::Bytes, extent.data)
    }

    /// Reserves one new entry and calls `make`. The entry stays counted only if `make` succeeds.
    pub(crate) fn create<T>(&self, make: impl FnOnce() -> Result<T, Cause>) -> Result<T, Cause> {
        let mut entry = self.reserve(Meter::Entries, 1)?;
        let made = make()?;
        entry.spend(1);
        Ok(made)
    }

    /// Fails if `size` exceeds `max_file_size`.
    pub(crate) fn check_size(&self, size: u64) -> Result<(), Cause> {
        match self.max_file_size() {
            Some(limit) if size > limit => Err(Cause::Quota { quota: Quota::FileSize, limit }),
            _ => Ok(()),
        }
    }

    pub(crate) fn max_file_size(&self) -> Option<u64> {
        self.all().filter_map(|counters| counters.limits.file_size).min()
    }

    /// Returns the current count of the innermost `max_usage` quota.
    pub(crate) fn usage(&self) -> Option<u64> {
        self.with_usage().next_back().map(|counters| counters.usage.load(SeqCst))
    }

    /// Sets the `scan` function of the innermost `max_usage` quota, which must be new, and runs the
    /// first count.
    pub(crate) fn start_usage(&self, scan: MeasureUsage) -> Result<(), Cause> {
        let Some(newest) = self.with_usage().next_back() else { return Ok(()) };
        newest.scan.get_or_init(|| scan);
        newest.recount()
    }

    /// Recounts the tree of each `max_usage` quota. Fails with [`Cause::ResolveAgain`] if a tree is
    /// being changed.
    pub(crate) fn recount_usage(&self) -> Result<(), Cause> {
        self.with_usage().try_for_each(|counters| counters.recount())
    }

    /// Records that the space taken by an open file with no name has changed from `old` to `new`
    /// bytes.
    pub(crate) fn note_nameless(&self, old: u64, new: u64) {
        for counters in self.with_usage() {
            counters.nameless.fetch_add(new.wrapping_sub(old), SeqCst);
        }
    }
}

/// An amount reserved in a set of quotas. Whatever is not spent is returned to them on drop.
#[derive(Debug)]
pub(crate) struct Reservation {
    quotas: Quotas,
    meter: Meter,
    unspent: u64,
}

impl Reservation {
    /// Reserves more if necessary, so that at least `amount` is unspent.
    #[inline]
    pub(crate) fn top_up(&mut self, amount: u64) -> Result<(), Cause> {
        let lacking = amount.saturating_sub(self.unspent);
        if lacking == 0 || self.quotas.is_empty() {
            return Ok(());
        }
        for (index, counter) in self.quotas.counters(self.meter).enumerate() {
            if let Err(exceeded) = counter.take(lacking) {
                self.quotas
                    .counters(self.meter)
                    .take(index)
                    .for_each(|earlier| earlier.give_back(lacking));
                return Err(exceeded);
            }
        }
        self.unspent = amount;
        Ok(())
    }

    pub(crate) fn spend(&mut self, amount: u64) {
        self.unspent = self.unspent.saturating_sub(amount);
    }

    /// Adds `amount`, which the caller has just freed, to this reservation instead of returning it
    /// to the quotas. No other thread can then take that room before the caller reuses it.
    pub(crate) fn refund(&mut self, amount: u64) {
        self.unspent = self.unspent.saturating_add(amount);
    }

    #[inline]
    fn changing(&self) -> impl Iterator<Item = &Arc<Counters>> {
        self.quotas.with_usage().filter(|_| matches!(self.meter, Meter::Entries | Meter::Usage))
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        if self.unspent > 0 {
            self.quotas.counters(self.meter).for_each(|counter| counter.give_back(self.unspent));
        }
        self.changing().for_each(|counters| _ = counters.ended.fetch_add(1, SeqCst));
    }
}
