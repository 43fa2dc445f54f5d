//! Joins a sandbox's mounts with a command's grants, so that no grant undoes a rule.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags};

use super::command::invalid;
use super::plan::{Access, Grant, Origin};
use crate::ErrorKind;
use crate::error::Cause;
use crate::exec::rules::{ExpectedInode, MountPlan, PlannedMount, RuleMatch};
use crate::vfs::policy::Effect;

/// A file or a tree that the command can reach.
#[derive(Debug)]
pub(super) struct Place<'a> {
    /// Where the command should find it.
    pub(super) at: PathBuf,
    /// Where it is on the host.
    pub(super) host: PathBuf,
    /// What it is, whatever `host` leads to by now. The system's own places are trusted by path.
    pub(super) handle: Option<Handle<'a>>,
    pub(super) shape: Shape,
    pub(super) access: Access,
    pub(super) origin: Origin,
    /// Parents first, and relative to the place.
    pub(super) carves: Vec<Carve>,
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
pub(super) enum Shape {
    Folder,
    /// Anything else.
    File,
}

impl Shape {
    pub(super) fn of(stat: &rustix::fs::Stat) -> Self {
        if FileType::from_raw_mode(stat.st_mode).is_dir() { Self::Folder } else { Self::File }
    }
}

/// A part of a place to which there is less access than to the rest.
#[derive(Clone, Debug)]
pub(super) struct Carve {
    pub(super) path: PathBuf,
    pub(super) cut: Cut,
    pub(super) shape: Shape,
    pub(super) expected_inode: Option<ExpectedInode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cut {
    Hide,
    Freeze,
    /// It cannot be renamed or removed, which is all that freezing means for a symlink.
    Pin,
}

/// A symlink of the host by which a place is known.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) at: PathBuf,
    pub(super) target: PathBuf,
}

#[derive(Debug, Default)]
pub(super) struct Places<'a> {
    /// The sandbox's root first, if there is a sandbox.
    pub(super) list: Vec<Place<'a>>,
    pub(super) links: Vec<Link>,
    /// What the sandbox bars, by host path.
    matches: Vec<Carve>,
}

impl<'a> Places<'a> {
    pub(super) fn new(mount_plan: &MountPlan<'a>, grants: &[Grant]) -> Result<Self, Cause> {
        let mut places = Self::default();
        mount_plan.mounts.iter().for_each(|mount| places.add_mount(mount));
        for path in mount_plan.guarded {
            let Ok(stat) = rustix::fs::lstat(path) else { continue };
            let cut = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Symlink => Cut::Pin,
                FileType::RegularFile => Cut::Freeze,
                // A terminal or a pipe keeps nothing that could be altered.
                _ => continue,
            };
            places.matches.push(Carve {
                path: path.clone(),
                cut,
                shape: Shape::File,
                expected_inode: None,
            });
        }
        // Widest first, so that a grant which adds nothing is seen to.
        let mut granted = Vec::new();
        let writable = grants.iter().filter(|grant| grant.access == Access::Write);
        let writable: Vec<_> =
            writable.filter_map(|grant| Some(follow(&grant.path).ok()?.0)).collect();
        for grant in grants {
            match places.open(grant, &writable) {
                Ok(place) => granted.push((grant, place)),
                Err(_) if grant.origin == Origin::Optional => {}
                Err(error) => {
                    return Err(invalid(format!("cannot grant {:?}: {error}", grant.path)));
                }
            }
        }
        granted.sort_by(|(_, a), (_, b)| a.host.cmp(&b.host).then(b.access.cmp(&a.access)));
        for (grant, place) in granted {
            match places.add(place) {
                Err((kind, why)) if grant.origin == Origin::Caller => {
                    return Err(Cause::new(kind, format!("cannot grant {:?}: {why}", grant.path)));
                }
                _ => {}
            }
        }
        Ok(places)
    }

    pub(super) fn mounts(&self) -> impl Iterator<Item = &Place<'a>> {
        self.list.iter().filter(|place| place.origin == Origin::Sandbox)
    }

    fn add_mount(&mut self, mount: &PlannedMount<'a>) {
        let access = if mount.read_only { Access::Read } else { Access::Write };
        let mut carves: Vec<_> = mount.matches.iter().map(Carve::from).collect();
        let whole = Carve {
            path: PathBuf::new(),
            cut: Cut::Freeze,
            shape: Shape::Folder,
            expected_inode: None,
        };
        for carve in carves.iter().chain(mount.read_only.then_some(&whole)) {
            self.matches.push(Carve { path: join(&mount.host, &carve.path), ..*carve });
        }
        carves.retain(|carve| carve.matters_with(access));
        carves.sort_by(Carve::order);
        let alias = mount.alias.clone().map(|at| Link { at, target: mount.location.clone() });
        self.links.extend(alias);
        self.list.push(Place {
            at: mount.location.clone(),
            host: mount.host.clone(),
            handle: Some(Handle::Borrowed(mount.dir.as_fd())),
            shape: Shape::Folder,
            access,
            origin: Origin::Sandbox,
            carves,
        });
    }

    /// Adds a place from outside the sandbox, less whatever the sandbox bars in it.
    pub(super) fn add(&mut self, mut place: Place<'a>) -> Result<(), (ErrorKind, &'static str)> {
        let device = place.origin == Origin::System && place.access == Access::Write;
        for carve in self.matches.iter().filter(|carve| carve.matters_with(place.access)) {
            if place.host.starts_with(&carve.path) && !device {
                return Err(match carve.cut {
                    Cut::Hide => (ErrorKind::PolicyDenied, "the sandbox denies it"),
                    _ => (ErrorKind::ReadOnly, "the sandbox may not change it"),
                });
            }
            if let (Ok(within), false) = (carve.path.strip_prefix(&place.host), device) {
                place.carves.push(Carve { path: within.to_owned(), ..*carve });
            }
        }
        place.carves.sort_by(Carve::order);
        if place.origin != Origin::System {
            let covering = self.list.iter().filter(|other| place.at.starts_with(&other.at));
            let nearest = covering
                .max_by_key(|other| (other.origin == Origin::Sandbox, other.at.as_os_str().len()));
            match nearest {
                Some(other) if other.at != other.host => {
                    return Err((ErrorKind::InvalidInput, "a mount of the sandbox covers it"));
                }
                Some(other) if other.access >= place.access => return Ok(()),
                _ => {}
            }
        }
        self.list.push(place);
        Ok(())
    }

    /// `writable` is where the command's write grants lead.
    fn open(&mut self, grant: &Grant, writable: &[PathBuf]) -> io::Result<Place<'a>> {
        let (host, links) = follow(&grant.path)?;
        // An earlier command may have made that link, to choose what the next one is granted.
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
        Ok(Place {
            at: host.clone(),
            host,
            shape: Shape::of(&rustix::fs::fstat(&handle)?),
            handle: Some(Handle::Owned(handle)),
            access: grant.access,
            origin: grant.origin,
            carves: Vec::new(),
        })
    }
}

