//! The host's handle on a [holder](super::child::holder) process, which it starts and kills.

use std::ffi::c_int;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::process::WaitIdOptions;

use super::child::holder::{self, HolderConfig, HolderState};
use super::child::ids::IdMaps;
use super::child::report::AtStage;
use super::child::sys;
use super::process::StartError;
use super::spawn::{self, Joined, Stacks};
use crate::exec::capture;
use crate::exec::plan::User;

/// A process that keeps the namespaces of a session or an overlay alive. Dropping this value kills
/// the process, and removes its temporary directories.
#[derive(Debug)]
pub(super) struct Holder {
    pub(super) pid: c_int,
    pidfd: OwnedFd,
    control: UnixStream,
    /// The state and the stacks that the holder uses. They are freed only after the holder has
    /// ended, and never in a fork of the host.
    memory: ManuallyDrop<(Arc<HolderState>, Stacks)>,
    owner: u32,
}

impl Holder {
    /// Starts a holder in the existing namespaces `joined`, and in new namespaces for the
    /// `CLONE_NEW*` flags in `new`. With [`IdMaps::ByHost`], the host maps both its own user and
    /// `other_user` into the new user namespace.
    pub(super) fn start(
        config: HolderConfig,
        new: c_int,
        joined: &Joined,
        other_user: Option<User>,
    ) -> Result<Self, StartError> {
        let ((control, theirs), host) = (UnixStream::pair()?, spawn::host_pidfd()?);
        let stacks = Stacks::new().map_err(io::Error::from)?;
        let dirs = config.temp_dirs.iter().flat_map(|temp| [temp.parent.raw(), temp.dir.raw()]);
        let ruleset = config.confinement.as_ref().and_then(|own| Some(own.ruleset.as_ref()?.raw()));
        let gateway = config.gateway.as_ref().map(|link| link.socket);
        let own = [theirs.as_raw_fd(), host.as_raw_fd()];
        let mut kept: Vec<_> = dirs.chain(ruleset).chain(gateway).chain(own).collect();
        kept.sort_unstable();
        let state = Arc::new(HolderState {
            config,
            control: theirs.as_raw_fd(),
            host: host.as_raw_fd(),
            kept: kept.into(),
            failure: Default::default(),
        });
        // SAFETY: `Holder` frees `state` and `stacks` only after the holder process has ended. This
        // thread waits below until the holder reports that it is ready, as `spawn` requires.
        let started =
            unsafe { spawn::spawn(holder::main, Arc::as_ptr(&state), &stacks, new, joined) };
        let (pid, pidfd) = started.at("make namespaces")?;
        let memory = ManuallyDrop::new((state.clone(), stacks));
        let holder = Self { pid, pidfd, control, memory, owner: std::process::id() };
        if let (IdMaps::ByHost, Some(user)) = (&state.config.ids, other_user) {
            let failed = user.map_into(pid).is_err();
            sys::send_byte(holder.control.as_raw_fd(), failed.into()).map_err(io::Error::from)?;
        }
        match capture::readable([holder.control.as_fd(), holder.pidfd.as_fd()], None)? {
            [true, _] => Ok(holder),
            _ => Err(state.failure.get().map_or_else(
                || io::Error::other("the process that holds the namespaces was killed").into(),
                StartError::from,
            )),
        }
    }

    pub(super) fn pidfd(&self) -> RawFd {
        self.pidfd.as_raw_fd()
    }

    /// Removes the temporary directories. Call this only after the processes that use the
    /// directories have ended.
    pub(super) fn remove_temp_dirs(&self) {
        self.memory.0.config.temp_dirs.iter().for_each(|dir| _ = dir.remove());
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if self.owner != std::process::id() {
            return;
        }
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, rustix::process::Signal::KILL);
        let _ = spawn::reap(&self.pidfd, WaitIdOptions::empty());
        if capture::readable([self.pidfd.as_fd()], None).is_ok() {
            // SAFETY: the holder has ended, and `self.memory` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
