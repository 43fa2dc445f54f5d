//! Archives with a harmless irregularity, and the real damage that looks most like each.

use std::time::{Duration, UNIX_EPOCH};

use beneath::Sandbox;
use beneath::archive::{CodePage, Error, ErrorKind, Extractor, Limit, Report, SkipReason};
use beneath::testing::assert_tree;

use crate::build::{self, ZipItem, item, items};
use crate::{extract, mode, noise, piped, sh, skipped, tar};

const CODECS: [&str; 4] = ["gzip", "zstd", "xz -0", "bzip2 -1"];

/// Asserts that `archive` gives `tree` with nothing skipped, as a file and as a stream.
#[track_caller]
fn gives(archive: &[u8], tree: &str) -> Sandbox {
    let (file, stream) = (Sandbox::temp().unwrap(), Sandbox::temp().unwrap());
    assert_eq!(skipped(&extract(&file, archive).unwrap()), []);
    assert_eq!(skipped(&Extractor::new(&stream).extract_stream(archive).unwrap()), []);
    assert_tree(&file, tree);
    assert_tree(&stream, tree);
    file
}

#[track_caller]
fn is_damaged(archive: &[u8]) {
    assert_eq!(extract(&Sandbox::memory(), archive).unwrap_err().kind(), ErrorKind::Damaged);
}

/// Overwrites part of the tar header at `start`, and mends its checksum.
fn patch(archive: &mut [u8], start: usize, offset: usize, bytes: &[u8]) {
    let block = &mut archive[start..start + 512];
    block[offset..offset + bytes.len()].copy_from_slice(bytes);
    let mut header = tar::Header::from_byte_slice(block).clone();
    header.set_cksum();
    block.copy_from_slice(header.as_bytes());
}

fn from_windows(name: &[u8], encoding: Option<&str>) -> (Sandbox, Result<Report, Error>) {
    let entry =
        |name| ZipItem { system: 0, attributes: 0, ..ZipItem::from(&item(b'0', name, "1")) };
    let (dir, archive) = (Sandbox::memory(), build::zip_of(&[entry(&b"first"[..]), entry(name)]));
    let code_page = encoding.map(|name| name.parse::<CodePage>().unwrap());
    let extractor = code_page.into_iter().fold(Extractor::new(&dir), Extractor::encoding);
    let result = extractor.extract_stream(&archive[..]);
    (dir, result)
}

#[test]
fn a_name_is_never_split_inside_a_character() {
    for (bytes, encoding, name) in [
        (&b"d\\\x97\\\x92\xe8\x95\\.txt"[..], "shift_jis", "d/予定表.txt"),
        (b"\x95\\", "cp932", "表"),
        (b"\xd5\\.txt", "GBK", "誠.txt"),
        (b"\xa5\\.txt", "big5", "功.txt"),
        (b"caf\x82\\menu", "cp437", "café/menu"),
        (b"\x9b\\l", "cp850", "ø/l"),
    ] {
        let (dir, result) = from_windows(bytes, None);
        assert_eq!(result.unwrap_err().kind(), ErrorKind::NameEncoding);
        assert_tree(&dir, "");
        let (dir, result) = from_windows(bytes, Some(encoding));
        assert_eq!((result.unwrap().entries(), dir.read(name).unwrap()), (2, b"1".into()));
    }
    let error = from_windows(b"\x97", Some("shift_jis")).1.unwrap_err();
    assert!(error.to_string().ends_with("not valid Shift_JIS"), "{error}");
    let (dir, result) = from_windows(b"d\\caf\x82", None);
    assert_eq!((result.unwrap().entries(), dir.read("d/café").unwrap()), (2, b"1".into()));
    for unknown in ["klingon", "cp1", "utf-16", ""] {
        assert!(unknown.parse::<CodePage>().unwrap_err().to_string().contains("unknown encoding"));
    }
}

#[test]
fn a_ustar_prefix_counts_in_any_version_but_not_in_a_gnu_header() {
    for (magic, tree) in [
        (b"ustar\x0000", "top/f = 1"),
        (b"ustar\0\0\0", "top/f = 1"),
        (b"ustar\0  ", "top/f = 1"),
        (b"ustar  \0", "f = 1"),
    ] {
        let mut archive = tar("f = 1");
        patch(&mut archive, 0, 257, magic);
        patch(&mut archive, 0, 345, b"top");
        gives(&archive, tree);
    }
}

#[test]
fn a_zip_may_follow_a_script() {
    let source = Sandbox::temp().unwrap();
    source.write("f", "1").unwrap();
    for flag in ["", "-fz"] {
        let make = format!("rm -f a.zip; zip -q {flag} a.zip f; echo '#!/bin/sh'; cat a.zip");
        gives(&sh(&source, &make), "f = 1");
    }
}

#[test]
fn an_entry_for_the_root_directory_is_passed_over() {
    let entries = items("/; f = 1");
    gives(&build::tar(&entries), "f = 1");
    gives(&build::zip(&entries), "f = 1");
    let report = extract(&Sandbox::memory(), &tar("/d/")).unwrap();
    assert_eq!(skipped(&report), [("/d/", SkipReason::LeadsOutside)]);
}

#[test]
fn one_intact_stream_needs_no_end_marker() {
    let whole = tar("a = 1; b = 2");
    for codec in CODECS {
        let compressed = |range: std::ops::Range<usize>| piped(&whole[range], codec);
        gives(&compressed(0..2048), "a = 1; b = 2");
        for cut in [1100, 1536, 1537] {
            is_damaged(&compressed(0..cut));
        }
        // A third stream, or a second whose start is damaged, could be missing.
        is_damaged(&[compressed(0..1024), compressed(1024..2048)].concat());
        is_damaged(&[compressed(0..1024), b"garbage".into()].concat());
    }
    is_damaged(&whole[..2048]);
}

