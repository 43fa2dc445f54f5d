//! `GrantRequest`: access that a command was refused, and that the user may grant to later
//! commands.

use std::fmt;
use std::path::{Path, PathBuf};

use super::Command;
use crate::audit::Record;
use crate::error::Cause;
use crate::{Error, ErrorKind, Operation, Result, Sandbox};

/// A grant that the user can be asked to approve. Requires the `network` feature.
///
/// Build one from the path or the host that a command lacked, as reported by
/// [`Refusal::missing_grant`](super::Refusal::missing_grant) or
/// [`Refusal::missing_host`](super::Refusal::missing_host).
///
/// The command chose the path or the host, so only a person or a policy of your own should approve it.
/// No grant overrides a rule of the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum GrantRequest {
    /// For [`Command::allow_read`].
    Read(PathBuf),
    /// For [`Command::allow_write`].
    Write(PathBuf),
    /// For [`Command::allow_host`].
    Host(String),
}

impl GrantRequest {
    /// Adds the grant to `command`, which may be a session's [defaults](super::Session::defaults).
    pub fn add_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        match self {
            Self::Read(path) => command.allow_read(path),
            Self::Write(path) => command.allow_write(path),
            Self::Host(host) => command.allow_host(host),
        }
    }

    /// Tells the audit sinks of `sandbox` that the user approved the grant.
    ///
    /// # Errors
    /// [`AuditFailed`](ErrorKind::AuditFailed) if a sink fails. Do not add the grant then.
    pub fn record_approved(&self, sandbox: &Sandbox) -> Result<()> {
        self.record(sandbox, None)
    }

    /// Tells the audit sinks of `sandbox` that the user declined the grant.
    ///
    /// # Errors
    /// [`AuditFailed`](ErrorKind::AuditFailed) if a sink fails.
    pub fn record_declined(&self, sandbox: &Sandbox) -> Result<()> {
        self.record(sandbox, Some(Cause::new(ErrorKind::PermissionDenied, "the user declined")))
    }

    fn record(&self, sandbox: &Sandbox, refusal: Option<Cause>) -> Result<()> {
        let (operation, subject) = match self {
            Self::Read(path) => (Operation::AllowRead, &**path),
            Self::Write(path) => (Operation::AllowWrite, &**path),
            Self::Host(host) => (Operation::AllowHost, Path::new(host)),
        };
        let error = |cause| Error::new(operation, subject, cause);
        let record = Record::new(operation, subject, refusal.map(error).as_ref());
        sandbox.vfs().sinks().record(&record).map_err(error)
    }
}

impl fmt::Display for GrantRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read(path) => write!(f, "read {path:?}"),
            Self::Write(path) => write!(f, "read and change {path:?}"),
            Self::Host(host) => write!(f, "connect to {host:?}"),
        }
    }
}
