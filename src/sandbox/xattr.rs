//! Extended attributes, by path and on an open file.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use super::{File, Sandbox};
use crate::vfs::{Xattr, path};
use crate::{Operation, Result};

fn bytes(name: &impl AsRef<OsStr>) -> &[u8] {
    name.as_ref().as_encoded_bytes()
}

fn to_names(names: Vec<Vec<u8>>) -> Vec<OsString> {
    names.iter().map(|name| path::to_os(name).as_os_str().to_owned()).collect()
}

impl Sandbox {
    /// The value of an extended attribute of what `path` leads to, or `None` if it has no such one.
    ///
    /// Only names that start with `user.` can be used, since the others hold capabilities, access
    /// control lists and security labels. A masked file has none. On Linux this needs `/proc`.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), [`InvalidInput`](crate::ErrorKind::InvalidInput) for any other
    /// name, and [`Unsupported`](crate::ErrorKind::Unsupported) if the filesystem keeps none.
    ///
    /// # Examples
    /// ```
    /// let ws = beneath::Sandbox::memory();
    /// ws.write("logo", "")?;
    /// ws.set_xattr("logo", "user.mime_type", "image/png")?;
    /// assert_eq!(ws.get_xattr("logo", "user.mime_type")?.unwrap(), b"image/png");
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn get_xattr(
        &self,
        path: impl AsRef<Path>,
        name: impl AsRef<OsStr>,
    ) -> Result<Option<Vec<u8>>> {
        let path = path.as_ref();
        self.run(Operation::GetXattr, path, |cx| cx.get_xattr(cx.at(path), bytes(&name)))
    }

    /// The names of the `user.` attributes, in byte order.
    ///
    /// # Errors
    /// Those of [`get_xattr`](Self::get_xattr).
    pub fn list_xattr(&self, path: impl AsRef<Path>) -> Result<Vec<OsString>> {
        let path = path.as_ref();
        self.run(Operation::ListXattr, path, |cx| cx.list_xattrs(cx.at(path))).map(to_names)
    }

    /// Sets an extended attribute. Its name and value count as bytes written.
    ///
    /// # Errors
    /// Those of [`get_xattr`](Self::get_xattr). A value has at most 64 KiB, and a filesystem may take
    /// less. Under [`max_usage`](crate::Policy::max_usage), more than 4,096 bytes of names and values
    /// on one file give [`FileTooLarge`](crate::ErrorKind::FileTooLarge).
    pub fn set_xattr(
        &self,
        path: impl AsRef<Path>,
        name: impl AsRef<OsStr>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.change_xattr(path.as_ref(), Xattr::Set(bytes(&name), value.as_ref()))
    }

    /// Removes an extended attribute.
    ///
    /// # Errors
    /// Those of [`get_xattr`](Self::get_xattr), and [`NotFound`](crate::ErrorKind::NotFound) if it has no such one.
    pub fn remove_xattr(&self, path: impl AsRef<Path>, name: impl AsRef<OsStr>) -> Result<()> {
        self.change_xattr(path.as_ref(), Xattr::Remove(bytes(&name)))
    }

    fn change_xattr(&self, path: &Path, change: Xattr<'_>) -> Result<()> {
        self.run(change.operation(), path, |cx| cx.change_xattr(cx.at(path), change))
    }
}

impl File {
    /// [`Sandbox::get_xattr`] on this file.
    ///
    /// # Errors
    /// As for that method.
    pub fn get_xattr(&self, name: impl AsRef<OsStr>) -> io::Result<Option<Vec<u8>>> {
        self.0.get_xattr(bytes(&name))
    }

    /// [`Sandbox::list_xattr`] on this file.
    ///
    /// # Errors
    /// As for that method.
    pub fn list_xattr(&self) -> io::Result<Vec<OsString>> {
        self.0.list_xattrs().map(to_names)
    }

    /// [`Sandbox::set_xattr`] on this file.
    ///
    /// # Errors
    /// As for that method.
    pub fn set_xattr(&self, name: impl AsRef<OsStr>, value: impl AsRef<[u8]>) -> io::Result<()> {
        self.0.change_xattr(Xattr::Set(bytes(&name), value.as_ref()))
    }

    /// [`Sandbox::remove_xattr`] on this file.
    ///
    /// # Errors
    /// As for that method.
    pub fn remove_xattr(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        self.0.change_xattr(Xattr::Remove(bytes(&name)))
    }
}
