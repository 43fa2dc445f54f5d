//! Runs commands under `sandbox-exec` on macOS. This module compiles, but has never been run.

#![allow(unsafe_code, reason = "limits are set, and descriptors closed, between fork and exec")]

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, WaitId, WaitIdOptions};

use super::allowed::{AllowedPaths, Protection, join};
use super::capture::{self, Captured};
use super::environment::make_files;
use super::guarantee::Availability;
use super::plan::{AccessMode, CommandLimits, End, Plan};
use super::refusal::Refusals;
use super::sbpl::SeatbeltProfile;
use super::stdio::Streams;
use super::{Allowance, Enforcement, Guarantee, Obstacle, Signal, Support, Tier, lookup};
use crate::error::Cause;
use crate::{ErrorKind, Sandbox};

/// The path is absolute, so that `PATH` cannot substitute another program.
const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";

pub(super) fn supported() -> Result<(), Cause> {
    Ok(())
}

pub(super) fn check_broker() -> Availability {
    Err(Obstacle::new("the broker is a part of Linux", "use Linux"))
}

pub(super) fn system_paths(_network: bool) -> Vec<PathBuf> {
    super::sbpl::system_paths().collect()
}

fn unavailable(cause: &'static str) -> Availability {
    Err(Obstacle::new(cause, "use Linux"))
}

fn fixed_guarantees() -> [(Guarantee, Availability); 4] {
    [
        (Guarantee::FileContents, Ok(())),
        (Guarantee::FileMetadata, unavailable("the profile has to let any file be seen by stat")),
        (Guarantee::OutsideProcesses, Ok(())),
        (Guarantee::TreeKill, unavailable("macOS cannot follow a process out of its group")),
    ]
}

const NO_MOUNTS: &str = "macOS cannot show a directory at another path";
const NO_CGROUPS: &str = "macOS has no limits for a whole process tree";

#[allow(clippy::disallowed_methods, reason = "the program is looked for on the host")]
pub(super) fn launch(plan: &Plan<'_>, streams: &Streams) -> Result<(Process, Enforcement), Cause> {
    let request = plan.request;
    if let Some(tier) = request.tier.filter(|tier| *tier != Tier::Seatbelt) {
        let obstacle = Obstacle::new("it is a part of Linux", "choose another tier");
        return Err(obstacle.refusal(format_args!("the {tier} tier")));
    }
    if request.user.is_some() {
        return Err(Cause::new(ErrorKind::Unsupported, "running as another user needs Linux"));
    }
    if !request.disposable.is_empty() {
        return Err(Cause::new(ErrorKind::Unsupported, "a disposable grant needs Linux"));
    }
    if streams.terminal.is_some() {
        return Err(Cause::new(ErrorKind::Unsupported, "a controlling terminal needs Linux"));
    }
    let paths = AllowedPaths::new(&plan.mount_plan, &request.grants)?;
    let enforcement = assess(plan, &paths);
    request.requirements.check(&enforcement)?;
    dry_run().map_err(|obstacle| obstacle.refusal(Guarantee::FileContents))?;

    let temp = plan.session.map_or_else(Sandbox::temp, |session| session.state.temp());
    let temp = temp.map_err(io::Error::from)?;
    make_files(temp.root(), &request.environment.files_in(temp.root())).map_err(io::Error::from)?;
    let root = paths.mounts().next().map_or(Path::new("/"), |root| &root.host);
    let start = join(root, &plan.start);
    let is_program = |path: &PathBuf| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let candidates = lookup::candidates(&request.program, &request.environment.search_path());
    let Some(program) = candidates.iter().map(|path| start.join(path)).find(is_program) else {
        return Err(lookup::explain(io::ErrorKind::NotFound.into(), request, &paths));
    };
    let [stdin, stdout, stderr] = &streams.standard;
    let mut command = std::process::Command::new(SANDBOX_EXEC);
    command
        .args(["-p", &profile(&paths, temp.root(), request.network), "--"])
        .arg(program)
        .args(&request.arguments)
        .env_clear()
        .envs(request.environment.variables(temp.root()))
        .current_dir(start)
        .stdin(stdin.try_clone()?)
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?);
    isolate(
        &mut command,
        &CommandLimits { file_size: plan.max_file_size(), ..request.limits.clone() },
    );
    Ok((Process::start(command, plan.time_left(), temp)?, enforcement))
}

