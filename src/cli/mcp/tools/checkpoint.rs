//! Taking a checkpoint of the first directory, comparing with one, restoring one, and undoing a command.

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;

use crate::ErrorKind;
use crate::checkpoint::{Checkpoints, Rollback, RollbackMode, Run};
use camino::Utf8Path;
use rmcp::model::JsonObject;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

use crate::cli::checkpoint::rollback;
use crate::cli::mcp::arguments::PathArgument;
use crate::cli::mcp::call::{ToolCall, schema};
use crate::cli::mcp::cancellation::Cancellation;
use crate::cli::mcp::context::Context;
use crate::cli::mcp::protocol::Protocol;
use crate::cli::mcp::reply::{ToolReply, ToolResult};

/// How many checkpoints, changes or conflicts a note names.
const MAX_NAMED: usize = 10;

/// Save the state of the first allowed directory, with ignored files, so that diff can show later
/// changes and restore can undo them. Take one before risky edits or commands.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::cli::mcp) struct Take {
    /// A name that no checkpoint has yet. The default is the next number.
    name: Option<String>,
}

impl ToolCall for Take {
    fn run(self, context: &Context) -> ToolResult {
        let taken = open(context)?.create(given(&self.name))?;
        let (name, entries) = (taken.name(), taken.entries());
        let reply = reply(format!("Saved checkpoint {name:?}, of {entries} entries"), context);
        Ok(reply.with_structure(&Taken { name, reply: &reply }))
    }

    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<Taken<'_>>())
    }
}

/// Show what has changed in the first allowed directory since a checkpoint, by tools or by commands:
/// one line for each entry, then a patch in git's format.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::cli::mcp) struct ShowDiff {
    /// The checkpoint. The default is the last that was not taken by a restore or an undo.
    name: Option<String>,
    /// Compare with this later checkpoint, and not with the present state. It needs name.
    to: Option<String>,
    /// Compare only these files and directories.
    paths: Option<Vec<PathArgument>>,
    /// Leave out the patch.
    summary_only: Option<bool>,
}

impl ToolCall for ShowDiff {
    fn run(self, context: &Context) -> ToolResult {
        let (checkpoints, name, paths) = (open(context)?, given(&self.name), paths(self.paths));
        let between = match (name, given(&self.to)) {
            (None, Some(_)) => return Err("to needs name, the checkpoint to compare from".into()),
            (from, to) => from.zip(to),
        };
        let diff = match between {
            Some((from, to)) => checkpoints.diff_between(from, to, &paths),
            None => checkpoints.diff(name, &paths),
        };
        let diff = diff.map_err(|error| explain(&error, &checkpoints))?;
        let summary =
            if paths.is_empty() { diff.summary().join("\n") + "\n" } else { diff.to_string() };
        let mut out = Bounded::new(context);
        if diff.is_empty() {
            out.write_all(b"No changes")?;
        } else if writeln!(out, "{summary}").is_ok() && self.summary_only != Some(true) {
            let written = match between {
                Some((from, to)) => checkpoints.patch_between(from, to, &paths, &mut out),
                None => checkpoints.patch(name, &paths, &mut out),
            };
            match written {
                Err(error) if !out.is_cut => return Err(error.into()),
                _ => {}
            }
        }
        let (changes, is_cut) = (diff.len(), out.is_cut);
        let cut = || format!("cut: {changes} entries differ; give paths to see the rest");
        let reply = reply(out.text, context).note(is_cut.then(cut));
        Ok(reply.with_structure(&Compared { changes, reply: &reply }))
    }

    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<Compared<'_>>())
    }
}

/// Make the first allowed directory what it was at a checkpoint. Whatever was added since is deleted,
/// the user's work too. The present state is saved first as a new checkpoint, so a restore can be undone.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::cli::mcp) struct Restore {
    /// The checkpoint.
    name: String,
    /// Restore only these files and directories. The default is everything.
    paths: Option<Vec<PathArgument>>,
    /// Change nothing, and say what would change.
    dry_run: Option<bool>,
}

