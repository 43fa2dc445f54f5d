//! Starting and finishing a recording of some volumes.

use std::io;
use std::sync::Arc;

use super::dir::MemoryDir;
use super::image::Forks;
use super::log::{Event, Log};
use super::tree::Tree;
use super::volume::Volume;
use crate::vfs::backend::DirRef;

pub(crate) struct Recording {
    /// Each volume at the start, but with the clock and the next inode number of the end.
    pub(crate) trees: Vec<Tree>,
    pub(crate) events: Vec<Event>,
}

/// A recording in progress, with each volume's tree at the start.
pub(crate) struct Recorder {
    log: Log,
    volumes: Vec<(Arc<Volume>, Tree)>,
}

impl Recorder {
    /// Records the copies in `forks`, in the order in which they were made.
    pub(crate) fn start(forks: &Forks) -> Self {
        let log = Log::default();
        let volumes = forks.copies().enumerate().map(|(index, volume)| {
            let mut state = volume.lock();
            state.log = Some((log.clone(), index));
            (Arc::clone(volume), state.tree.clone())
        });
        Self { volumes: volumes.collect(), log }
    }

    pub(crate) fn log(&self) -> Log {
        self.log.clone()
    }

    pub(crate) fn finish(self) -> Recording {
        let trees = self.volumes.into_iter().map(|(volume, start)| {
            let mut state = volume.lock();
            state.log = None;
            start.with_counters_of(&state.tree)
        });
        Recording { trees: trees.collect(), events: std::mem::take(&mut self.log.events()) }
    }
}

impl Forks {
    /// [`Self::of`], where each volume's copy holds the next of `trees`.
    pub(crate) fn holding(
        &mut self,
        dir: &MemoryDir,
        trees: &mut impl Iterator<Item = Tree>,
    ) -> io::Result<DirRef> {
        self.made_by(dir, |_| trees.next().ok_or(io::ErrorKind::NotFound.into()))
    }
}
