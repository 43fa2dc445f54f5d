//! The keeper's child: it confines itself, and becomes the command by `execve`.

use core::convert::Infallible;
use core::ffi::{CStr, c_int};
use core::mem::ManuallyDrop;

use super::broker::BrokerLink;
use super::confine::Confinement;
use super::report::{AtStage, SetupFailure, Stage};
use super::sys::{self, CStringArray, RawErrno, RawFd, Setting};
use super::tracer::{Attachment, tracee};
use crate::exec::linux::HostBox;

/// Everything that the child needs to start the command. The host prepares it.
#[derive(Debug)]
pub(crate) struct ExecConfig {
    pub(crate) confinement: Confinement,
    pub(crate) broker: Option<BrokerLink>,
    /// Standard input, output and error. `None` selects `/dev/null` in the new root. The host's
    /// `/dev/null` is not used, because it is on a writable mount, where a command that runs as
    /// root could change the device's mode with `fchmod`.
    pub(crate) streams: [Option<RawFd>; 3],
    pub(crate) terminal: Option<RawFd>,
    /// The open `cgroup.procs` file of the cgroup to join.
    pub(crate) cgroup: Option<RawFd>,
    /// The user and group to change to.
    pub(crate) user: Option<(u32, u32)>,
    /// Each entry holds an `RLIMIT_*` resource, its soft limit and its hard limit.
    pub(crate) limits: HostBox<[(u32, u64, u64)]>,
    /// The command's working directory, relative to the keeper's working directory.
    pub(crate) start: HostBox<CStr>,
    /// The program to execute, or `None` in a dry run, which only tests the set-up.
    pub(crate) program: Option<Program>,
}

#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) candidates: HostBox<[HostBox<CStr>]>,
    pub(crate) arguments: CStringArray,
    pub(crate) environment: CStringArray,
}

impl ExecConfig {
    /// Confines the calling process and executes the program. Returns only on failure, or at the
    /// end of a dry run.
    ///
    /// On the socket `sync`, the keeper sends an [`Attachment`] if there is a broker, and then a
    /// byte when the program may start. `sync` must stay open until `execve` or exit closes it,
    /// because the keeper takes end-of-file to mean that this process has stopped using the host's
    /// memory.
    pub(crate) fn run(&self, keeper: c_int, sync: RawFd) -> Result<(), SetupFailure> {
        die_with(keeper)?;
        let sync = ManuallyDrop::new(sys::dup_cloexec(sync).at("keep a descriptor")?);
        if let Some(members) = self.cgroup {
            sys::write(members, b"0").at("join the cgroup")?;
        }
        sys::setsid().at("start a session")?;
        if let Some(terminal) = self.terminal {
            sys::set_controlling_terminal(terminal).at("take the terminal")?;
        }
        // Wait for the keeper to attach before changing the user, because that change would make
        // `PTRACE_SEIZE` fail.
        if self.broker.is_some() && wait_for_keeper(sync.raw())? == Attachment::AfterExec as u8 {
            tracee::trace_me().at(Stage::Tracer)?;
        }
        if let Some((uid, gid)) = self.user {
            sys::set_groups(gid).and_then(|()| sys::setresuid(uid, uid)).at("change the user")?;
            // Changing the user has cleared `PR_SET_PDEATHSIG`, so set it again.
            die_with(keeper)?;
        }
        self.confinement.filter.set_keeper(keeper);
        self.confinement.apply()?;
        self.connect_streams().at("connect the standard streams")?;
        // Close the inherited descriptors before resolving any path in the sandbox. A symlink into
        // `/proc/self/fd` would otherwise lead to the host's mounts, where nothing is masked or
        // read-only.
        let link = self.broker.as_ref().map_or(sync.raw(), |link| link.socket);
        sys::close_all_but(&[0, 1, 2, link.min(sync.raw()), link.max(sync.raw())])
            .at("close inherited descriptors")?;
        sys::chdir(&self.start).at(Stage::WorkingDirectory)?;
        self.broker.iter().try_for_each(BrokerLink::connect)?;
        for &(resource, soft, hard) in self.limits.iter() {
            sys::lower_limit(resource, soft, hard).at("set a resource limit")?;
        }
        wait_for_keeper(sync.raw())?;
        let Some(program) = &self.program else { return Ok(()) };
        sys::sigprocmask(0).at("unblock signals")?;
        match program.execute().at(Stage::Execute)? {}
    }

    fn connect_streams(&self) -> sys::Result {
        // Occupy descriptors 0, 1 and 2 first, so that opening `/dev/null` below cannot return one
        // of those numbers.
        let placeholder = self.confinement.ruleset.raw();
        for (number, stream) in [0, 1, 2].into_iter().zip(self.streams) {
            if stream.is_some() || placeholder != number {
                sys::dup3(stream.unwrap_or(placeholder), number)?;
            }
        }
        for (number, _) in
            [0, 1, 2].into_iter().zip(self.streams).filter(|(_, stream)| stream.is_none())
        {
            let null = sys::openat(libc::AT_FDCWD, c"/dev/null", libc::O_RDWR, 0)?;
            sys::dup3(null.raw(), number)?;
        }
        Ok(())
    }
}

/// Returns the next byte that the keeper sends on `sync`.
fn wait_for_keeper(sync: RawFd) -> Result<u8, SetupFailure> {
    let mut buffer = [0];
    let received = sys::read(sync, &mut buffer).at("wait for the keeper")?;
    received.first().copied().ok_or(RawErrno(libc::ESRCH)).at("find the keeper")
}

fn die_with(keeper: c_int) -> Result<(), SetupFailure> {
    sys::prctl(Setting::DieWithParent).at("ask to die with the keeper")?;
    // The kernel sends no signal if the parent died before the `prctl`, so check the parent's id.
    if sys::getppid() == keeper { Ok(()) } else { Err(RawErrno(libc::ESRCH)).at("find the keeper") }
}

impl Program {
    fn execute(&self) -> sys::Result<Infallible> {
        let mut error = RawErrno(libc::ENOENT);
        for candidate in self.candidates.iter() {
            match sys::execve(candidate, &self.arguments, &self.environment) {
                RawErrno(libc::ENOENT | libc::ENOTDIR) => {}
                RawErrno(libc::EACCES) => error = RawErrno(libc::EACCES),
                other => return Err(other),
            }
        }
        Err(error)
    }
}
