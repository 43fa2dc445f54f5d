//! Reading and setting an inode's owner, ACLs and extended attributes together, as `cp -a` does,
//! and making the result durable.

use std::io;

use super::{Attribute, Reader, Xattr};
use crate::error::Cause;
use crate::metadata::Timestamp;
use crate::vfs::backend::Node;
use crate::vfs::policy::Quotas;
use crate::vfs::resolve::{Reading, Writing};
use crate::vfs::{Context, Dentry};
use crate::{ErrorKind, FileTimes, FileType, Metadata, Permissions};

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
/// File capabilities give a program privileges, as setuid does. So this attribute is compared and
/// removed, but never set.
const CAPABILITY: &[u8] = b"security.capability";
/// The kernel computes these attributes from the file itself, so they are not read or restored.
const DERIVED: [&[u8]; 2] = [b"security.evm", b"security.ima"];

/// Extended attributes of every namespace, ACLs included, in the byte order of their names.
pub(crate) type XattrList = Vec<(Vec<u8>, Vec<u8>)>;

/// The metadata that a snapshot records for an inode, besides its type and mode.
#[derive(Clone, Debug)]
pub(crate) struct Attributes {
    pub(crate) modified: Timestamp,
    /// The user and group IDs, or `None` on an in-memory volume, which has no owners.
    pub(crate) owner: Option<(u32, u32)>,
    pub(crate) xattrs: XattrList,
}

impl Attributes {
    pub(crate) fn new(found: &Metadata, xattrs: XattrList) -> Self {
        let owner = (cfg!(unix) && found.id.volume == 0).then_some((found.uid, found.gid));
        Self { modified: found.modified, owner, xattrs }
    }

    /// Compares everything except the modification time. An owner or a security label that only one
    /// side has does not count as a difference.
    pub(crate) fn is_equivalent(&self, other: &Self) -> bool {
        let covers = |a: &Self, b: &Self| {
            a.xattrs.iter().all(|(name, value)| match value_of(&b.xattrs, name) {
                Some(other) => other == value,
                None => is_label(name),
            })
        };
        self.owner.zip(other.owner).is_none_or(|(a, b)| a == b)
            && covers(self, other)
            && covers(other, self)
    }
}

/// Returns whether `name` is a security module's label. Such a module labels every file, and a
/// label can be changed but not removed.
fn is_label(name: &[u8]) -> bool {
    name.starts_with(b"security.") && name != CAPABILITY
}

fn value_of<'a>(xattrs: &'a XattrList, name: &[u8]) -> Option<&'a [u8]> {
    let index = xattrs.binary_search_by(|(other, _)| (**other).cmp(name)).ok()?;
    Some(&xattrs[index].1)
}

fn read_xattrs(node: &dyn Node) -> io::Result<XattrList> {
    let mut names = match node.list_xattrs() {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Vec::new(),
        names => names?,
    };
    names.retain(|name| !DERIVED.contains(&&**name));
    names.sort_unstable();
    let with_value = |name: Vec<u8>| Ok(node.get_xattr(&name)?.map(|value| (name, value)));
    names.into_iter().map(with_value).filter_map(Result::transpose).collect()
}

/// Returns whether setting an attribute succeeded. The result is `Ok(false)` if the user lacks the
/// privilege or the filesystem cannot store the value. Other errors are passed on.
fn is_granted(result: Result<(), impl Into<Cause>>) -> Result<bool, Cause> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match result.map_err(Into::into) {
        Err(cause) if matches!(cause.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(false)
        }
        result => result.map(|()| true),
    }
}

impl Reader {
    pub(crate) fn xattrs(&self) -> io::Result<XattrList> {
        read_xattrs(&*self.0.file)
    }

