//! `read_dir` and `walk`.

use beneath::testing::EscapeDetector;
use beneath::{ErrorKind, Walk};

use crate::host::{on_every_host, unprivileged};
use crate::{assert_fails, names, planted, ringed};

const TREE: &str = "a/b/c; a/d; a/e; f; l -> a; z/";

fn in_order(mut walk: Walk, skip_after: &str) -> String {
    let mut seen = Vec::new();
    while let Some(entry) = walk.next().transpose().unwrap() {
        if entry.file_name() == skip_after {
            walk.skip_current_dir();
            walk.skip_current_dir();
        }
        seen.push(format!("{}{}", entry.file_name().display(), entry.depth()));
    }
    seen.join(" ")
}

#[test]
fn a_walk_can_be_ordered_pruned_and_bounded() {
    on_every_host(|_| {
        let ws = planted(TREE);
        let walk = || ws.walk(".").unwrap().sorted();
        assert_eq!(in_order(walk(), ""), "a1 b2 c3 d2 e2 f1 l1 z1");
        assert_eq!(in_order(walk(), "a"), "a1 f1 l1 z1");
        assert_eq!(in_order(walk(), "d"), "a1 b2 c3 d2 f1 l1 z1");
        assert_eq!(in_order(walk().max_depth(2), "b"), "a1 b2 d2 e2 f1 l1 z1");
        assert_eq!(in_order(walk().max_depth(0), ""), "");
        assert_eq!(names(ws.walk("l/").unwrap()), "l/b l/b/c l/d l/e");
        assert_eq!(names(ws.read_dir("a/b/..").unwrap()), "a/b/../b a/b/../d a/b/../e");
    });
}

#[test]
fn a_directory_of_many_batches_is_listed_and_removed_whole() {
    let ws = planted(&(0..1500).map(|n| format!("d/{n:040};")).collect::<String>());
    assert_eq!(ws.read_dir("d").unwrap().count(), 1500);
    ws.remove_dir_all("d").unwrap();
    assert_eq!(ws.read_dir(".").unwrap().count(), 0);
}

#[test]
fn a_walk_reports_an_unreadable_directory_and_goes_on() {
    unprivileged(|| {
        let ws = planted("a/x; a/ (000); b/y");
        let (found, errors): (Vec<_>, Vec<_>) =
            ws.walk(".").unwrap().sorted().partition(Result::is_ok);
        assert_eq!(names(found.into_iter()), "a b b/y");
        let errors: Vec<_> = errors.iter().map(|error| error.as_ref().unwrap_err()).collect();
        assert_eq!(
            errors.iter().map(|e| (e.kind(), e.path().to_str())).collect::<Vec<_>>(),
            [(ErrorKind::PermissionDenied, Some("./a"))]
        );
    });
}

#[test]
fn an_entry_never_shows_what_took_its_directorys_place() {
    on_every_host(|_| {
        let (_detector, ws) = ringed("d/a = in");
        let mut listing = ws.read_dir("d").unwrap();
        let entry = listing.next().unwrap().unwrap();
        let control =
            std::fs::read_dir(ws.root().join("d")).unwrap().next().unwrap().unwrap().path();
        ws.rename("d", "moved").and(ws.symlink("../out", "d")).unwrap();

        assert_eq!(std::fs::read_to_string(control).unwrap(), EscapeDetector::SECRET);
        assert_eq!(entry.metadata().unwrap().len(), 2);
        assert_eq!(std::io::read_to_string(entry.open().unwrap()).unwrap(), "in");
        drop(listing);
        assert_fails!(PathEscapesSandbox: entry.metadata(), entry.open());
    });
}

#[test]
fn opening_an_entry_follows_a_link_like_any_path() {
    let (_detector, ws) = ringed("d/in -> ../f; d/out -> ../../out/a; f = x");
    let mut walk = ws.walk("d").unwrap().sorted().map(Result::unwrap);
    assert_eq!(std::io::read_to_string(walk.next().unwrap().open().unwrap()).unwrap(), "x");
    let outward = walk.next().unwrap();
    assert!(outward.metadata().unwrap().is_symlink());
    assert_fails!(PathEscapesSandbox: outward.open());
}
