//! System calls for code that shares the host's memory without being one of its threads.
//!
//! Such code must not allocate, lock, panic or touch thread-local storage, which belongs to a
//! thread that may be gone. That rules out the C library, whose wrappers write `errno`.

use std::arch::asm;
use std::ffi::{CStr, c_char, c_int, c_long};
use std::os::fd::RawFd;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Errno(pub(super) c_int);

pub(super) type Result<T = ()> = std::result::Result<T, Errno>;

impl From<Errno> for std::io::Error {
    fn from(errno: Errno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

/// # Safety
///
/// The arguments must be valid for the call, and the call must leave Rust's memory intact.
pub(super) unsafe fn enter(number: c_long, arguments: &[usize]) -> Result<usize> {
    let at = |index| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: this is the kernel's calling convention; the caller vouches for the call.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") at(0), in("rsi") at(1), in("rdx") at(2),
            in("r10") at(3), in("r8") at(4), in("r9") at(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") at(0) => result,
            in("x1") at(1), in("x2") at(2), in("x3") at(3), in("x4") at(4), in("x5") at(5),
            options(nostack),
        );
    }
    if (-4095..0).contains(&result) { Err(Errno(-result as c_int)) } else { Ok(result as usize) }
}

/// Makes the system call `libc::$name`. Unsafe, as [`enter`] is.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::exec::linux::raw::enter(libc::$name, &[$($argument as usize),*])
    };
}
pub(super) use syscall;

/// Like `OwnedFd`, but closed without the C library.
#[derive(Debug)]
pub(super) struct Fd(RawFd);

impl Fd {
    /// Takes over the result of a call that opens a descriptor.
    pub(super) fn adopt(number: usize) -> Self {
        Self(number as RawFd)
    }

    pub(super) fn raw(&self) -> RawFd {
        self.0
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        close(self.0);
    }
}

pub(super) fn close(fd: RawFd) {
    // SAFETY: takes no pointer. Callers close only what they own, or what is in their own copy of
    // the descriptor table.
    let _ = unsafe { syscall!(SYS_close, fd) };
}

/// Closes every descriptor but `kept`, which is sorted. For a process with a table of its own.
pub(super) fn close_all_but(kept: &[RawFd]) -> Result {
    let mut first = 0;
    for next in kept.iter().map(|fd| *fd as u32).chain([u32::MAX]) {
        if first < next {
            // SAFETY: takes no pointer, and no owner of these descriptors runs in this process.
            unsafe { syscall!(SYS_close_range, first, next - 1, 0) }?;
        }
        first = next.wrapping_add(1);
    }
    Ok(())
}

/// Marks every descriptor above the standard three to be closed by `execve`.
pub(super) fn close_others_on_exec() -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) }.map(drop)
}

pub(super) fn duplicate(fd: RawFd, onto: RawFd) -> Result {
    // SAFETY: takes no pointer, and is used only in a process with a table of its own.
    unsafe { syscall!(SYS_dup3, fd, onto, 0) }.map(drop)
}

/// A copy that `execve` closes, and that no standard stream can take the place of.
pub(super) fn set_aside(fd: RawFd) -> Result<Fd> {
    // SAFETY: this command takes an integer.
    unsafe { syscall!(SYS_fcntl, fd, libc::F_DUPFD_CLOEXEC, 3) }.map(Fd::adopt)
}

/// The reading end and the writing end.
pub(super) fn pipe() -> Result<[Fd; 2]> {
    let mut ends: [RawFd; 2] = [-1; 2];
    // SAFETY: the kernel writes two integers.
    unsafe { syscall!(SYS_pipe2, ends.as_mut_ptr(), libc::O_CLOEXEC) }?;
    Ok(ends.map(Fd))
}

pub(super) fn open(dir: RawFd, path: &CStr, flags: c_int, mode: u32) -> Result<Fd> {
    // SAFETY: `path` is a C string.
    unsafe { syscall!(SYS_openat, dir, path.as_ptr(), flags | libc::O_CLOEXEC, mode) }
        .map(Fd::adopt)
}

/// An `O_PATH` descriptor for `path` beneath `dir`. No link is followed, not even a last one.
pub(super) fn locate(dir: RawFd, path: &CStr) -> Result<Fd> {
    let flags = (libc::O_PATH | libc::O_NOFOLLOW | libc::O_CLOEXEC) as u64;
    let how = [flags, 0, libc::RESOLVE_BENEATH | libc::RESOLVE_NO_SYMLINKS];
    // SAFETY: `path` is a C string, and `how` is laid out as `struct open_how`.
    unsafe { syscall!(SYS_openat2, dir, path.as_ptr(), how.as_ptr(), size_of_val(&how)) }
        .map(Fd::adopt)
}

