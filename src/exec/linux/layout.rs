//! Lays out the root of the `namespaces` tier as a list of steps, which the keeper then runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::child::confine::AccessFs;
use super::child::mounts::{
    BindAttributes, Expected, Filesystem, MountAction, MountSource, MountStep,
};
use super::session::SCRATCH_DIRS;
use super::system::GeneratedFiles;
use super::temp_dirs::{self, TempDirs};
use super::{HostBox, c_string};
use crate::error::Cause;
use crate::exec::allowed::{AllowedPath, AllowedPaths, NodeType, Protection, join};
use crate::exec::environment::PrivateFile;
use crate::exec::error::{invalid, invalid_because};
use crate::exec::plan::{AccessMode, GrantOrigin, User};

/// The directory of the new root that holds what is needed only while the root is built: the empty
/// file and directory that are mounted over masked paths, and the sources of later bind mounts. The
/// last mount puts procfs on top, which hides them all from the command.
const STAGING_DIR: &str = "/proc";

/// Something to put into the new root.
enum Item<'a> {
    Allowed(usize),
    /// An empty directory on a tmpfs. If the path lies inside an allowed path, a new tmpfs is
    /// mounted there.
    Skeleton,
    Scratch,
    Devpts,
    Link(&'a Path),
    Text(&'a str),
}

/// What the new root holds at a path, and beneath it until another region starts.
#[derive(Clone)]
enum Region {
    /// A directory on our own tmpfs, in which mount points can be created.
    Tmpfs { mode: u32 },
    /// A directory of the host. `allowed` is an index into the list of allowed paths, and `within`
    /// is the directory's path relative to that allowed path.
    Host { allowed: usize, within: PathBuf },
    /// An entry beneath which nothing can be added, such as a symlink or a mask.
    Leaf,
}

const SKELETON: Region = Region::Tmpfs { mode: 0o755 };

/// What backs the command's `/tmp` and `/dev/shm`.
#[derive(Clone, Copy)]
pub(super) enum Scratch<'a> {
    /// Each directory is a new tmpfs, owned by `owner` if the command runs as another user.
    Tmpfs { owner: Option<User> },
    /// Each directory is a subdirectory of the session's private directory. The fields are the
    /// descriptor and the host path of that private directory.
    Session(BorrowedFd<'a>, &'a Path),
}

pub(super) struct RootLayout {
    pub(super) steps: Vec<MountStep>,
    /// The command's private directories. The last is the preferred one for `TMPDIR`.
    pub(super) scratch: Vec<PathBuf>,
}

pub(super) fn lay_out(
    paths: &AllowedPaths<'_>,
    generated: GeneratedFiles,
    backing: Scratch<'_>,
    temp_dirs: &mut TempDirs,
    scratch_rights: &dyn Fn(&Path) -> AccessFs,
    proc: Filesystem,
) -> Result<RootLayout, Cause> {
    let mut planner = Planner {
        paths,
        temp_dirs,
        scratch_rights,
        backing,
        proc,
        steps: Vec::with_capacity(128),
        regions: BTreeMap::new(),
        skeletons: Vec::new(),
        scratch: Vec::new(),
        no_rename: BTreeMap::new(),
        staged: 0,
    };
    for (at, item) in items(paths, &generated) {
        debug_assert_eq!(at.as_os_str(), at.components().collect::<PathBuf>());
        if !at.starts_with(STAGING_DIR) {
            planner.add(at, item)?;
        } else if matches!(item, Item::Allowed(index) if paths.list[index].origin == GrantOrigin::Sandbox)
        {
            return Err(invalid(format!("a command has its own /proc, which hides {at:?}")));
        }
    }
    planner.finish()
}

