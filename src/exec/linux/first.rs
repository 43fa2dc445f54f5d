//! The command's first process, from its birth to `execve`. The rules of [`raw`] apply.

use std::convert::Infallible;
use std::ffi::{CString, c_int};
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;

use super::bpf::Filter;
use super::landlock::Ruleset;
use super::raw::{self, Errno, Setting, Strings};
use super::report::{At, Failure, Stage};

/// What takes a process's authority away for good.
#[derive(Debug)]
pub(super) struct Confinement {
    pub(super) ruleset: Ruleset,
    pub(super) filter: Filter,
}

impl Confinement {
    pub(super) fn apply(&self) -> Result<(), Failure> {
        // This also keeps `execve` from giving root its capabilities back.
        raw::turn_on(Setting::NoNewPrivileges).at("set no_new_privs")?;
        raw::drop_capabilities().at("drop capabilities")?;
        self.ruleset.enforce().at("enforce the Landlock rules")?;
        self.filter.enforce().at("install the seccomp filter")
    }
}

#[derive(Debug)]
pub(super) struct First {
    pub(super) confinement: Confinement,
    /// `None` is the new root's null device. The host's lies on a writable mount, through which a
    /// command that runs as root could change its mode.
    pub(super) streams: [Option<RawFd>; 3],
    pub(super) terminal: Option<RawFd>,
    /// The `cgroup.procs` to join.
    pub(super) cgroup: Option<RawFd>,
    /// Resource, soft limit and hard limit.
    pub(super) limits: Vec<(u32, u64, u64)>,
    /// Relative to the keeper's working directory.
    pub(super) start: CString,
    /// A trial has none.
    pub(super) program: Option<Program>,
}

#[derive(Debug)]
pub(super) struct Program {
    pub(super) candidates: Vec<CString>,
    pub(super) arguments: Strings,
    pub(super) environment: Strings,
}

impl First {
    /// Returns only if it fails, or at the end of a trial.
    ///
    /// `starting` is held open for as long as this process runs on the host's memory.
    pub(super) fn run(&self, keeper: c_int, starting: RawFd) -> Result<(), Failure> {
        raw::turn_on(Setting::DieWithParent).at("ask to die with the keeper")?;
        // The kernel sends nothing for a parent that had died already.
        if raw::parent_id() != keeper {
            return Err(Errno(libc::ESRCH)).at("find the keeper");
        }
        let starting = ManuallyDrop::new(raw::set_aside(starting).at("keep a descriptor")?);
        if let Some(members) = self.cgroup {
            raw::write(members, b"0").at("join the cgroup")?;
        }
        raw::new_session().at("start a session")?;
        if let Some(terminal) = self.terminal {
            raw::take_terminal(terminal).at("take the terminal")?;
        }
        self.confinement.filter.set_keeper(keeper);
        self.confinement.apply()?;
        self.connect_streams().at("connect the standard streams")?;
        // Before any path of the sandbox is followed: a link to `/proc/self/fd` would otherwise
        // lead onto the host's mounts, where nothing is covered or read-only.
        raw::close_all_but(&[0, 1, 2, starting.raw()]).at("close inherited descriptors")?;
        raw::enter_path(&self.start).at(Stage::WorkingDirectory)?;
        for &(resource, soft, hard) in &self.limits {
            raw::lower_limit(resource, soft, hard).at("set a resource limit")?;
        }
        let Some(program) = &self.program else { return Ok(()) };
        raw::block_signals(0).at("unblock signals")?;
        match program.execute().at(Stage::Execute)? {}
    }

    fn connect_streams(&self) -> raw::Result {
        // With all three in place first, a newly opened descriptor cannot be one of them.
        let filler = self.confinement.ruleset.raw();
        for (number, stream) in (0..).zip(self.streams) {
            if stream.is_some() || filler != number {
                raw::duplicate(stream.unwrap_or(filler), number)?;
            }
        }
        for (number, _) in (0..).zip(self.streams).filter(|(_, stream)| stream.is_none()) {
            let null = raw::open(libc::AT_FDCWD, c"/dev/null", libc::O_RDWR, 0)?;
            raw::duplicate(null.raw(), number)?;
        }
        Ok(())
    }
}

impl Program {
    fn execute(&self) -> raw::Result<Infallible> {
        let mut error = Errno(libc::ENOENT);
        for candidate in &self.candidates {
            match raw::execute(candidate, &self.arguments, &self.environment) {
                Errno(libc::ENOENT | libc::ENOTDIR) => {}
                Errno(libc::EACCES) => error = Errno(libc::EACCES),
                other => return Err(other),
            }
        }
        Err(error)
    }
}
