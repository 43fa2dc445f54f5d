//! What differs between two snapshots.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::compare::{ComparedPath, path_end};
use super::{ChangeSet, Snapshot};
use crate::tree::{Body, Ino};
use crate::vfs::path;
use crate::{FileType, Permissions};

/// The entries that differ between two snapshots, from [`Snapshot::diff`].
///
/// Entries are sorted by the bytes of their names, and a directory comes before its contents. The
/// text form has one line per entry, with names and link targets quoted and escaped. A path longer
/// than 4,096 bytes is shown as `...` and its end; [`Change::path`] returns the whole path.
///
/// ```
/// let ws = beneath::Sandbox::memory();
/// ws.write("a", "one")?;
/// let before = ws.snapshot()?;
/// ws.write("a", "three")?;
/// ws.symlink("a", "b\n")?;
/// assert_eq!(
///     before.diff(&ws.snapshot()?).to_string(),
///     r#"modified "a": file 644, 3 bytes -> file 644, 5 bytes
/// added "b\n": symlink to "a"
/// "#,
/// );
/// # Ok::<(), beneath::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Diff(pub(crate) Vec<Change>);

impl Diff {
    /// Whether nothing differs.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many entries differ.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The entries that differ.
    pub fn iter(&self) -> std::slice::Iter<'_, Change> {
        self.0.iter()
    }

    /// Returns a summary for a person to review, with one line per change. In a checkpoint's diff,
    /// git's own files are folded into a single line, and so is each ignored directory.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the CLI uses it"))]
    pub(crate) fn summary(&self) -> Vec<String> {
        let is_folded_with = |a: &Change, b: &Change| {
            a.group == b.group && matches!(a.group, Group::IgnoredDir(_) | Group::GitDir(_))
        };
        let line = |changes: &[Change]| {
            let (dir, what) = match changes[0].group {
                Group::IgnoredDir(dir) if changes.len() > 1 => (dir, "an ignored directory"),
                Group::GitDir(dir) if changes.len() > 1 => (dir, "git's own files"),
                _ => return changes[0].to_string(),
            };
            let count = |kind| changes.iter().filter(|change| change.kind == kind).count();
            let (added, removed) = (count(ChangeKind::Added), count(ChangeKind::Removed));
            let counts = [
                (added, "added"),
                (removed, "removed"),
                (changes.len() - added - removed, "changed"),
            ];
            let counts = counts.iter().filter(|(count, _)| *count > 0);
            let counts = Vec::from_iter(counts.map(|(count, verb)| format!("{count} {verb}")));
            let path = path_end(&changes[0].nodes, dir, path::MAX_LEN).0;
            format!("in {path:?}, {what}: {}", counts.join(", "))
        };
        self.0.chunk_by(is_folded_with).map(line).collect()
    }
}

impl<'a> IntoIterator for &'a Diff {
    type Item = &'a Change;
    type IntoIter = std::slice::Iter<'a, Change>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|change| writeln!(f, "{change}"))
    }
}

/// How an entry differs. If several kinds apply, the first one listed here is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ChangeKind {
    /// The entry is only in the later snapshot.
    Added,
    /// The entry is only in the earlier snapshot.
    Removed,
    /// The entry's file type changed.
    Replaced,
    /// A file's contents or a symlink's target changed.
    Modified,
    /// The entry's permissions changed.
    Permissions,
    /// The entry became, or stopped being, a hard link to an entry that sorts before it.
    Relinked,
    /// The entry's owner, group, ACL or extended attributes changed.
    Attributes,
    /// The operating system refused to read the entry, so its current contents are unknown.
    Unreadable,
}

/// One entry of a [`Diff`].
#[derive(Clone)]
pub struct Change {
    pub(super) nodes: Arc<[ComparedPath]>,
    pub(crate) index: usize,
    pub(super) kind: ChangeKind,
    pub(super) before: Option<State>,
    pub(super) after: Option<State>,
    pub(crate) group: Group,
}

/// The section of `Diff::summary` in which a change is listed. The variants are in display order.
/// Each `usize` identifies the ignored directory or git directory, as an index into
/// `Change::nodes`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(feature = "checkpoint"), expect(dead_code, reason = "only checkpoints group"))]
pub(crate) enum Group {
    Source,
    IgnoredFile,
    IgnoredDir(usize),
    GitDir(usize),
}

impl Change {
    /// Returns the entry's path relative to the root. The root itself is `.`.
    pub fn path(&self) -> PathBuf {
        path_end(&self.nodes, self.index, usize::MAX).0
    }

