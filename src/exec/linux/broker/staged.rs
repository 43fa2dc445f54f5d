//! Writes to a file whose contents a guard must check, such as git's `config`.
//!
//! The broker does not see what is written to a descriptor. So the write is staged: the command
//! gets a memfd with a copy of the file's contents. The broker checks the memfd's contents and
//! installs them in the real file at these times:
//!
//! - when the descriptor is closed. It has a reserved number, for which `close` is brokered;
//! - if it has been duplicated, as by a shell, at the first brokered call after the last copy is
//!   closed. `execve` and `exit_group` are brokered for this purpose;
//! - when the process that opened it exits, and when the command ends.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self as sys, FlockOperation, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;

use super::call::{Action, Argument};
use super::caller::{Caller, prlimit};
use super::listener::{CallReply, Notification};
use super::log::Event;
use super::open::reply_with;
use super::operand::Operand;
use super::{Answer, BrokerScope, Handler, Server};
use crate::error::{Cause, OsError};
use crate::exec::linux::bpf::{self, FilterRule};
use crate::exec::linux::seccomp::masked;
use crate::vfs::{Context, Follow, Intent, OpenHow, Pinned, path};
use crate::{ErrorKind, FileType};

/// The first of the `NUMBERS` descriptor numbers that are reserved for staged files. The range ends
/// at 1023, the highest number that `select` and the usual `RLIMIT_NOFILE` allow.
const FIRST_NUMBER: i32 = 1008;
const NUMBERS: i32 = 16;
/// The most files that are staged at once. Each holds one of the host's descriptors.
const MAX_STAGED: usize = 64;
/// The maximum length, in bytes, of a staged file.
const MAX_LEN: u64 = 256 << 20;

pub(super) fn rules(scope: BrokerScope) -> Vec<FilterRule> {
    let calls = [
        (libc::SYS_close, vec![masked(0, !(NUMBERS - 1), FIRST_NUMBER)]),
        (libc::SYS_execve, Vec::new()),
        (libc::SYS_execveat, Vec::new()),
        (libc::SYS_exit_group, Vec::new()),
    ];
    let calls = calls.into_iter().filter(|_| scope.has_guard);
    calls.map(|(call, when)| FilterRule::new(call, bpf::FilterAction::Notify, when)).collect()
}

#[derive(Default)]
pub(super) struct StagedFiles(Mutex<Vec<StagedWrite>>);

struct StagedWrite {
    /// The path, as the command sees it, of the file that the memfd's contents will replace.
    location: PathBuf,
    /// The broker's own open file description of the memfd. The command's description holds a
    /// shared `flock`, so the broker can take an exclusive `flock` only once the command has closed
    /// every descriptor for the memfd.
    memfd: File,
    /// The id of the process that opened the file. `number` is the descriptor number that this
    /// process received, if that is one of the reserved numbers.
    opener: u64,
    number: Option<i32>,
    /// The memfd's contents when the broker last tried to copy them to the real file, or at the
    /// time of the `open` if it has not tried yet.
    seen: Vec<u8>,
    was_tried: bool,
}

impl StagedFiles {
    fn lock(&self) -> MutexGuard<'_, Vec<StagedWrite>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StagedWrite {
    fn is_output_of(&self, caller: Caller<'_>) -> bool {
        let inode = |stat: sys::Stat| (stat.st_dev, stat.st_ino);
        caller.pin(1).and_then(sys::fstat).map(inode) == sys::fstat(&self.memfd).map(inode)
    }
}

fn reopen(memfd: &File, flags: OFlags) -> Result<OwnedFd, Cause> {
    Pinned::outside_view(memfd.try_clone()?.into(), Intent::ReadWrite)?.open(flags)
}

fn process_of(caller: Caller<'_>) -> Option<u64> {
    caller.status().ok()?.numbers("Tgid", 10).next()
}

