//! The confined shell.

use std::time::Duration;

use beneath::exec::{Child, ExitStatus, Signal, Signaller, Stdio};
use rmcp::model::JsonObject;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

use crate::mcp::arguments::{Count, PathArgument, count};
use crate::mcp::catalog::{self, Call, Context};
use crate::mcp::reply::{Outcome, Reply};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
/// Unless the operator set another.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// How much of a stream is kept to choose its start and its end from.
const CAPTURED: usize = 8 << 20;

/// Run a command line in /bin/sh and wait for it. It reaches the same folders under the same rules
/// as the other tools, and has no network unless the operator allowed it. Its input is empty, and
/// whatever it leaves in the background is killed when it ends.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::mcp) struct Run {
    command: String,
    /// The folder to start in. The default is the first allowed folder.
    cwd: Option<PathArgument>,
    /// Kill it after this many seconds. The default is 120, and the server has a maximum.
    timeout_seconds: Option<Count>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Ran<'a> {
    #[serde(flatten)]
    reply: &'a Reply,
    /// Absent if a signal or the timeout ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    timed_out: bool,
    /// The guarantees that the kernel enforced.
    enforced: Vec<&'static str>,
    /// Those that it did not.
    not_enforced: Vec<&'static str>,
}

impl Call for Run {
    fn run(self, context: &Context) -> Outcome {
        let flags = &context.settings.commands;
        let asked = count(self.timeout_seconds).map_or(DEFAULT_TIMEOUT, Duration::from_secs);
        let timeout = asked.min(flags.timeout().unwrap_or(MAX_TIMEOUT));
        let mut command = context.tools.sandbox().shell(&self.command);
        flags.apply(&mut command)?;
        command.timeout(timeout);
        if let Some(folder) = &self.cwd {
            command.current_dir(folder.as_ref());
        }
        // The server's own streams carry the protocol.
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if context.request.ct.is_cancelled() {
            return Err("the call was cancelled".into());
        }
        let child = command.max_output(CAPTURED).spawn()?;
        kill_when_cancelled(&child, context);
        let output = child.wait_with_output()?;

        // Each stream gets half of the room, and what the other does not need.
        let room = context.settings.max_bytes;
        let share = |other: &[u8]| room - other.len().min(room / 2);
        let mut text = both_ends(&output.stdout, share(&output.stderr));
        if !output.stderr.is_empty() {
            let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
            text += &format!("{gap}[stderr]\n{}", both_ends(&output.stderr, share(&output.stdout)));
        }
        let is_cut = output.stdout.len() + output.stderr.len() > room;
        let is_lost = output.stdout_truncated || output.stderr_truncated;
        let reply = Reply::new(text)
            .note(is_lost.then(|| format!("output past {} MiB was dropped", CAPTURED >> 20)))
            .note(is_cut.then(|| "cut: to see it all, send it to a file and read that".to_owned()))
            .note(ending(&output.status, timeout));
        let enforcement = output.status.enforcement();
        Ok(reply.with_structure(&Ran {
            reply: &reply,
            exit_code: output.status.code(),
            timed_out: output.status.timed_out(),
            enforced: enforcement.enforced().map(|held| held.as_str()).collect(),
            not_enforced: enforcement.not_enforced().map(|(missing, _)| missing.as_str()).collect(),
        }))
    }

    fn output() -> JsonObject {
        catalog::schema::<Ran<'_>>()
    }
}

/// The request's token also fires once it is answered, and the task is dropped when the server
/// stops. So the task never lingers, and no command outlives the server.
fn kill_when_cancelled(child: &Child, context: &Context) {
    struct KillOnDrop(Signaller);

    impl Drop for KillOnDrop {
        fn drop(&mut self) {
            self.0.send(Signal::Kill);
        }
    }

    let (killer, token) = (KillOnDrop(child.signaller()), context.request.ct.clone());
    tokio::spawn(async move {
        token.cancelled().await;
        drop(killer);
    });
}

/// A build or a test run says the most at its end, so the middle is what goes.
fn both_ends(stream: &[u8], room: usize) -> String {
    if stream.len() <= room {
        return String::from_utf8_lossy(stream).into_owned();
    }
    let text = String::from_utf8_lossy(stream);
    let head = text.floor_char_boundary(room / 2);
    let tail = text.ceil_char_boundary(text.len() - room / 2);
    format!("{}\n[{} bytes left out]\n{}", &text[..head], tail - head, &text[tail..])
}

fn ending(status: &ExitStatus, timeout: Duration) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exit code {code}"),
        (None, Some(signal)) => format!("killed by signal {signal}"),
        (None, None) => format!("killed at its time limit of {timeout:?}; see timeoutSeconds"),
    }
}
