//! Walks, deletes and copies.

use std::fs;
use std::process::Command;
use std::time::Duration;

use beneath::Sandbox;

use crate::support::{compare, report, time};

/// Makes `top` with `dirs` directories of 100 empty files each.
fn wide(ws: &Sandbox, top: &str, dirs: usize) {
    for dir in 0..dirs {
        let dir = format!("{top}/group-{}/module-{dir}", dir / 20);
        ws.create_dir_all(&dir).unwrap();
        (0..100).for_each(|file| drop(ws.create(format!("{dir}/file-{file}.rs")).unwrap()));
    }
}

fn deep(ws: &Sandbox, levels: usize) {
    let mut dir =
        cap_std::fs::Dir::open_ambient_dir(ws.root(), cap_std::ambient_authority()).unwrap();
    for _ in 0..levels {
        dir.create_dir("d").unwrap();
        dir = dir.open_dir("d").unwrap();
    }
}

fn walk(ws: &Sandbox, top: &str) -> Duration {
    time(1, || ws.walk(top).unwrap().map(Result::unwrap).count())
}

pub(crate) fn whole_trees() {
    let ws = Sandbox::temp().unwrap();
    let at = |path: &str| ws.root().join(path);
    wide(&ws, "tree", 1000);
    let walkdir = || walkdir::WalkDir::new(at("tree")).into_iter().map(Result::unwrap);
    let theirs = &mut || time(1, || walkdir().count());
    compare(
        "`walk`, 100,000 entries",
        "walkdir",
        Some(0.92),
        41,
        &mut || walk(&ws, "tree"),
        theirs,
    );
    let sizes = || {
        ws.walk("tree").unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum::<u64>()
    };
    let theirs =
        &mut || time(1, || walkdir().map(|entry| entry.metadata().unwrap().len()).sum::<u64>());
    compare("`walk` with metadata", "walkdir", None, 11, &mut || time(1, sizes), theirs);

    let removing = |remove: &dyn Fn()| {
        wide(&ws, "doomed", 20);
        time(1, remove)
    };
    let ours = &mut || removing(&|| ws.remove_dir_all("doomed").unwrap());
    let stds = &mut || removing(&|| fs::remove_dir_all(at("doomed")).unwrap());
    let rm = || assert!(Command::new("rm").arg("-r").arg(at("doomed")).status().unwrap().success());
    compare("`remove_dir_all`, 2,000 files", "`fs::remove_dir_all`", Some(1.0), 61, ours, stds);
    compare("`remove_dir_all`, 2,000 files", "`rm -r`", None, 11, ours, &mut || removing(&rm));

    ws.write("big", vec![7; 128 << 20]).unwrap();
    let copying = |copy: &dyn Fn() -> u64| {
        let taken = time(1, copy);
        ws.remove_file("copy").unwrap();
        taken
    };
    let ours = &mut || copying(&|| ws.copy("big", "copy").unwrap());
    let stds = &mut || copying(&|| fs::copy(at("big"), at("copy")).unwrap());
    compare("`copy`, 128 MiB", "`fs::copy`", Some(1.0), 41, ours, stds);
}

/// Ten times the size. Linear growth is a ratio of 10 in time, and flat memory a ratio of 1.
pub(crate) fn scale() {
    let (small, large) = (Sandbox::temp().unwrap(), Sandbox::temp().unwrap());
    wide(&small, "tree", 1000);
    wide(&large, "tree", 10_000);
    let peaks = [&small, &large].map(|ws| {
        // Resets the peak of the resident set.
        fs::write("/proc/self/clear_refs", "5").unwrap();
        walk(ws, "tree");
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        peak.parse::<f64>().unwrap()
    });
    let detail = format!("{} KiB / {} KiB", peaks[1], peaks[0]);
    report(
        "`walk`, 1,000,000 entries: peak memory",
        "100,000 entries",
        peaks[1] / peaks[0],
        None,
        &detail,
    );
    let (big, little) = (&mut || walk(&large, "tree"), &mut || walk(&small, "tree"));
    compare("`walk`, 1,000,000 entries", "100,000 entries", None, 5, big, little);
    let [little, big] = [&small, &large].map(|ws| time(1, || ws.remove_dir_all("tree").unwrap()));
    let detail = format!("{big:.2?} / {little:.2?}");
    report(
        "`remove_dir_all`, 1,000,000 entries",
        "100,000 entries",
        big.div_duration_f64(little),
        None,
        &detail,
    );

    deep(&small, 1000);
    deep(&large, 10_000);
    let (big, little) = (&mut || walk(&large, "d"), &mut || walk(&small, "d"));
    compare("`walk`, 10,000 levels", "1,000 levels", None, 11, big, little);
    let removing = |levels| {
        let ws = Sandbox::temp().unwrap();
        deep(&ws, levels);
        time(1, || ws.remove_dir_all("d").unwrap())
    };
    let (big, little) = (&mut || removing(10_000), &mut || removing(1000));
    compare("`remove_dir_all`, 10,000 levels", "1,000 levels", None, 3, big, little);
}
