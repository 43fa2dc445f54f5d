//! The steps that build a command's root, and the keeper's code that takes them.
//!
//! Every path in the new root is resolved beneath it with no link followed, since parts of it are
//! open to other commands meanwhile.

use std::ffi::{CStr, CString};
use std::os::fd::RawFd;

use super::landlock::{Rights, Ruleset};
use super::raw::{self, Errno, Fd, syscall};
use super::report::{At, Failure, Stage};

#[derive(Debug)]
pub(super) struct Step {
    /// Relative to the new root.
    pub(super) path: CString,
    parent: CString,
    name: CString,
    action: Action,
}

#[derive(Debug)]
pub(super) enum Action {
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        text: String,
    },
    Link(CString),
    Mount(Filesystem),
    /// Mounts a copy of the source and of the mounts beneath it.
    Attach(Source, Attributes),
    /// Mounts a read-only copy of `mask`, or else of the entry itself, on an entry that others may
    /// be moving. Fails with `ESTALE` unless that is as expected.
    Cover {
        mask: Option<CString>,
        expected: Expected,
    },
    /// Makes one mount read-only, but not those beneath it.
    Seal,
    /// Adds a Landlock rule for something that exists only in the new root.
    Allow(Rights),
}

/// What must be at a path that is to be covered. The laxest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Expected {
    Perhaps,
    Something,
    /// This device and inode.
    Exactly(u64, u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Filesystem {
    Scaffold,
    Scratch,
    Terminals,
    Processes,
}

#[derive(Debug)]
pub(super) enum Source {
    /// The sandbox's root. The working directory is the one handle that the kernel carries over
    /// into a new mount namespace.
    WorkingDirectory,
    /// A host path, and the device and inode that it must still lead to.
    Host(CString, Option<(u64, u64)>),
    /// A path in the new root.
    View(CString),
}

/// What a mount may keep of its source's rights.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attributes {
    pub(super) writable: bool,
    pub(super) devices: bool,
}

impl Attributes {
    pub(super) const UNCHANGED: Self = Self { writable: true, devices: true };
}

const READ_ONLY: u64 = 0x1;
const NO_SETUID: u64 = 0x2;
const NO_DEVICES: u64 = 0x4;
const NO_EXECUTION: u64 = 0x8;

impl Step {
    pub(super) fn new(path: CString, action: Action) -> Self {
        let mut parts = path.to_bytes().rsplitn(2, |byte| *byte == b'/');
        let mut next = || CString::new(parts.next().unwrap_or(b".")).unwrap_or_default();
        let (name, parent) = (next(), next());
        Self { path, parent, name, action }
    }

    /// The new mount, if this step is one that mounts.
    fn detached_mount(&self, root: RawFd) -> raw::Result<Option<Fd>> {
        Ok(Some(match &self.action {
            Action::Mount(filesystem) => filesystem.create()?,
            Action::Attach(source, attributes) => {
                let tree = source.copy(root)?;
                let read_only = if attributes.writable { 0 } else { READ_ONLY };
                let no_devices = if attributes.devices { 0 } else { NO_DEVICES };
                restrict(&tree, libc::AT_RECURSIVE, NO_SETUID | read_only | no_devices)?;
                tree
            }
            _ => return Ok(None),
        }))
    }

