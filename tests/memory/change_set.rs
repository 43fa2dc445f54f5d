//! Playing a set of changes forwards and backwards.

use std::path::Path;

use beneath::snapshot::ChangeSet;
use beneath::testing::crash::Explorer;
use beneath::testing::{Op, Tree, assert_tree, strategies};
use beneath::{ErrorKind, Policy, Sandbox};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::*;

fn build(ws: Sandbox, tree: &str) -> Sandbox {
    tree.parse::<Tree>().unwrap().build(&ws).unwrap();
    ws
}

fn changes(before: &str, after: &str) -> ChangeSet {
    let [before, after] =
        [before, after].map(|it| build(Sandbox::memory(), it).snapshot().unwrap());
    ChangeSet::new(&before, &after)
}

#[test]
fn a_path_that_does_not_match_is_a_conflict_and_the_rest_is_applied() {
    let set = changes(
        "done = 1; edited = 1; f = 1; full/old; gone/; mode = 1",
        "done = 2; edited = 2; f = 2; gone/new; mode = 2; taken = 2",
    );
    let live =
        "done = 2; edited = mine; f = 1; full/mine; full/old; mode (600) = 1; other; taken = mine";
    let ws = build(Sandbox::memory(), live);
    let planned = set.dry_run(&ws).unwrap();
    assert_tree(&ws, live);
    for applied in [planned, set.apply(&ws).unwrap()] {
        assert_eq!(
            applied.conflicts(),
            ["edited", "full", "gone/new", "mode", "taken"].map(Path::new)
        );
        let paths = Vec::from_iter(applied.changes().iter().map(|change| change.path()));
        assert_eq!(paths, ["f", "full/old"].map(Path::new));
    }
    assert_tree(
        &ws,
        "done = 2; edited = mine; f = 2; full/mine; mode (600) = 1; other; taken = mine",
    );
}

#[test]
fn only_the_retained_paths_are_played() {
    let (mut set, ws) = (changes("", "a; d/b; e/c"), Sandbox::memory());
    set.retain(|path| path.starts_with("d") || path == "e/c");
    assert_eq!(set.apply(&ws).unwrap().conflicts(), [Path::new("e/c")]);
    assert_tree(&ws, "d/b");
}

#[test]
fn it_has_the_authority_of_the_sandbox_and_follows_no_link() {
    let set = changes("d/f = 1; kept = 1", "d/f = 2; d/new; kept = 2; secret = 2");
    for outer in backends() {
        let tree = "out/f (644) = 1; root/d -> ../out; root/kept (644) = 1; root/secret = mine";
        let ws = build(outer.clone(), tree).subdir("root").unwrap();
        assert_eq!(kind(set.apply(&ws.read_only())), ErrorKind::ReadOnly);
        let applied =
            set.apply(&ws.restrict(Policy::new().protect("kept").deny("secret")).unwrap());
        let applied = applied.unwrap();
        assert_eq!(applied.conflicts(), ["d/f", "d/new"].map(Path::new));
        assert_eq!(applied.skipped(), ["kept", "secret"].map(Path::new));
        assert!(applied.changes().is_empty());
        assert_tree(&outer, tree);
    }
}

#[test]
fn what_has_been_applied_survives_a_power_cut() {
    let (before, after) = ("d/gone; f = old; mode (644)", "f = new; mode (600); n/new = text");
    let set = changes(before, after);
    let states =
        Explorer::new().budget(300).explore(&build(Sandbox::memory(), before), |ws, progress| {
            set.apply(ws)?;
            progress.mark();
            Ok(())
        });
    let finished = Vec::from_iter(states.unwrap().filter(|state| state.marks() > 0));
    assert!(!finished.is_empty());
    finished.iter().for_each(|state| assert_tree(state.sandbox(), after));
}

#[cfg(feature = "checkpoint")]
#[test]
fn it_prints_as_a_patch() {
    let mut patch = Vec::new();
    changes(r"f = a\nb\n", r"f = a\nc").patch(&mut patch).unwrap();
    let hunk = "@@ -1,2 +1,2 @@\n a\n-b\n+c\n\\ No newline at end of file\n";
    assert_eq!(
        String::from_utf8(patch).unwrap(),
        format!("diff --git a/f b/f\n--- a/f\n+++ b/f\n{hunk}")
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(23),
        failure_persistence: None,
        ..ProptestConfig::with_cases(300)
    })]

    #[test]
    fn any_changes_are_undone_and_applied_again(tree in strategies::tree(), ops in strategies::ops(0..30)) {
        let ws = build(Sandbox::memory(), "ws/").subdir("ws").unwrap();
        tree.build(&ws).unwrap();
        let before = ws.snapshot().unwrap();
        ops.iter().filter(|op| !matches!(op, Op::WriteAtomic(..))).for_each(|op| drop(op.apply(&ws)));
        // A snapshot fails where a mode shuts the owner out.
        let Ok(after) = ws.snapshot() else { return Ok(()) };
        let set = ChangeSet::new(&before, &after);
        for (set, wanted) in [(set.reversed(), &before), (set.reversed(), &before), (set, &after)] {
            let applied = set.apply(&ws).unwrap();
            prop_assert!(applied.is_complete(), "{:?}", applied);
            prop_assert_eq!(wanted.diff(&ws.snapshot().unwrap()).to_string(), "");
        }
    }
}
