//! Operations for a command's system calls, in its [view](crate::vfs::view).
//!
//! A command needs descriptors, and flags and file types that the library does not offer. So these
//! resolve and check as the others do, and then lend the kernel's descriptor for the broker to make
//! the call on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self as sys, Mode, OFlags, RenameFlags, ResolveFlags, Stat};

use super::rename::{Move, check_endings};
use crate::error::{Cause, OsError};
use crate::vfs::backend::{self, Replace};
use crate::vfs::context::both;
use crate::vfs::resolve::{Components, Dentry, Ending, Last, OwnedDir, RealPath};
use crate::vfs::{At, Context, Follow, path};
use crate::{Access, ErrorKind, FileType};

/// What a command wants to do with an inode.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Intent {
    pub(crate) read: bool,
    pub(crate) write: bool,
    /// Its mode, owner, times, attributes or names.
    pub(crate) change: bool,
}

/// An inode for which an [`Intent`] has been allowed.
#[derive(Debug)]
pub(crate) struct Pinned {
    /// An `O_PATH` descriptor.
    pub(crate) fd: OwnedFd,
    pub(crate) stat: Stat,
    /// It is to be shown as an empty file. `fd` must not be opened.
    pub(crate) is_masked: bool,
    /// It was granted alone, without the directory that holds it.
    pub(crate) is_mount_point: bool,
    /// A device there may be opened.
    pub(crate) allows_devices: bool,
}

/// What [`Context::create_with`] makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NewEntry {
    /// By `open`, which may follow a dangling link.
    File { follow: Follow, read: bool },
    /// By `mkdir`, `mknod` or `bind`.
    Node(FileType),
    /// Another name for an inode of this type.
    Link(FileType),
}

pub(crate) fn file_type(stat: &Stat) -> FileType {
    match sys::FileType::from_raw_mode(stat.st_mode) {
        sys::FileType::RegularFile => FileType::File,
        sys::FileType::Directory => FileType::Dir,
        sys::FileType::Symlink => FileType::Symlink,
        sys::FileType::Fifo => FileType::Fifo,
        sys::FileType::Socket => FileType::Socket,
        _ => FileType::Device,
    }
}

fn host(dir: &dyn backend::Dir) -> io::Result<BorrowedFd<'_>> {
    Ok(dir.host().ok_or(OsError::CrossDevice)?.as_fd())
}

fn last(follow: Follow) -> Last {
    if follow == Follow::Yes { Last::Follow } else { Last::Keep }
}

