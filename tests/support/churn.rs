//! Keeps a tree changing while a test works on it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Repeats `churn` on another thread until `work` returns or panics.
pub(crate) fn during<T>(churn: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| {
            while !stopped.load(Relaxed) {
                churn();
            }
        });
        work()
    })
}
