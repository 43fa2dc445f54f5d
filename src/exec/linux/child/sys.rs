//! Raw system calls, which leave the C library's `errno` alone.

use core::arch::asm;
use core::ffi::{CStr, c_char, c_int, c_long, c_void};
use core::time::Duration;

use crate::exec::linux::HostBox;

pub(crate) type RawFd = c_int;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawErrno(pub(crate) c_int);

pub(crate) type Result<T = ()> = core::result::Result<T, RawErrno>;

/// # Safety
///
/// The arguments must be valid for the call, and the call must leave Rust's memory intact.
pub(crate) unsafe fn raw_syscall(number: c_long, arguments: &[usize]) -> Result<usize> {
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
    // SAFETY: this is the kernel's calling convention; the caller vouches for the call.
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
    match result {
        -4095..0 => Err(RawErrno(result.wrapping_neg() as c_int)),
        _ => Ok(result as usize),
    }
}

/// Makes the system call `libc::$name`. The safety requirements of [`raw_syscall`] apply.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::exec::linux::child::sys::raw_syscall(libc::$name, &[$($argument as usize),*])
    };
}
pub(crate) use syscall;

/// Like `OwnedFd`, but closed without the C library.
#[derive(Debug)]
pub(crate) struct Fd(RawFd);

impl Fd {
    /// Takes ownership of the descriptor `number`, which a system call has just returned.
    pub(crate) fn adopt(number: usize) -> Self {
        Self(number as RawFd)
    }

    pub(crate) fn raw(&self) -> RawFd {
        self.0
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        close(self.0);
    }
}

pub(crate) fn close(fd: RawFd) {
    // SAFETY: takes no pointer. Callers close only what they own, or what is in their own copy of
    // the descriptor table.
    let _ = unsafe { syscall!(SYS_close, fd) };
}

/// Closes every descriptor except those in `kept`, which must be sorted. The caller must not share
/// its descriptor table with the host.
pub(crate) fn close_all_but(kept: &[RawFd]) -> Result {
    let mut first = 0;
    for next in kept.iter().map(|fd| *fd as u32).chain([u32::MAX]) {
        if first < next {
            // SAFETY: takes no pointer, and no owner of these descriptors runs in this process.
            unsafe { syscall!(SYS_close_range, first, next.wrapping_sub(1), 0) }?;
        }
        first = next.wrapping_add(1);
    }
    Ok(())
}

/// Marks every descriptor above the standard three to be closed by `execve`.
pub(crate) fn close_others_on_exec() -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) }.map(drop)
}

pub(crate) fn dup3(fd: RawFd, onto: RawFd) -> Result {
    // SAFETY: takes no pointer, and is used only in a process with its own descriptor table.
    unsafe { syscall!(SYS_dup3, fd, onto, 0) }.map(drop)
}

/// Duplicates `fd` to a close-on-exec descriptor whose number is at least 3.
pub(crate) fn dup_cloexec(fd: RawFd) -> Result<Fd> {
    // SAFETY: this command takes an integer.
    unsafe { syscall!(SYS_fcntl, fd, libc::F_DUPFD_CLOEXEC, 3) }.map(Fd::adopt)
}

/// A connected pair of Unix stream sockets.
pub(crate) fn socketpair() -> Result<[Fd; 2]> {
    let (mut ends, kind) = ([-1 as RawFd; 2], libc::SOCK_STREAM | libc::SOCK_CLOEXEC);
    // SAFETY: the kernel writes two integers.
    unsafe { syscall!(SYS_socketpair, libc::AF_UNIX, kind, 0, ends.as_mut_ptr()) }?;
    Ok(ends.map(Fd))
}

pub(crate) fn openat(dir: RawFd, path: &CStr, flags: c_int, mode: u32) -> Result<Fd> {
    // SAFETY: `path` is a C string.
    unsafe { syscall!(SYS_openat, dir, path.as_ptr(), flags | libc::O_CLOEXEC, mode) }
        .map(Fd::adopt)
}

/// Opens `path` beneath `dir` with `O_PATH`. No symlink is followed, not even in the last
/// component.
pub(crate) fn openat2_beneath(dir: RawFd, path: &CStr) -> Result<Fd> {
    let flags = (libc::O_PATH | libc::O_NOFOLLOW | libc::O_CLOEXEC) as u64;
    let how = [flags, 0, libc::RESOLVE_BENEATH | libc::RESOLVE_NO_SYMLINKS];
    // SAFETY: `path` is a C string, and `how` is laid out as `struct open_how`.
    unsafe { syscall!(SYS_openat2, dir, path.as_ptr(), how.as_ptr(), size_of_val(&how)) }
        .map(Fd::adopt)
}

