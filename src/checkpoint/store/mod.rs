//! The store: one redb database, in a directory that is reached through a [`Sandbox`].
//!
//! Each change is one two-phase commit, so a crash leaves all of it or none. One operation uses the
//! store at a time, under an advisory lock that the kernel releases if the process dies.

mod pages;
mod tables;

use std::fs::TryLockError;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use redb::{CompactionMode, Database, DatabaseError, ReadableDatabase};

use self::pages::Pages;
pub(super) use self::tables::{Lookup, Packed, Reader, Writer, digest_of};
pub(super) use super::format::{Digest, damaged};
use crate::metadata::FileId;
use crate::{ErrorKind, File, OpenOptions, Permissions, Sandbox};

pub(super) const DATABASE: &str = "checkpoints.db";
pub(super) const LOCK: &str = "checkpoints.lock";

/// A file that reserves disk space. It is deleted when a command has filled the disk and an undo
/// needs room to write.
const RESERVE: &str = "checkpoints.reserve";
const RESERVE_SIZE: u64 = 1 << 20;

const PRIVATE: u32 = 0o600;
const CACHE_SIZE: usize = 16 << 20;
const LOCK_TIMEOUT: Duration = Duration::from_secs(600);
const LOCK_POLL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Store {
    dir: Sandbox,
    pub(super) dir_id: FileId,
}

/// The store, while nobody else can use it.
pub(super) struct Locked<'a> {
    dir: &'a Sandbox,
    is_on_disk: bool,
    _file: File,
}

impl Store {
    pub(super) fn new(dir: Sandbox) -> crate::Result<Self> {
        Ok(Self { dir_id: dir.metadata(".")?.id, dir })
    }

    /// Waits for the lock, and creates the database if there is none. `may_wait` is called between
    /// attempts, and an error from it ends the wait.
    pub(super) fn lock(&self, may_wait: impl Fn() -> io::Result<()>) -> io::Result<Locked<'_>> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        let file =
            self.dir.open_with(LOCK, OpenOptions::new().write(true).create(true).mode(PRIVATE));
        let file = file.map_err(failure_of_file)?;
        while let Err(error) = file.try_lock() {
            match error {
                TryLockError::WouldBlock if Instant::now() < deadline => {
                    may_wait()?;
                    std::thread::sleep(LOCK_POLL);
                }
                TryLockError::WouldBlock => {
                    let why = "the checkpoint store has been in use for 10 minutes";
                    return Err(io::Error::new(io::ErrorKind::ResourceBusy, why));
                }
                TryLockError::Error(error) => return Err(failure(error)),
            }
        }
        match self.dir.metadata(DATABASE) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.dir.write_atomic(DATABASE, empty_database()?)
            }
            found => found.map(drop),
        }
        .map_err(failure_of_file)?;
        Ok(Locked { dir: &self.dir, is_on_disk: self.dir_id.volume == 0, _file: file })
    }
}

/// Returns the bytes of an empty database. It is built in memory and then written atomically, so
/// that a crash cannot leave a partly initialized database in the store.
fn empty_database() -> io::Result<Vec<u8>> {
    let scratch = Sandbox::memory();
    let file =
        scratch.open_with(DATABASE, OpenOptions::new().read(true).write(true).create(true))?;
    let database = builder().create_with_backend(Pages::create(file)?).map_err(failure)?;
    commit(&database, |_| Ok::<_, io::Error>(()))?;
    database.close().map_err(failure)?;
    Ok(scratch.read(DATABASE)?)
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_SIZE);
    builder
}