fn assess(plan: &Plan<'_>, paths: &AllowedPaths<'_>) -> Enforcement {
    let mut guarantees = plan.common_guarantees();
    guarantees.extend(fixed_guarantees());
    let sockets = unavailable("granting the network grants Unix sockets");
    guarantees
        .push((Guarantee::OutsideSockets, if plan.request.network { sockets } else { Ok(()) }));
    if plan.mount_plan.mounts.iter().any(|mount| mount.needs.has_patterns) {
        guarantees.push((Guarantee::PathRules, Ok(())));
    }
    if paths.mounts().count() > 1 {
        let in_place = paths.mounts().skip(1).all(|mount| mount.at == mount.host);
        guarantees
            .push((Guarantee::Mounts, if in_place { Ok(()) } else { unavailable(NO_MOUNTS) }));
    }
    if plan.request.limits.need_cgroup() {
        guarantees.push((Guarantee::ResourceLimits, unavailable(NO_CGROUPS)));
    }
    Enforcement::new(Tier::Seatbelt, guarantees)
}

fn profile(paths: &AllowedPaths<'_>, temp: &Path, network: bool) -> String {
    let with = |access| paths.list.iter().filter(move |allowed| allowed.access == access);
    let read: Vec<_> = with(AccessMode::Read).map(|allowed| allowed.host.clone()).collect();
    let write =
        with(AccessMode::Write).map(|allowed| allowed.host.clone()).chain([temp.to_owned()]);
    let write: Vec<_> = write.collect();
    let mut profile = SeatbeltProfile::new(Allowance { read: Some(&read), write: &write, network });
    for mount in paths.mounts().filter(|mount| mount.access == AccessMode::Read) {
        profile.make_read_only(&mount.host);
    }
    for allowed in &paths.list {
        for rule in &allowed.subpath_rules {
            let path = join(&allowed.host, &rule.path);
            match rule.protection {
                Protection::Mask => profile.mask(&path),
                Protection::ReadOnly | Protection::NoRename => profile.make_read_only(&path),
            }
            // Seatbelt rules match by path, so renaming an ancestor directory would evade the rule.
            path.ancestors().skip(1).for_each(|ancestor| profile.forbid_rename(ancestor));
        }
    }
    profile.into_text()
}

