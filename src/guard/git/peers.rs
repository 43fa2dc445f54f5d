//! Synchronizes a guard with its *peers*: the other guards of the same root, in any process.
//!
//! Without a common lock, one command could create `config` in a directory while another command
//! turns that directory into a git directory. Each guard would find its own command's change
//! harmless, and `config` would never be checked.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::vfs::{LockFile, LockKind};

#[derive(Debug)]
pub(super) struct Peers {
    lock: LockFile,
    /// The number of threads that hold or are waiting for `lock`. Each of them already holds the
    /// opened root's `guard_lock` in the same mode, so they all ask for the same `LockKind`.
    holders: Mutex<usize>,
    /// Whether the change in progress makes the peers' caches stale.
    has_news: AtomicBool,
}

/// Releases one thread's share of the lock when dropped.
#[derive(Debug)]
pub(super) struct PeerLock<'a>(&'a Peers);

impl Peers {
    /// Opens the lock file for `root`. This cannot wait until the first change, because the thread
    /// that reviews a command's changes has only the command's rights.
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

    /// Arranges for [`Self::generation`] to change for every peer when the `PeerLock` is dropped,
    /// which is after the change in progress has been made.
    pub(super) fn announce(&self) {
        self.has_news.store(true, SeqCst);
    }

    /// Returns the random number at the start of the lock file, which is replaced whenever a
    /// repository may have been created or moved. Returns zeros if there is no lock file.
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
