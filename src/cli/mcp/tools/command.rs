//! The confined shell, in the foreground and in the background.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Duration;

use crate::Sandbox;
use crate::exec::{Command, ExitStatus, GrantRequest};
use rmcp::model::{CallToolResult, ContentBlock, JsonObject};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

use super::checkpoint::{finish_run, start_run};
use crate::cli::mcp::arguments::{Count, PathArgument, count};
use crate::cli::mcp::call::{ToolCall, schema};
use crate::cli::mcp::cancellation::CANCELLED;
use crate::cli::mcp::context::Context;
use crate::cli::mcp::jobs::{Input, Job, JobReport};
use crate::cli::mcp::lacks::{Launch, Refused};
use crate::cli::mcp::protocol::Protocol;
use crate::cli::mcp::reply::{ToolReply, ToolResult};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
/// The longest that a call waits for a command, unless the operator set a timeout.
const MAX_WAIT: Duration = Duration::from_secs(3600);
const ANSWER_WAIT: Duration = Duration::from_secs(5);
/// The time between `SIGTERM` and `SIGKILL`.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// Run a command line in {shell} and wait for it. It reaches the same directories under the same rules
/// as the other tools, and has no network unless the operator allowed it. Its input is empty.
/// Files in $HOME and $TMPDIR, localhost and processes left in the background last from one call to the
/// next. Variables and the working directory do not. To read a server's or a long build's output later,
/// use start_command.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::cli::mcp) struct RunCommand {
    command: String,
    /// The directory to start in. The default is the first allowed directory.
    cwd: Option<PathArgument>,
    /// Variables to set for this command.
    env: Option<BTreeMap<String, String>>,
    /// Kill it after this many seconds. The default is 120, and the server has a maximum.
    timeout_seconds: Option<Count>,
    /// Take a checkpoint first, so that undo can take back just what this command changes. It needs the undo tool.
    checkpoint: Option<bool>,
}

impl ToolCall for RunCommand {
    fn joins_open_run(arguments: &JsonObject) -> bool {
        arguments.get("checkpoint") != Some(&true.into())
    }

    fn run(self, context: &Context) -> ToolResult {
        let asked = seconds(self.timeout_seconds).unwrap_or(DEFAULT_TIMEOUT);
        let timeout = asked.min(context.settings.commands.timeout().unwrap_or(MAX_WAIT));
        let run = (self.checkpoint == Some(true)).then(|| start_run(context)).transpose()?;
        let sandbox = run.as_ref().map_or(context.tools.sandbox(), |run| run.sandbox());
        let described =
            launch(sandbox, self.command, self.cwd, self.env, context).and_then(|launch| {
                let job =
                    Job::start(launch, Input::Empty, Some(timeout), context.settings.max_bytes())?;
                job.wait(Duration::MAX, &context.cancellation, &context.progress)?;
                Ok(describe(&job, job.report(context.settings.max_bytes())?, context))
            });
        let changes = run.map(finish_run).unwrap_or_default();
        let (reply, state) = described?;
        let reply = changes.into_iter().fold(reply, ToolReply::note);
        let structure = Foreground { reply: &reply, state };
        Ok(structure.state.explain(reply.with_structure(&structure)))
    }

    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<Foreground<'_>>())
    }
}

/// Start a command line in {shell} in the background, confined as by run_command, and get its id
/// for read_command and stop_command. Do not end it with &. Other commands can connect to it on
/// localhost, and share its $HOME and $TMPDIR.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::cli::mcp) struct StartCommand {
    command: String,
    /// The directory to start in. The default is the first allowed directory.
    cwd: Option<PathArgument>,
    /// Variables to set for this command.
    env: Option<BTreeMap<String, String>>,
    /// Kill it after this many seconds. The default is no limit, unless the server has one.
    timeout_seconds: Option<Count>,
    /// Give it a terminal, so that write_command can type into it. Use this for an interpreter or a debugger.
    terminal: Option<bool>,
}

impl ToolCall for StartCommand {
    fn joins_open_run(_: &JsonObject) -> bool {
        true
    }

