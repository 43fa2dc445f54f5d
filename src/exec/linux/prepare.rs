//! Turns a plan into a keeper's orders for one tier, and starts it.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::assess::Assessment;
use super::first::{Confinement, First, Program};
use super::keeper::{Namespaces, Orders};
use super::landlock::{Rights, Ruleset};
use super::leftovers::{Kind, Leftovers};
use super::process::{Process, StartError};
use super::raw::{self, Strings};
use super::report::{Failure, Stage};
use super::seccomp::{self, Company, Needs};
use super::streams::Connections;
use super::{c_string, cgroup, view};
use crate::ErrorKind;
use crate::error::Cause;
use crate::exec::command::invalid;
use crate::exec::places::{Cut, Place, join};
use crate::exec::plan::{Access, Limits, Request};
use crate::exec::stdio::Streams;
use crate::exec::{Enforcement, Guarantee, Tier, lookup};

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

/// Whether to run the program, or to stop just short of that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Run,
    Trial,
}

pub(super) fn start(
    assessment: &Assessment<'_>,
    streams: &Streams,
    purpose: Purpose,
) -> Result<(Process, Enforcement), LaunchError> {
    start_with(assessment, streams, purpose, [false; 3])
}

/// `stuck` says which streams have turned out to be bound to the host's mounts.
fn start_with(
    assessment: &Assessment<'_>,
    streams: &Streams,
    purpose: Purpose,
    mut stuck: [bool; 3],
) -> Result<(Process, Enforcement), LaunchError> {
    let Assessment { tier, plan, places, .. } = *assessment;
    let request = plan.request;
    let mut leftovers = Leftovers::default();

    let mut connections = Connections::new(streams, assessment, stuck)?;
    let mut verdicts = assessment.verdicts();
    connections.amend(&mut verdicts);
    let cgroup =
        request.limits.need_cgroup().then(|| cgroup::create(&request.limits, &mut leftovers));
    if let Some(made) = &cgroup {
        verdicts.push((Guarantee::ResourceLimits, made.as_ref().map(drop).map_err(Clone::clone)));
    }
    let enforcement = Enforcement::new(tier, verdicts);
    if purpose == Purpose::Run {
        request.requirements.check(&enforcement)?;
    }

    let confinement = confinement(assessment, &connections)?;
    let root = places.mounts().next();
    let (namespaces, temp, start) = if tier == Tier::Namespaces {
        let own_network = assessment.own_network();
        let view = view::lay_out(places, own_network, &mut leftovers)?;
        let namespaces = Namespaces {
            user_map: format!("{0} {0} 1", rustix::process::geteuid().as_raw()),
            group_map: format!("{0} {0} 1", rustix::process::getegid().as_raw()),
            network: own_network.then(Default::default),
            streams: std::mem::take(&mut connections.read_only),
            steps: view.steps,
        };
        (Some(namespaces), view.temp, root.map_or(Path::new("/"), |root| &root.at))
    } else {
        (None, host_temp(&confinement.ruleset, &mut leftovers)?, Path::new("."))
    };
    let first = First {
        confinement,
        streams: connections.descriptors(),
        terminal: streams.terminal.as_ref().map(AsRawFd::as_raw_fd),
        cgroup: cgroup.as_ref().and_then(|made| Some(made.as_ref().ok()?.as_raw_fd())),
        limits: resource_limits(&request.limits),
        start: c_string(join(start, &plan.start))?,
        program: (purpose == Purpose::Run).then(|| program(request, &temp)).transpose()?,
    };
    let root = root.and_then(|root| Some(root.handle.as_ref()?.as_fd().as_raw_fd()));
    let now = raw::now().map_err(io::Error::from)?;
    let deadline = plan.time_left().map(|left| now.saturating_add(left));
    match Process::start(Orders { namespaces, root, first, deadline, leftovers }) {
        Ok(process) => Ok((process, enforcement)),
        Err(StartError::Host(error)) => Err(error.into()),
        Err(StartError::Keeper(Failure { stage, errno }, path)) => {
            let error = io::Error::from(errno);
            Err(match stage {
                Stage::Named(step) => LaunchError::SetUp { step: step.into(), error },
                Stage::View(_) => {
                    let step = format!("mount {:?}", path.unwrap_or_default());
                    LaunchError::SetUp { step, error }
                }
                // Nothing has run, and the next try reports the stream's gaps or is refused for them.
                Stage::Stream(index) => {
                    stuck[index] = true;
                    return start_with(assessment, streams, purpose, stuck);
                }
                Stage::WorkingDirectory => {
                    invalid(format!("cannot enter the working directory: {error}")).into()
                }
                Stage::Execute => lookup::explain(error, request, places).into(),
            })
        }
    }
}