pub(super) fn stat(fd: RawFd) -> Result<libc::stat> {
    // SAFETY: `stat` is plain integers, and on both supported processors has the kernel's layout.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        syscall!(SYS_fstat, fd, &raw mut stat).map(|_| stat)
    }
}

pub(super) fn read(fd: RawFd, buffer: &mut [u8]) -> Result<&[u8]> {
    // SAFETY: the kernel writes at most `buffer.len()` bytes.
    let length = unsafe { syscall!(SYS_read, fd, buffer.as_mut_ptr(), buffer.len()) }?;
    Ok(buffer.get(..length).unwrap_or_default())
}

/// Fills `buffer` with `linux_dirent64` records.
pub(super) fn read_entries(dir: RawFd, buffer: &mut [u8]) -> Result<&[u8]> {
    // SAFETY: the kernel writes at most `buffer.len()` bytes.
    let length = unsafe { syscall!(SYS_getdents64, dir, buffer.as_mut_ptr(), buffer.len()) }?;
    Ok(buffer.get(..length).unwrap_or_default())
}

pub(super) fn rewind(fd: RawFd) -> Result {
    seek(fd, 0)
}

pub(super) fn seek(fd: RawFd, position: usize) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_lseek, fd, position, libc::SEEK_SET) }.map(drop)
}

pub(super) fn position(fd: RawFd) -> Result<usize> {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_lseek, fd, 0, libc::SEEK_CUR) }
}

/// Writes all of `bytes` in one call.
pub(super) fn write(fd: RawFd, bytes: &[u8]) -> Result {
    // SAFETY: the kernel reads at most `bytes.len()` bytes.
    let length = unsafe { syscall!(SYS_write, fd, bytes.as_ptr(), bytes.len()) }?;
    if length == bytes.len() { Ok(()) } else { Err(Errno(libc::EIO)) }
}

/// Sends one byte, with no blocking and no `SIGPIPE`.
pub(super) fn send(socket: RawFd, byte: u8) -> Result {
    let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
    // SAFETY: the kernel reads the one byte, and there is no address.
    unsafe { syscall!(SYS_sendto, socket, &raw const byte, 1, flags, 0, 0) }.map(drop)
}

pub(super) fn make_dir(dir: RawFd, name: &CStr, mode: u32) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_mkdirat, dir, name.as_ptr(), mode) }.map(drop)
}

pub(super) fn make_file(dir: RawFd, name: &CStr, mode: u32) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_mknodat, dir, name.as_ptr(), libc::S_IFREG | mode, 0) }.map(drop)
}

pub(super) fn make_link(target: &CStr, dir: RawFd, name: &CStr) -> Result {
    // SAFETY: both are C strings.
    unsafe { syscall!(SYS_symlinkat, target.as_ptr(), dir, name.as_ptr()) }.map(drop)
}

pub(super) fn unlink(dir: RawFd, name: &CStr, flags: c_int) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_unlinkat, dir, name.as_ptr(), flags) }.map(drop)
}

pub(super) fn rename(dir: RawFd, name: &CStr, to_dir: RawFd, to_name: &CStr) -> Result {
    // SAFETY: both are C strings.
    unsafe { syscall!(SYS_renameat2, dir, name.as_ptr(), to_dir, to_name.as_ptr(), 0) }.map(drop)
}

pub(super) fn set_mode(dir: RawFd, name: &CStr, mode: u32) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_fchmodat, dir, name.as_ptr(), mode) }.map(drop)
}

pub(super) fn set_mode_of(fd: RawFd, mode: u32) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_fchmod, fd, mode) }.map(drop)
}

pub(super) fn lock(fd: RawFd, operation: c_int) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_flock, fd, operation) }.map(drop)
}

pub(super) fn enter_dir(dir: RawFd) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_fchdir, dir) }.map(drop)
}

pub(super) fn enter_path(path: &CStr) -> Result {
    // SAFETY: `path` is a C string.
    unsafe { syscall!(SYS_chdir, path.as_ptr()) }.map(drop)
}

pub(super) fn new_session() -> Result {
    // SAFETY: takes no argument.
    unsafe { syscall!(SYS_setsid) }.map(drop)
}

pub(super) fn take_terminal(fd: RawFd) -> Result {
    // SAFETY: this request takes an integer; 0 means not to steal it from another session.
    unsafe { syscall!(SYS_ioctl, fd, libc::TIOCSCTTY, 0) }.map(drop)
}

