//! The walk of a restore, and what it does to directories.

use std::path::PathBuf;

use super::Source;
use super::files::{Files, unlink};
use super::report::{Report, occupied};
use crate::error::{Cause, OsError};
use crate::snapshot::exclusions::{Exclusions, Mounted};
use crate::snapshot::modes::{DirMode, set_dir_mode};
use crate::snapshot::{Snapshot, scope};
use crate::vfs::tree::{Ino, Name};
use crate::vfs::{Bookmark, Context, Dentry, Entry, Failure, Follow, Identity, Listed, Listing};
use crate::{Access, FileType, Metadata, Permissions};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Whole,
    /// Only removes: what is not in the snapshot, and files that have grown.
    MakeRoom,
}

enum Task<'a> {
    Remove(Entry),
    Put(&'a Name, Ino, FileType),
}

/// A directory that has been entered and not left.
struct Frame<'a> {
    /// `None` if it is to be removed.
    wanted: Option<Ino>,
    mode: DirMode,
    /// The next is last. `None` until the directory has been read.
    tasks: Option<Vec<Task<'a>>>,
}

pub(super) struct Restorer<'a> {
    cx: &'a Context<'a>,
    snapshot: &'a Snapshot,
    exclusions: Option<&'a Exclusions>,
    /// Whether this is the tree that the snapshot was taken of.
    is_origin: bool,
    pass: Pass,
    report: Report<'a>,
    files: Files<'a>,
    /// Modes that must wait until every hard link is made, innermost first.
    late: Vec<(Bookmark, Permissions)>,
}

impl<'a> Restorer<'a> {
    /// Gives the entries that were skipped.
    pub(super) fn run(
        cx: &'a Context<'a>,
        snapshot: &'a Snapshot,
        source: &'a dyn Source,
        pass: Pass,
    ) -> Result<Vec<PathBuf>, Failure> {
        let (report, files, root) = (Report::new(cx), Files::new(cx, snapshot, source), cx.root());
        scope::check_readable(&root, FileType::Dir)?;
        let found = cx.stat((&root).into(), Follow::No)?;
        let (exclusions, is_origin) =
            (snapshot.exclusions.as_deref(), Identity::of(&found) == snapshot.origin);
        let mut restorer =
            Self { cx, snapshot, exclusions, is_origin, pass, report, files, late: Vec::new() };
        let recorded = snapshot.tree.get(Ino::ROOT)?.permissions;
        let wanted = if is_origin { recorded } else { found.permissions };
        let mode = DirMode::open(cx, &root, found.permissions, wanted);
        let top = Frame { wanted: Some(Ino::ROOT), mode, tasks: None };

        restorer.walk(&mut cx.read_dir((&root).into())?, top)?;
        for (bookmark, permissions) in &restorer.late {
            set_dir_mode(cx, &bookmark.reopen()?.as_dentry(), *permissions)?;
        }
        Ok(restorer.report.skipped)
    }

