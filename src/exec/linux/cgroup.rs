//! Limits on memory and processes, through a cgroup v2 of the command's own.
//!
//! Resource limits will not do: `RLIMIT_AS` counts address space that runtimes only reserve, and
//! `RLIMIT_NPROC` counts all of a user's processes and ignores root.

#![allow(clippy::disallowed_methods, reason = "cgroups are host paths")]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::child::cleanup::DirKind;
use super::temp_dirs::TempDirs;
use crate::exec::Obstacle;
use crate::exec::plan::Limits;

const REMEDY: &str = "name a delegated cgroup v2 whose cgroup.subtree_control has memory and pids, \
                      or start the host with `systemd-run --user --scope`";

/// Makes a cgroup with `limits`, and opens the file by which to join it.
pub(super) fn create(limits: &Limits, temp_dirs: &mut TempDirs) -> Result<OwnedFd, Obstacle> {
    let obstacle = |cause: String| Obstacle::new(cause, REMEDY);
    let mut settings = [("memory", limits.memory), ("pids", limits.processes)];
    let wanted = settings.iter().filter(|(_, limit)| limit.is_some()).map(|(name, _)| *name);
    let wanted: Vec<_> = wanted.collect();
    let has_controllers = |folder: &Path| {
        let offered = std::fs::read_to_string(folder.join("cgroup.subtree_control"));
        let offered: Vec<_> = offered.as_deref().unwrap_or("").split_whitespace().collect();
        wanted.iter().all(|name| offered.contains(name))
    };
    let own = own_cgroup();
    let candidates = match (&limits.cgroup, &own) {
        (Some(named), _) => vec![named.as_path()],
        (None, Some(own)) => own.ancestors().take(2).collect(),
        (None, None) => return Err(obstacle("no cgroup v2 is mounted".into())),
    };
    let Some(&parent) = candidates.iter().find(|folder| has_controllers(folder)) else {
        let wanted = wanted.join(" and ");
        return Err(obstacle(format!("the cgroup {:?} cannot limit {wanted}", candidates[0])));
    };
    // Beside the host's own group, the command would otherwise be free of that group's limits.
    if let Some(own) = own.as_ref().filter(|own| !parent.starts_with(own)) {
        for (name, limit) in &mut settings {
            let text = std::fs::read_to_string(own.join(format!("{name}.max"))).unwrap_or_default();
            *limit = text.trim().parse().into_iter().chain(*limit).min();
        }
    }
    let mut make = || {
        // Joining takes this, which a delegation gives, and it would fail only once it is too late.
        rustix::fs::access(parent.join("cgroup.procs"), rustix::fs::Access::WRITE_OK)?;
        let (_, group) = temp_dirs.add(parent, DirKind::Cgroup)?;
        for (name, limit) in settings {
            limit.map(|limit| set(group, &format!("{name}.max"), limit)).transpose()?;
        }
        match limits.memory.map(|_| set(group, "memory.swap.max", 0)) {
            // A kernel without swap has no such file.
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => open(group, "cgroup.procs"),
        }
    };
    make().map_err(|error| obstacle(format!("cannot set a cgroup up in {parent:?}: {error}")))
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
