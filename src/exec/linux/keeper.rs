//! The keeper: the process between the host and a command, which sees to it that the whole tree
//! ends. It is pid 1 in the `namespaces` tier and a subreaper in the `landlock` tier.
//!
//! It shares the host's memory, so starting it costs the same however large the host is, and needs
//! no helper program. The rules of [`raw`] therefore apply to all of this file. It stays outside
//! the command's Landlock domain, which is what keeps the command from that memory.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::RawFd;
use std::time::Duration;

use super::first::First;
use super::leftovers::Leftovers;
use super::midwife::Birth;
use super::mounts::{self, Step};
use super::network::OwnNetwork;
use super::raw::{self, Errno, Fd, Setting, Target};
use super::reopen::{ReadOnly, Reopened};
use super::report::{At, Failure, Report, Stage};
use crate::exec::plan::End;

pub(super) const MAP_IDS: &str = "map the user into a user namespace";
const MAKE_NETWORK: &str = "make a network namespace";

/// All that the keeper does, prepared by the host.
#[derive(Debug)]
pub(super) struct Orders {
    pub(super) namespaces: Option<Namespaces>,
    /// The sandbox's root.
    pub(super) root: Option<RawFd>,
    pub(super) first: First,
    /// By the clock of [`raw::now`].
    pub(super) deadline: Option<Duration>,
    pub(super) leftovers: Leftovers,
}

#[derive(Debug)]
pub(super) struct Namespaces {
    pub(super) user_map: String,
    pub(super) group_map: String,
    pub(super) network: Option<OwnNetwork>,
    pub(super) streams: Vec<ReadOnly>,
    pub(super) steps: Vec<Step>,
}

/// What the host and the keeper both refer to.
#[derive(Debug)]
pub(super) struct Keeper {
    pub(super) orders: Orders,
    /// Carries a byte to the host once the command has started, and signal numbers from it.
    pub(super) control: RawFd,
    /// A pidfd. A fork of the host may hold the control socket open after the host has died.
    pub(super) host: RawFd,
    /// The descriptors to keep until the command has started, and after. Both are sorted.
    pub(super) kept: [Vec<RawFd>; 2],
    /// The top of the first process's stack.
    pub(super) first_stack: usize,
    pub(super) midwife_stack: usize,
    pub(super) report: Report,
}

/// Starts a process that shares this one's memory and runs `main`.
///
/// # Safety
///
/// All signals must be blocked. The stack, and whatever `argument` points to, must stay until that
/// process has ended or called `execve`. `main` must keep to the rules of [`raw`]. With
/// `CLONE_PIDFD` or `CLONE_PARENT_SETTID`, `id` must be writable. The thread whose `errno` this is
/// must be alive.
pub(super) unsafe fn share_memory<T>(
    main: extern "C" fn(*mut c_void) -> c_int,
    argument: *const T,
    stack_top: usize,
    flags: c_int,
    id: *mut c_int,
) -> raw::Result<c_int> {
    let stack = std::ptr::with_exposed_provenance_mut(stack_top);
    // SAFETY: the caller's promises are those that `clone` needs.
    unsafe {
        match libc::clone(main, stack, libc::CLONE_VM | flags, argument.cast_mut().cast(), id) {
            -1 => Err(Errno(*libc::__errno_location())),
            pid => Ok(pid),
        }
    }
}

pub(super) extern "C" fn main(keeper: *mut c_void) -> c_int {
    // SAFETY: the host keeps the `Keeper` until it has reaped this process, or for good if it dies.
    let keeper = unsafe { &*keeper.cast::<Keeper>() };
    match keeper.prepare() {
        Ok(tree) => keeper.keep(&tree),
        Err(failure) => keeper.report.fail(failure),
    }
    // A host that lives tidies up itself.
    if keeper.is_orphaned() {
        keeper.orders.leftovers.remove();
    }
    let _ = keeper.report.finished.set(());
    0
}

extern "C" fn first_main(argument: *mut c_void) -> c_int {
    // SAFETY: it is on the stack of the keeper, which stays in `start` until `execve` or exit.
    let (keeper, keeper_id, starting) = unsafe { *argument.cast::<(&Keeper, c_int, RawFd)>() };
    if let Err(failure) = keeper.orders.first.run(keeper_id, starting) {
        keeper.report.fail(failure);
    }
    0
}

/// The keeper's means of watching its descendants.
struct Tree {
    /// Readable when a child has ended.
    ended: Fd,
    /// The kernel's list of the children. A pid 1 with nothing to tidy up can do without, since
    /// its own exit kills them all.
    children: Option<Fd>,
    /// Held until the tree is gone, and can read no more.
    _streams: [Option<Reopened>; 3],
}

