//! Finds a file's names in a mount, to compare their number with its link count.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::error::Cause;
use crate::metadata::{FileId, Timestamp};
use crate::vfs::lock::Key;
use crate::vfs::resolve::{
    Bookmark, Dentry, Descent, Ending, KnownNames, Mount, MountTable, Visit,
};
use crate::vfs::{guard, path};
use crate::{Access, Metadata};

/// The most times that the tree is walked for a file whose names keep changing.
const MAX_WALKS: usize = 3;

/// The most times that a file's names are counted while another process keeps changing the file.
const MAX_COUNTS: usize = 40;

/// The result of looking up a file's known names again.
enum Tally {
    /// The handle may change every name that the file has.
    AllWritable,
    /// Every known name still exists, but there are fewer writable names than the link count.
    TooFew,
    /// A known name has been moved or removed.
    Outdated,
}

/// Returns whether the file `found` has a name that is outside `mount`, or that may not be changed.
/// `own` is a name that the file is known to have.
pub(super) fn is_shared(
    mounts: &MountTable,
    mount: &Arc<Mount>,
    found: &Metadata,
    own: Option<&Dentry<'_>>,
) -> Result<bool, Cause> {
    let (mut found, mut held_still) = (found.clone(), false);
    for walks in 0..=MAX_WALKS {
        let mut known = mount.links.names_of(found.id);
        // `is_complete` says whether `known` lists every name that the file has in `mount`. A walk
        // can miss a name that is created or moved while it runs, so the list is complete only if
        // the file kept its names during the walk (`held_still`). A list from an earlier call is
        // trusted only on disk (`volume == 0`). In memory, the `ctime` may not advance when the
        // file changes, and a new walk is cheap.
        let is_complete = held_still || (found.id.volume == 0 && known.is_complete_for(&found));
        known.paths.extend(own.map(|own| own.path_in_mount()));
        known.paths.sort_unstable();
        known.paths.dedup();
        let tally = match (known.paths.len() as u64) < found.nlink {
            true => Tally::TooFew,
            false => count(mount, &found, &known.paths)?,
        };
        match tally {
            Tally::AllWritable => return Ok(false),
            Tally::TooFew if is_complete => return Ok(true),
            _ if walks == MAX_WALKS => break,
            _ => drop(index_tree(mounts, mount, Some(&found))?),
        }
        let Some(own) = own else {
            held_still = true;
            continue;
        };
        let now = own.peek().ok().filter(|now| now.id == found.id).ok_or(Cause::ResolveAgain)?;
        held_still = has_kept_names(&found, &now);
        found = now;
    }
    // The result is inconclusive, so retry instead of assuming that the file is shared. After a
    // needless copy, processes that have the file open would no longer see changes to it.
    Err(Cause::ResolveAgain)
}

/// Returns whether a file has kept its names between two `stat` calls. A write changes the `ctime`
/// too, but unlike a rename it also changes the `mtime`.
fn has_kept_names(before: &Metadata, now: &Metadata) -> bool {
    before.nlink == now.nlink && (before.changed == now.changed || before.modified != now.modified)
}

/// Returns the paths in `mount` that have recently been names of the file `found`.
pub(super) fn known_names(
    mounts: &MountTable,
    mount: &Arc<Mount>,
    found: &Metadata,
) -> Result<Vec<Vec<u8>>, Cause> {
    let known = mount.links.names_of(found.id);
    if known.paths.len() as u64 >= found.nlink || known.is_complete_for(found) {
        return Ok(known.paths);
    }
    index_tree(mounts, mount, Some(found)).map(|_| mount.links.names_of(found.id).paths)
}

