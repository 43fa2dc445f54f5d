//! A key-value store with a write-ahead log, into which one bug at a time can be planted.
//!
//! `CURRENT` holds a generation's number `n`. The data is `snapshot-n`, then `log-n`. Each is a
//! sequence of records: a length, a checksum, and `key=value`.

use std::collections::BTreeMap;
use std::io::{self, Seek, SeekFrom, Write};

use beneath::{ErrorKind, File, OpenOptions, Sandbox};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bug {
    /// `put` returns before the log is synced.
    LogNotSynced,
    /// The first log's directory is never synced.
    LogNameNotSynced,
    /// A record is taken to be written whole, so its checksum is not compared.
    WriteTakenAsAtomic,
    /// A sync that failed is tried again, and then trusted.
    FailedSyncRetried,
    /// `CURRENT` names a snapshot that has not been synced.
    CommitBeforeData,
    /// `CURRENT` is overwritten in place.
    OverwriteInPlace,
    /// The new `CURRENT` is renamed into place before it is synced.
    RenameBeforeSync,
    /// The old generation is removed before the directory is synced.
    UnlinkBeforeDirSync,
    /// Recovery appends after a torn record, where the next recovery will not look.
    TornTailKept,
}

pub(crate) type Data = BTreeMap<String, String>;

pub(crate) struct Store {
    ws: Sandbox,
    bug: Option<Bug>,
    generation: u32,
    log: File,
    pub(crate) data: Data,
}

impl Store {
    pub(crate) fn open(ws: &Sandbox, bug: Option<Bug>) -> io::Result<Self> {
        let generation = match ws.read_to_string("CURRENT") {
            Err(error) if error.kind() == ErrorKind::NotFound => 0,
            text => text?.parse().map_err(|_| io::Error::other("CURRENT is corrupt"))?,
        };
        let mut data = Data::new();
        if generation > 0 {
            let snapshot = ws.read(format!("snapshot-{generation}"))?;
            if decode(&snapshot, &mut data, bug) < snapshot.len() {
                return Err(io::Error::other("the snapshot is corrupt"));
            }
        }
        let name = format!("log-{generation}");
        let mut log = ws.open_with(&name, OpenOptions::new().write(true).create(true))?;
        let intact = decode(&ws.read(&name)?, &mut data, bug);
        if bug != Some(Bug::TornTailKept) {
            log.set_len(intact as u64)?;
        }
        log.seek(SeekFrom::End(0))?;
        log.sync_data()?;
        if bug != Some(Bug::LogNameNotSynced) {
            ws.open(".")?.sync_all()?;
        }
        Ok(Self { ws: ws.clone(), bug, generation, log, data })
    }

    /// Once this returns, the value survives a power cut.
    pub(crate) fn put(&mut self, key: &str, value: &str) -> io::Result<()> {
        let (start, record) = (self.log.stream_position()?, encode(key, value));
        self.log.write_all(&record)?;
        if self.bug != Some(Bug::LogNotSynced) && self.log.sync_data().is_err() {
            // The kernel has dropped the record, though it still reads back.
            if self.bug != Some(Bug::FailedSyncRetried) {
                self.log.seek(SeekFrom::Start(start))?;
                self.log.write_all(&record)?;
            }
            self.log.sync_data()?;
        }
        self.data.insert(key.into(), value.into());
        Ok(())
    }

    /// Starts a new generation, whose snapshot holds all the data.
    pub(crate) fn checkpoint(&mut self) -> io::Result<()> {
        let (old, new) = (self.generation, self.generation + 1);
        let snapshot: Vec<u8> =
            self.data.iter().flat_map(|(key, value)| encode(key, value)).collect();
        self.write(&format!("snapshot-{new}"), &snapshot, Some(Bug::CommitBeforeData))?;
        let log = self.ws.create(format!("log-{new}"))?;
        self.sync_dir()?;

        if self.bug == Some(Bug::OverwriteInPlace) {
            self.write("CURRENT", new.to_string().as_bytes(), None)?;
        } else {
            self.write("CURRENT.new", new.to_string().as_bytes(), Some(Bug::RenameBeforeSync))?;
            self.ws.rename("CURRENT.new", "CURRENT")?;
        }
        if self.bug != Some(Bug::UnlinkBeforeDirSync) {
            self.sync_dir()?;
        }
        self.ws.remove_file(format!("log-{old}"))?;
        if old > 0 {
            self.ws.remove_file(format!("snapshot-{old}"))?;
        }
        (self.generation, self.log) = (new, log);
        self.sync_dir()
    }

    /// Writes a file and syncs it, unless the store has the bug `skips_sync`.
    fn write(&self, name: &str, bytes: &[u8], skips_sync: Option<Bug>) -> io::Result<()> {
        let mut file = self.ws.create(name)?;
        file.write_all(bytes)?;
        if self.bug.is_some() && self.bug == skips_sync { Ok(()) } else { file.sync_all() }
    }

    fn sync_dir(&self) -> io::Result<()> {
        self.ws.open(".")?.sync_all()
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_le_bytes()
}

fn encode(key: &str, value: &str) -> Vec<u8> {
    let body = format!("{key}={value}").into_bytes();
    [&(body.len() as u32).to_le_bytes()[..], &checksum(&body), &body].concat()
}

/// Adds the records up to the first that is torn, and gives their length in bytes.
fn decode(bytes: &[u8], data: &mut Data, bug: Option<Bug>) -> usize {
    let first = |bytes: &[u8]| {
        let (len, rest) = bytes.split_first_chunk()?;
        let (sum, rest) = rest.split_first_chunk()?;
        let body = rest.get(..u32::from_le_bytes(*len) as usize)?;
        let is_whole = bug == Some(Bug::WriteTakenAsAtomic) || *sum == checksum(body);
        let text = String::from_utf8_lossy(body);
        let (key, value) = text.split_once('=').filter(|_| is_whole)?;
        Some((key.to_owned(), value.to_owned(), 8 + body.len()))
    };
    let mut intact = 0;
    while let Some((key, value, len)) = first(&bytes[intact..]) {
        data.insert(key, value);
        intact += len;
    }
    intact
}
