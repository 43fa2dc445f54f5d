//! Constructors for the errors with which a launch fails.

use std::{fmt, io};

use crate::error::{Cause, ErrorKind};

/// An `InvalidInput` error that counts as a refusal by the sandbox.
pub(super) fn invalid(message: String) -> Cause {
    Cause::new(ErrorKind::InvalidInput, message)
}

/// An error for a launch that failed because of the system, and that the sandbox did not refuse. It
/// is audited as `failed`.
pub(super) fn system_failure(kind: io::ErrorKind, message: impl Into<String>) -> Cause {
    Cause::Os(io::Error::new(kind, message.into()))
}

/// An `InvalidInput` error for input that is unusable because of `cause`. It counts as a refusal
/// only if `cause` does.
pub(super) fn invalid_because(context: fmt::Arguments<'_>, cause: &Cause) -> Cause {
    let message = format!("{context}: {cause}");
    if cause.is_refusal() {
        invalid(message)
    } else {
        system_failure(io::ErrorKind::InvalidInput, message)
    }
}
