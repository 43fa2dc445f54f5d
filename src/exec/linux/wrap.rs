//! Confinement for a command that the standard library starts.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use super::child::confine::{AccessFs, Confinement, Ruleset};
use super::child::sys;
use super::landlock::Abi;
use super::seccomp::{self, FilterOptions, VisiblePids};
use super::system;
use crate::error::Cause;
use crate::exec::allowed::AllowedPaths;
use crate::exec::plan::{AccessMode, Grant, GrantOrigin};
use crate::exec::rules::MountPlan;
use crate::exec::{Allowance, Guarantee};

/// Has `command` apply the Landlock rules and the seccomp filter of the `landlock` tier between
/// `fork` and `execve`. If that fails, so does the spawn.
///
/// The allowed paths are opened during this call, and any that does not exist is skipped. There is
/// no keeper, so the command's process tree is not killed and it gets no private temporary
/// directory.
#[cfg_attr(not(feature = "contract"), expect(dead_code, reason = "only `contract` uses it"))]
pub(crate) fn confine_std(
    command: &mut std::process::Command,
    allowance: Allowance<'_>,
) -> Result<(), Cause> {
    let abi = Abi::detect().map_err(|obstacle| obstacle.refusal(Guarantee::FileContents))?;
    let everywhere = [PathBuf::from("/")];
    let read = allowance.read.unwrap_or(&everywhere).iter().map(|path| (path, AccessMode::Read));
    let write = allowance.write.iter().map(|path| (path, AccessMode::Write));
    let grant = |(path, access): (&PathBuf, _)| Grant {
        path: path.clone(),
        access,
        origin: GrantOrigin::Optional,
    };
    let grants: Vec<_> = read.chain(write).map(grant).collect();
    let mut paths = AllowedPaths::new(&MountPlan::default(), &grants)?;
    system::add_to(&mut paths, allowance.network);

    let ruleset = Ruleset::new(abi).map_err(io::Error::from)?;
    paths.list.iter().try_for_each(|allowed| ruleset.allow_path(allowed, AccessFs::of(allowed)))?;
    let filter = seccomp::filter(FilterOptions {
        abi,
        visible_pids: VisiblePids::Host,
        shares_ipc: true,
        host_mounts: true,
        has_broker: false,
        refuses_setid: true,
        ip_sockets: allowance.network,
        unix_sockets: abi.governs_socket_paths(),
    });
    let confinement = Confinement { ruleset, filter };
    let confine = move || {
        confinement.apply().map_err(|failure| failure.errno)?;
        // Mark the descriptors close-on-exec instead of closing them, since the standard library
        // reports a failed `execve` through one of them.
        Ok(sys::close_others_on_exec()?)
    };
    // SAFETY: `confine` makes only raw system calls, which is safe after `fork`.
    unsafe { command.pre_exec(confine) };
    Ok(())
}
