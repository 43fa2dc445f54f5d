//! What the broker does for each call, once its operands are known. Opens are in `open`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self as sys, AtFlags, Gid, Mode, OFlags, RenameFlags, Uid};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::call::{Action, Change, FS_IOC_FSSETXATTR};
use super::listener::Reply;
use super::operand::Operand;
use super::{Handler, Outcome};
use crate::error::{Cause, OsError};
use crate::exec::Tier;
use crate::exec::linux::child::sys::syscall;
use crate::exec::plan::User;
use crate::vfs::{Context, Follow, Intent, NewEntry, Pinned, Replace, file_type, path};
use crate::{ErrorKind, FileType};

impl Handler<'_> {
    pub(super) fn perform(
        &self,
        cx: &Context<'_>,
        action: &Action,
        operands: &[Operand],
        umask: u32,
    ) -> Result<Outcome, Cause> {
        let (server, first, second) = (self.server, &operands[0], &operands[operands.len() - 1]);
        // A refusal is for what would have happened. The kernel has its own word for the rest.
        let exists = |cause: &Cause| {
            cause.is_refusal().then(|| first.at(cx).and_then(|at| cx.lookup(at, Follow::No)))
        };
        let unless_missing = |cause| match exists(&cause) {
            Some(Err(missing)) if missing.is(OsError::NoEntry) => missing,
            _ => cause,
        };
        match *action {
            Action::Open { flags, mode } => return self.open(cx, first, flags, mode, umask),
            Action::Bind { socket } => {
                return self.bind(cx, first, socket, umask).map(Outcome::from);
            }
            Action::Execute => return self.check_execute(cx, first).map(Outcome::from),
            Action::Connect => return self.check_connect(cx, first).map(Outcome::from),
            Action::Mkdir { mode } => {
                cx.create_with(first.at(cx)?, NewEntry::Node(FileType::Dir), |dir, name| {
                    server.with_umask(umask, mode, dir, name, |mode| {
                        Ok(sys::mkdirat(dir, name, mode)?)
                    })
                })
            }
            Action::Mknod { mode } => {
                let (raw, new) = match mode & libc::S_IFMT {
                    0 | libc::S_IFREG => (sys::FileType::RegularFile, FileType::File),
                    libc::S_IFIFO => (sys::FileType::Fifo, FileType::Fifo),
                    libc::S_IFSOCK => (sys::FileType::Socket, FileType::Socket),
                    libc::S_IFCHR | libc::S_IFBLK | libc::S_IFDIR => return Err(Errno::PERM.into()),
                    _ => return Err(Errno::INVAL.into()),
                };
                cx.create_with(first.at(cx)?, NewEntry::Node(new), |dir, name| {
                    server.with_umask(umask, mode & 0o7777, dir, name, |mode| {
                        Ok(sys::mknodat(dir, name, raw, mode, 0)?)
                    })
                })
            }
            Action::Symlink { ref target } => cx
                .symlink(path::as_path(target), first.at(cx)?)
                .map_err(|cause| match exists(&cause) {
                    Some(Ok(())) => Errno::EXIST.into(),
                    _ => cause,
                }),
            Action::Link => self.link(cx, first, second),
            Action::Rename(RenameFlags::EXCHANGE) => {
                cx.exchange(first.at(cx)?, second.at(cx)?).map_err(unless_missing)
            }
            Action::Rename(flags) => {
                let how = if flags == RenameFlags::NOREPLACE { Replace::No } else { Replace::Yes };
                cx.rename(first.at(cx)?, second.at(cx)?, how).map_err(unless_missing)
            }
            Action::Unlink => cx.unlink(first.at(cx)?).map_err(unless_missing),
            Action::Rmdir => cx.rmdir(first.at(cx)?).map_err(unless_missing),
            Action::Truncate(len) => self.truncate(
                &server.pin(cx, first, Intent { write: true, ..Intent::default() })?,
                len,
            ),
            Action::Change(ref change) => self.change(
                &server.pin(cx, first, Intent { change: true, ..Intent::default() })?,
                change,
            ),
            Action::RestrictSelf { .. } | Action::Other => Err(Errno::NOSYS.into()),
        }
        .map(|()| Reply::Done.into())
    }

    fn link(&self, cx: &Context<'_>, from: &Operand, to: &Operand) -> Result<(), Cause> {
        let source =
            match self.server.pin(cx, from, Intent { read: true, change: true, write: false }) {
                // As Landlock answers. Programs then copy the file, and nothing has gone wrong.
                Err(cause) if cause.kind() == ErrorKind::ReadOnly && cause.is_refusal() => {
                    return Err(Errno::XDEV.into());
                }
                source => source?,
            };
        let file_type = file_type(&source.stat);
        cx.create_with(to.at(cx)?, NewEntry::Link(file_type), |dir, name| {
            if source.is_mount_point && !file_type.is_dir() {
                return Err(Errno::XDEV.into());
            }
            Ok(sys::linkat(
                &self.server.own_fds,
                DecInt::from_fd(&source.fd),
                dir,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        })
    }

    fn truncate(&self, file: &Pinned, len: u64) -> Result<(), Cause> {
        match file_type(&file.stat) {
            FileType::File => {}
            FileType::Dir => return Err(Errno::ISDIR.into()),
            _ => return Err(Errno::INVAL.into()),
        }
        // `RLIMIT_FSIZE` binds the command, and not this thread.
        if len > file.stat.st_size as u64
            && self.server.config.max_file_size.is_some_and(|limit| len > limit)
        {
            return Err(Errno::FBIG.into());
        }
        Ok(sys::ftruncate(self.server.reopen(&file.fd, OFlags::WRONLY | OFlags::NONBLOCK)?, len)?)
    }

    /// The command's user namespace has its own ids alone, and not even the host's other groups.
    fn are_mapped(&self, user: Option<u32>, group: Option<u32>) -> bool {
        let own = self.server.config.other_user.unwrap_or_else(User::of_host);
        self.server.config.tier != Tier::Namespaces
            || (user.is_none_or(|id| id == own.uid) && group.is_none_or(|id| id == own.gid))
    }

    /// After its version, an ACL has a tag, permissions and an id for each entry.
    fn is_mapped_acl(&self, acl: &[u8]) -> bool {
        const ACL_USER: u8 = 2;
        const ACL_GROUP: u8 = 8;
        let (entries, _) = acl.get(4..).unwrap_or_default().as_chunks::<8>();
        entries.iter().all(|&[tag, _, _, _, id @ ..]| {
            let id = u32::from_le_bytes(id);
            self.are_mapped((tag == ACL_USER).then_some(id), (tag == ACL_GROUP).then_some(id))
        })
    }

    #[allow(
        clippy::disallowed_methods,
        reason = "the path is this thread's link to a checked descriptor"
    )]
    fn change(&self, file: &Pinned, change: &Change) -> Result<(), Cause> {
        let (own_fds, number) = (&self.server.own_fds, DecInt::from_fd(&file.fd));
        let link = || format!("/proc/thread-self/fd/{}", file.fd.as_raw_fd());
        Ok(match *change {
            Change::Mode(_) if file_type(&file.stat).is_symlink() => Err(Errno::OPNOTSUPP),
            Change::Mode(mode) => {
                sys::chmodat(own_fds, number, Mode::from_raw_mode(mode), AtFlags::empty())
            }
            Change::Owner { user, group } => {
                let [user, group] = [user, group].map(|id| (id != u32::MAX).then_some(id));
                let (user, group) = (user.map(Uid::from_raw), group.map(Gid::from_raw));
                match self.are_mapped(user.map(Uid::as_raw), group.map(Gid::as_raw)) {
                    true => sys::chownat(&file.fd, c"", user, group, AtFlags::EMPTY_PATH),
                    false => Err(Errno::INVAL),
                }
            }
            Change::Times(ref times) => sys::utimensat(&file.fd, c"", times, AtFlags::EMPTY_PATH),
            Change::SetXattr { ref name, ref value, .. }
                if name.starts_with(b"system.posix_acl_") && !self.is_mapped_acl(value) =>
            {
                Err(Errno::INVAL)
            }
            Change::SetXattr { ref name, ref value, flags } => {
                sys::setxattr(link(), name, value, flags)
            }
            Change::RemoveXattr { ref name } => sys::removexattr(link(), name),
            Change::InodeFlags { .. }
                if !matches!(file_type(&file.stat), FileType::File | FileType::Dir) =>
            {
                Err(Errno::NOTTY)
            }
            // It holds the project id, which only the first user namespace may change.
            Change::InodeFlags { request: FS_IOC_FSSETXATTR, .. }
                if self.server.config.tier == Tier::Namespaces =>
            {
                Err(Errno::PERM)
            }
            Change::InodeFlags { request, value } => {
                let flags = |mode| mode | OFlags::NONBLOCK;
                let opened = self
                    .server
                    .reopen(&file.fd, flags(OFlags::RDONLY))
                    .or_else(|_| self.server.reopen(&file.fd, flags(OFlags::WRONLY)))?;
                // SAFETY: neither of the two requests reads more than 28 bytes, or writes any.
                unsafe { syscall!(SYS_ioctl, opened.as_raw_fd(), request, value.as_ptr()) }
                    .map_err(io::Error::from)?;
                Ok(())
            }
        }?)
    }
}

impl super::Server {
    /// Has `create` make `name` in `dir` as if this thread had the caller's `umask`.
    pub(super) fn with_umask<T>(
        &self,
        umask: u32,
        mode: u32,
        dir: BorrowedFd<'_>,
        name: &Path,
        create: impl FnOnce(Mode) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(shared) = self.shared_umask else {
            rustix::process::umask(Mode::from_raw_mode(umask));
            return create(Mode::from_raw_mode(mode));
        };
        let (created, taken) =
            (create(Mode::from_raw_mode(mode & !umask))?, mode & !umask & shared);
        if taken != 0 {
            let entry = sys::openat(
                dir,
                name,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            let found = sys::fstat(&entry)?;
            // Unless something else has taken the name since.
            if found.st_mode & 0o777 == mode & 0o777 & !umask & !shared && name != Path::new(".") {
                let wanted = Mode::from_raw_mode(found.st_mode & 0o7777 | taken);
                sys::chmodat(&self.own_fds, DecInt::from_fd(&entry), wanted, AtFlags::empty())?;
            }
        }
        Ok(created)
    }
}
