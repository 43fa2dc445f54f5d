//! Finding a program, and saying why it did not start.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::allowed::{AllowedPaths, follow};
use super::error::system_failure;
use super::plan::CommandRequest;
use crate::ErrorKind;
use crate::error::Cause;

/// The paths to try for `program`, in order.
pub(super) fn candidates(program: &OsStr, search_path: &OsStr) -> Vec<PathBuf> {
    if program.is_empty() || program.as_encoded_bytes().contains(&b'/') {
        return vec![program.into()];
    }
    std::env::split_paths(search_path).map(|directory| directory.join(program)).collect()
}

/// Explains the `error` of `execve`, with a hint at the missing grant if that is the cause.
#[allow(clippy::disallowed_methods, reason = "it only explains why a program was not found")]
pub(super) fn explain(
    error: io::Error,
    request: &CommandRequest,
    paths: &AllowedPaths<'_>,
) -> Cause {
    use io::ErrorKind::{NotFound, PermissionDenied};
    if !matches!(error.kind(), NotFound | PermissionDenied) {
        return error.into();
    }
    let own = candidates(&request.program, &request.environment.search_path());
    let hosts = candidates(&request.program, &std::env::var_os("PATH").unwrap_or_default());
    // Skip candidates inside the sandbox. A command could plant a symlink to any host path there,
    // and the error message would then reveal whether that host path exists.
    let found = own.iter().chain(&hosts).find(|path| {
        path.is_absolute()
            && !paths.mounts().any(|mount| path.starts_with(&mount.at))
            && rustix::fs::access(*path, rustix::fs::Access::EXEC_OK).is_ok()
    });
    let is_granted = |path: &Path| {
        follow(path).is_ok_and(|(real, _)| paths.list.iter().any(|p| real.starts_with(&p.host)))
    };
    match found {
        Some(path) if !is_granted(path) => Cause::new(
            ErrorKind::PermissionDenied,
            format!(
                "{path:?} is not granted; grant its toolchain, or reading where it is installed"
            ),
        ),
        Some(path) if !own.contains(path) => system_failure(
            NotFound,
            format!("{path:?} is not on the command's PATH; name it in full, or pass PATH on"),
        ),
        _ if error.kind() == NotFound => system_failure(
            NotFound,
            "there is no such program among what is granted, or its interpreter is missing",
        ),
        _ => Cause::Os(error),
    }
}
