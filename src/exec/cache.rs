//! The cache directory that commands keep between runs. Each sandbox root has its own.

#![allow(clippy::disallowed_methods, reason = "a cache is a host path")]

use std::borrow::Cow;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::plan::{AccessMode, CommandRequest, Grant, GrantOrigin};
use crate::error::Cause;
use crate::state::{self, StateDir};
use crate::vfs::path;
use crate::{Error, Operation, Result, Sandbox, ambient};

/// The subdirectory of a cache that commands are granted. They are not granted the `ROOT` file
/// beside it, which holds the root's path.
const FILES: &str = "files";
const ROOT: &str = "root";

/// The environment variables that point tools at the cache, each with its subdirectory. Go, uv,
/// pip, pre-commit, ccache, Deno and Yarn 1 all derive their caches from `XDG_CACHE_HOME`.
const VARIABLES: &[(&str, &str)] = &[
    ("XDG_CACHE_HOME", "xdg"),
    ("BUN_INSTALL_CACHE_DIR", "bun"),
    ("CARGO_HOME", "cargo"),
    ("GOMODCACHE", "go-modules"),
    ("YARN_GLOBAL_FOLDER", "yarn"),
    ("npm_config_cache", "npm"),
];

/// The private cache of one root, under `$XDG_STATE_HOME/beneath/caches`.
///
/// [`Command::toolchain`](super::Command::toolchain) says which commands get it.
pub(crate) struct Cache {
    dir: PathBuf,
    root: PathBuf,
}

#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the CLI uses it"))]
impl Cache {
    /// Returns every root's cache, sorted by the root's path.
    pub(crate) fn list() -> Result<Vec<Self>> {
        let Some(all) = StateDir::Caches.path().filter(|all| all.exists()) else {
            return Ok(Vec::new());
        };
        let cache = |entry: io::Result<fs::DirEntry>| {
            let dir = entry?.path();
            let root = path::to_os(&fs::read(dir.join(ROOT)).unwrap_or_default()).into_owned();
            Ok(Self { dir, root })
        };
        let caches = fs::read_dir(&all).and_then(|entries| entries.map(cache).collect());
        let mut caches: Vec<Self> =
            caches.map_err(|error| Error::new(Operation::ReadDir, &all, error))?;
        caches.sort_by(|a, b| a.root.cmp(&b.root));
        Ok(caches)
    }

    /// The path that the root had when a command last used the cache.
    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// The cache's own directory.
    pub(crate) fn path(&self) -> &Path {
        &self.dir
    }

    /// Whether the directory that the cache belongs to is no longer at [`root`](Self::root).
    pub(crate) fn is_orphaned(&self) -> bool {
        name_for(&self.root).ok().as_deref() != self.dir.file_name().and_then(|name| name.to_str())
    }

    /// Removes the cache. The root's next command starts a new one.
    pub(crate) fn remove(self) -> Result<()> {
        state::remove_tree(&self.dir)
    }
}

/// Returns the directory name for the cache of `root`. The name is made of the inode number and
/// creation time of `root`, so it survives a rename and no other directory shares it.
fn name_for(root: &Path) -> io::Result<String> {
    let found = Sandbox::new(root)?.metadata(".")?;
    let (seconds, nanos) =
        found.created.map_or((found.id.dev as i64, 0), |it| (it.seconds, it.nanos));
    Ok(format!("{:x}-{seconds:x}-{nanos:x}", found.id.ino))
}

/// Returns the `FILES` subdirectory of the cache of `root`, creating it if it is missing. `all` is
/// the directory that holds every cache.
fn open(all: &Path, root: &Path) -> io::Result<PathBuf> {
    let (dir, name) = (all.join(name_for(root)?), path::to_bytes(root));
    if fs::read(dir.join(ROOT)).ok().as_deref() != Some(&name) {
        state::create_private(&dir.join(FILES))?;
        fs::write(dir.join(ROOT), name)?;
    }
    Ok(dir.join(FILES))
}

/// Keeps a command away from other sandboxes' data in `$XDG_STATE_HOME/beneath`, and grants the
/// command its own cache.
///
/// The directory that stores all branches is hidden if the command could read it, and the directory
/// that stores all caches is hidden if the command could write it. If `wants_cache` is set and the
/// caches were not hidden, the command is granted the cache of its sandbox's root.
pub(super) fn with_state<'a>(
    mut request: Cow<'a, CommandRequest>,
    sandbox: &Sandbox,
    wants_cache: bool,
) -> Result<(Cow<'a, CommandRequest>, Sandbox), Cause> {
    let (mounts, mut hiding) = (sandbox.vfs().host_paths()?, sandbox.clone());
    let reaches = |dir: &Path, least: AccessMode| {
        let chosen = request
            .grants
            .iter()
            .filter(|it| it.origin == GrantOrigin::Caller && it.access >= least);
        let chosen = chosen
            .filter_map(|grant| Some(ambient::resolve(&std::path::absolute(&grant.path).ok()?).0));
        let real = ambient::resolve(dir).0;
        chosen.chain(mounts.iter().cloned()).any(|top| real.starts_with(top))
    };
    let mut caches = StateDir::Caches.path();
    let exposed = [
        StateDir::Branches.path().filter(|dir| reaches(dir, AccessMode::Read)),
        caches.take_if(|dir| reaches(dir, AccessMode::Write)),
    ];
    for dir in exposed.into_iter().flatten().filter(|dir| dir.is_dir()) {
        hiding = state::hide(&hiding, &dir)?;
    }
    // Give no cache to a temporary root, because the cache would remain after the root is removed.
    // Give none to a command that runs as another user, who could not enter the cache directory.
    let is_usable = wants_cache && request.user.is_none() && !sandbox.vfs().is_temporary();
    // A cache only saves time, so a command runs without one if it cannot be made.
    if let Some(dir) = caches.filter(|_| is_usable).and_then(|all| open(&all, sandbox.root()).ok())
    {
        let request = request.to_mut();
        let variables = &mut request.environment.extra;
        // A toolchain points `GOMODCACHE` and `CARGO_HOME` at the user's own package caches, which
        // the command cannot write. If the command may download from the package registry, remove
        // the variable, so that the loop below points it at the writable private cache.
        let allows = |domain| request.network_grants.hosts.iter().any(|host| host.contains(domain));
        if allows("golang.org") {
            variables.remove(OsStr::new("GOMODCACHE"));
        }
        if allows("crates.io")
            && let Some(home) = variables.remove(OsStr::new("CARGO_HOME"))
        {
            link_cargo_config(&dir, Path::new(&home));
        }
        for (name, within) in VARIABLES {
            variables.entry(name.into()).or_insert_with(|| dir.join(within).into());
        }
        // Tell uv to copy. Otherwise it warns on each run that it cannot hard-link from its cache
        // into the root.
        variables.insert("UV_LINK_MODE".into(), "copy".into());
        request.grants.push(Grant {
            path: dir,
            access: AccessMode::Write,
            origin: GrantOrigin::Optional,
        });
    }
    Ok((request, hiding))
}

/// Links the user's cargo settings, such as a registry's mirror, into the `CARGO_HOME` of the cache
/// at `dir`.
fn link_cargo_config(dir: &Path, cargo_home: &Path) {
    let Ok(cache) = Sandbox::new(dir) else { return };
    _ = cache.create_dir("cargo");
    for name in ["config", "config.toml"] {
        _ = cache.symlink(cargo_home.join(name), Path::new("cargo").join(name));
    }
}
