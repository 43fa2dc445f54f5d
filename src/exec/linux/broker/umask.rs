//! Finds the umask of a calling process, if possible without the slow read of `/proc/TID/status`.
//!
//! The broker sees each `umask` call, and so knows every value that any of the command's processes
//! can have. Usually all those values have the same effect on the requested mode, and then the
//! caller's actual umask need not be read.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use rustix::io::Result;

use super::caller::Caller;

/// A summary of the umasks that the command has had: `any` is their bitwise OR, and `all` is their
/// bitwise AND.
#[derive(Debug)]
pub(super) struct SeenUmasks {
    any: AtomicU32,
    all: AtomicU32,
}

impl SeenUmasks {
    /// `first` is the umask that the command inherits.
    pub(super) fn new(first: u32) -> Self {
        Self { any: first.into(), all: first.into() }
    }

    /// Records a umask that the command is setting. Call it before the kernel executes the `umask`
    /// call.
    pub(super) fn note(&self, umask: u32) {
        self.any.fetch_or(umask & 0o777, SeqCst);
        self.all.fetch_and(umask, SeqCst);
    }

    /// Returns a umask that has the same effect on `mode` as the umask of `caller`.
    pub(super) fn for_mode(&self, mode: u32, caller: Caller<'_>) -> Result<u32> {
        let (any, all) = (self.any.load(SeqCst), self.all.load(SeqCst));
        if mode & (any ^ all) == 0 { Ok(any) } else { caller.status()?.umask() }
    }
}
