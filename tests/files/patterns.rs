//! What a pattern matches.

use std::io::Write;
use std::process::{Command, Stdio};

use beneath::{ErrorKind, Policy, Sandbox};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::host::cannot_run;
use crate::properties::check;
use crate::{assert_fails, failure, planted};

fn denying(owner: &Sandbox, patterns: &[&str]) -> beneath::Result<Sandbox> {
    owner.restrict(patterns.iter().fold(Policy::new(), |policy, pattern| policy.deny(*pattern)))
}

fn is_denied(sandbox: &Sandbox, path: &str) -> bool {
    failure(sandbox.symlink_metadata(path)) == Some(ErrorKind::PolicyDenied)
}

#[test]
fn each_pattern_matches_these_and_not_those() {
    let table: &[(&[&str], &[&str], &[&str])] = &[
        (
            &[".env"],
            &[".env", "a/b/.env", ".env/x", ".ENV", ".e\u{200c}nv"],
            &["x.env", ".env2", ".enx"],
        ),
        (&["/top", "./dot"], &["top", "top/x", "dot"], &["a/top", "a/dot"]),
        (&["a/b"], &["a/b", "A/B/c"], &["x/a/b", "a", "a/c"]),
        (&["*.pem"], &["k.pem", "a/.pem", "a.pem.PEM", "é.pem"], &["k.pem2", "pem"]),
        (&["a/**/z"], &["a/z", "a/b/c/z"], &["z", "b/a/z"]),
        (&["a/**"], &["a/x", "a/x/y"], &["a", "b/a/x"]),
        (&["**/x/y"], &["x/y", "a/x/x/y"], &["x/a/y"]),
        (&["a/*"], &["a/b"], &["a"]),
        (&["?.txt"], &["a.txt", "é.txt", "e\u{301}.txt"], &["ab.txt", ".txt"]),
        (&["[A-C]x", "[!0-9]y", "[]-]z"], &["bx", "Bx", "ay", "]z", "-z"], &["dx", "1y", "az"]),
        (&["[[:digit:]É]", "[ς]x"], &["7", "é", "E\u{301}", "Σx"], &["e", "d"]),
        (&["caf\u{e9}"], &["cafe\u{301}", "CAFÉ"], &["cafe"]),
        (&["cafe\u{301}*"], &["caf\u{e9}s"], &["cafes"]),
        (&["straße", "keys"], &["STRASSE", "straẞe", "\u{212a}eyſ"], &["strase"]),
        (
            &[r"\#a", r"\!b", r"c\*", r"d\ ", "e  ", "{f}"],
            &["#a", "!b", "c*", "d ", "e", "{f}"],
            &["cx", "d", "e "],
        ),
        (&[".env*", "!.env.example"], &[".env.local"], &[".env.example"]),
        (&["!keep", "*"], &["keep"], &["."]),
        (&["d", "!d/keep"], &["d/keep"], &[]),
        (&["a*a*a*a*a*a*a*a*a*a*a*a*b*c"], &["aaaaaaaaaaaabc"], &[&("a".repeat(254) + "c")]),
    ];
    for (patterns, denied, allowed) in table {
        let ws = denying(&Sandbox::memory(), patterns).unwrap();
        let is_denied =
            |path: &&str| failure(ws.validate_path(path)) == Some(ErrorKind::PolicyDenied);
        assert!(denied.iter().all(is_denied), "{patterns:?} on {denied:?}");
        assert!(!allowed.iter().any(is_denied), "{patterns:?} on {allowed:?}");
    }
}

#[test]
fn a_trailing_slash_matches_directories_alone() {
    let owner = planted("a/build/x; b/build = file; c/build -> ../b/build; src/m.rs; src/m.c");
    let ws = denying(&owner, &["build/"]).unwrap();
    assert_fails!(PolicyDenied: ws.read("a/build/x"), ws.open("a/build"), ws.metadata("a/build"), ws.create_dir("build"));
    assert_fails!(PolicyDenied: ws.rename("src", "build"), ws.remove_dir("a/build"), ws.read_dir("a/build"));
    assert_fails!(PolicyDenied: ws.validate_path("a/build"));
    assert_eq!(ws.read("c/build").unwrap(), b"file");

    let only_rust = denying(&owner, &["*", "!*/", "!*.rs"]).unwrap();
    assert_eq!(crate::names(only_rust.walk(".").unwrap()), "a a/build b c src src/m.rs");
    assert_fails!(PolicyDenied: only_rust.validate_write("new.c"), ws.validate_write("build/"));
    only_rust.validate_write("new/new.rs").and(ws.validate_write("build")).unwrap();
    only_rust.create_dir_all("x/y").and(only_rust.write("x/../x/y/n.rs", "")).unwrap();
    assert_fails!(PolicyDenied: only_rust.read("src/m.c"), only_rust.read_dir("src/m.c"), only_rust.read("src/m.c/x"));
}

