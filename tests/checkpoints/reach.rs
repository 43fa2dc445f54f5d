//! The store is private, and out of a confined command's reach.

use beneath::testing::assert_tree;

use crate::scene::Scene;

const STORES: &str = "home/.local/state/beneath/checkpoints";

#[test]
fn a_store_is_private_whatever_the_umask() {
    let scene = Scene::new("f");
    scene.run(0, "umask 0; mkdir open; beneath checkpoint --root root --store open; beneath checkpoint --root root");
    scene.run(0, "XDG_STATE_HOME=$PWD/state beneath checkpoint --root root");
    let (found, _) =
        scene.run(0, "find open state home/.local -perm /077; find . -name '*.db' | wc -l");
    assert_eq!(found, "3\n");
}

#[test]
fn a_store_that_cannot_be_made_safe_is_refused_and_nothing_is_made() {
    let scene = Scene::new("out -> ../home");
    scene.run(0, "ln -s root in; mkdir used; touch used/notes; chmod 755 used");
    for (store, words) in [
        ("root", "inside the root"),
        ("root/new/store", "inside the root"),
        ("in/store", "inside the root"),
        ("home/../root/store", "inside the root"),
        ("missing/../root/store", "not found"),
        ("root/out/store", "symlink in the root"),
        (".", "root is inside the store"),
        ("used", "other files"),
    ] {
        scene.complains(2, &format!("beneath checkpoint --root root --store {store}"), words);
    }
    scene.complains(2, "beneath checkpoint --root home", "--store");
    assert_tree(&scene.top, "home/; in -> root; root/out -> ../home; used/ (755); used/notes");
}

#[test]
fn no_grant_lets_a_command_at_a_store() {
    let scene = Scene::new("f");
    let top = scene.top.root().display();
    scene.run(
        0,
        "beneath checkpoint --root root; beneath checkpoint --root root --store home/a/store",
    );
    let with_store = "--root root --checkpoint --store home/a/store";
    for (flags, store) in [
        (format!("{with_store} --write home"), "home/a/store".into()),
        (format!("{with_store} --write home"), format!("{STORES}/*")),
        ("--root root --write home".into(), format!("{STORES}/*")),
        ("--root home".into(), format!("{STORES}/*")),
    ] {
        let confined = |script: &str| format!("beneath run {flags} -- sh -c 'cd {top}; {script}'");
        scene.run(0, &confined("touch home/control"));
        let parent = std::path::Path::new(&store).parent().unwrap().display();
        for script in [
            format!("head -c 1 {store}/checkpoints.db"),
            format!("touch {store}/checkpoints.db"),
            format!("mv {parent} home/moved && mv home/moved {parent}"),
        ] {
            scene.run(1, &confined(&script));
            scene.run(0, &script);
        }
    }
    scene.complains(
        125,
        &format!("beneath run {with_store} --read home/a/store -- true"),
        "denies",
    );
    scene.complains(
        125,
        &format!("beneath run {with_store} --read home --tier landlock -- true"),
        "path-rules",
    );
    scene.run(0, &format!("beneath run {with_store} --tier landlock -- true"));
}
