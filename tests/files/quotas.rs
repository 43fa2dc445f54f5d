//! Quotas.

use std::io::{Seek, SeekFrom, Write};

use beneath::testing::assert_tree;
use beneath::{ErrorKind, OpenOptions, Policy, Sandbox};

use crate::host::on_every_host;
use crate::oracle::kind_of;
use crate::{assert_fails, planted};

fn limited(tree: &str, policy: Policy) -> Sandbox {
    planted(tree).restrict(policy).unwrap()
}

#[test]
fn a_refused_whole_file_write_leaves_the_old_contents() {
    on_every_host(|_| {
        for policy in [Policy::new().max_bytes_written(4), Policy::new().max_file_size(4)] {
            let ws = limited("f = old; big = 12345; l -> f", policy);
            for path in ["f", "l", "new"] {
                assert_fails!(QuotaExceeded: ws.write(path, "12345"), ws.write_atomic(path, "12345"), ws.copy("big", path));
            }
            assert_tree(&ws, "f = old; big = 12345; l -> f");
            ws.write("l", "1234").unwrap();
        }
    });
}

#[test]
fn bytes_are_shared_by_clones_subdirs_and_open_files() {
    let ws = limited("d/; src = 12", Policy::new().max_bytes_written(10));
    assert_fails!(IsADirectory: ws.write("d", "refunded"));
    ws.clone().write("a", "12").unwrap();
    ws.subdir("d").unwrap().write_atomic("b", "12").unwrap();
    ws.copy("src", "c").unwrap();
    let inner = ws.restrict(Policy::new().max_bytes_written(1)).unwrap();
    assert_fails!(QuotaExceeded: inner.write("e", "12"));
    inner.write("e", "1").unwrap();

    let mut file = ws.create("f").unwrap();
    let error = file.write(b"1234").unwrap_err();
    assert!(error.to_string().ends_with("the quota max_bytes_written = 10"), "{error}");
    assert_eq!(
        (error.kind(), kind_of(&error)),
        (std::io::ErrorKind::QuotaExceeded, Some(ErrorKind::QuotaExceeded))
    );
    file.write_all(b"123").unwrap();
    ws.remove_file("a").unwrap();
    assert_fails!(QuotaExceeded: ws.write("a", "1"));
}

#[test]
fn file_size_holds_through_seeks_appends_and_set_len() {
    let ws = limited("f = 123; old = 12345678", Policy::new().max_file_size(5));
    let mut file = ws.open_with("f", OpenOptions::new().write(true)).unwrap();
    file.seek(SeekFrom::Start(5)).unwrap();
    assert!(file.write(b"x").is_err() && file.set_len(6).is_err());
    let mut log = ws.open_with("f", OpenOptions::new().append(true)).unwrap();
    assert!(log.write(b"456").is_err() && log.write(b"45").is_ok());
    ws.open_with("old", OpenOptions::new().write(true)).unwrap().set_len(7).unwrap();
    assert_tree(&ws, "f = 12345; old = 1234567");
}

#[test]
fn only_entries_that_are_made_count() {
    on_every_host(|_| {
        let ws = limited("f; d/; dangling -> target", Policy::new().max_entries_created(8));
        ws.write("f", "")
            .and(ws.write_atomic("f", ""))
            .and(ws.create_dir_all("d"))
            .and(ws.rename("f", "g"))
            .unwrap();
        assert_fails!(AlreadyExists: ws.create_dir("d"), ws.symlink("x", "g"));
        ws.write("dangling", "").and(ws.write_atomic("2", "")).and(ws.create_dir("3")).unwrap();
        ws.symlink("x", "4").and(ws.hard_link("g", "5")).and(ws.copy("g", "6")).unwrap();
        assert_fails!(QuotaExceeded: ws.create_dir_all("7/8/9"));
        assert_fails!(NotFound: ws.metadata("7"));
        ws.create_dir_all("7/../7/8").unwrap();
        assert_fails!(QuotaExceeded:
            ws.write("9", ""), ws.write_atomic("9", ""), ws.create_dir("9"), ws.symlink("x", "9"),
            ws.hard_link("g", "9"), ws.copy("g", "9"), ws.open_with("9", OpenOptions::new().write(true).create_new(true)),
        );
        ws.write("g", "still writable").unwrap();
    });
}

#[test]
fn quotas_are_exact_under_threads() {
    fn successes(
        policy: Policy,
        attempt: impl Fn(&Sandbox, usize) -> bool + Sync,
    ) -> (usize, Sandbox) {
        let ws = limited("log", policy);
        let count = std::thread::scope(|scope| {
            let run = |thread: usize| (0..200).filter(|n| attempt(&ws, thread * 200 + n)).count();
            let threads: Vec<_> = (0..8).map(|thread| scope.spawn(move || run(thread))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        (count, ws)
    }
    let append = |ws: &Sandbox, _| {
        ws.open_with("log", OpenOptions::new().append(true)).unwrap().write_all(b"123").is_ok()
    };
    for policy in [Policy::new().max_bytes_written(3001), Policy::new().max_file_size(3001)] {
        let (count, ws) = successes(policy, append);
        assert_eq!((count, ws.metadata("log").unwrap().len()), (1000, 3000));
    }
    let (count, ws) = successes(Policy::new().max_entries_created(700), |ws, n| {
        ws.write(n.to_string(), "").is_ok()
    });
    assert_eq!((count, ws.read_dir(".").unwrap().count()), (700, 701));
    let (count, _) = successes(Policy::new().max_entries_created(300), |ws, n| {
        ws.write((n % 200).to_string(), "").is_ok()
    });
    assert_eq!(count, 1600);
}

#[test]
fn an_append_cannot_slip_in_beside_a_whole_file_write() {
    let ws = limited("f", Policy::new().max_file_size(1000));
    let mut log = ws.open_with("f", OpenOptions::new().append(true)).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..2000).for_each(|_| ws.write("f", [0; 1000]).unwrap()));
        while !writer.is_finished() {
            let _ = log.write(&[1; 1000]);
            assert!(log.metadata().unwrap().len() <= 1000);
        }
    });
}