    fn run(self, context: &Context) -> ToolResult {
        let limits = [seconds(self.timeout_seconds), context.settings.commands.timeout()];
        let timeout = limits.into_iter().flatten().min();
        let input = if self.terminal == Some(true) { Input::Terminal } else { Input::Empty };
        let launch = launch(context.tools.sandbox(), self.command, self.cwd, self.env, context)?;
        let (id, job) = context
            .connection
            .jobs
            .add(|| Job::start(launch, input, timeout, context.settings.max_bytes()))?;
        // The client gets no answer to a cancelled call, and so would never learn the id.
        if context.cancellation.is_cancelled() {
            job.stop(Duration::ZERO);
        }
        let text = format!("Started command {id}");
        background(id, &job, JobReport { text, is_cut: false, status: None }, context)
    }

    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<Background<'_>>())
    }
}

/// Give what a background command has written since the last read, and whether it has ended.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::cli::mcp) struct ReadCommand {
    /// The id that start_command gave.
    id: Count,
    /// First wait up to this many seconds for it to end. The default is not to wait.
    wait_seconds: Option<Count>,
}

impl ToolCall for ReadCommand {
    fn run(self, context: &Context) -> ToolResult {
        let job = context.connection.jobs.get(self.id.0)?;
        job.wait(
            seconds(self.wait_seconds).unwrap_or_default().min(MAX_WAIT),
            &context.cancellation,
            &context.progress,
        )?;
        background(self.id.0, &job, job.report(context.settings.max_bytes())?, context)
    }

    fn output(protocol: Protocol) -> Option<JsonObject> {
        StartCommand::output(protocol)
    }
}

/// Type into a background command that has a terminal, and give what it writes until it falls silent.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::cli::mcp) struct WriteCommand {
    /// The id that start_command gave.
    id: Count,
    /// The keys to type. End a line with a line feed. U+0003 is Ctrl-C, and U+0004 is Ctrl-D.
    input: String,
    /// Wait at most this many seconds for its answer. The default is 5.
    wait_seconds: Option<Count>,
}

impl ToolCall for WriteCommand {
    fn run(self, context: &Context) -> ToolResult {
        let job = context.connection.jobs.get(self.id.0)?;
        let limit = seconds(self.wait_seconds).unwrap_or(ANSWER_WAIT).min(MAX_WAIT);
        job.type_in(&self.input, limit, &context.cancellation, &context.progress)?;
        background(self.id.0, &job, job.report(context.settings.max_bytes())?, context)
    }

    fn output(protocol: Protocol) -> Option<JsonObject> {
        StartCommand::output(protocol)
    }
}

/// End a background command and all that it started, and give the rest of its output. It gets
/// SIGTERM, and SIGKILL two seconds later.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::cli::mcp) struct StopCommand {
    /// The id that start_command gave.
    id: Count,
}

impl ToolCall for StopCommand {
    fn run(self, context: &Context) -> ToolResult {
        let job = context.connection.jobs.get(self.id.0)?;
        job.stop(STOP_GRACE);
        background(self.id.0, &job, job.report(context.settings.max_bytes())?, context)
    }

    fn output(protocol: Protocol) -> Option<JsonObject> {
        StartCommand::output(protocol)
    }
}

#[derive(Serialize, JsonSchema)]
struct Foreground<'a> {
    #[serde(flatten)]
    reply: &'a ToolReply,
    #[serde(flatten)]
    state: CommandState,
}

#[derive(Serialize, JsonSchema)]
struct Background<'a> {
    /// Names the command for read_command and stop_command.
    id: u64,
    running: bool,
    #[serde(flatten)]
    rest: Foreground<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct CommandState {
    /// Absent while it runs, and if a signal or the timeout ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    timed_out: bool,
    /// The guarantees that the kernel enforced.
    enforced: Vec<&'static str>,
    /// Those that it did not.
    not_enforced: Vec<&'static str>,
    /// What the sandbox refused it, once it has ended. Only the user can change that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    refusals: Vec<String>,
    /// The same as data, with the outside paths that it could not see.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    refused: Vec<Refused>,
}

