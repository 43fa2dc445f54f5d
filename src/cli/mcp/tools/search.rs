//! Tools that search a tree, by path or by contents.

use crate::tools::{Entry, Grep, Match, Page, Scope, SkipReason, one_line};
use camino::Utf8Path;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::cli::mcp::arguments::{Count, PathArgument, Resume, count};
use crate::cli::mcp::call::ToolCall;
use crate::cli::mcp::context::Context;
use crate::cli::mcp::reply::{ToolReply, ToolResult};

/// Find files and directories whose path matches a glob, and give their absolute paths. To search
/// what is in the files, use grep.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::cli::mcp) struct FindPaths {
    /// The directory to search.
    path: PathArgument,
    /// A glob on the path from that directory: *.rs looks in the directory itself, **/*.rs at any depth.
    pattern: String,
    /// Globs of the same sort for what to leave out.
    #[serde(default)]
    exclude_patterns: Vec<String>,
    /// Whether to look in .git and at what .gitignore names.
    #[serde(default = "yes")]
    include_ignored: bool,
    #[serde(default)]
    cursor: Resume,
}

pub(super) fn yes() -> bool {
    true
}

impl ToolCall for FindPaths {
    fn run(self, Context { tools, .. }: &Context) -> ToolResult {
        let scope = Scope::new().include_ignored(self.include_ignored).resume(self.cursor.cursor());
        let anchored = self.exclude_patterns.iter().map(|glob| format!("/{glob}"));
        let page = tools.glob(&self.path, &self.pattern, &anchored.fold(scope, Scope::exclude))?;
        let absolute = |entry: &Entry| {
            one_line(&tools.sandbox().root().join(entry.path()).to_string_lossy()).into_owned()
        };
        let shallow = page.items().is_empty() && !self.pattern.contains("**");
        let hint = "the pattern matches whole paths; to find a name at any depth, use **/*name*";
        found(&page, absolute).note(shallow.then(|| hint.to_owned())).finish()
    }
}

/// Search the contents of files, and give each matching line as path:line:text. It skips .git,
/// what .gitignore names and binary files, and says what it skipped.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(in crate::cli::mcp) struct FindText {
    /// A regular expression in ripgrep's syntax, matched within one line.
    pattern: String,
    /// A directory or one file. The default is the first allowed directory.
    path: Option<PathArgument>,
    /// Take the pattern as plain text.
    #[serde(default)]
    literal: bool,
    #[serde(default)]
    ignore_case: bool,
    /// Search only files that match one of these globs. One without a slash, such as *.rs, matches
    /// a name at any depth.
    #[serde(default)]
    include_patterns: Vec<String>,
    /// Globs of the same sort for files and directories to leave out.
    #[serde(default)]
    exclude_patterns: Vec<String>,
    /// Also give this many lines around each match, as path-line-text. At most 255.
    context: Option<Count>,
    /// Give only the paths of the files that match.
    #[serde(default)]
    files_only: bool,
    /// Search .git and what .gitignore names too.
    #[serde(default)]
    include_ignored: bool,
    /// Search binary files too.
    #[serde(default)]
    include_binary: bool,
    #[serde(default)]
    cursor: Resume,
}

impl ToolCall for FindText {
    fn run(self, context: &Context) -> ToolResult {
        let around = count(self.context).filter(|_| !self.files_only).unwrap_or(0);
        let grep = if self.literal { Grep::literal } else { Grep::regex }(self.pattern)
            .ignore_case(self.ignore_case)
            .context(around.try_into().map_err(|_| "give a context of at most 255 lines.")?)
            .first_only(self.files_only)
            .include_binary(self.include_binary);
        let scope = Scope::new().include_ignored(self.include_ignored).resume(self.cursor.cursor());
        let scope = self.include_patterns.into_iter().fold(scope, Scope::include);
        let scope = self.exclude_patterns.into_iter().fold(scope, Scope::exclude);
        let path = self.path.as_ref().map_or(Utf8Path::new("."), PathArgument::as_ref);
        let page = context.tools.grep(path, &grep, &scope)?;

        let line = |found: &Match| {
            let line = match self.files_only {
                true => one_line(found.path().as_str()).into_owned(),
                false => found.to_string(),
            };
            // Passed back as it is, that would mean the home directory.
            if found.path().starts_with("~") && line.starts_with('~') {
                format!("./{line}")
            } else {
                line
            }
        };
        let switches = page.skipped().iter().filter_map(|skipped| match skipped.reason() {
            SkipReason::Ignored => Some("includeIgnored"),
            SkipReason::Binary => Some("includeBinary"),
            _ => None,
        });
        let switches = switches.collect::<Vec<_>>().join(" and ");
        let hint = (!switches.is_empty()).then(|| format!("to search more, set {switches}"));
        found(&page, line).note(hint).finish()
    }
}

fn found<T>(page: &Page<T>, line: impl Fn(&T) -> String) -> ToolReply {
    let lines: Vec<_> = page.items().iter().map(line).collect();
    ToolReply::of_page(
        if lines.is_empty() { "No matches found".into() } else { lines.join("\n") },
        page,
    )
}