impl Keeper {
    fn prepare(&self) -> Result<Tree, Failure> {
        let [kept, _] = &self.kept;
        // At once, because the copies hold other threads' pipes and files open.
        raw::close_all_but(kept).at("close inherited descriptors")?;
        // So that what is aimed at the host, by process group or by name, misses the keeper.
        raw::new_session().at("start a session")?;
        raw::set_name(c"command-keeper").at("name the keeper")?;
        // A core would be the host's memory, in the sandbox. The command inherits the limit.
        raw::lower_limit(libc::RLIMIT_CORE as _, 0, u64::MAX).at("turn core dumps off")?;
        let network = self.orders.namespaces.as_ref().and_then(|wanted| wanted.network.as_ref());
        // SAFETY: in namespaces the keeper is pid 1, and the first process comes only afterwards.
        let maker = network.map(|network| unsafe { network.begin(self.first_stack) });
        let maker = maker.transpose().at(MAKE_NETWORK)?;
        raw::reset_signals().at("reset the signal handlers")?;
        if let Some(namespaces) = &self.orders.namespaces {
            namespaces.map_ids().at(MAP_IDS)?;
        }
        if let Some(root) = self.orders.root {
            raw::enter_dir(root).at("enter the sandbox's root")?;
        }
        let list = || raw::open(libc::AT_FDCWD, c"/proc/thread-self/children", libc::O_RDONLY, 0);
        let mut streams = [None, None, None];
        let children = match &self.orders.namespaces {
            Some(namespaces) => {
                streams = self.build_root(namespaces)?;
                network
                    .zip(maker)
                    .map(|(own, maker)| own.join(maker))
                    .transpose()
                    .at(MAKE_NETWORK)?;
                self.orders.leftovers.descriptors().next().and_then(|_| list().ok())
            }
            None => {
                raw::turn_on(Setting::Subreaper).at("become a subreaper")?;
                match list() {
                    // The host has seen this too, and `tree-kill` has been waived.
                    Err(Errno(libc::ENOENT | libc::EACCES)) => None,
                    list => Some(list.at("open the list of children")?),
                }
            }
        };
        let ended = raw::watch_signal(libc::SIGCHLD).at("watch for SIGCHLD")?;
        Ok(Tree { ended, children, _streams: streams })
    }

    fn build_root(&self, namespaces: &Namespaces) -> Result<[Option<Reopened>; 3], Failure> {
        mounts::unshare()?;
        let mut reopened = [None, None, None];
        for (slot, stream) in reopened.iter_mut().zip(&namespaces.streams) {
            *slot = Some(stream.reopen().at(Stage::Stream(stream.index))?);
        }
        mounts::enter(&namespaces.steps, &self.orders.first.confinement.ruleset)?;
        Ok(reopened)
    }

    /// Starts the first process, and waits until it has left the host's memory. Gives its id, and
    /// its end if it had to be killed on the way.
    ///
    /// `CLONE_VFORK` would wait with no limit, and a lease on the program or a `SIGSTOP` can hold
    /// `execve` up. So a pipe is watched, which `execve` and exit close after leaving the memory.
    fn start(&self) -> raw::Result<(c_int, Option<End>)> {
        let [started, starting] = raw::pipe()?;
        let argument = (self, raw::own_id(), starting.raw());
        let (main, stack_top) = (first_main, self.first_stack);
        let argument = (&raw const argument).cast();
        let birth = Birth { main, argument, stack_top, outcome: 0.into() };
        // SAFETY: signals have been blocked since before this process began, and the host's thread
        // is waiting to hear of the start. `argument` stays, since nothing below returns early, and
        // `birth` is dropped after the midwife.
        let (first, _midwife) = unsafe {
            if self.orders.first.cgroup.is_some() {
                birth.attend(self.midwife_stack).map(|(first, midwife)| (first, Some(midwife)))?
            } else {
                (
                    share_memory(main, argument, stack_top, libc::SIGCHLD, std::ptr::null_mut())?,
                    None,
                )
            }
        };
        drop(starting);
        let end = loop {
            let left = self.time_left();
            match raw::poll([started.raw(), self.control, self.host], left) {
                Ok([true, ..]) => return Ok((first, None)),
                Ok([_, false, false]) if left == Some(Duration::ZERO) => break End::TimedOut,
                Ok([_, false, false]) => {}
                // The host has no means yet to send an order, so it is gone.
                _ => break End::Signalled(libc::SIGKILL),
            }
        };
        let _ = raw::kill(Target::Process(first), libc::SIGKILL);
        while raw::poll([started.raw()], None) != Ok([true]) {}
        Ok((first, Some(end)))
    }

