//! Every state that a power cut could leave a workload's files in.
//!
//! [`explore`] runs the workload once, on a copy of a memory sandbox, and records its changes. It
//! then builds each distinct tree that the [`Model`] allows, for the caller's recovery code to check.
//!
//! ```
//! use beneath::Sandbox;
//! use beneath::testing::crash;
//!
//! let fixture = Sandbox::memory();
//! fixture.write("state", "old")?;
//! for state in crash::explore(&fixture, |ws, progress| {
//!     ws.write_atomic("state", "new")?;
//!     progress.mark(); // The caller has been told that it is saved.
//!     Ok(())
//! })? {
//!     let found = state.sandbox().read_to_string("state")?;
//!     assert!(found == "new" || (found == "old" && state.marks() == 0), "{state}");
//! }
//! # Ok::<(), beneath::Error>(())
//! ```

mod account;
mod disk;
mod history;
mod id;
mod losses;
mod model;
mod outcome;
mod saved;
mod search;
mod timeline;

use std::fmt;
use std::io;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

pub use self::account::{LostChange, LostKind};
use self::history::History;
pub(super) use self::model::DiskChange;
pub use self::model::Model;
use self::outcome::Survivors;
use self::search::Search;
use self::timeline::Timeline;
use crate::error::Cause;
use crate::memory::log::{self, Event, Log, Recorder};
use crate::tree::InodeTree;
use crate::vfs::Vfs;
use crate::{Error, ErrorKind, Operation, Result, Sandbox};

/// [`Explorer::explore`] with the default settings.
///
/// # Errors
/// [`Unsupported`](ErrorKind::Unsupported) if the fixture is not in memory, or the workload's error.
pub fn explore(
    fixture: &Sandbox,
    workload: impl FnOnce(&Sandbox, &Progress) -> io::Result<()>,
) -> Result<States> {
    Explorer::new().explore(fixture, workload)
}

/// The settings of an exploration.
///
/// ```
/// use beneath::testing::crash::{Explorer, Model};
///
/// let explorer = Explorer::new().model(Model::Ext4).budget(50).seed(7);
/// let states = explorer.explore(&beneath::Sandbox::memory(), |ws, _| Ok(ws.write("f", "text")?))?;
/// assert!(states.is_exhaustive());
/// assert_eq!(states.count(), 3); // No file, an empty one, and the whole.
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Explorer {
    model: Model,
    sector_size: u64,
    budget: usize,
    seed: u64,
}

impl Default for Explorer {
    fn default() -> Self {
        Self { model: Model::Portable, sector_size: 512, budget: 10_000, seed: 0 }
    }
}

impl Explorer {
    /// With the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the filesystem promises. The default is [`Model::Portable`].
    pub fn model(self, model: Model) -> Self {
        Self { model, ..self }
    }

    /// The aligned unit that the disk writes whole or not at all. The default is 512 bytes.
    pub fn sector_size(self, bytes: u64) -> Self {
        Self { sector_size: bytes, ..self }
    }

    /// The most states to give. A workload that may have more is sampled. The default is 10,000.
    pub fn budget(self, states: usize) -> Self {
        Self { budget: states, ..self }
    }

    /// Chooses the sample. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs `workload` once on a copy of `fixture`, and gives the states that a power cut at any
    /// moment could leave. All that the fixture holds counts as synced. Neither it nor its quotas
    /// change.
    ///
    /// To crash a recovery, explore it with a [`State::sandbox`] as the fixture.
    ///
    /// # Errors
    /// - [`Unsupported`](ErrorKind::Unsupported) if the fixture cannot be [forked](Sandbox::fork).
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the budget or the sector size is zero, or if
    ///   the workload changes nothing.
    /// - [`FileTooLarge`](ErrorKind::FileTooLarge) if it makes more than 1 GiB of changes.
    /// - The workload's own error.
    pub fn explore(
        &self,
        fixture: &Sandbox,
        workload: impl FnOnce(&Sandbox, &Progress) -> io::Result<()>,
    ) -> Result<States> {
        self.check()?;
        self.states(&Recording::of(fixture, workload)?)
    }

    /// Returns the sector size, if the settings are valid.
    fn check(&self) -> Result<NonZeroU64> {
        let sector_size = NonZeroU64::new(self.sector_size).filter(|_| self.budget > 0);
        sector_size.ok_or_else(|| invalid("the budget and the sector size must be at least 1"))
    }

