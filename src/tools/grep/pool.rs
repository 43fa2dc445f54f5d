//! Running jobs on several threads, with their results in order and few of them waiting.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError, TrySendError};
use std::sync::{Mutex, PoisonError};
use std::thread;

const MAX_THREADS: usize = 8;
/// How far the jobs may run ahead of a slow one. Each holds at most one page.
const WINDOW: usize = 64;

/// Gives each job's result to `collect` until that breaks.
///
/// The calling thread makes the jobs, and does one itself whenever the others have enough queued.
/// So it rarely sleeps while there is work, and needs no other thread to finish.
pub(super) fn run<J: Send, R: Send, W: FnMut(J) -> R>(
    jobs: impl Iterator<Item = J>,
    new_worker: impl Fn() -> W + Sync,
    mut collect: impl FnMut(R) -> ControlFlow<()>,
) {
    let extra_threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) - 1;
    let (queue, queued) = mpsc::sync_channel::<(J, SyncSender<R>)>(4 * extra_threads);
    let queued = Mutex::new(queued);
    let run_jobs = || {
        let mut work = new_worker();
        let next = || queued.lock().unwrap_or_else(PoisonError::into_inner).recv();
        while let Ok((job, reply)) = next() {
            // Nobody listens any more once the page is full.
            let _ = reply.send(work(job));
        }
    };
    thread::scope(|scope| {
        let started =
            (0..extra_threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, run_jobs));
        // Moved in here, so that the threads see it close before they are joined.
        let queue = Some(queue).filter(|_| started.count() > 0);
        let mut work = new_worker();
        let mut results = VecDeque::new();
        for job in jobs {
            let (reply, result) = mpsc::sync_channel(1);
            results.push_back(result);
            let queued = match &queue {
                Some(queue) => queue.try_send((job, reply)),
                None => Err(TrySendError::Full((job, reply))),
            };
            if let Err(
                TrySendError::Full((job, reply)) | TrySendError::Disconnected((job, reply)),
            ) = queued
            {
                let _ = reply.send(work(job));
            }
            if drain(&mut results, WINDOW, &mut collect).is_break() {
                return;
            }
        }
        let _ = drain(&mut results, 0, &mut collect);
    });
}

/// Collects the results that are ready in order, and waits until at most `keep` are left.
fn drain<R>(
    results: &mut VecDeque<Receiver<R>>,
    keep: usize,
    collect: &mut impl FnMut(R) -> ControlFlow<()>,
) -> ControlFlow<()> {
    while let Some(first) = results.front() {
        let result = match results.len() > keep {
            true => first.recv().map_err(Into::into),
            false => first.try_recv(),
        };
        match result {
            Ok(result) => collect(result)?,
            Err(TryRecvError::Empty) => break,
            // The thread panicked, which the end of the scope passes on.
            Err(TryRecvError::Disconnected) => return ControlFlow::Break(()),
        }
        results.pop_front();
    }
    ControlFlow::Continue(())
}
