//! The state that the git guard keeps between changes: cached referents, and the paths that checked
//! files point to.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::peers::Peers;
use super::referents::Referent;
use super::refusal;
use crate::error::Cause;
use crate::vfs::policy::fold_case;
use crate::vfs::{GuardedDir, path};

/// How long cached referents are used. A running command's guard notices within this time that the
/// user has changed git's settings.
const MAX_AGE: Duration = Duration::from_secs(1);
const MAX_ROUTE_BYTES: usize = 16 << 20;

/// Counts the changes that have made or moved a repository, or may have.
static GENERATION: AtomicU64 = AtomicU64::new(0);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A [`Referent`], by its case-folded path from the root.
#[derive(Debug)]
pub(super) struct ProtectedPath {
    pub(super) at: Vec<u8>,
    pub(super) referrer: String,
    pub(super) inode: Option<(u64, u64)>,
    /// The path from the root of [`Referent::original`], in its own case.
    pub(super) original: Option<Vec<u8>>,
}

impl ProtectedPath {
    pub(super) fn all(root: &std::path::Path, referents: Vec<Referent>) -> Vec<Self> {
        let from_root = |Referent { location, referrer, inode, original, .. }| {
            let at = fold_case(&path::to_bytes(location.strip_prefix(root).ok()?));
            let original =
                original.and_then(|it| Some(path::to_bytes(it.strip_prefix(root).ok()?).into()));
            Some(Self { at, referrer, inode, original })
        };
        referents.into_iter().filter_map(from_root).collect()
    }
}

/// Caches the referents of the repository, if any, in each ancestor directory of a changed entry.
/// Without the cache, every change would look for a repository in every directory above it.
#[derive(Debug, Default)]
pub(super) struct ReferentCache(Mutex<Option<(Instant, Generation, Vec<CachedDir>)>>);

/// The values of [`GENERATION`] and of `Peers::generation` when the cache was filled.
type Generation = (u64, [u8; 8]);

#[derive(Debug)]
struct CachedDir {
    protected: Vec<ProtectedPath>,
    /// Maps the name of each cached subdirectory to its index in the cache's list.
    children: HashMap<Vec<u8>, usize>,
}

impl ReferentCache {
    /// Empties the cache of every guard in this process.
    pub(super) fn clear(&self) {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }

    /// Calls `check` with the referents of each directory from the root down to `dir`. `find`
    /// computes the referents of a directory that is not in the cache.
    pub(super) fn along(
        &self,
        (root, peers): (&GuardedDir, &Peers),
        dir: &[u8],
        find: impl Fn(&GuardedDir, &[u8]) -> Result<Vec<ProtectedPath>, Cause>,
        mut check: impl FnMut(&[ProtectedPath]) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let new = |protected| CachedDir { protected, children: HashMap::new() };
        let mut cache = lock(&self.0);
        let generation = (GENERATION.load(Ordering::Relaxed), peers.generation());
        cache
            .take_if(|(since, filled_in, _)| *filled_in != generation || since.elapsed() > MAX_AGE);
        let (_, _, dirs) = match &mut *cache {
            Some(cache) => cache,
            None => cache.insert((Instant::now(), generation, vec![new(find(root, b"")?)])),
        };
        check(&dirs[0].protected)?;
        let (mut position, mut end, mut opened) = (0, 0, None::<GuardedDir>);
        for name in path::names(dir) {
            end += usize::from(end > 0) + name.len();
            position = match dirs[position].children.get(name) {
                Some(&child) => child,
                None => {
                    opened = match opened {
                        Some(parent) => parent.open_dir(name)?,
                        None => root.open_dir(&dir[..end])?,
                    };
                    let Some(opened) = &opened else { break };
                    let child = dirs.len();
                    dirs.push(new(find(opened, &dir[..end])?));
                    dirs[position].children.insert(name.to_vec(), child);
                    child
                }
            };
            check(&dirs[position].protected)?;
        }
        Ok(())
    }
}

/// The *routes*: the host paths that checked files point to, on which no symlink may be placed.
/// Each is stored as `[case-folded path, path]`. The `usize` is the total length of the paths.
#[derive(Debug, Default)]
pub(super) struct Routes(Mutex<(BTreeSet<[Vec<u8>; 2]>, usize)>);

impl Routes {
    pub(super) fn add(&self, route: &[u8]) -> Result<(), Cause> {
        let (routes, bytes) = &mut *lock(&self.0);
        if *bytes + route.len() > MAX_ROUTE_BYTES {
            return Err(refusal("this command has written too many paths for git to follow"));
        }
        *bytes += route.len() * usize::from(routes.insert([fold_case(route), route.to_vec()]));
        Ok(())
    }

    /// For each route that ends at `at` or passes through it, returns the part after `at`.
    pub(super) fn through(&self, at: &[u8]) -> Vec<Vec<u8>> {
        let ((routes, _), folded) = (&*lock(&self.0), fold_case(at));
        let near = routes.range([folded.clone(), Vec::new()]..);
        near.take_while(|[key, _]| key.starts_with(&folded))
            .filter(|[key, _]| path::is_within(key, &folded))
            .map(|[_, route]| {
                Vec::from_iter(path::names(route).skip(path::names(at).count())).join(&b'/')
            })
            .collect()
    }
}
