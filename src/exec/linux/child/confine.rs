//! Applies a Landlock ruleset and a seccomp filter that the host has built.

use super::filter::Filter;
use super::report::{AtStage, SetupFailure};
use super::sys::{self, Fd, RawFd, Setting, syscall};

/// The restrictions that a process puts on itself, irreversibly.
#[derive(Debug)]
pub(crate) struct Confinement {
    pub(crate) ruleset: Ruleset,
    pub(crate) filter: Filter,
}

impl Confinement {
    pub(crate) fn apply(&self) -> Result<(), SetupFailure> {
        restrict_self(0, Some(&self.ruleset), &self.filter)
    }
}

/// Drops every capability but those in the mask `kept`, and enforces `ruleset` and `filter`.
pub(super) fn restrict_self(
    kept: u32,
    ruleset: Option<&Ruleset>,
    filter: &Filter,
) -> Result<(), SetupFailure> {
    // `no_new_privs` also keeps `execve` from restoring root's capabilities.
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

    /// Grants `rights` on `file` and everything beneath it.
    pub(crate) fn allow(&self, file: RawFd, AccessFs(rights): AccessFs) -> sys::Result {
        const PATH_BENEATH: u32 = 1;
        #[repr(C, packed)]
        struct PathBeneathAttr(u64, RawFd);
        let rule = PathBeneathAttr(rights & self.handled, file);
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
