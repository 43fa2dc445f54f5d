//! Which guarantees a tier gives to a command on this kernel.

use std::path::Path;

use super::landlock::Abi;
use crate::exec::allowed::{AllowedPath, AllowedPaths, NodeType};
use crate::exec::guarantee::{Availability, Requirement};
use crate::exec::plan::{AccessMode, GrantOrigin, Plan};
use crate::exec::{Enforcement, Guarantee, Obstacle, Tier};

/// The facts about a command's rules that its guarantees depend on.
#[derive(Clone, Copy)]
pub(super) struct RuleSummary {
    pub(super) denies: bool,
    pub(super) applies_in_grants: bool,
}

const CANNOT_MOVE: &str = "Landlock cannot show a directory at another path";

fn needs_namespaces(tier: Tier, cause: &'static str) -> Availability {
    match tier {
        Tier::Namespaces => Ok(()),
        _ => Err(Obstacle::new(cause, "use the namespaces tier (`beneath doctor` says how)")),
    }
}

/// Whether `/proc/thread-self/children` is usable. A keeper that is not pid 1 needs that file to
/// find the processes that it must kill.
#[allow(clippy::disallowed_methods, reason = "it looks at this process in /proc")]
fn lists_children() -> bool {
    let own = rustix::fs::readlink("/proc/self", []).ok();
    own.is_some_and(|own| own.to_bytes() == std::process::id().to_string().as_bytes())
        && rustix::fs::access("/proc/thread-self/children", rustix::fs::Access::READ_OK).is_ok()
}

fn may_be_socket(allowed: &AllowedPath<'_>) -> bool {
    let stat = allowed.handle.as_ref().and_then(|handle| rustix::fs::fstat(handle).ok());
    stat.is_none_or(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFSOCK)
}

/// Adds to `plain` the guarantees that matter only for a sandbox with path rules or mounts, so that
/// a probe of the host can report whether they are available.
pub(super) fn with_rules_and_mounts(plain: Enforcement, broker: Availability) -> Enforcement {
    let tier = plain.tier();
    plain
        .with(Guarantee::PathRules, subpath_rules(tier, &broker))
        .with(Guarantee::Mounts, needs_namespaces(tier, CANNOT_MOVE))
        .with(Guarantee::CustomRules, broker.clone())
        .with(Guarantee::LiveRules, broker)
}

/// Whether rules for paths inside a granted directory can be enforced. Landlock cannot deny a part
/// of such a directory, so this needs mounts or the broker.
fn subpath_rules(tier: Tier, broker: &Availability) -> Availability {
    if tier == Tier::Namespaces { Ok(()) } else { broker.clone() }
}

pub(super) struct Assessment<'a> {
    pub(super) tier: Tier,
    pub(super) abi: Abi,
    pub(super) plan: &'a Plan<'a>,
    pub(super) paths: &'a AllowedPaths<'a>,
}

