//! Finds what a mount's patterns match, in a tree that may be hostile and may be changing.
//!
//! One walk can miss a folder that is moved meanwhile. So the tree is gone over again, reading only
//! the folders that have changed, until none has. Whatever cannot be searched within the bounds
//! here is covered whole: a command can leave any tree behind, and the next must still start.

#![cfg_attr(not(unix), allow(dead_code, reason = "no command runs there"))]

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{ExpectedInode, RuleMatch, tree_changed};
use crate::error::{Cause, OsError};
use crate::metadata::{FileId, Timestamp};
use crate::vfs::policy::{Effect, MatchState};
use crate::vfs::{Mount, ScanDir, ScanEntries, Vfs, path};
use crate::{ErrorKind, FileType, Metadata};

/// A busy tree never comes to rest.
const MOST_PASSES: usize = 6;
/// Of one folder in one pass, while its entries vanish before they can be looked at.
const MOST_LISTINGS: usize = 32;
/// A folder that has just changed is read again in each pass until this much work has gone into it,
/// to catch sight of what is being moved in and out.
const WORK_OF_WATCHING: usize = 4096;
const MOST_GLANCES: usize = 12;
/// Each level holds a descriptor and a stack frame.
const MOST_DEPTH: usize = 64;
/// For one pass, in entries read.
const MOST_WORK: usize = 4_000_000;
/// What an entry counts for if it is also examined and remembered.
const WORK_OF_NODE: usize = 8;
/// Each is a mount, and the kernel's time for them is quadratic.
const MOST_COVERS: usize = 2048;
/// `PATH_MAX`, less room for one more name and for the launcher's own prefixes.
const LONGEST_PATH: usize = if cfg!(target_os = "linux") { 4096 } else { 1024 } - 320;

/// `prefix` is the length of the longest path by which the launcher will know the mount.
pub(super) fn find_matches(
    vfs: &Vfs,
    mount: &Mount,
    prefix: usize,
    launch: SystemTime,
) -> Result<Vec<RuleMatch>, Cause> {
    let state = mount.restrictions.root_state();
    let mut root = Node { effect: effect(state), ..Node::default() };
    if state.can_match_beneath() && root.effect != Some(Effect::Deny) {
        let mut scan = Scan {
            vfs,
            mount,
            launch: launch.into(),
            location: mount.location.clone(),
            longest: mount.location.len() + LONGEST_PATH.saturating_sub(prefix),
            pass: 0,
            work: 0,
            has_listed: false,
            wanted: HashSet::new(),
            glimpses: HashMap::new(),
        };
        scan.settle(&mut root)?;
        root.fit()?;
    }
    let mut found = Vec::new();
    root.report(Path::new(""), &mut found);
    Ok(found)
}

/// An entry that is matched, or a folder in which one could be.
#[derive(Default)]
struct Node {
    /// The root has none.
    seen: Option<(FileType, ExpectedInode)>,
    /// Only if it is more than its folder's.
    effect: Option<Effect>,
    /// It has been given up on, and is denied whole.
    is_closed: bool,
    /// What the folder was when it was listed, unless a later change might not show in that.
    stamp: Option<Stamp>,
    /// The last one that came here.
    pass: usize,
    children: BTreeMap<Vec<u8>, Node>,
}

type Stamp = (FileId, Timestamp);

/// Why a folder was not searched to the end.
enum Halt {
    Vanished,
    Restless,
    TooLarge,
    Failed(io::Error),
}

impl From<io::Error> for Halt {
    fn from(error: io::Error) -> Self {
        if OsError::NotDir.is(&error) || error.kind() == io::ErrorKind::NotFound {
            return Self::Vanished;
        }
        Self::Failed(error)
    }
}

