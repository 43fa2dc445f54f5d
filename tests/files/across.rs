//! Renames, copies and hard links between two handles.

use std::io;
use std::sync::{Arc, Mutex};

use beneath::audit::{Record, Sink};
use beneath::testing::{Tree, assert_tree};
use beneath::{Policy, Quota, Sandbox};

use crate::{assert_fails, on_each_backend, planted};

fn side(owner: &Sandbox, name: &str, policy: Policy) -> Sandbox {
    owner.subdir(name).unwrap().restrict(policy).unwrap()
}

#[test]
fn between_plain_handles_they_do_what_they_do_within_one() {
    const TREE: &str = "a/f = 1; a/d/g = 2; a/l -> f; b/f = 3; b/d/; b/full/x";
    let names = ["f", "f/", "d", "d/", "l", "full", "new", "absent/x"];
    for (from, to) in names.into_iter().flat_map(|from| names.map(|to| (from, to))) {
        let (whole_from, whole_to) = (format!("a/{from}"), format!("b/{to}"));
        for kind in 0..3 {
            let [owner, twin] = [(); 2].map(|()| Sandbox::memory());
            [&owner, &twin].into_iter().for_each(|ws| crate::plant(ws, TREE));
            let [a, b] = ["a", "b"].map(|name| owner.subdir(name).unwrap());
            let (ours, theirs) = match kind {
                0 => (a.rename_to(from, &b, to), twin.rename(&whole_from, &whole_to)),
                1 => (a.hard_link_to(from, &b, to), twin.hard_link(&whole_from, &whole_to)),
                _ => {
                    (a.copy_to(from, &b, to).map(drop), twin.copy(&whole_from, &whole_to).map(drop))
                }
            };
            assert_eq!(crate::failure(ours), crate::failure(theirs), "{kind}: {from} to {to}");
            assert_eq!(Tree::read(&owner).unwrap(), Tree::read(&twin).unwrap());
        }
    }
}

#[test]
fn each_end_obeys_its_own_handle() {
    const TREE: &str = "a/denied = 1; a/masked = 2; a/kept = 3; a/f = 4; a/d/denied; a/e/; a/h = 5; a/h2 => a/h; b/kept = 6";
    on_each_backend(TREE, |owner| {
        let policy = Policy::new().deny("denied").mask("masked").protect("kept");
        let (a, b) = (side(&owner, "a", policy.clone()), side(&owner, "b", policy));
        let [free_a, free_b] = ["a", "b"].map(|name| owner.subdir(name).unwrap());
        for name in ["denied", "masked"] {
            assert_fails!(PolicyDenied: a.copy_to(name, &free_b, "x"));
        }
        for name in ["denied", "masked", "kept"] {
            assert_fails!(PolicyDenied:
                a.rename_to(name, &free_b, "x"), a.hard_link_to(name, &free_b, "x"),
                free_a.rename_to("f", &b, name), free_a.hard_link_to("f", &b, name), free_a.copy_to("f", &b, name),
            );
        }
        assert_fails!(PolicyDenied: a.rename_to("d", &free_b, "x"));
        assert_fails!(CrossesDevices: free_a.rename_to("e", &b, "x"), free_a.rename_to("f", &Sandbox::memory(), "x"));
        assert_fails!(ReadOnly: free_a.read_only().rename_to("f", &free_b, "x"), free_a.copy_to("f", &free_b.read_only(), "x"));
        assert_fails!(HardLinkRefused: free_a.no_hard_link_writes().rename_to("h", &free_b, "x"));
        assert_fails!(PathEscapesSandbox: free_a.rename_to("f", &free_b, "../x"), free_a.copy_to("../b/kept", &free_b, "x"));
        assert_tree(&owner, TREE);
        a.rename_to("f", &b, "f").and(a.rename_to("e", &free_b, "e")).unwrap();
        assert_eq!(a.copy_to("kept", &Sandbox::memory(), "x").unwrap(), 1);
    });
}

