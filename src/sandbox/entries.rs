//! Making, moving and removing entries.

use std::path::Path;

use super::Sandbox;
use crate::vfs::Replace;
use crate::{Operation, Result};

impl Sandbox {
    /// Makes a directory, as [`std::fs::create_dir`] does.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::create_dir`].
    pub fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::CreateDir, path, |cx| cx.mkdir(cx.at(path)))
    }

    /// Makes a directory and its missing parents, as [`std::fs::create_dir_all`] does. If any part
    /// of the path would be refused, nothing is made.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::create_dir_all`].
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::CreateDirAll, path, |cx| cx.mkdir_all(path))
    }

    /// Removes a file or a link, as [`std::fs::remove_file`] does.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::remove_file`].
    pub fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::RemoveFile, path, |cx| cx.unlink(cx.at(path)))
    }

    /// Removes an empty directory, as [`std::fs::remove_dir`] does.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::remove_dir`].
    pub fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::RemoveDir, path, |cx| cx.rmdir(cx.at(path)))
    }

    /// Removes a directory and its contents, as [`std::fs::remove_dir_all`] does. No link is
    /// followed: one at `path` is removed itself. Any depth will do.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::remove_dir_all`].
    ///
    /// Nothing is changed if `path` is the root or ends in `.` or `..`, or if the tree holds a
    /// [`mount`](Self::mount) or anything that a rule keeps. At one of the host's mounts it stops,
    /// with [`CrossesDevices`](crate::ErrorKind::CrossesDevices).
    pub fn remove_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::RemoveDirAll, path, |cx| cx.remove_tree(cx.at(path)))
    }

    /// [`remove_dir_all`](Self::remove_dir_all) for a tree with read-only directories, such as Go's
    /// module cache. Each directory in it is first opened to its owner, if the handle may change it.
    ///
    /// # Errors
    /// Those of `remove_dir_all`. A tree that a rule could match is checked before anything is changed,
    /// so its directories must be readable.
    pub fn force_remove_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run(Operation::RemoveDirAll, path, |cx| cx.force_remove_tree(cx.at(path)))
    }

    /// Renames an entry, replacing what is at `to`, as [`std::fs::rename`] does. Links at either
    /// end are not followed.
    ///
    /// Under a [`Policy`](crate::Policy), a directory moves only if all that it holds may, and only
    /// to where the same patterns would apply to it.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::rename`].
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (from.as_ref(), to.as_ref());
        self.run_between(Operation::Rename, from, to, |cx| {
            cx.rename(cx.at(from), cx.at(to), Replace::Yes)
        })
    }

    /// [`rename`](Self::rename) that never replaces an entry. The test and the rename are one step.
    ///
    /// On a filesystem that lacks such a step (NFS, 9p, some FUSE), a file is linked and its old name
    /// removed, and a directory replaces an empty one that is made for it. A crash in between leaves
    /// both names.
    ///
    /// # Errors
    /// Those of `rename`, and [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if `to` is taken.
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if such a filesystem has no hard links either.
    pub fn rename_noreplace(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (from.as_ref(), to.as_ref());
        self.run_between(Operation::RenameNoreplace, from, to, |cx| {
            cx.rename(cx.at(from), cx.at(to), Replace::No)
        })
    }

    /// Makes a symlink at `link` that holds the text `target`.
    ///
    /// Any target is stored, since it is following a link that is checked. Remember that programs
    /// outside the sandbox will follow it too: see [`no_escaping_symlinks`](Self::no_escaping_symlinks).
    /// On Windows the target must be relative.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if `link` is taken.
    pub fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        let (target, link) = (target.as_ref(), link.as_ref());
        self.run_between(Operation::Symlink, link, target, |cx| cx.symlink(target, cx.at(link)))
    }

    /// Gives the file at `original` a second name, as [`std::fs::hard_link`] does. A symlink is
    /// linked itself. The handle must be free to read and change the file, since the new name could
    /// be used for both.
    ///
    /// # Errors
    /// The [usual errors](Self#errors), and those of [`std::fs::hard_link`].
    pub fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        let (original, link) = (original.as_ref(), link.as_ref());
        self.run_between(Operation::HardLink, original, link, |cx| {
            cx.link(cx.at(original), cx.at(link))
        })
    }
}
