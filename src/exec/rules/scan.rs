//! Finds what a mount's patterns match, for a command that has no broker.
//!
//! The scan walks the tree once, so it can miss an entry that is moved meanwhile. A directory that
//! cannot be searched within the limits below is restricted entirely, and reported, instead of failing
//! the scan: a command can leave any tree behind, and the next command must still start.

#![cfg_attr(not(unix), allow(dead_code, reason = "no command runs there"))]

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{ExpectedInode, RuleMatch};
use crate::error::{Cause, OsError};
use crate::metadata::Timestamp;
use crate::vfs::policy::{Effect, MatchState};
use crate::vfs::{Mount, ScanDir, ScanEntries, Vfs, path};
use crate::{ErrorKind, FileType};

/// The most times that one directory is listed. A directory is listed again if an entry vanishes
/// before it is examined, because the entry may have been renamed within the directory.
const MAX_LISTINGS: usize = 3;
/// The maximum directory depth. Each level holds a descriptor and a stack frame.
const MAX_DEPTH: usize = 64;
/// The maximum cost of the scan. Reading one directory entry costs 1.
const MAX_COST: usize = 4_000_000;
/// The additional cost of an entry that is also examined and stored as a [`ScannedEntry`].
const NODE_COST: usize = 8;
/// The most kernel mounts that are used to cover the matched entries. The time to set them up grows
/// quadratically with their number.
const MAX_MOUNTS: usize = 2048;
/// `PATH_MAX`, less room for one more name and for the launcher's own prefixes.
const MAX_PATH: usize = if cfg!(target_os = "linux") { 4096 } else { 1024 } - 320;

/// Returns the entries of `mount` that its patterns match. `prefix` is the length of the longest
/// path that the launcher will use for the mount.
pub(super) fn find_matches(
    vfs: &Vfs,
    mount: &Mount,
    prefix: usize,
    launch: SystemTime,
) -> Result<Vec<RuleMatch>, Cause> {
    let state = mount.restrictions.root_state();
    let mut root = ScannedEntry { effect: effect(state), ..ScannedEntry::default() };
    let mut walk = ScanWalk {
        vfs,
        mount,
        strongest: if mount.needs().denies { Effect::Deny } else { Effect::Protect },
        has_unshared_files: mount.needs().copies_shared_files,
        launch: launch.into(),
        location: mount.location.clone(),
        longest: mount.location.len() + MAX_PATH.saturating_sub(prefix),
        cost: 0,
    };
    if walk.enters(state) && root.effect != Some(Effect::Deny) {
        let (top, bounds) =
            (mount.scan_dir(super::launcher_key()), Bounds { depth: MAX_DEPTH, cost: MAX_COST });
        walk.search(&mut root, &top, b".", state, bounds).map_err(|stop| match stop {
            ScanStop::Vanished => OsError::NoEntry.into(),
            ScanStop::TooLarge => crowded("to search"),
            ScanStop::Failed(error) => error.into(),
        })?;
        root.fit()?;
    }
    let mut found = Vec::new();
    root.report(Path::new(""), &mut found);
    Ok(found)
}

/// An entry that a pattern matches, or a directory that may contain such an entry.
#[derive(Default)]
struct ScannedEntry {
    /// The entry's type and inode when it was examined. It is `None` for the root.
    seen: Option<(FileType, ExpectedInode)>,
    /// The effect of the patterns on the entry, if it is stronger than their effect on the parent
    /// directory.
    effect: Option<Effect>,
    /// Whether the directory is restricted entirely, in place of the matches that it holds or may
    /// hold.
    is_widened: bool,
    children: BTreeMap<Vec<u8>, ScannedEntry>,
}

/// Why a directory was not searched to the end.
enum ScanStop {
    Vanished,
    TooLarge,
    Failed(io::Error),
}

impl From<io::Error> for ScanStop {
    fn from(error: io::Error) -> Self {
        if OsError::NotDir.is(&error) || error.kind() == io::ErrorKind::NotFound {
            return Self::Vanished;
        }
        Self::Failed(error)
    }
}

struct ScanWalk<'a> {
    vfs: &'a Vfs,
    mount: &'a Mount,
    /// The effect to apply to a directory that cannot be searched: the strongest that any pattern
    /// could have inside it.
    strongest: Effect,
    /// Whether the launch gives a private copy to each file that has a hard link outside the root
    /// or at a protected path. The launch cannot find such files in a directory that cannot be
    /// searched, so the scan must then find every such directory and make it read-only.
    has_unshared_files: bool,
    launch: Timestamp,
    /// The path in the sandbox of the entry that is being examined.
    location: Vec<u8>,
    /// The maximum length of a directory's location at which the paths of its entries still fit in
    /// `PATH_MAX`.
    longest: usize,
    /// The cost of the scan so far.
    cost: usize,
}

