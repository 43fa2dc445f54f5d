//! What the tests of this binary share.

use std::fmt::Debug;
use std::path::Path;

use beneath::snapshot::Snapshot;
use beneath::{ErrorKind, Permissions, Sandbox};

#[track_caller]
pub(crate) fn kind<T: Debug>(result: beneath::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[track_caller]
pub(crate) fn chmod(ws: &Sandbox, path: &str, mode: u32) {
    ws.set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[track_caller]
pub(crate) fn mode(ws: &Sandbox, path: &str) -> u32 {
    ws.symlink_metadata(path).unwrap().permissions().mode()
}

/// An empty sandbox in memory and one on disk.
pub(crate) fn backends() -> [Sandbox; 2] {
    [Sandbox::memory(), Sandbox::temp().unwrap()]
}

/// Restores `snapshot`, and asserts that the tree is then the same as it.
#[track_caller]
pub(crate) fn restore_whole(ws: &Sandbox, snapshot: &Snapshot) {
    assert_eq!(ws.restore(snapshot).unwrap().skipped(), [] as [&Path; 0]);
    assert_eq!(snapshot.diff(&ws.snapshot().unwrap()).to_string(), "");
}

/// Every path, sorted, with spaces between.
pub(crate) fn listing(ws: &Sandbox) -> String {
    let entries = ws.walk(".").unwrap().sorted().map(Result::unwrap);
    let paths = entries.map(|entry| entry.path().strip_prefix(".").unwrap().display().to_string());
    paths.collect::<Vec<_>>().join(" ")
}

/// Makes `levels` nested directories, and gives the innermost.
pub(crate) fn dig(ws: &Sandbox, levels: usize) -> Sandbox {
    let stride = ["d"; 100].join("/");
    (0..levels / 100).fold(ws.clone(), |at, _| {
        at.create_dir_all(&stride).unwrap();
        at.subdir(&stride).unwrap()
    })
}

/// Runs `work` on a stack that no recursion by depth would fit in.
pub(crate) fn on_small_stack(work: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(128 << 10).spawn(work).unwrap().join().unwrap();
}
