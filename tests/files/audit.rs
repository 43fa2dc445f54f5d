//! The audit log.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use beneath::audit::{JsonLines, Record, Sink};
use beneath::testing::Op;
use beneath::{ErrorKind, Policy, Sandbox};
use serde_json::{Value, json};

use crate::{assert_fails, planted};

fn logged(sandbox: &Sandbox, log: &Path) -> Sandbox {
    sandbox.audit(JsonLines::open(log).unwrap()).unwrap()
}

fn records(log: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(log).unwrap();
    assert!(text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')), "{text:?}");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Users keep these logs, so version 1 must go on being written exactly like this.
#[test]
fn version_1_records_refusals_and_changes_but_no_contents() {
    let scratch = planted("root/d/; root/l -> d; root/to-env -> .env");
    let log = scratch.root().join("log");
    let policy = Policy::new().deny(".env").max_file_size(20);
    let ws = logged(&scratch.subdir("root").unwrap(), &log).restrict(policy).unwrap();
    ws.write("l/f", "PRIVATE").and(ws.read("l/f")).and(ws.rename("l/f", "g")).unwrap();
    let _ = (
        ws.read("absent"),
        ws.read("to-env"),
        ws.subdir("d").unwrap().read("../g"),
        ws.remove_dir("g"),
    );
    ws.create("h").unwrap().write_all(&[0; 21]).unwrap_err();
    ws.create_dir_all("l/x/y").and(ws.symlink("../out", "up")).unwrap();
    ws.read_only().write("l/absent/x", "").unwrap_err();

    let at = |path: &str| ws.root().join(path);
    let mut found = records(&log);
    for record in found.iter_mut().map(|record| record.as_object_mut().unwrap()) {
        assert_eq!(record.remove("version"), Some(json!(1)));
        humantime::parse_rfc3339(record.remove("time").unwrap().as_str().unwrap()).unwrap();
    }
    let expected = json!([
        {"operation": "write", "outcome": "done", "path": "l/f", "location": at("d/f")},
        {"operation": "rename", "outcome": "done", "path": "l/f", "location": at("d/f"),
         "destination": "g", "destination_location": at("g")},
        {"operation": "read", "outcome": "refused", "path": "to-env", "location": at(".env"),
         "error": "policy_denied", "rule": ".env"},
        {"operation": "read", "outcome": "refused", "path": "../g", "error": "path_escapes_sandbox"},
        {"operation": "remove_dir", "outcome": "failed", "path": "g", "location": at("g"),
         "error": "not_a_directory"},
        {"operation": "create", "outcome": "done", "path": "h", "location": at("h")},
        {"operation": "write", "outcome": "refused", "path": "h", "location": at("h"),
         "error": "quota_exceeded"},
        {"operation": "create_dir_all", "outcome": "done", "path": "l/x/y", "location": at("d/x/y")},
        {"operation": "symlink", "outcome": "done", "path": "up", "location": at("up"),
         "destination": "../out"},
        {"operation": "write", "outcome": "failed", "path": "l/absent/x", "error": "not_found"},
    ]);
    assert_eq!(Value::from(found), expected);
    assert_eq!(scratch.metadata("log").unwrap().permissions().mode(), 0o600);
}

#[test]
fn every_operation_records_its_refusal_once() {
    let scratch = planted("");
    let log = scratch.root().join("log");
    let ws = logged(&planted("other"), &log).mount("m", Sandbox::memory()).unwrap();
    let ops = Op::all_on("m/../../x", "other");
    ops.iter().for_each(|op| assert!(op.apply(&ws).is_err()));
    assert_eq!(
        records(&log).iter().map(|record| &record["outcome"]).collect::<Vec<_>>(),
        vec!["refused"; ops.len()]
    );
}

#[test]
fn no_name_can_forge_a_record() {
    let scratch = planted("");
    let log = scratch.root().join("log");
    let ws = logged(&Sandbox::memory(), &log);
    let name = "\"}\n{\"version\":1}\r\u{85}\u{2028}\x1b[2J\x7f😀\\";
    ws.write(name, "").and(ws.write(OsStr::from_bytes(b"a\xff"), "")).unwrap();
    let paths: Vec<_> = records(&log).iter().map(|record| record["path"].clone()).collect();
    assert_eq!(paths, [json!(name), json!({"lossy": "a\u{fffd}", "bytes": [97, 255]})]);
}

#[test]
fn records_stay_whole_under_concurrent_writers_and_after_a_torn_line() {
    let scratch = planted(r#"log = {"version":1,"ti"#);
    let log = scratch.root().join("log");
    logged(&Sandbox::memory(), &log).write("first", "").unwrap();
    let text = scratch.read_to_string("log").unwrap();
    scratch.write("log", text.split_once('\n').unwrap().1).unwrap();

    let long = format!("../{}", "x".repeat(4000));
    std::thread::scope(|scope| {
        // Each sink has its own descriptor, as another process would.
        for ws in [(); 4]
            .map(|()| logged(&Sandbox::memory(), &log))
            .iter()
            .flat_map(|ws| [ws.clone(), ws.clone()])
        {
            let long = &long;
            scope.spawn(move || (0..100).for_each(|_| drop(ws.read(long))));
        }
    });
    assert_eq!(records(&log).len(), 801);
}

struct Broken;

impl Sink for Broken {
    fn record(&self, _: &Record) -> io::Result<()> {
        Err(io::Error::other("no space"))
    }
}

#[test]
fn a_failing_sink_is_reported_and_the_others_still_hear() {
    let scratch = planted("");
    let log = scratch.root().join("log");
    let ws = logged(&Sandbox::memory().audit(Broken).unwrap(), &log);
    assert_fails!(AuditFailed: ws.write("f", "made"));
    assert_eq!(ws.read("f").unwrap(), b"made");
    let error = ws.read("../x").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PathEscapesSandbox);
    assert!(
        error.to_string().ends_with("the audit sink failed to record this: no space"),
        "{error}"
    );
    assert_eq!(records(&log).len(), 2);
}

#[test]
fn the_sandbox_cannot_alter_its_own_log() {
    let owner = planted("var/[logs]/; via -> var/[logs]; other");
    let log = owner.root().join("via/audit");
    let as_dir = cap_std::fs::Dir::open_ambient_dir(owner.root(), cap_std::ambient_authority());
    let mounted = logged(&Sandbox::memory(), &log).mount("m", owner.clone()).unwrap();
    for ws in [
        logged(&owner, &log),
        logged(&Sandbox::from_dir(as_dir.unwrap()), &log),
        mounted.subdir("m").unwrap(),
    ] {
        assert_fails!(PolicyDenied:
            ws.write("via/audit", ""), ws.write_atomic("via/audit", ""), ws.remove_file("via/audit"),
            ws.hard_link("via/audit", "h"), ws.rename("other", "via/audit"), ws.rename("var", "v"),
            ws.remove_dir_all("var"), ws.remove_file("via"), ws.subdir("via").unwrap().write("audit", ""),
        );
        ws.write("via/beside", "").unwrap();
    }
    assert_eq!(records(&log).len(), 30);
    owner.symlink("other", "planted").unwrap();
    owner.write("first", "").and(owner.hard_link("first", "second")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, owner.root().join("fifo"), 0o600.into()).unwrap();
    for name in ["planted", "second", "fifo"] {
        assert_fails!(InvalidInput: JsonLines::open(owner.root().join(name)));
    }
}
