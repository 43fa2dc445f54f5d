//! Passes each FUSE request to the [`Server`], and sends the reply.
//!
//! The kernel keeps file locks itself. It sends each `write` at once, and turns `O_SYNC`, `O_DSYNC`
//! and `msync` into `fsync` requests.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FopenFlags, Generation, INodeNo, LockOwner,
    OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};

use super::server::{Changes, Result, Server};

/// The kernel may cache no name and no attribute, because other handles change the same tree.
const TTL: &Duration = &Duration::ZERO;

/// Without this flag `close` waits for the server, which hangs a serving process as it exits.
const NO_FLUSH: FopenFlags = FopenFlags::FOPEN_NOFLUSH;

/// Holds `None` once the directory is no longer served.
pub(super) struct Filesystem(pub(super) Arc<Mutex<Option<Server>>>);

impl Filesystem {
    fn with<T>(&self, work: impl FnOnce(&mut Server) -> Result<T>) -> Result<T, Errno> {
        let mut server = self.0.lock().map_err(|_| Errno::EIO)?;
        work(server.as_mut().ok_or(Errno::ENOTCONN)?).map_err(|failure| failure.0)
    }

    fn empty(&self, reply: ReplyEmpty, work: impl FnOnce(&mut Server) -> Result<()>) {
        match self.with(work) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn entry(&self, reply: ReplyEntry, work: impl FnOnce(&mut Server) -> Result<FileAttr>) {
        match self.with(work) {
            Ok(attr) => reply.entry(TTL, &attr, Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn attr(&self, reply: ReplyAttr, work: impl FnOnce(&mut Server) -> Result<FileAttr>) {
        match self.with(work) {
            Ok(attr) => reply.attr(TTL, &attr),
            Err(errno) => reply.error(errno),
        }
    }

    fn data(&self, reply: ReplyData, work: impl FnOnce(&mut Server) -> Result<Vec<u8>>) {
        match self.with(work) {
            Ok(data) => reply.data(&data),
            Err(errno) => reply.error(errno),
        }
    }

    fn opened(&self, reply: ReplyOpen, work: impl FnOnce(&mut Server) -> Result<FileHandle>) {
        match self.with(work) {
            Ok(handle) => reply.opened(handle, NO_FLUSH),
            Err(errno) => reply.error(errno),
        }
    }

    fn xattr(
        &self,
        size: u32,
        reply: ReplyXattr,
        work: impl FnOnce(&mut Server) -> Result<Vec<u8>>,
    ) {
        match self.with(work) {
            Ok(data) if size == 0 => reply.size(data.len() as u32),
            Ok(data) if data.len() <= size as usize => reply.data(&data),
            Ok(_) => reply.error(Errno::ERANGE),
            Err(errno) => reply.error(errno),
        }
    }
}

/// Only the `user` namespace of extended attributes is served.
fn user_xattr(name: &OsStr) -> Result<&OsStr> {
    if name.as_bytes().starts_with(b"user.") { Ok(name) } else { Err(Errno::EOPNOTSUPP.into()) }
}

#[rustfmt::skip]
impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &Request, config: &mut fuser::KernelConfig) -> std::io::Result<()> {
        // With this flag, the kernel drops a file's cached pages when another handle has changed the file.
        let added = config.add_capabilities(fuser::InitFlags::FUSE_AUTO_INVAL_DATA);
        added.map_err(|_| std::io::ErrorKind::Unsupported.into())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.entry(reply, |server| server.lookup(parent, name));
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.attr(reply, |server| server.getattr(node));
    }

    fn setattr(
        &self, _: &Request, node: INodeNo, mode: Option<u32>, uid: Option<u32>, gid: Option<u32>,
        size: Option<u64>, accessed: Option<TimeOrNow>, modified: Option<TimeOrNow>,
        _: Option<SystemTime>, handle: Option<FileHandle>, _: Option<SystemTime>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool, reply: ReplyAttr,
    ) {
        let changes = Changes { mode, uid, gid, size, accessed, modified };
        self.attr(reply, |server| server.setattr(node, handle, changes));
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        self.data(reply, |server| {
            Ok(server.sandbox.read_link(server.path(node)?)?.into_os_string().into_encoded_bytes())
        });
    }

    fn mknod(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: u32, _: Owner,
        reply: ReplyEntry,
    ) {
        self.entry(reply, |server| {
            if mode & libc::S_IFMT != libc::S_IFREG {
                return Err(Errno::EPERM.into());
            }
            let (attr, handle) = server.create(parent, name, mode, libc::O_RDONLY)?;
            server.release(attr.ino, handle);
            Ok(attr)
        });
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner, reply: ReplyEntry) {
        self.entry(reply, |server| server.mkdir(parent, name, mode));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.empty(reply, |server| server.remove(parent, name, |ws, path| ws.remove_file(path)));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.empty(reply, |server| server.remove(parent, name, |ws, path| ws.remove_dir(path)));
    }

    fn symlink(&self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        self.entry(reply, |server| {
            server.sandbox.symlink(target, server.child(parent, name)?)?;
            server.lookup(parent, name)
        });
    }

    fn rename(
        &self, _: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        self.empty(reply, |server| server.rename((parent, name), (new_parent, new_name), flags.bits()));
    }

    fn link(&self, _: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.entry(reply, |server| {
            server.sandbox.hard_link(server.path(node)?, server.child(parent, name)?)?;
            server.lookup(parent, name)
        });
    }

    fn open(&self, _: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.opened(reply, |server| server.open(node, flags.0));
    }

    fn create(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, flags: i32, _: bool, _: Owner,
        reply: ReplyCreate,
    ) {
        match self.with(|server| server.create(parent, name, mode, flags)) {
            Ok((attr, handle)) => reply.created(TTL, &attr, Generation(0), handle, NO_FLUSH),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(
        &self, _: &Request, node: INodeNo, handle: FileHandle, offset: u64, size: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        self.data(reply, |server| {
            // The kernel treats a short reply as the end of the file, so read until the buffer is
            // full.
            let (file, mut data, mut filled) = (server.file(node, handle)?, vec![0; size as usize], 0);
            while filled < data.len() {
                match file.read_at(&mut data[filled..], offset + filled as u64)? {
                    0 => data.truncate(filled),
                    count => filled += count,
                }
            }
            Ok(data)
        });
    }

    fn write(
        &self, _: &Request, node: INodeNo, handle: FileHandle, offset: u64, data: &[u8],
        flags: WriteFlags, opened: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let written = self.with(|server| {
            let file = server.file(node, handle)?;
            // The kernel does not retry a short write of mapped pages.
            Ok(match flags.contains(WriteFlags::FUSE_WRITE_CACHE) {
                true => file.write_all_at(data, offset).map(|()| data.len())?,
                false if opened.0 & libc::O_APPEND != 0 => server.append(node, handle, data)?,
                false => file.write_at(data, offset)?,
            })
        });
        match written {
            Ok(count) => reply.written(count as u32),
            Err(errno) => reply.error(errno),
        }
    }

    fn fallocate(
        &self, _: &Request, node: INodeNo, handle: FileHandle, offset: u64, len: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        self.empty(reply, |server| match mode {
            0 => Ok(server.file(node, handle)?.allocate(offset, len)?),
            _ => Err(Errno::EOPNOTSUPP.into()),
        });
    }

    fn fsync(&self, _: &Request, node: INodeNo, handle: FileHandle, only_data: bool, reply: ReplyEmpty) {
        self.empty(reply, |server| {
            let file = server.file(node, handle)?;
            Ok(if only_data { file.sync_data() } else { file.sync_all() }?)
        });
    }

    fn release(
        &self, _: &Request, node: INodeNo, handle: FileHandle, _: OpenFlags, _: Option<LockOwner>, _: bool,
        reply: ReplyEmpty,
    ) {
        if let Ok(Some(server)) = self.0.lock().as_deref_mut() {
            server.release(node, handle);
        }
        reply.ok();
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.opened(reply, |server| Ok(server.new_handle()));
    }

    fn readdir(&self, _: &Request, node: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let filled = self.with(|server| {
            let mut entries = (offset + 1..).zip(server.list(node, handle, offset)?);
            Ok(entries.any(|(next, (node, kind, name))| reply.add(*node, next, *kind, name)))
        });
        match filled {
            Ok(_) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn fsyncdir(&self, _: &Request, node: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.empty(reply, |server| Ok(server.sandbox.open(server.path(node)?)?.sync_all()?));
    }

    fn releasedir(&self, request: &Request, node: INodeNo, handle: FileHandle, flags: OpenFlags, reply: ReplyEmpty) {
        self.release(request, node, handle, flags, None, false, reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.with(|server| Ok(server.space()?.map(|bytes| bytes / 4096))) {
            Ok([all, free]) => reply.statfs(all, free, free, all, free, 4096, 255, 4096),
            Err(errno) => reply.error(errno),
        }
    }

    fn setxattr(&self, _: &Request, node: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32, reply: ReplyEmpty) {
        self.empty(reply, |server| {
            let (path, name) = (server.path(node)?, user_xattr(name)?);
            match (flags, flags != 0 && server.sandbox.get_xattr(&path, name)?.is_some()) {
                (libc::XATTR_CREATE, true) => Err(Errno::EEXIST.into()),
                (libc::XATTR_REPLACE, false) => Err(Errno::ENODATA.into()),
                _ => Ok(server.sandbox.set_xattr(path, name, value)?),
            }
        });
    }

    fn getxattr(&self, _: &Request, node: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        self.xattr(size, reply, |server| {
            let name = user_xattr(name)?;
            Ok(server.sandbox.get_xattr(server.path(node)?, name)?.ok_or(Errno::ENODATA)?)
        });
    }

    fn listxattr(&self, _: &Request, node: INodeNo, size: u32, reply: ReplyXattr) {
        self.xattr(size, reply, |server| {
            if !matches!(server.getattr(node)?.kind, fuser::FileType::RegularFile | fuser::FileType::Directory) {
                return Ok(Vec::new());
            }
            let names = server.sandbox.list_xattr(server.path(node)?)?;
            let served = names.iter().filter(|name| user_xattr(name).is_ok());
            Ok(served.flat_map(|name| [name.as_bytes(), b"\0"].concat()).collect())
        });
    }

    fn removexattr(&self, _: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.empty(reply, |server| Ok(server.sandbox.remove_xattr(server.path(node)?, user_xattr(name)?)?));
    }
}
