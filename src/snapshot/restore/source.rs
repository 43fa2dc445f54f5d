//! Where a restore gets the bytes of files.

use crate::Metadata;
use crate::error::Cause;
use crate::vfs::policy::Extent;
use crate::vfs::tree::{Contents, Ino, extent};
use crate::vfs::{At, Context, Open, Reader};

/// A regular file in a snapshot.
#[derive(Clone, Copy)]
pub(crate) struct Recorded<'a> {
    pub(crate) ino: Ino,
    /// Of a checkpoint's file, only the length is here.
    pub(crate) contents: &'a Contents,
}

pub(crate) trait Source {
    /// Whether `live`, which has the right length, is known to hold the same bytes.
    fn is_in(&self, file: Recorded<'_>, live: &Reader) -> Result<bool, Cause>;

    /// How much [`Self::write`] writes.
    fn extent(&self, file: Recorded<'_>) -> Result<Extent, Cause>;

    /// As [`Context::write_contents`].
    fn write(
        &self,
        file: Recorded<'_>,
        cx: &Context<'_>,
        at: At<'_>,
        how: Open,
        accept: &dyn Fn(&Metadata) -> bool,
    ) -> Result<bool, Cause>;
}

/// The snapshot itself.
pub(super) struct InMemory;

impl Source for InMemory {
    fn is_in(&self, file: Recorded<'_>, live: &Reader) -> Result<bool, Cause> {
        Ok(live.holds(file.contents)?)
    }

    fn extent(&self, file: Recorded<'_>) -> Result<Extent, Cause> {
        Ok(extent(file.contents))
    }

    fn write(
        &self,
        file: Recorded<'_>,
        cx: &Context<'_>,
        at: At<'_>,
        how: Open,
        accept: &dyn Fn(&Metadata) -> bool,
    ) -> Result<bool, Cause> {
        cx.write_contents(at, how, file.contents, accept)
    }
}