pub(crate) fn fstat(fd: RawFd) -> Result<libc::stat> {
    // SAFETY: `stat` is plain integers, and on both supported processors has the kernel's layout.
    unsafe {
        let mut stat: libc::stat = core::mem::zeroed();
        syscall!(SYS_fstat, fd, &raw mut stat).map(|_| stat)
    }
}

pub(crate) fn read(fd: RawFd, buffer: &mut [u8]) -> Result<&[u8]> {
    // SAFETY: the kernel writes at most `buffer.len()` bytes.
    let length = unsafe { syscall!(SYS_read, fd, buffer.as_mut_ptr(), buffer.len()) }?;
    Ok(buffer.get(..length).unwrap_or_default())
}

/// Fills `buffer` with `linux_dirent64` records.
pub(crate) fn getdents64(dir: RawFd, buffer: &mut [u8]) -> Result<&[u8]> {
    // SAFETY: the kernel writes at most `buffer.len()` bytes.
    let length = unsafe { syscall!(SYS_getdents64, dir, buffer.as_mut_ptr(), buffer.len()) }?;
    Ok(buffer.get(..length).unwrap_or_default())
}

pub(crate) fn rewind(fd: RawFd) -> Result {
    lseek(fd, 0)
}

pub(crate) fn lseek(fd: RawFd, position: usize) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_lseek, fd, position, libc::SEEK_SET) }.map(drop)
}

pub(crate) fn tell(fd: RawFd) -> Result<usize> {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_lseek, fd, 0, libc::SEEK_CUR) }
}

/// Writes all of `bytes` in one call.
pub(crate) fn write(fd: RawFd, bytes: &[u8]) -> Result {
    // SAFETY: the kernel reads at most `bytes.len()` bytes.
    let length = unsafe { syscall!(SYS_write, fd, bytes.as_ptr(), bytes.len()) }?;
    if length == bytes.len() { Ok(()) } else { Err(RawErrno(libc::EIO)) }
}

/// Sends one byte, with no blocking and no `SIGPIPE`.
pub(crate) fn send_byte(socket: RawFd, byte: u8) -> Result {
    let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
    // SAFETY: the kernel reads the one byte, and there is no address.
    unsafe { syscall!(SYS_sendto, socket, &raw const byte, 1, flags, 0, 0) }.map(drop)
}

pub(crate) fn mkdirat(dir: RawFd, name: &CStr, mode: u32) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_mkdirat, dir, name.as_ptr(), mode) }.map(drop)
}

pub(crate) fn mknodat(dir: RawFd, name: &CStr, mode: u32) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_mknodat, dir, name.as_ptr(), libc::S_IFREG | mode, 0) }.map(drop)
}

pub(crate) fn symlinkat(target: &CStr, dir: RawFd, name: &CStr) -> Result {
    // SAFETY: both are C strings.
    unsafe { syscall!(SYS_symlinkat, target.as_ptr(), dir, name.as_ptr()) }.map(drop)
}

pub(crate) fn unlinkat(dir: RawFd, name: &CStr, flags: c_int) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_unlinkat, dir, name.as_ptr(), flags) }.map(drop)
}

pub(crate) fn renameat(dir: RawFd, name: &CStr, to_dir: RawFd, to_name: &CStr) -> Result {
    // SAFETY: both are C strings.
    unsafe { syscall!(SYS_renameat2, dir, name.as_ptr(), to_dir, to_name.as_ptr(), 0) }.map(drop)
}

pub(crate) fn fchmodat(dir: RawFd, name: &CStr, mode: u32) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_fchmodat, dir, name.as_ptr(), mode) }.map(drop)
}

pub(crate) fn fchmod(fd: RawFd, mode: u32) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_fchmod, fd, mode) }.map(drop)
}

pub(crate) fn flock(fd: RawFd, operation: c_int) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_flock, fd, operation) }.map(drop)
}

pub(crate) fn fchdir(dir: RawFd) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_fchdir, dir) }.map(drop)
}

pub(crate) fn chdir(path: &CStr) -> Result {
    // SAFETY: `path` is a C string.
    unsafe { syscall!(SYS_chdir, path.as_ptr()) }.map(drop)
}

pub(crate) fn setsid() -> Result {
    // SAFETY: takes no argument.
    unsafe { syscall!(SYS_setsid) }.map(drop)
}

pub(crate) fn set_controlling_terminal(fd: RawFd) -> Result {
    // SAFETY: this request takes an integer; 0 means not to steal the terminal from another
    // session.
    unsafe { syscall!(SYS_ioctl, fd, libc::TIOCSCTTY, 0) }.map(drop)
}

