//! The async [`File`].

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice, Read, Seek, SeekFrom, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncSeek, AsyncWrite, ReadBuf};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use super::task_error;
use super::write_behind::WriteBehind;
use crate::{Metadata, Permissions};

/// Reads in a row take twice as much each time, up to this, since each costs a trip to another thread.
const MAX_READ_AHEAD: usize = 256 << 10;
/// The most that one read takes, however large the caller's buffer.
const MAX_READ: usize = 2 << 20;

/// A [`beneath::File`](crate::File) with tokio's I/O traits, as `tokio::fs::File`.
///
/// A write returns once its data is queued. Its error, such as a quota's, comes from a later call, so
/// flush before you rely on it. Dropping the file blocks until the queued data, at most 1 MiB, is
/// written, so that it cannot overwrite a later write.
///
/// Consecutive reads read ahead by up to 256 KiB; a seek drops what was read ahead.
pub struct File {
    file: Arc<crate::File>,
    state: Mutex<FileState>,
}

struct FileState {
    file: Arc<crate::File>,
    writer: WriteBehind<Arc<crate::File>>,
    /// What has been read, of which the caller has had `consumed` bytes.
    buffer: Vec<u8>,
    consumed: usize,
    /// A seek that waits for what came before it.
    next_seek: Option<SeekFrom>,
    task: Option<JoinHandle<io::Result<Done>>>,
    /// The task is a read, and nothing has been asked for since. If it gives nothing, that is the end.
    is_reading: bool,
    /// Where the last seek ended.
    position: u64,
}

enum Done {
    Read(Vec<u8>),
    Seek(u64),
    Other,
}

impl From<crate::File> for File {
    fn from(file: crate::File) -> Self {
        let file = Arc::new(file);
        let writer = WriteBehind::new(file.clone(), |file, data| (&**file).write_all(data));
        let (buffer, consumed, next_seek, task, is_reading, position) = Default::default();
        let state = FileState {
            file: file.clone(),
            writer,
            buffer,
            consumed,
            next_seek,
            task,
            is_reading,
            position,
        };
        Self { file, state: Mutex::new(state) }
    }
}

impl FileState {
    fn unread(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    /// Waits for the read or seek that was started, whose future may have been dropped since.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if let Some(task) = &mut self.task {
                let done = ready!(Pin::new(task).poll(cx));
                (self.task, self.is_reading) = (None, false);
                match done.map_err(task_error)?? {
                    Done::Read(buffer) => self.buffer = buffer,
                    Done::Seek(position) => self.position = position,
                    Done::Other => {}
                }
            }
            let Some(to) = self.next_seek else { return Poll::Ready(Ok(())) };
            let flushed = ready!(self.writer.poll_flush(cx));
            self.next_seek = None;
            flushed?;
            let (file, unread) = (self.file.clone(), self.unread().len() as i64);
            self.buffer.clear();
            self.consumed = 0;
            self.task = Some(spawn_blocking(move || {
                if unread > 0 {
                    (&*file).seek(SeekFrom::Current(-unread))?;
                }
                (&*file).seek(to).map(Done::Seek)
            }));
        }
    }

    /// Moves the position back to where the caller takes it to be.
    fn poll_rewind(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_idle(cx))?;
        if !self.unread().is_empty() {
            self.next_seek = Some(SeekFrom::Current(0));
        }
        self.poll_idle(cx)
    }

    fn start_read(&mut self, wanted: usize) {
        let (file, mut buffer) = (self.file.clone(), std::mem::take(&mut self.buffer));
        (self.consumed, self.is_reading) = (0, true);
        let len = wanted.min(MAX_READ).max(MAX_READ_AHEAD.min(buffer.len() * 2));
        self.task = Some(spawn_blocking(move || {
            buffer.resize(len, 0);
            let count = (&*file).read(&mut buffer)?;
            buffer.truncate(count);
            Ok(Done::Read(buffer))
        }));
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_rewind(cx))?;
        self.writer.poll_flush(cx)
    }
}