/// A setting of the process that `prctl` takes as a plain integer.
#[derive(Clone, Copy)]
pub(super) enum Setting {
    NoNewPrivileges,
    Subreaper,
    DieWithParent,
}

pub(super) fn turn_on(setting: Setting) -> Result {
    let (option, value) = match setting {
        Setting::NoNewPrivileges => (libc::PR_SET_NO_NEW_PRIVS, 1),
        Setting::Subreaper => (libc::PR_SET_CHILD_SUBREAPER, 1),
        Setting::DieWithParent => (libc::PR_SET_PDEATHSIG, libc::SIGKILL),
    };
    // SAFETY: none of these options takes a pointer.
    unsafe { syscall!(SYS_prctl, option, value) }.map(drop)
}

pub(super) fn set_name(name: &CStr) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_prctl, libc::PR_SET_NAME, name.as_ptr()) }.map(drop)
}

/// Empties the effective, permitted and inheritable sets, and with them the ambient one.
pub(super) fn drop_capabilities() -> Result {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, sets) = ([VERSION_3, 0], [0_u32; 6]);
    // SAFETY: version 3 takes a header of two words and two sets of three.
    unsafe { syscall!(SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }.map(drop)
}

/// Sets a resource limit, but never above the hard limit that is in force.
pub(super) fn lower_limit(resource: u32, soft: u64, hard: u64) -> Result {
    let mut old = [0_u64; 2];
    // SAFETY: `old` is laid out as `struct rlimit64`.
    unsafe { syscall!(SYS_prlimit64, 0, resource, 0, old.as_mut_ptr()) }?;
    let [_, ceiling] = old;
    let new = [soft.min(ceiling), hard.min(ceiling)];
    // SAFETY: so is `new`.
    unsafe { syscall!(SYS_prlimit64, 0, resource, new.as_ptr(), 0) }.map(drop)
}

/// Sets the calling thread's blocked signals, and returns those that were blocked.
pub(super) fn block_signals(set: u64) -> Result<u64> {
    let mut old = 0_u64;
    // SAFETY: the kernel's signal set is 8 bytes.
    unsafe { syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const set, &raw mut old, 8) }?;
    Ok(old)
}

/// Gives every signal its default action, but has those that would dump core kill outright.
/// `execve` then gives them theirs. For a process with handlers of its own.
///
/// The core would be the host's memory, and `RLIMIT_CORE` does not keep it from a crash collector.
pub(super) fn reset_signals() -> Result {
    use libc::{
        SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ,
    };
    const DUMPING: [c_int; 10] =
        [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ];
    /// x86-64 delivers no signal without it, even to a handler that never returns.
    const SA_RESTORER: usize = 0x0400_0000;
    extern "C" fn die(_: c_int) -> ! {
        loop {
            let _ = kill(Target::Process(own_id()), libc::SIGKILL);
            // SAFETY: takes no pointer.
            let _ = unsafe { syscall!(SYS_exit, 1) };
        }
    }
    let die = die as *const () as usize;
    let (default, deadly) = ([0; 4], [die, SA_RESTORER, die, !0]);
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        let action = if DUMPING.contains(&signal) { &deadly } else { &default };
        // SAFETY: the kernel's `struct sigaction` is four words: handler, flags, restorer and mask.
        // All zero means `SIG_DFL`, and `die` keeps to this module's rules.
        unsafe { syscall!(SYS_rt_sigaction, signal, action.as_ptr(), 0, 8) }?;
    }
    Ok(())
}

/// A descriptor that is readable while the blocked `signal` is pending.
pub(super) fn watch_signal(signal: c_int) -> Result<Fd> {
    let set = 1_u64 << (signal - 1);
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the kernel's signal set is 8 bytes.
    unsafe { syscall!(SYS_signalfd4, -1_isize, &raw const set, 8, flags) }.map(Fd::adopt)
}

/// Whom to signal. Neither can stand for "every process".
#[derive(Clone, Copy)]
pub(super) enum Target {
    Process(c_int),
    Group(c_int),
}

pub(super) fn kill(target: Target, signal: c_int) -> Result {
    let pid = match target {
        Target::Process(pid @ 2..) => pid,
        Target::Group(leader @ 2..) => -leader,
        _ => return Err(Errno(libc::EINVAL)),
    };
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_kill, pid, signal) }.map(drop)
}

pub(super) fn own_id() -> c_int {
    // SAFETY: takes no argument.
    unsafe { syscall!(SYS_getpid) }.map_or(0, |pid| pid as c_int)
}

