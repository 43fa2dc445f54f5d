//! Version 1 of a saved [`Recording`].
//!
//! The file is the line `beneath crash recording 1`, and then a gzip stream of one [`SavedRecording`],
//! encoded by postcard. Postcard writes no names, so the order of every field and variant is part of
//! the format.

use std::collections::HashSet;
use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use super::{Recording, error};
use crate::error::Cause;
use crate::memory::log::{self, Event, Link, LoggedChange, Synced};
use crate::metadata::Timestamp;
use crate::tree::{Body, Ino, Inode, InodeTree, Xattrs};
use crate::vfs::path;
use crate::{ErrorKind, Permissions, Result, Sandbox};

const HEADER: &[u8] = b"beneath crash recording 1\n";

/// The most bytes of a recording once it is decompressed: a fixture and a run of 1 GiB each.
const MAX_BYTES: u64 = 2 << 30;

/// Inode numbers and file offsets stay below this, so that no sum of two overflows.
const MAX_NUMBER: u64 = 1 << 62;

#[derive(Serialize, Deserialize)]
struct SavedRecording {
    /// The steps that build the fixture from an empty root, whose inode number is 1.
    fixture: Vec<SavedStep>,
    run: Vec<SavedStep>,
}

/// A directory's inode number, and a name in that directory.
type Place = (u64, Vec<u8>);

#[derive(Serialize, Deserialize)]
enum SavedStep {
    Mark(Vec<u8>),
    /// A change to the inode that has this number.
    Change(u64, SavedChange),
}

#[derive(Serialize, Deserialize)]
enum SavedChange {
    New(SavedKind, Attributes),
    Link(Place),
    Unlink(Place),
    Rename(Place, Place),
    Write(u64, Vec<u8>),
    SetLen(u64),
    SetAttributes(Attributes),
    SyncAll,
    SyncData,
    SyncVolume,
    FailedSync,
}

#[derive(Serialize, Deserialize)]
enum SavedKind {
    File,
    Dir,
    Symlink(Vec<u8>),
}

