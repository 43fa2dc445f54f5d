//! The trusted core. Every access to a sandbox's files goes through it.
//!
//! ```text
//! Vfs::run        creates a Context, adds the path to any error, and writes the audit record
//!   ops           Context::open, stat, mkdir, unlink, rename, ...: shaped like the *at calls
//!     resolve     start directory + path -> Dentry, a name in an open directory
//!     policy      Dentry::authorize -> Authorized<Reading>, <Writing>, ..., or a refusal
//!     backend     an Authorized makes the calls that its access covers, on disk or in memory
//! ```
//!
//! Rust's visibility rules enforce that order. Only `Vfs::run` and its variants create the
//! `Context` that the operations need, and a `Dentry` lets no change reach its backend handle
//! until a check has passed. Types such as `Dentry` and `Listing` keep their handles inside `vfs`.
//!
//! A descriptor leaves `vfs` in these ways:
//! 1. `Mount::export` lends a mount's root directory to the command launcher, which must pass a
//!    `LauncherKey`.
//! 2. `open_for_command`, `Pinned::open`, `Pinned::create_unnamed` and `PreparedOpen::open` give
//!    the broker a descriptor that is open for the access that was checked. The broker must only
//!    pass a directory's descriptor on to the command, whose lookups the kernel confines.
//!    `Pinned::outside_view` and `Pinned::stream` check nothing, and only wrap the broker's own.
//! 3. `Pinned::proc_link`, `PreparedOpen::descriptor_number` and the callback of `bind_with` lend
//!    the broker more than was checked, and trust the broker to make only one system call.
//! 4. `File::export` returns an open file's descriptor, if the rules allow changing the file and
//!    no quota applies. `File::export_stream` skips that check for a read-only file, and trusts the
//!    launcher to keep the command from changing the file.
//! 5. `ambient::path_of` borrows a mount's root directory, to find its path on the host.
//! 6. `LockFile::file` lends the lock file in `/dev/shm`, which belongs to no sandbox.
//!
//! A backend handle hides its descriptor but checks no rule. Handles leave `vfs` in these ways:
//! 1. `Vfs::replace_backends` passes one to a backend that will wrap or copy it.
//! 2. In a rename or a link, the source's backend gets the other directory as a `Destination`.
//! 3. `Guard::review` and the callback of `Vfs::with_patterns_in_each_mount` get a `GuardedDir`,
//!    which can read or replace any file of the mount.
//! 4. `Mount::scan_dir` gives the launcher a `ScanDir`, which returns only names and metadata.
//!
//! The `lock` module documents the order in which locks must be taken.

pub(crate) mod backend;
mod context;
#[cfg(feature = "exec")]
mod export;
mod guard;
mod handle;
mod host_lock;
mod host_rules;
mod layering;
mod lock;
mod narrow;
mod ops;
pub(crate) mod path;
pub(crate) mod policy;
mod resolve;
mod temp;
mod temp_name;
#[cfg(all(feature = "exec", target_os = "linux"))]
mod view;

pub(crate) use self::backend::{Create, ListedEntry, LockKind, Open, Replace};
pub(crate) use self::context::{At, Context, Request, TreeFailure};
#[cfg(feature = "exec")]
pub(crate) use self::export::{LauncherKey, ScanDir, ScanEntries};
#[cfg(any(feature = "exec", feature = "tools"))]
pub(crate) use self::guard::{Guard, GuardVerdict, GuardedChange, GuardedDir};
pub(crate) use self::handle::Vfs;
#[cfg(any(feature = "exec", feature = "tools"))]
pub(crate) use self::host_lock::LockFile;
#[cfg(feature = "testing")]
pub(crate) use self::lock::{set_wait_hook, wait_hook};
#[cfg(feature = "archive")]
pub(crate) use self::ops::StagedFile;
pub(crate) use self::ops::{
    AtomicWrite, Attribute, File, Follow, Identity, Listed, Listing, Reader, Xattr,
};
pub(crate) use self::ops::{Attributes, XattrList};
#[cfg(feature = "exec")]
pub(crate) use self::resolve::Mount;
pub(crate) use self::resolve::{Bookmark, Dentry, ListingOrder, RealPath, WeakDir};
#[cfg(all(feature = "checkpoint", target_os = "linux"))]
pub(crate) use self::temp_name::is_own_temp_name;

#[cfg(all(feature = "exec", target_os = "linux"))]
pub(crate) use self::{
    backend::disk::raw::{InodeFlags, PreparedOpen, restore_blocking},
    ops::command::{
        InodeChange, Intent, OpenHow, OpenLimits, OpenOutcome, Pinned, Umask, file_type,
    },
    resolve::{OwnedDir, PROCFS, WalkLimits},
    view::{MountPoint, ViewMount},
};
