//! Landlock rulesets. See landlock(7).

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{FileType, OFlags};

use super::child::confine::{AccessFs, Ruleset};
use super::child::sys::{self, Fd, RawErrno, syscall};
use crate::exec::Obstacle;
use crate::exec::allowed::{AllowedPath, NodeType};
use crate::exec::plan::{AccessMode, GrantOrigin};

/// The version of the kernel's Landlock interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Abi(pub(super) u32);

impl Abi {
    pub(super) fn detect() -> Result<Self, Obstacle> {
        const VERSION: u32 = 1;
        // SAFETY: with this flag the call takes no attributes.
        match unsafe { syscall!(SYS_landlock_create_ruleset, 0, 0, VERSION) } {
            Ok(version) => Ok(Self(version as u32)),
            Err(RawErrno(libc::EOPNOTSUPP)) => Err(Obstacle::new(
                "Landlock is turned off in this kernel",
                "add landlock to the lsm= boot parameter",
            )),
            Err(errno) => Err(Obstacle::new(
                format!("Landlock is not available: {}", io::Error::from(errno)),
                "use Linux 5.19 or later, and let the container's seccomp profile pass Landlock",
            )),
        }
    }

    /// Whether this version has `LANDLOCK_ACCESS_FS_REFER`. Without that right, every ruleset
    /// forbids renames between directories.
    pub(super) fn allows_reparenting(self) -> bool {
        self.0 >= 2
    }

    pub(super) fn governs_truncation(self) -> bool {
        self.0 >= 3
    }

    pub(super) fn governs_tcp(self) -> bool {
        self.0 >= 4
    }

    pub(super) fn governs_device_ioctls(self) -> bool {
        self.0 >= 5
    }

    /// Whether this version can confine signals and abstract sockets.
    pub(super) fn has_scopes(self) -> bool {
        self.0 >= 6
    }

    pub(super) fn governs_socket_paths(self) -> bool {
        self.0 >= 9
    }

    /// The filesystem rights that this version knows. Each is denied wherever no rule grants it.
    fn handled(self) -> u64 {
        let count = match self.0 {
            ..=1 => 13,
            2 => 14,
            3 | 4 => 15,
            5..=8 => 16,
            9.. => 17,
        };
        (1 << count) - 1
    }
}

const EXECUTE: u64 = 1 << 0;
const WRITE_FILE: u64 = 1 << 1;
const READ_FILE: u64 = 1 << 2;
const READ_DIR: u64 = 1 << 3;
const REMOVE_DIR: u64 = 1 << 4;
const REMOVE_FILE: u64 = 1 << 5;
const MAKE_DIR: u64 = 1 << 7;
const MAKE_SOCK: u64 = 1 << 9;
/// The rights to remove entries, and to create directories, files, sockets, FIFOs and symlinks.
/// Creating devices is never allowed.
const CHANGE_ENTRIES: u64 =
    REMOVE_DIR | REMOVE_FILE | MAKE_DIR | 1 << 8 | MAKE_SOCK | 1 << 10 | 1 << 12;
const REFER: u64 = 1 << 13;
const TRUNCATE: u64 = 1 << 14;
const IOCTL_DEV: u64 = 1 << 15;
const RESOLVE_UNIX: u64 = 1 << 16;

const ABSTRACT_SOCKETS: u64 = 1 << 0;
const SIGNALS: u64 = 1 << 1;

impl AccessFs {
    pub(super) const READ: Self = Self(EXECUTE | READ_FILE | READ_DIR);
    /// The command's rights on a private directory, such as its `/tmp`. `RESOLVE_UNIX`, the right
    /// to connect to a socket by path, is left out: Landlock does not require it for sockets that
    /// the command itself has created.
    pub(super) const SCRATCH: Self =
        Self(Self::READ.0 | WRITE_FILE | TRUNCATE | CHANGE_ENTRIES | REFER);
    pub(super) const DEVICE: Self = Self(READ_FILE | WRITE_FILE | IOCTL_DEV);
    pub(super) const WRITE: Self = Self(Self::SCRATCH.0 | RESOLVE_UNIX);
    /// The keeper's rights on a directory that it must empty. It needs `MAKE_DIR` and `REFER`
    /// because it moves subdirectories up as it goes.
    pub(super) const EMPTY_DIR: Self = Self(READ_DIR | REMOVE_DIR | REMOVE_FILE | MAKE_DIR | REFER);
    pub(super) const READ_FILES: Self = Self(READ_FILE);
    pub(super) const RMDIR: Self = Self(REMOVE_DIR);

    /// Returns the subset of these rights that the command keeps when the broker performs every
    /// change. If `is_free_of_rules`, no sandbox rule applies to the directory, and the command may
    /// still bind sockets there itself.
    pub(super) fn under_broker(self, is_free_of_rules: bool) -> Self {
        let sockets = if is_free_of_rules { MAKE_SOCK } else { 0 };
        Self(self.0 & (Self::READ.0 | IOCTL_DEV | RESOLVE_UNIX | sockets))
    }

    /// Returns these rights without the right to connect to sockets that the command did not
    /// create.
    pub(super) fn only_own_sockets(self) -> Self {
        Self(self.0 & !RESOLVE_UNIX)
    }