impl Context<'_> {
    /// The directory at a link-free absolute path, for other paths to start from.
    pub(crate) fn start_dir(&self, path: &[u8]) -> Result<OwnedDir, Cause> {
        self.mounts().dir_at(path)
    }

    /// Succeeds if something is there, whether or not the policy shows it. A command can find that out
    /// anyway, since `stat` is not brokered.
    pub(crate) fn lookup(&self, at: At<'_>, follow: Follow) -> Result<(), Cause> {
        self.resolve(at, last(follow), Components::Many, |dentry| {
            let is_followed =
                dentry.peek()?.is_symlink() && follow == Follow::Yes && !dentry.is_masked();
            if is_followed { Err(Cause::ResolveAgain) } else { Ok(()) }
        })
    }

    /// Holds the inode that `at` leads to, if `intent` is allowed there.
    pub(crate) fn pin(&self, at: At<'_>, follow: Follow, intent: Intent) -> Result<Pinned, Cause> {
        self.resolve(at, last(follow), Components::Many, |dentry| {
            let fd = open_path(dentry)?;
            let stat = sys::fstat(&fd).map_err(io::Error::from)?;
            let file_type = file_type(&stat);
            let is_masked = !file_type.is_dir() && dentry.is_masked();
            if file_type.is_symlink() && follow == Follow::Yes && !is_masked {
                return Err(Cause::ResolveAgain);
            }
            let restrictions = dentry.restrictions();
            let is_device_io = file_type == FileType::Device && restrictions.allows_devices;
            if intent.read {
                dentry
                    .authorize(if is_masked { Access::Inspect } else { Access::Read }, file_type)?;
            }
            if intent.change || (intent.write && !is_device_io) {
                dentry.authorize(Access::Write, file_type)?;
                if restrictions.no_hard_link_writes {
                    let found = dentry.peek()?;
                    if (found.id.dev, found.id.ino) != (stat.st_dev, stat.st_ino) {
                        return Err(Cause::ResolveAgain);
                    }
                    dentry.check_links(&found)?;
                }
            } else if intent.write {
                dentry.check(Access::Read, file_type)?;
            }
            let (is_mount_point, allows_devices) =
                (dentry.ending == Ending::Mount, restrictions.allows_devices);
            Ok(Pinned { fd, stat, is_masked, is_mount_point, allows_devices })
        })
    }

    /// Checks `intent` at a link-free absolute path that cannot be resolved: one that has been removed,
    /// or lies in `/proc`.
    pub(crate) fn check_spelling(
        &self,
        spelling: &[u8],
        file_type: FileType,
        intent: Intent,
    ) -> Result<(), Cause> {
        self.note_location(|| Some(path::to_os(spelling).into_owned()));
        let path = RealPath::spelled(self.mounts(), spelling);
        if intent.read {
            path.check(Access::Read, file_type)?;
        }
        if intent.write || intent.change { path.check(Access::Write, file_type) } else { Ok(()) }
    }

    /// [`Self::check_spelling`] for an inode that has lost that name. Any that it has left may be outside.
    pub(crate) fn check_removed(
        &self,
        spelling: &[u8],
        stat: &Stat,
        intent: Intent,
    ) -> Result<(), Cause> {
        self.check_spelling(spelling, file_type(stat), intent)?;
        let has_other_names = stat.st_nlink > 0 && !file_type(stat).is_dir();
        let restrictions = RealPath::spelled(self.mounts(), spelling).restrictions();
        if has_other_names && restrictions.no_hard_link_writes && (intent.write || intent.change) {
            return Err(Cause::new(ErrorKind::HardLinkRefused, "the file has another hard link"));
        }
        Ok(())
    }

    /// Has `make` create an entry, given its directory and its one name.
    pub(crate) fn create_with<T>(
        &self,
        at: At<'_>,
        new: NewEntry,
        make: impl Fn(BorrowedFd<'_>, &Path) -> io::Result<T>,
    ) -> Result<T, Cause> {
        let follows = matches!(new, NewEntry::File { follow: Follow::Yes, .. });
        self.resolve(
            at,
            if follows { Last::Create } else { Last::Entry },
            Components::One,
            |dentry| {
                // The kernel says all of this before it asks for permission.
                let has_slash = dentry.ending == Ending::Slash;
                match dentry.peek() {
                    _ if has_slash && matches!(new, NewEntry::File { .. }) => {
                        return Err(OsError::IsDir.into());
                    }
                    Ok(found) if follows && found.is_symlink() && !dentry.is_masked() => {
                        return Err(Cause::ResolveAgain);
                    }
                    Ok(_) => return Err(OsError::Exists.into()),
                    Err(error) if !error.is(OsError::NoEntry) || !dentry.is_entry() => {
                        return Err(error.into());
                    }
                    Err(error) if has_slash && new != NewEntry::Node(FileType::Dir) => {
                        return Err(error.into());
                    }
                    Err(_) => {}
                }
                let authorized = match new {
                    NewEntry::File { read: true, .. } => dentry
                        .check(Access::Read, FileType::File)
                        .and(dentry.authorize_create(FileType::File))?,
                    NewEntry::File { .. } => dentry.authorize_create(FileType::File)?,
                    NewEntry::Node(file_type) => dentry.authorize_create(file_type)?,
                    // Its target, which the broker has not read, may lead outside from the new place.
                    NewEntry::Link(FileType::Symlink)
                        if dentry.restrictions().no_escaping_symlinks =>
                    {
                        return Err(OsError::NotPermitted.into());
                    }
                    NewEntry::Link(file_type) => dentry.authorize_destination(file_type)?,
                };
                let quotas = dentry.restrictions().quotas();
                quotas.create(|| authorized.apply(|dir, name| make(host(dir)?, &path::to_os(name))))
            },
        )
    }

    /// Swaps two entries, each of which must be free to take the other's place.
    pub(crate) fn exchange(&self, a: At<'_>, b: At<'_>) -> Result<(), Cause> {
        self.retry(|| {
            let (a, b) = both(self.entry(a), self.entry(b))?;
            let (a, b, mounts) = (a.as_dentry(), b.as_dentry(), self.mounts());
            if a.restrictions().no_escaping_symlinks {
                // As a filesystem answers that cannot swap.
                return Err(rustix::io::Errno::INVAL.into());
            }
            let (there, back) = (Move::check(mounts, &a, &b)?, Move::check(mounts, &b, &a)?);
            for (from, to) in [(&a, &b), (&b, &a)] {
                check_endings(mounts, from, &to.without_slash(), Replace::Yes)?;
            }
            there.apply(|a_dir, b_dir| {
                back.expect_unchanged()?;
                let swapped = sys::renameat_with(
                    host(a_dir)?,
                    a.name(),
                    host(b_dir)?,
                    b.name(),
                    RenameFlags::EXCHANGE,
                );
                Ok(swapped.map_err(io::Error::from)?)
            })
        })
    }
}

/// An `O_PATH` descriptor for the entry, even if it is a link. It is not yet checked.
fn open_path(dentry: &Dentry<'_>) -> Result<OwnedFd, Cause> {
    let mut resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    resolve.set(ResolveFlags::NO_XDEV, dentry.mount().is_no_xdev());
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let open = |dir: &dyn backend::Dir| {
        Ok(sys::openat2(host(dir)?, dentry.name(), flags, Mode::empty(), resolve)?)
    };
    match dentry.peek_with(open)? {
        Err(error) if OsError::Loop.is(&error) => Err(Cause::ResolveAgain),
        opened => Ok(opened?),
    }
}
