//! Extended attributes. See <https://man7.org/linux/man-pages/man7/xattr.7.html>.

use std::fs::File;
use std::io;

/// An inode, in a form that the `*xattr` system calls accept.
pub(super) enum XattrTarget<'a> {
    #[cfg_attr(not(any(target_os = "linux", target_vendor = "apple")), expect(dead_code))]
    File(&'a File),
    /// The path in `/proc` of an `O_PATH` descriptor. `fgetxattr` and similar calls reject the
    /// descriptor itself.
    #[cfg(all(target_os = "linux", any(feature = "exec", not(beneath_portable))))]
    Proc(String),
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
mod calls {
    use rustix::buffer::spare_capacity;
    use rustix::fs::{self as sys, XattrFlags};
    use rustix::io::Errno;

    use super::{XattrTarget, io};

    /// Linux's limit on a value, and on a list of names.
    const MAX_LEN: usize = 64 << 10;

    #[cfg(target_os = "linux")]
    const MISSING: Errno = Errno::NODATA;
    #[cfg(target_vendor = "apple")]
    const MISSING: Errno = Errno::NOATTR;

    macro_rules! call {
        ($target:expr, $on_file:ident | $on_path:ident, $($argument:expr),*) => {
            match $target {
                XattrTarget::File(file) => sys::$on_file(file, $($argument),*),
                #[cfg(all(target_os = "linux", any(feature = "exec", not(beneath_portable))))]
                #[allow(clippy::disallowed_methods, reason = "it is a link to an open descriptor")]
                XattrTarget::Proc(link) => sys::$on_path(link, $($argument),*),
            }
        };
    }

    impl XattrTarget<'_> {
        pub(in super::super) fn get(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
            let mut value = Vec::with_capacity(MAX_LEN);
            match call!(self, fgetxattr | getxattr, name, spare_capacity(&mut value)) {
                Err(MISSING) => return Ok(None),
                read => read?,
            };
            value.shrink_to_fit();
            Ok(Some(value))
        }

        pub(in super::super) fn set(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
            Ok(call!(self, fsetxattr | setxattr, name, value, XattrFlags::empty())?)
        }

        pub(in super::super) fn remove(&self, name: &[u8]) -> io::Result<bool> {
            match call!(self, fremovexattr | removexattr, name) {
                Err(MISSING) => Ok(false),
                removed => Ok(removed.map(|()| true)?),
            }
        }

        pub(in super::super) fn list(&self) -> io::Result<Vec<Vec<u8>>> {
            let mut names = Vec::with_capacity(MAX_LEN);
            call!(self, flistxattr | listxattr, spare_capacity(&mut names))?;
            let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
            Ok(names.map(<[u8]>::to_vec).collect())
        }
    }
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
impl XattrTarget<'_> {
    pub(super) fn get(&self, _: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn set(&self, _: &[u8], _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn remove(&self, _: &[u8]) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn list(&self) -> io::Result<Vec<Vec<u8>>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