/// A process setting whose `prctl` option takes an integer and no pointer.
#[derive(Clone, Copy)]
pub(crate) enum Setting {
    NoNewPrivileges,
    Subreaper,
    DieWithParent,
}

pub(crate) fn prctl(setting: Setting) -> Result {
    let (option, value) = match setting {
        Setting::NoNewPrivileges => (libc::PR_SET_NO_NEW_PRIVS, 1),
        Setting::Subreaper => (libc::PR_SET_CHILD_SUBREAPER, 1),
        Setting::DieWithParent => (libc::PR_SET_PDEATHSIG, libc::SIGKILL),
    };
    // SAFETY: none of these options takes a pointer.
    unsafe { syscall!(SYS_prctl, option, value) }.map(drop)
}

pub(crate) fn set_name(name: &CStr) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_prctl, libc::PR_SET_NAME, name.as_ptr()) }.map(drop)
}

/// Checks access with the effective ids and capabilities.
pub(crate) fn faccessat(dir: RawFd, path: &CStr, mode: c_int) -> Result {
    // SAFETY: `path` is a C string.
    unsafe { syscall!(SYS_faccessat2, dir, path.as_ptr(), mode, libc::AT_EACCESS) }.map(drop)
}

const CAPABILITY_VERSION_3: u32 = 0x2008_0522;

/// Returns the first 32 bits of the effective capability set.
pub(crate) fn capget() -> Result<u32> {
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: `header` and `sets` have the layout that `_LINUX_CAPABILITY_VERSION_3` requires: two
    // words, and two sets of three words.
    unsafe { syscall!(SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) }?;
    let [effective, ..] = sets;
    Ok(effective)
}

/// Sets the effective and permitted capability sets to the given masks, and empties the inheritable
/// and ambient sets.
pub(crate) fn capset(effective: u32, permitted: u32) -> Result {
    let (mut header, sets) = ([CAPABILITY_VERSION_3, 0], [effective, permitted, 0, 0, 0, 0]);
    // SAFETY: `header` and `sets` have the layout that `_LINUX_CAPABILITY_VERSION_3` requires: two
    // words, and two sets of three words.
    unsafe { syscall!(SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }.map(drop)
}

/// Passed in place of a user or group id, this value (-1) leaves that id unchanged.
pub(crate) const KEEP_ID: u32 = u32::MAX;

/// Makes `gid` this thread's only group.
pub(crate) fn set_groups(gid: u32) -> Result {
    // SAFETY: `setgroups` needs no pointer for an empty list, and `setresgid` takes none.
    unsafe { syscall!(SYS_setgroups, 0, 0).and_then(|_| syscall!(SYS_setresgid, gid, gid, gid)) }
        .map(drop)
}

/// Sets the real and effective user ids of the calling thread only. The saved user id is unchanged.
pub(crate) fn setresuid(real: u32, effective: u32) -> Result {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_setresuid, real, effective, KEEP_ID) }.map(drop)
}

pub(crate) fn fchownat(dir: RawFd, name: &CStr, uid: u32, gid: u32) -> Result {
    // SAFETY: `name` is a C string.
    unsafe { syscall!(SYS_fchownat, dir, name.as_ptr(), uid, gid, libc::AT_SYMLINK_NOFOLLOW) }
        .map(drop)
}

/// Sets a resource limit, but never above the hard limit that is in force.
pub(crate) fn lower_limit(resource: u32, soft: u64, hard: u64) -> Result {
    let mut old = [0_u64; 2];
    // SAFETY: `old` is laid out as `struct rlimit64`.
    unsafe { syscall!(SYS_prlimit64, 0, resource, 0, old.as_mut_ptr()) }?;
    let [_, ceiling] = old;
    let new = [soft.min(ceiling), hard.min(ceiling)];
    // SAFETY: `new` is laid out as `struct rlimit64`.
    unsafe { syscall!(SYS_prlimit64, 0, resource, new.as_ptr(), 0) }.map(drop)
}

/// Sets the calling thread's blocked signals, and returns those that were blocked.
pub(crate) fn sigprocmask(set: u64) -> Result<u64> {
    let mut old = 0_u64;
    // SAFETY: the kernel's signal set is 8 bytes.
    unsafe { syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const set, &raw mut old, 8) }?;
    Ok(old)
}

