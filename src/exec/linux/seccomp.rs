//! The seccomp filters. A command's filter is a deny-list that blocks what Landlock and the
//! namespaces do not. The keeper's filter is an allow-list.

use std::ffi::{c_int, c_long};

use libc::{EACCES, EAFNOSUPPORT, ENOSYS, EPERM};

use super::bpf::{self, FilterAction, FilterRule, Test};
use super::child::cleanup;
use super::child::filter::{Filter, Value};
use super::child::tracer::disposition;
use super::landlock::Abi;

/// The facts about a command that determine the rules of its filter.
#[derive(Clone, Copy, Debug)]
pub(super) struct FilterOptions {
    pub(super) abi: Abi,
    pub(super) visible_pids: VisiblePids,
    /// Whether the command is in the host's IPC namespace.
    pub(super) shares_ipc: bool,
    /// Whether the command can reach a file through one of the host's own mounts, as it can without
    /// namespaces or through a standard stream. Those mounts are writable, so only Landlock
    /// protects the file.
    pub(super) host_mounts: bool,
    /// Whether the command may create IP sockets. It may if the network is granted, if it has its
    /// own network namespace, or if the broker checks its sockets.
    pub(super) ip_sockets: bool,
    /// Whether to refuse a mode with the setuid or setgid bit. This is needed if the broker, which
    /// would clear those bits, does not make the command's changes.
    pub(super) refuses_setid: bool,
    pub(super) unix_sockets: bool,
    /// Whether the broker checks `truncate`, and the calls that name a process or a System V
    /// object.
    pub(super) has_broker: bool,
}

/// Which other processes the command can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum VisiblePids {
    /// The command is in a pid namespace, where the keeper is the only other process.
    Keeper,
    /// The command can name every process on the host or in its session, including its keeper.
    HostAndKeeper,
    /// The command can name every process on the host, and has no keeper.
    Host,
}

pub(super) fn filter(options: FilterOptions) -> Filter {
    let mut rules = FilterRules(Vec::with_capacity(64));
    rules.everywhere();
    if options.refuses_setid {
        rules.0.extend(super::setid::rules());
    }
    rules.sockets(options);
    if options.visible_pids == VisiblePids::Keeper {
        rules.refuse(libc::SYS_prlimit64, EPERM, [is(0, 1)]);
    } else {
        rules.outside_processes(options.has_broker);
    }
    if options.shares_ipc {
        rules.refuse_all(EPERM, &[libc::SYS_mq_open, libc::SYS_mq_unlink]);
    }
    if options.host_mounts {
        rules.old_landlock_gaps(options);
    }
    if options.visible_pids != VisiblePids::Host && !options.has_broker {
        rules.exit_tracing();
    }
    if options.visible_pids == VisiblePids::HostAndKeeper && !options.abi.has_scopes() {
        rules.signals_to_keeper();
    }
    bpf::compile(rules.0, FilterAction::Allow)
}

