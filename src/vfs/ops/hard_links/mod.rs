//! Keeps a change to a file from being visible through hard links that the handle may not change.
//!
//! A file is *shared* if it has a name outside its mount, or a name that a rule protects. Before a
//! shared file is changed, the name in use is replaced with a private copy, as in overlayfs's
//! copy-up. A file whose names are all writable is changed in place, as POSIX specifies.

mod copy_up;
mod lower_layer;
mod names;

use std::path::Path;
use std::sync::Arc;

pub(super) use self::copy_up::{OldContents, copy_up};
pub(super) use self::lower_layer::{copy_up_names, expect_in_upper_layer};
use self::names::is_shared;
use crate::error::Cause;
use crate::vfs::backend::{LockKind, Node};
use crate::vfs::host_lock::LockFile;
use crate::vfs::resolve::{Components, Dentry, Dir, Last, Mount, MountTable};
use crate::{ErrorKind, Metadata};

/// Keeps other threads and processes from replacing a name of the file `found` until the result is
/// dropped. If two of them each made a private copy, the second copy would replace the first, and
/// the writes to the first would be lost.
fn lock_names_of(dentry: &Dentry<'_>, found: &Metadata) -> Result<Option<LockFile>, Cause> {
    // Take no lock in a race test. The test's scheduler may pause the thread that holds the lock,
    // and cannot detect that another thread is blocked on it in `fcntl`.
    #[cfg(feature = "testing")]
    if crate::vfs::wait_hook().is_some() {
        return Ok(None);
    }
    let lock = dentry.mount().dir.host().map(|_| LockFile::open(found.id));
    lock.iter().try_for_each(|lock| lock.lock(LockKind::Exclusive))?;
    let is_still_there = dentry.peek().is_ok_and(|now| now.id == found.id);
    if is_still_there { Ok(lock) } else { Err(Cause::ResolveAgain) }
}

/// Returns whether `found`, the file that the caller has opened at `dentry`, needs a private copy
/// before it is changed. Fails if the file has several hard links and `no_hard_link_writes` is set.
pub(super) fn needs_copy(
    mounts: &MountTable,
    dentry: &Dentry<'_>,
    found: &Metadata,
) -> Result<bool, Cause> {
    dentry.check_links(found)?;
    if found.nlink <= 1 || found.is_dir() {
        return Ok(false);
    }
    expect_in_upper_layer(mounts, dentry)?;
    if !dentry.mount().copies_shared_files() {
        return Ok(false);
    }
    if dentry.name().contains(&b'/') {
        // A `/` in the name means that the resolver took its fast path and did not open the parent
        // directory, which is needed to create the copy. `ResolveAgain` makes the resolver walk the
        // path one component at a time.
        return Err(Cause::ResolveAgain);
    }
    is_shared(mounts, dentry.mount(), found, Some(dentry))
}

/// Replaces `dentry` with a private copy of `found` if the file is shared. Returns whether it did,
/// in which case the caller must open the name again.
pub(super) fn unshare(
    mounts: &MountTable,
    dentry: &Dentry<'_>,
    found: &Metadata,
    contents: OldContents,
) -> Result<bool, Cause> {
    let is_needed = needs_copy(mounts, dentry, found)?;
    if is_needed {
        copy_up(dentry, found, contents)?;
    }
    Ok(is_needed)
}

/// Pins the inode at `dentry` for a change of metadata, first replacing it with a private copy if
/// it is shared. Fails with [`Cause::ResolveAgain`] if `is_expected` rejects the entry's metadata.
pub(super) fn pin_unshared(
    mounts: &MountTable,
    dentry: &Dentry<'_>,
    is_expected: impl Fn(&Metadata) -> bool,
) -> Result<(Box<dyn Node>, Metadata), Cause> {
    let (node, found) = dentry.pin_for_change()?;
    if !is_expected(&found) {
        return Err(Cause::ResolveAgain);
    }
    if !unshare(mounts, dentry, &found, OldContents::KeepWithOwner)? {
        return Ok((node, found));
    }
    let (node, copy) = dentry.pin_for_change()?;
    if needs_copy(mounts, dentry, &copy)? { Err(Cause::ResolveAgain) } else { Ok((node, copy)) }
}

/// Returns the inode on which to change the metadata of `found`, a file that was opened read-only
/// at `path`. That inode may be a private copy. `None` means that the open file itself may be
/// changed.
pub(super) fn pin_behind_reader(
    mounts: &MountTable,
    path: &Path,
    found: &Metadata,
) -> Result<Option<Box<dyn Node>>, Cause> {
    if found.nlink == 0 || found.is_dir() {
        return Ok(None);
    }
    let root = Dir::root_of(mounts.root());
    let pinned = mounts.resolve(root, path, Last::Follow, Components::One, |dentry| {
        let is_it = |there: &Metadata| dentry.mount().links.stands_for(there, found.id);
        match dentry.peek() {
            // The file had only one link, and `path` still names it. So it has no other name, and
            // needs no private copy.
            Ok(there) if there.id == found.id && found.nlink == 1 => Ok(Some(Ok(None))),
            Ok(there) if is_it(&there) => {
                Ok(Some(pin_unshared(mounts, dentry, is_it).map(|(node, _)| Some(node))))
            }
            Ok(there) if there.is_symlink() => Err(Cause::ResolveAgain),
            _ => Ok(None),
        }
    });
    match pinned {
        Ok(Some(pinned)) => pinned,
        _ => expect_unshared(mounts, mounts.iter(), found).map(|()| None),
    }
}

/// Fails unless all the remaining names of `found` are writable in one of the mounts `candidates`.
/// This is for an open file that has lost the name it was opened by, and so cannot be replaced with
/// a copy.
pub(super) fn expect_unshared<'a>(
    mounts: &MountTable,
    candidates: impl IntoIterator<Item = &'a Arc<Mount>>,
    found: &Metadata,
) -> Result<(), Cause> {
    for mount in candidates.into_iter().filter(|mount| !mount.restrictions.read_only) {
        if !is_shared(mounts, mount, found, None)? {
            return Ok(());
        }
    }
    let why = "it has lost its name here, and has another that the sandbox may not change";
    Err(Cause::new(ErrorKind::HardLinkRefused, why))
}

#[cfg(feature = "exec")]
impl crate::vfs::Vfs {
    /// Replaces every writable name of every shared file with a private copy. This is for a command
    /// that runs without the broker, whose writes cannot be intercepted to make the copy on demand.
    pub(crate) fn unshare_all(&self) -> Result<(), Cause> {
        let needs_it = |mount: &&Arc<Mount>| mount.needs().copies_shared_files;
        for mount in self.mounts.iter().filter(needs_it) {
            for path in names::index_tree(&self.mounts, mount, None)? {
                let unshared = names::with_writable(mount, &path, |dentry, found| {
                    unshare(&self.mounts, dentry, found, OldContents::Keep)
                });
                match unshared {
                    // `None` and `ResolveAgain` mean that the file has been removed or replaced
                    // since `index_tree` listed it, for example by a concurrent `unshare_all`.
                    None | Some(Ok(_) | Err(Cause::ResolveAgain)) => {}
                    Some(Err(cause)) => {
                        let path = crate::vfs::path::to_os(&path);
                        let why = format!(
                            "without the broker, {path:?} needs a private copy before the command \
                             starts: {cause}; remove it, or allow writing through hard links"
                        );
                        return Err(Cause::new(ErrorKind::HardLinkRefused, why));
                    }
                }
            }
        }
        Ok(())
    }
}
