//! The faults of one sandbox, and the verdict on each call.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::fault::{Call, Effect, Fault};
use crate::error::OsError;

#[derive(Debug, Default)]
pub(super) struct Plan(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    armed: Vec<Armed>,
    strikes: u64,
}

/// The call at which a fault's turn first came, once it has.
pub(super) type Onset = Arc<OnceLock<Call>>;

#[derive(Debug)]
struct Armed {
    fault: Fault,
    /// How many calls have matched.
    seen: u64,
    onset: Onset,
    just_interrupted: bool,
    /// How many bytes it has let through.
    written: u64,
}

impl Plan {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, fault: Fault) -> Onset {
        let onset = Onset::default();
        let armed =
            Armed { fault, seen: 0, onset: onset.clone(), just_interrupted: false, written: 0 };
        self.lock().armed.push(armed);
        onset
    }

    pub(super) fn clear(&self) {
        self.lock().armed.clear();
    }

    pub(super) fn strikes(&self) -> u64 {
        self.lock().strikes
    }

    /// Whether a call on the entries of these names may go ahead.
    pub(super) fn admit(&self, call: Call, names: &[&[u8]]) -> io::Result<()> {
        self.admit_bytes(call, names, 0).map(drop)
    }

    /// [`Self::admit`] for a call that writes `count` bytes. Gives how many it may.
    pub(super) fn admit_bytes(
        &self,
        call: Call,
        names: &[&[u8]],
        count: usize,
    ) -> io::Result<usize> {
        let mut state = self.lock();
        let mut verdict = Ok(count);
        let mut filling = Vec::new();
        // Each fault sees every call, so that one's count does not depend on another.
        for armed in &mut state.armed {
            if armed.is_due(call, names) {
                let allowed = armed.strike();
                verdict = verdict.and_then(|count| Ok(allowed?.min(count)));
                filling.push(&mut armed.written);
            }
        }
        let passed = verdict.as_ref().ok().copied();
        filling.into_iter().for_each(|written| *written += passed.unwrap_or(0) as u64);
        state.strikes += u64::from(passed != Some(count));
        verdict
    }
}

impl Armed {
    fn is_due(&mut self, call: Call, names: &[&[u8]]) -> bool {
        let begun = self.onset.get().is_some();
        if !self.fault.matches(call, names) {
            return begun && matches!(self.fault.effect, Effect::Halt);
        }
        let lasts = matches!(self.fault.effect, Effect::FullDisk { .. } | Effect::Halt);
        let due = (begun && lasts) || self.fault.nth.is_none_or(|n| n == self.seen);
        self.seen += 1;
        if due {
            self.onset.get_or_init(|| call);
        }
        due
    }

    /// The most bytes that the call may write, unless it is to fail.
    fn strike(&mut self) -> io::Result<usize> {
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
