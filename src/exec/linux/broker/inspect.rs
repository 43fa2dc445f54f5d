//! Handles `readlink`, `getxattr`, `listxattr` and `inotify_add_watch`, which reveal something
//! about a file without opening it. Landlock checks none of them, so the `landlock` tier brokers
//! them.

use std::ffi::{c_int, c_long};
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::io::Errno;

use super::Handler;
use super::call::Argument;
use super::caller::Caller;
use super::listener::CallReply;
use super::operand::Operand;
use crate::ErrorKind;
use crate::Operation;
use crate::error::Cause;
use crate::exec::allowed::follow;
use crate::exec::linux::child::sys::syscall;
use crate::vfs::{Context, Follow, Intent, Pinned};

pub(super) const CALLS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
    libc::SYS_readlinkat,
    libc::SYS_getxattr,
    libc::SYS_lgetxattr,
    libc::SYS_listxattr,
    libc::SYS_llistxattr,
    libc::SYS_inotify_add_watch,
];

/// The numbers of `getxattrat` and `listxattrat`. The seccomp filter fails them with `ENOSYS`, as
/// an older kernel does, so programs fall back to the calls in [`CALLS`].
pub(super) const NEWER_CALLS: [c_long; 2] = [464, 465];

/// The largest attribute value, and the longest list of names.
const XATTR_SIZE_MAX: usize = 64 << 10;

/// Where in the caller's memory a result goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    address: u64,
    len: usize,
}

#[derive(Debug)]
pub(super) enum Query {
    LinkTarget(Buffer),
    Xattr { name: Vec<u8>, value: Buffer },
    XattrNames(Buffer),
    Watch { inotify: c_int, mask: u32 },
}

impl Query {
    /// Decodes the arguments of `call`, which must be one of [`CALLS`].
    pub(super) fn decode(
        call: c_long,
        [a, b, c, d, ..]: [u64; 6],
        caller: Caller<'_>,
    ) -> Result<(Self, Argument), Errno> {
        let buffer = |address, len: u64| Buffer { address, len: XATTR_SIZE_MAX.min(len as usize) };
        let link = |address, len: u64| match len as c_int {
            len @ 1.. => Ok(Self::LinkTarget(buffer(address, len as u64))),
            _ => Err(Errno::INVAL),
        };
        let (query, dir, path) = match call {
            libc::SYS_readlinkat => (link(c, d)?, a as c_int, b),
            libc::SYS_getxattr | libc::SYS_lgetxattr => {
                let name = caller.read_xattr_name(b)?;
                (Self::Xattr { name, value: buffer(c, d) }, libc::AT_FDCWD, a)
            }
            libc::SYS_listxattr | libc::SYS_llistxattr => {
                (Self::XattrNames(buffer(b, c)), libc::AT_FDCWD, a)
            }
            libc::SYS_inotify_add_watch => {
                (Self::Watch { inotify: a as c_int, mask: c as u32 }, libc::AT_FDCWD, b)
            }
            _ => (link(b, c)?, libc::AT_FDCWD, a),
        };
        let follows = match query {
            Self::Watch { mask, .. } => mask & libc::IN_DONT_FOLLOW == 0,
            _ => matches!(call, libc::SYS_getxattr | libc::SYS_listxattr),
        };
        let follow = if follows { Follow::Yes } else { Follow::No };
        match caller.read_string(path, libc::PATH_MAX as usize)? {
            path if !path.is_empty() => Ok((query, Argument::Path { dir, path, follow })),
            _ if dir != libc::AT_FDCWD => Ok((query, Argument::Descriptor(dir))),
            _ => Err(Errno::NOENT),
        }
    }

    pub(super) fn operation(&self) -> Operation {
        match self {
            Self::LinkTarget(_) => Operation::ReadLink,
            Self::Xattr { .. } => Operation::GetXattr,
            Self::XattrNames(_) => Operation::ListXattr,
            Self::Watch { .. } => Operation::Read,
        }
    }
}

