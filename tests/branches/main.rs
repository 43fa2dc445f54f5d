//! Branches and overlays: changing a private copy, and applying it.

#![cfg(all(target_os = "linux", feature = "cli", feature = "testing"))]

mod apply;
mod cli;
mod git;
#[path = "../support/host.rs"]
mod host;
mod properties;
mod storage;

use std::path::PathBuf;

use beneath::Sandbox;
use beneath::branch::{Branch, Storage};
use beneath::checkpoint::Checkpoints;
use beneath::exec::Tier;
use beneath::snapshot::Applied;
use beneath::testing::Tree;

const STORAGES: [Storage; 2] = [Storage::Overlay, Storage::Copy];
const TIERS: [Tier; 2] = [Tier::Namespaces, Tier::Landlock];

/// A project and its checkpoint store. Dropping it removes the project's branches.
struct Project {
    base: Sandbox,
    checkpoints: Checkpoints,
    scratch: Sandbox,
}

impl Project {
    fn new(tree: &str) -> Self {
        let scratch = Sandbox::temp().unwrap();
        scratch.create_dir("project").unwrap();
        let base = Sandbox::new(scratch.root().join("project")).unwrap();
        tree.parse::<Tree>().unwrap().build(&base).unwrap();
        let checkpoints = Checkpoints::open(&base, scratch.root().join("store")).unwrap();
        Self { base, checkpoints, scratch }
    }

    fn branch(&self, storage: Storage) -> Branch {
        println!("as {storage:?}");
        Branch::open_with(&self.base, "fix", storage).unwrap()
    }

    fn apply(&self, branch: &Branch, paths: &[&str]) -> Applied {
        branch.apply(&self.checkpoints, &to_paths(paths)).unwrap().result().clone()
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        Branch::list(&self.base)
            .into_iter()
            .flatten()
            .for_each(|name| _ = Branch::remove(&self.base, &name));
    }
}

fn to_paths(paths: &[&str]) -> Vec<PathBuf> {
    paths.iter().map(PathBuf::from).collect()
}

#[track_caller]
fn run(command: &mut beneath::exec::Command) -> String {
    let output = command.timeout(std::time::Duration::from_secs(120)).output().unwrap();
    assert!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}
