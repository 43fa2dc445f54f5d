//! The versions of the store. `v1.db` and `v2.db` were written once and must never be made anew.

use std::io::{Read, Seek, SeekFrom};
use std::time::{Duration, SystemTime};

use beneath::ErrorKind;
use beneath::testing::assert_tree;
use beneath::testing::crash::Explorer;
use beneath::testing::faults::{Fault, sweep};

use crate::*;

const V1: &[u8] = include_bytes!("v1.db");
const V2: &[u8] = include_bytes!("v2.db");

fn open(ws: &Sandbox, database: &[u8]) -> Checkpoints {
    open_in(ws, &store_with(database)).unwrap()
}

fn store_with(database: &[u8]) -> Sandbox {
    let store = Sandbox::memory();
    store.write(DATABASE, database).unwrap();
    store
}

fn open_in(ws: &Sandbox, store: &Sandbox) -> beneath::Result<Checkpoints> {
    Ok(Checkpoints::with_store(ws, store)?.original_root("/project"))
}

/// Each checkpoint of `v1.db` with the patch from it to an empty tree, which reads its contents.
fn old_checkpoints(store: &Sandbox) -> Vec<(beneath::checkpoint::Checkpoint, Vec<u8>)> {
    let checkpoints = open_in(&Sandbox::memory(), &store.fork().unwrap()).unwrap();
    let with_patch = |checkpoint: beneath::checkpoint::Checkpoint| {
        let mut patch = Vec::new();
        checkpoints.patch(Some(checkpoint.name()), &[], &mut patch).unwrap();
        (checkpoint, patch)
    };
    checkpoints.list().unwrap().into_iter().take(3).map(with_patch).collect()
}

#[test]
fn version_1_of_the_store_is_read_and_added_to() {
    let ws = build(Sandbox::memory(), "target/new = kept");
    let checkpoints = open(&ws, V1);
    assert_eq!(names(&checkpoints), ["first", "2", "before-restore-3"]);
    let first = &checkpoints.list().unwrap()[0];
    assert_eq!((first.entries(), first.bytes()), (9, 600_016));
    assert_eq!(
        first.created().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs(),
        1798276598
    );

    let restored = checkpoints.restore("first", &[]).unwrap();
    assert_eq!(restored.undo().name(), "before-restore-4");
    assert_eq!(restored.skipped(), paths(&["fifo", "socket"]));
    // The same contents must get the same digests as they did then.
    assert_eq!(changes(&checkpoints, "first"), ["Removed fifo", "Removed socket"]);

    let (mut sparse, mut end) = (ws.open("sparse").unwrap(), Vec::new());
    sparse.seek(SeekFrom::Start(599_998)).and_then(|_| sparse.read_to_end(&mut end)).unwrap();
    assert_eq!(end, b"\0\0end");
    ws.remove_file("sparse").unwrap();
    assert_tree(
        &ws,
        r"d/ (750); d/a (640) = text\n; empty/ (755); h => d/a; l -> d/a; target/new = kept; \xff (755) = odd",
    );
    assert_eq!(checkpoints.keep_last(1).unwrap().len(), 2);
    checkpoints.restore("2", &paths(&["d/a"])).unwrap();
    assert_eq!(ws.read("d/a").unwrap(), b"edited\n");
}

#[test]
fn version_1_is_migrated_by_the_first_write_and_survives_a_crash_or_a_failure_in_it() {
    let (ws, store) = (build(Sandbox::memory(), "f = new"), store_with(V1));
    let old = old_checkpoints(&store);
    assert!(old.len() == 3 && old[0].1.windows(6).any(|line| line == b"-text\n"));
    open_in(&ws, &store).unwrap().diff(None, &[]).unwrap();
    assert!(store.read(DATABASE).unwrap() == V1, "reading must leave the store as it is");

    let migrate = |store: &Sandbox| open_in(&ws, store)?.create(Some("new")).map(drop);
    let check = |store: &Sandbox, is_finished: bool| {
        assert!(old_checkpoints(store) == old);
        let (checkpoints, line) =
            (open_in(&ws, store).unwrap(), b"beneath checkpoint store, version 2\n");
        let has_new = names(&checkpoints).len() == 4;
        assert!(has_new || !is_finished);
        assert!(!has_new || store.read(DATABASE).unwrap().starts_with(line));
        checkpoints.create(Some("next")).unwrap();
        assert!(old_checkpoints(store) == old);
        has_new
    };
    let states = Explorer::new().budget(40).explore(&store, |store, progress| {
        migrate(store)?;
        progress.mark();
        Ok(())
    });
    let mut seen = [0; 2];
    for state in states.unwrap() {
        seen[usize::from(check(state.sandbox(), state.marks() > 0))] += 1;
    }
    assert!(seen[0] > 5 && seen[1] > 0, "{seen:?}");
    for run in sweep(Fault::error(std::io::ErrorKind::Other), || store.fork(), migrate) {
        let run = run.unwrap();
        assert!(old_checkpoints(run.sandbox()) == old, "{run:?}");
    }
}

