//! An honest archive gives the tree that `tar -x` or `unzip` gives.

use std::time::{Duration, SystemTime};

use beneath::Sandbox;
use beneath::archive::Extractor;
use beneath::testing::assert_tree;

use crate::build::{self, Item, ZipItem, item, items};
use crate::{extract, host, mode, noise, piped, sh, tar};

/// What every format can hold, in `src`.
const TREE: &str = r#"
    mkdir -p src/d/empty src/locked/inner src/private && cd src
    echo text >d/f; : >nothing; echo run >run; echo kept >locked/inner/f; echo x >'é ü'
    seq 70000 >large; echo shared >shared; echo unit >'a\x2db'
    ln -s d/f link; ln -s ../run d/up; ln -s missing dangling; ln -s d dir-link
    ln -s d/empty deep-link; ln -s deep-link/../f through-link; ln -s loop loop
    chmod 755 run; chmod 666 shared; chmod 444 locked/inner/f; chmod 700 private
    chmod 555 locked/inner locked
"#;

/// What only tar can hold.
const MORE: &str = r#"
    long=$(printf 'n%.0s' {1..200}); mkdir -p $long/$long; echo far >$long/$long/$long
    ln -s $long/$long/$long long-link; ln $long/$long/$long zz-hard; ln d/f d/hard; ln -P link link2
    echo newline >$long$'\n'x; echo bytes >$'\xff'; mkdir -m 1777 sticky; mkdir -m 2755 group
    truncate -s 9M holes all-hole
    for at in {1..60}; do echo $at | dd of=holes bs=64K seek=$((at * 2)) conv=notrunc status=none; done
    echo end | dd of=ends-in-data bs=1M seek=3 status=none
"#;

fn scene(scripts: &[&str]) -> Sandbox {
    let dir = Sandbox::temp().unwrap();
    let date = "find . -exec touch -h -d '2020-07-02 03:04:06.123456789' {} +";
    sh(&dir, &[scripts, &[date]].concat().join("\n"));
    dir
}

/// Holds the tree from the file `archive` to the one that `peer` leaves in its working directory.
#[track_caller]
fn assert_same(dir: &Sandbox, make: &str, peer: &str) {
    sh(dir, &format!("mkdir ours theirs; (cd src; {make}); cd theirs; {peer}"));
    let report = Extractor::new(&dir.subdir("ours").unwrap()).extract(dir.open("archive").unwrap());
    assert!(report.as_ref().is_ok_and(|done| done.skipped().is_empty()), "{make}: {report:?}");
    // unzip sets no time on a link.
    let link_times = if peer.contains("unzip") { "" } else { "%T@" };
    let describe = |tree: &str| {
        let script = format!(
            r"cd {tree}; find . -mindepth 1 -printf '%p %y %m %n %l' \
                \( -type l -printf ' {link_times}\n' -o -printf ' %T@\n' \) | sort
            find . -type f -exec cksum {{}} + | sort"
        );
        String::from_utf8_lossy(&sh(dir, &script)).into_owned()
    };
    let (ours, theirs) = (describe("ours"), describe("theirs"));
    assert!(!theirs.is_empty());
    ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{make}"));
    assert_eq!(ours.len(), theirs.len(), "{make}");
    if make.contains("sparse") {
        let kib = sh(dir, "du -kc ours/{holes,all-hole,ends-in-data} | tail -1 | cut -f1");
        assert!(String::from_utf8(kib).unwrap().trim().parse::<u32>().unwrap() < 1024, "{make}");
    }
    sh(dir, "chmod -R u+w ours theirs; rm -r ours theirs archive");
}

/// The flag is for archives that come back to a directory, whose time tar would otherwise lose.
const UNTAR: &str = "tar --delay-directory-restore -xf ../archive";

#[test]
fn each_format_of_gnu_tar() {
    let dir = scene(&[TREE, MORE]);
    for flags in [
        "--format=gnu --sparse",
        "--format=oldgnu --sparse --label=volume",
        "--format=pax --sparse --sparse-version=0.0",
        "--format=pax --sparse --sparse-version=0.1",
        "--format=pax --sparse --sparse-version=1.0",
        "--format=pax --sparse --pax-option=comment=global",
        "--sparse --listed-incremental=../snapshot",
    ] {
        assert_same(&dir, &format!("tar {flags} -cf ../archive ."), UNTAR);
    }
    let dir = scene(&[TREE]);
    for format in ["v7", "ustar"] {
        assert_same(&dir, &format!("tar --format={format} -cf ../archive *"), UNTAR);
    }
}

