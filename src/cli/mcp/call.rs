//! Parsing a tool's arguments, and the schemas of arguments and results.

use rmcp::model::JsonObject;
use rmcp::schemars::generate::SchemaSettings;
use rmcp::schemars::transform::RecursiveTransform;
use rmcp::schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::context::Context;
use super::protocol::Protocol;
use super::reply::{ToolReply, ToolResult};

/// A tool's arguments. The type's doc comment is the tool's description for the model.
pub(super) trait ToolCall: DeserializeOwned + JsonSchema {
    fn run(self, context: &Context) -> ToolResult;

    /// Whether a call with these arguments may change files outside a run of its own.
    fn joins_open_run(_: &JsonObject) -> bool {
        false
    }

    /// The schema of the result's structured content, if it has any.
    fn output(_: Protocol) -> Option<JsonObject> {
        Some(schema::<ToolReply>())
    }
}

pub(super) fn run<C: ToolCall>(arguments: JsonObject, context: &Context) -> ToolResult {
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
