//! The host's handle on a keeper: starting it, sending it signals, and waiting for it.

use std::ffi::c_int;
use std::io::{self, PipeReader};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::event::Timespec;
use rustix::process::{Pid, WaitIdOptions};

use super::HostBox;
use super::broker::Broker;
use super::child::ids::IdMaps;
use super::child::keeper::{self, Keeper, KeeperConfig};
use super::child::report::{AtStage, KeeperReport, SetupFailure, Stage};
use super::child::sys::{self, syscall};
use super::spawn::{self, Joined, Stacks};
use crate::error::Cause;
use crate::exec::Signal;
use crate::exec::capture::{self, Captured};
use crate::exec::network::gateway::Gateway;
use crate::exec::plan::{End, User};
use crate::exec::refusal::Refusals;

#[derive(Debug)]
pub(in crate::exec) struct Process {
    pidfd: OwnedFd,
    control: Arc<OwnedFd>,
    /// The keeper's data and stacks. They are freed only after the keeper has been reaped.
    memory: Option<ManuallyDrop<Memory>>,
    end: Option<End>,
    /// The gateway is stopped before the broker. Stopping it resets its connections, which unblocks
    /// a broker that is waiting in `close` on a socket with `SO_LINGER`.
    pub(super) gateway: Option<Gateway>,
    pub(super) broker: Option<Broker>,
    /// Whether the command is in a session. The keeper can then outlive the command's main process,
    /// and reports that process's end on `control`.
    in_session: bool,
    /// The output pipes, saved by `capture` once the main process has ended. `outlast` drains them
    /// while other processes of the command remain.
    unread: [Option<PipeReader>; 2],
    /// The holders of the namespaces that the keeper has entered, which must outlive the keeper.
    pub(super) base: Option<Box<dyn std::fmt::Debug + Send + Sync + UnwindSafe + RefUnwindSafe>>,
    /// The process that started the command. A fork of the host has a copy of this `Process`, but
    /// must not wait for the command or kill it.
    owner: Pid,
}

#[derive(Debug)]
struct Memory {
    /// This is an `Arc` because the keeper holds a reference to the contents. Moving a `Box` would
    /// invalidate that reference under Rust's aliasing rules.
    keeper: Arc<Keeper>,
    _stacks: Stacks,
}

#[derive(Debug)]
pub(super) enum LaunchError {
    /// A step of the confinement failed in the kernel, so the tier may not work on this host.
    SetUp {
        step: String,
        error: io::Error,
    },
    Other(Cause),
}

impl<E: Into<Cause>> From<E> for LaunchError {
    fn from(cause: E) -> Self {
        Self::Other(cause.into())
    }
}

impl LaunchError {
    /// Converts an error of `Holder::start`. A failed set-up step becomes `SetUp`.
    pub(super) fn of_holder(error: StartError) -> Self {
        match error {
            StartError::Other(cause) => Self::Other(cause),
            StartError::Keeper(SetupFailure { stage, errno }, _) => {
                let step = if let Stage::Named(step) = stage { step } else { "make namespaces" };
                Self::SetUp { step: step.into(), error: errno.into() }
            }
        }
    }
}

impl StartError {
    /// Converts an error of `Holder::start`, for a caller that has no other tier to fall back to.
    pub(super) fn into_cause(self) -> Cause {
        match LaunchError::of_holder(self) {
            LaunchError::Other(cause) => cause,
            LaunchError::SetUp { step, error } => {
                io::Error::new(error.kind(), format!("cannot {step}: {error}")).into()
            }
        }
    }
}

/// Why a command did not start.
#[derive(Debug)]
pub(super) enum StartError {
    Other(Cause),
    /// A set-up step failed in the keeper or its child. For a mount step, the second field is the
    /// step's path in the new root.
    Keeper(SetupFailure, Option<PathBuf>),
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
}

impl From<SetupFailure> for StartError {
    fn from(failure: SetupFailure) -> Self {
        Self::Keeper(failure, None)
    }
}

