//! Making a sandbox's filesystem fail on purpose.
//!
//! Faults are injected into the [`Call`]s that a sandbox makes on its filesystem, on disk or in memory. One
//! method such as `write` makes several. [`Faults`] injects chosen ones, and [`sweep`] tries a fault
//! at every call in turn.

mod fault;
mod plan;
mod sweep;
mod trace;

use std::path::Path;
use std::sync::Arc;

pub use self::fault::Fault;
use self::plan::Plan;
pub use self::sweep::{Run, sweep};
pub use self::trace::TracedCall;
pub(super) use self::trace::{describe_call, quoted};
pub use super::intercept::Call;
use super::{crash, intercept};
use crate::memory::log::Recorder;
use crate::{Error, Operation, Result, Sandbox};

/// A second handle on a sandbox's tree, and the faults that it is to meet.
///
/// Faults reach [`sandbox`](Self::sandbox), the handles that come from it and the files that they
/// open, on any thread. With the `fuse` feature on Linux, they reach its commands too. They never reach
/// the original handle.
///
/// ```
/// use beneath::testing::faults::{Fault, Faults};
/// use beneath::{ErrorKind, Sandbox};
///
/// let ws = Sandbox::memory();
/// let faults = Faults::new(&ws);
/// faults.inject(Fault::full_disk(3));
///
/// let error = faults.sandbox().write("log", "hello").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::StorageFull);
/// assert_eq!(ws.read("log")?, b"hel");
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Faults {
    original: Sandbox,
    faulty: Sandbox,
    plan: Arc<Plan>,
    recorder: Recorder,
}

/// What a [`crash`](Faults::crash) takes with it. Code that is to outlast a power cut must cope
/// with each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// All that was not synced. A file's sync saves its contents, and its directory's its name.
    Unsynced,
    /// Only the data that was not synced. Names, modes and truncations got to the disk ahead of it,
    /// which is how a file comes to be empty.
    UnsyncedData,
}

impl Faults {
    /// With no fault yet. In memory, all that the filesystem holds now counts as synced.
    pub fn new(sandbox: &Sandbox) -> Self {
        let plan = Arc::new(Plan::new(sandbox.volumes.clone()));
        let faulty = intercept::intercept(sandbox, plan.clone());
        Self {
            original: sandbox.clone(),
            faulty,
            plan,
            recorder: Recorder::start(&sandbox.volumes),
        }
    }

    /// The handle to give to the code under test. It has the original's rules, mounts and sinks.
    pub fn sandbox(&self) -> &Sandbox {
        &self.faulty
    }

    /// Adds a fault. If several would fail one call, the error is that of the first added.
    pub fn inject(&self, fault: Fault) {
        self.plan.add(fault);
    }

    /// Takes every fault away.
    pub fn clear(&self) {
        self.plan.clear();
    }

    /// How many calls have been failed or cut short, so that a test can tell that its fault was injected.
    pub fn strikes(&self) -> u64 {
        self.plan.injections()
    }

    /// How many calls of this kind have been made through [`sandbox`](Self::sandbox).
    #[cfg_attr(
        not(all(feature = "cli", target_os = "linux")),
        expect(dead_code, reason = "only `beneath crash` uses it")
    )]
    pub(crate) fn count(&self, call: Call) -> u64 {
        self.plan.count(call)
    }

    /// The calls that have been made through [`sandbox`](Self::sandbox), in order: the latest 10,000.
    ///
    /// ```
    /// let faults = beneath::testing::faults::Faults::new(&beneath::Sandbox::memory());
    /// faults.sandbox().create_dir("d")?;
    /// assert_eq!(faults.trace()[0].to_string(), r#"0: CreateDir "d""#);
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn trace(&self) -> Vec<TracedCall> {
        self.plan.trace()
    }

    /// What a restart would find if the power failed now, as a [`fork`](Sandbox::fork) with no
    /// faults. The sandbox itself goes on unharmed. For every such state, see
    /// [`crash::explore`].
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on disk, and
    /// [`FileTooLarge`](crate::ErrorKind::FileTooLarge) after more than 1 GiB of changes.
    ///
    /// # Examples
    ///
    /// ```
    /// use beneath::testing::faults::{Faults, Loss};
    ///
    /// let faults = Faults::new(&beneath::Sandbox::memory());
    /// faults.sandbox().write_atomic("kept", "a")?;
    /// faults.sandbox().write("lost", "b")?;
    /// let restarted = faults.crash(Loss::Unsynced)?;
    /// assert!(restarted.try_exists("kept")? && !restarted.try_exists("lost")?);
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn crash(&self, loss: Loss) -> Result<Sandbox> {
        let state = self.recorder.recording().and_then(|recording| match loss {
            Loss::Unsynced => crash::final_state(&self.original, recording, |_| false),
            Loss::UnsyncedData => {
                crash::final_state(&self.original, recording, crash::DiskChange::is_metadata)
            }
        });
        state.map_err(|cause| Error::new(Operation::Fork, Path::new("."), cause))
    }
}

impl From<Sandbox> for Faults {
    fn from(sandbox: Sandbox) -> Self {
        Self::new(&sandbox)
    }
}
