//! The cache that a root keeps between runs, and grants whose changes are discarded.

use beneath::exec::{Tier, Toolchain};
use beneath::{ErrorKind, Sandbox};

use crate::support::*;

#[test]
fn a_toolchain_keeps_a_cache_that_only_its_root_reaches() {
    let state = Sandbox::temp().unwrap();
    alone(
        |process| _ = process.env("XDG_STATE_HOME", state.root()),
        || {
            let state = std::env::var("XDG_STATE_HOME").unwrap();
            for tier in tiers() {
                let (scene, other) = (Scene::new(), Scene::new());
                let run = |scene: &Scene, script| {
                    scene.shell(tier, script).toolchain(Toolchain::Go).clone()
                };
                let fill = "mkdir -p $XDG_CACHE_HOME/tool; cd $XDG_CACHE_HOME/tool; echo warm > item; chmod 500 .; echo $PWD/item";
                let item = run(&scene, fill).succeeds();
                assert_eq!(run(&scene, "cat $XDG_CACHE_HOME/tool/item").succeeds(), "warm");
                run(&other, "cat $XDG_CACHE_HOME/tool/item").fails_with("No such file");
                run(&other, "cat $1").arg(&item).fails_with("item");
                run(&other, "echo poison > $1")
                    .arg(&item)
                    .allow_write(&state)
                    .fails_with("Permission denied");
                assert_eq!(run(&scene, "echo $XDG_CACHE_HOME").no_cache().succeeds(), "");
                assert_eq!(scene.shell(tier, "echo $XDG_CACHE_HOME").succeeds(), "");
            }
        },
    );
}

#[test]
fn a_disposable_grant_can_be_changed_and_stays_as_it_was() {
    if !has(Tier::Namespaces) {
        return;
    }
    for tier in tiers() {
        let scene = Scene::new();
        let change = "cd $1 && cat secret && echo new > secret && mkdir made && cat secret && echo > $OLDPWD/kept";
        let output = scene
            .shell(tier, change)
            .arg(&scene.outside)
            .allow_disposable(&scene.outside)
            .succeeds();
        assert_eq!((&*output, names(&scene.root)), ("SECRETnew", vec!["kept".to_owned()]));
        assert_eq!(
            (names(&scene.outside), get(&scene.secret)),
            (vec!["secret".to_owned()], "SECRET".to_owned())
        );

        let mut session = scene.sandbox.session();
        session.defaults().tier(tier);
        session.shell("true").succeeds();
        session.defaults().allow_disposable(&scene.outside);
        session.shell(change).arg(&scene.outside).succeeds();
        assert_eq!(session.shell("cat $1").arg(&scene.secret).succeeds(), "new");
        assert_eq!(get(&scene.secret), "SECRET");

        let overlapping = scene
            .shell(tier, "true")
            .allow_disposable(&scene.top)
            .is_refused(ErrorKind::InvalidInput);
        assert!(overlapping.contains("overlaps"), "{overlapping}");
        scene.shell(tier, change).arg(&scene.outside).allow_write(&scene.outside).succeeds();
        assert_eq!(get(&scene.secret), "new\n");
    }
}
