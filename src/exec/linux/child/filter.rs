//! A compiled seccomp program: installing it, and evaluating it as the kernel would.

use core::ffi::c_int;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::sys::{self, Fd, syscall};
use super::tracer::waits::SystemCall;
use crate::exec::linux::HostBox;

/// The operations of classic BPF that the compiler emits.
pub(crate) mod code {
    pub(crate) const LOAD: u16 = 0x20;
    pub(crate) const AND: u16 = 0x54;
    pub(crate) const JUMP: u16 = 0x05;
    pub(crate) const IF_EQUAL: u16 = 0x15;
    pub(crate) const IF_AT_LEAST: u16 = 0x35;
    pub(crate) const RETURN: u16 = 0x06;
}

/// Offsets in `struct seccomp_data`.
pub(crate) const NUMBER: u32 = 0;
pub(crate) const ARCHITECTURE: u32 = 4;
pub(crate) const ARGUMENTS: u32 = 16;

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
pub(crate) const NATIVE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

#[derive(Debug)]
pub(crate) struct Filter {
    pub(crate) program: HostBox<[Instruction]>,
    /// The index of each instruction in `program` whose operand depends on the keeper's process id,
    /// with the value to store there. `set_keeper` fills them in before the filter is installed.
    pub(crate) placeholders: HostBox<[(usize, Value)]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Fixed(u32),
    /// The keeper's process id, which is known only when the filter is installed.
    Keeper,
    /// The keeper's process group, in the form that `kill` takes: the negated process id.
    KeeperGroup,
}

/// `struct sock_filter`.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Instruction {
    pub(crate) code: u16,
    pub(crate) if_true: u8,
    pub(crate) if_false: u8,
    pub(crate) operand: AtomicU32,
}

impl Filter {
    pub(crate) fn set_keeper(&self, keeper: c_int) {
        for (index, value) in self.placeholders.iter() {
            let pid = if *value == Value::Keeper { keeper } else { keeper.wrapping_neg() };
            if let Some(instruction) = self.program.get(*index) {
                instruction.operand.store(pid as u32, Relaxed);
            }
        }
    }

    /// Whether this filter sends `call` to the broker.
    pub(crate) fn notifies(&self, call: &SystemCall) -> bool {
        self.evaluate(NATIVE, call) == Some(libc::SECCOMP_RET_USER_NOTIF)
    }

    /// Returns the filter's `SECCOMP_RET_*` action for `call`, or `None` if the program is
    /// malformed.
    pub(crate) fn evaluate(&self, architecture: u32, call: &SystemCall) -> Option<u32> {
        let (mut rest, mut register) = (&*self.program, 0);
        loop {
            let (Instruction { code, if_true, if_false, operand }, after) = rest.split_first()?;
            let (operand, mut skipped) = (operand.load(Relaxed), 0);
            let branch = |is_taken| u32::from(if is_taken { *if_true } else { *if_false });
            match (*code, operand) {
                (code::LOAD, NUMBER) => register = call.number,
                (code::LOAD, ARCHITECTURE) => register = architecture,
                (code::LOAD, offset) => {
                    let argument =
                        call.arguments.get(offset.checked_sub(ARGUMENTS)? as usize / 8)?;
                    register = if offset % 8 == 0 { *argument } else { argument >> 32 } as u32;
                }
                (code::AND, mask) => register &= mask,
                (code::JUMP, distance) => skipped = distance,
                (code::IF_EQUAL, value) => skipped = branch(register == value),
                (code::IF_AT_LEAST, value) => skipped = branch(register >= value),
                (code::RETURN, action) => return Some(action),
                _ => return None,
            }
            rest = after.get(skipped as usize..)?;
        }
    }

    /// Filters the calling thread, which must have set `no_new_privs`.
    pub(super) fn enforce(&self) -> sys::Result {
        self.install(0).map(drop)
    }

    /// Filters the calling thread and returns the notification descriptor. `WAIT_KILLABLE_RECV`
    /// keeps a signal from restarting a system call that the broker has already performed.
    pub(super) fn enforce_with_listener(&self) -> sys::Result<Fd> {
        self.install(
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        )
        .map(Fd::adopt)
    }

    fn install(&self, flags: u64) -> sys::Result<usize> {
        let program = libc::sock_fprog {
            len: self.program.len() as u16,
            filter: self.program.as_ptr().cast_mut().cast(),
        };
        // SAFETY: `Instruction` is laid out as `struct sock_filter`, and the kernel only reads.
        unsafe { syscall!(SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) }
    }
}