    pub(super) fn of(allowed: &AllowedPath<'_>) -> Self {
        let rights = match (allowed.access, allowed.origin) {
            (AccessMode::Read, _) => Self::READ,
            (AccessMode::Write, GrantOrigin::Sandbox) => Self::WRITE,
            (AccessMode::Write, GrantOrigin::System) => Self::DEVICE,
            (AccessMode::Write, _) => Self(Self::WRITE.0 | IOCTL_DEV),
        };
        match allowed.node_type {
            NodeType::Dir => rights,
            // The kernel rejects a rule that grants directory rights on a non-directory.
            NodeType::File => Self(rights.0 & !(READ_DIR | CHANGE_ENTRIES | REFER)),
        }
    }
}

impl Ruleset {
    /// Creates a ruleset that denies all the file access that `abi` can deny, and confines signals
    /// and abstract sockets if `abi` supports that.
    pub(super) fn new(abi: Abi) -> sys::Result<Self> {
        Self::with_net(abi, 0)
    }

    /// Like [`new`](Self::new), and also denies `bind` and `connect` for TCP and for UDP, as far as
    /// `abi` supports that.
    pub(super) fn without_ip(abi: Abi) -> sys::Result<Self> {
        const TCP: u64 = 0b11;
        const UDP: u64 = 0b1100;
        let udp = if abi.0 >= 10 { UDP } else { 0 };
        Self::with_net(abi, if abi.governs_tcp() { TCP | udp } else { 0 })
    }

    /// Like [`new`](Self::new), but does not confine abstract sockets, since the command's network
    /// namespace already hides the host's.
    pub(super) fn in_network_namespace(abi: Abi) -> sys::Result<Self> {
        Self::with_scopes(abi, 0, if abi.has_scopes() { SIGNALS } else { 0 })
    }

    fn with_net(abi: Abi, net: u64) -> sys::Result<Self> {
        Self::with_scopes(abi, net, if abi.has_scopes() { SIGNALS | ABSTRACT_SOCKETS } else { 0 })
    }

    /// Like [`new`](Self::new), but leaves signals and sockets alone.
    pub(super) fn for_files(abi: Abi) -> sys::Result<Self> {
        Self::with_scopes(abi, 0, 0)
    }

    /// Creates a ruleset that allows creating socket files only beneath `dir`, and restricts
    /// nothing else.
    pub(super) fn for_binding(dir: BorrowedFd<'_>) -> sys::Result<Self> {
        let ruleset = Self::handling(MAKE_SOCK, 0, 0)?;
        ruleset.allow(dir.as_raw_fd(), AccessFs(MAKE_SOCK)).map(|()| ruleset)
    }

    /// Creates a ruleset that denies only `ioctl` on devices. Call this only if
    /// `Abi::governs_device_ioctls` is true.
    pub(super) fn without_device_ioctls() -> sys::Result<Self> {
        Self::handling(IOCTL_DEV, 0, 0)
    }

    fn with_scopes(abi: Abi, net: u64, scopes: u64) -> sys::Result<Self> {
        Self::handling(abi.handled(), net, scopes)
    }

    fn handling(handled: u64, net: u64, scopes: u64) -> sys::Result<Self> {
        let attributes = [handled, net, scopes];
        // SAFETY: `attributes` is laid out as `struct landlock_ruleset_attr`. An older kernel
        // accepts the longer struct as long as the fields that it does not know are zero.
        let fd = unsafe {
            syscall!(SYS_landlock_create_ruleset, attributes.as_ptr(), size_of_val(&attributes), 0)
        }?;
        Ok(Self { fd: Fd::adopt(fd), handled })
    }

    #[allow(clippy::disallowed_methods, reason = "the system's directories are host paths")]
    pub(super) fn allow_path(&self, allowed: &AllowedPath<'_>, rights: AccessFs) -> io::Result<()> {
        if let Some(handle) = &allowed.handle {
            return Ok(self.allow(handle.as_fd().as_raw_fd(), rights)?);
        }
        match rustix::fs::open(&allowed.host, OFlags::PATH | OFlags::CLOEXEC, 0.into()) {
            Ok(file) => Ok(self.allow(file.as_raw_fd(), rights)?),
            // The system file has been removed since it was listed, so it needs no rule.
            Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Lets the command reopen `stream` through a path such as `/dev/stdout`, with no more access
    /// than `stream` has.
    pub(super) fn allow_reopening(
        &self,
        stream: BorrowedFd<'_>,
        file_type: FileType,
    ) -> io::Result<()> {
        let extra = match file_type {
            FileType::RegularFile | FileType::Fifo => 0,
            FileType::CharacterDevice if rustix::termios::isatty(stream) => IOCTL_DEV,
            _ => return Ok(()),
        };
        let flags = rustix::fs::fcntl_getfl(stream)?;
        let rights = match flags & (OFlags::ACCMODE | OFlags::PATH) {
            OFlags::RDONLY => READ_FILE,
            OFlags::WRONLY => WRITE_FILE | TRUNCATE,
            OFlags::RDWR => READ_FILE | WRITE_FILE | TRUNCATE,
            _ => return Ok(()),
        };
        match self.allow(stream.as_raw_fd(), AccessFs(rights | extra)) {
            // `EBADFD` means that the stream is a pipe or a memfd, which Landlock does not govern.
            Ok(()) | Err(RawErrno(libc::EBADFD)) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}
