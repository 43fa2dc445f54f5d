//! Plans the mounts of a command's view (the `Vfs` whose root is the command's `/`). Their rules
//! determine which system calls the broker must see.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::live_view::{LiveView, Watched};
use crate::error::Cause;
use crate::exec::Tier;
use crate::exec::allowed::{AllowedPath, AllowedPaths, NodeType, follow};
use crate::exec::linux::assess::Assessment;
use crate::exec::plan::{AccessMode, GrantOrigin};
use crate::exec::rules::MountPlan;
use crate::vfs::policy::Effect;
use crate::vfs::{MountPoint, Vfs, ViewMount};

/// How much the broker has to do for a command.
#[derive(Clone, Copy, Debug)]
pub(in crate::exec::linux) struct BrokerScope {
    /// Whether a rule refuses something that Landlock would allow. The command's Landlock ruleset
    /// then allows no change, and the broker makes every change.
    pub(in crate::exec::linux) has_rules: bool,
    /// Whether a rule refuses reading. Landlock cannot enforce such a rule, because the command's
    /// ruleset has to allow reading so that `execve` works.
    pub(in crate::exec::linux) hides_contents: bool,
    /// Whether a guard (a check on the new contents of a file such as git's `config`) applies to
    /// any file. Writes to such a file are [staged](super::staged).
    pub(in crate::exec::linux) has_guard: bool,
    /// Whether the broker handles read-only opens, in addition to the opens that write or create.
    pub(in crate::exec::linux) every_open: bool,
    /// The command shares the host's IPC namespace, so its System V calls are brokered.
    pub(in crate::exec::linux) system_v: bool,
}

struct PlanEntry {
    at: PathBuf,
    mount: ViewMount,
    node_type: NodeType,
    /// The kind of grant that gives the command this path. `None` for a private directory, such as
    /// its temporary directory.
    origin: Option<GrantOrigin>,
    /// An open descriptor for the directory, if the command has no root of its own. Without a
    /// descriptor, `ViewPlan::open` opens the directory by path.
    handle: Option<OwnedFd>,
    /// The device and inode that `at` must lead to, for a directory with rules in a session. If the
    /// directory lies in the session's shared `/tmp`, another command can rename its ancestors and
    /// put a different directory at `at`.
    identity: Option<(u64, u64)>,
}

impl PlanEntry {
    fn has_rules(&self) -> bool {
        self.mount.needs().has_rules()
    }

    fn is_writable(&self) -> bool {
        !self.mount.restrictions.read_only
    }
}

/// The planned mounts of a command's view. They can be opened only once the command's root exists.
pub(in crate::exec::linux) struct ViewPlan {
    tier: Tier,
    in_session: bool,
    /// If several entries have the same path, the last one takes effect.
    entries: Vec<PlanEntry>,
}

impl ViewPlan {
    pub(in crate::exec::linux) fn new(
        &Assessment { tier, plan, paths, .. }: &Assessment<'_>,
    ) -> Result<Self, Cause> {
        let mounts = &plan.mount_plan;
        let mut plan = Self { tier, in_session: plan.session.is_some(), entries: Vec::new() };
        let grants = || paths.list.iter().filter(|allowed| allowed.origin != GrantOrigin::Sandbox);
        for allowed in grants() {
            plan.add_grant(allowed, mounts, paths)?;
        }
        for (planned, allowed) in mounts.mounts.iter().zip(paths.mounts()) {
            let mount = ViewMount::beneath(planned.mount, Path::new(""));
            // A grant of an enclosing host directory also exposes this mount at its host path.
            let is_also_on_host = allowed.at != allowed.host
                && grants().any(|grant| allowed.host.starts_with(&grant.host));
            if tier != Tier::Namespaces || is_also_on_host {
                plan.add(allowed, &allowed.host, mount.clone())?;
            }
            if tier == Tier::Namespaces {
                plan.add(allowed, &allowed.at, mount)?;
            }
        }
        Ok(plan)
    }