fn confinement(assessment: &Assessment<'_>, streams: &Connections<'_>) -> io::Result<Confinement> {
    let Assessment { tier, abi, plan, places } = *assessment;
    let apart = tier == Tier::Namespaces;
    let ruleset = Ruleset::new(abi)?;
    let is_hidden = |place: &Place<'_>| {
        place.carves.first().is_some_and(|all| all.cut == Cut::Hide && all.path == Path::new(""))
    };
    // In a new root, one rule lets everything be read.
    let needs_rule = |place: &&Place<'_>| !apart || place.access == Access::Write;
    for place in places.list.iter().filter(needs_rule).filter(|place| !is_hidden(place)) {
        ruleset.allow_place(place)?;
    }
    let mut host_mounts = !apart;
    for stream in &streams.handles {
        let file_type = FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode);
        if file_type.is_dir() {
            let why = "a folder as a standard stream would lead past the sandbox's mounts";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        host_mounts |= file_type.is_file();
        ruleset.allow_reopening(stream.as_fd(), file_type)?;
    }
    let filter = seccomp::filter(Needs {
        abi,
        company: if apart { Company::Keeper } else { Company::HostAndKeeper },
        host_mounts,
        ip_sockets: apart || plan.request.network,
        unix_sockets: assessment.unix_sockets(),
    });
    Ok(Confinement { ruleset, filter })
}

fn host_temp(ruleset: &Ruleset, leftovers: &mut Leftovers) -> Result<PathBuf, Cause> {
    let parent = std::env::temp_dir();
    let (path, folder) = leftovers.add(&parent, Kind::Temp).map_err(|error| {
        Cause::new(ErrorKind::Other, format!("cannot make a folder in {parent:?}: {error}"))
    })?;
    ruleset.allow(folder.as_raw_fd(), Rights::SCRATCH).map_err(io::Error::from)?;
    Ok(path)
}

#[allow(clippy::unnecessary_cast, reason = "the C libraries differ in the type of a resource")]
fn resource_limits(limits: &Limits) -> Vec<(u32, u64, u64)> {
    [
        // A second's grace after `SIGXCPU`, so that the status tells the cause.
        limits.cpu_seconds.map(|time| (libc::RLIMIT_CPU as u32, time, time.saturating_add(1))),
        limits.file_size.map(|size| (libc::RLIMIT_FSIZE as u32, size, size)),
        limits.open_files.map(|count| (libc::RLIMIT_NOFILE as u32, count, count)),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn program(request: &Request, temp: &Path) -> Result<Program, Cause> {
    let candidates = lookup::candidates(&request.program, &request.environment.search_path());
    let arguments = std::iter::once(&request.program).chain(&request.arguments);
    let assignment = |(mut name, value): (OsString, OsString)| {
        name.push("=");
        name.push(value);
        c_string(name)
    };
    let variables = request.environment.variables(temp).into_iter().map(assignment);
    Ok(Program {
        candidates: candidates.iter().map(c_string).collect::<Result<_, Cause>>()?,
        arguments: Strings::new(arguments.map(c_string).collect::<Result<_, Cause>>()?),
        environment: Strings::new(variables.collect::<Result<_, Cause>>()?),
    })
}
