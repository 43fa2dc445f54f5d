//! What differs between two snapshots.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::Snapshot;
use crate::vfs::path;
use crate::vfs::tree::{Body, Contents, Ino, Inode, Name};
use crate::{FileType, Permissions};

/// The entries that differ between two snapshots, from [`Snapshot::diff`].
///
/// They come in the byte order of their names, each directory before its contents. As text it is
/// one line for each, with names and link targets quoted and escaped. Of a path that is longer than
/// 4,096 bytes it shows `...` and the end; [`Change::path`] gives all of it.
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
pub struct Diff(Vec<Change>);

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

    /// Moves git's objects, index and logs to the end. One commit adds many, which would push all
    /// else out of a review that is cut short.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn with_git_data_last(mut self) -> Self {
        self.0.sort_by_cached_key(|change| {
            let (end, _) = change.path_end(256);
            let names = Vec::from_iter(&end);
            let is_data = |name| ["objects", "index", "logs"].iter().any(|data| name == *data);
            names.windows(2).any(|pair| pair[0] == ".git" && is_data(pair[1]))
        });
        self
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

/// How an entry differs. Where several apply, it is the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It is only in the later snapshot.
    Added,
    /// It is only in the earlier snapshot.
    Removed,
    /// It has another type.
    Replaced,
    /// A file has other contents, or a symlink another target.
    Modified,
    /// It has other permissions.
    Permissions,
    /// It has become a hard link of an entry that comes before it, or has ceased to be one.
    Relinked,
}

/// A name, and the index of the directory that it is in unless that is the root. Whole paths would
/// take memory by the square of a tree's depth.
type Step = (Option<usize>, Name);

/// One entry of a [`Diff`].
#[derive(Clone)]
pub struct Change {
    /// Filled in when the comparison ends.
    dirs: Arc<OnceLock<Vec<Step>>>,
    step: Step,
    kind: ChangeKind,
    before: Option<State>,
    after: Option<State>,
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code, reason = "only a patch needs them"))]
    pub(crate) inos: Pair,
}

impl Change {
    /// Where it is, from the root. The root itself is `.`.
    pub fn path(&self) -> PathBuf {
        self.path_end(usize::MAX).0
    }

    /// As many of the last names as fit in `room` bytes, and whether those are all.
    fn path_end(&self, mut room: usize) -> (PathBuf, bool) {
        let mut steps =
            std::iter::successors(Some(&self.step), |step| self.dirs.get()?.get(step.0?))
                .peekable();
        let mut names = Vec::new();
        while let Some((_, name)) = steps.next_if(|(_, name)| name.len() <= room) {
            room = room.saturating_sub(name.len() + 1);
            names.push(&**name);
        }
        names.reverse();
        (path::to_os(&names.join(&b'/')).into_owned(), steps.peek().is_none())
    }

    /// How it differs.
    pub fn kind(&self) -> ChangeKind {
        self.kind
    }

    /// What it was, unless it was added.
    pub fn before(&self) -> Option<&State> {
        self.before.as_ref()
    }

    /// What it became, unless it was removed.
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
        };
        let (path, is_whole) = self.path_end(path::MAX_LEN);
        write!(f, "{verb} {}{path:?}", if is_whole { "" } else { "..." })?;
        let mut sides = [": ", " -> "].iter().zip(self.before.iter().chain(&self.after));
        sides.try_for_each(|(lead, state)| write!(f, "{lead}{state}"))
    }
}

impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Change({self})")
    }
}

/// An entry as one snapshot has it.
#[derive(Clone, Debug)]
pub struct State {
    file_type: FileType,
    permissions: Permissions,
    size: u64,
    names: u64,
    target: Option<Arc<Path>>,
}

impl State {
    fn of(inode: &Inode) -> Self {
        let file_type = inode.body.file_type();
        let target = match &inode.body {
            Body::Symlink(target) => Some(Arc::clone(target)),
            _ => None,
        };
        let names = if file_type.is_dir() { 1 } else { inode.nlink };
        Self { file_type, permissions: inode.permissions, size: inode.body.len(), names, target }
    }

    /// Its type.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    /// Its permissions.
    pub fn permissions(&self) -> Permissions {
        self.permissions
    }

