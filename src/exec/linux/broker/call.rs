//! Decodes the system calls that the broker handles. Each argument is copied from the command's
//! memory only once.

mod newer;

use std::ffi::c_long;

use rustix::fs::{AtFlags, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW, XattrFlags};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use super::inspect::{self, Query};
use super::listener::Notification;
use crate::Operation;
use crate::vfs::{Follow, InodeChange, InodeFlags, OpenLimits};

/// `fchmodat2` has this number on every architecture, but `libc` lacks the constant on some.
pub(super) const SYS_FCHMODAT2: c_long = 452;

pub(super) const FS_IOC_SETFLAGS: u32 = InodeFlags::FS_IOC_SETFLAGS;
pub(super) const FS_IOC_FSSETXATTR: u32 = InodeFlags::FS_IOC_FSSETXATTR;

const PATH_MAX: usize = 4096;

/// The path or descriptor that a system call acts on.
#[derive(Debug)]
pub(super) enum Argument {
    Path {
        dir: i32,
        path: Vec<u8>,
        follow: Follow,
    },
    /// Any descriptor, including one opened with `O_PATH`.
    Descriptor(i32),
    /// A descriptor that must not be `O_PATH`, as for `fchmod`.
    OpenFile(i32),
}

/// The operation that a system call performs. The path or descriptor that it acts on is decoded
/// separately, as an [`Argument`]. A variant has one `Argument` unless its comment says otherwise.
#[derive(Debug)]
pub(super) enum Action {
    Open {
        flags: OFlags,
        mode: u32,
        limits: OpenLimits,
    },
    Mkdir {
        mode: u32,
    },
    Mknod {
        mode: u32,
    },
    Symlink {
        target: Vec<u8>,
    },
    /// `linkat`, whose arguments are the old name and the new name.
    Link,
    /// `renameat2`, whose arguments are the old name and the new name.
    Rename(RenameFlags),
    Unlink,
    Rmdir,
    Truncate(u64),
    Change(InodeChange),
    Bind {
        socket: i32,
    },
    Inspect(Query),
    /// `mmap` of the empty file that the command got in place of a masked file. The argument is the
    /// masked file's path.
    MapMasked,
    /// An `openat2` that is safe to leave to the kernel. It has no argument.
    Native,
    Connect,
    Execute,
    /// `landlock_restrict_self`, which takes no path.
    RestrictSelf {
        ruleset: i32,
    },
    /// A `bind`, `connect` or `sendto` whose address is not the path of a Unix socket. It has no
    /// argument.
    Other,
}

impl Action {
    /// Returns the [`Operation`] that refusals and audit records report for this action.
    pub(super) fn operation(&self) -> Operation {
        match self {
            Self::Open { flags, .. }
                if flags.intersects(OFlags::ACCMODE | OFlags::CREATE | OFlags::TRUNC) =>
            {
                Operation::Write
            }
            Self::Open { .. } | Self::MapMasked | Self::Native => Operation::Read,
            Self::Mkdir { .. } => Operation::CreateDir,
            Self::Mknod { .. } | Self::Bind { .. } => Operation::Mknod,
            Self::Symlink { .. } => Operation::Symlink,
            Self::Link => Operation::HardLink,
            Self::Rename(_) => Operation::Rename,
            Self::Unlink => Operation::RemoveFile,
            Self::Rmdir => Operation::RemoveDir,
            Self::Truncate(_) => Operation::SetLen,
            Self::Change(InodeChange::Mode(_) | InodeChange::Flags(_)) => Operation::SetPermissions,
            Self::Change(InodeChange::Owner { .. }) => Operation::Chown,
            Self::Change(InodeChange::Times(_)) => Operation::SetTimes,
            Self::Change(InodeChange::SetXattr { .. }) => Operation::SetXattr,
            Self::Change(InodeChange::RemoveXattr { .. }) => Operation::RemoveXattr,
            Self::Inspect(query) => query.operation(),
            Self::Connect => Operation::Connect,
            Self::Execute | Self::RestrictSelf { .. } | Self::Other => Operation::Execute,
        }
    }

    /// The mode that the caller's umask applies to, if the call creates anything.
    pub(super) fn mode_to_create(&self) -> Option<u32> {
        match *self {
            Self::Open { flags, mode, .. } => {
                (flags.contains(OFlags::CREATE) || flags.contains(OFlags::TMPFILE)).then_some(mode)
            }
            Self::Mkdir { mode } | Self::Mknod { mode } => Some(mode),
            Self::Bind { .. } => Some(0o777),
            _ => None,
        }
    }
}