impl Process {
    /// Starts the keeper, and returns once the program is running or has timed out. The descriptors
    /// in `config` must stay open until then. `on_clone` is called with the keeper's process id
    /// right after `clone`.
    pub(super) fn start(
        config: KeeperConfig,
        joined: &Joined,
        on_clone: impl FnOnce(c_int),
    ) -> Result<Self, StartError> {
        let (ours, theirs) = UnixStream::pair()?;
        let owner = rustix::process::getpid();
        let host = spawn::host_pidfd()?;
        let stacks = Stacks::new().map_err(io::Error::from)?;
        let (mut flags, stage) = match &config.namespaces {
            None => (0, "start a process"),
            Some(namespaces) => (namespaces.new, "make user, pid and ipc namespaces"),
        };
        let keeper = Arc::new(Keeper {
            kept: kept(&config, [theirs.as_raw_fd(), host.as_raw_fd()]),
            config,
            control: theirs.as_raw_fd(),
            host: host.as_raw_fd(),
            child_stack: stacks.top(0),
            helper_stack: stacks.top(2),
            report: KeeperReport::default(),
        });

        if keeper.config.child.broker.is_some() {
            // Keep a debugger of the host from tracing the keeper and its child. The keeper must
            // trace the child itself, and a process can have only one tracer.
            flags |= libc::CLONE_UNTRACED;
        }
        // SAFETY: `Process` frees `keeper` and `stacks` only after the keeper has ended. Until the
        // command has started, the keeper may write this thread's `errno`, and this thread waits
        // below for that long.
        let started =
            unsafe { spawn::spawn(keeper::main, Arc::as_ptr(&keeper), &stacks, flags, joined) };
        let (pid, pidfd) = started.at(stage)?;
        on_clone(pid);
        let mut process = Self {
            pidfd,
            in_session: keeper.config.session.is_some(),
            unread: [None, None],
            base: None,
            control: Arc::new(ours.into()),
            memory: Some(ManuallyDrop::new(Memory { keeper: keeper.clone(), _stacks: stacks })),
            end: None,
            broker: None,
            gateway: None,
            owner,
        };

        let ids = keeper.config.namespaces.as_ref().map(|namespaces| &namespaces.ids);
        if let (Some(IdMaps::ByHost), Some((uid, gid))) = (ids, keeper.config.child.user) {
            let mapped = User { uid, gid }.map_into(pid);
            // The keeper waits for this byte. If it is not zero, the keeper reports that mapping
            // the ids failed.
            sys::send_byte(process.control.as_raw_fd(), mapped.is_err().into())
                .map_err(io::Error::from)?;
        }

        // Wait until the keeper reports the start or exits. The host keeps `theirs` open, so
        // `control` becomes readable only if the keeper writes to it, and not through end-of-file.
        let [started_up, _] =
            capture::readable([process.control.as_fd(), process.pidfd.as_fd()], None)?;
        if started_up && keeper.report.failure.get().is_none() {
            rustix::io::read(&*process.control, &mut [0]).map_err(io::Error::from)?;
            return Ok(process);
        }
        let reaped = process.reap(Wait::Block);
        let memory = process.memory.take();
        reaped?;
        if let (Some(failure), Some(())) =
            (keeper.report.failure.get(), keeper.report.finished.get())
        {
            drop(memory.map(ManuallyDrop::into_inner));
            return Err(StartError::Keeper(failure, step_path(&keeper.config, &failure)));
        }
        // The keeper was killed, and its child may still be using `memory`, so `memory` is leaked.
        keeper.config.temp_dirs.iter().for_each(|dir| _ = dir.remove());
        Err(keeper_killed().into())
    }

    pub(in crate::exec) fn signal_sender(&self) -> SignalSender {
        SignalSender(Arc::downgrade(&self.control))
    }

