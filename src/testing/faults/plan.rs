//! The faults of one sandbox, and which calls they fail.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::fault::{Fault, FaultEffect};
use super::{TracedCall, describe_call};
use crate::error::OsError;
use crate::memory::Volumes;
use crate::metadata::FileId;
use crate::testing::intercept::{Call, Injected, Interceptor, Operand, Transfer};
use crate::vfs::path;

const MAX_TRACED: usize = 10_000;

#[derive(Debug)]
pub(super) struct Plan {
    state: Mutex<PlanState>,
    volumes: Volumes,
}

#[derive(Debug, Default)]
struct PlanState {
    armed: Vec<Armed>,
    injections: u64,
    trace: VecDeque<TracedCall>,
    counts: std::collections::HashMap<Call, u64>,
}

/// How far a fault has got.
#[derive(Debug, Default)]
pub(super) struct FaultProgress {
    /// How many calls have matched.
    pub(super) seen: AtomicU64,
    /// The first call into which it was injected, once there is one.
    pub(super) first: OnceLock<StruckCall>,
}

#[derive(Debug)]
pub(super) struct StruckCall {
    pub(super) call: Call,
    /// With its names, as in a trace.
    pub(super) description: String,
}

#[derive(Debug)]
struct Armed {
    fault: Fault,
    progress: Arc<FaultProgress>,
    just_interrupted: bool,
}

impl Plan {
    pub(super) fn new(volumes: Volumes) -> Self {
        Self { state: Mutex::default(), volumes }
    }

    fn lock(&self) -> MutexGuard<'_, PlanState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, fault: Fault) -> Arc<FaultProgress> {
        let progress = Arc::<FaultProgress>::default();
        let armed = Armed { fault, progress: progress.clone(), just_interrupted: false };
        self.lock().armed.push(armed);
        progress
    }

    pub(super) fn clear(&self) {
        self.lock().armed.clear();
    }

    pub(super) fn injections(&self) -> u64 {
        self.lock().injections
    }

    pub(super) fn count(&self, call: Call) -> u64 {
        self.lock().counts.get(&call).copied().unwrap_or(0)
    }

    pub(super) fn trace(&self) -> Vec<TracedCall> {
        self.lock().trace.iter().cloned().collect()
    }
}

impl Interceptor for Plan {
    fn counts_space(&self) -> bool {
        self.lock()
            .armed
            .iter()
            .any(|armed| matches!(armed.fault.effect, FaultEffect::FullDisk { .. }))
    }

    fn freed(&self, bytes: u64) {
        for armed in &mut self.lock().armed {
            // A disk that fills at the nth call has its given room at that call.
            let has_begun = armed.fault.nth.is_none() || armed.progress.first.get().is_some();
            if let (FaultEffect::FullDisk { room }, true) = (&mut armed.fault.effect, has_begun) {
                *room = room.saturating_add(bytes);
            }
        }
    }

    fn dropped_data(&self, file: FileId) {
        self.volumes.record_failed_sync(file);
    }

    fn before(
        &self,
        call: Call,
        operands: &[&Operand],
        transfer: Transfer,
    ) -> Result<u64, Injected> {
        let mut state = self.lock();
        let mut decision = Ok(transfer.len);
        let mut rooms = Vec::new();
        // Each fault sees every call, so that one's count does not depend on another.
        for armed in &mut state.armed {
            if armed.is_due(call, operands, transfer) {
                let allowed = armed.inject(call, transfer);
                decision = decision.and_then(|count| Ok(allowed?.min(count)));
                if let FaultEffect::FullDisk { room } = &mut armed.fault.effect {
                    rooms.push(room);
                }
            }
        }
        let passed = decision.as_ref().ok().copied();
        let used = passed.unwrap_or(0).saturating_sub(transfer.allocated);
        rooms.into_iter().for_each(|room| *room -= used);
        let is_faulty = passed != Some(transfer.len);
        state.injections += u64::from(is_faulty);
        let index = state.trace.back().map_or(0, |last| last.index + 1);
        *state.counts.entry(call).or_default() += 1;
        if state.trace.len() == MAX_TRACED {
            state.trace.pop_front();
        }
        let names = operands.iter().map(|it| path::to_os(&it.name).into_owned()).collect();
        state.trace.push_back(TracedCall { index, call, names, is_faulty });
        decision
    }
}

impl Armed {
    fn is_due(&mut self, call: Call, operands: &[&Operand], transfer: Transfer) -> bool {
        let begun = self.progress.first.get().is_some();
        if !self.fault.matches(call, operands, transfer) {
            return begun && matches!(self.fault.effect, FaultEffect::Halt);
        }
        let lasts = matches!(self.fault.effect, FaultEffect::FullDisk { .. } | FaultEffect::Halt);
        let seen = self.progress.seen.fetch_add(1, Relaxed);
        let due = (begun && lasts) || self.fault.nth.is_none_or(|n| n == seen);
        if due {
            self.progress.first.get_or_init(|| StruckCall {
                call,
                description: describe_call(call, operands.iter().map(|it| &it.name)),
            });
        }
        due
    }

    /// The most bytes that the call may write, unless it is to fail.
    fn inject(&mut self, call: Call, transfer: Transfer) -> Result<u64, Injected> {
        let drops_data = matches!(self.fault.effect, FaultEffect::FailedSync);
        self.allowance(call, transfer).map_err(|error| Injected { error, drops_data })
    }

    fn allowance(&mut self, call: Call, Transfer { len, allocated }: Transfer) -> io::Result<u64> {
        match self.fault.effect {
            FaultEffect::Errno(code) => Err(io::Error::from_raw_os_error(code)),
            #[cfg(unix)]
            FaultEffect::FailedSync => Err(rustix::io::Errno::IO.into()),
            #[cfg(not(unix))]
            FaultEffect::FailedSync => Err(io::Error::other("injected fault: the sync failed")),
            FaultEffect::Error(kind) => {
                Err(io::Error::new(kind, format!("injected fault: {kind}")))
            }
            FaultEffect::Halt => Err(io::Error::other("injected fault: the filesystem has halted")),
            FaultEffect::ShortWrite { most } => Ok(most as u64),
            FaultEffect::FullDisk { room } => match room.saturating_add(allocated) {
                0 if len > 0 || call != Call::Write => Err(OsError::NoSpace.into()),
                // `allocate` gets all of its space or none.
                fitting if fitting < len && call != Call::Write => Err(OsError::NoSpace.into()),
                fitting => Ok(fitting),
            },
            FaultEffect::Interrupted => {
                self.just_interrupted ^= true;
                if self.just_interrupted {
                    Err(io::ErrorKind::Interrupted.into())
                } else {
                    Ok(u64::MAX)
                }
            }
        }
    }
}
