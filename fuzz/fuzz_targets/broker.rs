//! Makes arbitrary path system calls under the broker and on a twin tree without it.

#![no_main]

#[path = "../../tests/support/syscalls.rs"]
mod syscalls;

use beneath::exec::Tier;

/// Set in the confined copy of this program, which makes the calls.
const VARIABLE: &str = "BENEATH_FUZZ_CALLS";

libfuzzer_sys::fuzz_target!(
    init: if std::env::var_os(VARIABLE).is_some() {
        syscalls::run_standard_input();
        std::process::exit(0);
    },
    |input: &[u8]| {
        let program = std::env::current_exe().unwrap();
        let tier = if input.len().is_multiple_of(2) { Tier::Namespaces } else { Tier::Landlock };
        syscalls::assert_the_broker_agrees(input, |sandbox| {
            let mut command = sandbox.command(&program);
            command.tier(tier).allow_read(&program).env(VARIABLE, "1");
            command
        });
    }
);
