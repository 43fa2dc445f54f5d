//! Operations in an overlay give the results that they give in place, and once applied the same tree.

#![no_main]

use beneath::Sandbox;
use beneath::testing::{Op, Tree};

libfuzzer_sys::fuzz_target!(|input: (Tree, Vec<Op>)| {
    let (tree, ops) = input;
    let base = Sandbox::memory();
    tree.build(&base).unwrap();
    let (in_place, overlay, before) =
        (base.fork().unwrap(), base.overlay().unwrap(), base.snapshot().unwrap());
    for op in &ops {
        let [theirs, expected] =
            [&overlay, &in_place].map(|side| op.apply(side).map(drop).map_err(|it| it.kind()));
        assert_eq!(theirs, expected, "{op:?}");
    }
    assert!(before.diff(&base.snapshot().unwrap()).is_empty());
    // No handle can work in a root that its owner may not search.
    let Ok(expected) = in_place.metadata(".").and_then(|_| in_place.snapshot()) else { return };
    let applied = base.apply(&overlay, &[]).unwrap();
    assert!(applied.is_complete(), "{applied:?}");
    assert_eq!(expected.diff(&base.snapshot().unwrap()).to_string(), "");
});
