//! A running command, and its exit status and output.

use std::fmt;
use std::io::{self, PipeReader, PipeWriter};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::plan::End;
use super::refusal::Refusals;
use super::stdio::Pipes;
use super::{Enforcement, Refusal, os};
use crate::audit::CommandRecord;
use crate::{Access, Error, Operation, Result, Sandbox};

/// A running command, from [`Command::spawn`](super::Command::spawn).
///
/// Unlike a [`std::process::Child`], dropping a `Child` kills the command's whole process tree and
/// waits until it is gone. On Linux, dropping the copy in a fork of this process does neither.
///
/// In a [`Session`](super::Session), a command has ended once its main process has exited. From then
/// on, no method waits for or kills the processes that it has left in the background.
///
/// ```
/// # if cfg!(not(target_os = "linux")) { return Ok(()); }
/// use std::io::{BufRead, BufReader};
/// use beneath::exec::Stdio;
///
/// let work = beneath::Sandbox::temp()?;
/// let mut child = work.shell("echo ready; sleep 60").stdout(Stdio::piped()).spawn()?;
/// let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
/// assert_eq!(lines.next().unwrap()?, "ready");
/// child.kill()?;
/// assert_eq!(child.wait()?.signal(), Some(9));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Child {
    /// The command's standard input, if it is piped.
    pub stdin: Option<PipeWriter>,
    /// The command's standard output, if it is piped.
    pub stdout: Option<PipeReader>,
    /// The command's standard error, if it is piped.
    pub stderr: Option<PipeReader>,
    running: RunningCommand,
    output_limit: usize,
}

/// The state of a running command. It is a separate type so that [`Child`] needs no `Drop`, which
/// would keep callers from moving its public fields out.
#[derive(Debug)]
pub(super) struct RunningCommand {
    process: Supervised,
    enforcement: Enforcement,
    /// The refusals known at launch: the directories that the scan had to restrict entirely.
    refusals: Refusals,
    program: PathBuf,
    id: u64,
    status: Option<ExitStatus>,
    owner: u32,
    /// This field is declared last so that it is dropped last: a temporary sandbox must outlive the
    /// processes that work in it.
    sandbox: Sandbox,
}

/// A command's processes. If the command runs in a session, dropping this value hands any processes
/// that are still running over to the session.
#[derive(Debug)]
struct Supervised {
    /// `None` only during the drop.
    process: Option<os::Process>,
    session: Option<Arc<os::SessionState>>,
}

impl std::ops::Deref for Supervised {
    type Target = os::Process;

    fn deref(&self) -> &os::Process {
        self.process.as_ref().expect("only `drop` takes the process")
    }
}

impl std::ops::DerefMut for Supervised {
    fn deref_mut(&mut self) -> &mut os::Process {
        self.process.as_mut().expect("only `drop` takes the process")
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        if let Some((session, process)) = self.session.take().zip(self.process.take()) {
            session.adopt(process);
        }
    }
}

impl RunningCommand {
    pub(super) fn new(
        process: os::Process,
        enforcement: Enforcement,
        refusals: Refusals,
        program: PathBuf,
        id: u64,
        sandbox: Sandbox,
    ) -> Self {
        Self {
            process: Supervised { process: Some(process), session: None },
            enforcement,
            refusals,
            program,
            id,
            status: None,
            owner: std::process::id(),
            sandbox,
        }
    }

    pub(super) fn in_session(mut self, session: Option<Arc<os::SessionState>>) -> Self {
        self.process.session = session;
        self
    }

    fn wait(&mut self) -> Result<ExitStatus> {
        let end = self.process.wait().map_err(|error| self.error(error))?;
        self.finish(end)
    }

