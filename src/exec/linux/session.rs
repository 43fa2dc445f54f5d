//! What the commands of one session share on Linux.
//!
//! A [holder](super::child::holder) owns the session's namespaces. Each command still has its own
//! keeper, root, Landlock domain and broker, so a grant can be added between commands. The keeper
//! enters the holder's namespaces, and outlives the main process while other processes remain.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;

use rustix::fs::{Mode, OFlags};

use super::broker::{Loopback, Siblings};
use super::child::cleanup::DirKind;
use super::child::holder::HolderConfig;
use super::child::ids::IdMaps;
use super::child::network::GatewayLink;
use super::holder::Holder;
use super::keeper_confinement;
use super::landlock::Abi;
use super::overlays::Overlays;
use super::process::{LaunchError, Process, StartError};
use super::spawn::Joined;
use super::temp_dirs::TempDirs;
use crate::error::Cause;
use crate::exec::environment::{Environment, PrivateFile, make_files};
use crate::exec::error::invalid;
use crate::exec::network::gateway::SessionNetwork;
use crate::exec::plan::{Plan, User};
use crate::exec::{Tier, capture};

/// A session's state. Nothing is set up until the first command starts.
#[derive(Debug, Default)]
pub(in crate::exec) struct SessionState(Mutex<Members>);

#[derive(Debug, Default)]
struct Members {
    shared: Option<Arc<Shared>>,
    /// Whether a command has started. After that, the session's tier and user cannot change.
    is_used: bool,
    has_ended: bool,
    /// The pidfds of the keepers that may still be running.
    keepers: Vec<OwnedFd>,
    /// Each thread waits for the processes that one command has left behind.
    waiters: Vec<JoinHandle<()>>,
}

/// The resources that a session's commands share.
#[derive(Debug)]
pub(super) struct Shared {
    tier: Tier,
    user: Option<User>,
    /// The `CLONE_NEW*` flags of the holder's namespaces that each keeper enters.
    namespaces: c_int,
    /// The session's private directory on the host.
    pub(super) dir: PathBuf,
    pub(super) dir_fd: OwnedFd,
    /// The directory that the session's first command got as `HOME` and `TMPDIR`.
    pub(super) home: OnceLock<PathBuf>,
    /// The configuration files, such as git's, that earlier commands have had created in `home`, by
    /// path.
    files: Mutex<BTreeMap<PathBuf, PrivateFile>>,
    /// The overlays of the disposable grants, with the directories that they cover.
    pub(super) disposable: Mutex<Option<(Vec<PathBuf>, Arc<Overlays>)>>,
    pub(super) network: SessionNetwork,
    pub(super) loopback: Arc<Loopback>,
    pub(super) siblings: Arc<Siblings>,
    /// A socket pair that signals the session's end. Shutting the first socket down makes the
    /// second readable, which tells every keeper to kill its command's processes.
    ending: (UnixStream, UnixStream),
    holder: Holder,
    owner: u32,
}

/// The subdirectories of [`Shared::dir`] that a command with its own root sees, each with its path
/// in that root.
pub(super) const SCRATCH_DIRS: [(&str, &str); 2] = [("tmp", "/tmp"), ("shm", "/dev/shm")];

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SessionState {
    pub(super) fn tier(&self) -> Option<Tier> {
        let members = lock(&self.0);
        members.shared.as_ref().filter(|_| members.is_used).map(|shared| shared.tier)
    }

    /// Returns the shared resources for a command that is about to start. For the session's first
    /// command, creates them inside the namespaces `joined`.
    pub(super) fn enter(
        &self,
        plan: &Plan<'_>,
        tier: Tier,
        abi: Abi,
        joined: &Joined,
    ) -> Result<Arc<Shared>, LaunchError> {
        let (user, mut members) = (User::to_become(plan.request)?, lock(&self.0));
        let refuse = |why: &str| Err(invalid(why.into()).into());
        match &members.shared {
            _ if members.has_ended => refuse("the session has ended"),
            Some(shared) if shared.owner != std::process::id() => {
                refuse("a session cannot be used in a fork of the process that opened it")
            }
            Some(shared) if (shared.tier, shared.user) == (tier, user) => Ok(shared.clone()),
            Some(_) if members.is_used => {
                refuse("a session's commands must all have one tier and one user")
            }
            _ => {
                members.shared = None;
                let shared = Shared::open(plan, (tier, abi), user, joined)
                    .map_err(LaunchError::of_holder)?;
                Ok(members.shared.insert(Arc::new(shared)).clone())
            }
        }
    }

    /// Records a command that has started, so that [`end`](Self::end) waits for its keeper.
    pub(super) fn add(&self, process: &Process) -> io::Result<()> {
        let mut members = lock(&self.0);
        members.is_used = true;
        let now = Default::default();
        members
            .keepers
            .retain(|it| capture::readable([it.as_fd()], Some(&now)).ok() != Some([true]));
        members.keepers.push(process.pidfd().try_clone_to_owned()?);
        Ok(())
    }

    /// Takes over a command whose main process has ended. If other processes of the command remain,
    /// starts a thread that keeps `process`, with its broker and gateway, until they have ended.
    pub(in crate::exec) fn adopt(&self, process: Process) {
        if process.is_in_a_fork() || process.end_if_lingering().is_none() {
            return;
        }
        // If the thread cannot start, the closure is dropped here, and dropping `process` blocks
        // until the remaining processes have ended.
        let waiter =
            std::thread::Builder::new().name("command-waiter".into()).spawn(|| process.outlast());
        let mut members = lock(&self.0);
        members.waiters.retain(|thread| !thread.is_finished());
        members.waiters.extend(waiter);
    }

    /// Kills every process of the session, waits until all are gone, and removes its directory.
    pub(in crate::exec) fn end(&self) {
        let ended = Members { has_ended: true, ..Members::default() };
        let Members { shared, keepers, waiters, .. } =
            std::mem::replace(&mut *lock(&self.0), ended);
        let Some(shared) = shared else { return };
        if shared.owner != std::process::id() {
            // This process is a fork of the host. The session's threads do not exist in a fork, so
            // they must not be joined.
            return std::mem::forget((shared, waiters));
        }
        let _ = shared.ending.0.shutdown(Shutdown::Both);
        keepers.iter().for_each(|keeper| _ = capture::readable([keeper.as_fd()], None));
        waiters.into_iter().for_each(|thread| _ = thread.join());
        shared.network.stop();
        lock(&shared.disposable).take();
        shared.holder.remove_temp_dirs();
    }
}

