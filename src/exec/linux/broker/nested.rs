//! Landlock layers that a command puts on itself, as `beneath` does inside `beneath`.
//!
//! The broker's thread is not under them, so it would do for a process what that has given up. Instead
//! it keeps a copy of each ruleset, and makes such a process's calls on a thread that enforces them.
//!
//! To know which processes are under which layers, it marks the one that adds a layer by lowering an
//! unused resource limit. Children inherit that, and the filter lets no process change it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;

use crate::exec::linux::child::sys::{self, Setting, syscall};

/// The kernel has not used it since 2.4.
pub(super) const MARKER: c_int = libc::RLIMIT_LOCKS as c_int;

/// Each may hold a descriptor. The processes of the one that has been idle for longest then get `EACCES`.
const MAX_DOMAINS: usize = 256;

/// As in the kernel.
const MAX_LAYERS: usize = 16;

type Layers = Vec<Arc<OwnedFd>>;

#[derive(Debug, Default)]
pub(super) struct Domains(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The limit of a process with no layer, and the lowest mark so far. `None` until there is a mark.
    marks: Option<(u64, u64)>,
    /// The most recently used comes last.
    domains: VecDeque<(u64, Layers)>,
}

/// Gives the hard limit, and sets both limits if there is a new one.
fn prlimit(thread: u32, new: Option<u64>) -> Result<u64, Errno> {
    let (new, mut old) = (new.map(|limit| [limit; 2]), [0_u64; 2]);
    let new = new.as_ref().map_or(std::ptr::null(), |new| new.as_ptr());
    // SAFETY: both are null or laid out as `struct rlimit64`.
    let result = unsafe { syscall!(SYS_prlimit64, thread, MARKER, new, old.as_mut_ptr()) };
    result.map(|_| old[1]).map_err(|errno| Errno::from_raw_os_error(errno.0))
}

impl Domains {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if the thread's process has added no layer.
    pub(super) fn layers_of(&self, thread: u32) -> Result<Option<Layers>, Errno> {
        let mut state = self.state();
        let Some((unmarked, _)) = state.marks else { return Ok(None) };
        let mark = prlimit(thread, None)?;
        if mark == unmarked {
            return Ok(None);
        }
        let index = state.domains.iter().position(|(known, _)| *known == mark);
        let domain = index.and_then(|index| state.domains.remove(index)).ok_or(Errno::ACCESS)?;
        Ok(Some(state.domains.push_back_mut(domain).1.clone()))
    }

    /// Puts the thread's process, and its future children, under `layers`.
    pub(super) fn enter(&self, thread: u32, layers: Layers) -> Result<(), Errno> {
        if layers.len() > MAX_LAYERS {
            return Err(Errno::TOOBIG);
        }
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
        state.domains.push_back((mark, layers));
        Ok(())
    }
}

/// Runs `work` on a new thread that is under `layers`.
pub(super) fn within<T: Send>(
    layers: &[Arc<OwnedFd>],
    work: impl FnOnce() -> T + Send,
) -> io::Result<T> {
    let restricted = || {
        sys::prctl(Setting::NoNewPrivileges)?;
        for ruleset in layers {
            // SAFETY: takes no pointer.
            unsafe { syscall!(SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }?;
        }
        Ok(work())
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, restricted)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
