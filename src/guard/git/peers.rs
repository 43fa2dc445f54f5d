//! Keeping the guards of one directory in step, when they belong to different processes.
//!
//! Otherwise one command could create `config` while another completes the git directory around it,
//! and each guard would find its own command's change harmless.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::vfs::{LockFile, LockKind};

#[derive(Debug)]
pub(super) struct Peers {
    lock: LockFile,
    /// How many threads hold `lock`. The opened root's `guard_lock` ensures that all want one kind.
    holders: Mutex<usize>,
    /// Whether the change in progress makes the peers' caches stale.
    has_news: AtomicBool,
}

/// Releases one thread's share of the lock when dropped.
#[derive(Debug)]
pub(super) struct PeerLock<'a>(&'a Peers);

impl Peers {
    /// Opens the lock now, since the thread that reviews a command's changes has only its rights.
    pub(super) fn of(root: &Path) -> Self {
        Self { lock: LockFile::open(root), holders: Mutex::new(0), has_news: false.into() }
    }

    fn holders(&self) -> MutexGuard<'_, usize> {
        self.holders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn lock(&self, kind: LockKind) -> io::Result<PeerLock<'_>> {
        *self.holders() += 1;
        let held = PeerLock(self);
        self.lock.lock(kind).map(|()| held)
    }

    /// Makes [`Self::generation`] change for every peer, once the change in progress has been made.
    pub(super) fn announce(&self) {
        self.has_news.store(true, SeqCst);
    }

    /// A random number that is replaced whenever a repository may have been made or moved.
    pub(super) fn generation(&self) -> [u8; 8] {
        #[cfg_attr(not(unix), expect(unused_mut))]
        let mut number = [0; 8];
        #[cfg(unix)]
        self.lock.file().map(|file| rustix::io::pread(file, &mut number, 0));
        number
    }
}

impl Drop for PeerLock<'_> {
    fn drop(&mut self) {
        let Self(peers) = self;
        #[cfg(unix)]
        if let Some(file) = peers.lock.file().filter(|_| peers.has_news.swap(false, SeqCst)) {
            let number = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
            let _ = rustix::io::pwrite(file, &number.to_ne_bytes(), 0);
        }
        let mut holders = peers.holders();
        *holders -= 1;
        if *holders == 0 {
            peers.lock.unlock();
        }
    }
}
