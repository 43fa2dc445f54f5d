//! Passes the harmless part of the user's git settings to a command.
//!
//! The command's git reads them as its system-wide settings, so a repository's own settings
//! override them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::host::{expand, is_outside, read_settings, root_of};
use crate::exec::environment::{GIT_SETTINGS_VARIABLE, PrivateFile};
use crate::guard::git::config;
use crate::{ErrorKind, Sandbox};

/// The settings that the command gets. None holds a secret, names a program or needs a key. They
/// are in lower case, as git lists them.
const HARMLESS: &[&str] = &[
    "author.email",
    "author.name",
    "branch.autosetuprebase",
    "branch.sort",
    "color.ui",
    "commit.cleanup",
    "commit.verbose",
    "committer.email",
    "committer.name",
    "core.abbrev",
    "core.autocrlf",
    "core.eol",
    "core.precomposeunicode",
    "core.quotepath",
    "core.safecrlf",
    "core.whitespace",
    "diff.algorithm",
    "diff.renames",
    "init.defaultbranch",
    "lfs.fetchexclude",
    "lfs.fetchinclude",
    "log.date",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "push.default",
    "rebase.autosquash",
    "rebase.autostash",
    "rerere.enabled",
    "safe.directory",
    "tag.sort",
    "user.email",
    "user.name",
    "user.useconfigonly",
];

/// The only arguments allowed in a filter's command: those that Git LFS, git-crypt, git-annex and
/// nbstripout use. Any other argument could be an encryption key, or a secret that the filter
/// removes from files, so the command must not see it.
const FILTER_ARGUMENTS: &[&str] =
    &["%f", "--", "--clean", "--skip", "-m", "clean", "filter-process", "nbstripout", "smudge"];

/// The keys that name a file of patterns, each with the name of its default in `~/.config/git`.
const PATTERN_FILES: [(&str, &str); 2] =
    [("core.attributesfile", "attributes"), ("core.excludesfile", "ignore")];

/// Git settings that every command gets. `autoDetach` is off because a background `git gc` would be
/// killed with the command and leave its lock files behind. Worktree pruning and reflog expiry are
/// off because the command cannot see the other worktrees: git would take them for deleted, and
/// could not lock their reflogs.
const FIXED: &str = "\
[include]\npath = /etc/gitconfig
[gc]\nautoDetach = false\nworktreePruneExpire = never\nreflogExpire = never\nreflogExpireUnreachable = never
[maintenance]\nautoDetach = false
";

/// Whether the command learns the user's name and email.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GitIdentity {
    Shown,
    Withheld,
}

#[derive(Clone)]
pub(in crate::exec) struct GitSettings {
    text: Vec<u8>,
    /// Each key of [`PATTERN_FILES`] whose file is copied for the command, with the file's
    /// contents.
    pattern_files: Vec<(&'static str, Vec<u8>)>,
}

/// One line of `git config --list`.
struct UserSetting {
    /// The configuration file that defines the setting.
    origin: PathBuf,
    key: Vec<u8>,
    value: Vec<u8>,
}

impl GitSettings {
    /// The name of the settings file in the command's private directory.
    pub(in crate::exec) const FILE: &str = ".git-settings";

    /// Asks `program` for the user's settings. Returns `None` if there is no such program.
    pub(super) fn load(program: &Path, sandbox: &Sandbox, identity: GitIdentity) -> Option<Self> {
        Some(match list(program, sandbox)? {
            Ok(entries) => Self::select(&entries, sandbox, identity),
            // The user's settings could not be read. They may define a filter, without which git
            // would commit unfiltered contents. So make every git command fail: set `core.abbrev`
            // to an invalid value, `message`, which git prints in its error.
            Err(cause) => {
                let mut text = Vec::new();
                let message = format!("beneath could not read your git settings: {cause}");
                append(&mut text, b"core.abbrev", message.as_bytes());
                Self { text, pattern_files: Vec::new() }
            }
        })
    }

    /// Returns the git settings for a command that was not given `Toolchain::Git`. Returns `None`
    /// if the command needs none: the user has defined no filter, and `identity` is `Withheld`, as
    /// it is outside a repository.
    pub(super) fn by_default(sandbox: &Sandbox, identity: GitIdentity) -> Option<Self> {
        let files = Some(global_files()).filter(|files| !files.is_empty())?;
        // Running git would double the time of a launch, so do it only if the files cannot be
        // parsed here.
        let parsed: Option<Vec<_>> = files.iter().map(|file| parse_plain(file)).collect();
        let Some(parsed) = parsed else { return Self::load("git".as_ref(), sandbox, identity) };
        let entries: Vec<_> = parsed.into_iter().flatten().collect();
        let has_filter = entries.iter().any(|entry| entry.key.starts_with(b"filter."));
        (has_filter || identity == GitIdentity::Shown)
            .then(|| Self::select(&entries, sandbox, identity))
    }

