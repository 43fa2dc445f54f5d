//! The git guard. It lets commands and tools use git, but refuses changes that would make the
//! user's own git run a program or access files outside the sandbox.
//!
//! Git obeys the hooks and settings in a *git directory*, and treats any directory with the right
//! entries (such as `HEAD`, `objects` and `refs`) as one. The guard keeps every git directory in
//! the root harmless, apart from what the user put there:
//!
//! - `layout` recognizes a git directory, and says what git does with each entry in it.
//! - A hook cannot be created or changed. A *checked file*, such as `config`, is written only after
//!   `contents` has checked the new contents. It is always written as a new inode, so that no
//!   existing descriptor or hard link can alter it after the check.
//! - `trees` applies the same checks to a directory that is about to become a git directory, or to be
//!   moved into one.
//! - `referents` finds the *referents*: the scripts, hook directories and included files that the
//!   user's own settings name. The guard refuses changes to them.
//! - `peers` keeps the guards of two processes from racing.

mod cache;
pub(crate) mod config;
mod contents;
mod index;
mod layout;
#[cfg(feature = "exec")]
mod patterns;
mod peers;
mod referents;
mod review;
mod trees;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::cache::{ProtectedPath, ReferentCache, Routes};
#[cfg(feature = "exec")]
pub(super) use self::patterns::protect;
use self::peers::Peers;
use self::referents::{References, Referent};
use self::review::Review;
use super::Outside;
use crate::ErrorKind;
use crate::error::Cause;
use crate::vfs::policy::fold_case;
use crate::vfs::{Guard, GuardVerdict, GuardedChange, GuardedDir, LockKind, Vfs, path};

/// The state shared by the guards of all the mounts of one handle.
#[derive(Debug)]
struct SharedState {
    /// Where each guarded mount is on the host.
    roots: Vec<PathBuf>,
    outside: Outside,
    global: References,
    routes: Routes,
}

/// The guard of one mount.
#[derive(Debug)]
struct GitGuard {
    /// Where the mount is on the host, as a path and as bytes.
    root: PathBuf,
    root_location: Vec<u8>,
    shared: Arc<SharedState>,
    /// The referents of the global settings, and of the repositories at and above the root, as they
    /// were when the guard was created.
    known: Vec<ProtectedPath>,
    /// Whether `known` includes the referents of the repository at the root. False if that
    /// repository's settings could not be read.
    knows_root: bool,
    cache: ReferentCache,
    peers: Peers,
}

/// Returns `vfs` with a git guard on each writable mount.
pub(super) fn guard(vfs: &Vfs, outside: Outside) -> Vfs {
    let (global, routes) = (References::global(), Routes::default());
    let shared =
        Arc::new(SharedState { roots: vfs.writable_host_paths(), outside, global, routes });
    vfs.with_guard(|root| Arc::new(GitGuard::new(root, shared.clone())))
}

impl GitGuard {
    /// Creates the guard for the mount at `root`. Git's settings at and above `root` are read now,
    /// because the thread that later reviews a command's changes has only the command's rights.
    fn new(root: PathBuf, shared: Arc<SharedState>) -> Self {
        let (known, knows_root) = referents_from_above(&shared.global, &root);
        Self {
            known: ProtectedPath::all(&root, known),
            root_location: path::to_location(&root),
            peers: Peers::of(&root),
            root,
            shared,
            knows_root,
            cache: ReferentCache::default(),
        }
    }

    /// Invalidates the referent cache of every guard, in this process and in others, since another
    /// command may be changing the same tree.
    fn clear_caches(&self) {
        self.cache.clear();
        self.peers.announce();
    }

    fn host_path(&self, at: &[u8]) -> PathBuf {
        self.root.join(path::to_os(at))
    }
}

/// Returns the referents in `root` of the global settings and of each repository whose work tree
/// contains `root`. The flag is false if `root` has a repository whose settings could not be read.
fn referents_from_above(global: &References, root: &Path) -> (Vec<Referent>, bool) {
    let mut repositories = root.ancestors().map(|dir| global.in_work_tree(root, dir)).peekable();
    let knows_root = repositories.peek().is_some_and(Result::is_ok);
    let mut referents = global.outside_repositories(root);
    referents.extend(repositories.flatten().flatten());
    (referents, knows_root)
}

impl Guard for GitGuard {
    fn is_structural(&self, at: &[u8], change: GuardedChange<'_>) -> bool {
        match change {
            GuardedChange::Attributes
            | GuardedChange::Write
            | GuardedChange::LinkFrom
            | GuardedChange::Remove => false,
            GuardedChange::Rename(_) | GuardedChange::Symlink(_) | GuardedChange::LinkTo(_) => true,
            GuardedChange::CreateFile | GuardedChange::Contents(_) | GuardedChange::Create(_) => {
                let name = fold_case(path::split_last(at).1);
                layout::MARKERS.contains(&&*name) || matches!(&*name, b".git" | b"config")
            }
        }
    }

    fn exclude_others(&self, kind: LockKind) -> std::io::Result<Box<dyn std::fmt::Debug + '_>> {
        Ok(Box::new(self.peers.lock(kind)?))
    }

    fn review(
        &self,
        root: &GuardedDir,
        at: &[u8],
        change: GuardedChange<'_>,
    ) -> Result<GuardVerdict, Cause> {
        Review { guard: self, root }.of(at, change)
    }
}

fn refusal(why: impl AsRef<str>) -> Cause {
    Cause::new(ErrorKind::PolicyDenied, format!("{} (git guard)", why.as_ref()))
}

/// Yields the path and depth of each ancestor of `at`, from the root down. For `a/b/c`, these are
/// `("", 0)`, `("a", 1)` and `("a/b", 2)`.
fn splits(at: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    let slashes = (0..at.len()).filter(|&index| at[index] == b'/');
    let ends = (!at.is_empty()).then_some(0).into_iter().chain(slashes);
    ends.enumerate().map(|(depth, end)| (&at[..end], depth))
}
