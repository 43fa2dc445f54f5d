//! `file:` URIs, which is how the protocol names local paths.

use std::path::{Path, PathBuf};

pub(super) fn from_path(path: &Path) -> String {
    let mut uri = String::from(if cfg!(windows) { "file:///" } else { "file://" });
    for &byte in path.as_os_str().as_encoded_bytes() {
        match byte {
            b'\\' if cfg!(windows) => uri.push('/'),
            _ if byte.is_ascii_alphanumeric() || b"/:._-".contains(&byte) => uri.push(byte.into()),
            _ => uri += &format!("%{byte:02X}"),
        }
    }
    uri
}

/// `None` unless it names an absolute path on this host. Some clients send the bare path.
pub(super) fn to_path(uri: &str) -> Option<PathBuf> {
    let Some(rest) = uri.strip_prefix("file:") else {
        return Some(PathBuf::from(uri)).filter(|path| path.is_absolute());
    };
    let rest = rest.strip_prefix("//").map_or(rest, |rest| rest.trim_start_matches("localhost"));
    let mut parts = rest.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let escape = part.split_at_checked(2);
        match escape.and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([&[byte], rest.as_bytes()].concat()),
            None => bytes.extend([b"%", part.as_bytes()].concat()),
        }
    }
    let path = String::from_utf8(bytes).ok()?;
    let path = if cfg!(windows) { path.strip_prefix('/')? } else { &path };
    Some(PathBuf::from(path)).filter(|path| path.is_absolute())
}
