//! The disk backend's implementation for macOS and Windows, which passes one name at a time to
//! cap-std.
//!
//! `--cfg beneath_portable` selects this module on Linux too, so that most of it can be tested
//! there.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cap_fs_ext::{
    DirExt, FileTypeExt, FollowSymlinks, MetadataExt, OpenOptionsFollowExt, OpenOptionsMaybeDirExt,
    OpenOptionsSyncExt, SystemTimeSpec,
};
use cap_std::fs::{Dir, OpenOptions};

use super::{DiskDir, DiskFile, single, xattr};
use crate::error::OsError;
use crate::metadata::{FileId, Timestamp};
use crate::vfs::backend::{Create, DirRef, Entries, ListedEntry, Node, Open};
use crate::{FileTimes, FileType, Metadata, Permissions};

pub(super) const TAKES_PATHS: bool = false;

fn check_xdev(at: &DiskDir, dev: impl FnOnce() -> io::Result<u64>) -> io::Result<()> {
    if at.is_no_xdev() && dev()? != at.dir().dir_metadata()?.dev() {
        return Err(OsError::CrossDevice.into());
    }
    Ok(())
}

/// Replaces `error` with `ELOOP` if `name` is a symlink, because each platform reports a symlink
/// with a different error.
fn or_link(at: &DiskDir, name: &Path, error: io::Error) -> io::Error {
    match at.dir().symlink_metadata(name) {
        Ok(found) if found.is_symlink() && !OsError::Exists.is(&error) => OsError::Loop.into(),
        _ => error,
    }
}

pub(super) fn open_dir(at: &DiskDir, name: &[u8]) -> io::Result<Dir> {
    let name = single(name)?;
    let dir = at.dir().open_dir_nofollow(&name).map_err(|error| or_link(at, &name, error))?;
    check_xdev(at, || Ok(dir.dir_metadata()?.dev()))?;
    Ok(dir)
}

pub(super) fn open_file(at: &DiskDir, name: &[u8], how: Open) -> io::Result<DiskFile> {
    if name == b"." && how.create == Create::New {
        return Err(OsError::Exists.into());
    }
    let name = single(name)?;
    let mut options = OpenOptions::new();
    options.read(how.read).write(how.write).append(how.append);
    options.create(how.create == Create::IfMissing).create_new(how.create == Create::New);
    // On Windows, `maybe_dir` removes `FILE_SHARE_DELETE`, which would prevent replacing the file
    // while it is open. So set it there only for a directory.
    let is_dir = || at.dir().symlink_metadata(&name).is_ok_and(|found| found.is_dir());
    let maybe_dir = !how.write && (!cfg!(windows) || is_dir());
    options.follow(FollowSymlinks::No).nonblock(true).maybe_dir(maybe_dir);
    #[cfg(unix)]
    cap_std::fs::OpenOptionsExt::custom_flags(
        cap_std::fs::OpenOptionsExt::mode(&mut options, how.permissions),
        rustix::fs::OFlags::NOCTTY.bits() as i32,
    );
    let file = at.dir().open_with(&name, &options).map_err(|error| or_link(at, &name, error))?;
    check_xdev(at, || Ok(file.metadata()?.dev()))?;
    if how.truncate && file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(DiskFile::new(file.into_std()))
}

pub(super) fn metadata(at: &DiskDir, name: &[u8]) -> io::Result<Metadata> {
    let found = at.dir().symlink_metadata(single(name)?)?;
    check_xdev(at, || Ok(found.dev()))?;
    Ok(convert(&found))
}

pub(super) fn file_metadata(file: &File) -> io::Result<Metadata> {
    Ok(convert(&cap_std::fs::Metadata::from_file(file)?))
}

pub(super) fn type_and_len(file: &File) -> io::Result<(FileType, u64)> {
    file_metadata(file).map(|metadata| (metadata.file_type, metadata.len))
}

fn convert(found: &cap_std::fs::Metadata) -> Metadata {
    #[cfg(unix)]
    let (mode, uid, gid) = {
        use cap_std::fs::MetadataExt as Unix;
        (Unix::mode(found), Unix::uid(found), Unix::gid(found))
    };
    #[cfg(not(unix))]
    let (mode, uid, gid) = (if found.permissions().readonly() { 0o444 } else { 0o666 }, 0, 0);
    #[cfg(unix)]
    let (blocks, rdev, changed) = {
        use cap_std::fs::MetadataExt as Unix;
        let changed =
            Timestamp { seconds: Unix::ctime(found), nanos: Unix::ctime_nsec(found) as u32 };
        (Unix::blocks(found), Unix::rdev(found), Some(changed))
    };
    #[cfg(not(unix))]
    let (blocks, rdev, changed) = (found.len().div_ceil(512), 0, None);
    let time = |time: io::Result<cap_std::time::SystemTime>| {
        time.ok().map(|time| Timestamp::from(time.into_std()))
    };
    Metadata {
        id: FileId { volume: 0, dev: found.dev(), ino: found.ino() },
        file_type: file_type(found.file_type()),
        permissions: Permissions::from_mode(mode),
        len: found.len(),
        blocks,
        nlink: found.nlink(),
        rdev,
        is_block_device: found.file_type().is_block_device(),
        uid,
        gid,
        accessed: time(found.accessed()).unwrap_or_default(),
        modified: time(found.modified()).unwrap_or_default(),
        is_mounted: false,
        changed,
        created: time(found.created()),
    }
}

fn file_type(host: cap_std::fs::FileType) -> FileType {
    match host {
        _ if host.is_symlink() => FileType::Symlink,
        _ if host.is_dir() => FileType::Dir,
        _ if host.is_file() => FileType::File,
        _ if host.is_fifo() => FileType::Fifo,
        _ if host.is_socket() => FileType::Socket,
        _ => FileType::Device,
    }
}

