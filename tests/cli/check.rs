//! `beneath check`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

use crate::{Finish, Scene};

/// The `error` of each path, or "ok".
fn decisions(scene: &Scene, words: &str) -> String {
    let outcome = scene.beneath(&format!("check --root root --json {words}")).finish();
    let objects = outcome.out.lines().map(|line| line.parse::<Value>().unwrap());
    let decisions: Vec<_> =
        objects.map(|it| it["error"].as_str().unwrap_or("ok").to_owned()).collect();
    assert_eq!(outcome.code, Some(decisions.iter().any(|it| it != "ok").into()), "{outcome:?}");
    decisions.join(" ")
}

#[test]
fn it_says_where_each_path_lands_or_why_not() {
    let scene = Scene::new();
    std::os::unix::fs::symlink("../outside", scene.top.join("root/link")).unwrap();
    let landed = format!("ok       \"a/../new\" -> {:?}\n", scene.top.join("root/new"));
    scene.beneath("check --root root a/../new").finish().expect(0, &landed);
    let refused = "refused  \"link/secret\": the path leads outside the sandbox\n";
    let both = scene.beneath("check --root root link/secret a/../new").finish();
    both.expect(1, &format!("{refused}{landed}"));
    scene.beneath("check --root absent x").finish().complains(2, "absent");
    assert_eq!(scene.text("root/new"), None);
}

#[test]
fn json_has_an_object_for_each_path() {
    let scene = Scene::new();
    let outcome = scene.beneath("check --root root --json --deny .env file .env").finish();
    let objects: Vec<Value> = outcome.out.lines().map(|line| line.parse().unwrap()).collect();
    let location = scene.top.join("root/file");
    assert_eq!(objects[0], json!({ "path": "file", "allowed": true, "location": location }));
    assert_eq!((&objects[1]["allowed"], &objects[1]["rule"]), (&json!(false), &json!(".env")));
}

#[test]
fn a_name_cannot_forge_a_line_or_drive_the_terminal() {
    let scene = Scene::new();
    let names = ["a\nok\x1b[2J\u{9b}".as_bytes(), b"../\xff\n"].map(OsStr::from_bytes);
    for format in ["", "--json"] {
        let out = scene.beneath(&format!("check --root root {format}")).args(names).finish().out;
        assert_eq!(out.matches(char::is_control).collect::<String>(), "\n\n");
    }
    let out = scene.beneath("check --root root --json").arg(names[1]).finish().out;
    assert_eq!(out.parse::<Value>().unwrap()["path"]["bytes"], json!(names[1].as_bytes()));
}

#[test]
fn the_policy_flags_stack_and_write_asks_for_more() {
    let scene = Scene::new();
    scene.put("root/policy.toml", "version = 1\ndeny = [\"*.key\"]\n");
    let policy = "--policy root/policy.toml --deny .env --protect file";
    let paths = "a.key .env file policy.toml other";
    assert_eq!(decisions(&scene, &format!("--write {paths}")), "ok ok ok ok ok");
    assert_eq!(
        decisions(&scene, &format!("{policy} {paths}")),
        "policy_denied policy_denied ok ok ok"
    );
    assert_eq!(
        decisions(&scene, &format!("{policy} --write {paths}")),
        "policy_denied ".repeat(4) + "ok"
    );
    assert_eq!(decisions(&scene, "--read-only file"), "ok");
    assert_eq!(decisions(&scene, "--read-only --write file"), "read_only");

    scene.put("typo.toml", "version = 1\ndenny = []\n");
    scene.beneath("check --root root --policy typo.toml x").finish().complains(2, "line 2");
}

#[test]
fn refusals_are_audited() {
    let scene = Scene::new();
    assert_eq!(decisions(&scene, "--audit log file ../x"), "ok path_escapes_sandbox");
    assert_eq!(scene.text("log").unwrap().parse::<Value>().unwrap()["path"], "../x");
}
