//! One running command, and the thread that collects its output.

use std::error::Error;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::exec::{Child, Enforcement, ExitStatus, Signal, Signaller, Stdio};
use crate::tools::one_line;
use tokio::sync::watch;

use super::output::{self, StreamEnds};
use super::terminal::Terminal;
use crate::cli::mcp::cancellation::{CANCELLED, Cancellation};
use crate::cli::mcp::lacks::Launch;

/// How often a waiting call looks for its cancellation.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How much of the latest output is kept for progress messages.
const LATEST_LEN: usize = 200;

/// How long a command must be silent after input for its answer to count as complete.
const QUIET_TIME: Duration = Duration::from_millis(300);

/// What a command reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::cli::mcp) enum Input {
    Empty,
    Terminal,
}

/// A command. Dropping it while its main process runs kills the whole tree, and waits until that is gone.
pub(in crate::cli::mcp) struct Job {
    pub(in crate::cli::mcp) launch: Launch,
    terminal: Option<Terminal>,
    pub(in crate::cli::mcp) enforcement: Enforcement,
    pub(in crate::cli::mcp) timeout: Option<Duration>,
    signaller: Signaller,
    shared: Arc<Shared>,
    collector: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<JobState>,
    ended: Condvar,
}

struct JobState {
    /// Standard output and standard error.
    unread: [StreamEnds; 2],
    latest: Vec<u8>,
    last_output: Instant,
    end: Option<Result<ExitStatus, String>>,
}

/// What a command has done since the last report.
pub(in crate::cli::mcp) struct JobReport {
    pub(in crate::cli::mcp) text: String,
    pub(in crate::cli::mcp) is_cut: bool,
    /// `None` while it runs.
    pub(in crate::cli::mcp) status: Option<ExitStatus>,
}

impl Job {
    /// Keeps about `max_bytes` of each stream's unread output.
    pub(in crate::cli::mcp) fn start(
        launch: Launch,
        input: Input,
        timeout: Option<Duration>,
        max_bytes: usize,
    ) -> Result<Self, Box<dyn Error>> {
        let mut command = launch.command.clone();
        let terminal =
            (input == Input::Terminal).then(|| Terminal::attach(&mut command)).transpose()?;
        if terminal.is_none() {
            // The server's own streams carry the protocol.
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let mut child = command.timeout(timeout).spawn()?;
        if let Some(terminal) = &terminal {
            child.stdout = Some(terminal.output()?);
        }
        let (enforcement, signaller) = (child.enforcement().clone(), child.signaller());
        let unread = [StreamEnds::new(max_bytes), StreamEnds::new(max_bytes)];
        let state = Mutex::new(JobState {
            unread,
            latest: Vec::new(),
            last_output: Instant::now(),
            end: None,
        });
        let shared = Arc::new(Shared { state, ended: Condvar::new() });
        let collector = std::thread::Builder::new().name("command".into()).spawn({
            let shared = shared.clone();
            move || shared.collect(child)
        })?;
        Ok(Self {
            launch,
            terminal,
            enforcement,
            timeout,
            signaller,
            shared,
            collector: Some(collector),
        })
    }

    pub(super) fn is_running(&self) -> bool {
        self.shared.lock().end.is_none()
    }

    /// Waits until the command has ended or `limit` has passed. It fails if the call is cancelled.
    pub(in crate::cli::mcp) fn wait(
        &self,
        limit: Duration,
        cancellation: &Cancellation,
        progress: &watch::Sender<Option<String>>,
    ) -> Result<(), &'static str> {
        self.wait_until(limit, cancellation, progress, |_| false)
    }

    /// Types `text`, and waits until the command has answered and fallen silent, or `limit` has passed.
    pub(in crate::cli::mcp) fn type_in(
        &self,
        text: &str,
        limit: Duration,
        cancellation: &Cancellation,
        progress: &watch::Sender<Option<String>>,
    ) -> Result<(), Box<dyn Error>> {
        let terminal =
            self.terminal.as_ref().ok_or("it has no terminal; start it with terminal set")?;
        let typed = Instant::now();
        self.is_running()
            .then_some(())
            .ok_or("it has ended; read_command gives the rest of its output")?;
        terminal.type_in(text.as_bytes())?;
        let has_answered = |state: &JobState| {
            state.last_output > typed && state.last_output.elapsed() > QUIET_TIME
        };
        Ok(self.wait_until(limit, cancellation, progress, has_answered)?)
    }

