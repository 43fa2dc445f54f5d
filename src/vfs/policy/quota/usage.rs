//! Copying and rewinding quota counters, so that an overlay or a test run does not use up the
//! quotas of the original handle.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Counters, Quotas};

/// A set of distinct quotas, each with its counts of bytes written and entries created at the time
/// it was added.
#[derive(Default)]
pub(crate) struct QuotaUsage(Vec<(Arc<Counters>, u64, u64)>);

impl QuotaUsage {
    pub(crate) fn add(&mut self, quotas: &Quotas) {
        // Skip `max_usage`: it measures the tree, which each test run sets up afresh.
        for quota in quotas.all().filter(|quota| quota.limits.usage.is_none()) {
            if self.position(quota).is_none() {
                let (bytes, entries) = (&quota.bytes_written, &quota.entries_created);
                self.0.push((Arc::clone(quota), bytes.load(Relaxed), entries.load(Relaxed)));
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn position(&self, quota: &Arc<Counters>) -> Option<usize> {
        self.0.iter().position(|(known, ..)| Arc::ptr_eq(known, quota))
    }

    /// Resets each quota's counts of bytes written and entries created to the values that they had
    /// when the quota was added to this set.
    #[cfg(feature = "testing")]
    pub(crate) fn rewind(&self) {
        for (quota, bytes, entries) in &self.0 {
            quota.bytes_written.fetch_min(*bytes, Relaxed);
            quota.entries_created.fetch_min(*entries, Relaxed);
        }
    }

    /// Copies each quota once, and returns a function that replaces the originals in a [`Quotas`]
    /// with those copies.
    pub(crate) fn copier(&self) -> impl Fn(&Quotas) -> Quotas {
        let copies = self.0.iter().map(|(quota, bytes, entries)| {
            let (bytes_written, entries_created) = ((*bytes).into(), (*entries).into());
            Arc::new(Counters {
                limits: quota.limits,
                bytes_written,
                entries_created,
                ..Counters::default()
            })
        });
        let copies: Vec<_> = copies.collect();
        move |quotas| {
            let copy = |quota| self.position(quota).map_or(quota, |index| &copies[index]);
            Quotas(quotas.0.as_ref().map(|all| Arc::new(all.iter().map(copy).cloned().collect())))
        }
    }
}

impl Quotas {
    /// Returns these quotas without `max_usage`, which counts the files of one particular tree.
    pub(crate) fn without_usage(&self) -> Self {
        let kept = self.0.iter().flat_map(|all| all.iter());
        let kept: Vec<_> = kept.filter(|quota| quota.limits.usage.is_none()).cloned().collect();
        Self((!kept.is_empty()).then(|| Arc::new(kept.into_iter().collect())))
    }
}
