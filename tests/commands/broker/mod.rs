//! The broker, in both tiers.

mod fidelity;
mod git;
mod hostile;
pub(crate) mod probes;
mod reports;
mod rules;

use beneath::exec::{Command, Tier};
use beneath::{Policy, Sandbox};

use crate::support::*;

/// A root that holds `.env`, which is denied, `lock`, which is protected, and `plain`.
fn guarded() -> (Scene, Sandbox) {
    let scene = Scene::new();
    for (file, text) in [(".env", "SECRET"), ("lock", "locked"), ("plain", "plain")] {
        put(scene.root.join(file), text);
    }
    let agent = scene.sandbox.restrict(Policy::new().deny(".env").protect("lock")).unwrap();
    (scene, agent)
}

/// Runs one of [`probes`].
fn probe(sandbox: &Sandbox, tier: Tier, request: &str) -> Command {
    let mut command = crate::probe::confined(sandbox, tier, &format!("broker {request}"));
    command.timeout(std::time::Duration::from_secs(600));
    command
}

/// How many times to try a race. `BENEATH_RACE_ROUNDS` asks for more.
fn rounds(default: usize) -> usize {
    std::env::var("BENEATH_RACE_ROUNDS").map_or(default, |text| text.parse().unwrap())
}
