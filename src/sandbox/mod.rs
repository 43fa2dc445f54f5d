//! [`Sandbox`], and its operations in a file for each concept.

mod atomic;
mod attributes;
mod call;
mod contents;
mod dir_entry;
mod entries;
mod file;
mod inspect;
mod mount;
mod narrow;
mod open;
mod remove_tree;
mod rename;
mod temp;
mod walk;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

pub(crate) use self::call::{Intent, trace_refusal};
pub use self::dir_entry::DirEntry;
pub use self::file::File;
pub use self::open::OpenOptions;
pub use self::walk::{ReadDir, Walk};
use crate::audit::Sink;
use crate::vfs::backend::DirRef;
use crate::vfs::backend::disk::{self, DiskDir};
use crate::vfs::path;
use crate::vfs::resolve::{Mount, Role, View};
use crate::{Error, Operation, Result, ambient};

/// The root of a sandbox that has no host path. No lookup of it can succeed.
pub(crate) const NOWHERE: &str =
    if cfg!(windows) { r"\\?\NUL\sandbox" } else { "/dev/null/sandbox" };

/// One directory, and nothing outside it.
///
/// The root is opened once, and every operation works from that handle. A path is relative to the
/// root, or absolute and beneath it. One that stays inside behaves as it does with [`std::fs`] on
/// Linux. One that leaves, by `..`, by being absolute or through a symlink, fails with
/// [`PathEscapesSandbox`](crate::ErrorKind::PathEscapesSandbox) before anything is changed, however
/// the tree is being changed meanwhile. Clones are cheap and share the handle.
///
/// ```
/// use beneath::{ErrorKind, Sandbox};
///
/// let ws = Sandbox::temp()?;
/// ws.create_dir_all("a/b")?;
/// ws.write("a/b/../notes.txt", "hi")?;
/// assert_eq!(ws.read_to_string(ws.root().join("a/notes.txt"))?, "hi");
///
/// ws.symlink("..", "up")?;
/// assert_eq!(ws.write("up/x", "").unwrap_err().kind(), ErrorKind::PathEscapesSandbox);
/// # Ok::<(), beneath::Error>(())
/// ```
///
/// # What it does not stop
///
/// - A hard link or a mount that was inside the root already, unless
///   [`no_hard_link_writes`](Self::no_hard_link_writes) or
///   [`no_mount_crossing`](Self::no_mount_crossing) is used.
/// - A process with outside authority that moves a directory away while it is open here.
/// - Code in the same process that calls `std::fs` itself, and bugs in the kernel.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) inner: Arc<Inner>,
}

#[derive(Clone)]
pub(crate) struct Inner {
    pub(crate) view: View,
    root: PathBuf,
    pub(crate) read_limit: u64,
    sinks: Vec<Arc<dyn Sink>>,
    /// Host paths of audit logs and policy files, protected wherever they show up.
    pub(crate) guarded: Vec<PathBuf>,
    /// One lock for each root that was opened, in order of address. Handles that have rules take
    /// turns on them, so that none makes another's verdict stale between judging and acting.
    turns: Vec<Arc<RwLock<()>>>,
}

impl Sandbox {
    /// Opens the directory at `root`, which must exist. This is the only time that the path is
    /// looked up: renaming or replacing it afterwards changes nothing.
    pub fn new(root: impl AsRef<Path>) -> Result<Self> {
        let given = root.as_ref();
        let open = || {
            let (dir, canonical) = ambient::open_root(given)?;
            let alias = path::to_location(&std::path::absolute(given)?);
            Ok(Self::on_host(dir, canonical).with(|inner| {
                Arc::make_mut(&mut inner.view.root).role = Role::Top { alias: Some(alias) };
            }))
        };
        open().map_err(|error: std::io::Error| Error::new(Operation::New, given, error))
    }

    /// Takes over a directory that is already open. It has no host path: see [`root`](Self::root).
    pub fn from_dir(dir: cap_std::fs::Dir) -> Self {
        let opened_at = disk::host_path(&dir);
        Self::on_backend(DiskDir::root(dir))
            .with(|inner| Arc::make_mut(&mut inner.view.root).opened_at = opened_at)
    }

    fn on_host(dir: cap_std::fs::Dir, canonical: PathBuf) -> Self {
        Self::on_backend(DiskDir::root(dir)).with(|inner| {
            let root = Arc::make_mut(&mut inner.view.root);
            root.location = path::to_location(&canonical);
            root.opened_at = Some(canonical.clone());
            inner.root = canonical;
        })
    }

    /// A sandbox with no host path and no restrictions.
    pub(crate) fn on_backend(dir: DirRef) -> Self {
        let root = Arc::new(Mount {
            location: path::spell(Path::new(NOWHERE)).into_owned(),
            role: Role::Top { alias: None },
            dir,
            rights: Default::default(),
            opened_at: None,
            owner: None,
        });
        let inner = Inner {
            view: View { root, others: Vec::new(), rooted: false, strict: false },
            root: NOWHERE.into(),
            read_limit: 1 << 30,
            sinks: Vec::new(),
            guarded: Vec::new(),
            turns: vec![Arc::default()],
        };
        Self { inner: Arc::new(inner) }
    }

    /// The root's canonical path at the time that it was opened.
    ///
    /// A sandbox with no host path gives one that cannot resolve on the host, so that handing it to
    /// `std::fs` by mistake fails. The sandbox's own methods accept either kind.
    pub fn root(&self) -> &Path {
        &self.inner.root
    }

    #[inline]
    pub(crate) fn view(&self) -> &View {
        &self.inner.view
    }

    /// A new handle that differs from this one by `change`.
    pub(crate) fn with(&self, change: impl FnOnce(&mut Inner)) -> Self {
        let mut inner = Inner::clone(&self.inner);
        change(&mut inner);
        Self { inner: Arc::new(inner) }
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox").field("root", &self.root()).finish_non_exhaustive()
    }
}
