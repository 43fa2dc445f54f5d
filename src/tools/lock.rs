//! Keeping changes of one file from overlapping.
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

const PATIENCE: Duration = Duration::from_secs(5);

static TURNS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];

/// While this lives, no other thread's tools change the file.
pub(super) struct Turn(#[expect(dead_code, reason = "held for its drop")] MutexGuard<'static, ()>);

impl Turn {
    /// Only the last name counts, folded: that is all that stays the same across handles with
    /// different roots and on filesystems that ignore case.
    pub(super) fn for_entry(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let index = version::hash(name.nfc().collect::<String>()) % TURNS.len() as u64;
        Self(TURNS[index as usize].lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Tools {
    /// The turn for the file that `path` leads to, through any links.
    pub(super) fn turn(&self, path: &Path) -> Turn {
        // A path that does not validate fails in the operation itself, under that one's name.
        Turn::for_entry(&self.sandbox.validate_path(path).unwrap_or_else(|_| path.to_owned()))
    }

    /// [`Self::open_locked`] for a change that needs no access to the contents. Only a file that
    /// can be read can be in the middle of an edit.
    pub(super) fn wait_for_edits(
        &self,
        path: &Path,
        found: Option<Metadata>,
    ) -> Result<Option<File>> {
        match found.filter(Metadata::is_file).map(|_| self.open_locked(path)) {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::Busy | ErrorKind::Stopped) => {
                Err(error)
            }
            locked => Ok(locked.and_then(Result::ok)),
        }
    }

    /// Opens the file with an advisory lock, which other processes' tools wait for.
    pub(super) fn open_locked(&self, path: &Path) -> Result<File> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let file = self.open(path)?;
            // Windows locks are mandatory, and would make other programs' reads fail.
            if cfg!(windows) {
                return Ok(file);
            }
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
                // The filesystem has no such locks. The edit's last look at the file still guards it.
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
            self.go_on()?;
            if Instant::now() > deadline {
                let message = "another process keeps the file locked. Try again when it is done.";
                return Err(Error::about(path, ErrorKind::Busy, message));
            }
        }
    }
}
