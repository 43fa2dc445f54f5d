//! The async layer.

#![cfg(all(target_os = "linux", feature = "tokio"))]

#[cfg(feature = "exec")]
mod commands;
mod files;

use std::time::Duration;

/// Waits for what another thread is about to bring about.
async fn eventually(condition: impl Fn() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("it never came true");
}

/// Polls a future once, and drops it. Gives its result if that was enough.
async fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        result = future => Some(result),
        () = async {} => None,
    }
}