impl Assessment<'_> {
    fn has_namespaces(&self) -> bool {
        self.tier == Tier::Namespaces
    }

    /// Whether the command may write to the sandbox or to a grant, where files outlive the command.
    pub(super) fn can_leave_files(&self) -> bool {
        let mut granted = self.paths.list.iter().filter(|it| it.origin != GrantOrigin::System);
        granted.any(|allowed| allowed.access == AccessMode::Write)
    }

    /// Whether the command has a pid namespace to itself. A session's commands share one pid
    /// namespace if possible, so that they can signal each other. Sharing requires
    /// `LANDLOCK_SCOPE_SIGNAL` and the broker, which keep the commands from signalling the keepers
    /// in that namespace.
    pub(super) fn own_pids(&self) -> bool {
        let can_share = || self.abi.has_scopes() && self.plan.broker.is_ok() && lists_children();
        self.has_namespaces() && !(self.plan.session.is_some() && can_share())
    }

    pub(super) fn own_network(&self) -> bool {
        self.has_namespaces() && !self.plan.request.network
    }

    /// Whether the command could connect to a Unix socket outside the sandbox, if it were allowed
    /// to create Unix sockets.
    pub(super) fn sockets_leak(&self) -> bool {
        // A read-only grant can expose a socket, because `connect` works on a read-only mount.
        let shown_read_only = |allowed: &AllowedPath<'_>| {
            allowed.access == AccessMode::Read
                && allowed.origin != GrantOrigin::System
                && (allowed.node_type == NodeType::Dir || may_be_socket(allowed))
        };
        let by_path = || !self.has_namespaces() || self.paths.list.iter().any(shown_read_only);
        (!self.abi.governs_socket_paths() && by_path())
            || !(self.own_network() || self.abi.has_scopes())
    }

    pub(super) fn waives_outside_sockets(&self) -> bool {
        self.plan.request.requirements.is(Guarantee::OutsideSockets, Requirement::Waived)
    }

    /// Returns the availability of each guarantee except `resource-limits`, which is checked by
    /// creating the cgroup.
    pub(super) fn guarantees(&self, rules: RuleSummary) -> Vec<(Guarantee, Availability)> {
        let mut guarantees = self.plan.common_guarantees();
        guarantees.extend([
            (Guarantee::FileContents, Ok(())),
            (Guarantee::FileMetadata, self.file_metadata()),
            (Guarantee::OutsideSockets, self.outside_sockets()),
            (Guarantee::OutsideProcesses, self.outside_processes()),
            (Guarantee::TreeKill, self.tree_kill()),
        ]);
        guarantees.extend(
            self.path_rules(rules).map(|availability| (Guarantee::PathRules, availability)),
        );
        guarantees.extend(self.mounts().map(|availability| (Guarantee::Mounts, availability)));
        if rules.denies {
            guarantees.push((Guarantee::ExecRules, self.exec_rules()));
        }
        guarantees
    }

    fn exec_rules(&self) -> Availability {
        if self.plan.broker.is_ok() {
            return Ok(());
        }
        self.needs_namespaces("Landlock cannot deny a part of a granted directory")
    }

    fn needs_namespaces(&self, cause: &'static str) -> Availability {
        needs_namespaces(self.tier, cause)
    }

    fn file_metadata(&self) -> Availability {
        self.needs_namespaces(match self.plan.broker {
            Ok(()) => "Landlock does not govern stat",
            Err(_) => "Landlock does not govern stat, chmod, utime or attributes",
        })
    }

    fn outside_sockets(&self) -> Availability {
        if self.sockets_leak() && self.waives_outside_sockets() {
            let cause = "this kernel cannot tell the command's own sockets from others";
            return Err(Obstacle::new(cause, "use Linux 7.1 or later, or drop the waiver"));
        }
        Ok(())
    }

    fn outside_processes(&self) -> Availability {
        let shows_processes =
            |allowed: &AllowedPath<'_>| Path::new("/proc").starts_with(&allowed.host);
        if !self.abi.has_scopes() {
            self.needs_namespaces("before Linux 6.12, Landlock does not govern signals")
        } else if self.paths.list.iter().any(shows_processes) {
            self.needs_namespaces("the host's /proc is granted")
        } else {
            Ok(())
        }
    }

    fn tree_kill(&self) -> Availability {
        if self.has_namespaces() || lists_children() {
            return Ok(());
        }
        let cause = "/proc does not list this process's children";
        Err(Obstacle::new(cause, "mount /proc, on a kernel with CONFIG_PROC_CHILDREN"))
    }

    fn path_rules(&self, rules: RuleSummary) -> Option<Availability> {
        let mount_plan = &self.plan.mount_plan;
        let inside_writable = |inner: &AllowedPath<'_>| {
            let holds = |outer: &AllowedPath<'_>| inner.host.starts_with(&outer.host);
            inner.access == AccessMode::Read
                && self
                    .paths
                    .mounts()
                    .any(|outer| outer.access == AccessMode::Write && holds(outer))
        };
        let has_subpath_rules =
            self.paths.list.iter().any(|allowed| !allowed.subpath_rules.is_empty())
                || self.paths.mounts().any(inside_writable)
                || mount_plan.mounts.iter().any(|mount| mount.needs.protects);
        if rules.applies_in_grants {
            return Some(self.plan.broker.clone());
        }
        if has_subpath_rules {
            return Some(subpath_rules(self.tier, &self.plan.broker));
        }
        let has_rules = mount_plan.mounts.iter().any(|mount| mount.needs.has_patterns);
        (has_rules || !mount_plan.guarded.is_empty()).then_some(Ok(()))
    }

    fn mounts(&self) -> Option<Availability> {
        let mut others = self.paths.mounts().skip(1).peekable();
        others.peek()?;
        if others.all(|mount| mount.at == mount.host) {
            return Some(Ok(()));
        }
        Some(self.needs_namespaces(CANNOT_MOVE))
    }
}
