//! Taking a checkpoint of the first folder, comparing with one, and restoring one.

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;

use beneath::ErrorKind;
use beneath::checkpoint::Checkpoints;
use camino::Utf8Path;
use rmcp::model::JsonObject;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

use crate::mcp::arguments::PathArgument;
use crate::mcp::call::{Call, schema};
use crate::mcp::context::{Cancellation, Context};
use crate::mcp::protocol::Protocol;
use crate::mcp::reply::{Outcome, Reply};

/// How many checkpoints, or skipped entries, a message names.
const MAX_NAMED: usize = 10;

/// Save the state of the first allowed folder, with ignored files, so that diff can show later
/// changes and restore can undo them. Take one before risky edits or commands.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::mcp) struct Take {
    /// A name that no checkpoint has yet. The default is the next number.
    name: Option<String>,
}

impl Call for Take {
    fn run(self, context: &Context) -> Outcome {
        let taken = open(context)?.create(given(&self.name))?;
        let (name, entries) = (taken.name(), taken.entries());
        let reply = reply(format!("Saved checkpoint {name:?}, of {entries} entries"), context);
        Ok(reply.with_structure(&Taken { name, reply: &reply }))
    }

    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<Taken<'_>>())
    }
}

/// Show what has changed in the first allowed folder since a checkpoint, by tools or by commands:
/// one line for each entry, then a patch in git's format.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::mcp) struct Diff {
    /// The checkpoint. The default is the last that was not taken by a restore.
    name: Option<String>,
    /// Compare only these files and folders.
    paths: Option<Vec<PathArgument>>,
    /// Leave out the patch.
    summary_only: Option<bool>,
}

impl Call for Diff {
    fn run(self, context: &Context) -> Outcome {
        let (checkpoints, name, paths) = (open(context)?, given(&self.name), paths(self.paths));
        let diff = checkpoints.diff(name, &paths).map_err(|error| explain(&error, &checkpoints))?;
        let mut out = Bounded::new(context);
        if diff.is_empty() {
            out.write_all(b"No changes")?;
        } else if writeln!(out, "{diff}").is_ok() && self.summary_only != Some(true) {
            match checkpoints.patch(name, &paths, &mut out) {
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

/// Make the first allowed folder what it was at a checkpoint. Whatever was added since is deleted.
/// The present state is saved first as a new checkpoint, so a restore can be undone.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::mcp) struct Restore {
    /// The checkpoint.
    name: String,
    /// Restore only these files and folders. The default is everything.
    paths: Option<Vec<PathArgument>>,
}

impl Call for Restore {
    fn run(self, context: &Context) -> Outcome {
        let checkpoints = open(context)?;
        let restored = checkpoints.restore(&self.name, &paths(self.paths));
        let restored = restored.map_err(|error| explain(&error, &checkpoints))?;
        let (undo, skipped) = (restored.undo().name(), restored.skipped());
        let text = format!("Restored {:?}. To undo that, restore {undo:?}", self.name);
        let some_skipped = (!skipped.is_empty()).then(|| {
            let (count, named) = (skipped.len(), &skipped[..skipped.len().min(MAX_NAMED)]);
            format!("{count} could not be restored, such as {named:?}")
        });
        let reply = reply(text, context).note(some_skipped);
        Ok(reply.with_structure(&Restored { undo, skipped: skipped.len(), reply: &reply }))
    }

    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<Restored<'_>>())
    }
}

#[derive(Serialize, JsonSchema)]
struct Taken<'a> {
    /// Names the checkpoint for diff and restore.
    name: &'a str,
    #[serde(flatten)]
    reply: &'a Reply,
}

#[derive(Serialize, JsonSchema)]
struct Compared<'a> {
    /// How many entries differ.
    changes: usize,
    #[serde(flatten)]
    reply: &'a Reply,
}

#[derive(Serialize, JsonSchema)]
struct Restored<'a> {
    /// The checkpoint of the state just before.
    undo: &'a str,
    /// How many entries may still differ, such as protected ones.
    skipped: usize,
    #[serde(flatten)]
    reply: &'a Reply,
}

/// For each call, since the client's roots may have changed which folder is first.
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
fn reply(text: String, context: &Context) -> Reply {
    let (grant, running) = (&context.grant, context.jobs.running());
    let first = grant.sandbox.root();
    let is_elsewhere =
        |folder| grant.sandbox.validate_path(folder).is_ok_and(|at| !at.starts_with(first));
    let others = grant.folders.iter().any(is_elsewhere);
    let busy = format!("commands {running:?} are still running, and may be changing files");
    Reply::new(text)
        .note(others.then(|| format!("checkpoints cover only {first:?}, not the other folders")))
        .note((!running.is_empty()).then_some(busy))
}

/// There is no tool that lists checkpoints, so a wrong name is answered with the right ones.
fn explain(error: &beneath::Error, checkpoints: &Checkpoints) -> String {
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
        let (limit, cancellation) = (context.settings.max_bytes, context.cancellation.clone());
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
