//! The clock that dates the changes to a volume.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::volume::{Volume, VolumeState};
use crate::metadata::Timestamp;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TimeSource {
    /// Advances by a second at each change to names or contents, so that runs are repeatable.
    Counter,
    System,
}

impl VolumeState {
    /// Advances the clock for a change to names or contents, and returns the time of that change.
    pub(super) fn tick(&mut self) -> Timestamp {
        match self.time_source {
            TimeSource::Counter => self.tree.now.seconds = self.tree.now.seconds.saturating_add(1),
            TimeSource::System => self.tree.now = SystemTime::now().into(),
        }
        self.tree.now
    }
}

/// The clock of a sandbox in memory, from [`Sandbox::clock`](crate::Sandbox::clock).
///
/// ```
/// use std::time::Duration;
///
/// let ws = beneath::Sandbox::memory();
/// let clock = ws.clock().unwrap();
/// ws.write("cache", "")?;
/// clock.advance(Duration::from_secs(3600));
/// let age = clock.now().duration_since(ws.metadata("cache")?.modified()?).unwrap();
/// assert_eq!(age.as_secs(), 3600);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Clock(pub(super) Arc<Volume>);

impl Clock {
    /// The clock's time. Compare a file's times with this instead of with [`SystemTime::now`].
    pub fn now(&self) -> SystemTime {
        let state = self.0.lock();
        let counted =
            (state.time_source == TimeSource::Counter).then(|| state.tree.now.to_system());
        counted.and_then(Result::ok).unwrap_or_else(SystemTime::now)
    }

    /// Sets the time. The clock then advances by a second at each change to names or contents.
    pub fn set(&self, time: SystemTime) {
        let mut state = self.0.lock();
        (state.time_source, state.tree.now) = (TimeSource::Counter, time.into());
    }

    /// Sets the time `step` later, unless a [`SystemTime`] cannot hold that.
    pub fn advance(&self, step: Duration) {
        self.now().checked_add(step).into_iter().for_each(|time| self.set(time));
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.now()).finish()
    }
}