/// Allows only what the keeper needs to wait, kill and clean up.
///
/// Any other call fails with `EPERM` instead of killing the keeper. Death by `SIGSYS` would dump
/// the host's memory, and leave the command's processes running.
pub(super) fn keeper_filter() -> Filter {
    let unconditional = [
        // Waiting, and talking to the host.
        libc::SYS_clock_gettime,
        libc::SYS_close,
        libc::SYS_exit,
        libc::SYS_lseek,
        libc::SYS_ppoll,
        libc::SYS_read,
        libc::SYS_restart_syscall,
        libc::SYS_sendto,
        libc::SYS_wait4,
        libc::SYS_waitid,
        libc::SYS_write,
        // Cleaning up.
        libc::SYS_getdents64,
        libc::SYS_renameat2,
        libc::SYS_unlinkat,
    ];
    let conditional = [
        (libc::SYS_kill, not(is(0, -1))),
        (libc::SYS_openat, is(2, cleanup::OPEN_FLAGS | libc::O_CLOEXEC)),
        (libc::SYS_openat, is(2, disposition::OPEN_FLAGS | libc::O_CLOEXEC)),
        (libc::SYS_fchmod, is(1, cleanup::OWNER_ONLY as c_int)),
        (libc::SYS_fchmodat, is(2, cleanup::OWNER_ONLY as c_int)),
    ];
    let rules = (unconditional.into_iter().map(|call| (call, None)))
        .chain(conditional.map(|(call, test)| (call, Some(test))))
        .map(|(call, test)| FilterRule::new(call, FilterAction::Allow, test));
    // Allow `ptrace` on the threads that the keeper already traces, but no request that attaches to
    // another thread.
    let attaching = [libc::PTRACE_TRACEME, libc::PTRACE_ATTACH, libc::PTRACE_SEIZE];
    let tracing = attaching.map(|request| not(is(0, request as c_int)));
    let rules = rules.chain([FilterRule::new(libc::SYS_ptrace, FilterAction::Allow, tracing)]);
    bpf::compile(rules.collect(), FilterAction::Fail(EPERM))
}

/// The calls that open a file, each with the index of its flags.
pub(super) const OPENS: &[(c_long, u8)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
    (libc::SYS_openat, 2),
];

/// The calls that change the process whose id is their first argument.
pub(super) const SCHEDULING_BY_PID: [c_long; 5] = [
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
];

/// The calls whose first argument, `which`, says what kind of id the second argument is. Each is
/// listed with its `which` values for a process and for a process group. The third kind, a user, is
/// always refused, because it would include the host's processes.
pub(super) const SCHEDULING_BY_KIND: [(c_long, [c_int; 2]); 2] =
    [(libc::SYS_setpriority, [0, 1]), (libc::SYS_ioprio_set, [1, 2])];

pub(super) fn is(argument: u8, value: c_int) -> Test {
    masked(argument, !0, value)
}

pub(super) fn masked(argument: u8, mask: c_int, value: c_int) -> Test {
    Test { offset: 8 * argument, mask: mask as u32, value: Value::Fixed(value as u32), equal: true }
}

pub(super) fn not(test: Test) -> Test {
    Test { equal: false, ..test }
}

struct FilterRules(Vec<FilterRule>);

impl FilterRules {
    fn refuse(&mut self, call: c_long, errno: c_int, when: impl IntoIterator<Item = Test>) {
        self.0.push(FilterRule::new(call, FilterAction::Fail(errno), when));
    }

    fn refuse_all(&mut self, errno: c_int, calls: &[c_long]) {
        calls.iter().for_each(|call| self.refuse(*call, errno, []));
    }

