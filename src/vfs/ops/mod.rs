//! The operations, as methods of [`Context`](super::Context). Each resolves its path, checks the
//! policy, and only then calls the backend.

mod across;
mod atomic;
mod attributes;
#[cfg(all(feature = "exec", target_os = "linux"))]
pub(super) mod command;
mod contents;
mod counted;
mod entries;
mod file;
mod hard_links;
mod listing;
mod lower_dirs;
mod mount;
mod open;
mod preserve;
mod remove_tree;
mod rename;
#[cfg(feature = "archive")]
mod staged;
mod stat;
mod stream;
mod symlinks;
mod temp_file;
mod usage;
mod xattr;

pub(crate) use self::atomic::AtomicWrite;
pub(crate) use self::attributes::Attribute;
pub(crate) use self::contents::Reader;
pub(crate) use self::file::File;
pub(crate) use self::listing::{Listed, Listing};
pub(crate) use self::preserve::{Attributes, XattrList};
pub(super) use self::remove_tree::{Unwritable, empty_tree};
#[cfg(feature = "archive")]
pub(crate) use self::staged::StagedFile;
pub(crate) use self::stat::{Follow, Identity};
pub(super) use self::usage::scan_usage;
pub(crate) use self::xattr::Xattr;
