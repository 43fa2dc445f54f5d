//! macOS: commands run under `sandbox-exec`. Type-checked, and never run.

#![allow(unsafe_code, reason = "limits are set, and descriptors closed, between fork and exec")]

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, WaitId, WaitIdOptions};

use super::capture::{self, Captured};
use super::guarantee::Verdict;
use super::places::{Cut, Places, join};
use super::plan::{Access, End, Limits, Plan};
use super::sbpl::Profile;
use super::stdio::Streams;
use super::{Allowance, Enforcement, Guarantee, Obstacle, Signal, Support, Tier, lookup};
use crate::error::Cause;
use crate::{ErrorKind, Sandbox};

/// In full, so that no `PATH` can put another program in its place.
const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";

pub(super) fn supported() -> Result<(), Cause> {
    Ok(())
}

fn lacking(cause: &'static str) -> Verdict {
    Err(Obstacle::new(cause, "use Linux"))
}

fn fixed_verdicts() -> [(Guarantee, Verdict); 4] {
    [
        (Guarantee::FileContents, Ok(())),
        (Guarantee::FileMetadata, lacking("the profile has to let any file be seen by stat")),
        (Guarantee::OutsideProcesses, Ok(())),
        (Guarantee::TreeKill, lacking("macOS cannot follow a process out of its group")),
    ]
}

const NO_MOUNTS: &str = "macOS cannot show a folder at another path";
const NO_CGROUPS: &str = "macOS has no limits for a whole process tree";

pub(super) fn launch(plan: &Plan<'_>, streams: &Streams) -> Result<(Process, Enforcement), Cause> {
    let request = plan.request;
    if let Some(tier) = request.tier.filter(|tier| *tier != Tier::Seatbelt) {
        let obstacle = Obstacle::new("it is a part of Linux", "choose another tier");
        return Err(obstacle.refusal(format_args!("the {tier} tier")));
    }
    if streams.terminal.is_some() {
        return Err(Cause::new(ErrorKind::Unsupported, "a controlling terminal needs Linux"));
    }
    let places = Places::new(&plan.mount_plan, &request.grants)?;
    let enforcement = assess(plan, &places);
    request.requirements.check(&enforcement)?;
    trial().map_err(|obstacle| obstacle.refusal(Guarantee::FileContents))?;

    let temp = Sandbox::temp().map_err(io::Error::from)?;
    let root = places.mounts().next().map_or(Path::new("/"), |root| &root.host);
    let start = join(root, &plan.start);
    let is_program = |path: &PathBuf| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let candidates = lookup::candidates(&request.program, &request.environment.search_path());
    let Some(program) = candidates.iter().map(|path| start.join(path)).find(is_program) else {
        return Err(lookup::explain(io::ErrorKind::NotFound.into(), request, &places));
    };
    let [stdin, stdout, stderr] = &streams.standard;
    let mut command = std::process::Command::new(SANDBOX_EXEC);
    command
        .args(["-p", &profile(&places, temp.root(), request.network), "--"])
        .arg(program)
        .args(&request.arguments)
        .env_clear()
        .envs(request.environment.variables(temp.root()))
        .current_dir(start)
        .stdin(stdin.try_clone()?)
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?);
    set_apart(&mut command, &request.limits);
    Ok((Process::start(command, plan.time_left(), temp)?, enforcement))
}

fn assess(plan: &Plan<'_>, places: &Places<'_>) -> Enforcement {
    let mut verdicts = plan.common_verdicts();
    verdicts.extend(fixed_verdicts());
    let sockets = lacking("granting the network grants Unix sockets");
    verdicts.push((Guarantee::OutsideSockets, if plan.request.network { sockets } else { Ok(()) }));
    if plan.mount_plan.mounts.iter().any(|mount| mount.has_patterns) {
        verdicts.push((Guarantee::PathRules, Ok(())));
    }
    if places.mounts().count() > 1 {
        let in_place = places.mounts().skip(1).all(|mount| mount.at == mount.host);
        verdicts.push((Guarantee::Mounts, if in_place { Ok(()) } else { lacking(NO_MOUNTS) }));
    }
    if plan.request.limits.need_cgroup() {
        verdicts.push((Guarantee::ResourceLimits, lacking(NO_CGROUPS)));
    }
    Enforcement::new(Tier::Seatbelt, verdicts)
}

