//! Copying a sandbox in memory.

use std::path::Path;

use crate::{Operation, Result, Sandbox};

impl Sandbox {
    /// A copy of a [`memory`](Self::memory) sandbox, in the same time at any size. The two share
    /// whatever neither changes, and neither sees the other's changes.
    ///
    /// The copy has the same rules, modes, sinks and size limit, and draws on the same quotas.
    /// Mounts in memory are copied, and read-only ones on disk are shared.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if any other part is on disk: restore a snapshot
    /// into memory instead.
    ///
    /// # Examples
    /// ```
    /// let fixture = beneath::Sandbox::memory();
    /// fixture.write("config", "a")?;
    /// let trial = fixture.fork()?;
    /// trial.write("config", "b")?;
    /// assert_eq!(fixture.read("config")?, b"a");
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn fork(&self) -> Result<Self> {
        Ok(self.with_vfs(self.run(Operation::Fork, Path::new("."), |cx| cx.fork())?))
    }
}
