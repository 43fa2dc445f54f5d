//! Connects the policy check to the backend. Outside the resolver, code can use a [`Dentry`]'s
//! directory handle only through the [`Authorized`] that a successful check returns.

use std::path::PathBuf;

use super::{Dentry, OwnedDentry};
use crate::error::Cause;
use crate::vfs::backend;
use crate::vfs::lock::{Key, Mode, RenameGuard};
use crate::vfs::path;
use crate::vfs::temp_name::TempName;
use crate::{Access, ErrorKind, FileType};

/// An [`Access`] as a type, so that the compiler knows which check an [`Authorized`] has passed.
pub(in crate::vfs) trait Permit: Copy {
    const ACCESS: Access;
}

macro_rules! permits {
    ($($permit:ident => $access:ident,)*) => {$(
        #[derive(Clone, Copy)]
        pub(in crate::vfs) struct $permit;

        impl Permit for $permit {
            const ACCESS: Access = Access::$access;
        }
    )*};
}

permits! {
    Inspecting => Inspect,
    Reading => Read,
    Writing => Write,
    Removing => Remove,
}

/// An entry that has passed the policy check for `P`. It offers only the backend calls that `P`
/// covers.
#[derive(Clone, Copy)]
pub(in crate::vfs) struct Authorized<'a, P = Writing>(Dentry<'a>, P);

/// An [`Authorized`] that keeps its directory open.
pub(in crate::vfs) struct OwnedAuthorized(OwnedDentry);

impl OwnedAuthorized {
    pub(in crate::vfs) fn new(authorized: Authorized<'_>) -> Self {
        Self(authorized.0.to_owned_dentry())
    }

    pub(in crate::vfs) fn get(&self) -> Authorized<'_> {
        Authorized(self.0.as_dentry(), Writing)
    }
}

