//! Copying a sandbox in memory.

use std::path::Path;

use crate::error::Cause;
use crate::sandbox::Intent;
use crate::vfs::backend::DirRef;
use crate::vfs::backend::memory::{Forks, MemoryDir};
use crate::{ErrorKind, Operation, Result, Sandbox};

impl Sandbox {
    /// A copy of a [`memory`](Self::memory) sandbox, in the same time at any size. The two share
    /// whatever neither changes, and neither sees the other's changes.
    ///
    /// The copy has the same rules, modes, sinks and size limit, and draws on the same quotas.
    /// Mounts in memory are copied, and read-only ones on disk are shared. With any other part on
    /// disk it fails with [`ErrorKind::Unsupported`]: restore a snapshot into memory instead.
    ///
    /// ```
    /// let fixture = beneath::Sandbox::memory();
    /// fixture.write("config", "a")?;
    /// let trial = fixture.fork()?;
    /// trial.write("config", "b")?;
    /// assert_eq!(fixture.read("config")?, b"a");
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn fork(&self) -> Result<Self> {
        self.perform(Operation::Fork, Intent::Hold, Path::new("."), |_| {
            let mut forks = Forks::default();
            self.fork_with(|dir| forks.of(dir))
        })
    }

    /// A handle like this one, on the directories that `copy` gives for those in memory.
    pub(crate) fn fork_with(
        &self,
        mut copy: impl FnMut(&MemoryDir) -> std::io::Result<DirRef>,
    ) -> Result<Self, Cause> {
        let mut view = self.view().clone();
        for (index, mount) in view.mounts_mut().enumerate() {
            mount.dir = match MemoryDir::of(&*mount.dir) {
                Some(dir) => copy(dir)?,
                None if index > 0 && mount.rights.read_only => continue,
                None => {
                    let why = "it takes a sandbox that is in memory, with no faults put on it";
                    return Err(Cause::new(ErrorKind::Unsupported, why));
                }
            };
        }
        Ok(self.with(|inner| inner.view = view))
    }
}