    pub(in crate::exec) fn ended(&self) -> BorrowedFd<'_> {
        if self.in_session { self.control.as_fd() } else { self.pidfd.as_fd() }
    }

    pub(super) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub(in crate::exec) fn capture(
        &mut self,
        mut pipes: [Option<PipeReader>; 2],
        limit: usize,
    ) -> io::Result<[Captured; 2]> {
        let captured = capture::until(self.ended(), &mut pipes, limit);
        self.unread = pipes;
        captured
    }

    pub(in crate::exec) fn wait(&mut self) -> io::Result<End> {
        if self.in_session && !self.is_in_a_fork() {
            capture::readable([self.control.as_fd(), self.pidfd.as_fd()], None)?;
            if let Some(end) = self.end_if_lingering() {
                return Ok(end);
            }
        }
        self.wait_for_keeper()
    }

    fn wait_for_keeper(&mut self) -> io::Result<End> {
        self.reap(Wait::Block)?;
        self.release();
        self.end.ok_or_else(keeper_killed)
    }

    /// Returns how the main process ended, if other processes of the command have outlived it.
    pub(super) fn end_if_lingering(&self) -> Option<End> {
        let report = &self.memory.as_ref()?.keeper.report;
        report.lingers.get().and(report.exit.get()).map(End::from)
    }

    /// Waits for the processes that have outlived the main one. Their output is read and discarded,
    /// because a write to a closed pipe would kill them.
    pub(super) fn outlast(mut self) {
        let _ = capture::until(self.pidfd.as_fd(), &mut self.unread, 0);
    }

    /// Returns how the command ended, or `None` if it is still running. Never blocks: any clean-up
    /// that the keeper did not finish is left to `wait` or `drop`.
    pub(in crate::exec) fn try_wait(&mut self) -> io::Result<Option<End>> {
        if let Some(end) = self.end_if_lingering().filter(|_| !self.is_in_a_fork()) {
            return Ok(Some(end));
        }
        if !self.has_exited(Wait::Poll)? || !self.reap(Wait::Poll)? {
            return Ok(None);
        }
        if self.memory.as_ref().is_some_and(|held| held.keeper.report.cleaned_up.get().is_some()) {
            self.release();
        }
        self.end.map(Some).ok_or_else(keeper_killed)
    }

    /// Stops the broker and the gateway, and returns what they refused. Call this after the command
    /// has ended. Both keep running if processes of the command remain in a session.
    pub(in crate::exec) fn take_refusals(&mut self) -> io::Result<Refusals> {
        if self.end_if_lingering().is_some() {
            let of_hosts = self.gateway.as_ref().map(Gateway::take_refusals).unwrap_or_default();
            let of_paths = self.broker.as_ref().map(Broker::take_refusals).unwrap_or_default();
            return Ok(of_hosts.followed_by(of_paths));
        }
        let of_hosts = self.gateway.take().map(|mut gateway| gateway.stop());
        let of_paths =
            self.broker.take().map_or_else(|| Ok(Refusals::default()), |mut broker| broker.stop());
        Ok(of_hosts.unwrap_or_default().followed_by(of_paths?))
    }

    /// Frees the memory of a keeper that has been reaped, and removes the directories that remain.
    fn release(&mut self) {
        drop(self.memory.take().map(ManuallyDrop::into_inner));
    }

    pub(super) fn is_in_a_fork(&self) -> bool {
        rustix::process::getpid() != self.owner
    }

    fn has_exited(&self, wait: Wait) -> io::Result<bool> {
        let timeout = (wait == Wait::Poll).then(Timespec::default);
        Ok(capture::readable([self.pidfd.as_fd()], timeout.as_ref())? == [true])
    }

    /// Reaps the keeper and reads its report. Returns whether the keeper has been reaped, which a
    /// debugger can delay past the keeper's exit.
    fn reap(&mut self, wait: Wait) -> io::Result<bool> {
        let Some(memory) = &self.memory else { return Ok(true) };
        if self.is_in_a_fork() {
            return Err(io::Error::other("only the process that started a command can wait"));
        }
        let mut options = WaitIdOptions::empty();
        options.set(WaitIdOptions::NOHANG, wait == Wait::Poll);
        let is_gone = match spawn::reap(&self.pidfd, options) {
            Ok(is_gone) => is_gone,
            // An earlier call, or other code in the host, has already reaped the keeper.
            Err(rustix::io::Errno::CHILD) => self.has_exited(wait)?,
            Err(errno) => return Err(errno.into()),
        };
        self.end = memory.keeper.report.exit.get().map(End::from);
        Ok(is_gone)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Block,
    Poll,
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.memory.is_some() && !self.is_in_a_fork() {
            self.signal_sender().send(Signal::Kill);
            let _ = self.wait_for_keeper();
        }
    }
}

fn keeper_killed() -> io::Error {
    io::Error::other("the process that supervises the command was killed from outside")
}

fn step_path(config: &KeeperConfig, failure: &SetupFailure) -> Option<PathBuf> {
    let Stage::Mount(index) = failure.stage else { return None };
    let path = config.namespaces.as_ref()?.steps.get(index)?.path.to_bytes();
    Some(Path::new("/").join(crate::vfs::path::to_os(path)))
}

/// Returns two sorted lists: the descriptors that the keeper needs until the command has started,
/// and those that it needs afterwards.
fn kept(config: &KeeperConfig, own: [c_int; 2]) -> [HostBox<[c_int]>; 2] {
    let dirs = config.temp_dirs.iter().flat_map(|temp| [temp.parent.raw(), temp.dir.raw()]);
    let gateway = config.gateway.as_ref().map(|link| link.socket);
    let child = &config.child;
    let tracer = child.broker.iter().map(|link| &link.tracer);
    let tracer = tracer.flat_map(|tracer| [Some(tracer.requests), tracer.new_programs]).flatten();
    let after: Vec<_> =
        dirs.chain(own).chain(gateway).chain(config.session).chain(tracer).collect();
    let own_ruleset = config.confinement.as_ref().and_then(|own| Some(own.ruleset.as_ref()?.raw()));
    let for_launch = [
        config.root,
        own_ruleset,
        child.terminal,
        child.cgroup,
        child.broker.as_ref().map(|link| link.socket),
        Some(child.confinement.ruleset.raw()),
    ];
    let before =
        for_launch.into_iter().chain(child.streams).flatten().chain(after.clone()).collect();
    [before, after].map(|mut list: Vec<_>| {
        list.sort_unstable();
        list.dedup();
        list.into()
    })
}

#[derive(Clone, Debug)]
pub(in crate::exec) struct SignalSender(Weak<OwnedFd>);

impl SignalSender {
    pub(in crate::exec) fn send(&self, signal: Signal) {
        let Some(control) = self.0.upgrade() else { return };
        // An error means that the keeper is gone, or that the socket's buffer is full of unread
        // signals.
        let _ = sys::send_byte(control.as_raw_fd(), signal.number() as u8);
        if signal == Signal::Kill {
            // The keeper also treats end-of-file as a request to kill, and `shutdown` works even if
            // the socket's buffer is full.
            // SAFETY: takes no pointer.
            let _ = unsafe { syscall!(SYS_shutdown, control.as_raw_fd(), libc::SHUT_WR) };
        }
    }
}