pub(super) fn list(at: &DiskDir, name: &[u8]) -> io::Result<(DirRef, Entries)> {
    let dir = open_dir(at, name)?;
    let entries = dir.entries()?.map(|entry| {
        let entry = entry?;
        let host = match entry.file_type()? {
            unknown if unknown == cap_std::fs::FileType::unknown() => entry.metadata()?.file_type(),
            known => known,
        };
        let ino = cfg_select! {
            unix => rustix::fs::DirEntryExt::ino(&entry),
            _ => 0,
        };
        Ok(ListedEntry {
            name: entry.file_name().into_encoded_bytes(),
            file_type: file_type(host),
            ino,
        })
    });
    Ok((at.child(dir), Box::new(entries)))
}

pub(super) fn pin(at: &DiskDir, name: &[u8]) -> io::Result<Box<dyn Node>> {
    if metadata(at, name)?.is_symlink() {
        return Err(OsError::Loop.into());
    }
    pin_entry(at, name)
}

pub(super) fn pin_entry(at: &DiskDir, name: &[u8]) -> io::Result<Box<dyn Node>> {
    metadata(at, name)?;
    Ok(Box::new(Named { dir: at.dir().try_clone()?, name: single(name)?.into_owned() }))
}

/// Refers to an entry by its directory and name, because without `O_PATH` an inode cannot be held
/// without opening it. The entry may be replaced, but a symlink put in its place is not followed.
#[derive(Debug)]
struct Named {
    dir: Dir,
    name: PathBuf,
}

impl Named {
    fn open(&self) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).follow(FollowSymlinks::No).nonblock(true).maybe_dir(true);
        Ok(self.dir.open_with(&self.name, &options)?.into_std())
    }
}

impl Node for Named {
    fn metadata(&self) -> io::Result<Metadata> {
        Ok(convert(&self.dir.symlink_metadata(&self.name)?))
    }

    fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        // Always drop setuid and setgid. The caller allows those bits only for a directory, but a
        // regular file may have replaced the directory at `name` since the caller checked.
        let permissions = permissions.safe_for(FileType::File);
        #[cfg(unix)]
        let host = cap_std::fs::PermissionsExt::from_mode(permissions.mode());
        #[cfg(not(unix))]
        let host = {
            let mut host = self.dir.symlink_metadata(&self.name)?.permissions();
            host.set_readonly(permissions.readonly());
            host
        };
        if cfg!(target_os = "linux") {
            // Linux's `fchmodat` cannot avoid following a symlink at `name`. That is safe here,
            // because cap-std refuses a symlink that leads out of `dir`.
            return self.dir.set_permissions(&self.name, host);
        }
        self.dir.set_symlink_permissions(&self.name, host)
    }

    fn set_times(&self, times: FileTimes) -> io::Result<()> {
        // cap-std panics on times before 1970.
        if [times.accessed, times.modified]
            .iter()
            .flatten()
            .any(|time| *time < std::time::UNIX_EPOCH)
        {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "the time is before 1970"));
        }
        let spec = |time| SystemTimeSpec::Absolute(cap_std::time::SystemTime::from_std(time));
        self.dir.set_symlink_times(&self.name, times.accessed.map(spec), times.modified.map(spec))
    }

    #[cfg(unix)]
    fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        use rustix::fs::{AtFlags, Gid, Uid, chownat};
        let (uid, gid) = (uid.map(Uid::from_raw), gid.map(Gid::from_raw));
        Ok(chownat(&self.dir, &self.name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    #[cfg(not(unix))]
    fn set_owner(&self, _: Option<u32>, _: Option<u32>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn get_xattr(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        xattr::XattrTarget::File(&self.open()?).get(name)
    }

    fn set_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        xattr::XattrTarget::File(&self.open()?).set(name, value)
    }

    fn remove_xattr(&self, name: &[u8]) -> io::Result<bool> {
        xattr::XattrTarget::File(&self.open()?).remove(name)
    }

    fn list_xattrs(&self) -> io::Result<Vec<Vec<u8>>> {
        xattr::XattrTarget::File(&self.open()?).list()
    }
}

pub(super) fn remove_file(dir: &Dir, name: &Path) -> io::Result<()> {
    dir.remove_file_or_symlink(name).map_err(|error| match dir.symlink_metadata(name) {
        Ok(found) if found.is_dir() => OsError::IsDir.into(),
        _ => error,
    })
}

#[cfg(any(target_vendor = "apple", target_os = "linux"))]
pub(super) fn rename_noreplace(from: &Dir, name: &Path, to: &Dir, new: &Path) -> io::Result<()> {
    Ok(rustix::fs::renameat_with(from, name, to, new, rustix::fs::RenameFlags::NOREPLACE)?)
}

/// Emulates `RENAME_NOREPLACE` by creating a hard link, which fails if `new` exists. A directory
/// cannot be hard-linked, so it is renamed after a check. If that check loses a race, the rename
/// can replace at most an empty directory.
#[cfg(not(any(target_vendor = "apple", target_os = "linux")))]
pub(super) fn rename_noreplace(from: &Dir, name: &Path, to: &Dir, new: &Path) -> io::Result<()> {
    if !from.symlink_metadata(name)?.is_dir() {
        from.hard_link(name, to, new)?;
        return remove_file(from, name);
    }
    if to.symlink_metadata(new).is_ok() {
        return Err(OsError::Exists.into());
    }
    from.rename(name, to, new)
}

pub(super) fn create_unnamed(_: &Dir, _: Permissions) -> io::Result<Option<File>> {
    Ok(None)
}

pub(super) fn link_unnamed(_: &File, _: &Dir, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
