//! Records which paths a run changed, so that an undo can tell the run's changes from those of
//! other processes.
//!
//! ```text
//! mod        notes each change that the broker or a library call makes for the run
//! watcher    counts the writes of all processes, to find files that the run and another process
//!            both wrote. On Linux, `inotify` counts the writers that have closed their file, and
//!            `open_files` counts those that still have it open
//! claims     decides who made each difference between the snapshots before and after the run
//! ```

mod claims;
#[cfg(target_os = "linux")]
mod inotify;
#[cfg(target_os = "linux")]
mod open_files;
mod path_tree;
mod watcher;

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use self::path_tree::PathTree;
use self::watcher::EventQueue;
pub(crate) use self::watcher::Watcher;
use crate::Operation;
use crate::audit::{Outcome, Record, Sink};
use crate::error::MAX_RECORDED_PATH;
use crate::vfs::path;

/// The most paths that the journal records, which take about 150 MB. Beyond this number, the
/// journal is marked incomplete.
const MAX_PATHS: usize = 1 << 20;
const MAX_OUTSIDE: usize = 10_000;

/// One change that the run made. The paths are absolute and contain no symlinks.
#[derive(Clone, Copy)]
#[cfg_attr(not(all(feature = "exec", target_os = "linux")), expect(dead_code))]
pub(crate) enum Touch<'a> {
    /// An entry was made, or changed in a way that inotify does not report as `IN_ATTRIB`.
    Changed(&'a Path),
    /// An entry's mode, owner, extended attributes or both its times were set, which causes one
    /// `IN_ATTRIB`.
    Attributes(&'a Path),
    /// A file was opened for writing, which causes one `IN_CLOSE_WRITE`.
    Opened(&'a Path),
    /// A file was changed in a way that causes an unknown number of events, so the journal cannot
    /// detect another writer of it.
    Held(&'a Path),
    Removed(&'a Path),
    Renamed(&'a Path, &'a Path),
    Exchanged(&'a Path, &'a Path),
}

/// Counts of the inotify events for one file. When the file is renamed, the counts move with it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Writes {
    /// `IN_CLOSE_WRITE`.
    closes: u32,
    /// `IN_MOVED_TO`.
    arrivals: u32,
    /// `IN_ATTRIB`.
    attributes: u32,
    /// Set if this process has renamed a temporary file over the file, as the broker does to
    /// install a checked file or a private copy. The counts then include events that the journal
    /// has not noted, so they say nothing about other writers.
    is_uncountable: bool,
}

impl Writes {
    const ANY: Self =
        Self { closes: u32::MAX, arrivals: u32::MAX, attributes: u32::MAX, is_uncountable: true };

    /// Returns whether these observed counts include a write or rename that the journal's `noted`
    /// counts do not, which means that another process wrote the file.
    fn exceed(self, noted: Self) -> bool {
        !self.is_uncountable && (self.closes > noted.closes || self.arrivals > noted.arrivals)
    }

    /// Like `exceed`, for changes of metadata.
    fn exceed_in_attributes(self, noted: Self) -> bool {
        !self.is_uncountable && self.attributes > noted.attributes
    }

    /// Counts the `IN_MOVED_TO` of a file that has just been renamed, and adds the counts of the
    /// file that it `replaced`.
    fn arrive(&mut self, replaced: Self) {
        self.is_uncountable |= replaced.is_uncountable;
        self.closes = self.closes.saturating_add(replaced.closes);
        self.attributes = self.attributes.saturating_add(replaced.attributes);
        self.arrivals = self.arrivals.saturating_add(replaced.arrivals).saturating_add(1);
    }
}

/// What the run has done at one path.
#[derive(Default)]
struct Marks {
    /// The run created or changed the entry.
    is_written: bool,
    /// The run's last action at this path removed the entry or renamed it away.
    is_gone: bool,
    /// The run has removed, moved or replaced whatever was at and beneath this path when it began.
    is_displaced: bool,
    /// Where the entry was when the run began, if the run has moved it here.
    origin: Option<Vec<u8>>,
    writes: Writes,
}

#[derive(Default)]
struct Noted {
    paths: PathTree<Marks>,
    /// Changes in other mounts of the sandbox and in write grants.
    outside: BTreeSet<PathBuf>,
    /// The original paths of files that the run wrote and then removed or replaced. Such a file may
    /// survive, with the run's changes, under another hard link.
    unlinked: HashSet<Vec<u8>>,
    started: HashSet<u64>,
    /// The ids of the commands that have ended, and whose every change has been noted.
    followed: HashSet<u64>,
    has_gaps: bool,
}

/// The changes made through one sandbox, by its commands and by library calls.
pub(crate) struct Journal {
    root: PathBuf,
    noted: Mutex<Noted>,
    events: EventQueue,
}

impl Journal {
    pub(crate) fn new(root: &Path, watcher: &Watcher) -> Self {
        Self { root: root.to_owned(), noted: Mutex::default(), events: watcher.queue() }
    }

    fn noted(&self) -> MutexGuard<'_, Noted> {
        self.noted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether every change is known: each command has ended, and a broker saw all that it changed.
    pub(crate) fn is_complete(&self) -> bool {
        let noted = self.noted();
        !noted.has_gaps && noted.started.is_subset(&noted.followed)
    }

    /// Whether the run may have changed this path outside the root.
    pub(crate) fn may_have_changed(&self, outside: &Path) -> bool {
        let is_complete = self.is_complete();
        let changed = &self.noted().outside;
        !is_complete || changed.len() == MAX_OUTSIDE || changed.contains(outside)
    }

    /// Records that the command `id` has ended and that the broker noted all its changes. `tops`
    /// are the paths at which the command saw the sandbox's mounts. Unless one of them is in the
    /// journal's root, the noted paths do not describe the root, so the journal stays incomplete.
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(crate) fn end_command<'a>(&self, id: u64, mut tops: impl Iterator<Item = &'a Path>) {
        if tops.any(|top| top.starts_with(&self.root)) {
            self.noted().followed.insert(id);
        }
    }

    /// Records one change. Call this after making the change and before returning to whoever
    /// requested it, so that the change's inotify events are read before the next change.
    pub(crate) fn note(&self, touch: Touch<'_>) {
        self.events.drain();
        let noted = &mut *self.noted();
        if noted.paths.len() + noted.unlinked.len() > MAX_PATHS {
            noted.has_gaps = true;
            return;
        }
        match touch {
            Touch::Changed(at) | Touch::Attributes(at) | Touch::Opened(at) | Touch::Held(at) => {
                let Some(node) = self.node(noted, at) else { return };
                let marks = &mut noted.paths[node];
                (marks.is_written, marks.is_gone) = (true, false);
                match touch {
                    Touch::Opened(_) => marks.writes.closes = marks.writes.closes.saturating_add(1),
                    Touch::Attributes(_) => {
                        marks.writes.attributes = marks.writes.attributes.saturating_add(1);
                    }
                    Touch::Held(_) => marks.writes = Writes::ANY,
                    _ => {}
                }
            }
            Touch::Removed(at) => {
                let Some(node) = self.node(noted, at) else { return };
                noted.unlink(node);
                let marks = &mut noted.paths[node];
                (marks.is_gone, marks.is_displaced, marks.origin) = (true, true, None);
            }
            Touch::Renamed(from, to) | Touch::Exchanged(from, to) => {
                let is_exchange = matches!(touch, Touch::Exchanged(..));
                let ends = [from, to].map(|at| self.node(noted, at));
                noted.rename(ends, is_exchange);
            }
        }
    }

    /// Returns the node for `location`, adding it if needed. A path outside the root is recorded in
    /// `outside` instead, and gives `None`.
    fn node(&self, noted: &mut Noted, location: &Path) -> Option<usize> {
        // A location this long was truncated when it was recorded, so the real path is unknown.
        noted.has_gaps |= location.as_os_str().len() >= MAX_RECORDED_PATH;
        let Ok(within) = location.strip_prefix(&self.root) else {
            if noted.outside.len() < MAX_OUTSIDE {
                noted.outside.insert(location.to_owned());
            }
            return None;
        };
        Some(noted.paths.add(0, &path::to_bytes(within)))
    }
}

impl Noted {
    /// Records a rename or exchange between the nodes `ends`, the source and the destination.
    /// `None` stands for a path outside the root.
    fn rename(&mut self, ends: [Option<usize>; 2], is_exchange: bool) {
        let [Some(from), Some(to)] = ends else {
            // An entry moved in from outside may be a whole tree, whose entries have not been
            // noted.
            self.has_gaps |= ends[1].is_some() || (is_exchange && ends[0].is_some());
            if let Some(from) = ends[0] {
                self.paths.clear(from);
                (self.paths[from].is_gone, self.paths[from].is_displaced) = (true, true);
            }
            return;
        };
        if from == to {
            return;
        }
        if !is_exchange {
            self.unlink(to);
        }
        for node in [from, to] {
            self.paths[node].origin = Some(self.origin_of(node));
            self.paths[node].is_displaced = true;
        }
        self.paths.swap(from, to);
        if is_exchange {
            (self.paths[from].writes, self.paths[to].writes) = (Writes::ANY, Writes::ANY);
        } else {
            let replaced = self.paths.clear(to).writes;
            (self.paths[to].is_gone, self.paths[to].is_displaced) = (true, true);
            self.paths[from].is_gone = false;
            self.paths[from].writes.arrive(replaced);
        }
    }

    /// Adds the entry at `node` to `unlinked` if the run has written it and it may predate the run.
    /// Call this before the entry is removed or replaced.
    fn unlink(&mut self, node: usize) {
        let marks = &self.paths[node];
        if marks.is_written && (marks.origin.is_some() || !marks.is_displaced) {
            self.unlinked.insert(self.origin_of(node));
        }
    }

    /// The path that an entry had when the run began, if it existed then.
    fn origin_of(&self, node: usize) -> Vec<u8> {
        let mut parts = Vec::new();
        for (node, name) in self.paths.ancestors(node) {
            let origin = self.paths[node].origin.as_deref();
            parts.push(origin.unwrap_or(name));
            if origin.is_some() {
                break;
            }
        }
        parts.reverse();
        parts.join(&b'/')
    }
}

/// Notes the changes made by library calls. A command's changes are skipped here, since the broker
/// notes them directly, in more detail.
impl Sink for Journal {
    fn record(&self, record: &Record) -> io::Result<()> {
        use Operation::*;
        let (operation, outcome) = (record.operation(), record.outcome());
        let ends = (record.location(), record.destination_location());
        match (record.command_id(), operation, ends) {
            (Some(id), CommandStart, _) if outcome == Outcome::Done => {
                self.noted().started.insert(id);
            }
            (Some(_), ..) => {}
            _ if outcome == Outcome::Refused => {}
            // Even a failed `remove_dir_all` may have removed part of the tree.
            (_, RemoveDirAll, (Some(at), _)) => self.note(Touch::Removed(at)),
            (_, RemoveFile | RemoveDir | Rename | RenameNoreplace, _)
                if outcome != Outcome::Done => {}
            (_, RemoveFile | RemoveDir, (Some(at), _)) => self.note(Touch::Removed(at)),
            (_, Rename | RenameNoreplace, (Some(from), Some(to))) => {
                self.note(Touch::Renamed(from, to));
            }
            (_, Write | Create | OpenWith, (Some(at), _)) => self.note(Touch::Opened(at)),
            (_, Copy, (_, Some(to))) => self.note(Touch::Held(to)),
            (_, CreateDirAll, (Some(at), _)) => {
                let made = at.ancestors().take_while(|dir| *dir != self.root);
                made.for_each(|dir| self.note(Touch::Changed(dir)));
            }
            (_, Restore, (Some(at), _)) => {
                [Touch::Removed(at), Touch::Held(at)].into_iter().for_each(|it| self.note(it));
            }
            (_, _, (first, second)) => {
                first.into_iter().chain(second).for_each(|at| self.note(Touch::Held(at)));
            }
        }
        Ok(())
    }
}
