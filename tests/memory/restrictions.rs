//! Snapshots, restores and forks have the authority of their handle and no more.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use beneath::ErrorKind::*;
use beneath::audit::{Outcome, Record, Sink};
use beneath::snapshot::Snapshot;
use beneath::{Access, Operation, Policy, Sandbox};

use crate::support::*;

fn paths_in(snapshot: &Snapshot) -> String {
    let copy = Sandbox::memory();
    copy.restore(snapshot).unwrap();
    listing(&copy)
}

fn skipped(ws: &Sandbox, snapshot: &Snapshot) -> Vec<PathBuf> {
    let mut paths = ws.restore(snapshot).unwrap().skipped().to_vec();
    paths.sort();
    paths
}

#[test]
fn a_snapshot_holds_only_what_the_handle_can_read() {
    for owner in backends() {
        owner.create_dir_all("d/keys").unwrap();
        [".env", "d/f", "d/keys/k"].into_iter().for_each(|path| owner.write(path, "text").unwrap());
        let taken_by = |ws: Sandbox| paths_in(&ws.snapshot().unwrap());
        let under = |policy| taken_by(owner.restrict(policy).unwrap());
        assert_eq!(taken_by(owner.clone()), ".env d d/f d/keys d/keys/k");
        assert_eq!(under(Policy::new().deny(".env").deny("keys/")), "d d/f");
        let unread = |access, path: &Path| access != Access::Read || !path.ends_with("k");
        assert_eq!(under(Policy::new().rule("unread", unread)), ".env d d/f d/keys");
        assert_eq!(taken_by(owner.subdir("d/keys").unwrap()), "k");
    }
    let owner = Sandbox::memory();
    owner.write("locked", "text").unwrap();
    chmod(&owner, "locked", 0);
    assert_eq!(kind(owner.read_only().snapshot()), PermissionDenied);
}

#[test]
fn what_a_snapshot_left_out_survives_a_restore_by_the_owner() {
    for owner in backends() {
        owner.write(".env", "secret").unwrap();
        let partial = owner.restrict(Policy::new().deny(".env")).unwrap().snapshot().unwrap();
        owner.write("new", "").unwrap();
        restore_whole(&owner, &partial);
        assert_eq!(listing(&owner), ".env");
    }
}

#[test]
fn so_it_does_if_it_has_been_moved() {
    for owner in backends() {
        owner.create_dir_all("app/data").unwrap();
        ["app/data/db", "app/.env", "app/f"].iter().for_each(|at| owner.write(at, "x").unwrap());
        let policy = Policy::new().deny("data/").deny(".env");
        let partial = owner.restrict(policy).unwrap().snapshot().unwrap();
        owner.rename("app", "new").unwrap();
        assert_eq!(skipped(&owner, &partial), ["new", "new/.env", "new/data"].map(PathBuf::from));
        assert_eq!(listing(&owner), "app app/f new new/.env new/data new/data/db");
    }
}

#[test]
fn the_list_of_what_is_skipped_does_not_outgrow_a_deep_tree() {
    let owner = Sandbox::memory();
    let agent = owner.restrict(Policy::new().deny(".env")).unwrap();
    let empty = agent.snapshot().unwrap();
    dig(&owner, 5000).write(".env", "").unwrap();
    let skipped = skipped(&agent, &empty);
    assert_eq!((skipped.len(), skipped[2048].as_os_str().len()), (2050, 4095));
}

#[test]
fn a_restore_leaves_what_is_denied_or_protected() {
    for owner in backends() {
        let agent = owner.restrict(Policy::new().deny(".env").protect("*.lock")).unwrap();
        [".env", "a.lock", "gone.lock", "same.lock", "f"]
            .into_iter()
            .for_each(|at| owner.write(at, "old").unwrap());
        let before = owner.snapshot().unwrap();
        owner.create_dir("d").unwrap();
        owner.remove_file("gone.lock").unwrap();
        [".env", "a.lock", "new.lock", "d/.env", "d/f"]
            .into_iter()
            .for_each(|at| owner.write(at, "new").unwrap());
        owner.remove_file("f").unwrap();
        owner.hard_link("a.lock", "f").unwrap();

        let left = [".env", "a.lock", "d", "gone.lock", "new.lock"];
        assert_eq!(skipped(&agent, &before), left.map(PathBuf::from));
        assert_eq!(listing(&owner), ".env a.lock d d/.env f new.lock same.lock");
        let read = |path| owner.read_to_string(path).unwrap();
        assert_eq!([".env", "a.lock", "f"].map(read), ["new", "new", "old"]);
        restore_whole(&owner, &before);
    }
}

#[test]
fn a_made_up_snapshot_opens_no_way_round_a_rule() {
    let forged = Sandbox::memory();
    forged.write("a.lock", "same").unwrap();
    forged.hard_link("a.lock", "b").unwrap();
    forged.symlink("elsewhere", ".git").unwrap();
    for owner in backends() {
        owner.write("a.lock", "same").unwrap();
        chmod(&owner, "a.lock", 0o644);
        let agent = owner.restrict(Policy::new().protect("*.lock").protect(".git/hooks")).unwrap();
        assert_eq!(skipped(&agent, &forged.snapshot().unwrap()), [Path::new(".git")]);
        agent.write("b", "changed").unwrap();
        assert_eq!(owner.read("a.lock").unwrap(), b"same");
    }
}

