//! Recording a tree, comparing two records, and putting one back.
//!
//! ```
//! let ws = beneath::Sandbox::temp()?;
//! ws.write("notes.txt", "draft")?;
//! let before = ws.snapshot()?;
//!
//! ws.write("notes.txt", "final")?;
//! ws.create_dir("out")?;
//! let diff = before.diff(&ws.snapshot()?);
//! let paths: Vec<_> = diff.iter().map(|change| change.path()).collect();
//! assert_eq!(paths, ["notes.txt", "out"].map(std::path::PathBuf::from));
//!
//! ws.restore(&before)?;
//! assert!(before.diff(&ws.snapshot()?).is_empty());
//! # Ok::<(), beneath::Error>(())
//! ```

mod builder;
mod capture;
mod diff;
mod exclusions;
mod fork;
mod modes;
mod restore;
mod scope;
#[cfg(feature = "checkpoint")]
mod select;
mod stat_cache;
mod walk;

use std::fmt;
use std::sync::Arc;

pub(crate) use self::builder::Builder;
pub use self::diff::{Change, ChangeKind, Diff, State};
use self::exclusions::Exclusions;
pub use self::restore::Restored;
#[cfg(feature = "checkpoint")]
pub(crate) use self::restore::{Recorded, Source, restore_from};
pub(crate) use self::stat_cache::StatCache;
#[cfg(feature = "checkpoint")]
pub(crate) use self::stat_cache::StatKey;
pub(crate) use self::walk::{Leaf, Recorder, walk};
use crate::vfs::Identity;
use crate::vfs::tree::{Ino, Tree};

/// A tree as it was at one time, from [`Sandbox::snapshot`](crate::Sandbox::snapshot).
///
/// It holds names, types, contents, permissions, link targets and which names are hard links of
/// each other. It lives in memory, is cheap to clone, and can be restored into any sandbox.
///
/// ```
/// use beneath::Sandbox;
///
/// let failing_case = Sandbox::memory();
/// failing_case.write("input", "boom")?;
/// let on_disk = Sandbox::temp()?;
/// on_disk.restore(&failing_case.snapshot()?)?;
/// assert_eq!(on_disk.read("input")?, b"boom");
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone)]
pub struct Snapshot {
    tree: Tree,
    /// The directory that it was taken of. The root's own mode belongs to that one alone: in
    /// another place it might open up a private directory.
    origin: Identity,
    /// `None` if the tree is the image of a whole volume.
    exclusions: Option<Arc<Exclusions>>,
    stat_cache: Arc<StatCache>,
}

impl Snapshot {
    fn excludes(&self, dir: Ino, name: &[u8]) -> bool {
        self.exclusions.as_ref().is_some_and(|exclusions| exclusions.excludes_name(dir, name))
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("size", &self.tree.cost()).finish_non_exhaustive()
    }
}
