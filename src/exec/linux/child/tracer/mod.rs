//! The tracer: the keeper's use of ptrace(2), which keeps signals from interrupting brokered calls.
//!
//! A brokered call waits interruptibly until the broker has received it. A signal in that window
//! fails the call with `EINTR`, although `open`, `mkdir` and `rename` never fail that way on a
//! local disk. So the keeper traces every thread of a brokered command. At each
//! signal-delivery-stop, the keeper makes the kernel run the signal handler and then repeat the
//! call. System calls themselves cause no stop.
//!
//! A thread has only one tracer. When the command starts a debugger, the broker sends
//! [`TraceRequest::Release`], and the keeper detaches from that thread.

#[cfg(target_arch = "aarch64")]
#[path = "aarch64.rs"]
mod arch;
#[cfg(target_arch = "x86_64")]
#[path = "x86_64.rs"]
mod arch;
pub(crate) mod disposition;
mod table;
pub(crate) mod tracee;
pub(crate) mod waits;

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use self::arch::Restarts;
use self::disposition::Disposition;
use self::table::ThreadTable;
use self::tracee::{Resume, Tracee, TraceeStop};
use self::waits::{SystemCall, Waits};
use super::filter::Filter;
use super::sys::{self, KillTarget, RawErrno, RawFd};
use crate::exec::linux::HostArc;

const OPTIONS: c_int = libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_EXITKILL;

/// The keeper's connections to the broker.
#[derive(Debug)]
pub(crate) struct TracerConfig {
    /// A `SOCK_SEQPACKET` socket that carries each [`TraceRequest`], and the answers.
    pub(crate) requests: RawFd,
    /// A non-blocking pipe to the broker, present if rules deny some programs. The keeper writes
    /// the id of each process that has completed `execve`, and keeps that process stopped until the
    /// broker has checked it.
    pub(crate) new_programs: Option<RawFd>,
    pub(crate) waits: HostArc<Waits>,
}

/// What the broker asks the keeper to do with a thread. A message is this number and the thread's
/// id in the keeper's pid namespace, as two `c_int`s.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TraceRequest {
    /// Makes the thread stop before it returns to user space, so that it can be told to restart its
    /// call. The answer is a byte: 1 if the keeper traces the thread, and otherwise 0.
    Interrupt = 1,
    /// Like `Interrupt`, but the keeper also detaches from the thread at that stop.
    Release = 2,
    /// Resumes a process that is stopped after `execve`, because the broker allows its program.
    Approve = 3,
    /// Kills a process that is stopped after `execve`, before the first instruction of its program.
    Reject = 4,
}

/// How the keeper attaches to its child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attachment {
    /// `PTRACE_SEIZE` has succeeded.
    Seized = 0,
    /// The host is not dumpable, so `PTRACE_SEIZE` fails for as long as the child shares the host's
    /// memory. The child calls `PTRACE_TRACEME` instead, and [`Tracer::seize_after_exec`] switches
    /// to `PTRACE_SEIZE` after `execve`.
    AfterExec = 1,
}

pub(super) struct Tracer<'a> {
    config: &'a TracerConfig,
    /// The broker's filter, which says which calls are brokered.
    filter: &'a Filter,
    /// The socket that carries the broker's requests. It becomes -1, which `ppoll` ignores, once
    /// the broker has gone.
    pub(super) requests: RawFd,
    restarts: Restarts,
    /// The threads to detach from at their next stop.
    leaving: ThreadTable<()>,
}

impl<'a> Tracer<'a> {
    pub(super) fn new(config: &'a TracerConfig, filter: &'a Filter) -> Self {
        let (restarts, leaving) = Default::default();
        Self { config, filter, requests: config.requests, restarts, leaving }
    }

    pub(super) fn attach(&self, child: c_int) -> Attachment {
        Tracee(child).seize(OPTIONS).map_or(Attachment::AfterExec, |()| Attachment::Seized)
    }

    /// Detaches from a child that called `PTRACE_TRACEME`, and attaches again with `PTRACE_SEIZE`.
    /// Only a seized process can be stopped and then continued by `SIGCONT`. The child must have
    /// called `execve` or exited. It runs no instruction of its program until
    /// [`start_program`](Self::start_program).
    pub(super) fn seize_after_exec(&self, child: c_int) -> sys::Result {
        let tracee = Tracee(child);
        loop {
            match tracee.wait_for_stop()? {
                TraceeStop::Signal(libc::SIGTRAP) => break,
                TraceeStop::Signal(signal) => tracee.resume(Resume::Continue, signal)?,
                _ => return Err(RawErrno(libc::EPROTO)),
            }
        }
        tracee.resume(Resume::Detach, libc::SIGSTOP)?;
        tracee.wait_for_stop()?;
        tracee.seize(OPTIONS)?;
        tracee.wait_for_stop()?;
        sys::kill(KillTarget::Process(child), libc::SIGCONT)
    }

