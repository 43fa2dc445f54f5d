//! `beneath doctor`.

use beneath::exec::Tier;

use crate::{Finish, Scene, has_tier, without_call};

fn answer<'a>(report: &'a str, name: &str) -> &'a str {
    let rows = report.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.into_iter().find(|words| words.get(1) == Some(&name)).expect(report)[0]
}

#[test]
fn it_agrees_with_run_and_leaves_nothing() {
    let scene = Scene::new();
    let report = scene.beneath("doctor").env("TMPDIR", scene.top.join("home")).finish();
    assert_eq!(report.code, Some(0), "{report:?}");
    assert_eq!(scene.top.join("home").read_dir().unwrap().count(), 0);
    for (name, flags) in [
        ("namespaces", "--tier namespaces"),
        ("landlock", "--tier landlock"),
        ("file-metadata", "--require file-metadata"),
        ("outside-processes", "--require outside-processes"),
        ("path-rules", "--deny file"),
        ("resource-limits", "--max-memory 1G --max-processes 64"),
    ] {
        let runs = scene.shell(flags, "true").finish().code == Some(0);
        assert_eq!(answer(&report.out, name), if runs { "yes" } else { "no" }, "{name}");
    }
}

#[test]
fn a_tier_that_fails_late_in_its_set_up_is_found_out() {
    if !has_tier(Tier::Namespaces) {
        return;
    }
    without_call(libc::SYS_pivot_root, || {
        let report = Scene::new().beneath("doctor").finish();
        assert!(report.code == Some(0) && report.out.contains("fix: "), "{report:?}");
        let answers = ["namespaces", "landlock", "path-rules"].map(|it| answer(&report.out, it));
        assert_eq!(answers, ["no", "yes", "yes"]);
    });
}

#[test]
fn without_landlock_it_fails_and_says_why() {
    without_call(libc::SYS_landlock_create_ruleset, || {
        let report = Scene::new().beneath("doctor").finish();
        assert!(report.code == Some(1) && report.out.contains("why: Landlock"), "{report:?}");
    });
}
