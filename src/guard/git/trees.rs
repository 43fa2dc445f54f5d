//! Checks on whole directories: those that become git directories, and those that are moved.

use super::contents::{GitFile, expect_out_of_work_tree, without_line_end};
use super::layout::{self, FoldedPath, Format, Purpose};
use super::refusal;
use super::review::{Review, hook_refusal, not_regular_refusal, symlink_refusal};
use crate::FileType;
use crate::error::{Cause, OsError};
use crate::vfs::policy::fold_case;
use crate::vfs::{Replace, path};

/// If `cause` is a refusal, adds the path `at` of the offending entry to its message.
fn within(at: &[u8], cause: Cause) -> Cause {
    match cause.is_refusal() {
        true => Cause::new(cause.kind(), format!("because of {:?}: {cause}", path::to_os(at))),
        false => cause,
    }
}

fn include_refusal() -> Cause {
    refusal("the key \"include.path\" would name a file that is not protected")
}

impl Review<'_> {
    /// Calls `visit` on each entry beneath `top`, with the entry's path relative to `top`. The walk
    /// enters a directory only if `visit` returns true for it.
    fn walk(
        &self,
        top: &[u8],
        mut visit: impl FnMut(&[u8], FileType) -> Result<bool, Cause>,
    ) -> Result<(), Cause> {
        let mut unread = vec![Vec::new()];
        while let Some(dir) = unread.pop() {
            let from_root = path::append(top, &dir);
            let entries = self.root.list(&from_root).map_err(|error| {
                within(&from_root, refusal(format!("it cannot be searched: {error}")))
            })?;
            for entry in entries {
                let at = path::append(&dir, &entry.name);
                let enters = visit(&at, entry.file_type)
                    .map_err(|cause| within(&path::append(top, &at), cause))?;
                unread.extend((enters && entry.file_type.is_dir()).then_some(at));
            }
        }
        Ok(())
    }

    /// Checks the directory that is currently at `now` and is about to become a git directory at
    /// the path `git_dir`.
    pub(super) fn vet_git_dir(&self, now: &[u8], git_dir: &[u8]) -> Result<(), Cause> {
        self.vet((git_dir, now), now, b"")
    }

    /// Checks the directory at `from`, which is about to be moved to `to`, inside the git directory
    /// `git_dir`.
    pub(super) fn vet_moved_inside(
        &self,
        git_dir: &[u8],
        from: &[u8],
        to: &[u8],
    ) -> Result<(), Cause> {
        self.vet((git_dir, git_dir), from, path::skip_slashes(&to[git_dir.len()..]))
    }

    /// Checks each entry beneath `source` as if `source` were at `prefix` in a git directory.
    /// `git_dir` holds the git directory's future and current paths. Each checked file is replaced
    /// by a copy, since a command may have a descriptor or a hard link to it.
    fn vet(&self, git_dir: (&[u8], &[u8]), source: &[u8], prefix: &[u8]) -> Result<(), Cause> {
        self.walk(source, |rest, file_type| {
            let inside = path::append(prefix, rest);
            let names = FoldedPath::new(&inside);
            match Purpose::of(&names) {
                None => Ok(false),
                Some(Purpose::Hook) => Err(hook_refusal()),
                Some(_) if file_type.is_symlink() => Err(symlink_refusal()),
                Some(Purpose::Data) => Ok(layout::is_internal(&names[0])),
                Some(Purpose::Checked(_)) if !file_type.is_file() => Err(not_regular_refusal()),
                Some(Purpose::Checked(format)) => {
                    let (now, at) = (path::append(source, rest), path::append(git_dir.0, &inside));
                    let found = self.root.metadata(&now)?.ok_or(OsError::NoEntry)?;
                    let contents = self.root.read(&now, format.max_len())?.unwrap_or_default();
                    self.check_contents(GitFile { format, at: &at, git_dir }, b"", &contents)?;
                    self.root.install(&now, &contents, &found, Replace::Yes)?;
                    Ok(false)
                }
            }
        })
    }

    /// Checks the move of a directory. A git directory is harmless wherever it is, but a relative path in
    /// one, or in a `.git` file, may lead somewhere else from the new place.
    pub(super) fn check_dir_move(&self, from: &[u8], to: &[u8]) -> Result<(), Cause> {
        let ((old_parent, old_name), (new_parent, _)) =
            (path::split_last(from), path::split_last(to));
        if self.is_git_dir(from)? && !self.relative_includes(from)?.is_empty() {
            return Err(include_refusal());
        }
        if layout::is_dot_git(to) {
            if !self.is_git_dir(from)? {
                self.vet_git_dir(from, to)?;
            }
            self.expect_no_referents_at(new_parent, from)?;
        } else if old_parent == new_parent && fold_case(old_name) != b"worktrees" {
            return Ok(());
        }
        let moved = DirMove { from, to };
        self.walk(from, |rest, file_type| {
            let (dir, name) = path::split_last(rest);
            match &*fold_case(name) {
                _ if !file_type.is_file() => {}
                b".git" => self.check_moved_git_file(moved, rest)?,
                b"commondir" if self.is_git_dir(&path::append(from, dir))? => {
                    let (holder, git_dir) =
                        (moved.new_place(path::split_last(dir).0), moved.new_place(dir));
                    let holder = if dir.is_empty() { new_parent } else { &holder };
                    let is_kept = path::split_last(holder).1 == b"worktrees"
                        && !layout::is_dot_git(&git_dir)
                        && self.keeps_target(moved, dir, b"../..");
                    if !is_kept {
                        return Err(refusal("git would take its settings from another directory"));
                    }
                }
                b"config" | b"config.worktree" => self.check_moved_config(moved, dir)?,
                _ => {}
            }
            Ok(true)
        })
    }

    /// Returns whether the path `target`, resolved from the directory `dir` in the moved tree,
    /// still names the same entry after the move.
    fn keeps_target(&self, moved: DirMove<'_>, dir: &[u8], target: &[u8]) -> bool {
        let before = self.locate(&path::append(moved.from, dir), target);
        let after = self.locate(&moved.new_place(dir), target);
        let carried = before.as_deref().and_then(|it| path::strip_prefix(it, moved.from));
        path::is_absolute(target)
            || (after.is_some()
                && after == carried.map(|it| moved.new_place(it)).or(before.clone()))
    }

    fn check_moved_config(&self, moved: DirMove<'_>, dir: &[u8]) -> Result<(), Cause> {
        let now = path::append(moved.from, dir);
        if !self.is_git_dir(&now)? {
            return Ok(());
        }
        let includes = self.relative_includes(&now)?;
        if !includes.iter().all(|include| self.keeps_target(moved, dir, include)) {
            return Err(include_refusal());
        }
        let becomes_dot_git = dir.is_empty() && layout::is_dot_git(moved.to);
        for setting in self.settings_of(&now)?.iter().filter(|it| it.is("core.worktree")) {
            if becomes_dot_git || !self.keeps_target(moved, dir, &setting.value) {
                return Err(refusal("the key \"core.worktree\" would name another directory"));
            }
        }
        Ok(())
    }

    /// Returns the relative paths that the settings in `git_dir` include.
    fn relative_includes(&self, git_dir: &[u8]) -> Result<Vec<Vec<u8>>, Cause> {
        let settings = self.settings_of(git_dir)?.into_iter();
        let paths = settings.filter(|it| it.is("include.path includeif.*.path")).map(|it| it.value);
        Ok(paths.filter(|it| !path::is_absolute(it) && !it.starts_with(b"~/")).collect())
    }

    fn check_moved_git_file(&self, moved: DirMove<'_>, rest: &[u8]) -> Result<(), Cause> {
        let (now, work_tree) = (path::append(moved.from, rest), path::split_last(rest).0);
        let contents = self.root.read(&now, Format::GitFile.max_len())?.unwrap_or_default();
        let Some(target) = without_line_end(&contents).strip_prefix(b"gitdir: ") else {
            return Ok(());
        };
        let new_work_tree = moved.new_place(work_tree);
        if let Some(git_dir) = self.locate(&new_work_tree, target) {
            let [work_tree, git_dir] = [new_work_tree, git_dir].map(|at| self.guard.host_path(&at));
            expect_out_of_work_tree(&work_tree, &git_dir)?;
        }
        if self.keeps_target(moved, work_tree, target) {
            return Ok(());
        }
        if let Some(git_dir) = self.locate(&moved.new_place(work_tree), target) {
            self.follow_pointer(b"", &git_dir)?;
            return self.expect_no_referents_at(path::split_last(&now).0, &git_dir);
        }
        // When `git mv` moves a submodule closer to the root, it corrects the relative path in the
        // `.git` file only after the move. Until then, the path leads to a `.git/modules` above the
        // root. Allow that if no directory above the root has a `.git/modules`.
        let mut names = path::names(target).skip_while(|name| *name == b"..");
        #[allow(clippy::disallowed_methods, reason = "git looks above the root by host paths")]
        let has_dot_git = |dir: &std::path::Path| dir.join(".git").join("modules").exists();
        let is_harmless = [names.next(), names.next()] == [Some(layout::DOT_GIT), Some(b"modules")]
            && names.all(|name| name != b"..")
            && !self.guard.root.ancestors().skip(1).any(has_dot_git);
        if is_harmless { Ok(()) } else { Err(refusal("it would lead outside the root")) }
    }
}

#[derive(Clone, Copy)]
struct DirMove<'a> {
    from: &'a [u8],
    to: &'a [u8],
}

impl DirMove<'_> {
    /// Where the entry at `rest` in the moved directory will be.
    fn new_place(self, rest: &[u8]) -> Vec<u8> {
        path::append(self.to, rest)
    }
}
