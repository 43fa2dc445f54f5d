//! The backend for the host's filesystem.
//!
//! This is a second line of defense: it trusts no name from the resolver. Each call goes through
//! cap-std or `RESOLVE_BENEATH`, or uses single names that are checked here not to be `..`.

mod file;
#[cfg_attr(all(target_os = "linux", not(beneath_portable)), path = "linux.rs")]
#[cfg_attr(any(not(target_os = "linux"), beneath_portable), path = "portable.rs")]
mod os;
#[cfg(all(target_os = "linux", any(feature = "exec", not(beneath_portable))))]
mod path_fd;
#[cfg(all(feature = "exec", target_os = "linux"))]
pub(crate) mod raw;
#[cfg(all(target_os = "linux", any(feature = "exec", not(beneath_portable))))]
mod regular;
mod xattr;

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub(crate) use self::file::DiskFile;
#[cfg(all(target_os = "linux", any(feature = "exec", not(beneath_portable))))]
pub(crate) use self::path_fd::PathFd;
use super::{
    Destination, DestinationDir, Dir, DirRef, Entries, File, LookupError, Node, Open, Replace,
};
use crate::error::OsError;
use crate::metadata::FileId;
use crate::vfs::path;
use crate::{Metadata, Permissions};

#[derive(Debug)]
pub(crate) struct DiskDir(Descriptor);

#[derive(Debug)]
enum Descriptor {
    Own {
        dir: cap_std::fs::Dir,
        no_xdev: bool,
        id: OnceLock<FileId>,
    },
    /// A handle that [`Dir::no_xdev`] returned. It shares the descriptor of the inner `DiskDir`,
    /// but its lookups fail with `EXDEV` at a mount point.
    NoXdev(Arc<DiskDir>),
}

impl DiskDir {
    pub(in crate::vfs) fn root(dir: cap_std::fs::Dir) -> DirRef {
        Arc::new(Self(Descriptor::Own { dir, no_xdev: false, id: OnceLock::new() }))
    }

    pub(in crate::vfs) fn dir(&self) -> &cap_std::fs::Dir {
        match &self.0 {
            Descriptor::Own { dir, .. } => dir,
            Descriptor::NoXdev(shared) => shared.dir(),
        }
    }

    fn is_no_xdev(&self) -> bool {
        !matches!(self.0, Descriptor::Own { no_xdev: false, .. })
    }

    fn child(&self, dir: cap_std::fs::Dir) -> Arc<Self> {
        Arc::new(Self(Descriptor::Own { dir, no_xdev: self.is_no_xdev(), id: OnceLock::new() }))
    }
}

/// Returns `name` as a path. Fails with `ELOOP` if it is `..` or contains a slash, since looking it
/// up could then leave the directory.
#[inline]
fn single(name: &[u8]) -> io::Result<Cow<'_, Path>> {
    if name == b".." || name.contains(&b'/') {
        return Err(OsError::Loop.into());
    }
    Ok(path::to_os(name))
}

fn on_disk(to: Destination<'_>) -> io::Result<(&cap_std::fs::Dir, Cow<'_, Path>)> {
    match to.dir {
        DestinationDir::Disk(dir) => Ok((dir.dir(), single(to.name)?)),
        DestinationDir::Memory { .. } => Err(OsError::CrossDevice.into()),
    }
}

impl Dir for DiskDir {
    fn takes_paths(&self) -> bool {
        os::TAKES_PATHS
    }

    fn no_xdev(self: Arc<Self>) -> DirRef {
        if self.is_no_xdev() { self } else { Arc::new(Self(Descriptor::NoXdev(self))) }
    }

    fn host(&self) -> Option<&DiskDir> {
        Some(self)
    }

    fn id(&self) -> io::Result<FileId> {
        use cap_fs_ext::MetadataExt;
        let (dir, id) = match &self.0 {
            Descriptor::Own { dir, id, .. } => (dir, id),
            Descriptor::NoXdev(shared) => return shared.id(),
        };
        if let Some(id) = id.get() {
            return Ok(*id);
        }
        let found = dir.dir_metadata()?;
        Ok(*id.get_or_init(|| FileId { volume: 0, dev: found.dev(), ino: found.ino() }))
    }

    fn open_dir(&self, name: &[u8]) -> Result<DirRef, LookupError> {
        Ok(self.child(os::open_dir(self, name).map_err(LookupError::from_nofollow)?))
    }

    fn list(&self, name: &[u8]) -> Result<(DirRef, Entries), LookupError> {
        os::list(self, name).map_err(|error| match os::metadata(self, name) {
            Ok(metadata) if metadata.is_symlink() => LookupError::ResolveAgain,
            _ => LookupError::from_nofollow(error),
        })
    }

    fn open_file(&self, name: &[u8], how: Open) -> Result<Box<dyn File>, LookupError> {
        Ok(Box::new(os::open_file(self, name, how).map_err(LookupError::from_nofollow)?))
    }

    fn pin(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        os::pin(self, name).map_err(LookupError::from_nofollow)
    }

    fn pin_entry(&self, name: &[u8]) -> Result<Box<dyn Node>, LookupError> {
        os::pin_entry(self, name).map_err(LookupError::from_nofollow)
    }

    fn metadata(&self, name: &[u8]) -> Result<Metadata, LookupError> {
        os::metadata(self, name).map_err(LookupError::from_nofollow)
    }

