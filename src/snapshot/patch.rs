//! A diff as a patch in git's format.

use std::io::{self, Write};

use super::source::InMemory;
use super::{Change, ChangeKind, ChangeSet, Recorded, Source, State};
use crate::FileType;
use crate::unified_diff::write_hunks;
use crate::vfs::path;

/// A file of more than this many bytes is treated as binary, because a line-by-line diff needs
/// memory for every line.
const MAX_TEXT: u64 = 8 << 20;
const CONTEXT: usize = 3;

/// The state of a file or a symlink on one side of a change.
struct PatchSide {
    /// The mode as git writes it, including the file type bits.
    mode: u32,
    /// The contents, or `None` if they are binary, too long or no longer readable.
    text: Option<Vec<u8>>,
}

impl PatchSide {
    /// Returns `None` if the entry is absent or is of a type that a patch cannot represent.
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

impl ChangeSet {
    /// Writes the changes to `out` as a patch in git's format. Requires the `checkpoint` feature.
    ///
    /// A change that a patch cannot represent, such as a new directory, is written as a line that
    /// starts with `#`. A file that contains a NUL or is over 8 MiB counts as binary. File contents
    /// are not escaped, so escape the output before showing it on a terminal.
    ///
    /// # Errors
    /// Returns any error from writing to `out`.
    pub fn patch(&self, mut out: impl Write) -> io::Result<()> {
        let read = |_, file: Recorded<'_>| InMemory.read(file, usize::MAX).map(Some);
        self.diff().iter().try_for_each(|change| out.write_all(&self.patch_of(change, read)?))
    }

    /// Returns the part of the patch for one change. `read` is called with a side (0 for before, 1
    /// for after) and that side's file. It returns the contents, or `None` if they are no longer
    /// available.
    pub(crate) fn patch_of(
        &self,
        change: &Change,
        read: impl Fn(usize, Recorded<'_>) -> io::Result<Option<Vec<u8>>>,
    ) -> io::Result<Vec<u8>> {
        render(change, |side| {
            let file = self.sides[side].file(self.nodes[change.index].inos[side]);
            file.map_or(Ok(None), |file| read(side, file))
        })
    }
}

fn render(
    change: &Change,
    read: impl Fn(usize) -> io::Result<Option<Vec<u8>>>,
) -> io::Result<Vec<u8>> {
    use ChangeKind::{Attributes, Relinked, Unreadable};
    let (path, kind, mut out) = (change.path(), change.kind(), Vec::new());
    if matches!(kind, Attributes | Relinked | Unreadable) || path.as_os_str().len() > path::MAX_LEN
    {
        return Ok(format!("# {change}\n").into());
    }
    let needs_text = kind != ChangeKind::Permissions;
    let text = |side| if needs_text { read(side) } else { Ok(None) };
    let before = PatchSide::new(change.before(), || text(0))?;
    let after = PatchSide::new(change.after(), || text(1))?;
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
    if let Some(PatchSide { mode, text }) = before {
        writeln!(out, "{header}deleted file mode {mode:o}")?;
        hunks(&mut out, [&a, "/dev/null"], [text.as_deref(), Some(b"")])?;
    }
    if let Some(PatchSide { mode, text }) = after {
        writeln!(out, "{header}new file mode {mode:o}")?;
        hunks(&mut out, ["/dev/null", &b], [Some(b""), text.as_deref()])?;
    }
    Ok(out)
}

/// Quotes `prefix` and `path` as git does: as a C string, if they hold anything but printable
/// ASCII.
fn quote(prefix: &[u8], path: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = prefix.iter().chain(path).map(escape).collect();
    // Quote a name that contains a space too, so that a parser can tell where the name ends.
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
    write_hunks([&old, &new], 0, CONTEXT, |line| out.write_all(line))
}
