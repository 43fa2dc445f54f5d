//! Turns a call's arguments into what `vfs` takes: a start directory and a path.
//!
//! To find the start directory for a relative path, the broker reads the path of the caller's
//! working directory or `dirfd` from `/proc`, and looks that path up in the command's view. The
//! caller's descriptor may refer to a directory outside the view, so `vfs` checks it before
//! resolving a path from it.

use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, Stat};
use rustix::io::Errno;

use super::Handler;
use super::call::Argument;
use crate::ErrorKind;
use crate::error::{Cause, OsError};
use crate::vfs::{At, Context, Follow, Intent, OwnedDir, PROCFS, Pinned, file_type, path};

/// The suffix that `/proc` appends to the path of an open file that has been unlinked.
pub(super) const DELETED: &[u8] = b" (deleted)";

/// The longest path, in bytes, by which the broker reopens the caller's working directory or
/// `dirfd`. Reopening costs more the deeper the directory is, so for a longer path the broker
/// starts from the caller's own descriptor.
const MAX_REOPENED: usize = 256;

pub(super) enum Operand {
    /// A path that is resolved from `start`, or from `/` if `start` is `None`.
    Path { start: Option<OwnedDir>, path: Vec<u8>, follow: Follow },
    /// The inode behind one of the command's descriptors, and the path that `/proc` reports for it.
    Descriptor { fd: OwnedFd, path: Vec<u8> },
    /// An entry of `/proc` that the caller may read.
    Procfs { fd: OwnedFd, path: Vec<u8> },
}

impl Operand {
    pub(super) fn spelling(&self) -> &[u8] {
        let (Self::Path { path, .. } | Self::Descriptor { path, .. } | Self::Procfs { path, .. }) =
            self;
        path
    }

    /// Returns the start directory and path, for a call that acts on a name. Fails with `EPERM` for
    /// the other operands, since no name in `/proc` can be created or removed.
    pub(super) fn at<'a>(&'a self, cx: &'a Context<'_>) -> Result<At<'a>, Cause> {
        let Self::Path { start, path, .. } = self else { return Err(Errno::PERM.into()) };
        let path = path::as_path(path);
        Ok(start.as_ref().map_or_else(|| cx.at(path), |start| At::Path(start.as_dir(), path)))
    }
}

pub(super) fn same_inode(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}

pub(super) fn is_inode(pinned: &Pinned, stat: &Stat) -> bool {
    let id = pinned.metadata().id;
    (id.dev, id.ino) == (stat.st_dev, stat.st_ino)
}

impl Handler<'_> {
    pub(super) fn operand(&self, cx: &Context<'_>, argument: &Argument) -> Result<Operand, Cause> {
        let (dir, path, follow) = match *argument {
            Argument::Descriptor(fd) => return self.descriptor(self.caller.pin(fd)?),
            Argument::OpenFile(fd) => {
                self.caller.expect_open_file(fd)?;
                return self.descriptor(self.caller.pin(fd)?);
            }
            Argument::Path { dir, ref path, follow } => (dir, path.clone(), follow),
        };
        if path::is_absolute(&path) {
            return Ok(Operand::Path { start: None, path, follow });
        }
        match self.caller.path_of(dir) {
            Ok(start) if !start.ends_with(DELETED) && start.len() <= MAX_REOPENED => {
                // Reopening by path fails if an ancestor cannot be searched or has just been moved.
                // Fall back to the caller's descriptor then.
                starting_at(cx, &start, None, &path, follow)
                    .or_else(|_| self.beneath_descriptor(cx, self.caller.pin(dir)?, path, follow))
            }
            // Until its `execve`, the keeper's child shares the host's memory and therefore the
            // host's dumpable flag. If the host is not dumpable, reading the child's links in
            // `/proc` fails with `EACCES`. Use the command's initial working directory then.
            Err(Errno::ACCESS) if self.server.started.get().is_none() => {
                starting_at(cx, &self.server.config.first_dir, None, &path, follow)
            }
            _ => self.beneath_descriptor(cx, self.caller.pin(dir)?, path, follow),
        }
    }

    pub(super) fn descriptor(&self, fd: OwnedFd) -> Result<Operand, Cause> {
        let path = self.path_of(&fd)?;
        Ok(match path.starts_with(b"/") && path::is_within(&path, PROCFS) {
            true => Operand::Path { start: None, path, follow: Follow::No },
            false => Operand::Descriptor { fd, path },
        })
    }

    /// Builds the operand for `path`, relative to the open directory `dir`.
    pub(super) fn beneath_descriptor(
        &self,
        cx: &Context<'_>,
        dir: OwnedFd,
        path: Vec<u8>,
        follow: Follow,
    ) -> Result<Operand, Cause> {
        let (mut dir, mut rest) = (dir, &*path);
        loop {
            let stat = rustix::fs::fstat(&dir)?;
            if !file_type(&stat).is_dir() {
                return Err(Errno::NOTDIR.into());
            }
            // A link count of 0 does not prove that `dir` has been removed, because some
            // filesystems report 0 for every directory. So check its path in `/proc` too.
            let is_linked =
                stat.st_nlink > 0 || self.path_of(&dir).is_ok_and(|it| !it.ends_with(DELETED));
            // If `rest` starts with `..`, open the parent with `openat` below. `vfs` would find the
            // parent by walking down again from the mount's root, through every ancestor.
            let has_name = is_linked && path::split_first(rest).0 != b"..";
            if has_name {
                return self.starting_in(cx, dir, rest, follow);
            }
            // Only `.` and `..` are resolved here. Any other name would be in a removed directory,
            // which has no entries.
            match path::split_first(rest) {
                // Keep a final `..` in the path instead of resolving it here. Calls such as `rmdir`
                // return a specific error if the last component is `..`.
                (b"..", b"") if is_linked && !self.only_follows() => {
                    return self.starting_in(cx, dir, rest, follow);
                }
                (b".", b"") => return self.descriptor(dir),
                (name @ (b"." | b".."), after) => {
                    dir = rustix::fs::openat(
                        &dir,
                        name,
                        OFlags::PATH | OFlags::CLOEXEC,
                        Mode::empty(),
                    )?;
                    rest = if after.is_empty() { b"." } else { after };
                }
                _ => return Err(Errno::NOENT.into()),
            }
        }
    }

    /// Whether the call only opens the directory that a final `..` leads to. Other calls, such as
    /// `rmdir`, treat a final `..` specially.
    fn only_follows(&self) -> bool {
        self.notification.call == libc::SYS_openat
    }

    fn starting_in(
        &self,
        cx: &Context<'_>,
        dir: OwnedFd,
        path: &[u8],
        follow: Follow,
    ) -> Result<Operand, Cause> {
        let start = self.path_of(&dir)?;
        starting_at(cx, &start, Some(dir), path, follow)
    }

    fn path_of(&self, fd: &OwnedFd) -> Result<Vec<u8>, Errno> {
        self.server.dir_paths.of(fd, &self.server.own_fds)
    }
}