    fn everywhere(&mut self) {
        // Fail these calls with `ENOSYS`, so that runtimes fall back to older ones. io_uring
        // creates sockets without a system call that the filter sees, and `clone3` passes its flags
        // in memory, which the filter cannot read.
        self.refuse_all(
            ENOSYS,
            &[
                libc::SYS_io_uring_setup,
                libc::SYS_io_uring_enter,
                libc::SYS_io_uring_register,
                libc::SYS_clone3,
                libc::SYS_add_key,
                libc::SYS_request_key,
                libc::SYS_keyctl,
            ],
        );
        self.refuse_all(
            EPERM,
            &[
                libc::SYS_bpf,
                libc::SYS_perf_event_open,
                libc::SYS_userfaultfd,
                libc::SYS_syslog,
                libc::SYS_setns,
            ],
        );
        // In a new user namespace, the command would have every capability again.
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            self.refuse(call, EPERM, [masked(0, libc::CLONE_NEWUSER, libc::CLONE_NEWUSER)]);
        }
        // `PTRACE_OLDSETOPTIONS` is an old number for `PTRACE_SETOPTIONS`, and would evade the
        // checks for `PTRACE_O_TRACEEXIT`.
        const PTRACE_OLDSETOPTIONS: c_int = 21;
        self.refuse(libc::SYS_ptrace, libc::EIO, [is(0, PTRACE_OLDSETOPTIONS)]);
        // Refuse the ioctls that inject input into a terminal. The next program to read the
        // terminal, such as the user's shell, would treat that input as typed by the user.
        for request in [libc::TIOCSTI, libc::TIOCLINUX] {
            self.refuse(libc::SYS_ioctl, EPERM, [is(1, request as c_int)]);
        }
    }

    /// Restricts which sockets can be created. Sending is not filtered, because runtimes send on
    /// socket pairs to wake themselves.
    fn sockets(&mut self, options: FilterOptions) {
        use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, SYS_socket, SYS_socketpair};
        let known = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];
        self.refuse(SYS_socket, EAFNOSUPPORT, known.map(|family| not(is(0, family))));
        self.refuse(SYS_socketpair, EAFNOSUPPORT, [not(is(0, AF_UNIX))]);
        if options.ip_sockets {
            self.refuse(SYS_socket, EACCES, [is(0, AF_NETLINK), not(is(2, libc::NETLINK_ROUTE))]);
        } else {
            self.refuse(SYS_socket, EACCES, [not(is(0, AF_UNIX))]);
        }
        if !options.unix_sockets {
            self.refuse(SYS_socket, EACCES, [is(0, AF_UNIX)]);
            // A socket of a datagram pair can still send to any address, so allow only
            // connection-oriented pairs.
            let connected = [libc::SOCK_STREAM, libc::SOCK_SEQPACKET];
            self.refuse(SYS_socketpair, EACCES, connected.map(|kind| not(masked(1, 0xf, kind))));
        }
    }

    /// Refuses `PTRACE_O_TRACEEXIT`, with which a tracer can keep a killed process from exiting.
    /// The keeper would wait forever if a process traced its own parent, or if two processes traced
    /// each other.
    fn exit_tracing(&mut self) {
        let traces_exit = masked(3, libc::PTRACE_O_TRACEEXIT, libc::PTRACE_O_TRACEEXIT);
        for request in [libc::PTRACE_SEIZE, libc::PTRACE_SETOPTIONS] {
            self.refuse(libc::SYS_ptrace, EPERM, [is(0, request as c_int), traces_exit]);
        }
    }

    /// Keeps a command without namespaces from changing the host's processes and IPC objects. The
    /// filter cannot tell the command's process ids from the host's, so without the broker it
    /// allows only the id 0, which means the caller.
    fn outside_processes(&mut self, has_broker: bool) {
        for (call, kinds) in SCHEDULING_BY_KIND {
            self.refuse(call, EPERM, kinds.map(|kind| not(is(0, kind))));
        }
        if !has_broker {
            self.refuse_all(EPERM, super::broker::SYSTEM_V_CALLS);
            SCHEDULING_BY_PID.iter().for_each(|call| self.refuse(*call, EPERM, [not(is(0, 0))]));
            for (call, _) in SCHEDULING_BY_KIND {
                self.refuse(call, EPERM, [not(is(1, 0))]);
            }
        }
    }

    /// Refuses the calls that could truncate a file, or open a device for `ioctl`, without a check
    /// by an older version of Landlock.
    fn old_landlock_gaps(&mut self, FilterOptions { abi, has_broker, .. }: FilterOptions) {
        const MODE: c_int = 3;
        if !abi.governs_device_ioctls() {
            // `openat2` passes its flags in memory, which the filter cannot read.
            self.refuse(libc::SYS_openat2, ENOSYS, []);
            // Refuse access mode 3 (`O_ACCMODE`). It asks for neither reading nor writing, so
            // Landlock allows it on any device, and the descriptor can still be used for `ioctl`.
            for &(call, flags) in OPENS {
                self.refuse(call, EACCES, [masked(flags, MODE, MODE)]);
            }
        }
        if !abi.governs_truncation() {
            if !has_broker {
                self.refuse(libc::SYS_truncate, EACCES, []);
            }
            for &(call, flags) in OPENS {
                self.refuse(call, EACCES, [masked(flags, MODE | libc::O_TRUNC, libc::O_TRUNC)]);
            }
        }
    }

    /// Keeps the command from signalling its keeper. A command that could kill or stop the keeper
    /// could outlive its timeout.
    fn signals_to_keeper(&mut self) {
        const F_SETSIG: c_int = 10;
        let names = |value| Test { value, ..is(0, 0) };
        for call in [
            libc::SYS_kill,
            libc::SYS_tkill,
            libc::SYS_tgkill,
            libc::SYS_rt_sigqueueinfo,
            libc::SYS_rt_tgsigqueueinfo,
        ] {
            self.refuse(call, EPERM, [names(Value::Keeper)]);
        }
        self.refuse(libc::SYS_kill, EPERM, [names(Value::KeeperGroup)]);
        self.refuse(libc::SYS_kill, EPERM, [is(0, -1)]);
        self.refuse(libc::SYS_pidfd_send_signal, ENOSYS, []);
        // With `F_SETOWN` and `F_SETSIG`, the command could have a descriptor send a signal to the
        // keeper. Refuse only `SIGKILL` and `SIGSTOP`, since the keeper blocks every other signal.
        for signal in [libc::SIGKILL, libc::SIGSTOP] {
            self.refuse(libc::SYS_fcntl, EPERM, [is(1, F_SETSIG), is(2, signal)]);
        }
    }
}