impl File {
    /// Flushes, and calls [`beneath::File::metadata`](crate::File::metadata).
    ///
    /// # Errors
    /// That of a queued write, and those of that method.
    pub async fn metadata(&self) -> io::Result<Metadata> {
        self.run(crate::File::metadata).await
    }

    /// Flushes, and calls [`beneath::File::sync_all`](crate::File::sync_all).
    ///
    /// # Errors
    /// That of a queued write, and those of that method.
    pub async fn sync_all(&self) -> io::Result<()> {
        self.run(crate::File::sync_all).await
    }

    /// Flushes, and calls [`beneath::File::sync_data`](crate::File::sync_data).
    ///
    /// # Errors
    /// That of a queued write, and those of that method.
    pub async fn sync_data(&self) -> io::Result<()> {
        self.run(crate::File::sync_data).await
    }

    /// Flushes, and calls [`beneath::File::set_len`](crate::File::set_len).
    ///
    /// # Errors
    /// That of a queued write, and those of that method.
    pub async fn set_len(&self, size: u64) -> io::Result<()> {
        self.run(move |file| file.set_len(size)).await
    }

    /// Flushes, and calls [`beneath::File::set_permissions`](crate::File::set_permissions).
    ///
    /// # Errors
    /// That of a queued write, and those of that method.
    pub async fn set_permissions(&self, permissions: impl Into<Permissions>) -> io::Result<()> {
        let permissions = permissions.into();
        self.run(move |file| file.set_permissions(permissions)).await
    }

    /// Flushes, and calls [`beneath::File::try_clone`](crate::File::try_clone).
    ///
    /// # Errors
    /// That of a queued write, and those of that method.
    pub async fn try_clone(&self) -> io::Result<Self> {
        self.run(crate::File::try_clone).await.map(Self::from)
    }

    /// Flushes, and gives the synchronous file, at the same position.
    ///
    /// # Errors
    /// That of a queued write, or the operating system's if no descriptor is left.
    pub async fn into_sync(self) -> io::Result<crate::File> {
        self.run(crate::File::try_clone).await
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&crate::File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let mut state = self.state.lock().await;
        poll_fn(|cx| state.poll_flush(cx)).await?;
        let (file, (reply, replied)) = (self.file.clone(), tokio::sync::oneshot::channel());
        // It is this file's task, so that if the future is dropped, no later write can overtake it.
        state.task = Some(spawn_blocking(move || {
            let _ = reply.send(work(&file));
            Ok(Done::Other)
        }));
        poll_fn(|cx| state.poll_idle(cx)).await?;
        replied.await.map_err(io::Error::other)?
    }
}

impl AsyncRead for File {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = self.get_mut().state.get_mut();
        loop {
            let was_reading = state.is_reading;
            ready!(state.poll_idle(cx))?;
            if !state.unread().is_empty() || was_reading || into.remaining() == 0 {
                let count = state.unread().len().min(into.remaining());
                into.put_slice(&state.unread()[..count]);
                state.consumed += count;
                return Poll::Ready(Ok(()));
            }
            ready!(state.writer.poll_flush(cx))?;
            state.start_read(into.remaining());
        }
    }
}

impl AsyncWrite for File {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let state = self.get_mut().state.get_mut();
        ready!(state.poll_rewind(cx))?;
        state.writer.poll_write(cx, buffers)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().state.get_mut().writer.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl AsyncSeek for File {
    fn start_seek(self: Pin<&mut Self>, to: SeekFrom) -> io::Result<()> {
        let state = self.get_mut().state.get_mut();
        if state.next_seek.is_some() {
            return Err(io::Error::other("another seek is pending; call poll_complete first"));
        }
        (state.next_seek, state.is_reading) = (Some(to), false);
        Ok(())
    }

    fn poll_complete(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        let state = self.get_mut().state.get_mut();
        state.poll_idle(cx).map_ok(|()| state.position)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if let Err(error) = self.state.get_mut().writer.close() {
            tracing::warn!(target: "beneath", "a write to {:?} failed, and was never flushed: {error}", self.file);
        }
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.fmt(f)
    }
}
