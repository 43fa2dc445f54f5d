//! Opening a file for the command. The broker never waits in an open: it tries again later.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{self as sys, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::path::DecInt;
use rustix::pipe::{PipeFlags, SpliceFlags};

use super::call::Action;
use super::caller::Caller;
use super::listener::{Notification, Reply};
use super::operand::Operand;
use super::{Handler, Outcome, Server};
use crate::error::{Cause, OsError};
use crate::vfs::{Context, Follow, Intent, NewEntry, Pinned, file_type};
use crate::{ErrorKind, FileType};

/// An open that waits for the other end of a FIFO, or for a lease to be given up.
pub(super) struct Blocked {
    awaited: Awaited,
    flags: OFlags,
    pub(super) since: Instant,
}

enum Awaited {
    /// For this inode to open.
    Open(OwnedFd),
    /// For this reading end to have a writer.
    Writer(OwnedFd),
}

fn writes(flags: OFlags) -> bool {
    flags.intersects(OFlags::ACCMODE | OFlags::TRUNC)
}

pub(super) fn reply_with(fd: OwnedFd, flags: OFlags) -> Reply {
    Reply::File { fd, close_on_exec: flags.contains(OFlags::CLOEXEC), is_writable: writes(flags) }
}

impl Handler<'_> {
    pub(super) fn open(
        &self,
        cx: &Context<'_>,
        operand: &Operand,
        flags: OFlags,
        mode: u32,
        umask: u32,
    ) -> Result<Outcome, Cause> {
        let server = self.server;
        let intent = Intent {
            read: flags & OFlags::ACCMODE != OFlags::WRONLY,
            write: writes(flags),
            change: false,
        };
        let own_flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY;
        if flags.contains(OFlags::CREATE | OFlags::DIRECTORY) {
            return Err(Errno::INVAL.into());
        }
        if let Some(outcome) = self.open_substitute(cx, operand, flags, intent)? {
            return Ok(outcome);
        }
        if flags.contains(OFlags::TMPFILE) {
            let (dir, here) =
                (server.pin(cx, operand, Intent { read: false, ..intent })?.fd, Path::new("."));
            let file = server.with_umask(umask, mode, dir.as_fd(), here, |mode| {
                Ok(sys::openat(&dir, here, own_flags, mode)?)
            })?;
            return Ok(reply_with(file, flags).into());
        }
        let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let follow = match operand {
            Operand::Path { follow, .. } if flags.contains(OFlags::CREATE) => *follow,
            _ if is_exclusive => return Err(Errno::EXIST.into()),
            _ => return self.open_existing(operand, server.pin(cx, operand, intent)?, flags),
        };
        // Whatever is there, `name/` cannot be created.
        let last = operand.spelling().rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
        let is_name_with_slash =
            operand.spelling().ends_with(b"/") && !matches!(last, None | Some(b"." | b".."));
        if !is_exclusive && !is_name_with_slash {
            match server.pin(cx, operand, intent) {
                Err(cause) if cause.is(OsError::NoEntry) || cause.is(OsError::NotDir) => {
                    cx.forget_locations()
                }
                existing => return self.open_existing(operand, existing?, flags),
            }
        }
        let created = cx.create_with(
            operand.at(cx)?,
            NewEntry::File { follow, read: intent.read },
            |dir, name| {
                server.with_umask(umask, mode, dir, name, |mode| {
                    Ok(sys::openat(dir, name, own_flags | OFlags::EXCL, mode)?)
                })
            },
        );
        match created {
            Err(cause) if cause.is(OsError::Exists) && !is_exclusive => Err(Cause::ResolveAgain),
            created => Ok(reply_with(created?, flags).into()),
        }
    }

    fn open_existing(
        &self,
        operand: &Operand,
        file: Pinned,
        flags: OFlags,
    ) -> Result<Outcome, Cause> {
        let (server, scope) = (self.server, self.server.config.scope);
        let file_type = if file.is_masked { FileType::File } else { file_type(&file.stat) };
        match file_type {
            FileType::Dir if flags.contains(OFlags::CREATE) => return Err(Errno::ISDIR.into()),
            FileType::Dir => {}
            _ if flags.contains(OFlags::DIRECTORY) => return Err(Errno::NOTDIR.into()),
            FileType::Symlink => return Err(Errno::LOOP.into()),
            _ if file.is_masked => return Ok(reply_with(server.constant_file("")?, flags).into()),
            // The kernel does these better, where Landlock both allows them and stands behind the check.
            FileType::Fifo | FileType::Device
                if !(scope.hides_contents || (scope.has_rules && writes(flags))) =>
            {
                return Ok(Reply::Continue.into());
            }
            // Its descriptor would allow every `ioctl`, which Landlock allows only in a write grant.
            FileType::Device if !file.allows_devices => {
                return Err(Cause::new(ErrorKind::ReadOnly, "a device takes a write grant"));
            }
            FileType::Device if file.stat.st_rdev == sys::makedev(5, 0) => {
                return Ok(Outcome::OwnTerminal);
            }
            _ => {}
        }
        // Another mount of procfs would answer for the host. Only such devices have no major number.
        if !matches!(operand, Operand::Procfs { .. })
            && sys::major(file.stat.st_dev) == 0
            && sys::fstatfs(&file.fd)?.f_type == sys::PROC_SUPER_MAGIC
        {
            return Err(Errno::ACCESS.into());
        }
        let is_fifo = file_type == FileType::Fifo;
        Ok(server.try_open(file.fd, is_fifo, flags, Instant::now())?)
    }

    /// Finds the caller's controlling terminal among those that it could open by name.
    pub(super) fn open_own_terminal(&self, action: &Action) -> Result<Outcome, Cause> {
        let (&Action::Open { flags, .. }, wanted) = (action, self.caller.terminal()?) else {
            return Err(Errno::NXIO.into());
        };
        let by_name = || {
            let (path, intent) = (
                format!("/dev/pts/{}", sys::minor(wanted)),
                Intent { read: true, write: true, change: false },
            );
            let (pinned, _) = self
                .server
                .view
                .run_for_command(|cx| cx.pin(cx.at(path.as_ref()), Follow::No, intent));
            pinned
                .ok()
                .map(|pinned| pinned.fd)
                .or(self.server.terminals.find(|stat| stat.st_rdev == wanted))
        };
        let given = || self.server.config.terminal.as_ref()?.try_clone().ok();
        let is_wanted = |fd: &OwnedFd| {
            sys::fstat(fd)
                .is_ok_and(|stat| file_type(&stat) == FileType::Device && stat.st_rdev == wanted)
        };
        // Two terminals can have one number, if one is the host's. A stream is then the likelier.
        let stream =
            (0..3).filter_map(|fd| self.caller.pin(fd).ok()).filter(is_wanted).find(|fd| {
                let known = [given(), by_name()].into_iter().flatten();
                known.flat_map(sys::fstat).any(|known| {
                    sys::fstat(fd).is_ok_and(|stat| super::operand::same_inode(&stat, &known))
                })
            });
        let terminal =
            stream.or_else(|| given().filter(is_wanted)).or_else(|| by_name().filter(is_wanted));
        self.expect_waiting()?;
        Ok(self.server.try_open(terminal.ok_or(Errno::NXIO)?, false, flags, Instant::now())?)
    }
}

