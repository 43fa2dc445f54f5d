//! The bounded queue from the thread that decodes to the thread that writes.
//!
//! Entries travel in batches, since waking a thread costs about as much as writing a small file.

use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::{mem, vec};

use super::entry::{ArchiveEntry, EntryKind};
use super::error::EntryFailure;
use super::input::Monitor;
use super::limits::Budget;
use super::{Error, Limit, Options, Progress, Result};

const BATCH_BYTES: usize = 256 << 10;
const BATCH_EVENTS: usize = 768;
const QUEUED_BATCHES: usize = 8;

enum Event {
    Begin(ArchiveEntry),
    /// These bytes of the batch's buffer belong at this offset of the file.
    Data(u64, Range<usize>),
    /// The entry is whole, and has passed its checksum if it has one.
    End,
}

struct Batch {
    events: Vec<Event>,
    buffer: Vec<u8>,
}

pub(super) fn new<'a>(
    options: Options,
    monitor: &'a Monitor,
    progress: &'a mut (dyn FnMut(Progress<'_>) + Send + 'a),
) -> (Producer<'a>, Consumer) {
    let (sender, batches) = mpsc::sync_channel(QUEUED_BATCHES);
    let (recycler, spare_buffers) = mpsc::channel();
    let producer = Producer {
        options,
        cp437_names: 0,
        sender,
        spare_buffers,
        batch: Batch { events: Vec::new(), buffer: vec![0; BATCH_BYTES] },
        filled: 0,
        size: options.limits.budget(Limit::Bytes),
        path: PathBuf::new(),
        in_entry: false,
        entries: 0,
        bytes: 0,
        monitor,
        progress,
    };
    (producer, Consumer { batches, recycler, events: Vec::new().into_iter(), buffer: Vec::new() })
}

/// The decoder's end. Each entry is a `begin`, any number of `copy`s and an `end`.
pub(super) struct Producer<'a> {
    pub(super) options: Options,
    /// For [`Report::cp437_names`](super::Report::cp437_names).
    pub(super) cp437_names: u64,
    sender: SyncSender<Batch>,
    spare_buffers: Receiver<Vec<u8>>,
    batch: Batch,
    filled: usize,
    size: Budget,
    /// The latest entry's.
    path: PathBuf,
    in_entry: bool,
    entries: u64,
    bytes: u64,
    monitor: &'a Monitor,
    progress: &'a mut (dyn FnMut(Progress<'_>) + Send + 'a),
}

impl Producer<'_> {
    pub(super) fn begin(&mut self, entry: ArchiveEntry) -> Result<()> {
        self.path.clone_from(&entry.path);
        self.in_entry = true;
        self.entries += 1;
        if let EntryKind::File { len } | EntryKind::HardLink { len, .. } = entry.kind {
            self.size.spend(len)?;
        }
        self.push(Event::Begin(entry))
    }

    /// Reads exactly the bytes that belong at `extent` of the current file.
    pub(super) fn copy(&mut self, from: &mut dyn Read, mut extent: Range<u64>) -> Result<()> {
        while !extent.is_empty() {
            let room = ((BATCH_BYTES - self.filled) as u64).min(extent.end - extent.start);
            let span = self.filled..self.filled + room as usize;
            from.read_exact(&mut self.batch.buffer[span.clone()]).map_err(Error::decode)?;
            self.filled = span.end;
            self.bytes += room;
            self.push(Event::Data(extent.start, span))?;
            extent.start += room;
            if !extent.is_empty() {
                self.report_progress();
            }
        }
        Ok(())
    }

    pub(super) fn end(&mut self) -> Result<()> {
        self.in_entry = false;
        self.report_progress();
        self.push(Event::End)
    }

    /// Says in `error` how far decoding had come.
    pub(super) fn locate(&self, error: Error) -> Error {
        match self.entries {
            0 => error,
            _ if self.in_entry => error.at(&self.path),
            _ => error.after(&self.path),
        }
    }

    /// Sends what is left, and lets the writer finish.
    pub(super) fn close(self) {
        // This fails only if the writer has stopped, with an error of its own.
        let _ = self.sender.send(self.batch);
    }

    fn report_progress(&mut self) {
        (self.progress)(Progress {
            path: &self.path,
            entries: self.entries,
            bytes: self.bytes,
            archive_bytes: self.monitor.bytes_read(),
        });
    }

    fn push(&mut self, event: Event) -> Result<()> {
        self.batch.events.push(event);
        if self.filled < BATCH_BYTES && self.batch.events.len() < BATCH_EVENTS {
            return Ok(());
        }
        let buffer = self.spare_buffers.try_recv().unwrap_or_else(|_| vec![0; BATCH_BYTES]);
        let full = mem::replace(&mut self.batch, Batch { events: Vec::new(), buffer });
        self.filled = 0;
        self.sender.send(full).map_err(|_| Error::write(io::ErrorKind::BrokenPipe.into()))
    }
}

/// The writer's end.
pub(super) struct Consumer {
    batches: Receiver<Batch>,
    recycler: Sender<Vec<u8>>,
    events: vec::IntoIter<Event>,
    buffer: Vec<u8>,
}

impl Consumer {
    /// Passes over what is left of the current entry.
    pub(super) fn next_entry(&mut self) -> Option<ArchiveEntry> {
        loop {
            if let Event::Begin(entry) = self.next_event()? {
                return Some(entry);
            }
        }
    }

    /// The next piece of the current file and its offset, or `None` once the file is whole.
    pub(super) fn next_data(&mut self) -> Result<Option<(u64, &[u8])>, EntryFailure> {
        match self.next_event() {
            Some(Event::Data(offset, span)) => Ok(Some((offset, &self.buffer[span]))),
            Some(Event::End) => Ok(None),
            Some(Event::Begin(_)) | None => Err(EntryFailure::Incomplete),
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        while self.events.len() == 0 {
            let batch = self.batches.recv().ok()?;
            self.events = batch.events.into_iter();
            let used = mem::replace(&mut self.buffer, batch.buffer);
            if !used.is_empty() {
                // The decoder may have finished.
                let _ = self.recycler.send(used);
            }
        }
        self.events.next()
    }
}
