//! Launches commands on Linux, and chooses between the `namespaces` and `landlock` tiers.
//!
//! ```text
//! host thread   assess → prepare (layout, landlock, seccomp, cgroup) → process
//!   broker      threads that make the command's path-based system calls, if it needs them
//!   keeper      enters the namespaces, builds the root, then supervises and kills the processes
//!     child     confines itself and becomes the command
//! ```
//!
//! The keeper and its child run only the code in [`child`].

#![allow(unsafe_code, reason = "the launcher makes raw system calls")]

mod assess;
mod base;
mod bpf;
mod broker;
mod cgroup;
mod child;
mod convert;
mod holder;
mod keeper_confinement;
mod landlock;
mod layout;
mod overlays;
mod prepare;
mod process;
mod seccomp;
mod session;
mod setid;
mod spawn;
mod streams;
mod system;
mod temp_dirs;
mod user;
mod wrap;

use std::ffi::{CString, OsStr};
use std::io;
use std::sync::OnceLock;

use self::assess::Assessment;
use self::base::Base;
pub(super) use self::broker::check_host as check_broker;
use self::child::ids::MAP_IDS;
use self::landlock::Abi;
#[cfg(feature = "branch")]
pub(crate) use self::overlays::{OverlayDirs, Overlays};
use self::prepare::Purpose;
use self::process::LaunchError;
pub(super) use self::process::{Process, SignalSender};
pub(super) use self::session::SessionState;
pub(super) use self::system::system_paths;
pub(crate) use self::wrap::confine_std;
use super::allowed::AllowedPaths;
use super::error::{invalid, system_failure};
use super::guarantee::{Availability, Requirement};
use super::plan::{CommandLimits, CommandRequest, Plan};
use super::stdio::Streams;
use super::{Enforcement, Guarantee, Obstacle, Stdio, Support, Tier};
use crate::error::Cause;

/// A `Box` that the host allocates and frees, and that [`child`] only reads. `.ci/no-std` builds
/// `child` with this alias replaced by a type that implements only `Deref`.
type HostBox<T> = Box<T>;

/// Like [`HostBox`], for memory that [`child`] shares with the broker.
type HostArc<T> = std::sync::Arc<T>;

/// Whether the `namespaces` tier works on this host. It is decided once per process, so that a
/// command cannot force later commands into the weaker tier by making their set-up fail.
static NAMESPACES: OnceLock<Availability> = OnceLock::new();

pub(super) fn supported() -> Result<(), Cause> {
    Ok(())
}

pub(super) fn launch(plan: &Plan<'_>, streams: &Streams) -> Result<(Process, Enforcement), Cause> {
    let abi = Abi::detect().map_err(|obstacle| obstacle.refusal(Guarantee::FileContents))?;
    let mut paths = AllowedPaths::new(&plan.mount_plan, &plan.request.grants)?;
    system::add_to(&mut paths, plan.request.network);
    let chosen = plan.request.tier.or_else(|| plan.session?.state.tier());
    let mut tier = match (chosen, NAMESPACES.get()) {
        (Some(Tier::Seatbelt), _) => {
            let obstacle = Obstacle::new("it is a part of macOS", "choose another tier");
            return Err(obstacle.refusal("the seatbelt tier"));
        }
        (Some(tier), _) => tier,
        (None, Some(Err(_))) => Tier::Landlock,
        (None, _) => Tier::Namespaces,
    };
    loop {
        let started = Base::enter(plan, tier, abi, &mut paths).and_then(|base| {
            prepare::start(
                &Assessment { tier, abi, plan, paths: &paths },
                &base,
                streams,
                Purpose::Run,
            )
        });
        let (step, error) = match started {
            Ok(started) => {
                if tier == Tier::Namespaces {
                    let _ = NAMESPACES.set(Ok(()));
                }
                return Ok(started);
            }
            Err(LaunchError::Other(cause)) => return Err(cause),
            Err(LaunchError::SetUp { step, error }) => (step, error),
        };
        // Use a dry run to find out whether the host blocks this tier, or whether only this command
        // failed.
        let availability = match (tier, NAMESPACES.get()) {
            (Tier::Namespaces, Some(settled)) => settled.clone(),
            (Tier::Namespaces, None) => {
                let availability = dry_run(tier, abi, CommandRequest::default())?.map(drop);
                NAMESPACES.get_or_init(|| availability).clone()
            }
            _ => dry_run(tier, abi, CommandRequest::default())?.map(drop),
        };
        match availability {
            Ok(()) => return Err(failed(&step, &error)),
            Err(_) if tier == Tier::Namespaces && chosen.is_none() => {
                tier = Tier::Landlock;
            }
            Err(obstacle) => return Err(obstacle.refusal(format_args!("the {tier} tier"))),
        }
    }
}

fn failed(step: &str, error: &io::Error) -> Cause {
    if error.raw_os_error() == Some(libc::ESTALE) {
        return Cause::TreeChanged;
    }
    let message = match undumpable(step, error) {
        Some(obstacle) => obstacle.to_string(),
        None => format!("cannot {step}: {error}"),
    };
    system_failure(io::ErrorKind::Other, message)
}

