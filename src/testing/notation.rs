//! A [`Tree`] as text, and back.

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::tree::{Tree, TreeEntry, TreeEntryKind};
use crate::error::Cause;
use crate::vfs::path;
use crate::{Error, ErrorKind, Operation};

impl FromStr for Tree {
    type Err = Error;

    /// Fails with [`ErrorKind::InvalidInput`], naming the entry that is wrong.
    fn from_str(text: &str) -> Result<Self, Error> {
        let mut tree = Self::default();
        for line in text.replace(r"\\", r"\x5c").replace(r"\;", r"\x3b").split([';', '\n']) {
            let line = line.trim();
            if !line.is_empty() {
                add_line(&mut tree, line).map_err(|why| {
                    let cause = Cause::new(ErrorKind::InvalidInput, why);
                    Error::new(Operation::Create, Path::new(line), cause)
                })?;
            }
        }
        Ok(tree)
    }
}

fn add_line(tree: &mut Tree, line: &str) -> Result<(), &'static str> {
    let found = ["=>", "->", "="].into_iter().filter_map(|sign| Some((line.find(sign)?, sign)));
    let (head, sign, value) = match found.min_by_key(|(at, _)| *at) {
        Some((at, sign)) => (line[..at].trim_end(), sign, line[at + sign.len()..].trim_start()),
        None => (line, "", ""),
    };
    let (name, mode) = match head.strip_suffix(')').and_then(|head| head.rsplit_once('(')) {
        Some((name, digits)) => {
            let mode = u32::from_str_radix(digits, 8).ok().filter(|&mode| mode <= 0o7777);
            (name.trim_end(), Some(mode.ok_or("the mode is not octal")?))
        }
        None => (head, None),
    };
    let (path, value) = (entry_path(&unescape(name.trim_end_matches('/'))?)?, unescape(value)?);
    let kind = match (sign, name.ends_with('/')) {
        ("", true) => TreeEntryKind::Dir,
        (_, true) => return Err("a directory has no contents or target"),
        ("->" | "=>", _) if mode.is_some() => return Err("a link has no mode of its own"),
        ("->", _) => TreeEntryKind::Symlink(path::to_os(&value).into_owned()),
        ("=>", _) => return tree.link(&path, &entry_path(&value)?),
        _ => TreeEntryKind::File(value),
    };
    tree.insert(&path, TreeEntry { kind, mode })
}

fn entry_path(bytes: &[u8]) -> Result<PathBuf, &'static str> {
    let plain = path::plain(bytes).ok_or("the path must be relative, without `.` or `..`")?;
    Ok(path::to_os(plain).into_owned())
}

fn unescape(text: &str) -> Result<Vec<u8>, &'static str> {
    let mut parts = text.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let hex = part.strip_prefix('x').and_then(|digits| digits.split_at_checked(2));
        let (byte, rest) = match hex {
            Some((digits, rest)) if !digits.starts_with('+') => {
                (u8::from_str_radix(digits, 16).ok(), rest)
            }
            _ => (part.starts_with('n').then_some(b'\n'), part.get(1..).unwrap_or_default()),
        };
        bytes.push(byte.ok_or(r"the escapes are \n, \\, \; and \xNN")?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    Ok(bytes)
}

/// Writes `bytes` so that they read back the same, with the characters in `reserved` escaped.
fn escape(f: &mut fmt::Formatter<'_>, bytes: &[u8], reserved: &[u8]) -> fmt::Result {
    bytes.iter().enumerate().try_for_each(|(index, &byte)| match byte {
        b'\n' => f.write_str(r"\n"),
        b'\\' | b';' => write!(f, r"\{}", char::from(byte)),
        b' ' if index != 0 && index != bytes.len() - 1 => f.write_char(' '),
        b'!'..=b'~' if !reserved.contains(&byte) => f.write_char(byte.into()),
        _ => write!(f, r"\x{byte:02x}"),
    })
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (path, TreeEntry { kind, mode }) in &self.entries {
            escape(f, &path::to_bytes(path), b"=>()")?;
            if *kind == TreeEntryKind::Dir {
                f.write_char('/')?;
            }
            if let Some(mode) = mode {
                write!(f, " ({mode:o})")?;
            }
            let (sign, value) = match kind {
                TreeEntryKind::File(contents) if !contents.is_empty() => (" = ", contents.into()),
                TreeEntryKind::Dir | TreeEntryKind::File(_) => ("", Default::default()),
                TreeEntryKind::Symlink(target) => (" -> ", path::to_bytes(target)),
                TreeEntryKind::HardLink(original) => (" => ", path::to_bytes(original)),
                TreeEntryKind::Special(file_type) => {
                    (" ", format!("({file_type:?})").into_bytes().into())
                }
            };
            f.write_str(sign)?;
            escape(f, &value, b"")?;
            f.write_char('\n')?;
        }
        Ok(())
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tree({})", self.to_string().trim_end().replace('\n', "; "))
    }
}
