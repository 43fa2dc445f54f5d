//! The memory backend, against the kernel. Run it as a user other than root, with umask 022.

#![no_main]

#[path = "../../tests/support/oracle.rs"]
mod oracle;

use beneath::testing::{Op, Tree};

libfuzzer_sys::fuzz_target!(
    init: assert!(!rustix::process::geteuid().is_root(), "root ignores modes, and memory does not"),
    |input: (Tree, Vec<Op>)| oracle::memory_agrees_with_disk(&input.0, &input.1)
);