impl ToolCall for Restore {
    fn run(self, context: &Context) -> ToolResult {
        context.connection.open_run.finish();
        let checkpoints = open(context)?;
        let done = checkpoints.restore_with(&self.name, &paths(self.paths), mode(self.dry_run));
        report(
            &done.map_err(|error| explain(&error, &checkpoints))?,
            self.dry_run,
            "restore",
            context,
        )
    }

    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<RolledBack<'_>>())
    }
}

/// Take back what your calls have changed since the last automatic checkpoint, or what one command that
/// ran with checkpoint set changed. The user's changes stay, and a path that they changed too is left
/// alone as a conflict.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::cli::mcp) struct Undo {
    /// The checkpoint that a change, run_command or an earlier undo named. The default is the latest.
    name: Option<String>,
    /// Undo only the changes to these files and directories. The default is all of them.
    paths: Option<Vec<PathArgument>>,
    /// Change nothing, and say what would change.
    dry_run: Option<bool>,
}

impl ToolCall for Undo {
    fn run(self, context: &Context) -> ToolResult {
        context.connection.open_run.finish();
        let checkpoints = open(context)?;
        let done = checkpoints.undo_with(given(&self.name), &paths(self.paths), mode(self.dry_run));
        report(&done.map_err(|error| explain(&error, &checkpoints))?, self.dry_run, "undo", context)
    }

    fn output(protocol: Protocol) -> Option<JsonObject> {
        Restore::output(protocol)
    }
}

fn mode(dry_run: Option<bool>) -> RollbackMode {
    if dry_run == Some(true) { RollbackMode::DryRun } else { RollbackMode::Save }
}

/// `tool` is the one that was called, which can also reverse what it did.
fn report(done: &Rollback, dry_run: Option<bool>, tool: &str, context: &Context) -> ToolResult {
    let (name, undo) = (done.name(), done.saved().map(|saved| saved.name()));
    let heading = match undo {
        _ if dry_run == Some(true) => format!("A dry run of {tool} {name:?}. It would change:"),
        Some(undo) if tool == "undo" => format!("Undid {name:?}. To reverse that, undo {undo:?}"),
        Some(undo) => format!("Restored {name:?}. To undo that, restore {undo:?}"),
        None => format!("Undid nothing of {name:?}"),
    };
    let mut out = Bounded::new(context);
    let is_cut =
        write!(out, "{}", [vec![heading], rollback::changes(done)].concat().join("\n")).is_err();
    let (skipped, conflicts) = (done.skipped().len(), done.conflicts().len());
    let left =
        (skipped + conflicts > 0).then(|| format!("{} could not be restored", skipped + conflicts));
    let reply = reply(out.text, context).note(is_cut.then(|| "cut: there are more changes".into()));
    let reply = abridged(rollback::shortfalls(done)).fold(reply.note(left), ToolReply::note);
    Ok(reply.with_structure(&RolledBack { undo, skipped, conflicts, reply: &reply }))
}

/// The first few of `lines`, and then how many more there are.
fn abridged(lines: Vec<String>) -> impl Iterator<Item = String> {
    let more = lines.len().checked_sub(MAX_NAMED).filter(|&more| more > 0);
    lines.into_iter().take(MAX_NAMED).chain(more.map(|more| format!("and {more} more")))
}

/// Takes the checkpoint before a command.
pub(super) fn start_run(context: &Context) -> Result<Run, Box<dyn Error>> {
    if !context.settings.checkpoints {
        return Err("checkpoint needs the server to be started with --checkpoints".into());
    }
    context.connection.open_run.finish();
    // Not `open`: a command that is cancelled still has to have its changes recorded.
    Ok(context.settings.store.open(&context.grant.sandbox)?.start_run()?)
}

