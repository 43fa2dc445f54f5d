//! The crate's one error type.

mod kind;
mod os;
mod quota;

use std::borrow::Cow;
use std::fmt::{self, Write as _};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::kind::ErrorKind;
pub use self::os::raw_os_error;
pub(crate) use self::os::{OsError, with_context};
pub use self::quota::Quota;
use crate::Operation;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
///
/// The message names the operation and the caller's own path, with control characters escaped. It
/// never says where a link points. The operating system's error, if there is one, is the source.
///
/// ```
/// use beneath::{ErrorKind, Sandbox};
///
/// let error = Sandbox::temp()?.read("../x").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::PathEscapesSandbox);
/// assert_eq!(error.to_string(), r#"read "../x": the path leads outside the sandbox"#);
/// assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::PermissionDenied);
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    operation: Operation,
    path: PathBuf,
    destination: Option<PathBuf>,
    cause: Cause,
    /// Why this failure could not be recorded.
    audit_failure: Option<io::Error>,
}

impl Error {
    pub(crate) fn new(operation: Operation, path: &Path, cause: impl Into<Cause>) -> Self {
        let path = bounded(path);
        let cause = cause.into();
        Self(Box::new(Details { operation, path, destination: None, cause, audit_failure: None }))
    }

    pub(crate) fn with_destination(mut self, destination: Option<&Path>) -> Self {
        self.0.destination = destination.map(bounded);
        self
    }

    pub(crate) fn with_audit_failure(mut self, failure: io::Error) -> Self {
        self.0.audit_failure = Some(failure);
        self
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.cause.kind()
    }

    /// What was being done.
    pub fn operation(&self) -> Operation {
        self.0.operation
    }

    /// The path as the caller spelled it; of two, the first.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The second path of a rename, copy or hard link, or a symlink's target.
    pub fn destination(&self) -> Option<&Path> {
        self.0.destination.as_deref()
    }

    /// Whether the sandbox said no, rather than the system. Some kinds can come from either.
    pub fn is_refusal(&self) -> bool {
        self.0.cause.is_refusal()
    }

    /// For [`ErrorKind::PolicyDenied`], the pattern or the name of the rule that refused.
    pub fn rule(&self) -> Option<&str> {
        match &self.0.cause {
            Cause::Rule { name, .. } => Some(name),
            _ => None,
        }
    }

    /// For [`ErrorKind::QuotaExceeded`], the quota that refused, unless it was the system's.
    pub fn quota(&self) -> Option<Quota> {
        match &self.0.cause {
            Cause::Quota { quota, .. } => Some(*quota),
            _ => None,
        }
    }

    /// The errno, if the operating system or the in-memory filesystem gave one. After `?` has
    /// turned this error into an [`io::Error`], the function [`raw_os_error`] still finds it.
    pub fn raw_os_error(&self) -> Option<i32> {
        raw_os_error(self)
    }

    /// The message without the operation and the path.
    pub fn reason(&self) -> impl fmt::Display {
        self.0.reason()
    }

    pub(crate) fn cause(&self) -> &Cause {
        &self.0.cause
    }

    /// As an open file reports it: the operating system's error stays as it came.
    pub(crate) fn into_file_error(self) -> io::Error {
        match *self.0 {
            Details { cause: Cause::Os(error), audit_failure: None, .. } => error,
            details => Self(Box::new(details)).into(),
        }
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, second) = match (self.operation, &self.destination) {
            // In the order of the arguments, as for a hard link.
            (Operation::Symlink, Some(target)) => (target, Some(&self.path)),
            (_, destination) => (&self.path, destination.as_ref()),
        };
        match self.operation {
            Operation::LoadPolicy if self.path.as_os_str().is_empty() => f.write_str("policy")?,
            Operation::LoadPolicy => write!(f, "policy {}", Quoted(&self.path))?,
            operation => write!(f, "{operation} {}", Quoted(first))?,
        }
        if let Some(second) = second {
            write!(f, " to {}", Quoted(second))?;
        }
        write!(f, ": {}", self.reason())
    }
}

impl Details {
    fn reason(&self) -> impl fmt::Display {
        fmt::from_fn(|f| {
            let mut why = self.cause.to_string();
            if let Some(failure) = &self.audit_failure {
                write!(why, "; the audit sink failed to record this: {failure}")?;
            }
            why.chars().try_for_each(|c| match c {
                '"' | '\'' | '\\' => f.write_char(c),
                _ => write!(f, "{}", c.escape_debug()),
            })
        })
    }
}

impl std::error::Error for Details {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.cause {
            Cause::Os(error) | Cause::Audit(error) => Some(error),
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    /// Keeps the [`Error`] inside, where [`io::Error::downcast`] finds it. An [`io::Error`] holds
    /// either a message or an errno, so ask [`raw_os_error`] for the errno.
    fn from(error: Error) -> Self {
        let kind = match error.cause() {
            Cause::Os(source) => source.kind(),
            cause => cause.kind().to_io(),
        };
        Self::new(kind, error)
    }
}

/// A path in quotes, escaped, and cut to a length that suits one message.
struct Quoted<'a>(&'a Path);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 512;
        let more = if self.0.as_os_str().len() > SHOWN { "..." } else { "" };
        write!(f, "{:?}{more}", truncate(self.0, SHOWN))
    }
}

