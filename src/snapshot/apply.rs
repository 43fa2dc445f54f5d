//! Reviewing an overlay's changes, and applying them to its base.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::capture::{Capture, DEFAULT_LIMIT};
use super::compare::Difference;
use super::plan::{ApplyPlan, Choice};
use super::source::InMemory;
use super::{Applied, ChangeSet, Cover, NamedPaths, Selection, WalkScope};
use crate::memory::{ChangedBy, Extent};
use crate::vfs::{Context, TreeFailure, path};
use crate::{DirEntry, Error, Operation, Result, Sandbox};

impl Sandbox {
    /// Returns the changes that lead from this tree to `overlay`, which must be an
    /// [`overlay`](Self::overlay) of this sandbox.
    ///
    /// Only the changed paths are read, into at most 1 GiB of memory for each side. Keep the result
    /// to [undo](ChangeSet::undo) a later [`apply`](Self::apply).
    ///
    /// # Errors
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `overlay` is not an overlay, and
    /// the errors of [`snapshot`](Self::snapshot).
    pub fn changes_in(&self, overlay: &Self) -> Result<ChangeSet> {
        let changes = overlay.volumes.overlay_changes(overlay.vfs());
        let changes =
            changes.map_err(|cause| Error::new(Operation::Snapshot, Path::new("."), cause))?;
        let mut selection = Selection::empty();
        changes.for_each(|path, extent| match extent {
            Extent::Directory => selection.add_path(path, Cover::Entry),
            Extent::Tree => selection.add_path(path, Cover::Tree),
        });
        let capture = |sandbox: &Self, selection: &Selection, unlocks| {
            let scope = WalkScope { unlocks, omits_unreadable: true, ..WalkScope::new(selection) };
            sandbox.vfs().run_on_tree(Operation::Snapshot, |cx: &Context<'_>| {
                Capture::run(cx, &scope, DEFAULT_LIMIT)
            })
        };
        // `unlocks: true` lets the walk `chmod` an unreadable entry while it reads that entry. The
        // base tree (`self`) must not be modified even briefly, so it gets `unlocks: false`.
        let compare = |selection: &Selection| -> Result<_> {
            Ok(ChangeSet::new(
                &capture(self, selection, false)?,
                &capture(overlay, selection, true)?,
            ))
        };
        let mut set = compare(&selection)?;
        let other_names = other_names(&set, overlay)?;
        if !other_names.is_empty() {
            other_names.iter().for_each(|at| selection.add_path(&path::to_bytes(at), Cover::Entry));
            set = compare(&selection)?;
        }
        let unfollowed = self.no_symlinks();
        for index in 0..set.nodes.len() {
            let path = matches!(set.nodes[index].difference, Difference::Shown(_))
                .then(|| set.path(index));
            let changed_by = path.map(|path| {
                let live =
                    set.nodes[index].inos[0].and_then(|_| unfollowed.symlink_metadata(&path).ok());
                changes.changed_by(&path::to_bytes(&path), live.as_ref())
            });
            set.choices[index] = match changed_by {
                Some(ChangedBy::Overlay) => Choice::Take,
                Some(ChangedBy::Both) => Choice::Contest,
                Some(ChangedBy::Base) | None => Choice::Leave,
            };
        }
        Ok(set)
    }

    /// Applies the [changes in](Self::changes_in) `overlay` to this tree, and syncs them to disk.
    /// Changes that were made to other paths of this tree are kept.
    ///
    /// If both this tree and the overlay have changed a path, nothing is applied, and
    /// [`Applied::conflicts`] lists those paths. If `paths` is not empty, only the changes at and
    /// beneath `paths` are applied, and the overlay's version wins any conflict.
    ///
    /// This handle's rules apply, and no symlink is followed. With the `exec` or `tools` feature,
    /// git's hooks and the settings of git, editors and agents have the same protection as they
    /// have from a command. A change that is refused is reported as [skipped](Applied::skipped). A
    /// crash leaves no file partly written.
    ///
    /// # Errors
    /// Returns the errors of `changes_in` and of [`restore`](Self::restore), and
    /// [`NotFound`](crate::ErrorKind::NotFound) if one of `paths` is not among the changes.
    ///
    /// # Examples
    /// ```
    /// let project = beneath::Sandbox::temp()?;
    /// let trial = project.overlay()?;
    /// trial.write("theirs", "1")?;
    /// project.write("mine", "2")?;
    /// assert_eq!(project.changes_in(&trial)?.diff().len(), 1);
    ///
    /// assert!(project.apply(&trial, &[])?.is_complete());
    /// assert!(project.try_exists("theirs")? && project.try_exists("mine")?);
    /// # Ok::<(), beneath::Error>(())
    /// ```
    pub fn apply(&self, overlay: &Self, paths: &[PathBuf]) -> Result<Applied> {
        let failed = |TreeFailure { path, cause }| Error::new(Operation::Restore, &path, cause);
        self.check_may_restore()?;
        let mut set = self.changes_in(overlay)?;
        NamedPaths::new(self.root(), paths)
            .and_then(|paths| set.take_only(&paths))
            .map_err(failed)?;
        let guarded = cfg_select! {
            any(feature = "exec", feature = "tools") => {
                crate::guard::Guards::default().apply(self, Default::default()).map_err(|cause| failed(cause.into()))?
            }
            _ => { self.clone() }
        };
        ApplyPlan::all_or_nothing(&set).run_guarded((self, &guarded), &InMemory)
    }
}

/// Finds the changed files that have more hard links in `overlay` than `set` has recorded, and
/// returns all the names of those files. Without the missing names, such a file would be applied as
/// a separate copy.
fn other_names(set: &ChangeSet, overlay: &Sandbox) -> Result<Vec<PathBuf>> {
    let unfollowed = overlay.no_symlinks();
    let partly_known = |index: usize| {
        let (node, at) = (&set.nodes[index], set.path(index));
        let known = set.sides[1].inode(node.inos[1]).filter(|inode| !inode.is_dir())?;
        let found = unfollowed.symlink_metadata(at).ok()?;
        (found.nlink > known.nlink).then_some(found.id)
    };
    let changed = (0..set.nodes.len()).filter(|&it| set.nodes[it].difference != Difference::None);
    let files = HashSet::<_>::from_iter(changed.filter_map(partly_known));
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let is_wanted =
        |entry: &DirEntry| entry.metadata().is_ok_and(|found| files.contains(&found.id));
    let entries = unfollowed.walk(".")?.flatten().filter(is_wanted);
    Ok(entries.map(|entry| entry.path().strip_prefix(".").unwrap_or(entry.path()).into()).collect())
}
