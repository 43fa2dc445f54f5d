//! [`Pinned`], an inode that a command has been allowed to use for one purpose, and the operations
//! on it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{OFlags, Timestamps, XattrFlags};
use rustix::io::Errno;

use crate::error::{Cause, OsError};
use crate::metadata::{FileId, Timestamp};
use crate::vfs::backend::Node;
use crate::vfs::backend::disk::PathFd;
use crate::vfs::backend::disk::raw::{self, InodeFlags, PreparedOpen};
use crate::vfs::guard::{self, GuardedChange};
use crate::vfs::ops::hard_links::{self, OldContents};
use crate::vfs::resolve::{Components, Dentry, Ending, Mount, RealPath};
use crate::vfs::{At, Attribute, Context, Follow};
use crate::{Access, ErrorKind, FileType, Metadata, Permissions};

/// What a command wants to do with an inode. Each variant requires at least one policy check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    /// Reading the inode's metadata, which no rule hides from a command. The inode must be in a
    /// granted path, or be a symlink.
    Inspect,
    Read,
    Write,
    ReadWrite,
    /// Changing the inode's mode, owner, times or attributes.
    Change,
    /// Creating a hard link to the inode, through which it could then be read and changed.
    Link,
}

impl Intent {
    pub(crate) fn of_open(flags: OFlags) -> Self {
        match flags & OFlags::ACCMODE {
            OFlags::RDONLY if !flags.contains(OFlags::TRUNC) => Self::Read,
            OFlags::WRONLY => Self::Write,
            _ => Self::ReadWrite,
        }
    }

    pub(crate) fn reads(self) -> bool {
        matches!(self, Self::Read | Self::ReadWrite | Self::Link)
    }

    /// Returns whether the intent includes writing the inode's data.
    pub(crate) fn writes(self) -> bool {
        matches!(self, Self::Write | Self::ReadWrite)
    }

    /// Returns whether the intent includes changing the inode's data, metadata or links.
    pub(crate) fn modifies(self) -> bool {
        !matches!(self, Self::Inspect | Self::Read)
    }
}

/// A change to an inode's metadata. Landlock governs none of these.
#[derive(Debug)]
pub(crate) enum InodeChange {
    Mode(u32),
    /// A value of `u32::MAX` leaves that ID unchanged.
    Owner {
        user: u32,
        group: u32,
    },
    Times(Timestamps),
    SetXattr {
        name: Vec<u8>,
        value: Vec<u8>,
        flags: XattrFlags,
    },
    RemoveXattr {
        name: Vec<u8>,
    },
    Flags(InodeFlags),
}

/// An `O_PATH` descriptor for an inode, with the [`Intent`] that the policy has allowed for it.
/// Each method refuses any operation that the intent does not cover.
///
/// The descriptor is private, because it could be reopened through `/proc` with any access mode.
/// Only `proc_link` and `prepare_open` expose it, each for use in a single system call.
#[derive(Debug)]
pub(crate) struct Pinned {
    inode: PathFd,
    metadata: Metadata,
    intent: Intent,
    /// The inode's location, if a `mask` pattern makes it appear as an empty file.
    masked_at: Option<Vec<u8>>,
    /// Whether the inode is a mount point, such as a file that was granted without its directory.
    is_mount_point: bool,
    allows_devices: bool,
    /// The mount in which the inode was found, and its path there. This is used only for
    /// [`Intent::Link`].
    pub(super) name: Option<(Arc<Mount>, Vec<u8>)>,
}