    /// Resumes a process that has completed `execve`. If the broker checks new programs, sends the
    /// process id to the broker instead, and leaves the process stopped until the broker answers.
    pub(super) fn start_program(&mut self, process: c_int) {
        match self.config.new_programs {
            None => self.resume(Tracee(process), 0),
            Some(pipe) if sys::write(pipe, &process.to_ne_bytes()).is_ok() => {}
            Some(_) => _ = sys::kill(KillTarget::Process(process), libc::SIGKILL),
        }
    }

    /// Handles what `wait4` has reported for `thread`.
    pub(super) fn on_status(&mut self, thread: c_int, status: c_int) {
        let tracee = Tracee(thread);
        let Some(stop) = TraceeStop::of(status) else { return self.forget(tracee) };
        if stop == TraceeStop::SystemCall {
            self.restarts.at_system_call(tracee);
            return self.resume(tracee, 0);
        }
        if stop == TraceeStop::Exec {
            // If a thread other than the leader called `execve`, that thread now has the leader's
            // id, and `wait4` never reports an exit for its former id. So forget the state of both
            // ids.
            self.restarts.forget(tracee);
            let former = tracee.event_message().map(|id| Tracee(id as c_int));
            former.into_iter().filter(|former| *former != tracee).for_each(|it| self.forget(it));
            return self.start_program(thread);
        }
        self.restarts.at_other_stop(tracee);
        match stop {
            TraceeStop::Signal(signal) => {
                let (filter, waits) = (self.filter, &*self.config.waits);
                self.restarts.at_signal(tracee, signal, |call: &SystemCall| {
                    if !filter.notifies(call) {
                        return false;
                    }
                    let really_waits = waits.holds(thread, call);
                    // The signal's handler will end the blocking call, so remove the call from
                    // `waits`. Otherwise the thread's next call, if it has the same registers,
                    // would be mistaken for a blocking one.
                    if really_waits && Disposition::of(thread, signal) == Disposition::Caught {
                        waits.forget(thread);
                    }
                    !really_waits
                });
                self.resume(tracee, signal);
            }
            TraceeStop::Trap if !self.may_leave(tracee) => {
                self.restarts.at_trap(tracee);
                self.resume(tracee, 0);
            }
            TraceeStop::Group if !self.may_leave(tracee) => {
                let now = sys::clock_monotonic().unwrap_or(0);
                self.config.waits.last_group_stop.store(now, Relaxed);
                let _ = tracee.resume(Resume::Listen, 0);
            }
            _ => self.resume(tracee, 0),
        }
    }

    fn may_leave(&mut self, tracee: Tracee) -> bool {
        self.leaving.get(tracee).is_some() && !self.restarts.is_editing(tracee)
    }

    /// Resumes `tracee`, or detaches from it if the broker asked for that. Errors are ignored: they
    /// mean that the thread has been killed, which `wait4` reports next.
    fn resume(&mut self, tracee: Tracee, signal: c_int) {
        let how = if self.may_leave(tracee) {
            self.forget(tracee);
            Resume::Detach
        } else if self.restarts.is_watching(tracee) {
            Resume::UntilSystemCall
        } else {
            Resume::Continue
        };
        let _ = tracee.resume(how, signal);
    }

    fn forget(&mut self, tracee: Tracee) {
        self.restarts.forget(tracee);
        self.leaving.remove(tracee);
        self.config.waits.forget(tracee.0);
    }

    /// Serves one [`TraceRequest`]. The socket must be readable.
    pub(super) fn serve_request(&mut self) {
        const INTERRUPT: c_int = TraceRequest::Interrupt as c_int;
        const RELEASE: c_int = TraceRequest::Release as c_int;
        const APPROVE: c_int = TraceRequest::Approve as c_int;
        let mut message = [0; 8];
        let Ok(&[a, b, c, d, e, f, g, h]) = sys::read(self.requests, &mut message) else {
            self.requests = -1;
            return;
        };
        let request = c_int::from_ne_bytes([a, b, c, d]);
        let tracee = Tracee(c_int::from_ne_bytes([e, f, g, h]));
        match request {
            INTERRUPT | RELEASE => {
                let is_traced = tracee.interrupt().is_ok();
                if is_traced && request == RELEASE && self.leaving.get(tracee).is_none() {
                    // If the table is full, the insertion fails and the broker sends the request
                    // again.
                    self.leaving.insert(tracee, ());
                }
                let _ = sys::send_byte(self.requests, is_traced.into());
            }
            APPROVE => self.resume(tracee, 0),
            _ if sys::is_child(tracee.0) => {
                let _ = sys::kill(KillTarget::Process(tracee.0), libc::SIGKILL);
            }
            _ => {}
        }
    }
}