    /// Returns how the entry differs.
    pub fn kind(&self) -> ChangeKind {
        self.kind
    }

    /// Returns the entry's state in the earlier snapshot, or `None` if it was added or is
    /// unreadable.
    pub fn before(&self) -> Option<&State> {
        self.before.as_ref()
    }

    /// Returns the entry's state in the later snapshot, or `None` if it was removed or is
    /// unreadable.
    pub fn after(&self) -> Option<&State> {
        self.after.as_ref()
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.kind {
            ChangeKind::Added => "added",
            ChangeKind::Removed => "removed",
            ChangeKind::Replaced => "replaced",
            ChangeKind::Modified => "modified",
            ChangeKind::Permissions => "permissions",
            ChangeKind::Relinked => "relinked",
            ChangeKind::Attributes => "attributes",
            ChangeKind::Unreadable => "unreadable",
        };
        let (path, is_whole) = path_end(&self.nodes, self.index, path::MAX_LEN);
        write!(f, "{verb} {}{path:?}", if is_whole { "" } else { "..." })?;
        let both = self.before.as_ref().zip(self.after.as_ref());
        let shows_owner = both.and_then(|(a, b)| a.owner.zip(b.owner)).is_some_and(|(a, b)| a != b);
        let shows_xattrs = self.kind == ChangeKind::Attributes;
        for (lead, state) in [": ", " -> "].iter().zip(self.before.iter().chain(&self.after)) {
            write!(f, "{lead}{state}")?;
            if let Some((uid, gid)) = state.owner.filter(|_| shows_owner) {
                write!(f, ", owner {uid}:{gid}")?;
            }
            for name in state.xattr_names.iter().filter(|_| shows_xattrs) {
                write!(f, ", {:?}", path::to_os(name))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Change({self})")
    }
}

/// The state of an entry in one snapshot.
#[derive(Clone, Debug)]
pub struct State {
    file_type: FileType,
    permissions: Permissions,
    size: u64,
    names: u64,
    target: Option<Arc<Path>>,
    owner: Option<(u32, u32)>,
    xattr_names: Vec<Vec<u8>>,
}

impl State {
    pub(crate) fn of(snapshot: &Snapshot, ino: Option<Ino>) -> Option<Self> {
        let (inode, attributes) = (snapshot.inode(ino)?, snapshot.attributes(ino?));
        let xattrs = attributes.iter().flat_map(|attributes| &attributes.xattrs);
        Some(Self {
            file_type: inode.body.file_type(),
            permissions: inode.permissions,
            size: inode.body.len(),
            names: if inode.is_dir() { 1 } else { inode.nlink },
            target: match &inode.body {
                Body::Symlink(target) => Some(Arc::clone(target)),
                _ => None,
            },
            xattr_names: xattrs.map(|(name, _)| name.clone()).collect(),
            owner: attributes.and_then(|attributes| attributes.owner),
        })
    }

    /// Returns the entry's file type.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    /// Returns the entry's permissions.
    pub fn permissions(&self) -> Permissions {
        self.permissions
    }

    /// The length of a file or of a symlink's target, and zero for anything else.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the entry's user and group ids, or `None` if the entry was in memory or the ids were
    /// not recorded.
    pub fn owner(&self) -> Option<(u32, u32)> {
        self.owner
    }

    /// Returns the target if the entry is a symlink.
    pub fn target(&self) -> Option<&Path> {
        self.target.as_deref()
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = self.permissions.mode();
        match (&self.target, self.file_type) {
            (Some(target), _) => write!(f, "symlink to {target:?}")?,
            (_, FileType::File) if self.size == 1 => write!(f, "file {mode:03o}, 1 byte")?,
            (_, FileType::File) => write!(f, "file {mode:03o}, {} bytes", self.size)?,
            (_, FileType::Dir) => write!(f, "directory {mode:03o}")?,
            (_, FileType::Fifo) => write!(f, "FIFO {mode:03o}")?,
            (_, FileType::Socket) => write!(f, "socket {mode:03o}")?,
            _ => write!(f, "device {mode:03o}")?,
        }
        if self.names > 1 { write!(f, ", {} names", self.names) } else { Ok(()) }
    }
}

impl Snapshot {
    /// Returns the changes from this snapshot to `later`.
    ///
    /// Contents are compared byte for byte, and times are ignored. A rename shows as a removal and
    /// an addition. An entry that either snapshot had to leave out is ignored. The root's own mode
    /// is compared only if both snapshots were taken of the same directory.
    pub fn diff(&self, later: &Self) -> Diff {
        ChangeSet::new(self, later).diff()
    }
}