impl Server {
    /// Opens the very inode that `pinned` holds.
    pub(super) fn reopen(&self, pinned: &OwnedFd, flags: OFlags) -> Result<OwnedFd, Errno> {
        let flags =
            flags.difference(OFlags::NOFOLLOW | OFlags::CREATE) | OFlags::CLOEXEC | OFlags::NOCTTY;
        sys::openat(&self.own_fds, DecInt::from_fd(pinned), flags, Mode::empty())
    }

    pub(super) fn try_open(
        &self,
        pinned: OwnedFd,
        is_fifo: bool,
        flags: OFlags,
        since: Instant,
    ) -> Result<Outcome, Errno> {
        let may_wait = !flags.contains(OFlags::NONBLOCK);
        let awaited = match self.reopen(&pinned, flags | OFlags::NONBLOCK) {
            Err(Errno::AGAIN) if may_wait => Awaited::Open(pinned),
            Err(Errno::NXIO) if may_wait && is_fifo => Awaited::Open(pinned),
            Ok(reader)
                if may_wait
                    && is_fifo
                    && flags & OFlags::ACCMODE == OFlags::RDONLY
                    && !has_had_writer(&reader)? =>
            {
                Awaited::Writer(reader)
            }
            opened => return finish_open(opened?, flags),
        };
        Ok(Outcome::Blocked(Blocked { awaited, flags, since }))
    }