    /// `folder` is the parent of the previous step's path, if that step opened it.
    fn take<'s>(
        &'s self,
        root: RawFd,
        folder: &mut Option<(&'s CStr, Fd)>,
        ruleset: &Ruleset,
    ) -> raw::Result {
        // Steps with one parent change only what is in it, so they can share its handle.
        folder.take_if(|(path, _)| *path != &*self.parent);
        let mut parent = || match folder {
            Some((_, open)) => Ok(open.raw()),
            None => Ok(folder.insert((&self.parent, raw::locate(root, &self.parent)?)).1.raw()),
        };
        let target = || raw::locate(root, &self.path);
        if let Some(mount) = self.detached_mount(root)? {
            return attach(&mount, parent()?, &self.name);
        }
        match &self.action {
            Action::Folder { mode } => raw::make_dir(parent()?, &self.name, *mode),
            Action::File { mode, text } if text.is_empty() => {
                raw::make_file(parent()?, &self.name, *mode)
            }
            Action::File { mode, text } => {
                let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL;
                let file = raw::open(parent()?, &self.name, flags, *mode)?;
                raw::write(file.raw(), text.as_bytes())
            }
            Action::Link(target) => raw::make_link(target, parent()?, &self.name),
            Action::Cover { mask, expected } => {
                match self.cover(root, mask.as_deref(), *expected) {
                    // The entry is gone, or is no longer of the mask's shape.
                    Err(Errno(
                        libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::EINVAL | libc::EXDEV,
                    )) => {
                        if *expected == Expected::Perhaps {
                            Ok(())
                        } else {
                            Err(Errno(libc::ESTALE))
                        }
                    }
                    other => other,
                }
            }
            Action::Seal => restrict(&target()?, 0, READ_ONLY),
            Action::Allow(rights) => ruleset.allow(target()?.raw(), *rights),
            Action::Mount(_) | Action::Attach(..) => Ok(()),
        }
    }

    fn cover(&self, root: RawFd, mask: Option<&CStr>, expected: Expected) -> raw::Result {
        let target = raw::locate(root, &self.path)?;
        if let Expected::Exactly(device, inode) = expected {
            let found = raw::stat(target.raw())?;
            if (found.st_dev, found.st_ino) != (device, inode) {
                return Err(Errno(libc::ESTALE));
            }
        }
        let mask = mask.map(|mask| raw::locate(root, mask)).transpose()?;
        let tree = copy_tree(mask.as_ref().unwrap_or(&target).raw(), c"")?;
        restrict(&tree, libc::AT_RECURSIVE, NO_SETUID | READ_ONLY | NO_DEVICES)?;
        attach(&tree, target.raw(), c"")
    }
}

/// Enters a new mount namespace, which has the host's root so far.
pub(super) fn unshare() -> Result<(), Failure> {
    // SAFETY: takes no pointer, and the keeper shares no filesystem state with the host.
    unsafe { syscall!(SYS_unshare, libc::CLONE_NEWNS) }.at("make a mount namespace")?;
    // Otherwise a later mount on the host would show up in a read-only place, writable.
    // SAFETY: the target is a C string, and a change of propagation takes no other pointer.
    unsafe { syscall!(SYS_mount, 0, c"/".as_ptr(), 0, libc::MS_REC | libc::MS_PRIVATE, 0) }
        .at("make the mounts private")?;
    Ok(())
}

/// A read-only mount, attached nowhere, of the file at a host path.
pub(super) fn read_only_copy(path: &CStr, identity: (u64, u64)) -> raw::Result<Fd> {
    let mount = copy_tree(libc::AT_FDCWD, path)?;
    let found = raw::stat(mount.raw())?;
    if (found.st_dev, found.st_ino) != identity {
        return Err(Errno(libc::ESTALE));
    }
    restrict(&mount, 0, READ_ONLY | NO_SETUID | NO_DEVICES).map(|()| mount)
}

/// After [`unshare`], switches to the root that `steps` build. The first of them mounts it.
pub(super) fn enter(steps: &[Step], ruleset: &Ruleset) -> Result<(), Failure> {
    // Mounted on top of the old root, it leaves host paths to resolve as they did.
    let first = steps.first().map_or(Ok(None), |step| step.detached_mount(libc::AT_FDCWD));
    let root = first.and_then(|mount| mount.ok_or(Errno(libc::EINVAL))).at(Stage::View(0))?;
    raw::open(libc::AT_FDCWD, c"/", libc::O_PATH, 0)
        .and_then(|old| attach(&root, old.raw(), c""))
        .at(Stage::View(0))?;
    let mut folder = None;
    for (index, step) in steps.iter().enumerate().skip(1) {
        step.take(root.raw(), &mut folder, ruleset).at(Stage::View(index))?;
    }

    raw::enter_dir(root.raw()).at("enter the new root")?;
    let here = c".".as_ptr();
    // SAFETY: both are C strings.
    unsafe { syscall!(SYS_pivot_root, here, here) }.at("switch to the new root")?;
    // SAFETY: the target is a C string.
    unsafe { syscall!(SYS_umount2, here, libc::MNT_DETACH) }.at("drop the old root")?;
    Ok(())
}