/// Explains a failure to write the id maps, if the cause is that the host is not dumpable. The
/// `uid_map` and `gid_map` files of such a process belong to root. Processes that share memory
/// share the dumpable flag, so the keeper cannot make itself dumpable without exposing the host to
/// debuggers.
fn undumpable(step: &str, error: &io::Error) -> Option<Obstacle> {
    use rustix::process::{DumpableBehavior, dumpable_behavior};
    let is_cause = step == MAP_IDS
        && error.raw_os_error() == Some(libc::EACCES)
        && dumpable_behavior().is_ok_and(|flag| flag != DumpableBehavior::Dumpable);
    is_cause.then(|| {
        Obstacle::new(
            format!("cannot {step}: this process is not dumpable, as after a change of user"),
            "start it as the user that it is to run as, or set PR_SET_DUMPABLE to 1",
        )
    })
}

/// Tests `tier` by setting it up in full, with no sandbox and no program. The inner `Err` means
/// that the tier is unavailable. The outer `Err` means that the test was inconclusive.
fn dry_run(
    tier: Tier,
    abi: Abi,
    request: CommandRequest,
) -> Result<Result<Enforcement, Obstacle>, Cause> {
    let broker = match request.requirements.is(Guarantee::LiveRules, Requirement::Required) {
        true => check_broker(),
        false => Err(Obstacle::new("a tier works without the broker", "ask for it")),
    };
    let plan = Plan {
        request: &request,
        mount_plan: Default::default(),
        start: "/".into(),
        deadline: None,
        broker,
        id: 0,
        session: None,
    };
    let mut paths = AllowedPaths::default();
    system::add_to(&mut paths, false);
    let null = Stdio::null();
    let (streams, _) = Streams::open([&null; 3], None)?;
    let assessment = Assessment { tier, abi, plan: &plan, paths: &paths };
    let (step, error) =
        match prepare::start(&assessment, &Base::default(), &streams, Purpose::DryRun) {
            Ok((_, enforcement)) => return Ok(Ok(enforcement)),
            Err(LaunchError::Other(cause)) => return Err(cause),
            Err(LaunchError::SetUp { step, error }) => (step, error),
        };
    if let Some(obstacle) = undumpable(&step, &error) {
        return Ok(Err(obstacle));
    }
    let remedy = match (tier, error.raw_os_error()) {
        (_, Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE)) => {
            return Err(failed(&step, &error));
        }
        (Tier::Landlock, _) => "let the container's seccomp profile pass that call",
        (_, Some(libc::ENOSPC)) => "raise the sysctl user.max_user_namespaces and its siblings",
        _ if step.contains("\"/proc\"") => {
            "unmask /proc, in Docker by --security-opt systempaths=unconfined"
        }
        _ => {
            "allow unprivileged user namespaces: on Ubuntu by an AppArmor profile with `userns,` \
             for this program, in a container by a seccomp profile that passes them"
        }
    };
    Ok(Err(Obstacle::new(format!("cannot {step}: {error}"), remedy)))
}

fn probe_broker(tier: Tier, abi: Abi) -> Availability {
    check_broker()?;
    let mut request = CommandRequest::default();
    request.requirements.set(Guarantee::LiveRules, Requirement::Required);
    match dry_run(tier, abi, request) {
        Ok(outcome) => outcome.map(drop),
        Err(Cause::NoBroker(obstacle)) => Err(Obstacle::new(obstacle.0, obstacle.1)),
        Err(cause) => Err(Obstacle::new(cause.to_string(), "fix that and try again")),
    }
}

pub(super) fn probe() -> Support {
    let abi = Abi::detect();
    let dry_runs = [Tier::Namespaces, Tier::Landlock].map(|tier| {
        let generous = CommandLimits {
            memory: Some(1 << 30),
            processes: Some(64),
            ..CommandLimits::default()
        };
        let inconclusive =
            |cause: Cause| Err(Obstacle::new(cause.to_string(), "fix that and try again"));
        let attempt = |limits| {
            dry_run(tier, abi.clone()?, CommandRequest { limits, ..CommandRequest::default() })
                .unwrap_or_else(inconclusive)
        };
        // If the attempt with limits fails, retry without them: a cgroup that cannot be joined does
        // not make the tier unavailable.
        let outcome = attempt(generous).or_else(|obstacle| {
            Ok(attempt(CommandLimits::default())?.with(Guarantee::ResourceLimits, Err(obstacle)))
        });
        (tier, outcome)
    });
    let best = dry_runs.iter().find_map(|(_, outcome)| outcome.clone().ok());
    Support {
        enforcement: best.zip(abi.clone().ok()).map(|(best, abi)| {
            let broker = probe_broker(best.tier(), abi);
            assess::with_rules_and_mounts(best, broker)
        }),
        tiers: dry_runs.into_iter().map(|(tier, outcome)| (tier, outcome.map(drop))).collect(),
        landlock_abi: abi.ok().map(|abi| abi.0),
    }
}

fn c_string(text: impl AsRef<OsStr>) -> Result<CString, Cause> {
    CString::new(text.as_ref().as_encoded_bytes())
        .map_err(|_| invalid("a path, an argument or a variable holds a NUL".into()))
}
