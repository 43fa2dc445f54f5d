//! The walk of a restore, and what it does to directories.

use std::path::PathBuf;

use super::leaves::{Leaves, unlink};
use super::ledger::{Ledger, occupied};
use super::modes::{Bookmark, DirMode, set_dir_mode};
use crate::error::{Cause, OsError};
use crate::snapshot::Snapshot;
use crate::snapshot::notes::{Identity, Mounted, Notes};
use crate::snapshot::scope::{self, Failure};
use crate::vfs::backend::Entry;
use crate::vfs::backend::memory::{Ino, Name};
use crate::vfs::resolve::{Descent, Place, View, Visit};
use crate::{Access, FileType, Permissions, Sandbox};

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
    view: &'a View,
    snapshot: &'a Snapshot,
    notes: Option<&'a Notes>,
    /// Whether this is the tree that the snapshot was taken of.
    is_origin: bool,
    pass: Pass,
    ledger: Ledger<'a>,
    leaves: Leaves<'a>,
    /// Modes that must wait until every hard link is made, innermost first.
    late: Vec<(Bookmark, Permissions)>,
}

impl<'a> Restorer<'a> {
    /// Gives the entries that were skipped.
    pub(super) fn run(
        sandbox: &'a Sandbox,
        snapshot: &'a Snapshot,
        pass: Pass,
    ) -> Result<Vec<PathBuf>, Failure> {
        let (view, ledger, leaves) = (sandbox.view(), Ledger::new(sandbox), Leaves::new(snapshot));
        let root = Place::root_of(&view.root);
        scope::judge_reading(&root, FileType::Dir)?;
        let found = root.dir.metadata(b".")?;
        let (notes, is_origin) =
            (snapshot.notes.as_deref(), Identity::of(&found) == snapshot.origin);
        let mut restorer =
            Self { view, snapshot, notes, is_origin, pass, ledger, leaves, late: Vec::new() };
        let recorded = snapshot.tree.get(Ino::ROOT)?.permissions;
        let wanted = if is_origin { recorded } else { found.permissions };
        let mode = DirMode::open(&root, found.permissions, wanted);
        let top = Frame { wanted: Some(Ino::ROOT), mode, tasks: None };

        restorer.walk(&mut Descent::new(view, &root)?, top)?;
        for (bookmark, permissions) in &restorer.late {
            let (dir, name) = bookmark.reopen()?;
            dir.pin(name)?.set_permissions(*permissions)?;
        }
        Ok(restorer.ledger.skipped)
    }

    fn walk(&mut self, descent: &mut Descent, mut current: Frame<'a>) -> Result<(), Failure> {
        let mut above = Vec::new();
        loop {
            if current.tasks.is_none() {
                let tasks = self.plan(descent, current.wanted);
                current.tasks = Some(tasks.map_err(|cause| Failure::at(descent, b".", cause))?);
            }
            if let Some(task) = current.tasks.as_mut().and_then(Vec::pop) {
                let (name, outcome) = match &task {
                    Task::Remove(entry) => {
                        (&*entry.name, self.remove(descent, entry, &mut current.mode))
                    }
                    &Task::Put(name, ino, FileType::Dir) => {
                        (&**name, self.put_dir(descent, name, ino, &mut current))
                    }
                    &Task::Put(name, ino, _) => {
                        (&**name, self.put_leaf(descent, name, ino, &mut current))
                    }
                };
                match outcome {
                    Ok(Some(entered)) => above.push(std::mem::replace(&mut current, entered)),
                    Ok(None) => {}
                    Err(cause) => self.ledger.excuse(Failure::at(descent, name, cause))?,
                }
            } else if let (Some(Ok(Visit::Left(name))), Some(parent)) =
                (descent.next(), above.pop())
            {
                let left = std::mem::replace(&mut current, parent);
                if let Err(cause) = self.leave(descent, &name, &left, &mut current.mode) {
                    self.ledger.excuse(Failure::at(descent, &name, cause))?;
                }
            } else {
                let settled = self.settle(&Place::root_of(&self.view.root), &current.mode);
                return settled.or_else(|cause| self.ledger.excuse(cause.into()));
            }
        }
    }

