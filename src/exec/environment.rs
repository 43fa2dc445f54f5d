//! A command's environment variables, and the files that are created in its private directory. The
//! private directory serves as the command's `HOME` and temporary directory.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::toolchain::GitSettings;

pub(super) const SYSTEM_PATH: &str = if cfg!(target_os = "macos") {
    "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
} else {
    "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
};

/// Every JVM reads options from this variable, and the last of two conflicting options wins.
const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";

/// Names the file with git's system-wide settings.
pub(super) const GIT_SETTINGS_VARIABLE: &str = "GIT_CONFIG_SYSTEM";

pub(super) type Variables = BTreeMap<OsString, OsString>;

/// A file or symlink that is created in the command's private directory before the command starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum PrivateFile {
    Bytes(Vec<u8>),
    Link(PathBuf),
}

/// A settings file on the host, in place of which the command sees `text`, a copy without secrets.
/// If the file itself is granted, the command sees the original.
#[derive(Clone)]
pub(super) struct RedactedFile {
    /// The path as the tool will open it.
    pub(super) spelled: PathBuf,
    /// The same path with no symlink in its directory.
    pub(super) real: PathBuf,
    pub(super) text: String,
}

#[derive(Clone, Default)]
pub(super) struct Environment {
    /// Whether `env_clear` was called, so that the command gets none of the default variables.
    cleared: bool,
    /// The variables that the caller set, or removed (`None`).
    changes: BTreeMap<OsString, Option<OsString>>,
    /// The variables that toolchains, the cache and the certificate grants add to the defaults.
    pub(super) extra: Variables,
    pub(super) extra_path: Vec<PathBuf>,
    /// Options for the JVM, such as `-Dname=value`, unquoted. They go into `JAVA_TOOL_OPTIONS`
    /// before any that the caller set there.
    pub(super) java_options: Vec<OsString>,
    /// The entries to create, keyed by their paths relative to the private directory.
    pub(super) private_files: BTreeMap<PathBuf, PrivateFile>,
    /// Environment variables that point into the private directory, such as `GRADLE_USER_HOME`.
    /// Each pair is the variable's name and a path relative to that directory.
    pub(super) private_variables: Vec<(&'static str, &'static str)>,
    pub(super) redacted_files: Vec<RedactedFile>,
    pub(super) git: Option<GitSettings>,
}

impl Environment {
    pub(super) fn change(&mut self, name: &OsStr, value: Option<&OsStr>) {
        self.changes.insert(name.to_owned(), value.map(OsStr::to_owned));
    }

    pub(super) fn clear(&mut self) {
        self.cleared = true;
        self.changes.clear();
    }

    /// The whole environment of a command whose private directory is `temp`.
    pub(super) fn variables(&self, temp: &Path) -> Variables {
        let mut variables = Variables::new();
        if !self.cleared {
            variables.extend(std::env::vars_os().filter(|(name, _)| is_harmless(name)));
            variables.extend(self.extra.clone());
            let git = self.git.as_ref().map(|_| (GIT_SETTINGS_VARIABLE, GitSettings::FILE));
            for (name, path) in self.private_variables.iter().copied().chain(git) {
                variables.insert(name.into(), temp.join(path).into());
            }
            // In a user namespace, `chown` to an unmapped id fails with `EINVAL`, which fakeroot
            // reports instead of pretending that the call succeeded.
            #[cfg(target_os = "linux")]
            variables.insert("FAKEROOTDONTTRYCHOWN".into(), "1".into());
            variables.insert("PATH".into(), self.default_path());
            variables.insert("HOME".into(), temp.into());
            variables.insert("TMPDIR".into(), temp.into());
            if cfg!(target_os = "macos")
                && let Some(name) = temp.file_name()
            {
                // Apple's tools ignore `TMPDIR` and ask `confstr` for the per-user temporary
                // directory, which is the parent of `temp`. Granting that directory would be too
                // much, so set the variable that makes `confstr` return `temp`.
                variables.insert("DIRHELPER_USER_DIR_SUFFIX".into(), name.into());
            }
        }
        for (name, value) in &self.changes {
            match value {
                Some(value) => variables.insert(name.clone(), value.clone()),
                None => variables.remove(name),
            };
        }
        if !self.cleared && self.changes.get(OsStr::new(JAVA_OPTIONS)) != Some(&None) {
            let mut options = self.java_options_for(temp);
            options.extend(variables.remove(OsStr::new(JAVA_OPTIONS)));
            if !options.is_empty() {
                variables.insert(JAVA_OPTIONS.into(), options.join(OsStr::new(" ")));
            }
        }
        variables
    }

    /// Whether the user's git settings still need to be added. They do not if a toolchain has added
    /// them, or if the caller has called `env_clear`, or has set or removed `GIT_CONFIG_SYSTEM`.
    pub(super) fn lacks_git_settings(&self) -> bool {
        let is_chosen =
            self.cleared || self.changes.contains_key(OsStr::new(GIT_SETTINGS_VARIABLE));
        self.git.is_none() && !is_chosen
    }

