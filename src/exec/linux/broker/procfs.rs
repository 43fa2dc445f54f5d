//! Resolves paths in `/proc` for the command. `vfs` stops when a path enters `/proc`, and leaves
//! the rest of the path to this module.
//!
//! The contents of `/proc` depend on the process that opens them, and the broker runs in the host
//! process. `/proc/self` would mean the host, so it is replaced by the caller's id. The keeper's
//! `/proc/PID` is hidden, because the keeper shares the host's memory. A link such as `fd/3` is
//! replaced by the file that it refers to, which is then checked like any other file.

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Handler;
use super::nested::Layers;
use super::operand::Operand;
use crate::error::Cause;
use crate::vfs::{Context, Follow, Intent, PROCFS, path};
use crate::{FileType, exec::Tier};

/// The entries of `/proc` that the `landlock` tier shows besides the command's own processes: the
/// facts about the machine that `ps`, `lscpu` and language runtimes read. A name that ends in `/`
/// covers a directory.
const PUBLIC: &[&str] = &[
    ".",
    "filesystems",
    "mounts",
    "net",
    "self",
    "swaps",
    "sys/fs/file-max",
    "sys/fs/inotify/",
    "sys/fs/nr_open",
    "sys/fs/pipe-max-size",
    "sys/kernel/cap_last_cap",
    "sys/kernel/ngroups_max",
    "sys/kernel/osrelease",
    "sys/kernel/ostype",
    "sys/kernel/pid_max",
    "sys/kernel/random/",
    "sys/kernel/threads-max",
    "sys/kernel/yama/ptrace_scope",
    "sys/net/core/somaxconn",
    "sys/vm/",
    "thread-self",
    "tty/drivers",
    "uptime",
    "version",
    "vmstat",
];

/// The files that the command may write in the directory of one of its processes or threads.
const WRITABLE: &[&[u8]] = &[b"clear_refs", b"comm", b"coredump_filter", b"mem", b"oom_score_adj"];

/// Whether `path`, which [`Handler::in_procfs`] has allowed, may also be opened for writing.
pub(super) fn is_writable(path: &[u8]) -> bool {
    let names: Vec<_> = path.split(|&byte| byte == b'/').skip(2).collect();
    matches!(names[..], [id, name] | [id, b"task", _, name] if is_process_id(id) && WRITABLE.contains(&name))
}

/// The caller's process and thread ids, as they appear in its own `/proc`.
struct Ids {
    process: Vec<u8>,
    thread: Vec<u8>,
}

