//! Commands confined by the kernel.
//!
//! [`Sandbox::command`] and [`Sandbox::shell`] start a process tree that has the sandbox's
//! authority and no more. They need neither root nor a helper program.
//!
//! ```
//! # if cfg!(not(target_os = "linux")) { return Ok(()); }
//! use beneath::Sandbox;
//! use beneath::exec::Guarantee;
//!
//! let work = Sandbox::temp()?;
//! let output = work.shell("echo hi > note; cat note /etc/shadow").output()?;
//! assert_eq!(output.stdout, b"hi\n");
//! assert!(!output.status.success());
//! assert!(output.status.enforcement().is_enforced(Guarantee::FileContents));
//! # Ok::<(), beneath::Error>(())
//! ```
//!
//! Hosts differ in what they can enforce, so each [`Guarantee`] has a name. A command whose
//! required guarantees cannot hold does not run, and every result carries an [`Enforcement`] that
//! says which held. [`Support::probe`] reports what the host can enforce without running a command.
//!
//! Do not change this process's user or groups while a command runs. The C library repeats a call
//! such as `setuid` on every thread, including those that check the command's system calls, and
//! aborts the process if the call fails on one of them.
//!
//! Linux on x86-64 is tested. On AArch64, only signal handling is tested, in an emulator. macOS is
//! only type-checked. Any other platform refuses every command.

// On platforms that refuse every command, a command's configuration is built but never read.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(feature = "network")]
mod approval;
mod cache;
mod child;
mod command;
mod environment;
mod error;
mod guarantee;
mod network;
mod plan;
mod reach;
mod refusal;
mod rules;
#[cfg_attr(not(target_os = "macos"), allow(dead_code, reason = "only macOS uses all of it"))]
pub(crate) mod sbpl;
mod session;
mod stdio;
mod support;
mod toolchain;

#[cfg(unix)]
mod allowed;
#[cfg(unix)]
mod capture;
#[cfg(unix)]
mod lookup;

cfg_select! {
    all(
        target_os = "linux",
        target_pointer_width = "64",
        target_endian = "little",
        any(target_arch = "x86_64", target_arch = "aarch64"),
    ) => {
        mod linux;
        use self::linux as os;
    }
    target_os = "macos" => {
        mod macos;
        use self::macos as os;
    }
    _ => {
        mod unsupported;
        use self::unsupported as os;
    }
}

use std::ffi::OsStr;

#[cfg(feature = "network")]
pub use self::approval::GrantRequest;
#[cfg(feature = "cli")]
pub(crate) use self::cache::Cache;
pub use self::child::{Child, ExitStatus, Output, Signal, Signaller};
pub use self::command::Command;
pub use self::guarantee::{Enforcement, Guarantee, Obstacle, Tier, UnknownNameError};
#[cfg_attr(
    not(feature = "contract"),
    expect(unused_imports, reason = "only `contract` uses it")
)]
pub(crate) use self::os::confine_std;
#[cfg(all(feature = "branch", target_os = "linux"))]
pub(crate) use self::os::{OverlayDirs, Overlays};
pub use self::refusal::Refusal;
pub use self::session::Session;
pub use self::stdio::Stdio;
pub use self::support::Support;
pub use self::toolchain::Toolchain;
use crate::Sandbox;

impl Sandbox {
    /// Prepares to run `program` with this handle's authority, like [`std::process::Command::new`].
    ///
    /// A name without a slash is looked up in the command's own `PATH`. [`Command`] lists the
    /// defaults.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(self.clone(), program.as_ref())
    }

    /// Prepares to run `script` in `/bin/sh`, confined as by [`command`](Self::command).
    ///
    /// Further arguments become `$1`, `$2` and so on. Pass untrusted text as such an argument, so
    /// that the shell does not parse it as part of `script`.
    pub fn shell(&self, script: impl AsRef<OsStr>) -> Command {
        self.command("/bin/sh").with_script(script.as_ref())
    }
}

/// What [`confine_std`] lets a process access, besides the system's programs and libraries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance<'a> {
    /// The readable paths. `None` allows reading everywhere.
    pub(crate) read: Option<&'a [std::path::PathBuf]>,
    pub(crate) write: &'a [std::path::PathBuf],
    pub(crate) network: bool,
}
