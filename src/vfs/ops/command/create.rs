//! Creating an entry for a command: `mkdir`, `mknod`, `link` and `bind`.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self as sys, Mode};

use super::Pinned;
use crate::error::{Cause, OsError};
use crate::vfs::backend::disk::raw;
use crate::vfs::backend::{self, LookupError, Node};
use crate::vfs::guard::{self, GuardedChange};
use crate::vfs::resolve::{Components, Dentry, Ending, Last};
use crate::vfs::{At, Context, path};
use crate::{Access, FileType, Permissions};

/// The umask to apply when creating an entry for a sandboxed process. `caller` is the umask of that
/// process.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Umask {
    pub(crate) caller: u32,
    /// The host process's umask, if this thread shares it with other threads and so must not call
    /// `umask`. `None` if this thread has a umask of its own.
    pub(crate) shared: Option<u32>,
}

impl Umask {
    /// Returns the mode to create an entry with, and the bits that the host's umask will wrongly
    /// clear from that mode.
    fn prepare(self, permissions: Permissions) -> (Mode, u32) {
        let Some(shared) = self.shared else {
            // Set this thread's umask and let the kernel apply it. Masking the mode here would be
            // wrong in a directory with a default ACL, where the kernel ignores the umask.
            rustix::process::umask(Mode::from_raw_mode(self.caller));
            return (Mode::from_raw_mode(permissions.mode()), 0);
        };
        let mode = permissions.mode() & !self.caller;
        (Mode::from_raw_mode(mode), mode & shared)
    }

    /// Calls `create` to create `name` in `dir`, with the same result as if this thread had the
    /// caller's umask.
    pub(super) fn create<T>(
        self,
        permissions: Permissions,
        dir: &dyn backend::Dir,
        name: &[u8],
        create: impl FnOnce(Mode) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let (mode, lost) = self.prepare(permissions);
        let created = create(mode)?;
        if lost != 0
            && let Ok(entry) = raw::pin(dir, name)
        {
            let found = entry.metadata()?;
            let has = found.permissions.mode();
            // Restore the bits that the host's umask cleared. Skip that if the mode is unexpected
            // or there is a second hard link, since another file has then replaced the new entry.
            if has & 0o777 == mode.bits() & 0o777 & !lost && (found.is_dir() || found.nlink == 1) {
                entry.set_permissions(Permissions::from_mode(has | lost))?;
            }
        }
        Ok(created)
    }

    pub(super) fn create_unnamed(
        self,
        permissions: Permissions,
        create: impl FnOnce(Mode) -> io::Result<OwnedFd>,
    ) -> Result<OwnedFd, Cause> {
        let (mode, lost) = self.prepare(permissions);
        let file = create(mode)?;
        if lost != 0 {
            sys::fchmod(&file, mode)?;
        }
        Ok(file)
    }
}

/// The kind of entry that [`create_entry`] creates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NewEntry {
    /// A regular file created by `open`.
    File { is_readable: bool },
    /// An entry created by `mkdir`, `mknod` or `bind`.
    Node(FileType),
    /// A hard link to an inode of this type.
    Link(FileType),
}

