//! A tool's result, as text blocks and as structured content.

use std::error::Error;

use crate::tools::{Cursor, Page, Version};
use rmcp::model::{CallToolResponse, CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Serialize;
use serde_json::{Value, json};

/// An error is for the model, as the text of a failed call.
pub(super) type ToolResult = Result<CallToolResult, Box<dyn Error>>;

// Without notes this is the reference server's result. Notes come in a block of their own, so that
// the first is always a file's text or a listing and nothing else.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ToolReply {
    content: String,
    /// What was cut or skipped, and what to do about it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    /// Present if there is more; pass it as the cursor of the same call.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
    /// The state of the file, if it was asked for or a version was required.
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
}

impl ToolReply {
    pub(super) fn new(content: impl Into<String>) -> Self {
        Self { content: content.into(), ..Self::default() }
    }

    /// `content`, with notes on what `page` skipped and where it was cut.
    pub(super) fn of_page<T>(content: impl Into<String>, page: &Page<T>) -> Self {
        let notes = page.skipped().iter().map(ToString::to_string).collect();
        Self { notes, ..Self::new(content) }.cut_at(page.next())
    }

    pub(super) fn note(mut self, note: impl Into<Option<String>>) -> Self {
        self.notes.extend(note.into());
        self
    }

    pub(super) fn cut_at(mut self, next: Option<&Cursor>) -> Self {
        self.next_cursor = next.map(Cursor::to_string);
        self.note(
            next.map(|next| format!(r#"cut: for more, repeat the call with cursor "{next}""#)),
        )
    }

    pub(super) fn version(mut self, version: Option<Version>) -> Self {
        self.version = version.map(|version| version.to_string());
        self.note(version.map(|version| format!("version {version}")))
    }

    pub(super) fn finish(self) -> ToolResult {
        Ok(self.with_structure(&self))
    }

    /// The text of this reply, with structured content that includes more.
    pub(super) fn with_structure(&self, structure: &impl Serialize) -> CallToolResult {
        let notes: Vec<_> = self.notes.iter().map(|note| format!("[{note}]")).collect();
        let notes = (!notes.is_empty()).then(|| notes.join("\n"));
        let blocks = [self.content.clone()].into_iter().chain(notes).map(ContentBlock::text);
        success(blocks.collect(), Some(json!(structure)))
    }
}

pub(super) fn success(blocks: Vec<ContentBlock>, structure: Option<Value>) -> CallToolResult {
    let mut result = CallToolResult::success(blocks);
    result.structured_content = structure;
    result.is_error = None;
    result
}

pub(super) fn failure(message: String) -> CallToolResponse {
    CallToolResult::error(vec![ContentBlock::text(message)]).into()
}

/// Adds a note to a finished result, as text and in its structured content.
pub(super) fn add_note(result: &mut CallToolResult, note: &str) {
    result.content.push(ContentBlock::text(format!("[{note}]")));
    if let Some(Value::Object(structure)) = &mut result.structured_content
        && let Value::Array(notes) = structure.entry("notes").or_insert(json!([]))
    {
        notes.push(note.into());
    }
}