#[test]
fn bytes_may_follow_a_complete_compressed_archive() {
    for codec in CODECS {
        let archive = piped(&tar("a = 1"), codec);
        for rest in [&b"\n"[..], b"\0\0signature", &archive[..3], &noise(200_000)] {
            gives(&[&archive, rest].concat(), "a = 1");
        }
    }
}

#[test]
fn a_blank_number_is_zero() {
    for blank in [b' ', 0] {
        let mut archive = build::tar(&[item(b'0', "empty", ""), item(b'0', "f", "1")]);
        patch(&mut archive, 0, 100, &[blank; 48]);
        let dir = Sandbox::temp().unwrap();
        assert_eq!(extract(&dir, &archive).unwrap().entries(), 2);
        assert_eq!(
            (mode(&dir, "empty"), dir.metadata("empty").unwrap().modified().unwrap()),
            (0, UNIX_EPOCH)
        );
    }
}

#[test]
fn a_pax_hard_link_may_carry_data() {
    let link = |data: &str| {
        let mut entry = build::tar_header(&item(b'1', "c", "a"), 3);
        patch(&mut entry, 0, 257, b"ustar\x0000");
        entry.extend(data.bytes());
        entry.resize(entry.len().next_multiple_of(512), 0);
        entry
    };
    let (start, end) = (&tar("a = old; b => a")[..1536], tar("z = 1"));
    let pax = &build::tar(&[build::pax(&[("comment", "x")])])[..1024];
    for header in [pax, &[]] {
        gives(&[start, header, &link("old"), &end].concat(), "a = old; b => a; c => a; z = 1");
        gives(&[&start[..1024], header, &link("new"), &end].concat(), "a = new; c => a; z = 1");
    }
    // An older writer states the size, and stores nothing.
    gives(&[start, &link(""), &end].concat(), "a = old; b => a; c => a; z = 1");
}

#[test]
fn a_zip_entry_may_be_lzma() {
    let source = Sandbox::temp().unwrap();
    let archive = sh(
        &source,
        "python3 -c \"import zipfile as z\nwith z.ZipFile('a.zip', 'w', z.ZIP_LZMA) as a:\n \
         a.writestr('empty', ''); a.writestr('tiny', '1'); a.writestr('f', 'ab' * 5000)\"; cat a.zip",
    );
    gives(&archive, &format!("empty; tiny = 1; f = {}", "ab".repeat(5000)));
    let dir = Sandbox::memory();
    let limited = Extractor::new(&dir).limit(Limit::WindowSize, 8192).extract_stream(&archive[..]);
    assert_eq!(limited.unwrap_err().kind(), ErrorKind::LimitExceeded(Limit::WindowSize));
}

#[test]
fn a_zip_keeps_a_time_before_1980_or_after_2038() {
    for seconds in [-315_619_200_i64, -86_400, 170_812_800, 2_208_988_800] {
        let (source, dir) = (Sandbox::temp().unwrap(), Sandbox::memory());
        let archive = sh(&source, &format!("touch -d @{seconds} f; zip -q a.zip f; cat a.zip"));
        drop(extract(&dir, &archive).unwrap());
        let span = Duration::from_secs(seconds.unsigned_abs());
        let expected = if seconds < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span };
        assert_eq!(dir.metadata("f").unwrap().modified().unwrap(), expected);
    }
}

#[test]
fn a_zip_entry_with_two_names_is_reported() {
    let mut archive = build::zip(&items("central = 1"));
    archive[30..37].copy_from_slice(b"../evil");
    let dir = Sandbox::memory();
    let report = extract(&dir, &archive).unwrap();
    assert_eq!(skipped(&report), [("central", SkipReason::ConflictingName)]);
    assert!(report.skipped()[0].to_string().contains("../evil"));
    assert_tree(&dir, "central = 1");
}

/// On disk, files after the first are filled in parallel. In memory they never are.
#[test]
fn parallel_writes_give_the_result_of_the_archives_order() {
    let names = ["a", "b", "a/a", "a/b", "b/a", "a/a/a"];
    let random = noise(200 * 24);
    for choices in random.chunks(24) {
        let entry = |(index, choice): (usize, &[u8])| {
            let [name, other] = [1, 2].map(|at| names[usize::from(choice[at]) % names.len()]);
            match choice[0] % 8 {
                0 => format!("{name}/"),
                1 => format!("{name} -> {other}"),
                2 => format!("{name} => {other}"),
                _ => format!("{name} = {index}"),
            }
        };
        let text = choices.chunks(3).enumerate().map(entry).collect::<Vec<_>>().join("; ");
        let [parallel, serial] = [Sandbox::temp().unwrap(), Sandbox::memory()].map(|dir| {
            let report = extract(&dir, &tar(&format!("first = 1; {text}"))).unwrap();
            let entries = dir.walk(".").unwrap().sorted().map(Result::unwrap);
            let tree: Vec<_> = entries
                .map(|entry| {
                    (entry.path().to_owned(), entry.file_type(), dir.read(entry.path()).ok())
                })
                .collect();
            format!("{} {:?} {tree:?}", report.entries(), skipped(&report))
        });
        assert_eq!(parallel, serial, "{text}");
    }
}
