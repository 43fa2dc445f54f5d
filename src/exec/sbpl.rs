//! Profiles for macOS's `sandbox-exec`. Compiled and tested on every platform.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use super::Allowance;

const SYSTEM_PATHS: &[&str] = &[
    "/bin",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/libexec",
    "/usr/sbin",
    "/usr/share",
    // The rest of `/System` is left out, because the data volume, with every home directory, is
    // mounted beneath it.
    "/System/Library",
    "/System/Cryptexes",
    "/System/Volumes/Preboot/Cryptexes",
    "/Applications/Xcode.app",
    "/Applications/Xcode-beta.app",
    "/Library/Apple",
    "/Library/Developer",
    "/Library/Frameworks",
    "/Library/Java/JavaVirtualMachines",
    // This file records that the Xcode licence was accepted.
    "/Library/Preferences/com.apple.dt.Xcode.plist",
    "/private/etc/ssl",
    "/private/var/db/dyld",
    "/private/var/db/timezone",
    "/private/var/db/xcode_select_link",
    "/private/var/select",
];

/// Where Homebrew installs on Apple silicon, and on Intel processors.
const PREFIXES: &[&str] = &["/opt/homebrew", "/usr/local"];

/// The readable parts of a Homebrew prefix: its programs and libraries. `var` is left out because
/// it holds the databases of PostgreSQL, MySQL and Redis, and most of `etc` because it holds their
/// passwords and private keys.
const OF_PREFIX: &[&str] = &[
    "Cellar",
    "Frameworks",
    "bin",
    "include",
    "lib",
    "libexec",
    "opt",
    "sbin",
    "share",
    "etc/ca-certificates/cert.pem",
    "etc/fonts",
    "etc/gitconfig",
    "etc/openssl@3/cert.pem",
    "etc/openssl@3/certs",
    "etc/openssl@3/openssl.cnf",
];

/// Seatbelt looks for a rule on the operation itself before it looks for one on a wildcard,
/// whatever their order: a `file-read-data` rule beats a later `file-read*` rule. So a denial names
/// the wildcard and also each operation under it that any rule of the profile names.
const READING: &str = "file-read* file-read-data file-read-metadata";
const CHANGING: &str = "file-write* file-write-data file-write-unlink file-link";

/// What every command may read.
pub(super) fn system_paths() -> impl Iterator<Item = PathBuf> {
    let parts = |prefix| OF_PREFIX.iter().map(move |part| Path::new(prefix).join(part));
    SYSTEM_PATHS.iter().map(PathBuf::from).chain(PREFIXES.iter().flat_map(parts))
}