impl Handler<'_> {
    #[allow(clippy::disallowed_methods, reason = "the path is a link to a checked descriptor")]
    pub(super) fn inspect(
        &self,
        cx: &Context<'_>,
        operand: &Operand,
        query: &Query,
    ) -> Result<CallReply, Cause> {
        let file = match (self.server.pin(cx, operand, Intent::Inspect), query) {
            // Answer `EINVAL` ("not a symlink") for a path outside the grants. `realpath` calls
            // `readlink` on every ancestor of the sandbox's root, and would fail on any other
            // error.
            (Err(cause), Query::LinkTarget(_)) if cause.kind() == ErrorKind::PathEscapesSandbox => {
                return Err(Errno::INVAL.into());
            }
            (file, _) => file?,
        };
        let is_symlink = file.file_type().is_symlink();
        if is_symlink && !matches!(operand, Operand::Procfs { .. }) && !self.may_see_link(&file)? {
            return Err(Cause::ESCAPE);
        }
        let (buffer, bytes) = match *query {
            Query::LinkTarget(_) if !is_symlink => {
                let is_by_descriptor = matches!(operand, Operand::Descriptor { .. });
                return Err(if is_by_descriptor { Errno::NOENT } else { Errno::INVAL }.into());
            }
            Query::LinkTarget(buffer) => {
                let mut target = self.link_target(operand, &file)?;
                target.truncate(buffer.len);
                (buffer, target)
            }
            Query::Xattr { value: buffer, .. } | Query::XattrNames(buffer) => {
                let mut bytes = vec![0; buffer.len];
                let len = match query {
                    Query::Xattr { name, .. } => {
                        rustix::fs::getxattr(file.proc_link()?, name, &mut *bytes)?
                    }
                    _ => rustix::fs::listxattr(file.proc_link()?, &mut *bytes)?,
                };
                // An empty buffer asks only for the size.
                if buffer.len == 0 {
                    return Ok(CallReply::Value(len as i64));
                }
                bytes.truncate(len);
                (buffer, bytes)
            }
            Query::Watch { inotify, mask } => return self.watch(&file, inotify, mask),
        };
        let memory = self.caller.open_memory(rustix::fs::OFlags::WRONLY)?;
        self.expect_waiting()?;
        match rustix::io::pwrite(memory, &bytes, buffer.address) {
            Ok(len) if len == bytes.len() => Ok(CallReply::Value(len as i64)),
            _ => Err(Errno::FAULT.into()),
        }
    }

    /// Whether the command may read the symlink `link`. A symlink outside the grants is visible if
    /// it is directly in `/dev`, like `/dev/stdin`, or leads to a grant or a grant's ancestor, like
    /// `/bin`.
    #[allow(clippy::disallowed_methods, reason = "the path is a link to a checked descriptor")]
    fn may_see_link(&self, link: &Pinned) -> Result<bool, Cause> {
        let location = std::fs::read_link(link.proc_link()?)?;
        let granted = || self.server.granted.iter();
        let is_granted = |path: &Path| granted().any(|grant| path.starts_with(grant));
        let is_on_the_way = |path: &Path| granted().any(|grant| grant.starts_with(path));
        Ok(is_granted(&location)
            || location.parent() == Some("/dev".as_ref())
            || follow(&location).is_ok_and(|(end, _)| is_granted(&end) || is_on_the_way(&end)))
    }

    fn link_target(&self, operand: &Operand, link: &Pinned) -> Result<Vec<u8>, Cause> {
        let process = || self.caller.status()?.own_id("Tgid");
        Ok(match operand {
            Operand::Procfs { path, .. } if path == b"/proc/self" => process()?.to_string().into(),
            Operand::Procfs { path, .. } if path == b"/proc/thread-self" => {
                format!("{}/task/{}", process()?, self.caller.thread).into()
            }
            _ => link.read_link()?,
        })
    }

    fn watch(&self, file: &Pinned, inotify: c_int, mask: u32) -> Result<CallReply, Cause> {
        let inotify = match self.caller.duplicate(inotify, &self.server.closing) {
            // `pidfd_getfd` is blocked, as in Docker's default seccomp profile, so the broker
            // cannot get the inotify descriptor. Let the kernel execute the caller's own call.
            Err(Errno::PERM | Errno::NOSYS) => return Ok(CallReply::Continue),
            inotify => inotify?,
        };
        self.expect_waiting()?;
        // Name `file` by its descriptor's link in `/proc`, and clear `IN_DONT_FOLLOW` so that the
        // kernel follows that link. If `file` is itself a symlink, the kernel still watches the
        // symlink and not its target.
        let (path, mask) = (format!("{}\0", file.proc_link()?), mask & !libc::IN_DONT_FOLLOW);
        // SAFETY: `path` ends with a NUL.
        let added =
            unsafe { syscall!(SYS_inotify_add_watch, inotify.as_raw_fd(), path.as_ptr(), mask) };
        Ok(CallReply::Value(added.map_err(std::io::Error::from)? as i64))
    }
}
