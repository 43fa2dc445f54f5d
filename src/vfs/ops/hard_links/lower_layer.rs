//! Preserving hard links when a file is changed in a branch's overlayfs.
//!
//! overlayfs copies a file to its upper layer only under the name that is being changed, and the
//! file's other names still refer to the lower file. So before any change, the file is copied up
//! and its other names are replaced with hard links to the upper file.

use super::names::{known_names, with_writable};
use crate::error::Cause;
use crate::vfs::backend::Replace;
use crate::vfs::guard;
use crate::vfs::resolve::{Authorized, Dentry, MountTable, Writing};
use crate::vfs::temp_name::TempName;
use crate::{FileTimes, Metadata};

/// On an overlayfs, calls [`copy_up_names`]. Fails with [`Cause::ResolveAgain`] if the file was
/// copied up, since the entry is then a different inode.
#[inline]
pub(in crate::vfs) fn expect_in_upper_layer(
    mounts: &MountTable,
    dentry: &Dentry<'_>,
) -> Result<(), Cause> {
    let is_copied = dentry.mount().opened_root.is_overlayfs && copy_up_names(mounts, dentry)?;
    if is_copied { Err(Cause::ResolveAgain) } else { Ok(()) }
}

/// If `dentry` is a hard-linked file of the lower layer, copies it up under all of its names that
/// the handle may change. Returns whether the file was copied up. The caller must not hold the lock
/// of any name.
pub(in crate::vfs) fn copy_up_names(
    mounts: &MountTable,
    dentry: &Dentry<'_>,
) -> Result<bool, Cause> {
    let Some(found) = dentry.peek().ok().filter(|found| found.nlink > 1 && !found.is_dir()) else {
        return Ok(false);
    };
    if dentry.name().contains(&b'/') {
        // A `/` in the name means that the resolver took its fast path and did not open the parent
        // directory. `ResolveAgain` makes it walk the path one component at a time.
        return Err(Cause::ResolveAgain);
    }
    let (mount, source) = (dentry.mount(), dentry.authorize(Writing, found.file_type)?);
    let _lock = super::lock_names_of(dentry, &found)?;
    // Set the access time to its current value, which makes overlayfs copy the file up without
    // altering it.
    let same_time = FileTimes::new().set_accessed(found.accessed()?);
    let _ = source.apply(|dir, name| dir.pin_entry(name))?.set_times(same_time);
    if dentry.peek()?.nlink > 1 {
        return Ok(false);
    }
    for other in known_names(mounts, mount, &found)? {
        // Ignore a failure of `relink`, as in an unwritable directory. That name then keeps
        // referring to the lower file, like any name that the handle may not change.
        with_writable(mount, &other, |target, there| {
            (there.id == found.id && guard::allows_write(mount, &other))
                .then(|| relink(&source, target, there))
        });
    }
    Ok(true)
}

/// Replaces `there`, the file at `target`, with a hard link to `source`.
fn relink(source: &Authorized<'_>, target: &Dentry<'_>, there: &Metadata) -> Result<(), Cause> {
    let (target, name) = (target.authorize(Writing, there.file_type)?, TempName::new());
    source.apply_with(&target, |from, to| {
        from.hard_link(source.dentry().name(), to.destination(name.as_bytes())?)?;
        let renamed =
            to.rename(name.as_bytes(), to.destination(target.dentry().name())?, Replace::Yes);
        Ok::<_, Cause>(renamed.inspect_err(|_| drop(to.remove_file(name.as_bytes())))?)
    })
}
