//! The holder: a process that creates namespaces for later keepers to enter, and keeps them alive.
//!
//! A session has a holder for its user, pid, network and IPC namespaces. A branch or a set of
//! disposable grants has a holder for its overlay mounts. If the host dies, the holder removes the
//! temporary directories.

use core::ffi::{CStr, c_int, c_void};
use core::time::Duration;

use super::cleanup::TempDir;
use super::ids::IdMaps;
use super::keeper::{KeeperConfinement, MAKE_NETWORK, detach_from_host};
use super::mounts;
use super::network::{self, GatewayLink};
use super::report::{AtStage, SetOnce, SetupFailure};
use super::sys::{self, RawErrno, RawFd, syscall};
use crate::exec::linux::HostBox;

/// What the holder sets up. The host prepares it.
#[derive(Debug)]
pub(crate) struct HolderConfig {
    pub(crate) ids: IdMaps,
    pub(crate) makes_network: bool,
    /// The connection on which the host asks the holder to create sockets in the holder's network
    /// namespace.
    pub(crate) gateway: Option<GatewayLink>,
    pub(crate) overlays: HostBox<[OverlayMount]>,
    pub(crate) confinement: Option<KeeperConfinement>,
    pub(crate) temp_dirs: HostBox<[TempDir]>,
}

/// An overlayfs to mount on top of its own lower directory.
#[derive(Debug)]
pub(crate) struct OverlayMount {
    pub(crate) lower: HostBox<CStr>,
    /// The device and inode that `lower` must lead to.
    pub(crate) identity: (u64, u64),
    /// The overlayfs mount options. They name the lower directory as `.`, so it must be the working
    /// directory during the `mount` call.
    pub(crate) options: HostBox<CStr>,
}

/// The state that the host and the holder share.
#[derive(Debug)]
pub(crate) struct HolderState {
    pub(crate) config: HolderConfig,
    /// A socket connected to the host. The holder sends a byte once it is ready. The socket becomes
    /// readable only if the host exits or calls `execve`. To end the holder normally, the host
    /// sends `SIGKILL` instead.
    pub(crate) control: RawFd,
    /// A pidfd of the host, to detect its death.
    pub(crate) host: RawFd,
    /// The descriptors to keep open, sorted.
    pub(crate) kept: HostBox<[RawFd]>,
    pub(crate) failure: SetOnce<SetupFailure>,
}

pub(crate) extern "C" fn main(holder: *mut c_void) -> c_int {
    // SAFETY: the host frees the `HolderState` only after it has reaped this process. If the host
    // dies first, the shared memory stays mapped and is never freed.
    let holder = unsafe { &*holder.cast::<HolderState>() };
    match holder.prepare() {
        Ok(()) => holder.serve(),
        Err(failure) => holder.failure.set(failure),
    }
    0
}

impl HolderState {
    fn prepare(&self) -> Result<(), SetupFailure> {
        let config = &self.config;
        detach_from_host(&self.kept, c"command-holder")?;
        sys::reset_signals().at("reset the signal handlers")?;
        config.ids.establish(self.control, self.host)?;
        if config.makes_network {
            network::make().map(sys::Fd::adopt).at(MAKE_NETWORK)?;
        }
        if !config.overlays.is_empty() {
            mounts::unshare()?;
            config.overlays.iter().try_for_each(OverlayMount::mount).at("mount an overlay")?;
        }
        sys::chdir(c"/").at("leave the working directory")?;
        config.confinement.iter().try_for_each(|own| own.apply(&config.temp_dirs))?;
        sys::send_byte(self.control, 0).at("answer the host")
    }

    fn serve(&self) {
        let mut gateway = self.config.gateway.as_ref();
        loop {
            let requests = gateway.map_or(-1, |link| link.socket);
            let Ok([false, false, asked]) = sys::ppoll([self.control, self.host, requests], None)
            else {
                break;
            };
            gateway.take_if(|link| asked && link.answer().is_err());
        }
        // The host is gone. The keepers have noticed that too, and are killing the processes that
        // may still write to the directories. So retry the removal for a few seconds.
        for _ in 0..100 {
            let _ = sys::ppoll([], Some(Duration::from_millis(50)));
            if self.config.temp_dirs.iter().fold(true, |all_gone, dir| dir.remove() & all_gone) {
                return;
            }
        }
    }
}

impl OverlayMount {
    fn mount(&self) -> sys::Result {
        let lower = sys::openat(libc::AT_FDCWD, &self.lower, libc::O_PATH | libc::O_DIRECTORY, 0)?;
        let found = sys::fstat(lower.raw())?;
        if (found.st_dev, found.st_ino) != self.identity {
            return Err(RawErrno(libc::ESTALE));
        }
        sys::fchdir(lower.raw())?;
        let (kind, flags) = (c"overlay".as_ptr(), libc::MS_NOSUID | libc::MS_NODEV);
        // SAFETY: every pointer is a C string.
        unsafe { syscall!(SYS_mount, kind, c".".as_ptr(), kind, flags, self.options.as_ptr()) }
            .map(drop)
    }
}
