//! Restarting interrupted calls on x86-64.
//!
//! At a signal-delivery-stop, `orig_rax` holds the call's number and `rax` its result. The kernel
//! decides from `rax`, after the stop, whether to repeat the call.
//!
//! Tracing has a side effect that this file also undoes. The kernel normally discards an ignored
//! signal, such as `SIGCHLD` by default, but it wakes a traced thread for one. `epoll_wait` would
//! then fail with `EINTR`, and a blocking `write` would be cut short. The keeper makes the thread
//! repeat such a call for the remaining time or bytes, so the program sees one uninterrupted call.

use core::ffi::c_int;
use core::mem::offset_of;

use libc::{NT_PRSTATUS, msghdr, user_regs_struct};

use super::super::sys;
use super::disposition::Disposition;
use super::table::ThreadTable;
use super::tracee::Tracee;
use super::waits::SystemCall;

const EINTR: i64 = -4;
/// With this result in `rax`, the kernel restarts the call unless a signal handler without
/// `SA_RESTART` runs.
const ERESTARTSYS: i64 = -512;
/// With this result in `rax`, the kernel restarts the call after any signal handler.
const ERESTARTNOINTR: i64 = -513;

/// The size of the `syscall` instruction, in bytes.
const SYSCALL_LENGTH: u64 = 2;

/// How often a call is repeated before it is allowed to fail with `EINTR`. A timeout that the call
/// reads from memory starts over with each repeat, and might otherwise never expire.
const MAX_REPEATS: u32 = 128;

/// A call that an ignored signal has interrupted.
#[derive(Clone, Copy)]
struct Repeat {
    /// The registers to restore when the keeper stops repeating the call. `rax` holds the result so
    /// far: `EINTR`, or the total number of bytes transferred.
    interrupted: user_regs_struct,
    /// When `epoll_wait` times out, by [`sys::clock_monotonic`]. The kernel does not say when the
    /// call began, so this counts from the first interruption.
    deadline: Option<u64>,
    count: u32,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The thread's registers have been edited to make a call that does the remaining work.
    Edited,
    /// The thread's registers have been restored from `interrupted`. Another ignored signal starts
    /// another repeat.
    Restored,
    /// The repeated call has completed, or has failed with an error such as `EPIPE`, so the result
    /// is final.
    Finished,
}

#[derive(Default)]
pub(super) struct Restarts(ThreadTable<Repeat>);

impl Restarts {
    /// Handles a signal-delivery-stop. `must_restart` returns whether the call was interruptible
    /// only because it was waiting for the broker.
    pub(super) fn at_signal(
        &mut self,
        tracee: Tracee,
        signal: c_int,
        must_restart: impl FnOnce(&SystemCall) -> bool,
    ) {
        let Ok(registers) = tracee.registers() else { return };
        let user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = registers;
        // `orig_rax` is -1 if the thread was not in a system call.
        let Ok(number) = u32::try_from(orig_rax) else { return };
        if registers.rax as i64 == ERESTARTSYS {
            if must_restart(&SystemCall { number, arguments: [rdi, rsi, rdx, r10, r8, r9] }) {
                let rax = ERESTARTNOINTR as u64;
                tracee.set_registers(NT_PRSTATUS, &user_regs_struct { rax, ..registers });
            }
        // A write raises `SIGPIPE` and `SIGXFSZ` itself, so repeating it would raise them again.
        } else if !matches!(signal, libc::SIGPIPE | libc::SIGXFSZ) {
            self.repeat_if(tracee, registers, || {
                Disposition::of(tracee.0, signal) == Disposition::Ignored
            });
        }
    }

    /// Repeats a call that a `PTRACE_EVENT_STOP` has interrupted. `SIGCONT` causes this stop in
    /// every thread of a traced process, even if the process was running.
    pub(super) fn at_trap(&mut self, tracee: Tracee) {
        if let Some(registers) = tracee.registers().ok().filter(|it| it.orig_rax as i64 >= 0) {
            self.repeat_if(tracee, registers, || true);
        }
    }

    fn repeat_if(
        &mut self,
        tracee: Tracee,
        interrupted: user_regs_struct,
        is_spurious: impl FnOnce() -> bool,
    ) {
        let (deadline, count) = match self.0.get(tracee) {
            Some(Repeat { phase: Phase::Finished, .. }) => return,
            Some(earlier) => (earlier.deadline, earlier.count),
            None => (None, 0),
        };
        self.0.remove(tracee);
        let mut repeat = Repeat { interrupted, deadline, count, phase: Phase::Edited };
        if let Some(edited) = repeat.remainder(tracee)
            && is_spurious()
            && self.0.insert(tracee, repeat)
        {
            let rax = ERESTARTNOINTR as u64;
            tracee.set_registers(NT_PRSTATUS, &user_regs_struct { rax, ..edited });
        }
    }

    pub(super) fn at_system_call(&mut self, tracee: Tracee) {
        let Some(repeat) = self.0.get(tracee) else { return };
        if tracee.is_entering() {
            if repeat.phase != Phase::Edited {
                // The thread has gone on to its next call.
                self.0.remove(tracee);
            }
            return;
        }
        let Ok(user_regs_struct { rax, .. }) = tracee.registers() else { return };
        repeat.interrupted.rax = match repeat.interrupted.rax as i64 {
            EINTR => rax,
            transferred => transferred.wrapping_add((rax as i64).max(0)) as u64,
        };
        // If a signal has interrupted the repeated call, another thread may take that signal during
        // this stop, and then no signal-delivery-stop follows. So set the registers now to repeat
        // the call again. If a signal with a handler does arrive, `at_other_stop` restores the
        // registers.
        let is_unfinished = matches!(rax as i64, EINTR | ERESTARTSYS | 1..);
        match is_unfinished.then(|| repeat.remainder(tracee)).flatten() {
            Some(next) => {
                let (rip, rax) = (next.rip.wrapping_sub(SYSCALL_LENGTH), next.orig_rax);
                tracee.set_registers(NT_PRSTATUS, &user_regs_struct { rip, rax, ..next });
            }
            None => {
                tracee.set_registers(NT_PRSTATUS, &repeat.interrupted);
                repeat.phase = Phase::Finished;
            }
        }
    }

