//! Access to the thread that made a call: its memory, its descriptors and its entries in `/proc`.
//!
//! The thread is identified only by its id, which can be reused once the thread dies. Before acting
//! on anything read here, confirm with
//! [`Listener::is_waiting`](super::listener::Listener::is_waiting) that the thread is still
//! waiting.

use std::io::Read;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::fs::{AtFlags, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use crate::exec::linux::child::sys::syscall;

const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub(super) thread: u32,
    /// The host's `/proc`.
    pub(super) proc: BorrowedFd<'a>,
}

impl Caller<'_> {
    /// Fills all of `buffer` from the caller's memory at `address`.
    pub(super) fn read(self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let (local, remote) = (
            [buffer.as_mut_ptr().expose_provenance(), buffer.len()],
            [address as usize, buffer.len()],
        );
        // SAFETY: `local` and `remote` are laid out as `struct iovec`, and the kernel writes only
        // to `buffer`.
        match unsafe {
            syscall!(SYS_process_vm_readv, self.thread, local.as_ptr(), 1, remote.as_ptr(), 1, 0)
        } {
            Ok(count) if count == buffer.len() => Ok(()),
            Ok(_) => Err(Errno::FAULT),
            Err(errno) if errno.0 == libc::EPERM => self.read_through_proc(address, buffer),
            Err(errno) => Err(Errno::from_raw_os_error(errno.0)),
        }
    }

    /// Reads the caller's memory through `/proc/TID/mem`, after `process_vm_readv` has failed with
    /// `EPERM`. `process_vm_readv` checks the broker's real ids, which the host may have changed
    /// since the launch, while `/proc` checks the filesystem ids. Neither way can read a process
    /// that runs an execute-only program.
    fn read_through_proc(self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let count = rustix::io::pread(self.open_memory(OFlags::RDONLY)?, &mut *buffer, address);
        if count == Ok(buffer.len()) { Ok(()) } else { Err(Errno::FAULT) }
    }

    /// Opens `/proc/TID/mem`. The descriptor stays bound to this process's memory, even if the id
    /// is reused.
    pub(super) fn open_memory(self, access: OFlags) -> Result<OwnedFd> {
        rustix::fs::openat(self.proc, self.entry("mem"), access | OFlags::CLOEXEC, Mode::empty())
    }

    pub(super) fn read_words<const N: usize>(self, address: u64) -> Result<[i64; N]> {
        let mut bytes = [[0; 8]; N];
        self.read(address, bytes.as_flattened_mut())?;
        Ok(bytes.map(i64::from_ne_bytes))
    }

    /// Reads a C string of fewer than `limit` bytes from the caller's memory.
    pub(super) fn read_string(self, mut address: u64, limit: usize) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < limit {
            // Read in small chunks that end at page boundaries, because most paths are short and
            // the next page may not be mapped.
            let (start, wanted) = (text.len(), (text.len() * 3).max(256).min(limit - text.len()));
            let count = wanted.min((PAGE - address % PAGE) as usize);
            text.resize(start + count, 0);
            self.read(address, &mut text[start..])?;
            if let Some(end) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + end);
                return Ok(text);
            }
            address = address.wrapping_add(count as u64);
        }
        Err(Errno::NAMETOOLONG)
    }

    pub(super) fn read_xattr_name(self, address: u64) -> Result<Vec<u8>> {
        const XATTR_NAME_MAX: usize = 255;
        let name = self.read_string(address, XATTR_NAME_MAX + 1);
        name.map_err(|errno| if errno == Errno::NAMETOOLONG { Errno::RANGE } else { errno })
    }

    /// Returns the path, relative to `/proc`, of the link for `fd`: `TID/fd/N`, or `TID/cwd` for
    /// `AT_FDCWD`.
    pub(super) fn link_to(self, fd: i32) -> Result<String> {
        match fd {
            libc::AT_FDCWD => Ok(self.entry("cwd")),
            0.. => Ok(format!("{}/fd/{fd}", self.thread)),
            _ => Err(Errno::BADF),
        }
    }

    fn entry(self, name: &str) -> String {
        format!("{}/{name}", self.thread)
    }

    /// Returns the path of the caller's descriptor `fd`, as seen from the caller's root.
    pub(super) fn path_of(self, fd: i32) -> Result<Vec<u8>> {
        let text = rustix::fs::readlinkat(self.proc, self.link_to(fd)?, Vec::new());
        Ok(text.map_err(unless_closed)?.into_bytes())
    }

    /// Opens an `O_PATH` descriptor for the inode that the caller's `fd` refers to.
    pub(super) fn pin(self, fd: i32) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        rustix::fs::openat(self.proc, self.link_to(fd)?, flags, Mode::empty())
            .map_err(unless_closed)
    }

    pub(super) fn pidfd(self) -> Result<OwnedFd> {
        let process =
            self.status()?.numbers("Tgid", 10).next().and_then(|id| Pid::from_raw(id as i32));
        rustix::process::pidfd_open(process.ok_or(Errno::SRCH)?, PidfdFlags::empty())
    }

    /// Opens a pidfd through which this thread's descriptors are reachable even if the main thread
    /// has exited. Before Linux 6.9, which added `PIDFD_THREAD`, returns the pidfd of the process.
    pub(super) fn thread_pidfd(self) -> Result<OwnedFd> {
        const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);
        let thread = Pid::from_raw(self.thread as i32).ok_or(Errno::SRCH)?;
        rustix::process::pidfd_open(thread, PIDFD_THREAD).or_else(|_| self.pidfd())
    }

    /// Duplicates the caller's `fd` with `pidfd_getfd`, sharing the open file description as `dup`
    /// does. Docker's default seccomp profile refuses that call.
    pub(super) fn duplicate(self, fd: i32, closing: &Closing) -> Result<Duplicate> {
        if Arc::strong_count(&closing.0) > MAX_CLOSING {
            return Err(Errno::AGAIN);
        }
        let (send, receive) = mpsc::channel();
        let counted = closing.0.clone();
        let close = move || drop((receive.recv(), counted));
        std::thread::Builder::new().spawn(close).map_err(|_| Errno::AGAIN)?;
        let fd = rustix::process::pidfd_getfd(self.thread_pidfd()?, fd, PidfdGetfdFlags::empty())?;
        Ok(Duplicate { fd: Some(fd), closer: send })
    }

    /// The device of the filesystem on which the caller's descriptor `fd` is open.
    pub(super) fn device_of(self, fd: i32) -> Result<u64> {
        Ok(rustix::fs::statat(self.proc, self.link_to(fd)?, AtFlags::empty())?.st_dev)
    }

    fn stat_link(self, fd: i32) -> Result<Stat> {
        rustix::fs::statat(self.proc, self.link_to(fd)?, AtFlags::SYMLINK_NOFOLLOW)
    }

    pub(super) fn is_closed(self, fd: i32) -> bool {
        matches!(self.stat_link(fd), Err(Errno::NOENT))
    }

    fn fdinfo(self, fd: i32) -> Result<Fields> {
        self.read_file(&format!("fdinfo/{fd}")).map(Fields).map_err(unless_closed)
    }

    /// Fails with `EBADF` if `fd` is closed, or is an `O_PATH` descriptor.
    pub(super) fn expect_open_file(self, fd: i32) -> Result<()> {
        // The link `/proc/TID/fd/N` has the owner's read or write bit if the descriptor is open for
        // reading or writing, which rules out `O_PATH`. Read `fdinfo` only if it has neither bit.
        let is_open_file = self.stat_link(fd).map_err(unless_closed)?.st_mode & 0o600 != 0
            || self.fdinfo(fd)?.numbers("flags", 8).all(|flags| flags & libc::O_PATH as u64 == 0);
        if is_open_file { Ok(()) } else { Err(Errno::BADF) }
    }

    /// Like [`Self::pin`], but returns `None` unless `fd` is a regular file that is open for
    /// writing.
    pub(super) fn pin_if_writable(self, fd: i32) -> Option<OwnedFd> {
        let (pinned, info) = (self.pin(fd).ok()?, self.fdinfo(fd).ok()?);
        let wanted = rustix::fs::StatxFlags::BASIC_STATS | rustix::fs::StatxFlags::MNT_ID;
        let found = rustix::fs::statx(&pinned, c"", AtFlags::EMPTY_PATH, wanted).ok()?;
        let field = |name, radix| info.numbers(name, radix).next();
        // Check that `pinned` and `info` describe the same file, because another of the command's
        // threads may have replaced `fd` between the two lookups.
        let is_same =
            (field("mnt_id", 10)?, field("ino", 10)?) == (found.stx_mnt_id, found.stx_ino);
        let can_write = matches!(field("flags", 8)? as i32 & 3, libc::O_WRONLY | libc::O_RDWR);
        let is_regular = u32::from(found.stx_mode) & libc::S_IFMT == libc::S_IFREG;
        (is_same && can_write && is_regular).then_some(pinned)
    }

    /// Whether the caller has an unused descriptor number below its `RLIMIT_NOFILE`.
    pub(super) fn has_free_descriptor(self) -> Result<bool> {
        // `prlimit` fails once the host has changed its real ids. In that case assume that a number
        // is free. If none is, adding the descriptor to the caller fails later.
        let Ok([limit, _]) = prlimit(self.thread, libc::RLIMIT_NOFILE as _, None) else {
            return Ok(true);
        };
        // Try the highest allowed number first, to avoid listing `/proc/TID/fd`. That number is
        // almost always free, because the kernel allocates the lowest free number.
        if limit > 0 && self.is_closed(i32::try_from(limit - 1).unwrap_or(i32::MAX)) {
            return Ok(true);
        }
        let open = rustix::fs::openat(
            self.proc,
            self.entry("fd"),
            OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let numbers = rustix::fs::Dir::new(open)?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        Ok((numbers.filter(|number: &u64| *number < limit).count() as u64) < limit)
    }

    pub(super) fn stat_program(self) -> Result<Stat> {
        rustix::fs::statat(self.proc, self.entry("exe"), AtFlags::empty())
    }

    pub(super) fn read_file(self, name: &str) -> Result<Vec<u8>> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(self.proc, self.entry(name), flags, Mode::empty())?;
        let mut text = Vec::with_capacity(2048);
        std::fs::File::from(file).take(16 << 20).read_to_end(&mut text).map_err(|_| Errno::SRCH)?;
        Ok(text)
    }

    pub(super) fn status(self) -> Result<Fields> {
        self.read_file("status").map(Fields)
    }

    pub(super) fn is_stopped(self) -> bool {
        let is_stop =
            |line: &[u8]| line.starts_with(b"State:\tt") || line.starts_with(b"State:\tT");
        self.status().is_ok_and(|status| status.0.split(|&byte| byte == b'\n').any(is_stop))
    }

    /// The device number of the controlling terminal, or zero.
    pub(super) fn terminal(self) -> Result<u64> {
        // Skip past the last `)`, because the process name before it may contain any character.
        let stat = self.read_file("stat")?;
        let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        let field = str::from_utf8(after_name).ok().and_then(|text| text.split_whitespace().nth(4));
        Ok(field.and_then(|field| field.parse::<i32>().ok()).ok_or(Errno::SRCH)? as u32 as u64)
    }
}

