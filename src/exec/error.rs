//! Why a launch fails.

use std::{fmt, io};

use crate::error::{Cause, ErrorKind};

/// A refusal of unusable input.
pub(super) fn invalid(message: String) -> Cause {
    Cause::new(ErrorKind::InvalidInput, message)
}

/// A launch that the system failed and the sandbox did not refuse, so that it is audited as `failed`.
pub(super) fn system_failure(kind: io::ErrorKind, message: impl Into<String>) -> Cause {
    Cause::Os(io::Error::new(kind, message.into()))
}

/// Input that `cause` makes unusable. It is a refusal only if `cause` is one.
pub(super) fn invalid_because(context: fmt::Arguments<'_>, cause: &Cause) -> Cause {
    let message = format!("{context}: {cause}");
    if cause.is_refusal() {
        invalid(message)
    } else {
        system_failure(io::ErrorKind::InvalidInput, message)
    }
}
