//! Handles `bind` of a Unix socket to a path, which creates a socket file.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Handler;
use super::caller::{Caller, Fields};
use super::listener::CallReply;
use super::operand::{Operand, same_inode};
use crate::error::{Cause, OsError};
use crate::exec::linux::child::confine::Ruleset;
use crate::exec::linux::child::sys::{self, Setting, syscall};
use crate::vfs::path::as_path;
use crate::vfs::{Context, Umask};

impl Handler<'_> {
    pub(super) fn bind(
        &self,
        cx: &Context<'_>,
        at: &Operand,
        socket: i32,
        umask: Umask,
    ) -> Result<CallReply, Cause> {
        let bound = cx.bind_with(at.at(cx)?, umask, |dir, name, mode| {
            if self.server.lets_kernel_bind(dir)? {
                return Ok(CallReply::Continue);
            }
            match self.caller.duplicate(socket, &self.server.closing) {
                Ok(socket) => {
                    self.bind_in(&socket, at, dir, name, mode)?;
                    if let Ok(file) = rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                        self.server.config.sockets.note_file(&file);
                    }
                }
                Err(Errno::PERM | Errno::NOSYS) if self.server.config.may_make_sockets => {
                    let (twin, close_on_exec) = twin_of(self.caller, socket)?;
                    self.bind_in(&twin, at, dir, name, mode)?;
                    self.server.listener.replace_fd(
                        self.notification.id,
                        twin,
                        socket as u32,
                        close_on_exec,
                    )?;
                }
                Err(errno) => return Err(errno.into()),
            }
            Ok(CallReply::Done)
        });
        bound.map_err(
            |cause| if cause.is(OsError::Exists) { Errno::ADDRINUSE.into() } else { cause },
        )
    }

    /// Binds `socket` to the entry `name` of `dir`, which `operand` has been resolved to.
    fn bind_in(
        &self,
        socket: &OwnedFd,
        operand: &Operand,
        dir: BorrowedFd<'_>,
        name: &Path,
        mode: Mode,
    ) -> io::Result<()> {
        let cwd = self.caller.pin(libc::AT_FDCWD);
        self.expect_waiting().map_err(|_| Errno::SRCH)?;
        // The command can pass any descriptor, so check that it is a Unix socket before calling
        // `fchmod` on it.
        if rustix::net::sockopt::socket_domain(socket)? != AddressFamily::UNIX {
            return Err(Errno::INVAL.into());
        }
        let address = self.address_for(as_path(operand.spelling()), cwd.ok(), dir, name)?;
        // `bind` takes the new file's mode from the socket's mode.
        rustix::fs::fchmod(socket, mode & Mode::from_raw_mode(rustix::fs::fstat(socket)?.st_mode))?;
        bind_beneath(socket, &address, dir)
    }

    /// Returns an address that this thread can pass to `bind` to create `name` in `dir`, since
    /// Linux has no `bindat`. The command will see this address in `getsockname`, so prefer
    /// `spelled`, the path that the command passed, if it leads to the same directory.
    fn address_for(
        &self,
        spelled: &Path,
        cwd: Option<OwnedFd>,
        dir: BorrowedFd<'_>,
        name: &Path,
    ) -> io::Result<SocketAddrUnix> {
        let (has_own_cwd, wanted) = (self.server.shared_umask.is_none(), rustix::fs::fstat(dir)?);
        let leads_here = |path: &Path| {
            let (parent, flags) = (path.with_file_name("."), OFlags::PATH | OFlags::CLOEXEC);
            #[allow(clippy::disallowed_methods, reason = "the result is compared with `dir`")]
            let found =
                rustix::fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
            path.file_name() == Some(name.as_os_str())
                && found.and_then(rustix::fs::fstat).is_ok_and(|found| same_inode(&found, &wanted))
        };
        let enter = |cwd: OwnedFd| has_own_cwd && rustix::process::fchdir(cwd).is_ok();
        if (spelled.is_absolute() || cwd.is_some_and(enter)) && leads_here(spelled) {
            return Ok(SocketAddrUnix::new(spelled)?);
        }
        let real = self.server.path_of_dir(dir)?.join(name);
        if let Ok(address) = SocketAddrUnix::new(&real)
            && leads_here(&real)
        {
            return Ok(address);
        }
        Ok(match has_own_cwd {
            true => rustix::process::fchdir(dir).and_then(|()| SocketAddrUnix::new(name))?,
            false => SocketAddrUnix::new(
                Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name),
            )?,
        })
    }
}

/// Binds `socket` on a new thread that Landlock allows to create sockets only beneath `dir`.
///
/// The restriction is needed because `bind` resolves the path in `address` again, and a directory
/// on that path may have been replaced by a symlink since the check. The command cannot do that
/// while the broker holds `Sockets::names`, but another process could.
fn bind_beneath(socket: &OwnedFd, address: &SocketAddrUnix, dir: BorrowedFd<'_>) -> io::Result<()> {
    let ruleset = Ruleset::for_binding(dir)?;
    let bind = || {
        sys::prctl(Setting::NoNewPrivileges)?;
        // SAFETY: takes no pointer.
        unsafe { syscall!(SYS_landlock_restrict_self, ruleset.raw(), 0) }?;
        Ok(rustix::net::bind(socket, address)?)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, bind)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Creates a Unix socket of the same type as the caller's `socket`. Also returns whether the
/// caller's descriptor has `O_CLOEXEC`.
pub(super) fn twin_of(caller: Caller<'_>, socket: i32) -> Result<(OwnedFd, bool), Errno> {
    let info = Fields(caller.read_file(&format!("fdinfo/{socket}"))?);
    let [flags, inode] = [("flags", 8), ("ino", 10)]
        .map(|(name, radix)| info.numbers(name, radix).next().unwrap_or(0));
    // In `/proc/net/unix`, the fifth column is the socket's type, and the seventh is its inode.
    let table = caller.read_file("net/unix")?;
    let row = String::from_utf8_lossy(&table).lines().find_map(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        (columns.get(6)?.parse() == Ok(inode)).then(|| u32::from_str_radix(columns[4], 16).ok())?
    });
    let own_flags = SocketFlags::from_bits_truncate(flags as u32) | SocketFlags::CLOEXEC;
    let twin = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::from_raw(row.ok_or(Errno::INVAL)?),
        own_flags,
        None,
    )?;
    Ok((twin, flags & libc::O_CLOEXEC as u64 != 0))
}

impl super::Server {
    fn path_of_dir(&self, dir: BorrowedFd<'_>) -> io::Result<PathBuf> {
        let path = rustix::fs::readlinkat(&self.own_fds, rustix::path::DecInt::from_fd(dir), [])?;
        Ok(as_path(path.as_bytes()).to_owned())
    }

    /// Whether the broker can let the kernel execute the caller's `bind` in `dir`. The command's
    /// Landlock ruleset must allow creating a socket there. It must also refuse every forbidden
    /// address, because another thread can replace the address after the broker's check.
    fn lets_kernel_bind(&self, dir: BorrowedFd<'_>) -> io::Result<bool> {
        let path = self.path_of_dir(dir)?;
        let is_free = !self.config.scope.has_rules
            || self.config.socket_dirs.iter().any(|top| path.starts_with(top));
        Ok(is_free && self.config.sockets.may_continue(libc::SYS_bind))
    }
}
