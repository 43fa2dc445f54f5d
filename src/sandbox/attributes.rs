//! Changing permissions and times.

use std::io;
use std::path::Path;

use super::{Intent, Sandbox};
use crate::vfs::backend::Node;
use crate::vfs::resolve::{Last, Reach};
use crate::{Access, FileTimes, FileType, Operation, Permissions, Result};

impl Sandbox {
    /// Sets the permissions of what `path` leads to, as [`std::fs::set_permissions`] does, except
    /// that setuid and setgid are dropped from anything but a directory. On Linux it needs `/proc`.
    pub fn set_permissions(
        &self,
        path: impl AsRef<Path>,
        permissions: impl Into<Permissions>,
    ) -> Result<()> {
        let permissions = permissions.into();
        self.change_node(Operation::SetPermissions, path.as_ref(), |node, file_type| {
            node.set_permissions(permissions.safe_for(file_type))
        })
    }

    /// Sets the times of what `path` leads to, without opening it.
    pub fn set_times(&self, path: impl AsRef<Path>, times: FileTimes) -> Result<()> {
        self.change_node(Operation::SetTimes, path.as_ref(), |node, _| node.set_times(times))
    }

    /// Judges and changes one and the same inode.
    fn change_node(
        &self,
        operation: Operation,
        path: &Path,
        change: impl Fn(&dyn Node, FileType) -> io::Result<()>,
    ) -> Result<()> {
        self.perform(operation, Intent::Change, path, |call| {
            call.resolve(path, Last::Follow, Reach::Path, |place| {
                let pinned =
                    place.dir.pin(&place.name).and_then(|node| Ok((node.metadata()?, node)));
                let file_type =
                    pinned.as_ref().map_or(FileType::File, |(found, _)| found.file_type);
                place.judge(Access::Write, file_type)?;
                let (found, node) = pinned?;
                place.judge_links(&found)?;
                Ok(change(&*node, file_type)?)
            })
        })
    }
}
