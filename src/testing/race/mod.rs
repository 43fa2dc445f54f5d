//! Every interleaving of a victim and an attacker on one tree.
//!
//! The two run on their own threads, but only one at a time. Before each call that a sandbox makes on
//! its filesystem, a scheduler chooses which goes on. [`explore`] runs them again for each
//! [`Schedule`], with the fewest preemptions first. No run depends on timing.
//!
//! ```
//! use beneath::Sandbox;
//! use beneath::testing::{Tree, race};
//!
//! let fixture = Sandbox::memory();
//! "upload = photo; secret = key; link -> secret".parse::<Tree>()?.build(&fixture)?;
//! let serve = |ws: &Sandbox| match ws.symlink_metadata("upload") {
//!     Ok(found) if found.is_file() => ws.read_to_string("upload").ok(), // Checked, then used.
//!     _ => None,
//! };
//! let leak = race::explore(|| fixture.fork(), serve, |ws| ws.rename("link", "upload"))
//!     .map(Result::unwrap)
//!     .find(|run| run.victim().as_deref() == Some("key"));
//! println!("{}", leak.unwrap().schedule());
//! # Ok::<(), beneath::Error>(())
//! ```
//!
//! Each side must make the same calls whenever it gets the same answers. It may wait for the other
//! only through the sandbox, as with a file lock. Threads that it starts are not scheduled.

mod schedule;
mod scheduler;

use std::collections::VecDeque;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use self::schedule::Choice;
pub use self::schedule::Schedule;
pub use self::scheduler::step;
use crate::error::Cause;
use crate::testing::quotas::FirstUsage;
use crate::{Error, ErrorKind, Operation, Result, Sandbox};

/// [`Explorer::explore`] with the default settings.
pub fn explore<S, V, A, H, T, U>(set_up: S, victim: V, attacker: A) -> Runs<S, V, A>
where
    S: FnMut() -> Result<H>,
    H: Into<Handles>,
    V: FnMut(&Sandbox) -> T,
    A: FnMut(&Sandbox) -> U + Send,
    U: Send,
{
    Explorer::new().explore(set_up, victim, attacker)
}

/// The handles of one run. They come from a [`Sandbox`] that both sides use, or from a pair
/// `(victim, attacker)` on one tree, for sides whose authority differs.
#[derive(Clone, Debug)]
pub struct Handles([Sandbox; 2]);

impl From<Sandbox> for Handles {
    fn from(shared: Sandbox) -> Self {
        Self([shared.clone(), shared])
    }
}

impl From<(Sandbox, Sandbox)> for Handles {
    fn from(pair: (Sandbox, Sandbox)) -> Self {
        Self(pair.into())
    }
}

/// The settings of an exploration.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Explorer {
    budget: usize,
    max_preemptions: usize,
    timeout: Duration,
}

impl Default for Explorer {
    fn default() -> Self {
        Self { budget: 10_000, max_preemptions: usize::MAX, timeout: Duration::from_secs(20) }
    }
}

impl Explorer {
    /// With the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most schedules to run, and at least one. The default is 10,000.
    pub fn budget(self, runs: usize) -> Self {
        Self { budget: runs.max(1), ..self }
    }

    /// How often a run may switch away from a side that could go on. Letting the attacker start
    /// counts as once. One is enough for most check-then-use bugs. By default there is no limit.
    pub fn max_preemptions(self, count: usize) -> Self {
        Self { max_preemptions: count, ..self }
    }

    /// How long a run may go without a call before it is given up as stuck. The default is 20 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs `victim` and `attacker` once for each schedule. It is lazy: each run takes place when
    /// the iterator is asked for it.
    ///
    /// `set_up` gives each run a fresh tree, in memory or on disk. A run has its own copy of any
    /// quota, as the first run found it. A panic on either side is passed on, with the schedule.
    ///
    /// An error is the last item. It is that of `set_up`, or says that a run was stuck, made more
    /// than 10,000 calls, or did not repeat the calls of an earlier one.
    pub fn explore<S, V, A, H, T, U>(&self, set_up: S, victim: V, attacker: A) -> Runs<S, V, A>
    where
        S: FnMut() -> Result<H>,
        H: Into<Handles>,
        V: FnMut(&Sandbox) -> T,
        A: FnMut(&Sandbox) -> U + Send,
        U: Send,
    {
        let (settings, usage, branches) = (*self, FirstUsage::default(), VecDeque::new());
        Runs { settings, set_up, victim, attacker, usage, branches, runs: 0, has_failed: false }
    }
}

/// The runs of an exploration.
#[must_use]
pub struct Runs<S, V, A> {
    settings: Explorer,
    set_up: S,
    victim: V,
    attacker: A,
    usage: FirstUsage,
    /// Each has a schedule yet to be run. Those with fewer preemptions are in front.
    branches: VecDeque<Branches>,
    runs: usize,
    has_failed: bool,
}

