//! Which guarantees a tier gives to a command on this kernel.

use std::path::Path;

use super::landlock::Abi;
use crate::exec::guarantee::{Stance, Verdict};
use crate::exec::places::{Place, Places, Shape};
use crate::exec::plan::{Access, Origin, Plan};
use crate::exec::{Enforcement, Guarantee, Obstacle, Tier};

const CANNOT_CARVE: &str = "Landlock cannot bar a part of a granted folder";
const CANNOT_MOVE: &str = "Landlock cannot show a folder at another path";

fn needs_namespaces(tier: Tier, cause: &'static str) -> Verdict {
    match tier {
        Tier::Namespaces => Ok(()),
        _ => Err(Obstacle::new(cause, "use the namespaces tier (`beneath doctor` says how)")),
    }
}

fn may_be_socket(place: &Place<'_>) -> bool {
    let stat = place.handle.as_ref().and_then(|handle| rustix::fs::fstat(handle).ok());
    stat.is_none_or(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFSOCK)
}

/// Adds the verdicts that a command would get if its sandbox had patterns and mounts.
pub(super) fn with_rules_and_mounts(plain: Enforcement) -> Enforcement {
    let tier = plain.tier();
    plain
        .with(Guarantee::PathRules, needs_namespaces(tier, CANNOT_CARVE))
        .with(Guarantee::Mounts, needs_namespaces(tier, CANNOT_MOVE))
}

pub(super) struct Assessment<'a> {
    pub(super) tier: Tier,
    pub(super) abi: Abi,
    pub(super) plan: &'a Plan<'a>,
    pub(super) places: &'a Places<'a>,
}

impl Assessment<'_> {
    fn has_namespaces(&self) -> bool {
        self.tier == Tier::Namespaces
    }

    pub(super) fn own_network(&self) -> bool {
        self.has_namespaces() && !self.plan.request.network
    }

    /// Whether a Unix socket could reach an outside one, were the command allowed to make any.
    fn sockets_leak(&self) -> bool {
        // A read-only mount does not keep a command from connecting.
        let shown_read_only = |place: &Place<'_>| {
            place.access == Access::Read
                && place.origin != Origin::System
                && (place.shape == Shape::Folder || may_be_socket(place))
        };
        let by_path = || !self.has_namespaces() || self.places.list.iter().any(shown_read_only);
        (!self.abi.governs_socket_paths() && by_path())
            || !(self.own_network() || self.abi.has_scopes())
    }

    pub(super) fn unix_sockets(&self) -> bool {
        !self.sockets_leak()
            || self.plan.request.requirements.is(Guarantee::OutsideSockets, Stance::Waived)
    }

    /// All but the verdict on resource limits, which is found by making the cgroup.
    pub(super) fn verdicts(&self) -> Vec<(Guarantee, Verdict)> {
        let mut verdicts = self.plan.common_verdicts();
        verdicts.extend([
            (Guarantee::FileContents, Ok(())),
            (Guarantee::FileMetadata, self.file_metadata()),
            (Guarantee::OutsideSockets, self.outside_sockets()),
            (Guarantee::OutsideProcesses, self.outside_processes()),
            (Guarantee::TreeKill, self.tree_kill()),
        ]);
        verdicts.extend(self.path_rules().map(|verdict| (Guarantee::PathRules, verdict)));
        verdicts.extend(self.mounts().map(|verdict| (Guarantee::Mounts, verdict)));
        verdicts
    }

    fn needs_namespaces(&self, cause: &'static str) -> Verdict {
        needs_namespaces(self.tier, cause)
    }

    fn file_metadata(&self) -> Verdict {
        self.needs_namespaces("Landlock does not govern stat, chmod, utime or attributes")
    }

    fn outside_sockets(&self) -> Verdict {
        if self.sockets_leak() && self.unix_sockets() {
            let cause = "this kernel cannot tell the command's own sockets from others";
            return Err(Obstacle::new(cause, "use Linux 7.1 or later, or drop the waiver"));
        }
        Ok(())
    }

    fn outside_processes(&self) -> Verdict {
        let shows_processes = |place: &Place<'_>| Path::new("/proc").starts_with(&place.host);
        if !self.abi.has_scopes() {
            self.needs_namespaces("before Linux 6.12, Landlock does not govern signals")
        } else if self.places.list.iter().any(shows_processes) {
            self.needs_namespaces("the host's /proc is granted")
        } else {
            Ok(())
        }
    }

    fn tree_kill(&self) -> Verdict {
        let lists_children = || {
            let own = rustix::fs::readlink("/proc/self", []).ok();
            own.is_some_and(|own| own.to_bytes() == std::process::id().to_string().as_bytes())
                && rustix::fs::access("/proc/thread-self/children", rustix::fs::Access::READ_OK)
                    .is_ok()
        };
        if self.has_namespaces() || lists_children() {
            return Ok(());
        }
        let cause = "/proc does not list this process's children";
        Err(Obstacle::new(cause, "mount /proc, on a kernel with CONFIG_PROC_CHILDREN"))
    }

    fn path_rules(&self) -> Option<Verdict> {
        let mount_plan = &self.plan.mount_plan;
        let inside_writable = |inner: &Place<'_>| {
            let holds = |outer: &Place<'_>| inner.host.starts_with(&outer.host);
            inner.access == Access::Read
                && self.places.mounts().any(|outer| outer.access == Access::Write && holds(outer))
        };
        let carved = self.places.list.iter().any(|place| !place.carves.is_empty())
            || self.places.mounts().any(inside_writable)
            || mount_plan.mounts.iter().any(|mount| mount.has_patterns && !mount.read_only);
        if carved {
            return Some(self.needs_namespaces(CANNOT_CARVE));
        }
        let has_rules = mount_plan.mounts.iter().any(|mount| mount.has_patterns);
        (has_rules || !mount_plan.guarded.is_empty()).then_some(Ok(()))
    }

    fn mounts(&self) -> Option<Verdict> {
        let mut others = self.places.mounts().skip(1).peekable();
        others.peek()?;
        if others.all(|mount| mount.at == mount.host) {
            return Some(Ok(()));
        }
        Some(self.needs_namespaces(CANNOT_MOVE))
    }
}
