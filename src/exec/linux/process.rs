//! The host's side of a keeper.

use std::ffi::c_int;
use std::io::{self, PipeReader};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::event::Timespec;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions};

use super::keeper::{self, Keeper, Orders};
use super::raw::{self, Errno, syscall};
use super::report::{At, Failure, Report, Stage};
use crate::exec::Signal;
use crate::exec::capture::{self, Captured};
use crate::exec::plan::End;

#[derive(Debug)]
pub(in crate::exec) struct Process {
    pidfd: OwnedFd,
    control: Arc<OwnedFd>,
    /// What the keeper runs on. It is freed only after the keeper has been reaped.
    memory: Option<ManuallyDrop<Memory>>,
    end: Option<End>,
    /// A fork of the host has a copy of this value, but the command is not its own.
    owner: Pid,
}

#[derive(Debug)]
struct Memory {
    /// An `Arc` because, unlike a `Box`, it may be moved while another process reads through it.
    keeper: Arc<Keeper>,
    _stacks: Stacks,
}

/// Why a command did not start.
#[derive(Debug)]
pub(super) enum StartError {
    Host(io::Error),
    /// With the path in the new root that the failed step was about.
    Keeper(Failure, Option<PathBuf>),
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::Host(error)
    }
}

impl From<Failure> for StartError {
    fn from(failure: Failure) -> Self {
        Self::Keeper(failure, None)
    }
}

impl Process {
    /// Returns once the program is running, or its time is up. The descriptors in `orders` must be
    /// open until then.
    pub(super) fn start(orders: Orders) -> Result<Self, StartError> {
        let (ours, theirs) = UnixStream::pair()?;
        let owner = rustix::process::getpid();
        let host =
            rustix::process::pidfd_open(owner, PidfdFlags::empty()).map_err(io::Error::from)?;
        let stacks = Stacks::new().map_err(io::Error::from)?;
        let (flags, stage) = match &orders.namespaces {
            None => (0, "start a process"),
            Some(_) => (
                libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWIPC,
                "make user, pid and ipc namespaces",
            ),
        };
        let keeper = Arc::new(Keeper {
            kept: kept(&orders, [theirs.as_raw_fd(), host.as_raw_fd()]),
            orders,
            control: theirs.as_raw_fd(),
            host: host.as_raw_fd(),
            first_stack: stacks.top(0),
            midwife_stack: stacks.top(2),
            report: Report::default(),
        });

        // With no exit signal, the keeper escapes a host that ignores `SIGCHLD` or calls `wait`.
        let (flags, mut pidfd): (_, c_int) = (flags | libc::CLONE_PIDFD, -1);
        let blocked = raw::block_signals(!0).at("block signals")?;
        // SAFETY: signals are blocked, and `Process` frees `keeper` and `stacks` only after the
        // keeper's end. This thread waits below while the keeper might use its `errno`.
        let started = unsafe {
            keeper::share_memory(
                keeper::main,
                Arc::as_ptr(&keeper),
                stacks.top(1),
                flags,
                &mut pidfd,
            )
        };
        let _ = raw::block_signals(blocked);
        started.at(stage)?;
        let mut process = Self {
            // SAFETY: `clone` has just opened it.
            pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) },
            control: Arc::new(ours.into()),
            memory: Some(ManuallyDrop::new(Memory { keeper: keeper.clone(), _stacks: stacks })),
            end: None,
            owner,
        };

        // `theirs` stays open meanwhile, so the socket is readable only if the keeper wrote.
        let [spoke, _] = capture::readable([process.control.as_fd(), process.pidfd.as_fd()], None)?;
        if spoke && keeper.report.failure.get().is_none() {
            return Ok(process);
        }
        let memory = process.memory.take();
        process.reap()?;
        if let (Some(failure), Some(())) =
            (keeper.report.failure.get(), keeper.report.finished.get())
        {
            drop(memory.map(ManuallyDrop::into_inner));
            return Err(StartError::Keeper(*failure, step_path(&keeper.orders, failure)));
        }
        // The first process may yet be running on that memory, so it is never freed.
        keeper.orders.leftovers.remove();
        Err(keeper_killed().into())
    }

    pub(in crate::exec) fn remote(&self) -> Remote {
        Remote(Arc::downgrade(&self.control))
    }

    pub(in crate::exec) fn ended(&self) -> std::os::fd::BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub(in crate::exec) fn has_ended(&self) -> io::Result<bool> {
        Ok(capture::readable([self.pidfd.as_fd()], Some(&Timespec::default()))? == [true])
    }

    pub(in crate::exec) fn capture(
        &self,
        pipes: [Option<PipeReader>; 2],
        limit: usize,
    ) -> io::Result<[Captured; 2]> {
        capture::until(self.pidfd.as_fd(), pipes, limit)
    }

    pub(in crate::exec) fn wait(&mut self) -> io::Result<End> {
        if self.memory.is_some() {
            if self.is_in_a_fork() {
                return Err(io::Error::other("only the process that started a command can wait"));
            }
            self.reap()?;
        }
        if let Some(memory) = self.memory.take().map(ManuallyDrop::into_inner) {
            self.end = memory.keeper.report.end.get().copied();
        }
        self.end.ok_or_else(keeper_killed)
    }

    fn is_in_a_fork(&self) -> bool {
        rustix::process::getpid() != self.owner
    }

    fn reap(&self) -> io::Result<()> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::from_bits_retain(libc::__WALL as u32);
        let wait = || rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options);
        match rustix::io::retry_on_intr(wait) {
            Ok(_) => Ok(()),
            // Other code has reaped it.
            Err(rustix::io::Errno::CHILD) => {
                capture::readable([self.pidfd.as_fd()], None).map(drop)
            }
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.memory.is_some() && !self.is_in_a_fork() {
            self.remote().send(Signal::Kill);
            let _ = self.wait();
        }
    }
}

