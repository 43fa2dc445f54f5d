//! What goes wrong, and at which calls.

use std::ffi::OsStr;
use std::io;

use globset::{GlobBuilder, GlobMatcher};

use crate::testing::intercept::{Call, Operand, Transfer};
use crate::vfs::path;

#[derive(Clone, Copy, Debug)]
pub(super) enum FaultEffect {
    Error(io::ErrorKind),
    Errno(i32),
    FailedSync,
    Interrupted,
    ShortWrite { most: usize },
    FullDisk { room: u64 },
    Halt,
}

/// One way to fail. It is injected into every call that it suits, unless it is narrowed.
///
/// ```
/// use beneath::testing::faults::{Call, Fault, Faults};
///
/// let faults = Faults::new(&beneath::Sandbox::memory());
/// faults.inject(Fault::error(std::io::ErrorKind::Other).on(Call::Write).named("log").nth(1));
/// let written = ["log", "other", "log", "log"].map(|name| faults.sandbox().write(name, "x").is_ok());
/// assert_eq!(written, [true, true, false, true]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    pub(super) effect: FaultEffect,
    call: Option<Call>,
    name: Option<Box<[u8]>>,
    /// `name` as a pattern, if it is a valid one.
    glob: Option<GlobMatcher>,
    pub(super) nth: Option<u64>,
}

impl Fault {
    fn new(effect: FaultEffect) -> Self {
        Self { effect, call: None, name: None, glob: None, nth: None }
    }

    /// The call does nothing, and fails with an error of this kind. For
    /// [`Interrupted`](io::ErrorKind::Interrupted) see [`interrupted`](Self::interrupted), which
    /// lets a retry through.
    pub fn error(kind: io::ErrorKind) -> Self {
        Self::new(FaultEffect::Error(kind))
    }

    /// The call does nothing, and fails with this raw error of the host, such as `libc::EIO`.
    pub fn errno(code: i32) -> Self {
        Self::new(FaultEffect::Errno(code))
    }

    /// A sync fails with `EIO`, and drops the data that it should have saved, as Linux does.
    ///
    /// The file still reads as before, and the next sync may succeed. But after a crash it holds the
    /// old bytes, and no data where it grew, unless they were written again. On disk, and for a
    /// directory, there is only the error.
    pub fn failed_sync() -> Self {
        Self::new(FaultEffect::FailedSync)
    }

    /// A read or a write is interrupted, as by a signal, but never two in a row.
    pub fn interrupted() -> Self {
        Self::new(FaultEffect::Interrupted)
    }

    /// A write takes no more than `bytes`.
    pub fn short_write(bytes: usize) -> Self {
        Self::new(FaultEffect::ShortWrite { most: bytes })
    }

    /// The disk has `room` bytes free. Once they are used, whatever needs space fails with
    /// [`StorageFull`](io::ErrorKind::StorageFull): growing a file, `allocate`, and creating an entry.
    /// Overwriting needs none, and removing or truncating a file frees what it took.
    pub fn full_disk(room: u64) -> Self {
        Self::new(FaultEffect::FullDisk { room })
    }

    /// The call fails, and so does every later one of any kind. The tree stays as if the process
    /// had been killed at that point, since no clean-up can run.
    pub fn halt() -> Self {
        Self::new(FaultEffect::Halt)
    }

    /// Only calls of this kind.
    pub fn on(self, call: Call) -> Self {
        Self { call: Some(call), ..self }
    }

    /// Only calls on an entry of this name, in any directory: either end of a rename or link, a
    /// file that was opened by it, and the file that `write_atomic` is to put in its place. It may be a
    /// glob, such as `wal-*`. With a slash, as in `data/log`, it is a path from the sandbox's root.
    pub fn named(self, name: impl AsRef<OsStr>) -> Self {
        let name = std::path::Path::new(&name);
        let name =
            name.strip_prefix(".").ok().filter(|rest| *rest != "").unwrap_or(name).as_os_str();
        let glob = name
            .to_str()
            .and_then(|name| GlobBuilder::new(name).literal_separator(true).build().ok())
            .map(|it| it.compile_matcher());
        Self { name: Some(name.as_encoded_bytes().into()), glob, ..self }
    }

    /// Only one of the calls that it suits, counted from zero when it is injected. A full
    /// disk and a halt begin there, and last.
    pub fn nth(self, n: u64) -> Self {
        Self { nth: Some(n), ..self }
    }

    pub(super) fn matches(&self, call: Call, operands: &[&Operand], transfer: Transfer) -> bool {
        use Call::{Create, CreateDir, CreateUnnamed, Link, Read, Symlink, Write};
        let suits = match self.effect {
            FaultEffect::Error(_) | FaultEffect::Errno(_) | FaultEffect::Halt => true,
            FaultEffect::FailedSync => call == Call::Sync,
            FaultEffect::Interrupted => matches!(call, Read | Write),
            FaultEffect::ShortWrite { .. } => call == Write,
            FaultEffect::FullDisk { .. } => {
                matches!(call, Create | CreateDir | CreateUnnamed | Link | Symlink | Write)
                    || transfer.len > 0
            }
        };
        let is_named = |wanted: &[u8]| {
            let spelled =
                operands.iter().map(|it| if wanted.contains(&b'/') { &it.path } else { &it.name });
            let fits =
                |text| self.glob.as_ref().is_some_and(|glob| glob.is_match(path::to_os(text)));
            spelled.into_iter().any(|text| text == wanted || fits(text))
        };
        suits
            && self.call.is_none_or(|wanted| wanted == call)
            && self.name.as_deref().is_none_or(is_named)
    }
}