    /// Gives the states of a run that was recorded earlier.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the budget or the sector size is zero, or if the
    /// workload changed nothing.
    pub fn states(&self, recording: &Recording) -> Result<States> {
        let Recording { template, log } = recording.clone();
        if log.events.iter().all(|event| matches!(event, Event::Mark(_))) {
            return Err(invalid(
                "the workload changed nothing in the sandbox that it was given, so there is nothing to test",
            ));
        }
        let timeline = Arc::new(Timeline::new(History::new(log, self.model, self.check()?)));
        Ok(States { search: Search::new(&timeline, self.budget, self.seed), timeline, template })
    }
}

/// A fixture, and the changes that one run of a workload made to it. [Save](Self::save) it to reproduce
/// a failure of a workload whose calls differ from run to run.
#[derive(Clone)]
pub struct Recording {
    /// The fixture's rules, mounts and quotas, as they were before the run.
    template: Sandbox,
    log: log::VolumeRecording,
}

impl Recording {
    /// Runs `workload` once on a copy of `fixture`, for [`Explorer::states`].
    ///
    /// # Errors
    /// Those of [`Explorer::explore`] that concern the fixture and the workload.
    pub fn of(
        fixture: &Sandbox,
        workload: impl FnOnce(&Sandbox, &Progress) -> io::Result<()>,
    ) -> Result<Self> {
        let template = fork(fixture).map_err(error)?;
        let recorded = fork(&template).map_err(error)?;
        let recorder = Recorder::start(&recorded.volumes);
        workload(&recorded, &Progress(recorder.log.clone())).map_err(|failure| {
            failure.downcast().unwrap_or_else(|failure| {
                error(io::Error::new(failure.kind(), format!("the workload failed: {failure}")))
            })
        })?;
        Ok(Self { template, log: recorder.recording().map_err(error)? })
    }

    /// The tree as the workload left it, with nothing lost. A check should pass there.
    #[cfg(all(feature = "cli", target_os = "linux"))]
    pub(crate) fn finished(&self) -> Result<Sandbox> {
        final_state(&self.template, self.log.clone(), |_| true).map_err(error)
    }

    /// The label of each mark that the workload made, in order.
    pub fn labels(&self) -> impl Iterator<Item = &[u8]> {
        labels(&self.log.events)
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").finish_non_exhaustive()
    }
}

fn labels(events: &[Event]) -> impl Iterator<Item = &[u8]> {
    events
        .iter()
        .filter_map(|event| if let Event::Mark(label) = event { Some(&**label) } else { None })
}

/// A fork that draws on copies of the quotas.
fn fork(template: &Sandbox) -> Result<Sandbox, Cause> {
    let fork = template
        .fork()
        .map_err(|failure| Cause::new(failure.kind(), failure.reason().to_string()))?;
    Ok(with_own_quotas(&fork))
}

/// A fork of `template` whose volumes hold `trees`, which are states of `recording`.
fn fork_holding(
    template: &Sandbox,
    recording: &log::VolumeRecording,
    trees: &[InodeTree],
) -> Result<Sandbox, Cause> {
    let (vfs, volumes) = recording.fork(&template.volumes, template.vfs(), trees)?;
    Ok(template.with_volumes(vfs, volumes))
}

fn with_own_quotas(sandbox: &Sandbox) -> Sandbox {
    let [vfs] = Vfs::with_own_quotas([sandbox.vfs()]);
    sandbox.with_vfs(vfs)
}

/// The state after a power cut at the end of `recording`, under the portable model. Of the changes
/// that were not synced, it has those for which `is_kept` holds.
pub(super) fn final_state(
    template: &Sandbox,
    recording: log::VolumeRecording,
    is_kept: fn(&DiskChange) -> bool,
) -> Result<Sandbox, Cause> {
    let history = History::new(recording, Model::Portable, NonZeroU64::MAX);
    let effects = history.effects.iter().enumerate();
    let kept = effects
        .filter(|(_, it)| !it.is_dropped && (it.settled_by.is_some() || is_kept(&it.action)));
    let mut disk = disk::Disk::new(&history, std::iter::empty());
    disk.crash(&history, &kept.map(|(id, _)| id).collect::<Vec<_>>(), false);
    fork_holding(template, &history.recording, &disk.into_trees())
}

