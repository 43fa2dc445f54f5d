//! The keeper: the supervisor between the host and a command, which kills the whole process tree
//! and cleans up. It is pid 1 if the command has its own pid namespace, and otherwise a subreaper.
//!
//! The keeper shares the host's memory, so starting it costs the same however large the host is,
//! and needs no helper program. The keeper stays outside the command's Landlock domain, so Landlock
//! denies the command access to that memory.

use core::ffi::{CStr, c_int, c_void};
use core::time::Duration;

use super::cleanup::{DirKind, TempDir};
use super::confine::{self, DROP_CAPABILITIES, Ruleset};
use super::exec::ExecConfig;
use super::filter::Filter;
use super::ids::IdMaps;
use super::mounts::{self, IfExists, MountStep};
use super::network::{GatewayLink, NetworkNamespace};
use super::reopen::{ReadOnlyStream, Reopened};
use super::report::{AtStage, Exit, KeeperReport, SetupFailure, Stage};
use super::sys::{self, KillTarget, RawErrno, RawFd, Setting};
use super::tracer::{Attachment, Tracer};
use super::tree::ProcessTree;
use super::vfork::VforkRequest;
use crate::exec::linux::HostBox;

pub(super) const MAKE_NETWORK: &str = "make a network namespace";
const START_PROCESS: &str = "start a process";

/// Everything that the keeper needs to run one command. The host prepares it.
#[derive(Debug)]
pub(crate) struct KeeperConfig {
    pub(crate) namespaces: Option<Namespaces>,
    /// The restrictions that a keeper without namespaces puts on itself. Without them, such a
    /// keeper would have all of the host's privileges.
    pub(crate) confinement: Option<KeeperConfinement>,
    /// The sandbox's root.
    pub(crate) root: Option<RawFd>,
    /// The host path of `root`, if the keeper starts in a mount namespace other than the host's.
    /// The keeper then opens the directory by this path, because the descriptor `root` may refer to
    /// a mount that is not in the keeper's namespace.
    pub(crate) root_path: Option<HostBox<CStr>>,
    /// In a session, a socket that becomes readable when the session ends. Until then, the keeper
    /// does not kill the processes that outlive the command's main process.
    pub(crate) session: Option<RawFd>,
    /// The connection on which the host asks the keeper to create sockets in the command's network
    /// namespace. Present only if the command has its own network namespace.
    pub(crate) gateway: Option<GatewayLink>,
    pub(crate) child: ExecConfig,
    /// When the command times out, in the nanoseconds of [`sys::clock_monotonic`].
    pub(crate) deadline: Option<u64>,
    pub(crate) temp_dirs: HostBox<[TempDir]>,
}

#[derive(Debug)]
pub(crate) struct Namespaces {
    pub(crate) ids: IdMaps,
    /// The `CLONE_NEW*` flags of the namespaces that the keeper is created in.
    pub(crate) new: c_int,
    pub(crate) network: Option<NetworkNamespace>,
    pub(crate) streams: HostBox<[ReadOnlyStream]>,
    pub(crate) steps: HostBox<[MountStep]>,
}

/// Limits the keeper to waiting, killing and cleaning up.
#[derive(Debug)]
pub(crate) struct KeeperConfinement {
    pub(crate) ruleset: Option<Ruleset>,
    pub(crate) filter: Filter,
}

/// The state that the host and the keeper share.
#[derive(Debug)]
pub(crate) struct Keeper {
    pub(crate) config: KeeperConfig,
    /// A socket connected to the host. The keeper sends a byte once the command has started, and
    /// the host sends the numbers of signals to forward.
    pub(crate) control: RawFd,
    /// A pidfd of the host, to detect its death. The control socket is not enough, because a fork
    /// of the host may hold it open after the host has died.
    pub(crate) host: RawFd,
    /// Two sorted lists: the descriptors to keep open until the command has started, and those to
    /// keep open afterwards.
    pub(crate) kept: [HostBox<[RawFd]>; 2],
    /// The tops of the stacks of the child and of the `vfork` helper.
    pub(crate) child_stack: usize,
    pub(crate) helper_stack: usize,
    pub(crate) report: KeeperReport,
}

