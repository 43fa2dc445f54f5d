//! The async listing of a directory.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::path::Path;

use tokio::task::{JoinHandle, spawn_blocking};

use super::{File, task_error, unblock};
use crate::{Error, FileType, Metadata, Operation, Result};

/// How many entries one trip to the blocking pool fetches.
const BATCH: usize = 256;

type Batch = VecDeque<Result<crate::DirEntry>>;

/// The entries of one directory, as `tokio::fs::ReadDir`.
#[derive(Debug)]
pub struct ReadDir {
    ready: Batch,
    /// `None` while the task has it, and at the end.
    entries: Option<crate::ReadDir>,
    task: Option<JoinHandle<(Batch, crate::ReadDir)>>,
}

impl From<crate::ReadDir> for ReadDir {
    fn from(entries: crate::ReadDir) -> Self {
        Self { ready: Batch::new(), entries: Some(entries), task: None }
    }
}

impl ReadDir {
    /// The next entry, or `None` at the end. If the future is dropped, no entry is lost.
    ///
    /// # Errors
    /// If the directory cannot be read any further.
    pub async fn next_entry(&mut self) -> Result<Option<DirEntry>> {
        if let Some(mut entries) = self.entries.take_if(|_| self.ready.is_empty()) {
            self.task = Some(spawn_blocking(|| (entries.by_ref().take(BATCH).collect(), entries)));
        }
        if let Some(task) = &mut self.task {
            let fetched = task.await;
            self.task = None;
            let failed = |error| Error::new(Operation::ReadDir, Path::new("."), task_error(error));
            let (batch, entries) = fetched.map_err(failed)?;
            (self.entries, self.ready) = ((batch.len() == BATCH).then_some(entries), batch);
        }
        self.ready.pop_front().map(|entry| entry.map(DirEntry)).transpose()
    }
}

/// A [`beneath::DirEntry`](crate::DirEntry) whose methods can be awaited.
#[derive(Clone, Debug)]
pub struct DirEntry(crate::DirEntry);

impl DirEntry {
    /// The path that was listed, joined with the entry's name.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The entry's own name.
    pub fn file_name(&self) -> &OsStr {
        self.0.file_name()
    }

    /// The type that it had when it was listed. A link is not followed.
    pub fn file_type(&self) -> FileType {
        self.0.file_type()
    }

    /// [`beneath::DirEntry::metadata`](crate::DirEntry::metadata), awaited.
    ///
    /// # Errors
    /// Those of that method.
    pub async fn metadata(&self) -> Result<Metadata> {
        let entry = self.0.clone();
        unblock(Operation::SymlinkMetadata, self.path(), move || entry.metadata()).await
    }

    /// [`beneath::DirEntry::open`](crate::DirEntry::open), awaited.
    ///
    /// # Errors
    /// Those of that method.
    pub async fn open(&self) -> Result<File> {
        let entry = self.0.clone();
        unblock(Operation::Open, self.path(), move || entry.open()).await.map(File::from)
    }
}