#[cfg(test)]
mod tests {
    use libc::*;

    use super::{Abi, FilterOptions, VisiblePids, filter};
    use crate::exec::linux::bpf::tests::{KEEPER, errno_of};

    const OLD: FilterOptions = FilterOptions {
        abi: Abi(2),
        visible_pids: VisiblePids::HostAndKeeper,
        shares_ipc: true,
        host_mounts: true,
        ip_sockets: false,
        refuses_setid: false,
        unix_sockets: false,
        has_broker: false,
    };
    const NEW: FilterOptions = FilterOptions { abi: Abi(9), unix_sockets: true, ..OLD };
    const IN_NAMESPACES: FilterOptions = FilterOptions {
        visible_pids: VisiblePids::Keeper,
        shares_ipc: false,
        host_mounts: false,
        ip_sockets: true,
        ..NEW
    };

    #[test]
    fn each_call_gets_its_decision() {
        let sticky = TIOCSTI as c_int;
        // Each row has a call, its arguments, and the errno that the filter returns with the
        // options `OLD`, `NEW` and `IN_NAMESPACES`. An errno of 0 means that the call is allowed.
        let table: &[(c_long, &[c_int], [c_int; 3])] = &[
            (SYS_read, &[], [0, 0, 0]),
            (SYS_sendto, &[], [0, 0, 0]),
            (SYS_io_uring_setup, &[], [ENOSYS; 3]),
            (SYS_clone3, &[], [ENOSYS; 3]),
            (SYS_keyctl, &[], [ENOSYS; 3]),
            (SYS_bpf, &[], [EPERM; 3]),
            (SYS_setns, &[], [EPERM; 3]),
            (SYS_clone, &[CLONE_VM | SIGCHLD], [0, 0, 0]),
            (SYS_clone, &[CLONE_NEWUSER | SIGCHLD], [EPERM; 3]),
            (SYS_unshare, &[CLONE_NEWUSER | CLONE_NEWNS], [EPERM; 3]),
            (SYS_ioctl, &[0, sticky], [EPERM; 3]),
            (SYS_ioctl, &[0, TIOCLINUX as c_int], [EPERM; 3]),
            (SYS_ioctl, &[sticky, TCGETS as c_int], [0, 0, 0]),
            (SYS_socket, &[AF_VSOCK], [EAFNOSUPPORT; 3]),
            (SYS_socket, &[AF_INET6, SOCK_DGRAM], [EACCES, EACCES, 0]),
            (SYS_socket, &[AF_NETLINK, SOCK_RAW, NETLINK_ROUTE], [EACCES, EACCES, 0]),
            (SYS_socket, &[AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG], [EACCES; 3]),
            (SYS_socket, &[AF_UNIX, SOCK_STREAM], [EACCES, 0, 0]),
            (SYS_socketpair, &[AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC], [0, 0, 0]),
            (SYS_socketpair, &[AF_UNIX, SOCK_SEQPACKET], [0, 0, 0]),
            (SYS_socketpair, &[AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC], [EACCES, 0, 0]),
            (SYS_socketpair, &[AF_UNIX, SOCK_RAW], [EACCES, 0, 0]),
            (SYS_socketpair, &[AF_TIPC, SOCK_STREAM], [EAFNOSUPPORT; 3]),
            (SYS_prlimit64, &[0], [0, 0, 0]),
            (SYS_prlimit64, &[1], [EPERM; 3]),
            (SYS_prlimit64, &[77], [EPERM, EPERM, 0]),
            (SYS_sched_setscheduler, &[77], [EPERM, EPERM, 0]),
            (SYS_setpriority, &[0, 0], [0, 0, 0]),
            (SYS_setpriority, &[2, 0], [EPERM, EPERM, 0]),
            (SYS_ioprio_set, &[1, 0], [0, 0, 0]),
            (SYS_ioprio_set, &[1, 77], [EPERM, EPERM, 0]),
            (SYS_ptrace, &[], [0, 0, 0]),
            (SYS_ptrace, &[21], [EIO; 3]),
            (SYS_ptrace, &[PTRACE_SEIZE as c_int, 77, 0, PTRACE_O_TRACEEXIT], [EPERM; 3]),
            (SYS_shmat, &[], [EPERM, EPERM, 0]),
            (SYS_mq_unlink, &[], [EPERM, EPERM, 0]),
            (SYS_truncate, &[], [EACCES, 0, 0]),
            (SYS_openat2, &[], [ENOSYS, 0, 0]),
            (SYS_openat, &[0, 0, O_RDONLY | O_TRUNC], [EACCES, 0, 0]),
            (SYS_openat, &[0, 0, 3], [EACCES, 0, 0]),
            (SYS_openat, &[0, 0, O_WRONLY | O_TRUNC], [0, 0, 0]),
            (SYS_kill, &[KEEPER], [EPERM, 0, 0]),
            (SYS_kill, &[-KEEPER], [EPERM, 0, 0]),
            (SYS_kill, &[-1], [EPERM, 0, 0]),
            (SYS_kill, &[KEEPER + 1], [0, 0, 0]),
            (SYS_tkill, &[KEEPER], [EPERM, 0, 0]),
            (SYS_tgkill, &[KEEPER], [EPERM, 0, 0]),
            (SYS_rt_sigqueueinfo, &[KEEPER], [EPERM, 0, 0]),
            (SYS_rt_tgsigqueueinfo, &[KEEPER], [EPERM, 0, 0]),
            (SYS_pidfd_send_signal, &[], [ENOSYS, 0, 0]),
            (SYS_fcntl, &[0, 10, SIGKILL], [EPERM, 0, 0]),
            (SYS_fcntl, &[0, 10, SIGSTOP], [EPERM, 0, 0]),
            (SYS_fcntl, &[0, F_SETFD, SIGKILL], [0, 0, 0]),
        ];
        let filters = [OLD, NEW, IN_NAMESPACES].map(filter);
        for (call, arguments, expected) in table {
            let got = filters.each_ref().map(|filter| errno_of(filter, *call as u32, arguments));
            assert_eq!(got, *expected, "call {call} with {arguments:?}");
        }
    }
}
