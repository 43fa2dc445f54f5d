//! Checks that the new contents of a file that git reads are harmless.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use super::config::{self, Setting};
use super::index::{self, HashKind};
use super::layout::{self, DOT_GIT, Format};
use super::refusal;
use super::review::Review;
use crate::ambient;
use crate::error::Cause;
use crate::vfs::path;

/// The options of `git apply` that `git am` records. Others can name a file to write.
const APPLY_OPTIONS: &str = "-C -p -q -v --directory= --exclude= --ignore- --include= --reject \
    --whitespace=";

/// A file that git will read.
#[derive(Clone, Copy)]
pub(super) struct GitFile<'a> {
    pub(super) format: Format,
    /// The file's path from the root, after the change.
    pub(super) at: &'a [u8],
    /// The path of the file's git directory after the change, and its path now.
    pub(super) git_dir: (&'a [u8], &'a [u8]),
}

impl Format {
    pub(super) fn max_len(self) -> u64 {
        match self {
            Self::Index => 256 << 20,
            Self::RebaseTodo | Self::Conflicts => 16 << 20,
            _ => 1 << 20,
        }
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty())
}

/// Strips trailing `\n` and `\r`, but no other whitespace, as git does when it reads a file that
/// holds one path.
pub(super) fn without_line_end(mut text: &[u8]) -> &[u8] {
    while let [rest @ .., b'\n' | b'\r'] = text {
        text = rest;
    }
    text
}

/// Quotes and shortens text from a file, for use in a one-line message.
fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&text[..text.len().min(200)]))
}