#[test]
#[cfg(all(feature = "cli", target_os = "linux"))]
fn a_kill_at_each_write_of_the_migration_loses_nothing() {
    let (scene, old) = (crate::scene::Scene::new("f = new"), old_checkpoints(&store_with(V1)));
    if !scene.has(&["strace"]) {
        return;
    }
    let migrate = "beneath checkpoint --root root --store store --original-root /project new";
    let mut kills = 0;
    for call in ["pwrite64", "ftruncate", "fdatasync"] {
        for count in 1.. {
            let store = build(scene.top.clone(), "store/ (700)").subdir("store").unwrap();
            store.write(DATABASE, V1).unwrap();
            let kill = format!("strace -f -o /dev/null -e inject={call}:signal=KILL:when={count}");
            let output = scene.shell(&format!("exec {kill} {migrate}")).output().unwrap();
            let store = store_with(&store.read(DATABASE).unwrap());
            assert!(old_checkpoints(&store) == old, "{call} {count}");
            open_in(&Sandbox::memory(), &store).unwrap().create(Some("next")).unwrap();
            scene.top.remove_dir_all("store").unwrap();
            if output.status.success() {
                break;
            }
            assert_eq!(output.status.code(), None, "{output:?}");
            kills += 1;
        }
    }
    assert!(kills > 5, "{kills}");
}

/// `v2.db` has a checkpoint of a tree on disk, a run in it, the undo of that, and a restore of one path.
#[test]
fn version_2_of_the_store_is_read_and_added_to() {
    let ws = Sandbox::memory();
    let checkpoints = open(&ws, V2).original_root("/tmp/project");
    assert_eq!(names(&checkpoints), ["first", "2", "before-undo-3", "before-restore-4"]);
    let all = checkpoints.list().unwrap();
    assert_eq!(Vec::from_iter(all.iter().map(|it| it.is_automatic())), [false, true, true, true]);
    let diff = checkpoints.diff(Some("first"), &paths(&["d/a"])).unwrap();
    assert_eq!(diff.iter().last().unwrap().before().unwrap().owner(), Some((1234, 5678)));

    // Memory has no FIFOs and no ACLs.
    assert_eq!(checkpoints.restore("first", &[]).unwrap().skipped(), paths(&["acl", "fifo"]));
    let start = r"acl (600) = x; d/ (750); d/a (640) = text\n; h => d/a; l -> d/a; \xff = odd";
    assert_tree(&ws, start);
    ws.create_dir("target").unwrap();
    assert!(!changes(&checkpoints, "first").contains(&"Added target".into()));
    assert_eq!(ws.get_xattr("d/a", "user.note").unwrap().unwrap(), b"kept");
    let modified = ws.metadata("d/a").unwrap().modified().unwrap();
    assert_eq!(modified, SystemTime::UNIX_EPOCH + Duration::new(1_000_000_000, 5));

    // The run added `new` and changed `both`, while someone else added `mine` and changed `both` too.
    ["new", "mine", "both"].iter().for_each(|path| ws.write(path, format!("{path}\n")).unwrap());
    let undone = checkpoints.undo(None, &[]).unwrap();
    assert_eq!(undone.changes().to_string(), "removed \"new\": file 644, 4 bytes\n");
    assert_eq!((undone.conflicts(), undone.is_attributed()), (&*paths(&["both"]), true));
    assert!(checkpoints.undo(Some("before-undo-3"), &[]).unwrap().is_complete());
    assert_eq!(ws.read("new").unwrap(), b"new\n");
    ws.remove_file("mine").and(ws.remove_file("new")).unwrap();
    let restored = checkpoints.restore("before-restore-4", &[]).unwrap();
    assert_eq!(restored.changes().to_string(), "added \"mine\": file 644, 5 bytes\n");
}

#[test]
fn a_later_version_of_the_store_or_of_redb_is_refused_and_not_called_damaged() {
    let line = b"beneath checkpoint store, version 2\n";
    assert!(V2.starts_with(line));
    // redb's header has two commit slots, each of which starts with the version of its file format.
    let later = [(&[line.len() - 2][..], b'3', "version 3"), (&[128, 256], 9, "later release")];
    for (offsets, byte, words) in later {
        let mut database = V2.to_vec();
        offsets.iter().for_each(|&at| database[at] = byte);
        let error = open(&Sandbox::memory(), &database).create(None).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(words),
            "{error}"
        );
    }
}
