//! The classes of failure, and how they map to and from `std::io`.

use std::{fmt, io};

use crate::error::OsError;

macro_rules! kinds {
    ($($(#[$doc:meta])* $variant:ident => $name:literal, $io:expr;)*) => {
        /// The class of an [`Error`](crate::Error).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $variant,)*
        }

        impl ErrorKind {
            /// The name in snake case, as audit logs and `beneath check --json` spell it.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub(super) fn to_io(self) -> io::ErrorKind {
                use io::ErrorKind::*;
                match self {
                    $(Self::$variant => $io,)*
                }
            }
        }
    };
}

kinds! {
    /// `..`, an absolute path or a symlink leads out of the root. Nothing outside was looked up.
    PathEscapesSandbox => "path_escapes_sandbox", PermissionDenied;
    /// A rule of a [`Policy`](crate::Policy) refuses it. [`Error::rule`](crate::Error::rule) names
    /// the rule.
    PolicyDenied => "policy_denied", PermissionDenied;
    /// The handle or the filesystem is read-only.
    ReadOnly => "read_only", ReadOnlyFilesystem;
    /// A quota of a [`Policy`](crate::Policy), or the user's disk quota, would be passed.
    /// [`Error::quota`](crate::Error::quota) says which.
    QuotaExceeded => "quota_exceeded", QuotaExceeded;
    /// The path holds a symlink, and the handle follows none.
    SymlinkRefused => "symlink_refused", PermissionDenied;
    /// The file has several hard links, and the handle changes no such file.
    HardLinkRefused => "hard_link_refused", PermissionDenied;
    /// A FIFO, socket or device was opened for its data.
    SpecialFile => "special_file", InvalidInput;
    /// A rename or link between two mounts, or a step onto a mount that may not be crossed.
    CrossesDevices => "crosses_devices", CrossesDevices;
    /// This host cannot enforce a guarantee that a command requires. Nothing ran.
    NotEnforceable => "not_enforceable", Unsupported;
    /// A pattern or a policy file is malformed.
    InvalidPolicy => "invalid_policy", InvalidInput;
    /// An audit sink failed. The change that it was to record has been made.
    AuditFailed => "audit_failed", Other;
    /// The path is empty, too long, or holds a NUL or a name that the platform reserves.
    InvalidPath => "invalid_path", InvalidInput;
    /// The path passes through more than 40 symlinks.
    SymlinkLoop => "symlink_loop", io::Error::from(OsError::Loop).kind();
    /// The file is larger than the read limit, or than the filesystem allows.
    FileTooLarge => "file_too_large", FileTooLarge;
    /// There is no such entry.
    NotFound => "not_found", NotFound;
    /// The operating system refused. This is never an escape.
    PermissionDenied => "permission_denied", PermissionDenied;
    /// The entry exists already.
    AlreadyExists => "already_exists", AlreadyExists;
    /// A directory was needed.
    NotADirectory => "not_a_directory", NotADirectory;
    /// Something other than a directory was needed.
    IsADirectory => "is_a_directory", IsADirectory;
    /// The directory still has entries.
    DirectoryNotEmpty => "directory_not_empty", DirectoryNotEmpty;
    /// The entry is in use, for instance as a mount point.
    ResourceBusy => "resource_busy", ResourceBusy;
    /// The filesystem is full.
    StorageFull => "storage_full", StorageFull;
    /// The arguments make no sense together, as in a copy of a file onto itself.
    InvalidInput => "invalid_input", InvalidInput;
    /// The file's contents are not what was asked for, such as UTF-8.
    InvalidData => "invalid_data", InvalidData;
    /// The platform or the backend cannot do it.
    Unsupported => "unsupported", Unsupported;
    /// Any other failure; see the error's source. A later release may give some their own kind.
    Other => "other", Other;
}

impl fmt::Display for ErrorKind {
    /// The name in words, as in `path escapes sandbox`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.as_str().replace('_', " "))
    }
}

impl ErrorKind {
    pub(super) fn of(error: &io::Error) -> Self {
        use io::ErrorKind as Io;
        match error.kind() {
            Io::NotFound => Self::NotFound,
            Io::PermissionDenied => Self::PermissionDenied,
            Io::AlreadyExists => Self::AlreadyExists,
            Io::NotADirectory => Self::NotADirectory,
            Io::IsADirectory => Self::IsADirectory,
            Io::DirectoryNotEmpty => Self::DirectoryNotEmpty,
            Io::ReadOnlyFilesystem => Self::ReadOnly,
            Io::QuotaExceeded => Self::QuotaExceeded,
            Io::CrossesDevices => Self::CrossesDevices,
            Io::FileTooLarge | Io::OutOfMemory => Self::FileTooLarge,
            Io::ResourceBusy | Io::ExecutableFileBusy | Io::WouldBlock => Self::ResourceBusy,
            Io::StorageFull => Self::StorageFull,
            Io::InvalidFilename => Self::InvalidPath,
            Io::InvalidInput => Self::InvalidInput,
            Io::InvalidData => Self::InvalidData,
            Io::Unsupported => Self::Unsupported,
            _ if OsError::Loop.is(error) => Self::SymlinkLoop,
            _ => Self::Other,
        }
    }
}