/// How far the search may go beneath a directory.
#[derive(Clone, Copy)]
struct Bounds {
    depth: usize,
    cost: usize,
}

impl ScanWalk<'_> {
    /// Whether a directory with this match state must be searched.
    fn enters(&self, state: &MatchState) -> bool {
        state.can_match_beneath() || (self.has_unshared_files && state.matched().is_none())
    }

    fn search(
        &mut self,
        node: &mut ScannedEntry,
        parent: &ScanDir,
        name: &[u8],
        state: &MatchState,
        bounds: Bounds,
    ) -> Result<(), ScanStop> {
        for _ in 0..MAX_LISTINGS {
            let (dir, entries) = parent.list(name)?;
            let mut has_lost_entry = false;
            for name in self.relevant_names(entries, state, bounds)? {
                if node.children.contains_key(&name) {
                    continue;
                }
                let end = self.location.len();
                self.location.push(b'/');
                self.location.extend_from_slice(&name);
                let examined = self.examine(&dir, &name, state, bounds);
                self.location.truncate(end);
                match examined {
                    Err(ScanStop::Vanished) => has_lost_entry = true,
                    child => drop(node.children.insert(name, child?)),
                }
            }
            if !has_lost_entry {
                break;
            }
        }
        Ok(())
    }

    /// Returns the names of the entries that match, and of the directories that must be searched.
    fn relevant_names(
        &mut self,
        entries: ScanEntries,
        state: &MatchState,
        bounds: Bounds,
    ) -> Result<Vec<Vec<u8>>, ScanStop> {
        let (mounts, mut names) = (self.vfs.mount_names_in(&self.location), Vec::new());
        for entry in entries {
            let entry = entry?;
            let is_dir = entry.file_type.is_dir();
            let own = self.advance(state, &entry.name, is_dir);
            let matters = added(&own, state).is_some() || (is_dir && self.enters(&own));
            self.cost += 1;
            if matters && !mounts.contains(&entry.name) {
                self.cost += NODE_COST;
                names.push(entry.name);
            }
            if self.cost > bounds.cost {
                return Err(ScanStop::TooLarge);
            }
        }
        // Sort the names, so that the same directories are restricted each time a limit is reached.
        names.sort_unstable();
        Ok(names)
    }

    /// Examines the entry `name` of `dir`, and searches it if it is a directory. `above` is the
    /// match state of `dir`, and `bounds` are the limits for `dir`.
    fn examine(
        &mut self,
        dir: &ScanDir,
        name: &[u8],
        above: &MatchState,
        bounds: Bounds,
    ) -> Result<ScannedEntry, ScanStop> {
        let found = dir.metadata(name)?;
        let state = self.advance(above, name, found.is_dir());
        // A birth time in the future does not prove that the entry is new. It may come from another
        // machine's clock, or from before this machine's clock was set back.
        let is_new = found
            .created
            .is_some_and(|created| created > self.launch && created <= SystemTime::now().into());
        let seen = Some((found.file_type, ExpectedInode { id: found.id, is_new }));
        let mut node =
            ScannedEntry { seen, effect: added(&state, above), ..ScannedEntry::default() };
        if !found.is_dir() || !self.enters(&state) || node.effect == Some(Effect::Deny) {
            return Ok(node);
        }
        let outcome = match bounds.depth.checked_sub(1) {
            Some(depth) if self.location.len() <= self.longest => {
                // Reserve a sixteenth of the remaining budget, so that one huge directory leaves
                // some for the directories after it.
                let cost = bounds.cost - bounds.cost.saturating_sub(self.cost) / 16;
                self.search(&mut node, dir, name, &state, Bounds { depth, cost })
            }
            _ => Err(ScanStop::TooLarge),
        };
        let strongest = if state.can_match_beneath() { self.strongest } else { Effect::Protect };
        match outcome {
            Err(ScanStop::TooLarge) => node.widen(strongest),
            // Restrict the whole of an unreadable directory. An earlier command could have made it
            // unreadable to hide a denied file from this scan, so that a later command can `chmod`
            // the directory and read the file.
            Err(ScanStop::Failed(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                node.widen(strongest);
            }
            // The kernel returns `EXDEV` for a directory that is moved away while it is being
            // opened.
            Err(ScanStop::Failed(error))
                if OsError::CrossDevice.is(&error) && !self.mount.is_no_xdev() =>
            {
                return Err(ScanStop::Vanished);
            }
            other => other?,
        }
        Ok(node)
    }

    fn advance(&self, directory: &MatchState, name: &[u8], is_dir: bool) -> MatchState {
        let mut state = directory.clone();
        self.mount.restrictions.patterns().advance(&mut state, name, is_dir);
        state
    }
}