impl Review<'_> {
    /// Checks the `new` contents of `file`. Settings and lines that are also in the `old` contents
    /// are allowed, since the user wrote them or an earlier check passed them.
    pub(super) fn check_contents(
        &self,
        file: GitFile<'_>,
        old: &[u8],
        new: &[u8],
    ) -> Result<(), Cause> {
        if new.len() as u64 > file.format.max_len() {
            return Err(refusal("it is too large to check"));
        }
        let added_lines = || {
            let known: HashSet<_> = lines(old).collect();
            lines(new).filter(move |line| !known.contains(line))
        };
        match file.format {
            _ if new == old => Ok(()),
            Format::Config => self.check_config(file, old, new),
            Format::Index => self.check_index(file, new),
            Format::GitFile => self.check_git_file(file.at, new),
            Format::CommonDir => check_common_dir(file.git_dir.0, new),
            Format::BackLink => self.check_back_link(file.at, without_line_end(new)),
            Format::Alternates => added_lines().try_for_each(|line| self.check_alternate(line)),
            Format::RebaseTodo => added_lines().try_for_each(check_todo_line),
            Format::MergeStrategy => check_strategy(new),
            Format::SequencerOptions => {
                let mut options = parse(new)?.into_iter().filter(|it| it.is("options.strategy"));
                options.try_for_each(|strategy| check_strategy(&strategy.value))
            }
            Format::ApplyOptions => check_apply_options(new),
            Format::Conflicts => {
                let records = new.split(|&byte| byte == 0);
                let paths = records.filter_map(|it| it.splitn(2, |&byte| byte == b'\t').nth(1));
                refuse_path(paths.into_iter().find(|at| layout::leaves_work_tree(at)))
            }
        }
    }

    fn check_config(&self, file: GitFile<'_>, old: &[u8], new: &[u8]) -> Result<(), Cause> {
        let (old, new) = (config::parse(old).unwrap_or_default(), parse(new)?);
        let known: HashSet<_> = old.iter().map(Setting::identity).collect();
        for setting in new.iter().filter(|setting| !known.contains(&setting.identity())) {
            if setting.is("core.worktree") {
                self.check_work_tree(file.git_dir, &setting.value)?;
            } else if !setting.is_harmless() {
                return Err(refusal(format!("the key {setting} is not known to be harmless")));
            }
        }
        // Refuse a switch to SHA-256 if an index may exist, in the git directory or in a linked
        // worktree. That index was checked with SHA-1's entry layout, and would now parse
        // differently.
        if hash_kind(&new) == HashKind::Sha256 && hash_kind(&old) == HashKind::Sha1 {
            for name in [&b"index"[..], b"worktrees"] {
                let exists = self.root.metadata(&path::append(file.git_dir.1, name))?.is_some();
                if exists && self.is_git_dir(file.git_dir.1)? {
                    return Err(refusal("the key \"extensions.objectformat\" may not change"));
                }
            }
        }
        Ok(())
    }

    fn check_index(&self, file: GitFile<'_>, new: &[u8]) -> Result<(), Cause> {
        let mut common = file.git_dir.1;
        if self.root.metadata(&path::append(common, b"commondir"))?.is_some() {
            common = path::split_last(path::split_last(file.git_dir.0).0).0;
        }
        let settings = self.settings_of(common)?;
        // Always check the index as SHA-1 too, since a command could remove the setting and git
        // would then fall back to SHA-1.
        let declared = Some(hash_kind(&settings)).filter(|hash| *hash != HashKind::Sha1);
        let mut readings = declared.into_iter().chain([HashKind::Sha1]);
        refuse_path(readings.find_map(|hash| index::forged_path(new, hash)).as_deref())
    }

    pub(super) fn settings_of(&self, git_dir: &[u8]) -> Result<Vec<Setting>, Cause> {
        let mut settings = Vec::new();
        for name in [&b"config"[..], b"config.worktree"] {
            let text = self.root.read(&path::append(git_dir, name), Format::Config.max_len())?;
            settings.extend(config::parse(&text.unwrap_or_default()).unwrap_or_default());
        }
        Ok(settings)
    }

    /// Checks a `.git` file. It may name only a git directory in a guarded mount, since the guard
    /// has checked those.
    pub(super) fn check_git_file(&self, at: &[u8], new: &[u8]) -> Result<(), Cause> {
        // Git rejects a `.git` file that does not start with `gitdir: `, so such a file is
        // harmless.
        let Some(target) = without_line_end(new).strip_prefix(b"gitdir: ") else { return Ok(()) };
        let work_tree = path::split_last(at).0;
        if work_tree.is_empty() {
            return Err(refusal("it would give the root another repository"));
        }
        let git_dir = self.follow_pointer(work_tree, target)?;
        expect_out_of_work_tree(&self.guard.host_path(work_tree), &git_dir)?;
        self.expect_no_referents(&self.guard.host_path(work_tree), &git_dir)
    }

    /// Checks a value of `core.worktree`, which names the directory that the user's git checks
    /// files out into. It may name the parent of a `.git` directory, or a submodule's work tree.
    fn check_work_tree(&self, (git_dir, now): (&[u8], &[u8]), value: &[u8]) -> Result<(), Cause> {
        let unsafe_key = || refusal("the key \"core.worktree\" may only name a submodule's files");
        let work_tree = self.follow_pointer(git_dir, value).map_err(|_| unsafe_key())?;
        if layout::is_dot_git(git_dir)
            && Some(&*work_tree) == self.guard.host_path(git_dir).parent()
        {
            return Ok(());
        }
        let mut is_allowed = path::names(git_dir).any(|name| name == b"modules")
            && !path::names(&path::to_location(&work_tree)).any(layout::is_dot_git);
        if let Ok(at) = work_tree.strip_prefix(&self.guard.root).map(path::to_bytes) {
            for dir in super::splits(&at).map(|(dir, _)| dir).chain([&*at]) {
                is_allowed &= !self.is_git_dir(dir)?;
            }
        }
        if !is_allowed {
            return Err(unsafe_key());
        }
        self.expect_no_referents(&work_tree, &self.guard.host_path(now))
    }

    /// Checks a linked worktree's `gitdir` file. `git worktree repair` writes a `.git` file at the
    /// path `target` that the `gitdir` file contains.
    fn check_back_link(&self, at: &[u8], target: &[u8]) -> Result<(), Cause> {
        let (work_tree, name) = path::split_last(target);
        if !target.is_empty() && name != DOT_GIT {
            return Err(refusal(format!("{} is not a .git file", quoted(target))));
        } else if target.is_empty() || is_beneath(target, &self.guard.shared.outside.writable) {
            return Ok(());
        }
        self.follow_pointer(path::split_last(at).0, work_tree).map(drop)
    }

    /// Checks a line of `objects/info/alternates`. The user's `git push` could publish objects from
    /// any directory listed there.
    fn check_alternate(&self, line: &[u8]) -> Result<(), Cause> {
        if line.starts_with(b"#") || is_beneath(line, &self.guard.shared.outside.readable) {
            Ok(())
        } else if path::is_absolute(line) {
            self.follow_pointer(b"", line).map(drop)
        } else {
            Err(refusal(format!("{} is not an absolute path", quoted(line))))
        }
    }

    /// Returns the host path that `target` names, resolved from the directory `base`. Fails unless
    /// the path is in a guarded mount and has no symlink in it. The path is added to `Routes`, so
    /// this guard refuses to put a symlink on it later.
    pub(super) fn follow_pointer(&self, base: &[u8], target: &[u8]) -> Result<PathBuf, Cause> {
        let reached = match self.locate(base, target) {
            Some(at) if self.has_symlink(b"", &at)? => None,
            Some(at) => Some(self.guard.host_path(&at)),
            // `target` may be in another guarded mount, as the repository of a linked worktree is.
            None => {
                let (real, links) =
                    ambient::resolve(&self.guard.host_path(base).join(path::to_os(target)));
                let is_in_other =
                    |root: &PathBuf| *root != self.guard.root && real.starts_with(root);
                let is_guarded = self.guard.shared.roots.iter().any(is_in_other);
                (is_guarded && links.is_empty() && is_plain(target)).then_some(real)
            }
        };
        let outside = || refusal(format!("{} may lead outside the root", quoted(target)));
        let reached = reached.ok_or_else(outside)?;
        self.guard.shared.routes.add(&path::to_location(&reached))?;
        Ok(reached)
    }

    /// Resolves `target` from the directory `base` to a path from the root, without accessing the
    /// filesystem. Returns `None` if `target` leaves the root or fails `is_plain`.
    pub(super) fn locate(&self, base: &[u8], target: &[u8]) -> Option<Vec<u8>> {
        let (mut base, mut rest) = (base, target);
        if path::to_os(target).has_root() {
            (base, rest) = (b"", path::strip_prefix(target, &self.guard.root_location)?);
        }
        let mut names = path::names(rest).filter(|name| *name != b".").peekable();
        while names.next_if_eq(&&b".."[..]).is_some() {
            base = path::split_last(Some(base).filter(|base| !base.is_empty())?).0;
        }
        let names: Vec<_> = path::names(base).chain(names).collect();
        is_plain(target).then(|| names.join(&b'/'))
    }
}