struct Scan<'a> {
    vfs: &'a Vfs,
    mount: &'a Mount,
    launch: Timestamp,
    /// Of the entry at hand.
    location: Vec<u8>,
    /// The longest location of a folder whose entries can still be named to the kernel.
    longest: usize,
    pass: usize,
    /// These two are of the current pass.
    work: usize,
    has_listed: bool,
    /// ScanEntries older than the launch that have matched, or have been seen to move.
    wanted: HashSet<FileId>,
    /// What has come and gone since the first pass, by a hash of its location.
    glimpses: HashMap<u64, Glimpse>,
}

/// The best look that was had at a passing entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Glimpse {
    /// It could be anything: a mover in step with the search is gone before every `stat`.
    Listed,
    /// It is known to be new, or is wanted.
    Examined,
}

/// How far the search may go beneath a folder.
#[derive(Clone, Copy)]
struct Bounds {
    depth: usize,
    work: usize,
}

impl Scan<'_> {
    fn settle(&mut self, root: &mut Node) -> Result<(), Cause> {
        let (mount, bounds) = (self.mount, Bounds { depth: MOST_DEPTH, work: MOST_WORK });
        for pass in 1..=MOST_PASSES {
            (self.pass, self.work, self.has_listed) = (pass, 0, false);
            match self.search(
                root,
                &mount.scan_dir(),
                b".",
                mount.restrictions.root_state(),
                bounds,
            ) {
                Ok(()) if !self.has_listed => return Ok(()),
                Ok(()) => {}
                Err(Halt::Vanished) => return Err(OsError::NoEntry.into()),
                Err(Halt::Restless) => return Err(tree_changed()),
                Err(Halt::TooLarge) => return Err(crowded("to search")),
                Err(Halt::Failed(error)) => return Err(error.into()),
            }
            root.each(&mut |node, seen| {
                self.wanted.extend((node.effect.is_some() && !seen.is_new).then_some(seen.id));
            });
        }
        root.each(&mut |_, seen| {
            self.wanted.remove(&seen.id);
        });
        // One that has dropped out of sight may have been moved to where the pass had been.
        let is_elusive = self.glimpses.values().any(|&glimpse| glimpse == Glimpse::Listed);
        if self.wanted.is_empty() && !is_elusive { Ok(()) } else { Err(tree_changed()) }
    }

    /// Notes a look at the entry at hand.
    fn glimpse(&mut self, look: Glimpse) {
        if self.pass > 1 {
            let key = self.glimpses.hasher().hash_one(&self.location);
            let best = self.glimpses.entry(key).or_insert(look);
            *best = look.max(*best);
        }
    }

    fn search(
        &mut self,
        node: &mut Node,
        parent: &ScanDir,
        name: &[u8],
        state: &MatchState,
        bounds: Bounds,
    ) -> Result<(), Halt> {
        let (mut lost_folder, mut watched) = (false, 0);
        for listings in 1..=MOST_LISTINGS {
            let (dir, entries) = parent.list(name)?;
            let (stamp, work) = (stamp(&dir.metadata(b".")?), self.work);
            if stamp.is_none() || stamp != node.stamp {
                self.list(node, entries, state, bounds)?;
                node.stamp = stamp;
            }
            self.work += WORK_OF_NODE * node.children.len();
            watched += self.work - work;
            let is_busy = self.pass > 1 && stamp.is_none();
            let is_watching = is_busy && listings < MOST_GLANCES && watched < WORK_OF_WATCHING;
            let mut lost = Vec::new();
            lost_folder = false;
            for (name, child) in &mut node.children {
                if std::mem::replace(&mut child.pass, self.pass) == self.pass {
                    continue;
                }
                let end = self.location.len();
                self.location.push(b'/');
                self.location.extend_from_slice(name);
                let outcome = self.examine(child, &dir, name, state, bounds);
                if matches!(outcome, Err(Halt::Vanished)) {
                    self.glimpse(Glimpse::Listed);
                }
                self.location.truncate(end);
                match outcome {
                    Err(Halt::Vanished) => {
                        lost_folder |= added(&self.advance(state, name, true), state).is_none();
                        lost.push(name.clone());
                    }
                    other => other?,
                }
            }
            if lost.is_empty() && !is_watching {
                return Ok(());
            }
            // They may be here still, under other names.
            lost.iter().for_each(|name| drop(node.children.remove(name)));
            node.stamp = None;
            if is_watching {
                fall_out_of_step();
            }
        }
        if lost_folder { Err(Halt::Restless) } else { Ok(()) }
    }

    /// Reads a folder anew, and keeps what is known of the entries that it still has.
    fn list(
        &mut self,
        node: &mut Node,
        entries: ScanEntries,
        state: &MatchState,
        bounds: Bounds,
    ) -> Result<(), Halt> {
        self.has_listed = true;
        let mut known = std::mem::take(&mut node.children);
        let mounts = self.vfs.mount_names_in(&self.location);
        for entry in entries {
            let entry = entry?;
            self.work += 1;
            if self.work + WORK_OF_NODE * node.children.len() > bounds.work {
                return Err(Halt::TooLarge);
            }
            let is_dir = entry.file_type.is_dir();
            let own = self.advance(state, &entry.name, is_dir);
            let matters = added(&own, state).is_some() || (is_dir && own.can_match_beneath());
            if matters && !mounts.contains(&entry.name) {
                let child = known.remove(&entry.name).unwrap_or_default();
                node.children.insert(entry.name, child);
            }
        }
        Ok(())
    }

    /// `above` and `bounds` are those of `dir`.
    fn examine(
        &mut self,
        node: &mut Node,
        dir: &ScanDir,
        name: &[u8],
        above: &MatchState,
        bounds: Bounds,
    ) -> Result<(), Halt> {
        let found = dir.metadata(name)?;
        if node.is_closed && node.seen.is_some_and(|(_, seen)| seen.id == found.id) {
            return Ok(());
        }
        let state = self.advance(above, name, found.is_dir());
        // A birth in the future is the work of another clock, and proves nothing.
        let is_new = found
            .created
            .is_some_and(|created| created > self.launch && created <= SystemTime::now().into());
        let has_arrived = self.pass > 1 && node.seen.is_none_or(|(_, seen)| seen.id != found.id);
        if has_arrived {
            self.glimpse(Glimpse::Examined);
            // Without a time of birth, a build's passing folders could not be told from moved ones.
            self.wanted.extend((found.created.is_some() && !is_new).then_some(found.id));
        }
        node.seen = Some((found.file_type, ExpectedInode { id: found.id, is_new }));
        (node.effect, node.is_closed) = (added(&state, above), false);
        if !found.is_dir() || !state.can_match_beneath() || node.effect == Some(Effect::Deny) {
            (node.stamp, node.children) = Default::default();
            return Ok(());
        }
        if node.children.is_empty() && node.stamp.is_some() && node.stamp == stamp(&found) {
            return Ok(());
        }
        let outcome = match bounds.depth.checked_sub(1) {
            Some(depth) if self.location.len() <= self.longest => {
                // Some is kept back, so that one flooded folder does not close those after it.
                let work = bounds.work - bounds.work.saturating_sub(self.work) / 16;
                self.search(node, dir, name, &state, Bounds { depth, work })
            }
            _ => Err(Halt::TooLarge),
        };
        match outcome {
            Err(Halt::Restless | Halt::TooLarge) => node.close(Effect::Deny),
            // A command could have locked it, so as to unlock it and read what it holds now.
            Err(Halt::Failed(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                node.close(Effect::Deny);
            }
            // So the kernel says of a folder that is moved away while it is being opened.
            Err(Halt::Failed(error))
                if OsError::CrossDevice.is(&error) && !self.mount.is_no_xdev() =>
            {
                return Err(Halt::Vanished);
            }
            other => other?,
        }
        Ok(())
    }

    fn advance(&self, folder: &MatchState, name: &[u8], is_dir: bool) -> MatchState {
        let mut state = folder.clone();
        self.mount.restrictions.patterns().advance(&mut state, name, is_dir);
        state
    }
}

