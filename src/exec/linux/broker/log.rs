//! Collects a command's refusals for its result, and reports its refusals and changes to the audit
//! sinks.

#[cfg(feature = "checkpoint")]
mod journals;

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Answer;
use super::call::{Action, Argument};
use super::operand::Operand;
use crate::audit::{Record, Sinks, trace_refusal};
use crate::error::{Cause, OsError};
use crate::exec::Refusal;
use crate::exec::plan::GrantOrigin;
use crate::exec::refusal::Refusals;
use crate::vfs::path;
use crate::{Access, Error, ErrorKind, Operation};

/// The most distinct refusals that are recorded for one command. The rest are only counted.
const MAX_RECORDED: usize = 1000;

/// The most changes that are remembered in order to keep duplicates out of the audit log.
const MAX_REMEMBERED: usize = 4096;

/// The details of a system call that refusals and audit records report.
pub(super) struct Event<'a> {
    operation: Operation,
    /// The call's paths as the command wrote them. A descriptor argument has `None`.
    spellings: [Option<&'a [u8]>; 2],
    #[cfg(feature = "checkpoint")]
    action: &'a Action,
}

impl<'a> Event<'a> {
    pub(super) fn new(action: &'a Action, arguments: &'a [Argument]) -> Self {
        let spelling = |index: usize| match arguments.get(index) {
            Some(Argument::Path { path, .. }) => Some(&**path),
            _ => None,
        };
        let second =
            if let Action::Symlink { target } = action { Some(&**target) } else { spelling(1) };
        Self {
            operation: action.operation(),
            spellings: [spelling(0), second],
            #[cfg(feature = "checkpoint")]
            action,
        }
    }

    fn is_change(&self) -> bool {
        use Operation::{Connect, Execute, GetXattr, ListXattr, Read, ReadLink};
        !matches!(self.operation, Read | ReadLink | GetXattr | ListXattr | Execute | Connect)
    }
}

pub(super) struct BrokerLog {
    sinks: Sinks,
    command_id: u64,
    /// Each path that the command may reach, with the origin of its grant. The longest paths come
    /// first, so the first entry that contains a file is the innermost grant for that file.
    origins: Vec<(PathBuf, GrantOrigin)>,
    state: Mutex<BrokerLogState>,
    /// Whether the kernel refuses every change that the broker does not make.
    #[cfg(feature = "checkpoint")]
    sees_every_change: bool,
}

#[derive(Default)]
struct BrokerLogState {
    refusals: Refusals,
    refused: HashSet<u64>,
    changed: HashSet<u64>,
    has_failed: bool,
}

impl std::fmt::Debug for BrokerLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BrokerLog").field("command_id", &self.command_id).finish_non_exhaustive()
    }
}

impl BrokerLog {
    pub(super) fn new(
        sinks: Sinks,
        command_id: u64,
        mut origins: Vec<(PathBuf, GrantOrigin)>,
    ) -> Self {
        origins.sort_by_key(|(path, origin)| {
            std::cmp::Reverse((path.as_os_str().len(), *origin == GrantOrigin::Sandbox))
        });
        Self {
            sinks,
            command_id,
            origins,
            state: Mutex::default(),
            #[cfg(feature = "checkpoint")]
            sees_every_change: false,
        }
    }

