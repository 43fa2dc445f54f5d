//! Serving a sandbox as a real directory, through FUSE.
//!
//! The server is a caller of the public file API like any other, so the sandbox's rules, quotas,
//! faults and recording apply to each call.

mod filesystem;
mod nodes;
mod server;
mod watchdog;
mod writers;

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use cap_tempfile::TempDir;
use fuser::{Config, MountOption, Session, SessionUnmounter};

use self::filesystem::Filesystem;
use self::server::Server;
use self::watchdog::Watchdog;
use crate::error::Cause;
use crate::{Error, ErrorKind, Operation, Result, Sandbox, ambient};

impl Sandbox {
    /// Serves this sandbox as a real directory, for code that uses `std::fs`, a C library or another
    /// program. Each call there passes this handle's rules, quotas and faults, and is recorded for
    /// [crash tests](crate::testing::crash).
    ///
    /// Only this user can enter the directory. The kernel resolves symlinks in it, so serving does not
    /// confine the code that uses the path; [`command`](Self::command) does. FIFOs, sockets and devices
    /// cannot be made there, and `sync` and `syncfs` are recorded only if a `command` calls them.
    ///
    /// Two served directories of one tree share no file locks. So opening a file for writing in one
    /// fails with `EBUSY` while the file is open for writing in the other.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported), with the remedy, if this user cannot mount FUSE.
    ///
    /// # Examples
    /// ```no_run
    /// let ws = beneath::Sandbox::memory();
    /// let served = ws.serve()?;
    /// std::fs::write(served.path().join("note"), "text")?;
    /// assert_eq!(ws.read("note")?, b"text");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn serve(&self) -> Result<Served> {
        Served::start(self).map_err(|cause| Error::new(Operation::Serve, Path::new("."), cause))
    }

    /// Returns this sandbox with each mount that is in memory, or has faults, replaced by a served
    /// directory. The result is cached, because commands share file locks and memory mappings only
    /// if they use the same FUSE mount.
    #[cfg(feature = "exec")]
    pub(crate) fn for_commands(&self) -> Result<Self, Cause> {
        let mut kept = self.served.lock().unwrap_or_else(PoisonError::into_inner);
        // After `fork`, the cached mounts show the parent's copy of the tree, so serve new ones.
        if kept.as_ref().is_none_or(|(creator, _)| *creator != std::process::id()) {
            let served = self.vfs().with_served_mounts(self.volumes.is_intercepted, |alone| {
                let served = Served::start(&self.with_vfs(alone))?;
                let (dir, path) = ambient::open_root(served.path())?;
                Ok::<_, Cause>((dir, path, vec![Box::new(self.volumes.clone()), Box::new(served)]))
            });
            *kept = served?.map(|vfs| (std::process::id(), vfs));
        }
        Ok(kept.clone().map_or_else(|| self.clone(), |(_, vfs)| self.with_vfs(vfs)))
    }
}

/// A directory that shows a sandbox, from [`Sandbox::serve`].
///
/// Dropping it unmounts the directory, and calls on files that are still open then fail with
/// `ENOTCONN`. If this process dies first, a helper process unmounts it.
pub struct Served {
    path: PathBuf,
    server: Arc<Mutex<Option<Server>>>,
    unmounter: Mutex<SessionUnmounter>,
    watchdog: Watchdog,
    /// The private directory that holds the mount point.
    parent: Option<TempDir>,
    creator: u32,
}

impl Served {
    /// The absolute path of the directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn start(sandbox: &Sandbox) -> Result<Self, Cause> {
        let (parent, parent_path) = ambient::temp_root()?;
        parent.create_dir("root")?;
        let path = parent_path.join("root");
        let server = Arc::new(Mutex::new(Some(Server::new(sandbox))));
        let (send, receive) = mpsc::channel();
        let (filesystem, at) = (Filesystem(server.clone()), path.clone());
        // The watchdog fires when the thread that started it ends, so the server's thread starts it.
        std::thread::Builder::new().name("beneath-fuse".into()).spawn(move || {
            let mounted = Watchdog::start(&at).map_err(Cause::from).and_then(|watchdog| {
                let mut session = Session::new(filesystem, &at, &config()).map_err(with_remedy)?;
                Ok(((session.unmount_callable(), watchdog), session))
            });
            match mounted {
                Ok((handles, session)) => {
                    _ = send.send(Ok(handles)).map(|()| session.run());
                }
                Err(cause) => _ = send.send(Err(cause)),
            }
        })?;
        let (unmounter, watchdog) = receive.recv().map_err(io::Error::other)??;
        let (unmounter, creator) = (Mutex::new(unmounter), std::process::id());
        Ok(Self { path, server, unmounter, watchdog, parent: Some(parent), creator })
    }
}

/// Checks, without mounting anything, that this process has what a mount needs.
#[cfg(feature = "cli")]
pub(crate) fn check_host() -> Result<(), Cause> {
    use rustix::fs::{Access, AtFlags, CWD, accessat};
    use rustix::thread::{CapabilitySet, capabilities};
    let failed =
        |what: &str, error: io::Error| with_remedy(io::Error::other(format!("{what}: {error}")));
    let access = accessat(CWD, "/dev/fuse", Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS);
    access.map_err(|errno| failed("/dev/fuse", errno.into()))?;
    if !capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN) {
        let helper = std::process::Command::new("fusermount3").arg("-V").output();
        helper.map_err(|error| failed("fusermount3", error))?;
    }
    Ok(())
}

fn config() -> Config {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName("beneath".into()),
        MountOption::DefaultPermissions,
        MountOption::NoDev,
        MountOption::NoSuid,
    ];
    config
}

fn with_remedy(error: io::Error) -> Cause {
    let remedy = "install the package fuse3, and check that this user can open /dev/fuse; \
                  a container needs `--device /dev/fuse --cap-add SYS_ADMIN`";
    let why = format!("FUSE cannot be mounted: {}; {remedy}", error.to_string().trim_end());
    Cause::new(ErrorKind::Unsupported, why)
}

impl Drop for Served {
    fn drop(&mut self) {
        // After `fork`, the mount belongs to the parent process.
        let is_unmounted = self.creator == std::process::id() && {
            // `syncfs` makes the kernel send the FUSE server the pages that were changed through
            // `mmap`, which would be lost once the server has stopped.
            _ = ambient::open_root(&self.path)
                .and_then(|(dir, _)| Ok(rustix::fs::syncfs(dir.open(".")?)?));
            self.watchdog.stop();
            self.server.lock().unwrap_or_else(PoisonError::into_inner).take();
            self.unmounter.get_mut().unwrap_or_else(PoisonError::into_inner).unmount().is_ok()
        };
        if !is_unmounted {
            drop(self.parent.take().map(TempDir::into_dir));
        }
    }
}

impl fmt::Debug for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Served").field(&self.path).finish()
    }
}
