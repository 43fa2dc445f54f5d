//! Turns a plan into a keeper's configuration for one tier, and starts the keeper.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::assess::{Assessment, RuleSummary};
use super::base::Base;
use super::broker::{Broker, SocketScope, Surroundings, UnixCheck, ViewPlan};
use super::child::cleanup::DirKind;
use super::child::confine::{AccessFs, Confinement, Ruleset};
use super::child::exec::{ExecConfig, Program};
use super::child::ids::IdMaps;
use super::child::keeper::{KeeperConfig, Namespaces};
use super::child::mounts::Filesystem;
use super::child::network::GatewayLink;
use super::child::report::{SetupFailure, Stage};
use super::child::sys;
use super::layout::Scratch;
use super::process::{LaunchError, Process, StartError};
use super::seccomp::{self, FilterOptions, VisiblePids};
use super::streams::Connections;
use super::temp_dirs::TempDirs;
use super::user::DumpableGuard;
use super::{HostBox, c_string, cgroup, keeper_confinement, layout, system};
use crate::ErrorKind;
use crate::error::Cause;
use crate::exec::allowed::{AllowedPath, Protection, join};
use crate::exec::environment::make_files;
use crate::exec::error::{invalid, system_failure};
use crate::exec::guarantee::Requirement;
use crate::exec::network::gateway::Gateway;
use crate::exec::plan::{AccessMode, CommandLimits, CommandRequest, GrantOrigin, User};
use crate::exec::refusal::Refusals;
use crate::exec::stdio::Streams;
use crate::exec::{Enforcement, Guarantee, Obstacle, Tier, lookup};

/// Whether to run the program, or only to test the set-up by stopping just before `execve`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Run,
    DryRun,
}

pub(super) fn start(
    assessment: &Assessment<'_>,
    base: &Base,
    streams: &Streams,
    purpose: Purpose,
) -> Result<(Process, Enforcement), LaunchError> {
    start_with(assessment, base, streams, purpose, [false; 3])
}

