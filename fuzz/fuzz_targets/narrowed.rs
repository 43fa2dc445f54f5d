//! Sequences of operations that try to get round a policy.

#![no_main]

#[path = "../../tests/support/oracle.rs"]
mod oracle;

use beneath::Sandbox;
use beneath::testing::Op;

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Op>)| {
    // Memory is many times faster, so the disk gets a small share of the inputs.
    let owner = if input.0 < 16 { Sandbox::temp().unwrap() } else { Sandbox::memory() };
    oracle::narrowing_holds(&owner, &input.1);
});
