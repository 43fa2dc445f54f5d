//! `beneath cache`.

use std::fs;

use crate::{Finish, Scene};

/// The first column of each line that `beneath cache` prints.
fn listed(scene: &Scene) -> Vec<String> {
    let outcome = scene.beneath("cache").finish().complains(0, "");
    outcome.out.lines().map(|line| line.split('\t').next().unwrap().to_owned()).collect()
}

#[test]
fn caches_are_listed_pruned_and_removed() {
    let scene = Scene::new();
    scene.beneath("cache").finish().expect(0, "");
    // A directory that its owner may not write must not stop the removal.
    let fill =
        "mkdir -p $XDG_CACHE_HOME/tool; cd $XDG_CACHE_HOME/tool; echo warm > item; chmod 500 .";
    for root in ["outside", "root"] {
        let mut run = scene.beneath(&format!("run --root {root} --toolchain go -- sh -c"));
        run.arg(fill).finish().expect(0, "");
    }
    let [outside, root] = ["outside", "root"].map(|name| format!("{:?}", scene.top.join(name)));
    assert_eq!(listed(&scene), [&*outside, &root]);

    fs::remove_dir_all(scene.top.join("outside")).unwrap();
    assert_eq!(listed(&scene), [&format!("{outside} (gone)"), &*root]);
    let pruned = scene.beneath("cache --prune").finish().expect(0, "");
    assert_eq!(pruned.err, format!("beneath: removed the cache of {outside}\n"));
    assert_eq!(listed(&scene), [&*root]);
    scene.shell("--toolchain go", "cat $XDG_CACHE_HOME/tool/item").finish().expect(0, "warm\n");

    scene.beneath("cache --remove root").finish().expect(0, "");
    scene.beneath("cache").finish().expect(0, "");
    let again = scene.beneath("cache --remove root").finish();
    assert!(again.code != Some(0) && again.err.contains("has no cache"), "{again:?}");
}