/// Makes the child call `setsid`, apply `limits` with `setrlimit`, and mark every descriptor above
/// 2 as close-on-exec.
fn isolate(command: &mut std::process::Command, limits: &CommandLimits) {
    let limits = [
        (Resource::Cpu, limits.cpu_seconds),
        (Resource::Fsize, limits.file_size),
        (Resource::Nofile, limits.open_files),
    ];
    // SAFETY: `getdtablesize` takes no arguments and has no preconditions.
    let descriptors = unsafe { libc::getdtablesize() };
    let prepare = move || {
        rustix::process::setsid()?;
        for fd in 3..descriptors {
            // SAFETY: `F_SETFD` takes no pointer, and only fails with `EBADF` if `fd` is not open.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        for (resource, limit) in limits.into_iter().filter(|(_, limit)| limit.is_some()) {
            rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only calls that are safe after `fork`.
    unsafe { command.pre_exec(prepare) };
}

/// Tests once whether `sandbox-exec` works. `sandbox-exec` reports its own failure only as an exit
/// code, which in a real launch could not be told apart from the command's.
fn dry_run() -> Availability {
    static AVAILABILITY: std::sync::OnceLock<Availability> = std::sync::OnceLock::new();
    let attempt = || {
        let profile =
            SeatbeltProfile::new(Allowance { read: Some(&[]), write: &[], network: false });
        let mut command = std::process::Command::new(SANDBOX_EXEC);
        let cause = match command.args(["-p", &profile.into_text(), "/usr/bin/true"]).output() {
            Ok(output) if output.status.success() => return Ok(()),
            Ok(output) => String::from_utf8_lossy(output.stderr.trim_ascii()).into_owned(),
            Err(error) => error.to_string(),
        };
        Err(Obstacle::new(
            format!("sandbox-exec fails: {cause:?}"),
            "run outside any other sandbox",
        ))
    };
    AVAILABILITY.get_or_init(attempt).clone()
}

pub(super) fn probe() -> Support {
    let availability = dry_run();
    let rest = [
        (Guarantee::Network, Ok(())),
        (Guarantee::OutsideSockets, Ok(())),
        (Guarantee::PathRules, Ok(())),
        (Guarantee::Mounts, unavailable(NO_MOUNTS)),
        (Guarantee::ResourceLimits, unavailable(NO_CGROUPS)),
    ];
    let guarantees = fixed_guarantees().into_iter().chain(rest).collect();
    let enforcement = availability.is_ok().then(|| Enforcement::new(Tier::Seatbelt, guarantees));
    Support { tiers: vec![(Tier::Seatbelt, availability)], enforcement, landlock_abi: None }
}

pub(crate) fn confine_std(_: &mut std::process::Command, _: Allowance<'_>) -> Result<(), Cause> {
    Err(Cause::new(ErrorKind::NotEnforceable, "Landlock is a part of Linux"))
}

/// The private directory of a session. On macOS, a session's commands share nothing else.
#[derive(Debug, Default)]
pub(super) struct SessionState(std::sync::OnceLock<Sandbox>);

impl SessionState {
    fn temp(&self) -> crate::Result<Sandbox> {
        let made = self.0.get().cloned().map_or_else(Sandbox::temp, Ok)?;
        Ok(self.0.get_or_init(|| made).clone())
    }

    pub(super) fn adopt(&self, _: Process) {}

    pub(super) fn end(&self) {}
}

#[derive(Debug)]
pub(super) struct Process {
    signal_sender: SignalSender,
    /// A pipe that reaches end-of-file when the command has ended.
    ended: PipeReader,
    watcher: Option<JoinHandle<io::Result<End>>>,
    end: Option<End>,
}

#[derive(Clone, Debug)]
pub(super) struct SignalSender(mpsc::Sender<Signal>);

impl SignalSender {
    pub(super) fn send(&self, signal: Signal) {
        let _ = self.0.send(signal);
    }
}

impl Process {
    pub(super) fn take_refusals(&mut self) -> io::Result<Refusals> {
        Ok(Refusals::default())
    }

    fn start(
        mut command: std::process::Command,
        timeout: Option<Duration>,
        temp: Sandbox,
    ) -> io::Result<Self> {
        let (ended, running) = io::pipe()?;
        let (sender, signals) = mpsc::channel();
        let (hand_over, started) = mpsc::channel();
        // Start the watcher thread before the command, so that a failure to start the thread cannot
        // leave a command unwatched.
        let watcher = std::thread::Builder::new().spawn(move || {
            // `temp` is removed before `running` closes and signals the end, so `try_wait` never
            // blocks on the directory's removal.
            let _held = (temp, running);
            watch(started.recv().map_err(io::Error::other)?, &signals, timeout)
        })?;
        let _ = hand_over.send(command.spawn()?);
        Ok(Self { signal_sender: SignalSender(sender), ended, watcher: Some(watcher), end: None })
    }

    pub(super) fn signal_sender(&self) -> SignalSender {
        self.signal_sender.clone()
    }

    pub(super) fn ended(&self) -> std::os::fd::BorrowedFd<'_> {
        self.ended.as_fd()
    }

    pub(super) fn try_wait(&mut self) -> io::Result<Option<End>> {
        let [ended] = capture::readable([self.ended.as_fd()], Some(&Default::default()))?;
        ended.then(|| self.wait()).transpose()
    }

    pub(super) fn capture(
        &mut self,
        mut pipes: [Option<PipeReader>; 2],
        limit: usize,
    ) -> io::Result<[Captured; 2]> {
        capture::until(self.ended.as_fd(), &mut pipes, limit)
    }

    pub(super) fn wait(&mut self) -> io::Result<End> {
        if let Some(Ok(end)) = self.watcher.take().map(JoinHandle::join) {
            self.end = Some(end?);
        }
        self.end.ok_or_else(|| io::Error::other("the command's end was lost"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_sender.send(Signal::Kill);
        let _ = self.wait();
    }
}

fn watch(
    mut child: std::process::Child,
    signals: &mpsc::Receiver<Signal>,
    timeout: Option<Duration>,
) -> io::Result<End> {
    let (start, leader) = (Instant::now(), Pid::from_child(&child));
    let send = |signal: Signal| {
        let number = rustix::process::Signal::from_named_raw(signal.number());
        let _ = number.map(|number| rustix::process::kill_process_group(leader, number));
    };
    // Do not reap the child until its process group has been killed, so that its id cannot be
    // reused.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let mut timed_out = false;
    while !timed_out && rustix::process::waitid(WaitId::Pid(leader), peek)?.is_none() {
        if let Ok(signal) = signals.recv_timeout(Duration::from_millis(5)) {
            send(signal);
        }
        timed_out = timeout.is_some_and(|timeout| start.elapsed() >= timeout);
    }
    send(Signal::Kill);
    let status = child.wait()?;
    Ok(match status.code() {
        _ if timed_out => End::TimedOut,
        Some(code) => End::Exited(code),
        None => End::Signalled(status.signal().unwrap_or(libc::SIGKILL)),
    })
}
