//! Reads a command's output in bounded memory.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

/// The output that was kept from one stream, and whether any more was discarded at the limit.
pub(super) type Captured = (Vec<u8>, bool);

struct CapturedPipe<'a> {
    pipe: &'a mut Option<PipeReader>,
    captured: Captured,
}

impl CapturedPipe<'_> {
    /// Reads from the pipe once, and returns the number of bytes read.
    fn read(&mut self, limit: usize) -> io::Result<usize> {
        let Some(pipe) = &mut self.pipe else { return Ok(0) };
        let mut buffer = [0; 16 << 10];
        let length = loop {
            match pipe.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        let (kept, truncated) = &mut self.captured;
        let room = limit - kept.len();
        kept.extend_from_slice(&buffer[..length.min(room)]);
        *truncated |= length > room;
        if length == 0 {
            *self.pipe = None;
        }
        Ok(length)
    }

    /// Reads what the pipe holds now, without waiting for its end.
    fn drain(&mut self, limit: usize) -> io::Result<()> {
        let Some(pipe) = &self.pipe else { return Ok(()) };
        let mut left = ioctl_fionread(pipe)?;
        while left > 0 && self.pipe.is_some() {
            left = left.saturating_sub(self.read(limit)? as u64);
        }
        Ok(())
    }
}

/// Reads the stdout and stderr `pipes` until `ended` becomes readable, which means that the command
/// has ended. Keeps at most `limit` bytes of each. A pipe that reaches end-of-file is closed.
///
/// End-of-file on a pipe cannot be used to detect the command's end, because a process outside the
/// command's tree may hold the pipe open.
pub(super) fn until(
    ended: BorrowedFd<'_>,
    pipes: &mut [Option<PipeReader>; 2],
    limit: usize,
) -> io::Result<[Captured; 2]> {
    let mut streams =
        pipes.each_mut().map(|pipe| CapturedPipe { pipe, captured: Captured::default() });
    loop {
        let [out, err] = streams.each_ref().map(|s| s.pipe.as_ref().map_or(ended, AsFd::as_fd));
        let [done, ready @ ..] = readable([ended, out, err], None)?;
        if done {
            streams.iter_mut().try_for_each(|stream| stream.drain(limit))?;
            return Ok(streams.map(|stream| stream.captured));
        }
        for (stream, _) in streams.iter_mut().zip(ready).filter(|(_, ready)| *ready) {
            stream.read(limit)?;
        }
    }
}

/// Waits until a read from one of `descriptors` would not block, and returns which of them are
/// ready.
pub(super) fn readable<const N: usize>(
    descriptors: [BorrowedFd<'_>; N],
    timeout: Option<&Timespec>,
) -> io::Result<[bool; N]> {
    let mut polled = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    retry_on_intr(|| poll(&mut polled, timeout))?;
    Ok(polled.map(|fd| !fd.revents().is_empty()))
}
