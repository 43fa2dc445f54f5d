//! One running command, and the thread that collects its output.

use std::error::Error;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use beneath::exec::{Child, Command, Enforcement, ExitStatus, Signal, Signaller, Stdio};
use beneath::tools::one_line;

use super::output::{self, Stream};
use crate::mcp::context::{CANCELLED, Context};

/// How often a waiting call looks for its cancellation.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How much of the latest output is kept for progress messages.
const LATEST_LEN: usize = 200;

/// A command. Dropping it kills the whole tree and waits until that is gone.
pub(in crate::mcp) struct Job {
    pub(in crate::mcp) enforcement: Enforcement,
    pub(in crate::mcp) timeout: Option<Duration>,
    signaller: Signaller,
    shared: Arc<Shared>,
    collector: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    ended: Condvar,
}

struct State {
    /// Standard output and standard error.
    unread: [Stream; 2],
    latest: Vec<u8>,
    end: Option<Result<ExitStatus, String>>,
}

/// What a command has done since the last report.
pub(in crate::mcp) struct Report {
    pub(in crate::mcp) text: String,
    pub(in crate::mcp) is_cut: bool,
    /// `None` while it runs.
    pub(in crate::mcp) status: Option<ExitStatus>,
}

impl Job {
    /// Keeps about `max_bytes` of each stream's unread output.
    pub(in crate::mcp) fn start(
        command: &mut Command,
        timeout: Option<Duration>,
        max_bytes: usize,
    ) -> Result<Self, Box<dyn Error>> {
        // The server's own streams carry the protocol.
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.timeout(timeout).spawn()?;
        let (enforcement, signaller) = (child.enforcement().clone(), child.signaller());
        let unread = [Stream::new(max_bytes), Stream::new(max_bytes)];
        let state = Mutex::new(State { unread, latest: Vec::new(), end: None });
        let shared = Arc::new(Shared { state, ended: Condvar::new() });
        let collector = std::thread::Builder::new().name("command".into()).spawn({
            let shared = shared.clone();
            move || shared.collect(child)
        })?;
        Ok(Self { enforcement, timeout, signaller, shared, collector: Some(collector) })
    }

    pub(super) fn is_running(&self) -> bool {
        self.shared.lock().end.is_none()
    }

    /// Waits until the command has ended or `limit` has passed. It fails if the call is cancelled.
    pub(in crate::mcp) fn wait(
        &self,
        limit: Duration,
        context: &Context,
    ) -> Result<(), &'static str> {
        let (began, mut state) = (Instant::now(), self.shared.lock());
        while !context.cancellation.is_cancelled() {
            if state.end.is_some() || began.elapsed() >= limit {
                return Ok(());
            }
            let latest = String::from_utf8_lossy(state.latest.trim_ascii_end());
            let line = latest.rsplit(['\n', '\r']).next().filter(|line| !line.is_empty());
            context.progress.send_replace(line.map(|line| one_line(line).into_owned()));
            let woken = self.shared.ended.wait_timeout(state, POLL_INTERVAL);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        Err(CANCELLED)
    }

    /// Sends `SIGTERM`, kills whatever is left after `grace`, and waits until the tree is gone.
    pub(in crate::mcp) fn stop(&self, grace: Duration) {
        let is_running = |state: &mut State| state.end.is_none();
        self.signaller.send(Signal::Terminate);
        drop(self.shared.ended.wait_timeout_while(self.shared.lock(), grace, is_running));
        self.signaller.send(Signal::Kill);
        drop(self.shared.ended.wait_while(self.shared.lock(), is_running));
    }

    /// Takes the unread output, cut to about `max_bytes`.
    pub(in crate::mcp) fn report(&self, max_bytes: usize) -> Result<Report, String> {
        let mut state = self.shared.lock();
        let status = state.end.clone().transpose()?;
        let (text, is_cut) = output::take_text(&mut state.unread, max_bytes, status.is_none());
        Ok(Report { text, is_cut, status })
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
            let State { unread, latest, .. } = &mut *self.lock();
            unread[stream].push(bytes);
            latest.extend(&bytes[bytes.len().saturating_sub(LATEST_LEN)..]);
            latest.drain(..latest.len().saturating_sub(LATEST_LEN));
        });
        let end = match copied {
            Ok(()) => child.wait().map_err(|error| error.to_string()),
            Err(error) => Err(format!("the command was killed, as its output was lost: {error}")),
        };
        drop(child);
        self.lock().end = Some(end);
        self.ended.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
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
    loop {
        let mut polled = vec![PollFd::new(&*child, PollFlags::IN)];
        polled.extend(pipes.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        retry_on_intr(|| poll(&mut polled, None))?;
        let events: Vec<_> = polled.iter().map(PollFd::revents).collect();
        let open = pipes.iter_mut().enumerate().filter(|(_, pipe)| pipe.is_some());
        for ((stream, slot), events) in open.zip(&events[1..]) {
            let Some(pipe) = slot.as_ref() else { continue };
            bytes.resize(ioctl_fionread(pipe)? as usize, 0);
            { pipe }.read_exact(&mut bytes)?;
            sink(stream, &bytes);
            // A pipe that was ready and is empty has been closed.
            slot.take_if(|_| bytes.is_empty() && !events.is_empty());
        }
        if !events[0].is_empty() {
            return Ok(());
        }
    }
}

/// No command can be spawned on these systems.
#[cfg(not(unix))]
fn copy_output(_: &mut Child, _: impl FnMut(usize, &[u8])) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
