//! Gives a restore the bytes of a checkpoint's files.

use std::io;

use super::blob;
use super::format::Blob;
use super::manifest::{KnownFiles, Outline};
use super::store::{Lookup, damaged, digest_of};
use crate::Metadata;
use crate::error::Cause;
use crate::snapshot::{Recorded, Source, StatKey};
use crate::vfs::policy::Extent;
use crate::vfs::{At, Context, Open, Reader};

pub(super) struct StoredFiles<'a> {
    pub(super) store: &'a dyn Lookup,
    pub(super) checkpoint: &'a Outline,
    pub(super) known: &'a KnownFiles,
}

impl StoredFiles<'_> {
    fn blob(&self, file: Recorded<'_>) -> io::Result<Blob> {
        self.checkpoint.blob(Some(file.ino)).ok_or_else(|| damaged("a file has no contents"))
    }
}

impl Source for StoredFiles<'_> {
    fn is_in(&self, file: Recorded<'_>, live: &Reader) -> Result<bool, Cause> {
        let found = live.metadata()?;
        let held = match StatKey::of(&found).and_then(|key| self.known.get(&key)) {
            Some(known) => *known,
            None => blob::read(live, found.len, &mut |object| Ok(digest_of(object)))?,
        };
        Ok(held == self.blob(file)?)
    }

    fn extent(&self, file: Recorded<'_>) -> Result<Extent, Cause> {
        Ok(self.blob(file)?.extent(self.store)?)
    }

    fn write(
        &self,
        file: Recorded<'_>,
        cx: &Context<'_>,
        at: At<'_>,
        how: Open,
        accept: &dyn Fn(&Metadata) -> bool,
    ) -> Result<bool, Cause> {
        let blob = self.blob(file)?;
        cx.write_stream(at, how, blob.extent(self.store)?, accept, |writer| {
            blob.stream(self.store, |offset, data| writer.write_at(offset, data))
        })
    }
}
