//! The faults of one sandbox, and which calls they fail.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::fault::{Effect, Fault};
use crate::error::OsError;
use crate::vfs::{Call, Interceptor};

#[derive(Debug, Default)]
pub(super) struct Plan(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    armed: Vec<Armed>,
    injections: u64,
}

/// The first call into which a fault was injected, once there is one.
pub(super) type FirstInjection = Arc<OnceLock<Call>>;

#[derive(Debug)]
struct Armed {
    fault: Fault,
    /// How many calls have matched.
    seen: u64,
    first: FirstInjection,
    just_interrupted: bool,
    /// How many bytes it has let through.
    written: u64,
}

impl Plan {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, fault: Fault) -> FirstInjection {
        let first = FirstInjection::default();
        let armed =
            Armed { fault, seen: 0, first: first.clone(), just_interrupted: false, written: 0 };
        self.lock().armed.push(armed);
        first
    }

    pub(super) fn clear(&self) {
        self.lock().armed.clear();
    }

    pub(super) fn injections(&self) -> u64 {
        self.lock().injections
    }
}

impl Interceptor for Plan {
    fn before(&self, call: Call, names: &[&[u8]], count: usize) -> io::Result<usize> {
        let mut state = self.lock();
        let mut decision = Ok(count);
        let mut filling = Vec::new();
        // Each fault sees every call, so that one's count does not depend on another.
        for armed in &mut state.armed {
            if armed.is_due(call, names) {
                let allowed = armed.inject();
                decision = decision.and_then(|count| Ok(allowed?.min(count)));
                filling.push(&mut armed.written);
            }
        }
        let passed = decision.as_ref().ok().copied();
        filling.into_iter().for_each(|written| *written += passed.unwrap_or(0) as u64);
        state.injections += u64::from(passed != Some(count));
        decision
    }
}

impl Armed {
    fn is_due(&mut self, call: Call, names: &[&[u8]]) -> bool {
        let begun = self.first.get().is_some();
        if !self.fault.matches(call, names) {
            return begun && matches!(self.fault.effect, Effect::Halt);
        }
        let lasts = matches!(self.fault.effect, Effect::FullDisk { .. } | Effect::Halt);
        let due = (begun && lasts) || self.fault.nth.is_none_or(|n| n == self.seen);
        self.seen += 1;
        if due {
            self.first.get_or_init(|| call);
        }
        due
    }

    /// The most bytes that the call may write, unless it is to fail.
    fn inject(&mut self) -> io::Result<usize> {
        match self.fault.effect {
            Effect::Error(kind) => Err(io::Error::new(kind, format!("injected fault: {kind}"))),
            Effect::Halt => Err(io::Error::other("injected fault: the filesystem has halted")),
            Effect::ShortWrite { most } => Ok(most),
            Effect::FullDisk { room } if self.written >= room => Err(OsError::NoSpace.into()),
            Effect::FullDisk { room } => Ok((room - self.written).try_into().unwrap_or(usize::MAX)),
            Effect::Interrupted => {
                self.just_interrupted ^= true;
                if self.just_interrupted {
                    Err(io::ErrorKind::Interrupted.into())
                } else {
                    Ok(usize::MAX)
                }
            }
        }
    }
}
