//! Locks that serialize changes to one file: a mutex between threads, `flock` between processes.
//!
//! An edit reads, computes and replaces. Two at once would each replace the file with a text that
//! lacks the other's change.

use std::fs::TryLockError;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use unicode_normalization::UnicodeNormalization;

use super::{Error, ErrorKind, Result, Tools, version};
use crate::{File, Metadata};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

static LOCKS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];

/// Stops other threads' tools from changing the file until it is dropped.
pub(super) struct EntryLock(
    #[expect(dead_code, reason = "held for its drop")] MutexGuard<'static, ()>,
);

impl EntryLock {
    /// Keyed by the case-folded file name alone, which is the same for handles with different
    /// roots and on case-insensitive filesystems.
    pub(super) fn for_entry(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let index = version::hash(name.nfc().collect::<String>()) % LOCKS.len() as u64;
        Self(LOCKS[index as usize].lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Tools {
    /// Locks the file that `path` resolves to, following symlinks.
    pub(super) fn lock_target(&self, path: &Path) -> EntryLock {
        // A path that does not validate fails later, with the error of the real operation.
        EntryLock::for_entry(&self.sandbox.validate_path(path).unwrap_or_else(|_| path.to_owned()))
    }

    /// [`Self::open_locked`] for a change that needs no access to the contents. Only a file that
    /// can be read can be in the middle of an edit.
    pub(super) fn wait_for_edits(
        &self,
        path: &Path,
        found: Option<Metadata>,
    ) -> Result<Option<File>> {
        match found.filter(Metadata::is_file).map(|_| self.open_and_lock(path)) {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::Busy | ErrorKind::Stopped) => {
                Err(error)
            }
            locked => Ok(locked.and_then(Result::ok)),
        }
    }

    /// Opens a file that is to be changed, with an advisory lock that other processes' tools wait for.
    pub(super) fn open_locked(&self, path: &Path) -> Result<File> {
        let file = self.open_and_lock(path)?;
        if file.0.is_masked() {
            // The rule is the reason to give, and not that the file seems empty.
            self.sandbox.validate_write(path)?;
        }
        Ok(file)
    }

    fn open_and_lock(&self, path: &Path) -> Result<File> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            let file = self.open(path)?;
            // Windows locks are mandatory, and would make other programs' reads fail.
            if cfg!(windows) || file.0.is_masked() {
                return Ok(file);
            }
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
                // The filesystem has no such locks. The edit's final version check still applies.
                Err(TryLockError::Error(_)) => return Ok(file),
                Ok(()) => {
                    // Whoever held the lock may have put a new file in this one's place.
                    let locked = file.metadata().map_err(|error| Error::reading(path, error))?;
                    let current = self.sandbox.metadata(path)?;
                    if (locked.dev(), locked.ino()) == (current.dev(), current.ino()) {
                        return Ok(file);
                    }
                }
            }
            self.check_stop()?;
            if Instant::now() > deadline {
                let message = "another process keeps the file locked. Try again when it is done.";
                return Err(Error::about(path, ErrorKind::Busy, message));
            }
        }
    }
}