/// A mask hides the contents no less if it is applied as a denial.
fn effect(state: &MatchState) -> Option<Effect> {
    state.matched().map(|(effect, _)| if effect == Effect::Mask { Effect::Deny } else { effect })
}

/// The effect on an entry, if it is more than that on its folder.
fn added(entry: &MatchState, folder: &MatchState) -> Option<Effect> {
    effect(entry).filter(|_| effect(entry) > effect(folder))
}

/// `None` while the filesystem's clock may not have ticked since the last change.
fn stamp(folder: &Metadata) -> Option<Stamp> {
    let changed = folder.changed?;
    let tick_ms = if changed.nanos == 0 { 2000 } else { 20 };
    let age = changed.to_system().ok()?.elapsed().unwrap_or_else(|ahead| ahead.duration());
    (age.as_millis() > tick_ms).then_some((folder.id, changed))
}

/// Pauses for a random moment. A rename and a listing wait for the same lock, so a loop of renames
/// can fall in step with the search, and be elsewhere at every look.
fn fall_out_of_step() {
    std::thread::sleep(Duration::from_micros(1 + RandomState::new().hash_one(()) % 64));
}

fn crowded(purpose: &str) -> Cause {
    let message = format!("the sandbox's top folder has too many entries {purpose}; remove some");
    Cause::new(ErrorKind::InvalidInput, message)
}