#[test]
fn read_only_handles_and_quotas_hold() {
    for owner in backends() {
        owner.write("f", [1; 100]).unwrap();
        let before = owner.snapshot().unwrap();
        owner.write("f", "new").unwrap();
        assert_eq!(kind(owner.read_only().restore(&before)), ReadOnly);
        let under = |policy| owner.restrict(policy).unwrap();
        for policy in [Policy::new().max_bytes_written(99), Policy::new().max_file_size(99)] {
            assert_eq!(kind(under(policy).restore(&before)), QuotaExceeded);
        }
        assert_eq!(owner.read("f").unwrap(), b"new");

        owner.remove_file("f").unwrap();
        let error = under(Policy::new().max_entries_created(0)).restore(&before).unwrap_err();
        assert_eq!((error.kind(), error.path()), (QuotaExceeded, Path::new("f")));
        let counted = under(Policy::new().max_bytes_written(100));
        restore_whole(&counted, &before);
        assert_eq!(kind(counted.write("g", "1")), QuotaExceeded);
    }
}

#[test]
fn mounts_are_recorded_and_keep_their_rights() {
    for root in backends() {
        let [rw, ro] = backends();
        let empty = root.snapshot().unwrap();
        root.create_dir("d").unwrap();
        let ws = root.mount("d/rw", rw.clone()).unwrap().mount("ro", ro.read_only()).unwrap();
        [&rw, &ro].into_iter().for_each(|side| side.write("f", "old").unwrap());
        let before = ws.snapshot().unwrap();
        assert_eq!(paths_in(&before), "d d/rw d/rw/f ro ro/f");
        [&rw, &ro].into_iter().for_each(|side| side.write("f", "new").unwrap());

        assert_eq!(skipped(&ws, &before), [Path::new("ro/f")]);
        assert_eq!(skipped(&ws, &empty), ["d", "d/rw", "ro"].map(PathBuf::from));
        assert_eq!([&rw, &ro].map(|side| side.read_to_string("f").unwrap()), ["old", "new"]);
    }
}

#[test]
fn a_mount_is_not_taken_for_what_it_hides_nor_for_another() {
    for root in backends() {
        let [one, two] = backends();
        root.create_dir("d").unwrap();
        for (ws, path) in [(&root, "d/own"), (&one, "one"), (&two, "two")] {
            ws.write(path, "").unwrap();
        }
        let mounted = |other: &Sandbox| root.mount("d", other.clone()).unwrap();
        let views = [root.clone(), mounted(&one), mounted(&two)];
        for (taken, restored) in [(0, 1), (1, 0), (1, 2)] {
            let snapshot = views[taken].snapshot().unwrap();
            assert_eq!(skipped(&views[restored], &snapshot), [Path::new("d")]);
            assert_eq!([&root, &one, &two].map(listing), ["d d/own", "one", "two"]);
        }
    }
}

#[derive(Default)]
struct Heard(Mutex<Vec<(String, Outcome)>>);

impl Sink for Heard {
    fn record(&self, record: &Record) -> std::io::Result<()> {
        assert_eq!(record.operation(), Operation::Restore);
        self.0.lock().unwrap().push((record.path().display().to_string(), record.outcome()));
        Ok(())
    }
}

#[test]
fn sinks_hear_of_each_entry_that_is_changed_or_skipped() {
    use Outcome::{Done, Refused};
    for owner in backends() {
        ["a", "b", "same"].into_iter().for_each(|name| owner.write(name, "old").unwrap());
        let before = owner.snapshot().unwrap();
        ["a", "b", "new"].into_iter().for_each(|name| owner.write(name, "new").unwrap());
        let heard = Arc::new(Heard::default());
        let audited = owner.audit(heard.clone()).unwrap();
        audited.restrict(Policy::new().protect("b")).unwrap().restore(&before).unwrap();
        audited.restore(&before).unwrap();
        let expected =
            [("new", Done), ("a", Done), ("b", Refused), (".", Done), ("b", Done), (".", Done)];
        assert_eq!(*heard.0.lock().unwrap(), expected.map(|(path, how)| (path.to_owned(), how)));
    }
}

#[test]
fn a_fork_keeps_every_restriction() {
    let owner = Sandbox::memory();
    owner.create_dir("d").unwrap();
    ["top", "d/.env"].into_iter().for_each(|path| owner.write(path, "secret").unwrap());
    let policy = Policy::new().deny(".env").max_bytes_written(4);
    let agent = owner.subdir("d").unwrap().restrict(policy).unwrap();
    let fork = agent.fork().unwrap();
    assert_eq!(kind(fork.read(".env")), PolicyDenied);
    assert_eq!(kind(fork.read("../top")), PathEscapesSandbox);
    fork.write("f", "four").unwrap();
    assert_eq!(kind(agent.fork().unwrap().write("f", "1")), QuotaExceeded);
    assert_eq!(kind(owner.read_only().fork().unwrap().write("f", "")), ReadOnly);

    let disk = Sandbox::temp().unwrap();
    assert_eq!(kind(owner.mount("m", disk.clone()).unwrap().fork()), Unsupported);
    let mounted = owner.mount("m", disk.read_only()).unwrap();
    let fork = mounted.mount("alias", owner.subdir("d").unwrap()).unwrap().fork().unwrap();
    fork.write("alias/f", "").unwrap();
    assert_eq!([&fork, &owner].map(|ws| ws.try_exists("d/f").unwrap()), [true, false]);
    assert_eq!(kind(fork.write("m/f", "")), ReadOnly);
}