/// Returns everything to put into the new root, sorted so that parents come before their children.
/// If several items have the same path, the first takes precedence.
fn items<'a>(
    paths: &'a AllowedPaths<'_>,
    generated: &'a GeneratedFiles,
) -> Vec<(&'a Path, Item<'a>)> {
    let own = [
        ("/", Item::Skeleton),
        ("/dev", Item::Skeleton),
        ("/dev/fd", Item::Link("/proc/self/fd".as_ref())),
        ("/dev/ptmx", Item::Link("pts/ptmx".as_ref())),
        ("/dev/pts", Item::Devpts),
        ("/dev/shm", Item::Scratch),
        ("/dev/stderr", Item::Link("fd/2".as_ref())),
        ("/dev/stdin", Item::Link("fd/0".as_ref())),
        ("/dev/stdout", Item::Link("fd/1".as_ref())),
        ("/tmp", Item::Scratch),
    ];
    let mut items: Vec<_> = (paths.list.iter().enumerate())
        .map(|(index, allowed)| (allowed.at.as_path(), Item::Allowed(index)))
        .chain(own.map(|(at, item)| (Path::new(at), item)))
        .chain(generated.iter().map(|(at, text)| (at.as_path(), Item::Text(text))))
        .chain(paths.links.iter().map(|link| (link.at.as_path(), Item::Link(&link.target))))
        .collect();
    // Sort symlinks last, so that a symlink whose path lies in an allowed path cannot replace a
    // part of that allowed path.
    items.sort_by_key(|(at, item)| (matches!(item, Item::Link(_)), at.as_os_str()));
    items
}

struct Planner<'a> {
    paths: &'a AllowedPaths<'a>,
    temp_dirs: &'a mut TempDirs,
    scratch_rights: &'a dyn Fn(&Path) -> AccessFs,
    backing: Scratch<'a>,
    proc: Filesystem,
    steps: Vec<MountStep>,
    /// The region that starts at each path. The keys are `OsString`s, which compare far faster than
    /// `PathBuf`s. That is correct because all the paths are normalized.
    regions: BTreeMap<OsString, Region>,
    /// The paths of the `Filesystem::Skeleton` mounts, which `finish` makes read-only.
    skeletons: Vec<PathBuf>,
    scratch: Vec<PathBuf>,
    /// The entries that the command must not rename, by the index of their allowed path.
    no_rename: BTreeMap<usize, BTreeMap<PathBuf, (NodeType, Expected)>>,
    /// The number that names the next mount in `STAGING_DIR`, or 0 until that directory is set up.
    staged: usize,
}

