//! Names the quota that an operation would have passed.

use std::fmt;

/// One of the quotas of a [`Policy`](crate::Policy), as [`Error::quota`](crate::Error::quota) names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quota {
    /// [`max_bytes_written`](crate::Policy::max_bytes_written)
    BytesWritten,
    /// [`max_entries_created`](crate::Policy::max_entries_created)
    EntriesCreated,
    /// [`max_file_size`](crate::Policy::max_file_size)
    FileSize,
    /// [`max_usage`](crate::Policy::max_usage)
    Usage,
}

impl fmt::Display for Quota {
    /// The name of its method, and of its key in a policy file.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BytesWritten => "max_bytes_written",
            Self::EntriesCreated => "max_entries_created",
            Self::FileSize => "max_file_size",
            Self::Usage => "max_usage",
        })
    }
}