    /// Makes the next write to the file through `mmap` update the file's `ctime`. Such a write
    /// updates the `ctime` only if the page is clean, so this starts writeback of the dirty pages
    /// with `sync_file_range`. Returns whether that call succeeded.
    #[cfg(target_os = "linux")]
    #[expect(unsafe_code, reason = "rustix has no sync_file_range")]
    pub(crate) fn write_protect_mappings(&self) -> bool {
        use std::os::fd::AsRawFd;
        let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
        // SAFETY: the call takes no pointer, and the descriptor is open.
        let start = |fd| unsafe { libc::sync_file_range(fd, 0, 0, flags) };
        self.0.file.host().is_some_and(|file| start(file.file.as_raw_fd()) == 0)
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn write_protect_mappings(&self) -> bool {
        false
    }
}

/// The result of [`Context::set_attributes`].
pub(crate) struct Preserved {
    /// The mode that was actually set.
    pub(crate) permissions: Permissions,
    pub(crate) is_complete: bool,
}

impl Context<'_> {
    /// Calls `work` on the entry at `path`, without following a symlink in the last component.
    pub(crate) fn on_entry_at<T>(
        &self,
        path: &std::path::Path,
        work: impl Fn(&Dentry<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        self.retry(|| work(&self.entry(self.at(path))?.as_dentry()))
    }

    /// Reads all of an entry's extended attributes. A symlink's are not read, since it can have no
    /// ACL and no `user.*` attribute.
    pub(crate) fn read_xattrs(
        &self,
        dentry: &Dentry<'_>,
        file_type: FileType,
    ) -> Result<XattrList, Cause> {
        match file_type {
            _ if cfg!(windows) => Ok(Vec::new()),
            FileType::Symlink => Ok(Vec::new()),
            FileType::File | FileType::Dir => Ok(self.open_reader(dentry.into())?.xattrs()?),
            // Only Linux has `O_PATH`, which is needed to read a special file's attributes without
            // opening it.
            _ if cfg!(any(not(target_os = "linux"), beneath_portable)) => Ok(Vec::new()),
            _ => Ok(read_xattrs(&*dentry.authorize(Reading, file_type)?.pin()?)?),
        }
    }

    /// Sets the owner, extended attributes, mode and modification time of the inode at `dentry`,
    /// whose current metadata is `live`.
    ///
    /// No user gains access by a partial failure. If the group or the ACL cannot be set, the mode
    /// loses the bits that would then apply to different users than intended.
    pub(crate) fn set_attributes(
        &self,
        dentry: &Dentry<'_>,
        live: &Metadata,
        permissions: Permissions,
        wanted: Option<&Attributes>,
        modified: Option<Timestamp>,
    ) -> Result<Preserved, Cause> {
        self.begin_change();
        let node = match live.is_symlink() {
            true if cfg!(windows) => return Ok(Preserved { permissions, is_complete: true }),
            true => dentry
                .authorize(Writing, FileType::Symlink)?
                .apply(|dir, name| dir.pin_entry(name))?,
            false => dentry.pin_for_change()?.0,
        };
        let found = node.metadata()?;
        if found.id != live.id || (found.nlink > live.nlink && !found.is_dir()) {
            return Err(Cause::ResolveAgain);
        }
        dentry.check_links(&found)?;
        let mut change = Preserving { node: &*node, found, is_private: false, is_complete: true };
        let mut mode = permissions.safe_for(live.file_type).mode();
        if let Some(wanted) = wanted {
            let has_group = change.set_owner(wanted)?;
            let has_acl = live.is_symlink()
                || change.set_xattrs(wanted, has_group, dentry.restrictions().quotas())?;
            if !has_acl {
                mode &= !0o077;
            } else if !has_group {
                let common = mode & (mode >> 3) & 0o007;
                mode = (mode & !0o077) | (common << 3) | common;
            }
        }
        let granted = Permissions::from_mode(mode);
        if !live.is_symlink() && (change.is_private || change.found.permissions != granted) {
            node.set_permissions(granted)?;
        }
        if let Some(modified) = modified.and_then(|time| time.to_system().ok()) {
            let times = Attribute::Times(FileTimes::new().set_modified(modified));
            is_granted(times.set_on(&*node, live.file_type))?;
        }
        let is_complete = change.is_complete && granted == permissions;
        Ok(Preserved { permissions: granted, is_complete })
    }

    /// Creates a FIFO with mode 600.
    pub(crate) fn mkfifo(&self, dentry: &Dentry<'_>) -> Result<(), Cause> {
        let authorized = dentry.authorize_create(FileType::Fifo)?;
        let create = || {
            super::usage::creating(&authorized, |dir, name| match (dir.host(), name) {
                #[cfg(target_os = "linux")]
                (Some(dir), name) if crate::vfs::path::is_name(name) && !name.contains(&b'/') => {
                    let made = rustix::fs::mkfifoat(dir.dir(), name, 0o600.into());
                    Ok(made.map_err(io::Error::from)?)
                }
                _ => Err(Cause::new(ErrorKind::SpecialFile, "a FIFO cannot be made here")),
            })
        };
        let change = crate::vfs::guard::GuardedChange::Create(FileType::Fifo);
        crate::vfs::guard::change(dentry, change, || dentry.restrictions().quotas().create(create))
    }

    /// Syncs the regular file at `dentry`, and not its directory. Does nothing for another type of
    /// entry, or for a file that this process may not open.
    pub(crate) fn fsync_file(&self, dentry: &Dentry<'_>) -> Result<(), Cause> {
        if !cfg!(unix) || !dentry.peek()?.is_file() {
            return Ok(());
        }
        match self.open_reader(dentry.into()) {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(()),
            opened => Ok(opened?.0.file.sync_all()?),
        }
    }

    /// Makes the creation, change or removal of an entry durable, by calling `fsync` on the entry
    /// (if it exists) and on its directory.
    pub(crate) fn fsync_entry(&self, dentry: &Dentry<'_>) -> Result<(), Cause> {
        let file_type = dentry.peek().ok().map(|found| found.file_type);
        if cfg!(unix) && matches!(file_type, Some(FileType::File | FileType::Dir)) {
            self.open_reader(dentry.into())?.0.file.sync_all()?;
        }
        let authorized = dentry.authorize(Writing, file_type.unwrap_or(FileType::File))?;
        Ok(authorized.parent_dir().sync()?)
    }

    /// Calls `syncfs` on the filesystem of `dir`. Returns `false` if the platform or backend has no
    /// `syncfs`.
    pub(crate) fn syncfs(&self, dir: &Dentry<'_>) -> Result<bool, Cause> {
        match self.open_reader(dir.into())?.0.file.host() {
            #[cfg(target_os = "linux")]
            Some(dir) => {
                Ok(rustix::fs::syncfs(&dir.file).map(|()| true).map_err(io::Error::from)?)
            }
            _ => Ok(false),
        }
    }
}

/// One inode whose attributes are being set.
struct Preserving<'a> {
    node: &'a dyn Node,
    found: Metadata,
    is_private: bool,
    is_complete: bool,
}