/// `reopen_failed` marks the streams that the keeper failed to reopen on a read-only mount in an
/// earlier attempt.
fn start_with(
    assessment: &Assessment<'_>,
    base: &Base,
    streams: &Streams,
    purpose: Purpose,
    mut reopen_failed: [bool; 3],
) -> Result<(Process, Enforcement), LaunchError> {
    let Assessment { tier, plan, paths, .. } = *assessment;
    let request = plan.request;
    let other_user = User::to_become(request)?;
    // Declare the guard first, so that it is dropped last. It restores the host's dumpable flag,
    // which the kernel would reset again if a thread of this launch changed its user afterwards.
    let _dumpable = other_user.map(|_| DumpableGuard::new());
    let mut temp_dirs = TempDirs::default();

    let mut connections = Connections::new(streams, assessment, reopen_failed)?;
    let view = ViewPlan::new(assessment)?;
    let rules =
        RuleSummary { denies: view.denies(), applies_in_grants: view.has_rules_in_grants() };
    let mut guarantees = assessment.guarantees(rules);
    connections.amend(&mut guarantees);
    let cgroup =
        request.limits.need_cgroup().then(|| cgroup::create(&request.limits, &mut temp_dirs));
    if let Some(made) = &cgroup {
        guarantees.push((Guarantee::ResourceLimits, made.as_ref().map(drop).map_err(Clone::clone)));
    }
    let enforcement = Enforcement::new(tier, guarantees);
    if purpose == Purpose::Run {
        request.requirements.check(&enforcement)?;
    }

    if let Some(user) = other_user {
        connections.handles.iter().try_for_each(|stream| user.take_pipe(stream))?;
    }
    let session = &base.session;
    // Choose which namespaces of `base` to enter. Skip the network namespace if the command was
    // granted the host's network, and the pid namespace if the command gets its own.
    let network = if assessment.own_network() { 0 } else { libc::CLONE_NEWNET };
    let left_out = network | if assessment.own_pids() { libc::CLONE_NEWPID } else { 0 };
    let joined =
        Vec::from_iter(base.joined.iter().map(|&(holder, kinds)| (holder, kinds & !left_out)));
    let gateway = Gateway::start(plan, tier, session.as_ref().map(|shared| &shared.network))?;
    let sockets = SocketScope::new(assessment, view.scope().hides_contents);
    let is_wanted = !assessment.own_pids()
        || base.has_overlays()
        || plan
            .mount_plan
            .mounts
            .iter()
            .any(|it| it.mount.attachment::<crate::memory::Volumes>().is_some())
        || sockets.needs_broker()
        || view.scope().has_rules
        || request.requirements.is(Guarantee::LiveRules, Requirement::Required);
    let view = Some(view).filter(|_| is_wanted && plan.broker.is_ok());
    // If the sandbox has rules, the broker performs every filesystem change for the command, so
    // Landlock can deny the command all direct changes.
    let with_rules = view.as_ref().filter(|view| view.scope().has_rules);
    let reduce = |rights: AccessFs, at: &Path| {
        with_rules.map_or(rights, |view| match view.is_free_of_rules(at) {
            false if sockets.unix == UnixCheck::Shared => {
                rights.under_broker(false).only_own_sockets()
            }
            is_free => rights.under_broker(is_free),
        })
    };
    let confinement = confinement(
        assessment,
        &connections,
        sockets,
        &reduce,
        view.is_some(),
        with_rules.is_some(),
    )?;
    let root = paths.mounts().next();
    // A session's commands may connect to each other's sockets in the directories that they share.
    let scratch_rights = if session.is_some() { AccessFs::WRITE } else { AccessFs::SCRATCH };
    let scratch_rights = |at: &Path| reduce(scratch_rights, at);
    let (mut namespaces, scratch, start) = if tier == Tier::Namespaces {
        let generated = system::generated_files(request, tier, "/tmp".as_ref());
        let proc = if with_rules.is_some() { Filesystem::WritableProc } else { Filesystem::Proc };
        let backing = session.as_ref().map_or(Scratch::Tmpfs { owner: other_user }, |shared| {
            Scratch::Session(shared.dir_fd.as_fd(), &shared.dir)
        });
        let layout =
            layout::lay_out(paths, generated, backing, &mut temp_dirs, &scratch_rights, proc)?;
        let pids = if assessment.own_pids() { libc::CLONE_NEWPID } else { 0 };
        let (ids, new) = match session {
            Some(_) => (IdMaps::Inherited, pids),
            None => (IdMaps::for_user(other_user), pids | libc::CLONE_NEWUSER | libc::CLONE_NEWIPC),
        };
        let namespaces = Namespaces {
            ids,
            new,
            network: (assessment.own_network() && session.is_none()).then(Default::default),
            streams: std::mem::take(&mut connections.read_only).into(),
            steps: layout.steps.into(),
        };
        (Some(namespaces), layout.scratch, root.map_or(Path::new("/"), |root| &root.at))
    } else {
        let (path, directory) = match &session {
            Some(shared) => (shared.dir.clone(), shared.dir_fd.as_fd()),
            None => own_temp(&mut temp_dirs, other_user)?,
        };
        let allowed = confinement.ruleset.allow(directory.as_raw_fd(), scratch_rights(&path));
        allowed.map_err(io::Error::from)?;
        (None, vec![path], Path::new("."))
    };
    // Choose `TMPDIR`. Use `/dev/shm` instead of `/tmp` if the host's `/tmp` is granted, or if
    // rules apply in the private `/tmp`, which would keep the command from binding sockets there.
    let earlier =
        session.as_ref().and_then(|shared| shared.home.get()).filter(|it| scratch.contains(it));
    let free =
        || scratch.iter().rfind(|at| with_rules.is_none_or(|view| view.is_free_of_rules(at)));
    let temp = earlier.or_else(free).or(scratch.last()).map_or(Path::new("/tmp"), |temp| temp);
    match (&session, &mut namespaces) {
        // The host's /tmp and /dev/shm are both granted, so there is no private directory.
        _ if scratch.is_empty() => {}
        (Some(shared), _) => {
            shared.home.get_or_init(|| temp.to_owned());
            shared.make_files(&request.environment, temp)?;
        }
        (None, Some(Namespaces { steps, .. })) => {
            layout::add_private_files(steps, temp, request.environment.files_in(temp))?
        }
        (None, None) => {
            make_files(temp, &request.environment.files_in(temp)).map_err(io::Error::from)?
        }
    }
    let network = gateway.as_ref().map(Gateway::for_broker);
    let broker = view.map(|view| {
        let (loopback, siblings) =
            session.as_ref().map(|it| (it.loopback.clone(), it.siblings.clone())).unzip();
        let surroundings = Surroundings { scratch: &scratch, network, loopback, siblings };
        Broker::start(view, assessment, streams, &connections.handles, surroundings)
    });
    let (mut broker, link) = broker.transpose()?.unzip();
    let child = ExecConfig {
        confinement,
        broker: link,
        streams: connections.descriptors(),
        terminal: streams.terminal.as_ref().map(AsRawFd::as_raw_fd),
        cgroup: cgroup.as_ref().and_then(|made| Some(made.as_ref().ok()?.as_raw_fd())),
        user: other_user.map(|user| (user.uid, user.gid)),
        limits: resource_limits(&CommandLimits {
            file_size: plan.max_file_size(),
            ..request.limits.clone()
        }),
        start: c_string(join(start, &plan.start))?.into(),
        program: (purpose == Purpose::Run)
            .then(|| program(request, temp, gateway.as_ref()))
            .transpose()?,
    };
    let root_path = root
        .filter(|_| base.has_overlays())
        .map(|root| c_string(&root.host).map(Into::into))
        .transpose()?;
    let root = root.and_then(|root| Some(root.handle.as_ref()?.as_fd().as_raw_fd()));
    let now = sys::clock_monotonic().map_err(io::Error::from)?;
    let nanoseconds = plan.time_left().map(|left| left.as_nanos().try_into().unwrap_or(u64::MAX));
    let deadline = nanoseconds.map(|left| now.saturating_add(left));
    let temp_dirs: HostBox<[_]> = temp_dirs.0.into();
    let confinement = (namespaces.is_none())
        .then(|| keeper_confinement::build(assessment.abi, &temp_dirs))
        .transpose()?;
    let link = gateway.as_ref().and_then(Gateway::for_keeper);
    let link = link.map(|(socket, proxy_port)| GatewayLink { socket, proxy_port });
    let config = KeeperConfig {
        namespaces,
        confinement,
        root,
        root_path,
        session: session.as_ref().map(|shared| shared.ending()),
        gateway: link,
        child,
        deadline,
        temp_dirs,
    };
    match Process::start(config, &joined, |keeper| {
        broker.iter().for_each(|it| it.set_keeper(keeper))
    }) {
        Ok(mut process) => {
            broker.iter_mut().for_each(Broker::launch_is_over);
            process.broker = broker;
            process.gateway = gateway;
            process.base = Some(Box::new(std::panic::AssertUnwindSafe(base.clone())));
            plan.session.iter().try_for_each(|it| it.state.add(&process))?;
            Ok((process, enforcement))
        }
        Err(StartError::Other(cause)) => Err(cause.into()),
        Err(StartError::Keeper(SetupFailure { stage, errno }, path)) => {
            // If the broker failed to start, report the broker's error. The child saw only a closed
            // socket.
            let stopped = broker.as_mut().map(Broker::stop).transpose();
            let (refusals, error) = match stopped {
                Ok(refusals) => (refusals.unwrap_or_default(), io::Error::from(errno)),
                Err(error) => (Refusals::default(), error),
            };
            Err(match stage {
                Stage::Named(step) => LaunchError::SetUp { step: step.into(), error },
                Stage::Mount(_) => {
                    let step = format!("mount {:?}", path.unwrap_or_default());
                    LaunchError::SetUp { step, error }
                }
                // The keeper could not reopen this stream on a read-only mount. The program has not
                // run yet, so launch again with the original stream. That attempt reports the
                // guarantees that the original stream breaks, or fails if they are required.
                Stage::Stream(index) => {
                    reopen_failed[index] = true;
                    drop(gateway);
                    return start_with(assessment, base, streams, purpose, reopen_failed);
                }
                Stage::WorkingDirectory => {
                    let message = format!("cannot enter the working directory: {error}");
                    system_failure(io::ErrorKind::InvalidInput, message).into()
                }
                Stage::Listener => no_listener(&error).of_broker().into(),
                Stage::Tracer => no_tracer(&error).of_broker().into(),
                Stage::Execute => match refusals
                    .listed
                    .iter()
                    .find(|refusal| refusal.kind() == ErrorKind::PolicyDenied)
                {
                    Some(refusal) => {
                        Cause::new(ErrorKind::PermissionDenied, refusal.to_string()).into()
                    }
                    None => lookup::explain(error, request, paths).into(),
                },
            })
        }
    }
}

