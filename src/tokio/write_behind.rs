//! Takes writes at once, and has the blocking pool carry them out in order.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

/// A write waits once this much is queued, and takes no more than this.
const CAPACITY: usize = 256 << 10;

type WriteAll<W> = fn(&mut W, &[u8]) -> io::Result<()>;

pub(super) struct WriteBehind<W>(Arc<Mutex<Queue<W>>>);

struct Queue<W> {
    /// `None` while a [`Drain`] has it.
    writer: Option<W>,
    write_all: WriteAll<W>,
    /// Empty unless there is a [`Drain`].
    queued: Vec<u8>,
    /// The other buffer, kept for its allocation.
    spare: Vec<u8>,
    error: Option<io::Error>,
    waker: Option<Waker>,
}

impl<W> WriteBehind<W> {
    fn lock(&self) -> MutexGuard<'_, Queue<W>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<W: Send + 'static> WriteBehind<W> {
    pub(super) fn new(writer: W, write_all: WriteAll<W>) -> Self {
        let (queued, spare, error, waker) = Default::default();
        Self(Arc::new(Mutex::new(Queue {
            writer: Some(writer),
            write_all,
            queued,
            spare,
            error,
            waker,
        })))
    }

    pub(super) fn poll_write(&self, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut queue = self.lock();
        if let Some(error) = queue.error.take() {
            return Poll::Ready(Err(error));
        } else if queue.queued.len() >= CAPACITY {
            queue.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let taken = &data[..data.len().min(CAPACITY)];
        queue.queued.extend_from_slice(taken);
        let writer = queue.writer.take();
        drop(queue);
        if writer.is_some() {
            let drain = Drain { shared: Self(Arc::clone(&self.0)), writer };
            tokio::task::spawn_blocking(move || drop(drain));
        }
        Poll::Ready(Ok(taken.len()))
    }

    /// Waits until all is written, and gives the error of any write that has failed.
    pub(super) fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut queue = self.lock();
        if queue.writer.is_none() {
            queue.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(queue.error.take().map_or(Ok(()), Err))
    }

    pub(super) async fn into_inner(self) -> io::Result<W> {
        loop {
            std::future::poll_fn(|cx| self.poll_flush(cx)).await?;
            if let Some(writer) = self.lock().writer.take() {
                return Ok(writer);
            }
        }
    }
}

/// Writes until the queue is empty. It does so when it is dropped, because a runtime that shuts down
/// drops the tasks that have not started, and their data has been acknowledged.
struct Drain<W> {
    shared: WriteBehind<W>,
    writer: Option<W>,
}

impl<W> Drop for Drain<W> {
    fn drop(&mut self) {
        let mut batch = std::mem::take(&mut self.shared.lock().spare);
        let mut outcome = Ok(());
        while let Some(writer) = self.writer.take() {
            let mut queue = self.shared.lock();
            batch.clear();
            std::mem::swap(&mut batch, &mut queue.queued);
            let (write_all, waker) = (queue.write_all, queue.waker.take());
            // What follows a failed write would land in the wrong place.
            if batch.is_empty() || outcome.is_err() {
                batch.clear();
                queue.error = std::mem::replace(&mut outcome, Ok(())).err();
                (queue.writer, queue.spare) = (Some(writer), std::mem::take(&mut batch));
            } else {
                self.writer = Some(writer);
            }
            drop(queue);
            waker.into_iter().for_each(Waker::wake);
            if let Some(writer) = &mut self.writer {
                // An audit sink may panic, and the task that waits must hear of that.
                outcome = catch_unwind(AssertUnwindSafe(|| write_all(writer, &batch)))
                    .unwrap_or_else(|_| Err(io::Error::other("the write panicked")));
            }
        }
    }
}
