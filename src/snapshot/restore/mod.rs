//! Making a tree what a snapshot says, by changing only what differs.

mod dirs;
mod files;
mod report;
mod source;

use std::path::PathBuf;

use self::dirs::{Pass, Restorer};
use self::source::InMemory;
pub(crate) use self::source::{Recorded, Source};
use super::Snapshot;
use crate::vfs::{Context, Failure};
use crate::{Access, ErrorKind, FileType, Operation, Result, Sandbox};

/// What [`Sandbox::restore`] has to report.
#[derive(Clone, Debug, Default)]
pub struct Restored {
    skipped: Vec<PathBuf>,
}

impl Restored {
    /// The entries, from the root, that may still differ from the snapshot: those that the handle
    /// may not change, directories that hold such an entry or a mount, and FIFOs, sockets and
    /// devices that are gone. It is empty after a complete restore. A directory 4,096 bytes down
    /// stands for all that is beneath it. A new entry that the handle may not see is not listed.
    pub fn skipped(&self) -> &[PathBuf] {
        &self.skipped
    }
}

impl Sandbox {
    /// Makes the tree beneath the root what `snapshot` holds. **Whatever is not in the snapshot is
    /// removed.** An entry that is as it should be is not touched, and no link is followed.
    ///
    /// It has the handle's authority and no more. What is denied, protected or in a read-only mount
    /// stays as it is: see [`Restored::skipped`]. So does what the snapshot had to leave out.
    /// Quotas count what is written, and sinks hear of each entry that is changed or skipped.
    ///
    /// # Errors
    /// [`ErrorKind::ReadOnly`] if the handle is read-only throughout. It is not atomic: any other
    /// error names the entry at which it stopped, and it can be run again.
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
        self.vfs().run_on_tree(Operation::Restore, |cx| {
            cx.begin_change();
            if snapshot.exclusions.is_none()
                && cx.load_memory_image(&snapshot.tree, snapshot.origin)
            {
                return Ok(Restored::default());
            }
            if self.is_read_only() {
                cx.root().check(Access::Write, FileType::Dir)?;
            }
            restore_from(cx, snapshot, &InMemory)
        })
    }
}

/// Goes through the tree entry by entry, with the bytes of files from `source`.
pub(crate) fn restore_from(
    cx: &Context<'_>,
    snapshot: &Snapshot,
    source: &dyn Source,
) -> Result<Restored, Failure> {
    let run = |pass| Restorer::run(cx, snapshot, source, pass);
    let skipped = match run(Pass::Whole) {
        // What filled the disk may come later in the tree than what needs the room.
        Err(failure) if failure.cause.kind() == ErrorKind::StorageFull => {
            run(Pass::MakeRoom)?;
            run(Pass::Whole)?
        }
        skipped => skipped?,
    };
    Ok(Restored { skipped })
}
