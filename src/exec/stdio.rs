//! Where a command's standard streams lead.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
#[cfg(unix)]
use std::os::fd::{AsFd, OwnedFd as Handle};
#[cfg(windows)]
use std::os::windows::io::OwnedHandle as Handle;
use std::sync::Arc;

/// What to connect to a standard stream, like [`std::process::Stdio`].
///
/// A file, pipe or descriptor converts into a `Stdio`. Passing one to a command is a grant: the
/// command can use it even if it is outside the sandbox. The [`Command`](super::Command) keeps it
/// open until the `Command` is dropped.
///
/// A command can change the mode of a file that it is given for writing, and the settings of a
/// terminal. To avoid both, pass a pipe or a pseudo-terminal that only the command uses.
#[derive(Clone, Debug)]
pub struct Stdio(StdioKind);

#[derive(Clone, Debug)]
enum StdioKind {
    Null,
    Inherit,
    Piped,
    Given(Arc<Given>),
}

#[derive(Debug)]
#[cfg_attr(not(unix), allow(dead_code, reason = "no command runs there"))]
struct Given {
    handle: Handle,
    /// The sandbox file that `handle` came from. It is kept open because, if the file is unlinked,
    /// the `max_usage` quota counts its space only until the `File` is dropped.
    _source: Option<crate::File>,
}

impl Stdio {
    /// The null device: reads return end-of-file, and writes are discarded.
    pub fn null() -> Self {
        Self(StdioKind::Null)
    }

    /// The same stream as this process has.
    pub fn inherit() -> Self {
        Self(StdioKind::Inherit)
    }

    /// A new pipe, whose other end is in the [`Child`](super::Child).
    pub fn piped() -> Self {
        Self(StdioKind::Piped)
    }
}

/// Converts a sandbox file into a command's stream.
///
/// If the file is open only for reading, the command can only read it, and a masked file reads as
/// empty. If the file is open for writing, the conversion fails wherever
/// [`File::into_std`](crate::File::into_std) would.
impl TryFrom<crate::File> for Stdio {
    type Error = io::Error;

    fn try_from(file: crate::File) -> io::Result<Self> {
        let Some(handle) = file.0.export_stream()? else { return Ok(Self::null()) };
        Ok(Self(StdioKind::Given(Arc::new(Given { handle: handle.into(), _source: Some(file) }))))
    }
}

macro_rules! from_handle {
    ($($type:ty),*) => {$(
        impl From<$type> for Stdio {
            fn from(handle: $type) -> Self {
                Self(StdioKind::Given(Arc::new(Given { handle: handle.into(), _source: None })))
            }
        }
    )*};
}
from_handle!(Handle, File, PipeReader, PipeWriter);

/// The command's ends of its streams.
#[derive(Debug)]
pub(super) struct Streams {
    /// Standard input, output and error. All are numbered 3 or higher, so moving one to 0, 1 or 2
    /// cannot overwrite another.
    pub(super) standard: [Handle; 3],
    pub(super) terminal: Option<Handle>,
}

/// The host's ends of the streams that are piped.
#[derive(Debug, Default)]
pub(super) struct Pipes {
    pub(super) stdin: Option<PipeWriter>,
    pub(super) stdout: Option<PipeReader>,
    pub(super) stderr: Option<PipeReader>,
}

#[cfg(unix)]
impl Streams {
    pub(super) fn open(
        [stdin, stdout, stderr]: [&Stdio; 3],
        terminal: Option<&Stdio>,
    ) -> io::Result<(Self, Pipes)> {
        let mut pipes = Pipes::default();
        let standard = [
            stdin.open(io::stdin(), |(reader, writer)| {
                pipes.stdin = Some(writer);
                reader.into()
            })?,
            stdout.open(io::stdout(), |(reader, writer)| {
                pipes.stdout = Some(reader);
                writer.into()
            })?,
            stderr.open(io::stderr(), |(reader, writer)| {
                pipes.stderr = Some(reader);
                writer.into()
            })?,
        ];
        let terminal = match terminal {
            Some(Stdio(StdioKind::Given(given))) => Some(given.handle.try_clone()?),
            _ => None,
        };
        Ok((Self { standard, terminal }, pipes))
    }
}

#[cfg(not(unix))]
impl Streams {
    pub(super) fn open(_: [&Stdio; 3], _: Option<&Stdio>) -> io::Result<(Self, Pipes)> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(unix)]
impl Stdio {
    #[allow(clippy::disallowed_methods, reason = "the null device is a host path")]
    fn open(
        &self,
        inherited: impl AsFd,
        split: impl FnOnce((PipeReader, PipeWriter)) -> Handle,
    ) -> io::Result<Handle> {
        use std::os::fd::AsRawFd;

        use rustix::fs::{Mode, OFlags, open};

        let handle = match &self.0 {
            StdioKind::Null => open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?,
            StdioKind::Inherit => return inherited.as_fd().try_clone_to_owned(),
            StdioKind::Piped => split(io::pipe()?),
            StdioKind::Given(given) => return given.handle.try_clone(),
        };
        if handle.as_raw_fd() < 3 { handle.try_clone() } else { Ok(handle) }
    }
}
