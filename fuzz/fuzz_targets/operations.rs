//! Trees and sequences of operations, against `std::fs` on a twin tree.

#![no_main]

#[path = "../../tests/support/oracle.rs"]
mod oracle;

use beneath::testing::{Op, Tree};

libfuzzer_sys::fuzz_target!(|input: (Tree, Vec<Op>)| {
    oracle::agrees_with_std(&input.0, &input.1, Op::apply);
});