impl<'a> Dentry<'a> {
    #[inline(always)]
    pub(in crate::vfs) fn authorize<P: Permit>(
        &self,
        permit: P,
        file_type: FileType,
    ) -> Result<Authorized<'a, P>, Cause> {
        if P::ACCESS != Access::Remove {
            self.check_not_temporary()?;
        }
        self.check(P::ACCESS, file_type).map(|()| Authorized(*self, permit))
    }

    pub(in crate::vfs) fn authorize_create(
        &self,
        file_type: FileType,
    ) -> Result<Authorized<'a>, Cause> {
        self.check_not_temporary()?;
        self.check_create(file_type).map(|()| Authorized(*self, Writing))
    }

    pub(in crate::vfs) fn authorize_destination(
        &self,
        file_type: FileType,
    ) -> Result<Authorized<'a>, Cause> {
        self.check_not_temporary()?;
        self.check_destination(file_type).map(|()| Authorized(*self, Writing))
    }

    /// Fails with `ResourceBusy` if this handle has rules or quotas and the entry is the temporary
    /// file of an atomic write in progress. That file is about to be renamed to a name that the
    /// rules may cover, so using or replacing the file now could bypass the rules.
    #[inline(always)]
    pub(in crate::vfs) fn check_not_temporary(&self) -> Result<(), Cause> {
        if self.restrictions().depends_on_names()
            && TempName::is_in_use(path::split_last(self.name()).1)
        {
            let why = "it is the temporary file of an atomic write in progress";
            return Err(Cause::new(ErrorKind::ResourceBusy, why));
        }
        Ok(())
    }

    /// Runs `call`. If the mount has rule closures, no directory above the entry can move during
    /// the call, so the path that the closures are given stays correct.
    #[inline(always)]
    pub(super) fn with_path_locked<T>(&self, call: impl FnOnce() -> T) -> Result<T, Cause> {
        if !self.restrictions().has_closures() {
            return Ok(call());
        }
        let _guard = self.lock_paths(Mode::Shared, None)?;
        Ok(call())
    }

    /// Locks this directory and the destination `to` exclusively, so that no other thread uses them
    /// while the directory is checked and moved.
    pub(in crate::vfs) fn lock_for_move(&self, to: &Dentry<'_>) -> Result<RenameGuard<'a>, Cause> {
        self.lock_paths(Mode::Exclusive, Some(to))
    }

    /// Locks the path of this entry and that of `other`, which must be beneath the same opened
    /// root. Fails with [`Cause::ResolveAgain`] if the directory of either has moved since it was
    /// resolved.
    #[inline(never)]
    fn lock_paths(&self, mode: Mode, other: Option<&Dentry<'_>>) -> Result<RenameGuard<'a>, Cause> {
        let mount = self.mount();
        let in_root = |dentry: &Dentry<'_>| {
            path::append(&dentry.mount().path_in_root, &dentry.path_in_mount())
        };
        let paths = [in_root(self)].into_iter().chain(other.map(in_root));
        let guard = mount.rename_lock().lock(mode, paths)?;
        if self.has_moved() || other.is_some_and(Dentry::has_moved) {
            return Err(Cause::ResolveAgain);
        }
        Ok(guard)
    }

    /// Returns whether this entry's parent directory is still at its recorded path. `id_at` looks
    /// up the ID of whatever is at a path in the mount.
    pub(in crate::vfs) fn is_at_its_path(
        &self,
        id_at: impl FnOnce(&[u8]) -> std::io::Result<Option<crate::metadata::FileId>>,
    ) -> std::io::Result<bool> {
        let at = self.path.parent.path_in_mount();
        Ok(at.is_empty() || id_at(at)? == Some(self.dir.id()?))
    }

    /// Returns whether this process has ever moved a directory beneath the mount's `OpenedRoot`.
    ///
    /// Unlike `has_moved`, this does not compare the count of moves with the count saved in this
    /// entry. For a command's system call, the path of the start directory is read from the kernel
    /// before the count is saved, so that comparison would miss a move between those two steps.
    pub(in crate::vfs) fn may_have_moved(&self) -> bool {
        self.mount().rename_lock().moves() > 0
    }

    fn has_moved(&self) -> bool {
        let parent = self.path.parent;
        parent.moves != parent.mount.rename_lock().moves() && {
            let there = parent.mount.open_dir(parent.path_in_mount()).ok();
            let id = there.and_then(|dir| dir.id().ok());
            id.is_none() || id != self.dir.id().ok()
        }
    }

    /// Returns the key that locks this entry's name. Even a handle with no restrictions takes this
    /// lock. Otherwise that handle could replace an entry after another thread has checked the
    /// entry for a move into a restricted handle's tree, and an unchecked entry would be moved.
    pub(in crate::vfs) fn name_lock(&self) -> Result<Key, Cause> {
        Ok(Key::name(self.dir.id()?, self.name()))
    }
}

impl<'a, P> Authorized<'a, P> {
    pub(in crate::vfs) fn dentry(&self) -> &Dentry<'a> {
        &self.0
    }

    #[inline(always)]
    fn call<T, E: Into<Cause>>(
        &self,
        call: impl FnOnce(&'a dyn backend::Dir, &'a [u8]) -> Result<T, E>,
    ) -> Result<T, Cause> {
        self.0.with_path_locked(|| call(&**self.0.dir, self.0.name()))?.map_err(Into::into)
    }
}

impl Authorized<'_, Inspecting> {
    /// Opens the directory as the root of a new mount. That mount's own restrictions then decide
    /// what may be done in it.
    pub(in crate::vfs) fn open_dir(&self) -> Result<backend::DirRef, Cause> {
        self.call(|dir, name| dir.open_dir(name))
    }
}

impl Authorized<'_, Reading> {
    /// Opens the entry read-only.
    #[inline(always)]
    pub(in crate::vfs) fn open_file(&self) -> Result<Box<dyn backend::File>, Cause> {
        self.call(|dir, name| dir.open_file(name, backend::Open::READ))
    }

    /// Like [`Self::open_file`], but also applies a command's `flags`, except for the access mode,
    /// `O_TRUNC` and `O_CREAT`. See [`backend::disk::raw::open_ordinary`].
    #[cfg(all(feature = "exec", target_os = "linux"))]
    pub(in crate::vfs) fn open_ordinary(
        &self,
        flags: rustix::fs::OFlags,
    ) -> Option<std::io::Result<std::os::fd::OwnedFd>> {
        use rustix::fs::OFlags;
        let flags = flags.difference(OFlags::ACCMODE | OFlags::TRUNC | OFlags::CREATE);
        self.call(|dir, name| Ok::<_, Cause>(backend::disk::raw::open_ordinary(dir, name, flags)))
            .ok()?
    }

    pub(in crate::vfs) fn read_link(&self) -> Result<PathBuf, Cause> {
        self.call(|dir, name| dir.read_link(name))
    }

    /// Opens the inode as `O_PATH` does, so that its extended attributes can be read.
    pub(in crate::vfs) fn pin(&self) -> Result<Box<dyn backend::Node>, Cause> {
        self.call(|dir, name| dir.pin(name))
    }
}

