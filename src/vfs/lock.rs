//! Locks that keep the result of a policy check valid until the checked system call has been made.
//!
//! A handle with no rule and no quota locks only names, which is needed for moves between handles.
//! Each lock covers one name, one file or one subtree, so unrelated work never waits. Locks are
//! granted in order of arrival, and must be taken in the order of this list.
//!
//! - **Level 0:** an opened root's `guard_lock`. Any change under a guard holds it across the
//!   guard's review and the change itself. The guard's own lock against other processes comes next,
//!   and then the `host_lock` of a file whose hard links are being replaced.
//! - **Level 1:** [`RenameLock`], exclusive. Moving a directory under rules holds it across the
//!   checks and the rename.
//! - **Level 2:** [`RenameLock`], shared. Any operation under a rule's closure holds it across one
//!   system call.
//! - **Level 3:** [`Key::Name`], taken in key order. It is held across a call that removes, renames
//!   or links a name, and while a file's names are counted.
//! - **Level 3:** [`Key::Size`]. Under `max_file_size`, it is held across one call that uses a
//!   file's offset or length, or across the restore of that file. Under `max_usage`, it is held
//!   while an extended attribute is set.
//! - **Level 4:** a tracked file's mutex, in `ops::usage`. Under `max_usage`, it is held across a
//!   call that resizes or unlinks the file.
//! - **Level 5:** the mutexes in this file, and an in-memory volume's mutex. They are never held
//!   across a system call.
//!
//! No audit sink runs under a lock, and `fsync` runs only under the locks of level 0. A rule's
//! closure may run under the exclusive [`RenameLock`], but under none of the locks that come after
//! it.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use smallvec::SmallVec;

use super::path;
use super::policy::fold_case;
use crate::metadata::FileId;

/// The requests for a lock, both granted and waiting, in order of arrival.
#[derive(Debug)]
struct Queue<R> {
    state: Mutex<QueueState<R>>,
    released: Condvar,
}

#[derive(Debug)]
struct QueueState<R> {
    tickets: Vec<Ticket<R>>,
    next_number: u64,
}

#[derive(Debug)]
struct Ticket<R> {
    number: u64,
    is_granted: bool,
    request: R,
}

/// Removes its ticket from the queue when dropped, which releases the lock.
struct QueueGuard<'a, R> {
    queue: &'a Queue<R>,
    number: u64,
}

impl<R> Queue<R> {
    const fn new() -> Self {
        let state = QueueState { tickets: Vec::new(), next_number: 0 };
        Self { state: Mutex::new(state), released: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, QueueState<R>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a ticket for `request` to the queue, and waits until `blocks(other, own)` is false for
    /// every `other` ticket, where `own` is the new ticket. If `blocks` returns an error, removes
    /// the ticket and returns that error.
    fn acquire<E>(
        &self,
        request: R,
        blocks: impl Fn(&Ticket<R>, &Ticket<R>) -> Result<bool, E>,
    ) -> Result<QueueGuard<'_, R>, E> {
        // `guard` is declared before `state`, so that on an error it is dropped after the mutex is
        // released. Its `drop` locks the same mutex.
        let mut guard = QueueGuard { queue: self, number: 0 };
        let mut state = self.state();
        let number = state.next_number;
        (guard.number, state.next_number) = (number, number + 1);
        state.tickets.push(Ticket { number, is_granted: false, request });
        loop {
            let index = state.tickets.partition_point(|ticket| ticket.number < number);
            let own = &state.tickets[index];
            let mut others = state.tickets.iter().filter(|other| other.number != number);
            if !others.try_fold(false, |blocked, other| Ok(blocked | blocks(other, own)?))? {
                state.tickets[index].is_granted = true;
                return Ok(guard);
            }
            #[cfg(feature = "testing")]
            if let Some(wait) = wait_hook() {
                drop(state);
                wait();
                state = self.state();
                continue;
            }
            state = self.released.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl<R> Drop for QueueGuard<'_, R> {
    fn drop(&mut self) {
        let mut state = self.queue.state();
        state.tickets.retain(|ticket| ticket.number != self.number);
        if state.tickets.iter().any(|ticket| !ticket.is_granted) {
            self.queue.released.notify_all();
        }
    }
}

#[cfg(feature = "testing")]
thread_local! {
    static WAIT_HOOK: Cell<Option<fn()>> = const { Cell::new(None) };
}

/// Returns the function, if any, that this thread calls instead of sleeping when a lock is busy.
/// Race tests run one thread at a time, and use this hook to switch to another thread, so that the
/// lock's holder can release it.
#[cfg(feature = "testing")]
pub(crate) fn wait_hook() -> Option<fn()> {
    WAIT_HOOK.get()
}

/// Sets this thread's wait hook, and returns the previous hook.
#[cfg(feature = "testing")]
pub(crate) fn set_wait_hook(hook: Option<fn()>) -> Option<fn()> {
    WAIT_HOOK.replace(hook)
}

/// Locks a mutex that is held across a backend call. The scheduler for race tests may pause the
/// holder during that call, so in a test this calls the wait hook instead of blocking.
pub(super) fn lock_across_calls<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    #[cfg(feature = "testing")]
    while let Some(wait) = wait_hook() {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(std::sync::TryLockError::Poisoned(error)) => return error.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => wait(),
        }
    }
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Identifies what a lock protects. Keys are based on inodes, not paths, so one lock covers all the
/// sandboxes in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    /// Locks one name in the directory `dir`, so that no other thread replaces the entry between
    /// its policy check and the rename or removal.
    Name { dir: FileId, name_hash: u64 },
    /// Locks a file's length and offset, so that no other thread changes them between the quota
    /// check for a write and the write itself.
    Size(FileId),
}

impl Key {
    /// Returns the key for `name` in `dir`. Names that a filesystem may treat as equal, such as `a`
    /// and `A`, get the same key.
    pub(super) fn name(dir: FileId, name: &[u8]) -> Self {
        let name_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(fold_case(name));
        Self::Name { dir, name_hash }
    }