pub(crate) extern "C" fn main(keeper: *mut c_void) -> c_int {
    // SAFETY: the host frees the `Keeper` only after it has reaped this process. If the host dies
    // first, the shared memory stays mapped and is never freed.
    let keeper = unsafe { &*keeper.cast::<Keeper>() };
    if let Err(failure) = keeper.prepare().and_then(|tree| keeper.supervise(&tree)) {
        keeper.report.failure.set(failure);
    }
    keeper.clean_up();
    keeper.report.finished.set(());
    0
}

extern "C" fn child_main(argument: *mut c_void) -> c_int {
    // SAFETY: the tuple is on the stack of the keeper, which stays in `spawn` until this process
    // calls `execve` or exits.
    let (keeper, keeper_id, sync) = unsafe { *argument.cast::<(&Keeper, c_int, RawFd)>() };
    if let Err(failure) = keeper.config.child.run(keeper_id, sync) {
        keeper.report.failure.set(failure);
    }
    0
}

/// Closes every descriptor but `kept`, calls `setsid`, sets the process name to `name`, and turns
/// core dumps off.
pub(super) fn detach_from_host(kept: &[RawFd], name: &CStr) -> Result<(), SetupFailure> {
    // Close the inherited descriptors first, because they hold open the pipes and files of the
    // host's other threads.
    sys::close_all_but(kept).at("close inherited descriptors")?;
    // After `setsid` and the change of name, a signal that is sent to the host by process group or
    // by name, as with `pkill`, does not reach this process.
    sys::setsid().at("start a session")?;
    sys::set_name(name).at("name the keeper")?;
    // A core dump would write the host's memory into the sandbox. The command inherits the limit.
    sys::lower_limit(libc::RLIMIT_CORE as _, 0, u64::MAX).at("turn core dumps off")
}

impl Keeper {
    fn prepare(&self) -> Result<ProcessTree, SetupFailure> {
        let [kept, _] = &self.kept;
        detach_from_host(kept, c"command-keeper")?;
        let network = self.config.namespaces.as_ref().and_then(|wanted| wanted.network.as_ref());
        // SAFETY: a keeper that creates a network namespace is pid 1, as `begin` requires. The
        // helper can borrow `child_stack`, because the keeper's child starts only after `join` has
        // returned.
        let helper = network.map(|network| unsafe { network.begin(self.child_stack) });
        let helper = helper.transpose().at(MAKE_NETWORK)?;
        sys::reset_signals().at("reset the signal handlers")?;
        let namespaces = self.config.namespaces.as_ref();
        namespaces.iter().try_for_each(|own| own.ids.establish(self.control, self.host))?;
        self.enter_root().at("enter the sandbox's root")?;
        let mut streams = [None, None, None];
        if let Some(namespaces) = namespaces {
            streams = self.build_root(namespaces)?;
            network
                .zip(helper)
                .map(|(own, helper)| own.join(helper))
                .transpose()
                .at(MAKE_NETWORK)?;
            self.config
                .gateway
                .iter()
                .try_for_each(GatewayLink::send_listener)
                .at("start the proxy")?;
        }
        let list = || sys::openat(libc::AT_FDCWD, c"/proc/thread-self/children", libc::O_RDONLY, 0);
        let children = if namespaces.is_some_and(|own| own.new & libc::CLONE_NEWPID != 0) {
            self.config.temp_dirs.first().and_then(|_| list().ok())
        } else {
            sys::prctl(Setting::Subreaper).at("become a subreaper")?;
            match list() {
                // Go on without the list of children. The host has also found
                // `/proc/thread-self/children` unavailable, and has checked that the `tree-kill`
                // guarantee is not required.
                Err(RawErrno(libc::ENOENT | libc::EACCES)) if namespaces.is_none() => None,
                list => Some(list.at("open the list of children")?),
            }
        };
        let sigchld = sys::signalfd(libc::SIGCHLD).at("watch for SIGCHLD")?;
        Ok(ProcessTree { sigchld, children, _streams: streams })
    }

    fn enter_root(&self) -> sys::Result {
        let Some(root) = self.config.root else { return Ok(()) };
        let Some(path) = &self.config.root_path else { return sys::fchdir(root) };
        let found = sys::openat(libc::AT_FDCWD, path, libc::O_PATH | libc::O_DIRECTORY, 0)?;
        let identity = |fd| sys::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        match identity(found.raw())? == identity(root)? {
            true => sys::fchdir(found.raw()),
            false => Err(RawErrno(libc::ESTALE)),
        }
    }

