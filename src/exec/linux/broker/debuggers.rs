//! Handles the ptrace(2) and `process_vm_readv` calls of debuggers that run inside the command,
//! such as gdb, strace and LeakSanitizer.
//!
//! The kernel executes these calls, and Landlock limits them to the command's own processes. The
//! keeper (the command's supervisor process) already traces those processes, and a thread can have
//! only one tracer. So before a debugger attaches to a thread, the broker tells the keeper to
//! detach from that thread.

use std::ffi::c_int;
use std::os::fd::AsFd;
use std::time::Duration;

use libc::PTRACE_O_TRACEEXIT;
use rustix::io::Errno;

use super::caller::Caller;
use super::listener::{CallReply, Notification};
use super::tracer::ERESTARTNOINTR;
use super::{BrokerScope, Server};
use crate::exec::linux::bpf::{FilterAction, FilterRule};
use crate::exec::linux::seccomp::{is, masked};

// glibc and musl give these constants different types.
const PTRACE_TRACEME: c_int = libc::PTRACE_TRACEME as _;
const PTRACE_ATTACH: c_int = libc::PTRACE_ATTACH as _;
const PTRACE_SEIZE: c_int = libc::PTRACE_SEIZE as _;
const PTRACE_SETOPTIONS: c_int = libc::PTRACE_SETOPTIONS as _;

/// How long a debugger's `PTRACE_ATTACH` waits for the keeper to detach from the thread to be
/// debugged. Detaching needs that thread to stop, which a parent in `vfork`, for example, cannot
/// do.
const MAX_RELEASE_TIME: Duration = Duration::from_secs(30);

pub(super) fn rules(scope: BrokerScope) -> Vec<FilterRule> {
    let notify = |call, when: &[_]| FilterRule::new(call, FilterAction::Notify, when.to_vec());
    let attaching = [PTRACE_TRACEME, PTRACE_ATTACH, PTRACE_SEIZE];
    let mut rules = Vec::from(attaching.map(|it| notify(libc::SYS_ptrace, &[is(0, it)])));
    let traces_exit = masked(3, PTRACE_O_TRACEEXIT, PTRACE_O_TRACEEXIT);
    rules.push(notify(libc::SYS_ptrace, &[is(0, PTRACE_SETOPTIONS), traces_exit]));
    if scope.hides_contents {
        rules.extend([
            notify(libc::SYS_clone, &[masked(0, libc::CLONE_UNTRACED, libc::CLONE_UNTRACED)]),
            notify(libc::SYS_process_vm_readv, &[]),
            notify(libc::SYS_process_vm_writev, &[]),
        ]);
    }
    rules
}

/// Whether `notification` is for one of the calls that this module handles. Answering them can take
/// a long time.
pub(super) fn is_debugging(notification: &Notification) -> bool {
    use libc::{SYS_clone, SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace};
    [SYS_ptrace, SYS_clone, SYS_process_vm_readv, SYS_process_vm_writev]
        .contains(&notification.call)
}

impl Server {
    pub(super) fn handle_debugging(
        &self,
        notification: &Notification,
        caller: Caller<'_>,
    ) -> Result<CallReply, Errno> {
        if !self.may_debug() {
            return Err(Errno::PERM);
        }
        if notification.call != libc::SYS_ptrace {
            return Ok(CallReply::Continue);
        }
        let [request, target, _, options, ..] = notification.arguments.map(|word| word as c_int);
        let status = caller.status()?;
        if request == PTRACE_TRACEME {
            // The keeper can detach only from a stopped thread, and the caller cannot stop while it
            // waits for this reply. After the reply `ERESTARTNOINTR`, the caller stops, the keeper
            // detaches from it, and the caller repeats the call.
            let is_traced = self.tracer.release(status.own_id("NSpid")?)?;
            return if is_traced { Err(ERESTARTNOINTR) } else { Ok(CallReply::Continue) };
        }
        // Allow `PTRACE_O_TRACEEXIT` only if `target` is a descendant of the caller. With this
        // option, a killed process does not exit until its tracer resumes it or dies. The keeper
        // kills a process only after its parent has exited, so a tracer that kept its own ancestor
        // from exiting would never be killed. Two processes that trace each other could likewise
        // keep each other alive.
        let traces_exit = request != PTRACE_ATTACH && options & PTRACE_O_TRACEEXIT != 0;
        if traces_exit && !self.descends_from(target, status.own_id("NStgid")?) {
            return Err(Errno::PERM);
        }
        // Have the keeper detach from `target`, unless `target` is in the caller's own process. The
        // kernel refuses that attach anyway. And if `target` is the calling thread, waiting for it
        // to stop would deadlock, because it is waiting for this reply.
        let process = |thread: c_int| {
            Caller { thread: thread as u32, proc: self.command_proc.as_fd() }
                .status()?
                .own_id("Tgid")
        };
        if request != PTRACE_SETOPTIONS && process(target) != status.own_id("NStgid") {
            self.release(notification, target)?;
        }
        Ok(CallReply::Continue)
    }

    /// Tells the keeper to detach from `target`, and waits until it has.
    fn release(&self, notification: &Notification, target: c_int) -> Result<(), Errno> {
        let (mut pause, mut waited) = (Duration::from_micros(50), Duration::ZERO);
        while self.tracer.release(target)? {
            if waited > MAX_RELEASE_TIME || !self.listener.is_waiting(notification.id) {
                return Err(Errno::PERM);
            }
            std::thread::sleep(pause);
            (waited, pause) = (waited + pause, (pause * 2).min(Duration::from_millis(20)));
        }
        Ok(())
    }
}
