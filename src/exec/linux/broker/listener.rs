//! Receives seccomp notifications from the kernel and replies to them. See seccomp_unotify(2).

use std::ffi::c_ulong;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;

use crate::exec::linux::child::sys::{RawErrno, syscall};

/// A system call whose thread is waiting for an answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Notification {
    pub(super) id: u64,
    /// The id of the calling thread, in the host's pid namespace.
    pub(super) thread: u32,
    pub(super) call: i64,
    pub(super) arguments: [u64; 6],
}

#[derive(Debug)]
pub(super) enum CallReply {
    Done,
    /// Success, with this return value.
    Value(i64),
    /// Another thread will reply.
    Deferred,
    Fail(Errno),
    File {
        fd: OwnedFd,
        close_on_exec: bool,
        is_writable: bool,
    },
    /// The kernel executes the call itself, and reads its arguments again. Another thread can
    /// change them in between, so use this only where Landlock would refuse any harmful
    /// replacement.
    Continue,
    /// Like `Continue`, for a call that may then block in the kernel, where a signal must be able
    /// to interrupt it.
    ContinueAndWait,
}

#[derive(Debug)]
pub(super) struct Listener {
    fd: OwnedFd,
    /// Whether it is safe to add a descriptor and reply in one ioctl, with
    /// `SECCOMP_ADDFD_FLAG_SEND`. In Linux 6.18, if the host is stopped or frozen during that
    /// ioctl, the command's `open` returns 0 instead of the new descriptor. The bug is known to be
    /// fixed in Linux 7.3.
    can_add_and_send: bool,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Computes a seccomp ioctl number as the `_IOC` macro does for the type `'!'`. The encoding is the
/// same on x86-64 and AArch64.
const fn request<T>(direction: c_ulong, number: c_ulong) -> c_ulong {
    direction << 30 | (size_of::<T>() as c_ulong) << 16 | (b'!' as c_ulong) << 8 | number
}

const WRITE: c_ulong = 1;
const READ_WRITE: c_ulong = 3;

impl Listener {
    pub(super) fn new(fd: OwnedFd) -> Self {
        // With this flag (Linux 6.6), the caller and the broker wake each other on the same CPU,
        // which halves the cost of a call.
        const SYNC_WAKE_UP: u64 = 1;
        // SAFETY: this request takes its flags by value.
        let _ =
            unsafe { syscall!(SYS_ioctl, fd.as_raw_fd(), request::<u64>(WRITE, 4), SYNC_WAKE_UP) };
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let version = release.split(['.', '-']).take(2).map(|number| number.parse().unwrap_or(0));
        Self { fd, can_add_and_send: version.ge([7_u32, 3]) }
    }

    /// Returns a copy of this listener with the same descriptor number, for a process that inherits
    /// the descriptor.
    ///
    /// # Safety
    ///
    /// The copy may be used only in a process where that number is open and refers to this
    /// listener.
    pub(super) unsafe fn alias(&self) -> std::mem::ManuallyDrop<Self> {
        // SAFETY: the copy is never dropped, so the descriptor is closed once.
        std::mem::ManuallyDrop::new(unsafe { std::ptr::read(self) })
    }

    /// # Safety
    ///
    /// `T` is the structure that the request `number` takes.
    unsafe fn ioctl<T>(
        &self,
        direction: c_ulong,
        number: c_ulong,
        argument: &mut T,
    ) -> Result<usize, Errno> {
        let (request, argument) = (request::<T>(direction, number), std::ptr::from_mut(argument));
        loop {
            // SAFETY: the kernel uses no more of `argument` than the size that is in the request.
            match unsafe { syscall!(SYS_ioctl, self.fd.as_raw_fd(), request, argument) } {
                Err(RawErrno(libc::EINTR)) => {}
                result => return result.map_err(|RawErrno(errno)| Errno::from_raw_os_error(errno)),
            }
        }
    }

