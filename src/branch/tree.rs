//! Creating and opening a branch's tree, as an overlay or as a copy.

use std::io;

use super::history::{History, Storage, Touched};
use super::location::{BranchDir, sync_dir};
use crate::error::Cause;
use crate::snapshot::Cover;
use crate::{Sandbox, ambient};

const TREE: &str = "tree";

/// Opens the branch in `dir`. If there is none, creates it with the `wanted` storage or the best that works.
pub(super) fn open(
    base: &Sandbox,
    dir: &BranchDir,
    wanted: Option<Storage>,
) -> Result<(Sandbox, Storage), Cause> {
    let _turn = dir.lock()?;
    if let Some(mut history) = History::load(dir)? {
        let sandbox = match history.storage {
            Storage::Overlay => open_overlay(base, dir, &mut history)?,
            Storage::Copy => open_copy(base, dir)?,
        };
        return Ok((sandbox, history.storage));
    }
    let create_overlay =
        || dir.create().and_then(|()| open_overlay(base, dir, &mut History::new(Storage::Overlay)));
    let created = match (wanted != Some(Storage::Copy)).then(create_overlay) {
        Some(Ok(sandbox)) => (sandbox, Storage::Overlay),
        Some(Err(cause)) if wanted.is_some() => return Err(cause),
        _ => (create_copy(base, dir)?, Storage::Copy),
    };
    dir.path().ancestors().skip(1).take(3).try_for_each(sync_dir)?;
    Ok(created)
}

/// Returns the paths that the branch may have changed, and notes in `history` the base's version
/// that each path started from.
pub(super) fn survey(
    base: &Sandbox,
    dir: &BranchDir,
    history: &mut History,
) -> Result<Touched, Cause> {
    match history.storage {
        Storage::Copy => Ok(everything()),
        #[cfg(target_os = "linux")]
        Storage::Overlay => super::overlayfs::survey(base, dir, history),
        #[cfg(not(target_os = "linux"))]
        Storage::Overlay => open_overlay(base, dir, history).map(|_| Vec::new()),
    }
}

fn everything() -> Touched {
    vec![(Vec::new(), Cover::Tree)]
}

#[cfg(target_os = "linux")]
use super::overlayfs::open as open_overlay;

#[cfg(not(target_os = "linux"))]
fn open_overlay(_: &Sandbox, _: &BranchDir, _: &mut History) -> Result<Sandbox, Cause> {
    Err(Cause::new(crate::ErrorKind::Unsupported, "overlayfs is a part of Linux"))
}

fn create_copy(base: &Sandbox, dir: &BranchDir) -> Result<Sandbox, Cause> {
    dir.create()?;
    let own = Sandbox::new(dir.path()).map_err(io::Error::from)?;
    base.copy_dir_all(".", &own, TREE).map_err(io::Error::from)?;
    // The copy is what the branch starts from, even if the base changed while it was being copied.
    let (copy, mut history) =
        (own.subdir(TREE).map_err(io::Error::from)?, History::new(Storage::Copy));
    history.note_origins(&copy, &everything(), |_| true)?;
    // Without a sync, a power cut could leave empty files, which would look like the branch's changes.
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(dir.add_user("copy")?)?;
    history.save(dir)?;
    open_copy(base, dir)
}

fn open_copy(base: &Sandbox, dir: &BranchDir) -> Result<Sandbox, Cause> {
    let (root, path) = ambient::open_root(&dir.path().join(TREE))?;
    Ok(base.with_vfs(base.vfs().with_root(root, path, vec![Box::new(dir.add_user("copy")?)])))
}