impl Planner<'_> {
    fn add(&mut self, at: &Path, item: Item<'_>) -> Result<(), Cause> {
        let region = self.region_of(at);
        let taken = self.regions.contains_key(at.as_os_str());
        let free = !taken && matches!(region, Some((_, Region::Tmpfs { .. })));
        match item {
            Item::Allowed(index) => {
                let is_leaf = matches!(region, Some((_, Region::Leaf)));
                if free || !(is_leaf || self.paths.list[index].origin == GrantOrigin::System) {
                    self.add_allowed(index)?;
                }
            }
            Item::Skeleton if taken => {}
            Item::Skeleton if free => self.ensure_mount_point(at, NodeType::Dir)?,
            Item::Skeleton => self.add_skeleton(at)?,
            _ if !free => {}
            Item::Scratch => {
                self.ensure_mount_point(at, NodeType::Dir)?;
                self.mount_scratch(at)?;
                self.step(at, MountAction::Allow((self.scratch_rights)(at)))?;
                // If an allowed path lies beneath this directory, its ancestors are created with
                // mode 0555. Creating a file beside the sandbox's root then fails, as it does
                // through the library's file API.
                self.regions.insert(at.into(), Region::Tmpfs { mode: 0o555 });
                self.scratch.push(at.to_owned());
            }
            Item::Devpts => {
                self.ensure_mount_point(at, NodeType::Dir)?;
                self.step(at, MountAction::Mount(Filesystem::Devpts))?;
                self.step(at, MountAction::Allow(AccessFs::DEVICE))?;
                self.regions.insert(at.into(), Region::Leaf);
            }
            Item::Link(target) => self.add_leaf(at, MountAction::Link(c_string(target)?.into()))?,
            Item::Text(text) => {
                self.add_leaf(at, MountAction::File { mode: 0o444, text: text.as_bytes().into() })?
            }
        }
        Ok(())
    }

    fn mount_scratch(&mut self, at: &Path) -> Result<(), Cause> {
        match self.backing {
            Scratch::Tmpfs { owner } => {
                self.step(at, MountAction::Mount(Filesystem::Scratch))?;
                owner.iter().try_for_each(|&User { uid, gid }| {
                    self.step(at, MountAction::Chown { uid, gid })
                })
            }
            Scratch::Session(dir, path) => {
                let shown = SCRATCH_DIRS.iter().find(|(_, shown)| at == Path::new(shown));
                let (name, _) = shown.ok_or(Errno::NOENT)?;
                let stat = rustix::fs::statat(dir, *name, AtFlags::SYMLINK_NOFOLLOW)?;
                let source = MountSource::Host(
                    c_string(path.join(name))?.into(),
                    Some((stat.st_dev, stat.st_ino)),
                );
                self.step(
                    at,
                    MountAction::Bind(source, BindAttributes { writable: true, devices: false }),
                )
            }
        }
    }

    fn step(&mut self, at: &Path, action: MountAction) -> Result<(), Cause> {
        self.steps.push(step(at, action)?);
        Ok(())
    }

    fn region_of<'p>(&self, at: &'p Path) -> Option<(&'p Path, Region)> {
        at.ancestors().find_map(|top| Some((top, self.regions.get(top.as_os_str())?.clone())))
    }

    fn add_skeleton(&mut self, at: &Path) -> Result<(), Cause> {
        self.step(at, MountAction::Mount(Filesystem::Skeleton))?;
        self.regions.insert(at.into(), SKELETON);
        self.skeletons.push(at.to_owned());
        Ok(())
    }

    fn add_leaf(&mut self, at: &Path, action: MountAction) -> Result<(), Cause> {
        self.ensure_mount_point(at.parent().unwrap_or(at), NodeType::Dir)?;
        self.regions.insert(at.into(), Region::Leaf);
        self.step(at, action)
    }

    fn add_allowed(&mut self, index: usize) -> Result<(), Cause> {
        let allowed = &self.paths.list[index];
        self.ensure_mount_point(&allowed.at, allowed.node_type)?;
        let attributes = BindAttributes {
            // System devices are mounted read-only: a device on such a mount can still be written,
            // but its mode cannot be changed.
            writable: allowed.access == AccessMode::Write && allowed.origin != GrantOrigin::System,
            devices: allowed.origin != GrantOrigin::Sandbox && allowed.host.starts_with("/dev"),
        };
        self.step(&allowed.at, MountAction::Bind(self.source(index)?, attributes))?;
        if allowed.origin != GrantOrigin::System {
            self.regions.retain(|taken, _| !Path::new(taken).starts_with(&allowed.at));
        }
        let region = Region::Host { allowed: index, within: PathBuf::new() };
        self.regions.insert(allowed.at.clone().into(), region);
        for rule in &allowed.subpath_rules {
            let at = join(&allowed.at, &rule.path);
            if matches!(self.region_of(&at), Some((_, Region::Leaf))) {
                continue;
            }
            if at.as_os_str().len() >= libc::PATH_MAX as usize {
                return Err(invalid(
                    "a rule matches an entry that lies too deep to mount on".into(),
                ));
            }
            let expected = match rule.expected_inode {
                Some(seen) if seen.is_new => Expected::Optional,
                Some(seen) => Expected::Inode(seen.id.dev, seen.id.ino),
                None => Expected::Present,
            };
            self.forbid_renaming_ancestors(index, &rule.path, expected.min(Expected::Present));
            match rule.protection {
                Protection::Mask => {
                    self.mask(&at, rule.node_type, expected)?;
                    self.regions.insert(at.into(), Region::Leaf);
                }
                Protection::ReadOnly => {
                    self.step(&at, MountAction::BindReadOnly { mask: None, expected })?
                }
                Protection::NoRename => {
                    self.forbid_rename(index, &rule.path, rule.node_type, expected)
                }
            }
        }
        Ok(())
    }

    fn source(&self, index: usize) -> Result<MountSource, Cause> {
        let allowed = &self.paths.list[index];
        Ok(match &allowed.handle {
            Some(_) if index == 0 && allowed.origin == GrantOrigin::Sandbox => {
                MountSource::WorkingDirectory
            }
            Some(handle) => {
                let stat = rustix::fs::fstat(handle).map_err(io::Error::from)?;
                MountSource::Host(c_string(&allowed.host)?.into(), Some((stat.st_dev, stat.st_ino)))
            }
            None => MountSource::Host(c_string(&allowed.host)?.into(), None),
        })
    }

    fn copy(&mut self, from: &Path, to: &Path, attributes: BindAttributes) -> Result<(), Cause> {
        self.step(to, MountAction::Bind(MountSource::NewRoot(relative(from)?), attributes))
    }

    /// Mounts an empty file or directory with mode 0 over `at`. Only a process with capabilities
    /// can open it.
    fn mask(&mut self, at: &Path, node_type: NodeType, expected: Expected) -> Result<(), Cause> {
        let name = if node_type == NodeType::Dir { "directory" } else { "file" };
        let mask = Some(relative(&self.staging_dir()?.join(name))?);
        self.step(at, MountAction::BindReadOnly { mask, expected })
    }

    fn staging_dir(&mut self) -> Result<&'static Path, Cause> {
        let staging_dir = Path::new(STAGING_DIR);
        if self.staged == 0 {
            self.staged = 1;
            self.ensure_mount_point(staging_dir, NodeType::Dir)?;
            self.step(staging_dir, MountAction::Mount(Filesystem::Skeleton))?;
            self.step(&staging_dir.join("directory"), MountAction::Dir { mode: 0 })?;
            self.step(&staging_dir.join("file"), MountAction::File { mode: 0, text: [].into() })?;
        }
        Ok(staging_dir)
    }

    /// Mounts `source` in `STAGING_DIR`, where the command cannot see it, and returns the mount's
    /// path.
    fn stage(&mut self, source: MountSource) -> Result<PathBuf, Cause> {
        let at = self.staging_dir()?.join(self.staged.to_string());
        self.staged += 1;
        self.step(&at, MountAction::Dir { mode: 0o700 })?;
        self.step(&at, MountAction::Bind(source, BindAttributes::UNCHANGED))?;
        Ok(at)
    }

    fn forbid_rename(
        &mut self,
        allowed: usize,
        path: &Path,
        node_type: NodeType,
        expected: Expected,
    ) {
        if self.paths.list[allowed].access == AccessMode::Write {
            let no_rename = self.no_rename.entry(allowed).or_default();
            let (_, strictest) = no_rename.entry(path.to_owned()).or_insert((node_type, expected));
            *strictest = expected.max(*strictest);
        }
    }

    /// Keeps the ancestors of `path` from being renamed. Otherwise `mv .git old` would move
    /// `.git/hooks` to a path that its rule does not cover.
    fn forbid_renaming_ancestors(&mut self, allowed: usize, path: &Path, expected: Expected) {
        for ancestor in path.ancestors().skip(1).filter(|path| !path.as_os_str().is_empty()) {
            self.forbid_rename(allowed, ancestor, NodeType::Dir, expected);
        }
    }

    /// Ensures that an entry of type `node_type` exists at `at`, to serve as a mount point.
    fn ensure_mount_point(&mut self, at: &Path, node_type: NodeType) -> Result<(), Cause> {
        let Some((top, region)) = self.region_of(at) else { return Ok(()) };
        let rest = at.strip_prefix(top).unwrap_or(at);
        match region {
            _ if top == at => Ok(()),
            Region::Tmpfs { mode } => {
                let mut path = top.to_owned();
                for name in rest {
                    path.push(name);
                    if path == at && node_type == NodeType::File {
                        return self.step(at, MountAction::File { mode: 0, text: [].into() });
                    }
                    self.step(&path, MountAction::Dir { mode })?;
                    self.regions.insert(path.clone().into(), region.clone());
                }
                Ok(())
            }
            Region::Host { allowed, within } => {
                self.ensure_mount_point_within(allowed, top, &within, rest).map_err(|cause| {
                    invalid_because(format_args!("cannot mount at {at:?}"), &cause)
                })?;
                match self.region_of(at) {
                    Some((_, Region::Tmpfs { .. })) => self.ensure_mount_point(at, node_type),
                    _ => Ok(()),
                }
            }
            Region::Leaf => Ok(()),
        }
    }

    /// Ensures that a mount point exists at `top/rest`, inside the allowed path `index`. `top` is a
    /// directory in the new root, and `within` is the same directory relative to the allowed path.
    fn ensure_mount_point_within(
        &mut self,
        index: usize,
        top: &Path,
        within: &Path,
        rest: &Path,
    ) -> Result<(), Cause> {
        let allowed = &self.paths.list[index];
        let mut directory = within.iter().try_fold(open_top(allowed)?, open_directory)?;
        let (mut at, mut within) = (top.to_owned(), within.to_owned());
        let mut names = rest.iter().peekable();
        while let Some(name) = names.next() {
            let is_last = names.peek().is_none();
            let is_missing = match rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) => temp_dirs::is_mount_point(&stat),
                Err(Errno::NOENT) => true,
                Err(errno) => return Err(io::Error::from(errno).into()),
            };
            if is_missing || is_last {
                self.forbid_renaming_ancestors(index, &within.join(name), Expected::Present);
            }
            if is_missing {
                let read_only = allowed
                    .subpath_rules
                    .iter()
                    .any(|rule| within.starts_with(&rule.path))
                    || self.paths.effect_at(&allowed.host.join(&within), NodeType::Dir).is_some();
                if allowed.access == AccessMode::Read || read_only {
                    return self.mirror(index, &at, &within, &directory, name);
                }
                self.temp_dirs.add_mount_point(directory, name)?;
                return if is_last { Ok(()) } else { self.add_skeleton(&at.join(name)) };
            }
            if !is_last {
                directory = open_directory(directory, name)?;
                at.push(name);
                within.push(name);
            }
        }
        Ok(())
    }

    /// Covers the directory `at` with a tmpfs that shows the same entries except `left_out`. A
    /// mount point can then be created there without changing the host's directory.
    fn mirror(
        &mut self,
        allowed: usize,
        at: &Path,
        within: &Path,
        directory: &OwnedFd,
        left_out: &OsStr,
    ) -> Result<(), Cause> {
        if at.parent().is_none() {
            return Err(invalid("all of / is granted, and has no such directory".into()));
        }
        let original = self.stage(MountSource::NewRoot(relative(at)?))?;
        self.add_skeleton(at)?;
        for (name, file_type) in entries(directory)? {
            let name = OsStr::from_bytes(name.as_bytes());
            let path = at.join(name);
            if name == left_out {
                continue;
            }
            let taken = self.regions.contains_key(path.as_os_str());
            let action = match file_type {
                FileType::Symlink if !taken => {
                    let target =
                        rustix::fs::readlinkat(directory, name, []).map_err(io::Error::from)?;
                    self.add_leaf(&path, MountAction::Link(target.into()))?;
                    continue;
                }
                FileType::Directory => MountAction::Dir { mode: 0 },
                _ => MountAction::File { mode: 0, text: [].into() },
            };
            self.step(&path, action)?;
            self.copy(&original.join(name), &path, BindAttributes::UNCHANGED)?;
            self.regions
                .entry(path.into())
                .or_insert(Region::Host { allowed, within: within.join(name) });
        }
        Ok(())
    }

    fn finish(mut self) -> Result<RootLayout, Cause> {
        // Protect the entries in `no_rename`. The kernel refuses to rename an entry that is a mount
        // point anywhere in the namespace, so bind the allowed path a second time in `STAGING_DIR`,
        // and mount on the entries there. Mounting on them where the command sees them would make
        // renames into and out of those directories fail with `EXDEV`.
        for (allowed, no_rename) in std::mem::take(&mut self.no_rename) {
            let copy = self.stage(self.source(allowed)?)?;
            for (path, (node_type, expected)) in no_rename.iter().rev() {
                self.mask(&copy.join(path), *node_type, *expected)?;
            }
        }
        self.ensure_mount_point(STAGING_DIR.as_ref(), NodeType::Dir)?;
        self.step(STAGING_DIR.as_ref(), MountAction::Mount(self.proc))?;
        for at in BTreeSet::from_iter(std::mem::take(&mut self.skeletons)) {
            self.step(&at, MountAction::RemountReadOnly)?;
        }
        // The new root contains only what was granted, so Landlock can allow reading all of it.
        self.step("/".as_ref(), MountAction::Allow(AccessFs::READ))?;
        Ok(RootLayout { steps: self.steps, scratch: self.scratch })
    }
}

