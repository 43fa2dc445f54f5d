//! Chooses the modification time of a restored entry, so that make and cargo rebuild what is stale.
//!
//! A build tool rebuilds a product (a build output) that is older than its source. So a restored
//! product needs its recorded time: with the current time, an old program would look up to date. A
//! restored source needs the current time if a product built from the replaced version may still
//! exist.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use crate::Metadata;
use crate::metadata::Timestamp;
use crate::snapshot::generated::generated;
use crate::snapshot::{Snapshot, Source};
use crate::tree::Ino;

/// The magic bytes of ELF, `ar`, Mach-O, Java class and WebAssembly files.
const COMPILED: [&[u8]; 5] =
    [b"\x7fELF", b"!<arch>\n", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"\0asm"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Times {
    /// Every entry gets its recorded time, since the whole tree goes back to one moment.
    #[cfg(feature = "checkpoint")]
    Recorded,
    /// Build outputs get their recorded times. Source files whose contents change are "renewed":
    /// they get the current time.
    Renewed,
}

#[cfg(feature = "checkpoint")]
impl Times {
    /// Chooses the times for rolling back the whole live tree, of which `snapshot` is a snapshot.
    ///
    /// Returns `Renewed` if a build output could survive the rollback, because the restored sources
    /// must then look newer than that output. An entry that is excluded from the snapshot may be
    /// such an output. So may a build directory outside the root. To cover that case, a git work
    /// tree always gets `Renewed`, which is what `git checkout` does. Its `.gitignore` tells build
    /// outputs from sources.
    pub(crate) fn for_whole(snapshot: &Snapshot) -> Self {
        let may_keep_products = snapshot.exclusions().is_some_and(|all| all.has_excluded());
        let is_work_tree = snapshot.child(Some(Ino::ROOT), b".git").is_some()
            || snapshot.omission(Ino::ROOT, b".git").is_some();
        if may_keep_products || is_work_tree { Self::Renewed } else { Self::Recorded }
    }
}

pub(super) struct Dating<'a> {
    snapshot: &'a Snapshot,
    source: &'a dyn Source,
    times: Times,
    generated: OnceCell<HashSet<Ino>>,
    /// Set when the first file is given the current time. Holds that time, and the snapshot's
    /// distinct modification times in ascending order. `renewed` computes each new time from these.
    renewal: OnceCell<(SystemTime, Vec<Timestamp>)>,
}

impl<'a> Dating<'a> {
    pub(super) fn new(snapshot: &'a Snapshot, source: &'a dyn Source, times: Times) -> Self {
        Self { snapshot, source, times, generated: OnceCell::new(), renewal: OnceCell::new() }
    }

    /// Returns the time to set on a directory, or on an entry whose contents already match. Returns
    /// `None` if the entry keeps the time that it has.
    pub(super) fn of_unchanged(&self, ino: Ino, live: Option<Timestamp>) -> Option<Timestamp> {
        let recorded = self.snapshot.attributes(ino)?.modified;
        (Some(recorded) != live && self.gets_recorded_time(ino)).then_some(recorded)
    }

    /// Returns the time to set on an entry whose contents are rewritten. `replaced` is the
    /// modification time of the old contents. Returns `None` to keep the time of the write.
    pub(super) fn of_rewritten(
        &self,
        ino: Ino,
        replaced: Option<Timestamp>,
        written: &Metadata,
    ) -> Option<Timestamp> {
        // If the replaced file also had the recorded time, setting that time would hide the change
        // from build tools. `of_unchanged` returns `None` then, so the current time is used.
        self.of_unchanged(ino, replaced).or_else(|| self.renewed(ino, written))
    }

    fn gets_recorded_time(&self, ino: Ino) -> bool {
        let Self { snapshot, source, .. } = *self;
        let is_compiled = || {
            let start = snapshot.file(Some(ino)).and_then(|file| source.read(file, 8).ok());
            start.is_some_and(|start| COMPILED.iter().any(|magic| start.starts_with(magic)))
        };
        self.times != Times::Renewed
            || self.generated.get_or_init(|| generated(snapshot, snapshot, source)).contains(&ino)
            || is_compiled()
    }

    /// Returns the current time plus a few nanoseconds. A file with a later recorded time gets more
    /// nanoseconds, so that the restored files keep their order by modification time.
    fn renewed(&self, ino: Ino, written: &Metadata) -> Option<Timestamp> {
        // Return `None` unless the file is on disk (`volume == 0`), because an in-memory filesystem
        // does not use the system clock.
        let recorded = self.snapshot.attributes(ino).filter(|_| written.id.volume == 0)?.modified;
        let (now, order) = self.renewal.get_or_init(|| {
            let all = self.snapshot.tree.inos().filter_map(|ino| self.snapshot.attributes(ino));
            let mut order = Vec::from_iter(all.map(|attributes| attributes.modified));
            order.sort_unstable();
            order.dedup();
            (SystemTime::now(), order)
        });
        let rank = order.partition_point(|time| *time < recorded);
        Some((*now + Duration::from_nanos(rank as u64)).into())
    }
}