/// The calls that change an inode's metadata.
pub(super) const CHANGES: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    newer::SYS_SETXATTRAT,
    newer::SYS_REMOVEXATTRAT,
    newer::SYS_FILE_SETATTR,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];

/// The calls that create, rename, remove or truncate an entry, other than `open` and `openat`.
pub(super) const WRITES: &[c_long] = &[
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    SYS_RENAMEAT,
    libc::SYS_renameat2,
    libc::SYS_unlinkat,
    libc::SYS_truncate,
    libc::SYS_bind,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_creat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mkdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mknod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_symlink,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_link,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rmdir,
];

const SYS_RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

/// Whether Landlock checks `call` when the broker lets the kernel execute it.
pub(super) fn is_governed_by_landlock(call: c_long) -> bool {
    // `truncate` is in this list of unchecked calls because Landlock ignores it before Linux 6.2.
    ![CHANGES, inspect::CALLS, &[libc::SYS_ioctl, libc::SYS_truncate]]
        .iter()
        .any(|it| it.contains(&call))
}

pub(super) fn decode(
    notification: &Notification,
    caller: Caller<'_>,
) -> Result<(Action, Vec<Argument>)> {
    use Follow::{No, Yes};
    let (call, arguments) = with_dirfd(notification.call, notification.arguments);
    let [a, b, c, d, e, _] = arguments;
    let decoder = Decoder(caller);
    let path =
        |dir: u64, address, follow| decoder.path(dir as i32, address, follow, AtFlags::empty());
    let cwd = libc::AT_FDCWD as u64;
    let (action, argument) = match call {
        libc::SYS_openat => {
            let flags = OFlags::from_bits_retain(c as u32);
            let (mode, limits) = (d as u32 & 0o7777, OpenLimits::default());
            (Action::Open { flags, mode, limits }, path(a, b, follow_of(flags))?)
        }
        libc::SYS_openat2 => match decoder.openat2([a, b, c, d])? {
            Some(decoded) => decoded,
            None => return Ok((Action::Native, Vec::new())),
        },
        libc::SYS_mkdirat => (Action::Mkdir { mode: c as u32 & 0o7777 }, path(a, b, No)?),
        libc::SYS_mknodat => (Action::Mknod { mode: c as u16 as u32 }, path(a, b, No)?),
        libc::SYS_symlinkat => (Action::Symlink { target: decoder.text(a)? }, path(b, c, No)?),
        libc::SYS_linkat => {
            let flags = at_flags(e, AtFlags::SYMLINK_FOLLOW | AtFlags::EMPTY_PATH)?;
            let follow = if flags.contains(AtFlags::SYMLINK_FOLLOW) { Yes } else { No };
            return Ok((
                Action::Link,
                vec![decoder.path(a as i32, b, follow, flags)?, path(c, d, No)?],
            ));
        }
        libc::SYS_renameat2 => {
            let flags = RenameFlags::from_bits_retain(e as u32);
            if ![RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE]
                .contains(&flags)
            {
                return Err(Errno::INVAL);
            }
            return Ok((Action::Rename(flags), vec![path(a, b, No)?, path(c, d, No)?]));
        }
        libc::SYS_unlinkat => {
            let is_dir = !at_flags(c, AtFlags::REMOVEDIR)?.is_empty();
            (if is_dir { Action::Rmdir } else { Action::Unlink }, path(a, b, No)?)
        }
        libc::SYS_truncate if (b as i64) < 0 => return Err(Errno::INVAL),
        libc::SYS_truncate => (Action::Truncate(b), path(cwd, a, Yes)?),
        libc::SYS_execveat => (Action::Execute, decoder.path_with(a, b, e & !AT_EXECVE_CHECK)?),
        libc::SYS_bind | libc::SYS_connect | libc::SYS_sendto => {
            let (address, len) = if call == libc::SYS_sendto { (e, arguments[5]) } else { (b, c) };
            let Some(path) = decoder.socket_path(address, len as u32) else {
                return Ok((Action::Other, Vec::new()));
            };
            let (action, follow) = match call {
                libc::SYS_bind => (Action::Bind { socket: a as i32 }, No),
                _ => (Action::Connect, Yes),
            };
            (action, Argument::Path { dir: libc::AT_FDCWD, path, follow })
        }
        _ if inspect::CALLS.contains(&call) => Query::decode(call, arguments, caller)
            .map(|(query, argument)| (Action::Inspect(query), argument))?,
        libc::SYS_landlock_restrict_self => {
            return Ok((Action::RestrictSelf { ruleset: a as i32 }, Vec::new()));
        }
        _ => decoder
            .change(call, arguments)
            .map(|(change, argument)| (Action::Change(change), argument))?,
    };
    Ok((action, vec![argument]))
}

