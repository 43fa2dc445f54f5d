//! A log of every change to some volumes, from which `testing::crash` builds crash states.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::dir::MemoryDir;
use super::image::Forks;
use super::journal::Synced;
use super::names::DirName;
use super::tree::{Body, Ino, Inode, Name, Tree};
use super::volume::{State, Volume};
use crate::vfs::backend::DirRef;

/// A name in a directory.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) dir: Ino,
    pub(crate) name: Name,
}

impl From<DirName<'_>> for Link {
    fn from(at: DirName<'_>) -> Self {
        Self { dir: at.dir, name: at.name.into() }
    }
}

/// What a call that succeeded did to one inode.
pub(crate) enum Change {
    /// It was made, with no name yet.
    New(Box<Inode>),
    Link(Link),
    Unlink(Link),
    Rename {
        from: Link,
        to: Link,
        replaced: Option<Ino>,
    },
    Write {
        offset: u64,
        data: Box<[u8]>,
    },
    SetLen(u64),
    /// It now has this inode's mode, times and extended attributes.
    SetAttributes(Box<Inode>),
    Sync(Synced),
    /// A sync failed, and the data that it should have written will never be.
    FailedSync,
}

pub(crate) enum Event {
    /// `volume` is an index into [`Recording::trees`].
    Change {
        volume: usize,
        ino: Ino,
        change: Change,
    },
    Mark,
}

/// Shared by the volumes, so that their events have one order. It is locked after a volume.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<Event>>>);

impl Log {
    fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn mark(&self) {
        self.events().push(Event::Mark);
    }
}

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

impl State {
    #[inline]
    pub(super) fn record(&self, ino: Ino, change: impl FnOnce() -> Change) {
        if let Some((log, volume)) = &self.log {
            log.events().push(Event::Change { volume: *volume, ino, change: change() });
        }
    }

    /// Records the inode as it now is, without its contents or entries.
    pub(super) fn record_inode(&self, ino: Ino, change: fn(Box<Inode>) -> Change) {
        let Some(inode) = self.log.as_ref().and_then(|_| self.tree.find(ino)) else { return };
        let body = match &inode.body {
            Body::File(_) => Body::File(Default::default()),
            Body::Dir { parent, .. } => Body::empty_dir(*parent),
            other => other.clone(),
        };
        self.record(ino, || change(Box::new(Inode { body, ..inode.clone() })));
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
