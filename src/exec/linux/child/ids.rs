//! Maps user and group ids into a new user namespace. See user_namespaces(7).

use core::ffi::CStr;

use super::report::{AtStage, SetupFailure};
use super::sys::{self, RawErrno, RawFd};
use crate::exec::linux::HostBox;

pub(crate) const MAP_IDS: &str = "map the user into a user namespace";

/// Who writes a process's `uid_map` and `gid_map`.
#[derive(Debug)]
pub(crate) enum IdMaps {
    /// The process maps its own user and group with these lines.
    Own { user: HostBox<str>, group: HostBox<str> },
    /// The host writes the maps, because a process cannot map another user's ids for itself. The
    /// host then sends a zero byte on the control socket to report success.
    ByHost,
    /// The process has no new user namespace.
    Inherited,
}

impl IdMaps {
    /// Writes the calling process's id maps, or waits until the host has written them. `control` is
    /// the socket to the host, and `host` is the host's pidfd.
    pub(super) fn establish(&self, control: RawFd, host: RawFd) -> Result<(), SetupFailure> {
        let write = |file: &CStr, text: &str| {
            sys::write(sys::openat(libc::AT_FDCWD, file, libc::O_WRONLY, 0)?.raw(), text.as_bytes())
        };
        let establish = || match self {
            Self::Own { user, group } => {
                write(c"/proc/self/setgroups", "deny")?;
                write(c"/proc/self/uid_map", user)?;
                write(c"/proc/self/gid_map", group)
            }
            Self::ByHost => match sys::ppoll([control, host], None)? {
                [true, _] if sys::read(control, &mut [1])? == [0] => Ok(()),
                _ => Err(RawErrno(libc::EPERM)),
            },
            Self::Inherited => Ok(()),
        };
        establish().at(MAP_IDS)
    }
}
