//! The order of pipelined calls, their cancellation, and the end of the input.

use std::fs::File;
use std::io::Write;

use serde_json::json;

use crate::Fixture;
use crate::client::Client;

/// Starts a search that would take many minutes, all of it inside one line.
fn start_slow_grep(fixture: &Fixture, client: &mut Client) -> u64 {
    if !fixture.top.join("root/line").exists() {
        fixture.put("root/line", "é ab ".repeat(700_000));
    }
    client.send_call("grep", json!({ "path": "line", "pattern": r"\b(?:.?){3000}\d\d" }))
}

#[test]
fn a_read_sees_every_change_sent_before_it() {
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root"]);
    let mut reads = std::collections::HashMap::new();
    for n in 0..50 {
        client
            .send_call("write_file", json!({ "path": format!("f{n}"), "content": n.to_string() }));
        reads.insert(client.send_call("read_text_file", json!({ "path": format!("f{n}") })), n);
    }
    for answer in client.drain() {
        if let Some(n) = reads.remove(&answer["id"].as_u64().unwrap()) {
            assert_eq!(answer["result"]["content"][0]["text"], n.to_string());
        }
    }
    assert!(reads.is_empty());
}

#[test]
fn every_queued_change_is_made_after_the_input_ends() {
    // More than the server takes in at once.
    const CALLS: usize = 9000;
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root"]);
    // Two writes wait for this lock, for longer than rmcp would wait for them.
    let lock = File::open(fixture.path("root/f")).unwrap();
    lock.lock().unwrap();
    let mut input = client.server.stdin.take().unwrap();
    std::thread::spawn(move || {
        for n in 0..CALLS {
            let (name, arguments) = match CALLS - n {
                1 => ("write_file", json!({ "path": "last", "content": "done" })),
                2 | 3 => ("write_file", json!({ "path": "f", "content": "" })),
                _ => ("create_directory", json!({ "path": format!("new/{n}") })),
            };
            let params = json!({ "name": name, "arguments": arguments });
            // Reusing one id is against the protocol, but scripts do it.
            let call =
                json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
            input.write_all(format!("{call}\n").as_bytes()).unwrap();
        }
    });
    assert_eq!(client.drain().len(), CALLS);
    assert!(client.close().success());
    assert_eq!(std::fs::read_dir(fixture.path("root/new")).unwrap().count(), CALLS - 3);
    assert_eq!(fixture.text("root/last"), "done");
}

#[test]
fn calls_do_not_wait_for_roots_after_the_input_ends() {
    let fixture = Fixture::new();
    let mut client = fixture.start(&["root"]).initialize(Some(json!({})));
    for _ in 0..100 {
        client.send_call("delete", json!({ "path": "f" }));
    }
    let answers = client.drain();
    let refusals = answers.iter().filter(|answer| answer.to_string().contains("closed the input"));
    assert!(refusals.count() > 90);
    assert_eq!(fixture.text("root/f"), "root");
}

#[test]
fn cancelled_searches_free_their_slots_and_hold_up_no_change() {
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root"]);
    let searches: Vec<_> = (0..8).map(|_| start_slow_grep(&fixture, &mut client)).collect();
    client.text("write_file", json!({ "path": "f", "content": "new" }));
    for id in searches {
        client.notify("notifications/cancelled", json!({ "requestId": id }));
    }
    assert_eq!(client.read("f").unwrap(), "new");
    assert_eq!(client.drain().len(), 0);
}

#[cfg(target_os = "linux")]
#[test]
fn a_search_is_cancelled_while_the_client_is_not_reading() {
    let fixture = Fixture::new();
    fixture.put("root/big", "line\n".repeat(50_000));
    let mut client = fixture.serve(&["root"]);
    let search = start_slow_grep(&fixture, &mut client);
    crate::client::wait_until(|| client.has_open("root/line"));
    // Each answer is larger than a pipe.
    for _ in 0..4 {
        client.send_call("read_text_file", json!({ "path": "big" }));
    }
    std::thread::sleep(std::time::Duration::from_millis(500));
    for _ in 0..10 {
        client.send("ping", json!({}));
    }
    assert!(client.has_open("root/line"));
    client.notify("notifications/cancelled", json!({ "requestId": search }));
    crate::client::wait_until(|| !client.has_open("root/line"));
    assert_eq!(client.drain().len(), 14);
}
