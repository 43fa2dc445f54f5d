//! Runs the two sides one at a time, in a planned order.
//!
//! There is no third thread: the side that stops at a call chooses who goes on, so a run switches
//! threads only where its schedule does.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::error;
use super::schedule::{Choice, MAX_STEPS, Schedule, Side};
use crate::testing::faults::describe_call;
use crate::testing::intercept::{self, Call, Injected, Interceptor, Operand, Transfer};
use crate::vfs::set_wait_hook;
use crate::{ErrorKind, Result, Sandbox};

thread_local! {
    static CURRENT: RefCell<Option<(Arc<Scheduler>, Side)>> = const { RefCell::new(None) };
    static IS_IN_STEP: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` as a single step of a schedule, shown as `label`.
///
/// The other side may run before it, but not between its calls. That makes a step of work which the
/// scheduler cannot see, such as a call of `std::fs`. It also spares the schedules that would
/// interrupt an attacker's move. Outside an exploration it only calls `work`.
///
/// ```
/// use beneath::testing::race;
///
/// let swap = |ws: &beneath::Sandbox| {
///     race::step("swap", || ws.remove_file("f").and_then(|()| ws.symlink("secret", "f")))
/// };
/// let runs = race::explore(|| Ok(beneath::Sandbox::memory()), |ws| ws.try_exists("f"), swap);
/// assert_eq!(runs.count(), 2);
/// ```
pub fn step<T>(label: &str, work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_IN_STEP.set(self.0);
        }
    }
    before_step(None, || label.escape_debug().to_string());
    let _outer = Restore(IS_IN_STEP.replace(true));
    work()
}

/// A handle whose calls are steps, on the threads that are being scheduled.
pub(super) fn intercept(sandbox: &Sandbox) -> Sandbox {
    intercept::intercept(sandbox, Arc::new(Steps))
}

#[derive(Debug)]
struct Steps;

impl Interceptor for Steps {
    fn before(
        &self,
        call: Call,
        operands: &[&Operand],
        transfer: Transfer,
    ) -> Result<u64, Injected> {
        before_step(Some(call), || describe_call(call, operands.iter().map(|it| &it.name)));
        Ok(transfer.len)
    }

    fn before_locking(&self, what: &str, name: &[u8]) {
        before_step(None, || describe_call(format_args!("{what}"), [name]));
    }

    /// A race is with the calls that the backend would really make.
    fn allows_paths(&self) -> bool {
        true
    }
}

fn before_step(call: Option<Call>, describe: impl FnOnce() -> String) {
    if !IS_IN_STEP.get() {
        stop(|| Status::Ready(call, describe()));
    }
}

/// Called in place of a wait for a lock, which is then tried again.
fn on_blocked() {
    stop(|| Status::Blocked { may_retry: false });
}

fn stop(status: impl FnOnce() -> Status) {
    if let Some((scheduler, side)) = CURRENT.with_borrow(Clone::clone) {
        scheduler.stop(side, status());
    }
}

enum Status {
    Running,
    /// About to take this step.
    Ready(Option<Call>, String),
    /// Waiting for a lock, or to start. It is let go on as soon as that is worth a try.
    Blocked {
        may_retry: bool,
    },
    Done,
}

/// Why a run was given up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ScheduleFailure {
    Diverged,
    Stuck,
    Deadlock,
    TooLong,
}

/// Unwinds a side that would never end.
struct Cancelled;

struct Scheduler {
    state: Mutex<SchedulerState>,
    turn_changed: Condvar,
    timeout: Duration,
}

struct SchedulerState {
    turn: Side,
    /// By side.
    statuses: [Status; 2],
    plan: Vec<Choice>,
    schedule: Schedule,
    /// Also counts the steps after a failure, which are not in the schedule.
    steps: usize,
    last_step_at: Instant,
    /// Once there is one, the sides run freely to their ends.
    failure: Option<ScheduleFailure>,
}

/// Runs the sides by `plan`. Where that ends, a side goes on for as long as it can.
pub(super) fn run<T, U: Send>(
    plan: &[Choice],
    timeout: Duration,
    victim: impl FnOnce() -> T,
    attacker: impl FnOnce() -> U + Send,
) -> Result<(T, U, Schedule)> {
    let state = Mutex::new(SchedulerState {
        turn: Side::Victim,
        statuses: [Status::Running, Status::Blocked { may_retry: true }],
        plan: plan.into(),
        schedule: Schedule::default(),
        steps: 0,
        last_step_at: Instant::now(),
        failure: None,
    });
    let scheduler = Arc::new(Scheduler { state, turn_changed: Condvar::new(), timeout });
    let results = thread::scope(|scope| {
        let attacker = scope.spawn(|| scheduler.play(Side::Attacker, attacker));
        (scheduler.play(Side::Victim, victim), attacker.join().flatten())
    });
    let mut state = scheduler.lock();
    let schedule = std::mem::take(&mut state.schedule);
    let pass_on = |side: Side, payload: Box<dyn Any + Send>| -> ! {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        panic!("the {} panicked: {text}\n{schedule}", side.name())
    };
    let failure = match (results, state.failure) {
        ((Err(payload), _), None) => pass_on(Side::Victim, payload),
        ((_, Err(payload)), None) => pass_on(Side::Attacker, payload),
        (_, Some(failure)) => failure,
        _ if schedule.len() < plan.len() => ScheduleFailure::Diverged,
        ((Ok(victim), Ok(attacker)), None) => return Ok((victim, attacker, schedule)),
    };
    let (kind, why) = match failure {
        ScheduleFailure::Diverged => (
            ErrorKind::InvalidInput,
            "the calls do not fit the schedule: each side must repeat them, on a fresh tree".into(),
        ),
        ScheduleFailure::Stuck => (
            ErrorKind::ResourceBusy,
            format!(
                "no call came for {timeout:?}: a side may wait for the other only through the sandbox"
            ),
        ),
        ScheduleFailure::Deadlock => {
            (ErrorKind::ResourceBusy, "deadlock: no side can get its lock".into())
        }
        ScheduleFailure::TooLong => (
            ErrorKind::ResourceBusy,
            format!("the run passed {MAX_STEPS} calls: no side may poll or loop without end"),
        ),
    };
    Err(error(kind, format!("{why}; the schedule so far is {}", schedule.id())))
}