    fn select(settings: &[UserSetting], sandbox: &Sandbox, identity: GitIdentity) -> Self {
        let mut own = Self { text: FIXED.into(), pattern_files: Vec::new() };
        let is_wanted = |key: &str| {
            let is_personal = key.ends_with(".name") || key.ends_with(".email");
            HARMLESS.contains(&key) && (identity == GitIdentity::Shown || !is_personal)
        };
        for UserSetting { key, value, .. } in settings {
            if str::from_utf8(key).is_ok_and(is_wanted) {
                append(&mut own.text, key, value);
            }
        }
        own.add_filters(settings);
        own.add_pattern_files(settings, sandbox);
        own
    }

    /// Git ignores an attribute that names an undefined filter, and commits the unfiltered bytes.
    /// So every filter is defined and required: either it runs, or git fails.
    fn add_filters(&mut self, settings: &[UserSetting]) {
        const WITHHELD: &[u8] = b"echo 'beneath: this filter is withheld, since its arguments may \
            hold a secret; define it in the repository, or move it into a script' >&2; false";
        let mut filters = BTreeMap::<_, BTreeMap<_, _>>::new();
        for UserSetting { key, value, .. } in settings {
            if let (filter, role @ (b"clean" | b"smudge" | b"process")) = split_last(key)
                && filter.starts_with(b"filter.")
                && !value.is_empty()
            {
                let command = if has_plain_arguments(value) { value } else { WITHHELD };
                filters.entry(filter).or_default().insert(role, command);
            }
        }
        let is_required = |setting: &&UserSetting| {
            setting.key.starts_with(b"filter.") && setting.key.ends_with(b".required")
        };
        for (filter, mut commands) in filters {
            // Git fails if a required filter lacks its `clean` or `smudge` command. So define a
            // missing command as `cat`, which leaves the data unchanged.
            for role in [&b"clean"[..], b"smudge"] {
                commands.entry(role).or_insert(b"cat");
            }
            for (role, command) in commands.into_iter().chain([(&b"required"[..], &b"true"[..])]) {
                append(&mut self.text, &[filter, role].join(&b'.'), command);
            }
        }
        // Also copy each `filter.NAME.required` that the user has enabled. The loop above misses a
        // filter whose commands are defined only in the repository's settings, or not at all.
        for UserSetting { key, value, .. } in settings.iter().filter(is_required) {
            if !matches!(&*value.to_ascii_lowercase(), b"false" | b"no" | b"off" | b"0" | b"") {
                append(&mut self.text, key, value);
            }
        }
    }

    fn add_pattern_files(&mut self, settings: &[UserSetting], sandbox: &Sandbox) {
        for (key, default) in PATTERN_FILES {
            let file = match settings.iter().rfind(|setting| setting.key == key.as_bytes()) {
                // Ignore a setting from a file inside the sandbox. A command could have written it,
                // to choose which host file is copied for the next command.
                Some(setting) if !is_outside(&setting.origin, sandbox) => None,
                Some(setting) => str::from_utf8(&setting.value).ok().and_then(expand),
                None => in_config_directory(default),
            };
            match file {
                Some(file) if is_outside(&file, sandbox) => {
                    self.pattern_files.extend(read_settings(&file).map(|bytes| (key, bytes)));
                }
                Some(file) => {
                    append(&mut self.text, key.as_bytes(), file.as_os_str().as_encoded_bytes());
                }
                None => {}
            }
        }
    }

