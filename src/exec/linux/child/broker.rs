//! Connects the keeper's child to the broker in the host, which then handles the child's path-based
//! system calls.

use super::filter::Filter;
use super::report::{AtStage, SetupFailure, Stage};
use super::sys::{self, RawErrno, RawFd, syscall};
use super::tracer::TracerConfig;

#[derive(Debug)]
pub(crate) struct BrokerLink {
    pub(crate) filter: Filter,
    /// A socket connected to the broker's thread. Its descriptor number is greater than 2, so
    /// setting up the standard streams does not overwrite it.
    pub(crate) socket: RawFd,
    pub(crate) tracer: TracerConfig,
}

/// A `cmsghdr` that carries two descriptors.
#[repr(C)]
struct TwoFdMessage {
    len: usize,
    level: i32,
    kind: i32,
    fds: [RawFd; 2],
}

impl BrokerLink {
    /// Installs the broker's seccomp filter, sends its listener and the root directory to the
    /// broker, and waits until the broker is ready. Until then, the child must make no system call
    /// that the filter traps.
    pub(super) fn connect(&self) -> Result<(), SetupFailure> {
        const START: &str = "start the broker";
        let root =
            sys::openat(libc::AT_FDCWD, c"/", libc::O_PATH | libc::O_DIRECTORY, 0).at(START)?;
        let listener = self.filter.enforce_with_listener().at(Stage::Listener)?;
        let (level, kind) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        let rights = TwoFdMessage {
            len: size_of::<TwoFdMessage>(),
            level,
            kind,
            fds: [listener.raw(), root.raw()],
        };
        let data = [c"".as_ptr().expose_provenance(), 1];
        let message = [
            0,
            0,
            data.as_ptr().expose_provenance(),
            1,
            (&raw const rights).expose_provenance(),
            size_of::<TwoFdMessage>(),
            0,
        ];
        // SAFETY: `message` is laid out as `struct msghdr`, and `data` as `struct iovec`. Both are
        // only read.
        unsafe { syscall!(SYS_sendmsg, self.socket, message.as_ptr(), libc::MSG_NOSIGNAL) }
            .at(START)?;
        let is_ready = !sys::read(self.socket, &mut [0]).at(START)?.is_empty();
        sys::close(self.socket);
        if is_ready { Ok(()) } else { Err(RawErrno(libc::EPIPE)).at(START) }
    }
}