#[test]
fn bsdtar_and_python() {
    let dir = scene(&[TREE, MORE]);
    assert_same(&dir, "bsdtar --read-sparse --format=pax -cf ../archive .", UNTAR);
    assert_same(&dir, "bsdtar --format=gnutar -cf ../archive .", UNTAR);
    for format in ["PAX", "GNU"] {
        let add =
            format!("with t.open('../archive', 'w', format=t.{format}_FORMAT) as a: a.add('.')");
        assert_same(&dir, &format!("python3 -c \"import tarfile as t\n{add}\""), UNTAR);
    }
}

#[test]
fn directories_after_their_contents_and_times_out_of_the_usual_range() {
    let dir = scene(&[TREE]);
    sh(&dir, "touch -d '1960-01-01 00:00:00.25' src/run; touch -d 2250-01-01 src/shared");
    for format in ["gnu", "pax"] {
        let make =
            format!("find . -depth | tar --format={format} --no-recursion -T- -cf ../archive");
        assert_same(&dir, &make, UNTAR);
    }
}

#[test]
fn each_codec_whole_concatenated_and_padded() {
    let contents = noise(300_000);
    let archive = build::tar(&[item(b'0', "f", &contents), item(b'0', "g", "last")]);
    for codec in ["gzip", "zstd", "pzstd -q", "xz", "xz -T2 --block-size=50000 -Csha256", "bzip2"] {
        let whole = piped(&archive, codec);
        let halves = [piped(&archive[..1000], codec), piped(&archive[1000..], codec)].concat();
        let padded = [&whole[..], &[0; 1001]].concat();
        for input in [whole, halves, padded] {
            let dir = Sandbox::memory();
            let report = Extractor::new(&dir).extract_stream(&input[..]).expect(codec);
            assert_eq!((report.entries(), report.bytes()), (2, 300_004));
            assert!(dir.read("f").unwrap() == contents && dir.read("g").unwrap() == b"last");
        }
    }
}

#[test]
fn zip_from_each_writer() {
    let dir = scene(&[TREE]);
    let unzip = "unzip -q ../archive";
    for flags in ["", "-0", "-fz", "-Z bzip2", "-X"] {
        assert_same(&dir, &format!("zip -qry {flags} ../a.zip .; mv ../a.zip ../archive"), unzip);
    }
    assert_same(&dir, "zip -qr - large run locked | cat >../archive", unzip);
    assert_same(&dir, "bsdtar --format=zip -cf ../archive *", unzip);
    assert_same(&dir, "python3 -m zipfile -c ../archive d large locked run", unzip);
    let self_extracting = "zip -qry ../a.zip .; echo '#!/bin/sh' | cat - ../a.zip >../archive";
    assert_same(&dir, self_extracting, "unzip -q ../archive || (($? == 1))");
}

#[test]
fn the_other_zip_methods() {
    let entry = ZipItem::from(&item(b'0', "f", "hello"));
    // One stored block, which Deflate64 spells as Deflate does.
    let deflate64 = b"\x01\x05\x00\xfa\xffhello".to_vec();
    for (method, stored) in
        [(9, deflate64), (93, piped(b"hello", "zstd")), (95, piped(b"hello", "xz"))]
    {
        let dir = Sandbox::memory();
        drop(
            extract(&dir, &build::zip_of(&[ZipItem { method, stored, ..entry.clone() }])).unwrap(),
        );
        assert_tree(&dir, "f = hello");
    }
}

