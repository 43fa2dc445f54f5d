//! Referents: the files outside a git directory that the user's settings make git run or read.
//!
//! Referents are looked up by host path, as git looks them up, since a settings file outside the
//! root can name a file inside it. No contents read here are passed to a command or a tool.
#![allow(clippy::disallowed_methods, reason = "git reads the user's settings by host paths")]

use std::fs::Metadata;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::config::{self, Setting};
use super::contents::without_line_end;
use crate::ambient;
use crate::vfs::path;

/// Keys whose value is a command that git runs without being asked.
const COMMANDS: &str = "core.askpass core.editor core.fsmonitor core.pager core.sshcommand \
    credential.helper credential.*.helper diff.external diff.*.command diff.*.textconv \
    filter.*.clean filter.*.process filter.*.smudge gpg.program gpg.*.program hook.*.command \
    merge.*.driver sequence.editor pager.* interactive.difffilter core.alternaterefscommand \
    core.gitproxy gpg.*.defaultkeycommand remote.*.uploadpack remote.*.receivepack \
    submodule.*.update trailer.*.cmd trailer.*.command";

/// The hooks in githooks(5) that git runs in a repository with a work tree.
pub(super) const HOOKS: &str = "applypatch-msg commit-msg post-applypatch post-checkout post-commit \
    post-index-change post-merge post-receive post-rewrite post-update pre-applypatch pre-auto-gc \
    pre-commit pre-merge-commit pre-push pre-rebase pre-receive prepare-commit-msg proc-receive \
    push-to-checkout reference-transaction sendemail-validate update";

/// The most included files that are read. Git limits only the depth of includes, to ten, but a file
/// that includes itself twice doubles the number at each level.
const MAX_FILES: usize = 200;
const MAX_FILE_LEN: u64 = 16 << 20;

/// A file or a directory that git will run or read, or a symlink on the way to one.
#[derive(Clone, Debug)]
pub(super) struct Referent {
    /// The host path. Only its last component can be a symlink.
    pub(super) location: PathBuf,
    /// The setting or link that refers to the file, worded as the subject of a refusal message.
    pub(super) referrer: String,
    /// A device and inode number. If set, this entry protects the file's other hard links instead
    /// of `location`.
    pub(super) inode: Option<(u64, u64)>,
    /// For a referent in a linked worktree, the path of the same referent in the main worktree. A
    /// command may check out a copy of the original, since git already runs those contents.
    pub(super) original: Option<PathBuf>,
    /// Whether a setting's command line names the referent.
    pub(super) is_script: bool,
}

/// Configuration files, and their settings that name a program.
#[derive(Clone, Debug, Default)]
pub(super) struct References {
    included: Vec<PathBuf>,
    programs: Vec<Setting>,
}

impl References {
    /// Reads the system's and the user's configuration files, which apply to every repository.
    pub(super) fn global() -> Self {
        let variable = |name| std::env::var_os(name).map(PathBuf::from);
        let in_home = |name| Some(std::env::home_dir()?.join(name));
        let files = [
            variable("GIT_CONFIG_SYSTEM").or(Some("/etc/gitconfig".into())),
            variable("GIT_CONFIG_GLOBAL"),
            variable("XDG_CONFIG_HOME").or(in_home(".config")).map(|it| it.join("git/config")),
            in_home(".gitconfig"),
        ];
        let mut all = Self::default();
        for file in files.into_iter().flatten().filter(|file| file.is_absolute()) {
            all.included.push(file.clone());
            // `read` fails only for a file inside the root that it is given, so it cannot fail
            // here.
            let _ = all.read(&file, None);
        }
        all
    }

    /// Adds the settings of `file` and of every file that it includes, whatever the `includeIf`
    /// condition. A file that cannot be read or parsed is skipped, unless it is in `root`. There it
    /// is an error, since a command could have made the file unreadable to hide its referents.
    fn read(&mut self, file: &Path, root: Option<&Path>) -> io::Result<()> {
        let mut unread = vec![file.to_owned()];
        while let Some(file) = unread.pop().filter(|_| self.included.len() < MAX_FILES) {
            let settings =
                read(&file).and_then(|text| config::parse(&text).map_err(io::Error::other));
            let settings = match settings {
                Err(error) if root.is_some_and(|root| file.starts_with(root)) => {
                    return Err(io::Error::other(format!("{file:?} cannot be read: {error}")));
                }
                settings => settings.unwrap_or_default(),
            };
            for setting in settings {
                if setting.is("include.path includeif.*.path") {
                    let included = expand(file.parent().unwrap_or(&file), &setting.value);
                    unread.push(self.included.push_mut(included).clone());
                } else if setting.is("core.hookspath") || setting.is(COMMANDS) {
                    self.programs.push(setting);
                }
            }
        }
        Ok(())
    }