#[test]
fn a_file_takes_its_size_from_one_quota_to_the_other() {
    on_each_backend("a/f = 12345; a/big = 1234567890; a/d/; b/f = 1", |owner| {
        let (a, b) = (
            side(&owner, "a", Policy::new().max_usage(1 << 20)),
            side(&owner, "b", Policy::new().max_usage(2 * 4096 + 6)),
        );
        assert_eq!(a.rename_to("big", &b, "g").unwrap_err().quota(), Some(Quota::Usage));
        assert_fails!(CrossesDevices: a.hard_link_to("f", &b, "g"), a.rename_to("d", &b, "d"));
        a.rename_to("f", &b, "f").unwrap();
        assert_eq!((a.usage(), b.usage()), (Some(2 * 4096 + 10), Some(4096 + 5)));
        let small = side(&owner, "b", Policy::new().max_file_size(9));
        assert_eq!(a.rename_to("big", &small, "g").unwrap_err().quota(), Some(Quota::FileSize));
    });
}

#[test]
fn the_sinks_of_both_hear_once_with_both_locations() {
    #[derive(Default)]
    struct Heard(Mutex<Vec<Record>>);
    impl Sink for Heard {
        fn record(&self, record: &Record) -> io::Result<()> {
            self.0.lock().unwrap().push(record.clone());
            Ok(())
        }
    }
    let (owner, sinks) = (planted("a/f; b/"), [(); 2].map(|()| Arc::new(Heard::default())));
    let audited =
        |name, index: usize| owner.subdir(name).unwrap().audit(sinks[index].clone()).unwrap();
    audited("a", 0).rename_to("f", &audited("b", 1), "g").unwrap();
    for sink in &sinks {
        let records = sink.0.lock().unwrap();
        let [record] = &**records else { panic!("not one record") };
        assert_eq!(record.location(), Some(&*owner.root().join("a/f")));
        assert_eq!(record.destination_location(), Some(&*owner.root().join("b/g")));
    }
}

#[test]
fn no_move_gives_room_back_twice_or_lifts_a_byte_quota() {
    on_each_backend("t/f = 12345; t/l -> f; t/l2 => t/l; a/d/", |owner| {
        let (t, a) =
            (side(&owner, "t", Policy::new().max_usage(1 << 20)), owner.subdir("a").unwrap());
        let (before, open) = (t.usage(), t.open("f").unwrap());
        assert_fails!(ResourceBusy: t.rename_to("f", &a, "f"));
        assert_fails!(CrossesDevices: t.rename_to("l2", &a, "l"));
        drop(open);
        t.rename_to("f", &owner, "t/f").unwrap();
        assert_eq!(t.usage(), before);
        let small = side(&owner, "t", Policy::new().max_file_size(9));
        assert_fails!(CrossesDevices:
            small.hard_link_to("f", &a, "g"),
            a.rename_to("d", &owner.no_hard_link_writes(), "t/d"),
        );
        t.rename_to("f", &a, "f").unwrap();
    });
}

#[test]
fn the_entry_that_was_checked_is_the_one_that_arrives() {
    let owner = planted("a/; t/");
    let (a, t) = (owner.subdir("a").unwrap(), owner.subdir("t").unwrap().no_escaping_symlinks());
    let swap = || {
        a.write("file", "").and(a.symlink("../../outside", "link")).unwrap();
        a.rename("file", "f").and(a.rename("link", "f")).unwrap();
    };
    crate::churn::during(swap, || {
        let arrives = |_: &usize| a.rename_to("f", &t, "f").is_ok();
        for _ in (0..20_000_000).filter(arrives).take(300) {
            assert!(t.symlink_metadata("f").unwrap().is_file());
        }
    });
}

#[cfg(feature = "exec")]
#[test]
fn a_file_that_is_kept_as_a_stream_stays_counted() {
    let ws = planted("f = 12345").restrict(Policy::new().max_usage(1 << 20)).unwrap();
    let (before, stream) = (ws.usage(), beneath::exec::Stdio::try_from(ws.open("f").unwrap()));
    ws.remove_file("f").unwrap();
    assert_eq!(ws.usage(), before);
    drop(stream.unwrap());
    assert_eq!(ws.usage(), Some(0));
}
