//! Forks, overlays and the clock of a sandbox in memory.

use std::path::Path;

use super::Sandbox;
use crate::error::Cause;
use crate::memory::Volumes;
use crate::tree::InodeTree;
use crate::vfs::{Identity, Vfs};
use crate::{Clock, Error, Operation, Result};

impl Sandbox {
    /// A copy of a [`memory`](Self::memory) sandbox or an [`overlay`](Self::overlay), in the same time
    /// at any size. The two share whatever neither changes, and neither sees the other's changes.
    ///
    /// The copy has the same rules, modes, sinks and size limit, and draws on the same quotas.
    /// Mounts in memory are copied, and read-only ones on disk are shared.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if any other part is on disk: use `overlay`
    /// instead.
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
        let (vfs, volumes) = self.volumes.fork(&self.vfs).map_err(fork_error)?;
        Ok(self.with_volumes(vfs, volumes))
    }

    /// A private view of this sandbox. Reads fall through to it, and changes stay in up to 256 MiB of
    /// memory. It takes the same time to make for a tree of any size.
    ///
    /// The overlay has this handle's rules, modes, mounts and sinks, and copies of its quotas. If this
    /// whole handle is read-only, the overlay is not. Its [`root`](Self::root) is the same path, at
    /// which `std::fs` finds the unchanged tree.
    ///
    /// An entry shows the base's later changes until it is changed in the overlay. A file's data is
    /// copied, and counts against the limit, once the file is opened for writing. Review the changes
    /// with [`changes_in`](Self::changes_in), and keep them with [`apply`](Self::apply).
    ///
    /// # Errors
    /// If the root of a mount cannot be examined.
    ///
    /// # Examples
    /// ```
    /// let project = beneath::Sandbox::temp()?;
    /// project.write("config", "a")?;
    /// let trial = project.overlay()?;
    /// trial.write("config", "b")?;
    /// assert_eq!((project.read("config")?, trial.read("config")?), (b"a".into(), b"b".into()));
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn overlay(&self) -> Result<Self> {
        self.overlay_with_limit(256 << 20)
    }

    /// An [`overlay`](Self::overlay) that holds up to `bytes` for each mount, counted as by
    /// [`memory_with_limit`](Self::memory_with_limit). Each entry of the base that is changed or
    /// removed counts as 512 bytes more.
    ///
    /// # Errors
    /// Those of `overlay`.
    pub fn overlay_with_limit(&self, bytes: u64) -> Result<Self> {
        let (vfs, volumes) = self.volumes.overlay(&self.vfs, bytes).map_err(fork_error)?;
        Ok(self.with_volumes(vfs, volumes))
    }

    /// The clock that dates changes to the root, or `None` if the root is on disk.
    pub fn clock(&self) -> Option<Clock> {
        self.volumes.clock_of(self.metadata(".").ok()?.id.volume)
    }

    /// An empty memory sandbox that has this process's user and the system's clock.
    pub(crate) fn memory_like_disk(limit: u64) -> Self {
        let sandbox = Self::memory_with_limit(limit);
        sandbox.volumes.imitate_disk();
        sandbox
    }

    /// See [`Volumes::image`].
    pub(crate) fn memory_image(&self) -> Option<(InodeTree, Identity)> {
        self.volumes.image(&self.vfs)
    }

    /// A handle on `vfs`, whose mounts lie on `volumes`, with this one's settings.
    pub(crate) fn with_volumes(&self, vfs: Vfs, volumes: Volumes) -> Self {
        Self { volumes, ..self.with_vfs(vfs) }
    }
}

fn fork_error(cause: Cause) -> Error {
    Error::new(Operation::Fork, Path::new("."), cause)
}
