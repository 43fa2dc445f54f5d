//! Running a command as another user, from a host that is root.
//!
//! The keeper's child and the broker's threads share the host's memory. Both keep root as their
//! saved user id, so that the other user's processes cannot attach to them with `ptrace`. `execve`
//! then resets the child's saved user id.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::process::{
    DumpableBehavior, dumpable_behavior, getegid, geteuid, set_dumpable_behavior,
};

use super::child::ids::IdMaps;
use super::child::sys::{self, KEEP_ID, syscall};
use crate::error::Cause;
use crate::exec::Tier;
use crate::exec::error::invalid;
use crate::exec::plan::{CommandRequest, User};

impl IdMaps {
    /// The maps for a new user namespace in which `other_user`, or else the host's user, runs.
    pub(super) fn for_user(other_user: Option<User>) -> Self {
        let User { uid, gid } = User::of_host();
        match other_user {
            Some(_) => Self::ByHost,
            None => Self::Own {
                user: format!("{uid} {uid} 1").into(),
                group: format!("{gid} {gid} 1").into(),
            },
        }
    }
}

impl User {
    pub(super) fn of_host() -> Self {
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw() }
    }

    /// Returns the user that the command must change to, or `None` if it runs as the host's user.
    pub(super) fn to_become(request: &CommandRequest) -> Result<Option<Self>, Cause> {
        match request.user.filter(|user| *user != Self::of_host()) {
            Some(Self { uid: KEEP_ID, .. } | Self { gid: KEEP_ID, .. }) => {
                Err(invalid(format!("{KEEP_ID} is no user's or group's id")))
            }
            Some(_) if !geteuid().is_root() => {
                Err(invalid("only root can run a command as another user".into()))
            }
            user => Ok(user),
        }
    }

    pub(super) fn take_ownership(self, file: impl AsFd) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        Ok(rustix::fs::fchown(file, Some(uid), Some(gid))?)
    }

    /// If `stream` is an unnamed pipe, makes this user its owner, so that the command can reopen
    /// it, as `> /dev/stderr` does.
    pub(super) fn take_pipe(self, stream: impl AsFd) -> io::Result<()> {
        const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;
        let is_pipe = rustix::fs::fstatfs(&stream)?.f_type == PIPEFS_MAGIC;
        if is_pipe { self.take_ownership(stream) } else { Ok(()) }
    }

    /// Maps root, for the keeper, and this user into the keeper's user namespace. The host has to
    /// write the maps, because a process inside the namespace could map only its own ids.
    pub(super) fn map_into(self, keeper: i32) -> io::Result<()> {
        let (proc, host) = (super::broker::open_host_proc()?, Self::of_host());
        for (file, ids) in [("uid_map", [host.uid, self.uid]), ("gid_map", [host.gid, self.gid])] {
            let lines = std::collections::BTreeSet::from(ids).into_iter();
            let map: String = lines.map(|id| format!("{id} {id} 1\n")).collect();
            let flags = OFlags::WRONLY | OFlags::CLOEXEC;
            let file = rustix::fs::openat(&proc, format!("{keeper}/{file}"), flags, Mode::empty())?;
            rustix::io::write(file, map.as_bytes())?;
        }
        Ok(())
    }

    /// Makes the calling thread, and no other, access files as this user, while it remains able to
    /// read the command's memory.
    pub(super) fn become_for_broker(self, tier: Tier) -> io::Result<()> {
        // Take a separate `DumpableGuard`, because the launch may have failed by now and dropped
        // its own.
        let _dumpable = DumpableGuard::new();
        sys::set_groups(self.gid)?;
        // To read the command's memory, this thread must pass the kernel's ptrace access check.
        // With namespaces it does, because its effective user, root, owns the command's user
        // namespace. Without namespaces, it needs the command's real and effective user ids.
        if tier != Tier::Namespaces {
            sys::setresuid(self.uid, self.uid)?;
        }
        setfsuid(self.uid)?;
        let is_user = setfsuid(KEEP_ID)? as u32 == self.uid;
        if is_user { Ok(()) } else { Err(rustix::io::Errno::PERM.into()) }
    }
}

/// Returns the previous filesystem user id. `setfsuid` reports no failure, so call it again to
/// check the result.
fn setfsuid(uid: u32) -> sys::Result<usize> {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_setfsuid, uid) }
}

/// Restores the host's dumpable flag when dropped. Processes that share memory share the flag, and
/// the kernel resets it when any of them changes its user.
pub(super) struct DumpableGuard(());

/// The number of live guards, and the value of the dumpable flag before the first was created.
static SAVED: Mutex<(usize, Option<DumpableBehavior>)> = Mutex::new((0, None));

impl DumpableGuard {
    pub(super) fn new() -> Self {
        let (count, flag) = &mut *SAVED.lock().unwrap_or_else(PoisonError::into_inner);
        if *count == 0 {
            *flag = dumpable_behavior().ok();
        }
        *count += 1;
        Self(())
    }
}

impl Drop for DumpableGuard {
    fn drop(&mut self) {
        let (count, flag) = &mut *SAVED.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        // Ignore a failure. `prctl` rejects the saved value 2 (`SUID_DUMP_ROOT`), but that value
        // needs no restoring: it can only have come from the sysctl `fs.suid_dumpable`, and the
        // kernel resets the flag to that same sysctl.
        let _ = flag.map(set_dumpable_behavior);
    }
}
