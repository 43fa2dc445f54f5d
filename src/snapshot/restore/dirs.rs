//! Walks the tree during a restore, and creates, removes and updates its directories.

use super::RestoreJob;
use super::files::{Files, set_time, unlink};
use super::report::{RestoreReport, incomplete, occupied};
use crate::error::{Cause, OsError};
use crate::snapshot::exclusions::Mounted;
use crate::snapshot::modes::{DirMode, set_dir_mode};
use crate::snapshot::selection::Place;
use crate::snapshot::{Cover, Omission, scope};
use crate::tree::{Ino, Name};
use crate::vfs::{
    Bookmark, Context, Dentry, Follow, Identity, Listed, ListedEntry, Listing, TreeFailure,
};
use crate::{Access, FileType, Metadata, Permissions};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Whole,
    /// This pass only frees space. It removes entries that are not in the snapshot, and files that
    /// have grown.
    MakeRoom,
}

enum Task<'a> {
    /// Removes a live entry that the snapshot lacks. `is_replaced` is true if the snapshot has an
    /// entry of another type at that name.
    Remove {
        entry: ListedEntry,
        is_replaced: bool,
    },
    Put(&'a Name, Ino, FileType),
}

/// A directory that has been entered and not left.
struct Frame<'a> {
    /// The snapshot's inode for this directory, or `None` if the snapshot has no directory at this
    /// path.
    wanted: Option<Ino>,
    /// The directory's position in `RestoreJob::selection`. If that position is marked
    /// `Cover::Ancestor`, only entries beneath the directory are restored, not the directory
    /// itself.
    place: Place,
    found: Metadata,
    mode: DirMode,
    /// Whether the directory's owner or extended attributes have to be set.
    needs_attributes: bool,
    /// The remaining tasks, in reverse order. `None` until the directory has been read.
    tasks: Option<Vec<(Task<'a>, Place)>>,
}

pub(super) struct Restorer<'a, 'r> {
    cx: &'a Context<'a>,
    job: &'a RestoreJob<'a>,
    /// Whether the tree being restored is the one that the snapshot was taken of.
    is_origin: bool,
    pass: Pass,
    report: &'a mut RestoreReport<'r>,
    files: Files<'a>,
    /// The directories whose final mode denies search permission, each with that mode, innermost
    /// first. The modes are set at the very end, because `link` may still need to reach a file in
    /// such a directory.
    late: Vec<(Bookmark, Permissions)>,
}

impl<'a, 'r> Restorer<'a, 'r> {
    pub(super) fn run(
        cx: &'a Context<'a>,
        job: &'a RestoreJob<'a>,
        pass: Pass,
        report: &'a mut RestoreReport<'r>,
    ) -> Result<(), TreeFailure> {
        let (files, root) = (Files::new(cx, job), cx.root());
        scope::check_readable(&root, FileType::Dir)?;
        let found = cx.stat((&root).into(), Follow::No)?;
        let is_origin = Identity::of(&found) == job.snapshot.origin;
        let mut restorer = Self { cx, job, is_origin, pass, report, files, late: Vec::new() };
        let top = restorer.open(&root, found, Some(Ino::ROOT), Place::ROOT)?;
        restorer.walk(&mut cx.read_dir((&root).into())?, top)?;
        for (bookmark, permissions) in &restorer.late {
            set_dir_mode(cx, &bookmark.reopen()?.as_dentry(), *permissions)?;
        }
        Ok(())
    }

