//! What the keeper and its child tell the host, through the memory that they share.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sys::{self, RawErrno};

#[derive(Debug, Default)]
pub(crate) struct KeeperReport {
    pub(crate) failure: SetOnce<SetupFailure>,
    pub(crate) exit: SetOnce<Exit>,
    /// Set when a session's command has exited but left background processes, which the keeper goes
    /// on supervising.
    pub(crate) lingers: SetOnce<()>,
    /// Set once the keeper has removed the temporary directory and the cgroup. The host can then
    /// release the command without blocking on that removal.
    pub(crate) cleaned_up: SetOnce<()>,
    /// The keeper sets this just before it exits. If the keeper ends without setting it, processes
    /// that it started may still be using the memory that they share with the host, so the host
    /// must not free that memory.
    pub(crate) finished: SetOnce<()>,
}

/// How the keeper's child ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Exit {
    /// A status from `wait4`.
    Status(c_int),
    /// The keeper killed the child, because the host asked for that or died.
    Killed,
    TimedOut,
}

/// Like `OnceLock`, but a second writer gives up instead of waiting for the first.
#[derive(Debug)]
pub(crate) struct SetOnce<T> {
    claimed: AtomicBool,
    ready: AtomicBool,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: only the writer that wins `claimed` writes `value`, and it is read only after `ready`.
unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

impl<T> core::panic::RefUnwindSafe for SetOnce<T> {}

impl<T> Default for SetOnce<T> {
    fn default() -> Self {
        Self { claimed: false.into(), ready: false.into(), value: None.into() }
    }
}

impl<T: Copy> SetOnce<T> {
    pub(crate) fn set(&self, value: T) {
        if !self.claimed.swap(true, Relaxed) {
            // SAFETY: this is the only writer, and no reader gets past `ready` yet.
            unsafe { *self.value.get() = Some(value) };
            self.ready.store(true, Release);
        }
    }

    pub(crate) fn get(&self) -> Option<T> {
        // SAFETY: the value is never written once `ready` is set.
        self.ready.load(Acquire).then(|| unsafe { *self.value.get() }).flatten()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SetupFailure {
    pub(crate) stage: Stage,
    pub(crate) errno: RawErrno,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Stage {
    /// A description of the step, worded to follow "cannot" in an error message.
    Named(&'static str),
    /// The index of a step in building the new root.
    Mount(usize),
    /// The index of a stream that could not be moved to a read-only mount.
    Stream(usize),
    WorkingDirectory,
    /// Installing the broker's filter.
    Listener,
    /// Attaching the keeper to its child with ptrace(2).
    Tracer,
    Execute,
}

impl From<&'static str> for Stage {
    fn from(name: &'static str) -> Self {
        Self::Named(name)
    }
}

/// Labels an error with the stage of the launch at which it happened.
pub(crate) trait AtStage<T> {
    fn at(self, stage: impl Into<Stage>) -> Result<T, SetupFailure>;
}

impl<T> AtStage<T> for sys::Result<T> {
    fn at(self, stage: impl Into<Stage>) -> Result<T, SetupFailure> {
        self.map_err(|errno| SetupFailure { stage: stage.into(), errno })
    }
}
