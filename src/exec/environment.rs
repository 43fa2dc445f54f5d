//! The variables that a command sees.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

pub(super) const SYSTEM_PATH: &str = if cfg!(target_os = "macos") {
    "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
} else {
    "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
};

pub(super) type Variables = BTreeMap<OsString, OsString>;

#[derive(Clone, Default)]
pub(super) struct Environment {
    /// Whether the defaults are left out.
    cleared: bool,
    /// What the caller set, or removed.
    changes: BTreeMap<OsString, Option<OsString>>,
    /// What toolchains add to the defaults.
    pub(super) extra: Variables,
    pub(super) extra_path: Vec<PathBuf>,
}

impl Environment {
    pub(super) fn change(&mut self, name: &OsStr, value: Option<&OsStr>) {
        self.changes.insert(name.to_owned(), value.map(OsStr::to_owned));
    }

    pub(super) fn clear(&mut self) {
        self.cleared = true;
        self.changes.clear();
    }

    /// The whole environment of a command whose private folder is `temp`.
    pub(super) fn variables(&self, temp: &Path) -> Variables {
        let mut variables = Variables::new();
        if !self.cleared {
            variables.extend(std::env::vars_os().filter(|(name, _)| is_harmless(name)));
            variables.extend(self.extra.clone());
            variables.insert("PATH".into(), self.default_path());
            variables.insert("HOME".into(), temp.into());
            variables.insert("TMPDIR".into(), temp.into());
            if cfg!(target_os = "macos")
                && let Some(name) = temp.file_name()
            {
                // Apple's tools ignore `TMPDIR` and ask `confstr` for the per-user temporary folder,
                // which holds `temp`. All of that would be too much, and this makes `temp` the answer.
                variables.insert("DIRHELPER_USER_DIR_SUFFIX".into(), name.into());
            }
        }
        for (name, value) in &self.changes {
            match value {
                Some(value) => variables.insert(name.clone(), value.clone()),
                None => variables.remove(name),
            };
        }
        variables
    }

    /// Where a program is looked for, also when the command itself gets no `PATH`.
    pub(super) fn search_path(&self) -> OsString {
        match self.changes.get(OsStr::new("PATH")) {
            Some(Some(path)) => path.clone(),
            _ => self.default_path(),
        }
    }

    fn default_path(&self) -> OsString {
        let mut path = OsString::new();
        for folder in &self.extra_path {
            path.push(folder);
            path.push(":");
        }
        path.push(SYSTEM_PATH);
        path
    }

    /// A name that no environment can hold.
    pub(super) fn invalid_name(&self) -> Option<&OsString> {
        self.changes.keys().find(|name| name.is_empty() || name.as_encoded_bytes().contains(&b'='))
    }
}

/// Values may be secrets, so only the names are shown.
impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.changes.keys()).finish()
    }
}

fn is_harmless(name: &OsStr) -> bool {
    // By full name: ssh forwards any `LC_*`, so people carry tokens in invented ones.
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
