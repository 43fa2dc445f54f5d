//! Keeps a command's refused destinations for its result, and tells the audit sinks of them.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::hosts::HostAndPort;
use crate::audit::{Record, Sinks, trace_refusal};
use crate::error::Cause;
use crate::exec::Refusal;
use crate::exec::refusal::Refusals;
use crate::{Error, ErrorKind, Operation};

/// The most distinct refusals that are recorded for one command. The rest are only counted.
const MAX_RECORDED: usize = 1000;

/// Why a connection was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(super) enum Reason {
    #[error("the host is not allowed")]
    NotAllowed,
    #[error("it resolves to the local address {}", .0.ip())]
    ResolvesTo(SocketAddr),
}

pub(super) struct GatewayLog {
    sinks: Sinks,
    command_id: u64,
    state: Mutex<GatewayLogState>,
}

#[derive(Default)]
struct GatewayLogState {
    refusals: Refusals,
    seen: HashSet<(String, Reason)>,
}

impl GatewayLog {
    pub(super) fn new(sinks: Sinks, command_id: u64) -> Self {
        Self { sinks, command_id, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, GatewayLogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn take_refusals(&self) -> Refusals {
        std::mem::take(&mut self.state().refusals)
    }

    /// Records a refusal, once per destination and reason. `destination` is a [`HostAndPort`], or a
    /// bare name for a refused DNS query.
    pub(super) fn record(&self, destination: &impl std::fmt::Display, reason: Reason) {
        let spelled = destination.to_string();
        let (key, mut state) = ((spelled.clone(), reason), self.state());
        if state.seen.contains(&key) {
            return;
        } else if state.seen.len() == MAX_RECORDED {
            return state.refusals.omit();
        }
        state.seen.insert(key);
        let cause = Cause::new(ErrorKind::PermissionDenied, reason.to_string());
        let error = Error::new(Operation::Connect, Path::new(&spelled), cause);
        let missing_host = match reason {
            Reason::NotAllowed => spelled,
            Reason::ResolvesTo(address) => HostAndPort::from(address).to_string(),
        };
        state.refusals.push(Refusal::of_connection(&error, Some(missing_host)));
        drop(state);
        trace_refusal(&error);
        // Ignore a sink's error: the connection is refused either way, and the error has already
        // been traced.
        let record = Record::new(Operation::Connect, error.path(), Some(&error));
        let _ = self.sinks.record(&record.by_command(self.command_id));
    }
}