/// The most bytes of a path that an error or an audit record keeps.
pub(crate) const MAX_RECORDED_PATH: usize = 8192;

/// `path`, cut if it is far past the limit, so that errors and logs stay small.
pub(crate) fn bounded(path: &Path) -> PathBuf {
    truncate(path, MAX_RECORDED_PATH)
}

fn truncate(path: &Path, len: usize) -> PathBuf {
    let Some(kept) = path.as_os_str().as_encoded_bytes().get(..len) else { return path.into() };
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(kept).into();
    #[cfg(not(unix))]
    return String::from_utf8_lossy(kept).into_owned().into();
}

/// A failure before it is tied to an operation and a path.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Os(#[from] io::Error),
    #[error("{why} the rule {name:?}")]
    Rule { why: &'static str, name: Arc<str> },
    #[error("it would pass the quota {quota} = {limit}")]
    Quota { quota: Quota, limit: u64 },
    #[error("it was done, but the audit sink failed: {0}")]
    Audit(io::Error),
    /// The entry is a link, or has changed since it was checked. The resolver acts on this, and
    /// passes it on only when it has no path to go back to, or the entry keeps changing.
    #[error("it was replaced while it was in use")]
    ResolveAgain,
    /// In a command's view, the path has led into `/proc`. The broker resolves this rest of it.
    #[error("the path leads into /proc")]
    #[cfg_attr(not(all(feature = "exec", target_os = "linux")), allow(dead_code))]
    InProcfs(Vec<u8>),
    /// The launch may be tried again without a broker. It holds the cause and the remedy.
    #[cfg(feature = "exec")]
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has the broker"))]
    #[error("{}; {}", .0.0, .0.1)]
    NoBroker(Box<(String, &'static str)>),
    /// The launch may be tried again after a new scan.
    #[cfg(feature = "exec")]
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux detects it"))]
    #[error("what the rules cover kept being moved or removed during the launch; try again")]
    TreeChanged,
    /// A guard allows this file only contents that it has checked.
    #[error("it can only be replaced whole, since its contents must be checked")]
    #[cfg_attr(not(any(feature = "exec", feature = "tools")), expect(dead_code))]
    UncheckedWrite,
    #[error("{1}")]
    Plain(ErrorKind, Cow<'static, str>),
}

impl Cause {
    pub(crate) const ESCAPE: Self = Self::Plain(
        ErrorKind::PathEscapesSandbox,
        Cow::Borrowed("the path leads outside the sandbox"),
    );

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self::Plain(kind, message.into())
    }

    pub(crate) fn rule(why: &'static str, name: &Arc<str>) -> Self {
        Self::Rule { why, name: name.clone() }
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Os(error) => ErrorKind::of(error),
            Self::Rule { .. } | Self::UncheckedWrite => ErrorKind::PolicyDenied,
            Self::Quota { .. } => ErrorKind::QuotaExceeded,
            Self::Audit(_) => ErrorKind::AuditFailed,
            Self::ResolveAgain => ErrorKind::ResourceBusy,
            Self::InProcfs(_) => ErrorKind::Other,
            #[cfg(feature = "exec")]
            Self::NoBroker(_) | Self::TreeChanged => ErrorKind::Other,
            Self::Plain(kind, _) => *kind,
        }
    }

    pub(crate) fn is(&self, errno: OsError) -> bool {
        matches!(self, Self::Os(error) if errno.is(error))
    }

    /// Whether the sandbox said no, as opposed to the filesystem.
    pub(crate) fn is_refusal(&self) -> bool {
        match self {
            Self::Os(_) => self.is(OsError::CrossDevice),
            Self::Audit(_) | Self::ResolveAgain | Self::InProcfs(_) => false,
            #[cfg(feature = "exec")]
            Self::NoBroker(_) | Self::TreeChanged => false,
            Self::Rule { .. } | Self::Quota { .. } | Self::UncheckedWrite => true,
            Self::Plain(kind, _) => *kind != ErrorKind::InvalidData,
        }
    }
}

#[cfg(all(feature = "exec", target_os = "linux"))]
impl Cause {
    /// A copy, of one that [`Self::is_refusal`].
    pub(crate) fn to_refusal(&self) -> Self {
        match self {
            Self::Rule { why, name } => Self::rule(why, name),
            other => Self::new(other.kind(), other.to_string()),
        }
    }
}

#[cfg(all(feature = "exec", target_os = "linux"))]
impl From<rustix::io::Errno> for Cause {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Os(errno.into())
    }
}

impl From<OsError> for Cause {
    fn from(errno: OsError) -> Self {
        Self::Os(errno.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_huge_path_is_cut() {
        let length = |n: usize| bounded(Path::new(&"a".repeat(n))).as_os_str().len();
        assert_eq!([length(5000), length(8192), length(1 << 20)], [5000, 8192, 8192]);
    }
}
