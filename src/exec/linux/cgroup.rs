//! Limits on memory and processes, through a cgroup v2 of the command's own.
//!
//! `setrlimit` is not suitable: `RLIMIT_AS` counts address space that runtimes only reserve, and
//! `RLIMIT_NPROC` counts all of a user's processes and ignores root.

#![allow(clippy::disallowed_methods, reason = "cgroups are host paths")]

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::child::cleanup::DirKind;
use super::temp_dirs::TempDirs;
use crate::exec::Obstacle;
use crate::exec::plan::CommandLimits;

const REMEDY: &str = "name a delegated cgroup v2 whose cgroup.subtree_control has memory and pids, \
                      or run the host in a subgroup of one, as in a systemd unit with Delegate=yes";

/// Creates a cgroup with `limits`, and returns its open `cgroup.procs` file. The keeper's child
/// joins the cgroup by writing to that file.
pub(super) fn create(
    limits: &CommandLimits,
    temp_dirs: &mut TempDirs,
) -> Result<OwnedFd, Obstacle> {
    let obstacle = |cause: String| Obstacle::new(cause, REMEDY);
    let mut settings = [("memory", limits.memory), ("pids", limits.processes)];
    let wanted = settings.iter().filter(|(_, limit)| limit.is_some()).map(|(name, _)| *name);
    let wanted: Vec<_> = wanted.collect();
    let has_controllers = |directory: &Path| {
        let offered = std::fs::read_to_string(directory.join("cgroup.subtree_control"));
        let offered: Vec<_> = offered.as_deref().unwrap_or("").split_whitespace().collect();
        wanted.iter().all(|name| offered.contains(name))
    };
    let own = own_cgroup();
    let candidates = match (&limits.cgroup, &own) {
        (Some(named), _) => vec![named.as_path()],
        (None, Some(own)) => default_parents(own, has_delegate_mark),
        (None, None) => return Err(obstacle("no cgroup v2 is mounted".into())),
    };
    let Some(nearest) = candidates.first() else {
        return Err(obstacle("systemd has not delegated this process's cgroup to it".into()));
    };
    let Some(&parent) = candidates.iter().find(|directory| has_controllers(directory)) else {
        let wanted = wanted.join(" and ");
        return Err(obstacle(format!("the cgroup {nearest:?} cannot limit {wanted}")));
    };
    // If the new cgroup is not beneath the host's own, it does not inherit the host's limits. Apply
    // them explicitly, so that the command cannot exceed them.
    if let Some(own) = own.as_ref().filter(|own| !parent.starts_with(own)) {
        for (name, limit) in &mut settings {
            let text = std::fs::read_to_string(own.join(format!("{name}.max"))).unwrap_or_default();
            *limit = text.trim().parse().into_iter().chain(*limit).min();
        }
    }
    let mut make = || {
        // Joining the cgroup needs write access to the parent's `cgroup.procs`, which delegation
        // grants. Check now, because a failure in the child would come too late to report the
        // limits as unavailable.
        rustix::fs::access(parent.join("cgroup.procs"), rustix::fs::Access::WRITE_OK)?;
        let (_, group) = temp_dirs.add(parent, DirKind::Cgroup)?;
        for (name, limit) in settings {
            limit.map(|limit| set(group, &format!("{name}.max"), limit)).transpose()?;
        }
        match limits.memory.map(|_| set(group, "memory.swap.max", 0)) {
            // Ignore `ENOENT`: a kernel without swap has no `memory.swap.max`.
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => open(group, "cgroup.procs"),
        }
    };
    make().map_err(|error| obstacle(format!("cannot set a cgroup up in {parent:?}: {error}")))
}

/// Returns the cgroups in which a command's cgroup may be created: the host's own cgroup and its
/// parent, unless systemd manages them. systemd may reconfigure the cgroups that it manages at any
/// time, and it manages all but the subtree of a service or scope with `Delegate=yes`.
fn default_parents(own: &Path, is_delegated: impl Fn(&Path) -> bool) -> Vec<&Path> {
    let is_unit = |group: &&Path| {
        let suffix = group.extension().and_then(OsStr::to_str);
        matches!(suffix, Some("slice" | "scope" | "service" | "socket" | "mount" | "swap"))
    };
    // Only the nearest enclosing unit counts. For example, `user@.service` is delegated, but to the
    // user's own systemd, which manages the units inside it.
    let unit = own.ancestors().find(is_unit);
    let is_ours =
        |group: &&Path| unit.is_none_or(|unit| group.starts_with(unit) && is_delegated(unit));
    own.ancestors().take(2).filter(is_ours).collect()
}

/// Whether systemd has marked the cgroup `unit` as delegated, with an extended attribute. systemd
/// sets `user.delegate` from version 251. Only root can read `trusted.delegate`.
fn has_delegate_mark(unit: &Path) -> bool {
    ["user.delegate", "trusted.delegate"].into_iter().any(|name| {
        let mut value = [0];
        rustix::fs::getxattr(unit, name, &mut value) == Ok(1) && value == *b"1"
    })
}

fn open(group: BorrowedFd<'_>, file: &str) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(group, file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?)
}

fn set(group: BorrowedFd<'_>, file: &str, value: u64) -> io::Result<()> {
    File::from(open(group, file)?).write_all(value.to_string().as_bytes())
}

fn own_cgroup() -> Option<PathBuf> {
    const CGROUP2: u64 = 0x6367_7270;
    let is_v2 = |path: &&str| rustix::fs::statfs(*path).is_ok_and(|fs| fs.f_type as u64 == CGROUP2);
    let top = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].into_iter().find(is_v2)?;
    let memberships = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/"))?;
    Some(Path::new(top).join(own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_group_that_systemd_manages_is_a_default_parent() {
        let is_delegated =
            |unit: &Path| unit.ends_with("ours.service") || unit.ends_with("user@7.service");
        // Each case is the host's cgroup and the number of usable parents: 0, 1 (that cgroup), or 2
        // (that cgroup and its parent).
        for (own, usable) in [
            ("/cg/plain/host", 2),
            ("/cg/init.scope", 0),
            ("/cg/system.slice/other.service", 0),
            ("/cg/system.slice/other.service/host", 0),
            ("/cg/system.slice/ours.service", 1),
            ("/cg/system.slice/ours.service/host", 2),
            ("/cg/user.slice/user@7.service/app.slice/run-1.scope", 0),
            ("/cg/user.slice/user@7.service/app.slice/ours.service/host", 2),
        ] {
            let expected: Vec<_> = Path::new(own).ancestors().take(usable).collect();
            assert_eq!(default_parents(own.as_ref(), is_delegated), expected, "{own}");
        }
    }

    #[test]
    fn a_delegation_is_read_from_the_extended_attribute() {
        let scratch = crate::Sandbox::temp().unwrap();
        assert!(!has_delegate_mark(scratch.root()));
        for (value, expected) in [(b"0", false), (b"1", true)] {
            let flags = rustix::fs::XattrFlags::empty();
            match rustix::fs::setxattr(scratch.root(), "user.delegate", value, flags) {
                Err(rustix::io::Errno::NOTSUP) => return eprintln!("NOT RUN: no user attributes"),
                result => result.unwrap(),
            }
            assert_eq!(has_delegate_mark(scratch.root()), expected);
        }
    }
}
