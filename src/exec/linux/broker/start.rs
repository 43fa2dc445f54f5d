//! Starting and stopping the broker's thread.

use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, Stat};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use super::caller::Caller;
use super::credentials::Credentials;
use super::denied_programs::DeniedPrograms;
use super::listener::Listener;
use super::log::BrokerLog;
use super::network::{Loopback, Sockets};
use super::operand::same_inode;
use super::siblings::Siblings;
use super::tracer::TracerLink;
use super::{BrokerScope, Server, ViewPlan, filter};
use crate::FileType;
use crate::ambient;
use crate::exec::allowed::{Handle, join};
use crate::exec::guarantee::Availability;
use crate::exec::linux::assess::Assessment;
use crate::exec::linux::child::broker::BrokerLink;
use crate::exec::linux::child::sys::syscall;
use crate::exec::linux::system::{GeneratedFiles, generated_files};
use crate::exec::network::shared::Network;
use crate::exec::plan::User;
use crate::exec::refusal::Refusals;
use crate::exec::stdio::Streams;
use crate::exec::{Obstacle, Tier};
use crate::vfs::{Intent, file_type};
use rustix::path::DecInt;

/// What the broker needs to know of its command.
pub(super) struct Config {
    pub(super) tier: Tier,
    pub(super) scope: BrokerScope,
    /// Whether the command has a pid namespace to itself, in which its keeper is pid 1.
    pub(super) own_pids: bool,
    /// The running commands of this command's session, whose processes this command may signal.
    /// `None` unless it shares a pid namespace with them.
    pub(super) siblings: Option<Arc<Siblings>>,
    pub(super) served: Vec<super::syncs::ServedMount>,
    /// The command's initial working directory.
    pub(super) first_dir: Vec<u8>,
    /// The directories in which the command's Landlock ruleset lets it create sockets.
    pub(super) socket_dirs: Vec<PathBuf>,
    /// Whether the broker may replace one of the command's Unix sockets with a new one. This is
    /// true if the command shares the host's network namespace, where it could create the same
    /// socket itself.
    pub(super) may_make_sockets: bool,
    pub(super) max_file_size: Option<u64>,
    pub(super) terminal: Option<OwnedFd>,
    pub(super) streams: Vec<StreamAccess>,
    pub(super) sockets: Arc<Sockets>,
    pub(super) other_user: Option<User>,
    /// The directory that the view shows at `/dev/shm`, if it is not the real `/dev/shm`.
    pub(super) shm: Option<PathBuf>,
    /// The contents that the broker returns when the command opens a generated file, such as
    /// `/etc/passwd`. Empty if the command has its own root, because the files then exist in that
    /// root.
    pub(super) generated_files: GeneratedFiles,
}

/// The resources that a command has besides its sandbox and grants: its private directories, its
/// network, and the state that it shares with its session.
pub(in crate::exec::linux) struct Surroundings<'a> {
    /// The command's private temporary directories, such as its `/tmp`.
    pub(in crate::exec::linux) scratch: &'a [PathBuf],
    pub(in crate::exec::linux) network: Option<Arc<Network>>,
    /// The record of the ports and abstract Unix names that the session's commands have bound,
    /// which lets those commands connect to each other. `None` if the command is not in a session.
    pub(in crate::exec::linux) loopback: Option<Arc<Loopback>>,
    pub(in crate::exec::linux) siblings: Option<Arc<Siblings>>,
}

/// The identity and access mode of one of the command's standard streams. The command may access
/// that file in that mode even if the file is outside every grant.
pub(super) struct StreamAccess {
    stat: Stat,
    mode: OFlags,
}

