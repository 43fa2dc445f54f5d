//! Listing a directory, and the directories beneath it.

use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};

use crate::error::{Cause, OsError};
use crate::vfs::resolve::{
    Components, Dentry, Descent, Last, ListingOrder, MountTable, Visit, WeakDir,
};
use crate::vfs::{At, Context, ListedEntry};
use crate::{Access, FileType};

/// A cursor over a directory tree. It enters a subdirectory only when asked, and follows no
/// symlink.
#[derive(Debug)]
pub(crate) struct Listing {
    mounts: MountTable,
    descent: Descent,
}

// A panic in an audit sink or a rule's closure leaves no state half updated. The same impls on
// `Vfs` explain why.
impl RefUnwindSafe for Listing {}
impl UnwindSafe for Listing {}

pub(crate) enum Listed {
    Entry(ListedEntry),
    /// The name of an entry that the handle may not inspect. A snapshot needs the name, so that a
    /// restore does not remove the entry. The user of the handle must never see it.
    Hidden(Vec<u8>),
    /// The listing has finished the subdirectory with this name, and is back in its parent.
    Left(Vec<u8>),
}

impl Context<'_> {
    /// Calls `act` on an entry that was listed, and notes its location for the audit record. The
    /// location is not noted if `act` fails with [`Cause::ResolveAgain`].
    #[inline]
    pub(crate) fn on_entry<T>(
        &self,
        dentry: &Dentry<'_>,
        act: impl FnOnce(At<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let result = act(dentry.into());
        if !matches!(result, Err(Cause::ResolveAgain)) {
            self.note(dentry);
        }
        result
    }

    pub(crate) fn read_dir(&self, at: At<'_>) -> Result<Listing, Cause> {
        let descent = self.resolve(at, Last::Follow, Components::Many, |dentry| {
            // Rules depend on the entry's type, so check a non-directory as its real type before
            // returning `ENOTDIR`.
            if dentry.restrictions().has_rules() && !dentry.stat_target(Access::Read)?.is_dir() {
                return Err(OsError::NotDir.into());
            }
            dentry.check(Access::Read, FileType::Dir)?;
            Descent::new(self.mounts(), dentry)
        })?;
        Ok(Listing { mounts: self.mounts().clone(), descent })
    }
}

impl Listing {
    /// Returns the next step of the listing, or `None` once the starting directory has no more
    /// entries.
    #[inline]
    pub(crate) fn next(&mut self) -> Option<io::Result<Listed>> {
        Some(self.descent.next()?.map(|visit| match visit {
            Visit::Entry(entry) if self.is_visible(&entry) => Listed::Entry(entry),
            Visit::Entry(entry) => Listed::Hidden(entry.name),
            Visit::Left(name) => Listed::Left(name),
        }))
    }

    /// Returns the remaining visible entries of the current directory, and stays in that directory.
    pub(crate) fn take_rest(&mut self) -> io::Result<Vec<ListedEntry>> {
        let rest = std::iter::from_fn(|| self.descent.next_here());
        let mut rest = rest.collect::<io::Result<Vec<_>>>()?;
        rest.retain(|entry| self.is_visible(entry));
        Ok(rest)
    }

    #[inline]
    fn is_visible(&self, entry: &ListedEntry) -> bool {
        let path = self.descent.real_path(&self.mounts, &entry.name);
        path.check(Access::Inspect, entry.file_type).is_ok()
    }

    /// Makes the subdirectory `name` the current directory.
    pub(crate) fn enter(&mut self, name: &[u8]) -> Result<(), Cause> {
        self.descent.real_path(&self.mounts, name).check(Access::Read, FileType::Dir)?;
        self.descent.enter(&self.mounts, name)
    }

    /// Returns the entry `name` in the current directory, for other operations to act on.
    pub(crate) fn dentry<'a>(&'a mut self, name: &'a [u8]) -> Result<Dentry<'a>, Cause> {
        self.descent.dentry(&self.mounts, name)
    }

    pub(crate) fn current_dir(&mut self) -> Result<WeakDir, Cause> {
        Ok(self.descent.dir()?.downgrade())
    }

    /// Sets the order for the rest of the current directory, and for every directory entered later.
    pub(crate) fn set_order(&mut self, order: ListingOrder) {
        self.descent.set_order(order);
    }

    /// Skips the remaining entries of the current directory.
    pub(crate) fn skip_rest(&mut self) {
        self.descent.skip_rest();
    }

    /// Returns how many levels the current directory is below the starting directory.
    pub(crate) fn depth(&self) -> usize {
        self.descent.depth()
    }

    /// Returns the path from the starting directory to the current directory.
    pub(crate) fn path(&self) -> &[u8] {
        self.descent.path()
    }
}