impl Node {
    /// Covers the folder itself in place of what is in it.
    fn close(&mut self, effect: Effect) {
        (self.effect, self.is_closed) = (Some(effect), true);
        (self.stamp, self.children) = Default::default();
        if let Some((_, expected_inode)) = &mut self.seen {
            // What it holds may be older than it is.
            expected_inode.is_new = false;
        }
    }

    fn each(&self, visit: &mut impl FnMut(&Self, ExpectedInode)) {
        if let Some((_, seen)) = self.seen {
            visit(self, seen);
        }
        self.children.values().for_each(|child| child.each(visit));
    }

    /// How many mounts it takes: one for each matched entry, and one to pin each folder above.
    fn covers(&self) -> usize {
        let beneath: usize = self.children.values().map(Self::covers).sum();
        beneath + usize::from(beneath > 0 || self.effect.is_some())
    }

    fn strongest(&self) -> Option<Effect> {
        self.children.values().map(Self::strongest).fold(self.effect, Option::max)
    }

    /// Brings the root within [`MOST_COVERS`].
    fn fit(&mut self) -> Result<(), Cause> {
        let fits = |root: &mut Self| root.shed(root.covers().saturating_sub(MOST_COVERS));
        if fits(self) {
            return Ok(());
        }
        // No command could start in a root that is hidden, but one can if it is read-only.
        self.forget_protected();
        self.effect = Some(Effect::Protect);
        if fits(self) { Ok(()) } else { Err(crowded("that are denied or hold something denied")) }
    }

    /// Saves `excess` mounts by closing the most crowded folders beneath, if that can be done.
    fn shed(&mut self, mut excess: usize) -> bool {
        let mut savings: Vec<_> =
            self.children.values_mut().map(|c| (c.covers().saturating_sub(1), c)).collect();
        if savings.iter().map(|(saving, _)| saving).sum::<usize>() < excess {
            return false;
        }
        savings.sort_by_key(|(saving, _)| Reverse(*saving));
        for (saving, child) in savings {
            if excess == 0 || (saving > excess && child.shed(excess)) {
                break;
            }
            child.close(child.strongest().unwrap_or(Effect::Deny));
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
            found.push(RuleMatch { path: PathBuf::from(at), file_type, effect, expected_inode });
        }
        for (name, child) in &self.children {
            if child.effect.is_some() || !child.children.is_empty() {
                child.report(&at.join(path::to_os(name)), found);
            }
        }
    }
}