    /// A clock that cannot be read leaves no time.
    fn time_left(&self) -> Option<Duration> {
        let deadline = self.orders.deadline?;
        Some(raw::now().map_or(Duration::ZERO, |now| deadline.saturating_sub(now)))
    }

    fn keep(&self, tree: &Tree) {
        let (first, cut_short) = match self.start().at("start a process") {
            Ok(started) => started,
            Err(failure) => return self.report.fail(failure),
        };
        if self.report.failure.get().is_none() {
            let [before, after] = &self.kept;
            before.iter().filter(|fd| !after.contains(fd)).for_each(|fd| raw::close(*fd));
            let _ = raw::send(self.control, 0);
            let end = cut_short.map_or_else(|| self.watch(first, tree), Ok);
            let _ = self.report.end.set(end.unwrap_or(End::Signalled(libc::SIGKILL)));
        }
        // Only while it is unreaped is its id sure to be its own.
        if raw::is_child(first) {
            let _ = raw::kill(Target::Process(first), libc::SIGKILL);
            let _ = raw::kill(Target::Group(first), libc::SIGKILL);
            if self.report.failure.get().is_some() {
                let _ = raw::reap(first, 0);
            }
        }
        tree.kill();
    }

    /// Waits until the first process ends, or has to be ended.
    fn watch(&self, first: c_int, tree: &Tree) -> raw::Result<End> {
        let mut doomed = false;
        loop {
            // One child a turn, so that a flood of orphans cannot put the timeout off.
            let reaped = raw::reap(-1, libc::WNOHANG)?;
            match reaped {
                Some((pid, status)) if pid == first && libc::WIFEXITED(status) => {
                    return Ok(End::Exited(libc::WEXITSTATUS(status)));
                }
                Some((pid, status)) if pid == first => {
                    return Ok(End::Signalled(libc::WTERMSIG(status)));
                }
                _ if doomed => return Ok(End::Signalled(libc::SIGKILL)),
                _ => {}
            }
            let left = self.time_left();
            if left == Some(Duration::ZERO) {
                return Ok(End::TimedOut);
            }
            let wait = if reaped.is_some() { Some(Duration::ZERO) } else { left };
            let [ended, ordered, orphaned] =
                raw::poll([tree.ended.raw(), self.control, self.host], wait)?;
            if ended {
                tree.acknowledge();
            }
            doomed = orphaned;
            if ordered {
                match *raw::read(self.control, &mut [0])? {
                    [signal] if c_int::from(signal) != libc::SIGKILL => {
                        let _ = raw::kill(Target::Group(first), signal.into());
                    }
                    _ => doomed = true,
                }
            }
        }
    }

    fn is_orphaned(&self) -> bool {
        // The host never closes its end of the socket while the keeper lives, but `execve` does.
        raw::send(self.control, 0) == Err(Errno(libc::EPIPE))
            || raw::poll([self.host], Some(Duration::ZERO)) == Ok([true])
    }
}

impl Namespaces {
    fn map_ids(&self) -> raw::Result {
        let write = |file: &CStr, text: &str| {
            raw::write(raw::open(libc::AT_FDCWD, file, libc::O_WRONLY, 0)?.raw(), text.as_bytes())
        };
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", &self.user_map)?;
        write(c"/proc/self/gid_map", &self.group_map)
    }
}

impl Tree {
    fn acknowledge(&self) {
        let _ = raw::read(self.ended.raw(), &mut [0; size_of::<libc::signalfd_siginfo>()]);
    }

    /// Kills a generation at a time: the orphans of each become the keeper's own children.
    fn kill(&self) {
        const BATCH: usize = 4096;
        loop {
            for _ in 0..BATCH {
                match raw::reap(-1, libc::WNOHANG) {
                    Ok(Some(_)) => {}
                    Ok(None) => break,
                    Err(_) => return,
                }
            }
            let Some(children) = &self.children else { return };
            kill_listed(children);
            // The list can skip a child while it changes, so it is read again soon in any case.
            let _ = raw::poll([self.ended.raw()], Some(Duration::from_millis(5)));
            self.acknowledge();
        }
    }
}

fn kill_listed(list: &Fd) {
    let (mut buffer, mut pid) = ([0; 2048], 0 as c_int);
    let _ = raw::rewind(list.raw());
    while let Ok(text @ [_, ..]) = raw::read(list.raw(), &mut buffer) {
        for byte in text {
            if byte.is_ascii_digit() {
                pid = pid.wrapping_mul(10).wrapping_add((byte & 0xf).into());
                continue;
            }
            // A `/proc` from another pid namespace would name strangers.
            if raw::is_child(pid) {
                let _ = raw::kill(Target::Process(pid), libc::SIGKILL);
            }
            pid = 0;
        }
    }
}
