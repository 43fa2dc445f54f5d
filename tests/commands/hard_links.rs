//! What a command leaves behind reaches nothing outside: no shared hard link, and no setuid file.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use beneath::Policy;
use beneath::exec::Tier;

use crate::support::*;

const CHANGES: [&str; 6] = [
    "echo more >> linked",
    "echo new > linked",
    "chmod 700 linked",
    "touch -d '2001-01-01 00:00:00' linked",
    "exec 3< linked; chmod 600 /proc/self/fd/3; chmod 700 /proc/self/fd/3",
    "ln linked second; mv second third; echo more >> third; mv third linked 2> /dev/null || rm third",
];

fn state(path: impl AsRef<Path>) -> (String, u32, bool) {
    let found = fs::metadata(&path).unwrap();
    (get(path), found.mode(), found.mtime() < 1_100_000_000)
}

/// A scene in which `linked` in the root is another name of the secret outside.
fn shared() -> Scene {
    let scene = Scene::new();
    fs::hard_link(&scene.secret, scene.root.join("linked")).unwrap();
    scene
}

#[test]
fn a_change_goes_to_a_private_copy_with_the_broker_or_without() {
    for (tier, script) in tiers().flat_map(|tier| CHANGES.map(|script| (tier, script))) {
        let control = shared();
        let before = state(&control.secret);
        assert!(unconfined(&control.root, script, &[]));
        let changed = state(&control.secret);
        assert_ne!(changed, before, "{script}");

        let scene = shared();
        scene.shell(tier, script).succeeds();
        assert_eq!(state(&scene.secret), before, "{script}");
        assert_eq!(state(scene.root.join("linked")), changed, "{script}");

        let scene = shared();
        scene.shell(tier, script).unguarded().no_broker().succeeds();
        assert_eq!(state(&scene.secret), before, "{script}");
        assert_eq!(state(scene.root.join("linked")), changed, "{script}");

        let scene = shared();
        shell(&scene.sandbox.write_through_hard_links().unwrap(), tier, script).succeeds();
        assert_eq!(state(&scene.secret), changed, "{script}");
    }
}

#[test]
fn names_that_are_all_inside_stay_linked_and_reading_copies_nothing() {
    for tier in tiers() {
        let scene = shared();
        let script =
            "mkdir d; echo 1 > a; ln a d/b; echo 2 >> a; mv d e; echo 3 >> e/b; cat a linked";
        assert_eq!(scene.shell(tier, script).succeeds(), "1\n2\n3\nSECRET");
        assert_eq!(scene.shell(tier, "echo 4 >> a; wc -l < e/b").succeeds(), "4");
        assert_eq!(fs::metadata(&scene.secret).unwrap().nlink(), 2);
    }
}

#[test]
fn a_protected_name_is_not_reached_through_a_writable_one() {
    for tier in tiers() {
        let scene = Scene::new();
        put(scene.root.join("lock"), "locked");
        fs::hard_link(scene.root.join("lock"), scene.root.join("twin")).unwrap();
        let agent = scene.sandbox.restrict(Policy::new().protect("lock")).unwrap();
        assert_eq!(
            shell(&agent, tier, "echo ! >> twin; cat twin lock").succeeds(),
            "locked!\nlocked"
        );
    }
}

#[test]
fn a_shared_file_is_not_changed_by_way_of_the_temporary_directory_or_a_lost_name() {
    for tier in tiers() {
        let scene = shared();
        let message = scene.shell(tier, "ln linked $TMPDIR/out && echo x > $TMPDIR/out").fails();
        assert!(message.to_lowercase().contains("cross-device"), "{message}");
        let lost = "exec 3< linked; rm linked; echo x > /proc/self/fd/3";
        assert!(scene.shell(tier, lost).fails().contains("Permission denied"));
        assert_eq!(get(&scene.secret), "SECRET");
    }
}

