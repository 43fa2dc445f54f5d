//! Builds the list of paths that a command can reach, from the sandbox's mounts and the command's
//! grants. The sandbox's rules still apply inside a granted path.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags};

use super::error::{invalid, system_failure};
use super::plan::{AccessMode, Grant, GrantOrigin};
use crate::ErrorKind;
use crate::ambient::HostLink;
use crate::error::Cause;
use crate::exec::rules::{ExpectedInode, MountPlan, PlannedMount, RuleMatch};
use crate::vfs::path;
use crate::vfs::policy::{Effect, Restrictions};

/// A file or a tree that the command can reach.
#[derive(Debug)]
pub(super) struct AllowedPath<'a> {
    /// The path at which the command sees the file or directory.
    pub(super) at: PathBuf,
    /// The path on the host.
    pub(super) host: PathBuf,
    /// An open descriptor, which identifies the file even if `host` now leads elsewhere. It is
    /// `None` for system paths, which are trusted by path.
    pub(super) handle: Option<Handle<'a>>,
    pub(super) node_type: NodeType,
    pub(super) access: AccessMode,
    pub(super) origin: GrantOrigin,
    /// The rules for entries inside this file or tree. Each rule's path is relative to `at`, and a
    /// directory's rule comes before the rules for its entries.
    pub(super) subpath_rules: Vec<SubpathRule>,
}

#[derive(Debug)]
pub(super) enum Handle<'a> {
    Borrowed(BorrowedFd<'a>),
    Owned(OwnedFd),
}