    fn add_grant(
        &mut self,
        allowed: &AllowedPath<'_>,
        mounts: &MountPlan<'_>,
        paths: &AllowedPaths<'_>,
    ) -> Result<(), Cause> {
        let is_device =
            allowed.origin == GrantOrigin::System && allowed.access == AccessMode::Write;
        let mut mount =
            if is_device { ViewMount::new() } else { restrictions_in(allowed, mounts, paths)? };
        mount.restrictions.read_only |= allowed.access == AccessMode::Read || is_device;
        mount.restrictions.allows_devices = allowed.access == AccessMode::Write;
        let at = if self.tier == Tier::Namespaces { &allowed.at } else { &allowed.host };
        if allowed.origin == GrantOrigin::System && !is_device {
            let holds = |other: &&AllowedPath<'_>| {
                other.origin != GrantOrigin::System && at.starts_with(&other.at)
            };
            // A system directory needs no entry of its own if an enclosing entry already allows
            // reading it. The exception is an enclosing entry with absolute patterns (rules that
            // match a full host path), because those rules must not apply to system directories.
            let is_needless = match paths
                .list
                .iter()
                .filter(holds)
                .max_by_key(|other| other.at.as_os_str().len())
            {
                Some(other) => {
                    other.origin == GrantOrigin::Sandbox
                        || other.access == AccessMode::Write
                        || !restrictions_in(other, mounts, paths)?.has_absolute_patterns
                }
                None => self.tier == Tier::Namespaces && !mount.restrictions.has_rules(),
            };
            if is_needless {
                return Ok(());
            }
        }
        Ok(self.add(allowed, at, mount)?)
    }

    fn add(&mut self, allowed: &AllowedPath<'_>, at: &Path, mount: ViewMount) -> io::Result<()> {
        // Do not use the host's descriptor in the `namespaces` tier. It refers to the host's
        // mounts, so it would lead out of the command's root.
        let handle = allowed
            .handle
            .as_ref()
            .filter(|_| self.tier != Tier::Namespaces && allowed.node_type == NodeType::Dir);
        let handle = handle.map(|handle| handle.as_fd().try_clone_to_owned()).transpose()?;
        let origin = Some(allowed.origin);
        let is_checked =
            self.in_session && allowed.node_type == NodeType::Dir && mount.needs().has_rules();
        let stat =
            allowed.handle.as_ref().filter(|_| is_checked).map(rustix::fs::fstat).transpose()?;
        self.entries.push(PlanEntry {
            at: at.to_owned(),
            mount,
            node_type: allowed.node_type,
            origin,
            handle,
            identity: stat.map(|stat| (stat.st_dev, stat.st_ino)),
        });
        Ok(())
    }

    /// Adds the command's private directories: its temporary directories, `/dev/shm`, and in a new
    /// root `/dev/pts`. Returns the directory that replaces `/dev/shm`, if there is one.
    pub(super) fn add_private(&mut self, scratch: &[PathBuf]) -> io::Result<Option<PathBuf>> {
        let mut stand_in = None;
        let private = |at: &Path, handle| {
            let (at, mount) = (at.to_owned(), ViewMount::new());
            PlanEntry { at, mount, node_type: NodeType::Dir, origin: None, handle, identity: None }
        };
        let mut added: Vec<_> = scratch.iter().map(|at| private(at, None)).collect();
        let shm = Path::new("/dev/shm");
        let shows_hosts = |entry: &PlanEntry| {
            entry.at.starts_with(shm) || (entry.is_writable() && shm.starts_with(&entry.at))
        };
        if self.tier == Tier::Namespaces {
            added.push_mut(private("/dev/pts".as_ref(), None)).mount.restrictions.allows_devices =
                true;
        } else if let ([temp], false) = (scratch, self.entries.iter().any(shows_hosts)) {
            // The broker sees every call by which `shm_open` and `sem_open` name a file in
            // `/dev/shm`. So it can redirect `/dev/shm` to the temporary directory without a mount.
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            #[allow(clippy::disallowed_methods, reason = "the temporary directory is a host path")]
            let opened = rustix::fs::open(temp, flags, Mode::empty())?;
            added.push(private(shm, Some(opened)));
            stand_in = Some(follow(temp)?.0);
        }
        self.entries.splice(..0, added);
        Ok(stand_in)
    }

    /// Returns the directories in which Landlock lets the command create sockets, even if the
    /// sandbox has rules: those that are writable and in which no rule applies.
    pub(super) fn socket_dirs(&self) -> Vec<PathBuf> {
        let free = self
            .entries
            .iter()
            .filter(|entry| entry.is_writable() && self.is_free_of_rules(&entry.at));
        free.map(|entry| entry.at.clone()).collect()
    }

    pub(in crate::exec::linux) fn scope(&self) -> BrokerScope {
        let hides_contents = self.entries.iter().any(|entry| entry.mount.needs().limits_reads());
        let has_rules = self.restricted().next().is_some();
        BrokerScope {
            has_rules,
            hides_contents,
            has_guard: self.entries.iter().any(|entry| entry.mount.needs().has_guard),
            every_open: hides_contents || self.tier != Tier::Namespaces,
            system_v: self.tier != Tier::Namespaces,
        }
    }

    /// The entries in which the broker refuses what Landlock would allow.
    fn restricted(&self) -> impl Iterator<Item = &PlanEntry> {
        // Only the `landlock` tier needs the broker for a read-only mount inside a writable one. In
        // a new root, the kernel's read-only mount enforces it.
        let is_read_only_part = |inner: &PlanEntry| {
            self.tier != Tier::Namespaces
                && inner.origin == Some(GrantOrigin::Sandbox)
                && !inner.is_writable()
                && self
                    .entries
                    .iter()
                    .any(|outer| outer.is_writable() && inner.at.starts_with(&outer.at))
        };
        self.entries.iter().filter(move |entry| entry.has_rules() || is_read_only_part(entry))
    }

    /// Whether an absolute pattern (a rule that matches a full host path) applies inside a grant.
    /// Only the broker can enforce the pattern there. The launch covers matching files with mounts
    /// only inside the sandbox, and does not search the grants.
    pub(in crate::exec::linux) fn has_rules_in_grants(&self) -> bool {
        self.entries.iter().any(|entry| entry.has_rules() && entry.mount.has_absolute_patterns)
    }

    pub(super) fn paths_with_hidden_files(&self) -> Vec<PathBuf> {
        self.entries
            .iter()
            .filter(|it| it.mount.needs().limits_reads())
            .map(|it| it.at.clone())
            .collect()
    }

    /// Whether a pattern denies or masks anything.
    pub(in crate::exec::linux) fn denies(&self) -> bool {
        self.entries.iter().any(|entry| entry.mount.needs().denies)
    }

    /// Whether no rule applies in the directory `at`, or anywhere beneath it.
    pub(in crate::exec::linux) fn is_free_of_rules(&self, at: &Path) -> bool {
        !self.restricted().any(|entry| entry.at.starts_with(at) || at.starts_with(&entry.at))
    }

    pub(super) fn origins(&self) -> Vec<(PathBuf, GrantOrigin)> {
        self.entries
            .iter()
            .map(|entry| (entry.at.clone(), entry.origin.unwrap_or(GrantOrigin::System)))
            .collect()
    }

    /// Opens each mount through `root`, which is the command's own `/`.
    pub(super) fn open(self, root: OwnedFd) -> io::Result<LiveView> {
        let is_nested = |inner: &PlanEntry| {
            let mut of_host = self.entries.iter().filter(|outer| outer.origin.is_some());
            of_host.any(|outer| outer.at != inner.at && inner.at.starts_with(&outer.at))
        };
        let with_rules = self.restricted().filter(|it| it.node_type == NodeType::Dir);
        let with_rules: Vec<_> = with_rules.map(|it| (it.at.clone(), is_nested(it))).collect();
        // `rest` holds the restrictions for every path outside the planned mounts. If the command
        // has its own root, those paths are readable, since that root holds only what the command
        // may read. Otherwise they are the host's files, and are inaccessible.
        let mut rest = ViewMount::new();
        (rest.restrictions.read_only, rest.restrictions.no_access) =
            (true, self.tier != Tier::Namespaces);
        let mut others = Vec::new();
        for PlanEntry { mut at, mount, node_type, origin, handle, identity } in self.entries {
            if at.parent().is_none() {
                rest = mount;
                continue;
            }
            let is_file = node_type == NodeType::File;
            let open = |at: &Path| {
                let dir = Path::new(".").join(
                    at.parent().filter(|_| is_file).unwrap_or(at).strip_prefix("/").unwrap_or(at),
                );
                let (flags, resolve) = (
                    OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                    ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
                );
                rustix::fs::openat2(&root, dir, flags, Mode::empty(), resolve)
            };
            let mut opened = handle.map_or_else(|| open(&at), Ok);
            // System paths and the temporary directory may contain symlinks, so retry with the
            // symlinks resolved.
            let is_trusted = matches!(origin, None | Some(GrantOrigin::System));
            if opened.is_err()
                && is_trusted
                && self.tier != Tier::Namespaces
                && let Ok((real, _)) = follow(&at)
            {
                (opened, at) = (open(&real), real);
            }
            match opened {
                Ok(dir) => {
                    let found = identity.map(|_| rustix::fs::fstat(&dir)).transpose()?;
                    if found.map(|stat| (stat.st_dev, stat.st_ino)) != identity {
                        return Err(rustix::io::Errno::STALE.into());
                    }
                    others.push((mount, MountPoint { path: at, dir, is_file }));
                }
                // Skip an entry whose path has been removed or is hidden by another mount. That is
                // safe for an entry without rules, because omitting it can only reduce access.
                Err(
                    rustix::io::Errno::NOENT
                    | rustix::io::Errno::NOTDIR
                    | rustix::io::Errno::LOOP
                    | rustix::io::Errno::ACCESS,
                ) if origin != Some(GrantOrigin::Sandbox) && !mount.restrictions.has_rules() => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        let mut watched = Vec::new();
        for (at, is_nested) in with_rules {
            if let Some((_, point)) = others.iter().rfind(|(_, point)| point.path == at) {
                watched.push(Watched::new(point.dir.try_clone()?, &at, is_nested));
            }
        }
        Ok(LiveView::new(Vfs::view((rest, root), others), watched))
    }
}

/// Returns the restrictions that the sandbox's rules put on a grant. The grant may lie in one of
/// the sandbox's mounts, match an absolute pattern, or contain an audit log.
fn restrictions_in(
    allowed: &AllowedPath<'_>,
    mounts: &MountPlan<'_>,
    paths: &AllowedPaths<'_>,
) -> Result<ViewMount, Cause> {
    let is_dir = allowed.node_type == NodeType::Dir;
    let dir = allowed.host.parent().filter(|_| !is_dir).unwrap_or(&allowed.host);
    let enclosing = mounts
        .mounts
        .iter()
        .filter_map(|planned| Some((planned, dir.strip_prefix(&planned.host).ok()?)));
    let nearest = enclosing.min_by_key(|(_, within)| within.as_os_str().len());
    let mut mount = nearest
        .map_or_else(ViewMount::new, |(planned, within)| ViewMount::beneath(planned.mount, within));
    if let Some(vfs) = mounts.vfs.filter(|_| is_dir) {
        vfs.host_rules().apply_in(&mut mount.restrictions, dir, Effect::Deny)?;
    }
    let Some(vfs) = mounts.vfs.filter(|_| allowed.origin == GrantOrigin::Caller) else {
        return Ok(mount);
    };
    for (spelled, granted) in &paths.explicit {
        vfs.add_absolute_patterns(&mut mount, dir, spelled, granted);
    }
    if is_dir && allowed.access == AccessMode::Write {
        vfs.host_rules().apply_in(&mut mount.restrictions, dir, Effect::Protect)?;
    }
    Ok(mount)
}
