//! Files that have no name, or only a temporary one.

use std::io;
use std::path::Path;

use super::File;
use super::counted::FileQuotas;
use super::entries::remove_file;
use super::rename::rename_locked;
use super::usage::creating;
use crate::error::{Cause, OsError, with_context};
use crate::metadata::FileId;
use crate::vfs::backend::{self, Create, LookupError, Node, Open, Replace};
use crate::vfs::policy::{ENTRY_COST, Meter};
use crate::vfs::resolve::{Authorized, Components, Last, OwnedAuthorized, Writing};
use crate::vfs::temp_name::TempName;
use crate::vfs::{Context, path};
use crate::{FileType, Metadata, Permissions};

impl Context<'_> {
    /// Creates an unnamed temporary file in the directory at `path`.
    pub(crate) fn tempfile(&self, path: &Path) -> Result<File, Cause> {
        self.begin_change();
        path::parse(path)?;
        // Append `.`, so that the resolver opens the directory itself and not its parent.
        let inside = path.join(".");
        self.resolve(self.at(&inside), Last::Follow, Components::One, |dentry| {
            let dir = dentry.authorize(Writing, FileType::Dir)?;
            let mut name = dentry.restrictions().quotas().reserve(Meter::Names, 1)?;
            let temp = TempFile::new(dir, Permissions::from_mode(0o600))?;
            let (file, quotas) = temp.into_unnamed()?;
            name.spend(1);
            Ok(File::temporary(self, file, quotas))
        })
    }
}

/// A new file in the same directory as `target`. It is removed on drop, unless it has been given
/// the target's name.
pub(super) struct TempFile {
    pub(super) file: Box<dyn backend::File>,
    pub(super) quotas: FileQuotas,
    pub(super) target: TempTarget,
}

/// The entry that a temporary file will become, and the file's temporary name, if it has one.
pub(super) struct TempTarget {
    entry: OwnedAuthorized,
    temp_name: Option<TempName>,
}

impl TempTarget {
    pub(super) fn get(&self) -> Authorized<'_> {
        self.entry.get()
    }

    fn remove_temp_name(&mut self) -> Result<(), Cause> {
        let Some(name) = self.temp_name.take() else { return Ok(()) };
        match remove_file(self.get().temporary_to_remove(&name)) {
            // `ResolveAgain` means that the parent directory has moved, so a rule's closure would
            // be given an outdated path. No rule applies to a temporary name, so remove the name
            // through the open directory.
            Err(Cause::ResolveAgain) => Ok(self.get().parent_dir().remove_file(name.as_bytes())?),
            removed => removed,
        }
    }
}

impl Drop for TempTarget {
    fn drop(&mut self) {
        let _ = self.remove_temp_name();
    }
}

impl TempFile {
    pub(super) fn new(entry: Authorized<'_>, permissions: Permissions) -> Result<Self, Cause> {
        let all = entry.dentry().restrictions().quotas();
        let mut room = all.reserve(Meter::Usage, ENTRY_COST)?;
        let mut target = TempTarget { entry: OwnedAuthorized::new(entry), temp_name: None };
        let file = match entry.apply(|dir, name| dir.create_unnamed(name, permissions))? {
            Some(file) => file,
            None => {
                let (name, permissions) = (TempName::new(), permissions.mode());
                let how = Open { write: true, create: Create::New, permissions, ..Open::READ };
                let file = creating(&entry.temporary(&name), |dir, name| dir.open_file(name, how))?;
                target.temp_name = Some(name);
                room.spend(ENTRY_COST);
                file
            }
        };
        let quotas = match &target.temp_name {
            _ if !all.limits_bytes() => FileQuotas::sizeless(all),
            Some(_) => FileQuotas::open(all, &*file, file.metadata()?.id)?,
            None => FileQuotas::unnamed(all, file.metadata()?.id),
        };
        room.spend(ENTRY_COST);
        Ok(Self { file, quotas, target })
    }

    fn into_unnamed(mut self) -> Result<(Box<dyn backend::File>, FileQuotas), Cause> {
        self.target.remove_temp_name().map(|()| (self.file, self.quotas))
    }

    /// Copies the extended attributes, owner, group, ACL and permissions of `old`, the file that is
    /// to be replaced.
    pub(super) fn copy_attributes(&self, old: &Metadata) -> Result<(), Cause> {
        let new = self.file.metadata()?;
        let source = self.target.get().apply(open_for_xattrs)?;
        if let Some(source) = &source {
            copy_xattrs(&**source, &*self.file)?;
        }
        let mut mode = old.permissions.safe_for(FileType::File).mode();
        if new.gid != old.gid && self.file.set_owner(None, Some(old.gid)).is_err() {
            // The file now has a different group, so give that group no more access than "others"
            // had.
            mode &= !0o070 | ((mode & 0o007) << 3);
        }
        if cfg!(target_os = "linux")
            && source.is_none_or(|source| copy_acl(&*source, &*self.file).is_err())
        {
            // The ACL could not be copied. With an ACL, the group bits are its mask; without it,
            // they would grant access to the owning group. So clear them.
            mode &= !0o070;
        }
        self.file.set_permissions(Permissions::from_mode(mode))?;
        if new.uid != old.uid {
            // Only root may change a file's owner, so ignore a failure.
            let _ = self.file.set_owner(Some(old.uid), None);
        }
        Ok(())
    }

    /// Gives the file the target's name. `exists` says whether the target existed when it was last
    /// checked.
    pub(super) fn persist(&mut self, how: Replace, exists: bool) -> Result<(), Cause> {
        self.persist_as(how, exists, None)
    }