/// Resets every signal to its default action. A signal that would dump core instead gets a handler
/// that raises `SIGKILL`, until `execve` resets that handler. The caller must not share its signal
/// handlers with the host.
///
/// A core dump would contain the host's memory, and `RLIMIT_CORE` does not apply when
/// `core_pattern` pipes dumps to a crash collector.
pub(crate) fn reset_signals() -> Result {
    use libc::{
        SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ,
    };
    const DUMPING: [c_int; 10] =
        [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ];
    /// x86-64 delivers no signal without this flag, even to a handler that never returns.
    const SA_RESTORER: usize = 0x0400_0000;
    extern "C" fn die(_: c_int) -> ! {
        loop {
            let _ = kill(KillTarget::Process(getpid()), libc::SIGKILL);
            // SAFETY: takes no pointer.
            let _ = unsafe { syscall!(SYS_exit, 1) };
        }
    }
    let die = die as *const () as usize;
    let (default, fatal) = ([0; 4], [die, SA_RESTORER, die, !0]);
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        let action = if DUMPING.contains(&signal) { &fatal } else { &default };
        // SAFETY: the kernel's `struct sigaction` is four words: handler, flags, restorer and mask.
        // All zero means `SIG_DFL`, and `die` makes only raw system calls.
        unsafe { syscall!(SYS_rt_sigaction, signal, action.as_ptr(), 0, 8) }?;
    }
    Ok(())
}

/// A descriptor that is readable while the blocked `signal` is pending.
pub(crate) fn signalfd(signal: c_int) -> Result<Fd> {
    let set = 1_u64.wrapping_shl(signal.wrapping_sub(1) as u32);
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the kernel's signal set is 8 bytes.
    unsafe { syscall!(SYS_signalfd4, -1_isize, &raw const set, 8, flags) }.map(Fd::adopt)
}

/// The process or process group to signal. `kill` refuses an id below 2, so that it can never call
/// `kill(-1, ...)`, which would signal every process.
#[derive(Clone, Copy)]
pub(crate) enum KillTarget {
    Process(c_int),
    Group(c_int),
}

pub(crate) fn kill(target: KillTarget, signal: c_int) -> Result {
    let pid = match target {
        KillTarget::Process(pid @ 2..) => pid,
        KillTarget::Group(leader @ 2..) => leader.wrapping_neg(),
        _ => return Err(RawErrno(libc::EINVAL)),
    };
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_kill, pid, signal) }.map(drop)
}

pub(crate) fn getpid() -> c_int {
    // SAFETY: takes no argument.
    unsafe { syscall!(SYS_getpid) }.map_or(0, |pid| pid as c_int)
}

pub(crate) fn getppid() -> c_int {
    // SAFETY: takes no argument.
    unsafe { syscall!(SYS_getppid) }.map_or(0, |pid| pid as c_int)
}

/// Reaps the child `pid`, or any child if `pid` is -1, and returns its id and wait status. A
/// tracee's stops are reported too. `None` means that `WNOHANG` was given and there is nothing to
/// report.
pub(crate) fn wait4(pid: c_int, flags: c_int) -> Result<Option<(c_int, c_int)>> {
    let mut status: c_int = 0;
    // SAFETY: the kernel writes only `status`, since the `rusage` pointer is null.
    let pid = unsafe { syscall!(SYS_wait4, pid, &raw mut status, flags | libc::__WALL, 0) }?;
    Ok((pid != 0).then_some((pid as c_int, status)))
}

/// Whether `pid` is an unreaped child of the caller, whose id therefore cannot be reused.
pub(crate) fn is_child(pid: c_int) -> bool {
    waitid_nowait(pid).is_ok()
}

/// Whether the caller has any child or tracee that has not been reaped.
pub(crate) fn has_children() -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: the kernel accepts null pointers for both results.
    unsafe { syscall!(SYS_waitid, libc::P_ALL, 0, 0, flags, 0) }.is_ok()
}

/// Whether the child `pid` has ended. It is not reaped.
pub(crate) fn has_ended(pid: c_int) -> bool {
    waitid_nowait(pid) != Ok(0)
}

/// Returns `SIGCHLD` if the child `pid` has ended, and otherwise zero. The child is not reaped.
fn waitid_nowait(pid: c_int) -> Result<c_int> {
    waitid(pid, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT).map(|info| info.si_signo)
}

/// Returns the pending stop of the child `pid` as a wait status, if there is one. Never reaps the
/// child.
pub(crate) fn take_stop(pid: c_int) -> Option<c_int> {
    let info =
        waitid(pid, libc::WSTOPPED | libc::WNOHANG).ok().filter(|info| info.si_signo != 0)?;
    // SAFETY: the kernel has filled in the fields of `SIGCHLD`.
    Some(unsafe { info.si_status() } << 8 | 0x7f)
}

