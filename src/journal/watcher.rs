//! Counts the writes that all processes make to the tree during a run.
//!
//! inotify does not say who wrote. But each open for writing ends in one `IN_CLOSE_WRITE`, each rename
//! gives one `IN_MOVED_TO`, and each change of a mode, an owner or an attribute gives one `IN_ATTRIB`.
//! So a file with more of those than the journal has noted was also changed by someone else.

use super::Writes;
use super::path_tree::PathTree;

/// What the watcher saw at one path.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    pub(super) writes: Writes,
    /// Whether events at and beneath this directory were lost, because inotify was at one of its limits.
    pub(super) is_unwatched: bool,
    /// Whether the file was already in a new directory when the watch on that directory began.
    pub(super) predates_watch: bool,
}

#[derive(Default)]
pub(crate) struct Observed(pub(super) PathTree<Seen>);

impl Observed {
    /// Returns whether a process outside the run wrote a file at or beneath the watcher's node
    /// `top`. `noted` is the node for the same path in the journal's `paths`, if there is one.
    pub(super) fn has_other_writer_in(
        &self,
        top: usize,
        paths: &PathTree<super::Marks>,
        noted: Option<usize>,
    ) -> bool {
        let mut pending = vec![(top, noted)];
        while let Some((node, noted)) = pending.pop() {
            let own = noted.map(|noted| paths[noted].writes).unwrap_or_default();
            if self.0[node].writes.exceed(own) {
                return true;
            }
            let in_journal = |name| noted.and_then(|dir| paths.child(dir, name));
            pending.extend(self.0.children(node).map(|(name, child)| (child, in_journal(name))));
        }
        false
    }
}

#[cfg(target_os = "linux")]
pub(crate) use super::inotify::{EventQueue, Watcher};

/// Stands in for the watcher on systems without inotify, where no command has a broker either.
#[cfg(not(target_os = "linux"))]
pub(crate) struct Watcher;

#[cfg(not(target_os = "linux"))]
pub(crate) struct EventQueue;

#[cfg(not(target_os = "linux"))]
impl Watcher {
    pub(crate) fn start(_: &std::path::Path, _: Vec<Vec<u8>>) -> Self {
        Self
    }

    pub(crate) fn queue(&self) -> EventQueue {
        EventQueue
    }

    pub(crate) fn stop(self) -> Observed {
        Observed::default()
    }
}

#[cfg(not(target_os = "linux"))]
impl EventQueue {
    pub(super) fn drain(&self) {}
}
