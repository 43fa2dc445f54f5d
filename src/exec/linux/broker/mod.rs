//! The broker: threads of the host process that execute a command's path-based system calls on its
//! behalf, through `vfs`. Paths are resolved in the command's *view*: a `Vfs` whose root is the
//! command's `/`. A call passes through these modules:
//!
//! ```text
//! filter      seccomp stops the call, and notifies the listener
//! call        copies its arguments from the caller, once
//! operand     finds the working directory or `dirfd` in the view; `procfs` translates /proc
//! perform     vfs resolves and checks; the broker makes the call, or `open` returns a descriptor
//! log         reports a refusal or a change
//! ```
//!
//! The threads access files as the command's user, so the kernel allows them no more than the
//! command. If the sandbox has rules, the command's Landlock ruleset allows no change at all, so a
//! change that the filter misses is refused. Once the broker has exited, every brokered call fails.

mod call;
mod caller;
mod credentials;
mod debuggers;
mod denied_programs;
mod dir_paths;
mod filter;
mod handler;
mod inspect;
mod ipc;
mod listener;
mod live_view;
mod log;
mod masked;
mod missing;
mod nested;
mod network;
mod open;
mod operand;
mod perform;
mod plan;
mod processes;
mod procfs;
mod program;
mod serve;
mod siblings;
mod socket;
mod staged;
mod start;
mod substitute;
mod syncs;
mod tracer;
mod umask;
mod waiting;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use self::caller::Caller;
pub(super) use self::ipc::SYSTEM_V_CALLS;
use self::listener::{CallReply, Listener, Notification};
use self::nested::Layers;
pub(super) use self::network::{Loopback, SocketScope, UnixCheck};
use self::plan::BrokerScope;
pub(super) use self::plan::ViewPlan;
pub(super) use self::siblings::Siblings;
use self::start::Config;
pub(in crate::exec) use self::start::check_host;
pub(super) use self::start::{Broker, Surroundings, open_host_proc};
use self::waiting::Blocked;

/// The state that one command's broker threads share.
struct Server {
    config: Config,
    listener: Listener,
    view: live_view::LiveView,
    dir_paths: dir_paths::DirPaths,
    umasks: umask::SeenUmasks,
    log: Arc<log::BrokerLog>,
    domains: nested::Domains,
    closing: caller::Closing,
    staged: staged::StagedFiles,
    terminals: substitute::Terminals,
    ipc: ipc::IpcObjects,
    host_proc: OwnedFd,
    command_proc: OwnedFd,
    /// The broker's `/proc/thread-self/fd` directory, through which it finds the path of a
    /// descriptor.
    own_fds: OwnedFd,
    /// The host's umask, if `unshare(CLONE_FS)` failed and the broker's threads therefore share the
    /// host's umask and working directory.
    shared_umask: Option<u32>,
    /// Set once the command's program has started, or the launch has failed.
    started: Arc<OnceLock<()>>,
    /// The device and inode of the host's executable, which the keeper's child runs until its
    /// `execve`.
    host_program: (u64, u64),
    /// The paths that the command may read, spelled as the command sees them.
    granted: Vec<PathBuf>,
    tracer: Arc<tracer::TracerLink>,
    credentials: credentials::Credentials,
    denied_programs: denied_programs::DeniedPrograms,
}

/// The result of handling a call.
enum Answer {
    Reply(CallReply),
    /// An `open` that is waiting for the other end of a FIFO, or for a lease to be released.
    Blocked(Blocked),
    /// The command opened `/dev/tty`. Opening that in the broker would return the host's terminal,
    /// so the caller's own terminal must be looked up.
    OwnTerminal,
}

impl From<CallReply> for Answer {
    fn from(reply: CallReply) -> Self {
        Self::Reply(reply)
    }
}

/// The state for handling one system call of the command.
struct Handler<'a> {
    server: &'a Server,
    caller: Caller<'a>,
    notification: &'a Notification,
    layers: Layers,
}
