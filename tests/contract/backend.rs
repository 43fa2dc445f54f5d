//! The async traits on `LocalSandbox`.

use std::fs::{self, File};
use std::io::Read;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, UNIX_EPOCH};

use beneath::contract::*;
use serde_json::json;

use crate::Fixture;

fn backend(fixture: &Fixture) -> Box<dyn SandboxBackend> {
    Box::new(fixture.local())
}

fn paths(listing: Vec<FileInfo>) -> Vec<String> {
    listing.into_iter().map(|info| info.path).collect()
}

#[tokio::test]
async fn reads_are_numbered_and_paged() {
    let fixture = Fixture::new();
    fixture.put("lines", "a\nb\nc\n");
    let backend = backend(&fixture);
    for (offset, limit, text) in [
        (0, 0, "     1\ta\n     2\tb\n     3\tc"),
        (1, 1, "     2\tb"),
        (2, usize::MAX, "     3\tc"),
        (usize::MAX, 0, ""),
    ] {
        assert_eq!(backend.read_file("lines", offset, limit).await.unwrap(), text);
    }
}

#[tokio::test]
async fn each_failure_has_its_variant() {
    use FileOperationError::*;
    let fixture = Fixture::new();
    assert!(fixture.works_unconfined("mkfifo fifo; head -c 9 /dev/zero > binary"));
    let backend = backend(&fixture);
    let failure = async |path| backend.read_file(path, 0, 0).await.unwrap_err();
    assert_eq!(failure("absent").await, FileNotFound);
    assert_eq!(failure(".").await, IsDirectory);
    assert_eq!(failure("a\0b").await, InvalidPath);
    assert!(matches!(failure("fifo").await, SecurityViolation(_)));
    assert!(matches!(failure("binary").await, IoError(_)));
}

#[tokio::test]
async fn results_past_the_tools_own_pages_are_whole_and_huge_ones_fail() {
    let fixture = Fixture::new();
    (0..1100).for_each(|number| fixture.put(&format!("many/{number}"), "x".repeat(600)));
    let backend = backend(&fixture);
    assert_eq!(backend.ls_info("many").await.len(), 1100);
    assert_eq!(backend.glob_info("*", "many").await.len(), 1100);
    let found = backend.grep("x", Some("many"), None).await.unwrap();
    assert!(found.len() == 1100 && found.iter().all(|line| line.text.len() == 600));

    fixture.put("huge", "x".repeat(65 << 20));
    let refusal = backend.read_file("huge", 0, 0).await.unwrap_err();
    assert!(refusal.to_string().contains("64 MiB"), "{refusal}");
}

#[tokio::test]
async fn fault_names_and_contents_are_never_shell_text() {
    let fixture = Fixture::new();
    let backend = backend(&fixture);
    let (path, text) = ("new/it's $(touch injected)", "a.*\nEOF\ntouch injected");
    let written = backend.write_file(path, text).await;
    assert_eq!(written, WriteResult { error: None, path: Some(path.into()), files_update: None });
    assert_eq!(fixture.text(path), text);

    assert_eq!(backend.edit_file(path, ".*", "'&/\\1", false).await.occurrences, Some(1));
    assert_eq!(fixture.text(path), "a'&/\\1\nEOF\ntouch injected");
    assert_eq!(backend.grep("'; touch injected; '", None, None).await, Ok(vec![]));
    assert_eq!(paths(backend.glob_info("it's*", "").await), [path]);
    assert!(!fixture.root.join("injected").exists());
}

#[tokio::test]
async fn fault_no_operation_leaves_the_root() {
    let fixture = Fixture::new();
    let backend = backend(&fixture);
    let escaped = |error| matches!(error, Some(FileOperationError::PathEscapesRoot(_)));
    for path in [fixture.ways_out("secret"), fixture.ways_out("new")].concat() {
        assert!(escaped(backend.read_file(&path, 0, 0).await.err()), "{path}");
        assert!(escaped(backend.upload_files(&[(path.clone(), vec![])]).await.remove(0).error));
        assert!(backend.write_file(&path, "").await.error.unwrap().contains("outside"));
        assert!(
            backend.edit_file(&path, "hidden", "", true).await.error.unwrap().contains("outside")
        );
        assert!(backend.grep("hidden", Some(&path), None).await.unwrap_err().contains("outside"));
        assert!(escaped(backend.download_files(&[path]).await.remove(0).error));
    }
    assert_eq!(backend.ls_info("past-secret").await, []);
    assert_eq!(backend.glob_info("secret", "").await, []);
    assert_eq!(backend.grep("hidden", None, None).await, Ok(vec![]));
    fixture.assert_outside_untouched();
    assert!(fixture.works_unconfined("grep -qR hidden ."));
}