/// Appends the steps that create `files` in the command's private directory, which is `temp`.
pub(super) fn add_private_files(
    steps: &mut HostBox<[MountStep]>,
    temp: &Path,
    files: BTreeMap<PathBuf, PrivateFile>,
) -> Result<(), Cause> {
    let mut all = std::mem::take(steps).into_vec();
    let parents: BTreeSet<_> = files.keys().flat_map(|path| path.ancestors().skip(1)).collect();
    for parent in parents.into_iter().filter(|parent| *parent != Path::new("")) {
        // Use mode 0777, because the command may run as a different user from the keeper, which
        // owns the directory.
        all.push(step(&temp.join(parent), MountAction::Dir { mode: 0o777 })?);
    }
    for (path, file) in files {
        let action = match file {
            PrivateFile::Bytes(bytes) => MountAction::File { mode: 0o644, text: bytes.into() },
            PrivateFile::Link(target) => MountAction::Link(c_string(target)?.into()),
        };
        all.push(step(&temp.join(path), action)?);
    }
    *steps = all.into();
    Ok(())
}

fn step(at: &Path, action: MountAction) -> Result<MountStep, Cause> {
    let path = relative(at)?;
    let mut parts = path.to_bytes().rsplitn(2, |byte| *byte == b'/');
    let mut next = || CString::new(parts.next().unwrap_or(b".")).unwrap_or_default().into();
    let (name, parent) = (next(), next());
    Ok(MountStep { path, parent, name, action })
}