/// Returns the previous soft and hard limit of `resource`, and sets both to `new` if it is given.
pub(super) fn prlimit(thread: u32, resource: i32, new: Option<u64>) -> Result<[u64; 2]> {
    let (new, mut old) = (new.map(|limit| [limit; 2]), [0_u64; 2]);
    let new = new.as_ref().map_or(std::ptr::null(), |new| new.as_ptr());
    // SAFETY: `new` is null or points to a `struct rlimit64`, and `old` is laid out as one.
    let result = unsafe { syscall!(SYS_prlimit64, thread, resource, new, old.as_mut_ptr()) };
    result.map(|_| old).map_err(|errno| Errno::from_raw_os_error(errno.0))
}

const MAX_CLOSING: usize = 32;

/// Counts a command's [`Duplicate`]s that are not yet closed.
#[derive(Default)]
pub(super) struct Closing(Arc<()>);

/// A duplicate of one of the command's descriptors. It is closed on a separate thread, because with
/// `SO_LINGER` the command can make the last `close` of a socket block for any length of time.
pub(super) struct Duplicate {
    /// This is `Some` until `drop` takes it.
    fd: Option<OwnedFd>,
    closer: mpsc::Sender<Option<OwnedFd>>,
}

impl std::ops::Deref for Duplicate {
    type Target = OwnedFd;

