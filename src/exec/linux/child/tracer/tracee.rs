//! The ptrace(2) requests that the keeper makes.

use core::ffi::c_int;

use super::super::sys::{self, RawErrno, syscall};

/// A thread, by its id in the keeper's pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tracee(pub(crate) c_int);

/// Why a tracee has stopped, in the terms of ptrace(2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TraceeStop {
    /// A signal-delivery-stop.
    Signal(c_int),
    /// A group-stop, as after `SIGSTOP` or Ctrl-Z.
    Group,
    /// A syscall-enter-stop or syscall-exit-stop.
    SystemCall,
    /// `PTRACE_EVENT_EXEC`.
    Exec,
    /// `PTRACE_EVENT_STOP`: a new thread's first stop, `PTRACE_INTERRUPT`, or `SIGCONT`.
    Trap,
    /// The thread has created a thread or a process.
    Clone,
}

impl TraceeStop {
    /// Decodes the wait status `status`. Returns `None` if it reports that the thread has ended.
    pub(crate) fn of(status: c_int) -> Option<Self> {
        const SYSTEM_CALL: c_int = libc::SIGTRAP | 0x80;
        libc::WIFSTOPPED(status).then(|| match (status >> 16, libc::WSTOPSIG(status)) {
            (0, SYSTEM_CALL) => Self::SystemCall,
            (0, signal) => Self::Signal(signal),
            (libc::PTRACE_EVENT_EXEC, _) => Self::Exec,
            (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => Self::Group,
            (libc::PTRACE_EVENT_STOP, _) => Self::Trap,
            _ => Self::Clone,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Resume {
    Continue = libc::PTRACE_CONT as isize,
    UntilSystemCall = libc::PTRACE_SYSCALL as isize,
    /// Leaves the thread in its group-stop until `SIGCONT`.
    Listen = libc::PTRACE_LISTEN as isize,
    Detach = libc::PTRACE_DETACH as isize,
}

/// Makes the calling process a tracee of its parent, with `PTRACE_TRACEME`.
pub(crate) fn trace_me() -> sys::Result {
    // SAFETY: this request takes no pointer.
    unsafe { syscall!(SYS_ptrace, libc::PTRACE_TRACEME, 0, 0, 0) }.map(drop)
}

impl Tracee {
    pub(super) fn seize(self, options: c_int) -> sys::Result {
        // SAFETY: this request takes no pointer.
        unsafe { syscall!(SYS_ptrace, libc::PTRACE_SEIZE, self.0, 0, options) }.map(drop)
    }

    pub(super) fn interrupt(self) -> sys::Result {
        // SAFETY: this request takes no pointer.
        unsafe { syscall!(SYS_ptrace, libc::PTRACE_INTERRUPT, self.0, 0, 0) }.map(drop)
    }

    pub(super) fn resume(self, how: Resume, signal: c_int) -> sys::Result {
        // SAFETY: these requests take no pointer.
        unsafe { syscall!(SYS_ptrace, how, self.0, 0, signal) }.map(drop)
    }

    /// Blocks until the keeper's child stops. If it ends instead, it is left for `wait4` to reap,
    /// and the error is `ESRCH`.
    pub(super) fn wait_for_stop(self) -> sys::Result<TraceeStop> {
        sys::waitid(self.0, libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT)?;
        sys::take_stop(self.0).and_then(TraceeStop::of).ok_or(RawErrno(libc::ESRCH))
    }

    /// Whether the current [`TraceeStop::SystemCall`] is a syscall-enter-stop.
    pub(super) fn is_entering(self) -> bool {
        const PTRACE_EVENTMSG_SYSCALL_ENTRY: u64 = 1;
        self.event_message() == Ok(PTRACE_EVENTMSG_SYSCALL_ENTRY)
    }

    pub(super) fn event_message(self) -> sys::Result<u64> {
        self.read_word(libc::PTRACE_GETEVENTMSG as _, 0)
    }

    /// Makes the ptrace request `request`, which must write at most 8 bytes, and returns those
    /// bytes.
    pub(super) fn read_word(self, request: usize, address: usize) -> sys::Result<u64> {
        let mut word = 0_u64;
        // SAFETY: the callers' requests write at most 8 bytes.
        unsafe { syscall!(SYS_ptrace, request, self.0, address, &raw mut word) }?;
        Ok(word)
    }

    pub(super) fn registers(self) -> sys::Result<libc::user_regs_struct> {
        // SAFETY: the structure is plain integers, and the kernel writes no more than its size.
        unsafe {
            let mut registers: libc::user_regs_struct = core::mem::zeroed();
            let mut vector = [(&raw mut registers).expose_provenance(), size_of_val(&registers)];
            let request = libc::PTRACE_GETREGSET;
            syscall!(SYS_ptrace, request, self.0, libc::NT_PRSTATUS, vector.as_mut_ptr())?;
            Ok(registers)
        }
    }

    /// Writes `values` to the register set `set`. Errors are ignored, because they mean that the
    /// thread has been killed.
    pub(super) fn set_registers<T>(self, set: c_int, values: &T) {
        let mut vector = [core::ptr::from_ref(values).expose_provenance(), size_of::<T>()];
        // SAFETY: the kernel only reads `values`, and updates the length in `vector`.
        let _ = unsafe {
            syscall!(SYS_ptrace, libc::PTRACE_SETREGSET, self.0, set, vector.as_mut_ptr())
        };
    }
}
