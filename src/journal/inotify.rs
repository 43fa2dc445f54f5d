//! The [watcher](super::watcher) on Linux.

#![allow(clippy::disallowed_methods, reason = "inotify takes host paths; only names are read")]

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::SystemTime;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, retry_on_intr};

use super::path_tree::PathTree;
use super::watcher::{Observed, Seen};
use super::{MAX_PATHS, open_files};
use crate::vfs::{is_own_temp_name, path};

/// The watcher's thread reads events in batches, so that a busy command does not wake it for each.
const BATCH_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// Counts the inotify events in a tree until it is stopped or dropped. It holds `None` if inotify
/// or the thread could not be started, and then reports the whole tree as unwatched.
pub(crate) struct Watcher(Option<WatcherThread>);

struct WatcherThread {
    inotify: Arc<Inotify>,
    began: SystemTime,
    /// Writing to this pipe or closing it ends the thread.
    stop: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

/// Lets the journal read the pending inotify events before the run's call that caused them returns.
///
/// The kernel merges identical events that are adjacent in the queue. If the queue were not
/// drained, two writes by the run could count as one, and the shortfall would hide a write by
/// another process. Draining also adds the watch on a new directory before the run writes in it.
pub(crate) struct EventQueue(Weak<Inotify>);

struct Inotify {
    fd: OwnedFd,
    counter: Mutex<EventCounter>,
}

struct EventCounter {
    root: PathBuf,
    paths: PathTree<Seen>,
    /// Maps each watch descriptor to its directory's node in `paths`.
    watches: HashMap<i32, usize>,
    max_watches: usize,
    moving: Option<MovedFrom>,
    /// How many entries have been moved out of the watched directories.
    departures: u32,
}

/// The latest `IN_MOVED_FROM`, kept to be paired with the `IN_MOVED_TO` that has the same cookie.
struct MovedFrom {
    cookie: u32,
    node: usize,
    name: Vec<u8>,
}

impl Watcher {
    /// Starts watching the directories `dirs`, which are relative to the host path `root`.
    /// Directories that are later created in them are watched too.
    pub(crate) fn start(root: &Path, dirs: Vec<Vec<u8>>) -> Self {
        Self(WatcherThread::start(root, dirs).ok())
    }

    pub(crate) fn queue(&self) -> EventQueue {
        EventQueue(self.0.as_ref().map(|it| Arc::downgrade(&it.inotify)).unwrap_or_default())
    }

    pub(crate) fn stop(self) -> Observed {
        Observed(self.0.and_then(WatcherThread::stop).unwrap_or_else(|| {
            let mut paths = PathTree::<Seen>::default();
            paths[0].is_unwatched = true;
            paths
        }))
    }
}

impl EventQueue {
    pub(super) fn drain(&self) {
        self.0.upgrade().inspect(|inotify| inotify.drain());
    }
}

/// Returns half of the user's limit on inotify watches. The rest is left for other programs, such
/// as the user's editor.
fn max_watches() -> usize {
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
    limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(8192) / 2
}

impl WatcherThread {
    fn start(root: &Path, mut dirs: Vec<Vec<u8>>) -> io::Result<Self> {
        let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (paths, watches, moving, departures) = Default::default();
        let mut counter = EventCounter {
            root: root.into(),
            paths,
            watches,
            max_watches: max_watches(),
            moving,
            departures,
        };
        dirs.sort_by_key(|dir| path::names(dir).count());
        for dir in &dirs {
            let node = counter.paths.add(0, dir);
            counter.watch(&fd, node);
        }
        let inotify = Arc::new(Inotify { fd, counter: counter.into() });
        let ((stopped, stop), shared) = (io::pipe()?, inotify.clone());
        let thread = std::thread::Builder::new().name("watcher".into());
        let thread = thread.spawn(move || shared.drain_until(&stopped))?;
        Ok(Self { inotify, began: SystemTime::now(), stop, thread })
    }

    fn stop(mut self) -> Option<PathTree<Seen>> {
        self.stop.write_all(&[0]).ok()?;
        self.thread.join().ok()?.ok()?;
        // A writer that still has its file open has caused no `IN_CLOSE_WRITE` yet, so look for
        // such writers in `/proc`. Drain the queue after that search, so that a writer that closes
        // its file during the search is still counted.
        let root = self.inotify.counter().root.clone();
        let still_open = open_files::written_beneath(&root, self.began);
        self.inotify.drain();
        let mut paths = std::mem::take(&mut self.inotify.counter().paths);
        for path in still_open {
            let node = paths.add(0, &path);
            paths[node].writes.closes = paths[node].writes.closes.saturating_add(1);
        }
        Some(paths)
    }
}

impl Inotify {
    fn counter(&self) -> MutexGuard<'_, EventCounter> {
        self.counter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn drain_until(&self, stopped: &PipeReader) -> io::Result<()> {
        loop {
            let mut polled =
                [PollFd::new(stopped, PollFlags::IN), PollFd::new(&self.fd, PollFlags::IN)];
            retry_on_intr(|| poll(&mut polled, None))?;
            if retry_on_intr(|| poll(&mut polled[..1], Some(&BATCH_INTERVAL)))? > 0 {
                return Ok(());
            }
            self.drain();
        }
    }