fn commit<T, E: From<io::Error>>(
    database: &Database,
    work: impl FnOnce(&mut Writer<'_>) -> Result<T, E>,
) -> Result<T, E> {
    let mut transaction = database.begin_write().map_err(failure)?;
    // With quick repair, recovery after a crash does not scan the whole file, and reads no page
    // that the crash may have torn.
    transaction.set_quick_repair(true);
    let result = work(&mut Writer::new(&transaction)?)?;
    transaction.commit().map_err(failure)?;
    Ok(result)
}

impl Locked<'_> {
    fn pages(&self, write: bool) -> io::Result<Pages> {
        let file = self.dir.open_with(DATABASE, OpenOptions::new().read(true).write(write));
        let file = file.map_err(failure_of_file)?;
        if write && cfg!(unix) {
            // The process that created the database may have died before it set the mode and synced
            // the directory, so do both here.
            if file.metadata()?.permissions().mode() != PRIVATE {
                file.set_permissions(Permissions::from_mode(PRIVATE)).map_err(failure)?;
            }
            self.dir.open(".").map_err(failure_of_file)?.sync_all().map_err(failure)?;
        }
        Pages::open(file, write).map_err(failure)
    }

    fn open(&self) -> io::Result<Database> {
        let pages = self.pages(true)?;
        let [is_in_repair, flag] = [(); 2].map(|()| Arc::clone(&pages.is_in_repair));
        let mut repairing = builder();
        repairing.set_repair_callback(move |_| flag.store(true, Relaxed));
        let database = repairing.create_with_backend(pages).map_err(failure)?;
        if !is_in_repair.load(Relaxed) {
            return Ok(database);
        }
        // Reopen the database after a repair, since redb's cache may hold torn pages that `Pages`
        // returned as zeros.
        database.close().map_err(failure)?;
        builder().create_with_backend(self.pages(true)?).map_err(failure)
    }

    /// Rolls back what a crash or a failure left, and gives its space back.
    fn recover(&self) -> io::Result<()> {
        self.open()?.close().map_err(failure)
    }

    /// Runs `work` in a read transaction. The store is written only if it first needs recovery from
    /// an unfinished write.
    pub(super) fn read<T, E: From<io::Error>>(
        &self,
        work: impl FnOnce(&Reader) -> Result<T, E>,
    ) -> Result<T, E> {
        let database = match builder().open_read_only_with_backend(self.pages(false)?) {
            Err(DatabaseError::RepairAborted) => {
                self.recover()?;
                builder().open_read_only_with_backend(self.pages(false)?)
            }
            opened => opened,
        };
        let database = database.map_err(failure)?;
        work(&Reader::new(&database.begin_read().map_err(failure)?)?)
    }

    /// Runs `work` as one transaction, which is durable once this returns.
    pub(super) fn write<T, E: From<io::Error>>(
        &self,
        work: impl FnOnce(&mut Writer<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let database = self.open()?;
        let result = commit(&database, work);
        // The outcome of the commit does not depend on `close`. If recovery fails too, the next
        // process to open the store repeats it.
        if database.close().is_err() {
            let _ = self.recover();
        }
        result
    }

    /// Allocates the reserve file, if the disk has room. A store in memory needs no reserve.
    pub(super) fn fill_reserve(&self) {
        let is_full = self.dir.metadata(RESERVE).is_ok_and(|found| found.len() == RESERVE_SIZE);
        if !is_full && self.is_on_disk {
            let mut options = OpenOptions::new();
            let file = self.dir.open_with(RESERVE, options.write(true).create(true).mode(PRIVATE));
            let _ = file.map(|file| file.allocate(0, RESERVE_SIZE));
        }
    }

    /// Deletes the reserve file, and returns whether there was one.
    pub(super) fn release_reserve(&self) -> bool {
        self.is_on_disk && self.dir.remove_file(RESERVE).is_ok()
    }

    /// Shrinks the database file if `freed` is at least a sixteenth of its size. Compaction goes
    /// through the whole file, so it is not worth doing for less.
    pub(super) fn compact(&self, freed: u64) -> io::Result<()> {
        if freed < self.dir.metadata(DATABASE).map_err(failure_of_file)?.len() / 16 {
            return Ok(());
        }
        let mut database = self.open()?;
        database.compact(CompactionMode::Balanced).map_err(failure)?;
        database.close().map_err(failure)
    }
}

/// Converts a redb error to one whose message names the checkpoint store. The final error carries a
/// path in the tree, and would otherwise seem to be about that path.
fn failure(error: impl Into<redb::Error>) -> io::Error {
    match error.into() {
        redb::Error::Io(error) => match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => damaged(error),
            kind => io::Error::new(kind, format!("the checkpoint store: {error}")),
        },
        // redb has no error of its own for a file format that is newer than it.
        redb::Error::Corrupted(why) if why.starts_with("Expected file format version") => {
            let why =
                format!("the checkpoint store needs a later release of beneath (redb: {why})");
            io::Error::new(io::ErrorKind::Unsupported, why)
        }
        error @ (redb::Error::Corrupted(_) | redb::Error::UpgradeRequired(_)) => damaged(error),
        error => io::Error::other(format!("the checkpoint store: {error}")),
    }
}

fn failure_of_file(error: crate::Error) -> io::Error {
    failure(io::Error::from(error))
}