/// The start of every profile. It has two explicit denials for what `(deny default)` does not
/// cover: reading other processes' information, including their environment variables, and the
/// `fcntl` commands `F_MAKECOMPRESSED` (80) and `F_TRANSFEREXTENTS` (110), which change a file
/// through a descriptor that is open only for reading.
const BASE: &str = r#"(version 1)
(deny default)
(deny process-info*)
(deny system-fcntl (fcntl-command 80 110))
(allow ipc-posix-sem)
(allow process-fork)
(allow process-exec)
(allow signal (target same-sandbox))
(allow process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os") (sysctl-name "kern.argmax") (sysctl-name "kern.hostname") (sysctl-name "kern.maxfilesperproc") (sysctl-name "kern.usrstack64") (sysctl-name "kern.version"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo") (global-name "com.apple.bsd.dirhelper"))
(allow file-read-metadata)
(allow file-read-data (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read-data file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
"#;

const NETWORK: &str = r#"(allow network*)
(allow system-socket)
(allow mach-lookup (global-name "com.apple.SystemConfiguration.DNSConfiguration") (global-name "com.apple.SystemConfiguration.configd") (global-name "com.apple.networkd") (global-name "com.apple.trustd.agent"))
(allow file-read* (literal "/private/etc/hosts") (literal "/private/etc/services") (literal "/private/var/run/resolv.conf"))
"#;

/// A profile under construction. Of two matching rules on the same operation, the later one
/// decides.
#[derive(Debug)]
pub(crate) struct SeatbeltProfile(String);

impl SeatbeltProfile {
    /// Creates a profile that denies everything except `allowance` and the system's own
    /// directories. The paths in `allowance` must contain no symlinks: the kernel compares each
    /// rule with a file's resolved path, so a rule with a symlink in it matches nothing.
    pub(crate) fn new(allowance: Allowance<'_>) -> Self {
        let mut profile = Self(BASE.to_owned());
        match allowance.read {
            None => profile.0.push_str("(allow file-read*)\n"),
            Some(paths) => {
                for path in system_paths().chain(paths.iter().chain(allowance.write).cloned()) {
                    profile.rule("allow file-read*", "subpath", &path);
                }
            }
        }
        for path in allowance.write {
            profile.rule("allow file-write*", "subpath", path);
        }
        if allowance.network {
            profile.0.push_str(NETWORK);
        }
        profile
    }

    /// Denies reading and changing `path` and all beneath it.
    pub(super) fn mask(&mut self, path: &Path) {
        self.rule(&format!("deny {READING} {CHANGING}"), "subpath", path);
    }

    /// Denies changing `path` and all beneath it.
    pub(super) fn make_read_only(&mut self, path: &Path) {
        self.rule(&format!("deny {CHANGING}"), "subpath", path);
    }

    /// Denies renaming and removing `path` itself.
    pub(super) fn forbid_rename(&mut self, path: &Path) {
        self.rule("deny file-write-unlink", "literal", path);
    }

    pub(crate) fn into_text(self) -> String {
        self.0
    }

    fn rule(&mut self, action: &str, filter: &str, path: &Path) {
        let _ = writeln!(self.0, "({action} ({filter} \"{}\"))", escaped(path));
    }
}

/// Escapes `path` for use between the quotes of a string literal in a profile.
fn escaped(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            let _ = match character {
                '"' | '\\' => write!(text, "\\{character}"),
                // A NUL would end the path early and so widen the rule. No real path holds one, so
                // the path with the replacement character matches nothing that the caller named.
                '\0' => text.write_char(char::REPLACEMENT_CHARACTER),
                _ if character.is_ascii_control() => write!(text, "\\x{:02x}", character as u8),
                _ => text.write_char(character),
            };
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Splits a profile as Seatbelt's parser would, into the code and the decoded string literals.
    fn read(profile: &str) -> (String, Vec<String>) {
        let (mut code, mut strings) = (String::new(), Vec::new());
        let mut rest = profile.chars();
        while let Some(character) = rest.next() {
            code.push(character);
            if character != '"' {
                continue;
            }
            let mut string = String::new();
            loop {
                string.push(match rest.next().expect("a closing quote") {
                    '"' => break,
                    '\\' => match rest.next().unwrap() {
                        'x' => {
                            let digits: String = rest.by_ref().take(2).collect();
                            u8::from_str_radix(&digits, 16).unwrap().into()
                        }
                        other => other,
                    },
                    other => other,
                });
            }
            strings.push(string);
        }
        (code, strings)
    }

    fn naming(path: &str) -> String {
        let paths = [PathBuf::from(path)];
        let mut profile =
            SeatbeltProfile::new(Allowance { read: Some(&paths), write: &paths, network: false });
        profile.mask(&paths[0]);
        profile.make_read_only(&paths[0]);
        profile.forbid_rename(&paths[0]);
        profile.into_text()
    }

    proptest! {
        #[test]
        fn any_path_stays_one_string(path in r#"/(["\\()\n;#|x0-9 é]|\(allow default\))*"#) {
            let (code, strings) = read(&naming(&path));
            prop_assert_eq!(code, read(&naming("/plain")).0);
            prop_assert!(strings.iter().rev().take(6).all(|string| *string == path));
        }
    }

    #[test]
    fn a_nul_does_not_shorten_a_path() {
        assert_eq!(escaped(Path::new("/\0etc")), "/\u{fffd}etc");
    }

    #[test]
    fn what_the_default_leaves_open_is_denied_before_any_exception() {
        let text = naming("/work");
        let place = |rule| text.find(rule).unwrap();
        assert!(place("(deny process-info*)") < place("(allow process-info* (target same-sandbox"));
        assert!(
            !text[place("(deny system-fcntl (fcntl-command 80 110))")..].contains("allow system-f")
        );
    }

    /// Decides as Seatbelt does: by the last matching rule on `operation`, or else on its wildcard.
    fn allows(profile: &str, operation: &str, path: &str) -> bool {
        let wildcard = format!("{}*", operation.rsplit_once('-').unwrap().0);
        let decide = |name: &str| {
            profile.lines().rev().find_map(|line| {
                let mut parts = line[1..line.len() - 1].split(" (");
                let words: Vec<_> = parts.next()?.split(' ').collect();
                let filters: Vec<_> = parts.filter_map(|part| part.split_once(" \"")).collect();
                let matches = |&(kind, rest): &(&str, &str)| match rest.trim_end_matches("\")") {
                    top if kind == "subpath" => Path::new(path).starts_with(top),
                    literal => path == literal,
                };
                (words.contains(&name) && (filters.is_empty() || filters.iter().any(matches)))
                    .then(|| words[0] == "allow")
            })
        };
        decide(operation).or_else(|| decide(&wildcard)).unwrap_or(false)
    }

    #[test]
    fn a_denial_beats_every_earlier_rule_on_a_single_operation() {
        let work = [PathBuf::from("/work")];
        let mut profile =
            SeatbeltProfile::new(Allowance { read: Some(&[]), write: &work, network: true });
        let open = profile.0.clone();
        profile.mask("/work/.env".as_ref());
        profile.make_read_only("/work/hooks".as_ref());
        let words = profile.0.split([' ', '(', ')']).filter(|word| !word.ends_with('*'));
        for operation in words.filter(|word| word.starts_with("file-") && *word != "file-link") {
            assert!(allows(&open, operation, "/work/.env"), "{operation}");
            assert!(!allows(&profile.0, operation, "/work/.env"), "{operation}");
            let is_read = operation.starts_with("file-read");
            assert_eq!(allows(&profile.0, operation, "/work/hooks/x"), is_read, "{operation}");
        }
    }

    #[test]
    fn homebrews_programs_are_readable_and_its_data_is_not() {
        let profile =
            SeatbeltProfile::new(Allowance { read: Some(&[]), write: &[], network: true }).0;
        for prefix in ["/opt/homebrew", "/usr/local"] {
            let paths =
                ["Cellar/git/2/bin/git", "var/mysql/ibdata1", "etc/redis.conf", "mysql/data"];
            let is_readable =
                |path| allows(&profile, "file-read-data", &format!("{prefix}/{path}"));
            assert_eq!(paths.map(is_readable), [true, false, false, false]);
        }
    }

    #[test]
    fn only_what_is_allowed_appears() {
        let work = [PathBuf::from("/work")];
        let text =
            |read, network| SeatbeltProfile::new(Allowance { read, write: &work, network }).0;
        let closed = text(Some(&[]), false);
        assert!(closed.starts_with("(version 1)\n(deny default)\n"));
        assert!(closed.contains("(allow file-read* (subpath \"/work\"))"));
        assert_eq!(closed.matches("(allow file-write* (subpath ").count(), 1);
        assert!(!closed.contains("network") && !closed.contains("(allow file-read*)"));
        let open = text(None, true);
        assert!(open.contains("(allow network*)") && open.contains("(allow file-read*)"));
    }
}
