use std::fs::File;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::Fixture;
use crate::client::{Client, TIMEOUT};

/// Whether this host can confine a command under path rules. If not, that is said or fails CI.
fn can_confine() -> bool {
    let sandbox = beneath::Sandbox::temp().unwrap();
    let outcome = sandbox.restrict(beneath::Policy::new().deny("x")).unwrap().shell("").output();
    outcome.inspect_err(|error| crate::host::cannot_run(&error.to_string())).is_ok()
}

fn run(client: &mut Client, script: &str) -> Value {
    client.call("run_command", json!({ "command": script })).unwrap()
}

fn wait_until(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Starts a command that holds a lock on `f` for as long as it lives. Gives the request's id, and
/// a test of whether it is gone.
fn start_sleeper(fixture: &Fixture, client: &mut Client) -> (u64, impl Fn() -> bool + use<>) {
    let script = "exec 9<f; flock 9; touch started; sleep 600";
    let id = client.send_call("run_command", json!({ "command": script }));
    wait_until(|| fixture.top.join("root/started").exists());
    let file = File::open(fixture.path("root/f")).unwrap();
    assert!(file.try_lock().is_err());
    (id, move || file.try_lock().is_ok())
}

#[test]
fn a_command_has_the_servers_folders_and_rules() {
    if !can_confine() {
        return;
    }
    let fixture = Fixture::new();
    fixture.put("root/.env", "TOKEN");
    let script = format!("cat f {} {} .env", fixture.path("second/f"), fixture.path("outside/f"));
    let control = std::process::Command::new("sh")
        .args(["-c", &script])
        .current_dir(fixture.path("root"))
        .output();
    assert_eq!(control.unwrap().stdout, b"rootsecondoutsideTOKEN");

    let mut client = fixture.serve(&["root", "second", "--allow-commands", "--deny=.env"]);
    let ran = run(&mut client, &script);
    assert!(ran["content"].as_str().unwrap().starts_with("rootsecond\n[stderr]\n"), "{ran}");
    assert_eq!((&ran["exitCode"], &ran["notes"]), (&json!(1), &json!(["exit code 1"])));
    assert!(ran["enforced"].as_array().unwrap().contains(&json!("file-contents")), "{ran}");

    // Its input is not the server's, or this would swallow the next request.
    assert_eq!(run(&mut client, "cat")["content"], "");
    assert_eq!(
        client.text("run_command", json!({ "command": "cat f", "cwd": "~/second" })),
        "second"
    );
    client.fails("run_command", json!({ "command": "cat f", "cwd": "~/outside" }), "outside");

    let mut read_only = fixture.serve(&["root", "--allow-commands", "--read-only"]);
    assert_ne!(run(&mut read_only, "echo x > f")["exitCode"], 0);
    assert_eq!(fixture.text("root/f"), "root");
}

#[test]
fn output_and_time_are_bounded() {
    if !can_confine() {
        return;
    }
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root", "--allow-commands", "--max-bytes=1000"]);
    let ran = run(&mut client, "seq 100000");
    let text = ran["content"].as_str().unwrap();
    assert!(text.starts_with("1\n2\n") && text.ends_with("100000\n") && text.len() < 1100, "{ran}");

    let slow = json!({ "command": "echo begun; sleep 600", "timeoutSeconds": 1 });
    let ran = client.call("run_command", slow).unwrap();
    assert_eq!((&ran["timedOut"], ran.get("exitCode")), (&json!(true), None));

    let mut capped = fixture.serve(&["root", "--allow-commands", "--timeout=0.2"]);
    let ran = capped.call("run_command", json!({ "command": "sleep 600", "timeoutSeconds": 900 }));
    assert!(ran.unwrap()["notes"][0].as_str().unwrap().contains("limit of 200ms"));
}

#[test]
fn a_command_stops_when_its_request_is_cancelled() {
    if !can_confine() {
        return;
    }
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root", "--allow-commands"]);
    let (id, is_gone) = start_sleeper(&fixture, &mut client);
    assert_eq!(client.read("f").unwrap(), "root");
    client.notify("notifications/cancelled", json!({ "requestId": id }));
    wait_until(is_gone);
    assert_eq!(run(&mut client, "printf again")["content"], "again");
}

#[test]
fn no_command_outlives_the_server() {
    if !can_confine() {
        return;
    }
    for is_killed in [false, true] {
        let fixture = Fixture::new();
        let mut client = fixture.serve(&["root", "--allow-commands"]);
        let (_, is_gone) = start_sleeper(&fixture, &mut client);
        if is_killed {
            client.server.kill().unwrap();
        }
        assert_eq!(client.close().success(), !is_killed);
        wait_until(is_gone);
    }
}