    pub(super) fn lock(self) -> impl Sized {
        const SHARDS: usize = 64;
        static QUEUES: [Queue<Key>; SHARDS] = [const { Queue::new() }; SHARDS];
        let shard = match self {
            Self::Name { dir, name_hash } => dir.ino ^ name_hash,
            Self::Size(file) => file.ino,
        };
        let Ok(guard) = QUEUES[shard as usize % SHARDS].acquire(self, |other, own| {
            let is_ahead = other.number < own.number && other.request == own.request;
            Ok::<_, std::convert::Infallible>(is_ahead)
        });
        guard
    }

    pub(super) fn lock_with(self, other: Self) -> impl Sized {
        let first = self.min(other).lock();
        (first, (self != other).then(|| self.max(other).lock()))
    }
}

/// Keeps paths beneath one opened root from changing while they are in use. A rule's closure
/// decides by path, so its answer is no longer valid once an ancestor directory has moved. The
/// Linux counterpart is `rename_lock`.
#[derive(Debug)]
pub(super) struct RenameLock {
    queue: Queue<Claim>,
    moves: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// The holder is using the locked paths, so no other thread may move a directory above them.
    Shared,
    /// The holder is moving a directory, so no other thread may use anything at or beneath the
    /// locked paths.
    Exclusive,
}

#[derive(Debug)]
struct Claim {
    mode: Mode,
    /// The locked paths, relative to the opened root and case-folded.
    paths: SmallVec<[Vec<u8>; 2]>,
    thread: ThreadId,
}

impl Claim {
    fn excludes(&self, other: &Self) -> bool {
        let covers = |path: &Vec<u8>| self.paths.iter().any(|top| path::is_within(path, top));
        self.mode == Mode::Exclusive && other.paths.iter().any(covers)
    }
}

thread_local! {
    /// How many exclusive locks this thread holds.
    static MOVES_IN_PROGRESS: Cell<u32> = const { Cell::new(0) };
}

impl RenameLock {
    pub(super) fn new() -> Self {
        Self { queue: Queue::new(), moves: AtomicU64::new(0) }
    }

    /// Returns how many directories have been moved. A resolved path is still valid as long as this
    /// count has not changed.
    #[inline]
    pub(super) fn moves(&self) -> u64 {
        self.moves.load(Ordering::Acquire)
    }

    /// Locks `paths` in the given mode.
    ///
    /// A closure from `Policy::rule` may call the sandbox while its own thread holds the exclusive
    /// lock for a move. To avoid deadlock, such a nested call does not wait behind requests that
    /// are only queued, and fails with `ResourceBusy` instead of waiting for another thread's move.
    pub(super) fn lock(
        &self,
        mode: Mode,
        paths: impl IntoIterator<Item = Vec<u8>>,
    ) -> io::Result<RenameGuard<'_>> {
        let paths = paths.into_iter().map(|path| fold_case(&path)).collect();
        let is_nested = MOVES_IN_PROGRESS.get() > 0;
        let claim = Claim { mode, paths, thread: thread::current().id() };
        let ticket = self.queue.acquire(claim, |other, own| {
            let (theirs, ours) = (&other.request, &own.request);
            if !(theirs.excludes(ours) || ours.excludes(theirs)) {
                return Ok(false);
            }
            // A `Policy::rule` closure may use the directory that its own thread is moving. It may
            // not move anything inside that directory, because the contents have already been
            // checked. One nested exclusive lock is allowed: `RENAME_EXCHANGE` locks the same two
            // paths a second time, in reverse order.
            let is_same_move = || ours.paths.iter().rev().eq(&theirs.paths);
            let is_harmless = [ours.mode, theirs.mode].contains(&Mode::Shared) || is_same_move();
            if theirs.thread == ours.thread && is_harmless {
                return Ok(false);
            }
            if is_nested && other.is_granted && theirs.mode == Mode::Exclusive {
                let why = "that directory is being moved";
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, why));
            }
            Ok(other.is_granted || (!is_nested && other.number < own.number))
        })?;
        let moves = (mode == Mode::Exclusive).then_some(&self.moves);
        MOVES_IN_PROGRESS.set(MOVES_IN_PROGRESS.get() + u32::from(moves.is_some()));
        Ok(RenameGuard { moves, _ticket: ticket, _same_thread: PhantomData })
    }
}

pub(super) struct RenameGuard<'a> {
    /// The counter to increment on drop. It is set only for an exclusive lock.
    moves: Option<&'a AtomicU64>,
    _ticket: QueueGuard<'a, Claim>,
    _same_thread: PhantomData<*const ()>,
}

impl Drop for RenameGuard<'_> {
    fn drop(&mut self) {
        if let Some(moves) = self.moves {
            moves.fetch_add(1, Ordering::Release);
            MOVES_IN_PROGRESS.set(MOVES_IN_PROGRESS.get() - 1);
        }
    }
}
