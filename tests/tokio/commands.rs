//! Commands.

use std::io::Write;
use std::time::Duration;

use beneath::ErrorKind;
use beneath::exec::Stdio;
use beneath::tokio::Sandbox;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{eventually, poll_once};

/// `None` if this host can confine no command.
async fn workspace() -> Option<Sandbox> {
    let ws = Sandbox::from(beneath::Sandbox::temp().unwrap());
    match ws.shell("true").status_async().await {
        Err(error) if error.kind() == ErrorKind::NotEnforceable => {
            assert!(std::env::var_os("CI").is_none(), "{error}");
            let _ = writeln!(std::io::stderr(), "NOT RUN: {error}");
            None
        }
        status => {
            assert!(status.unwrap().success());
            Some(ws)
        }
    }
}

#[tokio::test]
async fn a_command_is_awaited_and_streamed() {
    let Some(ws) = workspace().await else { return };
    let output = tokio::spawn(ws.shell("echo out; echo err >&2; exit 3").output_async())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        (output.status.code(), &*output.stdout, &*output.stderr),
        (Some(3), &b"out\n"[..], &b"err\n"[..])
    );
    let slow = ws.shell("sleep 600").timeout(Duration::from_millis(50)).status_async().await;
    assert!(slow.unwrap().timed_out());
    assert!(ws.command("no-such-program").output_async().await.is_err());

    let mut child =
        ws.command("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn_async().await.unwrap();
    child.stdin.as_mut().unwrap().write_all(b"echo").await.unwrap();
    let mut echo = [0; 4];
    child.stdout.as_mut().unwrap().read_exact(&mut echo).await.unwrap();
    assert_eq!(&echo, b"echo");
    assert!(child.wait().await.unwrap().success() && child.wait().await.unwrap().success());
}

/// Each process in the tree holds a pipe, which ends only when the last is gone.
#[tokio::test]
async fn dropping_a_future_or_a_child_leaves_no_process() {
    let Some(ws) = workspace().await else { return };
    for moment in ["launching", "running", "spawned"] {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = ws.shell(format!("sleep 600 & touch {moment}; sleep 600"));
        command.stdout(writer).timeout(None);
        let has_started = eventually(|| ws.as_sync().try_exists(moment).unwrap());
        match moment {
            "launching" => drop(poll_once(command.output_async()).await),
            "running" => tokio::select! {
                ended = command.output_async() => panic!("{ended:?}"),
                () = has_started => {}
            },
            _ => drop((command.spawn_async().await.unwrap(), has_started.await)),
        }
        drop(command);
        let reading = std::thread::spawn(|| std::io::read_to_string(reader));
        eventually(|| reading.is_finished()).await;
    }
}
