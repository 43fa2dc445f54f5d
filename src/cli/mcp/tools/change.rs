//! Tools that change files.

use crate::tools::{Edit, one_line};
use rmcp::model::JsonObject;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::cli::mcp::arguments::{IfVersion, PathArgument};
use crate::cli::mcp::call::ToolCall;
use crate::cli::mcp::context::Context;
use crate::cli::mcp::reply::{ToolReply, ToolResult};

const IN_PLACE: &str = "written in place, not atomically, since a rename cannot replace this file";

/// Create a file, or replace all of one, with this text as UTF-8. Missing directories are made. To
/// change part of a file use edit_file, which keeps the rest intact.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::cli::mcp) struct Write {
    path: PathArgument,
    content: String,
    #[serde(default)]
    if_version: IfVersion,
}

impl ToolCall for Write {
    fn joins_open_run(_: &JsonObject) -> bool {
        true
    }

    fn run(self, Context { tools, .. }: &Context) -> ToolResult {
        let seen = self.if_version.version()?;
        let saved = tools.save(&self.path, self.content, seen)?;
        ToolReply::new(format!("Successfully wrote to {}", one_line(&self.path.typed)))
            .note(saved.is_in_place().then(|| IN_PLACE.to_owned()))
            .version(seen.map(|_| saved.version()))
            .finish()
    }
}

/// Replace pieces of a text file, and get the diff. Either every edit is made or none is. The
/// rest of the file, its encoding and its line endings stay as they are.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(in crate::cli::mcp) struct EditFile {
    path: PathArgument,
    /// Each applies to the result of the one before.
    edits: Vec<Replacement>,
    /// Give the diff, but leave the file alone.
    #[serde(default)]
    dry_run: bool,
    #[serde(default)]
    if_version: IfVersion,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Replacement {
    /// The exact text, indentation included, with enough around it to occur only once.
    old_text: String,
    /// What takes its place, written as it is.
    new_text: String,
    /// Replace every occurrence, rather than require that there is one.
    #[serde(default)]
    replace_all: bool,
}

impl ToolCall for EditFile {
    fn joins_open_run(arguments: &JsonObject) -> bool {
        arguments.get("dryRun") != Some(&true.into())
    }

    fn run(self, Context { tools, .. }: &Context) -> ToolResult {
        let seen = self.if_version.version()?;
        let edit = self.edits.into_iter().fold(Edit::new().if_unchanged(seen), |edit, next| {
            let add = if next.replace_all { Edit::replace_all } else { Edit::replace };
            add(edit, next.old_text, next.new_text)
        });
        let real = tools.sandbox().validate_path(self.path.as_ref());
        let edited = match self.dry_run {
            true => tools.preview(&self.path, &edit)?,
            false => tools.edit(&self.path, &edit)?,
        };
        let name = real.map_or(self.path.typed, |real| real.to_string_lossy().into_owned());
        let (name, rule) = (one_line(&name), "=".repeat(67));
        let patch = format!(
            "Index: {name}\n{rule}\n--- {name}\toriginal\n+++ {name}\tmodified\n{}",
            edited.diff()
        );
        // The fence must be longer than any run of backticks inside it.
        let longest = patch.split(|c| c != '`').map(str::len).max().unwrap_or(0);
        let fence = "`".repeat(longest.max(2) + 1);
        ToolReply::new(format!("{fence}diff\n{patch}{fence}\n\n"))
            .note(edited.is_cut().then(|| "only the diff is cut, not the edit".to_owned()))
            .note(edited.is_in_place().then(|| IN_PLACE.to_owned()))
            .version(seen.map(|_| edited.version()))
            .finish()
    }
}

/// Make a directory, with any that are missing above it. One that exists already is fine.
#[derive(Deserialize, JsonSchema)]
pub(in crate::cli::mcp) struct CreateDirectory {
    path: PathArgument,
}

impl ToolCall for CreateDirectory {
    fn joins_open_run(_: &JsonObject) -> bool {
        true
    }

    fn run(self, context: &Context) -> ToolResult {
        context.tools.create_dir(&self.path)?;
        ToolReply::new(format!("Successfully created directory {}", one_line(&self.path.typed)))
            .finish()
    }
}

/// Move or rename a file, a directory or a link. Nothing is ever overwritten.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::cli::mcp) struct Move {
    source: PathArgument,
    /// The whole new path, including the name. It must not exist, and its directory must.
    destination: PathArgument,
}

impl ToolCall for Move {
    fn joins_open_run(_: &JsonObject) -> bool {
        true
    }

    fn run(self, context: &Context) -> ToolResult {
        context.tools.rename(&self.source, &self.destination)?;
        let (from, to) = (one_line(&self.source.typed), one_line(&self.destination.typed));
        ToolReply::new(format!("Successfully moved {from} to {to}")).finish()
    }
}

/// Delete a file, an empty directory, or a link (not what it points to). This cannot be undone.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::cli::mcp) struct Delete {
    path: PathArgument,
    /// Delete a directory with everything in it.
    #[serde(default)]
    recursive: bool,
}

impl ToolCall for Delete {
    fn joins_open_run(_: &JsonObject) -> bool {
        true
    }

    fn run(self, context: &Context) -> ToolResult {
        match self.recursive {
            true => context.tools.delete_recursively(&self.path)?,
            false => context.tools.delete(&self.path)?,
        }
        ToolReply::new(format!("Successfully deleted {}", one_line(&self.path.typed))).finish()
    }
}
