//! A log of every change to some volumes, from which `testing::crash` builds crash states.

use std::io::{PipeReader, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::Volumes;
use super::imports::Imports;
use super::names::DirName;
use super::volume::VolumeState;
use crate::ErrorKind;
use crate::error::Cause;
use crate::metadata::FileId;
use crate::tree::{Body, Ino, Inode, InodeTree, NAME_COST, Name};
use crate::vfs::Vfs;

/// The most memory that a log may stand for.
const MAX_COST: u64 = 1 << 30;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Synced {
    All,
    /// All but the mode and the extended attributes.
    Data,
    /// Every inode of the volume, as by `sync` or `syncfs`.
    Volume,
}

/// What a call that succeeded did to one inode.
#[derive(Clone)]
pub(crate) enum LoggedChange {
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
        data: Arc<[u8]>,
    },
    SetLen(u64),
    /// It now has this inode's mode, times and extended attributes.
    SetAttributes(Box<Inode>),
    Sync(Synced),
    /// A sync failed, and the data that it should have written will never be.
    FailedSync,
}

#[derive(Clone)]
pub(crate) enum Event {
    /// `volume` is an index into the recording's trees.
    Change { volume: usize, ino: Ino, change: LoggedChange },
    /// The workload has promised something, which the label describes.
    Mark(Arc<[u8]>),
}

#[derive(Default)]
struct Events {
    list: Vec<Event>,
    cost: u64,
    /// Non-blocking pipes whose contents become marks.
    pipes: Vec<Arc<PipeReader>>,
}

/// Shared by the volumes, so that their events have one order. It is locked after a volume.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Events>>);

impl Events {
    fn push(&mut self, event: Event) {
        self.cost += match &event {
            Event::Change { change: LoggedChange::Write { data, .. }, .. } | Event::Mark(data) => {
                NAME_COST / 4 + data.len() as u64
            }
            Event::Change { .. } => NAME_COST,
        };
        if self.cost > MAX_COST { self.list = Vec::new() } else { self.list.push(event) }
    }

    /// Makes a mark of what each pipe holds.
    fn drain_pipes(&mut self) {
        for pipe in self.pipes.clone() {
            let mut text = Vec::new();
            // The read ends with `EAGAIN`. No pipe holds more than this limit, which stops an endless writer.
            _ = (&*pipe).take(1 << 20).read_to_end(&mut text);
            if !text.is_empty() {
                self.push(Event::Mark(text.into()));
            }
        }
    }
}

impl Log {
    /// Locks the log. The pipes are drained first, so that text which was written to one before a
    /// change is recorded before that change.
    fn events(&self) -> MutexGuard<'_, Events> {
        let mut events = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        events.drain_pipes();
        events
    }

    pub(crate) fn push(&self, event: Event) {
        self.events().push(event);
    }

    /// Returns a pipe whose contents become marks.
    #[cfg(unix)]
    pub(crate) fn pipe(&self) -> std::io::Result<std::io::PipeWriter> {
        use rustix::event::{PollFd, PollFlags, poll};
        let (reader, writer) = std::io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        let (reader, log) = (Arc::new(reader), Arc::downgrade(&self.0));
        self.events().pipes.push(reader.clone());
        // This thread keeps a writer from blocking on a full pipe between two changes.
        std::thread::Builder::new().spawn(move || {
            let mut ready = [PollFd::new(&reader, PollFlags::IN)];
            while rustix::io::retry_on_intr(|| poll(&mut ready, None)).is_ok()
                && ready[0].revents().contains(PollFlags::IN)
                && let Some(log) = log.upgrade()
            {
                drop(Log(log).events());
            }
        })?;
        Ok(writer)
    }
}

/// A volume's connection to a log.
pub(super) struct Tap {
    log: Weak<Mutex<Events>>,
    /// The volume's index in the log's events.
    index: usize,
    /// The tree when the recording began, with all that an overlay has imported since.
    pub(super) start: InodeTree,
}

