//! Cargo's settings files, without their secrets.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::Installation;
use super::host::{first_directory, is_outside, read_settings, root_of};
use crate::Sandbox;
use crate::exec::environment::RedactedFile;

/// The top-level keys that the command gets. `env` and `credential-alias` are withheld, and so is
/// any key that a later cargo adds.
const SECTIONS: &[&str] = &[
    "alias",
    "build",
    "cache",
    "cargo-new",
    "doc",
    "future-incompat-report",
    "host",
    "http",
    "install",
    "net",
    "patch",
    "paths",
    "profile",
    "registries",
    "registry",
    "resolver",
    "source",
    "target",
    "term",
    "unstable",
];

/// The only keys of `[registry]` and `[registries.NAME]` that are not about credentials.
const OF_REGISTRY: &[&str] = &["default", "index", "protocol"];

/// The most settings files that are read, counting those that `include` names.
const MAX_FILES: usize = 64;

/// Adds the files outside the sandbox that cargo would read: those in its home, those in the
/// directories above the root, and whatever they include.
pub(super) fn add_to(found: &mut Installation, sandbox: &Sandbox) {
    let root = root_of(sandbox).unwrap_or_default();
    let above = root.ancestors().skip(1).map(|directory| directory.join(".cargo"));
    let directories = above.chain(first_directory(&["$CARGO_HOME", "~/.cargo"]));
    let mut pending: Vec<_> =
        directories.flat_map(|at| ["config", "config.toml"].map(|name| at.join(name))).collect();
    while let Some(file) = pending.pop().filter(|_| found.redacted.len() < MAX_FILES) {
        let is_new = found.redacted.iter().all(|known| known.spelled != file);
        if is_new && file.is_file() && is_outside(&file, sandbox) {
            pending.extend(add_file(found, file).into_iter().flatten());
        }
    }
}

/// Adds one file, and returns the files that it includes.
fn add_file(found: &mut Installation, file: PathBuf) -> Option<Vec<PathBuf>> {
    let directory = file.parent()?;
    let real = directory.canonicalize().ok()?.join(file.file_name()?);
    let text = read_settings(&file).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let settings = text.as_deref().and_then(Settings::redact).unwrap_or_else(|| Settings {
        // Give the command this sentence in place of the file. Cargo fails to parse it and quotes
        // it in its error message, so the user learns what is wrong.
        text: "the original of this file is not valid TOML, or is larger than 1 MiB\n".into(),
        has_secret: true,
        includes: Vec::new(),
    });
    let includes = settings.includes.iter().map(|name| directory.join(name)).collect();
    if !settings.has_secret {
        found.readable.push(file.clone());
    }
    found.redacted.push(RedactedFile { spelled: file, real, text: settings.text });
    Some(includes)
}

#[derive(Default)]
struct Settings {
    /// One line for each setting that is passed on.
    text: String,
    /// Whether the original holds anything that must be withheld.
    has_secret: bool,
    includes: Vec<PathBuf>,
}

impl Settings {
    /// Parses `source`, and keeps only the harmless settings. Returns `None` if it is not valid
    /// TOML.
    fn redact(source: &str) -> Option<Self> {
        // Check comments too, because people keep old tokens in them.
        let mut comments = source.lines().filter_map(|line| Some(line.split_once('#')?.1));
        let has_secret =
            comments.any(|comment| comment.contains(['=', '@']) || mentions_secret(comment));
        let mut settings = Self { has_secret, ..Self::default() };
        settings.add_table(&mut Vec::new(), DeTable::parse(source).ok()?.get_ref());
        Some(settings)
    }

    fn add_table<'a>(&mut self, keys: &mut Vec<&'a str>, table: &'a DeTable<'_>) {
        for (key, value) in table {
            keys.push(key.get_ref());
            match value.get_ref() {
                DeValue::Table(inner) => self.add_table(keys, inner),
                value if is_harmless(keys, value) => {
                    let name: Vec<_> = keys.iter().map(|key| quoted(key)).collect();
                    let _ = writeln!(self.text, "{} = {}", name.join("."), inline(value));
                    if keys[..] == ["include"] {
                        self.includes = included_paths(value);
                    }
                }
                _ => self.has_secret = true,
            }
            keys.pop();
        }
    }
}