    fn build_root(&self, namespaces: &Namespaces) -> Result<[Option<Reopened>; 3], SetupFailure> {
        mounts::unshare()?;
        let mut reopened = [None, None, None];
        for (slot, stream) in reopened.iter_mut().zip(namespaces.streams.iter()) {
            *slot = Some(stream.reopen().at(Stage::Stream(stream.index))?);
        }
        let ruleset = &self.config.child.confinement.ruleset;
        let existing =
            if self.config.session.is_some() { IfExists::Kept } else { IfExists::Refused };
        mounts::build_and_pivot(&namespaces.steps, ruleset, existing)?;
        Ok(reopened)
    }

    /// Starts the child, and waits until it has called `execve` or exited, and so no longer shares
    /// the host's memory. Returns the child's id, and the reason if the child had to be killed
    /// before then.
    ///
    /// `CLONE_VFORK` would wait with no timeout, and a file lease on the program or a `SIGSTOP` can
    /// delay `execve`. So the keeper polls a socket instead. Both `execve` and exit close the
    /// child's end after they have released the shared memory.
    fn spawn(
        &self,
        tree: &ProcessTree,
        mut tracer: Option<&mut Tracer<'_>>,
    ) -> Result<(c_int, Option<Exit>), SetupFailure> {
        let [sync, childs_end] = sys::socketpair().at(START_PROCESS)?;
        let argument = (self, sys::getpid(), childs_end.raw());
        let (main, stack_top) = (child_main, self.child_stack);
        let argument = (&raw const argument).cast();
        let request = VforkRequest { main, argument, stack_top, result: 0.into() };
        // SAFETY: this process has had all signals blocked since its `clone`, and the host thread
        // that launched it is still waiting for the command to start. `argument` stays valid,
        // because this function does not return while the child uses it. `request` is dropped after
        // `_helper`.
        let (child, _helper) = unsafe {
            if self.config.child.cgroup.is_some() {
                request.spawn(self.helper_stack).map(|(child, helper)| (child, Some(helper)))
            } else {
                sys::clone_vm(main, argument, stack_top, libc::SIGCHLD, core::ptr::null_mut())
                    .map(|child| (child, None))
            }
        }
        .at(START_PROCESS)?;
        drop(childs_end);

        let attachment = tracer.as_ref().map(|tracer| tracer.attach(child));
        attachment.iter().for_each(|how| _ = sys::send_byte(sync.raw(), *how as u8));
        // The keeper confines itself after `clone`, so that the child does not inherit the
        // restrictions, and after attaching with ptrace, which Landlock would forbid. The command's
        // program never runs before the keeper is confined.
        let confinement = self.config.confinement.as_ref();
        let confine = || confinement.map_or(Ok(()), |own| own.apply(&self.config.temp_dirs));
        let seizes_later = attachment == Some(Attachment::AfterExec);
        let mut started = if seizes_later { Ok(()) } else { confine() };
        let exit = match started {
            Ok(()) => self.wait_for_exec(child, sync.raw(), tree, tracer.as_deref_mut()),
            Err(_) => Some(Exit::Killed),
        };
        let has_program =
            self.config.child.program.is_some() && self.report.failure.get().is_none();
        if let Some(tracer) = tracer.filter(|_| seizes_later && has_program && exit.is_none()) {
            started = tracer.seize_after_exec(child).at(Stage::Tracer).and_then(|()| confine());
            started.iter().for_each(|()| tracer.start_program(child));
        }
        if exit.is_some() || started.is_err() {
            let _ = sys::kill(KillTarget::Process(child), libc::SIGKILL);
            while sys::ppoll([sync.raw()], None) != Ok([true]) {}
        }
        if started.is_err() {
            let _ = sys::wait4(child, 0);
        }
        started.map(|()| (child, exit))
    }