    /// Replaces the file `old` at the target's name. Fails with [`Cause::ResolveAgain`] if the name
    /// no longer refers to `old`.
    pub(super) fn persist_over(&mut self, old: FileId) -> Result<(), Cause> {
        self.persist_as(Replace::Yes, true, Some(old))
    }

    fn persist_as(&mut self, how: Replace, exists: bool, old: Option<FileId>) -> Result<(), Cause> {
        const MAX_ATTEMPTS: usize = 40;
        if self.target.temp_name.is_none() && (how == Replace::No || !exists) {
            match self.link(self.target.get()) {
                Err(cause) if cause.is(OsError::Exists) && how == Replace::Yes => {}
                linked => return linked,
            }
        }
        let name = match &self.target.temp_name {
            Some(name) => name,
            // `linkat` cannot replace an existing entry, so link the file to a temporary name and
            // rename that.
            None => {
                let name = TempName::new();
                self.link(self.target.get().temporary(&name))?;
                self.target.temp_name.insert(name)
            }
        };
        let to = self.target.entry.get();
        let from = to.temporary(name);
        let rename = || {
            from.apply_with(&to, |dir, _| {
                if old.is_some() && old != to.dentry().peek().ok().map(|there| there.id) {
                    return Err(Cause::ResolveAgain);
                }
                // If the old file has since been moved or removed, the rename creates a new entry,
                // which must be charged to the quota.
                let quotas = to.dentry().restrictions().quotas();
                let is_new = exists && quotas.counts(Meter::Names) && to.dentry().peek().is_err();
                let mut entry = quotas.reserve(Meter::Names, is_new.into())?;
                rename_locked((from.dentry(), dir), (to.dentry(), dir), how, how)?;
                entry.spend(1);
                Ok(())
            })
        };
        let is_settled = |result: &Result<(), Cause>| !matches!(result, Err(Cause::ResolveAgain));
        let mut attempts = std::iter::repeat_with(rename).take(MAX_ATTEMPTS);
        attempts.find(is_settled).unwrap_or(Err(Cause::ResolveAgain))?;
        self.target.temp_name = None;
        Ok(())
    }

    /// Gives the `O_TMPFILE` file the name `at`. The file's space is already charged to `max_usage`.
    fn link(&self, at: Authorized<'_>) -> Result<(), Cause> {
        let _change = self.quotas.quotas.begin(Meter::Usage);
        at.apply(|dir, name| {
            let mut state = self.quotas.tracked.as_ref().map(|tracked| tracked.lock());
            self.file.link(dir.destination(name)?)?;
            state.iter_mut().for_each(|state| state.set_named(&self.quotas.quotas));
            Ok::<_, io::Error>(())
        })
    }
}

/// Opens `name` to read its extended attributes. Returns `None` if the file is gone or this process
/// may not access it.
fn open_for_xattrs(dir: &dyn backend::Dir, name: &[u8]) -> io::Result<Option<Box<dyn Node>>> {
    let opened = match dir.open_file(name, Open::READ) {
        Err(error) if error.is(OsError::Access) => dir.pin(name),
        opened => opened.map(|file| file as Box<dyn Node>),
    };
    match opened {
        Err(error) if error.is(OsError::NoEntry) || error.is(OsError::Access) => Ok(None),
        Err(LookupError::ResolveAgain) => Ok(None),
        Err(LookupError::Os(error)) => Err(error),
        Ok(node) => Ok(Some(node)),
    }
}

/// Copies the `user.*` attributes, and the security labels that this process may set. Capabilities
/// and integrity hashes apply to the old contents, so they are not copied.
fn copy_xattrs(from: &dyn Node, to: &dyn Node) -> io::Result<()> {
    const LABELS: [&[u8]; 4] =
        [b"security.selinux", b"security.SMACK64", b"com.apple.quarantine", b"com.apple.metadata:"];
    let names = match from.list_xattrs() {
        // There is nothing to copy if the filesystem has no extended attributes, or if they cannot
        // be read. `ENOENT` means that `from` is an `O_PATH` descriptor and `/proc` is not mounted.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::Unsupported | io::ErrorKind::NotFound) =>
        {
            return Ok(());
        }
        listed => listed?,
    };
    let copy =
        |name: &[u8]| from.get_xattr(name)?.map_or(Ok(()), |value| to.set_xattr(name, &value));
    if names.iter().any(|name| name.starts_with(b"user.")) {
        // Setting a `user.*` attribute needs write permission, which the final mode may lack.
        to.set_permissions(Permissions::from_mode(0o600))?;
    }
    for name in &names {
        if name.starts_with(b"user.") {
            copy(name)
                .map_err(|error| with_context("its extended attributes cannot be kept", error))?;
        } else if LABELS.iter().any(|label| name.starts_with(label)) {
            let _ = copy(name);
        }
    }
    Ok(())
}

/// Gives `to` the access ACL of `from`, or none if `from` has none.
/// See <https://man7.org/linux/man-pages/man5/acl.5.html>.
fn copy_acl(from: &dyn Node, to: &dyn Node) -> io::Result<()> {
    const NAME: &[u8] = b"system.posix_acl_access";
    match from.get_xattr(NAME) {
        Ok(Some(acl)) => to.set_xattr(NAME, &acl),
        // The new file may have inherited an ACL from its directory.
        Ok(None) => to.remove_xattr(NAME).map(drop),
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
        Err(error) => Err(error),
    }
}
