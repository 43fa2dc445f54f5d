//! Commands that can be awaited.
//!
//! Each has a thread that launches it and waits for it. The blocking pool would not do: enough
//! long commands would leave no thread for files.

use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter};
#[cfg(unix)]
use std::os::fd::OwnedFd as Handle;
#[cfg(windows)]
use std::os::windows::io::OwnedHandle as Handle;
use std::path::{Path, PathBuf};

use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::oneshot;

use super::Sandbox;
use crate::exec::{self, Command, Enforcement, ExitStatus, Output, Signal, Signaller};
use crate::{Error, Operation, Result};

impl Sandbox {
    /// [`beneath::Sandbox::command`](crate::Sandbox::command). Run it with
    /// [`output_async`](Command::output_async), [`status_async`](Command::status_async) or
    /// [`spawn_async`](Command::spawn_async).
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.as_sync().command(program)
    }

    /// [`beneath::Sandbox::shell`](crate::Sandbox::shell), to be run as [`command`](Self::command) is.
    pub fn shell(&self, script: impl AsRef<OsStr>) -> Command {
        self.as_sync().shell(script)
    }
}

impl Command {
    /// [`output`](Self::output), awaited. Dropping the future kills the whole tree.
    ///
    /// # Errors
    /// Those of `output`.
    pub fn output_async(&self) -> impl Future<Output = Result<Output>> + use<> {
        let started = start(self.clone(), Self::spawn_captured, |_| ());
        async { started.await?.0.finish().await }
    }

    /// [`status`](Self::status), awaited. Dropping the future kills the whole tree.
    ///
    /// # Errors
    /// Those of `status`.
    pub fn status_async(&self) -> impl Future<Output = Result<ExitStatus>> + use<> {
        let started = start(self.clone(), Self::spawn, |_| ());
        async { Ok(started.await?.0.finish().await?.status) }
    }

    /// [`spawn`](Self::spawn), awaited. Piped streams need a runtime whose I/O driver is enabled.
    ///
    /// # Errors
    /// Those of `spawn`.
    pub fn spawn_async(&self) -> impl Future<Output = Result<Child>> + use<> {
        let started = start(self.clone(), Self::spawn, |child| {
            (
                child.stdin.take(),
                child.stdout.take(),
                child.stderr.take(),
                child.enforcement().clone(),
            )
        });
        async {
            let (running, (stdin, stdout, stderr, enforcement)) = started.await?;
            let failed = |error| Error::new(Operation::Command, &running.program, error);
            let writer = |pipe: PipeWriter| ChildStdin::from_std(Handle::from(pipe).into());
            let output = |pipe: PipeReader| ChildStdout::from_std(Handle::from(pipe).into());
            let errors = |pipe: PipeReader| ChildStderr::from_std(Handle::from(pipe).into());
            Ok(Child {
                stdin: stdin.map(writer).transpose().map_err(failed)?,
                stdout: stdout.map(output).transpose().map_err(failed)?,
                stderr: stderr.map(errors).transpose().map_err(failed)?,
                running,
                enforcement,
                status: None,
            })
        }
    }
}

/// A running command, from [`Command::spawn_async`]. Dropping it kills the whole tree, without
/// waiting until that is gone.
#[derive(Debug)]
pub struct Child {
    /// The command's standard input, if it is piped.
    pub stdin: Option<ChildStdin>,
    /// The command's standard output, if it is piped.
    pub stdout: Option<ChildStdout>,
    /// The command's standard error, if it is piped.
    pub stderr: Option<ChildStderr>,
    running: KillOnDrop,
    enforcement: Enforcement,
    status: Option<ExitStatus>,
}

impl Child {
    /// Which guarantees hold for this command.
    pub fn enforcement(&self) -> &Enforcement {
        &self.enforcement
    }

    /// A handle by which another task can signal or kill the command while this one waits.
    pub fn signaller(&self) -> Signaller {
        self.running.signaller.clone()
    }

    /// Kills the whole tree, and waits until it is gone.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub async fn kill(&mut self) -> Result<()> {
        self.running.signaller.send(Signal::Kill);
        self.wait().await.map(drop)
    }

    /// Closes a piped standard input, then waits until the whole tree is gone. If the future is
    /// dropped, the command runs on and can be waited for again.
    ///
    /// # Errors
    /// Those of [`exec::Child::wait`].
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        let status = match self.status.take() {
            Some(status) => status,
            None => self.running.finish().await?.status,
        };
        Ok(self.status.insert(status).clone())
    }
}

/// Kills the command when it is dropped.
#[derive(Debug)]
struct KillOnDrop {
    signaller: Signaller,
    program: PathBuf,
    /// `None` once it has given its result.
    ended: Option<oneshot::Receiver<Result<Output>>>,
}

impl KillOnDrop {
    async fn finish(&mut self) -> Result<Output> {
        let result = match &mut self.ended {
            Some(ended) => ended.await.ok(),
            None => None,
        };
        self.ended = None;
        result.unwrap_or_else(|| Err(lost(&self.program)))
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.signaller.send(Signal::Kill);
    }
}

fn lost(program: &Path) -> Error {
    Error::new(
        Operation::Command,
        program,
        io::Error::other("the thread that supervised it failed"),
    )
}

/// Launches `command` on a new thread, which gives what `take` takes and captures the rest.
async fn start<T: Send + 'static>(
    mut command: Command,
    launch: fn(&mut Command) -> Result<exec::Child>,
    take: fn(&mut exec::Child) -> T,
) -> Result<(KillOnDrop, T)> {
    let program = PathBuf::from(command.program());
    let ((report_start, started), name) = (oneshot::channel(), program.clone());
    let supervise = move || {
        let launched = launch(&mut command);
        // It holds the command's ends of any pipes that it was given.
        drop(command);
        let mut child = match launched {
            Ok(child) => child,
            Err(error) => return drop(report_start.send(Err(error))),
        };
        let (report_end, ended) = oneshot::channel();
        let running =
            KillOnDrop { signaller: child.signaller(), program: name, ended: Some(ended) };
        // If nobody listens any more, `running` is dropped here.
        drop(report_start.send(Ok((running, take(&mut child)))));
        drop(report_end.send(child.wait_with_output()));
    };
    let thread = std::thread::Builder::new().name("beneath-command".into()).spawn(supervise);
    thread.map_err(|error| Error::new(Operation::Command, &program, error))?;
    started.await.unwrap_or_else(|_| Err(lost(&program)))
}
