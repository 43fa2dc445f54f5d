//! Where branches are kept, and how processes share one.
//!
//! ```text
//! branches/ROOT/NAME/history   the branch's record; without it, the directory is not a branch yet
//!                   upper/     an overlay's changes
//!                   work/      overlayfs's work directory
//!                   tree/      the files of a branch that is stored as a copy
//!                   users/     a locked file for each open handle, named by its holder's process id
//! branches/ROOT/.NAME.lock     held while the branch is opened, surveyed, applied or removed
//! ```

#![allow(clippy::disallowed_methods, reason = "the state directory is a host path")]

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::checkpoint::name_for;
use crate::error::Cause;
use crate::state::{self, StateDir};
use crate::{ErrorKind, Sandbox, ambient};

pub(super) const HISTORY: &str = "history";
const USERS: &str = "users";

/// The directory of one branch, which need not exist.
#[derive(Debug)]
pub(super) struct BranchDir {
    /// The directory of all the branches of one root.
    siblings: PathBuf,
    name: String,
}

fn unsupported(why: &'static str) -> Cause {
    Cause::new(ErrorKind::Unsupported, why)
}

fn all_branches() -> Result<PathBuf, Cause> {
    StateDir::Branches
        .path()
        .ok_or_else(|| unsupported("there is no home directory to keep it in; set XDG_STATE_HOME"))
}

pub(super) fn list(base: &Sandbox) -> Result<Vec<String>, Cause> {
    let entries = match fs::read_dir(all_branches()?.join(name_for(base.root()))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    let branches = entries.into_iter().filter(|entry| entry.path().join(HISTORY).exists());
    let mut names =
        Vec::from_iter(branches.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    Ok(names)
}

/// Checks that `base` can have branches, and keeps its commands out of all of them.
pub(super) fn hide_branches(base: &Sandbox) -> Result<Sandbox, Cause> {
    let (all, vfs) = (all_branches()?, base.vfs());
    let root = vfs.mounts().next().and_then(|root| root.host_dir().ok());
    if root.as_deref() != Some(base.root()) || vfs.is_branch() {
        return Err(unsupported("only a directory that was opened on disk can have branches"));
    } else if vfs.mounts().skip(1).any(|mount| !mount.restrictions.read_only) {
        return Err(unsupported(
            "a branch covers one directory, and this sandbox can change others too",
        ));
    } else if ambient::resolve(&all).0.starts_with(base.root()) {
        return Err(unsupported(
            "branches would be kept inside the root; set XDG_STATE_HOME to a directory outside it",
        ));
    }
    state::create_private(&all)?;
    state::hide(base, &all)
}

impl BranchDir {
    pub(super) fn of(base: &Sandbox, name: &str) -> Result<Self, Cause> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if !(name.len() <= 100
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(is_allowed))
        {
            let why = "a name has up to 100 letters, digits, dots, dashes and underscores, and starts with a letter or a digit";
            return Err(Cause::new(ErrorKind::InvalidInput, why));
        }
        let siblings = ambient::resolve(&all_branches()?).0.join(name_for(base.root()));
        Ok(Self { siblings, name: name.to_owned() })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn path(&self) -> PathBuf {
        self.siblings.join(&self.name)
    }

    /// Waits for the branch's exclusive lock, which is held until the result is dropped.
    pub(super) fn lock(&self) -> io::Result<Turn> {
        state::create_private(&self.siblings)?;
        let file = File::create(self.siblings.join(format!(".{}.lock", self.name)))?;
        file.lock().map(|()| Turn(file, std::process::id()))
    }

    /// Creates the branch's directory, removing any leftovers. The branch must be locked, and must
    /// have no history file.
    pub(super) fn create(&self) -> Result<(), Cause> {
        if self.path().exists() {
            state::remove_tree(&self.path()).map_err(io::Error::from)?;
        }
        state::create_private(&self.path().join(USERS))?;
        Ok(())
    }

    /// Marks the branch as open until the result is dropped. The branch must be locked.
    pub(super) fn add_user(&self, name: &str) -> io::Result<Turn> {
        let file = File::create(self.path().join(USERS).join(name))?;
        file.lock_shared().map(|()| Turn(file, std::process::id()))
    }

    /// Returns the names of the locked files in `users/`, which stand for open handles, and removes
    /// the unlocked ones. The branch must be locked.
    pub(super) fn users(&self) -> io::Result<Vec<String>> {
        let mut open = Vec::new();
        for entry in fs::read_dir(self.path().join(USERS))? {
            let entry = entry?;
            match File::open(entry.path())?.try_lock() {
                Ok(()) => fs::remove_file(entry.path())?,
                Err(TryLockError::WouldBlock) => open.extend(entry.file_name().into_string()),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(open)
    }

    pub(super) fn remove(&self) -> Result<(), Cause> {
        let history = self.path().join(HISTORY);
        let missing = || io::Error::new(io::ErrorKind::NotFound, "there is no branch of that name");
        history.exists().then_some(()).ok_or_else(missing)?;
        let _turn = self.lock()?;
        if !self.users()?.is_empty() {
            return Err(Cause::new(ErrorKind::ResourceBusy, "a process has the branch open"));
        }
        // Remove the history first, so that a crash cannot leave a branch that lacks some of its files.
        fs::remove_file(history)?;
        sync_dir(&self.path())?;
        Ok(state::remove_tree(&self.path()).map_err(io::Error::from)?)
    }
}

/// A locked file, and the process that locked it.
#[derive(Debug)]
pub(super) struct Turn(File, u32);

#[cfg(unix)]
impl std::os::fd::AsFd for Turn {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Turn {
    /// Unlocks explicitly, because a child that another thread is starting briefly holds a copy of the
    /// descriptor.
    fn drop(&mut self) {
        if self.1 == std::process::id() {
            let _ = self.0.unlock();
        }
    }
}

pub(super) fn sync_dir(dir: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(dir)?.sync_all() } else { Ok(()) }
}
