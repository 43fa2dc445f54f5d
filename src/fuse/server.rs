//! Performs each FUSE request as calls on a sandbox.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fuser::{Errno, FileAttr, FileHandle, INodeNo, TimeOrNow};
use rustix::process::{getegid, geteuid};

use super::nodes::Nodes;
use super::writers::Writer;
use crate::memory::without_umask;
use crate::metadata::Timestamp;
use crate::tree::Owner;
use crate::{
    Clock, DirBuilder, Error, ErrorKind, File, FileTimes, FileType, Metadata, OpenOptions,
    Permissions, Sandbox,
};

/// The errno with which a request fails.
pub(super) struct FuseError(pub(super) Errno);

pub(super) type Result<T, E = FuseError> = std::result::Result<T, E>;

impl From<Errno> for FuseError {
    fn from(errno: Errno) -> Self {
        Self(errno)
    }
}

impl From<Error> for FuseError {
    fn from(error: Error) -> Self {
        io::Error::from(error).into()
    }
}

impl From<io::Error> for FuseError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        let own = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()).map(Error::kind);
        Self(match (crate::raw_os_error(&error), own, error.kind()) {
            // After one `ENOSYS`, the kernel would never send that kind of request again.
            (Some(libc::ENOSYS), ..) | (None, _, Unsupported) => Errno::EOPNOTSUPP,
            (Some(errno), ..) => Errno::from_i32(errno),
            (_, Some(ErrorKind::InvalidPath), _) => Errno::ENAMETOOLONG,
            (.., NotFound) => Errno::ENOENT,
            (.., PermissionDenied) => Errno::EACCES,
            (.., ReadOnlyFilesystem) => Errno::EROFS,
            (.., QuotaExceeded) => Errno::EDQUOT,
            (.., StorageFull) => Errno::ENOSPC,
            (.., FileTooLarge) => Errno::EFBIG,
            (.., AlreadyExists) => Errno::EEXIST,
            (.., CrossesDevices) => Errno::EXDEV,
            (.., ResourceBusy) => Errno::EBUSY,
            (.., InvalidInput) => Errno::EINVAL,
            (.., Interrupted) => Errno::EINTR,
            _ => Errno::EIO,
        })
    }
}

/// What one `setattr` request changes.
pub(super) struct Changes {
    pub(super) mode: Option<u32>,
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
    pub(super) size: Option<u64>,
    pub(super) accessed: Option<TimeOrNow>,
    pub(super) modified: Option<TimeOrNow>,
}

pub(super) type Listed = (INodeNo, fuser::FileType, OsString);

struct OpenFile {
    file: File,
    appends: bool,
    _writer: Option<Writer>,
}

/// Whether to open the backend's file for appending. A file that can be read can also be mapped, and
/// mapped pages are written at their offsets.
fn appends(flags: i32) -> bool {
    flags & (libc::O_ACCMODE | libc::O_APPEND) == libc::O_WRONLY | libc::O_APPEND
}

pub(super) struct Server {
    pub(super) sandbox: Sandbox,
    clock: Option<Clock>,
    nodes: Nodes,
    /// The open files, by inode and then by handle.
    files: BTreeMap<(u64, u64), OpenFile>,
    /// What each open directory held when it was last read from the start.
    listings: HashMap<FileHandle, Vec<Listed>>,
    last_handle: u64,
    /// The owner of the files in memory, and this process's user. The server reports the second
    /// wherever a file has the first.
    owners: [Owner; 2],
}

