//! Handles the Landlock layers that a command adds to itself with `landlock_restrict_self`, as it
//! does if it uses this library to start a sandboxed command of its own.
//!
//! Those layers do not restrict the broker's thread, which could therefore perform calls that the
//! process has given up the right to make. So for each new layer the broker starts a thread that
//! has the same layers as the process, and executes that process's calls on that thread.
//!
//! To track which processes are under which layers, the broker marks a process that adds a layer by
//! lowering an unused resource limit. Children inherit the limit, and the seccomp filter keeps
//! every process from changing it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use rustix::io::Errno;

use crate::exec::linux::child::sys::{self, Setting, syscall};

/// The resource limit whose value, the process's mark, identifies the layers that the process has
/// added. Linux has not enforced `RLIMIT_LOCKS` since version 2.4.
pub(super) const MARKER: c_int = libc::RLIMIT_LOCKS as c_int;

/// The most `Domain` threads for one command. Beyond this, the least recently used thread is
/// dropped, and the brokered calls of the processes that it served fail with `EACCES`.
const MAX_DOMAINS: usize = 64;

type Job = Box<dyn FnOnce() + Send>;

/// A handle to a thread that runs jobs under a set of Landlock layers. The thread ends when the
/// last clone of the handle is dropped.
#[derive(Clone, Debug)]
pub(super) struct Domain(mpsc::Sender<Job>);

/// The Landlock layers that a process has added to itself.
#[derive(Clone, Debug)]
pub(super) enum Layers {
    None,
    /// The process has added layers, and the broker has no thread with the same layers. This
    /// happens only if the sandbox has no rules, so the broker can leave the process's calls to the
    /// kernel.
    InKernel,
    Copied(Domain),
}

#[derive(Debug, Default)]
pub(super) struct Domains(Mutex<DomainTable>);

#[derive(Debug, Default)]
struct DomainTable {
    /// The value of [`MARKER`] in a process with no layer, and the lowest mark assigned so far.
    /// `None` until a process has been marked.
    marks: Option<(u64, u64)>,
    /// Each value of `MARKER`, with the thread that executes the calls of the processes that have
    /// that value. The most recently used entry comes last.
    domains: VecDeque<(u64, Domain)>,
}

/// Returns the current [`MARKER`] limit of `thread`, and sets it to `new` if that is given.
fn prlimit(thread: u32, new: Option<u64>) -> Result<u64, Errno> {
    super::caller::prlimit(thread, MARKER, new).map(|[_, hard]| hard)
}

impl Domains {
    fn state(&self) -> MutexGuard<'_, DomainTable> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the layers that the process of `thread` has added. The broker keeps copies of the
    /// layers only if `has_rules` is true.
    pub(super) fn layers_of(&self, thread: u32, has_rules: bool) -> Result<Layers, Errno> {
        let mut state = self.state();
        let Some((unmarked, _)) = state.marks else { return Ok(Layers::None) };
        let mark = prlimit(thread, None)?;
        if mark == unmarked || !has_rules {
            return Ok(if mark == unmarked { Layers::None } else { Layers::InKernel });
        }
        let index = state.domains.iter().position(|(known, _)| *known == mark);
        let domain = index.and_then(|index| state.domains.remove(index)).ok_or(Errno::ACCESS)?;
        Ok(Layers::Copied(state.domains.push_back_mut(domain).1.clone()))
    }

    /// Marks the thread's process, and its future children, as being in `domain`.
    pub(super) fn enter(&self, thread: u32, domain: Option<Domain>) -> Result<(), Errno> {
        let mut state = self.state();
        let (unmarked, lowest) = match state.marks {
            Some(marks) => marks,
            None => prlimit(thread, None).map(|limit| (limit, limit))?,
        };
        let mark = lowest.checked_sub(1).ok_or(Errno::TOOBIG)?;
        state.marks = Some((unmarked, mark));
        prlimit(thread, Some(mark))?;
        if state.domains.len() == MAX_DOMAINS {
            state.domains.pop_front();
        }
        state.domains.extend(domain.map(|domain| (mark, domain)));
        Ok(())
    }
}

impl Layers {
    /// Runs `work` under these layers.
    pub(super) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let Self::Copied(Domain(jobs)) = self else { return work() };
        let (mut result, (done, wait)) = (None, mpsc::channel::<()>());
        let slot = &mut result;
        let job: Box<dyn FnOnce() + Send + '_> = Box::new(move || {
            *slot = Some(catch_unwind(AssertUnwindSafe(work)));
            drop(done);
        });
        // SAFETY: only the lifetime changes. The job drops `done` after its last use of a borrow,
        // and this function waits for that. A job that cannot be sent is dropped here.
        drop(jobs.send(unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Job>(job) }));
        let _ = wait.recv();
        result
            .unwrap_or_else(|| Err(Box::new("the domain's thread is gone")))
            .unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Starts a thread that is restricted by these layers and by the current contents of `ruleset`.
    pub(super) fn with(&self, ruleset: &OwnedFd) -> io::Result<Domain> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let serve = || queue.into_iter().for_each(|job| job());
        self.run(|| std::thread::Builder::new().name("command-domain".into()).spawn(serve))?;
        let domain = Domain(jobs);
        Self::Copied(domain.clone()).run(|| {
            // Give the thread its own umask, so that setting it for one call does not affect a call
            // on another thread. A failure is harmless: if `unshare` is refused, the broker never
            // sets the umask.
            super::start::unshare_umask();
            sys::prctl(Setting::NoNewPrivileges)?;
            // SAFETY: takes no pointer.
            unsafe { syscall!(SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }
        })?;
        Ok(domain)
    }
}
