//! The checkpoints of one directory, among all that a store holds, and their names.

use std::io;
use std::time::{Duration, SystemTime};

use super::format::{CheckpointRecord, Purpose};
use super::store::{Lookup, Writer};
use crate::ErrorKind;
use crate::error::Cause;
use crate::vfs::{TreeFailure, path};

const MAX_NAME: usize = 200;

/// One checkpoint in a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    name: String,
    created: SystemTime,
    entries: u64,
    bytes: u64,
    is_automatic: bool,
}

impl Checkpoint {
    /// Its name, which has no control character.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// When it was taken, to the second.
    pub fn created(&self) -> SystemTime {
        self.created
    }

    /// How many files, directories and other entries it holds, without the root.
    pub fn entries(&self) -> u64 {
        self.entries
    }

    /// The total length of its files.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether a run, a restore or an undo took it, and not [`create`](super::Checkpoints::create).
    pub fn is_automatic(&self) -> bool {
        self.is_automatic
    }

    pub(super) fn of(record: &CheckpointRecord) -> Self {
        let created = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(record.created));
        let created = created.unwrap_or(SystemTime::UNIX_EPOCH);
        let CheckpointRecord { entries, bytes, purpose, .. } = *record;
        let is_automatic = purpose != Purpose::User;
        Self { name: record.name.clone(), created, entries, bytes, is_automatic }
    }
}

pub(super) struct Catalog {
    /// This tree's checkpoints with their numbers, the oldest first.
    pub(super) own: Vec<(u64, CheckpointRecord)>,
    of_other_roots: Vec<(u64, CheckpointRecord)>,
}

impl Catalog {
    pub(super) fn load(store: &dyn Lookup, root: &[u8]) -> io::Result<Self> {
        let (own, of_other_roots) =
            store.records()?.into_iter().partition(|(_, it)| it.root == root);
        Ok(Self { own, of_other_roots })
    }

    /// Returns the newest checkpoint of the whole tree, which makes the best stat cache.
    pub(super) fn newest_whole(&self) -> Option<&CheckpointRecord> {
        self.own.iter().map(|(_, record)| record).rfind(|record| record.selection.is_none())
    }

    /// Finds the checkpoint `name`, or else the newest run.
    pub(super) fn find_run(
        &self,
        name: Option<&str>,
    ) -> Result<&(u64, CheckpointRecord), TreeFailure> {
        let newest = || self.own.iter().rfind(|(_, record)| record.purpose == Purpose::Run);
        let why = "no command has been run with a checkpoint in this directory";
        match name {
            Some(_) => self.find(name),
            None => {
                newest().ok_or_else(|| about(".", io::Error::new(io::ErrorKind::NotFound, why)))
            }
        }
    }

    /// Finds the checkpoint `name`, or else the newest one that was not saved by a restore or an
    /// undo.
    pub(super) fn find(&self, name: Option<&str>) -> Result<&(u64, CheckpointRecord), TreeFailure> {
        let is_wanted = |(_, record): &&(u64, CheckpointRecord)| match name {
            Some(name) => record.name == name,
            None => matches!(record.purpose, Purpose::User | Purpose::Run),
        };
        self.own.iter().rfind(is_wanted).ok_or_else(|| {
            let why = match (self.of_other_roots.iter().rfind(is_wanted), name) {
                (Some((_, other)), Some(_)) => {
                    format!("it was taken of another directory, {:?}", path::to_os(&other.root))
                }
                (None, Some(_)) => "there is no checkpoint of that name".into(),
                (_, None) => "this directory has no checkpoint yet".into(),
            };
            about(name.unwrap_or("."), io::Error::new(io::ErrorKind::NotFound, why))
        })
    }

    /// Returns an unused number and name for a new checkpoint. Fails if the `given` name is taken.
    pub(super) fn reserve(
        &self,
        store: &mut Writer<'_>,
        purpose: Purpose,
        given: Option<&str>,
    ) -> Result<(u64, String), TreeFailure> {
        loop {
            let number = store.take_number()?;
            let name = match (given, purpose) {
                (Some(name), _) => name.to_owned(),
                (_, Purpose::User | Purpose::Run) => number.to_string(),
                (_, Purpose::Restore) => format!("before-restore-{number}"),
                (_, Purpose::Undo) => format!("before-undo-{number}"),
            };
            if self.own.iter().all(|(_, record)| record.name != name) {
                return Ok((number, name));
            } else if let Some(name) = given {
                let why = "there is a checkpoint of that name already";
                return Err(about(name, io::Error::new(io::ErrorKind::AlreadyExists, why)));
            }
        }
    }
}

/// Names are shown in lists and typed into commands, so reject any name that looks like an option
/// or contains characters that cannot be seen.
pub(super) fn check_name(name: &str) -> Result<(), TreeFailure> {
    let is_hidden = |c: char| !matches!(c, '"' | '\'' | '\\') && c.escape_debug().len() > 1;
    let why = if name.is_empty() || name.len() > MAX_NAME {
        "a checkpoint's name must have 1 to 200 bytes"
    } else if name.starts_with('-') || name.trim() != name {
        "a checkpoint's name cannot start with a hyphen, or start or end with a space"
    } else if name
        .chars()
        .any(|c| is_hidden(c) && !unicode_normalization::char::is_combining_mark(c))
    {
        "a checkpoint's name cannot hold a control or invisible character"
    } else {
        return Ok(());
    };
    Err(about(name, Cause::new(ErrorKind::InvalidInput, why)))
}

pub(super) fn about(name: &str, cause: impl Into<Cause>) -> TreeFailure {
    TreeFailure { path: name.into(), cause: cause.into() }
}