    fn walk(&mut self, listing: &mut Listing, mut current: Frame<'a>) -> Result<(), TreeFailure> {
        let mut above = Vec::new();
        loop {
            if current.tasks.is_none() {
                let tasks = self.list_tasks(listing, &current);
                current.tasks =
                    Some(tasks.map_err(|cause| scope::failure_at(listing, b".", cause))?);
            }
            if let Some((task, place)) = current.tasks.as_mut().and_then(Vec::pop) {
                let (name, outcome) = match &task {
                    Task::Remove { entry, is_replaced } => {
                        let parent = &mut current.mode;
                        (&*entry.name, self.remove(listing, entry, *is_replaced, place, parent))
                    }
                    &Task::Put(name, ino, FileType::Dir) => {
                        (&**name, self.put_dir(listing, name, ino, place, &mut current))
                    }
                    &Task::Put(name, ino, _) => {
                        (&**name, self.put_leaf(listing, name, ino, &mut current).map(|()| None))
                    }
                };
                match outcome {
                    Ok(Some(entered)) => above.push(std::mem::replace(&mut current, entered)),
                    Ok(None) => {}
                    Err(cause) => {
                        self.report.skip_or_fail(scope::failure_at(listing, name, cause))?
                    }
                }
            } else if let (Some(Ok(Listed::Left(name))), Some(parent)) =
                (listing.next(), above.pop())
            {
                let left = std::mem::replace(&mut current, parent);
                if let Err(cause) = self.leave(listing, &name, left, &mut current.mode) {
                    self.report.skip_or_fail(scope::failure_at(listing, &name, cause))?;
                }
            } else {
                let finished = self.finish_dir(&self.cx.root(), current);
                return finished.or_else(|cause| self.report.skip_or_fail(cause.into()));
            }
        }
    }

    fn is_ancestor(&self, place: Place) -> bool {
        self.job.selection.cover(place) == Cover::Ancestor
    }

    /// Lists the tasks for the current directory, in reverse order. Removals run first, because
    /// they free space, and free names that would collide with wanted names on a case-insensitive
    /// filesystem.
    fn list_tasks(
        &self,
        listing: &mut Listing,
        dir: &Frame<'_>,
    ) -> Result<Vec<(Task<'a>, Place)>, Cause> {
        let RestoreJob { snapshot, selection, .. } = *self.job;
        let children = dir.wanted.map(|dir| snapshot.tree.get(dir)?.children()).transpose()?;
        let mut tasks = Vec::new();
        for (name, &(ino, file_type)) in children.into_iter().flat_map(|all| all.iter().rev()) {
            let place = selection.child(dir.place, name);
            let place = place.filter(|&place| file_type.is_dir() || !self.is_ancestor(place));
            tasks.extend(place.map(|place| (Task::Put(name, ino, file_type), place)));
        }
        for entry in listing.take_rest()? {
            let Some(place) = selection.child(dir.place, &entry.name) else { continue };
            let recorded = children.and_then(|children| children.get(&*entry.name));
            let omission = dir.wanted.and_then(|dir| snapshot.omission(dir, &entry.name));
            let stays = match recorded {
                _ if self.is_ancestor(place) && !entry.file_type.is_dir() => true,
                Some((_, file_type)) => file_type.is_dir() == entry.file_type.is_dir(),
                None => matches!(omission, Some(Omission::Hidden | Omission::Unreadable)),
            };
            if !stays {
                tasks.push((Task::Remove { entry, is_replaced: recorded.is_some() }, place));
            }
        }
        Ok(tasks)
    }

    /// Whether the inode at `dentry` was left out of the snapshot. It is recognized by its
    /// identity, so it is found even if it has been renamed since.
    fn was_omitted(&self, dentry: &Dentry<'_>) -> bool {
        let exclusions = self.job.snapshot.exclusions();
        exclusions.is_some_and(|all| all.excludes_file(|| self.cx.identify(dentry)))
    }

