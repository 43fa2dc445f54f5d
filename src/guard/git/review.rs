//! The decision on one change.

use std::path::Path;

use super::cache::ProtectedPath;
use super::contents::GitFile;
use super::layout::{self, DOT_GIT, FoldedPath, Format, Purpose};
use super::referents::HOOKS;
use super::{GitGuard, refusal, splits};
use crate::FileType;
use crate::error::{Cause, OsError};
use crate::vfs::policy::fold_case;
use crate::vfs::{GuardVerdict, GuardedChange, GuardedDir, path};

/// `git init` makes a symlink with this target, to learn whether the filesystem has symlinks.
const SYMLINK_PROBE: &[u8] = b"testing";

pub(super) struct Review<'a> {
    pub(super) guard: &'a GitGuard,
    pub(super) root: &'a GuardedDir,
}

pub(super) fn hook_refusal() -> Cause {
    refusal("git would run it as a hook")
}

pub(super) fn symlink_refusal() -> Cause {
    refusal("git would follow a symlink there")
}

pub(super) fn not_regular_refusal() -> Cause {
    refusal("git reads that name, so it must be a regular file")
}

impl Review<'_> {
    pub(super) fn of(&self, at: &[u8], change: GuardedChange<'_>) -> Result<GuardVerdict, Cause> {
        // The type of the entry that the change puts there, if it puts one.
        let arriving = match change {
            GuardedChange::Attributes
            | GuardedChange::Write
            | GuardedChange::LinkFrom
            | GuardedChange::Remove => None,
            GuardedChange::CreateFile | GuardedChange::Contents(_) => Some(FileType::File),
            GuardedChange::Create(file_type) | GuardedChange::LinkTo(file_type) => Some(file_type),
            GuardedChange::Symlink(_) => Some(FileType::Symlink),
            GuardedChange::Rename(from) => Some(self.file_type(from)?.ok_or(OsError::NoEntry)?),
        };
        if let Err(cause) = self.check_referents(at, change) {
            // A directory whose mode hides git's settings can be given its mode back.
            let is_chmod_of_dir = matches!(change, GuardedChange::Attributes)
                && self.file_type(at)? == Some(FileType::Dir);
            return if is_chmod_of_dir { Ok(GuardVerdict::Proceed) } else { Err(cause) };
        }
        if matches!(change, GuardedChange::Remove) {
            return Ok(GuardVerdict::Proceed);
        }
        let names = FoldedPath::new(at);
        let completed = match arriving {
            Some(_) => self.vet_if_completed(at, &names)?,
            None => None,
        };
        if let GuardedChange::Rename(from) = change {
            self.check_referents(from, change)?;
        }
        self.check_routes(at, change, arriving)?;
        let is_link_or_dir = arriving == Some(FileType::Symlink)
            || (arriving == Some(FileType::Dir) && matches!(change, GuardedChange::Rename(_)));
        let mut checked = None;
        for (git_dir, depth) in splits(at) {
            let inside = &names[depth..];
            let Some(purpose) = Purpose::of(inside) else { continue };
            if (purpose == Purpose::Data && !is_link_or_dir)
                || !(completed == Some(git_dir) || self.is_git_dir(git_dir)?)
            {
                continue;
            }
            match (purpose, change) {
                (Purpose::Hook, _) => return Err(hook_refusal()),
                (Purpose::Checked(format), _) => {
                    checked = Some(GitFile { format, at, git_dir: (git_dir, git_dir) });
                }
                (_, GuardedChange::Symlink(SYMLINK_PROBE)) if layout::is_symlink_probe(inside) => {}
                (_, GuardedChange::Rename(from)) if arriving == Some(FileType::Dir) => {
                    self.vet_moved_inside(git_dir, from, at)?;
                }
                _ => return Err(symlink_refusal()),
            }
        }
        match (change, arriving) {
            (GuardedChange::Rename(from), Some(FileType::Dir)) if checked.is_none() => {
                self.check_dir_move(from, at)?;
                self.guard.clear_caches();
            }
            (_, Some(FileType::Dir)) if checked.is_none() && layout::is_dot_git(at) => {
                self.expect_no_referents_at(path::split_last(at).0, at)?;
                self.guard.clear_caches();
            }
            _ if layout::is_dot_git(at) => {
                let file = GitFile { format: Format::GitFile, at, git_dir: (at, at) };
                let verdict = self.of_checked(file, change, arriving)?;
                self.guard.clear_caches();
                return Ok(verdict);
            }
            _ => {}
        }
        checked.map_or(Ok(GuardVerdict::Proceed), |file| self.of_checked(file, change, arriving))
    }

    /// The decision for a file whose contents must be checked.
    fn of_checked(
        &self,
        file: GitFile<'_>,
        change: GuardedChange<'_>,
        arriving: Option<FileType>,
    ) -> Result<GuardVerdict, Cause> {
        let read =
            |at| Ok::<_, Cause>(self.root.read(at, file.format.max_len())?.unwrap_or_default());
        match change {
            _ if arriving == Some(FileType::Symlink) => Err(symlink_refusal()),
            _ if arriving.is_some_and(|arriving| !arriving.is_file()) => Err(not_regular_refusal()),
            // `O_TMPFILE` opens a directory for writing.
            GuardedChange::Write if self.file_type(file.at)? == Some(FileType::Dir) => {
                Ok(GuardVerdict::Proceed)
            }
            GuardedChange::Write | GuardedChange::CreateFile => Err(Cause::UncheckedWrite),
            // A filesystem without hard links gives this error too, so programs rename or copy instead.
            GuardedChange::LinkFrom | GuardedChange::LinkTo(_) => Err(OsError::NotPermitted.into()),
            GuardedChange::Contents(new) => {
                self.check_contents(file, &read(file.at)?, new).map(|()| GuardVerdict::Proceed)
            }
            // Both spellings are guarded alike, and may be one file.
            GuardedChange::Rename(from) if self.is_same_file(from, file.at)? => {
                Ok(GuardVerdict::Proceed)
            }
            GuardedChange::Rename(from) => {
                let new = read(from)?;
                // An index is checked whole, so the old one need not be read.
                let old = if file.format == Format::Index { Vec::new() } else { read(file.at)? };
                self.check_contents(file, &old, &new).map(|()| GuardVerdict::Install(new))
            }
            GuardedChange::Attributes
            | GuardedChange::Create(_)
            | GuardedChange::Symlink(_)
            | GuardedChange::Remove => Ok(GuardVerdict::Proceed),
        }
    }

    /// If a new entry at `at` makes its directory a git directory, checks all that is there already.
    fn vet_if_completed<'p>(
        &self,
        at: &'p [u8],
        names: &FoldedPath<'_>,
    ) -> Result<Option<&'p [u8]>, Cause> {
        let parent = path::split_last(at).0;
        let Some(marker) = names.last().filter(|name| layout::MARKERS.contains(&&***name)) else {
            return Ok(None);
        };
        let Some(dir) = self.root.open_dir(parent)? else { return Ok(None) };
        if !layout::has_git_shape(&dir, Some(marker))? || self.is_git_dir(parent)? {
            return Ok(None);
        }
        self.vet_git_dir(parent, parent)?;
        self.expect_no_referents_at(parent, parent)?;
        self.guard.clear_caches();
        Ok(Some(parent))
    }

    /// Keeps symlinks off the routes that checked files point along.
    fn check_routes(
        &self,
        at: &[u8],
        change: GuardedChange<'_>,
        arriving: Option<FileType>,
    ) -> Result<(), Cause> {
        if !matches!(change, GuardedChange::Rename(_)) && arriving != Some(FileType::Symlink) {
            return Ok(());
        }
        for rest in self.guard.shared.routes.through(&path::join(&self.guard.root_location, at)) {
            if arriving == Some(FileType::Symlink)
                || matches!(change, GuardedChange::Rename(from) if self.has_symlink(from, &rest)?)
            {
                return Err(symlink_refusal());
            }
        }
        Ok(())
    }

    /// Refuses a change to a referent, and one that would put something else on the way to it. In a
    /// linked worktree, a referent may be removed, or become a copy of the main worktree's.
    fn check_referents(&self, at: &[u8], change: GuardedChange<'_>) -> Result<(), Cause> {
        let redirects = matches!(
            change,
            GuardedChange::Rename(_) | GuardedChange::Symlink(_) | GuardedChange::LinkTo(_)
        );
        let alters_inode = matches!(
            change,
            GuardedChange::Attributes
                | GuardedChange::Write
                | GuardedChange::CreateFile
                | GuardedChange::LinkFrom
        );
        let folded = std::cell::LazyCell::new(|| fold_case(at));
        let inode = std::cell::LazyCell::new(|| {
            self.root.metadata(at).ok().flatten().map(|found| (found.id.dev, found.id.ino))
        });
        let mut needs_contents = false;
        let mut check = |protected: &[ProtectedPath]| {
            let covers = |it: &&ProtectedPath| match it.inode {
                Some(_) => alters_inode && it.inode == *inode && it.at != *folded,
                None => {
                    path::is_within(&folded, &it.at)
                        || (redirects && path::is_within(&it.at, &folded))
                }
            };
            for it in protected.iter().filter(covers) {
                if !self.copies_original(it, at, change)? {
                    return Err(refusal(format!("{} leads there", it.referrer)));
                }
                needs_contents |=
                    matches!(change, GuardedChange::CreateFile | GuardedChange::Write);
            }
            Ok(())
        };
        check(&self.guard.known)?;
        let find = |dir: &GuardedDir, at: &[u8]| self.referents_of(dir, at);
        self.guard.cache.along(
            (self.root, &self.guard.peers),
            path::split_last(at).0,
            find,
            check,
        )?;
        if needs_contents { Err(Cause::UncheckedWrite) } else { Ok(()) }
    }

    /// Whether `change`, to `at` in a linked worktree's `referent`, can be a step in copying the original.
    fn copies_original(
        &self,
        referent: &ProtectedPath,
        at: &[u8],
        change: GuardedChange<'_>,
    ) -> Result<bool, Cause> {
        const MAX_LEN: u64 = 16 << 20;
        let Some(top) = &referent.original else { return Ok(false) };
        let rest = path::names(at).skip(path::names(&referent.at).count());
        let original = rest.fold(top.clone(), |dir, name| path::join(&dir, name));
        let found = self.root.metadata(&original)?;
        // The user has turned off a hook that is not executable, and its copy could be made executable.
        let is_hook = HOOKS.split(' ').any(|hook| hook.as_bytes() == path::split_last(at).1);
        let found = found.filter(|found| !is_hook || found.permissions.mode() & 0o100 != 0);
        Ok(match (change, found.map(|found| found.file_type)) {
            (GuardedChange::Remove, _) => true,
            (GuardedChange::Create(new @ (FileType::Dir | FileType::File)), Some(old)) => {
                new == old
            }
            (GuardedChange::CreateFile | GuardedChange::Write, Some(FileType::File)) => true,
            (GuardedChange::Contents(new), Some(FileType::File)) => {
                self.root.read(&original, MAX_LEN)?.is_some_and(|old| old == new)
            }
            _ => false,
        })
    }

    /// The referents of the repository whose work tree, or whose git directory if it is bare, is `dir`.
    fn referents_of(&self, dir: &GuardedDir, at: &[u8]) -> Result<Vec<ProtectedPath>, Cause> {
        let (root, global) = (&self.guard.root, &self.guard.shared.global);
        let mut found = Ok(Vec::new());
        if dir.metadata(DOT_GIT)?.is_some() {
            found = global.in_work_tree(root, &self.guard.host_path(at));
        }
        if !layout::is_dot_git(at) && layout::has_head(dir)? && layout::has_git_shape(dir, None)? {
            let git_dir = self.guard.host_path(at);
            let as_bare = global.in_repository(root, &git_dir, &git_dir);
            found = found.and_then(|found| Ok([found, as_bare?].concat()));
        }
        match found {
            Ok(found) => Ok(ProtectedPath::all(root, found)),
            Err(_) if at.is_empty() && self.guard.knows_root => Ok(Vec::new()),
            Err(error) => Err(refusal(format!("git's settings cannot be checked: {error}"))),
        }
    }

    /// Refuses to give the git directory `git_dir` a work tree that already holds one of its referents,
    /// which was made while nothing protected it.
    pub(super) fn expect_no_referents(
        &self,
        work_tree: &Path,
        git_dir: &Path,
    ) -> Result<(), Cause> {
        let GitGuard { root, shared, .. } = self.guard;
        for referent in shared.global.in_repository(root, work_tree, git_dir)? {
            let Ok(at) = referent.location.strip_prefix(root) else { continue };
            let is_in_work_tree = referent.location.starts_with(work_tree)
                && (work_tree == git_dir || !referent.location.starts_with(git_dir));
            if is_in_work_tree && self.file_type(&path::to_bytes(at))?.is_some() {
                return Err(refusal(format!("{} would lead to {at:?}", referent.referrer)));
            }
        }
        Ok(())
    }

    /// [`Self::expect_no_referents`] for paths from the root.
    pub(super) fn expect_no_referents_at(
        &self,
        work_tree: &[u8],
        git_dir: &[u8],
    ) -> Result<(), Cause> {
        self.expect_no_referents(&self.guard.host_path(work_tree), &self.guard.host_path(git_dir))
    }

    pub(super) fn is_git_dir(&self, at: &[u8]) -> Result<bool, Cause> {
        Ok(layout::is_git_dir(self.root, at)?)
    }

    pub(super) fn file_type(&self, at: &[u8]) -> Result<Option<FileType>, Cause> {
        Ok(self.root.metadata(at)?.map(|found| found.file_type))
    }

    fn is_same_file(&self, a: &[u8], b: &[u8]) -> Result<bool, Cause> {
        let id = |at| Ok::<_, Cause>(self.root.metadata(at)?.map(|found| found.id));
        Ok(id(a)? == id(b)?)
    }

    /// Whether `route` from the directory `start` meets a symlink before it meets a missing name.
    pub(super) fn has_symlink(&self, start: &[u8], route: &[u8]) -> Result<bool, Cause> {
        let mut dir = self.root.open_dir(start)?;
        for name in path::names(route) {
            let Some(parent) = dir else { break };
            if parent.metadata(name)?.is_some_and(|found| found.is_symlink()) {
                return Ok(true);
            }
            dir = parent.open_dir(name)?;
        }
        Ok(false)
    }
}
