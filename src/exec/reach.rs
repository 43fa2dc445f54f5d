//! Whether a host path is within a command's reach, for explaining a failure afterwards.

use std::path::Path;

use super::os;
use super::plan::CommandRequest;
use crate::Sandbox;

#[allow(clippy::disallowed_methods, reason = "grants are host paths, and nothing is opened")]
pub(super) fn lacks_grant(request: &CommandRequest, sandbox: &Sandbox, path: &Path) -> bool {
    let Ok(real) = path.canonicalize() else { return false };
    let mounts = sandbox.vfs().mounts().flat_map(|mount| mount.host_dir());
    let grants = request.grants.iter().map(|grant| grant.path.clone());
    let redacted = request.environment.redacted_files.iter().map(|file| file.real.clone());
    let readable = mounts.chain(grants).chain(redacted).chain(os::system_paths(request.network));
    !readable.flat_map(|top| top.canonicalize()).any(|top| real.starts_with(top))
}
