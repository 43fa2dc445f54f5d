//! A diff as a patch in git's format.

use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, DiffTag};

use super::format::Blob;
use super::store::Lookup;
use crate::snapshot::{Change, ChangeKind, State};
use crate::vfs::path;
use crate::{FileType, Sandbox};

/// A longer file is treated as binary, since a comparison takes memory for each line.
const MAX_TEXT: u64 = 8 << 20;
const CONTEXT: usize = 3;
/// Past it the hunks are still true, only not the shortest.
const TIME_PER_FILE: Duration = Duration::from_secs(1);

/// A file or a symlink, before or after.
struct Side {
    /// As git writes it, with the type.
    mode: u32,
    /// `None` if it is binary, too long or no longer readable.
    text: Option<Vec<u8>>,
}

impl Side {
    /// `None` for what a patch cannot hold.
    fn new(
        state: Option<&State>,
        read: impl FnOnce() -> io::Result<Option<Vec<u8>>>,
    ) -> io::Result<Option<Self>> {
        let Some(state) = state else { return Ok(None) };
        let (mode, text) = match (state.target(), state.file_type()) {
            (Some(target), _) => (0o120000, Some(path::to_bytes(target).into_owned())),
            (_, FileType::File) => {
                let text = if state.size() > MAX_TEXT { None } else { read()? };
                (0o100000 | state.permissions().mode(), text.filter(|text| !text.contains(&0)))
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { mode, text }))
    }
}

/// The part of the patch for one change. `stored` is what the checkpoint has for it.
pub(super) fn render(
    change: &Change,
    stored: Option<Blob>,
    store: &dyn Lookup,
    tree: &Sandbox,
) -> io::Result<Vec<u8>> {
    let (path, kind, mut out) = (change.path(), change.kind(), Vec::new());
    if kind == ChangeKind::Relinked || path.as_os_str().len() > path::MAX_LEN {
        return Ok(format!("# {change}\n").into());
    }
    let needs_text = kind != ChangeKind::Permissions;
    let stored = stored.filter(|_| needs_text);
    let before = Side::new(change.before(), || stored.map(|blob| load(blob, store)).transpose())?;
    let live = || needs_text.then(|| tree.with_read_limit(MAX_TEXT).read(&path).ok()).flatten();
    let after = Side::new(change.after(), || Ok(live()))?;
    if (before.is_some(), after.is_some()) != (change.before().is_some(), change.after().is_some())
    {
        writeln!(out, "# {change}")?;
    }

    let path = path::to_bytes(&path);
    let (a, b) = (quote(b"a/", &path), quote(b"b/", &path));
    let header = format!("diff --git {a} {b}\n");
    if let (Some(old), Some(new), false) = (&before, &after, kind == ChangeKind::Replaced) {
        out.extend(header.bytes());
        if old.mode != new.mode {
            writeln!(out, "old mode {:o}\nnew mode {:o}", old.mode, new.mode)?;
        }
        if needs_text {
            hunks(&mut out, [&a, &b], [old.text.as_deref(), new.text.as_deref()])?;
        }
        return Ok(out);
    }
    if let Some(Side { mode, text }) = before {
        writeln!(out, "{header}deleted file mode {mode:o}")?;
        hunks(&mut out, [&a, "/dev/null"], [text.as_deref(), Some(b"")])?;
    }
    if let Some(Side { mode, text }) = after {
        writeln!(out, "{header}new file mode {mode:o}")?;
        hunks(&mut out, ["/dev/null", &b], [Some(b""), text.as_deref()])?;
    }
    Ok(out)
}

fn load(blob: Blob, store: &dyn Lookup) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; blob.len as usize];
    blob.stream(store, |offset, data| (&mut bytes[offset as usize..]).write_all(data))?;
    Ok(bytes)
}

/// As git quotes a path: in C's notation, if it holds anything but printable ASCII.
fn quote(prefix: &[u8], path: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = prefix.iter().chain(path).map(escape).collect();
    // With a space too, so that no reader has to guess where the name ends.
    if escaped.contains(['\\', ' ']) { format!("\"{escaped}\"") } else { escaped }
}

fn hunks(out: &mut Vec<u8>, [a, b]: [&str; 2], texts: [Option<&[u8]>; 2]) -> io::Result<()> {
    let [Some(old), Some(new)] = texts else {
        return writeln!(out, "Binary files {a} and {b} differ");
    };
    if old == new {
        return Ok(());
    }
    writeln!(out, "--- {a}\n+++ {b}")?;
    let [old, new] =
        [old, new].map(|text| Vec::from_iter(text.split_inclusive(|&byte| byte == b'\n')));
    let deadline = Some(Instant::now() + TIME_PER_FILE);
    let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    for hunk in similar::group_diff_ops(steps, CONTEXT) {
        let (from, to) = (span(&hunk, DiffOp::old_range), span(&hunk, DiffOp::new_range));
        writeln!(out, "@@ -{from} +{to} @@")?;
        for (tag, from, to) in hunk.iter().map(DiffOp::as_tag_tuple) {
            if tag == DiffTag::Equal {
                push_lines(out, b' ', &old[from]);
            } else {
                push_lines(out, b'-', &old[from]);
                push_lines(out, b'+', &new[to]);
            }
        }
    }
    Ok(())
}

/// The first line and the number of lines on one side. With none, the line before.
fn span(hunk: &[DiffOp], side: fn(&DiffOp) -> Range<usize>) -> String {
    let count: usize = hunk.iter().map(|step| side(step).len()).sum();
    match hunk.iter().map(side).find(|lines| !lines.is_empty()) {
        Some(first) => format!("{},{count}", first.start + 1),
        None => "0,0".into(),
    }
}

fn push_lines(out: &mut Vec<u8>, sign: u8, lines: &[&[u8]]) {
    for line in lines {
        out.push(sign);
        out.extend_from_slice(line);
        if !line.ends_with(b"\n") {
            out.extend_from_slice(b"\n\\ No newline at end of file\n");
        }
    }
}
