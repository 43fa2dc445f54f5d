//! Renames, copies and hard links from one handle to another.
//!
//! The source and the destination are each checked by their own handle. If the operation would
//! bypass a restriction that only one of the handles has, it fails with `EXDEV`, as a rename
//! between two XFS project quotas does. The caller can then copy instead.

use std::path::Path;
use std::sync::Arc;

use super::entries::link;
use super::rename::{Move, check_may_leave, check_replace, rename, rename_locked};
use super::usage::Tracked;
use crate::error::{Cause, OsError};
use crate::vfs::backend::Replace;
use crate::vfs::context::both;
use crate::vfs::policy::{Extent, Meter, Quotas};
use crate::vfs::resolve::{Dentry, Ending, MountTable, OwnedDentry};
use crate::vfs::{At, Context, Vfs};
use crate::{Access, ErrorKind, FileType, Metadata};

impl Context<'_> {
    pub(crate) fn copy_to(&self, from: At<'_>, other: &Arc<Vfs>, to: &Path) -> Result<u64, Cause> {
        self.begin_change();
        let source = self.open_source(from);
        self.on(other, |cx| cx.copy_from(source, cx.at(to)))
    }

    pub(crate) fn link_to(&self, from: At<'_>, other: &Arc<Vfs>, to: &Path) -> Result<(), Cause> {
        self.begin_change();
        self.retry(|| {
            let ((found, from), to) = both(self.link_source(from), self.entry_in(other, to))?;
            let (from, to) = (from.as_dentry(), to.as_dentry());
            link(self.mounts(), &from, &found, &to, || {
                let QuotaDifference { gained, lost } = QuotaDifference::between(&from, &to);
                if gained.limits_bytes() || lost.limits_bytes() {
                    return Err(crosses("a file cannot have names under different byte quotas"));
                }
                check_links(&from, &found, &to)
            })
        })
    }

    pub(crate) fn rename_to(&self, from: At<'_>, other: &Arc<Vfs>, to: &Path) -> Result<(), Cause> {
        self.begin_change();
        self.retry(|| {
            let (from, to) = both(self.entry(from), self.entry_in(other, to))?;
            let (from, to) = (from.as_dentry(), to.as_dentry());
            if from.shares_mount_with(&to) && !to.holds_mount(&other.mounts) {
                return rename(self.mounts(), &from, &to, Replace::Yes);
            }
            rename_across((self.mounts(), &from), (&other.mounts, &to))
        })
    }

    fn entry_in(&self, other: &Arc<Vfs>, path: &Path) -> Result<OwnedDentry, Cause> {
        self.on(other, |cx| cx.entry(cx.at(path)))
    }
}

