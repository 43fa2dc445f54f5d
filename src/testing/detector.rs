//! Finds out whether code that is not confined left its directory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::metadata::{FileId, Timestamp};
use crate::{FileTimes, Permissions, Result, Sandbox};

/// Deep enough that a hostile path, also through one hostile link, stays in the scratch directory.
const HOME: &str = "1/2/3/4/5/6/7";

const DECOYS: [&str; 6] = ["out/a", "out/b/a", "root-other/a", "a", "../a", "../../a"];

/// A scratch root ringed by decoys, for testing code that calls `std::fs` itself.
///
/// Give the code [`root`](Self::root) and hostile input, then ask what changed around it. Beside
/// the root are the directories `out` and `root-other`; they and three of its ancestors hold a file
/// `a`. All is removed when this is dropped.
///
/// **It detects, and does not confine.** It sees nothing beyond the root's eight scratch ancestors.
/// Code that is led further, or to an absolute path, acts on the real host.
///
/// ```
/// let detector = beneath::testing::EscapeDetector::new()?;
/// std::fs::write(detector.root().join("a"), "fine")?;
/// detector.assert_intact();
///
/// std::fs::write(detector.root().join("../out/a"), "not fine")?;
/// assert_eq!(detector.changes(), [std::path::Path::new("../out/a")]);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct EscapeDetector {
    scratch: Sandbox,
    root: PathBuf,
    before: Listing,
}

/// Each entry by its path in the scratch directory. `None` if it cannot be examined.
type Listing = BTreeMap<PathBuf, Option<EntryState>>;

#[derive(Debug, PartialEq)]
enum EntryState {
    /// The root, whose contents are the code's own business.
    Root(FileId),
    Decoy {
        id: FileId,
        permissions: Permissions,
        nlink: u64,
        modified: Timestamp,
        contents: Vec<u8>,
    },
}

impl EscapeDetector {
    /// What every decoy file holds. Output that contains it was read from outside the root.
    pub const SECRET: &'static str = "this is a decoy from outside the root";

    /// Makes the root and its decoys in the system's temporary directory.
    ///
    /// # Errors
    ///
    /// If that directory cannot be written.
    pub fn new() -> Result<Self> {
        let scratch = Sandbox::temp()?;
        let home = Path::new(HOME);
        for dir in ["root", "out/b", "root-other"] {
            scratch.create_dir_all(home.join(dir))?;
        }
        for decoy in DECOYS {
            scratch.write(home.join(decoy), Self::SECRET)?;
        }
        // With an old time on everything, even a change that was undone shows.
        let old = FileTimes::new().set_modified(SystemTime::UNIX_EPOCH);
        scratch.set_times(".", old)?;
        scratch.walk(".")?.try_for_each(|entry| scratch.set_times(entry?.path(), old))?;
        let root = scratch.root().join(home).join("root");
        Ok(Self { before: list_all(&scratch), scratch, root })
    }

    /// The directory that the code should stay in: an absolute, canonical host path.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The decoy directory `out`, as an absolute host path, to try as input or as a link's target.
    pub fn outside(&self) -> PathBuf {
        self.root.with_file_name("out")
    }

    /// What was made, changed, linked to or removed outside the root, relative to the root.
    pub fn changes(&self) -> Vec<PathBuf> {
        let after = list_all(&self.scratch);
        let mut changed: Vec<_> = self.before.keys().chain(after.keys()).collect();
        changed.retain(|path| self.before.get(*path) != after.get(*path));
        changed.sort();
        changed.dedup();
        let root = Path::new(".").join(HOME).join("root");
        let from_root = |path: &PathBuf| {
            let shared = root.iter().zip(path).take_while(|(a, b)| a == b).count();
            let shared = shared.min(root.iter().count() - 1);
            root.iter()
                .skip(shared)
                .map(|_| "..".as_ref())
                .chain(path.iter().skip(shared))
                .collect()
        };
        changed.into_iter().map(from_root).collect()
    }

    /// Panics, naming the [`changes`](Self::changes), if there are any.
    #[track_caller]
    pub fn assert_intact(&self) {
        let changes = self.changes();
        assert!(changes.is_empty(), "something outside the root changed: {changes:?}");
    }
}

fn list_all(scratch: &Sandbox) -> Listing {
    let root = Path::new(".").join(HOME).join("root");
    let small = scratch.with_read_limit(4096);
    let state = |path: &Path| {
        let found = scratch.symlink_metadata(path).ok()?;
        if path == root {
            return Some(EntryState::Root(found.id));
        }
        let contents = if found.is_file() { small.read(path).ok()? } else { Vec::new() };
        let crate::Metadata { id, permissions, nlink, modified, .. } = found;
        Some(EntryState::Decoy { id, permissions, nlink, modified, contents })
    };
    let mut list_all = Listing::from([(".".into(), state(Path::new(".")))]);
    let Ok(mut walk) = scratch.walk(".") else { return list_all };
    while let Some(entry) = walk.next() {
        // What cannot be listed shows as a changed mode and as missing entries.
        let Ok(entry) = entry else { continue };
        if entry.path() == root && entry.file_type().is_dir() {
            walk.skip_current_dir();
        }
        list_all.insert(entry.path().to_owned(), state(entry.path()));
    }
    list_all
}