impl Server {
    pub(super) fn new(sandbox: &Sandbox) -> Self {
        let process = Owner { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        Self {
            // The kernel resolves symlinks before it sends a request, so a symlink in a path here
            // means that another handle has replaced an entry.
            sandbox: sandbox.no_symlinks(),
            clock: sandbox.volumes.clock(),
            nodes: Nodes::new(),
            files: BTreeMap::new(),
            listings: HashMap::new(),
            last_handle: 0,
            owners: [sandbox.volumes.user().unwrap_or(process), process],
        }
    }

    /// Returns the node's path, or `ESTALE` if another handle has put something else there.
    pub(super) fn path(&self, node: INodeNo) -> Result<PathBuf> {
        if node == INodeNo::ROOT { Ok(".".into()) } else { Ok(self.find(node)?.0) }
    }

    fn find(&self, node: INodeNo) -> Result<(PathBuf, Metadata)> {
        let path = self.nodes.path(node)?;
        let found = self.sandbox.symlink_metadata(&path)?;
        if self.nodes.id(node).is_some_and(|id| id != found.id) {
            Err(Errno::ESTALE.into())
        } else {
            Ok((path, found))
        }
    }

    pub(super) fn child(&self, parent: INodeNo, name: &OsStr) -> Result<PathBuf> {
        Ok(if parent == INodeNo::ROOT { name.into() } else { self.path(parent)?.join(name) })
    }

    pub(super) fn file(&self, node: INodeNo, handle: FileHandle) -> Result<&File> {
        Ok(&self.files.get(&(node.0, handle.0)).ok_or(Errno::EBADF)?.file)
    }

    /// Writes at the file's real end. The offset that the kernel sends may be stale, since other
    /// handles can append to the file.
    pub(super) fn append(&self, node: INodeNo, handle: FileHandle, data: &[u8]) -> Result<usize> {
        let OpenFile { file, appends, .. } =
            self.files.get(&(node.0, handle.0)).ok_or(Errno::EBADF)?;
        Ok(if *appends {
            io::Write::write(&mut &*file, data)
        } else {
            file.write_at(data, file.metadata()?.len)
        }?)
    }

    /// Returns any open file of `node`. Unlike a path, it still works after the file is unlinked.
    fn any_file(&self, node: INodeNo) -> Option<&File> {
        self.files.range((node.0, 0)..=(node.0, u64::MAX)).next().map(|(_, open)| &open.file)
    }

    pub(super) fn new_handle(&mut self) -> FileHandle {
        self.last_handle += 1;
        FileHandle(self.last_handle)
    }

    fn keep(&mut self, node: INodeNo, file: File, flags: i32) -> Result<FileHandle> {
        let written = self.nodes.id(node).filter(|_| flags & libc::O_ACCMODE != libc::O_RDONLY);
        let _writer = written.map(|id| Writer::claim(id).ok_or(Errno::EBUSY)).transpose()?;
        let handle = self.new_handle();
        self.files.insert((node.0, handle.0), OpenFile { file, appends: appends(flags), _writer });
        Ok(handle)
    }

    pub(super) fn release(&mut self, node: INodeNo, handle: FileHandle) {
        self.files.remove(&(node.0, handle.0));
        self.listings.remove(&handle);
    }

    fn attr(&self, ino: INodeNo, found: &Metadata) -> FileAttr {
        let time = |time: Timestamp| time.to_system().unwrap_or(SystemTime::UNIX_EPOCH);
        let [stored, shown] = self.owners;
        FileAttr {
            ino,
            size: found.len,
            blocks: found.blocks,
            atime: time(found.accessed),
            mtime: time(found.modified),
            ctime: time(found.changed.unwrap_or(found.modified)),
            crtime: time(found.created.unwrap_or(found.modified)),
            kind: kind(found.file_type),
            perm: found.permissions.mode() as u16,
            nlink: found.nlink.try_into().unwrap_or(u32::MAX),
            uid: if found.uid == stored.uid { shown.uid } else { found.uid },
            gid: if found.gid == stored.gid { shown.gid } else { found.gid },
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }

    pub(super) fn lookup(&mut self, parent: INodeNo, name: &OsStr) -> Result<FileAttr> {
        let found = self.sandbox.symlink_metadata(self.child(parent, name)?);
        let found = found.inspect_err(|error| {
            if error.kind() == ErrorKind::NotFound {
                self.nodes.unname(parent, name);
            }
        })?;
        let node = self.nodes.name(parent, name, found.id);
        Ok(self.attr(node, &found))
    }

    pub(super) fn getattr(&self, node: INodeNo) -> Result<FileAttr> {
        let found = match self.any_file(node) {
            Some(file) => file.metadata()?,
            None => self.find(node)?.1,
        };
        Ok(self.attr(node, &found))
    }

    pub(super) fn setattr(
        &self,
        node: INodeNo,
        handle: Option<FileHandle>,
        changes: Changes,
    ) -> Result<FileAttr> {
        let Changes { mode, uid, gid, size, accessed, modified } = changes;
        let (sandbox, [stored, shown]) = (&self.sandbox, self.owners);
        let unnamed = self.any_file(node).filter(|_| self.path(node).is_err());
        if uid.or(gid).is_some() {
            let uid = uid.map(|uid| if uid == shown.uid { stored.uid } else { uid });
            let gid = gid.map(|gid| if gid == shown.gid { stored.gid } else { gid });
            match unnamed {
                Some(file) => file.chown(uid, gid)?,
                None => sandbox.lchown(self.path(node)?, uid, gid)?,
            }
        }
        match (size, handle.and_then(|handle| self.file(node, handle).ok())) {
            (Some(size), Some(file)) => file.set_len(size)?,
            (Some(size), None) => {
                sandbox
                    .open_with(self.path(node)?, OpenOptions::new().write(true))?
                    .set_len(size)?;
            }
            (None, _) => {}
        }
        match (mode.map(|mode| Permissions::from_mode(mode & 0o7777)), unnamed) {
            (Some(mode), Some(file)) => file.set_permissions(mode)?,
            (Some(mode), None) => sandbox.set_permissions(self.path(node)?, mode)?,
            (None, _) => {}
        }
        // A truncation has set the time already.
        if size.is_none() && (accessed.is_some() || modified.is_some()) {
            let time = |time| match time {
                TimeOrNow::SpecificTime(time) => time,
                TimeOrNow::Now => self.clock.as_ref().map_or_else(SystemTime::now, Clock::now),
            };
            let times = FileTimes { accessed: accessed.map(time), modified: modified.map(time) };
            match unnamed {
                Some(file) => file.set_times(times)?,
                None => sandbox.set_symlink_times(self.path(node)?, times)?,
            }
        }
        self.getattr(node)
    }

    pub(super) fn open(&mut self, node: INodeNo, flags: i32) -> Result<FileHandle> {
        let mode = flags & libc::O_ACCMODE;
        let mut options = OpenOptions::new();
        options.read(mode != libc::O_WRONLY).write(mode != libc::O_RDONLY).append(appends(flags));
        match (self.path(node), self.any_file(node)) {
            (Ok(path), _) => self.keep(node, self.sandbox.open_with(path, &options)?, flags),
            // An unlinked file is being reopened through `/dev/fd`. Duplicate an open file, which
            // keeps that file's access mode whatever `flags` asks for.
            (Err(_), Some(file)) => self.keep(node, file.try_clone()?, flags & !libc::O_APPEND),
            (Err(failure), None) => Err(failure),
        }
    }

    /// Creates and opens a file. The kernel has applied the caller's umask to `mode`.
    pub(super) fn create(
        &mut self,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        flags: i32,
    ) -> Result<(FileAttr, FileHandle)> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).append(appends(flags)).create_new(true).mode(mode & 0o777);
        let path = self.child(parent, name)?;
        let file = without_umask(|| self.sandbox.open_with(path, &options))?;
        let mut found = file.metadata()?;
        // On disk, the server's own umask has been applied too. Undo that, since only the caller's
        // umask should count.
        if found.permissions.mode() != mode & 0o777 {
            file.set_permissions(Permissions::from_mode(mode & 0o777))?;
            found = file.metadata()?;
        }
        let node = self.nodes.name(parent, name, found.id);
        Ok((self.attr(node, &found), self.keep(node, file, flags)?))
    }