impl Authorized<'_, Removing> {
    /// Locks the entry's name and calls `around`, passing it a function that removes the entry.
    /// That function calls `rmdir` if `is_dir` is set, and `unlink` otherwise.
    pub(in crate::vfs) fn remove(
        &self,
        is_dir: bool,
        around: impl FnOnce(&dyn Fn() -> Result<(), Cause>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let key = self.0.name_lock()?;
        self.call(|dir, name| {
            let _guard = key.lock();
            around(&|| Ok(if is_dir { dir.remove_dir(name) } else { dir.remove_file(name) }?))
        })
    }
}

impl<'a> Authorized<'a> {
    /// Runs a backend call that creates or changes the entry. The call must not remove a name.
    #[inline(always)]
    pub(in crate::vfs) fn apply<T, E: Into<Cause>>(
        &self,
        call: impl FnOnce(&'a dyn backend::Dir, &'a [u8]) -> Result<T, E>,
    ) -> Result<T, Cause> {
        self.call(call)
    }

    /// Like [`Self::apply`], but locks the name so that no other thread removes or renames the
    /// entry during the call.
    pub(in crate::vfs) fn apply_locked<T, E: Into<Cause>>(
        &self,
        call: impl FnOnce(&'a dyn backend::Dir, &'a [u8]) -> Result<T, E>,
    ) -> Result<T, Cause> {
        let key = self.0.name_lock()?;
        self.call(|dir, name| {
            let _guard = key.lock();
            call(dir, name)
        })
    }

    /// Runs a backend call on the parent directories of this entry and of `other`. Both names are
    /// locked during the call, so that no other thread can replace either entry.
    pub(in crate::vfs) fn apply_with<T>(
        &self,
        other: &Authorized<'_>,
        call: impl FnOnce(&dyn backend::Dir, &dyn backend::Dir) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let (this, other) = (&self.0, &other.0);
        let (first, second) = (this.name_lock()?, other.name_lock()?);
        let has_closures =
            this.restrictions().has_closures() || other.restrictions().has_closures();
        let root = |end: &Dentry<'_>| std::ptr::from_ref(end.mount().rename_lock());
        let (low, high) = if root(this) <= root(other) { (this, other) } else { (other, this) };
        let _paths = match has_closures {
            false => (None, None),
            true if root(low) == root(high) => {
                (Some(low.lock_paths(Mode::Shared, Some(high))?), None)
            }
            true => (
                Some(low.lock_paths(Mode::Shared, None)?),
                Some(high.lock_paths(Mode::Shared, None)?),
            ),
        };
        let _names = first.lock_with(second);
        call(&**this.dir, &**other.dir)
    }

    /// Authorizes the temporary `name` in this entry's directory, for a file that will replace the
    /// entry. Rules are not checked for the temporary name, since it could match one by chance.
    pub(in crate::vfs) fn temporary<'b>(&self, name: &'b TempName) -> Authorized<'b>
    where
        'a: 'b,
    {
        Authorized(self.0.sibling(name.as_bytes(), super::Ending::Name), Writing)
    }

    /// Like [`Self::temporary`], but authorizes removing the temporary name.
    pub(in crate::vfs) fn temporary_to_remove<'b>(
        &self,
        name: &'b TempName,
    ) -> Authorized<'b, Removing>
    where
        'a: 'b,
    {
        Authorized(self.temporary(name).0, Removing)
    }

    /// Returns the entry's parent directory without taking any lock. Use it only to sync the
    /// directory or to remove a temporary name.
    pub(in crate::vfs) fn parent_dir(&self) -> &'a dyn backend::Dir {
        &**self.0.dir
    }
}
