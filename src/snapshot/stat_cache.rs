//! Lets a restore or a checkpoint skip reading files that cannot have changed.
//!
//! An unchanged mtime proves nothing, because a program can set it back. The ctime cannot be set.
//! It is trusted only on filesystems where every write updates it, and only once it is so old that
//! a later write could not fall in the same clock tick. Every other file is read and compared.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use crate::Metadata;
use crate::metadata::{FileId, Timestamp};
use crate::tree::Ino;
use crate::vfs::Reader;

/// How old a ctime must be to be trusted. This is several times the kernel's longest clock tick.
const FINE_MARGIN: Duration = Duration::from_millis(50);

/// How old a ctime must be on a filesystem that may store only whole seconds.
const COARSE_MARGIN: Duration = Duration::from_secs(2);

/// Identifies an inode on disk and the version of its contents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StatKey {
    pub(crate) id: FileId,
    pub(crate) changed: Timestamp,
    pub(crate) len: u64,
}

impl StatKey {
    /// Builds a key for comparison with a key from [`StatCache::key_of`]. Never store the result,
    /// because its ctime has not been checked for reliability.
    pub(crate) fn of(live: &Metadata) -> Option<Self> {
        Some(Self { id: live.id, changed: live.changed?, len: live.len })
    }
}

#[derive(Default)]
pub(crate) struct StatCache(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Maps each inode of a snapshot to a file on disk that was seen to have the same contents and
    /// attributes.
    files: HashMap<Ino, StatKey>,
    /// For each device number, whether the `ctime` of its files can be trusted.
    devices: HashMap<u64, bool>,
}

impl StatCache {
    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a key that any later change to `file` would alter, or `None` if the file's ctime
    /// cannot be trusted. Call it before reading the file.
    pub(crate) fn key_of(&self, file: &Reader, found: &Metadata) -> Option<StatKey> {
        let key = StatKey::of(found)?;
        let trusted =
            *self.lock().devices.entry(found.id.dev).or_insert_with(|| file.has_reliable_ctime());
        let is_usable = trusted
            && is_settled(key.changed, SystemTime::now())
            && (found.is_dir() || file.write_protect_mappings());
        is_usable.then_some(key)
    }

    /// Notes that the file with this key has the contents and attributes of the snapshot's `ino`.
    pub(crate) fn keep(&self, ino: Ino, key: Option<StatKey>) {
        if let Some(key) = key {
            self.lock().files.insert(ino, key);
        }
    }

    /// Whether `live` is known to have the contents and attributes of the snapshot's `ino`.
    pub(super) fn is_unchanged(&self, ino: Ino, live: &Metadata) -> bool {
        StatKey::of(live).is_some_and(|key| self.lock().files.get(&ino) == Some(&key))
    }
}

fn is_settled(changed: Timestamp, now: SystemTime) -> bool {
    let margin = if changed.nanos == 0 { COARSE_MARGIN } else { FINE_MARGIN };
    now.checked_sub(margin).is_some_and(|limit| changed < limit.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Uses made-up times. A recent kernel never gives two writes the same ctime, so a test with
    /// real files would pass even without `FINE_MARGIN` and `COARSE_MARGIN`.
    #[test]
    fn a_time_within_a_tick_or_in_the_future_is_not_trusted() {
        let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
        let settled = |changed| is_settled(at(changed).into(), at(10_500));
        assert_eq!([10_400, 10_490, 10_600].map(settled), [true, false, false]);
        assert_eq!([8_000, 10_000].map(settled), [true, false]);
    }
}
