//! When a call may run: in the order that calls were sent, and so many of each sort at once.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::{RwLock, Semaphore};

use super::catalog::ToolEffect;

/// How many calls of each sort run at once, apart from changes, which run one at a time.
const CONCURRENCY: usize = 8;
pub(super) const THREADS: usize = 4 * CONCURRENCY + 1;

/// How long a read holds back the changes that were sent after it. That is enough for an ordinary
/// read not to see them, and a long search does not stall the session.
const READ_LEASE: Duration = Duration::from_secs(1);

/// Each sort of call has its own slots, so that long commands hold up no read and no stop.
pub(super) struct Queues {
    /// Held for writing by a change. The lock is first come, first served, and calls reach it in
    /// the order of the input, so every call sees the changes that were sent before it.
    order: RwLock<()>,
    reads: Semaphore,
    runs: Semaphore,
    waits: Semaphore,
    controls: Semaphore,
}

impl Queues {
    pub(super) fn new() -> Self {
        let [reads, runs, waits, controls] = std::array::from_fn(|_| Semaphore::new(CONCURRENCY));
        Self { order: RwLock::new(()), reads, runs, waits, controls }
    }

    /// Runs `call` when its turn comes. Nothing may be awaited before this, or calls could reorder.
    pub(super) async fn run<T>(&self, effect: ToolEffect, call: impl Future<Output = T>) -> T {
        let slots = match effect {
            ToolEffect::Records | ToolEffect::Adds | ToolEffect::Replaces | ToolEffect::Alters => {
                let _exclusive = self.order.write().await;
                return call.await;
            }
            ToolEffect::Reads => &self.reads,
            ToolEffect::Runs => &self.runs,
            ToolEffect::Waits => &self.waits,
            ToolEffect::Starts | ToolEffect::Stops => &self.controls,
        };
        let shared = self.order.read().await;
        let mut call = pin!(async {
            let _slot = slots.acquire().await;
            call.await
        });
        if effect == ToolEffect::Reads
            && let Ok(result) = tokio::time::timeout(READ_LEASE, &mut call).await
        {
            return result;
        }
        drop(shared);
        call.await
    }
}
