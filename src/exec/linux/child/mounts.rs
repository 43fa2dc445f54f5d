//! The steps that build a command's root, and the keeper's code that runs them.
//!
//! Every path in the new root is resolved beneath that root without following symlinks, since other
//! commands can modify parts of the tree while it is being built.

use core::ffi::CStr;

use super::confine::{AccessFs, Ruleset};
use super::report::{AtStage, SetupFailure, Stage};
use super::sys::{self, Fd, RawErrno, RawFd, syscall};
use crate::exec::linux::HostBox;

#[derive(Debug)]
pub(crate) struct MountStep {
    /// The path that the step acts on, relative to the new root.
    pub(crate) path: HostBox<CStr>,
    pub(crate) parent: HostBox<CStr>,
    pub(crate) name: HostBox<CStr>,
    pub(crate) action: MountAction,
}

#[derive(Debug)]
pub(crate) enum MountAction {
    Dir {
        mode: u32,
    },
    File {
        mode: u32,
        text: HostBox<[u8]>,
    },
    Link(HostBox<CStr>),
    Chown {
        uid: u32,
        gid: u32,
    },
    Mount(Filesystem),
    /// Mounts a copy of the source and of the mounts beneath it.
    Bind(MountSource, BindAttributes),
    /// Covers the entry at the step's path with a read-only bind mount. The mount's source is the
    /// path `mask`, or the entry itself if `mask` is `None`. Other processes may be renaming the
    /// entry, so the step fails with `ESTALE` unless the entry matches `expected`.
    BindReadOnly {
        mask: Option<HostBox<CStr>>,
        expected: Expected,
    },
    /// Makes one mount read-only, but not those beneath it.
    RemountReadOnly,
    /// Adds a Landlock rule for something that exists only in the new root.
    Allow(AccessFs),
}

/// What must be at a path that is to be masked or bound read-only. The variants are ordered from
/// least to most strict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Expected {
    Optional,
    Present,
    /// The entry must have this device and inode number.
    Inode(u64, u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Filesystem {
    /// A tmpfs that holds only mount points, links and generated files.
    Skeleton,
    /// A tmpfs that the command can write to.
    Scratch,
    Devpts,
    Proc,
    /// A writable procfs. It is used only if the broker performs all of the command's writes, which
    /// is safe because the broker allows writing to only a few files in `/proc`.
    WritableProc,
}

#[derive(Debug)]
pub(crate) enum MountSource {
    /// The sandbox's root, which is the keeper's working directory. A descriptor would not work
    /// here: `unshare` moves the working directory into the new mount namespace, but leaves open
    /// descriptors on the old namespace's mounts.
    WorkingDirectory,
    /// A host path, and the device and inode that it must still lead to.
    Host(HostBox<CStr>, Option<(u64, u64)>),
    /// A path in the new root.
    NewRoot(HostBox<CStr>),
}

/// Whether a bind mount keeps its source's write access and device access.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BindAttributes {
    pub(crate) writable: bool,
    pub(crate) devices: bool,
}

impl BindAttributes {
    pub(crate) const UNCHANGED: Self = Self { writable: true, devices: true };
}

const READ_ONLY: u64 = 0x1;
const NO_SETUID: u64 = 0x2;
const NO_DEVICES: u64 = 0x4;
const NO_EXECUTION: u64 = 0x8;

impl MountStep {
    /// Creates the step's mount without attaching it. Returns `None` unless the action is `Mount`
    /// or `Bind`.
    fn detached_mount(&self, root: RawFd) -> sys::Result<Option<Fd>> {
        Ok(Some(match &self.action {
            MountAction::Mount(filesystem) => filesystem.create()?,
            MountAction::Bind(source, attributes) => {
                let tree = source.copy(root)?;
                let read_only = if attributes.writable { 0 } else { READ_ONLY };
                let no_devices = if attributes.devices { 0 } else { NO_DEVICES };
                mount_setattr(&tree, libc::AT_RECURSIVE, NO_SETUID | read_only | no_devices)?;
                tree
            }
            _ => return Ok(None),
        }))
    }

