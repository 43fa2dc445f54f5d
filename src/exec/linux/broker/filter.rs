//! The seccomp filter that sends a command's calls to the broker. It is installed in addition to
//! the filter from `seccomp::filter`. A call that the latter refuses never reaches the broker.

use std::ffi::{c_int, c_long};

use libc::{ENOSYS, EPERM};

use super::call::{CHANGES, FS_IOC_FSSETXATTR, FS_IOC_SETFLAGS, WRITES};
use super::nested::MARKER;
use super::{Config, inspect};
use crate::exec::Tier;
use crate::exec::linux::bpf::{self, FilterAction, FilterRule, Test};
use crate::exec::linux::child::filter::Filter;
use crate::exec::linux::seccomp::{OPENS, is, masked, not};

pub(super) fn build(config: &Config) -> Filter {
    let Config { scope, tier, .. } = *config;
    let mut rules = config.sockets.scope.rules();
    rules.extend(config.siblings.as_ref().map(|_| super::siblings::rule()));
    rules.extend(super::debuggers::rules(scope));
    rules.extend(super::masked::rules().filter(|_| scope.hides_contents));
    rules.extend(super::staged::rules(scope));
    let mut add = |call: c_long, action, when: &[Test]| {
        rules.push(FilterRule::new(call, action, when.to_vec()))
    };

    for &(call, flags) in OPENS {
        // Allow an `O_PATH` open without the broker. It grants no access to the file, and each
        // later use of the descriptor is checked.
        add(call, FilterAction::Allow, &[masked(flags, libc::O_PATH, libc::O_PATH)]);
        if !scope.every_open {
            const WRITING: c_int = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
            add(call, FilterAction::Allow, &[masked(flags, WRITING, 0)]);
        }
        add(call, FilterAction::Notify, &[]);
    }
    for &call in CHANGES.iter().chain(WRITES).chain(&[libc::SYS_landlock_restrict_self]) {
        add(call, FilterAction::Notify, &[]);
    }
    for &call in super::SYSTEM_V_CALLS.iter().filter(|_| scope.system_v) {
        add(call, FilterAction::Notify, &[]);
    }
    for call in super::syncs::CALLS.into_iter().filter(|_| !config.served.is_empty()) {
        add(call, FilterAction::Notify, &[]);
    }
    for request in [FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR] {
        add(libc::SYS_ioctl, FilterAction::Notify, &[is(1, request as c_int)]);
    }
    add(libc::SYS_umask, FilterAction::Notify, &[]);
    // These ioctls change a file even through a read-only descriptor: `FS_IOC_SETVERSION` in two
    // forms, `FS_IOC_ENABLE_VERITY`, `FS_IOC_SET_ENCRYPTION_POLICY`, `EXT4_IOC_MIGRATE` and
    // `FAT_IOCTL_SET_ATTRIBUTES`.
    for request in [0x4008_7602_u32, 0x4008_6604, 0x4080_6685, 0x800c_6613, 0x6609, 0x4004_7211] {
        add(libc::SYS_ioctl, FilterAction::Fail(EPERM), &[is(1, request as c_int)]);
    }
    // Some F2FS and bcachefs ioctls also change a file through a read-only descriptor, so refuse
    // every ioctl of those two types.
    for kind in [0xf500, 0xbc00] {
        add(libc::SYS_ioctl, FilterAction::Fail(EPERM), &[masked(1, 0xff00, kind)]);
    }
    // Refuse Btrfs ioctls too, since they can create and remove subvolumes. `FICLONE` (9) and
    // `FICLONERANGE` (13) have the same type, and stay allowed.
    let btrfs = [masked(1, 0xff00, 0x9400), not(masked(1, 0xff, 9)), not(masked(1, 0xff, 13))];
    add(libc::SYS_ioctl, FilterAction::Fail(EPERM), &btrfs);

    // Keep the command from installing a seccomp listener of its own. After the broker has exited,
    // that listener could approve the calls that this filter sends to the broker.
    let new_listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int;
    add(
        libc::SYS_seccomp,
        FilterAction::Fail(libc::EBUSY),
        &[masked(1, new_listener, new_listener)],
    );
    // Make `prctl(PR_SET_DUMPABLE, 0)` report success and do nothing (`Fail(0)`), because the
    // broker could not read the arguments of a non-dumpable process from its memory.
    add(libc::SYS_prctl, FilterAction::Fail(0), &[is(0, libc::PR_SET_DUMPABLE), is(1, 0)]);
    add(libc::SYS_setrlimit, FilterAction::Fail(EPERM), &[is(0, MARKER)]);
    for half in [is(2, 0), is(2, 0).high_half()] {
        add(libc::SYS_prlimit64, FilterAction::Fail(EPERM), &[is(1, MARKER), not(half)]);
    }

    if scope.hides_contents {
        // Refuse `openat2`. The broker cannot pass an `O_PATH` descriptor to the command, so it
        // would have to let the kernel execute such an open. But `openat2` reads its flags from
        // memory, where another thread could then clear `O_PATH` and so open a denied file for
        // reading.
        add(libc::SYS_openat2, FilterAction::Fail(ENOSYS), &[]);
    } else if scope.has_rules {
        add(libc::SYS_openat2, FilterAction::Notify, &[]);
    }
    if scope.hides_contents {
        for call in [libc::SYS_execve, libc::SYS_execveat] {
            add(call, FilterAction::Notify, &[]);
        }
        #[cfg(target_arch = "x86_64")]
        add(libc::SYS_uselib, FilterAction::Fail(ENOSYS), &[]);
    }
    if tier != Tier::Namespaces {
        inspect::CALLS.iter().for_each(|call| add(*call, FilterAction::Notify, &[]));
        inspect::NEWER_CALLS.iter().for_each(|call| add(*call, FilterAction::Fail(ENOSYS), &[]));
        // fanotify reports the same events as inotify, and would bypass the check on
        // `inotify_add_watch`.
        add(libc::SYS_fanotify_init, FilterAction::Fail(EPERM), &[]);
    }
    // `processes::rules` also match `prlimit64`, so they must come after the rules for `MARKER`:
    // the first rule that matches decides.
    if !config.own_pids {
        rules.extend(super::processes::rules());
    }
    bpf::compile(rules, FilterAction::Allow)
}