    /// Returns the global configuration files that lie in `root`, as referents. They are protected
    /// even if there is no repository.
    pub(super) fn outside_repositories(&self, root: &Path) -> Vec<Referent> {
        let mut found = ReferentList { root, list: Vec::new() };
        self.included.iter().for_each(|file| found.add(file, "your git configuration"));
        found.list
    }

    /// Returns the referents in `root` of the repository with this work tree and git directory.
    /// `self` must hold the global settings.
    pub(super) fn in_repository(
        &self,
        root: &Path,
        work_tree: &Path,
        git_dir: &Path,
    ) -> io::Result<Vec<Referent>> {
        let mut found = ReferentList { root, list: Vec::new() };
        let common = pointer(&git_dir.join("commondir"), b"")?.unwrap_or_else(|| git_dir.into());
        let mut own = Self { included: Vec::new(), programs: self.programs.clone() };
        for file in [common.join("config"), git_dir.join("config.worktree")] {
            own.read(&file, Some(root))?;
            found.add_if_linked(&file, "a link among git's settings");
        }
        own.included.iter().for_each(|file| found.add(file, "git's include.path"));
        found.add_if_linked(&common.join("hooks"), "a link among git's hooks");
        found.add_linked_hooks(&common.join("hooks"))?;
        for setting in &own.programs {
            let referrer = format!("git's {setting}");
            if setting.is("core.hookspath") {
                // A relative `core.hooksPath` starts from the git directory for the hooks that
                // receive a push, and from the work tree for all other hooks.
                for base in [work_tree, git_dir] {
                    found.add_hooks(&expand(base, &setting.value), base, &referrer)?;
                }
                continue;
            }
            let is_separator =
                |byte: &u8| byte.is_ascii_whitespace() || b"!\"'&();<=|".contains(byte);
            for word in setting.value.split(is_separator).filter(|word| !word.is_empty()) {
                let file = expand(work_tree, word);
                let is_script = word.contains(&b'.') && file.is_file();
                if is_script || (word.contains(&b'/') && !file.is_dir()) {
                    let known = found.list.len();
                    found.add(&file, &referrer);
                    found.list[known..].iter_mut().for_each(|it| it.is_script = true);
                }
            }
        }
        Ok(found.list)
    }

    /// Like [`Self::in_repository`], for the work tree `dir`. Its `.git` may be a directory, a
    /// `.git` file or a symlink to either.
    pub(super) fn in_work_tree(&self, root: &Path, dir: &Path) -> io::Result<Vec<Referent>> {
        let dot_git = dir.join(".git");
        let git_dir = match dot_git.metadata() {
            Ok(found) if found.is_dir() => Some(dot_git),
            Ok(_) => pointer(&dot_git, b"gitdir: ")?,
            Err(error) if is_absent(&error) => None,
            Err(error) => return Err(error),
        };
        let Some(git_dir) = git_dir else { return Ok(Vec::new()) };
        let mut referents = self.in_repository(root, dir, &git_dir)?;
        if let Some(common) = pointer(&git_dir.join("commondir"), b"")?
            && let Some(main) = common.parent().filter(|_| common.ends_with(".git"))
        {
            let originals = self.in_repository(root, main, &common)?;
            // A script that a setting names without a slash is found only while it exists, so also
            // protect each of the main worktree's scripts here.
            let scripts =
                originals.iter().filter(|it| it.is_script && !it.location.starts_with(dir));
            referents.extend(scripts.filter_map(|script| {
                let location = dir.join(script.location.strip_prefix(main).ok()?);
                Some(Referent { location, ..script.clone() })
            }));
            // Do not allow a copy of husky's `.husky/_`. Its hooks run scripts in `.husky`, which
            // are protected only once `_` exists, so a command could write the scripts first.
            for referent in referents.iter_mut().filter(|it| !it.location.ends_with("_")) {
                let original = referent.location.strip_prefix(dir).ok().map(|rest| main.join(rest));
                referent.original =
                    original.filter(|at| originals.iter().any(|it| it.location == *at));
            }
        }
        Ok(referents)
    }
}