/// The schedules that follow a finished run up to some step, and there choose the other side.
struct Branches {
    run: Arc<[Choice]>,
    /// The next such step.
    step: usize,
    /// How many each of them has.
    preemptions: usize,
}

impl Branches {
    fn new(run: Arc<[Choice]>, from: usize, preemptions: usize) -> Option<Self> {
        let step = (from..run.len()).find(|&step| run[step].had_alternative)?;
        Some(Self { run, step, preemptions })
    }
}

impl<S, V, A> Runs<S, V, A> {
    /// Whether every schedule within [`max_preemptions`](Explorer::max_preemptions) has been run.
    /// Ask once the iterator has ended: it is false if the budget ran out first.
    pub fn is_exhaustive(&self) -> bool {
        self.runs > 0 && self.branches.is_empty() && !self.has_failed
    }
}

impl<S, V, A, H, T, U> Runs<S, V, A>
where
    S: FnMut() -> Result<H>,
    H: Into<Handles>,
    V: FnMut(&Sandbox) -> T,
    A: FnMut(&Sandbox) -> U + Send,
    U: Send,
{
    /// Runs the one schedule that has this [`Schedule::id`].
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the id is mistyped or the two sides no longer
    /// make calls that fit it, and those of [`Explorer::explore`].
    pub fn replay(&mut self, id: &str) -> Result<Run<T, U>> {
        let plan = schedule::parse(id.trim()).ok_or_else(|| {
            error(ErrorKind::InvalidInput, "a schedule's id looks like v2a3v1".into())
        })?;
        let run = self.run(&plan)?;
        if run.schedule.len() > plan.len() {
            let why =
                format!("the run went on past the end of its schedule, as {}", run.schedule.id());
            return Err(error(ErrorKind::InvalidInput, why));
        }
        Ok(run)
    }

    fn run(&mut self, plan: &[Choice]) -> Result<Run<T, U>> {
        let Handles(handles) = (self.set_up)()?.into();
        let [victim, attacker] = self.usage.with_own_quotas(handles);
        let [for_victim, for_attacker] = [&victim, &attacker].map(scheduler::intercept);
        let (victim_work, attacker_work) = (&mut self.victim, &mut self.attacker);
        let (victim, attacker_result, schedule) = scheduler::run(
            plan,
            self.settings.timeout,
            || victim_work(&for_victim),
            || attacker_work(&for_attacker),
        )?;
        Ok(Run { victim, attacker: attacker_result, schedule, sandbox: attacker })
    }
}

impl<S, V, A, H, T, U> Iterator for Runs<S, V, A>
where
    S: FnMut() -> Result<H>,
    H: Into<Handles>,
    V: FnMut(&Sandbox) -> T,
    A: FnMut(&Sandbox) -> U + Send,
    U: Send,
{
    type Item = Result<Run<T, U>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed || self.runs == self.settings.budget {
            return None;
        }
        let (mut plan, mut preemptions) = (Vec::new(), 0);
        if self.runs > 0 {
            let Branches { run, step, preemptions: count } = self.branches.pop_front()?;
            (plan, preemptions) = ([&run[..step], &[run[step].alternative()]].concat(), count);
            Branches::new(run, step + 1, count)
                .into_iter()
                .for_each(|rest| self.branches.push_front(rest));
        }
        self.runs += 1;
        let result = self.run(&plan);
        match &result {
            Ok(run) if preemptions < self.settings.max_preemptions => {
                self.branches.extend(Branches::new(
                    run.schedule.choices(),
                    plan.len(),
                    preemptions + 1,
                ));
            }
            Ok(_) => {}
            Err(_) => self.has_failed = true,
        }
        Some(result)
    }
}

impl<S, V, A> fmt::Debug for Runs<S, V, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runs").field("runs", &self.runs).finish_non_exhaustive()
    }
}

fn error(kind: ErrorKind, why: String) -> Error {
    Error::new(Operation::Explore, Path::new("."), Cause::new(kind, why))
}

/// One interleaving, and what came of it. It displays as its schedule.
#[derive(Debug)]
pub struct Run<T, U> {
    victim: T,
    attacker: U,
    schedule: Schedule,
    sandbox: Sandbox,
}

impl<T, U> Run<T, U> {
    /// What the victim returned.
    pub fn victim(&self) -> &T {
        &self.victim
    }

    /// What the attacker returned.
    pub fn attacker(&self) -> &U {
        &self.attacker
    }

    /// Who made which call, in order.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The tree as the two left it, through the attacker's handle.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl<T, U> fmt::Display for Run<T, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schedule.fmt(f)
    }
}