pub(super) fn parent_id() -> c_int {
    // SAFETY: takes no argument.
    unsafe { syscall!(SYS_getppid) }.map_or(0, |pid| pid as c_int)
}

/// Reaps the child `pid`, or any for -1, and gives its id and wait status. `None` means that
/// `WNOHANG` was given and none has ended.
pub(super) fn reap(pid: c_int, flags: c_int) -> Result<Option<(c_int, c_int)>> {
    let mut status: c_int = 0;
    // SAFETY: the kernel writes one integer, and no usage is asked for.
    let pid = unsafe { syscall!(SYS_wait4, pid, &raw mut status, flags | libc::__WALL, 0) }?;
    Ok((pid != 0).then_some((pid as c_int, status)))
}

/// Whether `pid` is an unreaped child of the caller, whose id therefore cannot be reused.
pub(super) fn is_child(pid: c_int) -> bool {
    peek(pid).is_ok()
}

/// Whether the child `pid` has ended. It is not reaped.
pub(super) fn has_ended(pid: c_int) -> bool {
    peek(pid) != Ok(0)
}

/// `SIGCHLD` if the child `pid` has ended, and otherwise zero.
fn peek(pid: c_int) -> Result<c_int> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeros is a valid `siginfo_t`. The kernel writes one, and no usage is asked for.
    unsafe {
        let mut info = std::mem::zeroed::<libc::siginfo_t>();
        syscall!(SYS_waitid, libc::P_PID, pid, &raw mut info, flags, 0).map(|_| info.si_signo)
    }
}

/// Waits until one of `fds` is readable or the time is up, and says which are.
pub(super) fn poll<const N: usize>(fds: [RawFd; N], wait: Option<Duration>) -> Result<[bool; N]> {
    let mut polled = fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let mut wait = wait.map(|wait| [wait.as_secs().min(1 << 30), wait.subsec_nanos().into()]);
    let wait = wait.as_mut().map_or(std::ptr::null_mut(), |wait| wait.as_mut_ptr());
    // SAFETY: `polled` has `N` entries, and `wait` is null or laid out as `struct timespec`.
    match unsafe { syscall!(SYS_ppoll, polled.as_mut_ptr(), N, wait, 0, 0) } {
        Ok(_) | Err(Errno(libc::EINTR)) => Ok(polled.map(|fd| fd.revents != 0)),
        Err(errno) => Err(errno),
    }
}

/// The monotonic clock.
pub(super) fn now() -> Result<Duration> {
    let mut time = [0_u64; 2];
    // SAFETY: `time` is laid out as `struct timespec`.
    unsafe { syscall!(SYS_clock_gettime, libc::CLOCK_MONOTONIC, time.as_mut_ptr()) }?;
    let [seconds, nanoseconds] = time;
    Ok(Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds)))
}

/// A null-terminated array of C strings, as `execve` takes it.
#[derive(Debug)]
pub(super) struct Strings {
    /// Addresses rather than pointers, so that the array can be sent between threads.
    addresses: Vec<usize>,
    _strings: Vec<std::ffi::CString>,
}

impl Strings {
    pub(super) fn new(strings: Vec<std::ffi::CString>) -> Self {
        let addresses = strings.iter().map(|string| string.as_ptr().expose_provenance());
        Self { addresses: addresses.chain([0]).collect(), _strings: strings }
    }

    fn as_ptr(&self) -> *const *const c_char {
        self.addresses.as_ptr().cast()
    }
}

/// Returns only if it fails.
pub(super) fn execute(program: &CStr, arguments: &Strings, environment: &Strings) -> Errno {
    // SAFETY: `Strings` owns what it points to. On success this process leaves the shared memory
    // as it is.
    unsafe { syscall!(SYS_execve, program.as_ptr(), arguments.as_ptr(), environment.as_ptr()) }
        .err()
        .unwrap_or(Errno(libc::EINVAL))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_mount_point_is_never_reached_through_a_link_or_from_above() {
        let scratch = crate::Sandbox::temp().unwrap();
        scratch.create_dir_all("real/inner").unwrap();
        scratch.symlink("real", "link").unwrap();
        let top = std::fs::File::open(scratch.root()).unwrap();
        let kind = |path| Ok(stat(locate(top.as_raw_fd(), path)?.raw())?.st_mode & libc::S_IFMT);
        assert_eq!(kind(c"real/inner"), Ok(libc::S_IFDIR));
        assert_eq!(kind(c"link"), Ok(libc::S_IFLNK));
        assert_eq!(kind(c"link/inner"), Err(Errno(libc::ELOOP)));
        assert_eq!(kind(c".."), Err(Errno(libc::EXDEV)));
    }
}