impl Context<'_> {
    /// Creates a directory as `mkdir` does, or a regular file, FIFO or socket as `mknod` does.
    pub(crate) fn mknod(
        &self,
        at: At<'_>,
        file_type: FileType,
        mode: u32,
        umask: Umask,
    ) -> Result<(), Cause> {
        let permissions = Permissions::from_mode(mode).safe_for(file_type);
        self.create_at(at, NewEntry::Node(file_type), |dir, name| {
            umask.create(permissions, dir, name, |mode| {
                Ok(match file_type {
                    FileType::Dir => dir.create_dir(name, Permissions::from_mode(mode.bits())),
                    FileType::File => raw::mknod(dir, name, sys::FileType::RegularFile, mode),
                    FileType::Fifo => raw::mknod(dir, name, sys::FileType::Fifo, mode),
                    FileType::Socket => raw::mknod(dir, name, sys::FileType::Socket, mode),
                    FileType::Symlink | FileType::Device => Err(OsError::NotPermitted.into()),
                }?)
            })
        })
    }

    /// Creates a hard link to `source` at `to`.
    pub(crate) fn link_pinned(&self, source: &Pinned, to: At<'_>) -> Result<(), Cause> {
        self.resolve(to, Last::Entry, Components::One, |dentry| {
            let (file, mount) = (source.metadata(), dentry.mount());
            let other_mount =
                source.name.as_ref().map(|(from, _)| from).filter(|from| !Arc::ptr_eq(from, mount));
            // Refuse with `EXDEV` if the link would cross out of a mount that protects hard-linked
            // files by copying them before a write. A write through the new name would skip that
            // copy, and could change a file that also has names outside the sandbox. Also, the file
            // would now have a name outside its mount, so the next write to the old name would go
            // to a copy, which processes that have the file open would not see.
            let would_expose = other_mount.is_some_and(|from| from.copies_shared_files());
            create_entry(dentry, NewEntry::Link(file.file_type), |dir, name| match would_expose {
                true => Err(OsError::CrossDevice.into()),
                false => Ok(source.link_source()?.link(dir, name)?),
            })?;
            let linked_in = other_mount.and_then(|_| source.current_metadata().ok());
            let paths = source.name.as_ref().filter(|_| other_mount.is_none());
            let paths =
                paths.map(|(_, path)| path.clone()).into_iter().chain([dentry.path_in_mount()]);
            mount.links.note_link(file.id, paths, linked_in.as_ref());
            Ok(())
        })
    }

    /// Creates a socket file at `at` by calling `bind` with the parent directory, the file's name
    /// and the mode to use.
    ///
    /// The caller supplies `bind` because only that system call can create a working socket file,
    /// and only the broker has the socket.
    pub(crate) fn bind_with<T>(
        &self,
        at: At<'_>,
        umask: Umask,
        bind: impl Fn(BorrowedFd<'_>, &Path, Mode) -> io::Result<T>,
    ) -> Result<T, Cause> {
        self.create_at(at, NewEntry::Node(FileType::Socket), |dir, name| {
            umask.create(Permissions::from_mode(0o777), dir, name, |mode| {
                Ok(bind(raw::descriptor(dir)?, &path::to_os(name), mode)?)
            })
        })
    }

    fn create_at<T>(
        &self,
        at: At<'_>,
        new: NewEntry,
        make: impl Fn(&dyn backend::Dir, &[u8]) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        self.resolve(at, Last::Entry, Components::One, |dentry| create_entry(dentry, new, &make))
    }
}

/// Checks a new entry against the rules and quotas, then calls `make` to create it. `make` must
/// fail if the name exists.
pub(super) fn create_entry<T>(
    dentry: &Dentry<'_>,
    new: NewEntry,
    make: impl Fn(&dyn backend::Dir, &[u8]) -> Result<T, Cause>,
) -> Result<T, Cause> {
    if dentry.ending != Ending::Name {
        expect_absent(dentry, new)?;
    }
    let attempt = || {
        let authorized = match new {
            NewEntry::File { is_readable } => {
                if is_readable {
                    dentry.check(Access::Read, FileType::File)?;
                }
                dentry.authorize_create(FileType::File)?
            }
            NewEntry::Node(file_type) => dentry.authorize_create(file_type)?,
            // Refuse a hard link to a symlink. Its target has not been checked, and could lead
            // outside the sandbox from the new directory.
            NewEntry::Link(FileType::Symlink) if dentry.restrictions().no_escaping_symlinks => {
                return expect_absent(dentry, new).and(Err(OsError::NotPermitted.into()));
            }
            NewEntry::Link(file_type) => dentry.authorize_destination(file_type)?,
        };
        let change = match new {
            NewEntry::File { .. } => GuardedChange::CreateFile,
            NewEntry::Node(file_type) => GuardedChange::Create(file_type),
            NewEntry::Link(file_type) => GuardedChange::LinkTo(file_type),
        };
        guard::change(dentry, change, || {
            dentry.restrictions().quotas().create(|| authorized.apply(&make))
        })
    };
    match attempt() {
        // Linux returns `EEXIST` and `ENOENT` before it checks permissions, so do the same.
        Err(cause) if cause.is_refusal() => expect_absent(dentry, new).and(Err(cause)),
        made => made,
    }
}

/// Fails as Linux does if the name exists, or if the path's ending is invalid for `new`, such as a
/// trailing slash on anything but a directory.
fn expect_absent(dentry: &Dentry<'_>, new: NewEntry) -> Result<(), Cause> {
    let fits = match dentry.ending {
        Ending::Name => true,
        Ending::Slash => new == NewEntry::Node(FileType::Dir),
        Ending::Dot | Ending::DotDot | Ending::Mount => false,
    };
    match dentry.peek() {
        Ok(_) => Err(OsError::Exists.into()),
        Err(error @ LookupError::Os(_)) if fits && error.is(OsError::NoEntry) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
