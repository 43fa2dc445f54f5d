//! Moving, copying and linking from one handle to another.

use std::path::Path;

use super::Sandbox;
use crate::error::Cause;
use crate::vfs::{Context, Request};
use crate::{Operation, Result};

impl Sandbox {
    /// [`rename`](Self::rename) to the path `to` in `other`. Each end is checked by its own handle,
    /// and the sinks of both hear of it. A file counts as written under the quotas that it enters,
    /// and gives its room back to those that it leaves; close it first, since an open file stays
    /// under those that it was opened with.
    ///
    /// # Errors
    /// Those of `rename`, and [`CrossesDevices`](crate::ErrorKind::CrossesDevices) where only a copy
    /// will do: between two filesystems, for a file with several names that would change quotas, and
    /// for a directory that would change quotas or come under rules of `other`.
    ///
    /// # Examples
    /// ```
    /// let data = beneath::Sandbox::temp()?;
    /// data.create_dir("incoming")?;
    /// data.create_dir("public")?;
    /// let (incoming, public) = (data.subdir("incoming")?, data.subdir("public")?);
    /// incoming.write("a", "checked")?;
    /// incoming.rename_to("a", &public, "a.txt")?;
    /// assert_eq!(public.read("a.txt")?, b"checked");
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn rename_to(
        &self,
        from: impl AsRef<Path>,
        other: &Self,
        to: impl AsRef<Path>,
    ) -> Result<()> {
        let (from, to) = (from.as_ref(), to.as_ref());
        self.run_across(Operation::Rename, from, other, to, |cx| {
            cx.rename_to(cx.at(from), &other.vfs, to)
        })
    }

    /// [`copy`](Self::copy) to the path `to` in `other`, which may be on another filesystem or in
    /// memory. Each end is checked by its own handle, and the sinks of both hear of it.
    ///
    /// # Errors
    /// Those of `copy`.
    pub fn copy_to(
        &self,
        from: impl AsRef<Path>,
        other: &Self,
        to: impl AsRef<Path>,
    ) -> Result<u64> {
        let (from, to) = (from.as_ref(), to.as_ref());
        self.run_across(Operation::Copy, from, other, to, |cx| {
            cx.copy_to(cx.at(from), &other.vfs, to)
        })
    }

    /// [`hard_link`](Self::hard_link) to the path `link` in `other`. Each end is checked by its own
    /// handle, and the sinks of both hear of it.
    ///
    /// # Errors
    /// Those of `hard_link`, and [`CrossesDevices`](crate::ErrorKind::CrossesDevices) between two
    /// filesystems, or if a write by one name would get round a quota on the other.
    pub fn hard_link_to(
        &self,
        original: impl AsRef<Path>,
        other: &Self,
        link: impl AsRef<Path>,
    ) -> Result<()> {
        let (from, to) = (original.as_ref(), link.as_ref());
        self.run_across(Operation::HardLink, from, other, to, |cx| {
            cx.link_to(cx.at(from), &other.vfs, to)
        })
    }

    fn run_across<T>(
        &self,
        operation: Operation,
        from: &Path,
        other: &Self,
        to: &Path,
        work: impl FnOnce(&Context<'_>) -> Result<T, Cause>,
    ) -> Result<T> {
        self.vfs.with_sinks_of(&other.vfs).run(Request::new(operation, from).to(to), work)
    }
}
