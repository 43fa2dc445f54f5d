//! Everything about one launch that is the same on every platform.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::environment::Environment;
use super::guarantee::{Availability, Guarantee, Obstacle, Requirement, Requirements, Tier};
use super::os::SessionState;
use crate::exec::rules::MountPlan;
use crate::vfs::policy::{Needs, QuotaNeed};

/// What the caller asked for.
#[derive(Clone, Debug, Default)]
pub(super) struct CommandRequest {
    pub(super) program: OsString,
    pub(super) arguments: Vec<OsString>,
    pub(super) environment: Environment,
    pub(super) grants: Vec<Grant>,
    /// The write grants whose changes are discarded, as the caller spelled them.
    pub(super) disposable: Vec<PathBuf>,
    pub(super) network: bool,
    pub(super) network_grants: NetworkGrants,
    pub(super) limits: CommandLimits,
    pub(super) tier: Option<Tier>,
    pub(super) requirements: Requirements,
    pub(super) no_broker: bool,
    /// The user to run as. `None` keeps the host's user.
    pub(super) user: Option<User>,
}

/// The parts of the network that the caller asked for.
#[derive(Clone, Debug, Default)]
pub(super) struct NetworkGrants {
    /// The allowed hosts, as the caller spelled them.
    pub(super) hosts: Vec<String>,
    pub(super) ports: BTreeSet<u16>,
}

impl NetworkGrants {
    pub(super) fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.ports.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct User {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

/// A request, joined with the sandbox's state at the moment of launch.
#[derive(Debug)]
pub(super) struct Plan<'a> {
    pub(super) request: &'a CommandRequest,
    pub(super) mount_plan: MountPlan<'a>,
    /// Where the command starts: relative to the root, or absolute in a tree outside it.
    pub(super) start: PathBuf,
    pub(super) deadline: Option<Instant>,
    /// `Ok` if the launch may use the broker. In that case the sandbox's tree was not scanned, so
    /// `mount_plan` does not list the entries that patterns match.
    pub(super) broker: Availability,
    /// A random ID that appears in each of the command's audit records.
    pub(super) id: u64,
    pub(super) session: Option<&'a Membership>,
}

/// A command's link to its session.
#[derive(Clone, Debug, Default)]
pub(super) struct Membership {
    pub(super) state: Arc<SessionState>,
    /// The ports that are published for as long as the session lasts.
    pub(super) ports: BTreeSet<u16>,
}

#[derive(Clone, Debug)]
pub(super) struct Grant {
    pub(super) path: PathBuf,
    pub(super) access: AccessMode,
    pub(super) origin: GrantOrigin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AccessMode {
    Read,
    Write,
}

/// Why a command may reach a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GrantOrigin {
    Sandbox,
    Caller,
    /// A grant that the library adds, for example for a toolchain. It is skipped without an error
    /// if its path does not exist or the sandbox denies it.
    Optional,
    System,
}

#[derive(Clone, Debug, Default)]
pub(super) struct CommandLimits {
    pub(super) cpu_seconds: Option<u64>,
    pub(super) file_size: Option<u64>,
    pub(super) open_files: Option<u64>,
    pub(super) memory: Option<u64>,
    pub(super) processes: Option<u64>,
    pub(super) cgroup: Option<PathBuf>,
}

impl CommandLimits {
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

    /// Returns the guarantees whose availability is the same in every tier.
    pub(super) fn common_guarantees(&self) -> Vec<(Guarantee, Availability)> {
        let mut guarantees = Vec::new();
        let mut add = |name, availability| guarantees.push((name, availability));
        if !self.request.network {
            add(Guarantee::Network, Ok(()));
        } else if self.request.requirements.is(Guarantee::Network, Requirement::Required) {
            add(Guarantee::Network, Err(Obstacle::new("it was granted", "drop the grant")));
        }
        let any =
            |test: fn(Needs) -> bool| self.mount_plan.mounts.iter().any(|mount| test(mount.needs));
        if any(Needs::has_custom_rules) {
            add(Guarantee::CustomRules, self.broker.clone());
        }
        match self.mount_plan.mounts.iter().filter_map(|mount| mount.needs.quota).max() {
            Some(QuotaNeed::Bytes) => {
                let cause = "what a command writes to an open file cannot be counted";
                let remedy = "use a handle without a quota on bytes";
                add(Guarantee::Quotas, Err(Obstacle::new(cause, remedy)));
            }
            Some(QuotaNeed::Entries) => add(Guarantee::Quotas, self.broker.clone()),
            Some(QuotaNeed::FileSize) => add(Guarantee::Quotas, Ok(())),
            None => {}
        }
        if any(|needs| needs.denies || needs.protects)
            || self.request.requirements.is(Guarantee::LiveRules, Requirement::Required)
        {
            add(Guarantee::LiveRules, self.broker.clone());
        }
        guarantees
    }

    /// Returns the limit on file size: the lowest of the command's own limit and the quotas of the
    /// writable mounts.
    pub(super) fn max_file_size(&self) -> Option<u64> {
        let writable = self.mount_plan.mounts.iter().filter(|mount| !mount.read_only);
        let of_policies =
            writable.filter_map(|mount| mount.mount.restrictions.quotas().max_file_size());
        of_policies.chain(self.request.limits.file_size).min()
    }
}