    /// Lets the child call `execve`, and waits. Returns `None` once the child has called `execve`
    /// or exited, or else the reason why the caller must kill the child.
    fn wait_for_exec(
        &self,
        child: c_int,
        sync: RawFd,
        tree: &ProcessTree,
        mut tracer: Option<&mut Tracer<'_>>,
    ) -> Option<Exit> {
        // `EPIPE` means that the child has already exited. The loop below then sees end-of-file on
        // `sync`.
        if !matches!(sys::send_byte(sync, 0), Ok(()) | Err(RawErrno(libc::EPIPE))) {
            return Some(Exit::Killed);
        }
        loop {
            let left = self.time_left();
            match sys::ppoll([sync, self.control, self.host, tree.sigchld.raw()], left) {
                Ok([true, ..]) => return None,
                Ok([_, false, false, _]) if left == Some(Duration::ZERO) => {
                    return Some(Exit::TimedOut);
                }
                Ok([_, false, false, _]) => tree.drain_sigchld(),
                // The host cannot send signals until the command has started, so activity on
                // `control` or `host` means that the host has died.
                _ => return Some(Exit::Killed),
            }
            // If a signal has stopped the traced child before `execve`, handle that stop. A stop
            // after `execve` is left for the caller.
            if let Some(tracer) = &mut tracer
                && sys::waitid(child, libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT)
                    .is_ok_and(|info| info.si_signo != 0)
                && sys::ppoll([sync], Some(Duration::ZERO)) == Ok([false])
                && let Some(status) = sys::take_stop(child)
            {
                tracer.on_status(child, status);
            }
        }
    }

    /// Returns the time until the deadline, if there is one. Returns zero if the clock cannot be
    /// read.
    fn time_left(&self) -> Option<Duration> {
        let deadline = self.config.deadline?;
        let left = sys::clock_monotonic().map_or(0, |now| deadline.saturating_sub(now));
        Some(Duration::from_nanos(left))
    }

    /// Runs the command, and returns when all of its processes have ended.
    fn supervise(&self, tree: &ProcessTree) -> Result<(), SetupFailure> {
        let link = self.config.child.broker.as_ref();
        let mut tracer = link.map(|link| Tracer::new(&link.tracer, &link.filter));
        let (child, early_exit) = self.spawn(tree, tracer.as_mut())?;
        if self.report.failure.get().is_none() {
            let [before, after] = &self.kept;
            before.iter().filter(|fd| !after.contains(fd)).for_each(|fd| sys::close(*fd));
            let _ = sys::send_byte(self.control, 0);
            let exit =
                early_exit.map_or_else(|| self.watch(Some(child), tree, tracer.as_mut()), Ok);
            self.report.exit.set(exit.unwrap_or(Exit::Killed));
            if self.config.session.is_some() && matches!(exit, Ok(Exit::Status(_))) {
                if sys::has_children() {
                    self.report.lingers.set(());
                    let _ = sys::send_byte(self.control, 0);
                    let _ = self.watch(None, tree, tracer.as_mut());
                }
                tree.kill();
                return Ok(());
            }
        }
        // Signal the child only if it has not been reaped, because its id may be reused after that.
        if sys::is_child(child) {
            let _ = sys::kill(KillTarget::Process(child), libc::SIGKILL);
            let _ = sys::kill(KillTarget::Group(child), libc::SIGKILL);
            if self.report.failure.get().is_some() {
                let _ = sys::wait4(child, 0);
            }
        }
        tree.kill();
        Ok(())
    }

