//! A filesystem in memory.
//!
//! It answers as Linux does to an unprivileged user who owns every file and has a umask of 022.
//! All of its state is in persistent maps, so a copy of it costs the same at any size.

mod contents;
mod dir;
mod file;
mod image;
#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only faults can start one"))]
mod journal;
mod locks;
#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only `testing` records"))]
mod log;
mod names;
#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only `testing` records"))]
mod record;
mod tree;
mod volume;

pub(crate) use self::contents::Contents;
pub(crate) use self::dir::MemoryDir;
pub(crate) use self::file::MemoryFile;
pub(crate) use self::image::Forks;
pub(crate) use self::tree::{Body, Ino, Inode, NAME_COST, Name, Tree};
#[cfg(feature = "testing")]
pub(crate) use self::{
    contents::PAGE,
    journal::Kept,
    log::{Change, Event, Link, Log, Synced},
    record::{Recorder, Recording},
};