impl CommandState {
    /// Adds the refusals as a text block, for clients that show the model no structured content.
    fn explain(&self, mut result: CallToolResult) -> CallToolResult {
        let lines: Vec<_> = self.refusals.iter().map(|line| format!("[{line}]")).collect();
        result.content.extend((!lines.is_empty()).then(|| ContentBlock::text(lines.join("\n"))));
        result
    }
}

fn shell(sandbox: &Sandbox, line: &str, context: &Context) -> Result<Command, Box<dyn Error>> {
    // Not every shell takes `--` here. A space keeps the line from being read as an option.
    let space = if line.starts_with(['-', '+']) { " " } else { "" };
    let mut command = sandbox.command(context.settings.shell());
    context.settings.commands.apply(command.arg("-c").arg(format!("{space}{line}")))?;
    if cfg!(target_os = "linux") && context.settings.ask && !context.settings.commands.grants.net {
        // Only the proxy learns which hosts a command wants, and it runs only if some host is allowed.
        command.allow_host("nothing.invalid");
    }
    context.connection.admit(&mut command)?;
    Ok(command)
}

fn launch(
    sandbox: &Sandbox,
    line: String,
    cwd: Option<PathArgument>,
    env: Option<BTreeMap<String, String>>,
    context: &Context,
) -> Result<Launch, Box<dyn Error>> {
    let (mut command, mut start) = (shell(sandbox, &line, context)?, sandbox.root().to_owned());
    command.envs(env.into_iter().flatten());
    if let Some(directory) = &cwd {
        command.current_dir(directory.as_ref());
        start.push(directory.as_ref());
    }
    if context.cancellation.is_cancelled() {
        return Err(CANCELLED.into());
    }
    Ok(Launch { command, sandbox: sandbox.clone(), line, start })
}

/// Notes the grants in `refused` that are worth asking for. A grant with which no command can start, as when
/// a rule denies the path, would break every later call.
fn note_lacked(refused: &[Refused], context: &Context) {
    let is_usable = |grant: &GrantRequest| {
        let trial = shell(context.tools.sandbox(), "exit 0", context);
        trial.is_ok_and(|mut trial| grant.add_to(&mut trial).output().is_ok())
    };
    let wanted = refused
        .iter()
        .filter_map(|it| it.request.clone())
        .filter(|it| context.connection.approvals.is_new(it));
    let mut lacked = context.lacked.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    lacked.extend(wanted.filter(is_usable));
}

fn seconds(argument: Option<Count>) -> Option<Duration> {
    count(argument).map(Duration::from_secs)
}

fn background(id: u64, job: &Job, report: JobReport, context: &Context) -> ToolResult {
    let running = report.status.is_none();
    let (reply, state) = describe(job, report, context);
    let structure = Background { id, running, rest: Foreground { reply: &reply, state } };
    Ok(structure.rest.state.explain(reply.with_structure(&structure)))
}

fn describe(
    job: &Job,
    JobReport { text, is_cut, status }: JobReport,
    context: &Context,
) -> (ToolReply, CommandState) {
    let ending = match (&status, job.timeout) {
        (None, _) => "running".to_owned(),
        (Some(status), Some(limit)) if status.timed_out() => {
            format!("killed at its time limit of {limit:?}; see timeoutSeconds")
        }
        (Some(status), _) => status.to_string(),
    };
    let reply = ToolReply::new(text)
        .note(is_cut.then(|| "cut: to see it all, send it to a file and read that".to_owned()))
        .note(ending);
    let enforcement = status.as_ref().map_or(&job.enforcement, ExitStatus::enforcement);
    let refused = Vec::from_iter(status.iter().flat_map(|status| job.launch.refused(status)));
    if context.settings.ask {
        note_lacked(&refused, context);
    }
    let state = CommandState {
        refused,
        exit_code: status.as_ref().and_then(ExitStatus::code),
        timed_out: status.as_ref().is_some_and(ExitStatus::timed_out),
        enforced: enforcement.enforced().map(|held| held.as_str()).collect(),
        not_enforced: enforcement.not_enforced().map(|(missing, _)| missing.as_str()).collect(),
        refusals: status.iter().flat_map(crate::cli::run::refusals::summary).collect(),
    };
    (reply, state)
}