    fn drain(&self) {
        let (mut counter, mut buffer) = (self.counter(), [MaybeUninit::uninit(); 8192]);
        let mut events = inotify::Reader::new(&self.fd, &mut buffer);
        while let Ok(event) = events.next() {
            // A lost event may be a rename, after which the counts would be at the wrong paths. So
            // stop counting, and report the whole tree as unwatched.
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) || counter.paths.len() > MAX_PATHS
            {
                counter.paths[0].is_unwatched = true;
                counter.watches.clear();
            }
            counter.count(&self.fd, &event);
        }
    }
}

/// Returns whether a rename from the name `from` to `to` installs one of this library's temporary
/// files, and so causes events that the journal has not noted.
fn is_unexplained(from: &[u8], to: &[u8]) -> bool {
    // Git itself replaces `index` and `config` by a rename, which the journal notes. The guard's
    // checked copy causes the same events as that rename, so the counts still match.
    is_own_temp_name(from)
        || (from.starts_with(b".beneath-checked-") && !matches!(to, b"index" | b"config"))
}

impl EventCounter {
    /// Watches the new directory `top`, and any subdirectories that were created before the watch
    /// was added.
    fn watch_tree(&mut self, inotify: &OwnedFd, top: usize) {
        let mut pending = vec![top];
        while let Some(dir) = pending.pop() {
            let listed = self.watch(inotify, dir).and_then(|host| std::fs::read_dir(host).ok());
            for entry in listed.into_iter().flatten().flatten() {
                let node = self.paths.add(dir, entry.file_name().as_encoded_bytes());
                match entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                    true => pending.push(node),
                    false => self.paths[node].predates_watch = true,
                }
            }
        }
    }

    /// Adds a watch on `dir`. Returns the directory's host path, or `None` if no new watch was
    /// added.
    fn watch(&mut self, inotify: &OwnedFd, dir: usize) -> Option<PathBuf> {
        let names = Vec::from_iter(self.paths.ancestors(dir).map(|(_, name)| name));
        // Do not spend watches on `.git/objects`, since git never rewrites an object.
        if names.windows(2).any(|pair| pair == [&b"objects"[..], &b".git"[..]]) {
            return None;
        }
        let mut host = self.root.clone();
        host.extend(names.into_iter().rev().map(path::to_os));
        let events =
            WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | WatchFlags::CREATE | WatchFlags::ATTRIB;
        let flags = events | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        let added = match self.watches.len() < self.max_watches {
            true => inotify::add_watch(inotify, &host, flags),
            false => Err(Errno::NOSPC),
        };
        self.paths[dir].is_unwatched |= matches!(added, Err(Errno::NOSPC | Errno::NOMEM));
        // For a directory that is already watched, `inotify_add_watch` returns the existing
        // descriptor.
        let descriptor = added.ok().filter(|descriptor| !self.watches.contains_key(descriptor))?;
        self.watches.insert(descriptor, dir);
        Some(host)
    }

    fn count(&mut self, inotify: &OwnedFd, event: &inotify::Event<'_>) {
        let has = |flags| event.events().contains(flags);
        if has(ReadFlags::IGNORED) {
            self.watches.remove(&event.wd());
        }
        let (Some(&dir), Some(name)) = (self.watches.get(&event.wd()), event.file_name()) else {
            return;
        };
        let node = self.paths.add(dir, name.to_bytes());
        let writes = &mut self.paths[node].writes;
        if has(ReadFlags::CLOSE_WRITE) {
            writes.closes = writes.closes.saturating_add(1);
        } else if has(ReadFlags::ATTRIB) {
            writes.attributes = writes.attributes.saturating_add(1);
        } else if has(ReadFlags::CREATE | ReadFlags::ISDIR) {
            self.watch_tree(inotify, node);
        } else if has(ReadFlags::MOVED_FROM) {
            // Park the entry's node under a name that no file can have, and leave an empty node at
            // the old path. An `IN_MOVED_TO` follows only if the destination is watched.
            // An entry that has left the tree keeps its node, since it also keeps its watches.
            self.departures += u32::from(self.moving.is_some());
            let limbo = self.paths.add(0, format!("\0{}", self.departures).as_bytes());
            self.paths.clear(limbo);
            self.paths.swap(node, limbo);
            self.moving =
                Some(MovedFrom { cookie: event.cookie(), node, name: name.to_bytes().into() });
        } else if has(ReadFlags::MOVED_TO) {
            let replaced = self.paths.clear(node).writes;
            let source = self.moving.take_if(|from| from.cookie == event.cookie());
            let moved = source.as_ref().map_or(node, |from| from.node);
            self.paths[moved].writes.is_uncountable |=
                source.is_some_and(|from| is_unexplained(&from.name, name.to_bytes()));
            self.paths.swap(moved, node);
            self.paths[moved].writes.arrive(replaced);
            if has(ReadFlags::ISDIR) {
                self.watch_tree(inotify, moved);
            }
        }
    }
}