    fn state(&self) -> MutexGuard<'_, BrokerLogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn take_refusals(&self) -> Refusals {
        std::mem::take(&mut self.state().refusals)
    }

    pub(super) fn note_missing(&self, access: Access, path: PathBuf) {
        self.state().refusals.note_missing(access, path);
    }

    /// Whether `path` lies in the sandbox or in a grant, judged by its text alone. Returns `false`
    /// for a path that contains `..`.
    pub(super) fn is_granted(&self, path: &Path) -> bool {
        self.origin_of(path).is_some_and(|origin| origin != GrantOrigin::System)
            && !path.iter().any(|name| name == "..")
    }

    /// Fails a call that would change something if an audit sink has failed, since the change could
    /// not be recorded.
    pub(super) fn check_sinks(&self, event: &Event<'_>) -> Result<(), Cause> {
        match event.is_change() && self.state().has_failed {
            true => Err(Cause::Audit(io::ErrorKind::Other.into())),
            false => Ok(()),
        }
    }

    pub(super) fn record(
        &self,
        event: &Event<'_>,
        operands: &[Operand],
        locations: &[Option<PathBuf>],
        result: Result<&Answer, &Cause>,
    ) {
        #[cfg(feature = "checkpoint")]
        if result.is_ok() && event.is_change() {
            self.note_in_journals(event.action, locations);
        }
        let refusal = match result {
            // `EXDEV` is not reported as a refusal, because programs expect it and fall back to
            // copying.
            Err(cause) if cause.is_refusal() && !cause.is(OsError::CrossDevice) => Some(cause),
            Ok(_) if event.is_change() && !self.sinks.is_empty() => None,
            _ => return,
        };
        let spelled = event.spellings[0].or(operands.first().map(Operand::spelling));
        let (path, second) =
            (path::as_path(spelled.unwrap_or_default()), event.spellings[1].map(path::as_path));
        let locations = &locations[..locations.len().min(operands.len().max(1))];
        let origins = || locations.iter().flatten().map(|location| self.origin_of(location));
        let error = refusal.map(|cause| {
            Error::new(event.operation, path, cause.to_refusal()).with_destination(second)
        });
        let mut state = self.state();
        let key = state.refused.hasher().hash_one((event.operation, path, second, locations));
        if let Some(error) = &error {
            if state.refused.len() == MAX_RECORDED && !state.refused.contains(&key) {
                return state.refusals.omit();
            } else if !state.refused.insert(key) {
                return;
            }
            trace_refusal(error);
            state.refusals.push(self.refusal(event, error, locations));
        } else {
            // Record only changes in the sandbox or in a path that the library's user has granted.
            // Other changes, such as those in the temporary directory and to devices, are left out
            // of the audit log.
            if !origins()
                .any(|origin| matches!(origin, Some(GrantOrigin::Sandbox | GrantOrigin::Caller)))
            {
                return;
            }
            // Repeated writes to a path are recorded once. Any other kind of change clears
            // `changed`, because the path may now name a different file.
            if event.operation != Operation::Write || state.changed.len() == MAX_REMEMBERED {
                state.changed.clear();
            }
            if !state.changed.insert(key) {
                return;
            }
        }
        drop(state);
        let record =
            Record::new(event.operation, path, error.as_ref()).with_locations(second, locations);
        if self.sinks.record(&record.by_command(self.command_id)).is_err() {
            self.state().has_failed = true;
        }
    }

    fn origin_of(&self, location: &Path) -> Option<GrantOrigin> {
        self.origins.iter().find(|(top, _)| location.starts_with(top)).map(|(_, origin)| *origin)
    }

    fn refusal(&self, event: &Event<'_>, error: &Error, locations: &[Option<PathBuf>]) -> Refusal {
        let real = |index: usize| locations.get(index).cloned().flatten();
        let is_outside =
            |location: &&PathBuf| self.origin_of(location) != Some(GrantOrigin::Sandbox);
        let lacks_grant =
            matches!(error.kind(), ErrorKind::PathEscapesSandbox | ErrorKind::ReadOnly);
        let outside = locations.iter().flatten().rfind(is_outside).filter(|_| lacks_grant);
        let missing_grant = outside.map(|location| {
            use Operation::{CreateDir, HardLink, Mknod, RemoveDir, RemoveFile, Rename, Symlink};
            // Suggest granting the parent directory if the path does not exist, since only existing
            // paths can be granted, or if the call changes a directory entry.
            #[allow(
                clippy::disallowed_methods,
                reason = "it is for a hint, and the command can ask too"
            )]
            let needs_parent = matches!(
                event.operation,
                CreateDir | HardLink | Mknod | RemoveDir | RemoveFile | Rename | Symlink
            ) || (event.is_change() && !location.exists());
            let granted = location.parent().filter(|_| needs_parent).unwrap_or(location);
            let is_read = !event.is_change() && error.kind() != ErrorKind::ReadOnly;
            (if is_read { Access::Read } else { Access::Write }, granted.to_owned())
        });
        let destination = real(1).or(error.destination().map(Path::to_owned));
        Refusal::new(
            error,
            real(0).unwrap_or_else(|| error.path().to_owned()),
            destination,
            missing_grant,
        )
    }
}