impl Shared {
    fn open(
        plan: &Plan<'_>,
        (tier, abi): (Tier, Abi),
        user: Option<User>,
        joined: &Joined,
    ) -> Result<Self, StartError> {
        let mut temp_dirs = TempDirs::default();
        let has_namespaces = tier == Tier::Namespaces;
        let kind = if user.is_some() { DirKind::OthersTemp } else { DirKind::Temp };
        let (dir, fd) = temp_dirs.add_in_temp_dir(kind).map_err(StartError::Other)?;
        let dir_fd = fd.try_clone_to_owned()?;
        if has_namespaces {
            for (name, _) in SCRATCH_DIRS {
                rustix::fs::mkdirat(&dir_fd, name, Mode::RWXU).map_err(io::Error::from)?;
                let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let made = rustix::fs::openat(&dir_fd, name, flags, Mode::empty())
                    .map_err(io::Error::from)?;
                user.iter().try_for_each(|user| user.take_ownership(&made))?;
            }
        } else {
            user.iter().try_for_each(|user| user.take_ownership(&dir_fd))?;
        }
        let network = SessionNetwork::start(plan, tier).map_err(StartError::Other)?;
        let temp_dirs: Box<[_]> = temp_dirs.0.into();
        let config = HolderConfig {
            ids: if has_namespaces { IdMaps::for_user(user) } else { IdMaps::Inherited },
            makes_network: has_namespaces,
            gateway: network.for_holder().map(|socket| GatewayLink { socket, proxy_port: None }),
            overlays: [].into(),
            confinement: (!has_namespaces)
                .then(|| keeper_confinement::build(abi, &temp_dirs))
                .transpose()?,
            temp_dirs,
        };
        let own = libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWIPC;
        let namespaces = if has_namespaces { own } else { 0 };
        Ok(Self {
            tier,
            user,
            namespaces,
            dir,
            dir_fd,
            home: OnceLock::new(),
            files: Mutex::default(),
            disposable: Mutex::default(),
            loopback: Arc::default(),
            siblings: Arc::default(),
            ending: UnixStream::pair()?,
            holder: Holder::start(config, namespaces, joined, user)?,
            network,
            owner: std::process::id(),
        })
    }

    /// Returns the holder's pidfd and the flags of its namespaces, if it has any.
    pub(super) fn namespaces(&self) -> Option<(RawFd, c_int)> {
        (self.namespaces != 0).then(|| (self.holder.pidfd(), self.namespaces | libc::CLONE_NEWNET))
    }

    pub(super) fn ending(&self) -> RawFd {
        self.ending.1.as_raw_fd()
    }

    /// Creates the files that `environment` needs in `home`. Skips a file that an earlier command
    /// has already been given with the same contents.
    pub(super) fn make_files(&self, environment: &Environment, home: &Path) -> Result<(), Cause> {
        let (mut wanted, mut made) = (environment.files_in(home), lock(&self.files));
        wanted.retain(|path, file| made.get(path) != Some(file));
        let shown =
            SCRATCH_DIRS.iter().find(|(_, at)| self.namespaces != 0 && home == Path::new(at));
        let within = shown.map_or("", |(name, _)| name);
        make_files(&self.dir.join(within), &wanted).map_err(io::Error::from)?;
        made.extend(wanted);
        Ok(())
    }
}
