//! Trying a fault at each call in turn.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::plan::FaultProgress;
use super::{Call, Fault, Faults, Loss, TracedCall};
use crate::error::Cause;
use crate::testing::quotas::FirstUsage;
use crate::{Error, ErrorKind, Operation, Result, Sandbox};

/// A run that takes this long is named on standard error, since it may never end.
const SLOW_RUN: Duration = Duration::from_secs(10);

/// Runs `work` once for each call that `fault` suits, with the fault at that call alone, and
/// a last time with none. It is lazy: each run takes place when the iterator is asked for it.
///
/// `set_up` gives each run a fresh [`Sandbox`], or [`Faults`] that already has other faults. A run has
/// its own copy of any quota, as the first run found it. `work` should make the same calls each time.
///
/// If the sweep is cut short, its last item is an error: that of `set_up`, or one that says that
/// `work` stopped before a call which an earlier run reached. It is an error too if `fault` suits no
/// call at all, since the sweep would then test nothing.
///
/// # Panics
/// If `work` does. The message then names the call that was failed. A run that lasts 10 seconds is
/// named on standard error.
///
/// # Examples
///
/// ```
/// use beneath::Sandbox;
/// use beneath::testing::faults::{Fault, Loss, sweep};
///
/// let fixture = Sandbox::memory();
/// fixture.write("state", "old")?;
/// for run in sweep(Fault::halt(), || fixture.fork(), |ws| ws.write_atomic("state", "new")) {
///     let run = run?;
///     let found = run.crash(Loss::UnsyncedData)?.read_to_string("state")?;
///     assert!(found == "new" || (found == "old" && run.outcome().is_err()), "{run:?}");
/// }
/// # Ok::<(), beneath::Error>(())
/// ```
pub fn sweep<S: Into<Faults>, T>(
    fault: Fault,
    mut set_up: impl FnMut() -> Result<S>,
    mut work: impl FnMut(&Sandbox) -> T,
) -> impl Iterator<Item = Result<Run<T>>> {
    let mut next = Some(0);
    let mut usage = FirstUsage::default();
    std::iter::from_fn(move || {
        let n = next.take()?;
        Some(set_up().and_then(|start| {
            let Faults { original, faulty, plan, recorder } = start.into();
            let [original, faulty] = usage.with_own_quotas([original, faulty]);
            let faults = Faults { original, faulty, plan, recorder };
            let progress = faults.plan.add(fault.clone().nth(n));
            let outcome = watched(n, &progress, || work(faults.sandbox()));
            let injected = progress.first.get().map(|first| (n, first.call));
            next = injected.map(|_| n + 1);
            let seen = progress.seen.load(Relaxed);
            let invalid = |why: String| {
                Err(Error::new(
                    Operation::Explore,
                    Path::new("."),
                    Cause::new(ErrorKind::InvalidInput, why),
                ))
            };
            if seen == 0 && n == 0 {
                return invalid(
                    "the fault suits none of the work's calls; Faults::trace lists them".into(),
                );
            } else if seen < n {
                let why = format!(
                    "the sweep was cut short: the work made {seen} of the calls that the fault \
                     suits, where an earlier run made at least {n}; each run needs the same start"
                );
                return invalid(why);
            }
            Ok(Run { injected, outcome, faults })
        }))
    })
}

/// Calls `work`, and says which call was failed if it panics or is slow.
fn watched<T>(n: u64, progress: &FaultProgress, work: impl FnOnce() -> T) -> T {
    let describe = || match progress.first.get() {
        Some(first) => format!("after the fault at call {n}, {}", first.description),
        None => "before any fault".to_owned(),
    };
    let (running, finished) = mpsc::channel::<()>();
    let outcome = thread::scope(|scope| {
        scope.spawn(move || {
            if finished.recv_timeout(SLOW_RUN) == Err(RecvTimeoutError::Timeout) {
                // The test harness would hold back `eprintln!` until the test ends.
                let _ = writeln!(io::stderr(), "a sweep's work is still running {}", describe());
            }
        });
        let _running = running;
        panic::catch_unwind(AssertUnwindSafe(work))
    });
    outcome.unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        panic!("a sweep's work panicked {}: {text}", describe())
    })
}

/// One run of a [`sweep`].
pub struct Run<T> {
    injected: Option<(u64, Call)>,
    outcome: T,
    faults: Faults,
}

impl<T> Run<T> {
    /// Where the fault came: the number that [`Fault::nth`] takes to repeat it, and the kind of
    /// call. `None` in the last run.
    pub fn struck(&self) -> Option<(u64, Call)> {
        self.injected
    }

    /// What the work returned.
    pub fn outcome(&self) -> &T {
        &self.outcome
    }

    /// The tree as the work left it, through a handle with no faults.
    pub fn sandbox(&self) -> &Sandbox {
        &self.faults.original
    }

    /// [`Faults::trace`] of this run.
    pub fn trace(&self) -> Vec<TracedCall> {
        self.faults.trace()
    }

    /// [`Faults::crash`] on that tree.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on disk.
    pub fn crash(&self, loss: Loss) -> Result<Sandbox> {
        self.faults.crash(loss)
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for Run<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut run = f.debug_struct("Run");
        run.field("struck", &self.injected).field("outcome", &self.outcome).finish_non_exhaustive()
    }
}
