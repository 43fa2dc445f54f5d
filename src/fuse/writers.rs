//! Keeps a file from being open for writing through two mounts at once.
//!
//! The kernel keeps locks and mapped pages for each mount, so two writers on different mounts would
//! both get the lock, and overwrite each other's data.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::metadata::FileId;

/// How long a claim waits for the file's writers on another mount to go away. The kernel sends
/// `FUSE_RELEASE` after `close` has returned, so a closed file may still be in the table.
const RELEASE_WAIT: Duration = Duration::from_secs(1);

/// For each file, the thread that serves its writers' mount, and the number of writers.
type Table = BTreeMap<FileId, (ThreadId, usize)>;

static WRITERS: Mutex<Table> = Mutex::new(BTreeMap::new());
static RELEASED: Condvar = Condvar::new();

fn table() -> MutexGuard<'static, Table> {
    WRITERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Marks a file as open for writing through the current thread's mount, until it is dropped.
pub(super) struct Writer(FileId);

impl Writer {
    /// Returns `None` if the file is open for writing through another mount.
    pub(super) fn claim(id: FileId) -> Option<Self> {
        let own = thread::current().id();
        let is_taken = |table: &mut Table| table.get(&id).is_some_and(|(server, _)| *server != own);
        let (mut table, _) = RELEASED.wait_timeout_while(table(), RELEASE_WAIT, is_taken).ok()?;
        (!is_taken(&mut table)).then(|| {
            table.entry(id).or_insert((own, 0)).1 += 1;
            Self(id)
        })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut table = table();
        match table.get_mut(&self.0) {
            Some((_, count)) if *count > 1 => *count -= 1,
            _ => _ = table.remove(&self.0),
        }
        RELEASED.notify_all();
    }
}