fn profile(places: &Places<'_>, temp: &Path, network: bool) -> String {
    let with = |access| places.list.iter().filter(move |place| place.access == access);
    let read: Vec<_> = with(Access::Read).map(|place| place.host.clone()).collect();
    let write = with(Access::Write).map(|place| place.host.clone()).chain([temp.to_owned()]);
    let write: Vec<_> = write.collect();
    let mut profile = Profile::new(Allowance { read: Some(&read), write: &write, network });
    for mount in places.mounts().filter(|mount| mount.access == Access::Read) {
        profile.freeze(&mount.host);
    }
    for place in &places.list {
        for carve in &place.carves {
            let path = join(&place.host, &carve.path);
            match carve.cut {
                Cut::Hide => profile.hide(&path),
                Cut::Freeze | Cut::Pin => profile.freeze(&path),
            }
            // Rules go by path, so no folder above may take another name.
            path.ancestors().skip(1).for_each(|ancestor| profile.pin(ancestor));
        }
    }
    profile.into_text()
}

/// Gives the command a session of its own, its limits, and no descriptor but the standard three.
fn set_apart(command: &mut std::process::Command, limits: &Limits) {
    let limits = [
        (Resource::Cpu, limits.cpu_seconds),
        (Resource::Fsize, limits.file_size),
        (Resource::Nofile, limits.open_files),
    ];
    // SAFETY: takes no argument.
    let descriptors = unsafe { libc::getdtablesize() };
    let prepare = move || {
        rustix::process::setsid()?;
        for fd in 3..descriptors {
            // SAFETY: takes no pointer, and a number that is not open only gives an error.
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

/// `sandbox-exec` reports its own failure only as an exit code, so it is tried first.
fn trial() -> Verdict {
    static VERDICT: std::sync::OnceLock<Verdict> = std::sync::OnceLock::new();
    let attempt = || {
        let profile = Profile::new(Allowance { read: Some(&[]), write: &[], network: false });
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
    VERDICT.get_or_init(attempt).clone()
}

pub(super) fn probe() -> Support {
    let verdict = trial();
    let rest = [
        (Guarantee::Network, Ok(())),
        (Guarantee::OutsideSockets, Ok(())),
        (Guarantee::PathRules, Ok(())),
        (Guarantee::Mounts, lacking(NO_MOUNTS)),
        (Guarantee::ResourceLimits, lacking(NO_CGROUPS)),
    ];
    let verdicts = fixed_verdicts().into_iter().chain(rest).collect();
    let enforcement = verdict.is_ok().then(|| Enforcement::new(Tier::Seatbelt, verdicts));
    Support { tiers: vec![(Tier::Seatbelt, verdict)], enforcement, landlock_abi: None }
}

pub(crate) fn confine_std(_: &mut std::process::Command, _: Allowance<'_>) -> Result<(), Cause> {
    Err(Cause::new(ErrorKind::NotEnforceable, "Landlock is a part of Linux"))
}

#[derive(Debug)]
pub(super) struct Process {
    remote: Remote,
    /// Reaches its end when the command has.
    ended: PipeReader,
    watcher: Option<JoinHandle<io::Result<End>>>,
    end: Option<End>,
}

#[derive(Clone, Debug)]
pub(super) struct Remote(mpsc::Sender<Signal>);

impl Remote {
    pub(super) fn send(&self, signal: Signal) {
        let _ = self.0.send(signal);
    }
}

impl Process {
    fn start(
        mut command: std::process::Command,
        timeout: Option<Duration>,
        temp: Sandbox,
    ) -> io::Result<Self> {
        let (ended, running) = io::pipe()?;
        let (sender, signals) = mpsc::channel();
        let (hand_over, started) = mpsc::channel();
        // The thread comes first, so that no command is ever left without one.
        let watcher = std::thread::Builder::new().spawn(move || {
            let _held = (running, temp);
            watch(started.recv().map_err(io::Error::other)?, &signals, timeout)
        })?;
        let _ = hand_over.send(command.spawn()?);
        Ok(Self { remote: Remote(sender), ended, watcher: Some(watcher), end: None })
    }

    pub(super) fn remote(&self) -> Remote {
        self.remote.clone()
    }

    pub(super) fn ended(&self) -> std::os::fd::BorrowedFd<'_> {
        self.ended.as_fd()
    }

    pub(super) fn has_ended(&self) -> io::Result<bool> {
        Ok(capture::readable([self.ended.as_fd()], Some(&Default::default()))? == [true])
    }

    pub(super) fn capture(
        &self,
        pipes: [Option<PipeReader>; 2],
        limit: usize,
    ) -> io::Result<[Captured; 2]> {
        capture::until(self.ended.as_fd(), pipes, limit)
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
        self.remote.send(Signal::Kill);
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
    // It is left unreaped until its group has been killed, so that the id stays its own.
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
