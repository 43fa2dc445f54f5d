use serde_json::{Value, json};

use crate::Fixture;

const PARSE_ERROR: i64 = -32700;
const INVALID_REQUEST: i64 = -32600;

#[test]
fn a_malformed_message_gets_an_error_and_the_server_goes_on() {
    let fixture = Fixture::new();
    let deep = format!(r#"{{"params":{}{},"id":4}}"#, "[".repeat(9000), "]".repeat(9000));
    let cases: [(&[u8], i64, Value); 8] = [
        (b"hello", PARSE_ERROR, Value::Null),
        (b"{\"jsonrpc\":\"2.0\",\"id\":1,", PARSE_ERROR, Value::Null),
        (b"\"\xff\xfe\"", PARSE_ERROR, Value::Null),
        (
            br#"{"jsonrpc":"2.0","method":"ping","params":{"a":"\ud800"},"id":2}"#,
            PARSE_ERROR,
            json!(2),
        ),
        (deep.as_bytes(), PARSE_ERROR, json!(4)),
        (b"[]", INVALID_REQUEST, Value::Null),
        (br#"{"jsonrpc":"1.0","id":"x","method":"ping"}"#, INVALID_REQUEST, json!("x")),
        (br#"{"jsonrpc":"2.0","id":{},"method":"ping"}"#, INVALID_REQUEST, Value::Null),
    ];
    let mut client = fixture.start(&["root"]);
    assert!(client.request("tools/list", json!({}))["error"].is_object());
    for is_initialized in [false, true] {
        for (line, code, id) in &cases {
            client.send_raw([line, &b"\n"[..]].concat());
            let answer = client.receive();
            assert_eq!((&answer["error"]["code"], &answer["id"]), (&json!(code), id), "{answer}");
        }
        // None of these may be answered.
        client.send_raw("\r\n{\"jsonrpc\":\"2.0\",\"id\":77,\"result\":{}}\n{\"error\":1}\n");
        client.send_raw("\u{feff}{\"jsonrpc\":\"2.0\",\"method\":\"no/such/notification\"}\r\n");
        if !is_initialized {
            client = client.initialize(None);
        }
    }
    assert_eq!(client.request("no/such/method", json!({}))["error"]["code"], -32601);
    assert_eq!(client.request("tools/call", json!({ "name": "nope" }))["error"]["code"], -32602);
    assert_eq!(client.read("f").unwrap(), "root");
    assert!(client.close().success());
}

#[test]
fn an_oversized_request_is_answered_by_its_id() {
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root"]);
    client.send_raw(r#"{"method":"tools/call","params":{"name":"write_file","arguments":"#);
    client.send_raw(r#"{"id":1,"path":"f","content":""#);
    client.send_raw(r#"}}\",\"id\":2,\\"#.repeat((17 << 20) / 16));
    client.send_raw("\"}},\"jsonrpc\":\"2.0\",\"id\":\"big\"}\n");
    let answer = client.receive();
    assert_eq!((&answer["id"], &answer["error"]["code"]), (&json!("big"), &json!(INVALID_REQUEST)));

    let many = client.request("ping", json!({ "values": vec![0; 200_000] }));
    assert!(many["error"]["message"].as_str().unwrap().contains("JSON values"));
    assert_eq!(client.read("f").unwrap(), "root");
}

#[test]
fn pipelined_calls_are_all_answered_and_changes_keep_their_order() {
    let fixture = Fixture::new();
    let mut client = fixture.serve(&["root"]);
    client.send_call("write_file", json!({ "path": "n", "content": "0" }));
    for n in 0..40 {
        let edit = json!({ "oldText": n.to_string(), "newText": (n + 1).to_string() });
        client.send_call("edit_file", json!({ "path": "n", "edits": [edit] }));
        for _ in 0..10 {
            client.send_call("read_text_file", json!({ "path": "f" }));
        }
    }
    for _ in 0..441 {
        let answer = client.receive();
        assert!(answer["result"]["structuredContent"].is_object(), "{answer}");
    }
    assert_eq!(fixture.text("root/n"), "40");
}

#[test]
fn unusable_arguments_stop_the_server_and_an_empty_input_does_not_fail_it() {
    let fixture = Fixture::new();
    assert!(!fixture.start(&["root", "missing"]).close().success());
    assert!(!fixture.start(&[]).close().success());
    assert!(!fixture.start(&["root", "--read=second"]).close().success());
    assert!(fixture.start(&["root", "--read=second", "--allow-commands"]).close().success());
    assert!(fixture.start(&["root"]).close().success());
}
