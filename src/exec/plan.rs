//! Everything about one launch that is the same on every platform.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::environment::Environment;
use super::guarantee::{Availability, Guarantee, Obstacle, Requirement, Requirements, Tier};
use crate::exec::rules::MountPlan;

/// What the caller asked for.
#[derive(Clone, Debug, Default)]
pub(super) struct Request {
    pub(super) program: OsString,
    pub(super) arguments: Vec<OsString>,
    pub(super) environment: Environment,
    pub(super) grants: Vec<Grant>,
    pub(super) network: bool,
    pub(super) limits: Limits,
    pub(super) tier: Option<Tier>,
    pub(super) requirements: Requirements,
}

/// A request, joined with the sandbox's state at the moment of launch.
#[derive(Debug)]
pub(super) struct Plan<'a> {
    pub(super) request: &'a Request,
    pub(super) mount_plan: MountPlan<'a>,
    /// Where the command starts: relative to the root, or absolute in a tree outside it.
    pub(super) start: PathBuf,
    pub(super) deadline: Option<Instant>,
}

#[derive(Clone, Debug)]
pub(super) struct Grant {
    pub(super) path: PathBuf,
    pub(super) access: AccessMode,
    pub(super) origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AccessMode {
    Read,
    Write,
}

/// Why a command may reach a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Sandbox,
    Caller,
    /// A grant, such as a toolchain's, that is skipped if it is absent or denied.
    Optional,
    System,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Limits {
    pub(super) cpu_seconds: Option<u64>,
    pub(super) file_size: Option<u64>,
    pub(super) open_files: Option<u64>,
    pub(super) memory: Option<u64>,
    pub(super) processes: Option<u64>,
    pub(super) cgroup: Option<PathBuf>,
}

impl Limits {
    pub(super) fn need_cgroup(&self) -> bool {
        self.memory.is_some() || self.processes.is_some()
    }
}

/// How a command's main process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Exited(i32),
    Signalled(i32),
    TimedOut,
}

impl Plan<'_> {
    pub(super) fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// The guarantees that no tier can change.
    pub(super) fn common_guarantees(&self) -> Vec<(Guarantee, Availability)> {
        let mut guarantees = Vec::new();
        let mut add = |name, availability| guarantees.push((name, availability));
        if !self.request.network {
            add(Guarantee::Network, Ok(()));
        } else if self.request.requirements.is(Guarantee::Network, Requirement::Required) {
            add(Guarantee::Network, Err(Obstacle::new("it was granted", "drop the grant")));
        }
        if self.mount_plan.mounts.iter().any(|mount| mount.has_custom_rules) {
            let cause = "only the file API can check closures, and rules on links and host mounts";
            add(Guarantee::CustomRules, Err(Obstacle::new(cause, "use patterns")));
        }
        if self.mount_plan.mounts.iter().any(|mount| mount.has_quotas) {
            let cause = "a command's writes do not pass through the handle";
            add(Guarantee::Quotas, Err(Obstacle::new(cause, "use a handle without quotas")));
        }
        guarantees
    }
}