#[tokio::test]
async fn an_edit_needs_one_match_unless_it_replaces_all() {
    let fixture = Fixture::new();
    fixture.put("twice", "a a");
    let backend = backend(&fixture);
    for (old, replace_all) in [("a", false), ("z", true), ("", true)] {
        let refused = backend.edit_file("twice", old, "b", replace_all).await;
        assert!(refused.error.is_some() && refused.path.is_none() && refused.occurrences.is_none());
    }
    assert_eq!(fixture.text("twice"), "a a");
    assert_eq!(backend.edit_file("twice", "a", "b", true).await.occurrences, Some(2));
    assert_eq!(fixture.text("twice"), "b b");
}

#[tokio::test]
async fn listings_are_sorted_and_relative_to_the_root() {
    let fixture = Fixture::new();
    fixture.put(".gitignore", "*.rs\n");
    for path in ["src/b.rs", "src/a/x.rs", "src/a.rs", "src/c.txt"] {
        fixture.put(path, "abc\na.c\n");
    }
    let backend = backend(&fixture);
    let listing = backend.ls_info(fixture.root.join("src").to_str().unwrap()).await;
    assert!(listing[0].is_dir && !listing[1].is_dir && listing[1].size == 8);
    assert_eq!(paths(listing), ["src/a", "src/a.rs", "src/b.rs", "src/c.txt"]);
    let sources = ["src/a.rs", "src/a/x.rs", "src/b.rs"];
    assert_eq!(paths(backend.glob_info("*.rs", "").await), sources);
    assert_eq!(paths(backend.glob_info("a/*", "src").await), ["src/a/x.rs"]);
    let found = sources.map(|path| GrepMatch { path: path.into(), line: 2, text: "a.c".into() });
    assert_eq!(backend.grep("a.c", None, Some("*.rs")).await.unwrap(), found);
}

#[tokio::test]
async fn any_time_can_be_listed() {
    let fixture = Fixture::new();
    let day = Duration::from_secs(86_400);
    for (time, text) in
        [(UNIX_EPOCH + day, json!("1970-01-02T00:00:00Z")), (UNIX_EPOCH - day, json!(null))]
    {
        File::open(fixture.root.join("file")).unwrap().set_modified(time).unwrap();
        let listed = json!([{ "path": "file", "is_dir": false, "size": 7, "modified_at": text }]);
        assert_eq!(json!(backend(&fixture).ls_info("").await), listed);
    }
}

#[tokio::test]
async fn transfers_keep_every_byte_and_outlast_a_failure() {
    let fixture = Fixture::new();
    let backend = backend(&fixture);
    let bytes: Vec<u8> = (0..=255).collect();
    let sent = backend.upload_files(&[(".".into(), vec![]), ("a/b".into(), bytes.clone())]).await;
    assert!(sent[0].error.is_some() && sent[1].error.is_none());
    assert_eq!(fs::read(fixture.root.join("a/b")).unwrap(), bytes);
    let fetched = backend.download_files(&["absent".into(), "a/b".into()]).await;
    assert_eq!(fetched[0].error, Some(FileOperationError::FileNotFound));
    assert_eq!(fetched[1].content, Some(bytes));
}

#[tokio::test]
async fn a_command_does_not_block_the_executor() {
    let fixture = Fixture::new();
    let backend = backend(&fixture);
    // On this one thread, the write can come only while the command is being waited for.
    let waiter = backend.execute("touch up; until [ -e go ]; do sleep 0.01; done", Some(20));
    let (ended, _) = tokio::join!(waiter, async {
        while backend.read_file("up", 0, 0).await.is_err() {}
        backend.write_file("go", "").await
    });
    assert_eq!(ended.exit_code, Some(0));
}

#[tokio::test]
async fn dropping_the_future_kills_the_command() {
    let fixture = Fixture::new();
    assert!(fixture.works_unconfined("mkfifo fifo"));
    let (backend, fifo) = (backend(&fixture), fixture.root.join("fifo"));
    let mut reader = tokio::select! {
        ended = backend.execute("exec > fifo; sleep 20; echo survived", None) => panic!("{ended:?}"),
        reader = tokio::task::spawn_blocking(|| File::open(fifo)) => reader.unwrap().unwrap(),
    };
    let mut rest = String::new();
    reader.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "");
}

#[test]
fn it_needs_no_tokio_runtime() {
    let fixture = Fixture::new();
    let backend = backend(&fixture);
    let mut future = backend.execute("cat file", None);
    let ended = loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(ended) => break ended,
            Poll::Pending => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    assert_eq!(ended.output, "inside\n");
}