/// Calls `act` on the entry at `path` in `mount`, if it exists and the handle may change it.
pub(super) fn with_writable<T>(
    mount: &Arc<Mount>,
    path: &[u8],
    act: impl FnOnce(&Dentry<'_>, &Metadata) -> T,
) -> Option<T> {
    let entry = Bookmark::at(mount, path).reopen().ok()?;
    let dentry = entry.as_dentry();
    let found = dentry.peek().ok()?;
    dentry.check(Access::Write, found.file_type).ok().map(|()| act(&dentry, &found))
}

/// Counts how many of `paths` are writable names of `file`, and compares that with its link count.
fn count(mount: &Arc<Mount>, file: &Metadata, paths: &[Vec<u8>]) -> Result<Tally, Cause> {
    let look_up = |path: &[u8]| {
        let entry = Bookmark::at(mount, path).reopen().ok()?;
        let found = entry.as_dentry().peek().ok()?;
        let key = entry.as_dentry().name_lock().ok()?;
        (found.id == file.id && !found.is_mounted).then_some((key, found))
    };
    // The writable names, keyed by `name_lock`. Two paths to the same directory entry have the same
    // key, so the entry counts once even if a bind mount shows it twice, or if the filesystem
    // ignores case.
    let mut writable = BTreeMap::new();
    let mut tally = Tally::TooFew;
    for path in paths {
        if mount.real_path(path).check(Access::Write, file.file_type).is_err()
            || !guard::allows_write(mount, path)
        {
            continue;
        }
        match look_up(path) {
            Some((key, _)) => drop(writable.insert(key, &**path)),
            None => tally = Tally::Outdated,
        }
    }
    // While the names are locked, no thread can rename one so that it is counted twice.
    let _locks: Vec<_> = writable.keys().map(|key| key.lock()).collect();
    for _ in 0..MAX_COUNTS {
        let still_there =
            |(key, path): (&Key, &&[u8])| Some(look_up(path).filter(|it| it.0 == *key)?.1);
        let Some(seen) = writable.iter().map(still_there).collect::<Option<Vec<_>>>() else {
            return Ok(Tally::Outdated);
        };
        let (Some(first), Some(last)) = (seen.first(), seen.last()) else { return Ok(tally) };
        if seen.iter().any(|found| found.nlink > seen.len() as u64) {
            return Ok(tally);
        }
        // Another process could have renamed the file during the count, since it does not take
        // `_locks`. That would change the `ctime`, so count again if the `ctime` changed. But if
        // the `mtime` changed too, the cause was a write by someone who may change the file, so
        // accept the count.
        if first.changed == last.changed || first.modified != last.modified {
            return Ok(Tally::AllWritable);
        }
    }
    Err(Cause::ResolveAgain)
}

/// Walks `mount`, and caches in `mount.links` the names of the file `wanted` and of each file with
/// several hard links. Returns all those names if `wanted` is `None`, and otherwise an empty list.
pub(super) fn index_tree(
    mounts: &MountTable,
    mount: &Arc<Mount>,
    wanted: Option<&Metadata>,
) -> Result<Vec<Vec<u8>>, Cause> {
    let began = Instant::now();
    let FoundNames { mut files, is_disturbed } = walk(mounts, mount, wanted)?;
    // If a directory changed during the walk, walk again. The first walk may have missed a
    // subdirectory that was moved, and such a move does not update the `ctime` of the files inside.
    if is_disturbed {
        for (file, names) in walk(mounts, mount, wanted)?.files {
            if files.get(&file).is_none_or(|first| first.paths.len() <= names.paths.len()) {
                files.insert(file, names);
            }
        }
    }
    let all = files.values().filter(|_| wanted.is_none()).flat_map(|names| names.paths.clone());
    let all = all.collect();
    mount.links.replace(files, began);
    Ok(all)
}

#[derive(Default)]
struct FoundNames {
    files: HashMap<FileId, KnownNames>,
    /// Whether the entries of some directory changed during the walk.
    is_disturbed: bool,
}

fn walk(
    mounts: &MountTable,
    mount: &Arc<Mount>,
    wanted: Option<&Metadata>,
) -> Result<FoundNames, Cause> {
    let (began, FoundNames { mut files, mut is_disturbed }) =
        (Instant::now(), FoundNames::default());
    // A `ctime` at or after `settled_by` counts as a change during the walk. The 20 ms margin is
    // needed because the kernel takes the `ctime` from a coarse clock that can be one tick behind.
    let settled_by = Timestamp::from(SystemTime::now() - Duration::from_millis(20));
    // Entries that cannot be listed or examined are skipped. A hard link among them is not found,
    // so its file is treated as having a name outside the mount.
    let mut descent = match Descent::new(mounts, &Dentry::root_of(mount)) {
        Err(cause) if cause.kind() == crate::ErrorKind::PermissionDenied => {
            return Ok(FoundNames::default());
        }
        descent => descent?,
    };
    // An in-memory volume's clock may not advance, so check the `ctime` only of a directory on disk
    // (volume 0).
    let has_changed =
        |dir: Result<Dentry<'_>, Cause>| match dir.ok().and_then(|dir| dir.peek().ok()) {
            Some(dir) => dir.id.volume == 0 && dir.changed >= Some(settled_by),
            None => true,
        };
    while let Some(visit) = descent.next() {
        let entry = match visit {
            Ok(Visit::Entry(entry)) => entry,
            Ok(Visit::Left(name)) => {
                is_disturbed = is_disturbed || has_changed(descent.dentry(mounts, &name));
                continue;
            }
            Err(_) => continue,
        };
        // Skip very long paths, or the size of the index would grow with the square of the tree's
        // depth.
        let is_too_deep = descent.path().len() + entry.name.len() >= 8 * path::MAX_LEN;
        let Ok(dentry) = descent.dentry(mounts, &entry.name) else { continue };
        if dentry.ending == Ending::Mount || is_too_deep {
            continue;
        } else if entry.file_type.is_dir() {
            let _ = descent.enter(mounts, &entry.name);
        } else if let Ok(found) = dentry.peek()
            && let before = wanted.filter(|wanted| wanted.id == found.id)
            && (found.nlink > 1 || before.is_some())
        {
            let held_still = match before {
                Some(before) => has_kept_names(before, &found),
                None => found.changed.is_some_and(|changed| changed < settled_by),
            };
            let since = held_still.then_some(began);
            files.entry(found.id).or_default().add(dentry.path_in_mount(), &found, since);
        }
    }
    Ok(FoundNames { files, is_disturbed: is_disturbed || has_changed(Ok(Dentry::root_of(mount))) })
}
