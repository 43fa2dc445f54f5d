//! Keeping git's `HEAD`, refs and index consistent in an overlay.
//!
//! overlayfs shows the base's current version of each file that the branch has not changed. If the
//! branch kept its own index and saw the user's later commit, its next commit would revert the user's.
//! So these files are copied up together. While the branch has changed nothing in the root's
//! repository, they are copied anew at each mount, and so show the user's later commits.

use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode};

use super::history::{History, Touched};
use crate::error::Cause;
use crate::vfs::path;
use crate::{FileTimes, Sandbox, ambient};

const GIT_DIR: &str = ".git";

/// Copies up the state of the root's repository, when `overlay` has just been mounted.
pub(super) fn copy_up_at_root(overlay: &Sandbox) {
    copy_up(overlay, GIT_DIR.as_ref());
}

/// Copies up the state of each other repository whose index is among the `touched` paths, such as a
/// submodule. Finding those before they are used would take a walk of the tree.
/// Returns whether there was such a repository.
pub(super) fn copy_up_touched(overlay: &Sandbox, touched: &Touched) -> bool {
    let files = touched.iter().map(|(at, _)| path::to_os(at));
    let indexes = files.filter(|at| at.ends_with("index") && at.iter().any(|name| name == GIT_DIR));
    let git_dirs = indexes.filter_map(|index| Some(index.parent()?.to_owned()));
    let git_dirs = Vec::from_iter(git_dirs.filter(|dir| dir != GIT_DIR));
    git_dirs.iter().for_each(|dir| copy_up(overlay, dir));
    !git_dirs.is_empty()
}

/// Copies the state in `git_dir` to the upper layer. A file that cannot be copied up is one that git
/// cannot change either, so failures are ignored.
fn copy_up(overlay: &Sandbox, git_dir: &Path) {
    let overlay = overlay.with_vfs(overlay.vfs().without_sinks()).no_symlinks();
    let refs =
        ["refs/heads", "reftable"].into_iter().flat_map(|dir| overlay.walk(git_dir.join(dir)));
    let refs = Vec::from_iter(refs.flatten().flatten().map(|entry| entry.path().to_owned()));
    for file in ["HEAD", "index", "packed-refs"].map(|name| git_dir.join(name)).iter().chain(&refs)
    {
        // Any change makes overlayfs copy the file up, and git ignores the access time.
        let _ =
            overlay.set_times(file, FileTimes::new().set_accessed(std::time::SystemTime::now()));
    }
}

/// Prepares the `upper` layer for a new mount over `base`. Neither handle may follow symlinks.
pub(super) fn refresh(base: &Sandbox, upper: &Sandbox, history: &mut History) -> Result<(), Cause> {
    if !upper.symlink_metadata(GIT_DIR).is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    let has_repository = base.symlink_metadata(GIT_DIR).is_ok_and(|found| found.is_dir());
    if has_repository && history.is_as_it_started(upper, GIT_DIR.as_bytes())? {
        upper.remove_dir_all(GIT_DIR).map_err(std::io::Error::from)?;
        history.forget(GIT_DIR.as_bytes());
    } else if let Some(file) = packed_head(upper)
        && upper.symlink_metadata(&file).is_err()
        && base.symlink_metadata(&file).is_ok()
    {
        // The user's commit has made a loose ref, which would take the place of the packed one.
        history.note_absent(&path::to_bytes(&file));
        let (dir, name) = (file.parent().unwrap_or(&file), file.file_name().unwrap_or_default());
        upper.create_dir_all(dir).map_err(std::io::Error::from)?;
        let dir = ambient::open_root(upper.root())?.0.open_dir(dir)?;
        // A character device with the number 0 is a whiteout, which hides the base's file.
        rustix::fs::mknodat(&dir, name, FileType::CharacterDevice, Mode::empty(), 0)?;
    }
    Ok(())
}

/// Returns the path that the current git branch's loose ref would have, if `packed-refs` lists it.
fn packed_head(upper: &Sandbox) -> Option<PathBuf> {
    let read = |name| upper.read_to_string(Path::new(GIT_DIR).join(name)).ok();
    let (head, packed) = (read("HEAD")?, read("packed-refs")?);
    let name = head.strip_prefix("ref: ")?.trim_end();
    let is_packed = packed.lines().any(|line| line.split_once(' ').is_some_and(|it| it.1 == name));
    // A command may have written `HEAD`, so accept only a plain path beneath `refs/heads`.
    let is_plain = name.starts_with("refs/heads/") && path::plain(name.as_bytes()).is_some();
    (is_packed && is_plain).then(|| Path::new(GIT_DIR).join(name))
}
