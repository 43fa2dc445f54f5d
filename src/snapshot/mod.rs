//! Recording a tree, comparing two snapshots, and applying or undoing the changes between them.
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
//!
//! [`Sandbox::restore`](crate::Sandbox::restore) resets the whole tree to a snapshot. A
//! [`ChangeSet`] changes only the paths that nothing else has changed since.

mod apply;
mod builder;
mod capture;
mod change_set;
mod compare;
mod copy;
mod diff;
mod exclusions;
mod generated;
mod modes;
#[cfg(feature = "checkpoint")]
mod patch;
mod plan;
mod restore;
mod scope;
mod selection;
mod source;
mod stat_cache;
mod walk;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

pub(crate) use self::builder::{Builder, InodeRecord};
pub use self::change_set::{Applied, ChangeSet};
pub use self::diff::{Change, ChangeKind, Diff, State};
use self::exclusions::Exclusions;
pub(crate) use self::exclusions::Omission;
pub use self::restore::Restored;
pub(crate) use self::selection::{Cover, NamedPaths, Selection};
pub(crate) use self::source::{Recorded, Source};
pub(crate) use self::stat_cache::{StatCache, StatKey};
pub(crate) use self::walk::{Recorder, Visited, WalkScope, walk};
#[cfg(feature = "checkpoint")]
pub(crate) use self::{
    compare::{Difference, difference},
    diff::Group,
    generated::generated,
    plan::{ApplyPlan, Choice},
    restore::Times,
    selection::Place,
};
use crate::tree::{Body, Ino, Inode, InodeTree};
use crate::vfs::{Attributes, Identity};

/// A tree as it was at one time, from [`Sandbox::snapshot`](crate::Sandbox::snapshot).
///
/// A snapshot holds names, types, contents, permissions, owners, ACLs, extended attributes,
/// modification times, symlink targets and which names are hard links to the same file. It lives in
/// memory, is cheap to clone, and can be restored into any sandbox.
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
    tree: InodeTree,
    /// The directory that the snapshot was taken of. A restore sets the root's mode and owner only
    /// if it restores into this same directory. Setting them on another directory could open a
    /// private directory to other users.
    origin: Identity,
    /// The extra data from walking the tree. `None` if there was no walk, because `tree` was cloned
    /// from an in-memory sandbox. The inodes of such a tree hold their own attributes.
    walked: Option<Arc<Walked>>,
    stat_cache: Arc<StatCache>,
}

/// What a walk records besides the tree.
#[derive(Default)]
struct Walked {
    exclusions: Exclusions,
    attributes: HashMap<Ino, Attributes>,
    /// The hashes of the files whose contents are in a checkpoint store. The tree has only their
    /// lengths.
    digests: HashMap<Ino, [u8; 32]>,
}

impl Snapshot {
    fn exclusions(&self) -> Option<&Exclusions> {
        self.walked.as_ref().map(|walked| &walked.exclusions)
    }

    /// Why the entry `name` of `dir` was left out, if it was.
    pub(crate) fn omission(&self, dir: Ino, name: &[u8]) -> Option<Omission> {
        self.exclusions()?.omission(dir, name)
    }

    fn inode(&self, ino: Option<Ino>) -> Option<&Inode> {
        self.tree.find(ino?)
    }

    pub(crate) fn is_dir(&self, ino: Option<Ino>) -> bool {
        self.inode(ino).is_some_and(Inode::is_dir)
    }

    pub(crate) fn child(&self, dir: Option<Ino>, name: &[u8]) -> Option<Ino> {
        match &self.inode(dir)?.body {
            Body::Dir { children, .. } => Some(children.get(name)?.0),
            _ => None,
        }
    }

    /// Returns the attributes of `ino`, or `None` for a checkpoint from version 1 of the store,
    /// which did not record attributes.
    pub(crate) fn attributes(&self, ino: Ino) -> Option<Cow<'_, Attributes>> {
        match &self.walked {
            Some(walked) => walked.attributes.get(&ino).map(Cow::Borrowed),
            None => self.tree.find(ino).map(|inode| Cow::Owned(inode.attributes())),
        }
    }

    /// Returns the recorded contents of `ino`, or `None` if it is not a regular file.
    pub(crate) fn file(&self, ino: Option<Ino>) -> Option<Recorded<'_>> {
        let Body::File(contents) = &self.inode(ino)?.body else { return None };
        let digest = self.walked.as_ref().and_then(|walked| walked.digests.get(&ino?));
        Some(Recorded { contents, digest })
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("size", &self.tree.cost()).finish_non_exhaustive()
    }
}