    /// The length of a file or of a symlink's target, and zero for anything else.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The text of a symlink.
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
    /// What it takes to get from this snapshot to `later`.
    ///
    /// Contents are compared byte for byte, and times not at all. A rename shows as a removal and
    /// an addition. An entry that either snapshot had to leave out is passed over, and so is the
    /// root's own mode unless both are of the same directory.
    pub fn diff(&self, later: &Self) -> Diff {
        self.diff_by(later, &|_, [old, new]| old == new)
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn is_unreadable(&self, ino: Ino) -> bool {
        self.tree.get(ino).is_ok_and(|inode| inode.permissions.mode() & 0o400 == 0)
    }

    /// [`Self::diff`], where `is_same` compares the contents of two files.
    pub(crate) fn diff_by(&self, later: &Self, is_same: &SameContents<'_>) -> Diff {
        let (sides, partners) = ([self, later], Default::default());
        let mut comparison = Comparison { sides, is_same, partners };
        let (shared, mut dirs, mut changes) = (Arc::default(), Vec::new(), Vec::new());
        let mut pending: Vec<(Step, Pair)> = vec![((None, (*b".").into()), [Some(Ino::ROOT); 2])];
        while let Some((step, pair)) = pending.pop() {
            let is_root = pair[0] == Some(Ino::ROOT);
            let children = comparison.children(pair);
            if !children.is_empty() {
                let parent = (!is_root).then_some(dirs.len());
                dirs.push(step.clone());
                let children = children.into_iter().rev();
                pending.extend(children.map(|(name, pair)| ((parent, name.into()), pair)));
            }
            let kind = comparison.classify(pair);
            if let Some(kind) = kind.filter(|_| !is_root || self.origin == later.origin) {
                let [before, after] = comparison.inodes(pair).map(|inode| inode.map(State::of));
                let dirs = Arc::clone(&shared);
                changes.push(Change { dirs, step, kind, before, after, inos: pair });
            }
        }
        shared.get_or_init(|| dirs);
        Diff(changes)
    }
}

/// What one path leads to in the earlier snapshot and in the later.
type Pair = [Option<Ino>; 2];

type SameContents<'a> = dyn Fn([Ino; 2], [&Contents; 2]) -> bool + 'a;

struct Comparison<'a> {
    sides: [&'a Snapshot; 2],
    is_same: &'a SameContents<'a>,
    /// For each side's files with several names, the first file that the other side has at one.
    partners: [HashMap<Ino, Ino>; 2],
}

impl<'a> Comparison<'a> {
    fn inodes(&self, pair: Pair) -> [Option<&'a Inode>; 2] {
        [0, 1].map(|side| self.sides[side].tree.get(pair[side]?).ok())
    }

    fn children(&self, pair: Pair) -> BTreeMap<&'a [u8], Pair> {
        let mut merged = BTreeMap::<_, Pair>::new();
        for (side, inode) in self.inodes(pair).into_iter().enumerate() {
            let Some(Inode { body: Body::Dir { children, .. }, .. }) = inode else { continue };
            let (other, other_dir) = (self.sides[1 - side], pair[1 - side]);
            for (name, &(ino, _)) in children {
                if !other_dir.is_some_and(|dir| other.excludes(dir, name)) {
                    merged.entry(&**name).or_default()[side] = Some(ino);
                }
            }
        }
        merged
    }

    fn classify(&mut self, pair: Pair) -> Option<ChangeKind> {
        let (inos, before, after) = match (pair, self.inodes(pair)) {
            ([Some(old), Some(new)], [Some(before), Some(after)]) => ([old, new], before, after),
            (_, [None, _]) => return Some(ChangeKind::Added),
            _ => return Some(ChangeKind::Removed),
        };
        if before.body.file_type() != after.body.file_type() {
            return Some(ChangeKind::Replaced);
        }
        let mut relinked = false;
        for (side, inode) in [before, after].into_iter().enumerate() {
            if inode.nlink > 1 && !inode.body.file_type().is_dir() {
                let partner = inos[1 - side];
                relinked |= *self.partners[side].entry(inos[side]).or_insert(partner) != partner;
            }
        }
        match (&before.body, &after.body) {
            (Body::File(old), Body::File(new)) if !(self.is_same)(inos, [old, new]) => {
                Some(ChangeKind::Modified)
            }
            // As paths, `a` and `a/` would be equal.
            (Body::Symlink(old), Body::Symlink(new)) if old.as_os_str() != new.as_os_str() => {
                Some(ChangeKind::Modified)
            }
            _ if before.permissions != after.permissions => Some(ChangeKind::Permissions),
            _ => relinked.then_some(ChangeKind::Relinked),
        }
    }
}
