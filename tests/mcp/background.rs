//! `start_command`, `read_command` and `stop_command`.

use std::fs::File;

use serde_json::{Value, json};

use crate::Fixture;
use crate::client::{Client, wait_until};
use crate::commands::can_confine;

fn start(client: &mut Client, script: &str) -> Value {
    client.call("start_command", json!({ "command": script })).unwrap()["id"].take()
}

fn finish(client: &mut Client, id: &Value) -> Value {
    client.call("read_command", json!({ "id": id, "waitSeconds": 50 })).unwrap()
}

fn first_output(client: &mut Client, id: &Value) -> String {
    let mut text = String::new();
    wait_until(|| {
        text = client.text("read_command", json!({ "id": id }));
        !text.is_empty()
    });
    text
}

#[test]
fn each_read_gives_the_new_output_and_the_last_gives_the_exit_code() {
    if !can_confine() {
        return;
    }
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root", "--allow-commands"]);
    // The pause is in the middle of an "é".
    let id = start(
        &mut client,
        r"printf 'caf\303'; until [ -e go ]; do sleep 0.01; done; printf '\251'; cat f >&2; exit 3",
    );
    assert_eq!(first_output(&mut client, &id), "caf");
    let idle = client.call("read_command", json!({ "id": id })).unwrap();
    assert_eq!((&idle["content"], &idle["running"]), (&json!(""), &json!(true)));

    client.text("write_file", json!({ "path": "go", "content": "" }));
    let last = finish(&mut client, &id);
    assert_eq!(last["content"], "é\n[stderr]\nroot");
    assert_eq!((&last["running"], &last["exitCode"]), (&json!(false), &json!(3)));
    let again = client.call("stop_command", json!({ "id": id })).unwrap();
    assert_eq!((&again["content"], &again["exitCode"]), (&json!(""), &json!(3)));
    client.fails("read_command", json!({ "id": 99 }), "no command with id 99");
}

#[test]
fn a_background_command_has_the_servers_rules_and_limits() {
    if !can_confine() {
        return;
    }
    let fixture = Fixture::new();
    fixture.put("root/.env", "TOKEN");
    for (flag, sees_it) in [("--deny=other", true), ("--deny=.env", false)] {
        let mut client = fixture.serve(&["root", "--allow-commands", flag]);
        let id = start(&mut client, "cat .env");
        assert_eq!(finish(&mut client, &id)["content"] == "TOKEN", sees_it);
    }
    let mut capped = fixture.serve(&["root", "--allow-commands", "--timeout=0.2"]);
    let id = start(&mut capped, "sleep 600");
    assert_eq!(finish(&mut capped, &id)["timedOut"], true);

    let mut off = fixture.serve(&["root"]);
    for tool in ["start_command", "read_command", "stop_command"] {
        off.fails(tool, json!({}), "--allow-commands");
    }
}

#[test]
fn a_stop_asks_first_and_then_kills() {
    if !can_confine() {
        return;
    }
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root", "--allow-commands"]);
    let mut stop = |trap: &str| {
        let script = format!("trap '{trap}' TERM; echo ready; while :; do sleep 600 & wait; done");
        let id = start(&mut client, &script);
        first_output(&mut client, &id);
        client.call("stop_command", json!({ "id": id })).unwrap()
    };
    assert_eq!(stop("echo bye; exit")["content"], "bye\n");
    assert_eq!(stop("")["notes"], json!(["killed by signal 9"]));
}

#[test]
fn commands_and_their_output_are_bounded() {
    if !can_confine() {
        return;
    }
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root", "--allow-commands", "--max-bytes=1000"]);
    let flood = start(&mut client, "yes | head -c 30000000; echo end");
    let text = finish(&mut client, &flood)["content"].take().to_string();
    assert!(text.len() < 1600 && text.ends_with(r#"end\n""#), "{text}");

    let running: Vec<_> = (0..8).map(|_| start(&mut client, "sleep 600")).collect();
    client.fails("start_command", json!({ "command": "true" }), "8 commands are running");
    client.call("stop_command", json!({ "id": running[7] })).unwrap();
    for _ in 0..32 {
        let id = start(&mut client, "true");
        assert_eq!(finish(&mut client, &id)["exitCode"], 0);
    }
    client.fails("read_command", json!({ "id": flood }), "no command with id");
    assert_eq!(client.call("read_command", json!({ "id": running[0] })).unwrap()["running"], true);
}

#[test]
fn a_background_command_outlives_a_cancelled_read_but_not_the_server() {
    if !can_confine() {
        return;
    }
    for is_killed in [false, true] {
        let fixture = Fixture::new();
        let mut client = fixture.serve(&["root", "--allow-commands"]);
        let id = start(&mut client, "exec 9<f; flock 9; echo locked; touch started; sleep 600");
        wait_until(|| fixture.top.join("root/started").exists());
        let read = client.send_call("read_command", json!({ "id": id, "waitSeconds": 600 }));
        client.notify("notifications/cancelled", json!({ "requestId": read }));
        assert_eq!(first_output(&mut client, &id), "locked\n");

        let file = File::open(fixture.path("root/f")).unwrap();
        assert!(file.try_lock().is_err());
        if is_killed {
            client.server.kill().unwrap();
        }
        assert_eq!(client.close().success(), !is_killed);
        wait_until(|| file.try_lock().is_ok());
    }
}