impl AsFd for Handle<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Borrowed(fd) => *fd,
            Self::Owned(fd) => fd.as_fd(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NodeType {
    Dir,
    /// Anything that is not a directory.
    File,
}

impl NodeType {
    pub(super) fn of(stat: &rustix::fs::Stat) -> Self {
        if FileType::from_raw_mode(stat.st_mode).is_dir() { Self::Dir } else { Self::File }
    }
}

/// An entry inside an `AllowedPath` that is masked, read-only or may not be renamed.
#[derive(Clone, Debug)]
pub(super) struct SubpathRule {
    pub(super) path: PathBuf,
    pub(super) protection: Protection,
    pub(super) node_type: NodeType,
    pub(super) expected_inode: Option<ExpectedInode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Protection {
    /// The entry is replaced by an empty entry that cannot be opened.
    Mask,
    ReadOnly,
    /// The entry cannot be renamed or removed, which is all that read-only means for a symlink.
    NoRename,
}

#[derive(Debug, Default)]
pub(super) struct AllowedPaths<'a> {
    /// The allowed paths. If there is a sandbox, its root is the first.
    pub(super) list: Vec<AllowedPath<'a>>,
    pub(super) links: Vec<HostLink>,
    /// The entries that the sandbox denies or protects, each with its absolute host path. They stay
    /// restricted inside any grant that contains them.
    matches: Vec<SubpathRule>,
    /// The host path and the patterns of each of the sandbox's mounts.
    patterns: Vec<(PathBuf, &'a Restrictions)>,
    /// The paths that the caller granted, as with `allow_read` or `allow_write`. Each pair is the
    /// path as the caller wrote it, made absolute, and the same path with its symlinks resolved.
    pub(super) explicit: Vec<(PathBuf, PathBuf)>,
}

impl<'a> AllowedPaths<'a> {
    #[allow(clippy::disallowed_methods, reason = "logs and policy files are known by host paths")]
    pub(super) fn new(mount_plan: &MountPlan<'a>, grants: &[Grant]) -> Result<Self, Cause> {
        let mut paths = Self::default();
        mount_plan.mounts.iter().for_each(|mount| paths.add_mount(mount));
        for path in mount_plan.guarded {
            let Ok(stat) = rustix::fs::lstat(path) else { continue };
            let protection = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Symlink => Protection::NoRename,
                FileType::RegularFile => Protection::ReadOnly,
                // An audit log may be a terminal or a pipe. Neither stores data that a command
                // could alter, so neither needs a rule.
                _ => continue,
            };
            paths.matches.push(SubpathRule {
                path: path.clone(),
                protection,
                node_type: NodeType::File,
                expected_inode: None,
            });
        }
        for dir in mount_plan
            .vfs
            .into_iter()
            .flat_map(|vfs| vfs.host_rules().paths(crate::vfs::policy::Effect::Deny))
        {
            paths.matches.extend(rustix::fs::lstat(dir).is_ok().then(|| SubpathRule {
                path: dir.clone(),
                protection: Protection::Mask,
                node_type: NodeType::Dir,
                expected_inode: None,
            }));
        }
        // Open the grants, then add them in order: a directory before the paths inside it, and
        // write access before read access. `add` can then drop a grant that an earlier one covers.
        let mut granted = Vec::new();
        let writable = grants.iter().filter(|grant| grant.access == AccessMode::Write);
        let writable: Vec<_> =
            writable.filter_map(|grant| Some(follow(&grant.path).ok()?.0)).collect();
        for grant in grants {
            match paths.open(grant, &writable) {
                Ok(allowed) => granted.push((grant, allowed)),
                Err(_) if grant.origin == GrantOrigin::Optional => {}
                Err(error) => {
                    let message = format!("cannot grant {:?}: {error}", grant.path);
                    return Err(match error.raw_os_error() {
                        Some(_) => system_failure(io::ErrorKind::InvalidInput, message),
                        None => invalid(message),
                    });
                }
            }
        }
        granted.sort_by(|(_, a), (_, b)| a.host.cmp(&b.host).then(b.access.cmp(&a.access)));
        for (grant, allowed) in granted {
            if grant.origin == GrantOrigin::Caller {
                paths.explicit.push((std::path::absolute(&grant.path)?, allowed.host.clone()));
            }
            match paths.add(allowed) {
                Err((kind, why)) if grant.origin == GrantOrigin::Caller => {
                    return Err(Cause::new(kind, format!("cannot grant {:?}: {why}", grant.path)));
                }
                _ => {}
            }
        }
        Ok(paths)
    }

    pub(super) fn mounts(&self) -> impl Iterator<Item = &AllowedPath<'a>> {
        self.list.iter().filter(|allowed| allowed.origin == GrantOrigin::Sandbox)
    }

    /// Returns the strongest effect of any sandbox pattern that matches the host path `host`.
    pub(super) fn effect_at(&self, host: &Path, node_type: NodeType) -> Option<Effect> {
        let in_mount = |(top, restrictions): &(PathBuf, &Restrictions)| {
            let within = path::to_location(host.strip_prefix(top).ok()?);
            restrictions.effect_at(&within, node_type == NodeType::Dir)
        };
        self.patterns.iter().filter_map(in_mount).max()
    }

    fn add_mount(&mut self, mount: &PlannedMount<'a>) {
        let access = if mount.read_only { AccessMode::Read } else { AccessMode::Write };
        let mut subpath_rules: Vec<_> = mount.matches.iter().map(SubpathRule::from).collect();
        self.patterns.push((mount.host.clone(), &mount.mount.restrictions));
        let whole = SubpathRule {
            path: PathBuf::new(),
            protection: Protection::ReadOnly,
            node_type: NodeType::Dir,
            expected_inode: None,
        };
        for rule in subpath_rules.iter().chain(mount.read_only.then_some(&whole)) {
            self.matches.push(SubpathRule { path: join(&mount.host, &rule.path), ..*rule });
        }
        subpath_rules.retain(|rule| rule.matters_with(access));
        subpath_rules.sort_by(SubpathRule::order);
        let alias = mount.alias.clone().map(|at| HostLink { at, target: mount.location.clone() });
        self.links.extend(alias);
        self.list.push(AllowedPath {
            at: mount.location.clone(),
            host: mount.host.clone(),
            handle: Some(Handle::Borrowed(mount.dir.as_fd())),
            node_type: NodeType::Dir,
            access,
            origin: GrantOrigin::Sandbox,
            subpath_rules,
        });
    }

    /// Adds a path from outside the sandbox, with the rules of the sandbox that apply in it.
    pub(super) fn add(
        &mut self,
        mut allowed: AllowedPath<'a>,
    ) -> Result<(), (ErrorKind, &'static str)> {
        let device = allowed.origin == GrantOrigin::System && allowed.access == AccessMode::Write;
        let denied = (ErrorKind::PolicyDenied, "the sandbox denies it");
        let protected = (ErrorKind::ReadOnly, "the sandbox may not change it");
        match self.effect_at(&allowed.host, allowed.node_type).filter(|_| !device) {
            Some(Effect::Deny | Effect::Mask) => return Err(denied),
            Some(Effect::Protect) if allowed.access == AccessMode::Write => return Err(protected),
            _ => {}
        }
        for rule in self.matches.iter().filter(|rule| rule.matters_with(allowed.access)) {
            if allowed.host.starts_with(&rule.path) && !device {
                return Err(if rule.protection == Protection::Mask { denied } else { protected });
            }
            if let (Ok(within), false) = (rule.path.strip_prefix(&allowed.host), device) {
                allowed.subpath_rules.push(SubpathRule { path: within.to_owned(), ..*rule });
            }
        }
        allowed.subpath_rules.sort_by(SubpathRule::order);
        if allowed.origin != GrantOrigin::System {
            let enclosing = self.list.iter().filter(|other| allowed.at.starts_with(&other.at));
            let nearest = enclosing.max_by_key(|other| {
                (other.origin == GrantOrigin::Sandbox, other.at.as_os_str().len())
            });
            match nearest {
                Some(other) if other.at != other.host => {
                    return Err((ErrorKind::InvalidInput, "a mount of the sandbox hides it"));
                }
                Some(other) if other.access >= allowed.access => return Ok(()),
                _ => {}
            }
        }
        self.list.push(allowed);
        Ok(())
    }

    /// Resolves and opens the path of `grant`. `writable` holds the resolved paths of the command's
    /// write grants.
    fn open(&mut self, grant: &Grant, writable: &[PathBuf]) -> io::Result<AllowedPath<'a>> {
        let (host, links) = follow(&grant.path)?;
        // Refuse a symlink that leads out of a writable tree. An earlier command may have created
        // it to choose what the next command is granted.
        let leads_out = |tree: &PathBuf| {
            !host.starts_with(tree) && links.iter().any(|link| link.at.starts_with(tree))
        };
        if self.mounts().map(|mount| &mount.host).any(leads_out) {
            return Err(io::Error::other("a symlink in the sandbox leads out; name its target"));
        }
        if writable.iter().any(leads_out) {
            return Err(io::Error::other("a symlink in a write grant leads out; name its target"));
        }
        self.links.extend(links);
        let handle = open_without_links(&host)?;
        Ok(AllowedPath {
            at: host.clone(),
            host,
            node_type: NodeType::of(&rustix::fs::fstat(&handle)?),
            handle: Some(Handle::Owned(handle)),
            access: grant.access,
            origin: grant.origin,
            subpath_rules: Vec::new(),
        })
    }
}