struct ReferentList<'a> {
    root: &'a Path,
    list: Vec<Referent>,
}

impl ReferentList<'_> {
    fn add(&mut self, file: &Path, referrer: &str) {
        let (real, links) = ambient::resolve(file);
        let is_inside = |it: &PathBuf| it.starts_with(self.root) && it != self.root;
        let inside = links.into_iter().chain([real]).filter(is_inside);
        let referent = |location| Referent {
            location,
            referrer: referrer.into(),
            inode: None,
            original: None,
            is_script: false,
        };
        self.list.extend(inside.map(referent));
    }

    #[cfg(unix)]
    fn add_hard_links(&mut self, file: &Path, found: &Metadata) {
        use std::os::unix::fs::MetadataExt;
        if found.is_file() && found.nlink() > 1 {
            let (referrer, inode) =
                (format!("a hard link from {file:?}"), (found.dev(), found.ino()));
            self.list.push(Referent {
                location: file.into(),
                referrer,
                inode: Some(inode),
                original: None,
                is_script: false,
            });
        }
    }

    #[cfg(not(unix))]
    fn add_hard_links(&mut self, _: &Path, _: &Metadata) {}

    /// Adds the target of `file` if it is a symlink, or its inode if it has other hard links. The
    /// path `file` is already guarded, but the user may have linked it to a path that is not.
    fn add_if_linked(&mut self, file: &Path, referrer: &str) {
        match file.symlink_metadata() {
            Ok(found) if found.is_symlink() => self.add(file, referrer),
            Ok(found) => self.add_hard_links(file, &found),
            Err(_) => {}
        }
    }

    fn add_linked_hooks(&mut self, dir: &Path) -> io::Result<()> {
        let entries = match dir.read_dir() {
            Err(error) if is_absent(&error) || !dir.starts_with(self.root) => return Ok(()),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            if !entry.file_name().as_encoded_bytes().ends_with(b".sample") {
                self.add_if_linked(&entry.path(), "a link among git's hooks");
            }
        }
        Ok(())
    }

    fn add_hooks(&mut self, dir: &Path, base: &Path, referrer: &str) -> io::Result<()> {
        if base.starts_with(ambient::resolve(dir).0) {
            // The hooks directory contains `base`. Protecting all of it would make the whole
            // project read-only, so protect only the names of hooks.
            HOOKS.split(' ').for_each(|hook| self.add(&dir.join(hook), referrer));
            return Ok(());
        }
        self.add(dir, referrer);
        // Each of husky's hooks, in `.husky/_`, runs the script of the same name in `.husky`.
        if dir.ends_with("_") && dir.is_dir() {
            HOOKS.split(' ').for_each(|hook| self.add(&dir.with_file_name(hook), referrer));
        }
        self.add_linked_hooks(dir)
    }
}

fn is_absent(error: &io::Error) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound};
    matches!(error.kind(), NotFound | NotADirectory)
}

/// Reads a regular file. A missing file, or any other type of entry, counts as empty.
fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    match file.metadata() {
        Ok(found) if found.is_file() => {
            ambient::open(file)?.take(MAX_FILE_LEN).read_to_end(&mut text)?;
        }
        Err(error) if !is_absent(&error) => return Err(error),
        _ => {}
    }
    Ok(text)
}

/// Resolves the path that `file` contains after the prefix `label`. A relative path starts from the
/// directory of `file`.
fn pointer(file: &Path, label: &[u8]) -> io::Result<Option<PathBuf>> {
    let text = read(file)?;
    let target = without_line_end(&text).strip_prefix(label).filter(|target| !target.is_empty());
    Ok(target.map(|target| ambient::resolve(&file.with_file_name("").join(path::to_os(target))).0))
}

/// Expands the path in a setting: `~/` is the home directory, and a relative path starts from
/// `base`.
fn expand(base: &Path, value: &[u8]) -> PathBuf {
    match (value.strip_prefix(b"~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(path::to_os(rest)),
        _ => base.join(path::to_os(value)),
    }
}