impl Scheduler {
    fn lock(&self) -> MutexGuard<'_, SchedulerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs one side on this thread.
    fn play<T>(self: &Arc<Self>, side: Side, work: impl FnOnce() -> T) -> thread::Result<T> {
        let outer = CURRENT.replace(Some((Arc::clone(self), side)));
        let outer_hook = set_wait_hook(Some(on_blocked));
        drop(self.wait_for_turn(self.lock(), side));
        let result = panic::catch_unwind(AssertUnwindSafe(work));
        set_wait_hook(outer_hook);
        CURRENT.set(outer);
        self.stop(side, Status::Done);
        result
    }

    /// Hands the turn on, and returns when `side` has it again or has ended.
    fn stop(&self, side: Side, status: Status) {
        let (is_done, is_blocked) =
            (matches!(status, Status::Done), matches!(status, Status::Blocked { .. }));
        let mut state = self.lock();
        state.statuses[side as usize] = status;
        if !is_blocked {
            state.steps += usize::from(!is_done);
            state.last_step_at = Instant::now();
        }
        if state.steps > MAX_STEPS {
            state.failure.get_or_insert(ScheduleFailure::TooLong);
        }
        let next = state.failure.is_none().then(|| state.choose()).flatten();
        if next.is_none() && is_blocked {
            // The lock may be held outside the run, so give that holder time.
            drop(state);
            thread::sleep(Duration::from_millis(1));
            state = self.lock();
        }
        let is_overdue =
            is_blocked && next.is_none() && state.last_step_at.elapsed() > self.timeout;
        if is_overdue {
            state.failure.get_or_insert(ScheduleFailure::Deadlock);
        }
        let other_has_ended = matches!(state.statuses[side.other() as usize], Status::Done);
        state.turn = next.unwrap_or(if other_has_ended { side } else { side.other() });
        if state.turn != side || state.failure.is_some() {
            self.turn_changed.notify_all();
        }
        if is_done {
            return;
        }
        let must_end = is_overdue || state.steps > MAX_STEPS;
        drop(self.wait_for_turn(state, side));
        if must_end && !thread::panicking() {
            panic::resume_unwind(Box::new(Cancelled));
        }
    }

    fn wait_for_turn<'a>(
        &self,
        mut state: MutexGuard<'a, SchedulerState>,
        side: Side,
    ) -> MutexGuard<'a, SchedulerState> {
        while state.turn != side && state.failure.is_none() {
            let is_other_running = matches!(state.statuses[side.other() as usize], Status::Running);
            // Two blocked sides take turns to retry, and must get to call that a deadlock first.
            let is_blocked = matches!(state.statuses[side as usize], Status::Blocked { .. });
            let limit = self.timeout.saturating_mul(if is_blocked { 2 } else { 1 });
            let left = limit.saturating_sub(state.last_step_at.elapsed());
            if left.is_zero() && is_other_running {
                state.failure = Some(ScheduleFailure::Stuck);
                break;
            }
            let patience = left.max(Duration::from_millis(1));
            (state, _) = self
                .turn_changed
                .wait_timeout(state, patience)
                .unwrap_or_else(PoisonError::into_inner);
        }
        state.statuses[side as usize] = Status::Running;
        state
    }
}

impl SchedulerState {
    /// The side that goes on, if any can.
    fn choose(&mut self) -> Option<Side> {
        const SIDES: [Side; 2] = [Side::Victim, Side::Attacker];
        // It gets as far as its next step first, so that the choice below is the same in every run.
        let may_retry = |side: &Side| {
            matches!(self.statuses[*side as usize], Status::Blocked { may_retry: true })
        };
        if let Some(side) = SIDES.into_iter().find(may_retry) {
            return Some(side);
        }
        let is_ready = |side: &Side| matches!(self.statuses[*side as usize], Status::Ready(..));
        let last = self.schedule.0.last().map_or(Side::Victim, |(choice, _)| choice.side);
        let default = [last, last.other()].into_iter().find(is_ready)?;
        let planned = self.plan.get(self.schedule.len());
        let side = planned.map_or(default, |choice| choice.side);
        let had_alternative = is_ready(&side.other());
        match std::mem::replace(&mut self.statuses[side as usize], Status::Running) {
            Status::Ready(call, what)
                if planned.and_then(|it| it.call).is_none_or(|it| Some(it) == call) =>
            {
                self.schedule.0.push((Choice { side, call, had_alternative }, what));
            }
            _ => self.failure = Some(ScheduleFailure::Diverged),
        }
        if let Status::Blocked { may_retry } = &mut self.statuses[side.other() as usize] {
            *may_retry = true;
        }
        Some(side)
    }
}