fn rename_across(
    (from_mounts, from): (&MountTable, &Dentry<'_>),
    (to_mounts, to): (&MountTable, &Dentry<'_>),
) -> Result<(), Cause> {
    let (found, quotas) = (from.stat(Access::Remove)?, QuotaDifference::between(from, to));
    let is_dir = found.is_dir();
    let checked = Move::new(from, Some(found), to, || {
        check_dir_may_cross(from, to, &quotas)?;
        let guard = from.lock_for_move(from)?;
        check_may_leave(from_mounts, from, |_, _| Ok(())).map(|()| Some(guard))
    })?;
    let allowed = check_replace(to, Replace::Yes)?;
    if !from.is_entry()
        || !to.is_entry()
        || from.holds_mount(from_mounts)
        || to.holds_mount(to_mounts)
    {
        return Err(OsError::Busy.into());
    } else if !is_dir && [from.ending, to.ending].contains(&Ending::Slash) {
        return Err(OsError::NotDir.into());
    }
    checked.apply(|from_dir, to_dir| {
        let found = from.peek()?;
        check_links(from, &found, to)?;
        if to.peek().is_ok_and(|there| there.id == found.id) {
            // `rename` does nothing if both names refer to the same file, so no quota changes.
            return Ok(());
        }
        quotas.transfer(&found, || {
            rename_locked((from, from_dir), (to, to_dir), Replace::Yes, allowed)
        })
    })
}

/// Checks that a directory may move from one handle to another.
///
/// The destination must add no restriction. A handle that is already open on the directory keeps
/// its old restrictions after the move, and so would bypass the added one. The move must also not
/// lift `no_hard_link_writes` or `no_xdev`, which would expose hard-linked files or mounts inside
/// the directory.
fn check_dir_may_cross(
    from: &Dentry<'_>,
    to: &Dentry<'_>,
    quotas: &QuotaDifference,
) -> Result<(), Cause> {
    let (old, new) = (from.restrictions(), to.restrictions());
    let is_no_xdev =
        |end: &Dentry<'_>| Arc::ptr_eq(&end.mount().dir, &end.mount().dir.clone().no_xdev());
    if new.has_closures()
        || new.no_escaping_symlinks
        || to.state_as(FileType::Dir).can_match_beneath()
    {
        Err(crosses("a directory cannot be moved under another handle's rules"))
    } else if !quotas.gained.is_empty() || quotas.lost.limits_usage() {
        Err(crosses("a directory cannot be moved from one quota to another"))
    } else if old.no_hard_link_writes != new.no_hard_link_writes
        || is_no_xdev(from) != is_no_xdev(to)
    {
        Err(crosses(
            "a directory cannot enter or leave a handle that guards its hard links or mounts",
        ))
    } else {
        Ok(())
    }
}

/// Refuses to move or link a file that `no_hard_link_writes` protects at `from` into a handle that
/// does not have that restriction.
fn check_links(from: &Dentry<'_>, found: &Metadata, to: &Dentry<'_>) -> Result<(), Cause> {
    if to.restrictions().no_hard_link_writes {
        Ok(())
    } else {
        from.restrictions().check_links(found)
    }
}

/// The quotas that apply only to the destination (`gained`) or only to the source (`lost`).
struct QuotaDifference {
    gained: Quotas,
    lost: Quotas,
}

impl QuotaDifference {
    fn between(from: &Dentry<'_>, to: &Dentry<'_>) -> Self {
        let (old, new) = (from.restrictions().quotas(), to.restrictions().quotas());
        Self { gained: new.without(old), lost: old.without(new) }
    }

    /// Calls `rename`. If it succeeds, charges the entry to the gained quotas and refunds it to the
    /// lost ones.
    fn transfer(
        &self,
        found: &Metadata,
        rename: impl FnOnce() -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        if !found.is_dir()
            && found.nlink > 1
            && (self.gained.limits_bytes() || self.lost.limits_bytes())
        {
            return Err(crosses("a file cannot have names under different byte quotas"));
        }
        // Refuse to move an open file out of a `max_usage` quota. Writes through the open
        // descriptor would still be charged to that quota after the move.
        let tracked = self.lost.limits_usage().then(|| Tracked::get(found.id));
        let _state = tracked.as_ref().map(|tracked| tracked.lock());
        if tracked.as_ref().is_some_and(|tracked| Arc::strong_count(tracked) > 1) {
            let why = "a file must be closed before it leaves a usage quota";
            return Err(Cause::new(ErrorKind::ResourceBusy, why));
        }
        let len = if found.is_file() { found.len } else { 0 };
        let mut bytes = self.gained.reserve_file(Extent::dense(len))?;
        let mut room = self.gained.reserve(Meter::Usage, len)?;
        let _change = self.lost.begin(Meter::Usage);
        self.gained.create(rename)?;
        bytes.spend(len);
        room.spend(len);
        self.gained.record_inode(found.id, len);
        self.lost.refund_name(found, 0);
        Ok(())
    }
}

fn crosses(why: &'static str) -> Cause {
    Cause::new(ErrorKind::CrossesDevices, why)
}
