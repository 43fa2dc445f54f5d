//! The empty file, or stand-in, that a command gets when it opens a masked file.
//!
//! `stat` is not brokered, and describes the real file. Two things would go wrong with a plain
//! empty file. `cp` sees a different inode in `fstat`, and skips the file as "replaced while being
//! copied". git maps as many bytes as `stat` reported, and dies of `SIGBUS`.
//!
//! So the broker answers `fstat` and `mmap` on a stand-in. A seccomp filter can tell descriptors
//! apart only by number, so the stand-in gets a number in [`SLOTS`], and the filter sends those
//! calls to the broker only for those numbers. The stand-in is a memfd whose name identifies the
//! masked file. A command can forge that name, but that changes only the results of its own `fstat`
//! and `mmap`.

use std::ffi::{c_int, c_long};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{self as sys, AtFlags, OFlags};
use rustix::io::Errno;

use super::Handler;
use super::listener::CallReply;
use super::open::{constant_file, reply_with};
use super::operand::DELETED;
use crate::error::Cause;
use crate::exec::linux::bpf::{FilterAction, FilterRule};
use crate::exec::linux::child::sys::syscall;
use crate::exec::linux::seccomp::masked;
use crate::vfs::{Pinned, path};

/// The descriptor numbers for stand-ins. They are below the usual `RLIMIT_NOFILE` and `FD_SETSIZE`,
/// and above the numbers that most programs use.
const SLOTS: Range<c_int> = 960..992;

const NAME_PREFIX: &str = "masked ";
/// The longest name of a memfd.
const MAX_NAME: usize = 249;

/// The calls that are brokered on [`SLOTS`], each with the index of its descriptor argument.
const CALLS: [(c_long, u8); 4] =
    [(libc::SYS_fstat, 0), (libc::SYS_newfstatat, 0), (libc::SYS_statx, 0), (libc::SYS_mmap, 4)];

pub(super) fn rules() -> impl Iterator<Item = FilterRule> {
    let is_slot = |index| masked(index, -(SLOTS.len() as c_int), SLOTS.start);
    CALLS
        .into_iter()
        .map(move |(call, index)| FilterRule::new(call, FilterAction::Notify, [is_slot(index)]))
}

/// The masked file that a stand-in replaces.
struct Original {
    device: u64,
    inode: u64,
    /// The masked file's path, or empty if the path was too long for the memfd's name.
    path: Vec<u8>,
}

/// How to handle a call on a descriptor number in [`SLOTS`].
pub(super) enum SlotCall {
    Answered(CallReply),
    /// `mmap` of the masked file at this path, which is to be refused and reported.
    Map(Vec<u8>),
}