impl Handler<'_> {
    /// Resolves `rest`, a path relative to `/proc`, as the caller would see it.
    pub(super) fn in_procfs(
        &self,
        cx: &Context<'_>,
        mut rest: &[u8],
        follow: Follow,
    ) -> Result<Operand, Cause> {
        let status = self.caller.status()?;
        let id = |name| {
            status.numbers(name, 10).last().map(|id| id.to_string().into_bytes()).ok_or(Errno::SRCH)
        };
        let own = Ids { process: id("NStgid")?, thread: id("NSpid")? };
        let mut names: Vec<&[u8]> = Vec::new();
        while !rest.is_empty() {
            let (name, after) = path::split_first(rest);
            let is_followed = follow == Follow::Yes || name.len() < rest.len();
            let tail = || if after.is_empty() { b".".to_vec() } else { after.to_vec() };
            match (&names[..], name) {
                (_, b"." | b"") => {}
                ([], b"..") => {
                    return Ok(Operand::Path { start: None, path: [b"/", after].concat(), follow });
                }
                (_, b"..") => drop(names.pop()),
                ([], b"self") if is_followed => names.push(&own.process),
                ([], b"thread-self") if is_followed => {
                    names.extend([&own.process, &b"task"[..], &own.thread])
                }
                ([], b"mounts" | b"net") if is_followed => names.extend([&own.process, name]),
                ([id] | [id, b"task", _], b"cwd" | b"root" | b"exe")
                | ([id, b"fd"] | [id, b"task", _, b"fd"], _)
                    if is_followed && is_process_id(id) =>
                {
                    names.push(name);
                    // The last component is a magic link, which only the kernel can follow.
                    let flags = OFlags::PATH | OFlags::CLOEXEC;
                    let fd = rustix::fs::openat(
                        &self.server.command_proc,
                        names.join(&b'/'),
                        flags,
                        Mode::empty(),
                    );
                    self.check_process(&names, &own)?;
                    let fd = fd?;
                    return match name.len() < rest.len() {
                        true => self.beneath_descriptor(cx, fd, tail(), follow),
                        false => self.descriptor(fd),
                    };
                }
                _ => names.push(name),
            }
            rest = after;
        }

        let within = if names.is_empty() { b".".to_vec() } else { names.join(&b'/') };
        let path = path::join(PROCFS, &within);
        let (flags, resolve) = (
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        );
        let fd =
            rustix::fs::openat2(&self.server.command_proc, &within, flags, Mode::empty(), resolve);
        // Check the process after the open, so that `fd` cannot belong to an earlier process with
        // the same id.
        let is_of_process = names.first().is_some_and(|id| is_process_id(id));
        if is_of_process {
            self.check_process(&names, &own)?;
        }
        let fd = fd?;
        // These files describe the namespaces of the process that opens them. Opened by the broker,
        // they would reveal the host's namespaces, so refuse them if the command has its own.
        let shows_host =
            matches!(names[..], [b"sysvipc", _] | [b"keys" | b"key-users"] | [b"sys", b"net", ..]);
        if shows_host && self.server.config.tier == Tier::Namespaces {
            return Err(Errno::ACCESS.into());
        }
        // `/proc/sys` checks the effective user id instead of the filesystem user id. The broker's
        // effective user may still be root when the command runs as another user, so allow only
        // world-readable files.
        if self.server.config.other_user.is_some()
            && names.first() == Some(&&b"sys"[..])
            && rustix::fs::fstat(&fd)?.st_mode & libc::S_IROTH == 0
        {
            return Err(Errno::ACCESS.into());
        }
        let is_public = |name: &&str| {
            within == name.as_bytes()
                || (name.ends_with('/') && within.starts_with(name.as_bytes()))
        };
        // Without a network namespace, a process's `net` directory describes the host's network.
        let is_own = is_of_process && !names.contains(&&b"net"[..]);
        if !is_own && !PUBLIC.iter().any(is_public) {
            cx.check_spelling(&path, FileType::File, Intent::Read)?;
        }
        Ok(Operand::Procfs { fd, path })
    }

    /// Checks that the caller may access `names`, the components of a path in `/proc/PID`.
    fn check_process(&self, names: &[&[u8]], own: &Ids) -> Result<(), Cause> {
        if names.contains(&&b"mem"[..]) && !self.server.may_debug() {
            return Err(Errno::ACCESS.into());
        }
        if names[0] == own.process || names[0] == own.thread {
            return Ok(());
        }
        if !matches!(self.layers, Layers::None) {
            return Err(Errno::ACCESS.into());
        }
        // Fail now if the caller is the keeper's child and has not completed `execve`.
        // `started.wait()` below would deadlock, because the launch cannot finish until this call
        // is answered.
        if self.is_launcher() {
            return Err(Errno::NOENT.into());
        }
        // Wait for the launch to finish. Until then, some of the keeper's children may share the
        // host's memory, which their files in `/proc` would reveal to the command.
        self.server.started.wait();
        if self.server.config.own_pids {
            return if names[0] == b"1" { Err(Errno::NOENT.into()) } else { Ok(()) };
        }
        let id = str::from_utf8(names[0]).ok().and_then(|id| id.parse().ok());
        let is_summary = names.len() <= 2
            && super::siblings::READABLE.contains(names.get(1).unwrap_or(&&b""[..]));
        if id.is_some_and(|id| {
            self.server.is_own_process(id) || (is_summary && self.server.is_sibling(id))
        }) {
            Ok(())
        } else {
            Err(Errno::NOENT.into())
        }
    }
}

fn is_process_id(name: &[u8]) -> bool {
    name.first().is_some_and(u8::is_ascii_digit)
}
