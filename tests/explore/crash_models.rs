//! Litmus tests: small workloads, each with exactly the states that a model allows.

use std::collections::BTreeSet;
use std::io::{self, Write};

use beneath::testing::Tree;
use beneath::testing::crash::{Explorer, Model};
use beneath::testing::faults::{Fault, Faults};
use beneath::{OpenOptions, Permissions, Sandbox};

use crate::{planted, sync};

use Model::{Ext4, Portable};

fn overwrite(ws: &Sandbox, path: &str, data: &str) -> io::Result<()> {
    ws.open_with(path, OpenOptions::new().write(true))?.write_all(data.as_bytes())
}

fn append(ws: &Sandbox, path: &str, data: &str) -> io::Result<()> {
    ws.open_with(path, OpenOptions::new().append(true))?.write_all(data.as_bytes())
}

/// Compares the states after the workload has returned with the trees in `expected`, between bars.
/// A sector is two bytes. `0` stands for a zero byte and `?` for garbage.
#[track_caller]
fn after(
    model: Model,
    fixture: &str,
    work: impl FnOnce(&Sandbox) -> io::Result<()>,
    expected: &str,
) {
    let explorer = Explorer::new().model(model).sector_size(2);
    let states =
        explorer.explore(&planted(fixture), |ws, progress| work(ws).map(|()| progress.mark()));
    let states = states.unwrap();
    assert!(states.is_exhaustive());
    let show = |ws: &Sandbox| {
        let text = Tree::read(ws).unwrap().to_string().replace(" (644)", "").replace(" (755)", "");
        text.trim().replace('\n', "; ").replace(r"\x00", "0").replace(r"\xa5", "?")
    };
    let found: BTreeSet<_> =
        states.filter(|it| it.marks() == 1).map(|it| show(it.sandbox())).collect();
    assert_eq!(found, expected.split('|').map(|tree| tree.trim().to_owned()).collect());
}

#[test]
fn an_overwrite_tears_between_sectors() {
    for model in [Portable, Ext4] {
        after(
            model,
            "f = abcd",
            |ws| overwrite(ws, "f", "WXY"),
            "f = abcd | f = WXcd | f = abYd | f = WXYd",
        );
    }
}

#[test]
fn writes_to_one_sector_stay_in_order() {
    let work = |ws: &Sandbox| overwrite(ws, "f", "WX").and_then(|()| overwrite(ws, "f", "Y"));
    after(Portable, "f = ab", work, "f = ab | f = WX | f = YX");
}

#[test]
fn an_append_may_leave_zeros_or_garbage_except_on_ext4() {
    let work = |ws: &Sandbox| append(ws, "f", "XY");
    after(Ext4, "f = a", work, "f = a | f = aX | f = aXY");
    let torn = "f = a0 | f = a? | f = aX0 | f = aX? | f = a0Y | f = a?Y | f = a00 | f = a??";
    after(Portable, "f = a", work, &format!("f = a | f = aX | f = aXY | {torn}"));
}

#[test]
fn a_hole_is_never_garbage() {
    after(
        Portable,
        "f = a",
        |ws| ws.open_with("f", OpenOptions::new().write(true))?.set_len(3),
        "f = a | f = a00",
    );
}

#[test]
fn a_truncation_may_be_lost_under_later_data_except_on_ext4() {
    let work = |ws: &Sandbox| Ok(ws.write("f", "X")?);
    after(Ext4, "f = abc", work, "f = abc | f | f = X");
    after(Portable, "f = abc", work, "f = abc | f | f = X | f = 0 | f = ? | f = Xbc");
}

#[test]
fn files_are_written_back_in_any_order() {
    for model in [Portable, Ext4] {
        let unordered =
            |ws: &Sandbox| overwrite(ws, "data", "n").and_then(|()| overwrite(ws, "flag", "y"));
        let all =
            "data = o; flag = x | data = n; flag = x | data = o; flag = y | data = n; flag = y";
        after(model, "data = o; flag = x", unordered, all);
        let ordered = |ws: &Sandbox| {
            overwrite(ws, "data", "n")?;
            sync(ws, "data")?;
            overwrite(ws, "flag", "y")
        };
        after(model, "data = o; flag = x", ordered, "data = n; flag = x | data = n; flag = y");
    }
}

#[test]
fn a_files_sync_saves_its_name_only_on_ext4() {
    let work = |ws: &Sandbox| {
        ws.write("f", "x")?;
        sync(ws, "f")
    };
    after(Portable, "", work, " | f = x");
    after(Ext4, "", work, "f = x");
}