    fn read_link(&self, name: &[u8]) -> io::Result<PathBuf> {
        self.dir().read_link_contents(single(name)?)
    }

    #[cfg_attr(not(unix), expect(unused_variables, reason = "Windows has no modes"))]
    fn create_dir(&self, name: &[u8], permissions: Permissions) -> io::Result<()> {
        let builder = &mut cap_std::fs::DirBuilder::new();
        #[cfg(unix)]
        cap_std::fs::DirBuilderExt::mode(builder, permissions.mode());
        self.dir().create_dir_with(single(name)?, builder)
    }

    fn symlink(&self, target: &Path, name: &[u8]) -> io::Result<()> {
        #[cfg(unix)]
        return self.dir().symlink_contents(target, single(name)?);
        #[cfg(not(unix))]
        return cap_fs_ext::DirExt::symlink(self.dir(), target, single(name)?);
    }

    fn destination<'a>(&'a self, name: &'a [u8]) -> io::Result<Destination<'a>> {
        Ok(Destination { dir: DestinationDir::Disk(self), name })
    }

    fn hard_link(&self, name: &[u8], to: Destination<'_>) -> io::Result<()> {
        let (to, to_name) = on_disk(to)?;
        self.dir().hard_link(single(name)?, to, to_name)
    }

    fn rename(&self, name: &[u8], to: Destination<'_>, how: Replace) -> io::Result<()> {
        let (from, name, (to, to_name)) = (self.dir(), single(name)?, on_disk(to)?);
        match how {
            Replace::Yes => from.rename(name, to, to_name),
            Replace::No => os::rename_noreplace(from, &name, to, &to_name),
        }
    }

    fn remove_file(&self, name: &[u8]) -> io::Result<()> {
        os::remove_file(self.dir(), &single(name)?)
    }

    fn remove_dir(&self, name: &[u8]) -> io::Result<()> {
        self.dir().remove_dir(single(name)?)
    }

    fn create_unnamed(
        &self,
        _: &[u8],
        permissions: Permissions,
    ) -> io::Result<Option<Box<dyn File>>> {
        Ok(os::create_unnamed(self.dir(), permissions)?
            .map(|file| Box::new(DiskFile::new(file)) as _))
    }

    fn sync(&self) -> io::Result<()> {
        if cfg!(windows) {
            // Windows cannot flush a directory.
            return Ok(());
        }
        // The handle may have been opened with `O_PATH`, which `fsync` rejects, so reopen the
        // directory.
        os::open_file(self, b".", Open::READ)?.sync_all()
    }
}

/// Returns whether `file` is on ext4, XFS or Btrfs, where every write is known to update `ctime`.
/// tmpfs does not update `ctime` for a write through an `mmap` page that was read first. An
/// overlayfs may be backed by tmpfs, and a network filesystem uses another machine's clock.
#[cfg(target_os = "linux")]
pub(crate) fn has_reliable_ctime(DiskFile { file, .. }: &DiskFile) -> bool {
    const EXT4: u32 = 0xEF53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683E;
    rustix::fs::fstatfs(file).is_ok_and(|found| matches!(found.f_type as u32, EXT4 | XFS | BTRFS))
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn has_reliable_ctime(_: &DiskFile) -> bool {
    false
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;

    /// The backend must reject names that lead outside, even if a bug in the resolver passes them
    /// in.
    #[test]
    fn no_name_leads_out() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().join(name);
        fs::create_dir_all(at("root/d")).unwrap();
        fs::create_dir_all(at("out/d")).unwrap();
        fs::write(at("out/f"), "kept").unwrap();
        fs::write(at("root/f"), "").unwrap();
        std::os::unix::fs::symlink("../out", at("root/l")).unwrap();
        let dir =
            DiskDir::root(cap_std::fs::Dir::from_std_file(fs::File::open(at("root")).unwrap()));
        let absolute = at("out/f");
        for name in [
            "..",
            "../out/f",
            "../out/d",
            "../out/n",
            "l/f",
            "l/d",
            "l/",
            absolute.to_str().unwrap(),
        ] {
            let bytes = name.as_bytes();
            let passed = [
                dir.open_dir(bytes).is_ok(),
                dir.list(bytes).is_ok(),
                dir.open_file(bytes, Open::CREATE).is_ok(),
                dir.pin(bytes).is_ok(),
                dir.pin_entry(bytes).is_ok(),
                dir.metadata(bytes).is_ok(),
                dir.create_dir(bytes, Permissions::from_mode(0o777)).is_ok(),
                dir.symlink(Path::new("x"), bytes).is_ok(),
                dir.hard_link(bytes, dir.destination(b"n").unwrap()).is_ok(),
                dir.hard_link(b"f", dir.destination(bytes).unwrap()).is_ok(),
                dir.rename(bytes, dir.destination(b"n").unwrap(), Replace::No).is_ok(),
                dir.rename(b"f", dir.destination(bytes).unwrap(), Replace::No).is_ok(),
                dir.remove_file(bytes).is_ok(),
                dir.remove_dir(bytes).is_ok(),
            ];
            assert_eq!(passed, [false; 14], "{name}");
        }
        assert_eq!(fs::read(at("root/l/f")).unwrap(), b"kept");
    }
}
