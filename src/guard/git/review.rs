//! Decides whether the git guard allows one change to the tree.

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
        // The type of the entry that the change creates at `at`, if it creates one.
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
            // Always allow `chmod` on a directory. Its current mode may be the reason that git's
            // settings cannot be read, and the command must be able to restore the mode.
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

    /// Reviews a change to a checked file, such as `config` or `index`.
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
            // Return `EPERM`, as a filesystem without hard links does, so that programs fall back
            // to renaming or copying.
            GuardedChange::LinkFrom | GuardedChange::LinkTo(_) => Err(OsError::NotPermitted.into()),
            GuardedChange::Contents(new) => {
                self.check_contents(file, &read(file.at)?, new).map(|()| GuardVerdict::Proceed)
            }
            // On a case-insensitive filesystem, `from` may be another spelling of the same name.
            // The guard ignores case, so the file's contents need no new check.
            GuardedChange::Rename(from) if self.is_same_file(from, file.at)? => {
                Ok(GuardVerdict::Proceed)
            }
            GuardedChange::Rename(from) => {
                let new = read(from)?;
                // Every path in a new index is checked, so the old index need not be read.
                let old = if file.format == Format::Index { Vec::new() } else { read(file.at)? };
                self.check_contents(file, &old, &new).map(|()| GuardVerdict::Install(new))
            }
            GuardedChange::Attributes
            | GuardedChange::Create(_)
            | GuardedChange::Symlink(_)
            | GuardedChange::Remove => Ok(GuardVerdict::Proceed),
        }
    }

    /// If creating `at` would turn its parent into a git directory, checks the parent's existing
    /// entries and returns the parent's path.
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

    /// Refuses to create or move a symlink onto a path in `Routes`, since the symlink would
    /// redirect a path that a checked file names.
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

    /// Refuses a change to a referent, and a rename or link that replaces one of its ancestors. As
    /// an exception, a referent in a linked worktree may be removed, or be written with the same
    /// contents as in the main worktree.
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

    /// Returns whether `change` may be part of checking out a copy of `referent.original`, the main
    /// worktree's version of a referent in a linked worktree. `at` is the entry being changed.
    ///
    /// Opening a file for writing counts, but the caller then returns `Cause::UncheckedWrite`, so
    /// that the write is reviewed again as `GuardedChange::Contents`.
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
        // Git ignores a hook that is not executable. Refuse to copy such a hook, since the copy
        // could be created executable. Husky runs the scripts in `.husky` whatever their modes.
        let (dir, name) = path::split_last(at);
        let is_hook = HOOKS.split(' ').any(|hook| hook.as_bytes() == fold_case(name))
            && !(path::split_last(dir).1 == b".husky" && original == *top);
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

    /// Returns the referents of the repository whose work tree is `dir`, and of `dir` itself if it
    /// is a bare repository. `at` is the path of `dir` from the root.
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

    /// Fails if `work_tree` already contains a file that would be a referent of `git_dir`. The
    /// guard has not protected that file so far, so a command may have written it.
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

    /// Like [`Self::expect_no_referents`], but takes paths relative to the root.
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

    /// Returns whether any existing component of the path `route`, taken from the directory
    /// `start`, is a symlink.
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
