//! Commands, sessions and profiles.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use beneath::exec::{self, Output, Signal, Signaller, Stdio, Toolchain};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::error::{Failure, invalid};
use crate::gil::blocking;
use crate::sandbox::Sandbox;

/// The values of `subprocess.PIPE`, `STDOUT` and `DEVNULL`.
const PIPE: RawFd = -1;
const STDOUT: RawFd = -2;
const DEVNULL: RawFd = -3;

/// How often a waiting thread lets Python run its signal handlers.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

#[pyclass(frozen)]
pub(crate) struct Profile(pub(crate) beneath::cli::Profile);

#[pymethods]
impl Profile {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        let failed = |error| invalid(format_args!("profile {path:?}: {error}"));
        blocking(py, || beneath::cli::Profile::load(&path).map_err(failed)).map(Self)
    }

    fn restrict(&self, py: Python<'_>, sandbox: &Sandbox) -> PyResult<Sandbox> {
        blocking(py, || self.0.apply_to_sandbox(&sandbox.0)).map(Sandbox)
    }
}

/// The keys of `Grants` in Python, with a default for each that is missing.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Grants {
    #[pyo3(default)]
    read: Vec<PathBuf>,
    #[pyo3(default)]
    write: Vec<PathBuf>,
    #[pyo3(default)]
    disposable: Vec<PathBuf>,
    env: Vec<(OsString, OsString)>,
    #[pyo3(default)]
    net: bool,
    #[pyo3(default)]
    allow_host: Vec<String>,
    #[pyo3(default)]
    publish: Vec<u16>,
    #[pyo3(default)]
    toolchain: Vec<String>,
    #[pyo3(default)]
    require: Vec<String>,
    #[pyo3(default)]
    waive: Vec<String>,
    #[pyo3(default)]
    tier: Option<String>,
    #[pyo3(default)]
    max_cpu_time: Option<f64>,
    #[pyo3(default)]
    max_memory: Option<u64>,
    #[pyo3(default)]
    max_processes: Option<u64>,
    #[pyo3(default)]
    no_git_guard: bool,
    #[pyo3(default)]
    no_settings_guard: bool,
}

impl Grants {
    fn apply(self, command: &mut exec::Command) -> Result<(), Failure> {
        use exec::Command;
        self.read.iter().fold(&mut *command, Command::allow_read);
        self.write.iter().fold(&mut *command, Command::allow_write);
        self.disposable.iter().fold(&mut *command, Command::allow_disposable);
        self.allow_host.iter().fold(&mut *command, Command::allow_host);
        self.publish.into_iter().fold(&mut *command, Command::publish);
        self.max_memory.into_iter().fold(&mut *command, Command::max_memory);
        self.max_processes.into_iter().fold(&mut *command, Command::max_processes);
        parsed(self.toolchain)?.into_iter().fold(&mut *command, Command::toolchain);
        parsed(self.require)?.into_iter().fold(&mut *command, Command::require);
        parsed(self.waive)?.into_iter().fold(&mut *command, Command::waive);
        parsed(self.tier)?.into_iter().fold(&mut *command, Command::tier);
        seconds(self.max_cpu_time)?.into_iter().fold(&mut *command, Command::max_cpu_time);
        command.envs(self.env);
        let switches = [
            (self.net, Command::allow_network as fn(&mut Command) -> &mut Command),
            (self.no_git_guard, Command::no_git_guard),
            (self.no_settings_guard, Command::no_settings_guard),
        ];
        switches
            .into_iter()
            .filter(|(is_on, _)| *is_on)
            .for_each(|(_, turn_on)| _ = turn_on(command));
        Ok(())
    }
}

fn parsed<T: std::str::FromStr<Err: ToString>>(
    names: impl IntoIterator<Item = String>,
) -> Result<Vec<T>, Failure> {
    names.into_iter().map(|name| name.parse().map_err(invalid)).collect()
}

fn seconds(seconds: Option<f64>) -> Result<Option<Duration>, Failure> {
    seconds.map(Duration::try_from_secs_f64).transpose().map_err(invalid)
}

fn set_defaults(command: &mut exec::Command, profiles: &[Py<Profile>]) -> Result<(), Failure> {
    command.toolchain(Toolchain::VirtualEnv);
    profiles.iter().try_for_each(|it| it.get().0.apply_to_command(command)).map_err(invalid)
}

#[pyclass(frozen)]
pub(crate) struct Session(Mutex<Option<exec::Session>>);

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        sandbox: &Sandbox,
        profiles: Vec<Py<Profile>>,
        grants: Grants,
    ) -> PyResult<Self> {
        blocking(py, || {
            let mut session = sandbox.0.session();
            set_defaults(session.defaults(), &profiles)?;
            grants.apply(session.defaults()).map(|()| Self(Mutex::new(Some(session))))
        })
    }

    fn command(&self, py: Python<'_>, program: OsString) -> PyResult<Command> {
        let session = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let command = session.as_ref().map(|session| Command(session.command(program)));
        drop(session);
        command.ok_or_else(|| invalid("the session is closed").raise(py))
    }

    fn close(&self, py: Python<'_>) {
        let session = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(|| drop(session));
    }
}

