//! Version 1 of the store. `v1.db` was written once and must never be made anew.

use std::io::{Read, Seek, SeekFrom};
use std::time::SystemTime;

use beneath::ErrorKind;
use beneath::testing::assert_tree;

use crate::*;

const V1: &[u8] = include_bytes!("v1.db");

fn open(ws: &Sandbox, database: &[u8]) -> Checkpoints {
    let store = Sandbox::memory();
    store.write(DATABASE, database).unwrap();
    Checkpoints::with_store(ws, &store).unwrap().original_root("/project")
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
    assert_eq!(checkpoints.keep_last(3).unwrap().len(), 1);
    checkpoints.restore("2", &paths(&["d/a"])).unwrap();
    assert_eq!(ws.read("d/a").unwrap(), b"edited\n");
}

#[test]
fn a_later_version_is_refused() {
    let line = b"beneath checkpoint store, version 1\n";
    assert!(V1.starts_with(line));
    let mut later = V1.to_vec();
    later[line.len() - 2] = b'2';
    let error = open(&Sandbox::memory(), &later).create(None).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("version 2"));
}
