//! Without the broker, rules hold and commands start in trees that are changing, deep or crowded.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use beneath::exec::{Command, Tier};
use beneath::{ErrorKind, Policy, Sandbox};

use crate::churn::during;
use crate::support::*;

fn guarded(scene: &Scene) -> Sandbox {
    scene.sandbox.restrict(Policy::new().deny("*.env").protect("*.lock")).unwrap()
}

fn run(sandbox: &Sandbox, script: &str) -> Command {
    shell(sandbox, Tier::Namespaces, script).no_broker().clone()
}

#[test]
fn a_busy_tree_launches_and_is_not_hidden() {
    if !has(Tier::Namespaces) {
        return;
    }
    let scene = Scene::new();
    put(scene.root.join("target/.env"), "SECRET");
    put(scene.root.join("target/kept"), "kept");
    let agent = guarded(&scene);
    let build = || {
        for directory in ["t", "target/t"].map(|directory| scene.root.join(directory)) {
            [".env", "deep/a.lock", "object"].iter().for_each(|name| put(directory.join(name), ""));
            fs::remove_dir_all(directory).unwrap();
        }
    };
    during(build, || {
        for _ in 0..60 {
            assert_eq!(run(&agent, "! cat target/.env && cat target/kept").succeeds(), "kept");
        }
    });
}

#[test]
fn a_build_that_copies_and_deletes_trees_stops_no_launch_and_hides_nothing() {
    if !has(Tier::Namespaces) {
        return;
    }
    let scene = Scene::new();
    put(scene.root.join(".env"), "SECRET");
    put(scene.root.join("target/kept"), "kept");
    let serial = AtomicU64::new(0);
    let build = || {
        let copy = scene.root.join(format!("target/{}", serial.fetch_add(1, Relaxed)));
        (0..40).for_each(|n| put(copy.join(format!("{}/{n}/object", n % 5)), ""));
        fs::remove_dir_all(copy).unwrap();
    };
    during(build, || {
        for _ in 0..30 {
            let output = run(&guarded(&scene), "! cat .env && cat target/kept").output().unwrap();
            assert_eq!((&*output.stdout, output.status.refusals()), (&b"kept"[..], &[][..]));
        }
    });
}

#[test]
fn a_match_too_deep_to_mount_on_is_masked_with_an_ancestor() {
    if !has(Tier::Namespaces) {
        return;
    }
    for (name, depth) in [("d".repeat(250), 20), ("d".into(), 300)] {
        let scene = Scene::new();
        let bottom = (0..depth).fold(scene.sandbox.clone(), |directory, _| {
            directory.create_dir(&name).unwrap();
            directory.subdir(&name).unwrap()
        });
        bottom.write(".env", "SECRET").unwrap();
        put(scene.root.join(&name).join("near"), "near");
        let agent = guarded(&scene);
        assert_eq!(run(&agent, "cat $1/near").arg(&name).succeeds(), "near");
        // No shell is sure to `cd` past `PATH_MAX`, but a link can stand for half of the way.
        let half = vec![&*name; depth / 2].join("/");
        scene.sandbox.symlink(&half, "half").unwrap();
        let steal = |sandbox| run(sandbox, "cat half/$1/.env").arg(&half).clone();
        assert_eq!(steal(&scene.sandbox).succeeds(), "SECRET");
        steal(&agent).is_denied();
    }
}

#[test]
fn a_directory_with_too_many_matches_is_restricted_whole() {
    if !has(Tier::Namespaces) {
        return;
    }
    // Where a crowd is, its kind, what must still work, and what must not.
    let cases = [
        ("src/many", "env", "touch src/new", "cat src/many/7.env || cat src/many/plain"),
        ("src/many", "lock", "touch src/new; cat src/many/plain", "touch src/many/plain"),
        (".", "lock", "cat plain", "touch 7.lock || touch plain"),
    ];
    for (directory, kind, works, denied) in cases {
        let scene = Scene::new();
        let directory = scene.root.join(directory);
        put(scene.root.join("src/.env"), "SECRET");
        put(directory.join("plain"), "");
        (0..2100).for_each(|n| fs::write(directory.join(format!("{n}.{kind}")), "").unwrap());
        let status = run(&guarded(&scene), works).output().unwrap().status;
        let widened: Vec<_> = status.refusals().iter().map(|refusal| refusal.path()).collect();
        assert!(status.success() && widened == [&directory], "{status:?}");
        run(&guarded(&scene), &format!("{denied} || cat src/.env")).is_denied();
        run(&scene.sandbox, denied).succeeds();
    }
}

#[test]
fn a_root_with_too_many_denied_names_is_refused() {
    if !has(Tier::Namespaces) {
        return;
    }
    let scene = Scene::new();
    (0..2100).for_each(|n| fs::write(scene.root.join(format!("{n}.env")), "").unwrap());
    assert!(run(&guarded(&scene), "true").is_refused(ErrorKind::InvalidInput).contains("too many"));
}
