//! Profiles for macOS's `sandbox-exec`. Compiled and tested on every platform.

use std::fmt::Write as _;
use std::path::Path;

use super::Allowance;

const SYSTEM_FOLDERS: &[&str] = &[
    "/bin",
    "/sbin",
    "/usr",
    "/opt/homebrew",
    // Not all of `/System`: the data volume, with every home folder, is mounted beneath it.
    "/System/Library",
    "/System/Cryptexes",
    "/System/Volumes/Preboot/Cryptexes",
    "/Applications/Xcode.app",
    "/Applications/Xcode-beta.app",
    "/Library/Apple",
    "/Library/Developer",
    "/Library/Frameworks",
    "/Library/Java/JavaVirtualMachines",
    // It records that the licence was accepted.
    "/Library/Preferences/com.apple.dt.Xcode.plist",
    "/private/etc/ssl",
    "/private/var/db/dyld",
    "/private/var/db/timezone",
    "/private/var/db/xcode_select_link",
    "/private/var/select",
];

/// `(deny default)` covers neither other processes' information, which includes their environment,
/// nor `F_MAKECOMPRESSED` (80) and `F_TRANSFEREXTENTS` (110), which change a file through a
/// descriptor that is open for reading.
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

/// A profile under construction. Of two rules that match, the later one decides.
#[derive(Debug)]
pub(crate) struct Profile(String);

impl Profile {
    /// Denies all but `allowance` and the system's own folders. Paths are taken as they are, and
    /// the kernel matches them against link-free ones.
    pub(crate) fn new(allowance: Allowance<'_>) -> Self {
        let mut profile = Self(BASE.to_owned());
        match allowance.read {
            None => profile.0.push_str("(allow file-read*)\n"),
            Some(paths) => {
                let granted = paths.iter().chain(allowance.write).map(AsRef::as_ref);
                for path in SYSTEM_FOLDERS.iter().map(Path::new).chain(granted) {
                    profile.rule("allow file-read*", "subpath", path);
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
        self.rule("deny file-read* file-write* file-link", "subpath", path);
    }

    /// Denies changing `path` and all beneath it.
    pub(super) fn make_read_only(&mut self, path: &Path) {
        self.rule("deny file-write* file-link", "subpath", path);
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

/// The inside of a string literal that stands for exactly `path`.
fn escaped(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            let _ = match character {
                '"' | '\\' => write!(text, "\\{character}"),
                // A NUL would end the path early and so widen the rule. No real path holds one,
                // and this spelling matches nothing that the caller named.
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
    use std::path::PathBuf;

    use proptest::prelude::*;

    use super::*;

    /// Splits a profile as its reader would: the code, and the decoded string literals.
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
            Profile::new(Allowance { read: Some(&paths), write: &paths, network: false });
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

    #[test]
    fn only_what_is_allowed_appears() {
        let work = [PathBuf::from("/work")];
        let text = |read, network| Profile::new(Allowance { read, write: &work, network }).0;
        let closed = text(Some(&[]), false);
        assert!(closed.starts_with("(version 1)\n(deny default)\n"));
        assert!(closed.contains("(allow file-read* (subpath \"/work\"))"));
        assert_eq!(closed.matches("(allow file-write* (subpath ").count(), 1);
        assert!(!closed.contains("network") && !closed.contains("(allow file-read*)"));
        let open = text(None, true);
        assert!(open.contains("(allow network*)") && open.contains("(allow file-read*)"));
    }
}