impl Preserving<'_> {
    /// Restricts the mode to the owner, so that no mixture of old and new attributes gives anyone
    /// else access. The owner gets read and write permission, which `user.*` attributes require.
    fn make_private(&mut self) -> io::Result<()> {
        if self.found.is_symlink() || std::mem::replace(&mut self.is_private, true) {
            return Ok(());
        }
        let mode = if self.found.is_dir() { 0o700 } else { 0o600 };
        self.node.set_permissions(Permissions::from_mode(mode))
    }

    /// Sets the owner and group where permitted. Returns whether the inode now has the wanted
    /// group.
    fn set_owner(&mut self, wanted: &Attributes) -> Result<bool, Cause> {
        let owners = wanted.owner.zip(Attributes::new(&self.found, Vec::new()).owner);
        let Some(((uid, gid), (_, live_gid))) = owners.filter(|(a, b)| a != b) else {
            return Ok(true);
        };
        self.make_private()?;
        if is_granted(self.node.set_owner(Some(uid), Some(gid)))? {
            return Ok(true);
        }
        self.is_complete = false;
        Ok(gid == live_gid || is_granted(self.node.set_owner(None, Some(gid)))?)
    }

    /// Sets the extended attributes where permitted. Returns whether the inode now has the wanted
    /// access ACL. The ACL is not set unless `has_group` is true, since its entry for the owning
    /// group would apply to the wrong group.
    fn set_xattrs(
        &mut self,
        wanted: &Attributes,
        has_group: bool,
        quotas: &Quotas,
    ) -> Result<bool, Cause> {
        let mut live = read_xattrs(self.node);
        if !live.as_ref().is_ok_and(|live| *live == wanted.xattrs) {
            self.make_private()?;
            live = read_xattrs(self.node);
        }
        let (live, mut has_acl) = (live?, true);
        for (name, _) in &live {
            if value_of(&wanted.xattrs, name).is_none() && !is_label(name) {
                let is_removed = is_granted(self.node.remove_xattr(name).map(drop))?;
                self.is_complete &= is_removed;
                has_acl &= is_removed || name != ACCESS_ACL;
            }
        }
        // Set the ACL last, since setting it changes the mode too.
        let (acl, others): (Vec<_>, Vec<_>) =
            wanted.xattrs.iter().partition(|(name, _)| name == ACCESS_ACL);
        for (name, value) in others.into_iter().chain(acl) {
            let is_set = match &**name {
                ACCESS_ACL if !has_group => false,
                _ if value_of(&live, name) == Some(value) => true,
                _ if name.starts_with(b"user.") => {
                    is_granted(Xattr::Set(name, value).apply(self.node, quotas))?
                }
                // In memory (`volume != 0`), set no attribute outside `user.*`, because an ACL or a
                // capability would be stored but not enforced. Leaving one out makes the result
                // incomplete, unless it is a security label.
                _ if self.found.id.volume != 0 => is_label(name),
                CAPABILITY => false,
                _ => is_granted(self.node.set_xattr(name, value))?,
            };
            self.is_complete &= is_set;
            has_acl &= is_set || name != ACCESS_ACL;
        }
        Ok(has_acl)
    }
}