impl SubpathRule {
    /// Orders parents before their children, and rules for the same path from strictest to least
    /// strict.
    fn order(&self, other: &Self) -> std::cmp::Ordering {
        (&self.path, self.protection).cmp(&(&other.path, other.protection))
    }

    fn matters_with(&self, access: AccessMode) -> bool {
        self.protection == Protection::Mask || access == AccessMode::Write
    }
}

impl From<&RuleMatch> for SubpathRule {
    fn from(matched: &RuleMatch) -> Self {
        let protection = match matched.effect {
            Effect::Deny | Effect::Mask => Protection::Mask,
            Effect::Protect if matched.file_type.is_symlink() => Protection::NoRename,
            Effect::Protect => Protection::ReadOnly,
        };
        let node_type = if matched.file_type.is_dir() { NodeType::Dir } else { NodeType::File };
        Self {
            path: matched.path.clone(),
            protection,
            node_type,
            expected_inode: matched.expected_inode,
        }
    }
}

/// [`Path::join`], without the trailing slash that an empty `path` would leave.
pub(super) fn join(base: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { base.to_owned() } else { base.join(path) }
}

/// Returns the host path `path` with its symlinks resolved, and the symlinks that were followed.
pub(super) fn follow(path: &Path) -> io::Result<(PathBuf, Vec<HostLink>)> {
    let (links, real) = crate::ambient::follow_links(&std::path::absolute(path)?);
    Ok((real?, links))
}

/// Opens a path that [`follow`] returned. Fails if a component has been replaced by a symlink since
/// then.
#[allow(clippy::disallowed_methods, reason = "a grant is a host path")]
fn open_without_links(path: &Path) -> io::Result<OwnedFd> {
    cfg_select! {
        target_os = "linux" => {
            let flags = OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let mut names = path.iter();
            let top = rustix::fs::open(names.next().unwrap_or_default(), flags, Mode::empty())?;
            names.try_fold(top, |parent, name| {
                let next = rustix::fs::openat(parent, name, flags, Mode::empty())?;
                match FileType::from_raw_mode(rustix::fs::fstat(&next)?.st_mode) {
                    FileType::Symlink => Err(rustix::io::Errno::LOOP.into()),
                    _ => Ok(next),
                }
            })
        }
        _ => {
            // On macOS it is enough to check the last component. A Seatbelt profile names paths,
            // and the kernel compares them with symlink-free paths, so a swapped-in symlink grants
            // nothing.
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            Ok(rustix::fs::open(path, flags, Mode::empty())?)
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_is_swapped_in_is_not_followed() {
        let scratch = crate::Sandbox::temp().unwrap();
        scratch.create_dir_all("real/inner").unwrap();
        scratch.symlink("real", "link").unwrap();
        let opens = |path| open_without_links(&scratch.root().join(path)).is_ok();
        assert_eq!(["real/inner", "link", "link/inner"].map(opens), [true, false, false]);
    }
}