    /// Returns the entries to create in the command's private directory, `temp`.
    pub(super) fn files_in(&self, temp: &Path) -> BTreeMap<PathBuf, PrivateFile> {
        let mut files = self.private_files.clone();
        files.extend(self.git.iter().flat_map(|git| git.files(temp)));
        files
    }

    /// The quoted options for the JVM. On Linux the JVM ignores `TMPDIR`: it puts temporary files
    /// and its performance counters in `/tmp`.
    fn java_options_for(&self, temp: &Path) -> Vec<OsString> {
        let mut options = self.java_options.clone();
        if cfg!(target_os = "linux") && temp != Path::new("/tmp") {
            options.push_mut("-Djava.io.tmpdir=".into()).push(temp);
            options.push("-XX:+PerfDisableSharedMem".into());
        }
        options.iter().map(|option| quote_for_java(option)).collect()
    }

    /// Returns the directories in which to look for the command's program, in the format of `PATH`.
    /// If the caller has removed `PATH`, the default directories are still searched.
    pub(super) fn search_path(&self) -> OsString {
        match self.changes.get(OsStr::new("PATH")) {
            Some(Some(path)) => path.clone(),
            _ => self.default_path(),
        }
    }

    fn default_path(&self) -> OsString {
        let mut path = OsString::new();
        for directory in &self.extra_path {
            path.push(directory);
            path.push(":");
        }
        path.push(SYSTEM_PATH);
        path
    }

    /// Returns a variable name set by the caller that is empty or contains `=`, if there is one.
    pub(super) fn invalid_name(&self) -> Option<&OsString> {
        self.changes.keys().find(|name| name.is_empty() || name.as_encoded_bytes().contains(&b'='))
    }
}

/// Creates `files` in the private directory `temp` on the host. Their modes are permissive because
/// the command may run as another user. That is safe because only that user can enter `temp`.
#[cfg(unix)]
pub(super) fn make_files(temp: &Path, files: &BTreeMap<PathBuf, PrivateFile>) -> crate::Result<()> {
    use crate::{Permissions, Sandbox};
    if files.is_empty() {
        return Ok(());
    }
    let temp = Sandbox::new(temp)?.no_symlinks();
    for (path, file) in files {
        let parents = path.ancestors().skip(1).filter(|parent| *parent != Path::new(""));
        for parent in Vec::from_iter(parents).into_iter().rev() {
            temp.create_dir_all(parent)?;
            temp.set_permissions(parent, Permissions::from_mode(0o777))?;
        }
        // In a session, the file may remain from an earlier command, so remove it first.
        let _ = temp.remove_file(path);
        match file {
            PrivateFile::Link(target) => temp.symlink(target, path)?,
            PrivateFile::Bytes(bytes) => {
                temp.write(path, bytes)?;
                temp.set_permissions(path, Permissions::from_mode(0o644))?;
            }
        }
    }
    Ok(())
}

/// Values may be secrets, so only the names are shown.
impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.changes.keys()).finish()
    }
}

/// Quotes `option` so that the JVM reads it as one word. The JVM has quotes, but no backslash
/// escapes.
fn quote_for_java(option: &OsStr) -> OsString {
    let needs_quotes = |byte: &u8| byte.is_ascii_whitespace() || b"'\"".contains(byte);
    if option.as_encoded_bytes().iter().any(needs_quotes) {
        format!("'{}'", option.to_string_lossy().replace('\'', r#"'"'"'"#)).into()
    } else {
        option.to_owned()
    }
}

fn is_harmless(name: &OsStr) -> bool {
    // List the locale variables by name instead of passing every `LC_*`. ssh forwards any `LC_*`
    // variable, so people put tokens in invented ones.
    const LOCALE: [&str; 13] = [
        "ALL",
        "ADDRESS",
        "COLLATE",
        "CTYPE",
        "IDENTIFICATION",
        "MEASUREMENT",
        "MESSAGES",
        "MONETARY",
        "NAME",
        "NUMERIC",
        "PAPER",
        "TELEPHONE",
        "TIME",
    ];
    name.to_str().is_some_and(|name| match name.strip_prefix("LC_") {
        Some(category) => LOCALE.contains(&category),
        None => matches!(name, "LANG" | "LANGUAGE" | "TERM" | "TZ"),
    })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn options_for_the_jvm_compose_and_the_callers_come_last() {
        let options = |environment: &Environment, temp: &str| {
            environment.variables(temp.as_ref()).remove(OsStr::new(JAVA_OPTIONS))
        };
        let mut environment = Environment::default();
        assert_eq!(options(&environment, "/tmp"), None);
        environment.java_options.push("-Da=it's so".into());
        environment.change(JAVA_OPTIONS.as_ref(), Some("-Xmx1g".as_ref()));
        let all = r#"'-Da=it'"'"'s so' -Djava.io.tmpdir=/own -XX:+PerfDisableSharedMem -Xmx1g"#;
        assert_eq!(options(&environment, "/own").unwrap(), all);
        environment.change(JAVA_OPTIONS.as_ref(), None);
        assert_eq!(options(&environment, "/own"), None);
    }
}
