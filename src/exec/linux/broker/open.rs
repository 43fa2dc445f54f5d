//! Opens files for the command. A broker thread never blocks in `open`; the `waiting` module
//! handles opens that have to wait.

use std::os::fd::OwnedFd;

use rustix::fs::{self as sys, MemfdFlags, OFlags, SealFlags};
use rustix::io::Errno;

use super::call::Action;
use super::listener::CallReply;
use super::operand::{Operand, is_inode};
use super::{Answer, Handler};
use crate::error::Cause;
use crate::exec::Tier;
use crate::exec::linux::child::confine::Ruleset;
use crate::exec::linux::child::sys::{Setting, prctl, syscall};
use crate::exec::linux::landlock::Abi;
use crate::vfs::{Context, Follow, Intent, OpenHow, OpenOutcome, Pinned, path, restore_blocking};
use crate::{FileType, Metadata};

/// `EFTYPE`, which `openat2` with `OPENAT2_REGULAR` returns for a file that is not a regular file.
const NOT_REGULAR: Errno = Errno::from_raw_os_error(134);

pub(super) fn reply_with(fd: OwnedFd, flags: OFlags) -> CallReply {
    CallReply::File {
        fd,
        close_on_exec: flags.contains(OFlags::CLOEXEC),
        is_writable: Intent::of_open(flags).writes(),
    }
}

impl Handler<'_> {
    pub(super) fn open(
        &self,
        cx: &Context<'_>,
        operand: &Operand,
        how: OpenHow,
    ) -> Result<Answer, Cause> {
        let (server, flags, intent) = (self.server, how.flags, Intent::of_open(how.flags));
        if flags.contains(OFlags::CREATE | OFlags::DIRECTORY) {
            return Err(Errno::INVAL.into());
        }
        if let Some(outcome) = self.open_substitute(cx, operand, flags, intent)? {
            return Ok(outcome);
        }
        // `O_TMPFILE` consists of two bits: `__O_TMPFILE` and `O_DIRECTORY`. Linux returns `EINVAL`
        // if the first comes without the second, or without write access.
        if flags.intersects(OFlags::TMPFILE.difference(OFlags::DIRECTORY)) {
            if !flags.contains(OFlags::TMPFILE) || !flags.intersects(OFlags::ACCMODE) {
                return Err(Errno::INVAL.into());
            }
            let file = server.pin(cx, operand, Intent::Write)?.create_unnamed(how)?;
            return Ok(reply_with(file, flags).into());
        }
        let existing = match *operand {
            Operand::Path { follow, .. } => {
                match cx.open_for_command(operand.at(cx)?, follow, how)? {
                    OpenOutcome::Open(file) => return Ok(reply_with(file, flags).into()),
                    OpenOutcome::Pinned(existing) => existing,
                }
            }
            _ if flags.contains(OFlags::CREATE | OFlags::EXCL) => return Err(Errno::EXIST.into()),
            _ => server.pin(cx, operand, intent)?,
        };
        if how.limits.only_regular
            && !matches!(existing.file_type(), FileType::File | FileType::Symlink)
        {
            return Err(NOT_REGULAR.into());
        }
        self.open_existing(operand, existing, flags)
    }

    fn open_existing(
        &self,
        operand: &Operand,
        file: Pinned,
        flags: OFlags,
    ) -> Result<Answer, Cause> {
        let scope = self.server.config.scope;
        let file_type = if file.is_masked() { FileType::File } else { file.file_type() };
        match file_type {
            FileType::Dir if flags.contains(OFlags::CREATE) => return Err(Errno::ISDIR.into()),
            FileType::Dir => {}
            _ if flags.contains(OFlags::DIRECTORY) => return Err(Errno::NOTDIR.into()),
            FileType::Symlink => return Err(Errno::LOOP.into()),
            _ if file.is_masked() => return Ok(self.open_masked(&file, flags)?.into()),
            // Let the kernel open a FIFO or a device, unless a rule restricts the requested access
            // (reading or writing). Without such a rule, this is safe even if another thread
            // replaces the path after this check, because Landlock refuses every forbidden path.
            FileType::Fifo | FileType::Device
                if !(scope.hides_contents
                    || (scope.has_rules && Intent::of_open(flags).writes())) =>
            {
                // Opening `/dev/null` or another memory device, of major number 1, never blocks.
                let may_wait =
                    !flags.contains(OFlags::NONBLOCK) && sys::major(file.metadata().rdev) != 1;
                return Ok(
                    if may_wait { CallReply::ContinueAndWait } else { CallReply::Continue }.into()
                );
            }
            FileType::Device if file.metadata().rdev == sys::makedev(5, 0) => {
                return Ok(Answer::OwnTerminal);
            }
            FileType::Device if !file.allows_devices() => return open_without_ioctls(&file, flags),
            FileType::Device if self.takes_controlling_terminal(operand, flags) => {
                return Ok(CallReply::Continue.into());
            }
            _ => {}
        }
        // Refuse a file on a procfs that is mounted anywhere but `/proc`. Opened by the broker,
        // such a file would describe the host process instead of the caller.
        if !matches!(operand, Operand::Procfs { .. }) && file.is_on_procfs()? {
            return Err(Errno::ACCESS.into());
        }
        // A descriptor without an absolute path, such as a pipe, is reopened with `O_NONBLOCK`,
        // because Linux never blocks when it opens a pipe through `/proc/self/fd`.
        match operand {
            Operand::Descriptor { path, .. } if !path::is_absolute(path) => {
                Ok(finish_open(file.open(flags | OFlags::NONBLOCK)?, flags)?)
            }
            _ => self.open_pinned(&file, flags),
        }
    }

    /// Opens `file` immediately if the open would not block. Otherwise starts a helper process that
    /// makes the blocking `open`.
    pub(super) fn open_pinned(&self, file: &Pinned, flags: OFlags) -> Result<Answer, Cause> {
        let may_wait = !flags.contains(OFlags::NONBLOCK);
        let is_fifo = file.file_type() == FileType::Fifo;
        // Do not try a non-blocking open of a FIFO for reading. It would wake any waiting writer,
        // even if this open then has to wait.
        if may_wait && is_fifo && flags & OFlags::ACCMODE == OFlags::RDONLY {
            return self.open_and_wait(file, flags);
        }
        let would_wait = if is_fifo { Errno::NXIO } else { Errno::AGAIN };
        match file.open(flags | OFlags::NONBLOCK) {
            Err(Cause::Os(error))
                if may_wait && Errno::from_io_error(&error) == Some(would_wait) =>
            {
                self.open_and_wait(file, flags)
            }
            opened => Ok(finish_open(opened?, flags)?),
        }
    }

    /// Whether this open would make one of the command's own pseudo-terminals the caller's
    /// controlling terminal. An open by the broker cannot have that effect, so the kernel must
    /// execute the caller's own call.
    ///
    /// That is safe even if another thread replaces the path. The `O_RDWR` flag is in a register
    /// and cannot change, and if the sandbox has rules, Landlock lets the command open only devices
    /// for writing.
    fn takes_controlling_terminal(&self, operand: &Operand, flags: OFlags) -> bool {
        let leads_session = || {
            let status = self.caller.status()?;
            Ok::<_, Errno>(status.own_id("NSsid")? == status.own_id("NStgid")?)
        };
        self.server.config.tier == Tier::Namespaces
            && operand.spelling().starts_with(b"/dev/pts/")
            && flags & (OFlags::ACCMODE | OFlags::NOCTTY) == OFlags::RDWR
            && self.caller.terminal() == Ok(0)
            && leads_session() == Ok(true)
    }

    /// Answers an open of `/dev/tty` with the caller's controlling terminal, which is looked for
    /// among the terminals that the command was given or could open by name.
    pub(super) fn open_own_terminal(&self, action: &Action) -> Result<Answer, Cause> {
        let (&Action::Open { flags, .. }, wanted) = (action, self.caller.terminal()?) else {
            return Err(Errno::NXIO.into());
        };
        let (server, path) = (self.server, format!("/dev/pts/{}", sys::minor(wanted)));
        let adopt = |fd| Pinned::stream(fd, Intent::ReadWrite).ok();
        let given = server.config.terminal.as_ref().and_then(|fd| adopt(fd.try_clone().ok()?));
        let (by_name, _) = server
            .view
            .run_for_command(|cx| cx.pin(cx.at(path.as_ref()), Follow::No, Intent::ReadWrite));
        let by_name =
            by_name.ok().or_else(|| adopt(server.terminals.find(|stat| stat.st_rdev == wanted)?));
        // A terminal of the host can have the same device number as one of the command's. Prefer
        // the terminal that is one of the caller's standard streams.
        let streams = (0..3).filter_map(|fd| sys::fstat(self.caller.pin(fd).ok()?).ok());
        let streams: Vec<_> = streams.collect();
        let terminal = [given, by_name]
            .into_iter()
            .flatten()
            .filter(|it| it.file_type() == FileType::Device && it.metadata().rdev == wanted)
            .min_by_key(|it| !streams.iter().any(|stream| is_inode(it, stream)));
        self.expect_waiting()?;
        self.open_pinned(&terminal.ok_or(Errno::NXIO)?, flags)
    }
}