impl Handler<'_> {
    /// Answers an `open` for writing of a file whose contents a guard must check, which `vfs`
    /// reports as [`Cause::UncheckedWrite`]. The command gets a memfd in place of the file.
    pub(super) fn open_staged(
        &self,
        cx: &Context<'_>,
        operand: &Operand,
        how: OpenHow,
    ) -> Result<Answer, Cause> {
        let mut staged = self.server.staged.lock();
        if staged.len() == MAX_STAGED {
            return Err(Errno::NFILE.into());
        }
        let Operand::Path { follow, .. } = *operand else { return Err(Cause::UncheckedWrite) };
        let at = operand.at(cx)?;
        let is_new = how.flags.contains(OFlags::CREATE)
            && match cx.mknod(at, FileType::File, how.mode, how.umask) {
                Err(cause) if cause.is(OsError::Exists) && !how.flags.contains(OFlags::EXCL) => {
                    false
                }
                made => made.map(|()| true)?,
            };
        cx.forget_locations();
        let (location, current) = cx.pin_checked_file(at, follow, !is_new)?;
        let mut seen = Vec::new();
        if !is_new && !how.flags.contains(OFlags::TRUNC) {
            let old = File::from(current.open(OFlags::RDONLY | OFlags::NONBLOCK)?);
            old.take(MAX_LEN + 1).read_to_end(&mut seen)?;
        }
        let memfd = File::from(sys::memfd_create(c"staged", MemfdFlags::CLOEXEC)?);
        std::io::copy(&mut &*seen, &mut &memfd)?;
        let file = reopen(&memfd, how.flags.difference(OFlags::EXCL | OFlags::DIRECT))?;
        let memfd = File::from(reopen(&memfd, OFlags::RDONLY)?);
        sys::fchmod(&file, Mode::from_raw_mode(current.metadata().permissions.mode()))?;
        sys::flock(&file, FlockOperation::NonBlockingLockShared)?;
        let (opener, number) = (process_of(self.caller).unwrap_or(0), self.free_number(&staged));
        let reply = match number {
            None => reply_with(file, how.flags),
            Some(number) => {
                let (id, close_on_exec) =
                    (self.notification.id, how.flags.contains(OFlags::CLOEXEC));
                self.server.listener.replace_fd(id, file, number as u32, close_on_exec)?;
                CallReply::Value(number.into())
            }
        };
        staged.push(StagedWrite { location, memfd, opener, number, seen, was_tried: false });
        Ok(reply.into())
    }

    /// Returns a reserved descriptor number that the caller is not using. Returns `None` if the
    /// caller has so many descriptors open that another of its threads might take the number first.
    fn free_number(&self, staged: &[StagedWrite]) -> Option<i32> {
        let [limit, _] = prlimit(self.caller.thread, libc::RLIMIT_NOFILE as _, None).ok()?;
        let is_free = |number: &i32| {
            (*number as u64) < limit
                && staged.iter().all(|file| file.number != Some(*number))
                && self.caller.pin(*number).is_err()
        };
        let mut numbers = FIRST_NUMBER..FIRST_NUMBER + NUMBERS;
        numbers.find(is_free).filter(|_| is_free(&(FIRST_NUMBER / 2)))
    }
}

impl Server {
    /// Checks each staged memfd that the command has closed or is closing, and copies it to its
    /// real file. Returns the reply if the call was brokered only to trigger this, as `close` is.
    /// Returns `None` if the call needs further handling.
    pub(super) fn install_staged(
        &self,
        notification: &Notification,
        caller: Caller<'_>,
    ) -> Option<CallReply> {
        self.staged.lock().retain_mut(|file| {
            let is_closed =
                sys::flock(&file.memfd, FlockOperation::NonBlockingLockExclusive).is_ok();
            let is_closing = match notification.call {
                libc::SYS_close => file.number == Some(notification.arguments[0] as i32),
                libc::SYS_exit_group => process_of(caller) == Some(file.opener),
                // At `execve`, install the file unless it is the new program's standard output.
                // `is_closed` may be false even if the command has closed the file, because a child
                // that the host is starting can briefly hold a copy of the descriptor, and with it
                // the `flock`.
                libc::SYS_execve | libc::SYS_execveat => !file.is_output_of(caller),
                _ => false,
            };
            if is_closed || is_closing {
                self.install(file, is_closed);
            }
            !is_closed
        });
        match notification.call {
            libc::SYS_close | libc::SYS_exit_group => Some(CallReply::Continue),
            libc::SYS_execve | libc::SYS_execveat if !self.config.scope.hides_contents => {
                Some(CallReply::Continue)
            }
            _ => None,
        }
    }

    /// Installs every remaining staged file. Called once the command has ended.
    pub(super) fn install_all(&self) {
        self.staged.lock().drain(..).for_each(|mut file| self.install(&mut file, true));
    }

    /// Checks the memfd's contents and copies them to the real file, if they have changed. If
    /// `is_closed`, this happens at least once even if nothing was written, so that `O_TRUNC` takes
    /// effect.
    fn install(&self, file: &mut StagedWrite, is_closed: bool) {
        let (result, locations) = self.view.run_for_command(|cx| {
            let like = Pinned::outside_view(file.memfd.try_clone()?.into(), Intent::Inspect)?;
            let mut contents = Vec::new();
            file.memfd.rewind()?;
            (&file.memfd).take(MAX_LEN + 1).read_to_end(&mut contents)?;
            if contents == file.seen && (file.was_tried || !is_closed) {
                return Ok(());
            }
            (file.seen, file.was_tried) = (contents, true);
            cx.install_checked_file(cx.at(&file.location), &file.seen, like.metadata())
        });
        // The command's `write` has already succeeded, so the only way to report a failure is to
        // record it as a refusal.
        if let Err(cause) = result {
            let action =
                Action::Open { flags: OFlags::WRONLY, mode: 0, limits: Default::default() };
            let path = path::to_bytes(&file.location).into_owned();
            let argument = [Argument::Path { dir: libc::AT_FDCWD, path, follow: Follow::No }];
            let refusal =
                Cause::new(ErrorKind::PolicyDenied, format!("{cause}; the file is left as it was"));
            self.log.record(&Event::new(&action, &argument), &[], &locations, Err(&refusal));
        }
    }
}
