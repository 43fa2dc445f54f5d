//! The caller's reader, whose failures are told apart from damage.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

use super::{Error, ErrorKind};

pub(super) const BUFFER_SIZE: usize = 64 << 10;

pub(super) trait ReadSeek: Read + Seek {}
impl<T: Read + Seek> ReadSeek for T {}

/// What has happened at the caller's reader, beneath the decoders.
#[derive(Default)]
pub(super) struct Monitor {
    bytes_read: Cell<u64>,
    failure: Cell<Option<io::Error>>,
}

impl Monitor {
    pub(super) fn bytes_read(&self) -> u64 {
        self.bytes_read.get()
    }

    pub(super) fn set_bytes_read(&self, bytes: u64) {
        self.bytes_read.set(bytes);
    }

    /// A decoder makes a failed read look like damage. This gives the real cause.
    pub(super) fn explain(&self, error: Error) -> Error {
        match self.failure.take() {
            Some(failure) => Error::read(failure).in_place_of(error),
            None => error,
        }
    }

    fn record(&self, failure: io::Error) -> io::Error {
        let kind = failure.kind();
        self.failure.set(Some(failure));
        kind.into()
    }
}

pub(super) struct Monitored<'a, R>(pub(super) R, pub(super) &'a Monitor);

impl<R: Read> Read for Monitored<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Ok(read) => {
                    self.1.set_bytes_read(self.1.bytes_read() + read as u64);
                    return Ok(read);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(self.1.record(error)),
            }
        }
    }
}

impl<R: Seek> Seek for Monitored<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to).map_err(|error| self.1.record(error))
    }
}

pub(super) fn unknown_format() -> Error {
    let why = "the input is not a zip archive, nor a tar archive that is plain or compressed with \
               gzip, zstd, xz or bzip2";
    Error::new(ErrorKind::UnknownFormat, why)
}
