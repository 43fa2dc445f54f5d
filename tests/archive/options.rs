//! The extractor's options, and the sandbox's own rules.

use std::io::{self, Cursor, Seek};
use std::path::Path;

use beneath::archive::{ErrorKind, Existing, Extractor, SkipReason};
use beneath::testing::{EscapeDetector, Tree, assert_tree};
use beneath::{Permissions, Policy, Sandbox};

use crate::build::{self, item, items};
use crate::{extract, mode, noise, skipped, tar};

const DENIED: SkipReason = SkipReason::Sandbox(beneath::ErrorKind::PolicyDenied);

fn holding(tree: &str) -> Sandbox {
    let dir = Sandbox::temp().unwrap();
    tree.parse::<Tree>().unwrap().build(&dir).unwrap();
    dir
}

#[test]
fn strip_components_applies_to_names_and_hard_links() {
    let dir = Sandbox::memory();
    let archive = tar("top/; gone = 1; top/d/f = 2; top/h => top/d/f; top/l -> d/f; ./g = 3; \
                       top/up -> ../top/h; ../x = 4");
    let report = Extractor::new(&dir).strip_components(1).extract(Cursor::new(archive)).unwrap();
    assert_eq!(skipped(&report), ["top/up", "../x"].map(|name| (name, SkipReason::LeadsOutside)));
    assert_tree(&dir, "d/f = 2; h => d/f; l -> d/f; g = 3");
}

#[test]
fn existing_entries_are_replaced_kept_or_an_error() {
    let mut entries = items("d/; d/new = 1; d/f = 2; l = 3; e -> d; x/; made/f = 4; made/");
    entries[7].mode = 0o500;
    let run = |existing| {
        let dir = holding("d/f = old; l -> d/f; e/; x = old");
        dir.set_permissions("d", Permissions::from_mode(0o700)).unwrap();
        let result =
            Extractor::new(&dir).existing(existing).extract(Cursor::new(build::zip(&entries)));
        let made = dir.try_exists("made").unwrap().then(|| mode(&dir, "made"));
        made.inspect(|_| dir.set_permissions("made", Permissions::from_mode(0o700)).unwrap());
        ((mode(&dir, "d"), made), dir, result)
    };

    let (modes, dir, result) = run(Existing::Replace);
    assert_eq!((modes, result.unwrap().entries()), ((0o755, Some(0o500)), 8));
    assert_tree(&dir, "d/new = 1; d/f = 2; l = 3; e -> d; x/; made/f = 4");

    let (modes, dir, result) = run(Existing::Keep);
    assert_eq!(modes, (0o700, Some(0o500)));
    assert_eq!(
        skipped(&result.unwrap()),
        ["d/f", "l", "e", "x/"].map(|name| (name, SkipReason::Exists))
    );
    assert_tree(&dir, "d/new = 1; d/f = old; l -> d/f; e/; x = old; made/f = 4");

    let (modes, dir, result) = run(Existing::Fail);
    let error = result.unwrap_err();
    assert_eq!((modes, error.kind()), ((0o700, None), ErrorKind::Exists));
    assert_eq!(error.to_string(), r#"entry "d/f": it exists already"#);
    assert_tree(&dir, "d/new = 1; d/f = old; l -> d/f; e/; x = old");
}

#[test]
fn rooted_keeps_every_link_and_follows_it_inside() {
    let detector = EscapeDetector::new().unwrap();
    let dir = Sandbox::new(detector.root()).unwrap();
    let archive = tar("/run/; var/run -> /run; var/run/pid = 1; up -> ../../run; up/f = 2; \
                       ../out/a = 3; h => /var/run/pid");
    let report = Extractor::new(&dir).rooted(true).extract(Cursor::new(archive)).unwrap();
    assert_eq!(skipped(&report), []);
    assert_tree(
        &dir,
        "h = 1; run/pid => h; run/f = 2; var/run -> /run; up -> ../../run; out/a = 3",
    );
    detector.assert_intact();
}

#[test]
fn rules_hold_in_every_directory_and_through_links() {
    let dir = holding("a/.git/hooks/h = old; a/key.pem = secret");
    let policy = Policy::new().deny("*.pem").protect("a/.git/hooks");
    let archive =
        tar("a/.git/config = 1; a/.git/hooks/h = evil; g -> a/.git; g/hooks/new = evil; \
                       a/b/new.pem = evil; copy => a/key.pem; a/.git/hooks/; a/.git -> b");
    let report = extract(&dir.restrict(policy).unwrap(), &archive).unwrap();
    let names = ["a/.git/hooks/h", "g/hooks/new", "a/b/new.pem", "copy", "a/.git/hooks/", "a/.git"];
    assert_eq!(skipped(&report), names.map(|name| (name, DENIED)));
    let message = report.skipped()[2].to_string();
    assert!(message.starts_with(r#""a/b/new.pem": "#) && message.contains("*.pem"), "{message}");
    assert_tree(
        &dir,
        "a/.git/hooks/h = old; a/key.pem = secret; a/.git/config = 1; g -> a/.git; a/b/",
    );
}

#[test]
fn a_rule_against_the_temporary_name_does_not_stop_a_replacement() {
    let dir = holding("f = old");
    let report =
        extract(&dir.restrict(Policy::new().deny(".*")).unwrap(), &tar("f = new")).unwrap();
    assert_eq!(skipped(&report), []);
    assert_tree(&dir, "f = new");
}

#[test]
fn a_read_only_handle_is_an_error() {
    let error = extract(&Sandbox::memory().read_only(), &tar("f = 1")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Write(io::ErrorKind::ReadOnlyFilesystem));
}

#[test]
fn progress_only_grows_and_comes_within_a_large_file() {
    let entries = [item(b'0', "small", "1"), item(b'0', "large", noise(2 << 20))];
    for archive in [build::gzip(&build::tar(&entries)), build::zip(&entries)] {
        let mut seen = Vec::new();
        let dir = Sandbox::memory();
        let extractor = Extractor::new(&dir).on_progress(|now| {
            assert_eq!(now.path, Path::new(["small", "large"][now.entries as usize - 1]));
            seen.push((now.bytes, now.archive_bytes));
        });
        drop(extractor.extract(Cursor::new(&archive)).unwrap());
        assert!(
            seen.len() > 8 && seen.is_sorted() && seen.is_sorted_by_key(|now| now.1),
            "{seen:?}"
        );
        let (bytes, archive_bytes) = seen[seen.len() - 1];
        assert_eq!(bytes, (2 << 20) + 1);
        assert!(archive_bytes.abs_diff(archive.len() as u64) < 100_000);
    }
}

#[test]
fn a_zip_from_a_stream_or_from_the_middle_of_a_file() {
    let (archive, dirs) = (build::zip(&items("d/f = 1")), [Sandbox::memory(), Sandbox::memory()]);
    drop(Extractor::new(&dirs[0]).extract_stream(&archive[..]).unwrap());
    let mut file = Cursor::new([&tar("other = 2")[..], &archive].concat());
    file.seek_relative(2048).unwrap();
    drop(Extractor::new(&dirs[1]).extract(file).unwrap());
    dirs.iter().for_each(|dir| assert_tree(dir, "d/f = 1"));
}