    fn remove(
        &mut self,
        listing: &mut Listing,
        entry: &ListedEntry,
        is_replaced: bool,
        place: Place,
        parent: &mut DirMode,
    ) -> Result<Option<Frame<'a>>, Cause> {
        let dentry = listing.dentry(&entry.name)?;
        if !self.is_ancestor(place) {
            dentry.check(Access::Remove, entry.file_type)?;
        }
        // Keep an entry that the snapshot omitted and that has since been moved here. The snapshot
        // has no copy from which to recreate it under its old name.
        if !(is_replaced && self.job.is_saved) && self.was_omitted(&dentry) {
            return Err(occupied());
        }
        if !entry.file_type.is_dir() {
            parent.allow_change_of(self.cx, &dentry);
            unlink(self.cx, &dentry)?;
            return self.report.changed(&dentry).map(|()| None);
        }
        dentry.check(Access::Read, FileType::Dir)?;
        let Some(found) = scope::if_present(self.cx.stat_dir(&dentry))? else { return Ok(None) };
        if found.is_mounted {
            return Err(OsError::CrossDevice.into());
        }
        let frame = self.open(&dentry, found, None, place)?;
        listing.enter(&entry.name)?;
        Ok(Some(frame))
    }

    /// Fails if an entry that the snapshot omitted has been moved to `dentry`, where restoring the
    /// recorded entry would destroy it. Succeeds if the moved entry has another hard link or has
    /// been backed up.
    fn spare_if_moved_here(&self, dentry: &Dentry<'_>) -> Result<(), Cause> {
        let is_only_name = |found: Metadata| found.is_dir() || found.nlink == 1;
        let is_moved = !self.job.is_saved
            && self.was_omitted(dentry)
            && self.cx.stat(dentry.into(), Follow::No).is_ok_and(is_only_name);
        if is_moved { Err(occupied()) } else { Ok(()) }
    }

    fn mounted_at(&self, parent: &Frame<'_>, name: &[u8]) -> Mounted {
        let place = self.job.snapshot.exclusions().zip(parent.wanted);
        match place.and_then(|(exclusions, dir)| exclusions.mount_at(dir, name)) {
            None => Mounted::Nothing,
            Some(id) if self.is_origin => Mounted::Exactly(id),
            Some(_) => Mounted::Anything,
        }
    }

    fn put_leaf(
        &mut self,
        listing: &mut Listing,
        name: &[u8],
        ino: Ino,
        parent: &mut Frame<'_>,
    ) -> Result<(), Cause> {
        let dentry = listing.dentry(name)?;
        self.spare_if_moved_here(&dentry)?;
        let (mounted, parent) = (self.mounted_at(parent, name), &mut parent.mode);
        if self.pass == Pass::MakeRoom {
            let is_removed = self.files.remove_if_grown(&dentry, ino, mounted, parent)?;
            return if is_removed { self.report.changed(&dentry) } else { Ok(()) };
        }
        let put = self.files.put(&dentry, ino, mounted, parent)?;
        if put.is_changed {
            self.report.changed(&dentry)?;
        }
        if put.is_complete { Ok(()) } else { Err(incomplete()) }
    }

    fn put_dir(
        &mut self,
        listing: &mut Listing,
        name: &[u8],
        ino: Ino,
        place: Place,
        parent: &mut Frame<'_>,
    ) -> Result<Option<Frame<'a>>, Cause> {
        let dentry = listing.dentry(name)?;
        scope::check_readable(&dentry, FileType::Dir)?;
        self.spare_if_moved_here(&dentry)?;
        let found = scope::if_present(self.cx.stat_dir(&dentry))?;
        self.mounted_at(parent, name).expect(found.as_ref())?;
        let frame = match found {
            Some(found) if found.is_dir() => self.open(&dentry, found, Some(ino), place)?,
            None if self.pass == Pass::MakeRoom => return Ok(None),
            None if !self.is_ancestor(place) => {
                self.make_dir(&dentry, ino, place, &mut parent.mode)?
            }
            _ => return Err(occupied()),
        };
        listing.enter(name)?;
        Ok(Some(frame))
    }

    /// Returns the snapshot's inode from which a live directory takes its mode, attributes and
    /// time. That is `wanted`, except that the result is `None` for the root when restoring into a
    /// tree other than the one that the snapshot was taken of.
    fn model(&self, wanted: Option<Ino>) -> Option<Ino> {
        wanted.filter(|&ino| ino != Ino::ROOT || self.is_origin)
    }

    /// Gives the owner access to a live directory if needed, and compares the directory with the
    /// snapshot's.
    fn open(
        &self,
        dentry: &Dentry<'_>,
        found: Metadata,
        wanted: Option<Ino>,
        place: Place,
    ) -> Result<Frame<'a>, Cause> {
        let (snapshot, model) = (self.job.snapshot, self.model(wanted));
        let model = model.filter(|_| !self.is_ancestor(place));
        let recorded = snapshot.inode(model).map_or(found.permissions, |dir| dir.permissions);
        let mode = DirMode::open(self.cx, dentry, found.permissions, recorded);
        let needs_attributes = match model {
            Some(ino) if !snapshot.stat_cache.is_unchanged(ino, &found) => {
                !self.files.has_attributes(dentry, &found, ino)?
            }
            _ => false,
        };
        Ok(Frame { wanted, place, found, mode, needs_attributes, tasks: None })
    }

    fn make_dir(
        &mut self,
        dentry: &Dentry<'_>,
        ino: Ino,
        place: Place,
        parent: &mut DirMode,
    ) -> Result<Frame<'a>, Cause> {
        dentry.check_create(FileType::Dir)?;
        parent.allow_change_of(self.cx, dentry);
        self.cx.mkdir(dentry.into())?;
        self.report.changed(dentry)?;
        // Keep the directory private until it has its contents, owner and ACL.
        let now = Permissions::from_mode(0o700);
        set_dir_mode(self.cx, dentry, now)?;
        let found = self.cx.stat(dentry.into(), Follow::No)?;
        let needs_attributes = !self.files.has_attributes(dentry, &found, ino)?;
        let mode =
            DirMode { now, ..DirMode::unchanged(self.job.snapshot.tree.get(ino)?.permissions) };
        Ok(Frame { wanted: Some(ino), place, found, mode, needs_attributes, tasks: None })
    }

    /// Finishes the directory `name`, which has just been left.
    fn leave(
        &mut self,
        listing: &mut Listing,
        name: &[u8],
        left: Frame<'_>,
        parent: &mut DirMode,
    ) -> Result<(), Cause> {
        let dentry = listing.dentry(name)?;
        if left.wanted.is_some() || self.is_ancestor(left.place) {
            return self.finish_dir(&dentry, left);
        }
        parent.allow_change_of(self.cx, &dentry);
        match scope::if_present(self.cx.rmdir((&dentry).into())) {
            Ok(_) => self.report.changed(&dentry),
            Err(cause) => self.finish_dir(&dentry, left).and(Err(cause)),
        }
    }

    /// Sets a directory's modification time, attributes and final mode.
    fn finish_dir(&mut self, dentry: &Dentry<'_>, frame: Frame<'_>) -> Result<(), Cause> {
        let Frame { wanted, found, mut mode, needs_attributes, .. } = frame;
        let mut is_complete = true;
        if let Some(ino) = self.model(wanted) {
            let live_time = (!mode.has_new_time).then_some(found.modified);
            set_time(self.cx, dentry, found.id, self.files.dating.of_unchanged(ino, live_time))?;
            if needs_attributes {
                let (wanted, open) =
                    (self.job.snapshot.attributes(ino), mode.wanted.mode() | 0o700);
                let open = Permissions::from_mode(open);
                let preserved =
                    self.cx.set_attributes(dentry, &found, open, wanted.as_deref(), None)?;
                (mode.now, is_complete) = (preserved.permissions, preserved.is_complete);
                mode.wanted = Permissions::from_mode(mode.wanted.mode() & mode.now.mode());
            }
        }
        if mode.now != mode.wanted {
            if mode.blocks_search()
                && self.files.may_link_back()
                && let Some(bookmark) = Bookmark::new(dentry)
            {
                dentry.check(Access::Write, FileType::Dir)?;
                self.late.push((bookmark, mode.wanted));
            } else {
                set_dir_mode(self.cx, dentry, mode.wanted)?;
            }
        }
        if mode.found != mode.wanted || needs_attributes {
            self.report.changed(dentry)?;
        }
        if is_complete { Ok(()) } else { Err(incomplete()) }
    }
}