    /// Restores the thread's original registers, since a signal handler or a debugger may see them
    /// next.
    pub(super) fn at_other_stop(&mut self, tracee: Tracee) {
        if let Some(repeat) = self.0.get(tracee).filter(|repeat| repeat.phase == Phase::Edited) {
            tracee.set_registers(NT_PRSTATUS, &repeat.interrupted);
            repeat.phase = Phase::Restored;
        }
    }

    /// Whether the thread must stop at its next system call.
    pub(super) fn is_watching(&mut self, tracee: Tracee) -> bool {
        self.0.get(tracee).is_some()
    }

    /// Whether the thread has registers that must be restored before the keeper detaches.
    pub(super) fn is_editing(&mut self, tracee: Tracee) -> bool {
        self.0.get(tracee).is_some_and(|repeat| repeat.phase == Phase::Edited)
    }

    pub(super) fn forget(&mut self, tracee: Tracee) {
        self.0.remove(tracee);
    }
}

impl Repeat {
    /// The registers of a call that does the rest of the work. `None` if the call was not cut
    /// short.
    fn remainder(&mut self, tracee: Tracee) -> Option<user_regs_struct> {
        const NANOSECONDS_PER_MILLISECOND: u64 = 1_000_000;
        let mut next = self.interrupted;
        let skip = |done: u64, address: &mut u64, length: &mut u64| {
            *length = length.checked_sub(done).filter(|left| *left > 0)?;
            *address = address.wrapping_add(done);
            Some(())
        };
        let waits_for_all = next.r10 as c_int & (libc::MSG_WAITALL | libc::MSG_PEEK);
        match (next.orig_rax as i64, next.rax as i64) {
            (libc::SYS_epoll_wait | libc::SYS_epoll_pwait, EINTR) => {
                if let Ok(timeout) = u64::try_from(next.r10 as c_int) {
                    let now = sys::clock_monotonic().ok()?;
                    let wanted = timeout.wrapping_mul(NANOSECONDS_PER_MILLISECOND);
                    let deadline = *self.deadline.get_or_insert(now.saturating_add(wanted));
                    next.r10 = deadline.saturating_sub(now).div_ceil(NANOSECONDS_PER_MILLISECOND);
                }
            }
            // `close` releases the descriptor even if it fails with `EINTR`, so it must not be
            // repeated.
            (libc::SYS_close, EINTR) => return None,
            // The next three cases have no timeout, so they can be repeated without limit.
            (libc::SYS_semop, EINTR) => {}
            (libc::SYS_rt_sigtimedwait, EINTR) if next.rdx == 0 => {}
            (libc::SYS_semtimedop | libc::SYS_epoll_pwait2, EINTR) if next.r10 == 0 => {}
            (_, EINTR) if self.count < MAX_REPEATS => self.count = self.count.wrapping_add(1),
            (libc::SYS_write | libc::SYS_sendto, 1..) => {
                skip(next.rax, &mut next.rsi, &mut next.rdx)?
            }
            (libc::SYS_recvfrom, 1..) if waits_for_all == libc::MSG_WAITALL => {
                skip(next.rax, &mut next.rsi, &mut next.rdx)?;
            }
            (libc::SYS_getrandom, 1..) => skip(next.rax, &mut next.rdi, &mut next.rsi)?,
            (libc::SYS_sendfile, 1..) => skip(next.rax, &mut 0, &mut next.r10)?,
            // Continue `writev` and `sendmsg` one buffer at a time, as `write` and `sendto`. The
            // iovec array is in the thread's memory, which the keeper does not edit.
            (libc::SYS_writev, 1..) => {
                (next.rsi, next.rdx) = unwritten(tracee, next.rsi, next.rdx, next.rax)?;
                next.orig_rax = libc::SYS_write as u64;
            }
            (libc::SYS_sendmsg, 1..) => {
                let field = |offset: usize| peek(tracee, next.rsi.wrapping_add(offset as u64));
                let (vector, count) =
                    (field(offset_of!(msghdr, msg_iov))?, field(offset_of!(msghdr, msg_iovlen))?);
                (next.r10, next.r8, next.r9) = (next.rdx, 0, 0);
                (next.rsi, next.rdx) = unwritten(tracee, vector, count, next.rax)?;
                next.orig_rax = libc::SYS_sendto as u64;
            }
            _ => return None,
        }
        Some(next)
    }
}

/// Skips `done` bytes of the `count` iovecs at `vector`, and returns the address and length of the
/// rest of the first unfinished buffer.
fn unwritten(tracee: Tracee, vector: u64, count: u64, mut done: u64) -> Option<(u64, u64)> {
    for index in 0..count.min(libc::UIO_MAXIOV as u64) {
        let entry = vector.wrapping_add(index.wrapping_mul(size_of::<libc::iovec>() as u64));
        let length = peek(tracee, entry.wrapping_add(offset_of!(libc::iovec, iov_len) as u64))?;
        match done.checked_sub(length) {
            Some(left) => done = left,
            None => {
                return Some((peek(tracee, entry)?.wrapping_add(done), length.wrapping_sub(done)));
            }
        }
    }
    None
}

fn peek(tracee: Tracee, address: u64) -> Option<u64> {
    tracee.read_word(libc::PTRACE_PEEKDATA as _, address as usize).ok()
}
