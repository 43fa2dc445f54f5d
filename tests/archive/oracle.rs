//! What must hold after any extraction, and hostile archives to try it on. The fuzz target shares
//! this.

use std::fs::{self, File};
use std::io::Cursor;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use arbitrary::Unstructured;
use beneath::Sandbox;
use beneath::archive::{Existing, Extractor, Limit};
use beneath::testing::EscapeDetector;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::build::{self, Item, item};

const MAX_BYTES: u64 = 1 << 20;

/// The links under `root` that the kernel says lead out of it. Panics at anything else that an
/// extraction must never leave.
pub(crate) fn escaping_links(root: &Path) -> Vec<PathBuf> {
    let (mut pending, mut links) = (vec![PathBuf::new()], Vec::new());
    while let Some(path) = pending.pop() {
        // A path too long to look up from here.
        let Ok(found) = fs::symlink_metadata(root.join(&path)) else { continue };
        if found.is_dir() {
            fs::set_permissions(root.join(&path), fs::Permissions::from_mode(0o700)).unwrap();
            let entries = fs::read_dir(root.join(&path)).unwrap();
            pending.extend(entries.map(|entry| path.join(entry.unwrap().file_name())));
        } else if found.is_symlink() {
            links.push(path);
        } else {
            assert!(found.is_file() && found.mode() & 0o6000 == 0, "{path:?} is {found:?}");
            assert!(!path.to_string_lossy().contains(".beneath-"), "{path:?} was left");
        }
    }
    let root = File::open(root).unwrap();
    let follow = |link| openat2(&root, link, OFlags::PATH, Mode::empty(), ResolveFlags::BENEATH);
    let escapes = |link: &PathBuf| loop {
        match follow(link.clone()) {
            // A rename anywhere on the machine can cause this.
            Err(rustix::io::Errno::AGAIN) => {}
            result => return result.err() == Some(rustix::io::Errno::XDEV),
        }
    };
    links.into_iter().filter(escapes).collect()
}

/// Extracts `bytes` as they are, and then the archives that they describe, all into one directory.
pub(crate) fn stays_inside(bytes: &[u8]) {
    let detector = EscapeDetector::new().unwrap();
    let sandbox = Sandbox::new(detector.root()).unwrap();
    let extract = |archive: &[u8], existing, strip, rooted| {
        let result = Extractor::new(&sandbox)
            .existing(existing)
            .strip_components(strip)
            .rooted(rooted)
            .limit(Limit::Bytes, MAX_BYTES)
            .limit(Limit::Entries, 200)
            .extract(Cursor::new(archive));
        let report = result.as_ref().unwrap_or_else(|error| error.report());
        assert!(report.bytes() <= MAX_BYTES);
        let mut messages: Vec<_> = report.skipped().iter().map(ToString::to_string).collect();
        messages.extend(result.as_ref().err().map(ToString::to_string));
        assert!(!messages.concat().contains(char::is_control), "{messages:?}");
        let escaping = escaping_links(detector.root());
        assert!(rooted || escaping.is_empty(), "{escaping:?} lead outside");
    };
    extract(bytes, Existing::Replace, 0, false);
    let mut source = Unstructured::new(bytes);
    for is_last in [false, false, true] {
        let Ok(archive) = generate(&mut source, &detector.outside()) else { break };
        let options: u8 = source.arbitrary().unwrap_or(0);
        let existing = match options % 8 {
            6 => Existing::Keep,
            7 => Existing::Fail,
            _ => Existing::Replace,
        };
        // A rooted extraction keeps any link, so it comes last.
        let rooted = is_last && options > 200;
        extract(&archive, existing, usize::from(options & 0x38 == 0x38), rooted);
    }
    detector.assert_intact();
}

/// Few names, so that entries meet: they replace each other, and pass through each other's links.
fn generate(source: &mut Unstructured<'_>, outside: &Path) -> arbitrary::Result<Vec<u8>> {
    let path = |source: &mut Unstructured<'_>, names: &[&str], most| -> arbitrary::Result<_> {
        let mut parts = Vec::new();
        if source.int_in_range(0..=31)? == 31 {
            parts.push(outside.to_str().unwrap());
        }
        for _ in 0..source.int_in_range(1..=most)? {
            parts.push(source.choose(names)?);
        }
        Ok(parts.join("/"))
    };
    let mut items = Vec::new();
    for _ in 0..source.int_in_range(1..=8)? {
        let flag = *source.choose(b"2222225550011136xLS")?;
        let name = path(source, &["a", "b", "c", "a", "b", "c", "a", "b", "out", ".", ".."], 2)?;
        let data = match flag {
            b'1' | b'2' | b'L' => path(source, &["a", "b", "c", "out", ".", "..", ".."], 3)?.into(),
            b'5' | b'3' | b'6' => Vec::new(),
            b'x' => {
                let keys = ["path", "size", "mtime", "GNU.sparse.size", "GNU.sparse.map"];
                let key = *source.choose(&[&keys[..], &["GNU.sparse.major"]].concat())?;
                let values = ["0", "1", "0,1", "-1.5", "18446744073709551615", "../a", "\x1b"];
                build::pax(&[(key, source.choose(&values)?)]).data
            }
            _ => b"x".into(),
        };
        let mode = *source.choose(&[0o755, 0o644, 0, 0o6777, 0o500])?;
        items.push(Item { mode, ..item(flag, name, data) });
    }
    let mut archive = match source.int_in_range(0..=7)? {
        6 => build::zip(&items),
        7 => build::gzip(&build::tar(&items)),
        _ => build::tar(&items),
    };
    let damage = source.int_in_range(0..=15)?;
    if damage >= 14 {
        let at = source.choose_index(archive.len())?;
        if damage == 14 { archive.truncate(at) } else { archive[at] = source.arbitrary()? }
    }
    Ok(archive)
}