/// Owners are not saved: every entry belongs to the user who loads the recording.
#[derive(Serialize, Deserialize)]
struct Attributes {
    mode: u32,
    /// Seconds since 1970, and nanoseconds.
    modified: (i64, u32),
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Recording {
    /// Writes the fixture and the run in a form that every later release can [`load`](Self::load).
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the fixture is an overlay, or has rules or mounts, and
    /// the errors of `output`.
    pub fn save(&self, mut output: impl Write) -> Result<()> {
        let ([tree], Some(_)) = (&*self.log.trees, self.template.memory_image()) else {
            let why = "only a recording of a plain memory sandbox can be saved; see copy_to_memory";
            return Err(error(Cause::new(ErrorKind::Unsupported, why)));
        };
        let saved = SavedRecording {
            fixture: building(tree),
            run: self.log.events.iter().map(step).collect(),
        };
        let mut write = || {
            output.write_all(HEADER)?;
            let mut compressed = GzEncoder::new(&mut output, Compression::fast());
            compressed.write_all(&postcard::to_stdvec(&saved).map_err(io::Error::other)?)?;
            compressed.finish()?.flush()
        };
        write().map_err(error)
    }

    /// Reads what [`save`](Self::save) wrote.
    ///
    /// # Errors
    /// [`InvalidData`](ErrorKind::InvalidData) if the input is not a recording, is damaged, or holds more
    /// than 2 GiB, and the errors of `input`.
    pub fn load(mut input: impl Read) -> Result<Self> {
        let invalid = |why: String| error(Cause::new(ErrorKind::InvalidData, why));
        let (mut header, mut bytes) = (Vec::new(), Vec::new());
        input.by_ref().take(HEADER.len() as u64).read_to_end(&mut header).map_err(error)?;
        if header != HEADER {
            return Err(invalid("it is not a crash recording, or a later release wrote it".into()));
        }
        let damaged =
            |why: &dyn std::fmt::Display| invalid(format!("the recording is damaged: {why}"));
        GzDecoder::new(input)
            .take(MAX_BYTES)
            .read_to_end(&mut bytes)
            .map_err(|why| damaged(&why))?;
        let saved: SavedRecording = postcard::from_bytes(&bytes).map_err(|why| damaged(&why))?;
        drop(bytes);

        let template = Sandbox::memory_like_disk(MAX_BYTES);
        let mut replay =
            Replay(template.memory_image().map_or_else(InodeTree::new, |(tree, _)| tree));
        let impossible = || damaged(&"it holds a change that cannot be made");
        for step in saved.fixture {
            replay.apply(step).ok_or_else(impossible)?;
        }
        let start = replay.0.clone();
        let events = saved.run.into_iter().map(|step| replay.apply(step).ok_or_else(impossible));
        let events = events.collect::<Result<_>>()?;
        Ok(Self {
            template,
            log: log::VolumeRecording::of_tree(start.with_counters_of(&replay.0), events),
        })
    }
}

fn attributes(inode: &Inode) -> Attributes {
    let Timestamp { seconds, nanos } = inode.modified;
    Attributes {
        mode: inode.permissions.mode(),
        modified: (seconds, nanos),
        xattrs: inode.attributes().xattrs,
    }
}

fn new(inode: &Inode) -> SavedChange {
    let kind = match &inode.body {
        Body::Dir { .. } => SavedKind::Dir,
        Body::Symlink(target) => SavedKind::Symlink(path::to_bytes(target).to_vec()),
        // Only an overlay holds special files.
        Body::File(_) | Body::Special(_) => SavedKind::File,
    };
    SavedChange::New(kind, attributes(inode))
}

fn step(event: &Event) -> SavedStep {
    let (ino, change) = match event {
        Event::Mark(label) => return SavedStep::Mark(label.to_vec()),
        Event::Change { ino, change, .. } => (ino, change),
    };
    let place = |link: &Link| (link.dir.0, link.name.to_vec());
    let change = match change {
        LoggedChange::New(inode) => new(inode),
        LoggedChange::Link(to) => SavedChange::Link(place(to)),
        LoggedChange::Unlink(from) => SavedChange::Unlink(place(from)),
        LoggedChange::Rename { from, to, .. } => SavedChange::Rename(place(from), place(to)),
        LoggedChange::Write { offset, data } => SavedChange::Write(*offset, data.to_vec()),
        LoggedChange::SetLen(len) => SavedChange::SetLen(*len),
        LoggedChange::SetAttributes(inode) => SavedChange::SetAttributes(attributes(inode)),
        LoggedChange::Sync(Synced::All) => SavedChange::SyncAll,
        LoggedChange::Sync(Synced::Data) => SavedChange::SyncData,
        LoggedChange::Sync(Synced::Volume) => SavedChange::SyncVolume,
        LoggedChange::FailedSync => SavedChange::FailedSync,
    };
    SavedStep::Change(ino.0, change)
}

/// The steps that build `tree`.
fn building(tree: &InodeTree) -> Vec<SavedStep> {
    let (mut steps, mut dirs, mut made) = (Vec::new(), vec![Ino::ROOT], HashSet::new());
    let mut add = |ino: Ino, change| steps.push(SavedStep::Change(ino.0, change));
    while let Some((dir, found)) = dirs.pop().and_then(|dir| Some((dir, tree.find(dir)?))) {
        for (name, &(ino, _)) in found.children().into_iter().flatten() {
            if let Some(inode) = tree.find(ino).filter(|_| made.insert(ino)) {
                add(ino, new(inode));
                dirs.extend(inode.is_dir().then_some(ino));
                if let Body::File(contents) = &inode.body {
                    contents
                        .pieces()
                        .for_each(|(at, data)| add(ino, SavedChange::Write(at, data.into())));
                    add(ino, SavedChange::SetLen(contents.len()));
                }
            }
            add(ino, SavedChange::Link((dir.0, name.to_vec())));
        }
        add(dir, SavedChange::SetAttributes(attributes(found)));
    }
    steps
}

/// A tree to which each step is applied, so that only steps that a filesystem allows are loaded.
struct Replay(InodeTree);

impl Replay {
    fn apply(&mut self, step: SavedStep) -> Option<Event> {
        let (ino, change) = match step {
            SavedStep::Mark(label) => return Some(Event::Mark(label.into())),
            SavedStep::Change(ino, change) => (Ino(ino), change),
        };
        let is_new = matches!(change, SavedChange::New(..));
        (ino.0 < MAX_NUMBER && self.0.find(ino).is_none() == is_new).then_some(())?;
        let change = match change {
            SavedChange::New(kind, attributes) => {
                let body = match kind {
                    SavedKind::File => Body::File(Default::default()),
                    SavedKind::Dir => Body::empty_dir(Ino::ROOT),
                    SavedKind::Symlink(target) => Body::Symlink(path::to_os(&target).into()),
                };
                self.0.add_as(ino, body);
                LoggedChange::New(self.set(ino, attributes)?)
            }
            SavedChange::Link(to) => {
                let (to, None) = self.look_up(to)? else { return None };
                // A directory is linked once, while it is still empty.
                let inode = self.0.find(ino)?;
                (!inode.is_dir() || inode.nlink == 0)
                    .then(|| self.0.link(to.dir, &to.name, ino))?;
                LoggedChange::Link(to)
            }
            SavedChange::Unlink(from) => {
                let (from, _) = self.look_up(from).filter(|found| found.1 == Some(ino))?;
                self.remove(&from, ino)?;
                LoggedChange::Unlink(from)
            }
            SavedChange::Rename(from, to) => {
                let (from, _) = self.look_up(from).filter(|found| found.1 == Some(ino))?;
                let (to, replaced) = self.look_up(to)?;
                (replaced != Some(ino) && !self.0.is_within(to.dir, ino)).then_some(())?;
                replaced.map_or(Some(()), |replaced| self.remove(&to, replaced))?;
                self.0.link(to.dir, &to.name, ino);
                self.0.unlink(from.dir, &from.name, ino);
                LoggedChange::Rename { from, to, replaced }
            }
            SavedChange::Write(offset, data) => {
                let room = MAX_BYTES.checked_sub(self.0.cost())?;
                self.edit(ino, offset, |contents| {
                    contents.write_at(offset, &data, room) == data.len()
                })?
                .then_some(())?;
                LoggedChange::Write { offset, data: data.into() }
            }
            SavedChange::SetLen(len) => {
                self.edit(ino, len, |contents| contents.set_len(len))?;
                LoggedChange::SetLen(len)
            }
            SavedChange::SetAttributes(attributes) => {
                LoggedChange::SetAttributes(self.set(ino, attributes)?)
            }
            SavedChange::SyncAll => LoggedChange::Sync(Synced::All),
            SavedChange::SyncData => LoggedChange::Sync(Synced::Data),
            SavedChange::SyncVolume => LoggedChange::Sync(Synced::Volume),
            SavedChange::FailedSync => LoggedChange::FailedSync,
        };
        Some(Event::Change { volume: 0, ino, change })
    }

