//! Escapes untrusted text for use in one line of output.

use std::borrow::Cow;
use std::path::Path;

/// A name as it is or, if it holds a character that could forge a line or drive a terminal, as a
/// JSON string. A name that starts with a quote is quoted too, so the two forms never collide.
///
/// ```
/// use beneath::tools::one_line;
///
/// assert_eq!(one_line("café.txt"), "café.txt");
/// assert_eq!(one_line("a\n[DIR] b"), r#""a\n[DIR] b""#);
/// ```
pub fn one_line(name: &str) -> Cow<'_, str> {
    if name.starts_with('"') || name.contains(is_unsafe) { json(name).into() } else { name.into() }
}

/// A line of a file with its tabs, but nothing else that moves the cursor.
pub(super) fn printable(line: &str) -> Cow<'_, str> {
    let hidden = |c| c != '\t' && is_unsafe(c);
    if line.contains(hidden) { escape(line, hidden).into() } else { line.into() }
}

pub(super) fn quoted(path: &Path) -> String {
    excerpt(path.as_os_str().as_encoded_bytes())
}

/// The start of `text` in quotes, short enough for a message.
pub(super) fn excerpt(text: &[u8]) -> String {
    const SHOWN: usize = 400;
    let shown = json(&String::from_utf8_lossy(&text[..text.len().min(SHOWN)]));
    if text.len() > SHOWN { shown + "..." } else { shown }
}

fn json(text: &str) -> String {
    // JSON's own escapes leave out C1 controls, separators and direction marks.
    escape(&serde_json::Value::from(text).to_string(), is_unsafe)
}

fn escape(text: &str, hidden: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if hidden(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
