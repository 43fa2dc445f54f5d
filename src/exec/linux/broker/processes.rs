//! Determines whether a process belongs to the command. This is needed if the command shares a pid
//! namespace with the host or with other commands.
//!
//! Every process of the command descends from the keeper, which is a subreaper.

use std::ffi::{c_int, c_long};
use std::os::fd::AsFd;

use rustix::io::Errno;

use super::Server;
use super::caller::Caller;
use super::listener::{CallReply, Notification};
use crate::exec::linux::bpf::{FilterAction, FilterRule};
use crate::exec::linux::seccomp::{SCHEDULING_BY_KIND, SCHEDULING_BY_PID, is, not};

/// The most ancestors that are checked. A process that lies deeper is not treated as the command's.
const MAX_GENERATIONS: usize = 4096;

/// Returns the seccomp rules that send scheduling calls to the broker. A call with the id 0 acts on
/// the caller, and needs no check.
pub(super) fn rules() -> impl Iterator<Item = FilterRule> {
    let by_pid = SCHEDULING_BY_PID.map(|call| (call, 0));
    let by_kind = SCHEDULING_BY_KIND.map(|(call, _)| (call, 1));
    let notify =
        |(call, id): (c_long, u8)| FilterRule::new(call, FilterAction::Notify, [not(is(id, 0))]);
    by_pid.into_iter().chain(by_kind).map(notify)
}

impl Server {
    /// Answers a call that changes a process's limits, priority or affinity, and allows it only on
    /// the command's own processes. Returns `None` for other calls.
    ///
    /// The process id is passed in a register, so no other thread can change it between this check
    /// and the kernel's execution of the call.
    pub(super) fn handle_scheduling(&self, notification: &Notification) -> Option<CallReply> {
        let Notification { call, arguments: [first, second, ..], .. } = *notification;
        let id = match SCHEDULING_BY_KIND.iter().any(|(known, _)| *known == call) {
            true => second,
            false => SCHEDULING_BY_PID.contains(&call).then_some(first)?,
        } as c_int;
        // If `id` is a process group, checking its leader is enough. A group cannot span sessions
        // (in the sense of `setsid`), and the command's sessions hold only its own processes.
        Some(match self.is_own_process(id) {
            true => CallReply::Continue,
            false if self.parent_of(id).is_none() => CallReply::Fail(Errno::SRCH),
            false => CallReply::Fail(Errno::PERM),
        })
    }

    /// Whether `thread` is one of the command's. The keeper itself is not.
    pub(super) fn is_own_process(&self, thread: c_int) -> bool {
        self.tracer.keeper_id().is_some_and(|keeper| self.descends_from(thread, keeper))
    }

    /// Whether `thread` is a descendant of `ancestor`. Both ids are in the command's pid namespace.
    pub(super) fn descends_from(&self, thread: c_int, ancestor: c_int) -> bool {
        self.ancestors_of(thread).any(|parent| parent == ancestor)
    }

    pub(super) fn ancestors_of(&self, thread: c_int) -> impl Iterator<Item = c_int> {
        std::iter::successors(self.parent_of(thread), |id| self.parent_of(*id))
            .take(MAX_GENERATIONS)
    }

    fn parent_of(&self, thread: c_int) -> Option<c_int> {
        let thread = Caller { thread: thread.try_into().ok()?, proc: self.command_proc.as_fd() };
        thread.status().ok()?.own_id("PPid").ok()
    }
}