#[test]
fn a_command_leaves_no_setuid_or_setgid_file() {
    let special = |path: &Path| fs::metadata(path).unwrap().mode() & 0o6000;
    let script = "echo > new; chmod 6755 new; cp -p old copy; : >> old; mkdir d; chmod 2755 d";
    let prepared = || {
        let scene = Scene::new();
        put(scene.root.join("old"), "");
        fs::set_permissions(scene.root.join("old"), fs::Permissions::from_mode(0o4755)).unwrap();
        scene
    };
    let modes = |scene: &Scene| ["new", "copy", "old", "d"].map(|it| special(&scene.root.join(it)));
    let control = prepared();
    assert!(unconfined(&control.root, script, &[]));
    assert_eq!(modes(&control), [0o6000, 0o4000, 0o4000, 0o2000]);
    for tier in tiers() {
        let scene = prepared();
        scene.shell(tier, script).succeeds();
        assert_eq!(modes(&scene), [0, 0, 0, 0o2000]);

        let message = scene.shell(tier, "chmod 4755 new").unguarded().no_broker().fails();
        assert!(message.contains("not permitted"), "{message}");
        let create = || crate::probe::confined(&scene.sandbox, tier, "create-setuid made");
        assert!(create().unguarded().no_broker().fails().contains("not permitted"));
        assert!(!scene.root.join("made").exists());
        create().succeeds();
        assert_eq!(special(&scene.root.join("made")), 0);
    }
    let made = control.root.join("made");
    assert!(
        crate::probe::unconfined(&format!("create-setuid {}", made.display()))
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(special(&made), 0o4000);
}

#[test]
fn a_git_hook_is_not_reached_through_a_writable_name() {
    for tier in tiers() {
        let scene = Scene::new();
        let hook = scene.root.join(".git/hooks/pre-commit");
        put(&hook, "true");
        fs::hard_link(&hook, scene.root.join("script")).unwrap();
        assert!(scene.shell(tier, "echo new > script").fails().contains("Permission denied"));
        assert_eq!(get(hook), "true");
    }
}

#[test]
fn a_command_cannot_cut_a_file_off_from_its_own_writer() {
    for tier in tiers() {
        let script = "exec 3>> a; echo 1 >&3; ln a $TMPDIR/b; echo 2 >> a; echo 3 >&3; cat a";
        assert_eq!(Scene::new().shell(tier, script).succeeds(), "1\n2\n3");
    }
}

#[test]
fn two_sandboxes_that_copy_one_file_at_once_lose_no_append() {
    // Each sandbox needs a process of its own, since those of one process share their name locks.
    if let Some(root) = role() {
        let script = ": > ready$$$1; until [ $(ls | grep -c ready) = 4 ]; do :; done
            for n in $(seq 400); do echo >> $n; done";
        let sandbox = beneath::Sandbox::new(root).unwrap();
        sandbox.shell(script).arg(std::process::id().to_string()).succeeds();
        return;
    }
    for tier in tiers().take(1) {
        let scene = Scene::new();
        let link = "for n in $(seq 400); do : > $1/$n; ln $1/$n $n; done";
        assert!(unconfined(&scene.root, link, &[&scene.outside]));
        let start = |_| rerun(&scene.root).stdout(std::process::Stdio::null()).spawn().unwrap();
        assert_eq!([(); 4].map(start).map(|mut it| it.wait().unwrap().success()), [true; 4]);
        assert_eq!(scene.shell(tier, "cat * | wc -l").succeeds(), "1600");
    }
}

#[test]
fn a_later_file_is_not_taken_for_the_private_copy() {
    for tier in tiers() {
        let scene = shared();
        let script = "exec 3< linked; chmod 640 /proc/self/fd/3; rm linked; echo new > linked
            echo x > /proc/self/fd/3; cat linked";
        assert_eq!(scene.shell(tier, script).succeeds(), "new");
        assert_eq!(get(&scene.secret), "SECRET");
    }
}

#[test]
fn a_shared_file_that_is_being_written_outside_is_copied_at_once() {
    for tier in tiers() {
        let scene = shared();
        (0..500).for_each(|n| put(scene.root.join(format!("pad/{n}")), ""));
        let log = fs::File::options().append(true).open(&scene.secret).unwrap();
        let write = || {
            std::io::Write::write_all(&mut &log, b".").unwrap();
            std::thread::sleep(std::time::Duration::from_micros(100));
        };
        crate::churn::during(write, || drop(scene.shell(tier, "echo mine >> linked").succeeds()));
        assert!(!get(&scene.secret).contains("mine"));
    }
}

#[test]
fn a_copy_gives_no_right_that_the_original_did_not() {
    if !is_root() {
        return say_not_run("only root can make another user's file");
    }
    for tier in tiers() {
        let scene = shared();
        std::os::unix::fs::chown(&scene.secret, Some(54_321), None).unwrap();
        fs::set_permissions(&scene.secret, fs::Permissions::from_mode(0o466)).unwrap();
        assert!(scene.shell(tier, "chmod 600 linked").fails().contains("not permitted"));
        assert_eq!(fs::metadata(&scene.secret).unwrap().nlink(), 2);
        assert_eq!(scene.shell(tier, "echo new > linked; cat linked").succeeds(), "new");
    }
}

#[test]
fn without_the_broker_what_cannot_be_copied_cannot_be_changed() {
    if !has(Tier::Namespaces) {
        return;
    }
    let scene = Scene::new();
    let run = |script: &str| scene.shell(Tier::Namespaces, script).unguarded().no_broker().clone();
    let deep = "d/".repeat(100);
    assert!(unconfined(
        &scene.root,
        &format!("mkdir -p {deep}; mkfifo $1/p; ln $1/p p"),
        &[&scene.outside]
    ));
    let refusal = run("chmod 666 p").is_refused(beneath::ErrorKind::HardLinkRefused);
    assert!(refusal.contains("FIFO"), "{refusal}");
    fs::remove_file(scene.root.join("p")).unwrap();
    // The scan gives up on a directory that is too deep, as it does on one that it may not read.
    assert!(run(&format!("touch {deep}f")).fails().contains("Read-only"));
    run("touch d/f").succeeds();
}