impl Config {
    fn new(
        view: &ViewPlan,
        assessment: &Assessment<'_>,
        streams: &Streams,
        standard: &[Handle<'_>],
        Surroundings { scratch, network, loopback, siblings }: Surroundings<'_>,
    ) -> io::Result<Self> {
        let own_pids = assessment.own_pids();
        let Assessment { tier, plan, paths, .. } = *assessment;
        let root = paths
            .mounts()
            .next()
            .map(|root| if tier == Tier::Namespaces { &root.at } else { &root.host });
        let first_dir = join(root.map_or(Path::new("/"), |root| root), &plan.start)
            .into_os_string()
            .into_encoded_bytes();
        let mut granted = Vec::new();
        for stream in standard {
            let (stat, flags) = (rustix::fs::fstat(stream)?, rustix::fs::fcntl_getfl(stream)?);
            if file_type(&stat) != FileType::Device || rustix::termios::isatty(stream) {
                granted.push(StreamAccess { stat, mode: flags & (OFlags::ACCMODE | OFlags::PATH) });
            }
        }
        // Keep only an `O_PATH` descriptor for the terminal, because an ordinary descriptor would
        // keep the terminal from hanging up.
        let pin = |terminal: &OwnedFd| {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            io::Result::Ok(rustix::fs::openat(
                ambient::proc_fd_dir()?,
                DecInt::from_fd(terminal),
                flags,
                Mode::empty(),
            )?)
        };
        Ok(Self {
            tier,
            scope: view.scope(),
            own_pids,
            siblings: siblings.filter(|_| !own_pids),
            served: super::syncs::ServedMount::all(plan)?,
            first_dir,
            socket_dirs: view.socket_dirs(),
            may_make_sockets: tier == Tier::Landlock,
            max_file_size: plan.max_file_size(),
            terminal: streams.terminal.as_ref().map(pin).transpose()?,
            streams: granted,
            sockets: Sockets::new(
                assessment,
                view.scope().hides_contents,
                scratch,
                network,
                loopback,
            ),
            shm: None,
            other_user: plan.request.user.filter(|user| *user != User::of_host()),
            generated_files: match scratch {
                [home] if tier != Tier::Namespaces => generated_files(plan.request, tier, home),
                _ => Vec::new(),
            },
        })
    }
}

impl StreamAccess {
    pub(super) fn allows(&self, stat: &Stat, intent: Intent) -> bool {
        let (reads, writes) = (intent.reads(), intent.modifies());
        same_inode(&self.stat, stat)
            && (self.mode == OFlags::RDWR
                || (self.mode == OFlags::RDONLY && !writes)
                || (self.mode == OFlags::WRONLY && !reads))
    }
}

#[allow(clippy::disallowed_methods, reason = "the host's /proc is checked to be the kernel's")]
pub(in crate::exec::linux) fn open_host_proc() -> io::Result<OwnedFd> {
    let proc = rustix::fs::open(
        c"/proc",
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    // Check that this `/proc` is for the host's pid namespace. In another namespace's `/proc`, the
    // callers' ids would name other processes.
    let is_own = rustix::fs::fstatfs(&proc)?.f_type == rustix::fs::PROC_SUPER_MAGIC
        && rustix::fs::readlinkat(&proc, c"self", [])?.to_bytes()
            == std::process::id().to_string().as_bytes();
    if is_own { Ok(proc) } else { Err(io::ErrorKind::NotFound.into()) }
}

/// Checks that a broker could read a command's system call arguments on this host. Whether it can
/// also receive seccomp notifications is known only at launch.
pub(in crate::exec) fn check_host() -> Availability {
    use rustix::process::{getegid, geteuid, getgid, getuid};
    let Ok(proc) = open_host_proc() else {
        return Err(Obstacle::new("the broker needs this process's /proc", "mount /proc"));
    };
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let mut scope = [0];
    match rustix::fs::openat2(
        &proc,
        c"sys/kernel/yama/ptrace_scope",
        flags,
        Mode::empty(),
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
    ) {
        Ok(file) if rustix::io::read(&file, &mut scope) == Ok(1) && scope >= *b"2" => {
            return Err(Obstacle::new(
                "Yama keeps the broker from reading the command's memory",
                "set the sysctl kernel.yama.ptrace_scope to 1",
            ));
        }
        Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) => {
            return Err(Obstacle::new(
                "the broker needs openat2",
                "let the container's seccomp profile pass that call",
            ));
        }
        _ => {}
    }
    if getuid() != geteuid() || getgid() != getegid() {
        return Err(Obstacle::new(
            "the broker cannot read a command whose real and effective ids differ",
            "make them the same",
        ));
    }
    let itself = Caller { thread: std::process::id(), proc: proc.as_fd() };
    itself.read(scope.as_ptr().expose_provenance() as u64, &mut [0]).map_err(|_| {
        Obstacle::new(
            "the broker needs process_vm_readv",
            "let the container's seccomp profile pass that call",
        )
    })
}

/// The host's handle on a broker. Dropping it stops the thread.
#[derive(Debug)]
pub(in crate::exec::linux) struct Broker {
    log: Arc<BrokerLog>,
    siblings: Option<Arc<Siblings>>,
    /// The end of a socket pair through which the keeper's child talks to the broker's thread. The
    /// host shuts this end down to stop the thread.
    socket: UnixStream,
    started: Arc<OnceLock<()>>,
    tracer: Arc<TracerLink>,
    /// The keeper's ends of the socket and pipe in `tracer`. The host keeps them open until the
    /// keeper has its own copies.
    keepers_fds: Vec<OwnedFd>,
    thread: Option<JoinHandle<io::Result<Refusals>>>,
    owner: u32,
}

impl Broker {
    /// Starts the broker's thread. The thread first waits for the keeper's child to send its
    /// seccomp listener through the returned `BrokerLink`.
    pub(in crate::exec::linux) fn start(
        mut plan: ViewPlan,
        assessment: &Assessment<'_>,
        streams: &Streams,
        standard: &[Handle<'_>],
        surroundings: Surroundings<'_>,
    ) -> io::Result<(Self, BrokerLink)> {
        let shm = plan.add_private(surroundings.scratch)?;
        let config = Config::new(&plan, assessment, streams, standard, surroundings)?;
        let config = Config { shm, ..config };
        let sinks =
            assessment.plan.mount_plan.vfs.map(|vfs| vfs.sinks().clone()).unwrap_or_default();
        let (own, theirs) = UnixStream::pair()?;
        // Move the descriptor to 3 or above, because the keeper's child overwrites descriptors 0, 1
        // and 2 with the command's standard streams.
        let socket = UnixStream::from(rustix::io::fcntl_dupfd_cloexec(theirs, 3)?);
        let filter = filter::build(&config);
        let (tracer, for_keeper, keepers_fds) = TracerLink::new(config.scope.hides_contents)?;
        let link = BrokerLink { filter, socket: socket.as_raw_fd(), tracer: for_keeper };
        let tracer = Arc::new(tracer);
        let started = Arc::<OnceLock<()>>::default();
        let log = BrokerLog::new(sinks, assessment.plan.id, plan.origins());
        #[cfg(feature = "checkpoint")]
        let log = log.open_journals(config.scope.has_rules, standard);
        let (log, siblings) = (Arc::new(log), config.siblings.clone());
        let run = {
            let (started, tracer, log) = (started.clone(), tracer.clone(), log.clone());
            move || {
                let served = run(&own, config, plan, log, started, tracer);
                // Shut the socket down, to wake the keeper's child if it is still waiting for the
                // broker. `close` would not wake it if a fork of the host holds a copy of `own`.
                let _ = own.shutdown(Shutdown::Both);
                served
            }
        };
        let thread = std::thread::Builder::new().name("command-broker".into()).spawn(run)?;
        let (thread, owner) = (Some(thread), std::process::id());
        Ok((Self { socket, started, tracer, log, siblings, keepers_fds, thread, owner }, link))
    }

    pub(in crate::exec::linux) fn set_keeper(&self, keeper: i32) {
        let _ = self.tracer.keeper.set(keeper as u32);
    }

    pub(in crate::exec::linux) fn launch_is_over(&mut self) {
        self.keepers_fds.clear();
        let _ = self.started.set(());
        self.siblings.iter().for_each(|siblings| siblings.add(&self.tracer));
    }

    /// Returns what has been refused so far, and leaves the thread running.
    pub(in crate::exec::linux) fn take_refusals(&self) -> Refusals {
        self.log.take_refusals()
    }

    /// Stops the thread. Returns the calls that it refused, or the error that kept it from serving.
    pub(in crate::exec::linux) fn stop(&mut self) -> io::Result<Refusals> {
        let Some(thread) = self.thread.take() else { return Ok(Refusals::default()) };
        if std::process::id() != self.owner {
            // This process is a fork of the host. The broker's thread does not exist in a fork, so
            // it must not be joined.
            std::mem::forget(thread);
            return Ok(Refusals::default());
        }
        self.keepers_fds.clear();
        let _ = self.started.set(());
        self.siblings.iter().for_each(|siblings| siblings.remove(&self.tracer));
        self.tracer.close();
        let _ = self.socket.shutdown(Shutdown::Both);
        thread.join().unwrap_or_else(|_| Err(io::Error::other("the broker panicked")))
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

fn run(
    mut socket: &UnixStream,
    config: Config,
    plan: ViewPlan,
    log: Arc<BrokerLog>,
    started: Arc<OnceLock<()>>,
    tracer: Arc<TracerLink>,
) -> io::Result<Refusals> {
    block_signals();
    let has_own_fs = unshare_umask();
    let (host_proc, own_fds) = (open_host_proc()?, ambient::proc_fd_dir()?);
    let itself =
        Caller { thread: rustix::thread::gettid().as_raw_pid() as u32, proc: host_proc.as_fd() };
    let first_umask = itself.status()?.umask()?;
    let shared_umask = (!has_own_fs).then_some(first_umask);
    let host_program = rustix::fs::statat(&host_proc, c"thread-self/exe", AtFlags::empty())?;

    let Some([listener, root]) = receive(socket)? else { return Ok(Refusals::default()) };
    let command_proc = rustix::fs::openat(
        &root,
        c"proc",
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let denied_programs = DeniedPrograms::new(root.try_clone()?, plan.paths_with_hidden_files());
    let granted = plan.origins().into_iter().map(|(path, _)| path).collect();
    // Open the view before dropping the host's capabilities, which may be needed to reach a grant.
    let view = plan.open(root)?;
    let credentials = Credentials::assume(config.other_user, config.tier)?;
    let server = Server {
        config,
        listener: Listener::new(listener),
        view,
        dir_paths: Default::default(),
        umasks: super::umask::SeenUmasks::new(first_umask),
        log,
        domains: Default::default(),
        closing: Default::default(),
        staged: Default::default(),
        terminals: Default::default(),
        ipc: Default::default(),
        host_proc,
        command_proc,
        own_fds,
        shared_umask,
        started,
        host_program: (host_program.st_dev, host_program.st_ino),
        granted,
        tracer,
        credentials,
        denied_programs,
    };
    // Tell the child that the broker is ready. The write fails only if the child has been killed.
    if socket.write_all(&[0]).is_ok() {
        server.serve(socket)?;
    }
    server.install_all();
    #[cfg(feature = "checkpoint")]
    server.log.close_journals();
    Ok(server.log.take_refusals())
}

/// Gives the calling thread its own umask and working directory. Returns `false` if `unshare`
/// fails, as it does under Docker's default seccomp profile.
pub(super) fn unshare_umask() -> bool {
    // SAFETY: takes no pointer.
    unsafe { syscall!(SYS_unshare, libc::CLONE_FS) }.is_ok()
}

/// Blocks all signals, so that the host's signal handlers never run on this thread, which lacks the
/// host's capabilities and working directory.
fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initializes the set. The C library leaves out the signals that it needs
    // itself.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// Receives the seccomp listener and the command's root directory from the child. Returns `None` if
/// the launch failed before the child sent them.
fn receive(socket: &UnixStream) -> io::Result<Option<[OwnedFd; 2]>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    let fds = control.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => fds.collect(),
        _ => Vec::new(),
    });
    match Vec::from_iter(fds).try_into() {
        Ok(fds) => Ok(Some(fds)),
        Err(_) if message.bytes == 0 => Ok(None),
        Err(_) => Err(rustix::io::Errno::MFILE.into()),
    }
}
