//! Finds and kills the keeper's descendants.

use core::ffi::c_int;
use core::time::Duration;

use super::reopen::Reopened;
use super::sys::{self, Fd, KillTarget};

pub(super) struct ProcessTree {
    /// A signalfd, readable when a child has ended.
    pub(super) sigchld: Fd,
    /// `/proc/thread-self/children`. A pid 1 with nothing to clean up can do without, since its own
    /// exit kills them all.
    pub(super) children: Option<Fd>,
    /// Held until the tree is gone, and can read no more.
    pub(super) _streams: [Option<Reopened>; 3],
}

impl ProcessTree {
    pub(super) fn drain_sigchld(&self) {
        let _ = sys::read(self.sigchld.raw(), &mut [0; size_of::<libc::signalfd_siginfo>()]);
    }

    /// Kills a generation at a time: the orphans of each become the keeper's own children.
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
            // The list can skip a child while it changes, so it is read again soon in any case.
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
            // A `/proc` from another pid namespace would list unrelated processes.
            if sys::is_child(pid) {
                let _ = sys::kill(KillTarget::Process(pid), libc::SIGKILL);
            }
            pid = 0;
        }
    }
}
