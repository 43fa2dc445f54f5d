//! Blocking work, kept off the executor.

use std::io;

/// Runs `work` on tokio's blocking pool or, under another executor, on a thread of its own.
pub(super) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let job = move || drop(sender.send(work()));
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn_blocking(job)),
        Err(_) => drop(std::thread::Builder::new().spawn(job)?),
    }
    outcome.await.map_err(|_| io::Error::other("the worker thread ended without a result"))
}

/// Calls a function when it is dropped, which is how a future learns that it was cancelled.
pub(super) struct OnDrop<F: Fn()>(pub(super) F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