fn error(cause: impl Into<Cause>) -> Error {
    Error::new(Operation::Explore, Path::new("."), cause)
}

fn invalid(why: &'static str) -> Error {
    error(Cause::new(ErrorKind::InvalidInput, why))
}

/// Lets a workload note the moments at which it has promised something.
#[derive(Clone)]
pub struct Progress(Log);

impl Progress {
    /// Adds one to [`State::marks`] for every crash from here on.
    pub fn mark(&self) {
        self.mark_as("");
    }

    /// Like [`mark`](Self::mark), with a label for [`State::labels`], such as the key that was saved.
    pub fn mark_as(&self, label: impl AsRef<[u8]>) {
        self.0.push(Event::Mark(label.as_ref().into()));
    }

    /// Returns a pipe whose text becomes the labels of marks, in exact order with the changes. Make it a
    /// command's standard output, and [`State::labels`] gives what the command had printed.
    ///
    /// # Errors
    /// Those of [`io::pipe`].
    #[cfg(unix)]
    pub fn pipe(&self) -> io::Result<io::PipeWriter> {
        self.0.pipe()
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}

/// The crash states of one run, simplest losses first. Each is built when it is asked for.
///
/// Two states count as one if they have the same marks and differ only in times. So that memory
/// stays bounded, only the first 65,536 are remembered: a later one may come twice.
#[must_use]
pub struct States {
    timeline: Arc<Timeline>,
    search: Search,
    /// The fixture's rules, mounts and quotas, as they were before the run.
    template: Sandbox,
}

impl States {
    /// Whether this gives every state that the model allows, rather than a sample.
    pub fn is_exhaustive(&self) -> bool {
        self.search.is_exhaustive()
    }

    /// The one state that has this [`State::id`], in a run of the same workload under the same model
    /// and sector size. The budget and the seed do not matter.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if this run has no such state.
    pub fn replay(&self, id: &str) -> Result<State> {
        let outcome = losses::replay(&self.timeline, id.trim()).ok_or_else(|| {
            invalid("no state has that id: it is mistyped, or is of another workload or model")
        })?;
        let trees = outcome.to_disk().into_trees();
        Ok(self.state(outcome, trees))
    }

    fn state(&self, outcome: Survivors, trees: Vec<InodeTree>) -> State {
        let sandbox = fork_holding(&self.template, &self.timeline.history.recording, &trees);
        let sandbox = sandbox.expect("every state keeps the inodes of the fixture's directories");
        State { sandbox: with_own_quotas(&sandbox), outcome }
    }
}

impl Iterator for States {
    type Item = State;

    fn next(&mut self) -> Option<State> {
        let (outcome, disk) = self.search.next()?;
        Some(self.state(outcome, disk.into_trees()))
    }
}

impl fmt::Debug for States {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("States").finish_non_exhaustive()
    }
}

/// What a restart finds after one power cut. It displays as an account of what was lost.
pub struct State {
    sandbox: Sandbox,
    outcome: Survivors,
}

impl State {
    /// The tree, under the fixture's rules and mounts. It is this state's own, and may be changed.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// How many times [`Progress::mark`] was called before the crash.
    pub fn marks(&self) -> usize {
        self.outcome.point().marks
    }

    /// The label of each mark that was made before the crash, in order. A plain mark's is empty.
    pub fn labels(&self) -> impl Iterator<Item = &[u8]> {
        labels(&self.outcome.timeline().history.recording.events[..self.outcome.point().events])
    }

    /// The changes that had been made before the crash and did not reach the disk whole, in order.
    ///
    /// ```
    /// use beneath::testing::crash::{self, LostKind};
    ///
    /// let states = crash::explore(&beneath::Sandbox::memory(), |ws, _| Ok(ws.write("f", "x")?))?;
    /// let mut losses = states.flat_map(|state| state.losses());
    /// assert!(losses.any(|lost| lost.kind() == LostKind::Write && lost.path() == Some("f".as_ref())));
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn losses(&self) -> Vec<LostChange> {
        account::losses(&self.outcome).collect()
    }

    /// What [`States::replay`] takes. It may change between releases.
    pub fn id(&self) -> String {
        self.outcome.id()
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        account::write(f, &self.outcome)
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
