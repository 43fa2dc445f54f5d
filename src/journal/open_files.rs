//! Finding the files that processes have open for writing, through `/proc`.

#![allow(clippy::disallowed_methods, reason = "only the paths and metadata of open files are read")]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::vfs::path;

/// Returns a path relative to `root` for each descriptor that is open for writing on a file beneath
/// `root`, if that file was modified after `since`. Processes whose `/proc/PID/fd` cannot be read
/// are skipped.
pub(super) fn written_beneath(root: &Path, since: SystemTime) -> Vec<Vec<u8>> {
    // File timestamps come from a coarse kernel clock, which can be one tick behind `since`.
    let since = since - Duration::from_millis(20);
    let list = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
    let processes = list("/proc".as_ref()).filter(is_process);
    let links = processes.flat_map(|process| list(&process.path().join("fd")));
    let written = |link: fs::DirEntry| {
        let target = fs::read_link(link.path()).ok()?;
        let within = path::to_bytes(target.strip_prefix(root).ok()?);
        // The mode of the link shows whether the descriptor is open for writing.
        link.metadata().ok().filter(|link| link.mode() & 0o200 != 0)?;
        let file = fs::metadata(link.path()).ok().filter(|file| file.is_file())?;
        // In another mount namespace, as in a branch, the same path can name another filesystem.
        let is_here = fs::metadata(target.parent()?).ok()?.dev() == file.dev();
        let name = within.strip_suffix(b" (deleted)").unwrap_or(&within);
        (is_here && file.modified().ok()? >= since).then(|| name.to_vec())
    };
    links.filter_map(written).collect()
}
