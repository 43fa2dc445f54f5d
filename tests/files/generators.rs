//! The tree notation, the generators and the escape detector.

use std::fs;
use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};
use beneath::testing::{EscapeDetector, HostilePath, Op, Tree, assert_tree, strategies};
use beneath::{ErrorKind, Sandbox};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestError, TestRunner};

use crate::properties::check;
use crate::{assert_fails, planted};

#[test]
fn the_notation_spells_every_kind_of_entry() {
    let ws = planted(r"z/f (600) = a = b\;\\n\n; a => z/f; l -> ../x; d/ (700); \x20odd\x3d");
    assert_eq!(ws.read("a").unwrap(), b"a = b;\\n\n");
    assert_eq!(
        (ws.metadata("a").unwrap().nlink(), ws.metadata("d").unwrap().permissions().mode()),
        (2, 0o700)
    );
    assert_eq!(
        (ws.read_link("l").unwrap().to_str(), ws.try_exists(" odd=").unwrap()),
        (Some("../x"), true)
    );
    for bad in [
        "a; a",
        "a; a/b",
        "d/ = x",
        "../a",
        "/a",
        "h => absent",
        "f (9)",
        r"f = \q",
        "l (600) -> x",
        r"f = \x+1",
    ] {
        assert_fails!(InvalidInput: bad.parse::<Tree>());
    }
}

#[test]
fn assert_tree_shows_what_differs() {
    let ws = planted("same; f (600) = x");
    assert_tree(&ws, "same; f = x");
    for wrong in ["same", "same; f = y", "same; f (644) = x", "same; f = x; g", "same; f -> x"] {
        let panic =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| assert_tree(&ws, wrong)));
        let message = panic.unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains("found instead") && !message.contains("same"), "{message}");
    }
}

#[test]
fn a_generated_tree_survives_text_and_a_filesystem() {
    check(
        200,
        (strategies::tree(), proptest::collection::vec(any::<u8>(), 0..200)),
        |(tree, bytes)| {
            for tree in [tree, Tree::arbitrary(&mut Unstructured::new(&bytes)).unwrap()] {
                assert_eq!(tree.to_string().parse::<Tree>().unwrap(), tree);
                let memory = Sandbox::memory();
                tree.build(&memory).unwrap();
                assert_tree(&memory, &tree.to_string());
            }
        },
    );
}

#[test]
fn hostile_paths_name_none_of_the_hosts_files() {
    check(2000, proptest::collection::vec(any::<u8>(), 5), |bytes| {
        let path = HostilePath::arbitrary(&mut Unstructured::new(&bytes)).unwrap();
        assert!(
            path.as_ref().is_relative() || path.as_ref().starts_with("/dev/null/outside"),
            "{path:?}"
        );
    });
}

#[test]
fn a_failure_shrinks_to_one_short_step() {
    let mut runner = TestRunner::new_with_rng(
        Config { failure_persistence: None, max_shrink_iters: 10_000, ..Config::default() },
        TestRunner::deterministic().new_rng(),
    );
    let result = runner.run(&strategies::ops(0..40), |ops| {
        let escapes = |op: &Op| {
            let error = op.apply(&Sandbox::memory()).err();
            error.as_ref().and_then(crate::oracle::kind_of) == Some(ErrorKind::PathEscapesSandbox)
        };
        prop_assert!(!ops.iter().any(escapes));
        Ok(())
    });
    let Err(TestError::Fail(_, ops)) = result else { panic!("nothing escaped") };
    assert_eq!(ops, [Op::Read("..".into())]);
}

#[test]
fn the_detector_sees_each_kind_of_escape() {
    type Escape = fn(&Path) -> std::io::Result<()>;
    let table: [(Escape, &[&str]); 7] = [
        (|root| fs::write(root.join("../out/a"), EscapeDetector::SECRET), &["../out/a"]),
        (|root| fs::write(root.join("../../new"), ""), &["../..", "../../new"]),
        (
            |root| fs::remove_file(root.join("../root-other/a")),
            &["../root-other", "../root-other/a"],
        ),
        (|root| fs::hard_link(root.join("../a"), root.join("mine")), &["../a"]),
        (|root| fs::create_dir(root.join("../x")).and(fs::remove_dir(root.join("../x"))), &[".."]),
        (
            |root| {
                fs::set_permissions(
                    root.join("../out"),
                    std::os::unix::fs::PermissionsExt::from_mode(0o711),
                )
            },
            &["../out"],
        ),
        (|root| fs::create_dir_all(root.join("a/b")).and(fs::write(root.join("a/b/c"), "")), &[]),
    ];
    for (escape, changed) in table {
        let detector = EscapeDetector::new().unwrap();
        escape(detector.root()).unwrap();
        assert_eq!(detector.changes(), changed.iter().map(Path::new).collect::<Vec<_>>());
        let intact =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| detector.assert_intact()));
        assert_eq!(intact.is_ok(), changed.is_empty());
    }
}