impl Tap {
    pub(super) fn is_open(&self) -> bool {
        self.log.strong_count() > 0
    }
}

impl VolumeState {
    #[inline]
    pub(super) fn record(&self, ino: Ino, change: impl Fn() -> LoggedChange) {
        for tap in &self.taps {
            let Some(log) = tap.log.upgrade() else { continue };
            Log(log).push(Event::Change { volume: tap.index, ino, change: change() });
        }
    }

    /// Records the inode as it now is, without its contents or entries.
    pub(super) fn record_inode(&self, ino: Ino, change: fn(Box<Inode>) -> LoggedChange) {
        let Some(inode) = self.taps.first().and_then(|_| self.tree.find(ino)) else { return };
        let body = match &inode.body {
            Body::File(_) => Body::File(Default::default()),
            Body::Dir { parent, .. } => Body::empty_dir(*parent),
            other => other.clone(),
        };
        self.record(ino, || change(Box::new(Inode { body: body.clone(), ..inode.clone() })));
    }
}

impl Volumes {
    /// Records that a sync of the file `id` has failed. A file on disk is ignored.
    pub(crate) fn record_failed_sync(&self, id: FileId) {
        let Some(volume) = self.get(id.volume) else { return };
        let state = volume.lock();
        let mut candidates = state.held.keys().copied();
        if let Some(ino) = candidates.find(|&ino| volume.id_of(&state, ino) == id) {
            state.record(ino, || LoggedChange::FailedSync);
        }
    }
}

#[derive(Clone)]
pub(crate) struct VolumeRecording {
    /// Each volume at the start, but with the clock and the next inode number of the end.
    pub(crate) trees: Vec<InodeTree>,
    pub(crate) events: Vec<Event>,
    imports: Vec<Imports>,
}

impl VolumeRecording {
    /// A recording of one volume that is not an overlay.
    pub(crate) fn of_tree(tree: InodeTree, events: Vec<Event>) -> Self {
        Self { trees: vec![tree], events, imports: vec![Imports::default()] }
    }

    /// Like [`Volumes::fork`], where the copies hold `trees`, which are states of this recording.
    pub(crate) fn fork(
        &self,
        volumes: &Volumes,
        vfs: &Vfs,
        trees: &[InodeTree],
    ) -> Result<(Vfs, Volumes), Cause> {
        volumes.fork_with(vfs, |index, state| VolumeState {
            imports: self.imports[index].clone(),
            ..state.holding(trees[index].clone())
        })
    }
}

/// A recording in progress. It ends when this and every clone of its log have been dropped.
#[derive(Clone)]
pub(crate) struct Recorder {
    pub(crate) log: Log,
    volumes: Volumes,
}

impl Recorder {
    pub(crate) fn start(volumes: &Volumes) -> Self {
        let log = Log::default();
        for (index, volume) in volumes.iter().enumerate() {
            let mut state = volume.lock();
            let tap = Tap { log: Arc::downgrade(&log.0), index, start: state.tree.clone() };
            state.taps.retain(Tap::is_open);
            state.taps.push(tap);
        }
        Self { log, volumes: volumes.clone() }
    }

    /// All that has been recorded so far.
    pub(crate) fn recording(&self) -> Result<VolumeRecording, Cause> {
        // The events are read first, so that the trees have every import that the events refer to.
        let (events, cost) = {
            let events = self.log.events();
            (events.list.clone(), events.cost)
        };
        if cost > MAX_COST {
            let why = "more than 1 GiB of changes were made, which is too much to record";
            return Err(Cause::new(ErrorKind::FileTooLarge, why));
        }
        let starts = self.volumes.iter().filter_map(|volume| {
            let state = volume.lock();
            let tap = state.taps.iter().find(|tap| tap.log.as_ptr() == Arc::as_ptr(&self.log.0))?;
            Some((tap.start.clone().with_counters_of(&state.tree), state.imports.clone()))
        });
        let (trees, imports) = starts.unzip();
        Ok(VolumeRecording { trees, events, imports })
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}