    /// Waits until `child` ends or has to be killed, and forwards the host's signals to it.
    ///
    /// If `child` is `None`, supervises the processes that have outlived the main process. That
    /// lasts until the session ends, or until `wait4` fails with `ECHILD` because no process is
    /// left. The timeout and the host's signals no longer apply.
    fn watch(
        &self,
        child: Option<c_int>,
        tree: &ProcessTree,
        mut tracer: Option<&mut Tracer<'_>>,
    ) -> sys::Result<Exit> {
        // Limit the `wait4` calls between polls, so that a flood of orphans or signals cannot delay
        // the timeout.
        const REPORTS_PER_POLL: usize = 32;
        let (mut must_kill, mut gateway) = (false, self.config.gateway.as_ref());
        loop {
            let mut has_more = true;
            for _ in 0..REPORTS_PER_POLL {
                match (sys::wait4(-1, libc::WNOHANG)?, &mut tracer) {
                    (Some((pid, status)), _) if Some(pid) == child && !libc::WIFSTOPPED(status) => {
                        return Ok(Exit::Status(status));
                    }
                    (Some((thread, status)), Some(tracer)) => tracer.on_status(thread, status),
                    (Some(_), None) => {}
                    (None, _) => {
                        has_more = false;
                        break;
                    }
                }
            }
            if must_kill {
                return Ok(Exit::Killed);
            }
            let left = child.and_then(|_| self.time_left());
            if left == Some(Duration::ZERO) {
                return Ok(Exit::TimedOut);
            }
            let wait = if has_more { Some(Duration::ZERO) } else { left };
            let requests = gateway.map_or(-1, |link| link.socket);
            let broker = tracer.as_ref().map_or(-1, |tracer| tracer.requests);
            let (control, session) =
                (child.map_or(-1, |_| self.control), self.config.session.unwrap_or(-1));
            let [got_sigchld, got_message, host_died, session_ended, got_request, broker_asks] =
                sys::ppoll(
                    [tree.sigchld.raw(), control, self.host, session, requests, broker],
                    wait,
                )?;
            tracer.iter_mut().filter(|_| broker_asks).for_each(|tracer| tracer.serve_request());
            gateway.take_if(|link| got_request && link.answer().is_err());
            if got_sigchld {
                tree.drain_sigchld();
            }
            must_kill = host_died || session_ended;
            if let Some(child) = child.filter(|_| got_message) {
                match *sys::read(self.control, &mut [0])? {
                    [signal] if c_int::from(signal) != libc::SIGKILL => {
                        let _ = sys::kill(KillTarget::Group(child), signal.into());
                    }
                    _ => must_kill = true,
                }
            }
        }
    }

    /// Removes the command's temporary directories and cgroup. The keeper does this rather than the
    /// host, because removal can be slow, and the host may be dead or in `try_wait`, which must not
    /// block.
    fn clean_up(&self) {
        let dirs = |mount_points| {
            let all = self.config.temp_dirs.iter();
            all.filter(move |dir| (dir.kind == DirKind::MountPoint) == mount_points)
        };
        if dirs(false).fold(true, |all_gone, dir| dir.remove() & all_gone) {
            self.report.cleaned_up.set(());
        }
        // If the host is alive, it removes the mount points once this mount namespace is gone.
        // Otherwise the keeper has to remove them.
        if let Some(namespaces) = &self.config.namespaces
            && self.host_is_gone()
        {
            mounts::unmount_all(&namespaces.steps);
            dirs(true).for_each(|dir| _ = dir.remove());
        }
    }

    fn host_is_gone(&self) -> bool {
        // While the keeper runs, the host's end of `control` closes only if the host exits or calls
        // `execve`. Check both `control` and the pidfd, because the pidfd does not report an
        // `execve`.
        sys::send_byte(self.control, 0) == Err(RawErrno(libc::EPIPE))
            || sys::ppoll([self.host], Some(Duration::ZERO)) == Ok([true])
    }
}

impl KeeperConfinement {
    /// Confines the keeper, leaving it only the capabilities that it needs. If the command has the
    /// keeper's user ids, killing the command needs no capability, and removing `temp_dirs` needs
    /// `CAP_DAC_OVERRIDE` only if the host needed that capability to create them.
    pub(crate) fn apply(&self, temp_dirs: &[TempDir]) -> Result<(), SetupFailure> {
        const CAP_DAC_OVERRIDE: u32 = 1 << 1;
        const CAP_FOWNER: u32 = 1 << 3;
        const CAP_KILL: u32 = 1 << 5;
        if temp_dirs.iter().any(|dir| dir.kind == DirKind::OthersTemp) {
            // If the host lacks one of these capabilities, fail instead of starting a process tree
            // that cannot be killed.
            let needed = CAP_DAC_OVERRIDE | CAP_FOWNER | CAP_KILL;
            return confine::restrict_self(needed, self.ruleset.as_ref(), &self.filter);
        }
        let held = sys::capget().at(DROP_CAPABILITIES)? & CAP_DAC_OVERRIDE;
        sys::capset(0, held).at(DROP_CAPABILITIES)?;
        let can_remove =
            |dir: &TempDir| sys::faccessat(dir.parent.raw(), c".", libc::W_OK | libc::X_OK).is_ok();
        let kept = if held == 0 || temp_dirs.iter().all(can_remove) { 0 } else { held };
        confine::restrict_self(kept, self.ruleset.as_ref(), &self.filter)
    }
}