fn follow_of(flags: OFlags) -> Follow {
    let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
    if is_exclusive || flags.contains(OFlags::NOFOLLOW) { Follow::No } else { Follow::Yes }
}

const AT_EXECVE_CHECK: u64 = 0x10000;

/// Rewrites a legacy call as its most general equivalent, such as `mkdir` as `mkdirat`.
fn with_dirfd(call: c_long, [a, b, c, d, e, f]: [u64; 6]) -> (c_long, [u64; 6]) {
    let cwd = libc::AT_FDCWD as u64;
    match call {
        libc::SYS_execve => (libc::SYS_execveat, [cwd, a, b, c, 0, 0]),
        libc::SYS_fchmodat => (SYS_FCHMODAT2, [a, b, c, 0, 0, 0]),
        SYS_RENAMEAT => (libc::SYS_renameat2, [a, b, c, d, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => (libc::SYS_openat, [cwd, a, b, c, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_creat => (
            libc::SYS_openat,
            [cwd, a, (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, b, 0, 0],
        ),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mkdir => (libc::SYS_mkdirat, [cwd, a, b, 0, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mknod => (libc::SYS_mknodat, [cwd, a, b, c, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_symlink => (libc::SYS_symlinkat, [a, cwd, b, 0, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_link => (libc::SYS_linkat, [cwd, a, cwd, b, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rename => (libc::SYS_renameat2, [cwd, a, cwd, b, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_unlink => (libc::SYS_unlinkat, [cwd, a, 0, 0, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rmdir => (libc::SYS_unlinkat, [cwd, a, libc::AT_REMOVEDIR as u64, 0, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (SYS_FCHMODAT2, [cwd, a, b, 0, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (libc::SYS_fchownat, [cwd, a, b, c, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => {
            (libc::SYS_fchownat, [cwd, a, b, c, libc::AT_SYMLINK_NOFOLLOW as u64, 0])
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_utimes => (libc::SYS_futimesat, [cwd, a, b, 0, 0, 0]),
        _ => (call, [a, b, c, d, e, f]),
    }
}

fn at_flags(raw: u64, known: AtFlags) -> Result<AtFlags> {
    Some(AtFlags::from_bits_retain(raw as u32))
        .filter(|flags| known.contains(*flags))
        .ok_or(Errno::INVAL)
}

fn descriptor(raw: u64) -> Result<Argument> {
    if (raw as i32) < 0 { Err(Errno::BADF) } else { Ok(Argument::OpenFile(raw as i32)) }
}

struct Decoder<'a>(Caller<'a>);

impl Decoder<'_> {
    fn text(&self, address: u64) -> Result<Vec<u8>> {
        Some(self.0.read_string(address, PATH_MAX)?)
            .filter(|text| !text.is_empty())
            .ok_or(Errno::NOENT)
    }

    fn path(&self, dir: i32, address: u64, follow: Follow, flags: AtFlags) -> Result<Argument> {
        match self.text(address) {
            Err(Errno::NOENT) if flags.contains(AtFlags::EMPTY_PATH) => {
                Ok(Argument::Descriptor(dir))
            }
            path => Ok(Argument::Path { dir, path: path?, follow }),
        }
    }

    /// Decodes the path argument of a call whose `flags` accept `AT_SYMLINK_NOFOLLOW` and
    /// `AT_EMPTY_PATH`.
    fn path_with(&self, dir: u64, address: u64, flags: u64) -> Result<Argument> {
        let flags = at_flags(flags, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)?;
        let follow =
            if flags.contains(AtFlags::SYMLINK_NOFOLLOW) { Follow::No } else { Follow::Yes };
        self.path(dir as i32, address, follow, flags)
    }

    /// Reads a socket address and returns its path, or `None` if it is not a Unix socket's path.
    fn socket_path(&self, address: u64, len: u32) -> Option<Vec<u8>> {
        let mut buffer = [0; size_of::<libc::sockaddr_un>()];
        let buffer = buffer.get_mut(..len as usize)?;
        self.0.read(address, buffer).ok()?;
        let path = buffer.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?;
        path.split(|&byte| byte == 0).next().filter(|path| !path.is_empty()).map(<[u8]>::to_vec)
    }

    fn change(&self, call: c_long, arguments: [u64; 6]) -> Result<(InodeChange, Argument)> {
        let [a, b, c, d, e, _] = arguments;
        let (cwd, nofollow) = (libc::AT_FDCWD as u64, libc::AT_SYMLINK_NOFOLLOW as u64);
        let for_xattr = || match call {
            libc::SYS_setxattr | libc::SYS_removexattr => self.path_with(cwd, a, 0),
            libc::SYS_lsetxattr | libc::SYS_lremovexattr => self.path_with(cwd, a, nofollow),
            _ => descriptor(a),
        };
        let xattr_name = || self.0.read_xattr_name(b);
        // With a null path, `utimensat` and `futimesat` act on the descriptor itself.
        let for_times = |flags: u64| match b {
            0 if a as i32 != libc::AT_FDCWD && flags as u32 != 0 => Err(Errno::INVAL),
            0 if a as i32 != libc::AT_FDCWD => descriptor(a),
            _ => self.path_with(a, b, flags),
        };
        Ok(match call {
            libc::SYS_fchmod => (InodeChange::Mode(b as u32 & 0o7777), descriptor(a)?),
            SYS_FCHMODAT2 => (InodeChange::Mode(c as u32 & 0o7777), self.path_with(a, b, d)?),
            libc::SYS_fchown => {
                (InodeChange::Owner { user: b as u32, group: c as u32 }, descriptor(a)?)
            }
            libc::SYS_fchownat => {
                (InodeChange::Owner { user: c as u32, group: d as u32 }, self.path_with(a, b, e)?)
            }
            libc::SYS_utimensat => (self.times(c, || self.0.read_words(c))?, for_times(d)?),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_futimesat => {
                let nanos = |micros: i64| {
                    (0..1_000_000).contains(&micros).then(|| micros * 1000).ok_or(Errno::INVAL)
                };
                let read = || {
                    self.0
                        .read_words(c)
                        .and_then(|[s1, u1, s2, u2]| Ok([s1, nanos(u1)?, s2, nanos(u2)?]))
                };
                (self.times(c, read)?, for_times(0)?)
            }
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utime => {
                let read =
                    || self.0.read_words(b).map(|[accessed, modified]| [accessed, 0, modified, 0]);
                (self.times(b, read)?, self.path_with(cwd, a, 0)?)
            }
            libc::SYS_setxattr | libc::SYS_lsetxattr | libc::SYS_fsetxattr => {
                let (value, flags) =
                    (self.xattr_value(c, d)?, XattrFlags::from_bits_retain(e as u32));
                (InodeChange::SetXattr { name: xattr_name()?, value, flags }, for_xattr()?)
            }
            libc::SYS_removexattr | libc::SYS_lremovexattr | libc::SYS_fremovexattr => {
                (InodeChange::RemoveXattr { name: xattr_name()? }, for_xattr()?)
            }
            libc::SYS_ioctl => {
                // `FS_IOC_SETFLAGS` takes an `int`, although its request number encodes the size of
                // a `long`.
                let (mut basic, mut extended) = ([0; 4], [0; 28]);
                let flags = match b as u32 {
                    FS_IOC_SETFLAGS => {
                        self.0.read(c, &mut basic).map(|()| InodeFlags::Basic(basic))
                    }
                    _ => self.0.read(c, &mut extended).map(|()| InodeFlags::Extended(extended)),
                };
                (InodeChange::Flags(flags?), descriptor(a)?)
            }
            newer::SYS_SETXATTRAT | newer::SYS_REMOVEXATTRAT | newer::SYS_FILE_SETATTR => {
                self.newer_change(call, arguments)?
            }
            _ => return Err(Errno::NOSYS),
        })
    }

    fn xattr_value(&self, address: u64, len: u64) -> Result<Vec<u8>> {
        const XATTR_SIZE_MAX: u64 = 64 << 10;
        if len > XATTR_SIZE_MAX {
            return Err(Errno::TOOBIG);
        }
        let mut value = vec![0; len as usize];
        self.0.read(address, &mut value).map(|()| value)
    }

    /// Decodes the access and modification times with `read`. A null `address` means the current
    /// time.
    fn times(&self, address: u64, read: impl FnOnce() -> Result<[i64; 4]>) -> Result<InodeChange> {
        let [s1, n1, s2, n2] = if address == 0 { [0, UTIME_NOW, 0, UTIME_NOW] } else { read()? };
        let [last_access, last_modification] =
            [(s1, n1), (s2, n2)].map(|(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec });
        Ok(InodeChange::Times(Timestamps { last_access, last_modification }))
    }
}
