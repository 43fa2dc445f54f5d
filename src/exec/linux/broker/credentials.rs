//! Keeps the broker's threads on the command's user and groups, even if the host changes its ids.
//!
//! When the host calls `setuid`, `setgid` or `setgroups`, the C library repeats the call on every
//! thread, and aborts the process if the results differ. So the broker's threads keep `CAP_SETUID`
//! and `CAP_SETGID` if the host has them. Neither capability affects file access.
//!
//! Such a call also overwrites the ids of the broker's threads, so each thread then resets its
//! filesystem ids (`setfsuid`, `setfsgid`) to the command's. That cannot make the threads' results
//! differ later, because `setuid` and `setgid` do not check the filesystem ids.

use std::io;

use rustix::process::{Gid, getgroups};

use crate::exec::Tier;
use crate::exec::linux::child::sys::{self, KEEP_ID, syscall};
use crate::exec::linux::user::DumpableGuard;
use crate::exec::plan::User;

const CAP_SETGID: u32 = 1 << 6;
const CAP_SETUID: u32 = 1 << 7;

/// The ids with which the broker must access files.
pub(super) struct Credentials {
    user: User,
    groups: Vec<Gid>,
    /// Whether the host can change its ids. An unprivileged host has no other ids to change to.
    can_change: bool,
}

impl Credentials {
    /// Switches the calling thread to the command's ids, and drops every capability except
    /// `CAP_SETUID` and `CAP_SETGID`.
    pub(super) fn assume(other_user: Option<User>, tier: Tier) -> io::Result<Self> {
        let kept = sys::capget()? & (CAP_SETUID | CAP_SETGID);
        other_user.iter().try_for_each(|user| user.become_for_broker(tier))?;
        sys::capset(kept, kept)?;
        let user = other_user.unwrap_or_else(User::of_host);
        let has_saved_root = || {
            let mut ids = [0_u32; 3];
            let [real, effective, saved] = ids.each_mut().map(std::ptr::from_mut);
            // SAFETY: the kernel writes one id to each pointer.
            unsafe { syscall!(SYS_getresuid, real, effective, saved) }.is_err() || ids[2] != ids[1]
        };
        Ok(Self { user, groups: getgroups()?, can_change: kept != 0 || has_saved_root() })
    }

    pub(super) fn user(&self) -> User {
        self.user
    }

    /// Resets the calling thread's filesystem ids and groups to the command's, if they have
    /// changed. Returns `false` if that fails, as it does once the host has permanently dropped
    /// root.
    pub(super) fn restore(&self) -> bool {
        if !self.can_change || self.are_current() {
            return true;
        }
        let _dumpable = DumpableGuard::new();
        // SAFETY: neither call takes a pointer.
        let _ = unsafe {
            (syscall!(SYS_setfsuid, self.user.uid), syscall!(SYS_setfsgid, self.user.gid))
        };
        let _ = rustix::thread::set_thread_groups(&self.groups);
        self.are_current()
    }

    fn are_current(&self) -> bool {
        // SAFETY: neither call takes a pointer. With `KEEP_ID` each only returns the current id.
        let ids = unsafe { [syscall!(SYS_setfsuid, KEEP_ID), syscall!(SYS_setfsgid, KEEP_ID)] };
        ids == [self.user.uid, self.user.gid].map(|id| Ok(id as usize))
            && getgroups().is_ok_and(|groups| groups == self.groups)
    }
}