/// Records the end of a command, and gives notes on what it changed.
pub(super) fn finish_run(run: Run) -> Vec<String> {
    let name = run.checkpoint().name().to_owned();
    let report = match run.finish() {
        Ok(report) => report,
        Err(error) => {
            return vec![format!("cannot tell what changed since checkpoint {name:?}: {error}")];
        }
    };
    let shared = report.shared_refs().iter().map(|moved| format!("undo leaves {moved}"));
    let outcome = match report.changes().len() {
        0 => "it changed nothing in the first allowed directory".into(),
        count => format!("it changed {count} entries; undo {name:?} takes that back"),
    };
    let lines = abridged(shared.chain(report.changes().summary()).collect());
    [outcome].into_iter().chain(lines).chain(rollback::warnings(&report)).collect()
}

#[derive(Serialize, JsonSchema)]
struct Taken<'a> {
    /// Names the checkpoint for diff and restore.
    name: &'a str,
    #[serde(flatten)]
    reply: &'a ToolReply,
}

#[derive(Serialize, JsonSchema)]
struct Compared<'a> {
    /// How many entries differ.
    changes: usize,
    #[serde(flatten)]
    reply: &'a ToolReply,
}

#[derive(Serialize, JsonSchema)]
struct RolledBack<'a> {
    /// The checkpoint of the state just before. Absent after a dry run, or an undo of nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    undo: Option<&'a str>,
    /// How many entries may still differ, such as protected ones.
    skipped: usize,
    /// How many paths an undo left alone because others changed them too.
    conflicts: usize,
    #[serde(flatten)]
    reply: &'a ToolReply,
}

/// For each call, since the client's roots may have changed which directory is first.
fn open(context: &Context) -> Result<Checkpoints, Box<dyn Error>> {
    let (cancellation, message) = (context.cancellation.clone(), context.progress.clone());
    let checkpoints = context.settings.store.open(&context.grant.sandbox)?;
    Ok(checkpoints.stop_when(move || cancellation.is_cancelled()).on_progress(move |progress| {
        if progress.entries % 256 == 1 {
            message.send_replace(Some(format!("{} entries read", progress.entries)));
        }
    }))
}

/// Models that must fill in every field send an empty string for one that they do not want.
fn given(name: &Option<String>) -> Option<&str> {
    name.as_deref().filter(|name| !name.is_empty())
}

fn paths(given: Option<Vec<PathArgument>>) -> Vec<PathBuf> {
    given.iter().flatten().map(|path| AsRef::<Utf8Path>::as_ref(path).into()).collect()
}

/// `text`, with notes on what a checkpoint cannot vouch for.
fn reply(text: String, context: &Context) -> ToolReply {
    let (grant, running) = (&context.grant, context.connection.jobs.running());
    let first = grant.sandbox.root();
    let is_elsewhere =
        |directory| grant.sandbox.validate_path(directory).is_ok_and(|at| !at.starts_with(first));
    let others = grant.directories.iter().any(is_elsewhere);
    let busy = format!("commands {running:?} are still running, and may be changing files");
    ToolReply::new(text)
        .note(
            others.then(|| format!("checkpoints cover only {first:?}, not the other directories")),
        )
        .note((!running.is_empty()).then_some(busy))
}

/// There is no tool that lists checkpoints, so a wrong name is answered with the right ones.
fn explain(error: &crate::Error, checkpoints: &Checkpoints) -> String {
    let all = (error.kind() == ErrorKind::NotFound).then(|| checkpoints.list().ok()).flatten();
    let newest = Vec::from_iter(all.iter().flatten().rev().take(MAX_NAMED).map(|it| it.name()));
    match newest.is_empty() {
        true => error.to_string(),
        false => format!("{error}. The newest checkpoints are {newest:?}."),
    }
}

/// Keeps text up to the limit on a result, and then fails so that no more is made.
struct Bounded {
    text: String,
    limit: usize,
    is_cut: bool,
    cancellation: Cancellation,
}

impl Bounded {
    fn new(context: &Context) -> Self {
        let (limit, cancellation) = (context.settings.max_bytes(), context.cancellation.clone());
        Self { text: String::new(), limit, is_cut: false, cancellation }
    }
}

impl Write for Bounded {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.text += &String::from_utf8_lossy(data);
        self.is_cut |= self.text.len() > self.limit || self.cancellation.is_cancelled();
        if self.is_cut {
            self.text.truncate(self.text.floor_char_boundary(self.limit));
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