fn no_tracer(error: &io::Error) -> Obstacle {
    Obstacle::new(
        format!("cannot trace the command, which keeps signals from failing its calls: {error}"),
        "let the container's seccomp profile pass ptrace",
    )
}

fn no_listener(error: &io::Error) -> Obstacle {
    match error.raw_os_error() {
        Some(libc::EBUSY) => Obstacle::new(
            "this process has a seccomp listener already, as inside another sandbox",
            "run it outside that",
        ),
        _ => Obstacle::new(
            format!("cannot install a seccomp listener: {error}"),
            "use Linux 5.19 or later",
        ),
    }
}

/// Takes the rights of a Landlock rule and the directory that it applies to, and returns the rights
/// that the command keeps when the broker performs its changes.
type Reduce<'a> = &'a dyn Fn(AccessFs, &Path) -> AccessFs;

fn confinement(
    assessment: &Assessment<'_>,
    streams: &Connections<'_>,
    sockets: SocketScope,
    reduce: Reduce<'_>,
    has_broker: bool,
    broker_makes_changes: bool,
) -> Result<Confinement, Cause> {
    let Assessment { tier, abi, plan, paths } = *assessment;
    let in_namespaces = tier == Tier::Namespaces;
    let brokers_tcp = sockets.shares_loopback;
    let ruleset = match assessment.own_network() {
        true => Ruleset::in_network_namespace(abi),
        false if brokers_tcp => Ruleset::without_ip(abi),
        false => Ruleset::new(abi),
    };
    let ruleset = ruleset.map_err(io::Error::from)?;
    let is_masked = |allowed: &AllowedPath<'_>| {
        allowed
            .subpath_rules
            .first()
            .is_some_and(|all| all.protection == Protection::Mask && all.path == Path::new(""))
    };
    // With namespaces, a single Landlock rule on the new root allows all reading, so only writable
    // paths need rules of their own.
    let needs_rule =
        |allowed: &&AllowedPath<'_>| !in_namespaces || allowed.access == AccessMode::Write;
    for allowed in paths.list.iter().filter(needs_rule).filter(|allowed| !is_masked(allowed)) {
        let (rights, at) =
            (AccessFs::of(allowed), if in_namespaces { &allowed.at } else { &allowed.host });
        ruleset.allow_path(
            allowed,
            if allowed.origin == GrantOrigin::System { rights } else { reduce(rights, at) },
        )?;
    }
    let mut host_mounts = !in_namespaces;
    for stream in &streams.handles {
        let file_type =
            FileType::from_raw_mode(rustix::fs::fstat(stream).map_err(io::Error::from)?.st_mode);
        if file_type.is_dir() {
            let why = "a directory as a standard stream would lead past the sandbox's mounts";
            return Err(invalid(why.into()));
        }
        host_mounts |= file_type.is_file();
        ruleset.allow_reopening(stream.as_fd(), file_type)?;
    }
    let filter = seccomp::filter(FilterOptions {
        abi,
        visible_pids: if assessment.own_pids() {
            VisiblePids::Keeper
        } else {
            VisiblePids::HostAndKeeper
        },
        shares_ipc: !in_namespaces,
        host_mounts,
        has_broker,
        refuses_setid: !broker_makes_changes && assessment.can_leave_files(),
        ip_sockets: in_namespaces || plan.request.network || brokers_tcp,
        unix_sockets: sockets.unix != UnixCheck::Refused,
    });
    Ok(Confinement { ruleset, filter })
}