impl Context<'_> {
    /// Pins the inode that `at` leads to, if the policy allows `intent` there.
    pub(crate) fn pin(&self, at: At<'_>, follow: Follow, intent: Intent) -> Result<Pinned, Cause> {
        self.resolve(at, follow.last(), Components::Many, |dentry| {
            self.pin_entry(dentry, follow, intent, OFlags::WRONLY)
        })
    }

    /// Like [`Self::pin`], for a file that the command has open. `file` is the result of `fstat`,
    /// and `path` is the path that the kernel reports for it. Returns `None` if `path` names
    /// neither that file nor its private copy.
    pub(crate) fn pin_open_file(
        &self,
        file: &rustix::fs::Stat,
        path: &[u8],
        intent: Intent,
    ) -> Result<Option<Pinned>, Cause> {
        let at = self.at(crate::vfs::path::as_path(path));
        let changed = Some(Timestamp { seconds: file.st_ctime, nanos: file.st_ctime_nsec as u32 });
        let (had_one_name, file) =
            (file.st_nlink == 1, FileId { volume: 0, dev: file.st_dev, ino: file.st_ino });
        self.resolve(at, Follow::No.last(), Components::Many, |dentry| {
            let pin = || {
                let pinned = Pinned::at(dentry, Follow::No, intent)?;
                // The file had one link when `fstat` ran, and is now found unchanged at this name.
                // So it has no other name, and needs no private copy.
                let Metadata { id, nlink, .. } = pinned.metadata;
                if had_one_name && (id, nlink, pinned.metadata.changed) == (file, 1, changed) {
                    return Ok(Some(pinned));
                }
                let is_it = dentry.mount().links.stands_for(&pinned.metadata, file);
                is_it.then(|| self.unshared(dentry, pinned, OFlags::WRONLY)).transpose()
            };
            match guarded(dentry, Follow::No, intent, pin) {
                Err(cause) if cause.is(OsError::NoEntry) => Ok(None),
                pinned => pinned,
            }
        })
    }

    /// Pins the inode at `dentry` if the rules and the guard allow `intent`. If `intent` is to
    /// write, `flags` are the flags that the inode will be opened with.
    pub(super) fn pin_entry(
        &self,
        dentry: &Dentry<'_>,
        follow: Follow,
        intent: Intent,
        flags: OFlags,
    ) -> Result<Pinned, Cause> {
        guarded(dentry, follow, intent, || {
            self.unshared(dentry, Pinned::at(dentry, follow, intent)?, flags)
        })
    }

    /// Returns `pinned`, unless its intent is to change a file with a hard link that the sandbox
    /// may not change. In that case, replaces `dentry` with a private copy and returns the pinned
    /// copy.
    fn unshared(
        &self,
        dentry: &Dentry<'_>,
        pinned: Pinned,
        flags: OFlags,
    ) -> Result<Pinned, Cause> {
        let Pinned { intent, ref metadata, .. } = pinned;
        if intent == Intent::Link {
            dentry.check_links(metadata)?;
            return hard_links::expect_in_upper_layer(self.mounts(), dentry).map(|()| pinned);
        }
        // Writing to a FIFO or a device does not change the stored file, so it needs no copy.
        let is_changed = intent == Intent::Change || (intent.writes() && metadata.is_file());
        if !is_changed || !hard_links::needs_copy(self.mounts(), dentry, metadata)? {
            return Ok(pinned);
        }
        let mut contents = OldContents::KeepWithOwner;
        if intent.writes() {
            // Try the open first, so that an open that the kernel would refuse does not replace the
            // file with a copy.
            let access = if intent.reads() { OFlags::RDWR } else { OFlags::WRONLY };
            let others = flags.difference(OFlags::ACCMODE | OFlags::TRUNC);
            pinned.inode.reopen(others | access | OFlags::NONBLOCK)?;
            let is_truncated = flags.contains(OFlags::TRUNC);
            contents = if is_truncated { OldContents::Discard } else { OldContents::Keep };
        }
        hard_links::copy_up(dentry, metadata, contents)?;
        let copy = Pinned::at(dentry, Follow::No, intent)?;
        let is_shared = hard_links::needs_copy(self.mounts(), dentry, &copy.metadata)?;
        if is_shared { Err(Cause::ResolveAgain) } else { Ok(copy) }
    }

    /// Pins `fd`, an inode that has been unlinked. `spellings` holds the path that the kernel
    /// reports for `fd`, without and with the suffix ` (deleted)`. That suffix could be part of the
    /// real name, so `intent` must be allowed at both paths.
    pub(crate) fn pin_removed(
        &self,
        fd: OwnedFd,
        spellings: [&[u8]; 2],
        intent: Intent,
    ) -> Result<Pinned, Cause> {
        let mut pinned = Pinned { is_mount_point: false, ..Pinned::outside_view(fd, intent)? };
        for spelling in spellings {
            self.check_spelling(spelling, pinned.file_type(), intent)?;
        }
        let old = RealPath::spelled(self.mounts(), spellings[0]);
        let mount = old.mount();
        // If the inode still has a hard link, that link may be outside the sandbox.
        if intent.modifies() && pinned.metadata.nlink > 0 && !pinned.metadata.is_dir() {
            if mount.restrictions.no_hard_link_writes {
                return Err(Cause::new(
                    ErrorKind::HardLinkRefused,
                    "the file has another hard link",
                ));
            } else if mount.copies_shared_files() {
                hard_links::expect_unshared(self.mounts(), [mount], &pinned.metadata)?;
            }
        }
        pinned.name = Some((mount.clone(), old.path_in_mount()));
        Ok(pinned)
    }
}