fn relative(at: &Path) -> Result<HostBox<CStr>, Cause> {
    match at.as_os_str().as_bytes() {
        b"/" => Ok(c".".into()),
        absolute => {
            c_string(OsStr::from_bytes(absolute.get(1..).unwrap_or_default())).map(Into::into)
        }
    }
}

#[allow(clippy::disallowed_methods, reason = "the system's directories are host paths")]
fn open_top(allowed: &AllowedPath<'_>) -> io::Result<OwnedFd> {
    match &allowed.handle {
        Some(handle) => handle.as_fd().try_clone_to_owned(),
        None => Ok(rustix::fs::open(&allowed.host, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?),
    }
}

fn open_directory(parent: OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?)
}

fn entries(directory: &OwnedFd) -> io::Result<Vec<(CString, FileType)>> {
    let listed =
        rustix::fs::openat(directory, c".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let mut entries = Vec::new();
    for entry in rustix::fs::Dir::new(listed)? {
        let name = entry?.file_name().to_owned();
        if !matches!(name.to_bytes(), b"." | b"..") {
            let stat = rustix::fs::statat(directory, &name, AtFlags::SYMLINK_NOFOLLOW)?;
            entries.push((name, FileType::from_raw_mode(stat.st_mode)));
        }
    }
    Ok(entries)
}
