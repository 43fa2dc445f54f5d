//! The tools that the server has, and how they are described to a client.

use std::sync::Arc;

use beneath::tools::Tools;
use rmcp::model::{self, JsonObject, ToolAnnotations};
use rmcp::schemars::generate::SchemaSettings;
use rmcp::schemars::transform::RecursiveTransform;
use rmcp::schemars::{JsonSchema, Schema};
use rmcp::service::{RequestContext, RoleServer};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Settings;
use super::grant::Grant;
use super::reply::{Outcome, Reply};
use super::tools::{browse, change, command, read, search};

pub(super) static CATALOG: &[Tool] = &[
    Tool::new::<read::ReadFile>("read_file", "Read a file (old name)", Effect::Reads),
    Tool::new::<read::ReadText>("read_text_file", "Read a text file", Effect::Reads),
    Tool::new::<read::ReadMedia>("read_media_file", "Read a media file", Effect::Reads),
    Tool::new::<read::ReadMany>("read_multiple_files", "Read several files", Effect::Reads),
    Tool::new::<change::Write>("write_file", "Write a file", Effect::Replaces),
    Tool::new::<change::EditFile>("edit_file", "Edit a file", Effect::Alters),
    Tool::new::<change::CreateFolder>("create_directory", "Create a folder", Effect::Adds),
    Tool::new::<browse::List>("list_directory", "List a folder", Effect::Reads),
    Tool::new::<browse::ListSizes>("list_directory_with_sizes", "List with sizes", Effect::Reads),
    Tool::new::<browse::Tree>("directory_tree", "Show a tree", Effect::Reads),
    Tool::new::<change::Move>("move_file", "Move or rename", Effect::Alters),
    Tool::new::<search::FindPaths>("search_files", "Find paths by glob", Effect::Reads),
    Tool::new::<browse::Info>("get_file_info", "Show metadata", Effect::Reads),
    Tool::new::<browse::Allowed>("list_allowed_directories", "List allowed folders", Effect::Reads),
    Tool::new::<search::FindText>("grep", "Search file contents", Effect::Reads),
    Tool::new::<change::Delete>("delete", "Delete", Effect::Replaces),
    Tool::new::<command::Run>("run_command", "Run a command", Effect::Runs),
];

/// A tool's arguments. The type's doc comment is the tool's description for the model.
pub(super) trait Call: DeserializeOwned + JsonSchema {
    fn run(self, context: &Context) -> Outcome;

    /// The schema of the result's structured content.
    fn output() -> JsonObject {
        schema::<Reply>()
    }
}

/// What one call may use.
pub(super) struct Context {
    pub(super) tools: Tools,
    pub(super) grant: Arc<Grant>,
    pub(super) settings: Arc<Settings>,
    pub(super) request: RequestContext<RoleServer>,
}

/// A tool's side effects, which decide its annotations and its queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Reads,
    /// Changes nothing that exists.
    Adds,
    /// Can destroy data, but no more when it is repeated.
    Replaces,
    /// Can destroy data, and more when it is repeated.
    Alters,
    /// Whatever the operator lets a command do.
    Runs,
}

pub(super) struct Tool {
    pub(super) name: &'static str,
    title: &'static str,
    pub(super) effect: Effect,
    input: fn() -> JsonObject,
    output: fn() -> JsonObject,
    pub(super) run: fn(JsonObject, &Context) -> Outcome,
}

impl Tool {
    const fn new<C: Call>(name: &'static str, title: &'static str, effect: Effect) -> Self {
        Self { name, title, effect, input: schema::<C>, output: C::output, run: run::<C> }
    }

    pub(super) fn describe(&self) -> model::Tool {
        let mut input = (self.input)();
        let description = input.remove("description").unwrap_or_default();
        input.entry("properties").or_insert(JsonObject::new().into());
        let mut hints = ToolAnnotations::new()
            .read_only(self.effect == Effect::Reads)
            .open_world(self.effect == Effect::Runs);
        if self.effect != Effect::Reads {
            hints = hints
                .destructive(self.effect != Effect::Adds)
                .idempotent(matches!(self.effect, Effect::Adds | Effect::Replaces));
        }
        model::Tool::new(self.name, description.as_str().unwrap_or_default().to_owned(), input)
            .with_title(self.title)
            .with_raw_output_schema((self.output)().into())
            .with_annotations(hints)
    }
}

fn run<C: Call>(arguments: JsonObject, context: &Context) -> Outcome {
    let call = C::deserialize(Value::Object(arguments)).map_err(|error| {
        // The message quotes the faulty value, which can be of any size.
        let mut why = error.to_string();
        if why.len() > 400 {
            let (head, tail) =
                (why.floor_char_boundary(200), why.ceil_char_boundary(why.len() - 200));
            why.replace_range(head..tail, "...");
        }
        format!("invalid arguments: {why}. See the tool's input schema.")
    })?;
    call.run(context)
}

/// A schema in the plain subset that every model vendor takes: no references, unions or formats.
pub(super) fn schema<T: JsonSchema>() -> JsonObject {
    let simplify = |schema: &mut Schema| {
        schema.remove("title");
        schema.remove("format");
        if schema.get("default").is_some_and(Value::is_null) {
            schema.remove("default");
        }
        // An optional field shows as one that is not required.
        if let Some(Value::Array(types)) = schema.get("type") {
            schema.insert("type".into(), types[0].clone());
        }
        if let Some(Value::String(text)) = schema.get_mut("description") {
            *text = text.replace('\n', " ");
        }
    };
    let settings = SchemaSettings::default().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let generator = settings.with_transform(RecursiveTransform(simplify)).into_generator();
    std::mem::take(generator.into_root_schema_for::<T>().ensure_object())
}