pub(crate) fn waitid(pid: c_int, flags: c_int) -> Result<libc::siginfo_t> {
    // SAFETY: all zeros is a valid `siginfo_t`. The kernel writes only `info`, since the `rusage`
    // pointer is null.
    unsafe {
        let mut info = core::mem::zeroed::<libc::siginfo_t>();
        syscall!(SYS_waitid, libc::P_PID, pid, &raw mut info, flags | libc::__WALL, 0).map(|_| info)
    }
}

/// Waits until one of `fds` is readable or `wait` has elapsed, and returns which descriptors are
/// ready.
pub(crate) fn ppoll<const N: usize>(fds: [RawFd; N], wait: Option<Duration>) -> Result<[bool; N]> {
    let mut polled = fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let mut wait = wait.map(|wait| [wait.as_secs().min(1 << 30), wait.subsec_nanos().into()]);
    let wait = wait.as_mut().map_or(core::ptr::null_mut(), |wait| wait.as_mut_ptr());
    // SAFETY: `polled` has `N` entries, and `wait` is null or laid out as `struct timespec`.
    match unsafe { syscall!(SYS_ppoll, polled.as_mut_ptr(), N, wait, 0, 0) } {
        Ok(_) | Err(RawErrno(libc::EINTR)) => Ok(polled.map(|fd| fd.revents != 0)),
        Err(errno) => Err(errno),
    }
}

/// Returns `CLOCK_MONOTONIC` in nanoseconds. The result is not a `Duration`, because arithmetic on
/// a `Duration` can panic.
pub(crate) fn clock_monotonic() -> Result<u64> {
    let mut time = [0_u64; 2];
    // SAFETY: `time` is laid out as `struct timespec`.
    unsafe { syscall!(SYS_clock_gettime, libc::CLOCK_MONOTONIC, time.as_mut_ptr()) }?;
    let [seconds, nanoseconds] = time;
    Ok(seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds))
}

/// A null-terminated array of C strings, as `execve` takes it.
#[derive(Debug)]
pub(crate) struct CStringArray {
    /// The addresses of the strings. They are integers rather than pointers, so that the array can
    /// be sent between threads.
    pub(crate) addresses: HostBox<[usize]>,
    /// The strings that `addresses` points to.
    pub(crate) _strings: HostBox<[HostBox<CStr>]>,
}

impl CStringArray {
    fn as_ptr(&self) -> *const *const c_char {
        self.addresses.as_ptr().cast()
    }
}

/// Starts a process that shares this one's memory and runs `main`.
///
/// # Safety
///
/// All signals must be blocked. The stack, and whatever `argument` points to, must stay valid until
/// that process has ended or called `execve`. `main` must be code of [`child`](super). With
/// `CLONE_PIDFD` or `CLONE_PARENT_SETTID`, `id` must be writable. The host thread that started the
/// launch must still be waiting for it, since a failure writes that thread's `errno`.
pub(crate) unsafe fn clone_vm<T>(
    main: extern "C" fn(*mut c_void) -> c_int,
    argument: *const T,
    stack_top: usize,
    flags: c_int,
    id: *mut c_int,
) -> Result<c_int> {
    let stack = core::ptr::with_exposed_provenance_mut(stack_top);
    // SAFETY: this function's safety requirements cover those of `clone`.
    unsafe {
        match libc::clone(main, stack, libc::CLONE_VM | flags, argument.cast_mut().cast(), id) {
            -1 => Err(RawErrno(*libc::__errno_location())),
            pid => Ok(pid),
        }
    }
}

/// Calls `execve`, and returns the errno if it fails.
pub(crate) fn execve(
    program: &CStr,
    arguments: &CStringArray,
    environment: &CStringArray,
) -> RawErrno {
    // SAFETY: `CStringArray` owns what it points to. On success this process stops using the shared
    // memory without changing it.
    unsafe { syscall!(SYS_execve, program.as_ptr(), arguments.as_ptr(), environment.as_ptr()) }
        .err()
        .unwrap_or(RawErrno(libc::EINVAL))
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
        let kind =
            |path| Ok(fstat(openat2_beneath(top.as_raw_fd(), path)?.raw())?.st_mode & libc::S_IFMT);
        assert_eq!(kind(c"real/inner"), Ok(libc::S_IFDIR));
        assert_eq!(kind(c"link"), Ok(libc::S_IFLNK));
        assert_eq!(kind(c"link/inner"), Err(RawErrno(libc::ELOOP)));
        assert_eq!(kind(c".."), Err(RawErrno(libc::EXDEV)));
    }
}
