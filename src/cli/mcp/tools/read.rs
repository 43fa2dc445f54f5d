//! Tools that give a file's contents.

use crate::tools::{Encoding, Lines, Text, one_line};
use base64::Engine;
use rmcp::model::{ContentBlock, JsonObject, ResourceContents};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::json;

use crate::cli::mcp::arguments::{Count, PathArgument, Resume, count};
use crate::cli::mcp::call::ToolCall;
use crate::cli::mcp::context::Context;
use crate::cli::mcp::protocol::Protocol;
use crate::cli::mcp::reply::{self, ToolReply, ToolResult};
use crate::cli::mcp::uri;

/// Read a text file, or some of its lines. A file of any size can be read: a long result is cut
/// and comes with a cursor for the rest.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::cli::mcp) struct ReadText {
    path: PathArgument,
    /// Give at most this many lines.
    #[serde(alias = "limit")]
    head: Option<Count>,
    /// Give this many lines from the end. It goes with neither head nor offset.
    tail: Option<Count>,
    /// Skip this many lines first.
    offset: Option<Count>,
    /// Put its number and a tab before each line. These are not part of the file.
    #[serde(default)]
    line_numbers: bool,
    /// Also give the file's version, for the ifVersion of edit_file or write_file.
    #[serde(default)]
    with_version: bool,
    #[serde(default)]
    cursor: Resume,
}

impl ToolCall for ReadText {
    fn run(self, context: &Context) -> ToolResult {
        let (head, tail, offset) = (count(self.head), count(self.tail), count(self.offset));
        let lines = match (tail, head.or(offset)) {
            (Some(_), Some(_)) => return Err("give tail alone, or head and offset.".into()),
            (Some(tail), None) => Lines::tail(tail),
            (None, _) => Lines::page(offset.unwrap_or(0), head.unwrap_or(u64::MAX)),
        };
        let cursor = self.cursor.cursor();
        let is_paging = self.offset.is_some() || cursor.is_some();
        let text = context.tools.read(&self.path, &lines.resume(cursor))?;

        let mut content = if self.line_numbers { text.numbered() } else { text.as_str().into() };
        // As in the reference server, a head or a tail has no ending after its last line.
        if head.or(tail).is_some() && !(is_paging || text.is_cut() || self.line_numbers) {
            let ending = ["\r\n", "\n"].into_iter().find(|ending| content.ends_with(ending));
            content.truncate(content.len() - ending.map_or(0, str::len));
        }
        let past_end = offset.filter(|_| content.is_empty() && !text.is_masked());
        ToolReply::new(content)
            .note(past_end.map(|offset| format!("the file has no more than {offset} lines")))
            .note(contents_note(&text))
            .cut_at(text.next().filter(|_| text.is_cut() || is_paging))
            .version(self.with_version.then(|| text.version()))
            .finish()
    }
}

/// A warning if the text is not the file's own bytes.
fn contents_note(text: &Text) -> Option<String> {
    if text.is_masked() {
        return Some(
            "the file is masked: it reads as empty whatever it holds, and cannot be changed".into(),
        );
    }
    let what = match (text.is_lossy(), text.encoding()) {
        (true, _) => "the file has malformed bytes, shown as U+FFFD".to_owned(),
        (false, Encoding::Utf8) => return None,
        (false, encoding) => format!("the file is in {encoding}"),
    };
    Some(format!("{what}: edit_file keeps that, write_file does not"))
}

/// The same as read_text_file, which is the name to use.
#[derive(Deserialize, JsonSchema)]
pub(in crate::cli::mcp) struct ReadFile(ReadText);

impl ToolCall for ReadFile {
    fn run(self, context: &Context) -> ToolResult {
        self.0.run(context)
    }
}

/// Read several text files in one call, each under its path. One that cannot be read gives its
/// error in place of its text.
#[derive(Deserialize, JsonSchema)]
pub(in crate::cli::mcp) struct ReadMany {
    #[schemars(length(min = 1))]
    paths: Vec<PathArgument>,
}

impl ToolCall for ReadMany {
    fn run(self, context: &Context) -> ToolResult {
        if self.paths.is_empty() {
            return Err("give at least one path.".into());
        }
        let (mut parts, mut notes) = (Vec::new(), Vec::new());
        let mut room = context.settings.max_bytes();
        for path in &self.paths {
            let name = one_line(&path.typed);
            if room == 0 || parts.len() == context.settings.max_results() {
                let left = self.paths.len() - parts.len();
                notes.push(format!("cut: {left} not read, from {name} on; ask for those again"));
                break;
            }
            let part = match context.tools.clone().max_bytes(room).read(path, &Lines::all()) {
                Ok(text) => {
                    notes.extend(contents_note(&text).map(|note| format!("{name}: {note}")));
                    if let Some(next) = text.next() {
                        let how = format!(r#"call read_text_file with cursor "{next}""#);
                        notes.push(format!("cut: for more of {name}, {how}"));
                        room = 0;
                    }
                    format!("{name}:\n{}\n", text.as_str())
                }
                Err(error) => format!("{name}: Error - {error}"),
            };
            room = room.saturating_sub(part.len());
            parts.push(part);
        }
        notes.into_iter().fold(ToolReply::new(parts.join("\n---\n")), ToolReply::note).finish()
    }
}

/// Read an image or a sound, going by the file's extension. Any other file is given as a base64
/// resource.
#[derive(Deserialize, JsonSchema)]
pub(in crate::cli::mcp) struct ReadMedia {
    path: PathArgument,
}

impl ToolCall for ReadMedia {
    fn run(self, context: &Context) -> ToolResult {
        let bytes = context.tools.read_bytes(&self.path, context.settings.max_media_bytes())?;
        let data = base64::engine::general_purpose::STANDARD.encode(bytes);
        let real = context.tools.sandbox().validate_path(self.path.as_ref())?;
        let extension = real.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let media_type = match extension.as_str() {
            "png" | "gif" | "webp" | "bmp" => format!("image/{extension}"),
            "jpg" | "jpeg" => "image/jpeg".into(),
            "svg" => "image/svg+xml".into(),
            "wav" | "ogg" | "flac" => format!("audio/{extension}"),
            "mp3" => "audio/mpeg".into(),
            _ => "application/octet-stream".into(),
        };
        let block = if media_type.starts_with("image/") {
            ContentBlock::image(data, media_type)
        } else if media_type.starts_with("audio/") && context.protocol.has_audio() {
            ContentBlock::audio(data, media_type)
        } else {
            let blob = ResourceContents::blob(data, uri::from_path(&real));
            ContentBlock::resource(blob.with_mime_type(media_type))
        };
        // The reference server repeats the data here, and its clients may read either copy.
        let structure =
            context.protocol.has_structured_content().then(|| json!({ "content": [block] }));
        Ok(reply::success(vec![block], structure))
    }

    fn output(protocol: Protocol) -> Option<JsonObject> {
        let text = json!({ "type": "string" });
        let resource = json!({
            "type": "object",
            "properties": { "uri": text, "mimeType": text, "blob": text },
            "required": ["uri", "blob"],
        });
        let kind = json!({ "type": "string", "enum": ["image", "audio", "resource"] });
        let block = json!({
            "type": "object",
            "properties": { "type": kind, "data": text, "mimeType": text, "resource": resource },
            "required": ["type"],
        });
        let schema = json!({
            "type": "object",
            "properties": { "content": { "type": "array", "items": block } },
            "required": ["content"],
        });
        protocol.has_structured_content().then(|| rmcp::model::object(schema))
    }
}
