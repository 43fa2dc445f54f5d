//! Restarting interrupted calls on AArch64.
//!
//! When a signal interrupts a call, the kernel moves `pc` back to the `svc` instruction before the
//! signal-delivery-stop, ready to restart the call. If the handler lacks `SA_RESTART` and the
//! tracer has not changed `pc`, the kernel then moves `pc` forward again and fails the call with
//! `EINTR`. See `do_signal` in arch/arm64/kernel/signal.c.
//!
//! So the keeper postpones the signal by blocking it, which puts it back in its queue. When the
//! thread enters the call again, the keeper unblocks the signal, skips the call and moves `pc`
//! back. The signal then arrives between two instructions, and the call is made after the handler
//! returns.
//!
//! On x86-64 the keeper also repeats a call that an ignored signal has cut short. That is not
//! possible here, because the call's result has overwritten its first argument in `x0`.

use core::ffi::c_int;

use libc::{NT_PRSTATUS, user_regs_struct};

use super::super::sys::syscall;
use super::table::ThreadTable;
use super::tracee::Tracee;
use super::waits::SystemCall;

const NT_ARM_SYSTEM_CALL: c_int = 0x404;
const PTRACE_GETSIGMASK: usize = 0x420a;
const PTRACE_SETSIGMASK: usize = 0x420b;
/// The encoding of `svc #0`.
const SVC: u32 = 0xd400_0001;

#[derive(Clone, Copy)]
enum Phase {
    /// The keeper has blocked all of the thread's signals. The value is the thread's original mask.
    Blocked(u64),
    /// The call is being skipped. seccomp fails the skipped call and so overwrites `x0`. The value
    /// is the original `x0`.
    Skipping(u64),
    /// The call has been skipped and `pc` moved back, so the next signal is delivered without being
    /// postponed.
    Rewound,
}

#[derive(Default)]
pub(super) struct Restarts(ThreadTable<Phase>);

impl Restarts {
    /// Handles a signal-delivery-stop. `must_restart` returns whether the call was interruptible
    /// only because it was waiting for the broker.
    pub(super) fn at_signal(
        &mut self,
        tracee: Tracee,
        signal: c_int,
        must_restart: impl FnOnce(&SystemCall) -> bool,
    ) {
        match self.0.get(tracee) {
            Some(Phase::Blocked(_) | Phase::Skipping(_)) => return,
            Some(Phase::Rewound) => return self.forget(tracee),
            None if signal == libc::SIGSTOP => return,
            None => {}
        }
        let Ok(user_regs_struct { regs, pc, .. }) = tracee.registers() else { return };
        let [a, b, c, d, e, f, _, _, number, ..] = regs;
        let instruction = tracee.read_word(libc::PTRACE_PEEKTEXT as _, pc as usize & !7);
        let instruction =
            instruction.map(|pair| if pc & 4 == 0 { pair } else { pair >> 32 } as u32);
        if instruction == Ok(SVC)
            && must_restart(&SystemCall { number: number as u32, arguments: [a, b, c, d, e, f] })
            && let Ok(mask) = tracee.read_word(PTRACE_GETSIGMASK, size_of::<u64>())
            && self.0.insert(tracee, Phase::Blocked(mask))
        {
            set_mask(tracee, !0);
        }
    }

    pub(super) fn at_system_call(&mut self, tracee: Tracee) {
        let (Some(phase), Ok(mut registers)) = (self.0.get(tracee), tracee.registers()) else {
            return;
        };
        let [x0, ..] = &mut registers.regs;
        match *phase {
            Phase::Blocked(mask) if tracee.is_entering() => {
                *phase = Phase::Skipping(*x0);
                set_mask(tracee, mask);
                tracee.set_registers(NT_ARM_SYSTEM_CALL, &(-1 as c_int));
            }
            Phase::Blocked(_) => {}
            Phase::Skipping(first_argument) => {
                (*phase, *x0) = (Phase::Rewound, first_argument);
                registers.pc = registers.pc.wrapping_sub(4);
                tracee.set_registers(NT_PRSTATUS, &registers);
            }
            // The thread has reached a system call without receiving the postponed signal, so
            // another thread has taken that signal.
            Phase::Rewound => self.forget(tracee),
        }
    }

    pub(super) fn at_trap(&mut self, _: Tracee) {}

    pub(super) fn at_other_stop(&mut self, _: Tracee) {}

    /// Whether the thread must stop at its next system call.
    pub(super) fn is_watching(&mut self, tracee: Tracee) -> bool {
        self.0.get(tracee).is_some()
    }

    /// Whether the thread has a signal mask or registers that must be restored before the keeper
    /// detaches.
    pub(super) fn is_editing(&mut self, tracee: Tracee) -> bool {
        matches!(self.0.get(tracee), Some(Phase::Blocked(_) | Phase::Skipping(_)))
    }

    pub(super) fn forget(&mut self, tracee: Tracee) {
        self.0.remove(tracee);
    }
}

fn set_mask(tracee: Tracee, mask: u64) {
    // SAFETY: the kernel reads the 8 bytes of `mask`.
    let _ = unsafe { syscall!(SYS_ptrace, PTRACE_SETSIGMASK, tracee.0, 8, &raw const mask) };
}