/// Runs `pin` if the mount's guard allows `intent` at `dentry`.
fn guarded<T>(
    dentry: &Dentry<'_>,
    follow: Follow,
    intent: Intent,
    pin: impl FnOnce() -> Result<T, Cause>,
) -> Result<T, Cause> {
    let change = match intent {
        Intent::Inspect | Intent::Read => return pin(),
        Intent::Write | Intent::ReadWrite => GuardedChange::Write,
        Intent::Change => GuardedChange::Attributes,
        Intent::Link => GuardedChange::LinkFrom,
    };
    match guard::change(dentry, change, pin) {
        // The guard refuses by name, without looking at the entry. If the entry is missing, return
        // `ENOENT` instead of the refusal. If it is a symlink to be followed, return `ResolveAgain`
        // so that the resolver follows it.
        Err(cause) if dentry.restrictions().guard.is_some() && cause.is_refusal() => {
            let is_followed =
                dentry.peek()?.is_symlink() && follow == Follow::Yes && !dentry.is_masked();
            Err(if is_followed { Cause::ResolveAgain } else { cause })
        }
        pinned => pinned,
    }
}

impl Pinned {
    /// Pins the inode at `dentry` if the rules allow `intent` there. This does not check for other
    /// hard links.
    fn at(dentry: &Dentry<'_>, follow: Follow, intent: Intent) -> Result<Self, Cause> {
        let inode = dentry.peek_with(|dir| raw::pin(dir, dentry.name()))??;
        let metadata = inode.metadata()?;
        let (file_type, restrictions) = (metadata.file_type, dentry.restrictions());
        let is_masked = intent != Intent::Inspect && !file_type.is_dir() && dentry.is_masked();
        if file_type.is_symlink() && follow == Follow::Yes && !is_masked {
            return Err(Cause::ResolveAgain);
        }
        let allows_devices = restrictions.allows_devices;
        // Writing to a device changes nothing in the filesystem, so it is allowed on a read-only
        // mount.
        let is_device_io = intent.writes() && file_type == FileType::Device && allows_devices;
        if intent != Intent::Inspect {
            dentry.check_not_temporary()?;
        } else if restrictions.no_access && !file_type.is_symlink() {
            return Err(Cause::ESCAPE);
        }
        if intent.reads() && is_masked {
            dentry.check(Access::Inspect, file_type)?;
        }
        if (intent.reads() && !is_masked) || is_device_io {
            dentry.check(Access::Read, file_type)?;
        }
        if intent.modifies() && !is_device_io {
            dentry.check(Access::Write, file_type)?;
        }
        let is_mount_point = dentry.ending == Ending::Mount;
        let name =
            (intent == Intent::Link).then(|| (dentry.mount().clone(), dentry.path_in_mount()));
        let masked_at = is_masked.then(|| dentry.location());
        Ok(Self { inode, metadata, intent, masked_at, is_mount_point, allows_devices, name })
    }

    /// Wraps a descriptor that no rule covers and that the caller already holds: a pipe, a memfd or
    /// an entry of `/proc`. No check is made, so the caller must ensure that `intent` is allowed.
    pub(crate) fn outside_view(fd: OwnedFd, intent: Intent) -> Result<Self, Cause> {
        let inode = PathFd::from(fd);
        let metadata = inode.metadata()?;
        Ok(Self {
            inode,
            metadata,
            intent,
            masked_at: None,
            is_mount_point: true,
            allows_devices: false,
            name: None,
        })
    }

    /// Like [`Self::outside_view`], for one of the command's standard streams or terminals.
    pub(crate) fn stream(fd: OwnedFd, intent: Intent) -> Result<Self, Cause> {
        Ok(Self { allows_devices: true, ..Self::outside_view(fd, intent)? })
    }

    /// Returns the metadata from when the inode was pinned.
    pub(crate) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(crate) fn file_type(&self) -> FileType {
        self.metadata.file_type
    }

    /// Returns whether the inode must appear as an empty file. A masked inode cannot be opened.
    pub(crate) fn is_masked(&self) -> bool {
        self.masked_at.is_some()
    }

    pub(crate) fn masked_path(&self) -> Option<&[u8]> {
        self.masked_at.as_deref()
    }

    /// Returns whether the inode is in a mount whose devices may be controlled with `ioctl`.
    pub(crate) fn allows_devices(&self) -> bool {
        self.allows_devices
    }

    pub(crate) fn is_on_procfs(&self) -> Result<bool, Cause> {
        Ok(self.inode.is_on_procfs(self.metadata.id.dev)?)
    }

