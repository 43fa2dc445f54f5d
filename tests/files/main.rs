//! The file API, on the real kernel.

#![cfg(all(target_os = "linux", feature = "testing"))]

#[path = "../support/churn.rs"]
mod churn;
#[path = "../support/events.rs"]
mod events;
#[path = "../support/host.rs"]
mod host;
#[path = "../support/oracle.rs"]
mod oracle;

mod audit;
mod cases;
mod contents;
mod errors;
mod generators;
mod handles;
mod host_mounts;
mod limits;
mod listing;
mod mounts;
mod patterns;
mod policy;
mod policy_file;
mod properties;
mod quotas;
mod races;

use beneath::testing::{EscapeDetector, Tree};
use beneath::{ErrorKind, Sandbox};

fn plant(sandbox: &Sandbox, tree: &str) {
    tree.parse::<Tree>().unwrap().build(sandbox).unwrap();
}

/// A temporary sandbox that holds `tree`.
fn planted(tree: &str) -> Sandbox {
    let sandbox = Sandbox::temp().unwrap();
    plant(&sandbox, tree);
    sandbox
}

/// A sandbox that holds `tree`, with the scratch folder `out` beside it.
fn ringed(tree: &str) -> (EscapeDetector, Sandbox) {
    let detector = EscapeDetector::new().unwrap();
    let sandbox = Sandbox::new(detector.root()).unwrap();
    plant(&sandbox, tree);
    (detector, sandbox)
}

/// The kind of error, or `None` for success.
fn failure<T>(result: beneath::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// Asserts that each call fails with the one kind of error.
#[macro_export]
macro_rules! assert_fails {
    ($kind:ident: $($call:expr),+ $(,)?) => {$(
        assert_eq!($crate::failure($call), Some(beneath::ErrorKind::$kind), "{}", stringify!($call));
    )+};
}

/// The paths that a listing gives, sorted and joined by spaces.
fn names(entries: impl Iterator<Item = beneath::Result<beneath::DirEntry>>) -> String {
    let name = |entry: beneath::Result<beneath::DirEntry>| {
        entry.unwrap().path().display().to_string().trim_start_matches("./").to_owned()
    };
    let mut names: Vec<_> = entries.map(name).collect();
    names.sort();
    names.join(" ")
}