    /// Receives the next notification. Call it only when the listener is readable. Returns `None`
    /// if the system call has been abandoned since then.
    pub(super) fn receive(&self) -> io::Result<Option<Notification>> {
        // SAFETY: all zeros is a valid `seccomp_notif`. The ioctl below requires it to be zeroed.
        let mut raw: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: `SECCOMP_IOCTL_NOTIF_RECV` takes a `seccomp_notif`.
        match unsafe { self.ioctl(READ_WRITE, 0, &mut raw) } {
            Err(Errno::NOENT) => return Ok(None),
            received => received?,
        };
        let (call, arguments) = (raw.data.nr.into(), raw.data.args);
        Ok(Some(Notification { id: raw.id, thread: raw.pid, call, arguments }))
    }

    /// Whether the thread that sent the notification `id` is still waiting. If so, its thread id
    /// has not been reused, and everything read through that thread id came from the caller.
    pub(super) fn is_waiting(&self, mut id: u64) -> bool {
        // SAFETY: `SECCOMP_IOCTL_NOTIF_ID_VALID` takes a `u64`.
        unsafe { self.ioctl(WRITE, 2, &mut id) }.is_ok()
    }

    /// Answers the notification `id`. A failure is ignored, because a thread that has died needs no
    /// answer.
    pub(super) fn reply(&self, id: u64, reply: CallReply) {
        let (val, error, flags) = match reply {
            CallReply::Done => (0, 0, 0),
            CallReply::Value(value) => (value, 0, 0),
            CallReply::Deferred => return,
            CallReply::Fail(errno) => (0, -errno.raw_os_error(), 0),
            CallReply::Continue | CallReply::ContinueAndWait => {
                (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
            }
            // While the broker holds a writable copy of the descriptor, executing the file fails
            // with `ETXTBSY`. So for a writable descriptor, add it to the caller, close the
            // broker's copy, and only then reply.
            CallReply::File { fd, close_on_exec, is_writable } => {
                let is_one_step = self.can_add_and_send && !is_writable;
                let flags = if is_one_step { libc::SECCOMP_ADDFD_FLAG_SEND } else { 0 };
                match self.add_fd(id, fd, flags, 0, close_on_exec) {
                    Ok(_) if is_one_step => return,
                    Ok(number) => {
                        if is_writable {
                            super::waiting::await_closing_of_copies();
                        }
                        (number as i64, 0, 0)
                    }
                    // `SECCOMP_IOCTL_NOTIF_ADDFD` fails with `EBADF` if the command has reached
                    // `RLIMIT_NOFILE`. `open` reports that as `EMFILE`.
                    Err(Errno::BADF) => (0, -libc::EMFILE, 0),
                    Err(errno) => (0, -errno.raw_os_error(), 0),
                }
            }
        };
        // SAFETY: `SECCOMP_IOCTL_NOTIF_SEND` takes a `seccomp_notif_resp`.
        let _ = unsafe {
            self.ioctl(READ_WRITE, 1, &mut libc::seccomp_notif_resp { id, val, error, flags })
        };
    }

    /// Puts `fd` in the place of the caller's descriptor `number`, as `dup2` does.
    pub(super) fn replace_fd(
        &self,
        id: u64,
        fd: OwnedFd,
        number: u32,
        close_on_exec: bool,
    ) -> Result<(), Errno> {
        self.add_fd(id, fd, libc::SECCOMP_ADDFD_FLAG_SETFD, number, close_on_exec).map(drop)
    }

    fn add_fd(
        &self,
        id: u64,
        fd: OwnedFd,
        flags: c_ulong,
        newfd: u32,
        close_on_exec: bool,
    ) -> Result<usize, Errno> {
        let newfd_flags = if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
        let (flags, srcfd) = (flags as u32, fd.as_raw_fd() as u32);
        // SAFETY: `SECCOMP_IOCTL_NOTIF_ADDFD` takes a `seccomp_notif_addfd`.
        unsafe {
            self.ioctl(
                WRITE,
                3,
                &mut libc::seccomp_notif_addfd { id, flags, srcfd, newfd, newfd_flags },
            )
        }
    }
}
