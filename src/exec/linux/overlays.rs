//! Mounts of overlayfs in a private mount namespace, for branches and disposable grants.
//!
//! Each overlay is mounted on top of its own lower directory, so a keeper that enters the namespace
//! finds the overlay at the usual path. The host reaches the same mount through a descriptor.

use std::ffi::{OsStr, c_int};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::broker::open_host_proc;
use super::c_string;
use super::child::holder::{HolderConfig, OverlayMount};
use super::child::ids::IdMaps;
use super::holder::Holder;
use super::process::StartError;
use super::spawn::Joined;
use super::temp_dirs::TempDirs;
use crate::error::Cause;

/// The directories of one overlay.
#[derive(Debug)]
pub(crate) struct OverlayDirs {
    pub(crate) lower: PathBuf,
    /// The device and inode that `lower` must lead to.
    pub(crate) identity: (u64, u64),
    /// The directory that receives the changes.
    pub(crate) upper: PathBuf,
    /// An empty directory on the filesystem of `upper`.
    pub(crate) work: PathBuf,
}

/// A mount namespace with overlays in it. The overlays stay usable until this value and every
/// descriptor that was opened in them have been dropped.
#[derive(Debug)]
pub(crate) struct Overlays {
    holder: Holder,
    /// The `CLONE_NEW*` flags of the holder's namespaces that a keeper must enter.
    namespaces: c_int,
}

impl OverlayDirs {
    fn to_mount(&self) -> Result<OverlayMount, Cause> {
        if holds_mount(&self.lower)? {
            let why = format!(
                "overlayfs would hide a filesystem that is mounted inside {:?}",
                self.lower
            );
            return Err(Cause::new(crate::ErrorKind::Unsupported, why));
        }
        let escape = |path: &Path| {
            let escaped =
                |&byte: &u8| b",:\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
            Vec::from_iter(path.as_os_str().as_bytes().iter().flat_map(escaped))
        };
        let (upper, work) = (escape(&self.upper), escape(&self.work));
        let options =
            [&b"userxattr,index=off,lowerdir=.,upperdir="[..], &upper, b",workdir=", &work]
                .concat();
        Ok(OverlayMount {
            lower: c_string(&self.lower)?.into(),
            identity: self.identity,
            options: c_string(OsStr::from_bytes(&options))?.into(),
        })
    }
}

fn holds_mount(dir: &Path) -> io::Result<bool> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let (table, mut mounts) = (
        rustix::fs::openat(open_host_proc()?, c"thread-self/mountinfo", flags, Mode::empty())?,
        Vec::new(),
    );
    io::Read::read_to_end(&mut std::fs::File::from(table), &mut mounts)?;
    // The fifth field of a `mountinfo` line is the mount point. The kernel escapes space, tab,
    // newline and backslash there in octal, so escape `dir` in the same way.
    let escape = |byte: &u8| {
        if b" \t\n\\".contains(byte) { format!("\\{byte:03o}").into_bytes() } else { vec![*byte] }
    };
    let prefix = Vec::from_iter(dir.join("").as_os_str().as_bytes().iter().flat_map(escape));
    let mut points = mounts
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b' ').nth(4));
    Ok(points.any(|point| point.starts_with(&prefix)))
}

fn holder_config(ids: IdMaps, overlays: Box<[OverlayMount]>, temp_dirs: TempDirs) -> HolderConfig {
    let temp_dirs = temp_dirs.0.into();
    HolderConfig {
        ids,
        makes_network: false,
        gateway: None,
        overlays,
        confinement: None,
        temp_dirs,
    }
}

/// Whether this thread has `CAP_SYS_ADMIN`, and so may mount without a new user namespace. That is
/// preferred, because overlayfs can then copy up files of every owner.
fn is_privileged() -> bool {
    let sets = rustix::thread::capabilities(None);
    sets.is_ok_and(|sets| sets.effective.contains(rustix::thread::CapabilitySet::SYS_ADMIN))
}

impl Overlays {
    /// Mounts one overlay in a new mount namespace.
    #[cfg(feature = "branch")]
    pub(crate) fn mount(dirs: OverlayDirs) -> Result<Self, Cause> {
        Self::mount_within(&[dirs], &[], TempDirs::default())
    }

    /// Mounts overlays in a new mount namespace, which is created inside the namespaces `joined`.
    /// `temp_dirs` are removed when the returned value is dropped.
    pub(super) fn mount_within(
        all: &[OverlayDirs],
        joined: &Joined,
        temp_dirs: TempDirs,
    ) -> Result<Self, Cause> {
        let has_user_namespace = joined.iter().any(|(_, kinds)| kinds & libc::CLONE_NEWUSER != 0);
        let (ids, new) = match has_user_namespace || is_privileged() {
            true => (IdMaps::Inherited, 0),
            false => (IdMaps::for_user(None), libc::CLONE_NEWUSER),
        };
        let mounts = all.iter().map(OverlayDirs::to_mount).collect::<Result<_, _>>()?;
        let holder = Holder::start(holder_config(ids, mounts, temp_dirs), new, joined, None);
        Ok(Self {
            holder: holder.map_err(StartError::into_cause)?,
            namespaces: new | libc::CLONE_NEWNS,
        })
    }

    /// Shares the mount namespace of another [`Overlays`], which may belong to another process.
    /// `holder` is the id of the process that keeps that namespace alive.
    #[cfg(feature = "branch")]
    pub(crate) fn join(holder: c_int) -> Result<Self, Cause> {
        use std::os::fd::AsRawFd;

        use rustix::fs::AtFlags;
        let pid = rustix::process::Pid::from_raw(holder).ok_or(rustix::io::Errno::SRCH)?;
        let (pidfd, proc) = (
            rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?,
            open_host_proc()?,
        );
        let user_namespace =
            |of: &str| rustix::fs::statat(&proc, format!("{of}/ns/user"), AtFlags::empty());
        let is_own = user_namespace("self")?.st_ino == user_namespace(&holder.to_string())?.st_ino;
        let namespaces = libc::CLONE_NEWNS | if is_own { 0 } else { libc::CLONE_NEWUSER };
        let config = holder_config(IdMaps::Inherited, [].into(), TempDirs::default());
        let holder = Holder::start(config, 0, &[(pidfd.as_raw_fd(), namespaces)], None);
        Ok(Self { holder: holder.map_err(StartError::into_cause)?, namespaces })
    }

    /// The process id to pass to [`join`](Self::join).
    #[cfg(feature = "branch")]
    pub(crate) fn holder(&self) -> c_int {
        self.holder.pid
    }

    /// Opens the overlay that is mounted at the absolute path `lower`.
    pub(crate) fn open(&self, lower: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = format!("{}/root", self.holder.pid);
        let root = rustix::fs::openat(open_host_proc()?, root, flags, Mode::empty())?;
        let resolve = rustix::fs::ResolveFlags::IN_ROOT | rustix::fs::ResolveFlags::NO_SYMLINKS;
        let dir = rustix::fs::openat2(root, lower, flags, Mode::empty(), resolve)?;
        // Check that `dir` is the overlay. If an ordinary directory had replaced the mount point,
        // writes would go to that directory instead.
        match rustix::fs::fstatfs(&dir)?.f_type == libc::OVERLAYFS_SUPER_MAGIC {
            true => Ok(dir),
            false => Err(rustix::io::Errno::STALE.into()),
        }
    }

    pub(super) fn namespaces(&self) -> (RawFd, c_int) {
        (self.holder.pidfd(), self.namespaces)
    }
}
