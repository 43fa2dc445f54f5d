//! The system calls and connections of a command that were refused.

use std::collections::VecDeque;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::{Access, Error, ErrorKind, Operation};

/// The maximum number of refusals, and of missing paths, that an exit status lists.
const MAX_LISTED: usize = 100;

/// A system call of a command that the broker refused, or a connection that the proxy refused. See
/// [`ExitStatus::refusals`](super::ExitStatus::refusals).
///
/// Its `Display` form is one line, with the paths quoted and escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    operation: Operation,
    path: PathBuf,
    destination: Option<PathBuf>,
    kind: ErrorKind,
    rule: Option<String>,
    reason: String,
    missing_grant: Option<(Access, PathBuf)>,
    missing_host: Option<String>,
}

impl Refusal {
    pub(super) fn new(
        error: &Error,
        path: PathBuf,
        destination: Option<PathBuf>,
        missing_grant: Option<(Access, PathBuf)>,
    ) -> Self {
        let reason = match missing_grant {
            Some(_) => "it is not granted".into(),
            None => error.reason().to_string(),
        };
        let (operation, kind, rule) =
            (error.operation(), error.kind(), error.rule().map(str::to_owned));
        Self { operation, path, destination, kind, rule, reason, missing_grant, missing_host: None }
    }

    pub(super) fn of_connection(error: &Error, missing_host: Option<String>) -> Self {
        Self { missing_host, ..Self::new(error, error.path().to_owned(), None, None) }
    }

    /// The library operation that is closest to the system call. An `open` is `Read` or `Write`.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The resolved path of the call, or the path as the command spelled it if the call was refused
    /// during path resolution. For a network connection, this is `HOST:PORT`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The second path of a rename or hard link, or a symlink's target.
    pub fn destination(&self) -> Option<&Path> {
        self.destination.as_deref()
    }

    /// The kind of error that the file API would return. A path that was not granted is reported as
    /// `PathEscapesSandbox`.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The pattern or the name of the rule that refused the call.
    pub fn rule(&self) -> Option<&str> {
        self.rule.as_deref()
    }

    /// For a path outside the sandbox, the grant that would allow the call: `Read` for
    /// [`allow_read`](super::Command::allow_read), or `Write` for
    /// [`allow_write`](super::Command::allow_write). The command chose the path, so review it
    /// before granting it.
    pub fn missing_grant(&self) -> Option<(Access, &Path)> {
        self.missing_grant.as_ref().map(|(access, path)| (*access, &**path))
    }

    /// For a network connection, the argument to `Command::allow_host` that would allow it. The
    /// command chose the host, so review it before allowing it.
    pub fn missing_host(&self) -> Option<&str> {
        self.missing_host.as_deref()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.operation, self.path)?;
        self.destination.iter().try_for_each(|destination| write!(f, " to {destination:?}"))?;
        write!(f, ": {}", self.reason)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Refusals {
    pub(super) listed: Vec<Refusal>,
    pub(super) omitted: u64,
    /// The most recent paths outside the sandbox that the command looked up and did not find,
    /// oldest first.
    pub(super) missing: VecDeque<(Access, PathBuf)>,
}

impl Refusals {
    pub(super) fn push(&mut self, refusal: Refusal) {
        if self.listed.contains(&refusal) {
        } else if self.listed.len() < MAX_LISTED {
            self.listed.push(refusal);
        } else {
            self.omit();
        }
    }

    pub(super) fn followed_by(mut self, later: Self) -> Self {
        self.omitted += later.omitted;
        self.missing.extend(later.missing);
        later.listed.into_iter().for_each(|refusal| self.push(refusal));
        self
    }

    pub(super) fn note_missing(&mut self, access: Access, path: PathBuf) {
        if self.missing.len() == MAX_LISTED {
            self.missing.pop_front();
        }
        self.missing.push_back((access, path));
    }

    pub(super) fn omit(&mut self) {
        self.omitted += 1;
    }
}