    /// Tries a blocked open again. A signal ends the wait, as it would in the kernel.
    pub(super) fn resume(
        &self,
        notification: &Notification,
        Blocked { awaited, flags, since }: Blocked,
    ) -> Result<Outcome, Errno> {
        const ERESTARTSYS: Errno = Errno::from_raw_os_error(512);
        let status =
            Caller { thread: notification.thread, proc: self.host_proc.as_fd() }.status()?;
        if !self.listener.is_waiting(notification.id) {
            return Err(Errno::SRCH);
        }
        let outcome = match awaited {
            Awaited::Open(pinned) => {
                let is_fifo = file_type(&sys::fstat(&pinned)?) == FileType::Fifo;
                let layers =
                    self.domains.layers_of(notification.thread, self.config.scope.has_rules)?;
                layers.run(|| self.try_open(pinned, is_fifo, flags, since))?
            }
            Awaited::Writer(reader) if has_had_writer(&reader)? => finish_open(reader, flags)?,
            awaited => Outcome::Blocked(Blocked { awaited, flags, since }),
        };
        // A signal for the whole process may be taken by another thread, which leaves nothing to restart.
        let field = |name, radix| status.numbers(name, radix).next().unwrap_or(0);
        let shared = if field("Threads", 10) == 1 { field("ShdPnd", 16) } else { 0 };
        let is_signalled = (field("SigPnd", 16) | shared) & !field("SigBlk", 16) != 0;
        if is_signalled && matches!(outcome, Outcome::Blocked(_)) {
            Err(ERESTARTSYS)
        } else {
            Ok(outcome)
        }
    }

    /// A file that holds a short `text`, and cannot be changed.
    pub(super) fn constant_file(&self, text: &str) -> Result<OwnedFd, Errno> {
        let file = sys::memfd_create(c"constant", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::io::write(&file, text.as_bytes())?;
        sys::fcntl_add_seals(&file, SealFlags::SEAL | SealFlags::GROW | SealFlags::WRITE)?;
        sys::fchmod(&file, Mode::from_raw_mode(0o644))?;
        self.reopen(&file, OFlags::RDONLY)
    }
}

pub(super) fn finish_open(file: OwnedFd, flags: OFlags) -> Result<Outcome, Errno> {
    if !flags.contains(OFlags::NONBLOCK) {
        sys::fcntl_setfl(&file, flags.difference(OFlags::ASYNC))?;
    }
    Ok(reply_with(file, flags).into())
}

/// Whether a writer has opened the FIFO since `reader` was opened. `tee` tells without taking any data.
fn has_had_writer(reader: &OwnedFd) -> Result<bool, Errno> {
    let (_unread, scratch) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    let has_writer = rustix::pipe::tee(reader, scratch, 1, SpliceFlags::NONBLOCK) != Ok(0);
    Ok(has_writer
        || rustix::event::poll(
            &mut [PollFd::new(reader, PollFlags::IN)],
            Some(&Timespec::default()),
        )? > 0)
}
