//! Restores a tree to a snapshot, changing only the entries that differ.

mod dirs;
mod files;
mod report;
mod times;

use std::path::PathBuf;

use self::dirs::{Pass, Restorer};
use self::report::RestoreReport;
pub(crate) use self::times::Times;
use super::source::InMemory;
use super::{Selection, Snapshot, Source};
use crate::vfs::{Context, TreeFailure};
use crate::{Access, ErrorKind, FileType, Operation, Result, Sandbox};

/// The result of [`Sandbox::restore`], which lists the entries that could not be restored.
#[derive(Clone, Debug, Default)]
pub struct Restored {
    skipped: Vec<PathBuf>,
}

impl Restored {
    /// Returns the paths, relative to the root, that may still differ from the snapshot. These are
    /// entries that the handle or the user may not change, directories that hold such an entry or a
    /// mount, missing sockets and devices, and entries whose owner, ACL, attributes or setuid bit
    /// could not be set.
    ///
    /// The list is empty after a complete restore. An entry whose directory's path exceeds 4,096
    /// bytes is reported as its deepest ancestor within that limit. A new entry that the handle may
    /// not see is not listed.
    pub fn skipped(&self) -> &[PathBuf] {
        &self.skipped
    }
}

impl Sandbox {
    /// Restores the tree beneath the root to `snapshot`. **Whatever is not in the snapshot is
    /// removed.** An entry that already matches is not touched, and no symlink is followed.
    ///
    /// A restore obeys the handle's rules. Entries that are denied, protected or in a read-only
    /// mount stay as they are: see [`Restored::skipped`]. Entries that the snapshot had to leave
    /// out stay too. Writes count against quotas, and audit sinks get a record of each entry that
    /// is changed or skipped.
    ///
    /// # Errors
    /// Returns [`ErrorKind::ReadOnly`] if the whole handle is read-only. A restore is not atomic:
    /// any other error names the entry at which it stopped, and the restore can be run again.
    ///
    /// # Examples
    /// ```
    /// use beneath::{Policy, Sandbox};
    ///
    /// let owner = Sandbox::temp()?;
    /// let agent = owner.restrict(Policy::new().protect("LICENSE"))?;
    /// let before = agent.snapshot()?;
    /// agent.write("scratch", "")?;
    /// owner.write("LICENSE", "MIT")?;
    ///
    /// assert_eq!(agent.restore(&before)?.skipped(), ["LICENSE"].map(std::path::PathBuf::from));
    /// assert!(!agent.try_exists("scratch")?);
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn restore(&self, snapshot: &Snapshot) -> Result<Restored> {
        self.check_may_restore()?;
        self.vfs().run_on_tree(Operation::Restore, |cx| {
            if snapshot.walked.is_none()
                && self.volumes.load_image(self.vfs(), &snapshot.tree, snapshot.origin)
            {
                return Ok(Restored::default());
            }
            let job = RestoreJob {
                snapshot,
                source: &InMemory,
                selection: &Selection::all(),
                times: Times::Renewed,
                is_saved: false,
                syncs: false,
                writes: Writes::InPlace,
            };
            Ok(Restored { skipped: job.run(cx)? })
        })
    }

    /// Fails, and writes an audit record, if no part of the sandbox is writable through this
    /// handle.
    pub(crate) fn check_may_restore(&self) -> Result<()> {
        let refuse = |cx: &Context<'_>| Ok(cx.root().check(Access::Write, FileType::Dir)?);
        if self.is_read_only() {
            self.vfs().run_on_tree(Operation::Restore, refuse)
        } else {
            Ok(())
        }
    }
}

/// Restores the selected paths of a tree to their state in a snapshot.
pub(super) struct RestoreJob<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) source: &'a dyn Source,
    pub(super) selection: &'a Selection,
    pub(super) times: Times,
    /// Whether every entry that will be replaced has been backed up elsewhere. If not, the restore
    /// never overwrites a file that was left out of the snapshot, even if that file has since been
    /// renamed to a path that the snapshot does contain.
    pub(super) is_saved: bool,
    pub(super) syncs: bool,
    pub(super) writes: Writes,
}

/// How a restore replaces the contents of a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    /// An existing file keeps its inode, so a process that has the file open sees the change.
    InPlace,
    /// The new entry is created under a temporary name, synced and renamed into place. A crash then
    /// leaves no partial file, and the mount's `Guard` can check the contents before the rename.
    ByRename,
}

impl RestoreJob<'_> {
    /// Runs the restore, and returns the paths that were skipped.
    pub(super) fn run(&self, cx: &Context<'_>) -> Result<Vec<PathBuf>, TreeFailure> {
        cx.begin_change();
        let mut report = RestoreReport::new(cx, self.syncs);
        match Restorer::run(cx, self, Pass::Whole, &mut report) {
            // The files that filled the disk may come later in the walk than the entry that needs
            // the space. Remove them in a separate pass, then try again.
            Err(failure) if failure.cause.kind() == ErrorKind::StorageFull => {
                Restorer::run(cx, self, Pass::MakeRoom, &mut report)?;
                report.skipped.clear();
                Restorer::run(cx, self, Pass::Whole, &mut report)?;
            }
            result => result?,
        }
        report.sync()?;
        Ok(report.skipped)
    }
}
