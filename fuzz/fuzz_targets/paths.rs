//! Any bytes as a path, through every operation, against `std::fs` and the kernel's own answer.

#![no_main]

#[path = "../../tests/support/oracle.rs"]
mod oracle;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use beneath::testing::{Op, Tree};

const TREE: &str = "f = x; d/f; d/up -> ..; in -> d/; out -> ../out; new -> d/new; loop -> loop";

libfuzzer_sys::fuzz_target!(|path: &[u8]| {
    // An absolute path would name the host's own files, and the oracle makes its own.
    if path.starts_with(b"/") || path.len() > 1024 {
        return;
    }
    let ops = Op::all_on(OsStr::from_bytes(path), "f");
    oracle::agrees_with_std(&TREE.parse::<Tree>().unwrap(), &ops, Op::apply);
});