    pub(super) fn mkdir(&mut self, parent: INodeNo, name: &OsStr, mode: u32) -> Result<FileAttr> {
        let path = self.child(parent, name)?;
        without_umask(|| {
            self.sandbox.create_dir_with(&path, DirBuilder::new().mode(mode & 0o1777))
        })?;
        let made = self.lookup(parent, name)?;
        let wanted = u32::from(made.perm) | mode & 0o1777;
        if wanted == u32::from(made.perm) {
            return Ok(made);
        }
        self.sandbox.set_permissions(path, Permissions::from_mode(wanted))?;
        self.lookup(parent, name)
    }

    /// Calls `remove`, which must remove or replace the entry at the path that it is given, and
    /// updates the nodes.
    pub(super) fn remove(
        &mut self,
        parent: INodeNo,
        name: &OsStr,
        remove: impl FnOnce(&Sandbox, &Path) -> crate::Result<()>,
    ) -> Result<()> {
        let path = self.child(parent, name)?;
        let before = self.sandbox.symlink_metadata(&path).ok();
        remove(&self.sandbox, &path)?;
        self.nodes.unname(parent, name);
        let last = before.filter(|found| found.is_dir() || found.nlink <= 1);
        last.into_iter().for_each(|found| self.nodes.retire(found.id));
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        from: (INodeNo, &OsStr),
        to: (INodeNo, &OsStr),
        flags: u32,
    ) -> Result<()> {
        let source = self.child(from.0, from.1)?;
        match flags {
            0 => self.remove(to.0, to.1, |ws, path| ws.rename(&source, path))?,
            libc::RENAME_NOREPLACE => {
                self.sandbox.rename_noreplace(source, self.child(to.0, to.1)?)?
            }
            _ => return Err(Errno::EINVAL.into()),
        }
        if let Some(id) = self.nodes.unname(from.0, from.1) {
            self.nodes.name(to.0, to.1, id);
        }
        Ok(())
    }

