//! Crash and race exploration: the two tools, a real engine under one, and this crate under the other.

#![cfg(feature = "testing")]

#[cfg(target_os = "linux")]
#[path = "../support/host.rs"]
mod host;

mod crash;
mod crash_models;
mod crash_properties;
mod engine;
mod race;
#[cfg(target_os = "linux")]
mod resolver;
mod strings;

use beneath::Sandbox;
use beneath::testing::Tree;

/// A memory sandbox that holds `tree`.
fn planted(tree: &str) -> Sandbox {
    let ws = Sandbox::memory();
    tree.parse::<Tree>().unwrap().build(&ws).unwrap();
    ws
}

fn sync(ws: &Sandbox, path: &str) -> std::io::Result<()> {
    ws.open(path)?.sync_all()
}
