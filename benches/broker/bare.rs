//! The floor for any broker: it copies each `openat`'s path, opens the file and checks nothing.
//! It also receives each `utimensat` and `mkdirat`, and lets the kernel make those.

#![allow(unsafe_code, reason = "no crate that the benchmarks use wraps seccomp's notifications")]

use std::ffi::{CStr, c_ulong};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::process::Command;
use std::sync::mpsc;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};

const RECV: c_ulong = 0xc050_2100;
const SEND: c_ulong = 0xc018_2101;
const ADDFD: c_ulong = 0x4018_2103;
const SET_FLAGS: c_ulong = 0x4008_2104;
const SYNC_WAKE_UP: c_ulong = 1;

/// Runs `command`, which must succeed, with its opens brokered.
pub(crate) fn run(command: &mut Command) {
    let (send, receive) = mpsc::channel();
    std::thread::scope(|scope| {
        // A filter belongs to one thread, and to the processes that it starts.
        scope.spawn(move || {
            send.send(install_filter()).unwrap();
            assert!(command.status().unwrap().success(), "{command:?}");
        });
        serve(&receive.recv().unwrap());
    });
}

fn install_filter() -> OwnedFd {
    let instruction = |code, jt, k| libc::sock_filter { code, jt, jf: 0, k };
    let (load, if_equal, give) = (0x20, 0x15, 0x06);
    let mut program = [
        instruction(load, 0, 0),
        instruction(if_equal, 3, libc::SYS_openat as u32),
        instruction(if_equal, 2, libc::SYS_utimensat as u32),
        instruction(if_equal, 1, libc::SYS_mkdirat as u32),
        instruction(give, 0, libc::SECCOMP_RET_ALLOW),
        instruction(give, 0, libc::SECCOMP_RET_USER_NOTIF),
    ];
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads `program`, and gives a new descriptor.
    unsafe {
        let fd = libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
        assert!(fd >= 0);
        libc::ioctl(fd as i32, SET_FLAGS as _, SYNC_WAKE_UP);
        OwnedFd::from_raw_fd(fd as i32)
    }
}

/// Returns when no thread is left under the filter.
fn serve(listener: &OwnedFd) {
    loop {
        let mut polled = [PollFd::new(listener, PollFlags::IN)];
        rustix::event::poll(&mut polled, None).unwrap();
        if polled[0].revents().contains(PollFlags::HUP) {
            return;
        }
        // SAFETY: each request gets the structure that it takes, and those are plain integers.
        unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            if libc::ioctl(listener.as_raw_fd(), RECV as _, &mut call) != 0 {
                continue;
            }
            let id = call.id;
            // `SECCOMP_IOCTL_NOTIF_ADDFD` cannot pass an `O_PATH` descriptor.
            let is_path_only = call.data.args[2] & libc::O_PATH as u64 != 0;
            if i64::from(call.data.nr) != libc::SYS_openat || is_path_only {
                let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                let mut reply = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
                libc::ioctl(listener.as_raw_fd(), SEND as _, &mut reply);
                continue;
            }
            match open(&call) {
                Ok(file) => {
                    let (flags, srcfd) =
                        (libc::SECCOMP_ADDFD_FLAG_SEND as u32, file.as_raw_fd() as u32);
                    let newfd_flags = call.data.args[2] as u32 & libc::O_CLOEXEC as u32;
                    let reply =
                        libc::seccomp_notif_addfd { id, flags, srcfd, newfd: 0, newfd_flags };
                    libc::ioctl(listener.as_raw_fd(), ADDFD as _, &reply)
                }
                Err(errno) => {
                    let error = -errno.raw_os_error();
                    let mut reply = libc::seccomp_notif_resp { id, val: 0, error, flags: 0 };
                    libc::ioctl(listener.as_raw_fd(), SEND as _, &mut reply)
                }
            };
        }
    }
}

fn open(call: &libc::seccomp_notif) -> rustix::io::Result<OwnedFd> {
    let ([dir, address, flags, mode, ..], thread) = (call.data.args, call.pid);
    let mut buffer = [0_u8; 257];
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: 256 };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: 256 };
    // SAFETY: the kernel writes only to `buffer`. The benchmark's paths are short.
    unsafe { libc::process_vm_readv(thread as i32, &local, 1, &remote, 1, 0) };
    let path = CStr::from_bytes_until_nul(&buffer).unwrap().to_str().unwrap();
    let path = match dir as i32 {
        _ if path.starts_with('/') => path.to_owned(),
        libc::AT_FDCWD => format!("/proc/{thread}/cwd/{path}"),
        dir => format!("/proc/{thread}/fd/{dir}/{path}"),
    };
    let flags = OFlags::from_bits_retain(flags as u32) | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::from_raw_mode(mode as u32))
}