#[test]
fn zip_as_windows_writes_it() {
    let entry = |name: &[u8], data: &str, attributes| ZipItem {
        system: 0,
        attributes,
        ..ZipItem::from(&item(b'0', name, data))
    };
    let unicode = |of: &[u8]| {
        [&b"up\x07\x00\x01"[..], &build::crc(of).to_le_bytes(), "ж".as_bytes()].concat()
    };
    let archive = build::zip_of(&[
        entry(br"d\f.txt", "1", 0x20),
        entry(br"e\", "", 0),
        entry(b"flagged", "", 0x10),
        entry(b"locked", "2", 0x21),
        entry(b"caf\x82\xfe", "3", 0),
        entry("naïve".as_bytes(), "4", 0),
        ZipItem { extra: unicode(b"\xa6"), ..entry(b"\xa6", "5", 0) },
        ZipItem { extra: unicode(b"old"), ..entry(b"renamed", "6", 0) },
    ]);
    let dir = Sandbox::temp().unwrap();
    assert!(extract(&dir, &archive).unwrap().skipped().is_empty());
    let tree = "d/f.txt = 1; e/; flagged/; locked = 2; café■ = 3; naïve = 4; ж = 5; renamed = 6";
    let locked = mode(&dir, "locked");
    dir.write("plain", "").unwrap();
    assert_eq!((mode(&dir, "d/f.txt"), locked), (mode(&dir, "plain"), mode(&dir, "plain") & 0o444));
    dir.remove_file("plain").unwrap();
    assert_tree(&dir, tree);
}

#[test]
fn read_only_and_unsearchable_directories_are_filled() {
    host::on_every_host(|_| {
        let mut entries = items("a/; a/b/; c = 1; a/b/f = 2; a/g => a/b/f; a/l -> b/../g");
        (entries[0].mode, entries[1].mode, entries[3].mode) = (0, 0o500, 0o400);
        let dir = Sandbox::temp().unwrap();
        assert_eq!(extract(&dir, &build::tar(&entries)).unwrap().entries(), 6);
        assert_eq!(mode(&dir, "a"), 0);
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(build::MODIFIED);
        assert_eq!(dir.metadata("a").unwrap().modified().unwrap(), time);
        dir.set_permissions("a", beneath::Permissions::from_mode(0o700)).unwrap();
        assert_eq!((mode(&dir, "a/b"), dir.read("a/l").unwrap()), (0o500, b"2".into()));
        dir.set_permissions("a/b", beneath::Permissions::from_mode(0o700)).unwrap();
    });
}

#[test]
fn the_umask_applies_to_tar_unless_root_extracts_it() {
    host::on_every_host(|host| {
        let dir = Sandbox::temp().unwrap();
        dir.create_dir("new").unwrap();
        let wide =
            items("d/; d/f = 1; d/g = 2").into_iter().map(|item| Item { mode: 0o777, ..item });
        drop(extract(&dir, &build::tar(&wide.collect::<Vec<_>>())).unwrap());
        let expected = if host.user == host::User::Root { 0o777 } else { mode(&dir, "new") };
        assert_eq!(["d", "d/f", "d/g"].map(|path| mode(&dir, path)), [expected; 3]);
    });
}

#[test]
fn later_entries_replace_earlier_ones_and_pass_through_links() {
    for (archive, tree) in [
        ("f = 1; f = 2", "f = 2"),
        ("f = 1; l -> f; l = 2", "f = 1; l = 2"),
        ("f = 1; h => f; h = 2; f => f", "f = 1; h = 2"),
        ("d/; d = 1; e = 2; e/; e/f = 3", "d = 1; e/f = 3"),
        ("usr/lib/; lib -> usr/lib; lib/f = 1", "usr/lib/f = 1; lib -> usr/lib"),
        ("a/; b/; l -> a; l/f = 1; l -> b; l/f = 2", "a/f = 1; b/f = 2; l -> b"),
        ("l -> d/../f; l = 1", "l = 1"),
        ("a -> b/../f; b -> d/../d; c => a; d/", "a -> b/../f; b -> d/../d; c -> b/../f; d/"),
        ("PK\x03\x04 = 1", r"PK\x03\x04 = 1"),
    ] {
        for dir in [Sandbox::temp().unwrap(), Sandbox::memory()] {
            assert!(extract(&dir, &tar(archive)).unwrap().skipped().is_empty(), "{archive}");
            assert_tree(&dir, tree);
        }
    }
}

#[test]
fn empty_archives() {
    for archive in [build::tar(&[]), build::gzip(&build::tar(&[])), build::zip(&[])] {
        assert_eq!(extract(&Sandbox::memory(), &archive).unwrap().entries(), 0);
    }
}
