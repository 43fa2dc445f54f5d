//! The tools that the server has, and how they are described to a client.

use rmcp::model::{self, JsonObject, ToolAnnotations};

use super::call::{ToolCall, run, schema};
use super::context::Context;
use super::protocol::Protocol;
use super::reply::ToolResult;
use super::settings::Settings;
use super::tools::{browse, change, checkpoint, command, read, search};

static GROUPS: &[Group] = &[
    Group { tools: FILE_TOOLS, missing_flag: |_| None },
    Group {
        tools: COMMAND_TOOLS,
        missing_flag: |settings| (!settings.allow_commands).then_some("--allow-commands"),
    },
    Group {
        tools: CHECKPOINT_TOOLS,
        missing_flag: |settings| (!settings.checkpoints).then_some("--checkpoints"),
    },
];

static FILE_TOOLS: &[Tool] = &[
    Tool::new::<read::ReadFile>("read_file", "Read a file (old name)", ToolEffect::Reads),
    Tool::new::<read::ReadText>("read_text_file", "Read a text file", ToolEffect::Reads),
    Tool::new::<read::ReadMedia>("read_media_file", "Read a media file", ToolEffect::Reads),
    Tool::new::<read::ReadMany>("read_multiple_files", "Read several files", ToolEffect::Reads),
    Tool::new::<change::Write>("write_file", "Write a file", ToolEffect::Replaces),
    Tool::new::<change::EditFile>("edit_file", "Edit a file", ToolEffect::Alters),
    Tool::new::<change::CreateDirectory>(
        "create_directory",
        "Create a directory",
        ToolEffect::Adds,
    ),
    Tool::new::<browse::List>("list_directory", "List a directory", ToolEffect::Reads),
    Tool::new::<browse::ListSizes>(
        "list_directory_with_sizes",
        "List with sizes",
        ToolEffect::Reads,
    ),
    Tool::new::<browse::DirectoryTree>("directory_tree", "Show a tree", ToolEffect::Reads),
    Tool::new::<change::Move>("move_file", "Move or rename", ToolEffect::Alters),
    Tool::new::<search::FindPaths>("search_files", "Find paths by glob", ToolEffect::Reads),
    Tool::new::<browse::Info>("get_file_info", "Show metadata", ToolEffect::Reads),
    Tool::new::<browse::Allowed>(
        "list_allowed_directories",
        "List allowed directories",
        ToolEffect::Reads,
    ),
    Tool::new::<search::FindText>("grep", "Search file contents", ToolEffect::Reads),
    Tool::new::<change::Delete>("delete", "Delete", ToolEffect::Replaces),
];

static COMMAND_TOOLS: &[Tool] = &[
    Tool::new::<command::RunCommand>("run_command", "Run a command", ToolEffect::Runs),
    Tool::new::<command::StartCommand>(
        "start_command",
        "Start a background command",
        ToolEffect::Starts,
    ),
    Tool::new::<command::ReadCommand>(
        "read_command",
        "Read a background command",
        ToolEffect::Waits,
    ),
    Tool::new::<command::WriteCommand>(
        "write_command",
        "Type into a background command",
        ToolEffect::Starts,
    ),
    Tool::new::<command::StopCommand>(
        "stop_command",
        "Stop a background command",
        ToolEffect::Stops,
    ),
];

static CHECKPOINT_TOOLS: &[Tool] = &[
    Tool::new::<checkpoint::Take>("checkpoint", "Take a checkpoint", ToolEffect::Records),
    Tool::new::<checkpoint::ShowDiff>("diff", "Show changes since a checkpoint", ToolEffect::Reads),
    Tool::new::<checkpoint::Restore>("restore", "Restore a checkpoint", ToolEffect::Alters),
    Tool::new::<checkpoint::Undo>("undo", "Undo changes", ToolEffect::Alters),
];

/// Tools that the operator turns on together.
pub(super) struct Group {
    tools: &'static [Tool],
    /// The flag that would turn them on, if they are off.
    pub(super) missing_flag: fn(&Settings) -> Option<&'static str>,
}

pub(super) fn all() -> impl Iterator<Item = (&'static Group, &'static Tool)> {
    GROUPS.iter().flat_map(|group| group.tools.iter().map(move |tool| (group, tool)))
}

pub(super) fn find(name: &str) -> Option<(&'static Group, &'static Tool)> {
    all().find(|(_, tool)| tool.name == name)
}

/// A tool's side effects, which decide its annotations and its queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolEffect {
    Reads,
    /// Saves the state of the files elsewhere, and so needs them to keep still.
    Records,
    /// Changes nothing that exists.
    Adds,
    /// Can destroy data, but no more when it is repeated.
    Replaces,
    /// Can destroy data, and more when it is repeated.
    Alters,
    /// Runs a command, which does whatever the operator lets it.
    Runs,
    /// Starts a command, or sends one input, and returns.
    Starts,
    /// Waits for a command that was started, and reads its output.
    Waits,
    /// Ends a command that was started.
    Stops,
}

impl ToolEffect {
    pub(super) fn is_change(self) -> bool {
        matches!(self, Self::Adds | Self::Replaces | Self::Alters)
    }

    pub(super) fn is_on_files(self) -> bool {
        matches!(self, Self::Reads | Self::Records) || self.is_change()
    }
}

pub(super) struct Tool {
    pub(super) name: &'static str,
    title: &'static str,
    pub(super) effect: ToolEffect,
    input: fn() -> JsonObject,
    output: fn(Protocol) -> Option<JsonObject>,
    pub(super) joins_open_run: fn(&JsonObject) -> bool,
    pub(super) run: fn(JsonObject, &Context) -> ToolResult,
}

impl Tool {
    const fn new<C: ToolCall>(name: &'static str, title: &'static str, effect: ToolEffect) -> Self {
        Self {
            name,
            title,
            effect,
            input: schema::<C>,
            output: C::output,
            joins_open_run: C::joins_open_run,
            run: run::<C>,
        }
    }

    pub(super) fn describe(&self, settings: &Settings, protocol: Protocol) -> model::Tool {
        let mut input = (self.input)();
        let description = input.remove("description").unwrap_or_default();
        let shell = settings.shell();
        let description = description.as_str().unwrap_or_default().replace("{shell}", shell);
        input.entry("properties").or_insert(JsonObject::new().into());
        let is_read_only = matches!(self.effect, ToolEffect::Reads | ToolEffect::Waits);
        let mut hints = ToolAnnotations::new()
            .read_only(is_read_only)
            .open_world(matches!(self.effect, ToolEffect::Runs | ToolEffect::Starts));
        if !is_read_only {
            hints = hints
                .destructive(!matches!(self.effect, ToolEffect::Adds | ToolEffect::Records))
                .idempotent(matches!(
                    self.effect,
                    ToolEffect::Adds | ToolEffect::Replaces | ToolEffect::Stops
                ));
        }
        let mut tool = model::Tool::new(self.name, description, input);
        tool.output_schema = (self.output)(protocol).map(Into::into);
        tool.with_title(self.title).with_annotations(hints)
    }
}
