//! A log of what a sandbox refused, changed and ran.
//!
//! [`Sandbox::audit`](crate::Sandbox::audit) attaches a [`Sink`]. It gets a [`Record`] of each
//! refusal, each attempt to change the tree and each command. Reads that succeed are not recorded,
//! and writes through an open [`File`](crate::File) are covered by the record of its opening. No
//! record holds a file's contents or the value of an environment variable.
//!
//! A command is recorded before it is launched, once it has started or failed to, and when it has ended.
//! Where the broker runs, so are its refusals and its changes to the sandbox and to write grants.
//!
//! Any other record is made after its operation. If a sink fails, a change that went through returns
//! [`AuditFailed`](crate::ErrorKind::AuditFailed), and any other error says so in its message.
//!
//! ```
//! use beneath::Sandbox;
//! use beneath::audit::JsonLines;
//!
//! let owner = Sandbox::temp()?;
//! let agent = owner.audit(JsonLines::open(owner.root().join("audit.jsonl"))?)?;
//!
//! assert!(agent.write("audit.jsonl", "").is_err());
//! assert!(owner.read_to_string("audit.jsonl")?.contains(r#""outcome":"refused""#));
//! # Ok::<(), beneath::Error>(())
//! ```

mod json_lines;
mod sinks;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

pub use self::json_lines::JsonLines;
pub(crate) use self::sinks::{Sinks, trace_refusal};
use crate::error::bounded;
use crate::{Error, ErrorKind, Operation};

/// Where records go. It is called on the thread of the operation, perhaps on several at once.
///
/// No lock is held meanwhile, so it may use the sandbox. Its own changes are then recorded too, unless
/// it makes them through a handle that has no sink.
pub trait Sink: Send + Sync + 'static {
    /// Stores one record.
    ///
    /// # Errors
    /// Whatever kept it from being stored. The operation then reports that.
    fn record(&self, record: &Record) -> io::Result<()>;

    /// The host files that records are stored in, which the sandbox then may not change. It is
    /// asked once, when the sink is attached, and they must exist by then.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

impl<S: Sink + ?Sized> Sink for Arc<S> {
    fn record(&self, record: &Record) -> io::Result<()> {
        S::record(self, record)
    }

    fn files(&self) -> Vec<PathBuf> {
        S::files(self)
    }
}

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The change was made, or the command started.
    Done,
    /// The sandbox said no.
    Refused,
    /// The system said no. A part of the change may have been made.
    Failed,
}

/// One event.
#[derive(Clone, Debug)]
pub struct Record {
    time: SystemTime,
    operation: Operation,
    outcome: Outcome,
    path: PathBuf,
    location: Option<PathBuf>,
    destination: Option<PathBuf>,
    destination_location: Option<PathBuf>,
    error: Option<ErrorKind>,
    rule: Option<String>,
    command: CommandRecord,
}

/// What is recorded of a command, besides its program.
#[derive(Clone, Debug, Default)]
pub(crate) struct CommandRecord {
    pub(crate) args: Vec<OsString>,
    pub(crate) tier: Option<&'static str>,
    pub(crate) enforced: Vec<&'static str>,
    pub(crate) not_enforced: Vec<&'static str>,
    pub(crate) id: Option<u64>,
    pub(crate) exit_code: Option<i32>,
    pub(crate) signal: Option<i32>,
    pub(crate) timed_out: bool,
}

impl Record {
    pub(crate) fn new(operation: Operation, path: &Path, error: Option<&Error>) -> Self {
        let outcome = match error {
            None => Outcome::Done,
            Some(error) if error.is_refusal() => Outcome::Refused,
            Some(_) => Outcome::Failed,
        };
        Self {
            time: SystemTime::now(),
            operation,
            outcome,
            path: bounded(path),
            location: None,
            destination: None,
            destination_location: None,
            error: error.map(Error::kind),
            rule: error.and_then(Error::rule).map(str::to_owned),
            command: CommandRecord::default(),
        }
    }

    /// Adds the second path, and where each of the two led.
    pub(crate) fn with_locations(
        self,
        destination: Option<&Path>,
        locations: &[Option<PathBuf>],
    ) -> Self {
        let location = |index: usize| locations.get(index)?.as_deref().map(bounded);
        Self {
            destination: destination.map(bounded),
            location: location(0),
            destination_location: location(1),
            ..self
        }
    }

    #[cfg(feature = "exec")]
    pub(crate) fn with_command(self, command: CommandRecord) -> Self {
        Self { command, ..self }
    }

    /// Marks it as the work of a command.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(crate) fn by_command(self, id: u64) -> Self {
        self.with_command(CommandRecord { id: Some(id), ..CommandRecord::default() })
    }

    /// When it ended; for a command, when it started.
    pub fn time(&self) -> SystemTime {
        self.time
    }

    /// What was asked for.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// How it ended.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The path as the caller spelled it; for a command, the program.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where [`path`](Self::path) really led, if it was followed to its end inside the sandbox.
    pub fn location(&self) -> Option<&Path> {
        self.location.as_deref()
    }

    /// The second path of a rename, copy or hard link as the caller spelled it, or a symlink's target.
    pub fn destination(&self) -> Option<&Path> {
        self.destination.as_deref()
    }

    /// Where [`destination`](Self::destination) really led.
    pub fn destination_location(&self) -> Option<&Path> {
        self.destination_location.as_deref()
    }

    /// The kind of the error, unless it was done.
    pub fn error(&self) -> Option<ErrorKind> {
        self.error
    }

    /// The pattern or the name of the rule that refused it.
    pub fn rule(&self) -> Option<&str> {
        self.rule.as_deref()
    }

    /// The number that a command's `CommandStart` and `CommandExit` records share with those of its
    /// own refusals and changes.
    pub fn command_id(&self) -> Option<u64> {
        self.command.id
    }

    /// Of `CommandExit`, the exit code, unless a signal or the timeout ended the command.
    pub fn exit_code(&self) -> Option<i32> {
        self.command.exit_code
    }

    /// Of `CommandExit`, the signal that ended the command, unless that was the timeout's doing.
    pub fn signal(&self) -> Option<i32> {
        self.command.signal
    }

    /// A command's arguments.
    pub fn args(&self) -> &[OsString] {
        &self.command.args
    }

    /// The name of the tier that confined a command.
    pub fn tier(&self) -> Option<&str> {
        self.command.tier
    }

    /// The names of the guarantees that held for a command.
    pub fn enforced(&self) -> &[&str] {
        &self.command.enforced
    }

    /// The names of the guarantees that did not hold for a command.
    pub fn not_enforced(&self) -> &[&str] {
        &self.command.not_enforced
    }
}
