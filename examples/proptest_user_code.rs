//! A property test that finds the bug in `planted_bug/uploads.rs`, and shrinks it.
//!
//! `cargo run --example proptest_user_code --features testing`

#[path = "planted_bug/uploads.rs"]
mod uploads;

use std::process::ExitCode;

use beneath::Sandbox;
use beneath::testing::{EscapeDetector, strategies};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

fn main() -> ExitCode {
    let config = Config {
        cases: 10_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let names = proptest::collection::vec(strategies::hostile_path(), 1..20);
    let result = TestRunner::new(config).run(&(strategies::tree(), names), |(tree, names)| {
        let detector = EscapeDetector::new()?;
        tree.build(&Sandbox::new(detector.root())?)?;
        for name in &names {
            let _ = uploads::store(detector.root(), name.as_ref(), b"upload");
        }
        let changes = detector.changes();
        prop_assert!(changes.is_empty(), "it changed {changes:?}");
        Ok(())
    });

    let Err(TestError::Fail(why, (tree, names))) = result else {
        eprintln!("the planted bug was not found");
        return ExitCode::FAILURE;
    };
    println!("found the planted bug: {why}\nwith the tree:\n{tree}and the uploads: {names:?}");
    ExitCode::SUCCESS
}
