//! What a checkpoint holds, and what a diff and a restore make of it.

use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use beneath::testing::{assert_tree, strategies};
use beneath::{ErrorKind, OpenOptions, Permissions};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::*;

/// The store's chunk.
const CHUNK: usize = 252 << 10;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(16),
        failure_persistence: None,
        ..ProptestConfig::with_cases(24)
    })]

    #[test]
    fn a_checkpoint_agrees_with_a_snapshot_after_any_operations(
        tree in strategies::tree(),
        ops in strategies::ops(0..30),
    ) {
        for outer in [Sandbox::memory(), Sandbox::temp().unwrap()] {
            let ws = build(outer, "ws/").subdir("ws").unwrap();
            tree.build(&ws).unwrap();
            let (checkpoints, before) = (checkpoints_of(&ws), ws.snapshot().unwrap());
            checkpoints.create(Some("start")).unwrap();
            ops.iter().for_each(|op| drop(op.apply(&ws)));
            // A snapshot fails where a mode shuts the owner out.
            let Ok(after) = ws.snapshot() else { continue };

            let diff = checkpoints.diff(None, &[]).unwrap();
            prop_assert_eq!(diff.to_string(), before.diff(&after).to_string());
            let restored = checkpoints.restore("start", &[]).unwrap();
            prop_assert_eq!(before.diff(&ws.snapshot().unwrap()).to_string(), "");
            checkpoints.restore(restored.undo().name(), &[]).unwrap();
            prop_assert_eq!(after.diff(&ws.snapshot().unwrap()).to_string(), "");
        }
    }
}

#[test]
fn contents_come_back_at_each_length_and_with_zeros_anywhere() {
    let with_zeros = |len, zeros: std::ops::Range<usize>| {
        let mut bytes = vec![7; len];
        bytes[zeros].fill(0);
        bytes
    };
    let files = [
        vec![],
        vec![0; 5000],
        vec![0; CHUNK + 1],
        noise(1, CHUNK),
        with_zeros(CHUNK + 1, 0..0),
        with_zeros(20_000, 100..12_300),
        with_zeros(20_000, 9_000..20_000),
        with_zeros(3 * CHUNK, CHUNK - 10..2 * CHUNK + 10),
    ];
    let ws = Sandbox::temp().unwrap();
    files.iter().enumerate().for_each(|(n, bytes)| ws.write(n.to_string(), bytes).unwrap());
    let checkpoints = checkpoints_of(&ws);
    checkpoints.create(Some("start")).unwrap();
    // Old bytes must not show through where zeros belong.
    for extra in [0, 9000] {
        for (n, bytes) in files.iter().enumerate() {
            ws.write(n.to_string(), vec![9; bytes.len() + extra]).unwrap();
        }
        checkpoints.restore("start", &[]).unwrap();
        for (n, bytes) in files.iter().enumerate() {
            assert!(ws.read(n.to_string()).unwrap() == *bytes, "file {n}");
        }
    }
}

#[test]
fn a_sparse_file_of_a_terabyte_stays_sparse() {
    let ws = Sandbox::temp().unwrap();
    let mut file = ws.create("image").unwrap();
    file.set_len(1 << 40).unwrap();
    file.seek(SeekFrom::Start(1 << 39)).and_then(|_| file.write_all(b"middle")).unwrap();
    let checkpoints = checkpoints_of(&ws);
    assert_eq!(checkpoints.create(Some("start")).unwrap().bytes(), 1 << 40);
    ws.remove_file("image").unwrap();
    checkpoints.restore("start", &[]).unwrap();

    let found = std::fs::metadata(ws.root().join("image")).unwrap();
    assert!(found.len() == 1 << 40 && found.blocks() < 100, "{found:?}");
    let (mut file, mut middle) = (ws.open("image").unwrap(), [1; 8]);
    file.seek(SeekFrom::Start((1 << 39) - 1)).and_then(|_| file.read_exact(&mut middle)).unwrap();
    assert_eq!(&middle, b"\0middle\0");
}