    fn inode_if(&self, is_covered: bool) -> Result<&PathFd, Cause> {
        if is_covered && !self.is_masked() { Ok(&self.inode) } else { Err(OsError::Access.into()) }
    }

    fn inode_for_open(&self, flags: OFlags) -> Result<&PathFd, Cause> {
        let wanted = Intent::of_open(flags);
        self.inode_if(self.intent == wanted || self.intent == Intent::ReadWrite)
    }

    /// Opens the pinned inode. Unless `flags` has `O_NONBLOCK`, this can block on a FIFO or a
    /// lease.
    pub(crate) fn open(&self, flags: OFlags) -> Result<OwnedFd, Cause> {
        let inode = self.inode_for_open(flags)?;
        let file = inode.reopen(flags)?;
        if Intent::of_open(flags).writes() {
            crate::vfs::ops::open::drop_setid_bits(inode, &self.metadata);
        }
        Ok(file)
    }

    /// Returns a path in `/proc` that leads to the pinned inode from any thread of the host, while
    /// `self` lives. It is for the calls that open nothing and take no descriptor: `getxattr`,
    /// `inotify_add_watch`, and `connect` to a socket.
    pub(crate) fn proc_link(&self) -> Result<String, Cause> {
        let is_socket = self.intent == Intent::Read && self.file_type() == FileType::Socket;
        Ok(self.inode_if(is_socket || self.intent == Intent::Inspect)?.proc_link()?)
    }

    pub(crate) fn read_link(&self) -> Result<Vec<u8>, Cause> {
        Ok(self.inode_if(self.intent == Intent::Inspect)?.read_link()?)
    }

    /// Prepares a [`Self::open`] that a child process will perform. `self` must stay alive until
    /// then.
    pub(crate) fn prepare_open(&self, flags: OFlags) -> Result<PreparedOpen, Cause> {
        let inode = self.inode_for_open(flags)?;
        if Intent::of_open(flags).writes() {
            crate::vfs::ops::open::drop_setid_bits(inode, &self.metadata);
        }
        Ok(inode.prepare_open(flags)?)
    }

    pub(super) fn directory_to_write_in(&self) -> Result<&PathFd, Cause> {
        self.inode_if(self.intent.writes())
    }

    pub(super) fn current_metadata(&self) -> Result<Metadata, Cause> {
        Ok(self.inode.metadata()?)
    }

    pub(super) fn link_source(&self) -> Result<&PathFd, Cause> {
        if self.is_mount_point && !self.metadata.is_dir() {
            return Err(OsError::CrossDevice.into());
        }
        self.inode_if(self.intent == Intent::Link)
    }

    /// Sets the file's length, as `truncate` does. `size_limit` is the command's `RLIMIT_FSIZE`,
    /// which is checked here because the kernel does not apply it to this thread.
    pub(crate) fn truncate(&self, len: u64, size_limit: Option<u64>) -> Result<(), Cause> {
        match self.file_type() {
            FileType::File => {}
            FileType::Dir => return Err(OsError::IsDir.into()),
            _ => return Err(OsError::Invalid.into()),
        }
        let file = self.open(OFlags::WRONLY | OFlags::NONBLOCK)?;
        if len > self.metadata.len && size_limit.is_some_and(|limit| len > limit) {
            return Err(OsError::TooLarge.into());
        }
        Ok(rustix::fs::ftruncate(file, len)?)
    }

    pub(crate) fn change(&self, change: &InodeChange) -> Result<(), Cause> {
        let (inode, file_type) = (self.inode_if(self.intent == Intent::Change)?, self.file_type());
        Ok(match *change {
            InodeChange::Mode(_) if file_type.is_symlink() => Err(Errno::OPNOTSUPP.into()),
            InodeChange::Mode(mode) => {
                Attribute::Permissions(Permissions::from_mode(mode)).set_on(inode, file_type)
            }
            InodeChange::Owner { user, group } => {
                Attribute::Owner { uid: Some(user), gid: Some(group) }.set_on(inode, file_type)
            }
            InodeChange::Times(ref times) => inode.utimens(times),
            InodeChange::SetXattr { ref name, ref value, flags } => {
                inode.setxattr(name, value, flags)
            }
            InodeChange::RemoveXattr { ref name } => inode.removexattr(name),
            InodeChange::Flags(ref flags @ InodeFlags::FileAttr(_)) => inode.set_inode_flags(flags),
            InodeChange::Flags(ref flags) if file_type.is_file() || file_type.is_dir() => {
                inode.set_inode_flags(flags)
            }
            InodeChange::Flags(_) => Err(Errno::NOTTY.into()),
        }?)
    }
}
