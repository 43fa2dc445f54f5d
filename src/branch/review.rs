//! Sorts a branch's changes for review, in the same order as a checkpoint's changes.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use super::history::{Touched, select};
use crate::error::Cause;
use crate::snapshot::{ChangeSet, Cover, Diff, Recorded, Selection, Source};
use crate::tree::Ino;
use crate::vfs::policy::Extent;
use crate::vfs::{At, Context, Open, Reader, path};
use crate::{Metadata, Sandbox};

const IGNORE_FILE: &[u8] = b".gitignore";

/// The length of the longest file that `read` returns.
const MAX_READ: u64 = 64 << 20;

/// Reads a file from the base or the branch. Returns `None` if the file cannot be read or is too
/// long.
pub(super) fn read(tree: &Sandbox, path: &Path) -> Option<Vec<u8>> {
    tree.no_symlinks().with_read_limit(MAX_READ).read(path).ok()
}

/// Selects the touched paths, and the `.gitignore` files that say which of them are build products.
pub(super) fn with_context(touched: &Touched) -> Selection {
    let mut selection = select(touched);
    let dirs = touched.iter().filter(|(_, cover)| *cover == Cover::Entry).map(|(dir, _)| &**dir);
    dirs.chain([&b""[..]])
        .for_each(|dir| selection.add_path(&path::append(dir, IGNORE_FILE), Cover::Entry));
    // An undo of a commit must be able to tell whether the user has since changed these two files.
    for (dir, _) in touched.iter().filter(|(dir, _)| path::split_last(dir).1 == b".git") {
        for name in [&b"HEAD"[..], b"packed-refs"] {
            selection.add_path(&path::append(dir, name), Cover::Entry);
        }
    }
    selection
}

/// Sorts `diff`, which comes from `set`, by the ignore rules of `base`.
pub(super) fn grouped(mut diff: Diff, set: &ChangeSet, base: &Sandbox) -> Diff {
    let (live, mut files) = (&set.sides[0], HashMap::new());
    for (index, node) in set.nodes.iter().enumerate() {
        let dir: Option<Ino> = node.inos[0];
        if let Some(digest) = live.file(live.child(dir, IGNORE_FILE)).and_then(|file| file.digest) {
            files.extend(
                read(base, &set.path(index).join(path::to_os(IGNORE_FILE)))
                    .map(|text| (*digest, text)),
            );
        }
    }
    crate::checkpoint::review::group(&mut diff, set, 0, &IgnoreFiles(files));
    diff
}

/// The contents of `.gitignore` files, by hash. Of the `Source` methods, only `read` works.
struct IgnoreFiles(HashMap<[u8; 32], Vec<u8>>);

fn unavailable<T, E: From<io::Error>>() -> Result<T, E> {
    Err(io::Error::from(io::ErrorKind::NotFound).into())
}

impl Source for IgnoreFiles {
    fn read(&self, file: Recorded<'_>, limit: usize) -> io::Result<Vec<u8>> {
        let text = file.digest.and_then(|digest| self.0.get(digest));
        text.map_or_else(unavailable, |text| Ok(text[..text.len().min(limit)].to_vec()))
    }

    fn is_in(&self, _: Recorded<'_>, _: &Reader) -> Result<bool, Cause> {
        unavailable()
    }

    fn extent(&self, _: Recorded<'_>) -> Result<Extent, Cause> {
        unavailable()
    }

    fn write(
        &self,
        _: Recorded<'_>,
        _: &Context<'_>,
        _: At<'_>,
        _: Open,
        _: &dyn Fn(&Metadata) -> bool,
    ) -> Result<bool, Cause> {
        unavailable()
    }
}