/// Returns whether `target` has `..` only at the start of a relative path, and has no control
/// character. Where `name/..` leads depends on whether `name` is a symlink, and git could take a
/// control character for the end of the path.
fn is_plain(target: &[u8]) -> bool {
    let is_climb = |name: &&[u8]| !path::is_absolute(target) && matches!(*name, b"." | b"..");
    path::names(target).skip_while(is_climb).all(|name| name != b"..")
        && !target.iter().any(u8::is_ascii_control)
}

/// Fails if `git_dir` is inside `work_tree` but not inside a `.git`. A checkout can write anywhere
/// in the work tree except in a `.git`, so it could write hooks into such a git directory.
pub(super) fn expect_out_of_work_tree(work_tree: &Path, git_dir: &Path) -> Result<(), Cause> {
    match git_dir.strip_prefix(work_tree).map(path::to_bytes) {
        Ok(rest) if !path::names(&rest).any(layout::is_dot_git) => {
            Err(refusal("the git directory would lie in its own work tree"))
        }
        _ => Ok(()),
    }
}

fn parse(text: &[u8]) -> Result<Vec<Setting>, Cause> {
    config::parse(text).map_err(|why| refusal(format!("it cannot be checked, since {why}")))
}

fn hash_kind(settings: &[Setting]) -> HashKind {
    let is_sha256 = |it: &Setting| it.is("extensions.objectformat") && it.value != b"sha1";
    if settings.iter().any(is_sha256) { HashKind::Sha256 } else { HashKind::Sha1 }
}

fn refuse_path(forged: Option<&[u8]>) -> Result<(), Cause> {
    forged.map_or(Ok(()), |at| Err(refusal(format!("git would write to {}", quoted(at)))))
}

fn is_beneath(target: &[u8], tops: &[PathBuf]) -> bool {
    let target = path::to_os(target);
    target.components().all(|name| name != Component::ParentDir)
        && tops.iter().any(|top| target.starts_with(top))
}

/// Allows only the `commondir` that git itself writes: `../..`, in a subdirectory of `worktrees`.
/// [`layout::has_git_shape`] relies on this to recognize the directory that `commondir` names.
fn check_common_dir(git_dir: &[u8], new: &[u8]) -> Result<(), Cause> {
    let holder = path::split_last(path::split_last(git_dir).0).1;
    match without_line_end(new) {
        b"../.." if holder == b"worktrees" && !layout::is_dot_git(git_dir) => Ok(()),
        other => Err(refusal(format!("git would take its settings from {}", quoted(other)))),
    }
}

fn check_todo_line(line: &[u8]) -> Result<(), Cause> {
    match line.trim_ascii_start().split(u8::is_ascii_whitespace).next() {
        Some(b"exec" | b"x") => {
            Err(refusal(format!("whoever continues the rebase would run {}", quoted(line))))
        }
        _ => Ok(()),
    }
}

/// Allows only git's built-in merge strategies. For any other name, git runs `git-merge-NAME`,
/// which is a path in the work tree if the name contains a slash.
fn check_strategy(name: &[u8]) -> Result<(), Cause> {
    match name.trim_ascii_end() {
        b"" | b"octopus" | b"ort" | b"ours" | b"recursive" | b"resolve" | b"subtree" => Ok(()),
        other => Err(refusal(format!("the merge strategy {} is not git's own", quoted(other)))),
    }
}

fn check_apply_options(text: &[u8]) -> Result<(), Cause> {
    let unquoted: Vec<_> = text.iter().copied().filter(|&byte| byte != b'\'').collect();
    let is_known = |word: &&[u8]| {
        !word.starts_with(b"-")
            || APPLY_OPTIONS.split(' ').any(|option| word.starts_with(option.as_bytes()))
    };
    match unquoted.split(u8::is_ascii_whitespace).find(|word| !is_known(word)) {
        Some(word) => Err(refusal(format!("{} is not known to be harmless", quoted(word)))),
        None => Ok(()),
    }
}
