//! Finds and kills the keeper's descendants.

use core::ffi::c_int;
use core::time::Duration;

use super::reopen::Reopened;
use super::sys::{self, Fd, KillTarget};

pub(super) struct ProcessTree {
    /// A signalfd, readable when a child has ended.
    pub(super) sigchld: Fd,
    /// The open file `/proc/thread-self/children`. A keeper that is pid 1 and has nothing to clean
    /// up does not need it, since the exit of pid 1 kills every process in the namespace.
    pub(super) children: Option<Fd>,
    /// The reopened streams. Dropping one copies its file offset to the caller's original stream,
    /// so they are held until no process of the command is left to read from them.
    pub(super) _streams: [Option<Reopened>; 3],
}

impl ProcessTree {
    pub(super) fn drain_sigchld(&self) {
        let _ = sys::read(self.sigchld.raw(), &mut [0; size_of::<libc::signalfd_siginfo>()]);
    }

    /// Kills all descendants, one generation at a time: when the keeper's children die, their
    /// orphans become the keeper's children.
    pub(super) fn kill(&self) {
        const BATCH: usize = 4096;
        loop {
            for _ in 0..BATCH {
                match sys::wait4(-1, libc::WNOHANG) {
                    Ok(Some(_)) => {}
                    Ok(None) => break,
                    Err(_) => return,
                }
            }
            let Some(children) = &self.children else { return };
            kill_listed(children);
            // Reading the list can miss a child while the list changes, so read it again after 5 ms
            // even if no `SIGCHLD` arrives.
            let _ = sys::ppoll([self.sigchld.raw()], Some(Duration::from_millis(5)));
            self.drain_sigchld();
        }
    }
}

fn kill_listed(list: &Fd) {
    let (mut buffer, mut pid) = ([0; 2048], 0 as c_int);
    let _ = sys::rewind(list.raw());
    while let Ok(text @ [_, ..]) = sys::read(list.raw(), &mut buffer) {
        for byte in text {
            if byte.is_ascii_digit() {
                pid = pid.wrapping_mul(10).wrapping_add((byte & 0xf).into());
                continue;
            }
            // Kill only the keeper's own children. If `/proc` belongs to another pid namespace, the
            // listed ids name unrelated processes in this one.
            if sys::is_child(pid) {
                let _ = sys::kill(KillTarget::Process(pid), libc::SIGKILL);
            }
            pid = 0;
        }
    }
}
