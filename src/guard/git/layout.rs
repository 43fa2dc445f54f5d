//! What makes a directory a git directory, and what git does with each entry in one.

use std::borrow::Cow;
use std::io;

use crate::vfs::policy::fold_case;
use crate::vfs::{GuardedDir, path};

pub(super) const DOT_GIT: &[u8] = b".git";

/// The names that can turn the directory that holds them into a git directory, in lower case.
pub(super) const MARKERS: [&[u8]; 5] = [b"head", b"objects", b"refs", b"commondir", b"worktrees"];

/// The directories of a git directory in which git writes files.
const INTERNAL: &[&str] = &[
    "branches",
    "hooks",
    "info",
    "lfs",
    "logs",
    "modules",
    "notes_merge_worktree",
    "objects",
    "rebase-apply",
    "rebase-merge",
    "refs",
    "reftable",
    "remotes",
    "rr-cache",
    "sequencer",
    "worktrees",
];

/// What git does with an entry of a git directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A hook, which git runs, or a file in `branches` or `remotes`, from which git takes a URL.
    /// The guard refuses these whatever their contents.
    Hook,
    /// A file that is allowed only if its contents pass the check for this format.
    Checked(Format),
    /// An entry in which git only stores data. It may not be a symlink, since git would write
    /// through the symlink.
    Data,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Config,
    Index,
    /// A `.git` file, which says where a work tree's git directory is.
    GitFile,
    /// A linked worktree's `commondir`, which says where the rest of its repository is.
    CommonDir,
    /// A linked worktree's `gitdir`, which says where its `.git` file is.
    BackLink,
    Alternates,
    RebaseTodo,
    MergeStrategy,
    SequencerOptions,
    ApplyOptions,
    /// `MERGE_RR`, the files that `git rerere` rewrites.
    Conflicts,
}

/// The components of a path, each case-folded.
pub(super) struct FoldedPath<'a>(Vec<Cow<'a, [u8]>>);

impl<'a> FoldedPath<'a> {
    pub(super) fn new(at: &'a [u8]) -> Self {
        let is_folded = |byte: &u8| byte.is_ascii() && !byte.is_ascii_uppercase();
        let fold = |name: &'a [u8]| match name.iter().all(is_folded) {
            true => Cow::Borrowed(name),
            false => Cow::Owned(fold_case(name)),
        };
        Self(path::names(at).map(fold).collect())
    }
}

impl<'a> std::ops::Deref for FoldedPath<'a> {
    type Target = [Cow<'a, [u8]>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Purpose {
    /// Returns the purpose of the entry at the case-folded path `inside`, relative to a git
    /// directory, or `None` if git never uses that path.
    pub(super) fn of(inside: &[Cow<'_, [u8]>]) -> Option<Self> {
        let names = [0, 1, 2, 3].map(|index| inside.get(index).map_or(&[][..], |name| name));
        let format = match names[..inside.len().min(names.len())] {
            [b"config" | b"config.worktree"] => Format::Config,
            [name] if name == b"index" || name.starts_with(b"sharedindex.") => Format::Index,
            [b"commondir"] => Format::CommonDir,
            [b"gitdir"] | [b"worktrees", _, b"gitdir"] => Format::BackLink,
            [b"merge_rr"] => Format::Conflicts,
            [b"objects", b"info", b"alternates"] => Format::Alternates,
            [b"rebase-merge", b"git-rebase-todo"] => Format::RebaseTodo,
            [b"rebase-merge", b"strategy"] => Format::MergeStrategy,
            [b"rebase-apply", b"apply-opt"] => Format::ApplyOptions,
            [b"sequencer", b"opts"] => Format::SequencerOptions,
            [_] => return Some(Self::Data),
            [b"hooks", name] if name.ends_with(b".sample") => return Some(Self::Data),
            [b"hooks" | b"branches" | b"remotes", ..] => return Some(Self::Hook),
            _ => return is_internal(names[0]).then_some(Self::Data),
        };
        Some(Self::Checked(format))
    }
}

/// Returns whether `inside` looks like the temporary name (`tXXXXXX`) at which `git init` creates a
/// symlink to test for symlink support.
pub(super) fn is_symlink_probe(inside: &[Cow<'_, [u8]>]) -> bool {
    let in_git_dir = inside.len() == 1 || inside.iter().any(|name| **name == *b"modules");
    in_git_dir && inside.last().is_some_and(|name| name.len() == 7 && name.starts_with(b"t"))
}

pub(super) fn has_head(dir: &GuardedDir) -> io::Result<bool> {
    Ok(dir.metadata(b"HEAD")?.is_some())
}

pub(super) fn is_internal(folded_name: &[u8]) -> bool {
    INTERNAL.iter().any(|name| name.as_bytes() == folded_name)
}

pub(super) fn is_dot_git(at: &[u8]) -> bool {
    let name = path::split_last(at).1;
    name.eq_ignore_ascii_case(DOT_GIT) || (!name.is_ascii() && fold_case(name) == DOT_GIT)
}

/// Returns whether git could treat `dir` as a git directory. If `added` is given, `dir` is judged
/// as if it also had an entry with that case-folded name.
///
/// Any type of entry counts, since a dangling symlink can be made to lead somewhere later. The
/// directory that a linked worktree's `commondir` names needs no `HEAD`, but holds `worktrees`.
pub(super) fn has_git_shape(dir: &GuardedDir, added: Option<&[u8]>) -> io::Result<bool> {
    let has = |name: &str| match added {
        Some(added) if added.eq_ignore_ascii_case(name.as_bytes()) => Ok(true),
        _ => dir.metadata(name.as_bytes()).map(|found| found.is_some()),
    };
    Ok(match has("HEAD")? {
        true => (has("objects")? && has("refs")?) || has("commondir")?,
        false => has("worktrees")? && has("objects")? && has("refs")?,
    })
}

/// Returns whether the directory at `at` is a git directory. A directory named `.git` always counts
/// as one, even while it is empty.
pub(super) fn is_git_dir(root: &GuardedDir, at: &[u8]) -> io::Result<bool> {
    match root.open_dir(at)? {
        Some(dir) => Ok(is_dot_git(at) || has_git_shape(&dir, None)?),
        None => Ok(false),
    }
}

/// Returns whether `at`, a path relative to the top of a work tree, leads out of the work tree or
/// into a `.git`.
pub(super) fn leaves_work_tree(at: &[u8]) -> bool {
    at.starts_with(b"/") || path::names(at).any(|name| name == b".." || is_dot_git(name))
}
