//! Operations on paths as text: validation, conversion and prefixes. Nothing here touches a
//! filesystem.
//!
//! Inside the crate, a path is bytes with `/` between names. `std::path` is unsuitable, because it
//! drops a trailing `/` or `/.`, which changes what the kernel does.

#[cfg(any(windows, test))]
mod windows;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use crate::error::{Cause, ErrorKind};

/// The longest path or link target, in bytes.
pub(crate) const MAX_LEN: usize = 4096;

/// Validates a caller's path or a symlink's target, and returns it as bytes.
#[inline]
pub(crate) fn parse(path: &Path) -> Result<Cow<'_, [u8]>, Cause> {
    let invalid = |why| Err(Cause::new(ErrorKind::InvalidPath, why));
    let raw = path.as_os_str().as_encoded_bytes();
    if raw.is_empty() {
        return invalid("the path is empty");
    }
    if raw.len() > MAX_LEN {
        return invalid("the path is longer than 4096 bytes");
    }
    if raw.contains(&0) {
        return invalid("the path holds a NUL byte");
    }
    #[cfg(windows)]
    if let Err(why) = windows::check(path.to_str()) {
        return invalid(why);
    }
    Ok(to_bytes(path))
}

/// Returns `path` as bytes, without validating it.
#[inline]
pub(crate) fn to_bytes(path: &Path) -> Cow<'_, [u8]> {
    let raw = path.as_os_str().as_encoded_bytes();
    if cfg!(windows) {
        raw.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
    } else {
        Cow::Borrowed(raw)
    }
}

/// The inverse of [`to_bytes`].
#[inline]
pub(crate) fn to_os(bytes: &[u8]) -> Cow<'_, Path> {
    #[cfg(unix)]
    return Cow::Borrowed(Path::new(
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes),
    ));
    #[cfg(not(unix))]
    return Cow::Owned(String::from_utf8_lossy(bytes).replace('/', "\\").into());
}

/// Like [`to_os`], but returns a plain reference, since Linux needs no conversion.
#[cfg(all(feature = "exec", target_os = "linux"))]
pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes))
}

/// Converts an absolute path to a location, the form that the resolver uses. A location has no
/// trailing slash, so `/` becomes the empty string.
pub(crate) fn to_location(path: &Path) -> Vec<u8> {
    let mut location = to_bytes(&path.components().collect::<PathBuf>()).into_owned();
    location.pop_if(|last| *last == b'/');
    location
}

/// The inverse of [`to_location`].
pub(crate) fn from_location(mut location: Vec<u8>) -> PathBuf {
    if location.is_empty() || (cfg!(windows) && location.ends_with(b":")) {
        location.push(b'/');
    }
    #[cfg(unix)]
    return <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(location).into();
    #[cfg(not(unix))]
    return to_os(&location).into_owned();
}

#[inline]
pub(crate) fn is_absolute(path: &[u8]) -> bool {
    path.first() == Some(&b'/') || (cfg!(windows) && path.get(1) == Some(&b':'))
}

/// Returns the components of `path`, skipping empty ones and `.`.
#[inline]
pub(crate) fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Returns whether `name` can be the name of a directory entry.
#[inline]
pub(crate) fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/')
}

pub(crate) fn has_dot_dot(path: &[u8]) -> bool {
    names(path).any(|name| name == b"..")
}

/// Returns `path` without a leading `./` if the rest is a *plain* path: relative, shorter than
/// [`MAX_LEN`], and with no empty, `.` or `..` component.
#[inline(always)]
pub(crate) fn plain(path: &[u8]) -> Option<&[u8]> {
    let path = path.strip_prefix(b"./").unwrap_or(path);
    // A path that contains neither `/.` nor `//` need not be split into names, and most paths are
    // like that. The search for the two byte pairs has no early exit, so that it can be vectorized.
    let pairs = path.iter().zip(path.get(1..)?);
    let doubtful =
        pairs.fold(false, |any, (&a, &b)| any | ((a == b'/') & matches!(b, b'.' | b'/')));
    let clear = !doubtful && !matches!(path, [b'.' | b'/', ..] | [.., b'/']);
    let ordinary = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
    (path.len() < MAX_LEN && (clear || path.split(|&byte| byte == b'/').all(ordinary)))
        .then_some(path)
}

/// Splits `path` into its first name and the rest, without the slashes between them.
#[inline]
pub(crate) fn split_first(path: &[u8]) -> (&[u8], &[u8]) {
    let end = path.iter().position(|&byte| byte == b'/').unwrap_or(path.len());
    (&path[..end], skip_slashes(&path[end..]))
}

/// Splits a plain path into its parent, which may be empty, and its last name.
pub(crate) fn split_last(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}

#[inline]
pub(crate) fn skip_slashes(path: &[u8]) -> &[u8] {
    &path[path.iter().take_while(|&&byte| byte == b'/').count()..]
}

/// Returns what follows `prefix` in `path`, comparing whole names. The result is empty if the two
/// paths are equal.
pub(crate) fn strip_prefix<'a>(path: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let mut rest = skip_slashes(path);
    for wanted in names(prefix) {
        while let (b".", after) = split_first(rest) {
            rest = after;
        }
        let (name, after) = split_first(rest);
        if name != wanted {
            return None;
        }
        rest = after;
    }
    Some(rest)
}

/// Joins the location `base` and the relative path `rest`. If `rest` is empty or `.`, returns
/// `base`.
pub(crate) fn join(base: &[u8], rest: &[u8]) -> Vec<u8> {
    let mut joined = Vec::with_capacity(base.len() + 1 + rest.len());
    joined.extend_from_slice(base);
    if !matches!(rest, b"" | b".") {
        joined.push(b'/');
        joined.extend_from_slice(rest);
    }
    joined
}

/// Like [`join`], for a relative `base`, which may be empty.
pub(crate) fn append(base: &[u8], rest: &[u8]) -> Vec<u8> {
    if base.is_empty() && rest != b"." { rest.to_vec() } else { join(base, rest) }
}

/// Whether `path` is `top` or lies beneath it.
pub(crate) fn is_within(path: &[u8], top: &[u8]) -> bool {
    strip_prefix(path, top).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_whole_names() {
        let strip = |path: &'static str| strip_prefix(path.as_bytes(), b"/p/ws");
        assert_eq!(strip("/p/ws"), Some(&b""[..]));
        assert_eq!(strip("//p/././ws//a/"), Some(&b"a/"[..]));
        assert_eq!(strip("/p/ws/../x"), Some(&b"../x"[..]));
        for outside in ["/p/ws-other/f", "/p", "/", "/p/x/../ws/f", "/../p/ws"] {
            assert_eq!(strip(outside), None, "{outside}");
        }
    }

    #[test]
    fn only_ordinary_names_are_plain() {
        assert_eq!(plain(b"./a/.b/..c"), Some(&b"a/.b/..c"[..]));
        for path in ["a/", "a//b", "/a", "a/.", "a/../b", "..", ".", "./", "a/./b"] {
            assert_eq!(plain(path.as_bytes()), None, "{path}");
        }
        assert!(plain(&[b'a'; MAX_LEN - 1]).is_some());
        assert!(plain(&[b'a'; MAX_LEN]).is_none(), "the kernel counts the closing NUL");
    }

    #[test]
    #[cfg(unix)]
    fn locations_round_trip() {
        for (path, location, back) in [("/", "", "/"), ("/a//b/", "/a/b", "/a/b")] {
            assert_eq!(to_location(Path::new(path)), location.as_bytes());
            assert_eq!(from_location(location.into()).as_os_str(), back);
        }
    }
}
