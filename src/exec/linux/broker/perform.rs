//! Maps each call to its `vfs` operation, once its operands are known. The `open` module handles
//! the calls that open a file.

use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::call::Action;
use super::listener::CallReply;
use super::operand::Operand;
use super::{Answer, Handler};
use crate::error::{Cause, OsError};
use crate::exec::Tier;
use crate::exec::plan::User;
use crate::vfs::{Context, Follow, InodeChange, InodeFlags, Intent, OpenHow, Replace, Umask, path};
use crate::{ErrorKind, FileType};

impl Handler<'_> {
    pub(super) fn perform(
        &self,
        cx: &Context<'_>,
        action: &Action,
        operands: &[Operand],
        umask: u32,
    ) -> Result<Answer, Cause> {
        let (server, first, second) = (self.server, &operands[0], &operands[operands.len() - 1]);
        let umask = Umask { caller: umask, shared: server.shared_umask };
        // Report a refusal only if the call could have succeeded. If a file that the call needs is
        // missing, or one that it would create exists, return `ENOENT` or `EEXIST` as Linux does.
        let exists = |cause: &Cause| {
            cause.is_refusal().then(|| first.at(cx).and_then(|at| cx.lookup(at, Follow::No)))
        };
        let unless_missing = |cause| match exists(&cause) {
            Some(Err(missing)) if missing.is(OsError::NoEntry) => missing,
            _ => cause,
        };
        match *action {
            Action::Open { flags, mode, limits } => {
                let how = OpenHow { flags, mode, umask, limits };
                return match self.open(cx, first, how) {
                    Err(Cause::UncheckedWrite) => self.open_staged(cx, first, how),
                    opened => opened,
                };
            }
            Action::Bind { socket } => {
                return self.bind(cx, first, socket, umask).map(Answer::from);
            }
            Action::Inspect(ref query) => return self.inspect(cx, first, query).map(Answer::from),
            Action::MapMasked => cx
                .check_spelling(first.spelling(), FileType::File, Intent::Read)
                .and(Err(Errno::ACCESS.into())),
            Action::Execute => return self.check_execute(cx, first).map(Answer::from),
            Action::Connect => return self.reach_socket(cx, first).map(Answer::from),
            Action::Mkdir { mode } => cx.mknod(first.at(cx)?, FileType::Dir, mode, umask),
            Action::Mknod { mode } => {
                let file_type = match mode & libc::S_IFMT {
                    0 | libc::S_IFREG => FileType::File,
                    libc::S_IFIFO => FileType::Fifo,
                    libc::S_IFSOCK => FileType::Socket,
                    libc::S_IFCHR | libc::S_IFBLK => FileType::Device,
                    libc::S_IFDIR => return Err(Errno::PERM.into()),
                    _ => return Err(Errno::INVAL.into()),
                };
                cx.mknod(first.at(cx)?, file_type, mode, umask)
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
            Action::Truncate(len) => {
                server.pin(cx, first, Intent::Write)?.truncate(len, server.config.max_file_size)
            }
            Action::Change(ref change) => {
                let file = server.pin(cx, first, Intent::Change)?;
                self.check_in_namespace(change).and_then(|()| file.change(change))
            }
            Action::RestrictSelf { .. } | Action::Native | Action::Other => {
                Err(Errno::NOSYS.into())
            }
        }
        .map(|()| CallReply::Done.into())
    }

    fn link(&self, cx: &Context<'_>, from: &Operand, to: &Operand) -> Result<(), Cause> {
        match self.server.pin(cx, from, Intent::Link) {
            // Return `EXDEV` for a read-only source, as Landlock does. Programs then copy the file
            // instead.
            Err(cause) if cause.kind() == ErrorKind::ReadOnly && cause.is_refusal() => {
                Err(Errno::XDEV.into())
            }
            source => cx.link_pinned(&source?, to.at(cx)?),
        }
    }

    /// Returns the error that the kernel would return for `change` in the command's user namespace.
    /// The broker runs outside that namespace, so its own call would not get that error.
    fn check_in_namespace(&self, change: &InodeChange) -> Result<(), Cause> {
        let given = |id| (id != u32::MAX).then_some(id);
        match *change {
            InodeChange::Owner { user, group } if !self.are_mapped(given(user), given(group)) => {
                Err(Errno::INVAL.into())
            }
            InodeChange::SetXattr { ref name, ref value, .. }
                if name.starts_with(b"system.posix_acl_") && !self.is_mapped_acl(value) =>
            {
                Err(Errno::INVAL.into())
            }
            // `struct fsxattr` holds the project id, which only the initial user namespace may
            // change.
            InodeChange::Flags(InodeFlags::Extended(_) | InodeFlags::FileAttr(_))
                if self.server.config.tier == Tier::Namespaces =>
            {
                Err(Errno::PERM.into())
            }
            _ => Ok(()),
        }
    }

    /// Whether `user` and `group` are mapped in the command's user namespace. That namespace maps
    /// only the command's own user and group, and none of the host's supplementary groups.
    fn are_mapped(&self, user: Option<u32>, group: Option<u32>) -> bool {
        let own = self.server.config.other_user.unwrap_or_else(User::of_host);
        self.server.config.tier != Tier::Namespaces
            || (user.is_none_or(|id| id == own.uid) && group.is_none_or(|id| id == own.gid))
    }

    /// Whether every id in the POSIX ACL `acl` is mapped. The value is a 4-byte version followed by
    /// 8-byte entries, each with a tag, permissions and an id.
    fn is_mapped_acl(&self, acl: &[u8]) -> bool {
        const ACL_USER: u8 = 2;
        const ACL_GROUP: u8 = 8;
        let (entries, _) = acl.get(4..).unwrap_or_default().as_chunks::<8>();
        entries.iter().all(|&[tag, _, _, _, id @ ..]| {
            let id = u32::from_le_bytes(id);
            self.are_mapped((tag == ACL_USER).then_some(id), (tag == ACL_GROUP).then_some(id))
        })
    }
}