impl Source {
    fn copy(&self, root: RawFd) -> raw::Result<Fd> {
        match self {
            Self::WorkingDirectory => copy_tree(libc::AT_FDCWD, c""),
            Self::View(path) => copy_tree(raw::locate(root, path)?.raw(), c""),
            Self::Host(path, None) => copy_tree(libc::AT_FDCWD, path),
            Self::Host(path, Some(identity)) => {
                let tree = copy_tree(libc::AT_FDCWD, path)?;
                let found = raw::stat(tree.raw())?;
                let same = (found.st_dev, found.st_ino) == *identity;
                if same { Ok(tree) } else { Err(Errno(libc::ESTALE)) }
            }
        }
    }
}

impl Filesystem {
    fn create(self) -> raw::Result<Fd> {
        const CLOSE_ON_EXEC: u32 = 1;
        const SET_STRING: u32 = 1;
        const CREATE: u32 = 6;
        let (kind, option, value, attributes) = match self {
            Self::Scaffold => (c"tmpfs", c"mode", c"755", NO_DEVICES),
            Self::Scratch => (c"tmpfs", c"mode", c"700", NO_DEVICES),
            Self::Terminals => (c"devpts", c"ptmxmode", c"666", NO_EXECUTION),
            // `hidepid` hides the keeper, whose command line is the host's. Read-only, because a
            // command that runs as root owns the files of `/proc/sys`.
            Self::Processes => {
                (c"proc", c"hidepid", c"ptraceable", READ_ONLY | NO_DEVICES | NO_EXECUTION)
            }
        };
        // Of the machine's memory. At the kernel's default, `/tmp` and `/dev/shm` could take it all.
        let size = matches!(self, Self::Scratch).then_some((c"size", c"25%"));
        // SAFETY: every pointer is a C string, or null where the command takes none.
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

fn copy_tree(dir: RawFd, path: &CStr) -> raw::Result<Fd> {
    const CLONE: i32 = 1;
    let flags = CLONE | libc::O_CLOEXEC | libc::AT_RECURSIVE | libc::AT_EMPTY_PATH;
    // SAFETY: `path` is a C string.
    unsafe { syscall!(SYS_open_tree, dir, path.as_ptr(), flags) }.map(Fd::adopt)
}

fn restrict(mount: &Fd, flags: i32, attributes: u64) -> raw::Result {
    let change = [attributes, 0, 0, 0];
    let (flags, size) = (flags | libc::AT_EMPTY_PATH, size_of_val(&change));
    // SAFETY: the path is a C string, and `change` is laid out as `struct mount_attr`.
    unsafe { syscall!(SYS_mount_setattr, mount.raw(), c"".as_ptr(), flags, change.as_ptr(), size) }
        .map(drop)
}

/// Mounts on `name` in `target`, without following a link, or on `target` itself if that is empty.
fn attach(mount: &Fd, target: RawFd, name: &CStr) -> raw::Result {
    const EITHER_MAY_BE_EMPTY: u32 = 0x04 | 0x40;
    if name == c".." {
        return Err(Errno(libc::EXDEV));
    }
    let (empty, name) = (c"".as_ptr(), name.as_ptr());
    // SAFETY: both paths are C strings.
    unsafe { syscall!(SYS_move_mount, mount.raw(), empty, target, name, EITHER_MAY_BE_EMPTY) }
        .map(drop)
}