    /// Runs this step in the new root `root`. `cached_parent` holds the path and descriptor of the
    /// previous step's parent directory, if that step opened it.
    fn run<'s>(
        &'s self,
        root: RawFd,
        cached_parent: &mut Option<(&'s CStr, Fd)>,
        ruleset: &Ruleset,
    ) -> sys::Result {
        // Reuse the previous step's descriptor if this step has the same parent directory. A step
        // changes only an entry of its parent, so the descriptor still refers to the right
        // directory.
        cached_parent.take_if(|(path, _)| *path != &*self.parent);
        let mut parent = || match cached_parent {
            Some((_, open)) => Ok(open.raw()),
            None => Ok(cached_parent
                .insert((&self.parent, sys::openat2_beneath(root, &self.parent)?))
                .1
                .raw()),
        };
        let target = || sys::openat2_beneath(root, &self.path);
        if let Some(mount) = self.detached_mount(root)? {
            return move_mount(&mount, parent()?, &self.name);
        }
        match &self.action {
            MountAction::Dir { mode } => sys::mkdirat(parent()?, &self.name, *mode),
            MountAction::File { mode, text } if text.is_empty() => {
                sys::mknodat(parent()?, &self.name, *mode)
            }
            MountAction::File { mode, text } => {
                let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL;
                let file = sys::openat(parent()?, &self.name, flags, *mode)?;
                sys::write(file.raw(), text)
            }
            MountAction::Chown { uid, gid } => sys::fchownat(parent()?, &self.name, *uid, *gid),
            MountAction::Link(target) => sys::symlinkat(target, parent()?, &self.name),
            MountAction::BindReadOnly { mask, expected } => {
                match self.bind_read_only(root, mask.as_deref(), *expected) {
                    // These errors mean that the entry has been removed, or replaced by one of
                    // another file type, since the host planned this step.
                    Err(RawErrno(
                        libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::EINVAL | libc::EXDEV,
                    )) => {
                        if *expected == Expected::Optional {
                            Ok(())
                        } else {
                            Err(RawErrno(libc::ESTALE))
                        }
                    }
                    other => other,
                }
            }
            MountAction::RemountReadOnly => mount_setattr(&target()?, 0, READ_ONLY),
            MountAction::Allow(rights) => ruleset.allow(target()?.raw(), *rights),
            MountAction::Mount(_) | MountAction::Bind(..) => Ok(()),
        }
    }

    fn bind_read_only(&self, root: RawFd, mask: Option<&CStr>, expected: Expected) -> sys::Result {
        let target = sys::openat2_beneath(root, &self.path)?;
        if let Expected::Inode(device, inode) = expected {
            let found = sys::fstat(target.raw())?;
            if (found.st_dev, found.st_ino) != (device, inode) {
                return Err(RawErrno(libc::ESTALE));
            }
        }
        let mask = mask.map(|mask| sys::openat2_beneath(root, mask)).transpose()?;
        let tree = open_tree(mask.as_ref().unwrap_or(&target).raw(), c"")?;
        mount_setattr(&tree, libc::AT_RECURSIVE, NO_SETUID | READ_ONLY | NO_DEVICES)?;
        move_mount(&tree, target.raw(), c"")
    }
}

/// Enters a new mount namespace. The root directory is still the host's afterwards.
pub(crate) fn unshare() -> Result<(), SetupFailure> {
    // SAFETY: takes no pointer, and the keeper shares no filesystem state with the host.
    unsafe { syscall!(SYS_unshare, libc::CLONE_NEWNS) }.at("make a mount namespace")?;
    // Make the mounts private. Otherwise a later mount on the host would propagate into a read-only
    // tree, and be writable there.
    // SAFETY: the target is a C string, and a change of propagation takes no other pointer.
    unsafe { syscall!(SYS_mount, 0, c"/".as_ptr(), 0, libc::MS_REC | libc::MS_PRIVATE, 0) }
        .at("make the mounts private")?;
    Ok(())
}

/// Returns a detached, read-only mount of the file at the host path `path`. Fails with `ESTALE`
/// unless the file's device and inode are `identity`.
pub(crate) fn read_only_copy(path: &CStr, identity: (u64, u64)) -> sys::Result<Fd> {
    let mount = open_tree(libc::AT_FDCWD, path)?;
    let found = sys::fstat(mount.raw())?;
    if (found.st_dev, found.st_ino) != identity {
        return Err(RawErrno(libc::ESTALE));
    }
    mount_setattr(&mount, 0, READ_ONLY | NO_SETUID | NO_DEVICES).map(|()| mount)
}

/// What happens when a step would create an entry that exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfExists {
    Refused,
    /// The existing entry is used. A session needs this, because its earlier commands have left
    /// their mount points in the shared temporary directory.
    Kept,
}

/// Builds the new root from `steps` and switches to it. Call [`unshare`] first. The first step must
/// mount the root itself.
pub(crate) fn build_and_pivot(
    steps: &[MountStep],
    ruleset: &Ruleset,
    existing: IfExists,
) -> Result<(), SetupFailure> {
    // Mount the new root on top of the old one. Path lookups still start in the old root, so host
    // paths resolve as before.
    let first = steps.first().map_or(Ok(None), |step| step.detached_mount(libc::AT_FDCWD));
    let root = first.and_then(|mount| mount.ok_or(RawErrno(libc::EINVAL))).at(Stage::Mount(0))?;
    sys::openat(libc::AT_FDCWD, c"/", libc::O_PATH, 0)
        .and_then(|old| move_mount(&root, old.raw(), c""))
        .at(Stage::Mount(0))?;
    let mut cached_parent = None;
    for (index, step) in (0..steps.len()).zip(steps).skip(1) {
        match step.run(root.raw(), &mut cached_parent, ruleset) {
            Err(RawErrno(libc::EEXIST)) if existing == IfExists::Kept => {}
            result => result.at(Stage::Mount(index))?,
        }
    }

    sys::fchdir(root.raw()).at("enter the new root")?;
    let here = c".".as_ptr();
    // SAFETY: both are C strings.
    unsafe { syscall!(SYS_pivot_root, here, here) }.at("switch to the new root")?;
    // SAFETY: the target is a C string.
    unsafe { syscall!(SYS_umount2, here, libc::MNT_DETACH) }.at("drop the old root")?;
    Ok(())
}

