//! A cache of the paths of each hard-linked file in a mount.
//!
//! No system call lists an inode's names, so finding them takes a walk of the tree. This index lets
//! one walk serve many changes. The index can be stale, so `ops::hard_links` looks each name up
//! again before it lets a file be changed in place.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Metadata;
use crate::metadata::{FileId, Timestamp};

/// The limit on `IndexState::notes`, and on the length of `IndexState::originals`. Past the limit,
/// `files` or `originals` respectively is cleared.
const MAX_NOTES: usize = 1 << 16;

#[derive(Debug, Default)]
pub(in crate::vfs) struct LinkIndex(Mutex<IndexState>);

#[derive(Debug, Default)]
struct IndexState {
    files: HashMap<FileId, KnownNames>,
    /// How many names have been added to `files` since the last walk.
    notes: usize,
    /// Maps each private copy to its birth time and the file that it was copied from. The birth time
    /// tells the copy from a later file that has reused its inode number.
    originals: HashMap<FileId, (Option<Timestamp>, FileId)>,
}

/// The names that one file was seen to have.
#[derive(Clone, Debug, Default)]
pub(in crate::vfs) struct KnownNames {
    /// The paths, relative to the mount's root.
    pub(in crate::vfs) paths: Vec<Vec<u8>>,
    /// Set if `paths` is complete, meaning that another walk of the tree would find no name that
    /// affects whether the file needs a private copy. The stamp shows when that stops being true.
    complete: Option<LinkStamp>,
}

/// The state of a file when its names were collected, used to detect that they have changed.
/// Linking, unlinking or renaming the file changes its `ctime`. Moving a directory above one of its
/// names does not, so a stamp also expires.
#[derive(Clone, Copy, Debug)]
struct LinkStamp {
    changed: Option<Timestamp>,
    nlink: u64,
    expires: Instant,
}

impl KnownNames {
    /// Adds `path` as a name of the file `found`, which a walk of the tree has come across.
    /// `still_since` is the time at which the walk started. Pass `None` if the file may have
    /// changed during the walk, which marks `paths` as incomplete.
    pub(in crate::vfs) fn add(
        &mut self,
        path: Vec<u8>,
        found: &Metadata,
        still_since: Option<Instant>,
    ) {
        let was_complete = self.paths.is_empty() || self.complete.is_some();
        self.complete = still_since.filter(|_| was_complete).map(|at| LinkStamp::of(found, at));
        self.paths.push(path);
    }

    /// Returns whether `paths` was complete when it was collected, and is still valid for a file
    /// whose current metadata is `found`.
    pub(in crate::vfs) fn is_complete_for(&self, found: &Metadata) -> bool {
        self.complete.is_some_and(|stamp| {
            (stamp.changed, stamp.nlink) == (found.changed, found.nlink)
                && Instant::now() < stamp.expires
        })
    }
}

impl LinkStamp {
    fn of(found: &Metadata, now: Instant) -> Self {
        Self { changed: found.changed, nlink: found.nlink, expires: now + Duration::from_secs(2) }
    }
}

impl LinkIndex {
    fn state(&self) -> MutexGuard<'_, IndexState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(in crate::vfs) fn names_of(&self, file: FileId) -> KnownNames {
        self.state().files.get(&file).cloned().unwrap_or_default()
    }

    /// Replaces the index with `files`, the result of a walk that started at `began`. The expiry of
    /// each complete list of names is postponed by ten times the walk's duration, so that repeated
    /// walks use at most a tenth of the time.
    pub(in crate::vfs) fn replace(&self, mut files: HashMap<FileId, KnownNames>, began: Instant) {
        for stamp in files.values_mut().filter_map(|names| names.complete.as_mut()) {
            stamp.expires += began.elapsed() * 10;
        }
        let mut state = self.state();
        (state.files, state.notes) = (files, 0);
    }

    /// Records `paths` as names of `file` after a hard link has been created. If the link's source
    /// is in another mount, pass the file's current metadata as `linked_in`. The recorded names
    /// then count as complete, so no walk of the tree is needed.
    pub(in crate::vfs) fn note_link(
        &self,
        file: FileId,
        paths: impl IntoIterator<Item = Vec<u8>>,
        linked_in: Option<&Metadata>,
    ) {
        let mut state = self.state();
        state.notes += 1;
        if state.notes > MAX_NOTES {
            (state.files, state.notes) = Default::default();
        }
        let names = state.files.entry(file).or_default();
        names.paths.extend(paths);
        names.complete = linked_in.map(|found| LinkStamp::of(found, Instant::now()));
    }

    /// Records that `path` now names `copy` instead of `original`. The metadata in `original` must
    /// have been read after the replacement.
    pub(in crate::vfs) fn note_copy(&self, path: &[u8], original: &Metadata, copy: &Metadata) {
        let mut state = self.state();
        if let Some(names) = state.files.get_mut(&original.id) {
            names.paths.retain(|known| known != path);
            if let Some(stamp) = &mut names.complete {
                (stamp.changed, stamp.nlink) = (original.changed, original.nlink);
            }
        }
        if state.originals.len() == MAX_NOTES {
            state.originals.clear();
        }
        state.originals.insert(copy.id, (copy.created, original.id));
    }

    /// Records that a file has been renamed from the first of two paths to the second. `moved`
    /// returns those paths and the file's new metadata, and is called only if the index is in use.
    pub(in crate::vfs) fn note_rename(
        &self,
        moved: impl FnOnce() -> Option<([Vec<u8>; 2], Metadata)>,
    ) {
        let is_in_use = !self.state().files.is_empty();
        let Some(([from, to], found)) = is_in_use.then(moved).flatten() else { return };
        let mut state = self.state();
        let Some(names) = state.files.get_mut(&found.id) else { return };
        let Some(path) = names.paths.iter_mut().find(|path| **path == from) else { return };
        *path = to;
        names.complete.iter_mut().for_each(|stamp| stamp.changed = found.changed);
    }

    /// Removes the record that a file is a private copy. Call this before the file loses a name: a
    /// new file could reuse its inode number within one clock tick, and so have the same birth time
    /// too. `file` returns the file's ID, and is called only if any copies are recorded.
    pub(in crate::vfs) fn forget_copy(&self, file: impl FnOnce() -> Option<FileId>) {
        let has_copies = !self.state().originals.is_empty();
        if let Some(file) = has_copies.then(file).flatten() {
            self.state().originals.remove(&file);
        }
    }

    /// Returns whether `file` is `original`, or the private copy that has replaced it.
    pub(in crate::vfs) fn stands_for(&self, file: &Metadata, original: FileId) -> bool {
        file.id == original
            || self.state().originals.get(&file.id) == Some(&(file.created, original))
    }
}
