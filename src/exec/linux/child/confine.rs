//! Applies a Landlock ruleset and a seccomp filter that the host has built.

use core::ffi::c_int;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::report::{At, Failure};
use super::sys::{self, Fd, RawFd, Setting, syscall};
use crate::exec::linux::HostBox;

/// The restrictions that a process puts on itself, irreversibly.
#[derive(Debug)]
pub(crate) struct Confinement {
    pub(crate) ruleset: Ruleset,
    pub(crate) filter: Filter,
}

impl Confinement {
    pub(crate) fn apply(&self) -> Result<(), Failure> {
        restrict_self(0, Some(&self.ruleset), &self.filter)
    }
}

/// Drops every capability but those in the mask `kept`, and enforces `ruleset` and `filter`.
pub(super) fn restrict_self(
    kept: u32,
    ruleset: Option<&Ruleset>,
    filter: &Filter,
) -> Result<(), Failure> {
    // This also keeps `execve` from giving root its capabilities back.
    sys::prctl(Setting::NoNewPrivileges).at("set no_new_privs")?;
    sys::capset(kept, kept).at(DROP_CAPABILITIES)?;
    ruleset.map_or(Ok(()), Ruleset::enforce).at("enforce the Landlock rules")?;
    filter.enforce().at("install the seccomp filter")
}

pub(super) const DROP_CAPABILITIES: &str = "drop capabilities";

#[derive(Debug)]
pub(crate) struct Ruleset {
    pub(crate) fd: Fd,
    /// The rights that this kernel's Landlock knows.
    pub(crate) handled: u64,
}

impl Ruleset {
    pub(crate) fn raw(&self) -> RawFd {
        self.fd.raw()
    }

    /// Gives `rights` on `file` and all beneath it.
    pub(crate) fn allow(&self, file: RawFd, AccessFs(rights): AccessFs) -> sys::Result {
        const PATH_BENEATH: u32 = 1;
        #[repr(C, packed)]
        struct Rule(u64, RawFd);
        let rule = Rule(rights & self.handled, file);
        // SAFETY: `rule` is laid out as `struct landlock_path_beneath_attr`.
        unsafe { syscall!(SYS_landlock_add_rule, self.raw(), PATH_BENEATH, &raw const rule, 0) }
            .map(drop)
    }

    /// Confines the calling thread, which must have set `no_new_privs`.
    fn enforce(&self) -> sys::Result {
        // SAFETY: takes no pointer.
        unsafe { syscall!(SYS_landlock_restrict_self, self.raw(), 0) }.map(drop)
    }
}

/// A set of `LANDLOCK_ACCESS_FS_*` bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AccessFs(pub(crate) u64);

/// A compiled seccomp program.
#[derive(Debug)]
pub(crate) struct Filter {
    pub(crate) program: HostBox<[Instruction]>,
    /// The instructions whose operand is filled in at installation.
    pub(crate) placeholders: HostBox<[(usize, Value)]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Fixed(u32),
    /// The keeper's process id, which is known only when the filter is installed.
    Keeper,
    /// The keeper's process group, as `kill` spells it: the negated id.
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

    /// Filters the calling thread, which must have set `no_new_privs`.
    fn enforce(&self) -> sys::Result {
        self.install(0).map(drop)
    }

    /// Without `WAIT_KILLABLE_RECV`, a signal would restart a call that the broker has already made.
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
