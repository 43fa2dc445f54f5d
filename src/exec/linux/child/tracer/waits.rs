//! Records the brokered calls that would block even without the broker, such as an `open` of a
//! FIFO.
//!
//! A signal must interrupt such a call, as it does without the broker, while other brokered calls
//! are restarted. The keeper cannot tell the two kinds apart from a stopped thread's registers. So
//! the broker records the blocking calls here, in memory that it shares with the keeper.

use core::ffi::c_int;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

/// The number of blocking calls that can be recorded. A call that finds no free slot is restarted
/// after each signal handler, instead of failing with `EINTR`.
const SLOTS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SystemCall {
    pub(crate) number: u32,
    pub(crate) arguments: [u64; 6],
}

impl SystemCall {
    fn hash(&self) -> u64 {
        let mix = |hash: u64, word: &u64| (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9);
        self.arguments.iter().fold(self.number.into(), mix)
    }
}

#[derive(Debug, Default)]
struct WaitSlot {
    /// The thread's id in the keeper's pid namespace, or 0 if the slot is free.
    thread: AtomicI32,
    /// The thread's id in the host's pid namespace.
    host_thread: AtomicU32,
    call: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Waits {
    slots: [WaitSlot; SLOTS],
    /// The number of leading slots that have ever been used. Searches skip the remaining slots.
    used: AtomicUsize,
    /// The `sys::clock_monotonic` time at which a thread last entered a group-stop, or 0 if none
    /// has. After a group-stop, the broker must interrupt the blocked calls of the process's other
    /// threads, so that those threads stop too.
    pub(crate) last_group_stop: AtomicU64,
}

impl Default for Waits {
    fn default() -> Self {
        Self {
            slots: core::array::from_fn(|_| WaitSlot::default()),
            used: AtomicUsize::new(0),
            last_group_stop: AtomicU64::new(0),
        }
    }
}

impl Waits {
    fn used(&self) -> impl Iterator<Item = &WaitSlot> {
        self.slots.iter().take(self.used.load(SeqCst))
    }

    /// Records that `thread` is blocked in `call`. The broker calls this while `thread` waits for
    /// the reply.
    pub(crate) fn insert(&self, thread: c_int, host_thread: u32, call: &SystemCall) {
        let take = |slot: &WaitSlot| slot.thread.compare_exchange(0, -1, SeqCst, SeqCst).is_ok();
        if let Some((slot, count)) = self.slots.iter().zip(1..=SLOTS).find(|(slot, _)| take(slot)) {
            slot.host_thread.store(host_thread, SeqCst);
            slot.call.store(call.hash(), SeqCst);
            slot.thread.store(thread, SeqCst);
            self.used.fetch_max(count, SeqCst);
        }
    }

    /// Removes the records of `host_thread`. The broker calls this when the thread makes a new
    /// system call, which shows that its wait has ended.
    pub(crate) fn clear(&self, host_thread: u32) {
        for slot in self.used() {
            let thread = slot.thread.load(SeqCst);
            if thread > 0 && slot.host_thread.load(SeqCst) == host_thread {
                let _ = slot.thread.compare_exchange(thread, 0, SeqCst, SeqCst);
            }
        }
    }

    pub(super) fn holds(&self, thread: c_int, call: &SystemCall) -> bool {
        let mut own = self.used().filter(|slot| slot.thread.load(SeqCst) == thread);
        own.any(|slot| slot.call.load(SeqCst) == call.hash())
    }

    pub(super) fn forget(&self, thread: c_int) {
        self.used().for_each(|slot| _ = slot.thread.compare_exchange(thread, 0, SeqCst, SeqCst));
    }
}
