//! Tools that describe directories and entries.

use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::Metadata;
use crate::tools::{Entry, Order, Scope, one_line};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::search::yes;
use crate::cli::mcp::arguments::{Count, PathArgument, Resume, count};
use crate::cli::mcp::call::ToolCall;
use crate::cli::mcp::context::Context;
use crate::cli::mcp::reply::{ToolReply, ToolResult};

/// List one directory by name, with [DIR] or [FILE] before each entry.
#[derive(Deserialize, JsonSchema)]
pub(in crate::cli::mcp) struct List {
    path: PathArgument,
    #[serde(default)]
    cursor: Resume,
}

impl ToolCall for List {
    fn run(self, context: &Context) -> ToolResult {
        let page = context.tools.list(&self.path, Order::Name, self.cursor.cursor().as_ref())?;
        let rows: Vec<_> = page.items().iter().map(|entry| row(entry, 0)).collect();
        ToolReply::of_page(rows.join("\n"), &page).finish()
    }
}

/// List one directory with the size of each file, and the totals of what is listed.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::cli::mcp) struct ListSizes {
    path: PathArgument,
    /// By name, or with the largest first.
    #[serde(default)]
    sort_by: SortBy,
    #[serde(default)]
    cursor: Resume,
}

#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SortBy {
    #[default]
    Name,
    Size,
}

impl ToolCall for ListSizes {
    fn run(self, context: &Context) -> ToolResult {
        let order = match self.sort_by {
            SortBy::Name => Order::Name,
            SortBy::Size => Order::Size,
        };
        let page = context.tools.list(&self.path, order, self.cursor.cursor().as_ref())?;
        let mut entries: Vec<_> = page.items().iter().collect();
        if order == Order::Name {
            // The reference server sorts this one listing as a dictionary would.
            entries.sort_by_cached_key(|entry| {
                let letters = entry.path().as_str().nfd().filter(|&c| !is_combining_mark(c));
                letters.flat_map(char::to_lowercase).collect::<String>()
            });
        }
        let (mut text, mut files, mut total) = (String::new(), 0, 0_u64);
        for entry in entries {
            text += &(row(entry, 30) + " ");
            if !entry.file_type().is_dir() {
                let len = entry.metadata().map_or(0, Metadata::len);
                text += &format!("{:>10}", size(len));
                (files, total) = (files + 1, total.saturating_add(len));
            }
            text.push('\n');
        }
        let (directories, total) = (page.items().len() - files, size(total));
        text +=
            &format!("\nTotal: {files} files, {directories} directories\nCombined size: {total}");
        ToolReply::of_page(text, &page).finish()
    }
}

fn row(entry: &Entry, width: usize) -> String {
    let kind = if entry.file_type().is_dir() { "DIR" } else { "FILE" };
    format!("[{kind}] {:width$}", one_line(entry.path().file_name().unwrap_or_default()))
}

fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let hundredths = (bytes as f64 * 100.0 / 1024_f64.powi(power as i32)).round();
            format!("{:.2} {}", hundredths / 100.0, ["KB", "MB", "GB", "TB"][power as usize - 1])
        }
    }
}

/// Show everything beneath a directory as JSON. Each entry has a name and a type, and a directory
/// has children. For a first look at a project, set maxDepth and turn includeIgnored off.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::cli::mcp) struct DirectoryTree {
    path: PathArgument,
    /// What to leave out: plain names at any depth, or globs on the path from the directory.
    #[serde(default)]
    exclude_patterns: Vec<String>,
    /// Go down no more than this many levels.
    max_depth: Option<Count>,
    /// Whether to show .git and what .gitignore names.
    #[serde(default = "yes")]
    include_ignored: bool,
    #[serde(default)]
    cursor: Resume,
}