/// Detaches what `steps` have mounted in the new root, which is the working directory. The kernel
/// will not remove a directory that is a mount point in the caller's own namespace.
pub(crate) fn unmount_all(steps: &[MountStep]) {
    let flags = libc::MNT_DETACH | libc::UMOUNT_NOFOLLOW;
    for step in steps.iter().rev() {
        if matches!(step.action, MountAction::Mount(_) | MountAction::Bind(..)) {
            // SAFETY: the target is a C string.
            let _ = unsafe { syscall!(SYS_umount2, step.path.as_ptr(), flags) };
        }
    }
}

impl MountSource {
    fn copy(&self, root: RawFd) -> sys::Result<Fd> {
        match self {
            Self::WorkingDirectory => open_tree(libc::AT_FDCWD, c""),
            Self::NewRoot(path) => open_tree(sys::openat2_beneath(root, path)?.raw(), c""),
            Self::Host(path, None) => open_tree(libc::AT_FDCWD, path),
            Self::Host(path, Some(identity)) => {
                let tree = open_tree(libc::AT_FDCWD, path)?;
                let found = sys::fstat(tree.raw())?;
                let same = (found.st_dev, found.st_ino) == *identity;
                if same { Ok(tree) } else { Err(RawErrno(libc::ESTALE)) }
            }
        }
    }
}

impl Filesystem {
    fn create(self) -> sys::Result<Fd> {
        const CLOSE_ON_EXEC: u32 = 1;
        const SET_STRING: u32 = 1;
        const CREATE: u32 = 6;
        let (kind, option, value, attributes) = match self {
            Self::Skeleton => (c"tmpfs", c"mode", c"755", NO_DEVICES),
            Self::Scratch => (c"tmpfs", c"mode", c"700", NO_DEVICES),
            Self::Devpts => (c"devpts", c"ptmxmode", c"666", NO_EXECUTION),
            // `hidepid` hides the keeper, whose `cmdline` would reveal the host's command line. The
            // mount is read-only because a command that runs as root could otherwise write to the
            // files in `/proc/sys`.
            Self::Proc => {
                (c"proc", c"hidepid", c"ptraceable", READ_ONLY | NO_DEVICES | NO_EXECUTION)
            }
            Self::WritableProc => (c"proc", c"hidepid", c"ptraceable", NO_DEVICES | NO_EXECUTION),
        };
        // Limit a scratch tmpfs to 25% of the machine's memory. At the kernel's default of 50%,
        // `/tmp` and `/dev/shm` together could take all of it.
        let size = matches!(self, Self::Scratch).then_some((c"size", c"25%"));
        // SAFETY: every pointer is a C string, or null where the `fsconfig` operation takes none.
        unsafe {
            let context = Fd::adopt(syscall!(SYS_fsopen, kind.as_ptr(), CLOSE_ON_EXEC)?);
            for (name, value) in [(option, value)].into_iter().chain(size) {
                syscall!(
                    SYS_fsconfig,
                    context.raw(),
                    SET_STRING,
                    name.as_ptr(),
                    value.as_ptr(),
                    0
                )?;
            }
            syscall!(SYS_fsconfig, context.raw(), CREATE, 0, 0, 0)?;
            syscall!(SYS_fsmount, context.raw(), CLOSE_ON_EXEC, NO_SETUID | attributes)
                .map(Fd::adopt)
        }
    }
}

fn open_tree(dir: RawFd, path: &CStr) -> sys::Result<Fd> {
    const CLONE: i32 = 1;
    let flags = CLONE | libc::O_CLOEXEC | libc::AT_RECURSIVE | libc::AT_EMPTY_PATH;
    // SAFETY: `path` is a C string.
    unsafe { syscall!(SYS_open_tree, dir, path.as_ptr(), flags) }.map(Fd::adopt)
}

fn mount_setattr(mount: &Fd, flags: i32, attributes: u64) -> sys::Result {
    let change = [attributes, 0, 0, 0];
    let (flags, size) = (flags | libc::AT_EMPTY_PATH, size_of_val(&change));
    // SAFETY: the path is a C string, and `change` is laid out as `struct mount_attr`.
    unsafe { syscall!(SYS_mount_setattr, mount.raw(), c"".as_ptr(), flags, change.as_ptr(), size) }
        .map(drop)
}

/// Attaches `mount` at `name` in the directory `target`, without following a symlink. If `name` is
/// empty, attaches it at `target` itself.
fn move_mount(mount: &Fd, target: RawFd, name: &CStr) -> sys::Result {
    const EITHER_MAY_BE_EMPTY: u32 = 0x04 | 0x40;
    if name == c".." {
        return Err(RawErrno(libc::EXDEV));
    }
    let (empty, name) = (c"".as_ptr(), name.as_ptr());
    // SAFETY: both paths are C strings.
    unsafe { syscall!(SYS_move_mount, mount.raw(), empty, target, name, EITHER_MAY_BE_EMPTY) }
        .map(drop)
}