fn is_harmless(keys: &[&str], value: &DeValue<'_>) -> bool {
    let is_harmless_key = match keys {
        ["include"] => true,
        ["registry" | "registries", .., last] => OF_REGISTRY.contains(last),
        // A proxy may be written `user:password@host`, with no scheme.
        ["http", "proxy"] => value.as_str().is_some_and(|proxy| !proxy.contains('@')),
        ["alias", ..] => !mentions_secret(&inline(value)),
        [section, ..] => SECTIONS.contains(section),
        [] => false,
    };
    is_harmless_key && !keys.iter().copied().chain([&*inline(value)]).any(has_url_with_secret)
}

fn mentions_secret(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    ["token", "secret", "password", "key"].iter().any(|word| text.contains(word))
}

/// Whether a URL in `text` has a user other than ssh's customary `git`, or a secret in its query.
fn has_url_with_secret(text: &str) -> bool {
    text.split("://").skip(1).any(|url| {
        let user = url.split('/').next().and_then(|authority| authority.rsplit_once('@'));
        user.is_some_and(|(user, _)| user != "git")
            || url.split_once('?').is_some_and(|(_, query)| mentions_secret(query))
    })
}

/// Returns the paths in the value of `include`, which is a path, or a list of paths and of tables
/// that have a `path`.
fn included_paths(value: &DeValue<'_>) -> Vec<PathBuf> {
    match value {
        DeValue::String(path) => vec![Path::new(&**path).to_owned()],
        DeValue::Array(list) => list.iter().flat_map(|one| included_paths(one.get_ref())).collect(),
        _ => value.get("path").map(|path| included_paths(path.get_ref())).unwrap_or_default(),
    }
}

/// Formats `value` as TOML on one line.
fn inline(value: &DeValue<'_>) -> String {
    match value {
        DeValue::String(text) => quoted(text),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(list) => {
            format!("[{}]", Vec::from_iter(list.iter().map(|one| inline(one.get_ref()))).join(", "))
        }
        DeValue::Table(table) => {
            let pairs = table
                .iter()
                .map(|(key, one)| format!("{} = {}", quoted(key.get_ref()), inline(one.get_ref())));
            format!("{{ {} }}", Vec::from_iter(pairs).join(", "))
        }
    }
}

/// Quotes `text` as a TOML string. A JSON string is valid TOML once any DEL character is escaped.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', r"\u007f")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_withheld_however_it_is_spelled() {
        for secret in [
            r#"env = { DB_PASS = "HUSH" }"#,
            r#""\u0065nv".DB_PASS.value = "HUSH""#,
            "[ env ]\nDB_PASS = 'HUSH'",
            "registry.token = 'HUSH'",
            "[registries.own]\ncredential-provider = ['echo', 'HUSH']",
            "source.own.registry = 'sparse+https://me:HUSH@example.org/'",
            "source.own.registry = 'sparse+https://example.org/?token=HUSH'",
            "patch.'https://HUSH@example.org/x'.x.path = 'x'",
            "http.proxy = 'me:HUSH@example.org:80'",
            "alias.up = 'publish --token HUSH'",
            "# pass = 'HUSH'",
            "unknown = 'HUSH'",
        ] {
            let settings = Settings::redact(&format!("build.jobs = 0x2\n{secret}")).unwrap();
            assert!(settings.has_secret, "{secret}");
            assert_eq!(settings.text, "\"build\".\"jobs\" = 0x2\n", "{secret}");
        }
    }

    #[test]
    fn settings_that_only_look_like_secrets_are_kept() {
        let source = "\u{feff}# Mine.\r\n\
            build.rustflags = ['-Clink-arg=-Wl,-rpath,@loader_path', \"a\\\"\\n\"]\r\n\
            patch.crates-io.jsonwebtoken.git = 'ssh://git@example.org/x'\r\n\
            [[include]]\r\npath = 'extra.toml'\r\noptional = true\r\n";
        let settings = Settings::redact(source).unwrap();
        assert!(!settings.has_secret);
        assert_eq!(settings.includes, [Path::new("extra.toml")]);
        assert_eq!(settings.text.lines().count(), 3);
        assert!(settings.text.contains(r#"@loader_path", "a\"\n"]"#), "{}", settings.text);
        assert_eq!(Settings::redact(&settings.text).unwrap().text, settings.text);
    }
}