impl Carve {
    /// Parents first, and at one path the deepest cut.
    fn order(&self, other: &Self) -> std::cmp::Ordering {
        (&self.path, self.cut).cmp(&(&other.path, other.cut))
    }

    fn matters_with(&self, access: Access) -> bool {
        self.cut == Cut::Hide || access == Access::Write
    }
}

impl From<&RuleMatch> for Carve {
    fn from(matched: &RuleMatch) -> Self {
        let cut = match matched.effect {
            Effect::Deny => Cut::Hide,
            Effect::Protect if matched.file_type.is_symlink() => Cut::Pin,
            Effect::Protect => Cut::Freeze,
        };
        let shape = if matched.file_type.is_dir() { Shape::Folder } else { Shape::File };
        Self { path: matched.path.clone(), cut, shape, expected_inode: matched.expected_inode }
    }
}

/// [`Path::join`], without the trailing slash that an empty `path` would leave.
pub(super) fn join(base: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { base.to_owned() } else { base.join(path) }
}

/// The link-free form of a host path, and the symlinks on the way to it.
#[allow(clippy::disallowed_methods, reason = "a grant is a host path that the embedder names")]
pub(super) fn follow(path: &Path) -> io::Result<(PathBuf, Vec<Link>)> {
    const MOST_LINKS: usize = 40;
    let (mut real, mut links) = (PathBuf::new(), Vec::new());
    let mut rest = std::path::absolute(path)?;
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { return Ok((real, links)) };
        let mut tail = components.as_path().to_owned();
        match component {
            Component::ParentDir => drop(real.pop()),
            Component::Normal(name) => match real.join(name).read_link() {
                Ok(_) if links.len() == MOST_LINKS => return Err(rustix::io::Errno::LOOP.into()),
                Ok(target) => {
                    tail = target.join(tail);
                    links.push(Link { at: real.join(name), target });
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => real.push(name),
                Err(error) => return Err(error),
            },
            Component::RootDir => real = "/".into(),
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = tail;
    }
}

/// Fails if a link has been swapped in since [`follow`].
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
            // A profile names paths, and the kernel matches them against link-free ones.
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