    fn deref(&self) -> &OwnedFd {
        self.fd.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Duplicate {
    fn drop(&mut self) {
        let _ = self.closer.send(self.fd.take());
    }
}

fn unless_closed(errno: Errno) -> Errno {
    if errno == Errno::NOENT { Errno::BADF } else { errno }
}

/// The contents of a `/proc` file of `Name: value` lines, such as `status` or `fdinfo/N`. A process
/// cannot forge a line through its name, because the kernel escapes line breaks there.
pub(super) struct Fields(pub(super) Vec<u8>);

impl Fields {
    pub(super) fn umask(&self) -> Result<u32> {
        Ok(self.numbers("Umask", 8).next().ok_or(Errno::SRCH)? as u32)
    }

    /// Returns the process or thread id in the field `name`. If the field lists several, returns
    /// the last, which is the id in the process's own pid namespace.
    pub(super) fn own_id(&self, name: &str) -> Result<i32> {
        Ok(self.numbers(name, 10).last().ok_or(Errno::SRCH)? as i32)
    }

    pub(super) fn numbers(&self, name: &str, radix: u32) -> impl Iterator<Item = u64> {
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let value = lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"));
        let words = value
            .and_then(|value| str::from_utf8(value).ok())
            .unwrap_or_default()
            .split_whitespace();
        words.filter_map(move |word| u64::from_str_radix(word, radix).ok())
    }
}