fn own_temp(
    temp_dirs: &mut TempDirs,
    owner: Option<User>,
) -> Result<(PathBuf, BorrowedFd<'_>), Cause> {
    let kind = if owner.is_some() { DirKind::OthersTemp } else { DirKind::Temp };
    let (path, directory) = temp_dirs.add_in_temp_dir(kind)?;
    owner.iter().try_for_each(|owner| owner.take_ownership(directory))?;
    Ok((path, directory))
}

#[allow(clippy::unnecessary_cast, reason = "the C libraries differ in the type of a resource")]
fn resource_limits(limits: &CommandLimits) -> HostBox<[(u32, u64, u64)]> {
    [
        // Put the hard limit one second above the soft limit, so that the command dies of `SIGXCPU`
        // rather than `SIGKILL` and its exit status shows the cause.
        limits.cpu_seconds.map(|time| (libc::RLIMIT_CPU as u32, time, time.saturating_add(1))),
        limits.file_size.map(|size| (libc::RLIMIT_FSIZE as u32, size, size)),
        limits.open_files.map(|count| (libc::RLIMIT_NOFILE as u32, count, count)),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn program(
    request: &CommandRequest,
    temp: &Path,
    gateway: Option<&Gateway>,
) -> Result<Program, Cause> {
    let candidates = lookup::candidates(&request.program, &request.environment.search_path());
    let arguments = std::iter::once(&request.program).chain(&request.arguments);
    let assignment = |(mut name, value): (OsString, OsString)| {
        name.push("=");
        name.push(value);
        c_string(name)
    };
    let mut environment = request.environment.clone();
    environment.extra.extend(gateway.into_iter().flat_map(Gateway::variables));
    let variables = environment.variables(temp).into_iter().map(assignment);
    Ok(Program {
        candidates: candidates
            .iter()
            .map(|path| Ok(c_string(path)?.into()))
            .collect::<Result<_, Cause>>()?,
        arguments: arguments.map(c_string).collect::<Result<_, Cause>>()?,
        environment: variables.collect::<Result<_, Cause>>()?,
    })
}