    /// What there is to do in the current directory. Removals come first: they free room, and
    /// names that a filesystem which ignores case would take for wanted ones.
    fn plan(&self, descent: &mut Descent, wanted: Option<Ino>) -> Result<Vec<Task<'a>>, Cause> {
        let children = wanted.map(|dir| self.snapshot.tree.get(dir)?.children()).transpose()?;
        let puts = children.into_iter().flat_map(|children| children.iter().rev());
        let mut tasks: Vec<_> =
            puts.map(|(name, &(ino, file_type))| Task::Put(name, ino, file_type)).collect();
        for entry in descent.take_rest()? {
            let stays = match children.and_then(|children| children.get(&*entry.name)) {
                Some((_, file_type)) => file_type.is_dir() == entry.file_type.is_dir(),
                None => wanted.is_some_and(|dir| self.snapshot.withholds(dir, &entry.name)),
            };
            // What the handle may not see is not even reported.
            let seen =
                || descent.site(self.view, &entry.name).judge(Access::Inspect, entry.file_type);
            if !stays && seen().is_ok() {
                tasks.push(Task::Remove(entry));
            }
        }
        Ok(tasks)
    }

    fn remove(
        &mut self,
        descent: &mut Descent,
        entry: &Entry,
        parent: &mut DirMode,
    ) -> Result<Option<Frame<'a>>, Cause> {
        let place = descent.place(self.view, &entry.name)?;
        place.judge(Access::Remove, entry.file_type)?;
        // It was there all along under another name, and the snapshot could not bring it back.
        if self.notes.is_some_and(|n| n.withholds_file(|| place.dir.metadata(&place.name).ok())) {
            return Err(occupied());
        }
        if !entry.file_type.is_dir() {
            parent.allow_change_of(&place);
            unlink(&place)?;
            return self.ledger.changed(&place).map(|()| None);
        }
        place.judge(Access::Read, FileType::Dir)?;
        let Some(found) = scope::if_present(scope::examine_dir(&place))? else { return Ok(None) };
        if found.is_mounted {
            return Err(OsError::CrossDevice.into());
        }
        let mode = DirMode::open(&place, found.permissions, found.permissions);
        descent.enter(self.view, &entry.name)?;
        Ok(Some(Frame { wanted: None, mode, tasks: None }))
    }

    fn mounted_at(&self, parent: &Frame<'_>, name: &[u8]) -> Mounted {
        match self.notes.zip(parent.wanted).and_then(|(notes, dir)| notes.mount_at(dir, name)) {
            None => Mounted::Nothing,
            Some(id) if self.is_origin => Mounted::Exactly(id),
            Some(_) => Mounted::Anything,
        }
    }

    fn put_leaf(
        &mut self,
        descent: &mut Descent,
        name: &[u8],
        ino: Ino,
        parent: &mut Frame<'_>,
    ) -> Result<Option<Frame<'a>>, Cause> {
        let place = descent.place(self.view, name)?;
        let (mounted, parent) = (self.mounted_at(parent, name), &mut parent.mode);
        let changed = match self.pass {
            Pass::Whole => self.leaves.put(&place, ino, mounted, parent)?,
            Pass::MakeRoom => self.leaves.remove_if_grown(&place, ino, mounted, parent)?,
        };
        if changed {
            self.ledger.changed(&place)?;
        }
        Ok(None)
    }

    fn put_dir(
        &mut self,
        descent: &mut Descent,
        name: &[u8],
        ino: Ino,
        parent: &mut Frame<'_>,
    ) -> Result<Option<Frame<'a>>, Cause> {
        let place = descent.place(self.view, name)?;
        scope::judge_reading(&place, FileType::Dir)?;
        let wanted = self.snapshot.tree.get(ino)?.permissions;
        let found = scope::if_present(scope::examine_dir(&place))?;
        self.mounted_at(parent, name).expect(found.as_ref())?;
        let mode = match found {
            Some(found) if !found.is_dir() => return Err(occupied()),
            Some(found) => DirMode::open(&place, found.permissions, wanted),
            None if self.pass == Pass::MakeRoom => return Ok(None),
            None => self.make_dir(&place, wanted, &mut parent.mode)?,
        };
        descent.enter(self.view, name)?;
        Ok(Some(Frame { wanted: Some(ino), mode, tasks: None }))
    }

    fn make_dir(
        &self,
        place: &Place<'_>,
        wanted: Permissions,
        parent: &mut DirMode,
    ) -> Result<DirMode, Cause> {
        place.judge_arrival(FileType::Dir)?;
        parent.allow_change_of(place);
        place.rights().quotas.create(|| place.dir.create_dir(&place.name))?;
        self.ledger.changed(place)?;
        // Others get no more than they will have in the end, before anything is put inside.
        let now = Permissions::from_mode(wanted.mode() | 0o700);
        if place.dir.metadata(&place.name)?.permissions != now {
            set_dir_mode(&**place.dir, place, now)?;
        }
        Ok(DirMode { found: wanted, wanted, now })
    }

    /// Finishes the directory `name`, which has just been left.
    fn leave(
        &mut self,
        descent: &mut Descent,
        name: &[u8],
        left: &Frame<'_>,
        parent: &mut DirMode,
    ) -> Result<(), Cause> {
        let place = descent.place(self.view, name)?;
        if left.wanted.is_some() {
            return self.settle(&place, &left.mode);
        }
        let removed = if place.holds_mount(self.view) {
            Err(occupied())
        } else {
            parent.allow_change_of(&place);
            scope::if_present(place.dir.remove_dir(name)).map_err(Into::into)
        };
        match removed {
            Ok(_) => self.ledger.changed(&place),
            Err(cause) => self.settle(&place, &left.mode).and(Err(cause)),
        }
    }

    /// Gives a directory its final mode.
    fn settle(&mut self, place: &Place<'_>, mode: &DirMode) -> Result<(), Cause> {
        if mode.now != mode.wanted {
            if mode.bars_passage()
                && self.leaves.may_link_back()
                && let Some(bookmark) = Bookmark::new(place)
            {
                place.judge(Access::Write, FileType::Dir)?;
                self.late.push((bookmark, mode.wanted));
            } else {
                set_dir_mode(&**place.dir, place, mode.wanted)?;
            }
        }
        if mode.found == mode.wanted { Ok(()) } else { self.ledger.changed(place) }
    }
}
