//! The async [`Sandbox`].

use std::path::{Path, PathBuf};

use super::{AtomicFile, File, ReadDir, unblock};
use crate::{DirBuilder, FileTimes, Metadata, OpenOptions, Operation, Permissions, Policy, Result};

/// A [`beneath::Sandbox`](crate::Sandbox) whose methods can be awaited. Clones are cheap.
///
/// For any other method, take [`as_sync`](Self::as_sync). Those that only narrow a handle, such as
/// `read_only`, do not block.
#[derive(Clone, Debug)]
pub struct Sandbox(crate::Sandbox);

impl From<crate::Sandbox> for Sandbox {
    fn from(sandbox: crate::Sandbox) -> Self {
        Self(sandbox)
    }
}

/// Defines the async form of each method. After `=>` comes how an argument is made to outlive the
/// call, and then how it is passed.
macro_rules! forward {
    ($($operation:ident: $name:ident($path:ident $(, $argument:ident: $type:ty => $owned:expr, $passed:expr)*) -> $output:ty;)*) => {$(
        #[doc = concat!("[`beneath::Sandbox::", stringify!($name), "`](crate::Sandbox::", stringify!($name), "), awaited.")]
        ///
        /// # Errors
        /// Those of that method.
        pub async fn $name(&self, $path: impl AsRef<Path> $(, $argument: $type)*) -> Result<$output> {
            let (sandbox, owned $(, $argument)*) = (self.0.clone(), $path.as_ref().to_owned() $(, $owned)*);
            let work = move || sandbox.$name(owned $(, $passed)*);
            unblock(Operation::$operation, $path.as_ref(), work).await.map(Into::into)
        }
    )*};
}

impl Sandbox {
    /// The synchronous handle, with the same rules and quotas.
    pub fn as_sync(&self) -> &crate::Sandbox {
        &self.0
    }

    forward! {
        Open: open(path) -> File;
        Create: create(path) -> File;
        OpenWith: open_with(path, options: &OpenOptions => options.clone(), &options) -> File;
        CreateAtomic: create_atomic(path) -> AtomicFile;
        Tempfile: tempfile_in(dir) -> File;
        Read: read(path) -> Vec<u8>;
        Read: read_to_string(path) -> String;
        Write: write(path, contents: impl AsRef<[u8]> => contents.as_ref().to_vec(), contents) -> ();
        WriteAtomic: write_atomic(path, contents: impl AsRef<[u8]> => contents.as_ref().to_vec(), contents) -> ();
        Copy: copy(from, to: impl AsRef<Path> => to.as_ref().to_owned(), to) -> u64;
        Metadata: metadata(path) -> Metadata;
        SymlinkMetadata: symlink_metadata(path) -> Metadata;
        TryExists: try_exists(path) -> bool;
        ValidatePath: validate_path(path) -> PathBuf;
        ReadLink: read_link(path) -> PathBuf;
        ReadDir: read_dir(path) -> ReadDir;
        CreateDir: create_dir(path) -> ();
        CreateDirAll: create_dir_all(path) -> ();
        CreateDir: create_dir_with(path, builder: &DirBuilder => builder.clone(), &builder) -> ();
        RemoveFile: remove_file(path) -> ();
        RemoveDir: remove_dir(path) -> ();
        RemoveDirAll: remove_dir_all(path) -> ();
        Rename: rename(from, to: impl AsRef<Path> => to.as_ref().to_owned(), to) -> ();
        RenameNoreplace: rename_noreplace(from, to: impl AsRef<Path> => to.as_ref().to_owned(), to) -> ();
        Symlink: symlink(target, link: impl AsRef<Path> => link.as_ref().to_owned(), link) -> ();
        HardLink: hard_link(original, link: impl AsRef<Path> => link.as_ref().to_owned(), link) -> ();
        SetPermissions: set_permissions(path, permissions: impl Into<Permissions> => permissions.into(), permissions) -> ();
        SetTimes: set_times(path, times: FileTimes => times, times) -> ();
        Subdir: subdir(path) -> Self;
    }

    /// [`beneath::Sandbox::restrict`](crate::Sandbox::restrict), awaited: a usage quota reads the tree.
    ///
    /// # Errors
    /// Those of that method.
    pub async fn restrict(&self, policy: Policy) -> Result<Self> {
        let sandbox = self.0.clone();
        unblock(Operation::Restrict, self.0.root(), move || sandbox.restrict(policy))
            .await
            .map(Self)
    }

    /// [`beneath::Sandbox::usage`](crate::Sandbox::usage), which does not block.
    pub fn usage(&self) -> Option<u64> {
        self.0.usage()
    }

    /// [`beneath::Sandbox::recount_usage`](crate::Sandbox::recount_usage), awaited.
    ///
    /// # Errors
    /// Those of that method.
    pub async fn recount_usage(&self) -> Result<()> {
        let sandbox = self.0.clone();
        unblock(Operation::RecountUsage, Path::new("."), move || sandbox.recount_usage()).await
    }
}