fn keeper_killed() -> io::Error {
    io::Error::other("the process that supervises the command was killed from outside")
}

fn step_path(orders: &Orders, failure: &Failure) -> Option<PathBuf> {
    let Stage::View(index) = failure.stage else { return None };
    let path = orders.namespaces.as_ref()?.steps.get(index)?.path.to_bytes();
    Some(Path::new("/").join(crate::vfs::path::to_os(path)))
}

/// The descriptors that the keeper needs until the command has started, and after.
fn kept(orders: &Orders, own: [c_int; 2]) -> [Vec<c_int>; 2] {
    let after: Vec<_> = orders.leftovers.descriptors().chain(own).collect();
    let first = &orders.first;
    let passing =
        [orders.root, first.terminal, first.cgroup, Some(first.confinement.ruleset.raw())];
    let before = passing.into_iter().chain(first.streams).flatten().chain(after.clone()).collect();
    [before, after].map(|mut list: Vec<_>| {
        list.sort_unstable();
        list.dedup();
        list
    })
}

#[derive(Clone, Debug)]
pub(in crate::exec) struct Remote(Weak<OwnedFd>);

impl Remote {
    pub(in crate::exec) fn send(&self, signal: Signal) {
        let Some(control) = self.0.upgrade() else { return };
        // An error means that the keeper is gone, or is far behind with its signals.
        let _ = raw::send(control.as_raw_fd(), signal.number() as u8);
        if signal == Signal::Kill {
            // The end of the stream says the same, and gets through even then.
            // SAFETY: takes no pointer.
            let _ = unsafe { syscall!(SYS_shutdown, control.as_raw_fd(), libc::SHUT_WR) };
        }
    }
}

/// The stacks of the first process, the keeper and the midwife, each above a guard.
#[derive(Debug)]
struct Stacks(usize);

impl Stacks {
    /// A multiple of every page size.
    const GUARD: usize = 64 << 10;
    const EACH: usize = 256 << 10;
    const COUNT: usize = 3;
    const ALL: usize = Self::COUNT * Self::EACH;

    fn new() -> Result<Self, Errno> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        // SAFETY: a new mapping, wherever the kernel likes.
        let base =
            unsafe { syscall!(SYS_mmap, 0, Self::ALL, libc::PROT_NONE, flags, -1_isize, 0) }?;
        let stacks = Self(base);
        for index in 0..Self::COUNT {
            let size = Self::EACH - Self::GUARD;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the range is inside that mapping.
            unsafe { syscall!(SYS_mprotect, stacks.top(index) - size, size, access) }?;
        }
        Ok(stacks)
    }

    fn top(&self, index: usize) -> usize {
        self.0 + (index + 1) * Self::EACH
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and `Process` has seen its users end.
        let _ = unsafe { syscall!(SYS_munmap, self.0, Self::ALL) };
    }
}