    /// Returns the exit status. The first call also writes the audit record of the exit.
    fn finish(&mut self, end: End) -> Result<ExitStatus> {
        if let Some(status) = &self.status {
            return Ok(status.clone());
        }
        let brokered = self.process.take_refusals().map_err(|error| self.error(error))?;
        let refusals = std::mem::take(&mut self.refusals).followed_by(brokered).into();
        let status = self
            .status
            .insert(ExitStatus { end, enforcement: self.enforcement.clone(), refusals })
            .clone();
        let (exit_code, signal, timed_out) = (status.code(), status.signal(), status.timed_out());
        let record = CommandRecord {
            id: Some(self.id),
            exit_code,
            signal,
            timed_out,
            ..CommandRecord::default()
        };
        self.sandbox
            .record_command(Operation::CommandExit, &self.program, record, None)
            .map(|()| status)
    }

    fn error(&self, error: io::Error) -> Error {
        Error::new(Operation::Command, &self.program, error)
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        if self.status.is_none() && self.owner == std::process::id() {
            self.process.signal_sender().send(Signal::Kill);
            let _ = self.wait();
        }
    }
}

impl Child {
    pub(super) fn new(
        running: RunningCommand,
        Pipes { stdin, stdout, stderr }: Pipes,
        output_limit: usize,
    ) -> Self {
        Self { stdin, stdout, stderr, running, output_limit }
    }

    /// Which guarantees hold for this command.
    pub fn enforcement(&self) -> &Enforcement {
        &self.running.enforcement
    }

    /// Returns a handle with which another thread can signal or kill the command while this thread
    /// waits.
    pub fn signaller(&self) -> Signaller {
        Signaller(self.running.process.signal_sender())
    }

    /// Kills the whole process tree, and waits until it is gone. It is not an error if the command
    /// has already ended.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait).
    pub fn kill(&mut self) -> Result<()> {
        self.signaller().send(Signal::Kill);
        self.wait().map(drop)
    }

    /// Closes a piped standard input, then waits until the whole tree is gone.
    ///
    /// # Errors
    ///
    /// [`Other`](crate::ErrorKind::Other) if the process that supervises the command was killed
    /// from outside, or if this is a fork of the process that started the command. A command that
    /// fails, is killed or times out is not an error.
    ///
    /// [`AuditFailed`](crate::ErrorKind::AuditFailed) if the command's exit could not be recorded.
    /// A second call then returns the status.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        self.running.wait()
    }

    /// Returns the exit status if the whole process tree is gone, and otherwise `None`. Never
    /// blocks.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait).
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        let end = self.running.process.try_wait().map_err(|error| self.running.error(error))?;
        self.stdin.take_if(|_| end.is_some());
        end.map(|end| self.running.finish(end)).transpose()
    }

    /// Like [`wait`](Self::wait), and captures the piped streams that were not taken, each up to
    /// [`max_output`](super::Command::max_output).
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait), or the system's error if a pipe cannot be read.
    pub fn wait_with_output(mut self) -> Result<Output> {
        self.stdin = None;
        let pipes = [self.stdout.take(), self.stderr.take()];
        let [(stdout, stdout_truncated), (stderr, stderr_truncated)] = self
            .running
            .process
            .capture(pipes, self.output_limit)
            .map_err(|error| self.running.error(error))?;
        Ok(Output { status: self.wait()?, stdout, stderr, stdout_truncated, stderr_truncated })
    }
}

/// The descriptor becomes readable when the command has ended, so it can be passed to `poll`.
#[cfg(unix)]
impl std::os::fd::AsFd for Child {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.running.process.ended()
    }
}

/// What a [`Signaller`] can send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGHUP`.
    Hangup,
    /// `SIGINT`, as from Ctrl-C.
    Interrupt,
    /// `SIGQUIT`.
    Quit,
    /// `SIGTERM`.
    Terminate,
    /// `SIGUSR1`.
    User1,
    /// `SIGUSR2`.
    User2,
    /// `SIGSTOP`. The timeout keeps counting while the command is stopped.
    Stop,
    /// `SIGCONT`.
    Continue,
    /// `SIGWINCH`.
    WindowChange,
    /// `SIGKILL`, to the whole tree.
    Kill,
}

