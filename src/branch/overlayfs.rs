//! A branch on Linux's overlayfs.
//!
//! The lower layer is the base itself, which the user may go on changing. The version that a path
//! started from is read from the base only after the branch has changed that path. So that version
//! is trusted only if the path's ctime in the base is earlier than the mount.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::git_state;
use super::history::{History, Touched};
use super::location::BranchDir;
use super::replacements::{ReplacementLog, Replacements};
use crate::audit::Sinks;
use crate::error::Cause;
use crate::exec::{OverlayDirs, Overlays};
use crate::snapshot::Cover;
use crate::vfs::path;
use crate::{ErrorKind, FileTimes, Sandbox};

const UPPER: &str = "upper";
const WORK: &str = "work";

/// Mounts the overlay, or shares the mount of a handle that is open. The branch must be locked.
pub(super) fn open(
    base: &Sandbox,
    dir: &BranchDir,
    history: &mut History,
) -> Result<Sandbox, Cause> {
    let users = dir.users()?;
    let overlays = if users.is_empty() {
        mount(base, dir, history)?
    } else {
        // Mounting one upper layer twice has undefined results, so join the existing mount.
        let joined = users
            .iter()
            .filter_map(|holder| holder.parse().ok())
            .find_map(|holder| Overlays::join(holder).ok());
        let why =
            "a process whose mount of the branch cannot be shared has it open; try again later";
        joined.ok_or(Cause::new(ErrorKind::ResourceBusy, why))?
    };
    let (root, user) = (overlays.open(base.root())?, dir.add_user(&overlays.holder().to_string())?);
    let attachments = vec![Box::new(overlays) as _, Box::new(user) as _];
    let log = Sandbox::new(dir.path()).and_then(|own| ReplacementLog::open(base, &own));
    let log = Sinks::typed(&Arc::new(log.map_err(io::Error::from)?));
    let vfs = base.vfs().with_root(root.into(), base.root().to_owned(), attachments);
    let overlay = base.with_vfs(vfs);
    if users.is_empty() {
        git_state::copy_up_at_root(&overlay);
        survey(base, dir, history)?;
    }
    Ok(overlay.with_vfs(overlay.vfs().with_sinks(&log)))
}

fn mount(base: &Sandbox, dir: &BranchDir, history: &mut History) -> Result<Overlays, Cause> {
    let prepare = || {
        let (own, root) = (Sandbox::new(dir.path())?, base.metadata(".")?);
        if !own.try_exists(UPPER)? {
            own.create_dir(WORK)?;
            own.create_dir(UPPER)?;
            // The overlay's root takes its attributes from the upper layer.
            own.set_permissions(UPPER, root.permissions)?;
            let _ = own.chown(UPPER, Some(root.uid), Some(root.gid));
        }
        Ok::<_, crate::Error>((root.id, next_tick(&own)?))
    };
    let (id, now) = prepare().map_err(io::Error::from)?;
    // If the last user of the branch was killed, it did not note the base's versions of the paths
    // that it changed. Note them before the log and the mount time are reset.
    survey(base, dir, history)?;
    let own = Sandbox::new(dir.path()).map_err(io::Error::from)?.no_symlinks();
    let upper = ReplacementLog::clear(&own).and_then(|()| own.subdir(UPPER));
    git_state::refresh(&base.no_symlinks(), &upper.map_err(io::Error::from)?, history)?;
    let (upper, work) = (dir.path().join(UPPER), dir.path().join(WORK));
    let overlays = Overlays::mount(OverlayDirs {
        lower: base.root().to_owned(),
        identity: (id.dev, id.ino),
        upper,
        work,
    })?;
    history.mounted = now;
    history.save(dir).map(|()| overlays)
}

/// Returns a time that is later than that of every change so far, and no later than that of any
/// change to come. The kernel dates files by a clock that may tick only every few milliseconds.
fn next_tick(dir: &Sandbox) -> crate::Result<(i64, u32)> {
    let touch = || -> crate::Result<_> {
        dir.set_times(".", FileTimes::new().set_accessed(std::time::UNIX_EPOCH))?;
        Ok(change_time(&dir.metadata(".")?))
    };
    let first = touch()?;
    for _ in 0..2000 {
        match touch()? {
            now if now > first => return Ok(now),
            _ => std::thread::sleep(std::time::Duration::from_millis(1)),
        }
    }
    Ok(first)
}

fn change_time(found: &crate::Metadata) -> (i64, u32) {
    let time = found.changed.unwrap_or(found.modified);
    (time.seconds, time.nanos)
}

/// Lists the paths that the upper layer covers. For each path that is new to `history`, notes the
/// base's version that the branch started from.
pub(super) fn survey(
    base: &Sandbox,
    dir: &BranchDir,
    history: &mut History,
) -> Result<Touched, Cause> {
    let (base, mounted) = (base.no_symlinks(), history.mounted);
    let own = Sandbox::new(dir.path()).map_err(io::Error::from)?.no_symlinks();
    let upper = own.subdir(UPPER).map_err(io::Error::from)?;
    let touched = list(&upper, &base).map_err(io::Error::from)?;
    let replacements = Replacements::read(&own);
    let new_trees = touched.iter().filter(|it| it.1 == Cover::Tree && !history.has_noted(it));
    let replaced = new_trees.flat_map(|(top, _)| replacements.beneath(&upper, &path::to_os(top)));
    let deleted = Vec::from_iter(replaced.filter(|at| base.symlink_metadata(at).is_err()));
    history.note_deleted(&deleted);
    let has = |path: &Path, test: &dyn Fn(&crate::Metadata) -> bool| {
        base.symlink_metadata(path).is_ok_and(|it| test(&it))
    };
    let is_old = |found: &crate::Metadata| change_time(found) < mounted;
    // Renaming a directory changes its ctime, but not its mtime or the ctime of any entry in it. So
    // a recent ctime that differs from the mtime means that the directory may have been moved here.
    let has_stayed = |dir: &crate::Metadata| is_old(dir) || dir.changed == Some(dir.modified);
    let is_original = |path: &Path| {
        has(path, &is_old) && path.ancestors().skip(1).all(|dir| dir == "" || has(dir, &has_stayed))
    };
    if history.note_origins(&base, &touched, is_original)? | history.split_merged_trees(&touched) {
        history.save(dir)?;
    }
    Ok(touched)
}

fn list(upper: &Sandbox, base: &Sandbox) -> crate::Result<Touched> {
    let (mut touched, mut pending) = (Touched::new(), vec![PathBuf::new()]);
    while let Some(dir) = pending.pop() {
        for entry in upper.read_dir(Path::new(".").join(&dir))? {
            let path = dir.join(entry?.file_name());
            // overlayfs merges an upper directory with the base's unless it is marked opaque. Treat
            // a directory that cannot be examined as opaque.
            let is_merged = base.symlink_metadata(&path).is_ok_and(|found| found.is_dir())
                && upper.read_dir(&path).is_ok()
                && upper
                    .get_xattr(&path, "user.overlay.opaque")
                    .is_ok_and(|value| value.as_deref() != Some(b"y"));
            touched.push((
                path::to_bytes(&path).into_owned(),
                if is_merged { Cover::Entry } else { Cover::Tree },
            ));
            pending.extend(is_merged.then_some(path));
        }
    }
    Ok(touched)
}