impl ToolCall for DirectoryTree {
    fn run(self, context: &Context) -> ToolResult {
        let depth = count(self.max_depth).and_then(|depth| depth.try_into().ok());
        let scope = Scope::new()
            .max_depth(depth.unwrap_or(usize::MAX))
            .include_ignored(self.include_ignored)
            .resume(self.cursor.cursor());
        let scope = self.exclude_patterns.iter().fold(scope, |scope, glob| {
            scope.exclude(format!("{}{glob}", if glob.contains('*') { "/" } else { "**/" }))
        });
        let page = context.tools.tree(&self.path, &scope)?;

        let mut json = TreeJson::new();
        // A page of a continued listing can begin in the middle of a subdirectory.
        if let Some(first) = page.items().first() {
            let names: Vec<_> = first.path().iter().rev().take(first.depth()).skip(1).collect();
            names.iter().rev().zip(1..).for_each(|(name, depth)| json.push(name, depth, true));
        }
        for entry in page.items() {
            let name = entry.path().file_name().unwrap_or_default();
            json.push(name, entry.depth(), entry.file_type().is_dir());
        }
        let at_limit = |entry: &Entry| Some(entry.depth()) == depth && entry.file_type().is_dir();
        let unopened = page.items().iter().any(at_limit);
        ToolReply::of_page(json.finish(), &page)
            .note(unopened.then(|| "directories at maxDepth are shown without children".to_owned()))
            .finish()
    }
}

/// Writes a walk as indented JSON without recursion, since a tree can be thousands of levels deep.
struct TreeJson {
    text: String,
    /// How many arrays are open.
    depth: usize,
}

impl TreeJson {
    fn new() -> Self {
        Self { text: "[".into(), depth: 1 }
    }

    fn push(&mut self, name: &str, depth: usize, is_dir: bool) {
        self.close_to(depth);
        let comma = if self.text.ends_with('[') { "" } else { "," };
        let (line, name) = (self.new_line(2), Value::from(name));
        self.text += &format!(r#"{comma}{line}{{{line}  "name": {name},{line}  "type": "#);
        if is_dir {
            self.text += &format!(r#""directory",{line}  "children": ["#);
            self.depth += 1;
        } else {
            self.text += &format!(r#""file"{line}}}"#);
        }
    }

    fn close_to(&mut self, depth: usize) {
        while self.depth > depth {
            let line = if self.text.ends_with('[') { String::new() } else { self.new_line(4) };
            self.text += &(line + "]");
            self.depth -= 1;
            if self.depth > 0 {
                self.text += &(self.new_line(2) + "}");
            }
        }
    }

    /// Indented by four a level, less `outdent`. Very deep levels share one indentation, or the
    /// spaces would grow with the square of the depth.
    fn new_line(&self, outdent: usize) -> String {
        format!("\n{}", " ".repeat(4 * self.depth.min(64) - outdent))
    }

    fn finish(mut self) -> String {
        self.close_to(0);
        self.text
    }
}

/// Give the size, times, type and permissions of a file or a directory.
#[derive(Deserialize, JsonSchema)]
pub(in crate::cli::mcp) struct Info {
    path: PathArgument,
}

impl ToolCall for Info {
    fn run(self, context: &Context) -> ToolResult {
        let metadata = context.tools.metadata(&self.path)?;
        ToolReply::new(format!(
            "size: {}\ncreated: {}\nmodified: {}\naccessed: {}\nisDirectory: {}\nisFile: {}\n\
             permissions: {:03o}",
            metadata.len(),
            time(metadata.created()),
            time(metadata.modified()),
            time(metadata.accessed()),
            metadata.is_dir(),
            metadata.is_file(),
            metadata.permissions().mode() & 0o777,
        ))
        .finish()
    }
}

fn time(time: io::Result<SystemTime>) -> String {
    // humantime panics outside these years.
    const YEAR_10000: u64 = 253_402_300_800;
    let printable = |time: &SystemTime| {
        time.duration_since(UNIX_EPOCH).is_ok_and(|since| since.as_secs() < YEAR_10000)
    };
    let time = time.ok().filter(printable);
    time.map_or("unknown".into(), |time| humantime::format_rfc3339_seconds(time).to_string())
}

/// Name the directories that these tools can reach. A relative path starts from the first.
#[derive(Deserialize, JsonSchema)]
pub(in crate::cli::mcp) struct Allowed {}

impl ToolCall for Allowed {
    fn run(self, context: &Context) -> ToolResult {
        let line = |directory: &std::path::PathBuf| {
            format!("\n{}", one_line(&directory.to_string_lossy()))
        };
        let directories: String = context.grant.directories.iter().map(line).collect();
        ToolReply::new(format!("Allowed directories:{directories}")).finish()
    }
}
