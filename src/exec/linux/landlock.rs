//! Landlock rulesets. See landlock(7).

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{FileType, OFlags};

use super::raw::{self, Errno, Fd, syscall};
use crate::exec::Obstacle;
use crate::exec::places::{Place, Shape};
use crate::exec::plan::{Access, Origin};

/// The version of the kernel's Landlock interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Abi(pub(super) u32);

impl Abi {
    pub(super) fn detect() -> Result<Self, Obstacle> {
        const VERSION: u32 = 1;
        // SAFETY: with this flag the call takes no attributes.
        match unsafe { syscall!(SYS_landlock_create_ruleset, 0, 0, VERSION) } {
            Ok(version) => Ok(Self(version as u32)),
            Err(Errno(libc::EOPNOTSUPP)) => Err(Obstacle::new(
                "Landlock is turned off in this kernel",
                "add landlock to the lsm= boot parameter",
            )),
            Err(errno) => Err(Obstacle::new(
                format!("Landlock is not available: {}", io::Error::from(errno)),
                "use Linux 5.19 or later, and let the container's seccomp profile pass Landlock",
            )),
        }
    }

    pub(super) fn governs_truncation(self) -> bool {
        self.0 >= 3
    }

    pub(super) fn governs_device_ioctls(self) -> bool {
        self.0 >= 5
    }

    /// Whether it confines signals and abstract sockets.
    pub(super) fn has_scopes(self) -> bool {
        self.0 >= 6
    }

    pub(super) fn governs_socket_paths(self) -> bool {
        self.0 >= 9
    }

    /// The rights that this version knows. Each is denied wherever no rule gives it.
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

/// A set of `LANDLOCK_ACCESS_FS_*` bits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rights(u64);

const EXECUTE: u64 = 1 << 0;
const WRITE_FILE: u64 = 1 << 1;
const READ_FILE: u64 = 1 << 2;
const READ_DIR: u64 = 1 << 3;
/// Removing, and making folders, files, sockets, FIFOs and symlinks. Never making devices.
const CHANGE_ENTRIES: u64 = 1 << 4 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 9 | 1 << 10 | 1 << 12;
const REFER: u64 = 1 << 13;
const TRUNCATE: u64 = 1 << 14;
const IOCTL_DEV: u64 = 1 << 15;
const RESOLVE_UNIX: u64 = 1 << 16;

impl Rights {
    pub(super) const READ: Self = Self(EXECUTE | READ_FILE | READ_DIR);
    /// For a private folder. The command's own sockets need no right.
    pub(super) const SCRATCH: Self =
        Self(Self::READ.0 | WRITE_FILE | TRUNCATE | CHANGE_ENTRIES | REFER);
    pub(super) const DEVICE: Self = Self(READ_FILE | WRITE_FILE | IOCTL_DEV);
    pub(super) const WRITE: Self = Self(Self::SCRATCH.0 | RESOLVE_UNIX);

    pub(super) fn of(place: &Place<'_>) -> Self {
        let rights = match (place.access, place.origin) {
            (Access::Read, _) => Self::READ,
            (Access::Write, Origin::Sandbox) => Self::WRITE,
            (Access::Write, Origin::System) => Self::DEVICE,
            (Access::Write, _) => Self(Self::WRITE.0 | IOCTL_DEV),
        };
        match place.shape {
            Shape::Folder => rights,
            // The kernel rejects a folder's rights on anything else.
            Shape::File => Self(rights.0 & !(READ_DIR | CHANGE_ENTRIES | REFER)),
        }
    }
}

#[derive(Debug)]
pub(super) struct Ruleset {
    fd: Fd,
    handled: u64,
}

impl Ruleset {
    /// A ruleset that denies all that `abi` can deny to files, and confines signals and abstract
    /// sockets if it can.
    pub(super) fn new(abi: Abi) -> raw::Result<Self> {
        const ABSTRACT_SOCKETS: u64 = 1 << 0;
        const SIGNALS: u64 = 1 << 1;
        let scopes = if abi.has_scopes() { SIGNALS | ABSTRACT_SOCKETS } else { 0 };
        let handled = abi.handled();
        let attributes = [handled, 0, scopes];
        // SAFETY: `attributes` is laid out as `struct landlock_ruleset_attr`. An older kernel
        // accepts the longer struct as long as the fields that it does not know are zero.
        let fd = unsafe {
            syscall!(SYS_landlock_create_ruleset, attributes.as_ptr(), size_of_val(&attributes), 0)
        }?;
        Ok(Self { fd: Fd::adopt(fd), handled })
    }

    pub(super) fn raw(&self) -> RawFd {
        self.fd.raw()
    }

    /// Gives `rights` on `file` and all beneath it.
    pub(super) fn allow(&self, file: RawFd, rights: Rights) -> raw::Result {
        const PATH_BENEATH: u32 = 1;
        #[repr(C, packed)]
        struct Rule(u64, RawFd);
        let rule = Rule(rights.0 & self.handled, file);
        // SAFETY: `rule` is laid out as `struct landlock_path_beneath_attr`.
        unsafe { syscall!(SYS_landlock_add_rule, self.raw(), PATH_BENEATH, &raw const rule, 0) }
            .map(drop)
    }

    pub(super) fn allow_place(&self, place: &Place<'_>) -> io::Result<()> {
        let rights = Rights::of(place);
        if let Some(handle) = &place.handle {
            return Ok(self.allow(handle.as_fd().as_raw_fd(), rights)?);
        }
        match rustix::fs::open(&place.host, OFlags::PATH | OFlags::CLOEXEC, 0.into()) {
            Ok(file) => Ok(self.allow(file.as_raw_fd(), rights)?),
            // A system file that has just been removed.
            Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Lets `/dev/stdout` and its like be opened, with no more access than `stream` has.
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
        match self.allow(stream.as_raw_fd(), Rights(rights | extra)) {
            // A pipe or a memfd, which Landlock does not govern.
            Ok(()) | Err(Errno(libc::EBADFD)) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Confines the calling thread, which must have set `no_new_privs`.
    pub(super) fn enforce(&self) -> raw::Result {
        // SAFETY: takes no pointer.
        unsafe { syscall!(SYS_landlock_restrict_self, self.raw(), 0) }.map(drop)
    }
}