/// Opens a device outside the write grants, where Landlock allows the command no `ioctl`. An open
/// file keeps the Landlock rights of the thread that opened it, so the device is opened on a new
/// thread that has dropped the `ioctl` right.
fn open_without_ioctls(device: &Pinned, flags: OFlags) -> Result<Answer, Cause> {
    let open = || {
        if Abi::detect().is_ok_and(Abi::governs_device_ioctls) {
            let restrict = || {
                let ruleset = Ruleset::without_device_ioctls()?;
                prctl(Setting::NoNewPrivileges)?;
                // SAFETY: takes no pointer.
                unsafe { syscall!(SYS_landlock_restrict_self, ruleset.raw(), 0) }
            };
            restrict().map_err(std::io::Error::from)?;
        }
        device.open(flags | OFlags::NONBLOCK)
    };
    let opened = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, open)?;
        thread.join().unwrap_or(Err(Errno::IO.into()))
    });
    Ok(finish_open(opened?, flags)?)
}

/// Creates a sealed, read-only memfd that holds a short `text`. It gets the mode and modification
/// time of `like`, if that is given.
pub(super) fn constant_file(
    name: &[u8],
    text: &str,
    like: Option<&Metadata>,
) -> Result<OwnedFd, Cause> {
    let file = sys::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::io::write(&file, text.as_bytes())?;
    sys::fcntl_add_seals(&file, SealFlags::SEAL | SealFlags::GROW | SealFlags::WRITE)?;
    let reader = Pinned::outside_view(file, Intent::Read)?.open(OFlags::RDONLY)?;
    let reader = std::fs::File::from(reader);
    sys::fchmod(&reader, like.map_or(0o644, |it| it.permissions.mode() & 0o777).into())?;
    like.iter().try_for_each(|like| reader.set_modified(like.modified()?))?;
    Ok(reader.into())
}

pub(super) fn finish_open(file: OwnedFd, flags: OFlags) -> Result<Answer, Errno> {
    restore_blocking(&file, flags)?;
    Ok(reply_with(file, flags).into())
}
