//! The Linux error numbers that this crate raises itself, on every platform.

use std::io;

macro_rules! errnos {
    ($($variant:ident => $unix:ident, $elsewhere:ident;)*) => {
        /// An error that the kernel would give in the same spot.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum OsError {
            $($variant,)*
        }

        impl From<OsError> for io::Error {
            fn from(errno: OsError) -> Self {
                match errno {
                    $(
                        #[cfg(unix)]
                        OsError::$variant => rustix::io::Errno::$unix.into(),
                        #[cfg(not(unix))]
                        OsError::$variant => Self::new(io::ErrorKind::$elsewhere, stringify!($variant)),
                    )*
                }
            }
        }
    };
}

errnos! {
    Access => ACCESS, PermissionDenied;
    BadHandle => BADF, Other;
    Busy => BUSY, ResourceBusy;
    CrossDevice => XDEV, CrossesDevices;
    Exists => EXIST, AlreadyExists;
    Invalid => INVAL, InvalidInput;
    IsDir => ISDIR, IsADirectory;
    Loop => LOOP, Other;
    NameTooLong => NAMETOOLONG, InvalidFilename;
    NoEntry => NOENT, NotFound;
    NoSpace => NOSPC, StorageFull;
    NotDir => NOTDIR, NotADirectory;
    NotEmpty => NOTEMPTY, DirectoryNotEmpty;
    NotPermitted => PERM, PermissionDenied;
    TooLarge => FBIG, FileTooLarge;
}

impl OsError {
    pub(crate) fn is(self, error: &io::Error) -> bool {
        let own = io::Error::from(self);
        match own.kind() {
            _ if cfg!(unix) => error.raw_os_error() == own.raw_os_error(),
            io::ErrorKind::Other => error.to_string() == own.to_string(),
            kind => error.kind() == kind,
        }
    }
}