#[test]
fn a_directorys_sync_saves_neither_data_nor_its_own_name() {
    let work = |ws: &Sandbox| {
        ws.create_dir("d")?;
        ws.write("d/f", "x")?;
        sync(ws, "d")
    };
    after(Portable, "", work, " | d/; d/f | d/; d/f = x | d/; d/f = 0 | d/; d/f = ?");
    after(Ext4, "", work, "d/; d/f | d/; d/f = x");
}

#[test]
fn names_are_reordered_except_on_ext4() {
    let work = |ws: &Sandbox| Ok(ws.create("new").and_then(|_| ws.remove_file("old"))?);
    after(Portable, "old", work, "old | new; old | new | ");
    after(Ext4, "old", work, "old | new; old | new");
}

#[test]
fn a_replacing_rename_waits_for_its_data_only_on_ext4() {
    let work = |ws: &Sandbox| Ok(ws.write("t", "n").and_then(|()| ws.rename("t", "f"))?);
    let before = "f = o | f = o; t | f = o; t = n";
    after(Ext4, "f = o", work, &format!("{before} | f = n"));
    let torn = "f = o; t = 0 | f = o; t = ? | f | f = 0 | f = ?";
    after(Portable, "f = o", work, &format!("{before} | f = n | {torn}"));
}

#[test]
fn a_durable_file_never_vanishes_in_a_rename() {
    let work = |ws: &Sandbox| Ok(ws.create_dir("d").and_then(|()| ws.rename("f", "d/f"))?);
    after(Portable, "f", work, "f | d/; f | d/; d/f");
    let work = |ws: &Sandbox| Ok(ws.rename("d/f", "f").and_then(|()| ws.remove_dir("d"))?);
    after(Portable, "d/f", work, "d/; d/f | d/; f | f");
    for dir in [".", "d"] {
        let work = |ws: &Sandbox| ws.rename("f", "d/f").map(|()| sync(ws, dir))?;
        after(Portable, "d/; f", work, "d/; d/f");
    }
}

#[test]
fn a_new_file_is_saved_only_by_the_directory_that_it_moves_to() {
    for (dir, expected) in [(".", "d/ | d/; d/f"), ("d", "d/; d/f")] {
        let work = |ws: &Sandbox| {
            ws.create("t")?;
            ws.rename("t", "d/f")?;
            sync(ws, dir)
        };
        after(Portable, "d/", work, expected);
    }
}

#[test]
fn directories_never_end_up_inside_each_other() {
    let work = |ws: &Sandbox| Ok(ws.rename("a/b", "c/b").and_then(|()| ws.rename("a", "c/b/a"))?);
    after(Portable, "a/b/; c/", work, "a/; a/b/; c/ | a/; c/; c/b/ | c/; c/b/; c/b/a/");
}

#[test]
fn only_a_full_sync_saves_a_mode() {
    let chmod = |ws: &Sandbox| ws.set_permissions("f", Permissions::from_mode(0o600));
    after(Portable, "f", |ws| chmod(ws).map(|()| ws.open("f")?.sync_data())?, "f | f (600)");
    after(Portable, "f", |ws| chmod(ws).map(|()| sync(ws, "f"))?, "f (600)");
}

#[test]
fn an_extended_attribute_needs_a_sync_too() {
    let states = Explorer::new().explore(&planted("f"), |ws, progress| {
        ws.set_xattr("f", "user.a", "1")?;
        sync(ws, "f").map(|()| progress.mark())
    });
    let found = states
        .unwrap()
        .map(|it| (it.marks(), it.sandbox().get_xattr("f", "user.a").unwrap().is_some()));
    assert_eq!(found.collect::<Vec<_>>(), [(0, false), (0, true), (1, true)]);
}

#[test]
fn a_failed_sync_drops_data_until_it_is_written_again() {
    for model in [Portable, Ext4] {
        for (again, expected) in [("", "f = ab0"), ("WXY", "f = WXY")] {
            let work = |ws: &Sandbox| {
                let faults = Faults::new(ws);
                faults.inject(Fault::failed_sync().nth(0));
                overwrite(ws, "f", "WXY")?;
                sync(faults.sandbox(), "f").unwrap_err();
                assert_eq!(ws.read("f")?, b"WXY");
                overwrite(ws, "f", again)?;
                sync(faults.sandbox(), "f")
            };
            after(model, "f = ab", work, expected);
        }
    }
}