#[test]
fn a_deep_tree_takes_little_stack() {
    let ws = Sandbox::memory();
    (0..3000)
        .fold(ws.clone(), |dir, _| build(dir, "d/").subdir("d").unwrap())
        .write("f", "x")
        .unwrap();
    let work = move || {
        let (checkpoints, before) = (checkpoints_of(&ws), ws.snapshot().unwrap());
        assert_eq!(checkpoints.create(Some("start")).unwrap().entries(), 3001);
        ws.remove_dir_all("d").unwrap();
        checkpoints.restore("start", &[]).unwrap();
        assert!(before.diff(&ws.snapshot().unwrap()).is_empty());
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn only_a_changed_file_is_read_again_even_if_its_time_was_put_back() {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let ws = build(Sandbox::new(scratch.path()).unwrap(), "same = 0123456789; edited = old");
    let read = Arc::new(Mutex::new(0));
    let seen = Arc::clone(&read);
    let checkpoints = checkpoints_of(&ws).on_progress(move |it| *seen.lock().unwrap() = it.bytes);
    // Until the times are old enough to be trusted.
    std::thread::sleep(Duration::from_millis(100));
    checkpoints.create(Some("start")).unwrap();
    assert_eq!(*read.lock().unwrap(), 13);

    let modified = ws.metadata("edited").unwrap().modified().unwrap();
    let mut file = ws.open_with("edited", OpenOptions::new().write(true)).unwrap();
    file.write_all(b"new").and_then(|()| file.set_modified(modified)).unwrap();
    assert_eq!(changes(&checkpoints, "start"), ["Modified edited"]);
    match rustix::fs::statfs(scratch.path()).unwrap().f_type {
        libc::EXT4_SUPER_MAGIC => assert_eq!(*read.lock().unwrap(), 3),
        _ => host::say_not_run("the count of bytes read, which needs `target` to be on ext4"),
    }
}

#[test]
fn entries_that_shut_their_owner_out_are_saved_and_undone() {
    host::unprivileged(|| {
        let ws = build(Sandbox::temp().unwrap(), "d/ (755); f (644) = old");
        let checkpoints = checkpoints_of(&ws);
        checkpoints.create(Some("start")).unwrap();
        ws.write("d/new", "inner").and(ws.write("f", "new")).unwrap();
        let modes = || ["d", "f"].map(|path| ws.metadata(path).unwrap().permissions().mode());
        ["d/new", "d", "f"]
            .iter()
            .for_each(|path| ws.set_permissions(path, Permissions::from_mode(0)).unwrap());

        let error =
            Checkpoints::with_store(&ws.read_only(), &Sandbox::memory()).unwrap().create(None);
        assert_eq!(error.unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert_eq!(changes(&checkpoints, "start"), ["Permissions d", "Added d/new", "Modified f"]);
        assert_eq!(modes(), [0, 0]);
        let restored = checkpoints.restore("start", &[]).unwrap();
        assert_tree(&ws, "d/ (755); f (644) = old");
        checkpoints.restore(restored.undo().name(), &[]).unwrap();
        assert_eq!(modes(), [0, 0]);
        ["d", "d/new", "f"]
            .iter()
            .for_each(|path| ws.set_permissions(path, Permissions::from_mode(0o700)).unwrap());
        assert_tree(&ws, "d/new = inner; f = new");
    });
}

#[test]
fn some_paths_are_restored_and_the_rest_is_left() {
    let ws = build(
        Sandbox::memory(),
        "a/ (755); a/x = 1; a/y = 1; b/x = 1; gone/ (750); gone/x = 1; gone/y",
    );
    let checkpoints = checkpoints_of(&ws);
    checkpoints.create(Some("start")).unwrap();
    ws.remove_dir_all("gone").unwrap();
    ws.set_permissions("a", Permissions::from_mode(0o700)).unwrap();
    ws.create_dir_all("new/deep").unwrap();
    for path in ["a/x", "a/y", "b/x", "b/z", "new/deep/x", "new/deep/y"] {
        ws.write(path, "2").unwrap();
    }
    let mut chosen = paths(&["./a//x", "b/", "b/x", "gone/x"]);
    chosen.push(ws.root().join("new/deep/x"));
    let diff = checkpoints.diff(None, &chosen).unwrap();
    let changed: Vec<_> = diff.iter().map(|change| change.path()).collect();
    assert_eq!(changed, paths(&["a/x", "b/x", "b/z", "gone", "gone/x", "new/deep/x"]));

    assert!(checkpoints.restore("start", &chosen).unwrap().skipped().is_empty());
    assert_tree(
        &ws,
        "a/ (700); a/x = 1; a/y = 2; b/x = 1; gone/ (750); gone/x = 1; new/deep/y = 2",
    );
}

#[test]
fn a_path_that_cannot_be_restored_changes_nothing() {
    let ws = build(Sandbox::memory(), "f = 1; target/out");
    let checkpoints = checkpoints_of(&ws).exclude("target/");
    checkpoints.create(Some("start")).unwrap();
    ws.write("f", "2").unwrap();
    for (path, kind) in [
        ("typo", ErrorKind::NotFound),
        ("f/x", ErrorKind::NotFound),
        ("target/out", ErrorKind::InvalidInput),
        ("../f", ErrorKind::PathEscapesSandbox),
        ("/elsewhere", ErrorKind::PathEscapesSandbox),
        ("target/../f", ErrorKind::InvalidPath),
        ("", ErrorKind::InvalidPath),
    ] {
        let error = checkpoints.restore("start", &paths(&["f", path])).unwrap_err();
        assert_eq!((error.kind(), error.path().to_str()), (kind, Some(path)));
    }
    assert_tree(&ws, "f = 2; target/out");
    assert_eq!(names(&checkpoints), ["start"]);
}

#[test]
fn names_are_checked_and_numbers_are_not_reused() {
    let checkpoints = checkpoints_of(&Sandbox::memory());
    let create =
        |name| checkpoints.create(name).map(|it| it.name().to_owned()).map_err(|e| e.kind());
    assert_eq!(create(Some("2")), Ok("2".into()));
    assert_eq!(create(None), Ok("3".into()));
    checkpoints.remove("3").unwrap();
    assert_eq!(create(None), Ok("4".into()));
    assert_eq!(create(Some("2")), Err(ErrorKind::AlreadyExists));
    let long = "x".repeat(201);
    for bad in ["", "-x", " x", "a\nb", "\u{1b}[2J", "a\u{202e}b", &long] {
        assert_eq!(create(Some(bad)), Err(ErrorKind::InvalidInput), "{bad:?}");
    }
    let free = "../it's \"cafe\u{301}\" 日本";
    assert_eq!(create(Some(free)), Ok(free.into()));
    assert_eq!(checkpoints.remove("3").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn equal_data_is_stored_once_and_removing_gives_the_space_back() {
    let (ws, store) = (Sandbox::memory(), Sandbox::memory());
    let checkpoints = Checkpoints::with_store(&ws, &store).unwrap();
    let size = || store.metadata(DATABASE).unwrap().len();
    ["a", "b", "c", "d"].iter().for_each(|name| ws.write(name, noise(1, 1 << 20)).unwrap());
    ws.write("text", "a line that repeats\n".repeat(100_000)).unwrap();
    checkpoints.create(Some("large")).unwrap();
    assert!((1 << 20..3 << 20).contains(&size()), "{}", size());

    ["a", "b", "c", "d"].iter().for_each(|name| ws.write(name, name).unwrap());
    checkpoints.create(Some("small")).unwrap();
    checkpoints.create(Some("last")).unwrap();
    let removed = checkpoints.keep_last(1).unwrap();
    assert_eq!(Vec::from_iter(removed.iter().map(|it| it.name())), ["large", "small"]);
    assert!(size() < 300 << 10, "{}", size());
    assert!(contents(&store, "last").unwrap() == Tree::read(&ws).unwrap());
}

#[test]
fn trees_that_share_a_store_keep_their_checkpoints_apart() {
    let (store, [one, two]) =
        (Sandbox::memory(), ["f = 1", "f = 2"].map(|tree| build(Sandbox::temp().unwrap(), tree)));
    let [first, second] = [&one, &two].map(|ws| Checkpoints::with_store(ws, &store).unwrap());
    first.create(Some("start")).unwrap();
    let error = second.restore("start", &[]).unwrap_err();
    assert!(error.to_string().contains("another directory"), "{error}");
    second.create(Some("start")).unwrap();
    assert_eq!(second.keep_last(0).unwrap().len(), 1);
    second.original_root(one.root()).restore("start", &[]).unwrap();
    assert_tree(&two, "f = 1");
}

#[test]
fn a_call_that_is_stopped_leaves_no_trace() {
    let (ws, store) = (build(Sandbox::memory(), "f = old"), Sandbox::memory());
    let checkpoints = Checkpoints::with_store(&ws, &store).unwrap();
    checkpoints.create(Some("start")).unwrap();
    ws.write("f", "new").unwrap();
    let stopped = checkpoints.clone().stop_when(|| true);
    assert!(stopped.create(None).is_err() && stopped.restore("start", &[]).is_err());
    assert_tree(&ws, "f = new");
    assert_eq!(names(&checkpoints), ["start"]);

    assert!(stopped.list().is_ok());
    let held = store.open("checkpoints.lock").unwrap();
    held.try_lock().unwrap();
    assert!(stopped.list().unwrap_err().to_string().contains("stopped"));
}

#[test]
fn threads_take_turns() {
    let checkpoints = checkpoints_of(&build(Sandbox::memory(), "f = x"));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| checkpoints.clone().create(None).unwrap());
        }
    });
    assert_eq!(names(&checkpoints), ["1", "2", "3", "4"]);
}

#[test]
fn a_root_that_cannot_be_listed_is_restored() {
    host::unprivileged(|| {
        let ws = build(Sandbox::temp().unwrap(), "f = old");
        let checkpoints = checkpoints_of(&ws);
        checkpoints.create(Some("start")).unwrap();
        ws.write("f", "new").and(ws.set_permissions(".", Permissions::from_mode(0o300))).unwrap();
        checkpoints.restore("start", &[]).unwrap();
        assert_tree(&ws, "f = old");
    });
}