    /// Returns the place and the inode there, if the place is a plain name in a linked directory.
    fn look_up(&self, (dir, name): Place) -> Option<(Link, Option<Ino>)> {
        let is_plain =
            !matches!(&*name, b"" | b"." | b"..") && !name.iter().any(|byte| b"/\0".contains(byte));
        let children =
            self.0.find(Ino(dir)).filter(|dir| is_plain && dir.nlink > 0)?.children().ok()?;
        let found = children.get(&*name).map(|&(ino, _)| ino);
        Some((Link { dir: Ino(dir), name: name.into() }, found))
    }

    fn remove(&mut self, at: &Link, ino: Ino) -> Option<()> {
        let is_empty = self.0.find(ino)?.children().map_or(true, |children| children.is_empty());
        is_empty.then(|| self.0.unlink(at.dir, &at.name, ino))
    }

    fn edit<T>(
        &mut self,
        ino: Ino,
        reach: u64,
        edit: impl FnOnce(&mut crate::tree::Contents) -> T,
    ) -> Option<T> {
        self.0.edit(ino, |inode| match &mut inode.body {
            Body::File(contents) if reach < MAX_NUMBER => Some(edit(contents)),
            _ => None,
        })?
    }

    /// Sets the inode's attributes, and returns the inode.
    fn set(
        &mut self,
        ino: Ino,
        Attributes { mode, modified, xattrs }: Attributes,
    ) -> Option<Box<Inode>> {
        let modified = Timestamp { seconds: modified.0, nanos: modified.1.min(999_999_999) };
        let owner = self.0.find(Ino::ROOT)?.owner;
        self.0.now = self.0.now.max(modified);
        self.0.edit(ino, |inode| {
            (inode.permissions, inode.owner) = (Permissions::from_mode(mode), owner);
            (inode.accessed, inode.modified, inode.xattrs) =
                (modified, modified, Xattrs::default());
            xattrs.iter().for_each(|(name, value)| inode.xattrs.set(name, value));
            Box::new(inode.clone())
        })
    }
}