/// Builds the operand for `path`, relative to the directory whose path is `start`. `dir` is the
/// command's descriptor for that directory; without it, the directory is reopened by path.
fn starting_at(
    cx: &Context<'_>,
    start: &[u8],
    dir: Option<OwnedFd>,
    path: &[u8],
    follow: Follow,
) -> Result<Operand, Cause> {
    if !path::is_absolute(start) {
        // The descriptor is not a directory: its link reads like `pipe:[1234]`.
        Err(Errno::NOTDIR.into())
    } else if path::is_within(start, PROCFS) {
        Ok(Operand::Path { start: None, path: [start, path].join(&b'/'), follow })
    } else {
        let start = dir.map_or_else(|| cx.start_dir(start), |dir| cx.start_dir_of(dir, start))?;
        Ok(Operand::Path { start: Some(start), path: path.to_vec(), follow })
    }
}

impl super::Server {
    fn is_in_hosts_shm(&self, path: &std::path::Path) -> bool {
        let stand_in = self.config.shm.as_ref();
        stand_in.is_some_and(|own| path.starts_with("/dev/shm") && !path.starts_with(own))
    }

    /// Opens a handle to the inode that `operand` refers to, if the rules allow `intent` on it.
    pub(super) fn pin(
        &self,
        cx: &Context<'_>,
        operand: &Operand,
        intent: Intent,
    ) -> Result<Pinned, Cause> {
        let (fd, path) = match operand {
            Operand::Path { follow, .. } => return cx.pin(operand.at(cx)?, *follow, intent),
            Operand::Procfs { path, .. }
                if intent.modifies() && !(intent.writes() && super::procfs::is_writable(path)) =>
            {
                return Err(Errno::ACCESS.into());
            }
            Operand::Procfs { fd, .. } => return Pinned::outside_view(fd.try_clone()?, intent),
            Operand::Descriptor { fd, path } => (fd, path),
        };
        let stat = rustix::fs::fstat(fd)?;
        // A pipe, a socket or a memfd has no path, so no rule applies to it.
        let is_nameless =
            !path::is_absolute(path) || (stat.st_nlink == 0 && path.starts_with(b"/memfd:"));
        if is_nameless {
            return Pinned::outside_view(fd.try_clone()?, intent);
        }
        if self.config.streams.iter().any(|stream| stream.allows(&stat, intent)) {
            return Pinned::stream(fd.try_clone()?, intent);
        }
        let named = match cx.pin_open_file(&stat, path, intent) {
            // The directory's path is too long, or passes through a directory that cannot be
            // searched. Start from the descriptor instead of resolving the path.
            Err(cause)
                if file_type(&stat).is_dir()
                    && (cause.is(OsError::Access) || cause.kind() == ErrorKind::InvalidPath) =>
            {
                cx.forget_locations();
                let start = cx.start_dir_of(fd.try_clone()?, path)?;
                cx.pin(At::Path(start.as_dir(), ".".as_ref()), Follow::No, intent).map(Some)
            }
            named => named,
        };
        let Some(removed) = path.strip_suffix(DELETED) else {
            // If the file is not at its reported path, it has just been moved or is not in the
            // view.
            return named?.ok_or(Cause::ResolveAgain);
        };
        // The file may not be deleted at all: its real name may end in " (deleted)".
        if let Ok(Some(pinned)) = named {
            return Ok(pinned);
        }
        cx.forget_locations();
        // Refuse a file from the host's `/dev/shm`. The command's view has a private directory at
        // that path, so a check by path would wrongly give the file that directory's rights.
        if self.is_in_hosts_shm(path::as_path(removed)) {
            return Err(Cause::new(
                ErrorKind::PathEscapesSandbox,
                "it is the host's shared memory",
            ));
        }
        // Before changing a file that has other hard links, `vfs` may replace it with a copy under
        // the same name. If an earlier call on this descriptor caused that, the descriptor still
        // refers to the old inode, so act on the copy instead.
        if stat.st_nlink > 0
            && let Ok(Some(copy)) = cx.pin_open_file(&stat, removed, intent)
        {
            return Ok(copy);
        }
        cx.forget_locations();
        cx.pin_removed(fd.try_clone()?, [removed, path], intent)
    }
}