#[test]
fn any_number_of_patterns_keep_their_order() {
    let filler: Vec<_> = (0..200).map(|n| format!("a/b{n}/c")).collect();
    let filler: Vec<_> = filler.iter().map(String::as_str).collect();
    let ws = denying(&Sandbox::memory(), &[&["x*"], &*filler, &["!xy"]].concat()).unwrap();
    assert!(filler.iter().all(|path| ws.validate_path(path).is_err()));
    assert_eq!([is_denied(&ws, "xx"), is_denied(&ws, "xy")], [true, false]);
}

#[test]
fn a_pattern_that_would_silently_match_nothing_is_an_error() {
    let owner = planted("");
    assert!(denying(&owner, &["/"]).unwrap_err().to_string().contains("it names nothing"));
    let (host_path, deep) = (format!("{}/.env", owner.root().display()), "a/".repeat(65));
    for pattern in [
        "",
        " ",
        "/",
        ".",
        "!",
        "# note",
        "a\nb",
        "../x",
        "[a",
        "[z-a]",
        "[[:nope:]]",
        "a\\",
        r"keys\id",
        "*.{pem,key}",
        "[e\u{301}]",
        "\u{200c}",
        &host_path,
        &deep,
    ] {
        let error = denying(&owner, &[pattern]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidPolicy, "{pattern:?}");
        assert!(error.to_string().contains(&format!("{pattern:?}")), "{error}");
    }
}

#[test]
fn patterns_read_as_git_reads_them() {
    let repo = planted("a/a/a; a/a/b/ab; a/b; a/ab/a/b; b/a; b/b/a/a; ab; ba/b/");
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(repo.root()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        git
    };
    let paths = crate::names(repo.walk(".").unwrap());
    if !git().args(["init", "-q"]).status().is_ok_and(|status| status.success()) {
        return cannot_run("git is missing");
    }
    let segment = select(&["a", "b", "*", "**", "a*", "?", "*b", "[ab]", "[!a]*"][..]);
    let pattern = (select(&["", "", "/", "!"][..]), vec(segment, 1..4), select(&["", "", "/"][..]));
    let pattern =
        pattern.prop_map(|(start, segments, end)| format!("{start}{}{end}", segments.join("/")));
    check(150, vec(pattern, 1..4), |patterns| {
        repo.write(".gitignore", patterns.join("\n")).unwrap();
        let mut child = git()
            .args(["check-ignore", "--stdin"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(paths.replace(' ', "\n").as_bytes()).unwrap();
        let ignored = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        let ws = denying(&repo, &patterns.iter().map(String::as_str).collect::<Vec<_>>()).unwrap();
        let denied: Vec<_> = paths.split(' ').filter(|path| is_denied(&ws, path)).collect();
        assert_eq!(denied, ignored.lines().collect::<Vec<_>>());
    });
}

#[test]
fn named_classes_hold_what_posix_says_in_either_case() {
    type Holds = fn(&u8) -> bool;
    let table: [(&str, Holds); 12] = [
        ("alnum", u8::is_ascii_alphanumeric),
        ("alpha", u8::is_ascii_alphabetic),
        ("lower", u8::is_ascii_alphabetic),
        ("upper", u8::is_ascii_alphabetic),
        ("blank", |byte| b" \t".contains(byte)),
        ("cntrl", u8::is_ascii_control),
        ("digit", u8::is_ascii_digit),
        ("graph", u8::is_ascii_graphic),
        ("print", |byte| !byte.is_ascii_control()),
        ("punct", u8::is_ascii_punctuation),
        ("space", |byte| b" \t\n\x0b\x0c\r".contains(byte)),
        ("xdigit", u8::is_ascii_hexdigit),
    ];
    for (class, holds) in table {
        let ws = denying(&Sandbox::memory(), &[&format!("x[[:{class}:]]")]).unwrap();
        for byte in (1..128).filter(|&byte| byte != b'/') {
            assert_eq!(
                is_denied(&ws, &format!("x{}", char::from(byte))),
                holds(&byte),
                "{class} {byte}"
            );
        }
    }
}

#[test]
fn folding_case_never_makes_a_rule_deny_less() {
    let cases =
        [("[![:upper:]]*", "abc"), ("[![:lower:]]*", "ABC"), ("[!A-Z]*", "abc"), ("[!a]", "A")];
    for (pattern, name) in cases {
        let ws = Sandbox::memory().restrict(Policy::new().deny(pattern)).unwrap();
        assert!(ws.write(name, "").is_err(), "{pattern} {name}");
    }
    // An exception that folded would lift more than it spells.
    let ws = Sandbox::memory().restrict(Policy::new().deny("*.key").deny("!a.key")).unwrap();
    assert_eq!(["a.key", "A.key"].map(|name| ws.write(name, "").is_ok()), [true, false]);
}
