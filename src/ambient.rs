//! The core's only uses of host paths. Each path comes from the embedder, never through a sandbox.

#![allow(clippy::disallowed_methods, reason = "this is the door for ambient authority")]

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::Dir;
use cap_tempfile::TempDir;

/// Opens a root, and gives its canonical path.
pub(crate) fn open_root(path: &Path) -> io::Result<(Dir, PathBuf)> {
    let canonical = path.canonicalize()?;
    Ok((Dir::open_ambient_dir(&canonical, ambient_authority())?, canonical))
}

/// Makes a directory in the system's temporary directory, and gives its canonical path.
pub(crate) fn temp_root() -> io::Result<(TempDir, PathBuf)> {
    let temp = TempDir::new(ambient_authority())?;
    if let Some(path) = path_of(&temp) {
        return Ok((temp, path));
    }
    // cap-tempfile keeps the name to itself, so look for the directory.
    use cap_fs_ext::MetadataExt;
    let id = |metadata: cap_std::fs::Metadata| (metadata.dev(), metadata.ino());
    let (parent, parent_path) = open_root(&std::env::temp_dir())?;
    let wanted = id(temp.dir_metadata()?);
    for entry in parent.entries()? {
        let name = entry?.file_name();
        if parent.symlink_metadata(&name).is_ok_and(|found| id(found) == wanted) {
            return Ok((temp, parent_path.join(name)));
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

/// Where `dir` is on the host at this moment, if the kernel will say.
#[cfg(target_os = "linux")]
pub(crate) fn path_of(dir: &Dir) -> Option<PathBuf> {
    use rustix::fs::{fstat, readlinkat, stat};
    use std::os::unix::ffi::OsStringExt;
    let number = rustix::path::DecInt::from_fd(dir);
    let text = readlinkat(proc_fd_dir().ok()?, number, Vec::new()).ok()?;
    // A directory that was removed, or is in another mount namespace, has a path that misleads.
    let (there, here) = (stat(&text).ok()?, fstat(dir).ok()?);
    let same = (there.st_dev, there.st_ino) == (here.st_dev, here.st_ino);
    same.then(|| std::ffi::OsString::from_vec(text.into_bytes()).into())
}

#[cfg(target_vendor = "apple")]
pub(crate) fn path_of(dir: &Dir) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStringExt;
    Some(std::ffi::OsString::from_vec(rustix::fs::getpath(dir).ok()?.into_bytes()).into())
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
pub(crate) fn path_of(_: &Dir) -> Option<PathBuf> {
    None
}

/// This thread's descriptors in `/proc`, checked to be the kernel's and not a lookalike.
#[cfg(target_os = "linux")]
pub(crate) fn proc_fd_dir() -> io::Result<std::os::fd::OwnedFd> {
    use rustix::fs::{self as sys, Mode, OFlags};
    use rustix::io::Errno;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    sys::open(c"/proc/thread-self/fd", flags, Mode::empty())
        .and_then(|fd| match sys::fstatfs(&fd)?.f_type {
            sys::PROC_SUPER_MAGIC => Ok(fd),
            _ => Err(Errno::NOENT),
        })
        .map_err(|errno| match errno {
            Errno::NOENT | Errno::ACCESS | Errno::NOTDIR => {
                io::Error::new(io::ErrorKind::Unsupported, "this needs /proc to be mounted")
            }
            _ => errno.into(),
        })
}

#[cfg(all(target_os = "linux", any(feature = "exec", not(beneath_portable))))]
thread_local! {
    static KEPT_PROC_FD_DIR: std::cell::OnceCell<std::os::fd::OwnedFd> = const { std::cell::OnceCell::new() };
}

/// Has [`with_proc_fd_dir`] open the directory only once on this thread. The thread must never `fork`,
/// since the child would go on using its parent's descriptors.
#[cfg(all(feature = "exec", target_os = "linux"))]
pub(crate) fn keep_proc_fd_dir() {
    KEPT_PROC_FD_DIR.with(|kept| {
        if kept.get().is_none()
            && let Ok(dir) = proc_fd_dir()
        {
            kept.get_or_init(|| dir);
        }
    });
}

/// Makes `call` in [`proc_fd_dir`].
#[cfg(all(target_os = "linux", any(feature = "exec", not(beneath_portable))))]
pub(crate) fn with_proc_fd_dir<T>(
    call: impl Fn(&std::os::fd::OwnedFd) -> rustix::io::Result<T>,
) -> io::Result<T> {
    match KEPT_PROC_FD_DIR.try_with(|kept| kept.get().map(&call)) {
        Ok(Some(result)) => Ok(result?),
        _ => Ok(call(&proc_fd_dir()?)?),
    }
}

/// Opens the file in which this user's processes take locks, unless another
/// user has taken its name.
#[cfg(target_os = "linux")]
pub(crate) fn open_lock_file() -> Option<File> {
    use rustix::fs::{self as sys, Mode, OFlags};
    let user = filesystem_uid();
    let flags =
        OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let path = format!("/dev/shm/beneath-{user}.lock");
    let file = sys::open(path, flags, Mode::RUSR | Mode::WUSR).ok()?;
    let found = sys::fstat(&file).ok()?;
    (found.st_uid == user && found.st_nlink == 1).then(|| file.into())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn open_lock_file() -> Option<File> {
    None
}

/// The directories in which processes are working, except those that this one may not inspect.
#[cfg(target_os = "linux")]
pub(crate) fn working_dirs() -> Vec<crate::metadata::FileId> {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let dirs = processes.filter_map(|process| rustix::fs::stat(process.path().join("cwd")).ok());
    dirs.map(|dir| crate::metadata::FileId { volume: 0, dev: dir.st_dev, ino: dir.st_ino })
        .collect()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn working_dirs() -> Vec<crate::metadata::FileId> {
    Vec::new()
}

/// Opens a policy file. A pipe is read to its end, but one with no writer reads as empty.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    #[cfg(unix)]
    {
        use rustix::fs::{Mode, OFlags};
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = rustix::fs::open(path, flags, Mode::empty())?;
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        Ok(file.into())
    }
    #[cfg(not(unix))]
    File::open(path)
}

/// Opens an audit log for appending, and makes it private if it is new.
///
/// An earlier run may have left a link or a FIFO where the log goes, so those are refused.
pub(crate) fn open_log(path: &Path) -> io::Result<File> {
    let refuse = || {
        let why = "the log must be a regular file with one name, not a link or a FIFO";
        Err(io::Error::new(io::ErrorKind::InvalidInput, why))
    };
    let own_stream =
        ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|own| path.starts_with(own));
    if !own_stream && path.is_symlink() {
        return refuse();
    }
    let mut options = OpenOptions::new();
    options.read(true).append(true).create(true);
    #[cfg(unix)]
    {
        use rustix::fs::OFlags;
        use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
        let mut flags = OFlags::NOCTTY;
        flags.set(OFlags::NOFOLLOW, !own_stream);
        // As a reader of its own pipe it would never learn that the real reader has gone.
        let file =
            options.read(!own_stream).mode(0o600).custom_flags(flags.bits() as i32).open(path)?;
        let found = file.metadata()?;
        if own_stream || (!found.file_type().is_fifo() && found.nlink() == 1) {
            Ok(file)
        } else {
            refuse()
        }
    }
    #[cfg(not(unix))]
    options.open(path)
}

/// A symlink of the host.
#[derive(Debug)]
pub(crate) struct HostLink {
    pub(crate) at: PathBuf,
    #[cfg_attr(not(all(target_os = "linux", feature = "exec")), allow(dead_code))]
    pub(crate) target: PathBuf,
}

/// Resolves an absolute host path as the kernel does. Returns the symlinks that it followed, and the
/// link-free path or the error that stopped it.
pub(crate) fn follow_links(path: &Path) -> (Vec<HostLink>, io::Result<PathBuf>) {
    use std::path::Component;
    const MAX_LINKS: usize = 40;
    let (mut real, mut rest, mut links) = (PathBuf::new(), path.to_owned(), Vec::new());
    let mut resolve = || loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { return Ok(std::mem::take(&mut real)) };
        let mut tail = components.as_path().to_owned();
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(real.pop()),
            Component::Normal(name) if real.join(name).symlink_metadata()?.is_symlink() => {
                if links.len() == MAX_LINKS {
                    return Err(crate::error::OsError::Loop.into());
                }
                let target = real.join(name).read_link()?;
                tail = target.join(tail);
                links.push(HostLink { at: real.join(name), target });
            }
            _ => real.push(component),
        }
        rest = tail;
    };
    let result = resolve();
    (links, result)
}

/// The real locations of a file and of each symlink that `path` passes on the way to it. Whoever
/// can replace one of them chooses what `path` means next time.
pub(crate) fn names_of(path: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::from_iter(path.canonicalize().ok());
    // A path that leads nowhere still passes these links.
    let (links, _) = follow_links(&std::path::absolute(path)?);
    for HostLink { at, .. } in links {
        let (Some(parent), Some(name)) = (at.parent(), at.file_name()) else { continue };
        // On a case-insensitive filesystem, this also corrects the spelling.
        names.push(parent.canonicalize()?.join(name));
    }
    Ok(names)
}

/// The sysctl `fs.protected_NAME`. If it cannot be read, the usual setting of 1 is assumed.
#[cfg(target_os = "linux")]
pub(crate) fn fs_protection(name: &str) -> u8 {
    let text = std::fs::read_to_string(format!("/proc/sys/fs/protected_{name}"));
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(1)
}

/// The user as whom this thread accesses files.
#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
pub(crate) fn filesystem_uid() -> u32 {
    // SAFETY: it takes no pointer. Given an invalid id, it changes nothing and returns the current one.
    unsafe { libc::setfsuid(u32::MAX) as u32 }
}

/// Where the absolute `path` leads, or would lead if what it lacks were made, and the location of
/// each symlink on the way.
#[cfg(any(feature = "exec", feature = "tools"))]
pub(crate) fn resolve(path: &Path) -> (PathBuf, Vec<PathBuf>) {
    use std::path::Component;
    const MAX_LINKS: usize = 40;
    let (mut real, mut links, mut rest) = (PathBuf::new(), Vec::new(), path.to_owned());
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { return (real, links) };
        let mut tail = components.as_path().to_owned();
        match component {
            Component::ParentDir => drop(real.pop()),
            Component::Normal(name) => match real.join(name).read_link() {
                Ok(target) if links.len() < MAX_LINKS => {
                    links.push(real.join(name));
                    tail = target.join(tail);
                }
                _ => real.push(name),
            },
            Component::CurDir => {}
            start => real.push(start),
        }
        rest = tail;
    }
}

/// This thread's umask. Only Linux can read it without setting it, which would race with other threads.
#[cfg(unix)]
#[expect(clippy::disallowed_methods, reason = "the status of this thread")]
pub(crate) fn umask() -> Option<u32> {
    let status = std::fs::read("/proc/thread-self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    u32::from_str_radix(status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim(), 8).ok()
}