    fn walk(&mut self, listing: &mut Listing, mut current: Frame<'a>) -> Result<(), Failure> {
        let mut above = Vec::new();
        loop {
            if current.tasks.is_none() {
                let tasks = self.plan(listing, current.wanted);
                current.tasks =
                    Some(tasks.map_err(|cause| scope::failure_at(listing, b".", cause))?);
            }
            if let Some(task) = current.tasks.as_mut().and_then(Vec::pop) {
                let (name, outcome) = match &task {
                    Task::Remove(entry) => {
                        (&*entry.name, self.remove(listing, entry, &mut current.mode))
                    }
                    &Task::Put(name, ino, FileType::Dir) => {
                        (&**name, self.put_dir(listing, name, ino, &mut current))
                    }
                    &Task::Put(name, ino, _) => {
                        (&**name, self.put_leaf(listing, name, ino, &mut current))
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
                if let Err(cause) = self.leave(listing, &name, &left, &mut current.mode) {
                    self.report.skip_or_fail(scope::failure_at(listing, &name, cause))?;
                }
            } else {
                let settled = self.finish_dir(&self.cx.root(), &current.mode);
                return settled.or_else(|cause| self.report.skip_or_fail(cause.into()));
            }
        }
    }

    /// What there is to do in the current directory. Removals come first: they free room, and
    /// names that a filesystem which ignores case would take for wanted ones.
    fn plan(&self, listing: &mut Listing, wanted: Option<Ino>) -> Result<Vec<Task<'a>>, Cause> {
        let children = wanted.map(|dir| self.snapshot.tree.get(dir)?.children()).transpose()?;
        let puts = children.into_iter().flat_map(|children| children.iter().rev());
        let mut tasks: Vec<_> =
            puts.map(|(name, &(ino, file_type))| Task::Put(name, ino, file_type)).collect();
        for entry in listing.take_rest()? {
            let stays = match children.and_then(|children| children.get(&*entry.name)) {
                Some((_, file_type)) => file_type.is_dir() == entry.file_type.is_dir(),
                None => wanted.is_some_and(|dir| self.snapshot.excludes(dir, &entry.name)),
            };
            if !stays {
                tasks.push(Task::Remove(entry));
            }
        }
        Ok(tasks)
    }

    fn remove(
        &mut self,
        listing: &mut Listing,
        entry: &Entry,
        parent: &mut DirMode,
    ) -> Result<Option<Frame<'a>>, Cause> {
        let dentry = listing.dentry(&entry.name)?;
        dentry.check(Access::Remove, entry.file_type)?;
        // It was there all along under another name, and the snapshot could not bring it back.
        if self.exclusions.is_some_and(|n| n.excludes_file(|| self.cx.identify(&dentry))) {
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
        let mode = DirMode::open(self.cx, &dentry, found.permissions, found.permissions);
        listing.enter(&entry.name)?;
        Ok(Some(Frame { wanted: None, mode, tasks: None }))
    }

    /// What the snapshot left out may have taken a recorded name since. Unless it has another name too,
    /// restoring that one would destroy it.
    fn spare_if_moved_here(&self, dentry: &Dentry<'_>) -> Result<(), Cause> {
        let is_only_name = |found: Metadata| found.is_dir() || found.nlink == 1;
        let is_moved =
            self.exclusions.is_some_and(|all| all.excludes_file(|| self.cx.identify(dentry)))
                && self.cx.stat(dentry.into(), Follow::No).is_ok_and(is_only_name);
        if is_moved { Err(occupied()) } else { Ok(()) }
    }

    fn mounted_at(&self, parent: &Frame<'_>, name: &[u8]) -> Mounted {
        match self
            .exclusions
            .zip(parent.wanted)
            .and_then(|(exclusions, dir)| exclusions.mount_at(dir, name))
        {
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
    ) -> Result<Option<Frame<'a>>, Cause> {
        let dentry = listing.dentry(name)?;
        self.spare_if_moved_here(&dentry)?;
        let (mounted, parent) = (self.mounted_at(parent, name), &mut parent.mode);
        let changed = match self.pass {
            Pass::Whole => self.files.put(&dentry, ino, mounted, parent)?,
            Pass::MakeRoom => self.files.remove_if_grown(&dentry, ino, mounted, parent)?,
        };
        if changed {
            self.report.changed(&dentry)?;
        }
        Ok(None)
    }

    fn put_dir(
        &mut self,
        listing: &mut Listing,
        name: &[u8],
        ino: Ino,
        parent: &mut Frame<'_>,
    ) -> Result<Option<Frame<'a>>, Cause> {
        let dentry = listing.dentry(name)?;
        scope::check_readable(&dentry, FileType::Dir)?;
        self.spare_if_moved_here(&dentry)?;
        let wanted = self.snapshot.tree.get(ino)?.permissions;
        let found = scope::if_present(self.cx.stat_dir(&dentry))?;
        self.mounted_at(parent, name).expect(found.as_ref())?;
        let mode = match found {
            Some(found) if !found.is_dir() => return Err(occupied()),
            Some(found) => DirMode::open(self.cx, &dentry, found.permissions, wanted),
            None if self.pass == Pass::MakeRoom => return Ok(None),
            None => self.make_dir(&dentry, wanted, &mut parent.mode)?,
        };
        listing.enter(name)?;
        Ok(Some(Frame { wanted: Some(ino), mode, tasks: None }))
    }

    fn make_dir(
        &self,
        dentry: &Dentry<'_>,
        wanted: Permissions,
        parent: &mut DirMode,
    ) -> Result<DirMode, Cause> {
        dentry.check_create(FileType::Dir)?;
        parent.allow_change_of(self.cx, dentry);
        self.cx.mkdir(dentry.into())?;
        self.report.changed(dentry)?;
        // Others get no more than they will have in the end, before anything is put inside.
        let now = Permissions::from_mode(wanted.mode() | 0o700);
        if self.cx.stat(dentry.into(), Follow::No)?.permissions != now {
            set_dir_mode(self.cx, dentry, now)?;
        }
        Ok(DirMode { found: wanted, wanted, now })
    }

    /// Finishes the directory `name`, which has just been left.
    fn leave(
        &mut self,
        listing: &mut Listing,
        name: &[u8],
        left: &Frame<'_>,
        parent: &mut DirMode,
    ) -> Result<(), Cause> {
        let dentry = listing.dentry(name)?;
        if left.wanted.is_some() {
            return self.finish_dir(&dentry, &left.mode);
        }
        parent.allow_change_of(self.cx, &dentry);
        match scope::if_present(self.cx.rmdir((&dentry).into())) {
            Ok(_) => self.report.changed(&dentry),
            Err(cause) => self.finish_dir(&dentry, &left.mode).and(Err(cause)),
        }
    }

    /// Gives a directory its final mode.
    fn finish_dir(&mut self, dentry: &Dentry<'_>, mode: &DirMode) -> Result<(), Cause> {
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
        if mode.found == mode.wanted { Ok(()) } else { self.report.changed(dentry) }
    }
}
