//! Bombs meet a limit, and an archive just under it is extracted.

use std::io::{self, Cursor, Read};
use std::path::Path;

use beneath::Sandbox;
use beneath::archive::{ErrorKind, Extractor, Limit, SkipReason};
use beneath::testing::assert_tree;

use crate::build::{self, ZipItem, item, items};
use crate::{extract, piped, skipped, tar};

#[test]
fn each_limit_is_exact() {
    let (files, long) = (items("a = 123; b = 45"), format!("{} = 1", "n".repeat(200)));
    for (limit, needed, archive) in [
        (Limit::Bytes, 5, build::tar(&files)),
        (Limit::Bytes, 5, build::zip(&files)),
        (Limit::Entries, 2, build::tar(&files)),
        (Limit::Entries, 2, build::zip(&files)),
        (Limit::Entries, 2, tar("../a = 1; ../b = 1")),
        (Limit::Entries, 5, tar("a/; a/b/c/d/f = 1")),
        (Limit::HeaderSize, 512 + 200, tar(&format!("{long}; {long}"))),
        (Limit::NameBytes, 8, tar("../a = 1; ../b = 1")),
        (Limit::WindowSize, 1 << 22, piped(&build::tar(&files), "zstd --zstd=wlog=22")),
    ] {
        let with = |value| {
            Extractor::new(&Sandbox::memory()).limit(limit, value).extract(Cursor::new(&archive))
        };
        assert!(with(needed).is_ok() && with(u64::MAX).is_ok(), "{limit:?}: {:?}", with(needed));
        assert_eq!(with(needed - 1).unwrap_err().kind(), ErrorKind::LimitExceeded(limit));
    }
}

#[test]
fn the_xz_window_counts_in_kibibytes() {
    let archive = piped(&tar("f = 1"), "xz --lzma2=dict=4MiB");
    let dir = Sandbox::memory();
    let with =
        |value| Extractor::new(&dir).limit(Limit::WindowSize, value).extract(Cursor::new(&archive));
    assert!(with(4 << 20).is_ok() && with(u64::MAX).is_ok());
    assert_eq!(
        with((4 << 20) - 1024).unwrap_err().kind(),
        ErrorKind::LimitExceeded(Limit::WindowSize)
    );
}

/// Each stream goes on for ever, so only a limit can end it.
#[test]
fn the_defaults_refuse_a_bomb_from_its_header() {
    let header = |flag, size| build::tar_header(&item(flag, "bomb", ""), size);
    let hole =
        build::tar(&[build::pax(&[("GNU.sparse.size", "1099511627776")]), item(b'0', "f", "")]);
    let map = [
        &build::tar(&[build::pax(&[("GNU.sparse.major", "1"), ("GNU.sparse.realsize", "1")])])
            [..1024],
        &header(b'0', 1 << 40),
    ]
    .concat();
    // A frame header that asks for a window of 2 GiB.
    let zstd = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 21 << 3];
    // A stream header, and a block header that asks for a dictionary of 2 GiB.
    let block = [2, 0, 0x21, 1, 38, 0, 0, 0];
    let xz = [&piped(b"", "xz")[..12], &block, &build::crc(&block).to_le_bytes()].concat();
    for (start, limit) in [
        (header(b'0', 1 << 40), Limit::Bytes),
        (header(b'Z', 1 << 40), Limit::Bytes),
        (hole, Limit::Bytes),
        (header(b'L', 1 << 32), Limit::HeaderSize),
        (header(b'x', u64::MAX), Limit::HeaderSize),
        (header(b'g', 0).repeat(3000), Limit::HeaderSize),
        (map, Limit::HeaderSize),
        (zstd, Limit::WindowSize),
        (xz, Limit::WindowSize),
    ] {
        let dir = Sandbox::memory();
        let error = Extractor::new(&dir).extract_stream(start.chain(io::repeat(b'1'))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded(limit), "{error}");
        assert_tree(&dir, "");
    }
}

#[test]
fn endless_bytes_after_a_tar_or_in_a_streamed_zip() {
    for start in [tar("f = 1"), b"PK\x03\x04".into()] {
        let dir = Sandbox::memory();
        let result =
            Extractor::new(&dir).limit(Limit::Bytes, 10).extract_stream(start.chain(io::repeat(0)));
        assert_eq!(result.unwrap_err().kind(), ErrorKind::LimitExceeded(Limit::Bytes));
    }
}

#[test]
fn a_link_cannot_ask_for_hundreds_of_lookups() {
    let dir = Sandbox::memory();
    let archive = tar(&format!("d/; eight -> {0}d; nine -> {0}d/..", "d/../".repeat(8)));
    let too_long = SkipReason::Sandbox(beneath::ErrorKind::InvalidPath);
    assert_eq!(skipped(&extract(&dir, &archive).unwrap()), [("nine", too_long)]);
}

#[test]
fn a_chain_of_long_links_counts_as_the_lookups_that_it_costs() {
    let (down, up) = ("d/".repeat(50), "../".repeat(50));
    let chain = format!("{down}back -> {up}; l -> {down}back");
    let many = |entry: fn(u32) -> String| (0..100).map(entry).collect::<Vec<_>>().join("; ");
    let with = |archive: &str| {
        let dir = Sandbox::memory();
        Extractor::new(&dir).limit(Limit::Entries, 1000).extract(Cursor::new(tar(archive)))
    };
    assert!(with(&format!("{chain}; {}", many(|n| format!("{n}/f = 1")))).is_ok());
    for archive in [
        format!("{chain}; {}", many(|n| format!("l/{n}/f = 1"))),
        format!("{chain}; f = 1; {}", many(|n| format!("{n} => l/f"))),
        format!("{chain}; {}", many(|n| format!("{n} -> l/f"))),
        format!("{}; {chain}", many(|n| format!("{n} -> l/f"))),
    ] {
        assert_eq!(with(&archive).unwrap_err().kind(), ErrorKind::LimitExceeded(Limit::Entries));
    }
}

#[test]
fn overlapping_zip_entries_are_refused_before_anything_is_written() {
    let entry = ZipItem::from(&item(b'0', "a", "data"));
    let twin = ZipItem { name: "b".into(), offset: Some(0), ..entry.clone() };
    // An entry whose data is another entry, header and all.
    let outer = ZipItem::from(&item(b'0', "a", &build::zip(&items("b = data"))[..35]));
    let inner = ZipItem { offset: Some(31), ..twin.clone() };
    for entries in [[entry, twin], [outer, inner]] {
        let dir = Sandbox::memory();
        let error = extract(&dir, &build::zip_of(&entries)).unwrap_err();
        assert_eq!((error.kind(), error.entry()), (ErrorKind::Damaged, Some(Path::new("b"))));
        assert!(error.to_string().contains("overlaps"), "{error}");
        assert_tree(&dir, "");
    }
}

#[test]
fn a_limit_leaves_no_link_that_a_later_archive_could_turn_outward() {
    let deep = "d/".repeat(70);
    let archive = tar(&format!("{deep}; a -> {deep}; z -> a/../secret"));
    let mut stopped = 0;
    for limit in 70..200 {
        let dir = Sandbox::memory();
        let extractor = || Extractor::new(&dir);
        stopped += usize::from(
            extractor().limit(Limit::Entries, limit).extract(Cursor::new(&archive)).is_err(),
        );
        let _ = extractor().extract(Cursor::new(tar("a -> ."))).unwrap();
        assert!(dir.validate_path("z").is_ok(), "{limit}");
    }
    assert!((1..130).contains(&stopped), "{stopped}");
}
