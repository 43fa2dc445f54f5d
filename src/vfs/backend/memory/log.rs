//! A log of every change to some volumes, from which `testing::crash` builds crash states.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::tree::{Ino, Inode, Name};

/// A name in a directory.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) dir: Ino,
    pub(crate) name: Name,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Synced {
    All,
    /// All but the mode and the extended attributes.
    Data,
}

/// What a call that succeeded did to one inode.
pub(crate) enum Change {
    /// It was made, with no name yet.
    New(Box<Inode>),
    Link(Link),
    Unlink(Link),
    Rename {
        from: Link,
        to: Link,
        replaced: Option<Ino>,
    },
    Write {
        offset: u64,
        data: Box<[u8]>,
    },
    SetLen(u64),
    /// It now has this inode's mode, times and extended attributes.
    SetAttributes(Box<Inode>),
    Sync(Synced),
    /// A sync failed, and the data that it should have written will never be.
    FailedSync,
}

pub(crate) enum Event {
    /// `volume` is an index into the recording's trees.
    Change {
        volume: usize,
        ino: Ino,
        change: Change,
    },
    Mark,
}

/// Shared by the volumes, so that their events have one order. It is locked after a volume.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<Event>>>);

impl Log {
    pub(super) fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn mark(&self) {
        self.events().push(Event::Mark);
    }
}