/// Returns the effect of the matched pattern. `Mask` becomes `Deny`, which hides the contents just
/// as well.
fn effect(state: &MatchState) -> Option<Effect> {
    state.matched().map(|(effect, _)| if effect == Effect::Mask { Effect::Deny } else { effect })
}

/// Returns the effect of the patterns on `entry`, if it is stronger than their effect on the parent
/// `directory`.
fn added(entry: &MatchState, directory: &MatchState) -> Option<Effect> {
    effect(entry).filter(|_| effect(entry) > effect(directory))
}

fn crowded(purpose: &str) -> Cause {
    let message =
        format!("the sandbox's top directory has too many entries {purpose}; remove some");
    Cause::new(ErrorKind::InvalidInput, message)
}

impl ScannedEntry {
    /// Applies `effect` to the whole directory, in place of the matches inside it.
    fn widen(&mut self, effect: Effect) {
        (self.effect, self.is_widened) = (Some(effect), true);
        self.children.clear();
        if let Some((_, expected_inode)) = &mut self.seen {
            // Even a directory that was created after the launch began may hold older entries that
            // were moved into it. Clear `is_new`, so that the launch may not skip the directory.
            expected_inode.is_new = false;
        }
    }

    /// Returns the number of mounts that this subtree needs: one for each matched entry, and one
    /// for each ancestor directory, to keep it from being renamed.
    fn mounts_needed(&self) -> usize {
        let beneath: usize = self.children.values().map(Self::mounts_needed).sum();
        beneath + usize::from(beneath > 0 || self.effect.is_some())
    }

    fn strongest(&self) -> Option<Effect> {
        self.children.values().map(Self::strongest).fold(self.effect, Option::max)
    }

    /// Restricts whole directories until the tree needs at most [`MAX_MOUNTS`] mounts.
    fn fit(&mut self) -> Result<(), Cause> {
        let fits =
            |root: &mut Self| root.save_mounts(root.mounts_needed().saturating_sub(MAX_MOUNTS));
        if fits(self) {
            return Ok(());
        }
        // As a last resort, make the whole root read-only, so that protected entries need no mounts
        // of their own. Denying the root is not an option, because no command could start in it.
        self.forget_protected();
        (self.effect, self.is_widened) = (Some(Effect::Protect), true);
        if fits(self) { Ok(()) } else { Err(crowded("that are denied or hold something denied")) }
    }

    /// Reduces the number of mounts by `excess`, by restricting entirely the subdirectories that
    /// need the most. Returns whether that was possible.
    fn save_mounts(&mut self, mut excess: usize) -> bool {
        let mut savings: Vec<_> =
            self.children.values_mut().map(|c| (c.mounts_needed().saturating_sub(1), c)).collect();
        if savings.iter().map(|(saving, _)| saving).sum::<usize>() < excess {
            return false;
        }
        savings.sort_by_key(|(saving, _)| Reverse(*saving));
        for (saving, child) in savings {
            if excess == 0 || (saving > excess && child.save_mounts(excess)) {
                break;
            }
            child.widen(child.strongest().unwrap_or(Effect::Deny));
            excess = excess.saturating_sub(saving);
        }
        true
    }

    fn forget_protected(&mut self) {
        self.effect = self.effect.filter(|effect| *effect == Effect::Deny);
        self.children.values_mut().for_each(Self::forget_protected);
    }

    fn report(&self, at: &Path, found: &mut Vec<RuleMatch>) {
        if let Some(effect) = self.effect {
            let (file_type, expected_inode) = self.seen.unzip();
            let file_type = file_type.unwrap_or(FileType::Dir);
            found.push(RuleMatch {
                path: PathBuf::from(at),
                file_type,
                effect,
                expected_inode,
                is_widened: self.is_widened,
            });
        }
        for (name, child) in &self.children {
            if child.effect.is_some() || !child.children.is_empty() {
                child.report(&at.join(path::to_os(name)), found);
            }
        }
    }
}
