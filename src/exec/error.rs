//! Constructors for the errors with which a launch fails.

use std::{fmt, io};

use crate::error::{Cause, ErrorKind};

/// Returns an `InvalidInput` error that is audited as a refusal by the sandbox, and not as a
/// failure of the system.
pub(super) fn invalid(message: String) -> Cause {
    Cause::new(ErrorKind::InvalidInput, message)
}

/// An error for a launch that failed because of the system, and that the sandbox did not refuse. It
/// is audited as `failed`.
pub(super) fn system_failure(kind: io::ErrorKind, message: impl Into<String>) -> Cause {
    Cause::Os(io::Error::new(kind, message.into()))
}

/// Returns an `InvalidInput` error with the message `context: cause`. The error is audited as a
/// refusal if `cause` is a refusal, and otherwise as `failed`.
pub(super) fn invalid_because(context: fmt::Arguments<'_>, cause: &Cause) -> Cause {
    let message = format!("{context}: {cause}");
    if cause.is_refusal() {
        invalid(message)
    } else {
        system_failure(io::ErrorKind::InvalidInput, message)
    }
}