#[cfg(unix)]
impl Signal {
    pub(super) fn number(self) -> i32 {
        match self {
            Self::Hangup => libc::SIGHUP,
            Self::Interrupt => libc::SIGINT,
            Self::Quit => libc::SIGQUIT,
            Self::Terminate => libc::SIGTERM,
            Self::User1 => libc::SIGUSR1,
            Self::User2 => libc::SIGUSR2,
            Self::Stop => libc::SIGSTOP,
            Self::Continue => libc::SIGCONT,
            Self::WindowChange => libc::SIGWINCH,
            Self::Kill => libc::SIGKILL,
        }
    }
}

/// Signals a command from any thread. See [`Child::signaller`].
#[derive(Clone, Debug)]
pub struct Signaller(os::SignalSender);

impl Signaller {
    /// Sends `signal` to the process group of the command's main process, as a terminal would.
    ///
    /// This method does not block. It does nothing once the command has ended, so it never signals
    /// a process that has reused the id.
    pub fn send(&self, signal: Signal) {
        self.0.send(signal);
    }
}

/// How a command ended, and what was enforced while it ran.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExitStatus {
    end: End,
    enforcement: Enforcement,
    refusals: Arc<Refusals>,
}

impl ExitStatus {
    /// Whether the command exited with code 0.
    pub fn success(&self) -> bool {
        self.end == End::Exited(0)
    }

    /// The exit code, or `None` if a signal or the timeout ended the command.
    pub fn code(&self) -> Option<i32> {
        match self.end {
            End::Exited(code) => Some(code),
            _ => None,
        }
    }

    /// The number of the signal that ended the command, or `None` if the command exited or timed
    /// out.
    pub fn signal(&self) -> Option<i32> {
        match self.end {
            End::Signalled(signal) => Some(signal),
            _ => None,
        }
    }

    /// Whether the command was killed because its timeout expired.
    pub fn timed_out(&self) -> bool {
        self.end == End::TimedOut
    }

    /// The first 100 distinct system calls that the broker refused, in order. Without the broker,
    /// this lists the directories that the scan at launch had to restrict entirely.
    ///
    /// In the `namespaces` tier, paths that were not granted do not exist for the command, so using
    /// one is not listed as a refusal.
    pub fn refusals(&self) -> &[Refusal] {
        &self.refusals.listed
    }

    /// In the `namespaces` tier, the last 100 paths outside the sandbox and its grants that the
    /// command did not find, oldest first. If such a path exists on the host, the command lacked a
    /// grant for it. A path is listed only if the broker intercepted the system call. The broker
    /// intercepts changes, and also reads if the sandbox has a `deny` or `mask` rule.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the CLI uses it"))]
    pub(crate) fn missing_paths(&self) -> impl DoubleEndedIterator<Item = (Access, &Path)> {
        self.refusals.missing.iter().map(|(access, path)| (*access, &**path))
    }

    /// The number of refusals that were left out of [`refusals`](Self::refusals) because the list
    /// was full.
    pub fn refusals_omitted(&self) -> u64 {
        self.refusals.omitted
    }

    /// Which guarantees held.
    pub fn enforcement(&self) -> &Enforcement {
        &self.enforcement
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.end {
            End::Exited(code) => write!(f, "exit code {code}"),
            End::Signalled(signal) => write!(f, "killed by signal {signal}"),
            End::TimedOut => f.write_str("timed out"),
        }
    }
}

/// The status and the captured output of a command.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How the command ended.
    pub status: ExitStatus,
    /// The command's standard output, up to the capture limit.
    pub stdout: Vec<u8>,
    /// The command's standard error, up to the capture limit.
    pub stderr: Vec<u8>,
    /// Whether the command wrote more to standard output than was kept.
    pub stdout_truncated: bool,
    /// Whether the command wrote more to standard error than was kept.
    pub stderr_truncated: bool,
}
