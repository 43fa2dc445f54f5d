//! Lets a command signal the processes that other commands of its session have started.
//!
//! Each command has its own Landlock domain, which keeps it from signalling any process outside
//! that domain. So `kill` is brokered, and the broker sends the signal if the target is a sibling:
//! a process that descends from the keeper of another command in the session.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::Server;
use super::caller::Caller;
use super::listener::{CallReply, Notification};
use super::tracer::TracerLink;
use crate::exec::linux::bpf::{FilterAction, FilterRule};
use crate::exec::linux::child::sys::syscall;

/// The files in a sibling's `/proc/PID` that the command may read, which are those that `ps` and
/// `pkill` need. The empty name stands for the directory itself.
pub(super) const READABLE: &[&[u8]] = &[b"", b"cmdline", b"comm", b"stat", b"statm", b"status"];

/// The running commands of one session, whose processes may signal each other and read parts of
/// each other's `/proc/PID`. A command is added only after its launch. Until then its keeper's
/// children may share the host's memory, so their `cmdline` would reveal the host's command line.
#[derive(Debug, Default)]
pub(in crate::exec::linux) struct Siblings(Mutex<Vec<Arc<TracerLink>>>);

pub(super) fn rule() -> FilterRule {
    FilterRule::new(libc::SYS_kill, FilterAction::Notify, [])
}

impl Siblings {
    fn lock(&self) -> MutexGuard<'_, Vec<Arc<TracerLink>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, command: &Arc<TracerLink>) {
        self.lock().push(command.clone());
    }

    pub(super) fn remove(&self, command: &Arc<TracerLink>) {
        self.lock().retain(|other| !Arc::ptr_eq(other, command));
    }
}

impl Server {
    /// Whether `thread` belongs to another command of the session.
    pub(super) fn is_sibling(&self, thread: c_int) -> bool {
        let mut others =
            self.config.siblings.as_ref().map(|all| all.lock().clone()).unwrap_or_default();
        others.retain(|other| !Arc::ptr_eq(other, &self.tracer));
        let is_keeper =
            |id| others.iter().any(|other| other.keeper_id() == Some(id) && other.has_keeper());
        !others.is_empty() && self.ancestors_of(thread).any(is_keeper)
    }

    /// Answers `kill`. If it names a sibling (a process of another command in the session) or a
    /// process group of siblings, the broker sends the signal. Any other `kill` is left to the
    /// kernel.
    pub(super) fn handle_kill(&self, notification: &Notification) -> CallReply {
        let [target, signal, ..] = notification.arguments.map(|word| word as c_int);
        let targets = match target {
            1.. => vec![target],
            ..-1 if !self.is_own_process(target.saturating_neg()) => {
                self.members_of(target.saturating_neg())
            }
            _ => Vec::new(),
        };
        // Open each process before checking it, so that the signal cannot reach a later process
        // with the same id.
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = |id: c_int| {
            rustix::fs::openat(&self.command_proc, id.to_string(), flags, Mode::empty())
        };
        let siblings =
            targets.into_iter().filter_map(|id| open(id).ok().filter(|_| self.is_sibling(id)));
        match siblings.map(|process| send_signal(&process, signal)).reduce(Result::or) {
            None => CallReply::Continue,
            Some(sent) => sent.map_or_else(CallReply::Fail, |()| CallReply::Done),
        }
    }

    fn members_of(&self, group: c_int) -> Vec<c_int> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let listing = rustix::fs::openat(&self.command_proc, c".", flags, Mode::empty());
        let entries = listing.and_then(rustix::fs::Dir::new).into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        let group_of =
            |thread| Caller { thread, proc: self.command_proc.as_fd() }.status()?.own_id("NSpgid");
        ids.filter(|&id| group_of(id) == Ok(group)).map(|id| id as c_int).collect()
    }
}

/// Signals the process whose directory in `/proc` is open as `process`.
fn send_signal(process: &OwnedFd, signal: c_int) -> Result<(), Errno> {
    let fd = std::os::fd::AsRawFd::as_raw_fd(process);
    // SAFETY: the `siginfo_t` pointer is null, which the call accepts.
    let sent = unsafe { syscall!(SYS_pidfd_send_signal, fd, signal, 0, 0) };
    sent.map(drop).map_err(|errno| Errno::from_raw_os_error(errno.0))
}
