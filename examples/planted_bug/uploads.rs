//! Stands for your own code, which calls `std::fs` itself. It has a bug on purpose.

use std::io;
use std::path::{Component, Path};

/// Stores an upload under `root`. It refuses `..` and absolute names, and forgets about symlinks.
pub(crate) fn store(root: &Path, name: &Path, contents: &[u8]) -> io::Result<()> {
    if !name.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    std::fs::write(root.join(name), contents)
}
