//! What `Sandbox::memory` promises beyond agreeing with the kernel.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::{Duration, SystemTime};

use beneath::ErrorKind::*;
use beneath::{OpenOptions, Sandbox};

use crate::support::*;

#[test]
fn links_share_an_inode_and_are_counted() {
    let ws = Sandbox::memory();
    ws.create_dir_all("d/e/f").unwrap();
    ws.write("a", "one").unwrap();
    ws.hard_link("a", "d/b").unwrap();
    ws.symlink("../a", "d/l").unwrap();
    ws.write("d/l", "two").unwrap();
    assert_eq!(ws.read("d/b").unwrap(), b"two");

    let nlink = |path| ws.metadata(path).unwrap().nlink();
    assert_eq!(["a", ".", "d", "d/e"].map(nlink), [2, 3, 3, 3]);
    ws.rename("d/e", "e").unwrap();
    ws.rename("e/f", "f").unwrap();
    ws.remove_file("d/b").unwrap();
    assert_eq!(["a", ".", "d", "e", "f"].map(nlink), [1, 5, 2, 2, 2]);
}

#[test]
fn modes_bind_the_owner_and_errors_come_in_the_kernels_order() {
    let ws = Sandbox::memory();
    ws.create_dir_all("d/sub").unwrap();
    ws.write("d/f", "").unwrap();
    assert_eq!([mode(&ws, "d"), mode(&ws, "d/f")], [0o755, 0o644]);
    assert_eq!(kind(ws.rename("d", "d/sub/x")), InvalidInput);
    assert_eq!(kind(ws.rename("d/f", "d")), DirectoryNotEmpty);
    assert_eq!(kind(ws.write("x".repeat(256), "")), InvalidPath);
    ws.write("x".repeat(255), "").unwrap();

    chmod(&ws, "d", 0o555);
    assert_eq!(kind(ws.create_dir("d/sub")), AlreadyExists);
    assert_eq!(kind(ws.create_dir("d/new")), PermissionDenied);
    assert_eq!(kind(ws.remove_file("d/missing")), NotFound);
    assert_eq!(kind(ws.remove_file("d/sub")), PermissionDenied);
    ws.rename("d/f", "d/f").unwrap();
    chmod(&ws, "d", 0o600);
    assert_eq!(kind(ws.read("d/missing")), PermissionDenied);
    assert_eq!(ws.read_dir("d").unwrap().count(), 2);
}

#[test]
fn an_unlinked_file_lives_and_takes_room_until_it_is_closed() {
    let ws = Sandbox::memory_with_limit(10_000);
    ws.write("a", [7; 6000]).unwrap();
    let mut file = ws.open("a").unwrap();
    ws.remove_file("a").unwrap();
    assert_eq!(file.metadata().unwrap().nlink(), 0);
    assert_eq!(kind(ws.write("b", [0; 6000])), StorageFull);
    assert_eq!(io::copy(&mut file, &mut io::sink()).unwrap(), 6000);
    drop(file);
    ws.write("b", [0; 6000]).unwrap();
}

#[test]
fn nothing_can_be_made_in_a_removed_directory() {
    let ws = Sandbox::memory();
    ws.create_dir("d").unwrap();
    let gone = ws.subdir("d").unwrap();
    ws.remove_dir("d").unwrap();
    assert_eq!(kind(gone.write("f", "")), NotFound);
    assert_eq!(kind(gone.write_atomic("f", "")), NotFound);
    assert_eq!(gone.read_dir(".").unwrap().count(), 0);
}

#[test]
fn names_count_towards_the_limit() {
    let ws = Sandbox::memory_with_limit(10 * 512);
    let made = (0..100).take_while(|n| ws.create_dir(n.to_string()).is_ok()).count();
    assert_eq!(made, 10);
    assert_eq!(kind(ws.write("f", "")), StorageFull);
    ws.rename("0", "renamed").unwrap();
    ws.remove_dir("renamed").unwrap();
    ws.write("f", "").unwrap();
    assert_eq!(kind(ws.hard_link("f", "g")), StorageFull);
}

#[test]
fn holes_are_free_and_read_as_zeros() {
    let ws = Sandbox::memory_with_limit(16 << 10);
    let mut file =
        ws.open_with("f", OpenOptions::new().read(true).write(true).create(true)).unwrap();
    file.seek(SeekFrom::Start((1 << 40) - 2)).unwrap();
    file.write_all(b"abcd").unwrap();
    file.set_len((1 << 40) + 1).unwrap();
    file.set_len((1 << 40) + 3).unwrap();
    let mut tail = Vec::new();
    file.seek(SeekFrom::End(-7)).unwrap();
    file.read_to_end(&mut tail).unwrap();
    assert_eq!(tail, b"\0\0abc\0\0");
    assert_eq!(kind(ws.read("f")), FileTooLarge);

    file.seek(SeekFrom::Start(i64::MAX as u64)).unwrap();
    assert_eq!(file.write(b"x").unwrap_err().kind(), io::ErrorKind::InvalidInput);
    assert_eq!(file.seek(SeekFrom::Current(1)).unwrap_err().kind(), io::ErrorKind::InvalidInput);
}

#[test]
fn the_same_steps_give_the_same_order_times_and_numbers() {
    let run = || {
        let ws = Sandbox::memory();
        ["b", "c", "a"].iter().for_each(|name| ws.write(name, name).unwrap());
        let describe = |entry: beneath::DirEntry| {
            let found = entry.metadata().unwrap();
            (entry.file_name().to_owned(), found.ino(), found.modified().unwrap())
        };
        ws.read_dir(".").unwrap().map(Result::unwrap).map(describe).collect::<Vec<_>>()
    };
    let seen = run();
    assert_eq!(seen, run());
    assert_eq!(seen.iter().map(|entry| &entry.0).collect::<Vec<_>>(), ["a", "b", "c"]);
    assert!(seen[1].2 < seen[2].2 && seen[2].2 < seen[0].2);
}

#[test]
fn files_of_two_volumes_are_never_the_same_file() {
    let (one, two) = (Sandbox::memory(), Sandbox::memory());
    one.write("f", "one").unwrap();
    two.write("f", "two").unwrap();
    let both = one.mount("two", two).unwrap();
    assert_eq!(both.metadata("f").unwrap().ino(), both.metadata("two/f").unwrap().ino());
    both.copy("f", "two/f").unwrap();
    assert_eq!(kind(both.copy("f", "f")), InvalidInput);
    assert_eq!(listing(&both), "f two two/f");
}

#[test]
fn ten_thousand_levels_drop_on_a_small_stack() {
    on_small_stack(|| {
        let ws = Sandbox::memory();
        dig(&ws, 10_000).write("f", "").unwrap();
        assert_eq!(ws.walk(".").unwrap().map(Result::unwrap).count(), 10_001);
    });
}

#[test]
fn the_clock_dates_changes_after_it_is_set_or_advanced() {
    let ws = Sandbox::memory();
    let clock = ws.clock().unwrap();
    let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    clock.set(at(1000));
    ws.create_dir("early").unwrap();
    clock.advance(Duration::from_secs(60));
    assert_eq!(clock.now(), at(1061));
    ws.create_dir("late").unwrap();
    let modified = ["early", "late"].map(|name| ws.metadata(name).unwrap().modified().unwrap());
    assert_eq!(modified, [at(1001), at(1062)]);
}