    fn wait_until(
        &self,
        limit: Duration,
        cancellation: &Cancellation,
        progress: &watch::Sender<Option<String>>,
        is_enough: impl Fn(&JobState) -> bool,
    ) -> Result<(), &'static str> {
        let (began, mut state) = (Instant::now(), self.shared.lock());
        while !cancellation.is_cancelled() {
            if state.end.is_some() || began.elapsed() >= limit || is_enough(&state) {
                return Ok(());
            }
            let latest = String::from_utf8_lossy(state.latest.trim_ascii_end());
            let line = latest.rsplit(['\n', '\r']).next().filter(|line| !line.is_empty());
            progress.send_replace(line.map(|line| one_line(line).into_owned()));
            let woken = self.shared.ended.wait_timeout(state, POLL_INTERVAL);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        Err(CANCELLED)
    }

    /// Sends `SIGTERM`, kills whatever is left after `grace`, and waits until the tree is gone.
    pub(in crate::cli::mcp) fn stop(&self, grace: Duration) {
        let is_running = |state: &mut JobState| state.end.is_none();
        self.signaller.send(Signal::Terminate);
        drop(self.shared.ended.wait_timeout_while(self.shared.lock(), grace, is_running));
        self.signaller.send(Signal::Kill);
        drop(self.shared.ended.wait_while(self.shared.lock(), is_running));
    }

    /// Takes the unread output, cut to about `max_bytes`.
    pub(in crate::cli::mcp) fn report(&self, max_bytes: usize) -> Result<JobReport, String> {
        let mut state = self.shared.lock();
        let status = state.end.clone().transpose()?;
        let (text, is_cut) = output::take_text(&mut state.unread, max_bytes, status.is_none());
        Ok(JobReport { text, is_cut, status })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.signaller.send(Signal::Kill);
        // A panic in that thread has been printed already.
        let _ = self.collector.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn collect(&self, mut child: Child) {
        let copied = copy_output(&mut child, |stream, bytes| {
            let JobState { unread, latest, last_output, .. } = &mut *self.lock();
            *last_output = Instant::now();
            unread[stream].push(bytes);
            latest.extend(&bytes[bytes.len().saturating_sub(LATEST_LEN)..]);
            latest.drain(..latest.len().saturating_sub(LATEST_LEN));
        });
        let end = match copied {
            // `wait_with_output` leaves the pipes to the session, which drains them for the processes that remain.
            Ok(()) => {
                child.wait_with_output().map(|rest| rest.status).map_err(|error| error.to_string())
            }
            Err(error) => {
                drop(child);
                Err(format!("the command was killed, as its output was lost: {error}"))
            }
        };
        self.lock().end = Some(end);
        self.ended.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, JobState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Passes on what the child writes to standard output (0) and standard error (1) until it has ended.
///
/// It does not wait for the pipes to close, since a process outside the tree may hold one open.
#[cfg(unix)]
fn copy_output(child: &mut Child, mut sink: impl FnMut(usize, &[u8])) -> io::Result<()> {
    use std::io::Read;

    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::io::{ioctl_fionread, retry_on_intr};

    let (mut pipes, mut bytes) = ([child.stdout.take(), child.stderr.take()], Vec::new());
    let mut rounds_after_end = 0;
    loop {
        let mut polled = vec![PollFd::new(&*child, PollFlags::IN)];
        polled.extend(pipes.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        retry_on_intr(|| poll(&mut polled, None))?;
        let events: Vec<_> = polled.iter().map(PollFd::revents).collect();
        let mut has_read = false;
        let open = pipes.iter_mut().enumerate().filter(|(_, pipe)| pipe.is_some());
        for ((stream, slot), events) in open.zip(&events[1..]) {
            let Some(pipe) = slot.as_ref() else { continue };
            bytes.resize(ioctl_fionread(pipe)? as usize, 0);
            { pipe }.read_exact(&mut bytes)?;
            if !bytes.is_empty() {
                sink(stream, &bytes);
                has_read = true;
            }
            // A pipe that was ready and is empty has been closed.
            slot.take_if(|_| bytes.is_empty() && !events.is_empty());
        }
        // A terminal hands over its last output in pieces of 4 KiB. The rounds are limited, since a
        // process in the background may go on writing.
        rounds_after_end += usize::from(!events[0].is_empty());
        if rounds_after_end > 32 || (rounds_after_end > 0 && !has_read) {
            [child.stdout, child.stderr] = pipes;
            return Ok(());
        }
    }
}

/// No command can be spawned on these systems.
#[cfg(not(unix))]
fn copy_output(_: &mut Child, _: impl FnMut(usize, &[u8])) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