    /// Returns the files to create in `temp`, the command's private directory.
    pub(in crate::exec) fn files(&self, temp: &Path) -> Vec<(PathBuf, PrivateFile)> {
        let (mut text, mut files) = (self.text.clone(), Vec::new());
        for (key, contents) in &self.pattern_files {
            let name = PathBuf::from(format!(".git-{key}"));
            append(&mut text, key.as_bytes(), temp.join(&name).as_os_str().as_encoded_bytes());
            files.push((name, PrivateFile::Bytes(contents.clone())));
        }
        files.push((Self::FILE.into(), PrivateFile::Bytes(text)));
        files
    }
}

fn in_config_directory(name: &str) -> Option<PathBuf> {
    Some(expand("$XDG_CONFIG_HOME").or(expand("~/.config"))?.join("git").join(name))
}

/// Returns the user's global git settings files that exist, in the order in which git reads them.
fn global_files() -> Vec<PathBuf> {
    let files = match expand("$GIT_CONFIG_GLOBAL") {
        Some(file) => [Some(file), None],
        None => [in_config_directory("config"), expand("~/.gitconfig")],
    };
    files.into_iter().flatten().filter(|file| file.is_file()).collect()
}

/// Parses the settings in `file`. Returns `None` if only git can interpret them: the file is
/// malformed, includes another file, or gives a relevant key an empty value, which the parser
/// cannot tell from an implicit `true`.
fn parse_plain(file: &Path) -> Option<Vec<UserSetting>> {
    let parsed = config::parse(&read_settings(file).ok()?).ok()?;
    let convert = |setting: config::Setting| {
        let (section, name) = (setting.section.as_bytes(), setting.name.as_bytes());
        let parts = [Some(section), setting.subsection.as_deref(), Some(name)];
        let key = Vec::from_iter(parts.into_iter().flatten()).join(&b'.');
        let matters = section == b"filter" || HARMLESS.iter().any(|one| one.as_bytes() == key);
        let needs_git = section.starts_with(b"include") || (matters && setting.value.is_empty());
        (!needs_git).then(|| UserSetting { origin: file.to_owned(), key, value: setting.value })
    };
    parsed.into_iter().map(convert).collect()
}

/// Runs `git config --list` and returns the settings that do not come from the repository, or git's
/// error. Returns `None` if there is no git or the root is not on disk.
///
/// Only git can evaluate `includeIf`. It reads the untrusted repository to do so, and therefore
/// runs confined.
fn list(program: &Path, sandbox: &Sandbox) -> Option<Result<Vec<UserSetting>, String>> {
    let root = Sandbox::new(root_of(sandbox)?).ok()?;
    let mut git = root.read_only().command(program);
    git.args(["config", "--list", "--includes", "--show-scope", "--show-origin", "--null"]);
    // Remove `GIT_CONFIG_SYSTEM` explicitly. Otherwise launching this git would load the default
    // git settings, which would call this function again.
    git.env_remove(GIT_SETTINGS_VARIABLE).allow_read("/").timeout(Duration::from_secs(10));
    let passed = ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", GIT_SETTINGS_VARIABLE];
    passed.into_iter().fold(&mut git, |git, name| git.allow_env(name));
    #[cfg(target_os = "macos")]
    git.waive(crate::exec::Guarantee::TreeKill);
    let output = match git.output() {
        Ok(output) if output.status.success() => output,
        Ok(output) => {
            let message = String::from_utf8_lossy(output.stderr.trim_ascii());
            return Some(Err(format!("{}: {message}", output.status)));
        }
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        Err(error) => return Some(Err(error.to_string())),
    };
    let fields: Vec<_> = output.stdout.split(|&byte| byte == 0).collect();
    let settings = fields.as_chunks().0.iter().filter_map(|&[scope, origin, entry]| {
        let origin = PathBuf::from(String::from_utf8_lossy(origin).strip_prefix("file:")?);
        let mut parts = entry.splitn(2, |&byte| byte == b'\n');
        let (key, value) = (parts.next()?.into(), parts.next().unwrap_or(b"true").into());
        // Skip `/etc/gitconfig`, because the command reads that file itself.
        (scope == b"global" || (scope == b"system" && origin != Path::new("/etc/gitconfig")))
            .then_some(UserSetting { origin, key, value })
    });
    Some(Ok(settings.collect()))
}

/// Whether `command` is a program followed by nothing but [`FILTER_ARGUMENTS`].
fn has_plain_arguments(command: &[u8]) -> bool {
    let mut words = str::from_utf8(command).unwrap_or_default().split_whitespace();
    words.next().is_some_and(|program| !program.contains('='))
        && words.all(|word| FILTER_ARGUMENTS.contains(&word))
}

/// Splits a key at its last dot.
fn split_last(key: &[u8]) -> (&[u8], &[u8]) {
    let dot = key.iter().rposition(|&byte| byte == b'.');
    dot.map_or((key, b""), |dot| (&key[..dot], &key[dot + 1..]))
}

/// Appends one setting in git's configuration syntax. The subsection and the value are quoted, so
/// that they cannot inject other settings.
fn append(text: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let (header, name) = split_last(key);
    let mut parts = header.splitn(2, |&byte| byte == b'.');
    text.extend([b"[", parts.next().unwrap_or_default()].concat());
    if let Some(subsection) = parts.next() {
        text.push(b' ');
        append_quoted(text, subsection);
    }
    text.extend([b"]\n", name, b" = "].concat());
    append_quoted(text, value);
    text.push(b'\n');
}

fn append_quoted(text: &mut Vec<u8>, value: &[u8]) {
    text.push(b'"');
    for &byte in value {
        match byte {
            b'"' | b'\\' => text.extend([b'\\', byte]),
            b'\n' => text.extend(br"\n"),
            _ => text.push(byte),
        }
    }
    text.push(b'"');
}