    /// Returns the directory's entries from `offset` on. Offset 0 lists the directory afresh.
    pub(super) fn list(
        &mut self,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
    ) -> Result<&[Listed]> {
        if offset == 0 || !self.listings.contains_key(&handle) {
            let dot = |node, name: &str| (node, fuser::FileType::Directory, name.into());
            let mut listing = vec![dot(node, "."), dot(self.nodes.parent(node), "..")];
            for entry in self.sandbox.read_dir(self.path(node)?)? {
                let entry = entry?;
                let number = match entry.metadata() {
                    Ok(found) => self.nodes.name(node, entry.file_name(), found.id),
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    // FUSE reserves this number for an unknown inode.
                    Err(_) => INodeNo(u32::MAX.into()),
                };
                listing.push((number, kind(entry.file_type()), entry.file_name().to_owned()));
            }
            self.listings.insert(handle, listing);
        }
        Ok(self.listings[&handle].get(offset as usize..).unwrap_or_default())
    }

    /// Returns the filesystem's size and its free space, in bytes.
    pub(super) fn space(&self) -> Result<[u64; 2]> {
        if let Some(space) = self.sandbox.volumes.space() {
            return Ok(space);
        }
        let found = rustix::fs::fstatvfs(crate::ambient::open_root(self.sandbox.root())?.0);
        let found = found.map_err(io::Error::from)?;
        Ok([found.f_blocks, found.f_bavail].map(|blocks| blocks.saturating_mul(found.f_frsize)))
    }
}

fn kind(file_type: FileType) -> fuser::FileType {
    match file_type {
        FileType::File => fuser::FileType::RegularFile,
        FileType::Dir => fuser::FileType::Directory,
        FileType::Symlink => fuser::FileType::Symlink,
        FileType::Fifo => fuser::FileType::NamedPipe,
        FileType::Socket => fuser::FileType::Socket,
        FileType::Device => fuser::FileType::CharDevice,
    }
}
