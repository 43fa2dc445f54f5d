//! Any bytes as an archive, and as the plan of several hostile ones, under the escape detector.

#![no_main]

#[path = "../../tests/archive/build.rs"]
mod build;
#[path = "../../tests/archive/oracle.rs"]
mod oracle;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| oracle::stays_inside(bytes));
