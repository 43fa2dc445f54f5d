//! A harness for code that calls `std::fs` itself. It is meant to fail: it finds the planted bug.

#![no_main]

#[path = "../../examples/planted_bug/uploads.rs"]
mod uploads;

use beneath::Sandbox;
use beneath::testing::{EscapeDetector, HostilePath, Tree};

libfuzzer_sys::fuzz_target!(|input: (Tree, HostilePath)| {
    let (tree, name) = input;
    let detector = EscapeDetector::new().unwrap();
    tree.build(&Sandbox::new(detector.root()).unwrap()).unwrap();
    let _ = uploads::store(detector.root(), name.as_ref(), b"upload");
    detector.assert_intact();
});