impl Handler<'_> {
    /// Gives the caller a stand-in for `file`, which is masked.
    pub(super) fn open_masked(&self, file: &Pinned, flags: OFlags) -> Result<CallReply, Cause> {
        let found = file.metadata();
        let mut name = format!("{NAME_PREFIX}{} {} ", found.id.dev, found.id.ino).into_bytes();
        name.extend(
            file.masked_path()
                .filter(|path| name.len() + path.len() <= MAX_NAME)
                .unwrap_or_default(),
        );
        let stand_in = constant_file(&name, "", Some(found).filter(|it| it.is_file()))?;

        // Lock, so that two broker threads cannot choose the same number from `SLOTS`.
        static CHOOSING: Mutex<()> = Mutex::new(());
        let _choosing = CHOOSING.lock().unwrap_or_else(PoisonError::into_inner);
        let is_free = |number| self.caller.is_closed(number);
        // Use a number in `SLOTS` only if the number just below that range is free. The kernel
        // allocates the lowest free number, so it will not give the chosen number to another of the
        // command's threads before `replace_fd` runs.
        if let Some(slot) =
            is_free(SLOTS.start - 1).then(|| SLOTS.clone().find(|it| is_free(*it))).flatten()
        {
            let (id, close_on_exec) = (self.notification.id, flags.contains(OFlags::CLOEXEC));
            match self.server.listener.replace_fd(
                id,
                stand_in.try_clone()?,
                slot as u32,
                close_on_exec,
            ) {
                // The slot is past the caller's `RLIMIT_NOFILE`.
                Err(Errno::BADF) => {}
                placed => return Ok(placed.map(|()| CallReply::Value(slot.into()))?),
            }
        }
        Ok(reply_with(stand_in, flags))
    }

    /// Decides an `fstat` or `mmap` on a number in [`SLOTS`]. Returns `None` unless the call is one
    /// of [`CALLS`].
    pub(super) fn slot_call(&self) -> Option<SlotCall> {
        let (call, arguments) = (self.notification.call, self.notification.arguments);
        let fd = arguments[usize::from(CALLS.iter().find(|(known, _)| *known == call)?.1)] as c_int;
        Some(match self.original_of(fd) {
            None => SlotCall::Answered(CallReply::Continue),
            Some(original) if call != libc::SYS_mmap => {
                SlotCall::Answered(self.stat_stand_in(fd, &original).unwrap_or(CallReply::Continue))
            }
            Some(_) if arguments[3] & libc::MAP_ANONYMOUS as u64 != 0 || arguments[1] == 0 => {
                SlotCall::Answered(CallReply::Continue)
            }
            Some(original) if !path::is_absolute(&original.path) => {
                SlotCall::Answered(CallReply::Fail(Errno::ACCESS))
            }
            Some(original) => SlotCall::Map(original.path),
        })
    }

    fn original_of(&self, fd: c_int) -> Option<Original> {
        let link = self.caller.path_of(fd).ok()?;
        let name = link.strip_prefix(b"/memfd:")?.strip_prefix(NAME_PREFIX.as_bytes())?;
        let mut fields = name.strip_suffix(DELETED)?.splitn(3, |&byte| byte == b' ');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse().ok();
        Some(Original { device: number()?, inode: number()?, path: fields.next()?.to_vec() })
    }

    /// Answers `fstat` with the stand-in's metadata, but the original's device and inode numbers.
    /// Returns `None` to leave the call to the kernel.
    fn stat_stand_in(&self, fd: c_int, original: &Original) -> Option<CallReply> {
        let (call, [_, b, c, d, e, _]) = (self.notification.call, self.notification.arguments);
        let (address, flags) = match call {
            libc::SYS_fstat => (b, None),
            libc::SYS_newfstatat => (c, Some(d)),
            _ => (e, Some(c)),
        };
        if let Some(flags) = flags {
            let has_no_path = b == 0 || self.caller.read_string(b, 1).is_ok();
            (has_no_path && flags as u32 & AtFlags::EMPTY_PATH.bits() != 0).then_some(())?;
        }
        let stand_in = self.caller.pin(fd).ok()?;
        let memory = self.caller.open_memory(OFlags::WRONLY).ok()?;
        self.expect_waiting().ok()?;
        let (memory, link_count) = (std::os::fd::AsRawFd::as_raw_fd(&memory), 1);
        let written = if call == libc::SYS_statx {
            let wanted = sys::StatxFlags::from_bits_truncate(d as u32);
            let mut found = sys::statx(&stand_in, c"", AtFlags::EMPTY_PATH, wanted).ok()?;
            (found.stx_ino, found.stx_nlink) = (original.inode, link_count);
            found.stx_dev_major = sys::major(original.device);
            found.stx_dev_minor = sys::minor(original.device);
            // SAFETY: the kernel only reads the `size_of_val(&found)` bytes of `found`.
            unsafe {
                syscall!(SYS_pwrite64, memory, &raw const found, size_of_val(&found), address)
            }
        } else {
            let mut found = sys::fstat(&stand_in).ok()?;
            (found.st_dev, found.st_ino) = (original.device, original.inode);
            found.st_nlink = link_count as _;
            // SAFETY: the kernel only reads the `size_of_val(&found)` bytes of `found`.
            unsafe {
                syscall!(SYS_pwrite64, memory, &raw const found, size_of_val(&found), address)
            }
        };
        written.ok().map(|_| CallReply::Done)
    }
}