#[pyclass(frozen)]
pub(crate) struct Command(exec::Command);

/// The other arguments of `run`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Launch {
    arguments: Vec<OsString>,
    cwd: Option<PathBuf>,
    /// Descriptors, or the constants of `subprocess`. `None` inherits the stream.
    streams: [Option<RawFd>; 3],
    input: Option<PyBackedBytes>,
    timeout: Option<f64>,
    max_output: usize,
}

#[expect(unsafe_code, reason = "Python passes descriptors as numbers")]
fn duplicate(fd: RawFd) -> Result<OwnedFd, Failure> {
    if fd < 0 {
        return Err(invalid(format_args!("{fd} is not a file descriptor")));
    }
    // SAFETY: the borrow lasts for one `fcntl`, which fails with `EBADF` if `fd` is not open.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?)
}

fn stream(given: Option<RawFd>) -> Result<Stdio, Failure> {
    Ok(match given {
        None => Stdio::inherit(),
        Some(PIPE) => Stdio::piped(),
        Some(DEVNULL) => Stdio::null(),
        Some(fd) => duplicate(fd)?.into(),
    })
}

#[pymethods]
impl Command {
    #[new]
    fn new(
        py: Python<'_>,
        sandbox: &Sandbox,
        profiles: Vec<Py<Profile>>,
        program: OsString,
    ) -> PyResult<Self> {
        blocking(py, || {
            let mut command = sandbox.0.command(program);
            set_defaults(&mut command, &profiles).map(|()| Self(command))
        })
    }

    fn spawn(&self, py: Python<'_>, launch: Launch, grants: Grants) -> PyResult<Process> {
        blocking(py, || {
            let Launch {
                arguments,
                cwd,
                streams: [stdin, stdout, stderr],
                input,
                timeout,
                max_output,
            } = launch;
            let mut command = self.0.clone();
            grants.apply(command.args(arguments).max_output(max_output).stdin(stream(stdin)?))?;
            cwd.iter().fold(&mut command, exec::Command::current_dir);
            seconds(timeout)?.into_iter().fold(&mut command, exec::Command::timeout);
            let mut merged = None;
            match (stdout, stderr) {
                (Some(PIPE), Some(STDOUT)) => {
                    let (reader, writer) = io::pipe()?;
                    merged = Some(reader);
                    command.stdout(writer.try_clone()?).stderr(writer)
                }
                (_, Some(STDOUT)) => {
                    command.stdout(stream(stdout)?).stderr(stream(stdout.or(Some(1)))?)
                }
                _ => command.stdout(stream(stdout)?).stderr(stream(stderr)?),
            };
            let mut child = command.spawn()?;
            child.stdout = merged.or(child.stdout.take());
            if let Some((mut pipe, input)) = child.stdin.take().zip(input.map(|it| it.to_vec())) {
                // A command need not read all of its input.
                std::thread::Builder::new().spawn(move || _ = pipe.write_all(&input))?;
            }
            let (signaller, (send, ended)) = (child.signaller(), mpsc::channel());
            std::thread::Builder::new().spawn(move || send.send(child.wait_with_output()))?;
            Ok::<_, Failure>(Process { signaller, ended: Mutex::new(ended) })
        })
    }
}

/// A running command. Another thread collects its output, so that Python's threads stay interruptible.
#[pyclass(frozen)]
pub(crate) struct Process {
    signaller: Signaller,
    ended: Mutex<Receiver<beneath::Result<Output>>>,
}

/// The return code, or `None` after a timeout; both streams; whether either was cut; and the refusals.
type Ended = (Option<i32>, Vec<u8>, Vec<u8>, bool, Vec<String>);

#[pymethods]
impl Process {
    fn kill(&self) {
        self.signaller.send(Signal::Kill);
    }

    /// Waits for the command. If a signal handler raises, the command is killed first.
    fn wait(&self, py: Python<'_>) -> PyResult<Ended> {
        let ended = || self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        let output = loop {
            match py.detach(|| ended().recv_timeout(SIGNAL_CHECK)) {
                Ok(output) => break output.map_err(|error| Failure::from(error).raise(py))?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(invalid("the command has been waited for").raise(py));
                }
                Err(RecvTimeoutError::Timeout) => py.check_signals().inspect_err(|_| {
                    self.kill();
                    py.detach(|| _ = ended().recv());
                })?,
            }
        };
        let Output { status, stdout, stderr, stdout_truncated, stderr_truncated, .. } = output;
        let code =
            status.code().or(status.signal().map(|signal| -signal)).filter(|_| !status.timed_out());
        let refusals = status.refusals().iter().map(ToString::to_string).collect();
        Ok((code, stdout, stderr, stdout_truncated || stderr_truncated, refusals))
    }
}
