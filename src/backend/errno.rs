//! The Linux error numbers that this crate raises itself, on every platform.

use std::io;

macro_rules! errnos {
    ($($variant:ident => $unix:ident, $elsewhere:ident;)*) => {
        /// An error that the kernel would give in the same spot.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Errno {
            $($variant,)*
        }

        impl From<Errno> for io::Error {
            fn from(errno: Errno) -> Self {
                match errno {
                    $(
                        #[cfg(unix)]
                        Errno::$variant => rustix::io::Errno::$unix.into(),
                        #[cfg(not(unix))]
                        Errno::$variant => Self::new(io::ErrorKind::$elsewhere, stringify!($variant)),
                    )*
                }
            }
        }
    };
}

errnos! {
    Busy => BUSY, ResourceBusy;
    CrossDevice => XDEV, CrossesDevices;
    Exists => EXIST, AlreadyExists;
    Invalid => INVAL, InvalidInput;
    IsDir => ISDIR, IsADirectory;
    Loop => LOOP, Other;
    NoEntry => NOENT, NotFound;
    NotDir => NOTDIR, NotADirectory;
    NotEmpty => NOTEMPTY, DirectoryNotEmpty;
}

impl Errno {
    pub(crate) fn is(self, error: &io::Error) -> bool {
        let own = io::Error::from(self);
        match own.kind() {
            _ if cfg!(unix) => error.raw_os_error() == own.raw_os_error(),
            io::ErrorKind::Other => error.to_string() == own.to_string(),
            kind => error.kind() == kind,
        }
    }
}
